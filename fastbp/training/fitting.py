"""The loop over epochs, which may be cut short anywhere and loses nothing."""

import math
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from fastbp.network import Network
from fastbp.support.checks import is_bool
from fastbp.support.interrupts import to_the_end, with_ending
from fastbp.training.bookmark import Bookmark, job_checksum
from fastbp.training.checkpoints import Checkpoint, Resumed
from fastbp.training.datasets import Dataset, Examples
from fastbp.training.history import EarlyStopping, History
from fastbp.training.metrics import HeadMetrics, Tally
from fastbp.training.progress import ProgressBar
from fastbp.training.schedules import ReduceLROnPlateau, refuse_if_mostly_zero

if TYPE_CHECKING:
    from fastbp.training.trainer import Trainer

SHUFFLE, SPLIT = range(2)  # streams of random numbers, drawn from the network's seed


def random_stream(net: Network, *stream: int) -> np.random.Generator:
    return np.random.default_rng([net.engine.arrays.random_state[0], *stream])


class _Stop(Exception):
    """`on_step` has asked for it."""


def _is_true(answer: object) -> bool:
    return is_bool(answer) and bool(answer)


@dataclass
class Fit:
    """One call of `Trainer.fit`, with its arguments checked."""

    trainer: Trainer
    data: Dataset
    epochs: int
    batch_size: int
    shuffle: bool
    shows_progress: bool
    metrics: HeadMetrics
    validate: Callable[[], dict[str, float]] | None
    stopping: EarlyStopping | None
    callback: Callable[[Trainer, History], object] | None
    history: History
    on_step: Callable[[Trainer, float], object] | None
    checkpoint: Checkpoint | None
    _best_state: dict[str, np.ndarray] | None = None
    _has_stalled: bool = False
    _dropped_measures: tuple[str, ...] = ()  # that only the epochs before the checkpoint have
    _first_index: int = 0  # in the history, of this call's first epoch

    def go_on_from(self, resumed: Resumed) -> None:
        """With a checkpoint, `epochs` was the total. A measure is NaN in the epochs that lack it."""
        if resumed.history:
            self._first_index = done = len(resumed.history.get("loss", ()))
            self._dropped_measures = tuple(
                name for name in resumed.history if name.startswith("val_") and name not in self.history
            )
            self.history.update({name: [math.nan] * done for name in self.history} | resumed.history)
            if self.stopping and resumed.best_state:
                self.history.best_epoch, self._best_state = resumed.history.best_epoch, resumed.best_state
        self.epochs = 0 if resumed.is_over else max(0, self.epochs - self.trainer.epochs)
        if resumed.history and self.checkpoint and self.shows_progress:
            news = f"{self.checkpoint.path.name}: epoch {self.trainer.epochs} is done, with {self.epochs} to go"
            ProgressBar.write(news, sys.stderr)

    def run(self) -> None:
        trainer = self.trainer
        trainer.net.engine.refuse_if_all_frozen()
        rows_done = self._open_epoch()[1].rows if trainer.bookmark else 0
        # An iterable that does not tell its length has at least one batch.
        steps = self.epochs * (self._batches_an_epoch() or 1) - self._batches_in(rows_done)
        self._check_schedule(trainer.training_steps.taken, steps)
        trainer.history = self.history
        with_ending(self._all_epochs, self._restore_best)

    def _batches_in(self, rows: int) -> int:
        return -(-rows // self.batch_size)

    def _batches_an_epoch(self) -> int:
        return self._batches_in(self.data.size) if isinstance(self.data, Examples) else self.data.count

    def _check_schedule(self, first_step: int, steps: int) -> None:
        if self.trainer.optimizer.lr:
            refuse_if_mostly_zero(self.trainer.optimizer.schedule, first_step, steps)

    def _all_epochs(self) -> None:
        steps = self.trainer.training_steps
        first_step = steps.taken
        for index in range(self.epochs):
            if index == 1 and not self._batches_an_epoch():  # the first epoch has shown how many there are
                self._check_schedule(first_step, self.epochs * (steps.taken - first_step))
            try:
                self._epoch(self._first_index + index)
            except _Stop:
                return
            is_over = self._has_stalled
            try:
                is_over |= _is_true(self.callback and self.callback(self.trainer, self.history))
            finally:  # after the callback, for it may change the trainer
                if self.checkpoint:
                    self.checkpoint.save(self._best_state, is_over)
            if is_over:
                return

    def _restore_best(self) -> None:
        if self._best_state is not None:
            self.trainer.net.load_state_dict(self._best_state)
            self.trainer.bookmark = None

    def _open_epoch(self) -> tuple[Dataset, Tally]:
        """The data in the coming epoch's order, and a tally that stands at the bookmark if that belongs to them."""
        trainer, data = self.trainer, self.data
        tally = Tally(trainer.training_steps.objective, self.metrics)
        if isinstance(data, Examples):
            if self.shuffle:
                data = data.shuffled(random_stream(trainer.net, SHUFFLE, trainer.epochs))
            if (bookmark := trainer.bookmark) and bookmark.job == job_checksum(trainer.net, data, self.batch_size):
                tally.resume(bookmark.sums, data, bookmark.outputs)
        return data, tally

    def _epoch(self, index: int) -> None:
        trainer = self.trainer
        data, tally = self._open_epoch()
        epochs_before = trainer.epochs
        try:
            self._close_epoch(index, self._train_and_validate(index, data, tally))
        except BaseException:
            if trainer.epochs == epochs_before and isinstance(data, Examples) and tally.rows:
                with suppress(Exception):  # if the data can no longer be read, the first error is the one to see
                    job = job_checksum(trainer.net, data, self.batch_size)
                    trainer.bookmark = Bookmark(job, tally.sums, tally.kept_outputs)
            raise

    def _train_and_validate(self, index: int, data: Dataset, tally: Tally) -> dict[str, float]:
        steps = self.trainer.training_steps
        with self._progress_bar(index, tally) if self.shows_progress else nullcontext() as bar:

            def advance(count: int) -> None:
                if bar is not None:
                    bar.set_postfix(loss=f"{tally.loss:.4g}", refresh=False)
                    bar.update(count)
                if self.on_step and _is_true(self.on_step(self.trainer, steps.last_loss)):
                    raise _Stop

            steps.sweep(data, self.batch_size, tally, advance, one_by_one=self.on_step is not None)
            results = tally.results()
            if self.validate:
                results |= {f"val_{name}": value for name, value in self.validate().items()}
            if bar is not None:
                bar.set_postfix({name: f"{value:.4g}" for name, value in results.items()}, refresh=False)
        return steps.agree_on(results | {"lr": self._last_rate()})

    def _last_rate(self) -> float:
        net, optimizer = self.trainer.net, self.trainer.optimizer
        state = optimizer.state(net)
        if state.last_rate is None:  # it was loaded with only the validation left
            with net.engine.lock:
                return optimizer.rates(state, net.engine.pauses, ahead=-1)[0]
        return state.last_rate

    def _progress_bar(self, index: int, tally: Tally) -> ProgressBar:
        title = f"epoch {index + 1}/{self._first_index + self.epochs}"
        done = self._batches_in(tally.rows)
        return ProgressBar(desc=title, initial=done, total=self._batches_an_epoch() or None, unit="step", miniters=1)

    def _close_epoch(self, index: int, results: dict[str, float]) -> None:
        """All or nothing: the history, the schedule, the best weights and the count of epochs."""
        trainer, history = self.trainer, self.history
        epochs_after = trainer.epochs + 1
        schedule = trainer.optimizer.schedule
        plateau = schedule if isinstance(schedule, ReduceLROnPlateau) else None
        plateau_before = dict(vars(plateau)) if plateau else {}

        def record() -> None:
            for name, value in (dict.fromkeys(self._dropped_measures, math.nan) | results).items():
                history[name][index:] = [value]
            if plateau:
                vars(plateau).update(plateau_before)
                plateau.observe(results.get("val_loss", results["loss"]))
            if self.stopping:
                history.best_epoch, self._has_stalled = self.stopping.progress(history)
                if history.best_epoch == index:
                    self._best_state = trainer.net.state_dict()
            trainer.bookmark = None
            trainer.epochs = epochs_after

        to_the_end(record)
