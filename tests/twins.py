"""The mathematics in plain NumPy and float64, sharing no code with fastbp."""

import itertools
import math

import numpy as np

erf = np.vectorize(math.erf, otypes=[float])


def sigmoid(z):
    return np.exp(-np.logaddexp(0, -z))


def softmax(z):
    powers = np.exp(z - z.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


ACTIVATIONS = {
    "ReLU": lambda z: np.maximum(z, 0),
    "LeakyReLU": lambda z: np.where(z > 0, z, 0.01 * z),
    "Sigmoid": sigmoid,
    "Tanh": np.tanh,
    "GELU": lambda z: z * (1 + erf(z / 2**0.5)) / 2,
    "SiLU": lambda z: z * sigmoid(z),
    "ELU": lambda z: np.where(z > 0, z, np.expm1(np.minimum(z, 0))),
    "Softplus": lambda z: np.where(z > 20, z, np.logaddexp(0, z)),
}
SLOPES = {
    "ReLU": lambda z: 1.0 * (z > 0),
    "LeakyReLU": lambda z: np.where(z > 0, 1, 0.01),
    "Sigmoid": lambda z: sigmoid(z) * sigmoid(-z),
    "Tanh": lambda z: 1 - np.tanh(z) ** 2,
    "GELU": lambda z: (1 + erf(z / 2**0.5)) / 2 + z * np.exp(-z * z / 2) / (2 * np.pi) ** 0.5,
    "SiLU": lambda z: sigmoid(z) * (1 + z * sigmoid(-z)),
    "ELU": lambda z: np.exp(np.minimum(z, 0)),
    "Softplus": lambda z: np.where(z > 20, 1, sigmoid(z)),
}


def indices(x_shape, kernel, stride=(1, 1), padding=((0, 0), (0, 0)), dilation=(1, 1)):
    """The flat input index of each (n, oy, ox, ky·kw + kx, c), or -1 in the padding."""
    numbers = np.pad(np.arange(np.prod(x_shape)).reshape(x_shape), [(0, 0), *padding, (0, 0)], constant_values=-1)
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(numbers, spans, axis=(1, 2))
    windows = windows[:, :: stride[0], :: stride[1], :, :: dilation[0], :: dilation[1]]
    return np.moveaxis(windows.reshape(*windows.shape[:4], kernel[0] * kernel[1]), 3, 4)


def gather(x, u, fill=0.0):
    return np.append(x.astype(float).ravel(), fill)[u]


def scatter(values, u, x_shape):
    return np.bincount(u.ravel() + 1, values.ravel(), np.prod(x_shape) + 1)[1:].reshape(x_shape)


def conv2d(x, w, b, delta=None, groups=1, **sliding):
    """y, or with `delta` (∂x, ∂F, ∂b)."""
    u = indices(x.shape, w.shape[:2], **sliding)
    rows = gather(x, u).reshape(-1, u.shape[3], groups, w.shape[2])
    filters = w.astype(float).reshape(u.shape[3], w.shape[2], groups, -1)
    if delta is None:
        return np.einsum("ptgc,tcgf->pgf", rows, filters, optimize=True).reshape(*u.shape[:3], -1) + b
    d = delta.astype(float).reshape(len(rows), groups, -1)
    dx = scatter(np.einsum("pgf,tcgf->ptgc", d, filters, optimize=True), u, x.shape)
    return dx, np.einsum("ptgc,pgf->tcgf", rows, d, optimize=True).reshape(w.shape), d.sum(0).ravel()


def max_pool2d(x, kernel, delta=None, **sliding):
    u = indices(x.shape, kernel, **sliding)
    windows = gather(x, u, -np.inf)
    if delta is None:
        return windows.max(3)
    return scatter(delta.astype(float), np.take_along_axis(u, windows.argmax(3, keepdims=True), 3), x.shape)


def finite_differences(function, array, step=1e-6):
    """The gradient of `function()` with respect to an array that it reads."""
    gradient = np.zeros(array.shape)
    for index, sign in itertools.product(np.ndindex(array.shape), (1, -1)):
        original = array[index]
        array[index] = original + sign * step
        gradient[index] += sign * function() / (2 * step)
        array[index] = original
    return gradient
