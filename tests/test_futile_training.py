"""Calls that would train on the wrong thing, or not at all, say so."""

import copy
import pickle

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_close, assert_same_state

X = np.random.default_rng(0).standard_normal((40, 2))
BATCHES = [(X[start : start + 4], X[start : start + 4]) for start in range(0, 40, 4)]


def new_trainer(optimizer=None, seed=0):
    net = fb.Network([fb.Dense(3), fb.BatchNorm(), fb.Dense(2)], 2, np.float64, seed=seed)
    return fb.Trainer(net, fb.MSE(), optimizer or fb.Adam(0.1))


def fit(trainer, *data, epochs):
    return trainer.fit(*data, epochs=epochs, batch_size=4, progress=False)


@pytest.mark.parametrize("data", [(X, X), (BATCHES,)])
def test_a_schedule_that_ends_before_half_of_the_fit_is_refused(data):
    trainer = new_trainer(fb.Adam(schedule=fb.CosineLR(19)))
    with pytest.raises(ValueError, match=r"over half of this fit's 40 steps.*not epochs.*until step 40"):
        fit(trainer, *data, epochs=4)
    assert_same_state(trainer.net.state_dict(), new_trainer().net.state_dict())
    assert len(fit(new_trainer(fb.Adam(schedule=fb.CosineLR(20))), *data, epochs=4)["loss"]) == 4


def test_a_schedule_that_an_earlier_fit_used_up_is_refused_and_the_history_stays():
    trainer = new_trainer(fb.Adam(schedule=fb.CosineLR(20)))
    history = fit(trainer, X, X, epochs=2)
    with pytest.raises(ValueError, match="start at step 20"):
        fit(trainer, X, X, epochs=1)
    assert trainer.history is history


def test_batches_of_unknown_number_are_counted_in_the_first_epoch():
    trainer = new_trainer(fb.Adam(schedule=fb.CosineLR(4)))
    with pytest.raises(ValueError, match="this fit's 40 steps"):
        fit(trainer, lambda: (batch for batch in BATCHES), epochs=4)
    assert len(trainer.history["loss"]) == 1


@pytest.mark.parametrize("optimizer", [fb.SGD(0), fb.SGD(0, schedule=fb.CosineLR(1)), fb.SGD(schedule=lambda step: 0)])
def test_a_rate_of_0_that_the_user_gave_is_allowed(optimizer):
    trainer = new_trainer(optimizer)
    fit(trainer, X, X, epochs=2)
    np.testing.assert_array_equal(trainer.net.state_dict()["0.weight"], new_trainer().net.state_dict()["0.weight"])


def by_hand(trainer):
    trainer.net.backward(trainer.net.forward(X))
    trainer.optimizer.step(trainer.net)


@pytest.mark.parametrize("train", [lambda t: t.step(X, X), lambda t: fit(t, X, X, epochs=1), by_hand])
def test_a_network_that_is_all_frozen_is_refused(train):
    trainer = new_trainer()
    train(trainer)
    trainer.net.freeze()
    with pytest.raises(ValueError, match="every layer with weights is frozen"):
        train(trainer)
    assert_close(trainer.evaluate(X, X)["loss"], ((trainer.net.predict(X) - X) ** 2).mean())


@pytest.mark.parametrize(("optimizer", "name"), [(fb.SGD(), "learning_rate"), (fb.Adam(), "momentum")])
def test_a_setting_that_does_not_exist_is_refused(optimizer, name):
    with pytest.raises(AttributeError, match=f"no setting '{name}': it has lr, "):
        setattr(optimizer, name, 0.1)


def repickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("clone", [repickled, copy.deepcopy, lambda value: repickled(repickled(value))])
def test_an_optimizer_pickled_apart_from_its_network_goes_on(clone):
    trainer = new_trainer()
    fit(trainer, X, X, epochs=1)
    resumed = fb.Trainer(clone(trainer.net), fb.MSE(), clone(trainer.optimizer))
    assert [resumed.step(X, X) for _ in range(3)] == [trainer.step(X, X) for _ in range(3)]
    assert new_trainer(resumed.optimizer, seed=1).step(X, X) == new_trainer(seed=1).step(X, X)


def test_an_optimizer_pickled_apart_refuses_other_weights_and_keeps_its_state():
    trainer = new_trainer()
    fit(trainer, X, X, epochs=1)
    optimizer = repickled(trainer.optimizer)
    with pytest.raises(ValueError, match="apart from its network, and cannot go on"):
        new_trainer(optimizer)
    resumed = fb.Trainer(repickled(trainer.net), fb.MSE(), optimizer)
    assert [resumed.step(X, X) for _ in range(3)] == [trainer.step(X, X) for _ in range(3)]


def test_an_unused_optimizer_and_one_pickled_with_its_network_serve_new_networks():
    used, expected = new_trainer(), fit(new_trainer(seed=1), X, X, epochs=1)
    unused = repickled(used.optimizer)
    used.step(X, X)
    together = repickled(used)
    for optimizer in (unused, together.optimizer):
        assert fit(new_trainer(optimizer, seed=1), X, X, epochs=1) == expected


def test_an_optimizer_from_the_first_releases_pickle_finds_its_network():
    optimizer = pickle.loads((ROOT / "tests/saved/trainer.pickle").read_bytes()).optimizer
    saved = fb.Trainer.load(ROOT / "tests/saved/format-1.safetensors")
    assert optimizer.state(saved.net).steps == saved.optimizer.state(saved.net).steps > 0


def test_two_forwards_cannot_both_have_their_backward():
    net, twin = new_trainer().net, new_trainer().net
    first, second = net.forward(X), net.forward(2 * X)
    np.testing.assert_array_equal(net.backward(second), twin.backward(twin.forward(2 * X)))
    with pytest.raises(ValueError, match="call each backward right after its own forward"):
        net.backward(first)
    assert_same_state(net.gradients(), twin.gradients())
    output = net.forward(X)
    np.testing.assert_array_equal(net.backward(output), net.backward(output))


def test_a_forward_from_before_the_weights_changed_awaits_no_backward():
    trainer = new_trainer()
    trainer.net.forward(X)
    trainer.step(X, X)
    output = trainer.net.forward(X)
    np.testing.assert_array_equal(trainer.net.backward(output), trainer.net.backward(output))
