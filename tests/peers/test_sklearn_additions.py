"""The estimators' parameters that scikit-learn's lack."""

import pickle

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import assert_close

pytest.importorskip("sklearn")
from fastbp.sklearn import MLPClassifier, MLPRegressor

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

OPTIONS = [
    {"activation": "leaky_relu"},
    {"activation": fb.GELU("tanh")},
    {"activation": "PReLU", "batch_norm": True},
    {"batch_norm": True, "scale_targets": True, "early_stopping": True},
    {"solver": "adamw", "alpha": 0.01},
    {"loss": "absolute_error"},
    {"loss": "huber", "scale_targets": True},
]


@pytest.fixture
def table(rng):
    X = rng.standard_normal((400, 4))
    return X, np.abs(X[:, 0]) + X[:, 1]


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_each_learns_and_predicts_alike_in_every_form(table, options):
    X, y = table
    mlp = MLPRegressor(hidden_layer_sizes=(16, 8), learning_rate_init=0.02, max_iter=80, random_state=0, **options)
    predictions = mlp.fit(X, y).predict(X)
    assert mlp.score(X, y) > 0.9
    assert_close(mlp.predict(X[:3]), predictions[:3])
    assert_close(mlp.to_network().predict(X)[:, 0], predictions)
    assert_close(pickle.loads(pickle.dumps(mlp)).predict(X), predictions)
    if "activation" in options:
        with pytest.raises(ValueError, match="to_network"):
            mlp.to_sklearn()
    else:
        assert_close(mlp.to_sklearn().predict(X), predictions)
    mlp.intercepts_[-1] += 5
    assert_close(mlp.predict(X), predictions + 5)


def test_scaled_targets_train_as_standardised_ones(table):
    X, y = table
    unit = (y - y.mean()) / y.std()
    scaled = MLPRegressor(max_iter=5, random_state=0, scale_targets=True).fit(X, 1e6 + 1e4 * unit)
    plain = MLPRegressor(max_iter=5, random_state=0).fit(X, unit)
    assert_close((scaled.predict(X) - 1e6) / 1e4, plain.predict(X), 1e-8)


def test_partial_fit_goes_on_with_the_batch_norms_own_state(table):
    X, y = table[0], table[1] > 1
    whole, pieces = (MLPClassifier(max_iter=3, shuffle=False, batch_norm=True, random_state=0) for _ in range(2))
    for _ in range(3):
        pieces.partial_fit(X, y, classes=[False, True]).predict(X)
    assert_close(pieces.predict_proba(X), whole.fit(X, y).predict_proba(X))


@pytest.mark.parametrize(
    ("loss", "terms"), [("absolute_error", abs), ("huber", lambda e: np.where(abs(e) < 1, e * e / 2, abs(e) - 0.5))]
)
def test_the_losses_values(table, loss, terms):
    X, y = table
    mlp = MLPRegressor(loss, max_iter=1, learning_rate_init=1e-30, alpha=0, random_state=0).fit(X, y)
    assert mlp.loss_ == pytest.approx(terms(mlp.predict(X) - y).mean())


def test_adamw_shrinks_the_weights_and_not_the_biases():
    X, y = np.zeros((8, 3)), np.zeros(8)
    free, shrunk = (MLPRegressor(solver="adamw", alpha=a, max_iter=1, random_state=0).fit(X, y) for a in (0, 100))
    assert_close(shrunk.coefs_[0], 0.9 * free.coefs_[0])
    assert_close(shrunk.intercepts_[0], free.intercepts_[0])


def test_one_row_cannot_set_the_targets_scale():
    with pytest.raises(ValueError, match="needs several rows"):
        MLPRegressor(scale_targets=True).partial_fit([[1.0]], [1e4])
