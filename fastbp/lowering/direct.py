"""Convolution as matrix products with φ(x), for any window. A dense layer is its 1×1 case."""

import math

import numpy as np

from fastbp.graph.geometry import Convolution
from fastbp.kernels import im2row
from fastbp.kernels.im2row import Axis, Window
from fastbp.lowering import products, regions, thresholds, weight_gradients
from fastbp.lowering.epilogues import NOTHING, Epilogue, finish_in_place, staged
from fastbp.lowering.operands import Piece, View, Weights, choose_tile, grid, steps
from fastbp.lowering.regions import Regions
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


def with_padding(plan: Plan, x: Tensor, window: Window) -> Tensor:
    """The image that the windows cover. A padded image is φ(x) for a window one line high and as wide as it is."""
    if not (window.y.is_padded or window.x.is_padded):
        return x.reshape((window.y.size, window.x.size, window.channels))
    height, width = window.y.reach, window.x.reach
    lines = Axis(window.y.size, height, before=window.y.before)
    whole_line = Axis(window.x.size, 1, width, before=window.x.before)
    return gather(plan, x, Window(lines, whole_line, window.channels)).reshape((height, width, window.channels))


def _readable(plan: Plan, conv: Convolution, image: Tensor) -> Tensor:
    """A depthwise product reads whole vectors of channels."""
    return staged(plan, image) if conv.is_depthwise else image


def _view(conv: Convolution, image: Tensor, rows: list[np.ndarray], taps: list[np.ndarray]) -> View:
    """A view of an image, from the positions and the kernel offsets along y and x."""
    pixel, line = image.channels, image.shape[1] * image.channels
    rows_at, taps_at = grid(rows[0] * line, rows[1] * pixel), grid(taps[0] * line, taps[1] * pixel)
    groups = 1 if conv.is_depthwise else conv.groups
    return View(image, rows_at, image.channels // groups, taps_at, groups, conv.is_depthwise)


def _patches(plan: Plan, conv: Convolution, x: Tensor) -> View:
    """φ(x) as a view. It is stored only where a padded copy of the image would be no smaller."""
    window, axes = conv.window, conv.window[:2]
    if any(axis.is_padded for axis in axes) and conv.positions * conv.taps <= window.y.reach * window.x.reach:
        rows = gather(plan, x, window).reshape((conv.positions, conv.taps, window.channels))
        return _view(conv, rows, [steps(conv.positions), steps(1)], [steps(1), steps(conv.taps)])
    positions, taps = [steps(a.out, a.stride) for a in axes], [steps(a.kernel, a.dilation) for a in axes]
    return _view(conv, _readable(plan, conv, with_padding(plan, x, window)), positions, taps)


def filters(conv: Convolution, w: Reference, taps: np.ndarray, transposed: bool) -> Weights:
    """The filters' chosen taps, as (in, out) matrices or their transposes."""
    inputs, outputs = conv.window.channels // conv.groups, conv.filters // conv.groups
    starts = taps * inputs * conv.filters
    if conv.is_depthwise:
        return Weights(w, starts, 1, conv.filters, conv.filters)
    depth, columns = (outputs, inputs) if transposed else (inputs, outputs)
    return Weights(w, starts, depth, columns, conv.filters, transposed, conv.groups, outputs)


def _pieces(plan: Plan, conv: Convolution, cut: Regions, source: Tensor, target: Tensor) -> list[Piece]:
    """One for each region of the product that makes the image `target` from the image `source`."""
    source, pieces = _readable(plan, conv, source), []
    for y, x in cut.pairs():
        a = _view(conv, source, [y.sources, x.sources], [y.shifts, x.shifts])
        c = View(target, grid(y.positions * target.shape[1], x.positions) * target.channels, target.channels)
        pieces.append(Piece(a, c, grid(y.taps * conv.window.x.kernel, x.taps)))
    return pieces


def _without_padding(plan: Plan, conv: Convolution, whole: Regions, source: Tensor, target: Tensor) -> Regions | None:
    tile = choose_tile(plan.dtype, plan.capacity * target.pixels, target.channels // conv.groups, conv.is_depthwise)
    return regions.without_padding(plan, whole, source.shape, tile, source.channels // conv.groups, target.channels)


def _forward_regions(plan: Plan, conv: Convolution, x: Tensor, y: Tensor) -> Regions | None:
    if not (conv.window.y.is_padded or conv.window.x.is_padded):
        return None
    whole = Regions(regions.forward_strips(conv.window.y), regions.forward_strips(conv.window.x))
    return _without_padding(plan, conv, whole, x, y)


def forward(plan: Plan, conv: Convolution, x: Tensor, w: Reference, y: Tensor, epilogue: Epilogue) -> None:
    """y = epilogue(φ(x)·F)"""
    weights = filters(conv, w, steps(conv.taps), transposed=False)
    if cut := _forward_regions(plan, conv, x, y):
        products.product(plan, _pieces(plan, conv, cut, x, y), weights, epilogue, cut.samples)
    else:
        products.product(plan, [Piece(_patches(plan, conv, x), View.of(y))], weights, epilogue)


def weight_gradient(plan: Plan, conv: Convolution, x: Tensor, delta: Tensor, out: Reference) -> None:
    """∂F = φ(x)ᵀ·δ. Each region adds to all its taps' gradients, which only those of groups are small enough for."""
    cut = conv.groups > 1 and _forward_regions(plan, conv, x, delta)
    if cut and math.prod(len(strip.taps) for strip in cut.pairs()[0]) == conv.taps:
        weight_gradients.gradient_by_samples(plan, _pieces(plan, conv, cut, x, delta), out, cut.samples)
    else:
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
    products.product(plan, [Piece(grouped, View.of(rows))], transposed, NOTHING)
    if groups == 1:
        return rows
    # From (group, tap, channel) to (tap, group, channel): φ for a window one tap wide and as high as the groups.
    lines = Axis(conv.positions * groups, conv.positions, groups, groups)
    return gather(plan, rows, Window(lines, Axis(conv.taps, conv.taps), inputs))


def _gather_input_gradient(
    plan: Plan, conv: Convolution, delta: Tensor, w: Reference, dx: Tensor, epilogue: Epilogue
) -> None:
    """∂x as convolutions of δ, one for each phase of the stride, so that nothing is scattered."""
    whole = Regions(regions.backward_strips(conv.window.y), regions.backward_strips(conv.window.x))
    if not (cut := _without_padding(plan, conv, whole, delta, dx)):
        y, x = regions.cover(whole.y, delta.shape[0]), regions.cover(whole.x, delta.shape[1])
        delta = with_padding(plan, delta, Window(y, x, conv.filters))
        cut = Regions([strip.moved(y.before) for strip in whole.y], [strip.moved(x.before) for strip in whole.x])
    pieces = _pieces(plan, conv, cut, delta, dx)
    weights = filters(conv, w, steps(conv.taps), transposed=True)
    if len(pieces) == 1 and len(pieces[0].a.taps) == conv.taps:
        pieces = [pieces[0]._replace(taps=None)]
    products.product(plan, pieces, weights, epilogue, cut.samples)
