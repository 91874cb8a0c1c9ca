"""What programs do with scikit-learn's MLPs beyond one fit: train on, subclass, filter warnings and limit threads."""

import inspect
import pickle
import warnings

import numpy as np
import pytest

import fastbp as fb
from tests.helpers import ROOT, own_names_in_pickle, parts_of

pytest.importorskip("sklearn")
from scipy import sparse
from sklearn import neural_network
from sklearn.base import clone
from threadpoolctl import threadpool_info, threadpool_limits

from fastbp.runtime.program import Program
from fastbp.sklearn import MLPClassifier, MLPRegressor, spares, threads
from tests.peers.test_sklearn import SETTINGS, X, assert_alike, pair

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
@pytest.mark.parametrize("task", ["strings", "multilabel", "regression"])
def test_to_sklearn_goes_on_as_scikit_learns_own(task, settings):
    (mine, theirs), y = pair(task, **settings)
    twin = mine.fit(X, y).to_sklearn()
    theirs.fit(X, y)
    for model in (twin, theirs):
        if model.solver != "lbfgs" and not model.early_stopping:
            model.partial_fit(X, y)
        model.set_params(warm_start=True, max_iter=5).fit(X, y)
    assert_alike(twin, theirs)


def test_warm_starts_that_find_nothing_better_go_on_as_scikit_learns_own():
    (mine, theirs), y = pair("strings", early_stopping=True, learning_rate_init=0.1, n_iter_no_change=3)
    models = mine.fit(X, y), mine.to_sklearn(), theirs.fit(X, y)
    best = theirs.best_validation_score_
    for model in models * 3:
        model.set_params(warm_start=True, max_iter=1, learning_rate_init=1e-3).fit(X, y)
    assert theirs.best_validation_score_ == best
    assert_alike(models[0], theirs)
    assert_alike(models[1], theirs)


def test_a_warm_start_that_diverges_keeps_the_best_weights():
    model = MLPRegressor(solver="sgd", early_stopping=True, warm_start=True, max_iter=3, random_state=0)
    before = model.fit(X, X[:, 0]).predict(X)
    with pytest.warns(UserWarning, match="diverged"):
        model.set_params(learning_rate_init=1e30, batch_size=10).fit(X, X[:, 0])
    np.testing.assert_array_equal(model.predict(X), before)


def test_each_warm_start_draws_new_dropout_masks():
    """The weights all but stand still, so only the masks can change the loss."""

    def losses(dropout):
        settings = {"warm_start": True, "max_iter": 1, "shuffle": False, "learning_rate_init": 1e-30}
        model = MLPRegressor(dropout=dropout, random_state=0, **settings)
        return [model.fit(X, X[:, 0]).loss_ for _ in range(4)]

    assert len(set(losses(0))) == 1
    assert len(set(losses(0.5))) == 4
    assert losses(0.5) == losses(0.5)


@pytest.mark.parametrize("task", ["strings", "regression"])
def test_a_subclass_with_its_own_init(task):
    def subclass_of(base):
        class Narrow(base):
            def __init__(self, width=5, momentum=0.5):
                super().__init__(hidden_layer_sizes=(width,), momentum=momentum, max_iter=5, random_state=0)
                self.width = width

        return Narrow

    models, y = pair(task)
    mine, theirs = (clone(subclass_of(type(model))(width=7)).fit(X, y) for model in models)
    assert_alike(mine, theirs)
    assert_alike(mine.to_sklearn(), theirs)
    mine.alpha = -1
    with pytest.raises(ValueError, match="alpha"):
        mine.fit(X, y)


@pytest.mark.parametrize("task", ["strings", "regression"])
def test_every_public_attribute_is_there(task):
    (mine, theirs), y = pair(task, max_iter=1)
    assert mine.loss == theirs.loss
    assert {name for name in dir(theirs.fit(X, y)) if not name.startswith("_")} <= set(dir(mine.fit(X, y)))


@pytest.mark.parametrize(
    "settings",
    [{}, {"solver": "sgd", "batch_size": 999}, {"solver": "lbfgs"}, {"solver": "lbfgs", "max_fun": 1}],
    ids=str,
)
def test_warnings_meet_the_same_filters(settings):
    def warnings_of(model, **ignored):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if ignored:
                warnings.filterwarnings("ignore", **ignored)
            model.fit(X, y)
        return [(warning.category, str(warning.message)) for warning in caught]

    (mine, theirs), y = pair("strings", max_iter=2, **settings)
    assert warnings_of(mine) == warnings_of(theirs) != []
    assert warnings_of(mine, module="sklearn") == warnings_of(theirs, module="sklearn") == []


@pytest.mark.parametrize("settings", [{}, {"early_stopping": True}], ids=str)
@pytest.mark.parametrize("kind", [sparse.csr_matrix, sparse.csc_array])
def test_sparse_labels_give_sparse_predictions(kind, settings):
    (mine, theirs), y = pair("multilabel", **settings)
    expected = theirs.fit(X, kind(y)).predict(X)
    assert sparse.issparse(expected)
    for model in (mine.fit(X, kind(y)), mine.to_sklearn()):
        assert type(model.predict(X)) is type(expected)
        np.testing.assert_array_equal(model.predict(X).toarray(), expected.toarray())
        assert model.score(X, kind(y)) == theirs.score(X, kind(y))


def threads_used(model):
    return parts_of(model._trainer.net, len(X))


@pytest.fixture
def four_cpus(monkeypatch):
    monkeypatch.setattr(threads, "available_cpus", lambda: range(4))
    with threadpool_limits(4, "blas"):
        yield


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
@pytest.mark.parametrize(("n_jobs", "limited", "unlimited"), [(None, 1, 3), (-1, 1, 3), (-2, 1, 2), (2, 2, 2)])
def test_threadpool_limits_hold_unless_n_jobs_asks_for_more(four_cpus, solver, n_jobs, limited, unlimited):
    model = MLPRegressor(solver=solver, max_iter=2, n_jobs=n_jobs)
    with threadpool_limits(1):
        assert threads_used(model.fit(X, X[:, 0])) == limited
    model.predict(X)
    assert threads_used(model) == unlimited


def test_no_jobs_at_all_are_refused():
    with pytest.raises(ValueError, match="n_jobs"):
        MLPRegressor(n_jobs=0).fit(X, X[:, 0])


def test_a_change_of_threads_keeps_the_optimizers_state(four_cpus):
    (mine, theirs), y = pair("regression")
    for limit in (4, 1, 2):
        with threadpool_limits(limit):
            assert_alike(mine.partial_fit(X, y), theirs.partial_fit(X, y))


def test_overlapping_lbfgs_fits_limit_neither_other_estimators_nor_blas_for_good(four_cpus):
    before = threadpool_info()
    first, second = threads.blas.on_one_thread(), threads.blas.on_one_thread()
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"} == {1}
        assert threads.threads_for(None) == fb.get_num_threads()
    assert threadpool_info() == before


@pytest.mark.parametrize("task", ["strings", "regression"])
def test_precision_reaches_the_network(task):
    (mine, theirs), y = pair(task)
    assert mine.get_params()["precision"] == "full"
    assert_alike(mine.set_params(precision="exact").fit(X, y), theirs.fit(X, y))
    assert mine._trainer.net.precision == "exact"
    with pytest.raises(ValueError, match="precision"):
        mine.set_params(precision="double").fit(X, y)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_pickles_from_the_first_release_open_predict_and_train_on():
    """Each was fitted once on this data: Adam, Adam with early stopping and a warm start, and SGD."""
    x = np.sin(np.arange(120.0) ** 2).reshape(40, 3)
    y = x.argmax(1)
    models = pickle.loads((ROOT / "tests/saved/estimators.pickle").read_bytes())
    assert [type(model) for model in models] == [MLPClassifier, MLPClassifier, MLPRegressor]
    for mine in models:
        peer = getattr(neural_network, type(mine).__name__)
        theirs = peer(**{name: mine.get_params()[name] for name in inspect.signature(peer).parameters}).fit(x, y)
        assert_alike(mine, theirs, x)
        assert_alike(mine.to_sklearn(), theirs, x)
        for model in (mine, theirs):
            (model.fit if model.warm_start else model.partial_fit)(x, y)
        assert_alike(mine, theirs, x)
        assert clone(mine).precision == "full"


@pytest.mark.parametrize("activation", ["identity", "logistic", "tanh", "relu"])
def test_a_few_rows_see_weights_that_were_changed_in_place(rng, dtype, activation):
    x = rng.standard_normal((200, 7)).astype(dtype)
    mlp = MLPClassifier((9, 5), activation, max_iter=2).fit(x, rng.integers(3, size=200))
    for rows in (1, 2, 33, 64, 65):
        mlp.coefs_[1] *= -1.1
        mlp.coefs_[0] = np.asfortranarray(mlp.coefs_[0])
        for given in (x[: 2 * rows : 2], x[:rows].astype(float), x[:rows].tolist()):
            found, truth = mlp.predict_proba(given), mlp.to_sklearn().predict_proba(given)
            assert found.dtype == truth.dtype
            np.testing.assert_allclose(found, truth, rtol=50 * np.finfo(dtype).eps)
    with pytest.raises(ValueError, match="NaN"):
        mlp.predict_proba(x[:1] * np.nan)
    mlp.coefs_[1] = mlp.coefs_[1][:, :4]
    with pytest.raises(ValueError, match="shape"):
        mlp.predict_proba(x[:1])


def test_a_pickle_names_nothing_private(rng):
    x, y = rng.random((20, 3)), np.arange(20) % 3
    estimators = [kind(max_iter=2).fit(x, y) for kind in (MLPClassifier, MLPRegressor)]
    assert own_names_in_pickle(estimators) == {"fastbp.unpickled"}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("solver", ["adam", "sgd"])
def test_small_fits_share_their_plans_and_nothing_else(rng, monkeypatch, solver):
    X, y = rng.standard_normal((40, 3)), np.arange(40) % 3

    def trained(seed):
        mlp = MLPClassifier((7,), solver=solver, learning_rate="invscaling", max_iter=3, dropout=0.1, random_state=seed)
        return mlp.fit(X, y)

    first, other = trained(0), trained(1)
    with monkeypatch.context() as patch:
        patch.setattr(Program, "__init__", None)  # so it cannot plan
        again = trained(0)
    monkeypatch.setattr(spares, "MOST_BYTES", 0)
    alone = trained(0)
    assert other.loss_curve_ != first.loss_curve_
    for mlp in (first, again, alone):
        mlp.partial_fit(X, y)
    assert first.loss_curve_ == again.loss_curve_ == alone.loss_curve_
    np.testing.assert_array_equal(first.coefs_[0], alone.coefs_[0])
