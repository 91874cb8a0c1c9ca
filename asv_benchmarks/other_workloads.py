"""Networks beside the usual ones: odd sizes, other kinds of convolution, small and large batches."""

from asv_benchmarks.workloads import Workload, conv_bn, mlp


def odd_convnet(nn):
    return [
        nn.Conv2d(20, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(50, 3, padding=1), nn.ReLU(),
        nn.Conv2d(70, 3), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten(), *mlp(nn, [90, 7]),
    ]  # fmt: skip


def bottlenecks(nn):
    def block():
        body = [*conv_bn(nn, 48, 1), nn.ReLU(), *conv_bn(nn, 48, 3), nn.ReLU(), *conv_bn(nn, 192, 1)]
        return [nn.Residual(body), nn.ReLU()]

    return [*conv_bn(nn, 192, 3, 2), nn.ReLU(), *block(), *block(), nn.GlobalAvgPool(), nn.Dense(20)]


def grouped(nn):
    layers = [*conv_bn(nn, 48, 3), nn.ReLU()]
    for width, stride, groups in [(96, 2, 4), (96, 1, 12), (192, 2, 2)]:
        layers += [*conv_bn(nn, width, 3, stride, groups), nn.SiLU(), *conv_bn(nn, width, 1), nn.ReLU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(12)]


def strided_signal(nn):
    layers = []
    for width, size, stride in [(24, 15, 4), (48, 9, 3), (72, 5, 2)]:
        layers += [nn.Conv1d(width, size, stride=stride), nn.BatchNorm(), nn.ReLU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(5)]


def large_images(nn):
    layers = [nn.Conv2d(24, 7, stride=2, padding=3), nn.ReLU()]
    for width in (40, 56, 88):
        layers += [nn.Conv2d(width, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(3)]


def small_images(nn):
    return [
        nn.Conv2d(12, 3, padding=1), nn.Tanh(), nn.Conv2d(24, 4, stride=2), nn.Tanh(),
        nn.Flatten(), *mlp(nn, [50, 11]),
    ]  # fmt: skip


def atrous(nn):
    layers = [*conv_bn(nn, 72, 3, 2), nn.ReLU()]
    for dilation in (2, 3):
        layers += [nn.Conv2d(72, 3, padding=dilation, dilation=dilation), nn.BatchNorm(), nn.ReLU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(9)]


def long_kernels(nn):
    layers = []
    for width, size in [(56, 9), (112, 15), (56, 21)]:
        layers += [nn.Conv1d(width, size, padding=size // 2), nn.BatchNorm(), nn.ReLU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(4)]


WORKLOADS = {
    "wide-head": Workload(lambda nn: mlp(nn, [3000, 1500, 30]), (2500,), 12, optimizer="sgd"),
    "odd-mlp": Workload(lambda nn: mlp(nn, [301, 173, 57, 9]), (123,), 500),
    "small-batch-mlp": Workload(lambda nn: mlp(nn, [400, 300, 3], "Tanh"), (350,), 8, "mse"),
    "odd-convnet": Workload(odd_convnet, (45, 37, 3), 50),
    "bottlenecks": Workload(bottlenecks, (54, 54, 3), 24, optimizer="sgd"),
    "grouped": Workload(grouped, (30, 30, 3), 40),
    "strided-signal": Workload(strided_signal, (3000, 2), 33),
    "large-images": Workload(large_images, (150, 201, 3), 8, optimizer="sgd"),
    "small-images": Workload(small_images, (13, 13, 2), 500),
    "atrous": Workload(atrous, (65, 65, 3), 10, optimizer="sgd"),
    "long-kernels": Workload(long_kernels, (350, 3), 20),
}
