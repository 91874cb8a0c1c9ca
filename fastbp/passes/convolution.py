"""The passes of a convolution, by whichever algorithm suits its shapes."""

from fastbp.geometry import Convolution
from fastbp.passes import direct, winograd
from fastbp.passes.elementwise import Epilogue
from fastbp.passes.products import steps
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


def _name_pass(plan: Plan, phase: str, algorithm: str) -> None:
    plan.label = plan.label._replace(phase=phase, algorithm=algorithm)


def _output(plan: Plan, shape: tuple[int, ...], out: Reference | None) -> Tensor:
    return Tensor(out, shape) if out else plan.tensor(shape)


def forward(
    plan: Plan, conv: Convolution, x: Tensor, w: Reference, epilogue: Epilogue, out: Reference | None = None
) -> Tensor:
    """epilogue(φ(x)·F)"""
    x, y = x.reshape(conv.input_shape), _output(plan, conv.output_shape, out)
    tiling = winograd.choose(plan, conv)
    _name_pass(plan, plan.label.phase, "winograd" if tiling else "direct")
    if tiling:
        job = winograd.Convolve(direct.filters(conv, w, steps(conv.taps), transposed=False), y, epilogue)
        winograd.Passes(plan, tiling, x.channels, y.channels).run(x, job, None)
    else:
        direct.forward(plan, conv, x, w, y, epilogue)
    return y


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
    delta, x, dx = delta.reshape(conv.output_shape), x.reshape(conv.input_shape), _output(plan, conv.input_shape, out)
    if tiling := winograd.choose(plan, conv):
        _name_pass(plan, plan.label.phase, "winograd")
        flipped = direct.filters(conv, w, steps(conv.taps)[::-1], transposed=True)
        convolve = winograd.Convolve(flipped, dx, gate) if gate else None
        correlate = winograd.Correlate(x, dw) if dw else None
        winograd.Passes(plan, tiling.flipped(), delta.channels, x.channels).run(delta, convolve, correlate)
        return dx
    phase = plan.label.phase
    if dw:
        _name_pass(plan, "weight gradient", "direct")
        direct.weight_gradient(plan, conv, x, delta, dw)
    if gate:
        _name_pass(plan, phase, "direct")
        direct.input_gradient(plan, conv, delta, w, dx, gate)
    return dx
