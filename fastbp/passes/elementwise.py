"""Element-wise passes, and the epilogue that other passes can apply on their way out."""

import math
from dataclasses import dataclass

import numpy as np

from fastbp.kernels import activations, batch_norm, copying, matmul
from fastbp.kernels.activations import Elementwise
from fastbp.runtime.plan import Block, Plan
from fastbp.runtime.symbols import Buffer, Reference, Tensor, null
from fastbp.simd.bridge import Index


@dataclass(frozen=True)
class Epilogue:
    """Forward, f(y + bias). Backward, the Hadamard step y ⊙ f(saved) of the activation below."""

    bias: Reference | None = None
    function: Elementwise | None = None
    saved: Tensor | None = None

    @property
    def bodies(self) -> tuple[str, ...]:
        return ("hadamard",) if self.saved else ("activate",) if self.function else ()

    def finish(self, dtype: np.dtype, sample: Index = 0, column: Index = 0) -> matmul.Finish:
        """For a kernel whose output pointer is at this sample and column."""
        bias = self.bias + column if self.bias else null(dtype)
        return matmul.Finish(bias, self.function, self.saved and self.saved.at(sample) + column)


NOTHING = Epilogue()


def _optional(block: Block, tensor: Tensor | None) -> Reference | None:
    return block.of(tensor) if tensor else None


def staged(plan: Plan, x: Tensor) -> Tensor:
    """The tensor in the workspace, where the micro-kernel may read a little past its end and Python can see it."""
    if isinstance(x.data.base, Buffer):
        return x
    copy, block = plan.tensor(x.shape), plan.elements(x)
    block.call(copying.copy, block.of(x), block.of(copy), block.count)
    return copy


def activate(
    plan: Plan, z: Tensor, f: Elementwise | None, plus: Tensor | None = None, slope: Elementwise | None = None
) -> tuple[Tensor, Tensor]:
    """f(z + plus), and slope(z + plus) if that is given."""
    a, slopes, block = plan.tensor(z.shape), plan.tensor(z.shape), plan.elements(z)
    saved = _optional(block, slopes if slope else None)
    block.call(activations.activate, block.of(z), _optional(block, plus), f, block.of(a), slope, saved, block.count)
    return a, slopes


def activate_keeping_signs(plan: Plan, z: Tensor, f: Elementwise) -> tuple[Tensor, Tensor]:
    """f(z), and z > 0 as bytes."""
    a, signs, block = plan.tensor(z.shape), plan.tensor(z.shape, np.uint8), plan.elements(z)
    is_positive = activations.relu().saved_slope
    block.call(activations.activate, block.of(z), None, f, block.of(a), is_positive, block.of(signs), block.count)
    return a, signs


def hadamard(
    plan: Plan, delta: Tensor, gate: Epilogue, plus: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """(δ + plus) ⊙ f′, for the f′ that `gate` holds, if any."""
    if not (gate.saved or plus):
        return delta
    out, block = out or plan.tensor(delta.shape), plan.elements(delta)
    arguments = block.of(delta), _optional(block, plus), _optional(block, gate.saved), gate.function, block.of(out)
    block.call(activations.hadamard, *arguments, block.count)
    return out


def scale_and_shift(
    plan: Plan, x: Tensor, affine: batch_norm.PerChannel, f: Elementwise | None = None, out: Tensor | None = None
) -> Tensor:
    out, block = out or plan.tensor(x.shape), plan.pixels(x)
    block.call(batch_norm.scale_and_shift, block.of(x), affine, f, block.of(out), block.count, x.channels)
    return out


def fold_norm(
    plan: Plan, w: Reference, bias: Reference | None, norm: batch_norm.PerChannel, shape: tuple[int, ...]
) -> tuple[Reference, Reference]:
    """Weights of this shape, and a bias, that give norm(a·W + b)."""
    rows, columns = math.prod(shape[:-1]), shape[-1]
    zeros, new_w, new_bias = np.zeros(columns, plan.dtype), plan.buffer(rows * columns), plan.buffer(columns)
    block, scaling = plan.before(rows), batch_norm.PerChannel(zeros, norm.scale, zeros)
    start = block.first * columns
    block.call(batch_norm.scale_and_shift, w + start, scaling, None, new_w + start, block.count, columns)
    plan.before(1).call(batch_norm.scale_and_shift, bias or zeros, norm, None, new_bias, 1, columns)
    return new_w, new_bias


def finish_in_place(plan: Plan, y: Tensor, epilogue: Epilogue) -> None:
    """An epilogue as a pass of its own, after a kernel that cannot apply one."""
    if epilogue.saved:
        hadamard(plan, y, epilogue, out=y)
    elif epilogue.bias or epilogue.function:
        zeros, ones = np.zeros(y.channels, plan.dtype), np.ones(y.channels, plan.dtype)
        scale_and_shift(plan, y, batch_norm.PerChannel(zeros, ones, epilogue.bias or zeros), epilogue.function, out=y)
