"""What a pass can apply to its results on their way out."""

import math
from dataclasses import dataclass, replace

import numpy as np

from fastbp.kernels import activations, batch_norm, copying, matmul
from fastbp.kernels.activations import Elementwise
from fastbp.lowering.thresholds import LINE
from fastbp.runtime.plan import Plan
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

    def repeated(self, plan: Plan, channels: int, copies: int) -> Epilogue:
        """For rows that hold so many pixels."""
        if not self.bias or copies == 1:
            return self
        bias = plan.buffer(copies * channels)
        plan.split(1).call(copying.copy_columns, self.bias, 0, bias, channels, copies, channels)
        return replace(self, bias=bias)


NOTHING = Epilogue()


def staged(plan: Plan, x: Tensor) -> Tensor:
    """The tensor in the workspace, where the micro-kernel may read a little past its end."""
    if isinstance(x.data.base, Buffer):
        return x
    copy, block = plan.tensor(x.shape), plan.elements(x)
    block.call(copying.copy, block.of(x), block.of(copy), block.count)
    return copy


def hadamard(plan: Plan, delta: Tensor, saved: Tensor, slope: Elementwise, out: Tensor) -> Tensor:
    """out = δ ⊙ slope(saved)"""
    block = plan.elements(delta)
    block.call(activations.hadamard, block.of(delta), block.of(saved), slope, block.of(out), block.count)
    return out


def scale_and_shift(
    plan: Plan, x: Tensor, affine: batch_norm.PerChannel, f: Elementwise | None = None, out: Tensor | None = None
) -> Tensor:
    out, block = out or plan.tensor(x.shape), plan.pixels(x)
    block.call(batch_norm.scale_and_shift, block.of(x), affine, f, block.of(out), block.count, x.channels)
    return out


def finish_in_place(plan: Plan, y: Tensor, epilogue: Epilogue) -> None:
    """An epilogue as a pass of its own, after a kernel that cannot apply one."""
    if epilogue.saved and epilogue.function:
        hadamard(plan, y, epilogue.saved, epilogue.function, out=y)
    elif epilogue.bias or epilogue.function:
        copies = math.gcd(y.pixels, LINE) if y.channels < LINE else 1  # so that few channels fill the vectors too
        bias = epilogue.repeated(plan, y.channels, copies).bias
        y = y.reshape((y.pixels // copies, copies * y.channels))
        zeros, ones = np.zeros(y.channels, plan.dtype), np.ones(y.channels, plan.dtype)
        scale_and_shift(plan, y, batch_norm.PerChannel(zeros, ones, bias or zeros), epilogue.function, out=y)
