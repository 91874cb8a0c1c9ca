"""A fit that is cut short loses nothing. The oracle is a twin that nobody interrupts."""

import copy
import itertools
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import fastbp as fb
from fastbp.training import bookmark
from tests.helpers import assert_same_state

RNG = np.random.default_rng(0)
X, Y, WEIGHTS = RNG.standard_normal((30, 3)), RNG.integers(3, size=30), RNG.random(30)
PACKAGE = Path(fb.__file__).parent
# The files whose state lasts from one step to the next. The others only compute.
STATEFUL = tuple(str(PACKAGE / name) for name in ("training", "interrupts", "pauses", "engine", "network", "pace"))


def interrupted(call, position):
    """Raises KeyboardInterrupt before that many bytecodes have run. Returns whether the call was so long."""
    counter = itertools.count()

    def trace(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == position:
            raise KeyboardInterrupt
        is_generator = frame.f_code.co_name == "<genexpr>"  # whose closing would swallow the interrupt
        return trace if frame.f_code.co_filename.startswith(STATEFUL) and not is_generator else None

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous)
    return False


def spread(output, y):
    return np.std(output[np.arange(len(y)), y] * np.arange(len(y)))


def own_loss(output, y):
    return fb.CrossEntropy()(output, y)


def own_schedule(step):
    return 1 / (1 + step)


def new_trainer(loss=None, schedule=None):
    net = fb.Network([fb.Dense(4), fb.BatchNorm(), fb.Dropout(0.2), fb.Dense(3)], 3, seed=0, threads=1)
    return fb.Trainer(net, loss or fb.CrossEntropy(), fb.Adam(0.1, schedule=copy.copy(schedule)))


def fit(trainer, x=X, y=Y, **options):
    return trainer.fit(x, y, **{"batch_size": 7, "progress": False, **options})


def whole_state(trainer):
    _, moments = trainer.optimizer.state(trainer.net).to_record(trainer.net.engine.arrays)
    counts = trainer.epochs, trainer.training_steps.taken, trainer.net.engine.arrays.random_state.copy()
    return trainer.net.state_dict(), moments, counts, trainer.optimizer.schedule


class Rerun:
    """Takes one trainer back to its start again and again, which spares planning its steps anew."""

    def __init__(self, trainer, **options):
        self.trainer, self.options = trainer, options
        self.weights, self.schedule = trainer.net.state_dict(), copy.copy(trainer.optimizer.schedule)

    def fit(self, epochs):
        return fit(self.trainer, epochs=epochs, **self.options)

    def rewind(self):
        trainer, state = self.trainer, self.trainer.optimizer.state(self.trainer.net)
        trainer.net.load_state_dict(self.weights)
        for values in (state.counts, trainer.net.engine.arrays.random_state[1:], *state.moments.values()):
            values[:] = 0
        trainer.optimizer.schedule = copy.copy(self.schedule)
        trainer.epochs, trainer.history, trainer.bookmark = 0, fb.History(), None

    def interruptions(self, epochs, stride):
        for position in itertools.count(0, stride):
            self.rewind()
            if not interrupted(lambda: self.fit(epochs), position):
                assert position > 1000
                return
            yield


def joined(first, second):
    return {name: first.get(name, []) + values for name, values in second.items()}


PLATEAU = fb.ReduceLROnPlateau(0.5, patience=0, threshold=0.9)
FULL = {"sample_weight": WEIGHTS, "metrics": ["accuracy", spread], "validation": 0.2}


@pytest.mark.parametrize(
    ("loss", "schedule", "options", "stride"),
    [
        (None, PLATEAU, {}, 1),
        (None, fb.CosineLR(8, 2), FULL, 7),
        (own_loss, own_schedule, {"metrics": spread, "validation": (X, Y), "shuffle": False}, 13),
    ],
)
def test_fit_goes_on_bit_for_bit_wherever_it_is_interrupted(loss, schedule, options, stride):
    twin, rerun = new_trainer(loss, schedule), Rerun(new_trainer(loss, schedule), **options)
    expected = fit(twin, epochs=2, **options)
    trainer, stopped_after = rerun.trainer, set()
    rerun.fit(2)
    for _ in rerun.interruptions(2, stride):
        stopped_after.add(trainer.training_steps.taken)
        assert joined(trainer.history, rerun.fit(2 - trainer.epochs)) == expected
        np.testing.assert_equal(whole_state(trainer), whole_state(twin))
    assert len(stopped_after) >= 5


def test_early_stopping_restores_the_best_weights_wherever_it_is_interrupted():
    options, states = {"validation": (X, (Y + 1) % 3), "early_stopping": 5}, []
    expected = fit(new_trainer(), epochs=3, callback=lambda t, _: states.append(t.net.state_dict()), **options)
    rerun, lengths = Rerun(new_trainer(), **options), set()
    rerun.fit(3)
    for _ in rerun.interruptions(3, 5):
        history, done = rerun.trainer.history, rerun.trainer.epochs
        lengths.add(done)
        if done:
            assert history == {name: values[:done] for name, values in expected.items()}
            assert history.best_epoch == np.argmin(history["val_loss"])
            assert_same_state(rerun.trainer.net.state_dict(), states[history.best_epoch])
    assert lengths == {0, 1, 2, 3}


def test_early_stopping_restores_the_best_weights_after_divergence():
    def go_wild(trainer, history):
        states.append(trainer.net.state_dict())
        trainer.optimizer.lr = 1e37 if len(states) == 2 else 0.1

    trainer, states = new_trainer(), []
    with pytest.raises(FloatingPointError):
        fit(trainer, epochs=9, validation=(X, Y), early_stopping=5, callback=go_wild)
    assert len(trainer.history["loss"]) == 2
    assert_same_state(trainer.net.state_dict(), states[np.argmin(trainer.history["val_loss"])])


class FailingSchedule:
    """Interrupts once at each of these steps."""

    def __init__(self, *steps):
        self.steps = set(steps)

    def __call__(self, step):
        if step in self.steps:
            self.steps.remove(step)
            raise KeyboardInterrupt
        return 1 / (1 + step)


def stopped_at(step, loss=None, **options):
    trainer = new_trainer(loss, FailingSchedule(step))
    with pytest.raises(KeyboardInterrupt):
        fit(trainer, **{"epochs": 3, **options})
    return trainer


def through_a_file(trainer, path):
    trainer.save(path)
    return fb.Trainer.load(path, {"FailingSchedule": trainer.optimizer.schedule})


@pytest.mark.parametrize("options", [{}, FULL])
@pytest.mark.parametrize("clone", [through_a_file, lambda trainer, _: pickle.loads(pickle.dumps(trainer))])
def test_it_goes_on_after_each_save_and_load(tmp_path, clone, options):
    twin, trainer, history = new_trainer(None, FailingSchedule()), new_trainer(None, FailingSchedule(0, 2, 3, 6)), {}
    for _ in range(4):
        with pytest.raises(KeyboardInterrupt):
            fit(trainer, epochs=3 - trainer.epochs, **options)
        trainer = clone(trainer, tmp_path / "trainer")
        history = joined(history, trainer.history)
    assert joined(history, fit(trainer, epochs=3 - trainer.epochs, **options)) == fit(twin, epochs=3, **options)
    np.testing.assert_equal(whole_state(trainer)[:3], whole_state(twin)[:3])


def test_a_file_keeps_the_history_and_its_best_epoch(tmp_path):
    trainer = new_trainer(None, FailingSchedule())
    history = fit(trainer, epochs=3, validation=0.2, early_stopping=5, callback=lambda _, h: h.update(note="text"))
    del history["note"]
    loaded = through_a_file(trainer, tmp_path / "trainer").history
    assert (loaded, loaded.best_epoch) == (history, history.best_epoch)


def one_entry_changed(array):
    changed = array.copy()
    changed.flat[-1] = (changed.flat[-1] + 1) % 3
    return changed


@pytest.mark.parametrize(
    ("change", "steps"),
    [
        ({}, 3),
        ({"x": X.tolist(), "y": Y.astype(np.uint8)}, 3),
        ({"metrics": ["accuracy", spread]}, 3),
        ({"x": one_entry_changed(X)}, 5),
        ({"y": one_entry_changed(Y)}, 5),
        ({"x": X[:29], "y": Y[:29]}, 5),
        ({"sample_weight": WEIGHTS}, 5),
        ({"batch_size": 10}, 3),
        ({"batch_size": 2}, 15),
        ({"shuffle": False}, 5),
        ({"validation": 0.2}, 4),
    ],
)
def test_only_the_same_job_skips_the_batches_that_are_done(change, steps):
    trainer = stopped_at(2)
    fit(trainer, **change)
    assert (trainer.training_steps.taken - 2, trainer.epochs) == (steps, 1)


@pytest.mark.parametrize(("x", "steps"), [(X, 3), (one_entry_changed(X), 5), (X[::-1], 5)])
def test_large_data_is_recognised_by_pieces(monkeypatch, x, steps):
    monkeypatch.setattr(bookmark, "BLOCK_ELEMENTS", 20)
    monkeypatch.setattr(bookmark, "PIECES", 3)
    trainer = stopped_at(2)
    fit(trainer, x)
    assert trainer.training_steps.taken - 2 == steps


def test_other_weights_start_the_epoch_again():
    trainer = stopped_at(2)
    trainer.net.load_state_dict(new_trainer().net.state_dict())
    fit(trainer)
    assert trainer.training_steps.taken == 2 + 5


def test_an_iterable_starts_its_epoch_again():
    batches = [(X[start : start + 10], Y[start : start + 10]) for start in (0, 10, 20)]
    trainer = stopped_at(5, x=batches, y=None)
    assert len(trainer.history["loss"]) == trainer.epochs == 1
    fit(trainer, batches, None)
    assert trainer.training_steps.taken == 5 + 3
