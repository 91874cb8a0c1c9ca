"""The passes of a convolution, by whichever algorithm suits its shapes."""

from typing import NamedTuple

from fastbp.graph.geometry import Convolution
from fastbp.lowering import direct, regrouping, thresholds, winograd
from fastbp.lowering.epilogues import NOTHING, Epilogue, finish_in_place
from fastbp.lowering.mending import confine_nans
from fastbp.lowering.operands import steps
from fastbp.lowering.tiling import Tiling, choose
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


def _name_pass(plan: Plan, direction: str, algorithm: str) -> None:
    plan.label = plan.label._replace(direction=direction, algorithm=algorithm)


def _winograd(plan: Plan, conv: Convolution, is_backward: bool) -> tuple[Tiling | None, regrouping.Regrouping | None]:
    """The tiling, if Winograd pays, and the regrouping that it needs, for a stride or a long kernel."""
    if not (blocks := regrouping.without_stride(conv) or regrouping.in_pieces(conv)):
        return choose(plan, conv, is_backward, conv.taps), None
    real_taps = conv.taps * conv.window.channels / blocks.inner.window.channels
    return choose(plan, blocks.inner, is_backward, real_taps / thresholds.REGROUPING_COST), blocks


def forward(
    plan: Plan,
    conv: Convolution,
    x: Tensor,
    w: Reference,
    epilogue: Epilogue,
    is_gradient: bool = False,
) -> Tensor:
    """epilogue(φ(x)·F), which for a transposed convolution is a gradient."""
    x = x.reshape(conv.input_shape)
    y = plan.tensor(conv.output_shape)
    tiling, blocks = _winograd(plan, conv, is_backward=False)
    _name_pass(plan, plan.label.direction, "winograd" if tiling else "direct")
    regrouped = blocks if tiling else regrouping.with_wider_rows(plan, conv)
    inner, inner_w = (regrouped.inner, regrouped.expand(plan, w)) if regrouped else (conv, w)
    if tiling:
        source = direct.gather(plan, x, regrouped.image) if regrouped else x
        weights = direct.filters(inner, inner_w, steps(inner.taps), transposed=False)
        convolve = winograd.Convolve(weights, y, epilogue, is_gradient)
        winograd.Passes(plan, tiling, source, y.channels).run(convolve, None)
    else:
        inner_epilogue = epilogue.repeated(plan, conv.filters, inner.filters // conv.filters)
        direct.forward(plan, inner, x, inner_w, y.reshape(inner.output_shape), inner_epilogue)
    if regrouped and regrouped.adds_zeros:
        confine_nans(plan, conv, x, w, y, epilogue)
    return y


class _Backward(NamedTuple):
    """One convolution's backward pass. Without an epilogue there is no ∂x, and without `dw` no ∂F."""

    conv: Convolution
    delta: Tensor
    w: Reference
    epilogue: Epilogue | None
    x: Tensor
    dw: Reference | None
    dx: Tensor
    is_gradient: bool


def backward(
    plan: Plan,
    conv: Convolution,
    delta: Tensor,
    w: Reference,
    epilogue: Epilogue | None,
    x: Tensor,
    dw: Reference | None,
    is_gradient: bool = True,
) -> Tensor:
    """Writes ∂F = φ(x)ᵀ·δ to `dw` unless that is None. Returns epilogue(∂x), unless `epilogue` is None.

    For a transposed convolution, that is no gradient, but the output.
    """
    dx = plan.tensor(conv.input_shape)
    job = _Backward(
        conv, delta.reshape(conv.output_shape), w, epilogue, x.reshape(conv.input_shape), dw, dx, is_gradient
    )
    tiling, blocks = _winograd(plan, conv, is_backward=True)
    if tiling and blocks and blocks.adds_zeros and epilogue:
        # The pixels of one block would have different windows, so the rounding of one could drown another.
        _name_pass(plan, plan.label.direction, "direct")
        _direct_backward(plan, job._replace(dw=None))
        job = job._replace(epilogue=None)
    if not (job.epilogue or job.dw):
        return dx
    _name_pass(plan, plan.label.direction, "winograd" if tiling else "direct")
    if tiling and blocks:
        _regrouped_winograd_backward(plan, job, tiling, blocks)
    elif tiling:
        _winograd_backward(plan, job, tiling)
    else:
        _direct_backward(plan, job)
    return dx


def _direct_backward(plan: Plan, job: _Backward) -> None:
    conv, delta, w, epilogue, x, dw, dx, _ = job
    label = plan.label
    if dw:
        _name_pass(plan, "weight gradient", "direct")
        if wide := regrouping.with_wider_rows(plan, conv):
            wide_dw = wide.gradient_buffer(plan)
            direct.weight_gradient(plan, wide.inner, x, delta.reshape(wide.inner.output_shape), wide_dw)
            wide.fold(plan, wide_dw, dw)
        else:
            direct.weight_gradient(plan, conv, x, delta, dw)
    plan.label = label
    if epilogue:
        direct.input_gradient(plan, conv, delta, w, dx, epilogue)


def _winograd_backward(plan: Plan, job: _Backward, tiling: Tiling) -> None:
    conv, delta, w, epilogue, x, dw, dx, is_gradient = job
    weights = direct.filters(conv, w, steps(conv.taps)[:: -1 if tiling.is_flipped else 1], transposed=True)
    tiles = plan.tensor((*(axis.size for axis in tiling.target), x.channels))
    convolve = None
    if epilogue:
        target, own_epilogue = (tiles, NOTHING) if tiling.scatters else (dx, epilogue)
        convolve = winograd.Convolve(weights, target, own_epilogue, is_gradient)
    correlate = winograd.Correlate(x, dw) if dw else None
    winograd.Passes(plan, tiling, delta, x.channels).run(convolve, correlate)
    if epilogue and tiling.scatters:
        direct.scatter(plan, tiles, tiling.scatter_window(x.channels), dx)
        finish_in_place(plan, dx, epilogue)


def _regrouped_winograd_backward(plan: Plan, job: _Backward, tiling: Tiling, blocks: regrouping.Regrouping) -> None:
    _, _, w, epilogue, x, dw, dx, _ = job
    inner_w, inner_dw = blocks.expand(plan, w) if epilogue else w, blocks.gradient_buffer(plan)
    rows = plan.tensor(blocks.inner.input_shape)
    inner_x = direct.gather(plan, x, blocks.image) if dw else rows
    inner_job = job._replace(
        conv=blocks.inner, w=inner_w, epilogue=epilogue and NOTHING, x=inner_x, dw=dw and inner_dw, dx=rows
    )
    _winograd_backward(plan, inner_job, tiling)
    if epilogue:
        direct.scatter(plan, rows, blocks.image, dx)
        finish_in_place(plan, dx, epilogue)
    if dw:
        blocks.fold(plan, inner_dw, dw)
