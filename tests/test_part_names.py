"""A file knows a user's own parts by name, so one name must never stand for two of them."""

import pickle
from functools import partial

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close

X = np.array([[0.5, -1.0]])


def scaling_activation(factor):
    return fb.Activation("mine", lambda z: factor * z, lambda z: factor)


def scaling_layer(factor):
    return fb.NumpyLayer("mine", lambda x: factor * x, lambda grad, x: factor * grad)


def scaling_by_defaults(factor):
    return fb.NumpyLayer("mine", lambda x, k=factor: k * x, lambda grad, x, *, k=factor: k * grad)


def scaling_by_partials(factor):
    return fb.NumpyLayer("mine", partial(np.multiply, factor), partial(lambda grad, x, k: k * grad, k=factor))


def scaling_by_recursion(factor):
    def times(x, count=factor):
        return x + times(x, count - 1) if count else 0

    return fb.NumpyLayer("mine", times, lambda grad, x: times(grad))


def layer_with_state():
    kept = {}
    return fb.NumpyLayer("mine", lambda x: kept.setdefault("x", x) * 1, lambda grad, x: grad)


FACTORIES = [scaling_activation, scaling_layer, scaling_by_defaults, scaling_by_partials, scaling_by_recursion]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        *((make(2), make(3)) for make in FACTORIES),
        (fb.Activation("mine", np.sin, np.cos), fb.Activation("mine", np.sin, np.sin)),
        (fb.NumpyLayer("mine", lambda x: x + x, np.add), fb.NumpyLayer("mine", lambda x: x * x, np.add)),
        (scaling_activation(2), scaling_layer(2)),
        (scaling_layer(np.ones(2)), scaling_layer(np.zeros(2))),
        (layer_with_state(), layer_with_state()),
    ],
)
def test_different_layers_with_one_name_are_refused(first, second):
    with pytest.raises(ValueError, match=r"layers 0 and 1\.body\.0 differ, but both are named 'mine'"):
        fb.Network([first, fb.Residual([second])], 2)


@pytest.mark.parametrize("make", FACTORIES)
def test_equal_layers_may_share_a_name(tmp_path, make):
    layer = make(2)
    fb.Network([layer, layer, make(2)], 2).save(tmp_path / "net")
    assert_close(fb.load(tmp_path / "net", {"mine": make(2)}).predict(X), 8 * X)


def test_activations_are_equal_if_their_instructions_are():
    layers = [fb.Activation("sine", np.sin, np.cos), fb.Activation("sine", lambda z: np.sin(z), lambda z: np.cos(z))]
    assert_close(fb.Network(layers, 2).predict(X), np.sin(np.sin(X)))


def test_a_pickle_from_before_the_rule_opens_and_saves_its_layers_apart(tmp_path):
    """It holds two activations named "wave": the sine, then the cosine."""
    net = pickle.loads((ROOT / "tests/saved/namesakes.pickle").read_bytes())
    assert_close(net.predict(X), np.cos(np.sin(X)))
    net.save(tmp_path / "net")
    with pytest.raises(ValueError, match="a part of your own, 'wave #2'"):
        fb.load(tmp_path / "net", {"wave": net.layers[0]})
    loaded = fb.load(tmp_path / "net", {"wave": net.layers[0], "wave #2": net.layers[1]})
    assert_close(loaded.predict(X), np.cos(np.sin(X)))


def test_a_loss_and_a_schedule_that_are_both_lambdas_load_apart(tmp_path):
    custom = {"<lambda>": lambda output, y: (0.0, output), "<lambda> #2": lambda step: 0.5}
    loss, schedule = custom.values()
    fb.Trainer(fb.Network([fb.Dense(2)], 2), loss, fb.SGD(schedule=schedule)).save(tmp_path / "trainer")
    trainer = fb.Trainer.load(tmp_path / "trainer", custom)
    assert (trainer.loss, trainer.optimizer.schedule) == (loss, schedule)


def test_a_subclass_with_other_settings_is_saved_apart(tmp_path):
    class Mine(fb.Dense):
        pass

    net = fb.Network([Mine(2), Mine(2), Mine(3)], 2)
    net.save(tmp_path / "net")
    assert fb.load(tmp_path / "net", {"Mine": Mine(2), "Mine #2": Mine(3)}).layers == net.layers
