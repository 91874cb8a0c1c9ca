"""Dense, convolution and pooling on plain arrays, through every algorithm and schedule."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp as fb
from fastbp import ops
from fastbp.kernels import matmul
from fastbp.runtime.fetching import ERRANDS
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.workspace import Workspace
from fastbp.simd.cpu import CPU
from fastbp.simd.values import TileShape
from tests import twins
from tests.helpers import assert_close, at_page_end, guarded, kernels_of
from tests.strategies import channel_counts, seeds, slidings


def normal(rng, dtype, *shape):
    return at_page_end(rng.standard_normal(shape).astype(dtype))


@pytest.mark.parametrize("tile", CPU.tiles, ids=str)
def test_the_micro_kernel_on_every_partial_tile(rng, dtype, tile):

    shape, depth, stride = TileShape(*tile, CPU.lanes(dtype)), 11, 131
    a, b, bias = (rng.standard_normal(size).astype(dtype) for size in [(20, stride), (depth + 1, stride), stride])
    cases = [(rows, columns) for rows in range(1, shape.rows + 2) for columns in range(1, shape.width + 2)]
    results, plan, offsets = (
        np.ones((len(cases), 12, stride), dtype),
        Plan(Sizing.exactly(1, 1), dtype),
        np.arange(20) * stride,
    )
    block = plan.split(1)
    for c, (rows, columns) in zip(results, cases, strict=True):
        left, sizes = matmul.Left(a, offsets, np.arange(depth)), matmul.Extents(1, rows, columns, depth, 4, shape.width)
        block.call(
            matmul.multiply,
            shape,
            left,
            matmul.Right(b, stride),
            matmul.Result(c, offsets, 0, 1),
            sizes,
            matmul.Finish(bias),
            ERRANDS,
        )
    Program(plan).run(Workspace(), 1, {})
    for c, (rows, columns) in zip(results, cases, strict=True):
        truth = a[:rows, :depth].astype(float) @ b[:depth, :columns] + bias[:columns] + 1
        assert_close(c[:rows, :columns], truth, floor=1)
        c[:rows, :columns] = 1
    assert (results == 1).all()


def check_dense(rng, dtype, rows, inputs, outputs):
    a, w, b, delta = (normal(rng, dtype, *s) for s in [(rows, inputs), (inputs, outputs), (outputs,), (rows, outputs)])
    with guarded((rows, outputs), dtype) as z:
        ops.dense(a, w, b, out=z)
    a64, delta64 = a.astype(float), delta.astype(float)
    truths = a64 @ w + b, delta64 @ w.T, a64.T @ delta, delta64.sum(0)
    for actual, truth in zip((z, *ops.dense_backward(delta, a, w)), truths, strict=True):
        assert_close(actual, truth, floor=1)


@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), seeds)
def test_dense(dtype, rows, inputs, outputs, seed):
    check_dense(np.random.default_rng(seed), dtype, rows, inputs, outputs)


@pytest.mark.parametrize("threads", [1, 3, 7, 32])
@pytest.mark.parametrize("sizes", [(1, 1031, 521), (67, 1543, 101), (131, 37, 4099), (5003, 263, 401), (100_003, 3, 2)])
def test_large_dense(rng, dtype, sizes, threads):
    fb.set_num_threads(threads)
    check_dense(rng, dtype, *sizes)


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("few", [1, 2, 3, 4, 7, 16, 31])
def test_dense_with_few_rows_inputs_or_outputs(rng, dtype, few, threads):
    fb.set_num_threads(threads)
    for sizes in [(few, 2077, 203), (few, 37, 2077), (few, 9, 2077), (53, 2077, few), (53, few, 2077)]:
        check_dense(rng, dtype, *sizes)


@pytest.mark.parametrize("sizes", [(1, 10**6, 1), (3, 200_000, 40)])
def test_long_dot_products_keep_their_digits(sizes):
    rows, depth, columns = sizes
    a, w = np.full((rows, depth), 0.1, np.float32), np.full((columns, depth), 0.3, np.float32)
    truth = np.full((rows, columns), depth * float(a[0, 0]) * float(w[0, 0]))
    assert_close(ops.dense(a, w.T), truth)
    assert_close(ops.dense_backward(a, truth.astype(np.float32), w)[0], truth)


@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_of_a_few_positions_reads_large_filters_in_place(rng, dtype, stride):
    check_convolution(rng, dtype, (1, 3, 4, 101), (2, 3), 131, stride=(stride, stride), padding=((1, 1), (0, 2)))


def check_convolution(rng, dtype, x_shape, kernel, filters, groups=1, **sliding):
    x, w = normal(rng, dtype, *x_shape), normal(rng, dtype, *kernel, x_shape[3] // groups, filters)
    b = normal(rng, dtype, filters)
    truth = twins.conv2d(x, w, b, groups=groups, **sliding)
    with guarded(truth.shape, dtype) as y:
        ops.conv2d(x, w, b, groups=groups, **sliding, out=y)
    assert_close(y, truth, floor=1)
    delta = normal(rng, dtype, *y.shape)
    gradients = ops.conv2d_backward(delta, x, w, groups=groups, **sliding)
    for actual, truth in zip(gradients, twins.conv2d(x, w, b, delta, groups, **sliding), strict=True):
        assert_close(actual, truth, floor=1)


@given(slidings(), st.integers(1, 7), channel_counts, channel_counts, seeds)
def test_convolution(dtype, case, batch, channels, filters, seed):
    size, kernel, sliding = case
    check_convolution(np.random.default_rng(seed), dtype, (batch, *size, channels), kernel, filters, **sliding)


@given(slidings(), st.integers(1, 4), st.sampled_from([2, 3, 19]), *[st.sampled_from([1, 1, 2, 9])] * 2, seeds)
def test_grouped_and_depthwise_convolution(dtype, case, batch, groups, inputs, outputs, seed):
    (size, kernel, sliding), rng = case, np.random.default_rng(seed)
    check_convolution(rng, dtype, (batch, *size, groups * inputs), kernel, groups * outputs, groups, **sliding)


WINOGRAD = [
    ((6, 16, 16, 32), (3, 3), 32, 1),
    ((7, 19, 23, 37), (3, 3), 53, 0),
    ((3, 67, 61, 32), (3, 3), 48, 2),
    ((1, 150, 170, 32), (3, 3), 32, 1),
    ((9, 7, 7, 211), (3, 3), 197, 1),
    ((24, 4, 4, 256), (3, 3), 256, 1),
    ((6, 13, 14, 48), (5, 5), 40, 2),
    ((6, 12, 12, 64), (3, 3), 64, 4),
    ((6, 1, 97, 64), (1, 5), 48, 0),
]


@pytest.mark.parametrize("threads", [1, 3, 7, 32])
@pytest.mark.parametrize(("x_shape", "kernel", "filters", "padding"), WINOGRAD)
def test_winograd(rng, dtype, x_shape, kernel, filters, padding, threads):
    fb.set_num_threads(threads)
    assert "winograd" in {
        call[2] for call in kernels_of([fb.Conv2d(filters, kernel, stride=1, padding=padding)], x_shape[1:], x_shape[0])
    }
    check_convolution(rng, dtype, x_shape, kernel, filters, padding=[(padding, padding)] * 2)


@pytest.mark.parametrize("dilation", [2, 3, 4])
def test_dilated_signals(rng, dtype, dilation):
    sliding = {"dilation": (1, dilation), "padding": ((0, 0), (dilation, dilation))}
    check_convolution(rng, dtype, (6, 1, 100, 48), (1, 3), 64, **sliding)


@pytest.mark.parametrize("threads", [1, 3, 32])
def test_strided_convolution_with_large_filters(rng, dtype, threads):
    fb.set_num_threads(threads)
    check_convolution(rng, dtype, (3, 9, 10, 131), (3, 3), 149, stride=(2, 2), padding=((1, 1), (1, 1)))


@pytest.mark.parametrize("threads", [1, 3, 32])
@pytest.mark.parametrize(
    ("x_shape", "kernel", "filters", "stride", "padding"),
    [((32, 84, 85, 4), (8, 8), 32, 4, 0), ((12, 21, 22, 33), (4, 4), 65, 2, 1), ((6, 41, 40, 24), (7, 7), 64, 2, 3)],
)
def test_strided_winograd(rng, dtype, x_shape, kernel, filters, stride, padding, threads):
    fb.set_num_threads(threads)
    calls = kernels_of([fb.Conv2d(filters, kernel, stride=stride, padding=padding)], x_shape[1:], x_shape[0])
    assert {"forward", "backward"} <= {call[1] for call in calls if call[2] == "winograd"}
    check_convolution(rng, dtype, x_shape, kernel, filters, stride=(stride, stride), padding=[(padding, padding)] * 2)


@pytest.mark.parametrize("threads", [1, 3, 32])
@pytest.mark.parametrize("rows", [1, 7, 16])
def test_few_rows_through_large_weights(rng, dtype, rows, threads):
    fb.set_num_threads(threads)
    check_convolution(rng, dtype, (rows, 1, 1, 331), (1, 1), 601)
    check_convolution(rng, dtype, (1, 1, rows, 601), (1, 1), 331, stride=(1, 2))


@pytest.mark.parametrize("filters", [1, 2, 3, 6])
def test_few_filters(rng, dtype, filters):
    check_convolution(rng, dtype, (3, 9, 24, 2), (3, 5), filters, padding=((1, 1), (2, 2)))
    check_convolution(rng, dtype, (3, 9, 29, 1), (2, 7), filters, stride=(1, 2))


@given(slidings(pooling=True), st.integers(1, 4), channel_counts, seeds)
def test_max_pool(dtype, case, batch, channels, seed):
    (size, kernel, sliding), rng = case, np.random.default_rng(seed)
    x = at_page_end(rng.integers(-9, 0, (batch, *size, channels)).astype(dtype))  # with many ties
    truth = twins.max_pool2d(x, kernel, **sliding)
    delta = normal(rng, dtype, *truth.shape)
    with guarded(truth.shape, dtype) as y, guarded(x.shape, dtype) as dx:
        ops.max_pool2d(x, kernel, **sliding, out=y)
        ops.max_pool2d_backward(delta, x, kernel, **sliding, out=dx)
    np.testing.assert_array_equal(y, truth)
    assert_close(dx, twins.max_pool2d(x, kernel, delta, **sliding))
    x, delta, y, dx = (np.moveaxis(images, 3, 1) for images in (x, delta, y, dx))
    np.testing.assert_array_equal(ops.max_pool2d(x, kernel, **sliding, channels_first=True), y)
    assert_close(ops.max_pool2d_backward(delta, x, kernel, **sliding, channels_first=True), dx)


def test_channels_first(rng):
    x, w, delta = (rng.standard_normal(shape) for shape in [(2, 6, 7, 4), (3, 2, 2, 6), (2, 4, 6, 6)])
    first = lambda images: images.transpose(0, 3, 1, 2)  # noqa: E731
    options, w_first = {"groups": 2, "channels_first": True}, w.transpose(3, 2, 0, 1)
    assert_close(ops.conv2d(first(x), w_first, **options), first(twins.conv2d(x, w, 0, groups=2)))
    dx, dw, db = twins.conv2d(x, w, 0, delta, groups=2)
    gradients = ops.conv2d_backward(first(delta), first(x), w_first, **options)
    for actual, truth in zip(gradients, (first(dx), dw.transpose(3, 2, 0, 1), db), strict=True):
        assert_close(actual, truth)
    pooled = ops.max_pool2d(x, 2)
    assert_close(ops.max_pool2d(first(x), 2, channels_first=True), first(pooled))
    dx = ops.max_pool2d_backward(first(pooled), first(x), 2, channels_first=True)
    assert_close(dx, first(ops.max_pool2d_backward(pooled, x, 2)))


def test_the_convolution_twin_agrees_with_finite_differences(rng):
    x, w, b, delta = (rng.standard_normal(shape) for shape in [(2, 5, 4, 4), (3, 2, 2, 2), (2,), (2, 3, 3, 2)])
    options = {"groups": 2, "stride": (2, 1), "padding": ((1, 1), (0, 1)), "dilation": (1, 2)}
    for array, gradient in zip((x, w, b), twins.conv2d(x, w, b, delta, **options), strict=True):
        assert_close(
            gradient, twins.finite_differences(lambda: np.vdot(twins.conv2d(x, w, b, **options), delta), array), 1e-7
        )


def test_empty_batches():
    x, w = np.ones((0, 5, 5, 2)), np.ones((3, 3, 2, 4))
    assert ops.conv2d(x, w).shape == (0, 3, 3, 4)
    assert ops.im2row(x, 3).shape == (0, 18)
    assert not ops.conv2d_backward(np.ones((0, 3, 3, 4)), x, w)[1].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dense(np.ones((2, 3)), np.ones((4, 5))), r"got \(2, 3\) and \(4, 5\)"),
        (lambda: ops.dense(np.ones((2, 3)), np.ones((3, 5)), np.ones(4)), r"b of shape \(5,\)"),
        (lambda: ops.dense_backward(np.ones((3, 5)), np.ones((2, 3)), np.ones((3, 5))), r"delta of shape \(2, 5\)"),
        (lambda: ops.conv2d(np.ones((1, 3, 8, 8)), np.ones((3, 3, 3, 4))), "3 channels.*channels_first=False"),
        (lambda: ops.conv2d(np.ones((1, 8, 8, 4)), np.ones((3, 3, 2, 5)), groups=2), "divide into 2 groups"),
        (lambda: ops.max_pool2d(np.ones((1, 8, 8, 4)), 2, padding=2), "less than the window"),
        (lambda: ops.max_pool2d_backward(np.ones((1, 3, 4, 4)), np.ones((1, 8, 8, 4)), 2), "delta of shape"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
