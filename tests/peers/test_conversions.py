import copy
import pickle

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close, assert_same_state
from tests.networks import IMAGE, LAYERS, NETWORKS

torch, onnxruntime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
import onnx  # noqa: E402

from fastbp.onnx import export  # noqa: E402
from fastbp.torch import from_torch, to_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
nn = torch.nn
UNEVEN = [
    fb.Dropout(),
    fb.ChannelDropout(),
    fb.DropPath(),
    fb.RandomFlip(),
    fb.RandomCrop(2),
    fb.MaxPool2d(2, 1, "same"),
    fb.MaxPool2d(2, 1, 2, dilation=3),
    fb.AvgPool2d(4, 2, "same"),
    fb.AvgPool2d(3, 2, ((2, 0), (0, 1))),
    fb.ConvTranspose2d(3, 3, stride=2, padding="same"),
    fb.ConvTranspose2d(3, 1, stride=3, padding="same"),
    fb.ConvTranspose2d(3, 4, padding=((0, 2), (3, 1))),
    fb.ConvTranspose2d(3, 3, dilation=3, output_padding=2),
]
CASES = [*(([layer], shape) for layer, shape in LAYERS), *(([layer], IMAGE) for layer in UNEVEN), *NETWORKS.values()]


def used(layers, shape, dtype, rng):
    net = fb.Network(layers, shape, dtype, seed=0)
    net.load_state_dict({name: value * rng.uniform(1, 2, value.shape) for name, value in net.state_dict().items()})
    net.forward(1 + rng.standard_normal((4, *shape)))
    return net


@pytest.mark.parametrize(("layers", "shape"), CASES, ids=lambda value: str(value)[:60])
def test_to_torch_and_onnx_agree_with_predict(rng, tmp_path, layers, shape):
    net, path = used(layers, shape, np.float64, rng), tmp_path / "net.onnx"
    export(net, path)
    onnx.checker.check_model(path, full_check=True)
    module, session = to_torch(net), onnxruntime.InferenceSession(path)
    for batch in (1, 5):
        x = rng.standard_normal((batch, *shape), np.float32)
        assert_close(module(torch.tensor(x).double().movedim(-1, 1)).movedim(1, -1).detach(), net.predict(x))
        assert_close(session.run(["output"], {"input": x})[0], net.predict(x))


def random_sliding_layer(rng):
    def sizes(least, most):
        return tuple(rng.integers(least, most + 1, 2).tolist())

    padding = ["same", 0, (sizes(0, 3), sizes(0, 3))][rng.integers(3)]
    sliding = {"kernel_size": sizes(1, 4), "stride": sizes(1, 3), "padding": padding}
    match rng.integers(5):
        case 0:
            return fb.Conv2d(4, **sliding, dilation=sizes(1, 3), groups=2)
        case 1:
            return fb.MaxPool2d(**sliding, dilation=sizes(1, 2), ceil_mode=bool(rng.integers(2)))
        case 2:
            return fb.AvgPool2d(**sliding, ceil_mode=bool(rng.integers(2)), count_include_pad=bool(rng.integers(2)))
    return fb.ConvTranspose2d(4, **sliding, dilation=sizes(1, 5), output_padding=sizes(0, 3))


def test_onnx_runtime_runs_every_geometry(rng, tmp_path):
    tried = 0
    while tried < 300:
        try:
            net = fb.Network([random_sliding_layer(rng)], (*rng.integers(1, 8, 2), 2), seed=0)
        except ValueError:
            continue
        tried += 1
        x = rng.standard_normal((2, *net.input_shape), np.float32)
        export(net, tmp_path / "net.onnx")
        (output,) = onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x})
        np.testing.assert_allclose(output, net.predict(x), atol=1e-5, err_msg=str(net.layers))  # a maximum may be −∞


def test_weights_over_the_limit_go_in_a_file_beside_the_model(rng, tmp_path, monkeypatch):
    monkeypatch.setattr("fastbp.onnx.files.MAX_INLINE_BYTES", 1000)
    layers = [fb.Conv2d(8, 3), fb.BatchNorm(), fb.Upsample(2), fb.Flatten(), fb.Dense(50)]
    (tmp_path / "here").mkdir()
    for _ in range(2):  # the second export replaces the first
        net = used(layers, (6, 6, 2), np.float32, rng)
        export(net, tmp_path / "here/net.onnx")
    path = (tmp_path / "here").rename(tmp_path / "there") / "net.onnx"
    assert sorted(file.name for file in path.parent.iterdir()) == ["net.onnx", "net.onnx.data"]
    assert path.stat().st_size < 2000
    assert path.with_name("net.onnx.data").stat().st_size == 4 * (3 * 3 * 2 * 8 + 8 * 8 * 8 * 50)
    onnx.checker.check_model(path, full_check=True)
    x = rng.standard_normal((3, 6, 6, 2), np.float32)
    assert_close(onnxruntime.InferenceSession(path).run(None, {"input": x})[0], net.predict(x))


@pytest.mark.huge
def test_a_model_over_2_gb_runs(rng, tmp_path):
    net = fb.Network([fb.Dense(12_000), fb.Tanh()] * 4, 12_000, seed=0)
    export(net, tmp_path / "net.onnx")
    assert (tmp_path / "net.onnx.data").stat().st_size > 2**31
    x = rng.standard_normal((2, 12_000), np.float32)
    assert_close(onnxruntime.InferenceSession(tmp_path / "net.onnx").run(None, {"input": x})[0], net.predict(x))


def test_an_export_does_not_replace_a_read_only_file(tmp_path):
    (tmp_path / "net.onnx").touch(0o444)
    with pytest.raises(PermissionError, match="read-only"):
        export(fb.Network([fb.Dense(2)], 3), tmp_path / "net.onnx")


def test_own_layers_are_named_when_they_cannot_go_out(tmp_path):
    net = fb.Network([fb.Activation("sine", np.sin, np.cos)], 3)
    for convert in (to_torch, lambda net: export(net, tmp_path / "net.onnx")):
        with pytest.raises(ValueError, match=r"layer 0 \(sine\) has no counterpart"):
            convert(net)


def test_from_torch_and_back(rng):
    from tests.peers.torch_models import Branchy

    module, x = Branchy().double(), torch.tensor(rng.standard_normal((5, 3, 12, 12)))
    module(x)
    before = {name: value.clone() for name, value in module.eval().state_dict().items()}
    net = from_torch(module, x[:1])
    assert_same_state(module.state_dict(), before)
    assert not module.training
    assert_close(net.predict(x.movedim(1, -1)), module(x).detach())
    assert_close(to_torch(net)(x).detach(), module(x).detach())
    assert_close(net.forward(x.movedim(1, -1)), module.train()(x).detach())


def test_from_torch_keeps_dropout_and_can_be_saved(tmp_path):
    from_torch(nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.3)).eval(), torch.zeros(1, 3)).save(tmp_path / "net")
    assert fb.load(tmp_path / "net").layers == (fb.Dense(4), fb.Dropout(0.3))


def test_from_torch_names_what_it_cannot_convert():
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardshrink(), nn.Softshrink(), nn.Hardshrink(), nn.Softmax(0))
    message = (
        r"hardshrink \(2 times\), softshrink, because fastbp has no such operation; softmax, because it works across"
    )
    with pytest.raises(ValueError, match=message):
        from_torch(module, torch.zeros(1, 3, 8, 8))


def test_from_torch_gives_a_list_where_the_branches_nest():
    from tests.peers.torch_models import Branchy

    net = from_torch(Branchy(), torch.zeros(1, 3, 12, 12))
    assert {"Residual", "Concat", "Flatten"} <= {layer.kind for layer in net.layers}
    fb.Network(list(net.layers), net.input_shape).load_state_dict(net.state_dict())


def test_from_torch_with_several_ends_shared_layers_and_parameters():
    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.dense = nn.Embedding(7, 3), nn.utils.parametrizations.weight_norm(nn.Linear(3, 4))
            self.shared, self.gain = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

        def forward(self, ids, x):
            a, b = self.shared(self.table(ids[:, 0]) @ torch.ones(3, 4)), self.shared(self.dense(x))
            return {"sum": a + b * self.gain, "log": (a * a + 1).log()}

    module, inputs = Towers(), (torch.tensor([[1, 2], [6, 0], [3, 3]]), torch.randn(3, 3))
    net = from_torch(module, inputs)
    assert [layer.kind for layer in net.layers] == ["Embedding", "Dense", "Dense", "Dense"]
    for name, truth in module(*inputs).items():
        assert_close(net.predict(inputs)[name], truth.detach())


class Function(nn.Linear):
    def __init__(self, function):
        super().__init__(3, 3)
        self.function = function

    def forward(self, x):
        return self.function(self, super().forward(x))


@pytest.mark.parametrize(
    "function", [lambda m, y: y / len(y), lambda m, y: y[:2], lambda m, y: y if m.training else y.sigmoid()]
)
def test_from_torch_refuses_what_one_reading_cannot_see(function):
    with pytest.raises(ValueError, match="something else in evaluation mode, or with another batch size"):
        from_torch(Function(function), torch.zeros(4, 3))


@pytest.mark.parametrize("stop", [torch.detach, lambda y: y.data])
def test_from_torch_stops_gradients_where_pytorch_does(stop):
    module, x = Function(lambda m, y: y * stop(y)).double(), torch.randn(4, 3, dtype=torch.float64, requires_grad=True)
    net = from_torch(module, x)
    net.forward(x.detach())
    assert_close(net.backward(np.ones((4, 3))), torch.autograd.grad(module(x).sum(), x)[0])


def test_from_torch_takes_circular_padding_and_spectral_norm():
    layer = nn.Conv2d(2, 3, 2, padding="same", padding_mode="circular")
    module, x = nn.utils.parametrizations.spectral_norm(layer).eval(), torch.randn(3, 2, 5, 5)
    assert_close(from_torch(module, x).predict(x.movedim(1, -1)), module(x).detach().movedim(1, -1))


def test_from_torch_refuses_to_untie_weights():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5))
    module[1].weight = module[0].weight
    with pytest.raises(ValueError, match="share its weight"):
        from_torch(module, torch.zeros(1, 2, dtype=torch.int64))


def test_a_pretrained_resnet18_gives_pytorchs_logits(rng):
    pytest.importorskip("huggingface_hub")
    from examples.resnet18 import pretrained

    model = pretrained()
    x = torch.from_numpy(rng.standard_normal((3, 3, 28, 28), np.float32))
    x = nn.functional.interpolate(x, scale_factor=8, mode="bicubic")  # smooth, as photographs are
    with torch.no_grad():
        logits, compiled = model(x), torch.compile(model, backend="fastbp")(x)
    np.testing.assert_allclose(from_torch(model, x).predict(x.movedim(1, -1)), logits, rtol=0, atol=1e-4)
    np.testing.assert_allclose(compiled, logits, rtol=0, atol=1e-4)


def test_a_module_that_the_first_release_converted_and_pickled_still_runs():
    """The pickle holds the module, an input, and the output that it gave then."""
    module, x, y = pickle.loads((ROOT / "tests/saved/converted.pickle").read_bytes())
    torch.testing.assert_close(module(x), y)


def test_a_converted_module_survives_pickle_and_deepcopy():
    net = fb.Network(lambda t: fb.Dense(2)(t[:, ::-1]) * fb.Parameter([1.0, 2.0]) + [3, 4], 3)
    module, x = fb.torch.to_torch(net), torch.randn(5, 3)
    for other in (pickle.loads(pickle.dumps(module)), copy.deepcopy(module)):
        torch.testing.assert_close(other(x), module(x))
        other.double()
        torch.testing.assert_close(other(x.double()).float(), module(x))
