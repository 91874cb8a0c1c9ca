import importlib
import inspect
import pickle
import re

import numpy as np
import pandas as pd
import pytest

import fastbp as fb
from tests.helpers import assert_close, run_python

pytest.importorskip("sklearn")
import joblib
from scipy import sparse
from sklearn import neural_network
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from fastbp import sklearn as ours
from fastbp.sklearn import MLPClassifier, MLPRegressor, solvers

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((230, 9)) * (RNG.random((230, 9)) < 0.6)
TASKS = {
    "strings": ("MLPClassifier", np.array(["a", "b", "c"], object)[X[:, :3].argmax(1)], {}),
    "binary": ("MLPClassifier", X[:, 0] > X[:, 1], {}),
    "multilabel": ("MLPClassifier", (X[:, :4] > 0).astype(int), {}),
    "regression": ("MLPRegressor", X[:, 0] * X[:, 1], {}),
    "multioutput": ("MLPRegressor", X[:, :3] ** 2, {}),
    "poisson": ("MLPRegressor", RNG.poisson(np.exp(X[:, :2])), {"loss": "poisson"}),
}
SETTINGS = [
    {},
    {"hidden_layer_sizes": (17, 5), "activation": "tanh", "alpha": 1.0, "batch_size": 33, "epsilon": 1e-3},
    {"solver": "sgd", "activation": "logistic", "learning_rate": "invscaling", "learning_rate_init": 0.05},
    {"solver": "sgd", "learning_rate": "adaptive", "tol": 0.1, "n_iter_no_change": 2, "nesterovs_momentum": False},
    {"early_stopping": True, "n_iter_no_change": 3, "shuffle": False, "activation": "identity"},
    {"solver": "lbfgs", "hidden_layer_sizes": (7,), "activation": "tanh", "max_iter": 12, "alpha": 0.5},
]


def pair(task, **settings):
    name, y, own = TASKS[task]
    return [
        getattr(module, name)(**{"random_state": 0, "max_iter": 25, **own, **settings})
        for module in (ours, neural_network)
    ], y


def assert_alike(mine, theirs, x=X):
    for name, value in vars(theirs).items():
        if name in ("coefs_", "intercepts_"):
            for actual, truth in zip(getattr(mine, name), value, strict=True):
                assert_close(actual, truth, 1e-6)
        elif name.endswith("_") and name != "classes_":
            is_exact = value is None or isinstance(value, str)
            assert getattr(mine, name) == (value if is_exact else pytest.approx(value, rel=1e-6)), name
    if hasattr(theirs, "classes_"):
        np.testing.assert_array_equal(mine.predict(x), theirs.predict(x))
        assert_close(mine.predict_log_proba(x), theirs.predict_log_proba(x), 1e-6)
    else:
        assert_close(mine.predict(x), theirs.predict(x), 1e-6)


@pytest.mark.parametrize("variant", ["plain", "weighted", "sparse"])
@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("task", TASKS)
def test_the_same_random_state_gives_the_same_model(task, settings, variant):
    (mine, theirs), y = pair(task, **settings)
    x, weights = sparse.csc_array(X) if variant == "sparse" else X, abs(X[:, 8]) if variant == "weighted" else None
    assert_alike(mine.fit(x, y, weights), theirs.fit(x, y, weights), x)
    assert_alike(mine, mine.to_sklearn(), x)


def test_saturated_outputs_report_the_same_loss():
    (mine, theirs), y = pair("strings", max_iter=3)
    assert mine.fit(1e3 * X, y).loss_curve_ == pytest.approx(theirs.fit(1e3 * X, y).loss_curve_, rel=1e-6)


@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_partial_fit_assigned_weights_pickling_and_warm_start(solver, tmp_path):
    models, y = pair("strings", solver=solver)
    for index, model in enumerate(models):
        model.partial_fit(X[:50], y[:50], classes=["a", "b", "c"])
        model.coefs_[0] *= 0.5
        model.intercepts_ = [np.zeros_like(bias) for bias in model.intercepts_]
        models[index] = pickle.loads(pickle.dumps(model)).partial_fit(X[50:], y[50:])
        models[index].set_params(warm_start=True, alpha=0.1).fit(X, y)
    assert_alike(*models)
    joblib.dump(models[0], tmp_path / "model")
    assert_alike(joblib.load(tmp_path / "model", mmap_mode="r").partial_fit(X, y), models[1].partial_fit(X, y))


@pytest.mark.parametrize("name", ["MLPClassifier", "MLPRegressor"])
def test_every_parameter_is_there_in_order(name):
    mine, theirs = (inspect.signature(getattr(module, name)).parameters for module in (ours, neural_network))
    assert [(p.name, p.kind, p.default) for p in mine.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [MLPClassifier(), MLPRegressor()], ids=str)
def test_check_estimator(estimator):
    fb.set_num_threads(1)
    results = check_estimator(estimator, on_fail=None)
    assert not {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"}


def test_scikit_learns_own_tests_from_where_they_are_installed():
    module = importlib.import_module("sklearn.neural_network.tests.test_mlp")
    tests = {name: inspect.getsource(test) for name, test in vars(module).items() if name.startswith("test_")}
    public = [f"{module.__file__}::{name}" for name, source in tests.items() if not re.search(r"\w\._[a-z]", source)]
    assert len(public) > 30
    script = f"""
        import sys, pytest, sklearn.neural_network as theirs, fastbp.sklearn as ours
        theirs.MLPClassifier, theirs.MLPRegressor = ours.MLPClassifier, ours.MLPRegressor
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-c", "/dev/null", "--tb=short", *{public}]))
    """
    assert " passed" in run_python(script).stdout


def test_a_grid_search_in_processes_on_a_dataframe():
    frame, y = pd.DataFrame(X, columns=list("abcdefghi")).astype(np.float32), TASKS["strings"][1]
    pipeline = make_pipeline(StandardScaler().set_output(transform="pandas"), MLPClassifier(random_state=0))
    search = GridSearchCV(pipeline, {"mlpclassifier__alpha": [1e-4, 1e3]}, cv=2, n_jobs=2).fit(frame, y)
    best = search.best_estimator_[-1]
    assert (best.alpha, best.coefs_[0].dtype, list(best.feature_names_in_)) == (1e-4, np.float32, list(frame))
    assert b"fastbp" not in pickle.dumps(best.to_sklearn())


def test_class_weights_are_sample_weights():
    (mine, theirs), y = pair("strings")
    assert_alike(mine.set_params(class_weight={"b": 3}).fit(X, y), theirs.fit(X, y, np.where(y == "b", 3, 1)))


@pytest.mark.parametrize("scoring", ["loss", "neg_log_loss"])
def test_a_validation_set_and_metric_of_ones_own(scoring):
    y = TASKS["strings"][1]
    model = MLPClassifier(early_stopping=True, scoring=scoring, learning_rate_init=0.05, random_state=0, n_jobs=1)
    model.fit(X[:100], y[:100], X_val=X[100:], y_val=y[100:])
    assert model.t_ == 100 * model.n_iter_ < 100 * 200
    assert model.validation_scores_ == pytest.approx(-np.array(model.validation_loss_curve_))
    assert log_loss(y[100:], model.predict_proba(X[100:])) == pytest.approx(min(model.validation_loss_curve_))


def test_dropout_is_seeded_and_only_in_training():
    plain, first, second = (MLPRegressor(dropout=p, max_iter=20, random_state=0).fit(X, X[:, 0]) for p in (0, 0.5, 0.5))
    assert first.loss_curve_ == second.loss_curve_
    assert first.loss_ > plain.loss_
    assert_close(first.predict(X), first.to_sklearn().predict(X))


def test_ctrl_c_keeps_the_model_so_far(monkeypatch):
    (mine, theirs), y = pair("binary")
    epochs, epoch = iter(range(4)), solvers._epoch

    def interrupted(*arguments):
        if next(epochs) == 3:
            raise KeyboardInterrupt
        return epoch(*arguments)

    monkeypatch.setattr(solvers, "_epoch", interrupted)
    with pytest.warns(UserWarning, match="interrupted"):
        mine.fit(X, y)
    assert_alike(mine, theirs.set_params(max_iter=3).fit(X, y))


def test_two_rows_are_too_few_for_early_stopping():
    with pytest.raises(ValueError, match="validation set is too small"):
        MLPClassifier(early_stopping=True).fit([[0], [1]], [0, 1])


def test_a_network_takes_sparse_input(rng, dtype):
    net, delta = fb.Network([fb.Dense(37), fb.Tanh()], 9, dtype), rng.standard_normal((230, 37))
    expected, _ = net.forward(X), net.backward(delta)
    gradients = net.gradients()
    assert_close(net.forward(sparse.coo_matrix(X)), expected)
    net.backward(delta, input_gradient=False)
    assert_close(net.gradients()["0.weight"], gradients["0.weight"])
    broken = sparse.csr_array(X)
    broken.indices[5] = 9
    with pytest.raises(ValueError, match="must be < 9"):
        net.predict(broken)
    with pytest.raises(ValueError, match="starts with a Dense"):
        fb.Network([fb.ReLU()], 9).predict(sparse.csr_array(X))
