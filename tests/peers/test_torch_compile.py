import copy
import itertools

import numpy as np
import pytest

from tests.helpers import assert_close, run_python

torch = pytest.importorskip("torch")
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fastbp.runtime import threads  # noqa: E402
from fastbp.torch import backend, explain, plans  # noqa: E402
from fastbp.torch.nodes import name_of  # noqa: E402
from tests.peers.torch_models import Attention, Branchy, Broken, Mixed, Random, signal  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:The .grad attribute")
nn = torch.nn


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def images(batch):
    return torch.randn(batch, 3, 12, 12, dtype=torch.float64)


def agree(actual, truth):
    assert (actual is None) == (truth is None)
    if truth is not None:
        assert_close(actual.detach().double(), truth.detach(), 1e-9, floor=1e-3)


@pytest.mark.parametrize("build", [Branchy, Mixed, Broken, signal])
def test_training_gives_eager_results(build):
    eager = build().double()
    model = copy.deepcopy(eager)
    runners = [(torch.compile(model, backend=backend), model), (eager, eager)]
    optimizers = [torch.optim.SGD(module.parameters(), 0.1, 0.9) for _, module in runners]
    for batch, training in [(4, True), (7, True), (3, True), (3, False), (5, True)]:
        data, results = [images(batch) for _ in range(3)], []
        for (run, module), optimizer in zip(runners, optimizers, strict=True):
            module.train(training)
            optimizer.zero_grad()
            x = data[0].clone().requires_grad_()
            loss = (run(x) * run(data[1])).sum()  # two forward passes before one backward
            loss.backward(retain_graph=True)
            loss.backward()
            run(data[2]).square().sum().backward()  # and the gradients accumulate
            optimizer.step()
            with torch.no_grad():
                results.append([loss, x.grad, run(data[2]), *module.state_dict().values()])
        for actual, truth in zip(*results, strict=True):
            agree(actual, truth)


def test_frozen_parameters_and_channels_last_input():
    eager, x = Branchy().double(), images(4).contiguous(memory_format=torch.channels_last)
    eager.stem.requires_grad_(False)
    eager.flatten = lambda x: x.flatten(1)  # a view cannot flatten channels-last images
    eager.head[0].bias.requires_grad_(False)
    model = copy.deepcopy(eager)
    for run in (eager, torch.compile(model, backend=backend)):
        run(x).square().sum().backward()
    for actual, truth in zip(model.parameters(), eager.parameters(), strict=True):
        agree(actual.grad, truth.grad)


def test_dense_weights_are_used_where_they_lie():
    eager, x = nn.Sequential(nn.Linear(700, 300), nn.ReLU(), nn.Linear(300, 300)).double(), torch.randn(5, 3, 700)
    eager[0].weight = nn.Parameter(eager[0].weight.detach().T.contiguous().T)  # not contiguous
    eager.append(eager[2])  # and one used twice
    model = copy.deepcopy(eager)
    compiled = torch.compile(model, backend=backend)
    for run in (eager, compiled):
        run(x.double()).square().sum().backward()
    for actual, truth in zip(model.parameters(), eager.parameters(), strict=True):
        agree(actual.grad, truth.grad)
    for module in (eager, model):
        module[2].weight.data.mul_(2)
    with torch.no_grad():
        agree(compiled(x.double()), eager(x.double()))
    loss = compiled(x.double()).sum()
    model[2].weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def steps(tensor):
    """The strides that matter."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def both_gradients(model, x, loss=torch.square, **options):
    """Checks a pass through the compiled model against an eager one. Returns the compiled graph's calls."""
    graphs, results = [], []

    def noting_backend(graph, inputs):
        graphs.append(graph)
        return backend(graph, inputs)

    for run in (torch.compile(model, backend=noting_backend, **options), model):
        output = run(x.requires_grad_())
        results.append([output, *torch.autograd.grad(loss(output).sum(), [x, *model.parameters()])])
    for actual, truth in zip(*results, strict=True):
        agree(actual, truth)
    assert steps(results[0][0]) == steps(results[1][0])
    return [name_of(node) for graph in graphs for node in graph.graph.nodes if node.op.startswith("call")]


def test_sequences_need_no_change_of_layout():
    calls = both_gradients(Attention().double(), torch.randn(3, 7, 8, dtype=torch.float64))
    assert calls.count("run_on_fastbp") == 2
    assert not {"linear", "layer_norm", "gelu", "relu"} & set(calls)


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::3])
def test_any_strides(order):
    x = images(2).permute(order)
    both_gradients(nn.Sequential(nn.Tanh(), nn.Linear(x.shape[-1], 3), nn.SiLU()).double(), x)
    both_gradients(nn.ELU(), x, dynamic=False)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs(seed):
    rng = np.random.default_rng(seed)
    x = torch.randn(3, *rng.choice([1, 3, 4, 9], rng.integers(1, 4)).tolist(), dtype=torch.float64)
    both_gradients(Random(rng, x), x, loss=torch.sin)


def test_sizes_that_vary_stay_on_fastbp():
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Softmax(1)).double()
    run = torch.compile(model, backend=backend, dynamic=True)
    for shape in [(2, 3, 12, 15), (4, 3, 21, 10)]:
        x = torch.randn(shape, dtype=torch.float64)
        agree(run(x), model(x))
    torch.compiler.reset()
    assert both_gradients(model, x, dynamic=True) == ["run_on_fastbp", "flatten", "softmax"]


def test_zeros_without_memory_and_lazily_negated_tensors():
    both_gradients(nn.Linear(12, 2).double(), images(2), loss=torch.sgn)
    both_gradients(nn.Tanh(), images(2)._neg_view())


@pytest.mark.parametrize("size", [12, 100])
def test_saved_tensors_may_be_offloaded_or_recomputed(size):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Tanh(), nn.Conv2d(8, 2, 1)).double()
    x = torch.randn(2, 3, size, size, dtype=torch.float64)
    run, truth = torch.compile(model, backend=backend), torch.autograd.grad(model(x).sum(), model[0].weight)[0]
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        copied = run(x)
    recomputed = checkpoint(run, x, use_reentrant=False)
    run(x + 1)
    for output in (copied, recomputed):
        agree(torch.autograd.grad(output.sum(), model[0].weight)[0], truth)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.clone):
        damaged = run(x)
    with pytest.raises(ValueError, match="expected tensors of"):
        damaged.sum().backward()


def test_hundreds_of_parameters_in_one_run():
    model = nn.Sequential(*(nn.LayerNorm(5) for _ in range(150))).double()
    assert both_gradients(model, torch.randn(3, 5, dtype=torch.float64)) == ["run_on_fastbp"]


@pytest.mark.parametrize("drop", [nn.Dropout(0.3), nn.Dropout2d(0.3)])
def test_second_derivatives_use_the_masks_that_forward_drew(drop):
    """Without biases, such a network's output is its input times the gradient, and so is that of the weights."""
    model = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), drop, nn.Flatten(), nn.Dropout(0.5))
    x = images(4).requires_grad_()
    y = torch.compile(model.double(), backend=backend)(x).sum()
    (slope,) = torch.autograd.grad(y, x, create_graph=True)
    agree((slope * x).sum(), y)
    agree(*(torch.autograd.grad(each, model[0].weight, retain_graph=True)[0] for each in ((slope * x.data).sum(), y)))


def test_outputs_keep_eagers_strides_and_may_be_changed_in_place():
    model, x = nn.Conv2d(3, 4, 3).double(), images(2)
    output = torch.compile(model, backend=backend)(x)
    assert output.stride() == model(x).stride()
    output.mul_(2).sum().backward()
    assert model.bias.grad.tolist() == [400] * 4


def test_dropout_follows_pytorchs_seed_and_mode():
    model, x = nn.Dropout(0.5), torch.ones(50, 100, requires_grad=True)
    run, outputs = torch.compile(model, backend=backend), []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        outputs.append(run(x))
    assert outputs[0].equal(outputs[2])
    assert not outputs[0].equal(outputs[1])
    assert torch.autograd.grad(outputs[1].sum(), x)[0].equal(outputs[1])
    model.eval()
    assert run(x).equal(x)


def test_explain():
    assert {(p.runs_on, p.reason) for p in explain(Branchy(), images(2).float())} == {("fastbp", "in fused run 1")}
    model = nn.Sequential(nn.Linear(3, 4), nn.Hardshrink(), nn.Linear(4, 2), nn.Hardshrink())
    report = explain(model, torch.zeros(2, 3))
    assert [(p.operation, p.runs_on) for p in report] == [("linear", "fastbp"), ("hardshrink", "PyTorch")] * 2
    assert str(report).splitlines()[1:] == ["PyTorch runs 2 (hardshrink), because fastbp has no such operation"]


def test_a_changing_batch_size_stays_in_one_run():
    graphs = []
    run = torch.compile(
        Branchy().double(), backend=lambda graph, inputs: graphs.append(graph) or backend(graph, inputs)
    )
    for batch in (4, 7, 9):
        run(images(batch))
    calls = [[node.name for node in graph.graph.nodes if node.op == "call_function"] for graph in graphs]
    assert calls == [["run_on_fastbp"]] * 2


def test_the_backend_needs_no_import_and_leaves_pytorchs_threads_alone():
    script = """
        import sys, torch
        torch.set_num_threads(1)
        model, x = torch.nn.Linear(300, 400), torch.ones(64, 300)
        assert torch.allclose(torch.compile(model, backend="fastbp")(x), model(x), atol=1e-5)
        print("fastbp" in sys.modules, torch.get_num_threads())
    """
    assert run_python(script).stdout.split() == ["True", "1"]


@pytest.fixture
def planned(monkeypatch):
    """The settings of each plan that is made."""
    settings, program = [], plans.program
    monkeypatch.setattr(plans, "program", lambda *given: settings.append(given[1]) or program(*given))
    return settings


def test_it_follows_pytorchs_threads_unless_fastbp_has_its_own(planned, monkeypatch):
    run, x = torch.compile(nn.Linear(300, 400), backend=backend), torch.ones(64, 300)
    monkeypatch.setattr(threads, "_usable_cpus", lambda: 8)
    for chosen, pytorchs in [(None, 1), (None, 5), (3, 5)]:
        monkeypatch.setattr(threads, "_chosen", chosen)
        monkeypatch.setattr(torch, "get_num_threads", lambda count=pytorchs: count)
        run(x)
    assert [settings.sizing.parts for settings in planned] == [1, 5, 3]


def test_new_batch_sizes_and_factors_need_no_new_plans(planned):
    def loss(x, y, factor):
        return nn.functional.cross_entropy(factor * model(x), y)

    model, run = nn.Linear(6, 5).double(), torch.compile(loss, backend=backend)
    for batch in range(20, 30):
        arguments = torch.randn(batch, 6, dtype=torch.float64), torch.arange(batch) % 5, batch / 7
        agree(run(*arguments), loss(*arguments))
    assert len(planned) == 2


@pytest.mark.parametrize("label", [-1, 5])
def test_a_label_out_of_range_gives_pytorchs_error(label):
    run = torch.compile(lambda z, y: nn.functional.cross_entropy(z.tanh(), y), backend=backend)
    run(torch.ones(2, 5), torch.tensor([0, 4]))
    with pytest.raises(IndexError, match="out of bounds"):
        run(torch.ones(2, 5), torch.tensor([0, label]))


def test_one_sample_never_meets_stale_weights():
    model = nn.Sequential(nn.Conv2d(3, 256, 3, 2), nn.BatchNorm2d(256), nn.ConvTranspose2d(256, 2, 3)).double().eval()
    run, x = torch.compile(model, backend=backend), images(1)
    for tensor in (*model.parameters(), model[1].running_mean):
        tensor.detach().numpy()[:] += 0.25
        with torch.no_grad():
            agree(run(x), model(x))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("size", [3, 12])
def test_filters_in_either_memory_format(layout, size):
    layers = nn.Conv2d(3, 40, (3, 2), padding=1), nn.Conv2d(40, 48, 3, 2, 2, 2), nn.ConvTranspose2d(48, 20, 3, 2, 1)
    both_gradients(nn.Sequential(*layers).double().to(memory_format=layout), images(1)[..., :size, :size].clone())


def test_gradients_that_are_kept_are_never_overwritten():
    model, x = nn.Linear(300, 300).double(), torch.randn(4, 300, dtype=torch.float64)
    run = torch.compile(model, backend=backend)
    kept = [torch.autograd.grad(run(x * scale).sum(), model.weight)[0].numpy() for scale in (1, 2, 3)]
    assert_close(np.stack(kept), np.multiply.outer([1, 2, 3], x.sum(0).expand(300, 300).numpy()))


def test_autocast_runs_on_fastbp_with_eagers_types():
    model, x = Branchy(), images(4).float()
    with torch.autocast("cpu"):
        assert {placement.runs_on for placement in explain(model, x)} == {"fastbp"}
        y, eager = (
            torch.compile(copy.deepcopy(model), backend=backend, options={"precision": "full"})(x),
            copy.deepcopy(model)(x),
        )
    assert y.dtype == eager.dtype == torch.bfloat16
    assert_close(y.detach().float(), model(x).detach().numpy(), 2**-8)
