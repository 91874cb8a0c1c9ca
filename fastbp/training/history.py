"""The figures of a training run, and the rule for stopping it early."""

import itertools
import math
import numbers
import os
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbp.network import files
from fastbp.support.checks import one_of, real_number, whole_number
from fastbp.support.extras import import_extra
from fastbp.support.pickles import Pickled
from fastbp.training.measures import MEASURES


class History(Pickled, dict[str, list[float]]):
    """One value an epoch for "loss", each metric, and their "val_" forms; and "lr", the rate of its last step."""

    best_epoch: int | None = None  # with early stopping: the index of the epoch whose weights the network now has

    def plot(self, path: str | os.PathLike[str] | None = None) -> Any:
        """A matplotlib figure with a panel for each measure, also saved to `path` if that is given."""
        pyplot = import_extra("matplotlib.pyplot", "matplotlib", "History.plot")
        measures = list(dict.fromkeys(name.removeprefix("val_") for name in self))
        size = 4.5 * len(measures), 3.5
        figure, panels = pyplot.subplots(1, len(measures), figsize=size, squeeze=False, layout="tight")
        for panel, measure in zip(panels[0], measures, strict=True):
            for key, label in ((measure, "training"), (f"val_{measure}", "validation")):
                if key in self:
                    panel.plot(range(1, len(self[key]) + 1), self[key], marker=".", label=label)
            panel.set_xlabel("epoch")
            panel.set_ylabel(measure, parse_math=False)
            panel.xaxis.get_major_locator().set_params(integer=True)
            panel.legend()
        if path is not None:
            figure.savefig(path)
        return figure

    def _pickled_state(self) -> dict[str, Any]:
        return {**vars(self), "entries": dict(self)}

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        self.update(state.pop("entries", {}))
        vars(self).update(state)

    def to_record(self) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """For a file. A callback may have added entries, of which the lists of numbers are kept."""
        curves = {str(name): values for name, values in self.items() if _is_curve(values)}
        description = {"lengths": {name: len(values) for name, values in curves.items()}, "best_epoch": self.best_epoch}
        values = np.array([value for values in curves.values() for value in values], np.float64)
        return description, {"history/values": values}

    @staticmethod
    def from_record(record: files.Record) -> History:
        saved = record.section("history", lengths=dict, best_epoch=int | None)
        lengths = {name: whole_number(n, "a history's length", 0, 2**62) for name, n in saved["lengths"].items()}
        values = iter(record.arrays("history", {"values": (sum(lengths.values()),)})["values"].tolist())
        history = History({name: list(itertools.islice(values, length)) for name, length in lengths.items()})
        history.best_epoch = saved.get("best_epoch")
        return history


def _is_curve(values: Any) -> bool:
    return isinstance(values, list) and all(isinstance(value, numbers.Real) for value in values)


@dataclass(frozen=True)
class EarlyStopping(Pickled):
    """Stops after `patience` epochs in a row that fail to improve `monitor` by over `min_delta`.

    `mode` is "min" or "max"; for losses and the metrics that have names, it may be left out.
    """

    patience: int = 5
    monitor: str = "val_loss"
    min_delta: float = 0.0
    mode: str | None = None

    def __post_init__(self) -> None:
        whole_number(self.patience, "patience")
        real_number(self.min_delta, "min_delta", 0)
        modes = {name: "max" if measure.rises else "min" for name, measure in MEASURES.items()}
        usual = (modes | {"loss": "min", "accuracy": "max"}).get(str(self.monitor).rpartition("_")[2])
        vars(self)["mode"] = one_of(self.mode or usual, f"mode, for {self.monitor},", ("min", "max"))

    def progress(self, history: History) -> tuple[int, bool]:
        """The index of the best epoch, and whether to stop."""
        values = [value if self.mode == "min" else -value for value in history[self.monitor]]
        values = [math.inf if math.isnan(value) else value for value in values]
        improved = 0
        for epoch, value in enumerate(values):
            if value < values[improved] - self.min_delta:
                improved = epoch
        return values.index(min(values)), len(values) - 1 - improved >= self.patience
