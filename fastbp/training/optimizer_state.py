"""What an optimizer remembers about each network."""

import gc
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from fastbp.network import Network, files
from fastbp.network.arrays import Arrays, checked_arrays, known_arrays
from fastbp.runtime.layout import aligned_zeros
from fastbp.runtime.symbols import Reference, reference
from fastbp.support.checks import one_of, whole_number
from fastbp.support.pickles import Pickled

MOMENTS = ("velocity", "mean", "mean_square")


class OptimizerState(Pickled):
    """The plan itself advances `counts`, so that no interruption can come between a step and its count.

    Parameters that have always been updated together form a *cohort*, and one kernel call may serve them all.
    """

    last_rate: float | None = None  # that the optimizer has worked out

    def __init__(self, names: Sequence[str], size: int, dtype: np.dtype) -> None:
        self._size = size
        self._dtype = dtype
        self.moments: dict[str, np.ndarray] = {}  # laid out as the weights
        self.places = {name: place for place, name in enumerate(names, 1)}
        self.counts = np.zeros(1 + len(names), np.int64)  # of all steps, and then of each parameter's updates
        self.regroup()

    @property
    def steps(self) -> int:
        return self.counts.item(0)

    def regroup(self) -> None:
        """After the counts have been set from outside."""
        self.cohorts = {name: self.counts.item(place) for name, place in self.places.items()}
        self._enrolled: set[tuple[str, ...]] = set()
        self.revision = object()  # a new one whenever the cohorts change

    def enrol(self, names: tuple[str, ...]) -> None:
        """Notes that some steps will update these parameters only."""
        if names not in self._enrolled:
            active, numbers = set(names), dict[tuple[int, bool], int]()
            cohorts = {
                name: numbers.setdefault((old, name in active), len(numbers)) for name, old in self.cohorts.items()
            }
            if len(numbers) > len(set(self.cohorts.values())):
                vars(self).update(cohorts=cohorts, revision=object())  # at once, in case of Ctrl-C
            self._enrolled.add(names)

    def moment(self, name: str) -> Reference:
        if name not in self.moments:
            self.moments[name] = aligned_zeros(self._size, self._dtype)
        return reference(self.moments[name])

    def _missed(self) -> dict[str, int]:
        """The steps that each parameter has sat out."""
        return {name: self.steps - self.counts.item(place) for name, place in self.places.items()}

    def _set_counts(self, steps: int, missed: Mapping[str, int]) -> None:
        self.counts[:] = steps, *(steps - missed[name] for name in self.places)
        self.regroup()

    def _moment_arrays(self, arrays: Arrays) -> dict[str, np.ndarray]:
        groups = {moment: arrays.copies(flat, arrays.learned) for moment, flat in self.moments.items()}
        return {f"{moment}/{name}": array for moment, group in groups.items() for name, array in group.items()}

    def _replace(self, arrays: Arrays, steps: Any, missed: Mapping[str, Any], moments: Mapping[str, Any]) -> None:
        """`moments` has the checked arrays of each, by name. Plans point to the present ones, so those stay."""
        steps = whole_number(steps, "steps", 0, 2**62)
        self._set_counts(steps, {name: whole_number(missed.get(name), "missed", 0, steps) for name in self.places})
        for flat in self.moments.values():
            flat[:] = 0
        for moment, group in moments.items():
            self.moment(moment)
            arrays.fill(self.moments[moment], group)

    def to_record(self, arrays: Arrays) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        description = {"steps": self.steps, "missed": self._missed(), "moments": list(self.moments)}
        return description, self._moment_arrays(arrays)

    def restore(self, arrays: Arrays, record: files.Record) -> None:
        saved, shapes = (
            record.section("optimizer state", steps=int, missed=dict, moments=list),
            arrays.shapes(self.places),
        )
        moments = {moment: record.arrays(one_of(moment, "a moment", MOMENTS), shapes) for moment in saved["moments"]}
        self._replace(arrays, saved["steps"], saved["missed"], moments)

    def to_arrays(self, arrays: Arrays) -> dict[str, np.ndarray]:
        counts = {f"updates/{name}": np.array(self.counts[place]) for name, place in self.places.items()}
        return {"steps": np.array(self.steps), **counts, **self._moment_arrays(arrays)}

    def load_arrays(self, arrays: Arrays, given: Mapping[str, Any], needed: Collection[str]) -> None:
        """The inverse of `to_arrays`. After any step, the moments that the optimizer uses are `needed`."""
        has_steps = np.any(known_arrays(given, ["steps"], "the state").get("steps", 0))
        present = {moment for moment in MOMENTS if any(f"{moment}/{name}" in given for name in self.places)}
        kinds = present.union(needed if has_steps else ())
        shapes = {"steps": (), **{f"updates/{name}": () for name in self.places}}
        shapes |= {f"{moment}/{name}": arrays.slots[name].shape for moment in kinds for name in self.places}
        found = checked_arrays(given, shapes, "the state")
        steps = found["steps"].item()
        missed = {name: steps - found[f"updates/{name}"].item() for name in self.places}
        moments = {moment: {name: found[f"{moment}/{name}"] for name in self.places} for moment in kinds}
        self._replace(arrays, steps, missed, moments)

    def _pickled_state(self) -> dict[str, Any]:
        return {
            "size": self._size,
            "dtype": self._dtype.name,
            "steps": self.steps,
            "missed": self._missed(),
            "moments": self.moments,
        }

    def _restore_pickled(self, state: dict[str, Any]) -> None:
        """Unpickled arrays may be read-only or shared, as joblib's are, and kernels write without asking."""
        steps = np.asarray(state["steps"]).item()
        missed = state.get("missed")
        if missed is None:  # format 1 had them up to the last change of the parameters in training
            idle = steps - state["_since"]
            missed = {name: count + idle * (name not in state["_active"]) for name, count in state["_missed"].items()}
        OptimizerState.__init__(self, list(missed), state["size"], np.dtype(state["dtype"]))
        self._set_counts(steps, missed)
        for name, values in state["moments"].items():
            self.moment(name)
            self.moments[name][:] = values


class Unpickled(NamedTuple):
    """A state as it came out of a pickle, and the weights that it belongs to."""

    state: OptimizerState
    steps: int
    weights_checksum: int


class StatesByNetwork:
    """A state lives as long as its network.

    An optimizer that was pickled by itself comes back with copies of its networks, which nobody holds. Their states
    wait for networks that have the same weights.
    """

    def __init__(self, states: Mapping[Network, OptimizerState], waiting: Sequence[Sequence[Any]]) -> None:
        self.states = WeakKeyDictionary(states)
        self._unpickled = [Unpickled(*each) for each in waiting]
        for net, state in states.items():
            if state.steps and hasattr(net, "engine"):  # a network that holds its own optimizer is not built yet
                self._unpickled.append(Unpickled(state, state.steps, net.engine.arrays.checksum()))

    def of(self, net: Network) -> OptimizerState:
        if (state := self.states.get(net)) is None:
            state = self.states[net] = self._first_state(net)
        return state

    def waiting(self) -> list[Unpickled]:
        """The states that have not been used since, and have no network."""
        self._unpickled = [each for each in self._unpickled if each.state.steps == each.steps]
        return [each for each in self._unpickled if each.state not in self.states.values()]

    def _first_state(self, net: Network) -> OptimizerState:
        if self._unpickled:
            gc.collect()  # an unpickler's garbage may still hold the copies
        if not (waiting := self.waiting()):
            return OptimizerState(net.engine.arrays.learned, net.engine.arrays.learned_size, net.dtype)
        checksum = net.engine.arrays.checksum()
        for each in waiting:
            if each.weights_checksum == checksum:
                return each.state
        raise ValueError(
            "this optimizer was pickled or copied apart from its network, and cannot go on with one that has other "
            "weights: load the weights of that moment first, or make a new optimizer"
        )
