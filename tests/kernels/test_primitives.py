"""The four kernels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp as fb
from fastbp import ops
from tests import twins
from tests.helpers import assert_close, at_page_end, guarded
from tests.strategies import channel_counts, seeds, slidings


@given(slidings(), st.integers(1, 4), channel_counts, seeds)
def test_im2row_and_col2im_match_their_twins_and_are_adjoint(dtype, case, batch, channels, seed):
    (size, kernel, sliding), rng = case, np.random.default_rng(seed)
    x = at_page_end(rng.standard_normal((batch, *size, channels)).astype(dtype))
    u = twins.indices(x.shape, kernel, **sliding).reshape(-1, kernel[0] * kernel[1] * channels)
    rows = at_page_end(rng.standard_normal(u.shape).astype(dtype))
    with guarded(u.shape, dtype) as gathered, guarded(x.shape, dtype) as scattered:
        ops.im2row(x, kernel, **sliding, out=gathered)
        ops.col2im(rows, x.shape, kernel, **sliding, out=scattered)
    np.testing.assert_array_equal(ops.im2row_indices(x.shape, kernel, **sliding), u)
    np.testing.assert_array_equal(gathered, twins.gather(x, u))
    assert_close(scattered, twins.scatter(rows, u, x.shape))
    left, right = np.vdot(gathered.astype(float), rows), np.vdot(x.astype(float), scattered)
    assert left == pytest.approx(
        right, abs=float(10 * np.finfo(dtype).eps * np.linalg.norm(gathered) * np.linalg.norm(rows))
    )


@pytest.mark.parametrize("channels_first", [False, True])
def test_both_are_products_with_an_explicit_matrix(rng, channels_first):
    x, options = rng.standard_normal((2, 5, 4, 3)), {"stride": (2, 1), "padding": 1, "channels_first": channels_first}
    u = ops.im2row_indices(x.shape, (3, 2), **options)
    m = (u.reshape(-1, 1) == np.arange(x.size)).astype(float)
    rows = rng.standard_normal(u.shape)
    assert_close(ops.im2row(x, (3, 2), **options).ravel(), m @ x.ravel())
    assert_close(ops.col2im(rows, x.shape, (3, 2), **options).ravel(), m.T @ rows.ravel())


@given(slidings(), st.integers(1, 3), channel_counts, seeds)
def test_channels_first_col2im_is_the_adjoint(case, batch, channels, seed):
    (size, kernel, sliding), rng = case, np.random.default_rng(seed)
    shape = batch, channels, *size
    indices = ops.im2row_indices(shape, kernel, **sliding, channels_first=True)
    rows = at_page_end(rng.standard_normal(indices.shape))
    with guarded(shape, float) as x:
        ops.col2im(rows, shape, kernel, **sliding, channels_first=True, out=x)
    assert_close(x.ravel(), np.bincount(indices.ravel() + 1, rows.ravel(), x.size + 1)[1:], floor=1)


def test_channels_first_orders_columns_by_channel(rng):
    x = rng.standard_normal((2, 3, 5, 6))
    np.testing.assert_array_equal(ops.im2row(x, 2, channels_first=True)[1], x[0, :, :2, 1:3].ravel())


@given(st.integers(0, 700), channel_counts, seeds)
def test_bias_grad(dtype, rows, channels, seed):
    delta = at_page_end(np.random.default_rng(seed).uniform(-1, 2, (rows, channels)).astype(dtype))
    with guarded((channels,), dtype) as out:
        ops.bias_grad(delta, out=out)
    assert_close(out, delta.sum(0, dtype=float))


@given(st.integers(1, 5), channel_counts, st.integers(1, 40), st.booleans(), seeds)
def test_bias_grad_of_images(dtype, batch, channels, side, first, seed):
    shape = (batch, channels, side, side) if first else (batch, side, side, channels)
    delta = at_page_end(np.random.default_rng(seed).uniform(-1, 2, shape).astype(dtype))
    assert_close(ops.bias_grad(delta, first), delta.sum((0, 2, 3) if first else (0, 1, 2), float), floor=1)


@pytest.mark.parametrize("channels", [1, 3, 17])
def test_bias_grad_is_accurate_over_millions_of_rows(channels):
    delta = np.full((3_000_001, channels), 0.1, np.float32)
    assert_close(ops.bias_grad(delta), delta.sum(0, dtype=float), 1e-6)


@pytest.mark.parametrize("name", twins.SLOPES)
def test_hadamard(rng, dtype, name):
    for size in (0, 1, 7, 16, 33, 1009):
        grad, z = (at_page_end(array) for array in (3 * rng.standard_normal((2, size))).astype(dtype))
        with guarded((size,), dtype) as out:
            ops.hadamard(grad, z, name.lower(), out=out)
        assert_close(out, grad * twins.SLOPES[name](z.astype(float)), floor=1)
    np.testing.assert_array_equal(ops.hadamard(grad, z, getattr(fb, name)()), out)


@pytest.mark.parametrize("name", twins.SLOPES)
def test_the_twins_slopes_are_derivatives(rng, name):
    z = rng.standard_normal(20)
    assert_close(twins.SLOPES[name](z), twins.finite_differences(lambda: twins.ACTIVATIONS[name](z).sum(), z), 1e-7)


@pytest.mark.parametrize("name", twins.ACTIVATIONS)
def test_activations_from_tiny_to_huge(dtype, name):
    z = np.outer([-1, 1], np.geomspace(1e-12, 1e12, 400)).astype(dtype)
    net, exact = fb.Network([getattr(fb, name)()], 400, dtype), z.astype(float)
    eps = np.finfo(dtype).eps
    np.testing.assert_allclose(net.forward(z), twins.ACTIVATIONS[name](exact), 20 * eps, 4 * eps)
    np.testing.assert_allclose(net.backward(np.ones_like(z)), twins.SLOPES[name](exact), 20 * eps, 20 * eps)
    assert np.isnan(net.forward(np.full((1, 400), np.nan))).all()


def test_an_output_may_overlap_an_input(rng):
    memory = rng.standard_normal(101)
    expected = memory[:-1] * (memory[1:] > 0)
    np.testing.assert_array_equal(ops.hadamard(memory[:-1], memory[1:], "relu", out=memory[1:]), expected)


def test_an_output_may_be_strided(rng):
    x, out = rng.standard_normal((2, 3, 4, 5)), np.zeros((12, 24), order="F")[:, ::2]
    expected = ops.im2row(x, 2, stride=(1, 2), channels_first=True)
    np.testing.assert_array_equal(ops.im2row(x, 2, stride=(1, 2), channels_first=True, out=out), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.im2row(np.ones((4, 4)), 2), r"\(N, H, W, C\)"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 5), "at least 5 cells"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 2, stride=0), "stride must be"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 2, padding=-1), "padding must be"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 2, padding=10**6), "over the limit"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 2, out=np.ones((9, 3))), r"out of shape \(9, 4\)"),
        (lambda: ops.im2row(np.ones((1, 4, 4, 1)), 2, out=np.ones((9, 4), "f")), "array of float64"),
        (lambda: ops.col2im(np.ones((8, 4)), (1, 4, 4, 1), 2), r"rows of shape \(9, 4\)"),
        (lambda: ops.hadamard(np.ones(3), np.ones(4), "relu"), r"z of shape \(3,\)"),
        (lambda: ops.hadamard(np.ones(3), np.ones(3), fb.Softmax()), "element-wise"),
        (lambda: ops.bias_grad(np.ones((2, 2), complex)), "real numbers"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
