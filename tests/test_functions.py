"""Networks as functions: what they compute, what their arrays are called, and what they refuse."""

import math

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_all_close, assert_close, assert_same_state

SHAPE = 4, 6, 3
SCALES = np.array([0.5, -2, 3])
MATRIX = np.arange(15.0).reshape(3, 5) / 7

# Each runs on a plain array too, which is the oracle.
SPELLINGS = [
    lambda t: 1 - t / 3 + SCALES * t**2 - (t * t + 1) ** -1.5,
    lambda t: np.ones((1, 4, 1, 3)) - t,
    lambda t: np.where((t > 0) & (t < 1) | (t == t[:, :1]), np.exp(t), abs(t)),
    lambda t: (t > 0) * t + (t <= 0.5).astype(float) + ((t > 0) + (t > 1)) * 2,
    lambda t: np.maximum(t, SCALES) + np.minimum(0.1, t) + t.clip(-1, None),
    lambda t: t.sum((1, 3)) + t.mean(axis=(1, -1)) * t.max(axis=1).min(-1),
    lambda t: (t - t.mean((1, 2), keepdims=True)) / t.std((1, 2), keepdims=True),
    lambda t: t / np.linalg.norm(t, axis=-1, keepdims=True),
    lambda t: t[:, 1:, ::-2, None, -1],
    lambda t: np.logaddexp(300 * t, t[:, :1]) + np.logaddexp(t, t) + np.where(np.isnan(t), 0, np.full_like(t, 2)),
    lambda t: np.hstack([t, t.repeat(2, 1)]).var(1, ddof=1).dot(MATRIX),
    lambda t: t[..., [2, 0, 0]],
    lambda t: t.reshape(t.shape[0], -1, 9) + t.reshape(-1, 8, 9),
    lambda t: t.transpose(0, 3, 1, 2) + np.moveaxis(t, -1, 1) * np.flip(t, 2).swapaxes(1, 3).swapaxes(2, 3),
    lambda t: np.squeeze(np.expand_dims(t, 2), 2),
    lambda t: t @ MATRIX + (t @ SCALES)[..., None],
    lambda t: MATRIX.T @ t.swapaxes(2, 3),
    lambda t: np.concatenate([t, 2 * t[:, :1], t > 0], axis=1),
    lambda t: np.stack(np.split(t, 3, axis=2), axis=-1),
    lambda t: np.concatenate(np.split(t, [1, 4], axis=2)[::-1], 2),
    lambda t: np.pad(t, [(0, 0), (1, 2), (0, 0), (3, 0)], constant_values=-1),
    *(lambda t, mode=mode: np.pad(t, [(0, 0), (2, 1), (0, 7), (0, 0)], mode) for mode in ("edge", "reflect", "wrap")),
    lambda t: np.take_along_axis(t, np.array([5, 0, -1, 0]).reshape(1, 1, 4, 1), 2),
]


@pytest.mark.parametrize("function", SPELLINGS)
def test_numpys_spelling_gives_numpys_result_and_its_derivative(rng, function):
    net = fb.Network(function, SHAPE, np.float64)
    x, direction = rng.standard_normal((2, 5, *SHAPE))
    y = net.forward(x)
    assert_close(y, function(x))
    delta, step = rng.standard_normal(y.shape), 1e-7
    slope = (function(x + step * direction) - function(x - step * direction)) / (2 * step)
    assert_close(np.sum(net.backward(delta) * direction), np.sum(delta * slope), 1e-6, floor=1)


@pytest.mark.parametrize(
    ("function", "x", "slopes"),
    [
        (lambda t: t**-4, [1e-5, 1e12], [-4e25, 0]),
        (lambda t: t.std(1), [3, 3], [0, 0]),
        (lambda t: np.linalg.norm(t, axis=1), [0, 0], [0, 0]),
    ],
)
def test_gradients_stay_finite_where_pytorchs_do(function, x, slopes):
    net = fb.Network(function, 2)
    assert_close(net.backward(np.ones_like(net.forward([x]))), [slopes])


def test_max_shares_its_gradient_among_ties_and_a_pool_gives_it_to_the_first():
    x = np.array([[[1.0], [3], [3], [0]]])
    for function, truth in [(lambda t: t.max(1, keepdims=True), [0, 0.5, 0.5, 0]), (fb.MaxPool1d(4), [0, 1, 0, 0])]:
        net = fb.Network(lambda t, function=function: function(t), (4, 1))
        assert net.backward(np.ones_like(net.forward(x))).ravel().tolist() == truth


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda t: t + t[:, :2], r"add of \(n, 4, 3\) and \(n, 2, 3\): the shapes do not broadcast"),
        (lambda t: t * t.sum(1), r"multiply of \(n, 4, 3\) and \(n, 3\): it would mix the samples"),
        (lambda t: t - t.mean(), r"mean of \(n, 4, 3\): it would mix the samples"),
        (lambda t: t[1:], "indexing of .*mix the samples"),
        (lambda t: t.reshape(-1, 3), "reshape of .*mix the samples"),
        (lambda t: t.T, "transpose of .*mix the samples"),
        (lambda t: np.concatenate([t, t]), "concatenate of .*mix the samples"),
        (lambda t: np.pad(t, 1), "pad of .*mix the samples"),
        (lambda t: t @ np.ones((4, 2)), r"matmul of \(n, 4, 3\) and \(4, 2\): expected a last axis of 4"),
        (lambda t: t if t.sum((1, 2)) > 0 else -t, "cannot branch"),
        (lambda t: math.exp(t), "not those of math"),
        (lambda t: np.sort(t), "sort of .*not among the operations"),
        (lambda t: t.permute(0, 2, 1), "no 'permute': write t.transpose"),
        (lambda t: t[:, : t.shape[0]], "not known while the function is read"),
        (lambda t: t / t.shape[0], "not known while the function is read"),
        (lambda t: t["price"], "no named columns"),
        (lambda t: fb.ReLU(t), "make the layer first"),
        (lambda t: fb.MSE()(t, t), "takes arrays, not tensors"),
        (lambda t: t.sum(dim=1), "sum of .*'dim'"),
        (lambda t: fb.Conv2d(2, 3, name="stem")(t), r"layer stem \(Conv2d\): .*\(4, 3\)"),
        (lambda t: (shared := fb.Dense(2))(shared(t)), r"it is shared, but this call needs 0.weight of shape \(2, 2\)"),
        (lambda t: fb.ReLU(name="a")(fb.Dense(2, name="a")(t)), "both named 'a'"),
    ],
)
def test_a_mistake_names_the_operation_and_points_at_the_line(function, message):
    with pytest.raises(ValueError, match=message) as caught:
        fb.Network(function, (4, 3))
    assert f"test_functions.py, line {function.__code__.co_firstlineno}: (lambda t:" in str(caught.value)


def gated(image, table):
    h = fb.ReLU()(fb.Conv2d(4, 3, name="stem")(image))
    gate = fb.Sequential([fb.GlobalAvgPool(), fb.Dense(4), fb.Sigmoid()])(h)
    h = np.concatenate([(h * gate[:, None, None]).mean((1, 2)), np.log1p(table)], axis=-1)
    return {"label": fb.Dense(3)(h), "price": fb.Dense(1)(h) * fb.Parameter([2.0])}


@pytest.fixture
def net():
    return fb.Network(gated, {"image": (6, 6, 1), "table": 2}, np.float64, seed=0)


@pytest.fixture
def x(rng):
    return {"table": rng.random((9, 2)), "image": rng.random((9, 6, 6, 1))}


def test_arrays_go_by_name_or_by_the_order_of_first_calls(net):
    layers = ["stem", "2.1", "3", "4"]
    assert list(net.state_dict()) == [f"{name}.{key}" for name in layers for key in ("weight", "bias")] + [
        "parameters.0"
    ]
    net.freeze("stem", 2)
    assert net.frozen == ["stem", "2", "2.0", "2.1", "2.2"]


def test_an_object_is_shared_in_a_function_but_not_in_a_list():
    layer = fb.Dense(3)
    assert len(fb.Network(lambda t: layer(layer(t)), 3).state_dict()) == 2
    assert len(fb.Network([layer, layer], 3).state_dict()) == 4


def test_finite_differences_agree(net, x):
    assert fb.check_gradients(net, x)


def test_tuples_go_in_and_come_out(rng):
    net = fb.Network(lambda a, b: (a * b, a - b), [(3,), (3,)], np.float64)
    a, b, first, second = rng.random((4, 5, 3))
    assert_close(np.array(net.forward((a, b))), [a * b, a - b])
    assert_close(np.array(net.backward((first, second))), [first * b + second, first * a - second])
    assert_close(np.array(net.backward((None, second))), [second, -second])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x["image"], "a dict with the keys"),
        (lambda x: {"image": x["image"]}, r"x\['table'\] is missing"),
        (lambda x: x | {"tabel": x["table"]}, "tabel"),
        (lambda x: x | {"table": x["table"][:4]}, r"x\['table'\]"),
    ],
)
def test_wrong_inputs_are_named(net, x, change, message):
    with pytest.raises(ValueError, match=message):
        net.predict(change(x))


def test_an_index_has_no_gradient_and_must_be_in_range(rng):
    net = fb.Network(lambda q, action: np.take_along_axis(q, action[:, None], 1), {"q": 3, "action": ()})
    q = rng.random((2, 3), np.float32)
    assert net.forward({"q": q, "action": [2, 0]}).ravel().tolist() == [q[0, 2], q[1, 0]]
    gradients = net.backward([[5], [7]])
    assert (gradients["q"].tolist(), gradients["action"]) == ([[0, 0, 5], [7, 0, 0]], None)
    for action in ([3, 0], [0.5, 0], [np.nan, 0]):
        with pytest.raises(ValueError, match="whole"):
            net.predict({"q": q, "action": action})


def test_sizes_may_stay_open(rng):
    layers = [fb.Conv2d(4, 3, stride=2, padding="same"), fb.BatchNorm(), fb.MaxPool2d(2), fb.GlobalAvgPool()]
    net = fb.Network(layers, (None, None, 3), np.float64, seed=0)
    for shape in [(8, 8, 3), (5, 11, 3)]:
        fixed, x = fb.Network(layers, shape, np.float64), rng.random((4, *shape))
        fixed.load_state_dict(net.state_dict())
        for each in (net, fixed):
            fb.Trainer(each, fb.MSE(), fb.SGD(0.1)).step(x, np.ones((4, 4)))
        assert_same_state(net.state_dict(), fixed.state_dict())
    with pytest.raises(ValueError, match="must have a fixed size"):
        fb.Network([fb.Flatten(), fb.Dense(2)], (None, 3))


def test_an_open_size_is_no_end_of_a_slice():
    with pytest.raises(ValueError, match="given as None, is not known"):
        fb.Network(lambda t: fb.Conv1d(2, 3, padding=2)(t)[:, : t.shape[1]], (None, 1))


def test_sizes_that_do_not_fit_in_a_call_name_the_operation():
    net = fb.Network(lambda t: t + fb.Upsample(2)(fb.MaxPool1d(2)(t)), (None, 1))
    with pytest.raises(ValueError, match=r"add of \(n, 9, 1\) and \(n, 8, 1\)"):
        net.predict(np.ones((2, 9, 1)))


def test_an_extract_needs_only_the_inputs_that_lead_to_it(net, x):
    stem, image = net.extract("stem"), x["image"]
    truth = stem.predict(x)
    for other in (stem, fb.Network([stem], (6, 6, 1), np.float64), fb.Network(lambda t: stem(image=t), (6, 6, 1))):
        for _ in range(2):
            assert_close(other.predict(image), truth)


def test_a_pass_in_inference_mode_has_a_backward(rng):
    net = fb.Network([fb.Dropout(), fb.BatchNorm(eps=0.44)], 3, np.float64)
    x, state = rng.random((5, 3)), net.state_dict()
    assert_close(net.forward(x, training=False), x / 1.2)
    assert_close(net.backward(x), x / 1.2)
    assert_same_state(net.state_dict(), state)


def test_several_passes_may_be_alive(net, x, rng):
    batches = [x, {key: array[:4] + 1 for key, array in x.items()}]
    passes = [net.vjp(batch) for batch in batches]
    for batch, (outputs, backward) in zip(batches, passes, strict=True):
        assert_all_close(outputs, net.forward(batch))
        of_inputs, of_weights = backward(outputs)
        assert_all_close(of_inputs, net.backward(outputs))
        assert_all_close(of_weights, net.gradients())
    fb.SGD().step(net)
    with pytest.raises(ValueError, match="weights have changed"):
        backward(outputs)


def test_extract_ends_at_layers_and_copies_their_weights(net, x):
    weights = net.state_dict()
    stem, both = net.extract("stem"), net.extract(["stem", 4])
    net.load_state_dict({name: 0 * array for name, array in weights.items()})
    truth = fb.ops.conv2d(x["image"], weights["stem.weight"], weights["stem.bias"])
    assert list(stem.state_dict()) == ["stem.weight", "stem.bias"]
    assert_close(stem.predict({"image": x["image"]}), truth)
    assert_close(both.predict(x)["stem"], truth)
    assert both.output_shape == {"stem": (4, 4, 4), "4": (1,)}


def test_a_network_within_another_starts_from_a_copy_of_its_weights(rng):
    inner, x = fb.Network([fb.Dense(3), fb.Tanh()], 3, np.float64), rng.random((5, 3))
    once = inner.predict(x)
    in_list = fb.Network([inner, inner], 3, np.float64)
    in_function = fb.Network(lambda t: inner(inner(t)), 3, np.float64)
    assert list(in_list.state_dict()) == ["0.0.weight", "0.0.bias", "1.0.weight", "1.0.bias"]
    assert list(in_function.state_dict()) == ["0.0.weight", "0.0.bias"]
    for outer in (in_list, in_function):
        assert_close(outer.predict(x), inner.predict(once))
        fb.Trainer(outer, fb.MSE(), fb.SGD(1)).step(x, x)
    assert_close(inner.predict(x), once)


def test_loading_what_fits():
    source = fb.Network([fb.Dense(4, name="body"), fb.Dense(2, name="head"), fb.Dense(1, bias=False)], 3)
    net = fb.Network([fb.Dense(4, name="body"), fb.Dense(5, bias=False, name="head")], 3)
    missing, unexpected = net.load_state_dict(source.state_dict(), strict=False)
    assert (missing, unexpected) == (["head.weight"], ["head.weight", "head.bias", "2.weight"])
    assert_close(net.state_dict()["body.weight"], source.state_dict()["body.weight"])


def test_an_activation_needs_no_derivative(rng):
    net = fb.Network([fb.Activation("snake", lambda z: z + np.sin(z) ** 2)], 7, np.float64)
    x = rng.standard_normal((5, 7))
    assert_close(net.backward(np.ones_like(net.forward(x))), 1 + np.sin(2 * x))


def test_noise_is_normal_new_in_each_pass_and_absent_in_inference():
    def noisy(t):
        return np.stack([t * fb.noise_like(t), fb.noise_like(t)], 1)

    net, x = fb.Network(noisy, 1000, seed=0), np.ones((100, 1000))
    first, second = net.forward(x), net.forward(x)
    moments = [np.mean(first.astype(float) ** power) for power in (1, 2, 3, 4)]
    np.testing.assert_allclose(moments, [0, 1, 0, 3], atol=0.06)
    assert abs(np.mean(first * second)) < 0.01
    assert abs(np.mean(first[:, 0] * first[:, 1])) < 0.01
    np.testing.assert_array_equal(net.backward(np.ones_like(second)), second[:, 0])
    np.testing.assert_array_equal(fb.Network(noisy, 1000, seed=0, threads=1).forward(x), first)
    assert not net.predict(x).any()


def test_a_function_past_the_limit_is_refused():
    def endless(t):
        while True:
            t = -t

    with pytest.raises(ValueError, match="100,000 operations"):
        fb.Network(endless, 3)


@pytest.mark.parametrize("filler", [0, 1])
@pytest.mark.parametrize("pieces", [np.s_[:2, 2:], np.s_[2:, :2], np.s_[::2, 1::2], np.s_[:2, 1:3], np.s_[1::-1, 2:]])
def test_rewrites_of_pads_and_pieces_change_no_gradient(rng, pieces, filler):
    def gated(x):
        h = fb.Conv1d(4, 3, padding=1)(np.pad(x, [(0, 0), (5, 1), (0, 0)], constant_values=filler))
        return np.tanh(h[..., pieces[0]]) * h[..., pieces[1]]

    net, x = fb.Network(gated, (7, 2), np.float64, seed=0), rng.standard_normal((3, 7, 2))
    results = []
    for net.fuses in (True, False):
        y = net.forward(x)
        results.append({"y": y, "x": net.backward(np.cos(y)), **{k: v.copy() for k, v in net.gradients().items()}})
    assert_all_close(*results)
