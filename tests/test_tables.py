"""DataFrames: their columns' names, order and types."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

import fastbp as fb
from tests.helpers import ROOT, assert_same_state

X = pd.DataFrame(np.random.default_rng(0).standard_normal((40, 3)), columns=["age", "height", "weight"])
Y = pd.DataFrame({"low": X["age"] - 1, "high": X["age"] + 1})
SWAPPED_X, SWAPPED_Y = X[["height", "age", "weight"]], Y[["high", "low"]]


def new_trainer():
    return fb.Trainer(fb.Network([fb.Dense(2)], 3, seed=0), fb.MSE(), fb.SGD(0.1))


def fitted(x=X, y=Y):
    trainer = new_trainer()
    trainer.fit(x, y, progress=False)
    return trainer


WITH_TARGETS = [
    lambda t, x, y: t.step(x, y),
    lambda t, x, y: t.evaluate(x, y),
    lambda t, x, y: t.evaluate([(x, y)]),
    lambda t, x, y: t.fit(x, y),
    lambda t, x, y: t.fit([(x, y)], progress=False),
    lambda t, x, y: t.fit(X.to_numpy(), Y.to_numpy(), validation=(x, y)),
]


@pytest.mark.parametrize("call", [*WITH_TARGETS, lambda t, x, y: t.net.predict(x), lambda t, x, y: t.net.forward(x)])
def test_inputs_in_another_order_are_refused(call):
    trainer = fitted()
    with pytest.raises(ValueError, match=r"columns of x .*'height' in place of 'age', 'age' in place of 'height'"):
        call(trainer, SWAPPED_X, Y)
    assert_same_state(trainer.net.state_dict(), fitted().net.state_dict())


@pytest.mark.parametrize("call", WITH_TARGETS)
def test_targets_in_another_order_are_refused(call):
    with pytest.raises(ValueError, match=r"columns of y .*'high' in place of 'low'"):
        call(fitted(), X, SWAPPED_Y)


@pytest.mark.parametrize("validation", [(SWAPPED_X, Y), (X, SWAPPED_Y)])
def test_the_first_fit_checks_its_validation_before_it_trains(validation):
    trainer = new_trainer()
    with pytest.raises(ValueError, match="validation: the columns of"):
        trainer.fit(X, Y, validation=validation)
    assert_same_state(trainer.net.state_dict(), new_trainer().net.state_dict())
    assert trainer.net.columns == {}


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.fit([(X, Y), (SWAPPED_X, Y)], progress=False),
        lambda t: t.fit([(X, Y)], validation=(SWAPPED_X, Y), progress=False),
        lambda t: t.fit(X, Y, validation=[(SWAPPED_X, Y)], progress=False),
        lambda t: (t.step(X, Y), t.net.predict(SWAPPED_X)),
        lambda t: (t.net.forward(X), t.net.predict(SWAPPED_X)),
    ],
)
def test_any_kind_of_training_fixes_the_columns(call):
    with pytest.raises(ValueError, match="not in the order of training"):
        call(new_trainer())


def test_the_columns_survive_files_and_copies(tmp_path):
    trainer, path = fitted(), tmp_path / "model"
    trainer.save(path)
    for net in (
        fb.load(path),
        fb.Trainer.load(path).net,
        pickle.loads(pickle.dumps(trainer)).net,
        copy.copy(trainer.net),
    ):
        assert net.columns == {"x": ["age", "height", "weight"], "y": ["low", "high"]}
        with pytest.raises(ValueError, match="'height' in place of 'age'"):
            net.predict(SWAPPED_X)
    assert fb.load(ROOT / "tests/saved/format-1.safetensors").columns == {}


def test_other_columns_are_named_and_can_be_adopted():
    trainer, renamed = fitted(), X.rename(columns={"weight": "mass"})
    with pytest.raises(ValueError, match="'weight' is missing, 'mass' is new"):
        trainer.net.predict(renamed)
    with pytest.raises(ValueError, match="'age' is missing"):
        trainer.net.predict(X.drop(columns="age"))
    trainer.net.columns.clear()
    trainer.step(renamed, Y)
    assert trainer.net.columns["x"] == ["age", "height", "mass"]


def test_data_without_names_goes_by_position():
    named, numbered = fitted().net, fitted(pd.DataFrame(X.to_numpy())).net
    for x in (X, X.to_numpy(), pd.DataFrame(X.to_numpy())):
        np.testing.assert_array_equal(named.predict(x), numbered.predict(X.to_numpy()))
        np.testing.assert_array_equal(numbered.predict(x), named.predict(X))
    with pytest.raises(ValueError, match="'2' in place of '0'"):
        numbered.predict(pd.DataFrame(X.to_numpy())[[2, 1, 0]])


@pytest.mark.parametrize("column", ["tall", "1.8", pd.Timestamp(0), pd.Categorical(["a", "b"] * 20), None])
def test_a_column_that_is_not_numbers_is_named(column):
    with pytest.raises(ValueError, match="column 'height' of x must be"):
        new_trainer().net.predict(X.assign(height=column))
    with pytest.raises(ValueError, match="column 'high' of y must be"):
        new_trainer().step(X, Y.assign(high=column))


def test_columns_of_objects_that_are_numbers_count_as_numbers():
    np.testing.assert_array_equal(fitted().net.predict(X.astype({"age": object})), fitted().net.predict(X))


def test_a_list_of_a_frames_rows_is_checked_as_the_frame_is():
    frame = pd.DataFrame({"a": [0.5, 2.0], "b": [True, False]})
    net = fb.Network([fb.Dense(1)], 2, seed=0)
    fb.Trainer(net, fb.MSE(), fb.SGD()).step(frame, [0, 1])
    np.testing.assert_array_equal(net.predict([frame.iloc[0]]), net.predict(frame[:1]))
    with pytest.raises(ValueError, match="'b' in place of 'a'"):
        net.predict([frame[["b", "a"]].iloc[0]])
