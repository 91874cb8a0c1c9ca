"""Arrays as strides over a common shape, which covers broadcasting, slices and transposes alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from fastbp.graph.values import Shape
from fastbp.kernels.expressions import RowRange, Rowwise, Spread
from fastbp.lowering.operands import grid, steps
from fastbp.runtime.plan import Block
from fastbp.runtime.symbols import Tensor


class Strided(NamedTuple):
    """Within each sample of the tensor, element (i, j, …) lies at start + i·strides[0] + j·strides[1] + …"""

    tensor: Tensor
    strides: tuple[int, ...]
    start: int = 0

    @staticmethod
    def over(tensor: Tensor, shape: Shape) -> Strided:
        """Broadcast to this shape."""
        own = (1,) * (len(shape) - len(tensor.shape)) + tensor.shape
        return Strided(tensor, tuple(math.prod(own[axis + 1 :]) * (size > 1) for axis, size in enumerate(own)))

    @staticmethod
    def sliced(tensor: Tensor, spans: Sequence[range]) -> Strided:
        pairs = list(zip(Strided.over(tensor, tensor.shape).strides, spans, strict=True))
        start = sum(stride * span.start for stride, span in pairs)
        return Strided(tensor, tuple(stride * span.step for stride, span in pairs), start)

    @property
    def step(self) -> int:
        """From one sample to the next."""
        return self.tensor.size * self.tensor.is_batch

    def in_rows(self, block: Block, row_shape: Shape, is_spread: bool = False) -> Rowwise | Spread:
        """For a kernel, whose rows go over the first axes."""
        axes = list(zip(row_shape, self.strides, strict=False))
        rows = grid(*(steps(*axis) for axis in axes)) if len(axes) > 1 else sum(stride for _, stride in axes)
        start = self.tensor.data + (block.sample * self.step + self.start)
        return (Spread if is_spread else Rowwise)(start, self.step, rows)


def row_range(block: Block) -> RowRange:
    return RowRange(block.first, block.count, block.per_sample)


def merged(shape: Shape, arrays: Sequence[Strided]) -> tuple[Shape, list[Strided]]:
    """The same with the fewest axes: none of size 1, and neighbours joined where every array allows."""
    sizes: list[int] = []
    axes: list[list[int]] = []  # every array's stride along each
    for axis, size in enumerate(shape):
        strides = [array.strides[axis] for array in arrays]
        if axes and axes[-1] == [stride * size for stride in strides]:
            sizes[-1] *= size
            axes[-1] = strides
        elif size > 1:
            sizes.append(size)
            axes.append(strides)
    return tuple(sizes), [array._replace(strides=tuple(axis[n] for axis in axes)) for n, array in enumerate(arrays)]
