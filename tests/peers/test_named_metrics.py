"""The metrics that have names give scikit-learn's results."""

import numpy as np
import pytest

import fastbp as fb
from tests.twins import softmax

metrics = pytest.importorskip("sklearn.metrics")


def measured(loss, z, y, weights, names):
    """On outputs z, in two batches of different sizes."""
    trainer = fb.Trainer(fb.Network([], z.shape[1:], np.float64), loss, fb.SGD())
    halves = [[array[rows] for array in (z, y, weights) if array is not None] for rows in (slice(37), slice(37, None))]
    results = trainer.evaluate(halves, metrics=names)
    assert results == trainer.evaluate(z, y, weights, metrics=names) | {"loss": results["loss"]}
    return {name: results[name] for name in names}


@pytest.fixture(params=[False, True], ids=["plain", "weighted"])
def weights(request, rng):
    return rng.integers(4, size=300) / 3 if request.param else None


@pytest.mark.parametrize("columns", [1, 3])
def test_regression(rng, weights, columns):
    y = 1e6 + rng.standard_normal((300, columns))
    z = y + rng.standard_normal(y.shape) * np.arange(1, columns + 1)
    peers = {"mae": metrics.mean_absolute_error, "rmse": metrics.root_mean_squared_error, "r2": metrics.r2_score}
    truths = {name: peer(y, z, sample_weight=weights) for name, peer in peers.items()}
    assert measured(fb.MSE(), z, y, weights, list(peers)) == pytest.approx(truths, 1e-9)


def test_classes(rng, weights):
    y = rng.integers(8, size=300)
    z = rng.standard_normal((300, 8)) + np.eye(8)[y]
    options = {"sample_weight": weights, "average": "macro"}
    truths = {
        "f1": metrics.f1_score(y, z.argmax(1), **options),
        "iou": metrics.jaccard_score(y, z.argmax(1), **options),
        "auc": metrics.roc_auc_score(y, softmax(z), multi_class="ovr", **options),
        "top5": metrics.top_k_accuracy_score(y, z, k=5, sample_weight=weights),
    }
    assert measured(fb.CrossEntropy(), z, y, weights, list(truths)) == pytest.approx(truths, 1e-9)


@pytest.mark.parametrize("columns", [1, 3])
def test_yes_or_no_with_ties(rng, weights, columns):
    y = rng.integers(2, size=(300, columns))
    z = np.round(rng.standard_normal(y.shape) + y)

    def score(peer, guess, **options):
        return peer(y.squeeze(), guess.squeeze(), sample_weight=weights, **options)

    average = "macro" if columns > 1 else "binary"
    truths = {
        "f1": score(metrics.f1_score, z > 0, average=average),
        "iou": score(metrics.jaccard_score, z > 0, average=average),
        "auc": score(metrics.roc_auc_score, z),
    }
    assert measured(fb.BinaryCrossEntropy(), z, y, weights, list(truths)) == pytest.approx(truths, 1e-9)


def test_pixels_that_are_ignored_and_a_class_that_never_comes(rng):
    y, z = rng.choice([0, 1, 2, 255], size=(50, 3, 4)), rng.standard_normal((50, 3, 4, 4)) - [0, 0, 0, 99]
    truth = metrics.jaccard_score(y[y != 255], z.argmax(-1)[y != 255], average="macro")
    assert measured(fb.CrossEntropy(ignore_index=255), z, y, None, ["iou"]) == pytest.approx({"iou": truth}, 1e-9)
