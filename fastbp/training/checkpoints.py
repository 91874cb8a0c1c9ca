"""`fit(checkpoint=path)`: a trainer's file after each epoch, from which the same script goes on."""

import json
import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastbp.network import files, processes
from fastbp.support.checks import real_number, whole_number
from fastbp.support.components import rebuild
from fastbp.support.interrupts import to_the_end
from fastbp.training.bookmark import fingerprint
from fastbp.training.datasets import Dataset, Examples
from fastbp.training.history import History
from fastbp.training.schedules import ReduceLROnPlateau

if TYPE_CHECKING:
    from fastbp.training.trainer import Trainer

State = dict[str, np.ndarray]
REMEDY = "give a new path, or delete the file"


class Resumed(NamedTuple):
    history: History | None = None
    best_state: State | None = None
    is_over: bool = False  # a callback or early stopping has ended it


def _job_of(record: files.Record, with_settings: bool) -> dict[str, Any]:
    network, trainer = record.section("network"), record.section("trainer", optimizer=dict)
    optimizer = trainer["optimizer"]
    job = {
        "network": (network.get("graph"), network.get("dtype")),
        "kind of optimizer": optimizer.get("type") or optimizer.get("custom"),
        "weight average": "average" in record.description,
    }
    if not with_settings:
        return job
    settings = optimizer.get("settings", {})
    return job | {
        "loss": trainer.get("loss"),
        "optimizer": {name: value for name, value in settings.items() if name not in ("lr", "schedule")},
        "learning rate": settings.get("lr"),
        "set of frozen layers": network.get("frozen"),
    }


class Checkpoint:
    """The script's settings count, but where a callback had gone on from the same `lr`, or the same frozen layers."""

    def __init__(self, path: Any, trainer: Trainer, data: Dataset, epochs: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, got {path!r}")
        self.path = Path(path).absolute()
        if not self.path.parent.is_dir():
            raise FileNotFoundError(f"the folder of the checkpoint {path} does not exist")
        self._trainer = trainer
        self._start: dict[str, Any] = {"epochs": epochs, "lr": trainer.optimizer.lr, "frozen": trainer.net.frozen}
        self._start["data"] = fingerprint(data) if isinstance(data, Examples) else None

    def save(self, best_state: State | None, is_over: bool) -> None:
        """The file's network is what `fit` would leave: early stopping's best, with the latest weights beside it."""
        description, arrays = self._trainer.to_record()
        description["checkpoint"] = {**self._start, "is_over": is_over}
        if best_state:
            arrays |= {f"latest/{name}": arrays[name] for name in best_state} | best_state
        processes.current().write_file(self.path, description, arrays)
        self._trainer.last_checkpoint = self.path, self._trainer.epochs

    def resume(self) -> Resumed:
        """Brings the trainer up to the file, unless it has come further. A file of another job is left alone."""
        if not self.path.exists():
            return self._begin()
        trainer, arrays = self._trainer, self._trainer.net.engine.arrays
        shapes = arrays.shapes(arrays.slots)
        with files.read(self.path) as record:
            if "trainer" not in record.description:
                raise ValueError(f"it holds a network, and not a checkpoint: {REMEDY}")
            start = record.section("checkpoint") if "checkpoint" in record.description else {}
            epochs = whole_number(record.section("trainer")["epochs"], "epochs", 0, 2**62)
            wanted = whole_number(start.get("epochs", 0), "epochs", 0, math.inf)
            is_over = start.get("is_over") is True and self._start["epochs"] <= wanted
            self._check_job(record, start, is_done=self._start["epochs"] == wanted and (is_over or epochs >= wanted))
            if epochs < trainer.epochs:
                return self._begin()
            latest = record.arrays("latest", shapes) if record.group("latest") else None
            history = History.from_record(record) if "history" in record.description else None
            if trainer.last_checkpoint != (self.path, epochs):
                to_the_end(lambda: self._restore(record, start, latest))
            return Resumed(history, record.arrays("", shapes) if latest else None, is_over)

    def _begin(self) -> Resumed:
        total, done = self._start["epochs"], self._trainer.epochs
        if 0 < total <= done:
            raise ValueError(
                f"with a checkpoint, epochs is the total, and this trainer has already done {done}:"
                f" for {total} more, pass epochs={done + total}"
            )
        return Resumed()

    def _check_job(self, record: files.Record, start: dict[str, Any], is_done: bool) -> None:
        """Other settings are welcome only while there is training left to which they can apply."""
        own = _job_of(files.Record.of(json.loads(json.dumps(self._trainer.to_record()[0])), {}), is_done)
        saved = _job_of(record, is_done)
        if self._start["data"] and start.get("data"):
            own["data"], saved["data"] = self._start["data"], start["data"]
        if is_done:
            for part, key in (("learning rate", "lr"), ("set of frozen layers", "frozen")):
                if start.get(key) == self._start[key]:  # so a callback has made any change
                    own[part] = saved[part]
        for part in saved:
            if saved[part] != own[part]:
                raise ValueError(f"this checkpoint's {part} differs from that of this fit: {REMEDY}")

    def _restore(self, record: files.Record, start: dict[str, Any], latest: State | None) -> None:
        trainer, net = self._trainer, self._trainer.net
        network, optimizer = record.section("network", frozen=list), record.section("trainer")["optimizer"]
        settings = optimizer.get("settings", {})
        net.restore(record)
        if latest:
            net.load_state_dict(latest)
        trainer.restore_progress(record)
        if start.get("frozen") == self._start["frozen"]:
            net.engine.settings = net.engine.settings._replace(frozen=frozenset(map(str, network["frozen"])))
        if start.get("lr") == self._start["lr"] and "lr" in settings:
            trainer.optimizer.lr = real_number(settings["lr"], "lr", 0)
        match trainer.optimizer.schedule, settings.get("schedule"):
            case ReduceLROnPlateau() as plateau, {"type": "ReduceLROnPlateau"} as description:
                saved = rebuild(description, {})
                plateau.current, plateau.best, plateau.waited = saved.current, saved.best, saved.waited
