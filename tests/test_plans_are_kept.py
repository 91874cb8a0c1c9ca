"""One plan serves many batch sizes, and a change of settings that is undone costs no new one."""

import copy

import numpy as np
import pytest

import fastbp as fb
from fastbp.runtime import sizing
from fastbp.runtime.program import Program
from tests.helpers import assert_same_state
from tests.sweep import USUAL_PART_WORK

X, Y = np.random.default_rng(0).random((256, 20), np.float32), np.arange(256) % 3


@pytest.fixture
def plans(monkeypatch):
    """Those that have been made."""
    made, start = [], Program.__init__
    monkeypatch.setattr(sizing, "PART_WORK", USUAL_PART_WORK)
    monkeypatch.setattr(Program, "__init__", lambda program, plan: (made.append(plan), start(program, plan))[1])
    return made


@pytest.fixture
def trainer():
    return fb.Trainer(fb.Network([fb.Dense(32), fb.ReLU(), fb.Dense(3)], 20, seed=0), fb.CrossEntropy(), fb.Adam())


@pytest.mark.parametrize(
    "call",
    [
        lambda trainer, x, y: trainer.step(x, y),
        lambda trainer, x, y: trainer.evaluate(x, y),
        lambda trainer, x, y: trainer.net.predict(x),
        lambda trainer, x, y: trainer.net.backward(trainer.net.forward(x)),
    ],
    ids=["step", "evaluate", "predict", "backward"],
)
def test_two_hundred_batch_sizes_take_a_few_plans(plans, trainer, call):
    for batch in range(17, 217):
        call(trainer, X[:batch], Y[:batch])
    assert 1 <= len(plans) <= 4


def test_freezing_back_and_forth_takes_no_more_plans(plans, trainer):
    counts = []
    for _ in range(20):
        for change in (trainer.net.freeze, trainer.net.unfreeze):
            change(0)
            trainer.step(X, Y)
        counts.append(len(plans))
    assert counts[1] == counts[-1] <= 4


def test_earlier_batch_sizes_change_no_bit(trainer):
    for batch in (256, 3, 100):
        trainer.step(X[:batch], Y[:batch])
    fresh = copy.deepcopy(trainer)
    for each in (trainer, fresh):
        each.step(X[:70], Y[:70])
    assert_same_state(trainer.net.state_dict(), fresh.net.state_dict())
