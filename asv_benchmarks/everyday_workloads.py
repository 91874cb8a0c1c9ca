"""Networks as people write them for everyday tasks. Tuning should leave these out."""

from asv_benchmarks.workloads import Workload, conv_bn, mlp, residual_stages


def tabular(nn):
    layers = []
    for width in (400, 200, 100):
        layers += [nn.Dense(width), nn.BatchNorm(), nn.ReLU()]
    return [*layers, nn.Dense(2)]


def cifar_convnet(nn):
    layers = []
    for width in (32, 64):
        layers += [nn.Conv2d(width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return [*layers, nn.Flatten(), *mlp(nn, [512, 10])]


def board_game(nn):
    return [*conv_bn(nn, 96, 3), nn.ReLU(), *residual_stages(nn, [96], 3), nn.Flatten(), nn.Dense(82)]


def spectrogram(nn):
    layers = []
    for width in (24, 48, 96):
        layers += [*conv_bn(nn, width, 3), nn.ReLU(), nn.MaxPool2d(2)]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(35)]


def inverted_residuals(nn):
    def block():
        body = [*conv_bn(nn, 144, 1), nn.ReLU(), *conv_bn(nn, 144, 3, groups=144), nn.ReLU(), *conv_bn(nn, 24, 1)]
        return nn.Residual(body)

    return [*conv_bn(nn, 24, 3, 2), nn.ReLU(), block(), block(), nn.GlobalAvgPool(), nn.Dense(10)]


def critic(nn):
    layers = []
    for width in (32, 64, 128):
        layers += [nn.Conv2d(width, 4, stride=2, padding=1), nn.LeakyReLU()]
    return [*layers, nn.Flatten(), nn.Dense(1)]


def sensor(nn):
    layers = []
    for width in (64, 128, 128):
        layers += [nn.Conv1d(width, 5, padding=2), nn.ReLU()]
    return [*layers, nn.GlobalAvgPool(), nn.Dense(8)]


WORKLOADS = {
    "tabular": Workload(tabular, (54,), 256),
    "autoencoder": Workload(lambda nn: mlp(nn, [512, 128, 512, 784]), (784,), 256, "mse"),
    "cifar-convnet": Workload(cifar_convnet, (32, 32, 3), 32),
    "board-game": Workload(board_game, (9, 9, 17), 64, optimizer="sgd"),
    "spectrogram": Workload(spectrogram, (40, 98, 1), 32),
    "inverted": Workload(inverted_residuals, (56, 56, 3), 32, optimizer="sgd"),
    "critic": Workload(critic, (64, 64, 3), 64, "mse"),
    "sensor": Workload(sensor, (128, 6), 48),
}
