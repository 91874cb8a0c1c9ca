"""Convolution as matrix products with φ(x), for any window. A dense layer is its 1×1 case."""

import itertools
import math

import numpy as np

from fastbp.graph.geometry import Convolution
from fastbp.kernels import im2row
from fastbp.kernels.im2row import Axis, Window
from fastbp.lowering import products, thresholds, weight_gradients
from fastbp.lowering.epilogues import NOTHING, Epilogue, finish_in_place, staged
from fastbp.lowering.operands import View, Weights, grid, steps
from fastbp.runtime.plan import Plan
from fastbp.runtime.symbols import Reference, Tensor


def gather(plan: Plan, x: Tensor, window: Window) -> Tensor:
    """φ(x)"""
    rows = plan.tensor((window.y.out, window.x.out, window.y.kernel * window.x.kernel * window.channels))
    block = plan.rows(window.y.out, rows.size // window.y.out)
    block.call(im2row.im2row, x.at(block.sample), rows.at(block.sample), window, block.first, block.count)
    return rows


def scatter(plan: Plan, rows: Tensor, window: Window, x: Tensor) -> None:
    """x = col2im(rows)"""
    block = plan.rows(window.y.size, math.ceil(rows.size / window.y.size))
    block.call(im2row.col2im, rows.at(block.sample), x.at(block.sample), window, block.first, block.count)


def _with_padding(plan: Plan, x: Tensor, window: Window) -> Tensor:
    """The image that the windows cover. A padded image is φ(x) for a window one line high and as wide as it is."""
    if not (window.y.is_padded or window.x.is_padded):
        return x.reshape((window.y.size, window.x.size, window.channels))
    height, width = window.y.reach, window.x.reach
    lines = Axis(window.y.size, height, before=window.y.before)
    whole_line = Axis(window.x.size, 1, width, before=window.x.before)
    return gather(plan, x, Window(lines, whole_line, window.channels)).reshape((height, width, window.channels))


def _view(plan: Plan, conv: Convolution, image: Tensor, rows: list[np.ndarray], taps: list[np.ndarray]) -> View:
    """A view of an image, from the positions and the kernel offsets along y and x."""
    pixel, line = image.channels, image.shape[1] * image.channels
    rows_at, taps_at = grid(rows[0] * line, rows[1] * pixel), grid(taps[0] * line, taps[1] * pixel)
    groups = 1 if conv.is_depthwise else conv.groups
    image = staged(plan, image) if conv.is_depthwise else image
    return View(image, rows_at, image.channels // groups, taps_at, groups, conv.is_depthwise)


def _patches(plan: Plan, conv: Convolution, x: Tensor) -> View:
    """φ(x) as a view. It is stored only where a padded copy of the image would be no smaller."""
    window, axes = conv.window, conv.window[:2]
    if any(axis.is_padded for axis in axes) and conv.positions * conv.taps <= window.y.reach * window.x.reach:
        rows = gather(plan, x, window).reshape((conv.positions, conv.taps, window.channels))
        return _view(plan, conv, rows, [steps(conv.positions), steps(1)], [steps(1), steps(conv.taps)])
    positions, taps = [steps(a.out, a.stride) for a in axes], [steps(a.kernel, a.dilation) for a in axes]
    return _view(plan, conv, _with_padding(plan, x, window), positions, taps)


def filters(conv: Convolution, w: Reference, taps: np.ndarray, transposed: bool) -> Weights:
    """The filters' chosen taps, as (in, out) matrices or their transposes."""
    inputs, outputs = conv.window.channels // conv.groups, conv.filters // conv.groups
    starts = taps * inputs * conv.filters
    if conv.is_depthwise:
        return Weights(w, starts, 1, conv.filters, conv.filters)
    depth, columns = (outputs, inputs) if transposed else (inputs, outputs)
    return Weights(w, starts, depth, columns, conv.filters, transposed, conv.groups, outputs)


def forward(plan: Plan, conv: Convolution, x: Tensor, w: Reference, y: Tensor, epilogue: Epilogue) -> None:
    """y = epilogue(φ(x)·F)"""
    products.product(plan, _patches(plan, conv, x), filters(conv, w, steps(conv.taps), False), View.of(y), epilogue)


def weight_gradient(plan: Plan, conv: Convolution, x: Tensor, delta: Tensor, out: Reference) -> None:
    """∂F = φ(x)ᵀ·δ"""
    weight_gradients.weight_gradient(plan, _patches(plan, conv, x), delta, out)


def _scatters(conv: Convolution) -> bool:
    """Whether ∂x is better found by col2im than by convolutions of δ."""
    y, x, channels = conv.window
    phases = y.stride * x.stride
    if phases > thresholds.MOST_PHASES:
        return True
    # One stores ∂φ(x), which long kernels make huge, and the other a padded δ, which wide dilations do.
    patches = conv.positions * conv.taps * channels
    padded_delta = conv.filters * math.prod((a.size + a.kernel * a.dilation) / a.stride for a in (y, x))
    if max(patches, padded_delta) > max(thresholds.LARGE_SAMPLE, thresholds.MEMORY_RATIO * min(patches, padded_delta)):
        return patches < padded_delta
    is_pointwise = conv.taps == 1 and conv.positions == y.size * x.size and phases == 1
    scatter_cost = conv.positions * (conv.filters + thresholds.SCATTER_FILTERS) * phases
    gather_cost = y.size * x.size * conv.filters * max(1, thresholds.GATHER_CHANNELS / channels)  # padding included
    return conv.groups == 1 and not is_pointwise and (scatter_cost < gather_cost or phases > thresholds.MANY_PHASES)


def input_gradient(plan: Plan, conv: Convolution, delta: Tensor, w: Reference, dx: Tensor, epilogue: Epilogue) -> None:
    """∂x = epilogue(col2im(δ·Fᵀ))"""
    if _scatters(conv):
        plan.label = plan.label._replace(algorithm="col2im")
        scatter(plan, _patch_gradients(plan, conv, delta, w), conv.window, dx)
        finish_in_place(plan, dx, epilogue)
    else:
        _gather_input_gradient(plan, conv, delta, w, dx, epilogue)


def _patch_gradients(plan: Plan, conv: Convolution, delta: Tensor, w: Reference) -> Tensor:
    """∂φ(x) = δ·Fᵀ"""
    groups, inputs, outputs = conv.groups, conv.window.channels // conv.groups, conv.filters // conv.groups
    rows = plan.tensor((conv.positions, groups * conv.taps * inputs))
    grouped = View(delta, steps(conv.positions, conv.filters), outputs, groups=groups)
    transposed = Weights(w, steps(1), outputs, conv.taps * inputs, conv.filters, True, groups, outputs)
    products.product(plan, grouped, transposed, View.of(rows), NOTHING)
    if groups == 1:
        return rows
    # From (group, tap, channel) to (tap, group, channel): φ for a window one tap wide and as high as the groups.
    lines = Axis(conv.positions * groups, conv.positions, groups, groups)
    return gather(plan, rows, Window(lines, Axis(conv.taps, conv.taps), inputs))


def _phases(axis: Axis) -> list[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For each remainder of an input's position by the stride: those inputs, the kernel offsets that reach them,
    and for each offset, which output reads the first of them."""
    phases = []
    for first in range(min(axis.stride, axis.size)):
        outputs, remainders = np.divmod(first + axis.before - steps(axis.kernel, axis.dilation), axis.stride)
        reaches = remainders == 0
        phases.append((np.arange(first, axis.size, axis.stride), np.flatnonzero(reaches), outputs[reaches]))
    return phases


def _gather_input_gradient(
    plan: Plan, conv: Convolution, delta: Tensor, w: Reference, dx: Tensor, epilogue: Epilogue
) -> None:
    """∂x as convolutions of δ, one for each phase of the stride, so that nothing is scattered."""
    y, x, channels = conv.window
    phases, covered = [_phases(y), _phases(x)], []
    for axis, along in zip((y, x), phases, strict=True):
        low = min([0] + [int(outputs.min()) for _, taps, outputs in along if len(taps)])
        high = max([axis.out] + [int(outputs.max()) + len(inputs) for inputs, taps, outputs in along if len(taps)])
        covered.append(Axis(axis.out, high - low, before=-low))
    image = _with_padding(plan, delta, Window(covered[0], covered[1], conv.filters))
    is_one_phase = y.stride == x.stride == 1
    for (ys, y_taps, y_outputs), (xs, x_taps, x_outputs) in itertools.product(*phases):
        offsets = [y_outputs + covered[0].before, x_outputs + covered[1].before]
        a = _view(plan, conv, image, [steps(len(ys)), steps(len(xs))], offsets)
        c = View(dx, grid(ys * x.size, xs) * channels, channels)
        weights = filters(conv, w, grid(y_taps * x.kernel, x_taps), transposed=True)
        products.product(plan, a, weights, c, epilogue if is_one_phase else NOTHING)
    if not is_one_phase:  # in one pass, what it saved comes from memory in order
        finish_in_place(plan, dx, epilogue)
