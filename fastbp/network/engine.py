"""What the calls on one network share: its model, arrays, settings, programs and lock."""

import os
import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.columns import Names
from fastbp.data.rows import Rows, as_rows, expect_count, expect_ids, expect_indices, input_rows
from fastbp.graph.values import Kind
from fastbp.model.model import Model
from fastbp.network.arrays import Arrays
from fastbp.network.handover import Handover
from fastbp.network.pauses import Pauses
from fastbp.runtime.compiler import kernels_loaded
from fastbp.runtime.sizing import Sizing
from fastbp.runtime.workspace import Workspace
from fastbp.support.recent import Recent

FORK_PATIENCE = 2.0  # seconds
KEPT_PROGRAMS = 64
NESTED_TRAINING = "a loss, layer or schedule cannot train the network that is calling it: use a callback of fit"


class Settings(NamedTuple):
    """All that users may change and plans depend on."""

    threads: int | None = None
    precision: str = "full"
    frozen: frozenset[str] = frozenset()  # names of layers
    fuses: bool = True


class Found(NamedTuple):
    """The parameters of the last backward pass. No gradient reached the others that were trainable."""

    trainable: tuple[str, ...]
    reached: tuple[str, ...]


class Inputs(NamedTuple):
    """A call's checked inputs, and the model for their sizes."""

    model: Model
    arrays: Sequence[Rows]

    @property
    def size(self) -> int:
        return self.arrays[0].shape[0]

    @property
    def source_types(self) -> tuple[str | None, ...]:
        return tuple([rows.in_place_type for rows in self.arrays])

    def is_as_given(self, x: Any) -> bool:
        """Whether kernels read the one input where it lies, with nothing to check but its form."""
        rows, value = self.arrays[0], self.model.graph.inputs[0]
        return (
            not self.model.input_structure.keys
            and rows.values is x
            and rows.in_place_type is not None
            and value.kind is Kind.REAL
            and not self.model.tables
        )


class Engine:
    def __init__(self, model: Model, dtype: np.dtype) -> None:
        self.model = model
        self.arrays = Arrays(model.weights, model.tables, dtype)
        self.settings = Settings()
        self.columns: dict[str, Names] = {}  # of the first tables that it was trained on, by their arrays' names
        self.lock = threading.RLock()  # threads that share a network take turns
        self.pauses = Pauses()
        self.workspace = Workspace()
        self.programs = Recent(KEPT_PROGRAMS)
        self.found: Found | None = None  # whose gradients the arrays hold, all finite
        self.revision = 0  # counts changes of the weights and running statistics
        self.weights_revision = 0  # and of the weights alone
        self.tape_handover = Handover("forward pass")
        self.gradient_handover = Handover("gradients")
        self.input_names = model.input_structure.names("x")
        self._sized_models = Recent(16)
        self._trainables = Recent(16)
        _engines[id(self)] = self

    def inputs(self, x: Any) -> Inputs:
        model = self.model
        given = model.input_structure.split_used(x, "x", model.used_inputs)
        if len(given) > 1:
            given = self._with_unused(given)
        arrays = []
        for array, name, value in zip(given, self.input_names, model.graph.inputs, strict=True):
            arrays.append(input_rows(array, name, value.shape, self.columns))
            if value.kind is Kind.INDEX:
                expect_indices(arrays[-1])
        expect_count(arrays[1:], arrays[0].shape[0])
        if model.has_open_sizes:
            shapes = tuple(rows.sample_shape(shape) for rows, shape in zip(arrays, model.input_shapes, strict=True))
            with self.lock:
                model = self._sized_models.get(shapes, partial(self.pauses.call, Model, model.definition, shapes))
        for rows, value in zip(arrays, model.graph.inputs, strict=True) if model.tables else ():
            if value in model.id_limits:
                expect_ids(rows, model.id_limits[value])
        return Inputs(model, arrays)

    def _with_unused(self, given: list[Any]) -> list[Any]:
        """An input that leads to no output may be left out."""
        if all(array is not None for array in given):
            return given
        count = next(
            (len(as_rows(x, name)) for x, name in zip(given, self.input_names, strict=True) if x is not None), 0
        )
        shapes = [(count, *(size or 1 for size in shape)) for shape in self.model.input_shapes]
        blanks = [np.broadcast_to(np.uint8(0), shape) for shape in shapes]
        return [blank if array is None else array for array, blank in zip(given, blanks, strict=True)]

    def sizing(self, model: Model, batch: int) -> Sizing:
        return model.cost.sizing(batch, self.settings.threads)

    def plan_key(self, model: Model, batch: int) -> Hashable:
        """Calls with equal keys can share a plan."""
        return model.input_shapes, self.sizing(model, batch), self.settings

    @property
    def trainable(self) -> tuple[str, ...]:
        frozen, owners = self.settings.frozen, self.model.owners
        return self._trainables.get(
            frozen, lambda: tuple(name for name in self.arrays.learned if owners[name] not in frozen)
        )

    def last_found(self) -> Found:
        if self.found is None:
            raise ValueError("there are no gradients yet: call forward and backward first")
        return self.found

    def refuse_if_all_frozen(self) -> None:
        owners = self.model.owners
        if owners and self.settings.frozen.issuperset(owners.values()):
            raise ValueError("every layer with weights is frozen, so training would do nothing: call net.unfreeze")

    def refuse_if_paused(self) -> None:
        if self.pauses.current:
            raise RuntimeError(NESTED_TRAINING)

    def change_weights(self) -> None:
        """Before they change."""
        self.revision += 1
        self.weights_revision += 1

    def begin_step(self) -> None:
        """Before a training step overwrites the gradients and the weights."""
        self.refuse_if_paused()
        self.change_weights()
        self.found = None
        if self.gradient_handover.owner:
            self.gradient_handover.replace()


_engines: weakref.WeakValueDictionary[int, Engine] = weakref.WeakValueDictionary()
_forking = threading.local()


def _living_engines() -> list[Engine]:
    return [engine for link in _engines.valuerefs() if (engine := link())]  # safe while other threads add more


def _acquire_patiently(engine: Engine) -> bool:
    """The holder may be waiting for us, so this gives up in the end, but not while kernels are being compiled."""
    loaded = -1
    while loaded != (loaded := kernels_loaded()):
        if engine.lock.acquire(timeout=FORK_PATIENCE):
            return True
    return False


def _before_fork() -> None:
    """Waits for steps in other threads, so that the child gets whole weights."""
    _forking.locks = [engine.lock for engine in _living_engines() if _acquire_patiently(engine)]


def _after_fork_in_parent() -> None:
    for lock in _forking.locks:
        lock.release()


def _after_fork_in_child() -> None:
    for engine in _living_engines():
        engine.lock = threading.RLock()
        engine.pauses.current = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child)
