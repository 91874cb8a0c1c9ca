"""Proves a program right for one batch size, from its kernels' footprints alone. It runs no kernel and needs no cores.

It goes through every turn of every part, on the addresses that the layout has chosen, and keeps a shadow of each cell:
see `shadow.py`. So it judges the passes, the scheduler and the layout together.
"""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastbp.runtime import symbols
from fastbp.runtime.footprints import HOLE, Access, Along, reads, writes
from fastbp.runtime.loops import Call, Loop, PythonCall
from fastbp.runtime.plan import VERDICT
from fastbp.runtime.program import Program
from fastbp.runtime.runner import items_of_part
from fastbp.runtime.symbols import Affine, Buffer, Reference, memory_of
from fastbp.tools import shadow

ONE = symbols.FRAME  # the column of a turn that holds 1, for a word's constant


class BadPlan(AssertionError):
    """A fault in fastbp itself."""


class _Region(NamedTuple):
    """A buffer, an array or a run's input."""

    number: int
    start: int | None  # in the shadow, in bytes. None for a buffer, which moves, and for what no call writes


class _CheckedLoop(NamedTuple):
    loop: Loop
    callers: list[str]  # of each access
    accesses: list[Access]
    fixed: np.ndarray  # a row of `shadow.Fixed` for each
    words: np.ndarray  # (accesses · shadow.WORDS, variables): the coefficients of what varies from turn to turn


def _as_loop(call: PythonCall, batch: Any) -> Loop:
    def whole(tensor: Any) -> Any:
        return tensor.size * batch if tensor.is_batch else tensor.size

    accesses = [reads(x.data, whole(x)) for x in call.inputs] + [writes(y.data, whole(y)) for y in call.outputs]
    return Loop(
        1, 1, 1, range(1), calls=[Call(call.function, (), [], accesses, False, call.label, 0, 0, 1, ("Python",))]
    )


def _limits(start: Reference) -> tuple[int, int]:
    """The bytes of its base that a pointer may reach."""
    if start.extent is not None:
        return start.extent.start * start.dtype.itemsize, start.extent.stop * start.dtype.itemsize
    if isinstance(start.base, Affine):
        return 0, np.iinfo(np.int64).max
    return 0, start.base.size if isinstance(start.base, Buffer) else start.base.nbytes


class _Checker:
    """What does not depend on the batch size."""

    def __init__(self, program: Program) -> None:
        self._plan = plan = program.plan
        self._columns = symbols.FIRST_INPUT + len(plan.inputs)
        phases = {
            name: [[_as_loop(phase, plan.batch)] if isinstance(phase, PythonCall) else phase for phase in section]
            for name, section in program.sections.items()
        }
        calls = [call for section in phases.values() for phase in section for loop in phase for call in loop.calls]
        accesses = [access for call in calls for access in call.accesses if access.start is not VERDICT]
        self._place_regions(accesses, program.workspace_size)
        self._sections = [
            [[self._checked(loop, program) for loop in phase] for phase in section] for section in phases.values()
        ]

    def _place_regions(self, accesses: list[Access], workspace_size: int) -> None:
        """The shadow covers the workspace, and then each array that a call writes."""
        sizes: dict[Hashable, int] = {}
        self._cell = 8
        for access in accesses:
            start = access.start.at_home()
            is_outside = access.writes and not isinstance(start.base, Buffer)
            assert not (is_outside and isinstance(start.base, Affine) and start.extent is None), (
                "a target has no extent"
            )
            sizes[memory_of(start)] = max(sizes.get(memory_of(start), 0), _limits(start)[1] if is_outside else 0)
            self._cell = min(self._cell, start.dtype.itemsize) if access.writes else self._cell
        self._regions, self._size = {}, workspace_size
        for number, (memory, size) in enumerate(sizes.items(), 1):
            self._regions[memory] = _Region(number, self._size if size else None)
            self._size += -(-size // 8) * 8
        self._sizes = sizes

    def _checked(self, loop: Loop, program: Program) -> _CheckedLoop:
        pairs = [(call, access) for call in loop.calls for access in call.accesses if access.start is not VERDICT]
        fixed, words = [], []
        for _, access in pairs:
            start = access.start.at_home()
            region, itemsize = self._regions[memory_of(start)], start.dtype.itemsize
            offset = start.offset * itemsize
            is_buffer = isinstance(start.base, Buffer)
            is_shadowed = is_buffer or region.start is not None
            address = program.resolve(start) if is_buffer else offset + (region.start or 0)
            shadowed_size = _limits(start)[1] if is_buffer else self._sizes[memory_of(start)]
            kind = shadow.UNSHADOWED if not is_shadowed else shadow.KEPT if not is_buffer else shadow.FRESH
            kind = shadow.SCRATCH if is_buffer and start.base.private else kind  # type: ignore[union-attr]
            fixed.append(shadow.Fixed(kind, region.number, itemsize, access.writes, *_limits(start), shadowed_size))
            axes = _axes(access)
            words += [address, offset, access.reads, *(word for axis in axes for word in (axis.first, axis.count))]
        matrix = np.zeros((len(words), self._columns), np.int64)
        for row, word in zip(matrix, words, strict=True):
            row[ONE] = word.constant if isinstance(word, Affine) else word
            for name, factor in word.terms.items() if isinstance(word, Affine) else ():
                row[name] = factor
        callers = [f"{'+'.join(call.bodies)} ({', '.join(filter(None, call.label))})" for call, _ in pairs]
        return _CheckedLoop(loop, callers, [access for _, access in pairs], np.array(fixed, np.int64), matrix)

    def _turns(self, loop: Loop, batch: int) -> np.ndarray:
        """The runner's variables, in each turn of each part. The workspace is at 0, and this is step 0."""
        plan = self._plan
        items = plan.at_batch(loop.items, batch)
        shares = [items_of_part(items, loop.grain, number, len(loop.parts)) for number in range(len(loop.parts))]
        rows = [
            (start, min(start + loop.chunk, stop, items) - start, min(loop.chunk, stop - start), start > first, part)
            for part, (first, stop) in zip(loop.parts, shares, strict=True)
            for start in range(first, stop, loop.chunk)
        ]
        turns = np.zeros((len(rows), self._columns), np.int64)
        turns[:, [symbols.START, symbols.COUNT, symbols.SPAN, symbols.RESUMED, symbols.PART]] = rows
        turns[:, ONE] = 1
        turns[:, symbols.BATCH] = batch
        for name, of_batch in plan.derived.items():
            turns[:, plan.inputs[name]] = of_batch(batch)
        return turns

    def _runs(self) -> Iterator[list[_CheckedLoop]]:
        """Every phase. Later sections come twice, for they may be run again."""
        for section in (*self._sections, *self._sections[1:]):
            yield from section

    def check(self, batch: int) -> None:
        cells = shadow.new_cells(self._size // self._cell)
        turn_count = 0
        for number, phase in enumerate(self._runs(), 1):
            for loop, callers, accesses, fixed, coefficients in phase:
                if not accesses:
                    continue
                turns = self._turns(loop, batch)
                words = (turns @ coefficients.T).reshape(len(turns), len(accesses), shadow.WORDS)
                axes, tables = _tables(accesses, words)
                parts = turns[:, symbols.PART].copy()
                fault, turn, access = shadow.replay(
                    cells, self._cell, number, turn_count, parts, words, fixed, axes, tables
                )
                if fault:
                    where = f"in phase {number}, part {parts[turn]} of {self._plan.parts}, with a batch of {batch}"
                    raise BadPlan(f"{callers[access]} {shadow.FAULTS[fault]}, {where}")
                turn_count += len(turns)


def _axes(access: Access) -> list[Along]:
    return [Along(1, 0)] * (shadow.AXES - len(access.axes)) + [*map(_as_along, access.axes)]


def _as_along(axis: Any) -> Along:
    if not isinstance(axis, Along):
        return Along(axis, 1)
    if isinstance(table := axis.offsets, Reference):  # a pointer into a table
        return axis._replace(offsets=table.base, first=axis.first + table.offset)
    return axis


def _tables(accesses: list[Access], words: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A row of `shadow.Axis` for each axis of each access, and all their tables end to end."""
    stops = (words[:, :, shadow.FIRST_AXIS :: 2] + words[:, :, shadow.FIRST_AXIS + 1 :: 2]).max(axis=0).tolist()
    axes, tables, size = [], [np.array([HOLE])], 1
    for access, own_stops in zip(accesses, stops, strict=True):
        for axis, stop in zip(_axes(access), own_stops, strict=True):
            table = axis.offsets
            if isinstance(table, int | np.integer):
                axes.append(shadow.Axis(int(table), 0, 0, 1, axis.grain))
                continue
            table = table(np.arange(stop)) if callable(table) else table
            axes.append(shadow.Axis(0, size, len(table), table[:1].size, axis.grain))
            tables.append(table.ravel())
            size += table.size
    return np.array(axes, np.int64).reshape(len(accesses), shadow.AXES, -1), np.concatenate(tables)


_checkers: weakref.WeakKeyDictionary[Program, _Checker] = weakref.WeakKeyDictionary()


def check(program: Program, batch: int) -> None:
    """Raises BadPlan if any call reads unwritten memory, leaves its array, or races with another part."""
    least, most, *_ = program.plan.sizing
    if not least <= batch <= most:
        raise BadPlan(f"a plan for batches of {least} to {most} is given {batch}")
    if program not in _checkers:
        _checkers[program] = _Checker(program)
    _checkers[program].check(batch)
