"""Element-wise nodes as one call of the kernel that is compiled for their expression."""

import math
from collections.abc import Container, Sequence

import numpy as np

from fastbp.graph.ops.elementwise import Activate, Apply, Hadamard
from fastbp.graph.values import Node, Shape, Value
from fastbp.kernels.activations import Elementwise
from fastbp.kernels.expressions import Expression, Instruction, RowRange, Rowwise, Spread, evaluate
from fastbp.lowering import thresholds
from fastbp.lowering.strides import Strided, merged, row_range
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Tensor, null, reference

COPY = Expression((), (0,))  # of the only array, or the only number


def _functions(op: Activate | Hadamard) -> list[Elementwise | None]:
    """The one that gives each output."""
    return [op.slope] if isinstance(op, Hadamard) else [op.f.value, op.f.slope, op.f.mask]


def expression_of(
    members: Sequence[Node], arrays: Sequence[Value], results: Sequence[Value], used: Container[Value]
) -> tuple[Expression, list[float]]:
    """The expression, and its numbers: the other inputs, and the activations' settings. New ones compile nothing."""
    made = {value for node in members for value in node.outputs}
    constants = {v: v.constant for node in members for v in node.inputs if v not in made and v not in arrays}
    numbers = [float(np.asarray(constant).item()) for constant in constants.values()]
    registers = {value: number for number, value in enumerate([*arrays, *constants])}
    steps: list[tuple[Value, Node, Elementwise | None]] = []
    for node in members:
        functions = _functions(node.op) if isinstance(node.op, Activate | Hadamard) else [None]
        steps += [(value, node, f) for value, f in zip(node.outputs, functions, strict=True) if value in used]
    first_result = len(registers) + 2 * sum(f is not None for *_, f in steps)
    instructions = []
    for value, node, f in steps:
        operands = [registers[operand] for operand in node.inputs]
        if f:
            first_setting = len(arrays) + len(numbers)
            numbers += [float(f.first_setting), float(f.second_setting)]
            instructions.append(Instruction(node.op.title, (*operands, first_setting, first_setting + 1), f.code))
        else:
            instructions.append(Instruction(node.op.function if isinstance(node.op, Apply) else "copy", (*operands,)))
        registers[value] = first_result + len(instructions) - 1
    return Expression(tuple(instructions), tuple(registers[value] for value in results)), numbers


def _with_longer_rows(shape: Shape, arrays: list[Strided]) -> tuple[Shape, list[Strided]]:
    """Images have few channels. With a constant for each repeated along a line of pixels, that line is one row."""
    if len(shape) != 2 or shape[1] >= thresholds.SHORT_ROW:
        return shape, arrays
    rows, columns = shape
    most = min(rows, thresholds.MOST_REPEATED // columns)
    count = next(count for count in range(most, 0, -1) if rows % count == 0)
    longer = []
    for array in arrays:
        if array.strides == (columns, 1):
            longer.append(array._replace(strides=(count * columns, 1)))
        elif array.strides == (0, 1) and array.tensor.constant is not None:
            repeated = reference(np.tile(array.tensor.constant.ravel(), count))
            longer.append(Strided(Tensor(repeated, (count * columns,), is_batch=False), (0, 1)))
        else:
            return shape, arrays
    return (rows // count, count * columns), longer


def add_expression(
    plan: Plan,
    expression: Expression,
    shape: Shape,
    operands: Sequence[Strided],
    numbers: Sequence[float],
    results: Sequence[Strided],
    overwrites: bool = False,
) -> None:
    """results = expression(operands, numbers), all over this shape."""
    shape, arrays = _with_longer_rows(*merged(shape, [*operands, *results]))
    size, is_batch = math.prod(shape), results[0].tensor.is_batch
    if all(_is_flat(array, size, is_batch) for array in arrays):
        block = plan.rows(size, 1, is_batch=is_batch)
        views = [Rowwise(block.of(a.tensor)) if _is_whole(a, size, is_batch) else Spread(a.tensor.data) for a in arrays]
        rows, columns = RowRange(0, 1, 1), block.count
    else:
        if not shape or any(array.strides[-1] not in (0, 1) for array in arrays):  # rows of one element
            shape, arrays = (*shape, 1), [array._replace(strides=(*array.strides, 1)) for array in arrays]
        *row_shape, columns = shape
        block = plan.rows(size // columns, columns, is_batch=is_batch)
        views = [array.in_rows(block, tuple(row_shape), is_spread=not array.strides[-1]) for array in arrays]
        rows = row_range(block)
    sources, targets = tuple(views[: len(operands)]), tuple(views[len(operands) :])
    arguments = expression, sources, tuple(numbers), targets, null(plan.dtype), rows, columns
    fused = tuple(dict.fromkeys(instruction.function for instruction in expression.instructions))
    block.call(evaluate, *arguments, fused=fused, overwrites=overwrites)


def _is_whole(array: Strided, size: int, is_batch: bool) -> bool:
    return array.strides in ((), (1,)) and (array.tensor.size, array.tensor.is_batch) == (size, is_batch)


def _is_flat(array: Strided, size: int, is_batch: bool) -> bool:
    """Whether a call can go over it without regard to rows or samples."""
    is_one_number = array.tensor.size == 1 and not array.tensor.is_batch
    return is_one_number or _is_whole(array, size, is_batch)
