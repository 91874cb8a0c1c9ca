"""The one kernel behind all element-wise work: it is compiled for an expression, and makes one pass over memory."""

import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from fastbp.kernels.activations import Code, Elementwise, times_slope
from fastbp.runtime.compiler import kernel
from fastbp.runtime.footprints import Accesses, Along, footprint, reads, writes
from fastbp.simd.bridge import Index, Pointer, Vector, formula
from fastbp.simd.functions import where
from fastbp.simd.memory import lanes, load_like, offset_of, splat, store
from fastbp.simd.values import Static, Tile

_FROM_NUMPY = "absolute add clip cos divide exp expm1 log log1p multiply negative power sign sin sqrt subtract tanh"

FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{name: getattr(np, name) for name in _FROM_NUMPY.split()},
    "maximum": lambda a, b: where((a < b) | (b != b), b, a),
    "minimum": lambda a, b: where((a > b) | (b != b), b, a),
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "logical_and": operator.and_,
    "logical_or": operator.or_,
    "logical_xor": operator.xor,
    "logical_not": lambda mask: mask ^ (mask == mask),
    "where": where,
    "epsilon": lambda x: x * float(np.finfo(x.dtype).eps),
    "copy": lambda x: x,
}


class Instruction(NamedTuple):
    """One of `FUNCTIONS`, or "real", which converts. Or "activate" or "hadamard", with an activation's code.

    Its operands are numbers of registers. Those of an activation end with its two settings.
    """

    function: str
    operands: tuple[int, ...]
    code: Code | None = None


@dataclass(frozen=True)
class Expression(Static):
    """The registers hold the arrays' elements, then the numbers, and then the result of each instruction."""

    instructions: tuple[Instruction, ...]
    results: tuple[int, ...]


class Rowwise(NamedTuple):
    """Element j of row i of sample n is data[n·step + rows[i] + j]. A stride may stand for the table `rows`."""

    data: Pointer
    step: int = 0
    rows: Pointer = 0


class Spread(NamedTuple):
    """As `Rowwise`, but one element stands for its whole row."""

    data: Pointer
    step: int = 0
    rows: Pointer = 0


class RowRange(NamedTuple):
    """`count` rows from row `first` of a batch that has `per_sample` rows a sample."""

    first: Index
    count: Index
    per_sample: int


def rows_of(array: Rowwise | Spread, rows: RowRange) -> Along:
    """For a footprint."""

    def offsets(numbers: np.ndarray) -> np.ndarray:
        sample, row = np.divmod(numbers, rows.per_sample)
        return sample * array.step + (array.rows[row] if np.ndim(array.rows) else array.rows * row)

    return Along(rows.count, offsets, rows.first)


@formula
def row_start(array: Rowwise | Spread, sample: Index, row: Index) -> Pointer:
    return array.data + (sample * array.step + offset_of(array.rows, row))


@formula
def row_starts(arrays: tuple[Rowwise | Spread, ...], sample: Index, row: Index) -> tuple[Pointer, ...]:
    return tuple(row_start(array, sample, row) for array in arrays)


def _element(array: Rowwise | Spread, start: Pointer, like: Tile, column: Index, count: Index) -> Tile:
    """Masks lie in memory as bytes."""
    if isinstance(array, Spread):
        tile = Tile.full(like.shape, start[0], start.dtype)
    else:
        tile = load_like(like, start + column, count)
    return tile != 0 if tile.dtype == np.uint8 else tile


def _execute(instruction: Instruction, operands: list[Any], like: Tile) -> Tile:
    if instruction.code:
        *tiles, first_setting, second_setting = operands
        function = Elementwise(instruction.code, first_setting, second_setting)
        *delta, z = (_as_tile(tile, like).astype(like.dtype) for tile in tiles)
        return times_slope(delta[0], function, z) if delta else function(z)
    tiles = [_as_tile(operand, like) for operand in operands]
    return tiles[0].astype(like.dtype) if instruction.function == "real" else FUNCTIONS[instruction.function](*tiles)


def _as_tile(operand: Any, like: Tile) -> Tile:
    return operand if isinstance(operand, Tile) else Tile.full(like.shape, operand, like.dtype)


@formula
def evaluate_vector(
    expression: Expression,
    arrays: tuple[Rowwise | Spread, ...],
    sources: tuple[Pointer, ...],
    numbers: tuple[Index, ...],
    targets: tuple[Pointer, ...],
    like: Vector,
    column: Index,
    count: Index,
) -> None:
    registers = [_element(*pair, like, column, count) for pair in zip(arrays, sources, strict=True)]
    registers += numbers
    for instruction in expression.instructions:
        registers.append(_execute(instruction, [registers[index] for index in instruction.operands], like))
    for target, register in zip(targets, expression.results, strict=True):
        store(target + column, _as_tile(registers[register], like), count)


@kernel
def evaluate(
    expression: Expression,
    arrays: tuple[Rowwise | Spread, ...],
    numbers: tuple[float, ...],
    results: tuple[Rowwise, ...],
    like: Pointer,
    rows: RowRange,
    columns: int,
) -> None:
    """results[n, i, j] = expression(arrays[n, i, j], numbers), for some rows (n, i), in the float type of `like`."""
    sample, row = rows.first // rows.per_sample, rows.first % rows.per_sample
    for _ in range(rows.count):
        sources, targets = row_starts(arrays, sample, row), row_starts(results, sample, row)
        for j in range(0, columns, lanes(like)):
            evaluate_vector(expression, arrays, sources, numbers, targets, splat(0, like), j, columns - j)
        sample, row = (sample, row + 1) if row + 1 < rows.per_sample else (sample + 1, 0)


@footprint(evaluate)
def _(
    expression: Expression,
    arrays: tuple[Rowwise | Spread, ...],
    numbers: tuple[float, ...],
    results: tuple[Rowwise, ...],
    like: Pointer,
    rows: RowRange,
    columns: Index,
    overwrites: bool = False,
) -> Accesses:
    """If it `overwrites` what another call has written, it must come after that one."""
    for array in arrays:
        yield reads(array.data, rows_of(array, rows), 1 if isinstance(array, Spread) else columns)
    for result in results:
        yield writes(result.data, rows_of(result, rows), columns, adding=overwrites)
