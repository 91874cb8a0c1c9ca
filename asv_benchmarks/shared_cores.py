"""fastbp in turns with other libraries' threaded calls, and the four kernels in a NumPy network."""

import time
from functools import partial

import numpy as np

from fastbp import ops

from .cases import Job, Kernel, normal

CALLS = {
    "step mlp": Job("step", "mlp"),
    "step lenet5": Job("step", "lenet5"),
    "predict mlp": Job("predict", "mlp"),
    **{name: Kernel(name, (64, 14, 14, 16), False) for name in ("im2row", "col2im", "bias_grad", "hadamard")},
}
LIBRARIES = ["numpy", "scipy", "torch"]
NETWORKS = {"small": ((64, 8, 8, 1), 8), "medium": ((64, 14, 14, 16), 16), "large": ((128, 32, 32, 16), 64)}


def mean_seconds(*calls, seconds=0.5):
    """Of one turn of these calls. A median would hide the stalls."""
    for call in calls:
        call()  # compiles
    time.sleep(0.3)  # lets all threads go to sleep
    turns, start = 0, time.perf_counter()
    while time.perf_counter() - start < seconds:
        for call in calls:
            call()
        turns += 1
    return (time.perf_counter() - start) / turns


def product_in(library):
    a = normal(300, 300)
    if library == "scipy":
        from scipy.linalg.blas import sgemm

        return partial(sgemm, 1, a.T, a.T)
    if library == "torch":
        import torch

        return partial(torch.mm, torch.from_numpy(a), torch.from_numpy(a))
    return partial(np.matmul, a, a)


def cost_in_turns(name, library):
    """The time in turns, over the sum of the times apart."""
    ours, theirs = CALLS[name].prepare(), product_in(library)
    mean_seconds(ours, theirs, seconds=0.1)  # compiles what runs on the other pool
    return mean_seconds(ours, theirs) / (mean_seconds(ours) + mean_seconds(theirs))


class PlainNumpy:
    """The four kernels, with a stride of 1, no padding and ReLU."""

    @staticmethod
    def im2row(x, size):
        windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(1, 2))
        return windows.transpose(0, 1, 2, 4, 5, 3).reshape(-1, size * size * x.shape[3])

    @staticmethod
    def col2im(rows, shape, size):
        x, height, width = np.zeros(shape, rows.dtype), shape[1] - size + 1, shape[2] - size + 1
        rows = rows.reshape(-1, height, width, size, size, shape[3])
        for ky, kx in np.ndindex(size, size):
            x[:, ky : ky + height, kx : kx + width] += rows[:, :, :, ky, kx]
        return x

    @staticmethod
    def bias_grad(delta):
        return delta.sum(axis=0)

    @staticmethod
    def hadamard(delta, z, activation):
        return delta * (z > 0)


KERNELS = {"fastbp": ops, "numpy": PlainNumpy}


def network_gradients(size, kernels, dtype):
    """A function that takes examples/four_kernels.py's network forward and backward."""
    (shape, filters), kernels = NETWORKS[size], KERNELS[kernels]
    batch, height, width, channels = shape
    shapes = (9 * channels, filters), (9 * filters, filters), ((height - 4) * (width - 4) * filters, 2)
    w1, w2, w3 = (normal(rows, columns, dtype=dtype) / rows**0.5 for rows, columns in shapes)
    x, bias = normal(*shape, dtype=dtype), np.zeros(filters, dtype)

    def gradients():
        rows1 = kernels.im2row(x, 3)
        z1 = rows1 @ w1 + bias
        a1 = np.maximum(z1, 0).reshape(batch, height - 2, width - 2, filters)
        rows2 = kernels.im2row(a1, 3)
        z2 = rows2 @ w2 + bias
        a2 = np.maximum(z2, 0).reshape(batch, -1)
        delta3 = a2 @ w3 / batch
        delta2 = kernels.hadamard((delta3 @ w3.T).reshape(z2.shape), z2, "relu")
        delta1 = kernels.hadamard(kernels.col2im(delta2 @ w2.T, a1.shape, 3).reshape(z1.shape), z1, "relu")
        layers = (rows1, delta1), (rows2, delta2), (a2, delta3)
        return [(inputs.T @ delta, kernels.bias_grad(delta)) for inputs, delta in layers]

    return gradients


class InTurns:
    params, param_names, timeout = (list(CALLS), LIBRARIES), ("call", "library"), 600
    unit = "times the two apart"

    def track_cost(self, name, library):
        return cost_in_turns(name, library)


class FourKernelNetwork:
    params, param_names = (list(NETWORKS), list(KERNELS), ["float32", "float64"]), ("size", "kernels", "dtype")
    timeout = 600

    def setup(self, size, kernels, dtype):
        self.gradients = network_gradients(size, kernels, dtype)
        mean_seconds(self.gradients, seconds=0.1)

    def time_gradients(self, size, kernels, dtype):
        self.gradients()
