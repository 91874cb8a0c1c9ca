"""Seeded random functions, with shared weights, broadcasting, slices, and several inputs and outputs.

A function spells everything through `xp`, and its choices depend on shapes alone, so PyTorch can run the same one.
"""

import math
from typing import NamedTuple

import numpy as np

import fastbp as fb

MOST_ELEMENTS = 600  # in a sample
CHOICES = 2  # that an index may take: every axis that it is used on has at least so many


class Symbolic:
    """The `xp` for fastbp."""

    stop_gradient = staticmethod(fb.stop_gradient)
    Parameter = fb.Parameter

    def __getattr__(self, name):
        return getattr(np, name)

    def constant(self, array):
        return array

    def call(self, layer, x):
        return layer(x)

    def index(self, x, key):
        return x[key]


UNARY = [
    lambda xp, a: xp.tanh(a) * 2 - 0.5,
    lambda xp, a: xp.sin(a) + xp.cos(2 * a),
    lambda xp, a: xp.exp(-xp.abs(a)) - xp.expm1(-xp.square(a)),
    lambda xp, a: xp.log(a**2 + 1) + xp.log1p(xp.abs(a)),
    lambda xp, a: xp.sqrt(a * a + 0.1) * xp.sign(a + 0.01),
    lambda xp, a: xp.clip(a, -0.3, 0.8) + (a * a + 0.5) ** 0.3,
    lambda xp, a: xp.where((a > 0.2) & ~(a >= 0.9), a, -a / 3),
    lambda xp, a: a * (a < 0.1) + 2 ** xp.tanh(a),
    lambda xp, a: a + xp.stop_gradient(xp.tanh(a)) * a / 2,
]
BINARY = [
    lambda xp, a, b: a + b,
    lambda xp, a, b: b - a,
    lambda xp, a, b: xp.tanh(a) * b,
    lambda xp, a, b: a / (1 + b * b),
    lambda xp, a, b: xp.maximum(a, b + 0.01),
    lambda xp, a, b: xp.minimum(b, a + 0.01),
    lambda xp, a, b: xp.where(b > 0.01, a, 0.3 * b),
]


class Writer:
    """Each move makes a new tensor from the first that it is given, or None if that has the wrong shape."""

    def __init__(self, seed, xp, tensors, indices):
        self.rng = np.random.default_rng([seed, 1])
        self.xp = xp
        self.tensors = tensors
        self.indices = indices
        self.layers = []  # with the channels and the axes that they take
        self.parameters = {}  # by shape

    def pick(self, members):
        return members[self.rng.integers(len(members))]

    def axis(self, a):
        return int(self.rng.integers(1, a.ndim))

    def weights(self, shape):
        """A constant, a new Parameter or one that is shared."""
        initial = self.rng.standard_normal(shape) / math.sqrt(shape[0] if shape else 1)
        if self.rng.random() < 0.3:
            return self.xp.constant(initial)
        if shape not in self.parameters:
            self.parameters[shape] = self.xp.Parameter(initial, f"p{len(self.parameters)}")
        return self.parameters[shape]

    def unary(self, a):
        return self.pick(UNARY)(self.xp, a)

    def with_weights(self, a):
        sizes = a.shape[self.rng.integers(1, a.ndim + 1) :]
        return self.pick(BINARY)(self.xp, a, self.weights(tuple(self.pick([size, size, 1]) for size in sizes)))

    def with_another(self, a):
        b = self.pick(self.tensors)
        a, b = (a, b) if a.ndim >= b.ndim else (b, a)
        b = self.xp.index(b, (slice(None), *[None] * (a.ndim - b.ndim)))
        clashes = tuple(axis for axis in range(1, a.ndim) if a.shape[axis] not in (1, b.shape[axis]))
        return self.pick(BINARY)(self.xp, a, self.xp.mean(b, axis=clashes, keepdims=True) if clashes else b)

    def reduction(self, a):
        axes = tuple({self.axis(a), self.axis(a)})
        keeps = self.pick([True, False]) or len(axes) == a.ndim - 1
        return self.pick([self.xp.sum, self.xp.mean, self.xp.max, self.xp.min])(a, axis=axes, keepdims=keeps)

    def slicing(self, a):
        spans = [slice(None), slice(None, None, 2), slice(None, None, -1), slice(-2, None), slice(-1, None, -2)]
        key = [self.pick([*spans, slice(1, None), -1] if size > 1 else spans) for size in a.shape[1:]]
        if a.ndim < 4 and (self.rng.random() < 0.3 or all(entry == -1 for entry in key)):
            key.insert(self.rng.integers(len(key) + 1), None)
        return self.xp.index(a, (slice(None), *key))

    def reshaping(self, a):
        size = math.prod(a.shape[1:])
        factor = self.pick([n for n in range(1, size + 1) if size % n == 0])
        return a.reshape(-1, *self.pick([(size,), (factor, size // factor)]))

    def transposing(self, a):
        return self.xp.transpose(a, (0, *(1 + self.rng.permutation(a.ndim - 1)).tolist()))

    def product(self, a):
        size, columns = a.shape[-1], self.pick([1, 4, 19])
        return a @ (self.weights((size, columns)) if self.rng.random() < 0.6 else self.weights((columns, size)).T)

    def joining(self, a):
        b = self.pick([b for b in self.tensors if b.shape[1:] == a.shape[1:]])
        join = self.pick([self.xp.concatenate, self.xp.stack] if a.ndim < 4 else [self.xp.concatenate])
        return join([a, -b], axis=self.axis(a))

    def splitting(self, a):
        if a.shape[axis := self.axis(a)] % 2:
            return None
        value, gate = self.xp.split(a, 2, axis=axis)
        return value * self.xp.tanh(gate)

    def padding(self, a):
        widths = [(0, 0), *(tuple(self.rng.integers(3, size=2).tolist()) for _ in a.shape[1:])]
        return self.xp.pad(a, widths, constant_values=self.pick([0, 0.7]))

    def taking(self, a):
        if a.shape[axis := self.axis(a)] < CHOICES:
            return None
        key = [slice(None) if each in (0, axis) else None for each in range(a.ndim)]
        return self.xp.take_along_axis(a, self.xp.index(self.indices, tuple(key)), axis)

    def layer(self, a):
        form = a.shape[-1], a.ndim
        fitting = [layer for layer, own in self.layers if own == form]
        if fitting and self.rng.random() < 0.6:
            return self.xp.call(self.pick(fitting), a)
        name, units = f"layer{len(self.layers)}", self.pick([a.shape[-1], 3, 16])
        convolution = {3: fb.Conv1d, 4: fb.Conv2d}.get(a.ndim)
        linear = convolution(units, 3, padding=1) if convolution and self.rng.random() < 0.7 else fb.Dense(units)
        following = [fb.ReLU(), fb.GELU(), fb.Sigmoid(), fb.BatchNorm(0.1), fb.LayerNorm(0.1), fb.Softmax()]
        following += [
            fb.Mish(),
            fb.SELU(),
            fb.PReLU(),
            fb.GroupNorm(1, 0.1),
            fb.RMSNorm(0.1),
            fb.Scale(),
            fb.LogSoftmax(),
        ]
        following += (
            [fb.InstanceNorm(0.1), fb.AdaptiveAvgPool(3), fb.Resize(4)]
            if convolution and min(a.shape[1:-1]) > 1
            else []
        )
        following += [fb.MaxPool2d(2, padding=1), fb.AvgPool2d(2, padding=1)] if a.ndim == 4 else []
        layer = fb.Sequential([linear, *(self.pick(following) for _ in range(self.rng.integers(3)))], name=name)
        self.layers.append((layer, form))
        return self.xp.call(layer, a)

    def write(self):
        moves = [self.unary, self.with_weights, self.reduction, self.slicing, self.reshaping, self.transposing]
        moves += [self.product, self.joining, self.splitting, self.padding, self.taking]
        moves += [self.with_another, self.layer] * 3
        self.tensors.append(self.layer(self.tensors[0]))
        for _ in range(self.rng.integers(6, 20)):
            made = self.pick(moves)(self.pick(self.tensors[-self.pick([1, 1, 3, 100]) :]))
            if made is not None and made.ndim > 1 and math.prod(made.shape[1:]) <= MOST_ELEMENTS:
                self.tensors.append(made)
        return {"last": self.tensors[-1], "any": self.pick(self.tensors), "mixed": self.with_another(self.tensors[2])}


class RandomGraph(NamedTuple):
    seed: int
    x: dict

    @staticmethod
    def of(seed, batch=None):
        rng = np.random.default_rng(seed)
        batch = batch or int(rng.choice([2, 3, 7, 33]))
        shapes = {"image": rng.integers(2, 6, size=rng.integers(1, 4)), "table": [rng.choice([1, 6, 40])]}
        x = {key: rng.standard_normal((batch, *shape)) for key, shape in shapes.items()}
        return RandomGraph(seed, x | {"indices": rng.integers(-CHOICES, CHOICES, size=(batch, 3))})

    def function(self, xp):
        return lambda image, table, indices: Writer(self.seed, xp, [image, table], indices).write()

    def network(self, dtype=np.float64, **options):
        shapes = {key: array.shape[1:] for key, array in self.x.items()}
        net = fb.Network(self.function(Symbolic()), shapes, dtype, self.seed, **options)
        # With shifts of 0, a batch norm's results can cancel, and leave the slope of `abs` to rounding.
        net.load_state_dict({name: array + 0.03 for name, array in net.state_dict().items()})
        return net

    def deltas(self, net):
        rng, batch = np.random.default_rng([self.seed, 2]), len(self.x["table"])
        return {key: rng.standard_normal((batch, *shape)) for key, shape in net.output_shape.items()}

    def run(self, net):
        """A pass in training, its gradients, the running statistics that it leaves, and then a prediction."""
        results = {f"forward {key}": y for key, y in net.forward(self.x).items()}
        gradients = net.backward(self.deltas(net))
        results |= {f"∂{key}": gradients[key] for key in ("image", "table")}
        results |= {f"∂{name}": gradient for name, gradient in net.gradients().items()}
        return results | net.state_dict() | {f"predict {key}": y for key, y in net.predict(self.x).items()}
