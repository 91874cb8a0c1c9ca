"""The passes of a convolution, by whichever algorithm suits its shapes."""

from typing import NamedTuple

from fastbp.geometry import Convolution
from fastbp.passes import direct, regrouping, winograd
from fastbp.passes.elementwise import NOTHING, Epilogue, finish_in_place
from fastbp.passes.operands import steps
from fastbp.passes.tiling import Tiling, choose
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor

REGROUPING_COST = 1.25  # a strided convolution must gain this much more from Winograd, to pay for the copies


def _name_pass(plan: Plan, phase: str, algorithm: str) -> None:
    plan.label = plan.label._replace(phase=phase, algorithm=algorithm)


def _winograd(plan: Plan, conv: Convolution, is_backward: bool) -> tuple[Tiling | None, regrouping.Regrouping | None]:
    """The tiling, if Winograd pays, and the regrouping that it needs, if there is a stride."""
    if not (blocks := regrouping.without_stride(conv)):
        return choose(plan, conv, is_backward, conv.taps), None
    real_taps = conv.taps * conv.window.channels / blocks.inner.window.channels
    return choose(plan, blocks.inner, is_backward, real_taps / REGROUPING_COST), blocks


def forward(
    plan: Plan, conv: Convolution, x: Tensor, w: Reference, epilogue: Epilogue, out: Reference | None = None
) -> Tensor:
    """epilogue(φ(x)·F)"""
    x, y = x.reshape(conv.input_shape), plan.output(conv.output_shape, out)
    tiling, blocks = _winograd(plan, conv, is_backward=False)
    _name_pass(plan, plan.label.phase, "winograd" if tiling else "direct")
    if tiling:
        if blocks:
            conv, w, x = blocks.inner, blocks.expand(plan, w), direct.gather(plan, x, blocks.image)
        job = winograd.Convolve(direct.filters(conv, w, steps(conv.taps), transposed=False), y, epilogue)
        winograd.Passes(plan, tiling, x.channels, y.channels).run(x, job, None)
    elif wide := regrouping.with_wider_rows(plan, conv):
        wide_y = y.reshape(wide.inner.output_shape)
        direct.forward(plan, wide.inner, x, wide.expand(plan, w), wide_y, wide.repeat_bias(plan, epilogue))
    else:
        direct.forward(plan, conv, x, w, y, epilogue)
    return y


class _Backward(NamedTuple):
    """One convolution's backward pass. Without a gate there is no ∂x, and without `dw` no ∂F."""

    conv: Convolution
    delta: Tensor
    w: Reference
    gate: Epilogue | None
    x: Tensor
    dw: Reference | None
    dx: Tensor


def backward(
    plan: Plan,
    conv: Convolution,
    delta: Tensor,
    w: Reference,
    gate: Epilogue | None,
    x: Tensor,
    dw: Reference | None,
    out: Reference | None = None,
) -> Tensor:
    """Writes ∂F = φ(x)ᵀ·δ to `dw` unless that is None. Returns gate(∂x), which is computed unless `gate` is None."""
    delta, x, dx = delta.reshape(conv.output_shape), x.reshape(conv.input_shape), plan.output(conv.input_shape, out)
    job, (tiling, blocks) = _Backward(conv, delta, w, gate, x, dw, dx), _winograd(plan, conv, is_backward=True)
    if not (gate or dw):
        return dx
    _name_pass(plan, plan.label.phase, "winograd" if tiling else "direct")
    if tiling and blocks:
        _strided_winograd_backward(plan, job, tiling, blocks)
    elif tiling:
        _winograd_backward(plan, job, tiling)
    else:
        _direct_backward(plan, job)
    return dx


def _direct_backward(plan: Plan, job: _Backward) -> None:
    (conv, delta, w, gate, x, dw, dx), label = job, plan.label
    if dw:
        _name_pass(plan, "weight gradient", "direct")
        if wide := regrouping.with_wider_rows(plan, conv):
            wide_dw = wide.gradient_buffer(plan)
            direct.weight_gradient(plan, wide.inner, x, delta.reshape(wide.inner.output_shape), wide_dw)
            wide.fold(plan, wide_dw, dw)
        else:
            direct.weight_gradient(plan, conv, x, delta, dw)
    if gate:
        plan.label = label
        direct.input_gradient(plan, conv, delta, w, dx, gate)


def _winograd_backward(plan: Plan, job: _Backward, tiling: Tiling) -> None:
    conv, delta, w, gate, x, dw, dx = job
    weights = direct.filters(conv, w, steps(conv.taps)[:: -1 if tiling.is_flipped else 1], transposed=True)
    tiles = plan.tensor((*(axis.size for axis in tiling.target), x.channels))
    convolve = winograd.Convolve(weights, *((tiles, NOTHING) if tiling.scatters else (dx, gate))) if gate else None
    correlate = winograd.Correlate(x, dw) if dw else None
    winograd.Passes(plan, tiling, delta.channels, x.channels).run(delta, convolve, correlate)
    if gate and tiling.scatters:
        direct.scatter(plan, tiles, tiling.scatter_window(x.channels), dx)
        finish_in_place(plan, dx, gate)


def _strided_winograd_backward(plan: Plan, job: _Backward, tiling: Tiling, blocks: regrouping.Regrouping) -> None:
    _, delta, w, gate, x, dw, dx = job
    inner_w, inner_dw = blocks.expand(plan, w) if gate else w, blocks.gradient_buffer(plan)
    rows = plan.tensor(blocks.inner.input_shape)
    inner_x = direct.gather(plan, x, blocks.image) if dw else rows
    inner_job = _Backward(blocks.inner, delta, inner_w, gate and NOTHING, inner_x, dw and inner_dw, rows)
    _winograd_backward(plan, inner_job, tiling)
    if gate:
        direct.scatter(plan, rows, blocks.image, dx)
        finish_in_place(plan, dx, gate)
    if dw:
        blocks.fold(plan, inner_dw, dw)
