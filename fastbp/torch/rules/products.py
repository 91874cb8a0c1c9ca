"""Products with weights, and tables of them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fastbp.layers import linear
from fastbp.layers.embedding import Embedding
from fastbp.torch.held import Held, require
from fastbp.torch.rules.arithmetic import add, times
from fastbp.torch.rules.shapes import transpose
from fastbp.torch.rules.table import calling, rule


def sizes(setting: Sequence[int], axes: int) -> Any:
    """As a layer takes it: one number if all axes agree."""
    each = tuple(setting) * (axes // len(setting))
    return each[0] if len(set(each)) == 1 else each


def dense(x: Held, dim: int, matrix: Held, bias: Held | None) -> Held:
    """For a matrix of (in, out)."""
    layer = linear.Dense(matrix.shape[1], bias is not None)
    return x.on_rows(dim, calling(layer, (0, 1), weight=matrix, bias=bias))


@rule("mm")
def multiply(a: Held, b: Held) -> Held:
    return dense(b, 0, transpose(a), None) if b.is_batch and not a.is_batch else dense(a, 1, b, None)


@rule("addmm")
def multiply_and_add(bias: Held, x: Held, matrix: Held, beta: float = 1, alpha: float = 1) -> Held:
    if (bias.shape, bias.is_batch, beta, alpha) == (matrix.shape[1:], False, 1, 1):
        return dense(x, 1, matrix, bias)
    require(beta, "it ignores its first operand")
    return add(times(bias, beta), multiply(x, matrix), alpha)


@rule("bmm")
def multiply_each(x: Held, matrices: Held) -> Held:
    """That is how PyTorch multiplies a strided batch with one matrix."""
    require(not matrices.is_batch and matrices.sizes[0] == 1, "it multiplies two batches")
    return dense(x, 2, replace(matrices, shape=(1, *matrices.shape[1:])).reshaped(matrices.shape[1:]), None)


@rule("embedding")
def look_up(table: Held, ids: Held, padding_idx: int = -1, by_frequency: bool = False, sparse: bool = False) -> Held:
    require(not (by_frequency or sparse), "its gradient is sparse, or scaled by frequency")
    count, width = table.shape
    layer = Embedding(count, width, None if padding_idx < 0 else padding_idx)
    ids = ids.whole()
    rows = calling(layer, (0, 1), weight=table)(ids.arranged(ids.axes()))
    return Held(rows, (*ids.shape, width), (*ids.sizes, width), (*ids.order, ids.ndim), ids.batch_dim)
