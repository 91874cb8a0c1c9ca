"""The networks that fastbp is timed on. `nn` is the fastbp module, or anything with the same layer names."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Workload(NamedTuple):
    layers: Callable[[Any], list[Any]]
    input_shape: tuple[int, ...]
    batch: int
    loss: str = "cross_entropy"  # or "mse"
    optimizer: str = "adam"  # or "sgd": momentum 0.9


def mlp(nn: Any, widths: list[int], activation: str = "ReLU") -> list[Any]:
    hidden = [layer for w in widths[:-1] for layer in (nn.Dense(w), getattr(nn, activation)())]
    return [*hidden, nn.Dense(widths[-1])]


def conv_bn(nn: Any, filters: int, size: int, stride: int = 1, groups: int = 1) -> list[Any]:
    conv = nn.Conv2d(filters, size, stride=stride, padding=size // 2, groups=groups, bias=False)
    return [conv, nn.BatchNorm()]


def residual_stages(nn: Any, widths: list[int], depth: int) -> list[Any]:
    layers = []
    for stage, width in enumerate(widths):
        for block in range(depth):
            stride = 2 if stage and not block else 1
            body = [*conv_bn(nn, width, 3, stride), nn.ReLU(), *conv_bn(nn, width, 3)]
            shortcut = conv_bn(nn, width, 1, stride) if stride > 1 else None
            layers += [nn.Residual(body, shortcut=shortcut), nn.ReLU()]
    return layers


def lenet5(nn: Any) -> list[Any]:
    return [
        nn.Conv2d(6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
        nn.Conv2d(16, 5), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), *mlp(nn, [120, 84, 10]),
    ]  # fmt: skip


def convnet(nn: Any) -> list[Any]:
    return [
        nn.Conv2d(32, 3), nn.ReLU(), nn.Conv2d(64, 3), nn.ReLU(), nn.MaxPool2d(2),
        nn.Flatten(), *mlp(nn, [128, 10]),
    ]  # fmt: skip


def atari(nn: Any) -> list[Any]:
    return [
        nn.Conv2d(32, 8, stride=4), nn.ReLU(), nn.Conv2d(64, 4, stride=2), nn.ReLU(),
        nn.Conv2d(64, 3), nn.ReLU(), nn.Flatten(), *mlp(nn, [512, 6]),
    ]  # fmt: skip


def vgg(nn: Any) -> list[Any]:
    layers = []
    for width in (64, 128, 256):
        layers += [*conv_bn(nn, width, 3), nn.ReLU(), *conv_bn(nn, width, 3), nn.ReLU()]
        layers.append(nn.MaxPool2d(2))
    return [*layers, nn.Flatten(), nn.Dense(10)]


def resnet20(nn: Any) -> list[Any]:
    stem = [*conv_bn(nn, 16, 3), nn.ReLU()]
    return [*stem, *residual_stages(nn, [16, 32, 64], 3), nn.GlobalAvgPool(), nn.Dense(10)]


def resnet18(nn: Any) -> list[Any]:
    stem = [*conv_bn(nn, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, stride=2, padding=1)]
    stages = residual_stages(nn, [64, 128, 256, 512], 2)
    return [*stem, *stages, nn.GlobalAvgPool(), nn.Dense(1000)]


def separable(nn: Any) -> list[Any]:
    layers, channels = [*conv_bn(nn, 32, 3, 2), nn.ReLU()], 32
    for width, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1)]:
        layers += [*conv_bn(nn, channels, 3, stride, groups=channels), nn.ReLU()]
        layers += [*conv_bn(nn, width, 1), nn.ReLU()]
        channels = width
    return [*layers, nn.GlobalAvgPool(), nn.Dense(10)]


def signal(nn: Any) -> list[Any]:
    layers = []
    for width, size, dilation in [(32, 7, 1), (64, 5, 2), (64, 3, 4)]:
        padding = dilation * (size // 2)
        layers += [nn.Conv1d(width, size, padding=padding, dilation=dilation), nn.GELU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(6)]


WORKLOADS = {
    "tiny-mlp": Workload(lambda nn: mlp(nn, [64, 64, 4], "Tanh"), (16,), 64, "mse"),
    "mlp": Workload(lambda nn: mlp(nn, [256, 128, 100, 10]), (784,), 128),
    "wide-mlp": Workload(lambda nn: mlp(nn, [2048, 2048, 100]), (1024,), 512, optimizer="sgd"),
    "lenet5": Workload(lenet5, (28, 28, 1), 128),
    "convnet": Workload(convnet, (28, 28, 1), 64),
    "atari": Workload(atari, (84, 84, 4), 32, "mse"),
    "vgg": Workload(vgg, (32, 32, 3), 64, optimizer="sgd"),
    "resnet20": Workload(resnet20, (32, 32, 3), 128, optimizer="sgd"),
    "resnet18": Workload(resnet18, (224, 224, 3), 16, optimizer="sgd"),
    "separable": Workload(separable, (64, 64, 3), 64),
    "signal": Workload(signal, (256, 9), 64),
}
