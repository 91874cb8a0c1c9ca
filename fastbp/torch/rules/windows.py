"""Pools, resizing, and padding from within."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp.graph.ops.windows import Extend
from fastbp.graph.symbolic import emit
from fastbp.layers import pooling
from fastbp.torch.held import Held, require
from fastbp.torch.rules.products import sizes
from fastbp.torch.rules.shapes import widths_by_dim
from fastbp.torch.rules.table import READER, RULES, calling

type Setting = Sequence[int]


def _check_batch(x: Held, axes: int) -> None:
    require(x.ndim == axes + 2, "its input has no batch axis")


def _pool(kind: str, axes: int, x: Held, settings: Sequence[Setting], *flags: bool) -> Held:
    """The settings start with the kernel, the stride and the padding."""
    _check_batch(x, axes)
    kernel, stride, *others = settings
    each = [tuple(setting) * (axes // len(setting)) for setting in (kernel, stride or kernel, *others)]
    if (axes, x.shape[2], each[0][0], each[2][0]) == (2, 1, 1, 0):  # PyTorch's way to pool a signal
        signal = _pool(kind, 1, x.reshaped(x.shape[:2] + x.shape[3:]), [setting[1:] for setting in each], *flags)
        return signal.reshaped((*x.shape[:3], signal.shape[-1]))
    layer = getattr(pooling, f"{kind}Pool{axes}d")(*(sizes(setting, axes) for setting in each), *flags)
    return x.on_images(calling(layer))


def max_pool(
    axes: int,
    x: Held,
    kernel: Setting,
    stride: Setting = (),
    padding: Setting = (0,),
    dilation: Setting = (1,),
    ceil_mode: bool = False,
) -> Held:
    return _pool("Max", axes, x, (kernel, stride, padding, dilation), ceil_mode)


def average_pool(
    axes: int,
    x: Held,
    kernel: Setting,
    stride: Setting = (),
    padding: Setting = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Held:
    require(divisor_override is None, "it overrides the divisor")
    return _pool("Avg", axes, x, (kernel, stride, padding), ceil_mode, count_include_pad)


def adaptive_pool(kind: str, x: Held, output_size: Setting) -> Held:
    _check_batch(x, len(output_size))
    kernel, remainders = zip(*map(divmod, x.shape[2:], output_size, strict=True), strict=True)
    if not any(remainders):
        return _pool(kind, len(kernel), x, (kernel, (), (0,)))
    require(kind == "Avg", "its windows differ in size")
    return x.on_images(calling(pooling.AdaptiveAvgPool(tuple(output_size))))


def resize(mode: str, x: Held, output_size: Setting, align_corners: bool, *scales: float | None) -> Held:
    factors = [new / old for new, old in zip(output_size, x.shape[2:], strict=True)]
    # With a scale, PyTorch places the cells by that and not by the sizes.
    are_exact = (scale in (None, factor) for scale, factor in zip(scales, factors, strict=False))
    require(align_corners or all(are_exact), "its scale does not give a whole size")
    if not (align_corners or any(factor % 1 for factor in factors)):
        return x.on_images(calling(pooling.Upsample(sizes([*map(int, factors)], len(factors)), mode)))
    return x.on_images(calling(pooling.Resize(tuple(output_size), mode, align_corners)))


def resize_to_nearest(x: Held, output_size: Setting, *scales: float | None) -> Held:
    return resize("nearest", x, output_size, False, *scales)


def pad_from_within(mode: str, x: Held, pad: Setting) -> Held:
    _check_batch(x, len(pad) // 2)
    require(min(pad) >= 0, "it crops")
    widths = widths_by_dim(pad, x.ndim)[2:]
    if READER.get().keeps_layers:
        return x.on_images(lambda images: np.pad(images, [(0, 0), *widths, (0, 0)], mode))  # type: ignore[call-overload]
    return x.on_images(partial(emit, Extend(tuple(widths), mode)))


def _rules_for(axes: int, linear: str) -> dict[str, Any]:
    return {
        f"max_pool{axes}d_with_indices": partial(max_pool, axes),
        f"avg_pool{axes}d": partial(average_pool, axes),
        f"_adaptive_avg_pool{axes}d": partial(adaptive_pool, "Avg"),
        f"adaptive_max_pool{axes}d": partial(adaptive_pool, "Max"),
        f"upsample_nearest{axes}d": resize_to_nearest,
        f"upsample_{linear}{axes}d": partial(resize, linear),
        f"reflection_pad{axes}d": partial(pad_from_within, "reflect"),
        f"replication_pad{axes}d": partial(pad_from_within, "edge"),
    }


RULES.update(_rules_for(1, "linear") | _rules_for(2, "bilinear") | _rules_for(3, "trilinear"))
