import copy
import math
import threading

import numpy as np
import pytest

import fastbp as fb
from fastbp.lowering import thresholds
from tests import twins
from tests.helpers import assert_close, assert_same_state, at_page_end, planned, program_of
from tests.networks import LAYERS, NETWORKS


def small_net(dtype=np.float64, **options):
    layers = [fb.Conv2d(4, 3), fb.BatchNorm(), fb.ReLU(), fb.Flatten(), fb.Dense(7), fb.Tanh(), fb.Dense(3)]
    return fb.Network(layers, (5, 6, 2), dtype, **{"seed": 0, **options})


@pytest.mark.parametrize("name", twins.ACTIVATIONS)
def test_the_dense_equations_as_the_batch_size_changes(rng, dtype, name):
    f, slope, layer = twins.ACTIVATIONS[name], twins.SLOPES[name], getattr(fb, name)()
    net = fb.Network([fb.Dense(31), layer, fb.Dense(13), layer], 17, dtype, seed=0)
    w1, b1, w2, b2 = (array.astype(float) for array in net.state_dict().values())
    for batch in (11, 1, 67, 11):
        x, g = (rng.standard_normal((batch, width)).astype(dtype) for width in (17, 13))
        z1 = x @ w1 + b1
        z2 = f(z1) @ w2 + b2
        delta2 = g * slope(z2)
        delta1 = delta2 @ w2.T * slope(z1)
        assert_close(net.predict(x), f(z2))
        assert_close(net.forward(x), f(z2))
        assert_close(net.backward(g), delta1 @ w1.T)
        truths = x.T @ delta1, delta1.sum(0), f(z1).T @ delta2, delta2.sum(0)
        for actual, truth in zip(net.gradients().values(), truths, strict=True):
            assert_close(actual, truth)


@pytest.mark.parametrize(("layer", "shape"), [*LAYERS, (fb.Dropout(0.3), (4, 5))], ids=str)
def test_each_layer_against_finite_differences_and_in_float32(rng, layer, shape):
    exact, single = (fb.Network([layer], shape, dtype, seed=0) for dtype in (np.float64, np.float32))
    assert fb.check_gradients(exact)
    x, delta = (rng.standard_normal((6, *size), np.float32) for size in (shape, exact.output_shape))
    assert_close(single.predict(at_page_end(x)), exact.predict(x))
    assert_close(single.forward(given := at_page_end(x)), exact.forward(x))
    given[...] = np.nan  # backward must have its own copy of what it needs
    assert_close(single.backward(at_page_end(delta)), exact.backward(delta))
    for name, gradient in single.gradients().items():
        assert_close(gradient, exact.gradients()[name])


@pytest.mark.parametrize("name", NETWORKS)
def test_whole_networks_against_finite_differences_on_any_threads(rng, name):
    layers, shape = NETWORKS[name]
    net, x = fb.Network(layers, shape, np.float64, seed=0, threads=1), rng.standard_normal((14, *shape))
    delta, state = rng.standard_normal(net.forward(x).shape), net.state_dict()
    dx, gradients = net.backward(delta), net.gradients()
    directions = {key: rng.standard_normal(value.shape) for key, value in gradients.items()}
    along_x, step, sides = rng.standard_normal(x.shape), 1e-9, []
    for shift in (step, -step):
        net.load_state_dict({key: value + shift * directions.get(key, 0) for key, value in state.items()})
        sides.append(net.forward(x + shift * along_x))
    slope = np.vdot(dx, along_x) + sum(np.vdot(gradients[key], directions[key]) for key in gradients)
    assert slope == pytest.approx(np.vdot(sides[0] - sides[1], delta) / (2 * step), rel=1e-5)
    for threads in (3, 7, 32):
        other = fb.Network(layers, shape, np.float64, seed=0, threads=threads)
        other.forward(x)
        assert_close(other.backward(delta), dx)
        for key, gradient in other.gradients().items():
            assert_close(gradient, gradients[key])


def bodies(calls, layer, phase):
    return {body for name, own_phase, _, body in calls if name.startswith(layer) and own_phase == phase}


def test_frozen_layers_cost_no_gradient_and_stay_as_they_are(rng):
    net, x, y = small_net(), rng.standard_normal((6, 5, 6, 2)), rng.integers(3, size=6)
    trainer, before = fb.Trainer(net, fb.CrossEntropy(), fb.AdamW(0.1)), net.state_dict()
    net.freeze(0, "1", -1)
    calls = planned(program_of(trainer, x, y))
    assert {phase for name, phase, *_ in calls if name[0] in "01"} == {"forward"}
    assert not bodies(calls, "6 ", "weight gradient")
    trainer.step(x, y)
    changed = [name for name, value in net.state_dict().items() if (value != before[name]).any()]
    assert changed == list(net.gradients()) == ["4.weight", "4.bias"]
    net.unfreeze()
    trainer.step(x, y)
    assert all((value != before[name]).any() for name, value in net.state_dict().items())
    with pytest.raises(ValueError, match="no layer at position 7"):
        net.freeze(7)


def test_a_frozen_batch_norm_passes_the_right_gradient(rng):
    net, x, delta = small_net(), rng.standard_normal((2, 5, 6, 2)), rng.standard_normal((2, 3))
    net.freeze()
    assert_close(net.forward(x), net.predict(x))
    assert_close(net.backward(delta), twins.finite_differences(lambda: np.vdot(net.predict(x), delta), x), 1e-7)


def test_backward_can_be_repeated_and_survives_predict(rng):
    net, x, delta = small_net(), rng.standard_normal((6, 5, 6, 2)), rng.standard_normal((6, 3))
    output = net.forward(x)
    kept, dx, gradients = output.copy(), net.backward(delta), net.gradients()
    net.predict(rng.standard_normal((50, 5, 6, 2)))
    x[...] = 0
    assert net.backward(2 * delta, input_gradient=False) is None
    np.testing.assert_array_equal(net.backward(delta), dx)
    assert_same_state(net.gradients(), gradients)
    np.testing.assert_array_equal(output, kept)


def test_backward_refuses_a_missing_or_stale_forward(rng):
    net, delta = small_net(), np.ones((6, 3))
    with pytest.raises(ValueError, match="forward first"):
        net.backward(delta)
    net.forward(rng.standard_normal((6, 5, 6, 2)))
    with pytest.raises(ValueError, match="6 rows, got 5"):
        net.backward(delta[:5])
    net.backward(delta)
    fb.SGD().step(net)
    with pytest.raises(ValueError, match="no change of the weights"):
        net.backward(delta)


def test_a_step_that_is_cut_short_leaves_no_gradients_to_apply():
    def fail(*_):
        raise KeyError

    net = fb.Network([fb.Dense(2), fb.NumpyLayer("failing", np.copy, fail), fb.Dense(2)], 2)
    trainer = fb.Trainer(net, fb.MSE(), fb.SGD())
    with pytest.raises(KeyError):
        trainer.step(np.ones((3, 2)), np.ones((3, 2)))
    with pytest.raises(ValueError, match="no gradients yet"):
        trainer.optimizer.step(net)


def test_predict_takes_any_number_of_rows_in_bounded_memory(rng):
    net, x = fb.Network([fb.Dense(3)], 5, np.float64), rng.standard_normal((100_003, 5))
    w, b = net.state_dict().values()
    assert_close(net.predict(x), x @ w + b)
    assert net.engine.workspace.memory.nbytes < 100_000


@pytest.mark.parametrize("batch", [1, 2, 13])
@pytest.mark.parametrize("name", NETWORKS)
def test_predict_folds_and_packs_the_weights_that_it_has_now(rng, name, batch):
    """A frozen network's `forward` does neither."""
    layers, shape = NETWORKS[name]
    net = fb.Network([layer for layer in layers if not isinstance(layer, fb.Dropout)], shape, np.float64, seed=0)
    x, y = rng.standard_normal((13, *shape)), rng.standard_normal((13, *net.output_shape))
    trainer, initial = fb.Trainer(net, fb.MSE(), fb.Adam()), net.state_dict()
    changes = [
        lambda: trainer.step(x, y),
        lambda: trainer.step(x, y),
        lambda: net.backward(net.forward(x) - y),  # moves the running statistics
        lambda: trainer.optimizer.step(net),
        lambda: trainer.evaluate(x, y),
        lambda: net.load_state_dict(initial),
    ]
    for change in changes:
        change()
        twin, first = copy.deepcopy(net), net.predict(x[:batch])
        twin.freeze()
        assert_close(first, twin.forward(x[:batch]))
        np.testing.assert_array_equal(net.predict(x[:batch]), first)


@pytest.mark.parametrize("channels", [1, 9, 24, 37, 67, 200])
def test_row_layers_at_any_width(rng, dtype, channels):
    x = rng.standard_normal((2, 4, 6, channels)).astype(dtype)
    exact = x.astype(float)
    for layer, truth in [
        (fb.AvgPool2d(2), exact.reshape(2, 2, 2, 3, 2, channels).mean((2, 4))),
        (fb.Upsample(2), exact.repeat(2, 1).repeat(2, 2)),
        (fb.LayerNorm(), (exact - exact.mean(3, keepdims=True)) / np.sqrt(exact.var(3, keepdims=True) + 1e-5)),
    ]:
        net = fb.Network([layer], x.shape[1:], dtype)
        assert_close(net.predict(at_page_end(x)), truth, floor=1)
        assert fb.check_gradients(net)


def test_threads_can_share_predict(rng):
    net, x = small_net(), rng.standard_normal((8, 20, 5, 6, 2))
    expected, results = [net.predict(batch) for batch in x], {}
    workers = [threading.Thread(target=lambda i=i: results.update({i: net.predict(x[i])})) for i in range(8)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    np.testing.assert_array_equal([results[i] for i in range(8)], expected)


def test_dropout(dtype):
    net, ones = fb.Network([fb.Dropout(0.25)], 1001, dtype, seed=0), np.ones((200, 1001))
    first, second = net.forward(ones), net.forward(ones)
    np.testing.assert_array_equal(net.backward(ones), second)
    np.testing.assert_array_equal(net.predict(ones), ones)
    np.testing.assert_array_equal(np.unique(first), np.array([0, 4 / 3], dtype))
    assert np.mean(first == 0) == pytest.approx(0.25, abs=0.005)
    for other in (second, np.roll(first, 1, 0), np.roll(first, 1, 1)):
        assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(fb.Network([fb.Dropout(0.25)], 1001, dtype, 0, threads=1).forward(ones), first)
    assert not fb.Network([fb.Dropout(1)], 1001, dtype).forward(ones).any()


def test_the_seed_fixes_the_weights_within_pytorchs_bounds():
    state = small_net().state_dict()
    assert_same_state(small_net().state_dict(), state)
    assert (small_net(seed=1).state_dict()["0.weight"] != state["0.weight"]).all()
    assert 0.95 < abs(state["4.weight"]).max() * 48**0.5 <= 1


def test_names_are_positions_and_print_as_a_table():
    net = fb.Network([fb.Residual([fb.Dense(2, bias=False)], [fb.ReLU(), fb.Dense(2)])], 3)
    assert list(net.state_dict()) == ["0.body.0.weight", "0.shortcut.1.weight", "0.shortcut.1.bias"]
    lines = [line.split() for line in str(net).splitlines()]
    assert lines[-2:] == [["0.shortcut.1", "(Dense)", "(2,)", "8"], ["total", "14"]]


def test_load_state_dict_is_all_or_nothing():
    net = small_net()
    before = net.state_dict()
    arrays = {name: value + 1 for name, value in before.items() if name != "0.bias"} | {"9.x": 1, "6.bias": [1]}
    with pytest.raises(
        ValueError, match=r"0.bias is missing; 9.x is not expected; 6.bias has shape \(1,\), not \(3,\)"
    ):
        net.load_state_dict(arrays)
    assert_same_state(net.state_dict(), before)


def nested(depth):
    layer = fb.ReLU()
    for _ in range(depth):
        layer = fb.Residual([layer])
    return layer


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (
            lambda: fb.Network([fb.Flatten(), fb.Conv2d(3, 3)], (8, 8, 1)),
            r"layer 1 \(Conv2d\).*channels\), got \(64,\)",
        ),
        (lambda: fb.Network([fb.Residual([fb.MaxPool2d(9)])], (8, 8, 1)), r"layer 0.body.0 .*at least 9.*got 8"),
        (lambda: fb.Network([fb.Residual([fb.Dense(4)])], 3), r"layer 0 .*\(3,\), got \(4,\)"),
        (lambda: fb.Network([fb.Concat([fb.MaxPool1d(2)], [])], (8, 1)), "differ only in the last axis"),
        (lambda: fb.Network([fb.Conv2d(4, 3, groups=2)], (8, 8, 3)), "divide into 2 groups"),
        (lambda: fb.Network([fb.Reshape((5, -1))], 12), r"fill shape \(5, -1\)"),
        (lambda: fb.Network([fb.Rescale([1, 2])], 3), "3 numbers in scale"),
        (lambda: fb.Network([fb.ReLU], 3), r"write ReLU\(\)"),
        (lambda: fb.Network([], 3, np.float16), "float32 or float64"),
        (lambda: fb.Network([], (3, 0)), "input_shape must be"),
        (lambda: fb.Network([fb.Dense(2**24)], 2**24), "over the limit"),
        (lambda: fb.Network([nested(40)], 3), "nested 32 deep"),
        (lambda: fb.Dense(2.5), "units must be a whole number"),
        (lambda: fb.Conv2d(3, (3, 3, 3)), "kernel_size must be"),
        (lambda: fb.Conv2d(3, 3, padding="full"), '"same", "valid"'),
        (lambda: fb.Dropout(1.5), r"p must be .*\[0, 1\]"),
    ],
)
def test_bad_networks(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_a_batch_norms_output_is_made_again_to_the_bit(rng, monkeypatch):
    layers = [*[fb.Conv2d(8, 1), fb.BatchNorm(), fb.ReLU()] * 4, fb.Dense(2)]
    x, y = rng.standard_normal((64, 16, 16, 3)), rng.standard_normal((64, 16, 16, 2))
    found = []
    for cached in (0, math.inf):
        monkeypatch.setattr(thresholds, "CACHED_BATCH", cached)
        trainer = fb.Trainer(fb.Network(layers, (16, 16, 3), seed=0, threads=1), fb.MSE(), fb.SGD())
        trainer.step(x, y)
        dx = trainer.net.backward(trainer.net.forward(x))
        made = [call for _, call in program_of(trainer, x, y).calls() if call.bodies == ("scale_and_shift",)]
        found.append((len(made), {"dx": dx, **trainer.net.state_dict(), **trainer.net.gradients()}))
    assert [count for count, _ in found] == [8, 4]
    assert_same_state(found[0][1], found[1][1])


@pytest.mark.parametrize("activation", [fb.GELU(), fb.SiLU(), fb.Hardswish()], ids=str)
def test_large_activations_are_made_again_in_less_memory(rng, monkeypatch, activation):
    blocks = [fb.Residual([fb.Dense(256), activation, fb.Dense(8)])] * 3
    layers, x = (
        [fb.Dense(256), fb.BatchNorm(), activation, fb.Dense(8), *blocks, fb.BatchNorm()],
        rng.random((6, 40, 256)),
    )
    results, sizes = [], []
    for least_bytes in (math.inf, 0):
        monkeypatch.setattr(thresholds, "LARGE_ACTIVATION_BYTES", least_bytes)
        net, given = fb.Network([activation, *layers], x.shape[1:], np.float64, seed=0), x.copy()
        y = net.forward(given)
        given[:] = np.nan  # backward must have a copy of its own
        results.append([y, net.backward(np.sin(y)), *net.gradients().values()])
        sizes.append(program_of(fb.Trainer(net, fb.MSE(), fb.SGD()), x, y).workspace_size)
    for actual, truth in zip(*results, strict=True):
        assert_close(actual, truth, floor=1)
    assert sizes[1] < sizes[0]
