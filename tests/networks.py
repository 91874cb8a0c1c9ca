"""Layers and networks that the comparisons with finite differences, with PyTorch and through files all share."""

import fastbp as fb
from tests import twins

IMAGE, SIGNAL, VOLUME = (7, 9, 6), (23, 6), (4, 5, 6, 4)

LAYERS = [
    *[(getattr(fb, name)(), (3, 11)) for name in twins.ACTIVATIONS],
    (fb.LeakyReLU(-0.3), (13,)),
    (fb.GELU("tanh"), (13,)),
    (fb.ELU(0.6), (13,)),
    (fb.Softplus(2.0, 3.0), (13,)),
    (fb.Softmax(), (3, 19)),
    (fb.LogSoftmax(), (3, 19)),
    (fb.Hardtanh(-0.5, 0.8), (13,)),
    *[(fb.Residual([fb.Rescale(4), kind()]), (13,)) for kind in (fb.ReLU6, fb.Hardswish, fb.Hardsigmoid, fb.Mish)],
    (fb.SELU(), (13,)),
    (fb.PReLU(), IMAGE),
    (fb.PReLU(6, -0.1), SIGNAL),
    (fb.Scale(0.1), IMAGE),
    (fb.RMSNorm(), (3, 19)),
    (fb.RMSNorm(0.1, elementwise_affine=False), (5,)),
    (fb.GroupNorm(2), IMAGE),
    (fb.GroupNorm(3, 0.1, affine=False), (21,)),
    (fb.InstanceNorm(), SIGNAL),
    (fb.InstanceNorm(affine=True), VOLUME),
    (fb.Conv1d(5, 3, padding="causal", dilation=2), SIGNAL),
    (fb.Conv1d(5, 4, padding=3, padding_mode="circular"), SIGNAL),
    (fb.Conv2d(5, 3, padding=(1, 2), stride=2, padding_mode="reflect"), IMAGE),
    (fb.Conv3d(3, 3, padding="same", padding_mode="replicate"), VOLUME),
    (fb.Conv3d(6, (2, 3, 2), stride=(1, 2, 1), padding=(1, 2, 0), groups=2), VOLUME),
    (fb.ConvTranspose1d(5, 4, stride=3, padding=1, output_padding=2), SIGNAL),
    (fb.ConvTranspose3d(3, 3, stride=2, padding=1, output_padding=1), VOLUME),
    (fb.MaxPool3d(3, 2, 1), VOLUME),
    (fb.Sequential([fb.Rescale(2, -1), fb.ReLU(), fb.MaxPool3d(2, 1)]), VOLUME),
    (fb.AvgPool3d((2, 3, 2), 2, 1, count_include_pad=False), VOLUME),
    (fb.GlobalMaxPool(), IMAGE),
    (fb.AdaptiveAvgPool((3, 11)), IMAGE),
    (fb.AdaptiveAvgPool((3, None, 1)), VOLUME),
    (fb.Resize((10, 4)), IMAGE),
    (fb.Resize((10, 4), "bilinear"), IMAGE),
    (fb.Resize(7, "trilinear", align_corners=True), VOLUME),
    (fb.Upsample(2, "trilinear"), VOLUME),
    (fb.Dense(11), (13,)),
    (fb.Dense(5, bias=False), IMAGE),
    (fb.Conv2d(5, 3), IMAGE),
    (fb.Conv2d(5, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), bias=False), IMAGE),
    (fb.Conv2d(5, 4, stride=2, padding="same"), IMAGE),
    (fb.Conv2d(5, 2, stride=3, padding=((0, 2), (1, 0))), IMAGE),
    (fb.Conv2d(9, 3, stride=2, padding=1, groups=3), IMAGE),
    (fb.Conv2d(6, 3, stride=2, padding=1, groups=6), IMAGE),
    (fb.Conv2d(12, 3, groups=6), IMAGE),
    (fb.Conv1d(5, 4, stride=2, padding=3, dilation=2), SIGNAL),
    (fb.Conv1d(6, 5, padding="same", groups=6), SIGNAL),
    (fb.ConvTranspose2d(5, 3), IMAGE),
    (fb.ConvTranspose2d(3, 4, stride=2, padding=1), IMAGE),
    (fb.ConvTranspose2d(20, (3, 2), stride=(2, 3), padding=(1, 0), dilation=(2, 1), output_padding=(1, 2)), IMAGE),
    (fb.ConvTranspose2d(4, 3, stride=2, groups=2, bias=False), IMAGE),
    (fb.ConvTranspose2d(6, 3, stride=2, groups=6), IMAGE),
    (fb.MaxPool2d(2), IMAGE),
    (fb.MaxPool2d(2, ceil_mode=True), IMAGE),
    (fb.MaxPool2d((3, 2), (2, 3), 1, (1, 2), ceil_mode=True), IMAGE),
    (fb.MaxPool1d(3, 2, 1), SIGNAL),
    (fb.AvgPool2d(2), IMAGE),
    (fb.AvgPool2d((4, 3), 2, 1, ceil_mode=True), IMAGE),
    (fb.AvgPool2d(3, 2, 1, count_include_pad=False), IMAGE),
    (fb.AvgPool1d(4, 3, 2, ceil_mode=True), SIGNAL),
    (fb.GlobalAvgPool(), IMAGE),
    (fb.GlobalAvgPool(), SIGNAL),
    (fb.Upsample((2, 3)), IMAGE),
    (fb.Upsample(3, "bilinear"), IMAGE),
    (fb.Upsample(2, "linear"), SIGNAL),
    (fb.BatchNorm(), (19,)),
    (fb.BatchNorm(1e-3, 0.3), (11, 13, 21)),
    (fb.BatchNorm(affine=False), SIGNAL),
    (fb.LayerNorm(), (3, 19)),
    (fb.LayerNorm(1e-2, elementwise_affine=False), (5,)),
    (fb.Rescale(0.5, -1), (5,)),
    (fb.Rescale([1, 2, 3], [0, -1, 1]), (4, 5, 3)),
    (fb.Flatten(), IMAGE),
    (fb.Reshape((-1, 3)), IMAGE),
    (fb.Flatten(channels_first=True), IMAGE),
    (fb.Reshape((-1, 21), channels_first=True), IMAGE),
    (fb.Residual([fb.Conv2d(6, 3, padding=1)]), IMAGE),
    (fb.Residual([fb.Dense(4), fb.Tanh()], [fb.Dense(4)]), (9,)),
    (fb.Concat([fb.Conv2d(3, 1), fb.ReLU()], [], [fb.MaxPool2d(3, 1, 1)]), IMAGE),
]


def _normed(filters, size, **options):
    return [fb.Conv2d(filters, size, padding=size // 2, bias=False, **options), fb.BatchNorm()]


NETWORKS = {
    "mlp": (
        [fb.Dense(301), fb.ReLU(), fb.Dense(260), fb.Tanh(), fb.Dense(17), fb.GELU(), fb.Dense(3), fb.Sigmoid()],
        (211,),
    ),
    "lenet": (
        [
            *[fb.Conv2d(6, 5, padding=2), fb.ReLU(), fb.MaxPool2d(2), fb.Conv2d(16, 5), fb.ReLU(), fb.MaxPool2d(2)],
            *[fb.Flatten(), fb.Dense(20), fb.ReLU(), fb.Dense(4)],
        ],
        (16, 16, 1),
    ),
    "residual": (
        [
            *_normed(32, 3),
            fb.ReLU(),
            fb.Residual([*_normed(32, 3), fb.ReLU(), *_normed(32, 3)]),
            fb.ReLU(),
            fb.Residual([*_normed(40, 3, stride=2), fb.ReLU(), *_normed(40, 3, groups=40)], _normed(40, 1, stride=2)),
            *[fb.ReLU(), fb.GlobalAvgPool(), fb.Dense(5)],
        ],
        (16, 16, 3),
    ),
    "wide": ([*[fb.Conv2d(160, 3, padding=1), fb.ReLU()] * 3, fb.Conv2d(3, 1)], (8, 8, 2)),
    "unpadded": ([fb.Tanh(), fb.Conv2d(33, 3), fb.ReLU(), fb.Conv2d(40, 3)], (17, 13, 8)),  # Winograd scatters ∂x
    "autoencoder": (
        [
            *[fb.Conv2d(32, 3, stride=2, padding=1), fb.ReLU(), fb.ConvTranspose2d(32, 3, padding=1), fb.ReLU()],
            *[fb.ConvTranspose2d(2, 4, stride=2, padding=1), fb.Sigmoid()],
        ],
        (24, 24, 2),
    ),
    "signal": (
        [
            fb.Conv1d(32, 7, padding=3),
            fb.GELU(),
            fb.Conv1d(48, 5, padding=4, dilation=2),
            fb.GELU(),
            fb.GlobalAvgPool(),
        ],
        (64, 3),
    ),
}


def random_layers(rng):
    """A network on images, and its input shape."""

    def pick(*options):
        return options[rng.integers(len(options))]

    def keeping_size(channels, depth):
        layers = []
        for _ in range(rng.integers(4)):
            size, kind = pick(1, 3, 3, 5), rng.integers(8 if depth < 2 else 6)
            if kind == 6:
                layers.append(fb.Residual(keeping_size(channels, depth + 1), keeping_size(channels, depth + 1)))
            elif kind == 7:
                layers += [fb.Concat(*(keeping_size(channels, depth + 1) for _ in range(2))), fb.Dense(channels)]
            else:
                convolution = pick(fb.Conv2d, fb.ConvTranspose2d)(
                    channels, size, padding=size // 2, groups=pick(1, 1, channels)
                )
                activation, norm = pick(fb.ReLU(), fb.Tanh(), fb.SiLU()), pick(fb.BatchNorm(0.01), fb.LayerNorm(0.01))
                layers.append([convolution, convolution, activation, activation, norm, fb.AvgPool2d(3, 1, 1)][kind])
        return layers

    shape = (int(rng.integers(6, 18)), int(rng.integers(6, 18)), pick(2, 3, 8))
    channels = pick(5, 16, 33)
    layers = [
        *keeping_size(shape[-1], 0),
        fb.Conv2d(channels, pick(1, 2, 3), stride=pick(1, 2)),
        pick(fb.ReLU(), fb.Tanh()),
    ]
    layers += [pick(fb.MaxPool2d(2), fb.AvgPool2d(2), fb.Upsample(2)), *keeping_size(channels, 0)]
    return [*layers, pick(fb.Flatten(), fb.GlobalAvgPool()), fb.Dense(4)], shape
