"""Programs that a compiler easily gets wrong. Eager PyTorch is right, wherever each operation runs."""

import copy

import pytest

torch = pytest.importorskip("torch")
from torch.autograd import forward_ad  # noqa: E402
from torch.autograd.functional import jacobian  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

from fastbp.torch import backend, explain  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:The .grad attribute", "ignore:`torch.jit.script` is not supported"
)
nn, F = torch.nn, torch.nn.functional


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


class Program(nn.Module):
    """`function(self, *inputs)`, on some layers to choose from."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.double()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def results_and_gradients(run, model, *inputs):
    outputs = run(*inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    sum(output.sin().sum() for output in outputs).backward()
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return outputs, [output.requires_grad for output in outputs], gradients, model.state_dict()


def check(model, *inputs, use=results_and_gradients, **options):
    """`use(run, model, *inputs)` must give the same, compiled or not."""
    twin, twins_inputs = copy.deepcopy((model, inputs))
    actual = use(torch.compile(twin, backend=backend, **options), twin, *twins_inputs)
    torch.testing.assert_close(actual, use(model, model, *inputs), rtol=1e-9, atol=1e-11, equal_nan=True)


@torch.library.custom_op("fastbp_tests::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


WRITES = {
    "relu6": lambda h: F.relu6(h, True),
    "hardtanh": lambda h: F.hardtanh(h, -0.1, 0.1, True),
    "hardswish": lambda h: F.hardswish(h, True),
    "threshold": lambda h: F.threshold(h, 0.1, 2.0, True),
    "a truthy flag": lambda h: F.relu(h, 1),
    "an overload": lambda h: torch.ops.aten.mul_.Scalar(h, 2),
    "out": lambda h: torch.mul(h, 2, out=h),
    "a view": lambda h: F.mish(h[:, 1], True),
    "data": lambda h: F.selu(h.data, True),
    "a list": lambda h: torch._foreach_mul_([h], 2) and h,
    "a custom operator": lambda h: halve(h) or h,
}


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("write", WRITES)
def test_a_read_stays_before_a_write(write, inference):
    def function(m, x):
        h = x * 3
        pooled = h.mean((2, 3))
        written = WRITES[write](h)
        return m.first(pooled), written, h

    def infer(run, _, x):
        with torch.inference_mode():
            return run(x)

    check(Program(function), normal(3, 4, 5, 5), use=infer if inference else results_and_gradients)


def test_a_write_by_a_supported_operation_reaches_other_readers():
    def function(m, x):
        h = m.first(x)
        return m.second(F.leaky_relu(h, 0.1, 1)), h

    check(Program(function), normal(3, 4))


@pytest.mark.parametrize(
    "reshape",
    [lambda y: y.t_(), lambda y: y.unsqueeze_(1), lambda y: y.unsqueeze_(2).squeeze_(2), lambda y: y.transpose_(0, 1)],
)
def test_a_tensor_that_is_reshaped_in_place(reshape):
    def function(m, x):
        y = m.first(x)
        before = y.softmax(1)
        return m.second(before), m.second(reshape(y)).tanh()

    check(Program(function), normal(4, 4))


def two_inputs(m, a, b):
    za, zb = m.norm(m.conv(a)), m.norm(m.conv(b))
    return m.first(za.mean((2, 3))), zb


def two_branches(m, a, _):
    early, late = m.norm(m.conv(a)), m.norm(a)
    return late + early


def statistics_read_meanwhile(m, a, _):
    z = m.norm(a)
    mean = m.norm.running_mean * 1
    return z.relu(), mean


def statistics_read_through_a_view(m, a, _):
    view = m.norm.running_var.detach()[:2]
    z = m.norm(a)
    variance = view * 1
    return z.relu(), variance


def evaluation_before_training(m, a, b):
    z = F.batch_norm(a, m.norm.running_mean, m.norm.running_var)
    other = m.norm(b)
    return m.conv(z), other


@pytest.mark.parametrize(
    "function",
    [two_inputs, two_branches, statistics_read_meanwhile, statistics_read_through_a_view, evaluation_before_training],
)
def test_running_statistics_are_used_in_order(function):
    check(Program(function), normal(3, 4, 5, 5), normal(3, 4, 5, 5) + 2)


def frozen_plus_trainable(m, x):
    y = m.frozen(x)
    y += m.first(x * 2)
    return y


def detached_later(m, x):
    y = m.first(x)
    z = y * 2
    y.detach_()
    return z, y


def detached_meanwhile(m, x):
    y = m.first(x) * 2
    z = m.frozen(y)
    detached = y.detach_()
    return z.tanh(), detached


def partly_without_gradients(m, x):
    y = m.first(x)
    with torch.no_grad():
        z = m.second(y)
    return y.tanh(), z.tanh()


def checkpointed(m, x):
    return m.second(checkpoint(m.frozen, m.first(x), use_reentrant=False)).tanh()


@pytest.mark.parametrize(
    "function", [frozen_plus_trainable, detached_later, detached_meanwhile, partly_without_gradients, checkpointed]
)
def test_gradients_flow_where_they_did_at_the_time_of_the_call(function):
    check(Program(function), normal(3, 4))


def test_relu_selects_so_that_an_infinite_gradient_stops_there():
    check(Program(lambda m, x: F.relu(m.first(x)).sqrt()), normal(6, 4).requires_grad_())


def gradient_of_sum(run, _, x):
    y = run(x)
    return y, torch.autograd.grad(y.sum(), x)


def test_relu_passes_the_gradient_on_at_nan():
    x = torch.tensor([[-1, torch.nan, 0, 2]], dtype=torch.float64, requires_grad=True)
    check(nn.ReLU(), x, use=gradient_of_sum)


def test_max_pooling_selects_too():
    x = normal(2, 4, 6, 6).abs()
    x[:, :, :2, :2] = 0
    check(Program(lambda m, x: F.max_pool2d(x, 2).sqrt()), x.requires_grad_(), use=gradient_of_sum)


@pytest.mark.parametrize("learns", [False, True])
def test_an_infinity_spreads_no_further_through_a_batch_norm_in_evaluation(learns):
    x = normal(3, 4)
    x[0, 1] = torch.inf
    check(nn.BatchNorm1d(4).double().eval().requires_grad_(learns), x.requires_grad_(), use=gradient_of_sum)


@pytest.mark.parametrize("rows", [0, 1, 3])
def test_a_selection_of_any_number_of_rows(rows):
    model = Program(lambda m, x, mask: m.second(m.first(x)[mask]).relu())
    check(model, normal(5, 4).requires_grad_(), torch.arange(5) < rows, fullgraph=True)


def test_a_batch_that_varies_down_to_no_rows():
    def shrinking(run, model, x):
        return [copy.deepcopy(results_and_gradients(run, model, x[:rows])[2]) for rows in (5, 3, 0)]

    check(Program(lambda m, x: m.first(x).relu()), normal(5, 4), use=shrinking)


def fused_adam_step(run, model, x):
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(run(x).sin().sum(), parameters)
    for parameter, gradient in zip(parameters, gradients, strict=True):
        parameter.grad = gradient
    torch.optim.Adam(parameters, fused=True).step()
    return parameters, [gradient.stride() for gradient in gradients]


@pytest.mark.parametrize("kind", [nn.Conv2d, nn.ConvTranspose2d])
def test_gradients_of_channels_last_filters_lie_as_the_filters_do(kind):
    check(kind(4, 5, 3).double().to(memory_format=torch.channels_last), normal(2, 4, 6, 6), use=fused_adam_step)


def test_gradients_of_transposed_matrices_lie_as_the_matrices_do():
    class Product(nn.Module):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Parameter(normal(4, 3)), nn.Parameter(normal(4, 5))

        def forward(self, x):
            return F.linear(self.left.t(), self.right.t()) * x

    check(Product(), normal(3, 5), use=fused_adam_step)


def tangent(run, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(run(forward_ad.make_dual(x, x.cos()))).tangent


def batched_backward(run, x):
    y = run(x.requires_grad_())
    return torch.vmap(lambda delta: torch.autograd.grad(y, x, delta, retain_graph=True))(
        torch.stack([y, y * y]).detach()
    )


TRANSFORMS = {
    "tangent": tangent,
    "jvp": lambda run, x: torch.func.jvp(run, (x,), (x.cos(),)),
    "grad": lambda run, x: torch.func.grad(lambda x: run(x).sum())(x),
    "jacrev": lambda run, x: torch.func.jacrev(run)(x),
    "vmap": lambda run, x: torch.vmap(run)(torch.stack([x, 2 * x])),
    "vmap of something else": lambda run, x: torch.vmap(lambda scale: run(x) * scale)(x[0]),
}
BATCHED_GRADIENTS = {
    "jacobian": lambda run, x: jacobian(run, x, vectorize=True),
    "forward-mode jacobian": lambda run, x: jacobian(run, x, vectorize=True, strategy="forward-mode"),
    "vmap of autograd": batched_backward,
}


def small_mlp(m, x):
    return m.second(m.first(x).tanh())


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("compiled_before", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS | BATCHED_GRADIENTS)
def test_transforms_around_the_model(name, compiled_before, learns):
    def use(run, _, x):
        return run(x) if compiled_before else None, (TRANSFORMS | BATCHED_GRADIENTS)[name](run, x), run(x.detach())

    check(Program(small_mlp).requires_grad_(learns), normal(3, 4), use=use)


@pytest.mark.parametrize("learns", [False, True])
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_within_the_model(name, learns):
    model = Program(lambda m, x: TRANSFORMS[name](lambda x: small_mlp(m, x), x)).requires_grad_(learns)
    check(model, normal(3, 4), use=lambda run, _, x: run(x))


def test_a_batch_of_gradients_for_images_and_parameters():
    def use(run, model, x):
        y = run(x)
        deltas = torch.stack([y, y * y, y.cos()]).detach()
        return torch.autograd.grad(y, [x, *model.parameters()], deltas, is_grads_batched=True)

    model = nn.Sequential(nn.Conv2d(4, 3, 3, bias=False), nn.BatchNorm2d(3), nn.Tanh()).double()
    check(model, normal(2, 4, 5, 5).contiguous(memory_format=torch.channels_last).requires_grad_(), use=use)


def test_a_tangent_in_backward():
    def use(run, _, x):
        y = run(x)
        return tangent(lambda delta: torch.autograd.grad(y, x, delta)[0], y.detach())

    check(Program(small_mlp), normal(3, 4).requires_grad_(), use=use)


def test_a_gradient_penalty_trains():
    def use(run, model, x):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            optimizer.zero_grad()
            score = run(x)
            (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
            (score.mean() + (slope.flatten(1).norm(dim=1) - 1).square().mean()).backward()
            optimizer.step()
        return model.state_dict()

    check(Program(residual_block), normal(3, 4, 5, 5).requires_grad_(), use=use)


def test_a_hooked_activation_gets_its_gradient():
    def use(run, model, x):
        seen = []
        model.norm.register_forward_hook(lambda module, inputs, output: seen.append(output))
        return torch.autograd.grad(run(x).sum(), seen)

    check(Program(residual_block), normal(3, 4, 5, 5), use=use)


def two_heads(m, x):
    features = m.frozen(x)
    return m.first(features), m.second(features)


def two_passes_through_a_norm(m, x):
    a, b = (F.batch_norm(h, m.norm.running_mean, m.norm.running_var, training=True) for h in (m.first(x), m.second(x)))
    return a, b


@pytest.mark.parametrize("function", [two_heads, two_passes_through_a_norm])
def test_separate_graphs_may_go_backward_one_after_the_other(function):
    def use(run, model, x):
        for y in run(x):
            y.sin().sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    check(Program(function), normal(3, 4), use=use)


@pytest.mark.parametrize("unused", [lambda m, h: m.second(h), lambda m, h: (h * 0).sqrt()])
def test_an_unused_output_gives_no_gradient_and_no_nan(unused):
    def function(m, x):
        h = m.first(x)
        return h.tanh(), unused(m, h)

    def use(run, model, x):
        run(x)[0].sum().backward()
        return [parameter.grad for parameter in model.parameters()]

    check(Program(function), normal(3, 4), use=use)


def test_an_input_that_backward_does_not_read_may_be_overwritten():
    def use(run, model, x):
        h = x * 2
        h += run(h)
        return torch.autograd.grad(h.sum(), [x, model.first.weight])

    check(Program(lambda m, x: m.first(x.relu())), normal(3, 4).requires_grad_(), use=use)


TINY = {
    "softmax": lambda z: z.softmax(1),
    "sigmoid": torch.sigmoid,
    "softplus": F.softplus,
    "pooled": lambda z: F.max_pool1d(z.sigmoid().unsqueeze(1), 1).flatten(1).relu(),
    "joined": lambda z: torch.cat([z.softmax(1), F.softplus(z)], 1),
}


@pytest.mark.parametrize("log_is_compiled", [False, True])
@pytest.mark.parametrize("name", TINY)
def test_the_logarithm_of_a_subnormal_probability(name, log_is_compiled):
    def function(z):
        return TINY[name](z).log() if log_is_compiled else TINY[name](z)

    z = torch.tensor([[0.0, -95.0], [-88.0, 0.0]])
    actual, truth = torch.compile(function, backend=backend)(z), function(z)
    if not log_is_compiled:
        actual, truth = actual.log(), truth.log()
    assert truth[1].isfinite().all()
    torch.testing.assert_close(actual, truth)


@pytest.mark.parametrize("arguments", [(1, 2, 3), (1, 2), (0.5,)])
def test_all_the_arguments_of_elu(arguments):
    check(Program(lambda m, x: F.elu_(m.first(x), *arguments)), normal(3, 4))


def test_an_eps_that_fastbps_own_layers_refuse():
    model = nn.Sequential(nn.BatchNorm1d(4, eps=2.0), nn.LayerNorm(4, eps=1.0)).double()
    assert {placement.runs_on for placement in explain(model, normal(3, 4))} == {"fastbp"}
    check(model, normal(3, 4))


@pytest.mark.parametrize(
    "options", [{"mode": "reduce-overhead"}, {"mode": "max-autotune"}, {"options": {"epilogue_fusion": True}}]
)
def test_the_settings_of_other_backends_change_nothing(options):
    check(Program(small_mlp), normal(3, 4), **options)


def test_an_unknown_precision_is_refused():
    with pytest.raises(Exception, match="precision must be one of 'exact', 'full', 'mixed'"):
        torch.compile(Program(small_mlp), backend=backend, options={"precision": "high"})(normal(3, 4))


def test_exact_precision_breaks_ties_as_pytorch_does():
    """The numbers are whole, so that PyTorch's own sums tie on any machine."""
    model = nn.Sequential(nn.Conv2d(32, 32, 3, bias=False), nn.MaxPool2d(2)).double()
    model[0].weight.detach().random_(-50, 50)
    flat = normal(16, 32, 1, 1).random_(-50, 50).repeat(1, 1, 18, 18).requires_grad_()
    assert {placement.runs_on for placement in explain(model, flat)} == {"fastbp"}
    check(model, flat, use=gradient_of_sum, options={"precision": "exact"})


def residual_block(m, x):
    out = F.relu(m.norm(m.conv(x)), inplace=True)
    out = m.conv(out)
    out += x
    return m.second(m.first(F.relu(out, True).mean((2, 3))).sigmoid())


@pytest.mark.parametrize(
    ("function", "runs"), [(residual_block, 1), (lambda m, x: (residual_block(m, x), residual_block(m, x * 2)), 2)]
)
def test_ordinary_writes_and_shared_layers_cost_no_extra_run(function, runs):
    placements = explain(Program(function), normal(3, 4, 5, 5))
    assert {p.reason for p in placements} == {f"in fused run {number + 1}" for number in range(runs)}
    check(Program(function), normal(3, 4, 5, 5))


def written_through_data(m, x):
    y = m.first(x)
    y.data.clamp_(0, 1)
    return m.second(y)


def copied_statistics(m, x):
    mean, variance = m.norm.running_mean, m.norm.running_var
    before = mean.clone()
    y = F.batch_norm(m.first(x), mean.clone(), variance.clone(), training=True)
    return F.batch_norm(y + 1, mean, variance, training=True) + before


ODDITIES = {
    "straight through": lambda m, x: (y := m.first(x)) + ((y > 0).double() - y).data,
    "a weight's data": lambda m, x: m.first(x) * m.second.bias.data,
    "written through data": written_through_data,
    "copied statistics": copied_statistics,
    "any as a sum": lambda m, x: m.first(x) * (x > -1).sum(1, keepdim=True, dtype=torch.bool),
    "an infinite gap": lambda m, x: F.huber_loss(m.first(x), x / 0, reduction="none").clamp(max=9),
}


@pytest.mark.parametrize("name", ODDITIES)
def test_oddities(name):
    check(Program(ODDITIES[name]), normal(3, 4))


def test_bad_statistics_name_their_module():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.BatchNorm1d(2)))
    with pytest.raises(FloatingPointError, match=r"layer 1\.0 are"):
        torch.compile(model, backend=backend)(torch.full((3, 2), torch.nan))
