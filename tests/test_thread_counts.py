"""Results do not depend on the machine: any batch size goes with any number of threads."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fastbp as fb
from fastbp import ops
from fastbp.lowering.shares import share_of_planes
from fastbp.runtime import sizing
from tests import twins
from tests.helpers import assert_close, parts_of
from tests.sweep import MOST, USUAL_PART_WORK, Case


def test_random_networks_give_what_one_thread_gives(sweep_seed, monkeypatch):
    case = Case.of(sweep_seed)
    case.check(case.run(threads=1), monkeypatch)


def test_ops_give_what_numpy_gives(sweep_seed):
    case, rng = Case.of(sweep_seed), np.random.default_rng(sweep_seed)
    fb.set_num_threads(case.threads)
    channels, filters = rng.choice([3, 24, 40], 2)
    x, w = rng.standard_normal((case.batch, 8, 6, channels)), rng.standard_normal((3, 3, channels, filters))
    b, delta = rng.standard_normal(filters), rng.standard_normal((case.batch, 6, 4, filters))
    a, d, indices = x[:, 0, 0], delta[:, 0, 0], twins.indices(x.shape, (3, 3))
    rows, pooled = twins.gather(x, indices), twins.max_pool2d(x, (2, 2), stride=(2, 2))
    pairs = [
        (ops.conv2d(x, w, b), twins.conv2d(x, w, b)),
        *zip(ops.conv2d_backward(delta, x, w), twins.conv2d(x, w, b, delta), strict=True),
        (ops.dense(a, w[0, 0], b), a @ w[0, 0] + b),
        *zip(ops.dense_backward(d, a, w[0, 0]), (d @ w[0, 0].T, a.T @ d, d.sum(0)), strict=True),
        (ops.max_pool2d(x, 2), pooled),
        (ops.max_pool2d_backward(pooled, x, 2), twins.max_pool2d(x, (2, 2), pooled, stride=(2, 2))),
        (ops.im2row(x, 3), rows.reshape(-1, 9 * channels)),
        (ops.col2im(rows.reshape(-1, 9 * channels), x.shape, 3), twins.scatter(rows, indices, x.shape)),
        (ops.bias_grad(d), d.sum(0)),
        (ops.hadamard(d, -d, "relu"), d * (d < 0)),
    ]
    for actual, truth in pairs:
        assert_close(actual, truth)


@pytest.mark.parametrize("threads", [5, 16, 64])
@pytest.mark.parametrize(
    ("batch", "side", "channels", "filters"),
    [(64, 12, 64, 64), (61, 13, 70, 45), (3, 30, 24, 130), (8, 8, 96, 96), (2, 6, 200, 190)],
)
def test_winograd_shared_out_among_many_parts(rng, threads, batch, side, channels, filters):
    fb.set_num_threads(threads)
    x, delta = (rng.standard_normal((batch, side, side, size), np.float32) for size in (channels, filters))
    w, b = rng.standard_normal((3, 3, channels, filters), np.float32), np.zeros(filters, np.float32)
    wide, padding = [array.astype(float) for array in (x, w, b, delta)], ((1, 1), (1, 1))
    assert_close(ops.conv2d(x, w, b, padding=1), twins.conv2d(*wide[:3], padding=padding))
    truths = twins.conv2d(*wide, padding=padding)
    for actual, truth in zip(ops.conv2d_backward(delta, x, w, padding=1), truths, strict=True):
        assert_close(actual, truth)


@pytest.mark.parametrize("threads", [2, 7, 64])
@pytest.mark.parametrize(("batch", "shape"), [(1, (24, 24, 12)), (3, (33, 33, 6)), (4, (997, 6)), (5, (16, 32, 18))])
def test_group_norm_on_pieces_of_samples(rng, threads, batch, shape):
    x, delta = rng.standard_normal((2, batch, *shape)) + 100 * rng.random((batch, *shape[:1], *[1] * (len(shape) - 1)))
    gamma, beta = rng.standard_normal((2, shape[-1]))
    net = fb.Network([fb.GroupNorm(3)], shape, np.float64, threads=threads)
    net.load_state_dict({"0.weight": gamma, "0.bias": beta})

    def mean(values):
        by_group = values.reshape(batch, -1, 3, shape[-1] // 3)
        return np.broadcast_to(by_group.mean((1, 3), keepdims=True), by_group.shape).reshape(x.shape)

    rescale = 1 / np.sqrt(mean((x - mean(x)) ** 2) + 1e-5)
    unit, scaled, others = (x - mean(x)) * rescale, delta * gamma, tuple(range(len(shape)))
    assert_close(net.forward(x), unit * gamma + beta)
    assert_close(net.backward(delta), (scaled - mean(scaled) - unit * mean(scaled * unit)) * rescale)
    assert_close(net.gradients()["0.weight"], (delta * unit).sum(others))
    assert_close(net.gradients()["0.bias"], delta.sum(others))


@pytest.mark.parametrize("threads", [2, 7, 64])
@pytest.mark.parametrize(("inputs", "outputs"), [(17, 3001), (48, 1500), (130, 777)])
def test_a_gradient_of_few_inputs_and_many_outputs(rng, threads, inputs, outputs):
    net = fb.Network([fb.Dense(outputs)], inputs, np.float64, threads=threads)
    check_step(net, rng.standard_normal((45, inputs)), rng.standard_normal((45, outputs)))


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (fb.Conv2d(64, 3, padding=2, dilation=2), (21, 22, 64)),
        (fb.Conv1d(64, 3, padding="causal", dilation=4), (301, 64)),
        (fb.Conv1d(64, 15, padding=7), (130, 32)),
        (fb.Conv1d(64, 11, padding="causal"), (130, 32)),
    ],
    ids=str,
)
def test_rearranged_convolutions_on_64_threads_with_blanks_and_fills(rng, layer, shape):
    full, exact = (
        fb.Network([layer], shape, np.float64, 0, threads, precision)
        for threads, precision in ((64, "full"), (1, "exact"))
    )
    for batch in (13, 1, 63, 5):
        x, delta = rng.standard_normal((batch, *shape)), rng.standard_normal((batch, *full.output_shape))
        x[1::4] = 0
        x[2::4], delta[2::4] = -9999, 0
        found, truths = ([net.forward(x), net.backward(delta), *net.gradients().values()] for net in (full, exact))
        found[0][2::4] = truths[0][2::4] = 0  # or the fill would hide the others' errors
        for actual, truth in zip(found, truths, strict=True):
            assert_close(actual, truth)


@given(planes=st.integers(1, 40), rows=st.integers(1, 100), grain=st.integers(1, 9), parts=st.integers(1, 130))
def test_shares_of_planes_cover_each_row_once_and_evenly(planes, rows, grain, parts):
    owners = np.zeros((parts, planes, rows), int)
    for part in range(parts):
        for own_planes, own_rows in share_of_planes(planes, rows, grain, part, parts):
            owners[part][np.ix_(own_planes, own_rows)] += 1
    assert (owners.sum(0) == 1).all()
    assert np.ptp(owners[:, :, ::grain].sum((1, 2))) <= 1


def check_step(net, x, y):
    """For one dense layer under MSE."""
    w, b = net.state_dict().values()
    error = x @ w + b - y
    loss = fb.Trainer(net, fb.MSE(), fb.SGD(0)).step(x, y)
    truths = np.mean(error**2), 2 * x.T @ error / error.size, 2 * error.sum(0) / error.size
    for actual, truth in zip((loss, *net.gradients().values()), truths, strict=True):
        assert_close(actual, truth)


def test_every_batch_size(rng, sweep_threads):
    net = fb.Network([fb.Dense(3)], 5, np.float64, threads=sweep_threads)
    for batch in range(1, MOST + 1):
        check_step(net, rng.standard_normal((batch, 5)), rng.standard_normal((batch, 3)))


@pytest.mark.parametrize(
    ("layers", "shape", "threads", "batches"),
    [
        ([fb.Dense(256), fb.ReLU(), fb.Dense(10)], (784,), 64, [128, 32]),
        ([fb.Conv2d(32, 3), fb.ReLU(), fb.Conv2d(32, 3), fb.GlobalAvgPool(), fb.Dense(10)], (28, 28, 1), 16, [15]),
    ],
)
def test_a_batch_just_under_the_number_of_parts(rng, monkeypatch, layers, shape, threads, batches):
    monkeypatch.setattr(sizing, "PART_WORK", USUAL_PART_WORK)
    many, one = (
        fb.Trainer(fb.Network(layers, shape, np.float64, 0, count), fb.CrossEntropy(), fb.SGD())
        for count in (threads, 1)
    )
    assert parts_of(many.net, batches[-1]) == batches[-1] + 1
    for batch in batches:
        x, y = rng.standard_normal((batch, *shape)), rng.integers(10, size=batch)
        assert_close(many.step(x, y), one.step(x, y))
        for name, gradient in one.net.gradients().items():
            assert_close(many.net.gradients()[name], gradient)
