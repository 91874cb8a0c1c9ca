"""Views, and the operators that only move elements."""

import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp.graph.ops.shapes import Concatenate, Pad, Slice
from fastbp.graph.symbolic import emit, real
from fastbp.model.parameter import stop_gradient
from fastbp.torch.held import Held, combine, largest, replaced, require
from fastbp.torch.rules.table import READER, RULES, rule

WHOLE = (None, None, None)


@rule("view", "_unsafe_view", "squeeze", "unsqueeze")
def reshape(x: Held, *_: Any) -> Held:
    reader = READER.get()
    require(reader.result.dtype == reader.arguments[0].dtype, "it takes the bits as another type")
    return x.reshaped(reader.result.shape)


@rule("alias", "clone")
def same(x: Held, **_: Any) -> Held:
    return x


@rule("detach")
def detach(x: Held) -> Held:
    require(READER.get().keeps_layers, "only PyTorch can tell what a write to its result would mean")
    return combine(stop_gradient, x)


@rule("_to_copy")
def convert(x: Held, **_: Any) -> Held:
    return combine(real, x) if READER.get().result.is_floating_point() else x


@rule("as_strided")
def as_strided(x: Held, *_: Any) -> Held:
    """Adaptive pooling relabels the strides of single cells."""
    old, new = READER.get().arguments[0], READER.get().result
    places = [[t.shape, t.storage_offset(), *(t.stride(d) for d in range(t.ndim) if t.size(d) > 1)] for t in (old, new)]
    require(places[0] == places[1], "it depends on the order in memory")
    return x


@rule("expand")
def expand(x: Held, *_: Any, **__: Any) -> Held:
    return x.expanded(READER.get().result.shape)


@rule("transpose", "t")
def transpose(x: Held, first: int = 0, second: int = -1) -> Held:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return x.permuted(dims)


RULES["permute"] = Held.permuted


def _sliced(x: Held, dim: int, key: tuple[Any, Any, Any]) -> Held:
    x = x.whole()
    dims = x.axes(x.dim(dim))
    return x.holding(emit(Slice(tuple(key if each == dim else WHOLE for each in dims)), x.arranged(dims)), dims)


@rule("slice")
def part(x: Held, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1) -> Held:
    span = range(x.shape[dim])[start:end:step]
    return x if len(span) == x.shape[dim] else _sliced(x, x.dim(dim), (span.start, span.stop, span.step))


@rule("select")
def select(x: Held, dim: int, index: int) -> Held:
    dim, index = dim % x.ndim, index % x.shape[dim]
    return part(x, dim, index, index + 1).reshaped(x.shape[:dim] + x.shape[dim + 1 :])


@rule("unbind")
def unbind(x: Held, dim: int = 0) -> list[Held]:
    return [select(x, dim, index) for index in range(x.shape[dim])]


@rule("split", "split_with_sizes")
def split(x: Held, _: Any, dim: int = 0) -> list[Held]:
    bounds = itertools.accumulate((piece.shape[dim] for piece in READER.get().result), initial=0)
    return [part(x, dim, *pair) for pair in itertools.pairwise(bounds)]


@rule("flip")
def flip(x: Held, dims: Sequence[int]) -> Held:
    for dim in dims:
        x = _sliced(x, x.dim(dim), (None, None, -1))
    return x


@rule("cat")
def concatenate(pieces: Sequence[Held], dim: int = 0) -> Held:
    if len(pieces) == 1:
        return pieces[0]
    leader = largest(pieces).whole()
    dims = leader.axes(dim := leader.dim(dim))
    arrays = [piece.as_batch_like(leader).whole().arranged(dims) for piece in pieces]
    if READER.get().result.is_floating_point():
        arrays = [*map(real, arrays)]
    return leader.holding(emit(Concatenate(dims.index(dim)), *arrays), dims)


def _with_new_dim(x: Held, dim: int) -> Held:
    dim %= x.ndim + 1
    return x.reshaped((*x.shape[:dim], 1, *x.shape[dim:]))


@rule("stack")
def stack(pieces: Sequence[Held], dim: int = 0) -> Held:
    return concatenate([_with_new_dim(piece, dim) for piece in pieces], dim)


@rule("roll")
def roll(x: Held, shifts: Sequence[int], dims: Sequence[int] = ()) -> Held:
    for shift, dim in zip(shifts, dims, strict=True):
        if cut := -shift % x.shape[dim]:
            x = concatenate([part(x, dim, cut), part(x, dim, 0, cut)], dim)
    return x


@rule("repeat")
def repeat(x: Held, counts: Sequence[int]) -> Held:
    x = x.expanded((1,) * (len(counts) - x.ndim) + x.shape)
    for dim, count in enumerate(counts):
        shape = replaced(x.shape, dim, count * x.shape[dim])
        if count > 1 and x.shape[dim] > 1:
            x = _with_new_dim(x, x.dim(dim))
            x = x.expanded(replaced(x.shape, dim, count)).reshaped(shape)
        x = x.expanded(shape)
    return x


@rule("copy", "fill", "zero")
def replace_all(old: Held, new: Any = 0, non_blocking: bool = False) -> Held:
    """The old values get a gradient of zeros, which to an optimizer is not the same as none."""
    return combine(np.where, False, old, new)


@rule("slice_scatter")
def overwrite(x: Held, new: Held, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Held:
    require(step == 1, "it writes to a slice with a step")
    span = range(x.shape[dim])[start:end]
    before = [part(x, dim, 0, span.start)] if span.start else []
    after = [part(x, dim, span.stop)] if span.stop < x.shape[dim] else []
    return concatenate([*before, new, *after], dim) if before or after else replace_all(x, new)


@rule("select_scatter")
def overwrite_one(x: Held, new: Held, dim: int, index: int) -> Held:
    index %= x.shape[dim]
    return overwrite(x, _with_new_dim(new, dim), dim, index, index + 1)


def widths_by_dim(pad: Sequence[int], rank: int) -> list[tuple[int, int]]:
    """PyTorch lists them from the last dim backwards."""
    pairs = list(itertools.batched(pad, 2, strict=True))[::-1]
    return [(0, 0)] * (rank - len(pairs)) + pairs


@rule("constant_pad_nd")
def pad_with_constant(x: Held, pad: Sequence[int], value: float = 0) -> Held:
    widths = {}
    for dim, (before, after) in enumerate(widths_by_dim(pad, x.ndim)):
        require(x.shape[dim] + min(before, 0) + min(after, 0) > 0, "it crops everything away")
        x = part(x, dim, max(-before, 0), x.shape[dim] + min(after, 0)).whole()
        if max(before, after) > 0:
            widths[x.dim(dim)] = max(before, 0), max(after, 0)
    if not widths:
        return x
    dims = x.axes(*widths)
    return x.holding(emit(Pad(tuple(widths.get(dim, (0, 0)) for dim in dims)), x.arranged(dims), value), dims)


def _regrouped(x: Held, inner: Sequence[int], order: Sequence[int], replaces: int) -> Held:
    """Splits the last dims into the sizes `inner`, puts those in this order, and joins them to the result's."""
    outer = x.shape[:-replaces]
    moved = x.reshaped((*outer, *inner)).permuted([*range(len(outer)), *(len(outer) + dim for dim in order)])
    return moved.reshaped(READER.get().result.shape)


@rule("pixel_shuffle")
def pixel_shuffle(x: Held, factor: int) -> Held:
    channels, height, width = x.shape[-3:]
    return _regrouped(x, (channels // factor**2, factor, factor, height, width), (0, 3, 1, 4, 2), replaces=3)


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Held, factor: int) -> Held:
    channels, height, width = x.shape[-3:]
    return _regrouped(x, (channels, height // factor, factor, width // factor, factor), (0, 2, 4, 1, 3), replaces=3)


@rule("channel_shuffle")
def channel_shuffle(x: Held, groups: int) -> Held:
    return _regrouped(x, (groups, x.shape[1] // groups, math.prod(x.shape[2:])), (1, 0, 2), replaces=x.ndim - 1)


def filled(number: float, like: Any = None, *_: Any, **__: Any) -> Held:
    """If it is made `like` a batch, and is as long, it is a batch too."""
    new = Held.filled(READER.get().result.shape, number)
    is_batch = isinstance(like, Held) and like.batch_dim == 0 and like.shape[:1] == new.shape[:1] and like.sizes[0] == 1
    return new.as_batch_like(like) if is_batch else new


rule("empty", "empty_like", "new_empty", "zeros", "zeros_like", "new_zeros")(partial(filled, 0))
rule("ones", "ones_like", "new_ones")(partial(filled, 1))
rule("full", "full_like", "new_full", "scalar_tensor")(lambda *arguments, **_: filled(arguments[-1], arguments[0]))
