"""Every interface that users call, on small and large inputs. asv times these, and `race.interfaces` adds the peers.

A case is a record of its inputs. Its `prepare()` returns the call to be timed.
"""

import warnings
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import fastbp as fb
from fastbp import ops

from . import everyday_workloads, other_workloads, projects, workloads

WORKLOADS = workloads.WORKLOADS | other_workloads.WORKLOADS | everyday_workloads.WORKLOADS
RATE = 1e-4  # small, so that nothing drifts into denormals while it is timed


def normal(*shape, dtype=np.float32):
    return np.random.default_rng(0).standard_normal(shape, dtype)


def images(shape, channels_first):
    return normal(shape[0], shape[3], *shape[1:3]) if channels_first else normal(*shape)


class Kernel(NamedTuple):
    """One of the four, with a 3×3 window."""

    name: str
    shape: tuple[int, ...]
    channels_first: bool

    def prepare(self):
        x, first = images(self.shape, self.channels_first), {"channels_first": self.channels_first}
        if self.name == "col2im":
            return partial(ops.col2im, ops.im2row(x, 3, 1, 1, **first), x.shape, 3, 1, 1, **first)
        return {
            "im2row": partial(ops.im2row, x, 3, 1, 1, **first),
            "bias_grad": partial(ops.bias_grad, x, self.channels_first),
            "hadamard": partial(ops.hadamard, x, x.copy(), "tanh" if self.channels_first else "relu"),
        }[self.name]


class Op(NamedTuple):
    name: str  # dense, conv2d or max_pool2d
    is_backward: bool
    shape: tuple[int, ...]
    outputs: int = 0
    kernel: int = 0
    stride: int = 1
    channels_first: bool = False

    def arrays(self):
        if self.name == "dense":
            return normal(*self.shape), normal(self.shape[1], self.outputs)
        x, sizes = images(self.shape, self.channels_first), (self.kernel, self.kernel, self.shape[3], self.outputs)
        return (x, normal(*sizes[:: -1 if self.channels_first else 1])) if self.outputs else (x, self.kernel)

    def prepare(self):
        options = {"stride": self.stride, "padding": (self.kernel - 1) // 2, "channels_first": self.channels_first}
        arrays, options = self.arrays(), {} if self.name == "dense" else options
        forward = partial(getattr(ops, self.name), *arrays, *[normal(self.outputs)] * bool(self.outputs), **options)
        backward = getattr(ops, f"{self.name}_backward")
        return partial(backward, forward(), *arrays, **options) if self.is_backward else forward


class Job(NamedTuple):
    """A workload, through one interface: predict, step, loop, fit_bytes or bare_steps."""

    interface: str
    workload: str
    batch: int = 0
    dtype: Any = np.float32
    threads: int | None = None

    @property
    def work(self):
        return WORKLOADS[self.workload]

    def trainer(self):
        work = self.work
        net = fb.Network(work.layers(fb), work.input_shape, self.dtype, seed=0, threads=self.threads)
        optimizer = fb.Adam(RATE) if work.optimizer == "adam" else fb.SGD(RATE, momentum=0.9)
        return fb.Trainer(net, fb.MSE() if work.loss == "mse" else fb.CrossEntropy(), optimizer)

    def data(self):
        rows, outputs = self.batch or self.work.batch, self.work.layers(fb)[-1].units
        y = normal(rows, outputs, dtype=self.dtype) if self.work.loss == "mse" else np.arange(rows) % outputs
        return normal(rows, *self.work.input_shape, dtype=self.dtype), y

    def prepare(self):
        trainer, (x, y), size = self.trainer(), self.data(), self.work.batch

        def hand_loop():
            trainer.net.backward(trainer.loss(trainer.net.forward(x), y)[1], input_gradient=False)
            trainer.optimizer.step(trainer.net)

        if self.interface == "fit_bytes":
            return partial(trainer.fit, (x > 0).astype(np.uint8), y, batch_size=size, progress=False)
        if self.interface == "bare_steps":
            batches = [((x[i : i + size] > 0).astype(self.dtype), y[i : i + size]) for i in range(0, len(x), size)]
            return lambda: [trainer.step(*batch) for batch in batches]
        calls = {"predict": partial(trainer.net.predict, x), "step": partial(trainer.step, x, y), "loop": hand_loop}
        return calls[self.interface]


class OneLayer(NamedTuple):
    """Forward and backward."""

    layer: Any
    shape: tuple[int, ...]

    def prepare(self):
        net, x = fb.Network([self.layer], self.shape[1:]), normal(*self.shape)
        delta = net.forward(x)
        return lambda: (net.forward(x), net.backward(delta))


class OneLoss(NamedTuple):
    name: str
    shape: tuple[int, ...]

    def prepare(self):
        return partial(getattr(fb, self.name)(), normal(*self.shape), (normal(*self.shape) > 0.5).astype(np.float32))


class OneOptimizer(NamedTuple):
    name: str
    workload: str

    def prepare(self):
        trainer = Job("step", self.workload).trainer()
        trainer.step(*Job("step", self.workload).data())
        return partial(getattr(fb, self.name)(RATE).step, trainer.net)


class SklearnFit(NamedTuple):
    rows: int
    features: int
    hidden: tuple[int, ...]
    dtype: Any
    epochs: int
    solver: str = "adam"
    density: float = 1.0
    is_regression: bool = False

    def prepare(self, module=None):
        rng, shape = np.random.default_rng(0), (self.rows, self.features)
        if self.density < 1:
            from scipy import sparse

            x = sparse.random_array(shape, density=self.density, format="csr", dtype=self.dtype, rng=rng)
        else:
            x = normal(*shape, dtype=self.dtype)
        scores = x @ normal(self.features, 10, dtype=self.dtype)
        kind = getattr(module or fb.sklearn, "MLPRegressor" if self.is_regression else "MLPClassifier")
        model = kind(hidden_layer_sizes=self.hidden, solver=self.solver, max_iter=self.epochs, tol=0, random_state=0)
        fit = partial(model.fit, x, scores[:, 0] if self.is_regression else scores.argmax(axis=1))

        def quietly():
            with warnings.catch_warnings(action="ignore"):  # it stops before it has converged
                fit()

        return quietly


class TorchScript(NamedTuple):
    """An ordinary PyTorch training step, on fastbp or eager, for a workload or a function of `torch_scripts.py`."""

    name: str

    def prepare(self, backend="fastbp"):
        from . import torch_scripts

        if self.name in WORKLOADS:
            return torch_scripts.workload_step(Job("step", self.name), RATE, backend)
        return torch_scripts.classifier_step(*getattr(torch_scripts, self.name)(), RATE, backend)


def by_name(cases, name):
    return {name(case): case for case in cases}


def sizes(shape):
    return "x".join(map(str, shape))


def layout(case):
    return " NCHW" if case.channels_first else ""


IMAGES = [(8, 14, 14, 6), (32, 27, 27, 20), (64, 32, 32, 64), (64, 64, 64, 3)]
DENSE = [((32, 64), 32), ((200, 500), 300), ((7, 1500), 1100), ((1000, 1200), 900), ((2, 700), 1900), ((300, 3000), 1)]
CONVOLUTIONS = [
    ((8, 14, 14, 6), 16, 5),
    ((32, 30, 30, 40), 56, 3),
    ((16, 64, 64, 3), 24, 5, 2),
    ((16, 14, 14, 192), 320, 1),
]
POOLS = [((8, 14, 14, 6), 0, 2, 2), ((32, 55, 55, 48), 0, 3, 2), ((32, 28, 28, 1), 0, 3, 2)]
SPATIAL = {
    "ConvTranspose2d": fb.ConvTranspose2d(24, 4, stride=2, padding=1),
    "grouped Conv2d": fb.Conv2d(48, 3, padding=1, groups=4),
    "AvgPool2d": fb.AvgPool2d(3, 2, 1),
    "Upsample": fb.Upsample(2),
    "bilinear Upsample": fb.Upsample(2, "bilinear"),
    "Concat": fb.Concat([], [fb.ReLU()]),
    "Rescale": fb.Rescale(0.5, 1),
}
FLAT = [fb.LayerNorm(), fb.Dropout(), fb.Softmax(), fb.LeakyReLU(), fb.Sigmoid(), fb.SiLU(), fb.ELU(), fb.Softplus()]
LAYERS = [
    *((name, layer, [(8, 9, 9, 12), (32, 28, 28, 48)]) for name, layer in SPATIAL.items()),
    *((name, SPATIAL[name], [(16, 60, 60, 3)]) for name in ("AvgPool2d", "bilinear Upsample", "Concat")),
    *((type(layer).__name__, layer, [(8, 50, 12), (32, 900, 48)]) for layer in (fb.MaxPool1d(2), fb.AvgPool1d(2))),
    *((type(layer).__name__, layer, [(32, 100), (2000, 700)]) for layer in FLAT),
]
MORE_SPATIAL = {
    "GroupNorm": fb.GroupNorm(4),
    "InstanceNorm": fb.InstanceNorm(),
    "GlobalMaxPool": fb.GlobalMaxPool(),
    "AdaptiveAvgPool": fb.AdaptiveAvgPool(5),
    "Resize": fb.Resize((20, 37), "bilinear"),
    "reflecting Conv2d": fb.Conv2d(24, 3, padding=1, padding_mode="reflect"),
    "ChannelDropout": fb.ChannelDropout(),
    "Scale": fb.Scale(),
    "PReLU": fb.PReLU(),
}
VOLUMES = [fb.Conv3d(24, 3, padding=1), fb.ConvTranspose3d(12, 2, stride=2), fb.MaxPool3d(2), fb.AvgPool3d(2)]
MORE_FLAT = [fb.ReLU6(), fb.Hardswish(), fb.Hardsigmoid(), fb.Mish(), fb.SELU(), fb.LogSoftmax(), fb.RMSNorm()]
MORE_LAYERS = [
    *((name, layer, [(8, 9, 9, 12), (32, 28, 28, 48)]) for name, layer in MORE_SPATIAL.items()),
    *((type(layer).__name__, layer, [(4, 6, 8, 8, 4), (4, 16, 24, 24, 32)]) for layer in VOLUMES),
    *((type(layer).__name__, layer, [(32, 100), (2000, 700)]) for layer in MORE_FLAT),
    ("ConvTranspose1d", fb.ConvTranspose1d(24, 4, stride=2), [(8, 50, 12), (32, 900, 48)]),
]
SKLEARN_FITS = [
    *(
        SklearnFit(rows, features, hidden, dtype, epochs)
        for rows, features, hidden, epochs in [
            (300, 10, (20,), 100),
            (1800, 64, (100,), 30),
            (40_000, 30, (64, 32), 2),
            (10_000, 784, (256, 128), 1),
            (2000, 1000, (1024, 1024), 1),
        ]
        for dtype in (np.float32, np.float64)
    ),
    SklearnFit(5000, 20, (100, 50), np.float64, 10, "sgd", is_regression=True),
    SklearnFit(1000, 40, (50,), np.float64, 50, "lbfgs"),
    SklearnFit(3000, 30_000, (100,), np.float64, 1, density=0.003),
    SklearnFit(10_000, 2000, (50,), np.float32, 2, density=0.02),
]
SOME = ["tiny-mlp", "mlp", "odd-mlp", "lenet5", "odd-convnet", "resnet20", "bottlenecks", "separable", "signal"]

INTERFACES = {
    "kernels": by_name(
        [
            Kernel(name, shape, first)
            for name in ("im2row", "col2im", "bias_grad", "hadamard")
            for shape in IMAGES
            for first in (False, True)
        ],
        lambda case: f"{case.name} {sizes(case.shape)}{layout(case)}",
    ),
    "ops": by_name(
        [
            Op(name, is_backward, *form, channels_first=first)
            for name, forms in (("dense", DENSE), ("conv2d", CONVOLUTIONS), ("max_pool2d", POOLS))
            for form in forms
            for is_backward in (False, True)
            for first in ((False,) if name == "dense" else (False, True))
        ],
        lambda case: f"{case.name}{'_backward' * case.is_backward} {sizes(case.shape)}{layout(case)}",
    ),
    "predict": {
        f"{name} batch {batch}": Job("predict", name, batch)
        for name, batch in [*((name, batch) for name in [*SOME, "vgg"] for batch in (1, 200)), ("resnet18", 1)]
    },
    "loop": {name: Job("loop", name) for name in SOME},
    "float64": {name: Job("step", name, dtype=np.float64) for name in SOME},
    "projects": projects.PROJECTS,
    "more parts": {
        f"{name} {sizes(shape)}": OneLayer(layer, shape) for name, layer, shapes in MORE_LAYERS for shape in shapes
    },
    "parts": {
        **{f"{name} {sizes(shape)}": OneLayer(layer, shape) for name, layer, shapes in LAYERS for shape in shapes},
        **{
            f"{name} {sizes(shape)}": OneLoss(name, shape)
            for name in ("BinaryCrossEntropy", "MAE", "Huber")
            for shape in [(64, 1), (50_000, 1), (2000, 500)]
        },
        **{
            f"{name} {work}": OneOptimizer(name, work)
            for name in ("AdamW", "RMSprop")
            for work in ("lenet5", "wide-mlp")
        },
    },
    "fit": {
        name: Job("fit_bytes", name, rows)
        for name, rows in [("tiny-mlp", 64_000), ("mlp", 25_600), ("lenet5", 12_800), ("atari", 960)]
    },
    "sklearn": by_name(
        SKLEARN_FITS,
        lambda c: f"{c.rows}x{c.features}{' sparse' * (c.density < 1)} {sizes(c.hidden)} {c.dtype.__name__} {c.solver}",
    ),
    "torch.compile": {
        name: TorchScript(name)
        for name in [*workloads.WORKLOADS, "odd-mlp", "small-batch-mlp", "wide-head"]
        if name != "tiny-mlp"
    },
    "torch.mixed": {
        name: TorchScript(name) for name in ("mish_mlp", "gated_mlp", "recurrent", "transformer", "mobile")
    },
}
