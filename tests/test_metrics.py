"""What metrics are given, and how they use weights."""

from functools import partial

import numpy as np
import pytest

import fastbp as fb


def identity(shape, loss):
    """A trainer whose outputs are its inputs."""
    return fb.Trainer(fb.Network([fb.Rescale(1)], shape, np.float64), loss, fb.SGD())


def own_accuracy(output, y):
    return (output.argmax(-1) == y).mean()


def own_mse(output, y):
    return ((output.ravel() - y.ravel()) ** 2).mean(), np.zeros_like(output)


@pytest.mark.parametrize("weight_shape", [(20,), (20, 1), (20, 6)])
def test_padding_with_weight_0_does_not_count(rng, weight_shape):
    x, weights = rng.standard_normal((20, 6, 3)), rng.integers(2, size=weight_shape)
    y = np.where(weights.reshape(20, -1), x.argmax(-1), x.argmin(-1))
    trainer = identity((6, 3), fb.CrossEntropy())
    results = trainer.evaluate(x, y, weights, metrics=own_accuracy)
    assert (results["accuracy"], results["own_accuracy"]) == (1, 1)
    options = {"sample_weight": weights, "validation": (x, y, weights), "metrics": ["accuracy", own_accuracy]}
    history = trainer.fit(x, y, batch_size=8, progress=False, **options)
    assert [values for name, values in history.items() if "accuracy" in name] == [[1]] * 4


@pytest.mark.parametrize("loss", [fb.CrossEntropy(), fb.BinaryCrossEntropy()])
def test_weights_count_as_repeats_in_accuracy(rng, loss):
    x, y, counts = rng.standard_normal((50, 3)), np.eye(3)[rng.integers(3, size=50)], rng.integers(4, size=50)
    trainer = identity(3, loss)
    assert trainer.evaluate(x, y, counts) == pytest.approx(trainer.evaluate(x.repeat(counts, 0), y.repeat(counts, 0)))


def test_a_function_that_takes_weights_gets_them_all(rng):
    def weighted_error(output, y, sample_weight):
        return np.average(abs(output - y)[:, 0], weights=sample_weight)

    x, y, weights = rng.random((9, 1)), rng.random(9), np.array([0, 2, 3, 4, 1, 1, 1, 1, 1])
    errors, evaluate = abs(x[:, 0] - y), partial(identity(1, fb.MSE()).evaluate, metrics={"error": weighted_error})
    assert evaluate(x, y)["error"] == pytest.approx(errors.mean())
    assert evaluate(x, y, weights)["error"] == pytest.approx(errors @ weights / 14)
    assert evaluate([(x[:4], y[:4], weights[:4]), (x[4:], y[4:])])["error"] == pytest.approx(errors @ weights / 14)


def test_metrics_of_no_weight_at_all_are_nan():
    results = identity(2, fb.CrossEntropy()).evaluate(np.eye(2), [0, 1], [0, 0], metrics=own_accuracy)
    np.testing.assert_equal(results, {"loss": 0, "accuracy": np.nan, "own_accuracy": np.nan})


@pytest.mark.parametrize("loss", [fb.MSE(), fb.Huber(), fb.BinaryCrossEntropy(), own_mse])
@pytest.mark.parametrize(("outputs", "targets"), [((1,), ()), ((1,), (1,)), ((4, 1), (4,)), ((4,), (4, 1))])
def test_targets_come_in_the_outputs_shape(rng, loss, outputs, targets):
    x, y = rng.random((7, *outputs)), rng.random((7, *targets))
    results = identity(outputs, loss).evaluate(x, y, metrics={"error": lambda o, y: abs(o - y).mean()})
    assert results["error"] == pytest.approx(abs(x.ravel() - y.ravel()).mean())


def test_a_column_of_labels_comes_flat(rng):
    x = rng.random((7, 3))
    assert identity(3, fb.CrossEntropy()).evaluate(x, x.argmax(1)[:, None], metrics=own_accuracy)["own_accuracy"] == 1


@pytest.mark.parametrize(
    "metric",
    [
        lambda output, y: (output - y).sum(),
        lambda y_true, y_pred: (y_pred - y_true).sum(),
        lambda y_true, y_score, /: (y_score - y_true).sum(),
        lambda y_pred, y_true: (y_pred - y_true).sum(),
        lambda y_pred, *, y_true: (y_pred - y_true).sum(),
        partial(lambda scale, y_true, y_pred: scale * (y_pred - y_true).sum(), 1),
    ],
)
def test_targets_go_to_the_parameter_y_true(metric):
    assert identity(1, fb.MSE()).evaluate([[5.0]], [2.0], metrics={"excess": metric})["excess"] == 3


@pytest.mark.parametrize("fill", [1e20, np.inf, np.nan])
@pytest.mark.parametrize("loss", [fb.MSE(), fb.MAE(), fb.Huber(), fb.CrossEntropy(), fb.BinaryCrossEntropy()], ids=repr)
def test_a_loss_leaves_out_what_has_no_weight(rng, loss, fill):
    output, y = rng.standard_normal((4, 5, 3), np.float32), rng.dirichlet([1, 1, 1], (4, 5))
    weights = (np.arange(5) < 3) * np.ones((4, 1))
    value, gradient = loss(output[:, :3], y[:, :3])
    output[:, 3] = fill
    if not loss.takes_logits:
        y[:, 4] = fill
    masked_value, masked_gradient = loss(output, y, weights)
    assert masked_value == pytest.approx(value)
    np.testing.assert_allclose(masked_gradient, np.pad(gradient, [(0, 0), (0, 2), (0, 0)]), rtol=1e-6)
