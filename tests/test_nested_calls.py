"""A user's loss, layer, schedule, metric or callback that calls the network which is being trained."""

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_close, assert_same_state

RNG = np.random.default_rng(0)
X, Y = RNG.standard_normal((48, 3)), RNG.standard_normal((48, 2))
PROBE, PROBE_Y = RNG.standard_normal((200, 3)), RNG.standard_normal((200, 2))  # more rows than a batch has room for
PLACES = ["loss", "layer forward", "layer backward", "schedule", "metric", "callback"]


class Watched:
    """A trainer that calls `visit(trainer)` from one of the places where a user's code runs."""

    def __init__(self, place, visit, hidden=()):
        self.place, self.visit, self.is_open = place, visit, False
        layer = fb.NumpyLayer("gain", self.forward, self.backward, lambda shape, rng: {"gain": np.ones(shape)})
        layers = [fb.Dense(4), *([layer] if "layer" in place else []), fb.Tanh(), *hidden, fb.Dense(2)]
        optimizer = fb.SGD(0.1, momentum=0.5, schedule=self.schedule if place == "schedule" else None)
        loss = self.loss if place == "loss" else fb.MSE()
        self.trainer = fb.Trainer(fb.Network(layers, 3, np.float64, seed=0), loss, optimizer)
        self.is_open = True

    def reach(self, place):
        if self.is_open and place == self.place:
            self.is_open = False
            self.visit(self.trainer)
            self.is_open = True

    def forward(self, x, gain):
        self.reach("layer forward")
        return x * gain

    def backward(self, grad, x, gain):
        self.reach("layer backward")
        return grad * gain, {"gain": (grad * x).sum(0)}

    def loss(self, output, y):
        self.reach("loss")
        return ((output - y) ** 2).mean(), 2 * (output - y) / y.size

    def schedule(self, step):
        self.reach("schedule")
        return 1 / (1 + step)

    def metric(self, output, y):
        self.reach("metric")
        return output.sum()

    def train(self):
        options = {"validation": (X, Y), "metrics": self.metric, "callback": lambda *_: self.reach("callback")}
        history = self.trainer.fit(X, Y, 2, 8, progress=False, **options)
        steps = [self.trainer.step(X[:8], Y[:8]) for _ in range(3)]
        net = self.trainer.net
        dx = net.backward(net.forward(X))
        net.backward(net.predict(X))
        self.trainer.optimizer.step(net)
        return history, steps, dx, net.predict(X)


def by_numpy(net):
    state = net.state_dict()
    hidden = np.tanh((PROBE @ state["0.weight"] + state["0.bias"]) * state.get("1.gain", 1))
    *_, weight, bias = state.values()
    return hidden @ weight + bias


def predict(trainer):
    assert_close(trainer.net.predict(PROBE), by_numpy(trainer.net))


def evaluate(trainer):
    assert_close(trainer.evaluate(PROBE, PROBE_Y)["loss"], ((by_numpy(trainer.net) - PROBE_Y) ** 2).mean())


def forward_and_backward(trainer):
    assert_close(trainer.net.forward(PROBE), by_numpy(trainer.net))
    trainer.net.backward(PROBE_Y)
    assert_close(list(trainer.net.gradients().values())[-1], PROBE_Y.sum(0))


@pytest.mark.parametrize("visit", [predict, evaluate, forward_and_backward])
@pytest.mark.parametrize("place", PLACES)
def test_it_sees_the_present_weights_and_disturbs_nothing(place, visit):
    def recorder(states, visit):
        return lambda trainer: (states.append(trainer.net.state_dict()), visit(trainer))

    seen, expected = [], []
    watched, twin = Watched(place, recorder(seen, visit)), Watched(place, recorder(expected, lambda trainer: None))
    np.testing.assert_equal(watched.train(), twin.train())
    assert len(seen) >= 2
    np.testing.assert_equal(seen, expected)
    watched.is_open = False
    predict(watched.trainer)


@pytest.mark.parametrize("place", PLACES[:4])
def test_a_forward_within_a_pass_moves_neither_statistics_nor_dropout(place):
    hidden = [fb.BatchNorm(), fb.Dropout(0.3)]
    watched = Watched(place, lambda trainer: trainer.net.backward(trainer.net.forward(PROBE)), hidden)
    twin = Watched(place, lambda trainer: None, hidden)
    np.testing.assert_equal(watched.train(), twin.train())
    assert_same_state(watched.trainer.net.state_dict(), twin.trainer.net.state_dict())


def test_a_schedule_in_fit_sees_each_steps_weights():
    in_fit, in_steps = [], []
    Watched("schedule", lambda t: in_fit.append(t.net.predict(X))).trainer.fit(X, Y, 1, 4, False, progress=False)
    stepped = Watched("schedule", lambda trainer: None).trainer
    for start in range(0, 48, 4):
        in_steps.append(stepped.net.predict(X))
        stepped.step(X[start : start + 4], Y[start : start + 4])
    np.testing.assert_array_equal(in_fit, in_steps)


@pytest.mark.parametrize("place", PLACES[:4])
@pytest.mark.parametrize("visit", [lambda t: t.step(X, Y), lambda t: t.optimizer.step(t.net)])
def test_training_within_a_step_is_refused(place, visit):
    watched, twin = Watched(place, visit), Watched(place, lambda trainer: None)
    with pytest.raises(RuntimeError, match="cannot train the network that is calling it"):
        watched.trainer.step(X, Y)
    assert watched.trainer.step(X, Y) == twin.trainer.step(X, Y)
