"""Models from torchvision and timm run whole, convert whole, and agree with eager mode."""

import copy

import pytest

from tests.helpers import assert_close

torch = pytest.importorskip("torch")
timm, torchvision = pytest.importorskip("timm"), pytest.importorskip("torchvision")

import fastbp as fb  # noqa: E402
from fastbp.torch import backend, explain, from_torch  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
vision = torchvision.models

# Thin and short, but with every kind of block.
MODELS = {
    "resnet": lambda: vision.ResNet(vision.resnet.Bottleneck, [1, 1, 1, 1], 5, groups=2, width_per_group=4),
    "mobilenet_v3": lambda: vision.mobilenet_v3_small(width_mult=0.25, num_classes=5),
    "shufflenet": lambda: vision.ShuffleNetV2([2, 1, 1], [8, 16, 24, 32, 40], 5),
    "densenet": lambda: vision.DenseNet(4, (2, 2), 8, num_classes=5),
    "convnext": lambda: vision.ConvNeXt([vision.convnext.CNBlockConfig(8, None, 2)], 0.2, 1.0, 5),
    "test_efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=5, drop_path_rate=0.1),
    "convnextv2": lambda: timm.create_model("convnextv2_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16), num_classes=5),
}


@pytest.fixture(params=MODELS)
def model(request):
    torch.manual_seed(0)
    torch.compiler.reset()
    return MODELS[request.param]().double()


def without_randomness(model):
    for module in model.modules():
        if type(module).__name__ in ("Dropout", "StochasticDepth", "DropPath"):
            module.eval()
    return model


def test_it_is_one_run_with_eagers_results(model):
    x, twin = torch.randn(3, 3, 64, 64, dtype=torch.float64), copy.deepcopy(model)
    assert {placement.reason for placement in explain(model, x)} == {"in fused run 1"}
    compiled = torch.compile(twin.to(memory_format=torch.channels_last), backend=backend)
    for is_training, batch in [(True, x), (False, x[:1])]:
        results = []
        for run in (compiled, model):
            y = without_randomness(run.train(is_training))(batch)
            results.append([y.detach(), *torch.autograd.grad(y.sin().sum(), [*run.parameters()]), *run.buffers()])
        torch.testing.assert_close(*results, rtol=1e-8, atol=1e-10)


def test_it_converts_and_can_be_saved(model, tmp_path):
    x = torch.randn(3, 3, 64, 64, dtype=torch.float64)
    model(x)
    from_torch(model, x).save(tmp_path / "net")
    net = fb.load(tmp_path / "net")
    assert_close(net.predict(x.movedim(1, -1)), model.eval()(x).detach(), 1e-9)
