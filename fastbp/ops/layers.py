"""Whole layers on plain arrays. Each call runs a small plan, made of the same passes as a network's."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from fastbp.checks import whole_number
from fastbp.engine import parts_for
from fastbp.geometry import Convolution, Padding, Sizes, Sliding
from fastbp.kernels.im2row import Window
from fastbp.ops.arrays import channels_last, channels_last_shape, compute, expect_shape, operands, result, users_shape
from fastbp.passes import convolution, pooling
from fastbp.passes.elementwise import NOTHING, Epilogue, copy
from fastbp.passes.reductions import bias_gradient
from fastbp.runtime.plan import Plan
from fastbp.runtime.program import Program, thread_workspace
from fastbp.runtime.symbols import Reference, Tensor

Gradients = tuple[np.ndarray, np.ndarray, np.ndarray]


@lru_cache(maxsize=128)
def _program(
    trace: Callable[..., None], geometry: Hashable, arrays: int, batch: int, dtype: np.dtype, parts: int
) -> Program:
    plan = Plan(batch, dtype, parts)
    trace(plan, geometry, *(plan.external(str(index)) for index in range(arrays)))
    return Program(plan)


def _run(
    trace: Callable[..., None],
    geometry: Hashable,
    batch: int,
    work: int,
    inputs: Sequence[np.ndarray],
    outputs: Sequence[np.ndarray],
) -> None:
    """Runs the plan that `trace(plan, geometry, *pointers)` makes. `work` is the multiply-adds of one sample."""

    def run(*arrays: np.ndarray) -> None:
        program = _program(trace, geometry, len(arrays), batch, arrays[0].dtype, parts_for(batch * work))
        program.run(thread_workspace(), {str(index): array.ctypes.data for index, array in enumerate(arrays)})

    if batch:
        compute(run, inputs, outputs)
    else:
        for out in outputs:
            out[...] = 0


def _staged(plan: Plan, data: Reference, shape: tuple[int, ...]) -> Tensor:
    """A copy in the workspace, where the micro-kernel may read a little past the end."""
    return copy(plan, Tensor(data, shape), plan.tensor(shape))


def _images(plan: Plan, conv: Convolution, x: Reference) -> Tensor:
    return _staged(plan, x, conv.input_shape) if conv.is_depthwise else Tensor(x, conv.input_shape)


def _trace_forward(plan: Plan, conv: Convolution, x: Reference, w: Reference, b: Reference, y: Reference) -> None:
    convolution.forward(plan, conv, _images(plan, conv, x), w, Epilogue(b), out=y)


def _trace_backward(plan: Plan, conv: Convolution, *pointers: Reference) -> None:
    delta_data, x, w, dx, dw, db = pointers
    delta = _staged(plan, delta_data, conv.output_shape)
    bias_gradient(plan, delta, db)
    convolution.backward(plan, conv, delta, w, NOTHING, _images(plan, conv, x), dw, out=dx)


def _with_bias(x: ArrayLike, w: ArrayLike, b: ArrayLike | None, name: str) -> list[np.ndarray]:
    return operands(**{name: x, "w": w}, **({} if b is None else {"b": b}))


def _bias(given: list[np.ndarray], conv: Convolution, dtype: np.dtype) -> np.ndarray:
    bias = given[0] if given else np.zeros(conv.filters, dtype)
    bias = bias[0] if bias.shape == (1, conv.filters) else bias
    expect_shape(bias, (conv.filters,), "b")
    return bias


def _dense_geometry(a: np.ndarray, w: np.ndarray) -> Convolution:
    if w.ndim != 2 or not w.size or a.shape[-1:] != w.shape[:1]:
        raise ValueError(f"expected a of shape (…, in) and w of shape (in, out), got {a.shape} and {w.shape}")
    return Convolution.dense(w.shape[:1], w.shape[1])


def dense(a: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, out: np.ndarray | None = None) -> np.ndarray:
    """z = a·W + b, for a of (…, in) and W of (in, out)."""
    a, w, *bias = _with_bias(a, w, b, "a")
    conv = _dense_geometry(a, w)
    out = result(out, (*a.shape[:-1], conv.filters), a.dtype)
    _run(_trace_forward, conv, a.size // len(w), w.size, [a, w, _bias(bias, conv, a.dtype)], [out])
    return out


def dense_backward(delta: ArrayLike, a: ArrayLike, w: ArrayLike) -> Gradients:
    """(∂a, ∂W, ∂b) = (δ·Wᵀ, aᵀ·δ, the column sums of δ)"""
    a, delta, w = operands(a=a, delta=delta, w=w)
    conv = _dense_geometry(a, w)
    expect_shape(delta, (*a.shape[:-1], conv.filters), "delta")
    gradients = np.empty(a.shape, a.dtype), np.empty(w.shape, a.dtype), np.empty(conv.filters, a.dtype)
    _run(_trace_backward, conv, a.size // len(w), 2 * w.size, [delta, a, w], gradients)
    return gradients


def _filters_last(w: np.ndarray, channels_first: bool) -> np.ndarray:
    if w.ndim != 4 or not w.size:
        axes = "(out, in / groups, kh, kw)" if channels_first else "(kh, kw, in / groups, out)"
        raise ValueError(f"expected w of shape {axes}, got {w.shape}")
    return w.transpose(2, 3, 1, 0) if channels_first else w


def _conv_geometry(
    x: np.ndarray, w: np.ndarray, sizes: tuple[Sizes, Padding, Sizes], groups: int, first: bool
) -> Convolution:
    filters, sample = _filters_last(w, first), channels_last_shape(x.shape, "x", first)[1:]
    if sample[-1] != filters.shape[2] * whole_number(groups, "groups"):
        raise ValueError(
            f"expected x with {filters.shape[2] * groups} channels, for w of {w.shape} in {groups} group(s), got "
            f"{sample[-1]} in {x.shape} with channels_first={first}"
        )
    return Convolution(Sliding.of(2, filters.shape[:2], *sizes).window(sample), filters.shape[3], int(groups))


def conv2d(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """y = φ(x)·F + b"""
    x, w, *bias = _with_bias(x, w, b, "x")
    conv = _conv_geometry(x, w, (stride, padding, dilation), groups, channels_first)
    out = result(out, users_shape((len(x), *conv.output_shape), channels_first), x.dtype)
    inputs = [channels_last(x, channels_first), _filters_last(w, channels_first), _bias(bias, conv, x.dtype)]
    _run(_trace_forward, conv, len(x), conv.positions * w.size, inputs, [channels_last(out, channels_first)])
    return out


def conv2d_backward(
    delta: ArrayLike,
    x: ArrayLike,
    w: ArrayLike,
    stride: Sizes = 1,
    padding: Padding = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    *,
    channels_first: bool = False,
) -> Gradients:
    """(∂x, ∂F, ∂b) = (col2im(δ·Fᵀ), φ(x)ᵀ·δ, the column sums of δ)"""
    x, delta, w = operands(x=x, delta=delta, w=w)
    conv = _conv_geometry(x, w, (stride, padding, dilation), groups, channels_first)
    expect_shape(delta, users_shape((len(x), *conv.output_shape), channels_first), "delta")
    dx, dw, db = np.empty(x.shape, x.dtype), np.empty(w.shape, x.dtype), np.empty(conv.filters, x.dtype)
    inputs = [channels_last(delta, channels_first), channels_last(x, channels_first), _filters_last(w, channels_first)]
    outputs = [channels_last(dx, channels_first), _filters_last(dw, channels_first), db]
    _run(_trace_backward, conv, len(x), 2 * conv.positions * w.size, inputs, outputs)
    return dx, dw, db


def _pool_input(window: Window, x: Reference) -> Tensor:
    return Tensor(x, (window.y.size, window.x.size, window.channels))


def _trace_pool(plan: Plan, window: Window, x: Reference, y: Reference) -> None:
    pooled = pooling.max_pool(plan, _pool_input(window, x), window)[0]
    copy(plan, pooled, Tensor(y, pooled.shape))


def _trace_pool_backward(plan: Plan, window: Window, delta: Reference, x: Reference, dx: Reference) -> None:
    winners = pooling.max_pool(plan, _pool_input(window, x), window)[1]
    copy(plan, pooling.max_pool_backward(plan, Tensor(delta, winners.shape), winners, window), _pool_input(window, dx))


def _pool_geometry(x: np.ndarray, sliding: Sliding, channels_first: bool) -> tuple[Window, tuple[int, ...], int]:
    """The window, the shape of the user's result, and the work for one sample."""
    window = sliding.check_pooling().window(channels_last_shape(x.shape, "x", channels_first)[1:])
    shape = len(x), window.y.out, window.x.out, window.channels
    return window, users_shape(shape, channels_first), 8 * math.prod(x.shape[1:])


def max_pool2d(
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """The largest value in each window. The stride defaults to the kernel's size."""
    (x,), sliding = (
        operands(x=x),
        Sliding.of(2, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode),
    )
    window, shape, work = _pool_geometry(x, sliding, channels_first)
    out = result(out, shape, x.dtype)
    _run(_trace_pool, window, len(x), work, [channels_last(x, channels_first)], [channels_last(out, channels_first)])
    return out


def max_pool2d_backward(
    delta: ArrayLike,
    x: ArrayLike,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    *,
    channels_first: bool = False,
    out: np.ndarray | None = None,
) -> np.ndarray:
    """∂x: each δ goes to the largest element of its window, the first of equals."""
    x, delta = operands(x=x, delta=delta)
    sliding = Sliding.of(2, kernel_size, kernel_size if stride is None else stride, padding, dilation, ceil_mode)
    window, shape, work = _pool_geometry(x, sliding, channels_first)
    expect_shape(delta, shape, "delta")
    out, inputs = result(out, x.shape, x.dtype), [channels_last(array, channels_first) for array in (delta, x)]
    _run(_trace_pool_backward, window, len(x), work, inputs, [channels_last(out, channels_first)])
    return out
