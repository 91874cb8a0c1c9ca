"""Memory, plans and compiled code grow no faster than the job."""

import functools
import itertools
import tracemalloc

import numpy as np
import pytest

import fastbp as fb
from fastbp import ops
from fastbp.runtime import compiler, layout
from fastbp.runtime.symbols import Buffer
from tests import twins
from tests.helpers import assert_close, training_program


def peak_bytes(function):
    function()  # compiles
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_wide_average(rng):
    x = rng.standard_normal((1, 65536, 1))

    def both_passes():
        net = fb.Network([fb.AvgPool1d(1000, stride=1)], x.shape[1:], np.float64)
        y = net.forward(x)
        return y.ravel(), net.backward(y).ravel()

    y, dx = both_passes()
    assert_close(y, np.convolve(x.ravel(), np.ones(1000) / 1000, "valid"))
    assert_close(dx, np.convolve(y, np.ones(1000) / 1000, "full"))
    assert peak_bytes(both_passes) < 100 * x.nbytes


@pytest.mark.parametrize(
    ("x_shape", "kernel", "filters", "groups", "sliding"),
    [
        ((2, 256, 256, 4), (3, 3), 4, 4, {"stride": (128, 128)}),
        ((2, 64, 64, 6), (32, 32), 4, 2, {"stride": (32, 32)}),
        ((2, 16, 16, 4), (3, 3), 4, 4, {"dilation": (400, 400), "padding": ((400, 400),) * 2}),
        ((1, 1, 1000, 16), (1, 500), 16, 1, {}),
    ],
    ids=["stride", "stride and kernel", "dilation", "long kernel"],
)
def test_an_extreme_convolution(rng, x_shape, kernel, filters, groups, sliding):
    x, w = rng.standard_normal(x_shape), rng.standard_normal((*kernel, x_shape[-1] // groups, filters))
    delta = rng.standard_normal(ops.conv2d(x, w, groups=groups, **sliding).shape)
    gradients = ops.conv2d_backward(delta, x, w, groups=groups, **sliding)
    for actual, truth in zip(gradients, twins.conv2d(x, w, 0, delta, groups, **sliding), strict=True):
        assert_close(actual, truth)
    program = training_program([fb.LayerNorm(), fb.Conv2d(filters, kernel, groups=groups, **sliding)], x_shape[1:], 2)
    assert len(list(program.calls())) < 1000
    assert program.workspace_size < 20 * (x.nbytes + w.nbytes) + 2**16


def test_placing_buffers_takes_comparisons_in_proportion_to_their_number():
    comparisons = itertools.count()

    class Time(float):
        def __le__(self, other):
            next(comparisons)
            return float(self) <= float(other)

    requests = {Buffer(64): (64, [Time(start), Time(start + 2)]) for start in range(3000)}
    offsets = list(layout._first_fit(requests)[0].values())
    assert all(len(set(offsets[start : start + 3])) == 3 for start in range(2998))
    assert next(comparisons) < 300 * len(requests)


def test_a_deep_network_still_gives_its_gradients(rng):
    net = fb.Network([fb.Residual([fb.Dense(2), fb.Rescale(0.01)])] * 300, 2, np.float64, seed=0)
    x, weights = rng.standard_normal((3, 2)), [w for name, w in net.state_dict().items() if name.endswith("weight")]
    jacobian = functools.reduce(np.matmul, [np.eye(2) + 0.01 * w for w in weights])
    net.forward(x)
    assert_close(net.backward(x), x @ jacobian.T)


@pytest.mark.parametrize(
    ("make", "truth"),
    [
        (fb.LeakyReLU, lambda z, slope: np.where(z > 0, z, slope * z)),
        (fb.ELU, lambda z, alpha: np.where(z > 0, z, alpha * np.expm1(z))),
        (lambda n: fb.Softplus(n, n), lambda z, n: np.where(n * z > n, z, np.logaddexp(0, n * z) / n)),
    ],
)
def test_an_activations_settings_compile_nothing(rng, make, truth):
    z, kernel_counts = rng.standard_normal((5, 7)), set()
    for number in (0.1, 0.25, 1.5):
        net = fb.Network([make(number)], 7, np.float64)
        assert_close(net.forward(z), truth(z, number))
        slopes = (truth(z + 1e-6, number) - truth(z - 1e-6, number)) / 2e-6
        assert_close(net.backward(z), z * slopes, 1e-8)
        assert_close(ops.hadamard(z, z, make(number)), z * slopes, 1e-8)
        dense = fb.Network([fb.Dense(7), make(number), fb.Dense(7)], 7, np.float64)
        assert fb.check_gradients(dense, z)
        fb.Trainer(dense, fb.MSE(), fb.SGD()).step(z, z)
        kernel_counts.add(len(compiler._addresses))
    assert len(kernel_counts) == 1
