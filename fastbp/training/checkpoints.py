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
from fastbp.training.history import History
from fastbp.training.schedules import ReduceLROnPlateau

if TYPE_CHECKING:
    from fastbp.training.trainer import Trainer

State = dict[str, np.ndarray]


class Resumed(NamedTuple):
    history: History | None = None
    best_state: State | None = None
    is_over: bool = False  # a callback or early stopping has ended it


class Checkpoint:
    """The script's settings count, but where a callback had gone on from the same `lr`, or the same frozen layers."""

    def __init__(self, path: Any, trainer: Trainer, epochs: int) -> None:
        if not isinstance(path, str | os.PathLike):
            raise ValueError(f"checkpoint must be the path of a file, got {path!r}")
        self._path = Path(path).absolute()
        if not self._path.parent.is_dir():
            raise FileNotFoundError(f"the folder of the checkpoint {path} does not exist")
        self._trainer = trainer
        self._start: dict[str, Any] = {"epochs": epochs, "lr": trainer.optimizer.lr, "frozen": trainer.net.frozen}

    def save(self, best_state: State | None, is_over: bool) -> None:
        description, arrays = self._trainer.to_record()
        description["checkpoint"] = {**self._start, "is_over": is_over}
        arrays |= {f"best/{name}": array for name, array in (best_state or {}).items()}
        processes.current().write_file(self._path, description, arrays)
        self._trainer.last_checkpoint = self._path, self._trainer.epochs

    def resume(self) -> Resumed:
        """Brings the trainer up to the file, unless it has come further. A file of another job is left alone."""
        if not self._path.exists():
            return Resumed()
        trainer, arrays = self._trainer, self._trainer.net.engine.arrays
        with files.read(self._path) as record:
            self._check_job(record)
            epochs = whole_number(record.section("trainer")["epochs"], "epochs", 0, 2**62)
            if epochs < trainer.epochs:
                return Resumed()
            start = record.section("checkpoint") if "checkpoint" in record.description else {}
            best_state = record.arrays("best", arrays.shapes(arrays.slots)) if record.group("best") else None
            history = History.from_record(record) if "history" in record.description else None
            if trainer.last_checkpoint != (self._path, epochs):
                to_the_end(lambda: self._restore(record, start))
        wants_more = self._start["epochs"] > whole_number(start.get("epochs", 0), "epochs", 0, math.inf)
        return Resumed(history, best_state, is_over=start.get("is_over") is True and not wants_more)

    def _check_job(self, record: files.Record) -> None:
        def job_of(record: files.Record) -> dict[str, Any]:
            network, optimizer = record.section("network"), record.section("trainer", optimizer=dict)["optimizer"]
            return {
                "network": (network.get("graph"), network.get("dtype")),
                "optimizer": optimizer.get("type") or optimizer.get("custom"),
                "weight average": "average" in record.description,
            }

        own = job_of(files.Record.of(json.loads(json.dumps(self._trainer.to_record()[0])), {}))
        for part, saved in job_of(record).items():
            if saved != own[part]:
                raise ValueError(f"this checkpoint's {part} differs from the trainer's: give a new path, or delete it")

    def _restore(self, record: files.Record, start: dict[str, Any]) -> None:
        trainer, net = self._trainer, self._trainer.net
        network, optimizer = record.section("network", frozen=list), record.section("trainer")["optimizer"]
        settings = optimizer.get("settings", {})
        net.restore(record)
        trainer.restore_progress(record)
        if start.get("frozen") == self._start["frozen"]:
            net.engine.settings = net.engine.settings._replace(frozen=frozenset(map(str, network["frozen"])))
        if start.get("lr") == self._start["lr"] and "lr" in settings:
            trainer.optimizer.lr = real_number(settings["lr"], "lr", 0)
        match trainer.optimizer.schedule, settings.get("schedule"):
            case ReduceLROnPlateau() as plateau, {"type": "ReduceLROnPlateau"} as description:
                saved = rebuild(description, {})
                plateau.current, plateau.best, plateau.waited = saved.current, saved.best, saved.waited
