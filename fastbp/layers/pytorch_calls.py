"""Refuses a layer that is written as in PyTorch, and says how to write it.

PyTorch's layers start with the size of their input, which fastbp infers. So `Conv2d(3, 16, 3)` or `BatchNorm(64)`
would build some other layer than the one that was meant.
"""

import dataclasses
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

from fastbp.support.checks import is_bool
from fastbp.support.components import Component

_SLIDING = "kernel_size", "stride", "padding"
_CHANNELS = "in_channels", "out_channels"
_CONVOLUTION = *_CHANNELS, *_SLIDING, "dilation", "groups", "bias", "padding_mode"
_TRANSPOSED = *_CHANNELS, *_SLIDING, "output_padding", "groups", "bias", "dilation", "padding_mode"

# The parameters of each layer's counterpart in PyTorch, in order.
SIGNATURES = {
    "Dense": ("in_features", "out_features", "bias"),
    **dict.fromkeys(("Conv1d", "Conv2d", "Conv3d"), _CONVOLUTION),
    **dict.fromkeys(("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"), _TRANSPOSED),
    "BatchNorm": ("num_features", "eps", "momentum", "affine", "track_running_stats"),
    "LayerNorm": ("normalized_shape", "eps", "elementwise_affine", "bias"),
    "GroupNorm": ("num_groups", "num_channels", "eps", "affine"),
    "InstanceNorm": ("num_features", "eps", "momentum", "affine", "track_running_stats"),
    "RMSNorm": ("normalized_shape", "eps", "elementwise_affine"),
    **dict.fromkeys(("ReLU", "ReLU6", "SiLU", "SELU", "Mish", "Hardswish", "Hardsigmoid"), ("inplace",)),
    "Hardtanh": ("min_val", "max_val", "inplace"),
    "LeakyReLU": ("negative_slope", "inplace"),
    "ELU": ("alpha", "inplace"),
    **dict.fromkeys(("Dropout", "ChannelDropout"), ("p", "inplace")),
    **dict.fromkeys(("Softmax", "LogSoftmax"), ("dim",)),
    "Flatten": ("start_dim", "end_dim"),
}
RENAMED = {"out_features": "units", "out_channels": "filters"}
INPUT_SIZES = "in_features", "in_channels", "num_features", "num_channels", "normalized_shape"
NOT_NEEDED = {
    **dict.fromkeys(INPUT_SIZES, "input sizes are inferred"),
    **dict.fromkeys(("start_dim", "end_dim"), "all the axes of a sample are flattened"),
    "inplace": "what runs in place is chosen for you",
    "dim": "it works along the last axis, which holds the channels",
}


def refuse_pytorch_call(kind: type[Component], arguments: Sequence[Any], keywords: dict[str, Any]) -> None:
    """Raises ValueError if `kind(*arguments, **keywords)` has arguments that only PyTorch's layer takes."""
    name = kind.__name__
    if name not in SIGNATURES or not _is_pytorchs(kind, arguments, keywords):
        return
    given = dict(zip(SIGNATURES[name], arguments, strict=False)) | keywords
    sentences = [f"{_spell(name, arguments, keywords)} is not how fastbp takes this layer"]
    if translation := _translate(kind, given):
        sentences.append(translation)
    # A convolution's own settings, given by position, look just like PyTorch's.
    by_position = dict(zip(_setting_names(kind), arguments, strict=False))
    if "stride" in by_position and (call := _valid_call(kind, by_position | keywords)):
        sentences.append(f"If the third argument is the stride, give it and what follows by keyword: {call}")
    if len(sentences) == 1:
        sentences.append(f"Its settings are {', '.join(_setting_names(kind))}, and input sizes are inferred")
    raise ValueError(". ".join(sentences))


def _setting_names(kind: Any) -> list[str]:
    """In the order of the signature."""
    return [field.name for field in sorted(dataclasses.fields(kind), key=lambda field: field.name == "init")][1:]


def _is_pytorchs(kind: Any, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
    positional = [field.name for field in dataclasses.fields(kind) if not field.kw_only]
    by_position = dict(zip(positional, arguments, strict=False))
    return (
        len(arguments) > len(positional)
        or not by_position.keys().isdisjoint(keywords)
        or any(key in NOT_NEEDED or key in RENAMED for key in keywords)
        or _is_size(by_position.get("bias"))
        or _is_size(by_position.get("eps"))
    )


def _is_size(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return True
    return isinstance(value, numbers.Integral) and not is_bool(value) and int(value) >= 1


def _translate(kind: type[Component], given: dict[str, Any]) -> str | None:
    """The advice for someone who gave PyTorch's layer these settings, if they make sense there."""
    settings = {RENAMED.get(key, key): value for key, value in given.items() if key not in NOT_NEEDED}
    unknown = [key for key in settings if key not in (*_setting_names(kind), "name")]
    call = _valid_call(kind, {key: value for key, value in settings.items() if key not in unknown})
    if not call:
        return None
    reasons = dict.fromkeys(NOT_NEEDED[key] for key in given if key in NOT_NEEDED) or ["input sizes are inferred"]
    advice = f"Unlike in PyTorch, {' and '.join(reasons)}: write {call}"
    if unknown:
        advice += f", which has no {' or '.join(unknown)}"
    if isinstance(shape := given.get("normalized_shape"), tuple | list) and len(shape) > 1:
        advice += f". It works along the last axis alone, so first join these {len(shape)} axes with a Reshape"
    return advice


def _valid_call(kind: Any, settings: dict[str, Any]) -> str | None:
    """The call that makes this layer, with the required settings by position; None if they are wrong."""
    try:
        kind.from_settings(settings)
    except TypeError, ValueError:
        return None
    required = [field.name for field in dataclasses.fields(kind) if field.default is dataclasses.MISSING]
    optional = {key: value for key, value in settings.items() if key not in required}
    return _spell(kind.__name__, [settings[key] for key in required], optional)


def _spell(name: str, arguments: Iterable[Any], keywords: dict[str, Any]) -> str:
    words = [*map(repr, arguments), *(f"{key}={value!r}" for key, value in keywords.items())]
    return f"{name}({', '.join(words)})"
