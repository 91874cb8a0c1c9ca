"""Training with several outputs, and with losses that are written on tensors."""

import copy
import pickle

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_all_close, assert_close, assert_same_state

RNG = np.random.default_rng(0)
X = {"left": RNG.random((22, 5)), "right": RNG.random((22, 2))}
Y = {"label": RNG.integers(3, size=22), "price": RNG.random(22)}
WEIGHTS = RNG.random(22)


def two_heads(left, right):
    h = fb.Tanh()(fb.Dense(6)(np.concatenate([left, right], -1)))
    return {"label": fb.Dense(3, name="label")(h), "price": fb.Dense(1, name="price")(h)}


def network():
    return fb.Network(two_heads, {"left": 5, "right": 2}, np.float64, seed=0)


def on_tensors(output, y):
    logits = output["label"]
    chosen = np.take_along_axis(logits, y["label"][:, None], 1)[:, 0]
    return np.log(np.exp(logits).sum(1)) - chosen + 0.1 * (output["price"][:, 0] - y["price"]) ** 2


def by_heads(optimizer):
    return fb.Trainer(network(), {"label": fb.CrossEntropy(), "price": fb.MSE()}, optimizer, {"price": 0.1})


def as_one(optimizer):
    return fb.Trainer(network(), fb.Loss(on_tensors), optimizer)


@pytest.mark.parametrize("trainer_with", [by_heads, as_one])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_a_step_follows_the_weighted_sum(trainer_with, weights):
    net, trainer = network(), trainer_with(fb.SGD())
    output = net.forward(X)
    label_loss, label_delta = fb.CrossEntropy()(output["label"], Y["label"], weights)
    price_loss, price_delta = fb.MSE()(output["price"], Y["price"], weights)
    net.backward({"label": label_delta, "price": 0.1 * price_delta})
    assert_close(np.average(on_tensors(output, Y), weights=weights), label_loss + 0.1 * price_loss)
    assert_close(trainer.step(X, Y, weights), label_loss + 0.1 * price_loss)
    assert_all_close(trainer.net.gradients(), net.gradients())


def test_the_history_has_each_heads_results():
    trainer = by_heads(fb.Adam())
    history = trainer.fit(X, Y, epochs=2, batch_size=8, validation=(X, Y), progress=False)
    results, output = trainer.evaluate(X, Y), trainer.net.predict(X)
    assert {name: history[f"val_{name}"][-1] for name in results} == results
    assert_close(results["price_loss"], np.mean((output["price"][:, 0] - Y["price"]) ** 2))
    assert_close(results["label_accuracy"], np.mean(output["label"].argmax(1) == Y["label"]))
    assert_close(history["loss"], np.add(history["label_loss"], np.multiply(history["price_loss"], 0.1)))


def test_loss_weights_can_be_assigned_but_not_changed_in_place():
    trainer, twin = by_heads(fb.SGD(0)), fb.Trainer(network(), by_heads(fb.SGD()).loss, fb.SGD(0), {"label": 0.5})
    trainer.step(X, Y)
    with pytest.raises(TypeError):
        trainer.loss_weights["price"] = 2
    trainer.loss_weights = {"label": 0.5}
    assert trainer.step(X, Y) == twin.step(X, Y)
    assert_same_state(trainer.net.gradients(), twin.net.gradients())


def test_a_tuple_of_inputs_needs_no_targets_anywhere():
    net = fb.Network(lambda a, b: fb.Dense(2)(a) - b, [(5,), (2,)], np.float64)
    trainer, inputs = fb.Trainer(net, fb.Loss(lambda output, _: (output**2).sum(1)), fb.SGD(0)), tuple(X.values())
    for data in (inputs, list(inputs), [inputs, inputs]):
        history = trainer.fit(data, validation=data, progress=False)
        assert_close([*history["loss"], *history["val_loss"]], [np.sum(net.predict(inputs) ** 2) / 22] * 2)


def test_a_tuple_of_targets(rng):
    output, low, high = rng.random((3, 2))
    value, _ = fb.Loss(lambda output, y: output * y[0] + y[1])(output, (low, high))
    assert_close(value, np.mean(output * low + high))


def test_a_head_without_a_loss_stays_as_it_is():
    trainer = fb.Trainer(network(), {"label": fb.CrossEntropy()}, fb.AdamW(weight_decay=0.5))
    trainer.step(X, {"label": Y["label"]})
    moved = {name for name, array in network().state_dict().items() if (trainer.net.state_dict()[name] != array).any()}
    assert moved == {"0.weight", "0.bias", "label.weight", "label.bias"}


@pytest.mark.parametrize("trainer_with", [by_heads, as_one])
def test_training_resumes_with_no_function(trainer_with, tmp_path):
    trainer = trainer_with(fb.Adam())
    trainer.fit(X, Y, batch_size=8, progress=False)
    trainer.save(tmp_path / "trainer")
    copies = fb.Trainer.load(tmp_path / "trainer"), pickle.loads(pickle.dumps(trainer)), copy.deepcopy(trainer)
    history = trainer.fit(X, Y, batch_size=8, progress=False)
    for each in copies:
        assert each.fit(X, Y, batch_size=8, progress=False) == history
        assert_same_state(each.net.state_dict(), trainer.net.state_dict())


def test_targets_may_be_absent():
    trainer = fb.Trainer(network(), fb.Loss(lambda output, _: output["price"] ** 2), fb.SGD(0.3))
    assert_close(trainer.evaluate(X)["loss"], np.mean(network().predict(X)["price"] ** 2))
    losses = trainer.fit(X, epochs=5, progress=False)["loss"]
    assert losses[-1] < losses[0]


def test_a_loss_on_tensors_runs_by_itself(rng):
    output, y = rng.random((2, 7, 3))
    value, gradient = fb.Loss(lambda output, y: ((output - y) ** 4).mean(1))(output, y)
    assert_close(value, np.mean((output - y) ** 4))
    assert_close(gradient, 4 * (output - y) ** 3 / output.size)


def test_a_sample_of_weight_zero_may_hold_nan():
    prices, weights = Y["price"].copy(), np.ones(22)
    prices[3], weights[3] = np.nan, 0
    trainer, twin = as_one(fb.SGD()), as_one(fb.SGD())
    assert_close(trainer.step(X, Y | {"price": prices}, weights), twin.step(X, Y, weights))
    assert_all_close(trainer.net.gradients(), twin.net.gradients())


@pytest.mark.parametrize(
    ("loss", "loss_weights", "message"),
    [
        (fb.MSE(), None, "one for each of"),
        ({"lable": fb.CrossEntropy()}, None, "lable"),
        ({"label": fb.CrossEntropy()}, {"price": 2}, "which has no loss"),
        ({"price": fb.MSE()}, {"price": np.nan}, "weight"),
        (fb.Loss(lambda output, y: output["label"]), None, r"one term for each sample, got \(n, 3\)"),
        (fb.Loss(lambda output, y: output["price"] - y["price"]), None, "subtract of .*mix the samples"),
        (fb.Loss(lambda output, y: fb.stop_gradient(output["price"])), None, "depends on no weight"),
    ],
)
def test_a_wrong_loss_is_refused(loss, loss_weights, message):
    with pytest.raises(ValueError, match=message):
        fb.Trainer(network(), loss, fb.SGD(), loss_weights).step(X, Y)
