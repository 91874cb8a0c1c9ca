"""NumPy's functions on symbolic tensors, each as ops. Axes are NumPy's here, and so count the batch axis."""

import itertools
import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from fastbp.graph.ops.elementwise import MIXES_SAMPLES, SIGNATURES, Apply
from fastbp.graph.ops.linear import MatMul
from fastbp.graph.ops.shapes import Concatenate, Pad, Reduce, Slice, TakeAlong, Transpose, View
from fastbp.graph.symbolic import OPEN, Symbolic, emit, real, symbolic
from fastbp.graph.values import Kind, product
from fastbp.support.checks import one_of, whole_number

MOST_MULTIPLIED = 8  # the largest whole exponent that is worked out by products
ALL = slice(None)


def _own_axes(x: Symbolic, axes: Any) -> tuple[int, ...]:
    """As ops count them. None is all."""
    found = normalize_axis_tuple(range(x.ndim) if axes is None else axes, x.ndim)
    if x.value.is_batch and 0 in found:
        raise ValueError(f"{MIXES_SAMPLES}, which lie along axis 0: name the other axes")
    return tuple(axis - x.value.is_batch for axis in found)


def _aligned(operands: Sequence[Symbolic]) -> list[Symbolic]:
    """An array whose first axis of 1 meets the batch axis loses that."""
    rank = max((x.ndim for x in operands if x.value.is_batch), default=-1)
    return [x[0] if not x.value.is_batch and x.ndim == rank and x.shape[0] == 1 else x for x in operands]


def _mask(operand: Any) -> Symbolic:
    tensor = symbolic(operand)
    return tensor if tensor.value.kind is Kind.MASK else tensor != 0


def _apply(name: str, *operands: Any) -> Symbolic:
    kinds = SIGNATURES[name].operands
    if len(operands) != len(kinds):
        raise ValueError(f"it takes {len(kinds)} arguments")
    typed = [(_mask if kind is Kind.MASK else real)(x) for kind, x in zip(kinds, operands, strict=True)]
    return emit(Apply(name), *_aligned(typed))


def _add(*operands: Any) -> Symbolic:
    are_masks = all(isinstance(x, Symbolic) and x.value.kind is Kind.MASK for x in operands)
    return _apply("logical_or" if are_masks else "add", *operands)


def _bitwise(name: str, *operands: Any) -> Symbolic:
    if any(isinstance(x, Symbolic) and x.value.kind is not Kind.MASK for x in operands):
        raise ValueError("it takes the results of comparisons")
    return _apply(name, *operands)


def _power(base: Any, exponent: Any) -> Symbolic:
    constant = symbolic(exponent).value.constant
    number = None if constant is None or constant.shape else constant.item()
    if number == 0.5:
        return _apply("sqrt", base)
    if number and number % 1 == 0 and abs(number) <= MOST_MULTIPLIED:
        power = factor = real(base) if number > 0 else 1 / real(base)
        for _ in range(int(abs(number)) - 1):
            power = power * factor
        return power
    return _apply("power", base, exponent)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Symbolic:
    low = next(bound for bound in (a_min, min, -np.inf) if bound is not None)
    high = next(bound for bound in (a_max, max, np.inf) if bound is not None)
    return _apply("clip", x, low, high)


def _reduce(function: str, x: Symbolic, axis: Any = None, *, keepdims: bool = False) -> Symbolic:
    return emit(Reduce(function, tuple(sorted(_own_axes(x, axis))), bool(keepdims)), real(x))


def _variance(x: Symbolic, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Symbolic:
    variance = ((x - x.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims=keepdims)
    if not ddof:
        return variance
    count = math.prod(x.value.shape[own] or OPEN for own in _own_axes(x, axis))
    return variance * (count / whole_number(count - ddof, "the number of terms less ddof"))


def _logaddexp(a: Any, b: Any) -> Symbolic:
    """The larger is taken out, so that nothing overflows."""
    a, b = real(a), real(b)
    gap: Any = np.where(a == b, 0, a - b)  # of equal infinities too
    return np.maximum(a, b) + np.log1p(np.exp(-abs(gap)))


def _norm(x: Symbolic, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Symbolic:
    if ord is not None and (ord != 2 or len(_own_axes(x, axis)) != 1):
        raise ValueError("it takes only the Euclidean norm")
    return root((x * x).sum(axis, keepdims=keepdims))


def root(squares: Symbolic) -> Symbolic:
    """At 0 its gradient is 0, not NaN, as for PyTorch's norm and standard deviation."""
    is_zero = squares == 0
    return np.where(is_zero, 0, np.sqrt(np.where(is_zero, 1, squares)))  # type: ignore[return-value]


def _reshape(x: Symbolic, shape: Any) -> Symbolic:
    sizes = [None if size is OPEN else size for size in (shape if isinstance(shape, tuple | list) else [shape])]
    if x.value.is_batch:
        batch = sizes.pop(0) if sizes else 1
        sample_size = product(x.value.shape)
        if batch is not None and (batch != -1 or (sample_size and -1 not in sizes and product(sizes) != sample_size)):
            raise ValueError(f"{MIXES_SAMPLES}: the shape {shape} must start with t.shape[0] or -1, and keep that axis")
    if sizes.count(None) > 1 or (None in sizes and -1 in sizes):
        raise ValueError(f"only one size of a sample may be left open, got {shape}")
    return emit(View(tuple(-1 if size is None else operator.index(size) for size in sizes)), x)


def _transpose(x: Symbolic, axes: Any = None) -> Symbolic:
    order = normalize_axis_tuple(range(x.ndim)[::-1] if axes is None else axes, x.ndim)
    if x.value.is_batch and order[:1] != (0,):
        raise ValueError(f"{MIXES_SAMPLES}: axis 0 must stay first")
    return emit(Transpose(_own_axes(x, order[x.value.is_batch :])), x)


def _like_transpose(function: Callable[..., np.ndarray], x: Symbolic, *arguments: Any, **options: Any) -> Symbolic:
    """NumPy tells the order, on an array whose sizes are the numbers of its axes."""
    return _transpose(x, function(np.empty(range(x.ndim)), *arguments, **options).shape)


def _index(x: Symbolic, key: Any) -> Symbolic:
    entries = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(entry, Symbolic) for entry in entries):
        raise ValueError("a tensor is no index: use np.take_along_axis, or np.where for a mask")
    if any(isinstance(entry, str) for entry in entries):
        raise ValueError("a tensor has no named columns: pass a dict of arrays in place of the table")
    spare = x.ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    ellipses = [place for place, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    if spare < 0 or len(ellipses) > 1:
        raise ValueError("there are too many indices")
    entries[ellipses[0] : ellipses[0] + 1] = [ALL] * spare
    if x.value.is_batch and not (isinstance(entries[0], slice) and entries[0] in (ALL, slice(0, None))):
        raise ValueError(f"{MIXES_SAMPLES}: the first index must be ':'")
    if lists := [place for place, entry in enumerate(entries) if np.ndim(entry)]:
        return _pick(x, entries, lists)
    return emit(Slice(tuple(map(_plain_entry, entries[x.value.is_batch :]))), x)


def _plain_entry(entry: Any) -> Any:
    if isinstance(entry, slice):
        return tuple(
            bound if bound is None else operator.index(bound) for bound in (entry.start, entry.stop, entry.step)
        )
    if isinstance(entry, bool | np.bool_):
        raise ValueError("True and False are no indices")
    return entry if entry is None else operator.index(entry)


def _pick(x: Symbolic, entries: list[Any], lists: list[int]) -> Symbolic:
    """For a key with a list of positions."""
    axis = lists[0]
    others = entries[:axis] + entries[axis + 1 :]
    if np.ndim(entries[axis]) > 1 or not all(entry is None or isinstance(entry, slice) for entry in others):
        raise ValueError("beside slices, a key may hold one flat list of positions")
    x = x[(*entries[:axis], ALL, *entries[axis + 1 :])]
    positions = np.asarray(entries[axis])
    if x.sizes[axis] is not None:
        positions = np.arange(x.shape[axis])[positions]
    elif positions.dtype.kind not in "iu":
        raise ValueError("positions must be whole numbers")
    return _take_along_axis(x, positions.reshape([-1 if other == axis else 1 for other in range(x.ndim)]), axis)


def _repeat(x: Symbolic, repeats: Any, axis: Any = None) -> Symbolic:
    (axis,) = (own + x.value.is_batch for own in _own_axes(x, axis if axis is None else operator.index(axis)))
    return _along(x, axis, np.repeat(np.arange(operator.index(x.shape[axis])), repeats))


def _along(x: Symbolic, axis: int, entry: Any) -> Symbolic:
    return x[(*[ALL] * axis, entry)]


def _expand_dims(x: Symbolic, axis: Any) -> Symbolic:
    rank = x.ndim + np.size(axis)
    new_axes = normalize_axis_tuple(axis, rank)
    return _index(x, tuple(None if each in new_axes else ALL for each in range(rank)))


def _squeeze(x: Symbolic, axis: Any = None) -> Symbolic:
    axes = (
        [each for each, size in enumerate(x.shape) if size == 1] if axis is None else normalize_axis_tuple(axis, x.ndim)
    )
    if any(x.shape[each] != 1 for each in axes):
        raise ValueError("only an axis of size 1 can go")
    return _index(x, tuple(0 if each in axes else ALL for each in range(x.ndim)))


def _flip(x: Symbolic, axis: Any = None) -> Symbolic:
    axes = [own + x.value.is_batch for own in _own_axes(x, axis)]
    return _index(x, tuple(slice(None, None, -1) if each in axes else ALL for each in range(x.ndim)))


def _concatenate(arrays: Sequence[Any], axis: int = 0) -> Symbolic:
    tensors = [*map(symbolic, arrays)]
    if len({tensor.value.kind for tensor in tensors}) > 1:
        tensors = [*map(real, tensors)]
    return emit(Concatenate(*_own_axes(tensors[0], operator.index(axis))), *tensors)


def _stack(arrays: Sequence[Any], axis: int = 0) -> Symbolic:
    return _concatenate([_expand_dims(symbolic(array), axis) for array in arrays], axis)


def _split(x: Symbolic, indices_or_sections: Any, axis: int = 0) -> list[Symbolic]:
    axis = _own_axes(x, operator.index(axis))[0] + x.value.is_batch
    cuts = indices_or_sections
    if not np.ndim(cuts):
        size, count = x.sizes[axis], whole_number(cuts, "the number of sections")
        if size is None or size % count:
            raise ValueError(f"an axis of size {size} does not split into {count} equal sections")
        cuts = range(size // count, size, size // count)
    return [_along(x, axis, slice(start, stop)) for start, stop in itertools.pairwise([0, *cuts, None])]


def _pad(x: Symbolic, pad_width: Any, mode: str = "constant", constant_values: Any = 0) -> Symbolic:
    one_of(mode, "mode", ("constant", "edge", "reflect", "symmetric", "wrap"))
    widths = [tuple(whole_number(n, "a width", 0) for n in pair) for pair in np.broadcast_to(pad_width, (x.ndim, 2))]
    if x.value.is_batch and any(widths[0]):
        raise ValueError(f"{MIXES_SAMPLES}: give widths for each axis, with (0, 0) for the first")
    if mode == "constant":
        return emit(Pad(tuple(widths[x.value.is_batch :])), real(x), constant_values)  # type: ignore[arg-type]
    for axis, (before, after) in enumerate(widths):
        if before or after:
            x = _pad_from_within(x, axis, before, after, mode)
    return x


def _pad_from_within(x: Symbolic, axis: int, before: int, after: int, mode: str) -> Symbolic:
    size = x.sizes[axis]
    if size is None:  # NumPy's positions along a long enough axis, those near its end counted from there
        reach = max(before, after) + 1
        positions = np.pad(np.r_[:reach, -reach:0], (before, after), mode)  # type: ignore[call-overload]
    else:
        positions = np.pad(np.arange(size), (before, after), mode)  # type: ignore[call-overload]
    margins = [
        [_along(x, axis, margin)] if len(margin) else []
        for margin in (positions[:before], positions[len(positions) - after :])
    ]
    return _concatenate([*margins[0], x, *margins[1]], axis)


def _take_along_axis(arr: Any, indices: Any, axis: int = -1) -> Symbolic:
    x, positions = real(arr), symbolic(indices)
    if x.ndim != positions.ndim:
        raise ValueError("the indices must have as many axes as the array: add one with None, as in t[:, None]")
    axis = normalize_axis_index(axis, x.ndim)
    (own_axis,) = _own_axes(positions if positions.value.is_batch else x, axis)
    return emit(TakeAlong(own_axis), *_aligned([x, positions]))


def _matmul(a: Any, b: Any) -> Symbolic:
    a, b = real(a), real(b)
    if a.value.is_batch and not b.value.is_batch and a.ndim > 1 and b.ndim:
        return emit(MatMul(), a, b[:, None])[..., 0] if b.ndim == 1 else emit(MatMul(), a, b)
    if b.value.is_batch and not a.value.is_batch and b.ndim > 2 and a.ndim:
        product = _matmul(b.swapaxes(-1, -2), a.T)
        return product if a.ndim == 1 else product.swapaxes(-1, -2)
    if a.value.is_batch != b.value.is_batch:
        raise ValueError(MIXES_SAMPLES)
    raise ValueError(
        "one side must be a batch, and the other a constant or a Parameter. Write x @ A @ B, or a sum of products"
    )


def _dot(a: Any, b: Any) -> Symbolic:
    if symbolic(b).ndim > 2:
        raise ValueError("its second operand may have one or two axes: write a @ b")
    return _matmul(a, b)


def _full_like(x: Symbolic, fill_value: float) -> Symbolic:
    return _apply("where", x, fill_value, fill_value)


Symbolic.numpy_functions.update(
    {
        **{getattr(np, name): partial(_apply, name) for name in SIGNATURES if name not in ("epsilon", "real")},
        np.add: _add,
        np.bitwise_and: partial(_bitwise, "logical_and"),
        np.bitwise_or: partial(_bitwise, "logical_or"),
        np.bitwise_xor: partial(_bitwise, "logical_xor"),
        np.invert: partial(_bitwise, "logical_not"),
        np.clip: _clip,
        np.positive: real,
        np.power: _power,
        np.square: partial(_power, exponent=2),
        np.zeros_like: partial(_full_like, fill_value=0),
        np.ones_like: partial(_full_like, fill_value=1),
        np.full_like: _full_like,
        np.isnan: lambda x: x != x,
        np.logaddexp: _logaddexp,
        np.sum: partial(_reduce, "sum"),
        np.mean: partial(_reduce, "mean"),
        **dict.fromkeys((np.max, np.amax), partial(_reduce, "max")),
        **dict.fromkeys((np.min, np.amin), lambda x, *axis, **options: -_reduce("max", -x, *axis, **options)),
        np.var: _variance,
        np.std: lambda *arguments, **options: root(_variance(*arguments, **options)),
        np.linalg.norm: _norm,
        np.shape: operator.attrgetter("shape"),
        np.ndim: operator.attrgetter("ndim"),
        np.reshape: _reshape,
        np.transpose: _transpose,
        np.swapaxes: partial(_like_transpose, np.swapaxes),
        np.moveaxis: partial(_like_transpose, np.moveaxis),
        "indexing": _index,
        np.expand_dims: _expand_dims,
        np.squeeze: _squeeze,
        np.flip: _flip,
        np.concatenate: _concatenate,
        np.hstack: lambda arrays: _concatenate(arrays, min(1, symbolic(arrays[0]).ndim - 1)),
        np.repeat: _repeat,
        np.stack: _stack,
        np.split: _split,
        np.pad: _pad,
        np.take_along_axis: _take_along_axis,
        np.matmul: _matmul,
        np.dot: _dot,
    }
)
