"""Inputs that other libraries got wrong."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest

import fastbp as fb
from fastbp import ops
from tests import twins
from tests.helpers import assert_close, assert_same_state


def image(values):
    return np.array(values, np.float32)[None, ..., None]


def classifier(shape=(4,)):
    net = fb.Network([fb.Flatten(), fb.Dense(3)], shape, seed=0)
    return fb.Trainer(net, fb.CrossEntropy(), fb.SGD(0.001))


def test_same_padding_with_a_dilated_oblong_kernel(rng):
    x, w = rng.standard_normal((1, 28, 31, 3)), rng.standard_normal((3, 5, 3, 2))
    y = ops.conv2d(x, w, padding="same", dilation=(2, 3))
    assert y.shape == (1, 28, 31, 2)
    assert_close(y, twins.conv2d(x, w, 0, padding=((2, 2), (6, 6)), dilation=(2, 3)))


def test_padding_never_wins_a_max_pool(rng):
    x = -1 - rng.random((1, 16, 16, 1))
    y = fb.Network([fb.MaxPool2d(2, stride=1, padding="same")], (16, 16, 1), np.float64).predict(x)
    np.testing.assert_array_equal(y, twins.max_pool2d(x, (2, 2), padding=((0, 1), (0, 1))))
    assert y.shape == x.shape
    assert y.max() < 0


def test_same_padding_is_not_counted_in_an_average():
    assert fb.Network([fb.AvgPool1d(3, 2, "same")], (2, 1)).predict(image([10, 20])).tolist() == [[[15]]]


@pytest.mark.parametrize(
    "layer", [fb.Conv2d(20, 2, stride=3), fb.Conv2d(20, 2, stride=3, groups=20), fb.MaxPool2d(2, 3), fb.AvgPool2d(2, 3)]
)
def test_uncovered_columns_get_exactly_no_gradient(rng, layer):
    net = fb.Network([layer], (7, 7, 20))
    dx = net.backward(np.ones_like(net.forward(rng.standard_normal((3, 7, 7, 20)))))
    assert dx[:, :5, :5].any()
    assert not dx[:, :, 5:].any()
    assert not dx[:, 5:].any()


def forms_of(array, folder):
    read_only, mapped = array.copy(), np.lib.format.open_memmap(folder / "array.npy", "w+", array.dtype, array.shape)
    read_only.flags.writeable, mapped[...] = False, array
    unaligned = np.frombuffer(b"." + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    strided = array.repeat(2, 0).repeat(2, 1)[::2, ::2]
    swapped, reversed_twice = array.astype(array.dtype.newbyteorder()), array[::-1].copy()[::-1]
    return [strided, np.asfortranarray(array), read_only, mapped, unaligned, swapped, reversed_twice, array.tolist()]


def test_any_memory_layout_gives_the_same_result(rng, tmp_path):
    x, w = rng.standard_normal((3, 5, 5, 2)), rng.standard_normal((3, 3, 2, 4))
    net = fb.Network([fb.Conv2d(4, 3, bias=False)], (5, 5, 2), np.float64)
    expected = ops.conv2d(x, w)
    for other in forms_of(w, tmp_path):
        net.load_state_dict({"0.weight": other})
        np.testing.assert_array_equal(net.predict(x), expected)
        np.testing.assert_array_equal(ops.conv2d(x, other), expected)
    for other in forms_of(x, tmp_path):
        np.testing.assert_array_equal(net.predict(other), expected)
        np.testing.assert_array_equal(ops.conv2d(other, w), expected)
        np.testing.assert_array_equal(ops.im2row(other, 2), ops.im2row(x, 2))
    broadcast = np.broadcast_to(x[:1], x.shape)
    np.testing.assert_array_equal(net.predict(broadcast), net.predict(broadcast.copy()))
    np.testing.assert_array_equal(ops.conv2d(broadcast, w), ops.conv2d(broadcast.copy(), w))


def test_overlapping_max_pool_gradients_add():
    x = image([[0, 0, 0], [0, 1, 0], [0, 0, 0]])
    np.testing.assert_array_equal(ops.max_pool2d_backward(image([[1, 2], [3, 4]]), x, 2, 1), 10 * x)


def test_the_first_of_equals_gets_the_whole_gradient():
    dx = ops.max_pool2d_backward(image([[3]]), image([[7, 7], [7, 7]]), 2)
    np.testing.assert_array_equal(dx, image([[3, 0], [0, 0]]))


@pytest.mark.parametrize("position", range(4))
def test_max_pool_keeps_nan(position):
    x = image(np.where(np.arange(4) == position, np.nan, [1, np.inf, 3, 2]).reshape(2, 2))
    assert np.isnan(ops.max_pool2d(x, 2)).all()
    assert np.isnan(fb.Network([fb.ReLU(), fb.MaxPool2d(2)], (2, 2, 1)).predict(x)).all()


def test_max_pool_of_minus_infinity_stays_inside_its_window():
    x = image(np.full((2, 2), -np.inf))
    np.testing.assert_array_equal(ops.max_pool2d(x, 2, padding=1), x)
    delta = image([[1, 2], [3, 4]])
    np.testing.assert_array_equal(ops.max_pool2d_backward(delta, x, 2, padding=1), delta)


@pytest.mark.parametrize("layers", [[], [fb.Dense(2)], [fb.BatchNorm()]])
def test_relu_keeps_nan_alone_or_fused(layers):
    assert np.isnan(fb.Network([*layers, fb.ReLU()], 2).predict([[np.nan, np.nan]])).all()


def test_normalising_data_far_from_zero(rng):
    x = (1e4 + rng.standard_normal((5000, 50))).astype(np.float32)
    net, exact = fb.Network([fb.BatchNorm(momentum=1)], 50), x.astype(float)
    assert_close(net.forward(x), (exact - exact.mean(0)) / np.sqrt(exact.var(0) + 1e-5))
    assert_close(net.state_dict()["0.running_var"], exact.var(0, ddof=1))
    by_row = (exact - exact.mean(1, keepdims=True)) / np.sqrt(exact.var(1, keepdims=True) + 1e-5)
    assert_close(fb.Network([fb.LayerNorm()], 50).predict(x), by_row)


def test_batch_norm_when_the_last_batch_has_one_row(rng):
    x, y, statistics = rng.standard_normal((9, 4)), rng.standard_normal((9, 1)), []
    for rows in (8, 9):
        net = fb.Network([fb.BatchNorm(), fb.Dense(1)], 4, seed=0)
        fb.Trainer(net, fb.MSE(), fb.SGD(0.1)).fit(x[:rows], y[:rows], batch_size=4, shuffle=False, progress=False)
        statistics.append(net.state_dict())
    for name, value in statistics[1].items():
        assert np.isfinite(value).all()
        assert (value == statistics[0][name]).all() == ("running" in name)


def test_predict_on_no_rows():
    assert fb.Network([fb.Conv2d(4, 3)], (5, 5, 1)).predict(np.zeros((0, 5, 5, 1))).shape == (0, 3, 3, 4)


def test_extreme_logits():
    value, gradient = fb.CrossEntropy()(np.float32([[1e8, 1e8]]), [0])
    assert (value, gradient.tolist()) == (pytest.approx(np.log(2)), [[-0.5, 0.5]])
    assert fb.CrossEntropy()(np.float32([[0, -np.inf]]), [0])[0] == 0
    assert fb.BinaryCrossEntropy()(np.float32([[1e8, -1e8]]), [[0, 0]])[0] == 5e7


@pytest.mark.huge
def test_a_tensor_of_more_than_two_billion_elements():
    x = np.ones((2**11 + 1, 2**10, 2**5, 2**5), np.float32)
    x[-1, -1, -1] = np.arange(32)
    np.testing.assert_allclose(ops.bias_grad(x), x.size // 32 - 1 + np.arange(32), 1e-7)
    np.testing.assert_array_equal(ops.im2row(x, 1, stride=31)[-1], np.arange(32))
    assert ops.conv2d(x, np.ones((1, 1, 32, 1), np.float32))[-1, -1, -1] == 496
    net = fb.Network([fb.Dense(2**15), fb.GlobalAvgPool()], (2**6, 1), seed=0)
    del x
    w, b = net.state_dict().values()
    assert_close(net.forward(np.arange(1025.0).repeat(64).reshape(-1, 64))[-1], 1024 * w[0] + b)


def test_flat_targets_are_never_broadcast(rng):
    output, y = rng.standard_normal((5, 1)), rng.standard_normal(5)
    value, gradient = fb.MSE()(output, y)
    assert value == pytest.approx(np.mean((output[:, 0] - y) ** 2))
    assert_close(gradient, 2 * (output - y[:, None]) / 5)
    with pytest.raises(ValueError, match=r"expected y of shape \(n, 5\), got \(5,\)"):
        fb.MSE()(np.ones((5, 5)), y)


@pytest.mark.parametrize("label", [-1, 3, 2.5, np.nan])
def test_a_bad_label_is_named_before_any_weight_changes(label):
    trainer, y = classifier(), np.array([0, 1, 2, 0, 1, 2, label])
    before = trainer.net.state_dict()
    for call in (trainer.step, trainer.evaluate, lambda x, y: trainer.fit(x, y, batch_size=2, shuffle=False)):
        with pytest.raises(ValueError, match=f"row 6: expected a whole label from 0 to 2, got {label}"):
            call(np.ones((7, 4)), y)
    assert_same_state(trainer.net.state_dict(), before)


def trained(x, y, shape=(4,)):
    trainer = classifier(shape)
    trainer.fit(x, y, epochs=2, batch_size=8, progress=False)
    return trainer.net.state_dict()


def test_labels_in_any_form(rng):
    x, y = rng.standard_normal((21, 4)), rng.integers(3, size=21)
    series = pd.Series(y, index=rng.permutation(21))
    for labels in (
        y[:, None],
        y.astype(float),
        y.astype(np.uint8),
        y.astype(np.int16),
        y.tolist(),
        series,
        series.to_frame(),
    ):
        assert_same_state(trained(x, labels), trained(x, y))


def test_inputs_in_any_form(rng):
    x, y = rng.integers(256, size=(21, 4)), rng.integers(3, size=21)
    expected, frame = trained(x.astype(np.float32), y), pd.DataFrame(x, index=rng.permutation(21))
    mixed = frame.astype({0: "uint8", 1: "float64", 2: "Int64"})
    for other in (*(x.astype(kind) for kind in ("u1", "i4", "f2", "f8", object)), x, x.tolist(), frame, mixed):
        assert_same_state(trained(other, y), expected)
    assert_same_state(trained(x.reshape(21, 2, 2), y, (2, 2, 1)), expected)


@pytest.mark.parametrize(
    "convert", [np.uint8, np.float64, np.int16, lambda x: pd.DataFrame(x[:, 1:]).assign(first=0.5)]
)
def test_a_large_input_is_not_copied_whole(convert):
    x, y, trainer = convert(np.zeros((60_000, 784), np.uint8)), np.zeros(60_000, int), classifier((784,))
    trainer.fit(x[:224], y[:224], progress=False)
    tracemalloc.start()
    trainer.fit(x, y, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60_000 * 784


def test_channels_first_images_get_the_transpose():
    with pytest.raises(ValueError, match=r"channels go last, so pass x.transpose\(0, 2, 3, 1\)"):
        classifier((32, 32, 3)).step(np.ones((2, 3, 32, 32)), [0, 1])


@pytest.mark.parametrize(
    ("x", "message"),
    [
        ([[1, 2, 3, 4], [1]], "rectangular"),
        ([["1", "2", "3", "4"]], "real numbers"),
        ([[1, 2, None, 4]], "numbers"),
        (np.ones((1, 4), complex), "real numbers"),
        (np.ma.masked_equal([[1, 2, 3, 4]], 2), "masked"),
        (pd.DataFrame([[1, 2, 3, "four"]]), "numbers"),
        (np.ones(4), r"x\[None\]"),
        (3.0, "one row for each sample"),
    ],
)
def test_what_is_not_data(x, message):
    with pytest.raises(ValueError, match=message):
        classifier().net.predict(x)
