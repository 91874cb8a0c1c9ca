import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_close, assert_same_state
from tests.networks import IMAGE, LAYERS, NETWORKS

torch, onnxruntime = pytest.importorskip("torch"), pytest.importorskip("onnxruntime")
import onnx  # noqa: E402

from fastbp.onnx import export  # noqa: E402
from fastbp.torch import from_torch, to_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
nn = torch.nn
UNEVEN = [
    fb.Dropout(),
    fb.MaxPool2d(2, 1, "same"),
    fb.MaxPool2d(2, 1, 2, dilation=3),
    fb.AvgPool2d(4, 2, "same"),
    fb.AvgPool2d(3, 2, ((2, 0), (0, 1))),
    fb.ConvTranspose2d(3, 3, 2, "same"),
    fb.ConvTranspose2d(3, 1, 3, "same"),
    fb.ConvTranspose2d(3, 4, 1, ((0, 2), (3, 1))),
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
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardswish(), nn.AdaptiveAvgPool2d(4))
    with pytest.raises(ValueError, match=r"hardswish, because fastbp has no such layer; adaptive_avg_pool2d, because"):
        from_torch(module, torch.zeros(1, 3, 8, 8))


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
