"""Convolutions that leave out the padding, and gradients that take only a max-pool's winners."""

import math
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp as fb
from fastbp.lowering import pooled_gradient, thresholds
from tests import twins
from tests.helpers import assert_close, kernels_of
from tests.kernels.test_products import check_convolution
from tests.strategies import seeds, slidings


@given(slidings(), st.sampled_from([3, 6, 24]), st.sampled_from([(1, 5, 7), (1, 17, 3), (19, 1, 1), (3, 2, 9)]), seeds)
def test_regions_of_any_window(dtype, case, batch, channels, seed):
    (size, kernel, sliding), (groups, inputs, outputs) = case, channels
    fb.ops.graphs._program.cache_clear()
    with mock.patch.object(thresholds, "WORTH_CLIPPING", math.inf):
        shape = batch, *size, groups * inputs
        check_convolution(np.random.default_rng(seed), dtype, shape, kernel, groups * outputs, groups, **sliding)


@pytest.mark.parametrize("threads", [1, 3, 24])
@pytest.mark.parametrize("stride", [1, 2])
def test_regions_share_large_filters(rng, dtype, threads, stride):
    fb.set_num_threads(threads)
    sliding = {"stride": (stride, stride), "dilation": (3, 2), "padding": ((3, 3), (2, 2))}
    check_convolution(rng, dtype, (24, 4, 5, 131), (3, 3), 149, **sliding)


@pytest.mark.parametrize(
    "layer",
    [fb.Conv2d(32, 3, padding=1, groups=32), fb.Conv2d(32, 3, stride=2, padding=1, groups=32)],
    ids=["plain", "strided"],
)
def test_depthwise_layers_make_no_padded_copy(layer):
    assert "im2row" not in {body for *_, body in kernels_of([fb.Conv2d(32, 1), layer], (16, 16, 32), batch=24)}


def pooled_gradients(x, kernel, filters, sliding, pool, rng):
    """∂F and ∂b by fastbp and by NumPy."""
    net = fb.Network([fb.Conv2d(filters, kernel, **sliding), fb.MaxPool2d(**pool)], x.shape[1:], x.dtype, seed=0)
    w, b = net.state_dict().values()
    delta = rng.standard_normal(net.forward(x).shape).astype(x.dtype)
    net.backward(delta)
    z = fb.ops.conv2d(x, w, b, **sliding)  # with the same ties
    unpooled = fb.ops.max_pool2d_backward(delta, z, **pool)
    return net.gradients().values(), twins.conv2d(x, w, b, unpooled, **sliding)[1:]


@given(slidings(), st.integers(3, 7), st.integers(1, 7), st.integers(1, 9), st.integers(1, 3), st.booleans(), seeds)
def test_the_gradient_from_winners(dtype, case, batch, channels, filters, stride, ceil_mode, seed):
    (size, kernel, sliding), rng = case, np.random.default_rng(seed)
    sliding["dilation"] = sliding["dilation"][0], 1
    pool = {"kernel_size": (2, 3), "stride": stride, "padding": 1, "ceil_mode": ceil_mode}
    x = rng.standard_normal((batch, *size, channels)).astype(dtype)
    with mock.patch.object(pooled_gradient, "pays", return_value=True):
        for actual, truth in zip(*pooled_gradients(x, kernel, filters, sliding, pool, rng), strict=True):
            assert_close(actual, truth, floor=1)


def test_a_classic_convnet_takes_the_winners_alone():
    calls = kernels_of([fb.Conv2d(6, 5), fb.ReLU(), fb.MaxPool2d(2)], (28, 28, 1))
    assert {"pooled_gradient"} == {"pooled_gradient", "max_pool_backward"} & {body for *_, body in calls}


@pytest.mark.parametrize("wild", [np.nan, -np.inf])
def test_what_is_not_finite_shows_even_where_no_window_of_the_pool_lies(wild):
    net = fb.Network([fb.Conv2d(6, 5), fb.MaxPool2d(2)], (13, 13, 1), seed=0)
    x = np.ones((6, 13, 13, 1), np.float32)
    x[4, 12, 12] = wild
    with pytest.raises(FloatingPointError, match=r"gradient of 0\.weight"):
        fb.Trainer(net, fb.MSE(), fb.SGD()).step(x, np.zeros((6, 4, 4, 6)))
