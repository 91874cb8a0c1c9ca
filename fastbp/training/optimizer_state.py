"""What an optimizer remembers about one network."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastbp import files
from fastbp.checks import one_of, whole_number
from fastbp.model import Model
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.symbols import Reference, reference

MOMENTS = ("velocity", "mean", "mean_square")


class OptimizerState:
    def __init__(self, model: Model) -> None:
        self.size, self.dtype = model.learned_size, model.dtype
        self.moments: dict[str, np.ndarray] = {}  # laid out as the weights
        self.steps = np.zeros(1, np.int64)  # the plan counts them, so that no interruption can come in between
        self._missed = dict.fromkeys(model.learned, 0)  # steps that each parameter sat out, up to `_since`
        self._active: tuple[str, ...] = tuple(model.learned)
        self._since = 0
        self.revision = 0  # of `_missed` and `_active`

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Unpickled arrays may be read-only or shared, as joblib's are, and kernels write without asking."""
        vars(self).update(state, moments={}, steps=np.array(state["steps"]))
        for name, values in state["moments"].items():
            self.moment(name).array(values.shape)[:] = values

    def moment(self, name: str) -> Reference:
        if name not in self.moments:
            self.moments[name] = aligned_zeros(self.size, self.dtype)
        return reference(self.moments[name])

    def missed(self, names: Sequence[str]) -> dict[str, int]:
        idle, active = int(self.steps[0]) - self._since, set(self._active)
        return {name: self._missed[name] + (0 if name in active else idle) for name in names}

    def activate(self, names: tuple[str, ...]) -> None:
        """Notes that the coming steps update these parameters only."""
        if names is not self._active and names != self._active:
            self._missed, self._since = self.missed(list(self._missed)), int(self.steps[0])
            self.revision += 1
        self._active = names

    def to_record(self, model: Model) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        description = {"steps": int(self.steps[0]), "missed": self.missed(model.learned), "moments": list(self.moments)}
        groups = {moment: model.copies(flat, model.learned) for moment, flat in self.moments.items()}
        return description, {
            f"{moment}/{name}": array for moment, group in groups.items() for name, array in group.items()
        }

    def restore(self, model: Model, record: files.Record) -> None:
        saved = record.section("optimizer state", steps=int, missed=dict, moments=list)
        self.steps[0] = self._since = whole_number(saved["steps"], "steps", 0, 2**62)
        self._missed = {
            name: whole_number(saved["missed"].get(name), "missed", 0, self._since) for name in model.learned
        }
        for moment in saved["moments"]:
            self.moment(one_of(moment, "a moment", MOMENTS))
            model.fill(self.moments[moment], record.arrays(moment, model.shapes(model.learned)))
