"""Reads one node of a TorchDynamo graph as a fastbp layer. Each rule has the signature of PyTorch's function."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols

import fastbp as fb
from fastbp.layers.base import Layer
from fastbp.torch.nodes import example, module_of, name_of

CHANNELS_FIRST, CHANNELS_LAST = "channels first", "channels last"  # how an operation takes the axes of a sample


class Unsupported(Exception):
    """The message says why."""


class _RunningBatchNorm(fb.BatchNorm):
    """A batch norm in evaluation mode, whose scale and shift may still learn."""

    uses_batch = False


@dataclass
class Operation:
    inputs: list[Node]
    layer: Layer | Callable[..., Layer] | None  # with several inputs, a function of the branches; None does nothing
    channels: str | None = None  # None if any layout will do
    tensors: dict[str, Node | None] = field(default_factory=dict)
    is_view: bool = False  # PyTorch may give back its input's memory
    if_last: Layer | None = None  # takes the place of `layer` where the channels are last

    @property
    def statistics(self) -> list[Node]:
        return [node for name, node in self.tensors.items() if node and name.startswith("running")]


def require(condition: Any, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def _fixed(sizes: Sequence[Any]) -> tuple[int, ...]:
    require(all(isinstance(size, int) for size in sizes), "its settings depend on a size that varies")
    return tuple(sizes)


def _sizes(value: Any) -> Any:
    if not isinstance(value, tuple | list):
        return value
    return value[0] if len(value) == 1 else tuple(value)


def _all_sizes(**settings: Any) -> dict[str, Any]:
    return {name: _sizes(value) for name, value in settings.items()}


def _spatial(x: Node, axes: int) -> None:
    require(example(x).ndim == axes + 2, "its input has no batch axis")


def _linear(input: Node, weight: Node, bias: Node | None = None) -> Operation:
    shape = example(weight).shape
    require(len(shape) == 2 and (bias is None or example(bias).shape == shape[:1]), "it broadcasts")
    return Operation([input], fb.Dense(shape[0], bias is not None), CHANNELS_LAST, {"weight": weight, "bias": bias})


def _convolution(
    input: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
) -> Operation:
    filters, _, *kernel = example(weight).shape
    _spatial(input, len(kernel))
    kind = fb.Conv1d if len(kernel) == 1 else fb.Conv2d
    sizes = _all_sizes(stride=stride, padding=padding, dilation=dilation)
    layer = kind(filters, _sizes(kernel), **sizes, groups=groups, bias=bias is not None)
    return Operation([input], layer, CHANNELS_FIRST, {"weight": weight, "bias": bias})


def _transposed_convolution(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Operation:
    _, filters, *kernel = example(weight).shape
    _spatial(input, 2)
    sizes = _all_sizes(stride=stride, padding=padding, dilation=dilation, output_padding=output_padding)
    layer = fb.ConvTranspose2d(filters * groups, _sizes(kernel), **sizes, groups=groups, bias=bias is not None)
    return Operation([input], layer, CHANNELS_FIRST, {"weight": weight, "bias": bias})


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Operation:
    require(running_mean is not None, "it keeps no running statistics")
    require(all(example(t).is_contiguous() for t in (running_mean, running_var)), "its statistics are strided")
    require((weight is None) == (bias is None), "it has a weight but no bias")
    kind = fb.BatchNorm if training else _RunningBatchNorm
    layer = kind.from_settings({"eps": eps, "momentum": momentum, "affine": weight is not None})
    tensors = {"weight": weight, "bias": bias, "running_mean": running_mean, "running_var": running_var}
    return Operation([input], layer, CHANNELS_FIRST, tensors)


def _layer_norm(
    input: Node, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Operation:
    require(len(normalized_shape) == 1 and (weight is None) == (bias is None), "it spans several axes, or has no bias")
    layer = fb.LayerNorm.from_settings({"eps": eps, "elementwise_affine": weight is not None})
    return Operation([input], layer, CHANNELS_LAST, {"weight": weight, "bias": bias})


def _max_pool(kind: type[fb.MaxPool2d]) -> Callable[..., Operation]:
    def rule(
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Operation:
        _spatial(input, kind.axes)
        layer = kind(_sizes(kernel_size), _sizes(stride) or None, _sizes(padding), _sizes(dilation), ceil_mode)
        return Operation([input], layer, CHANNELS_FIRST)

    return rule


def _average_pool(kind: type[fb.AvgPool2d]) -> Callable[..., Operation]:
    def rule(
        input: Node,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: Any = None,
    ) -> Operation:
        _spatial(input, kind.axes)
        require(divisor_override is None, "it overrides the divisor")
        layer = kind(_sizes(kernel_size), _sizes(stride) or None, _sizes(padding), ceil_mode, count_include_pad)
        return Operation([input], layer, CHANNELS_FIRST)

    return rule


def _adaptive_pool(kind: type[fb.AvgPool2d]) -> Callable[..., Operation]:
    def rule(input: Node, output_size: Any) -> Operation:
        _spatial(input, kind.axes)
        sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * kind.axes
        pairs = [(size, out or size) for size, out in zip(_fixed(example(input).shape[2:]), sizes, strict=True)]
        require(not any(size % out for size, out in pairs), "its windows differ in size")
        return Operation([input], kind(tuple(size // out for size, out in pairs)), CHANNELS_FIRST)

    return rule


def _mean(input: Node, dim: Any = None, keepdim: bool = False) -> Operation:
    rank = example(input).ndim
    axes = [] if dim is None else sorted(axis % rank for axis in (dim if isinstance(dim, tuple | list) else [dim]))
    require(rank > 2 and axes in (list(range(2, rank)), list(range(1, rank - 1))), "it is not over all positions")
    if keepdim:
        require(axes[0] == 2 and rank < 5, "it keeps its axes")
        return _adaptive_pool(fb.AvgPool1d if rank == 3 else fb.AvgPool2d)(input, 1)
    return Operation([input], fb.GlobalAvgPool(), CHANNELS_FIRST if axes[0] == 2 else CHANNELS_LAST)


def _interpolate(
    input: Node,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: Any = None,
    recompute_scale_factor: Any = None,
    antialias: bool = False,
) -> Operation:
    old, wanted = example(input).shape[2:], size if scale_factor is None else scale_factor
    each = wanted if isinstance(wanted, tuple | list) else [wanted] * len(old)
    factors = each if size is None else [new / before for new, before in zip(each, _fixed(old), strict=True)]
    require(len(old) in (1, 2) and not (align_corners or antialias), "it aligns corners, or smooths")
    require(not any(factor % 1 for factor in factors), "its factors are not whole")
    return Operation([input], fb.Upsample(tuple(map(int, factors)), mode), CHANNELS_FIRST)


def _softmax(input: Node, dim: Any = None, _stacklevel: int = 3, dtype: Any = None) -> Operation:
    rank = example(input).ndim
    require(dim is not None and dim % rank in (1, rank - 1), "it is not along the channels")
    return Operation([input], fb.Softmax(), CHANNELS_FIRST if dim % rank == 1 else CHANNELS_LAST)


def _dropout(input: Node, p: float = 0.5, training: bool = True, inplace: bool = False) -> Operation:
    return Operation([input], fb.Dropout(p) if training else None, is_view=not (training and p))


def _add(input: Any, other: Any) -> Operation:
    shapes = [getattr(example(operand), "shape", None) for operand in (input, other)]
    require(None not in shapes and str(shapes[0]) == str(shapes[1]), "it broadcasts")
    return Operation([input, other], fb.Residual)


def _concatenate(tensors: list[Node], dim: int = 0) -> Operation:
    rank = example(tensors[0]).ndim
    require(len(tensors) > 1 and dim % rank in (1, rank - 1), "it is not along the channels")
    return Operation(list(tensors), fb.Concat, CHANNELS_FIRST if dim % rank == 1 else CHANNELS_LAST)


def _activation(kind: type[Layer], settings: int = 0) -> Callable[..., Operation]:
    def rule(input: Node, *arguments: Any, inplace: bool = False, **options: Any) -> Operation:
        is_only_inplace = [*map(type, arguments[settings:])] in ([], [bool])
        require(is_only_inplace, "it scales its input or its output")
        return Operation([input], kind(*arguments[:settings], **options))

    return rule


RULES: dict[str, Callable[..., Operation]] = {
    **dict.fromkeys(("conv1d", "conv2d"), _convolution),
    **dict.fromkeys(("add", "iadd"), _add),
    **dict.fromkeys(("cat", "concat", "concatenate"), _concatenate),
    **{f"max_pool{kind.axes}d": _max_pool(kind) for kind in (fb.MaxPool1d, fb.MaxPool2d)},
    **{f"avg_pool{kind.axes}d": _average_pool(kind) for kind in (fb.AvgPool1d, fb.AvgPool2d)},
    **{f"adaptive_avg_pool{kind.axes}d": _adaptive_pool(kind) for kind in (fb.AvgPool1d, fb.AvgPool2d)},
    **{kind.__name__.lower(): _activation(kind) for kind in (fb.ReLU, fb.Sigmoid, fb.Tanh, fb.SiLU, fb.GELU)},
    "leaky_relu": _activation(fb.LeakyReLU, 1),
    "elu": _activation(fb.ELU, 1),
    "softplus": _activation(fb.Softplus, 2),
    "linear": _linear,
    "conv_transpose2d": _transposed_convolution,
    "batch_norm": _batch_norm,
    "layer_norm": _layer_norm,
    "mean": _mean,
    "interpolate": _interpolate,
    "softmax": _softmax,
    "dropout": _dropout,
}
RESHAPES = ("flatten", "view", "reshape", "unflatten", "squeeze", "unsqueeze")


def _reshape(node: Node) -> Operation:
    before, after = example(node.args[0]).shape, example(node).shape
    require(len(after) > 1 and str(before[0]) == str(after[0]), "it changes the batch axis")
    sample = (-1,) if len(after) == 2 else _fixed(after[1:])
    layer = fb.Reshape((*sample[1:], sample[0]), channels_first=True)
    return Operation([node.args[0]], layer, is_view=True, if_last=fb.Reshape(sample))


def _check_tensor(tensor: Any, dtype: torch.dtype) -> None:
    is_plain = isinstance(tensor, FakeTensor) and not tensor.is_neg()  # or its memory may not hold its values
    require(is_plain and tensor.is_cpu and tensor.layout == torch.strided, "it is not on plain, dense CPU tensors")
    require(tensor.dtype == dtype and dtype in (torch.float32, torch.float64), "it is not all float32 or all float64")
    require(not has_free_unbacked_symbols(tensor), "a size depends on the data, and may be 0")


def read(node: Node) -> Operation:
    """Raises Unsupported unless fastbp computes just what PyTorch would."""
    name, output = name_of(node).removesuffix("_"), example(node)
    is_pytorchs = module_of(node).startswith(("torch", "_operator"))
    is_raw_operator = hasattr(node.target, "_schema") or hasattr(node.target, "overloads")  # with other signatures
    require(is_pytorchs and not is_raw_operator and (name in RULES or name in RESHAPES), "fastbp has no such layer")
    _check_tensor(output, getattr(output, "dtype", None))
    require(output.ndim > 1, "it has no batch of samples")
    try:
        operation = _reshape(node) if name in RESHAPES else RULES[name](*node.args, **node.kwargs)
    except (TypeError, ValueError) as error:
        raise Unsupported(f"of its arguments: {error}") from None
    operation.tensors = {key: tensor for key, tensor in operation.tensors.items() if tensor is not None}
    for tensor in map(example, [*operation.inputs, *operation.tensors.values()]):
        _check_tensor(tensor, output.dtype)
        require(tensor.ndim and "0" not in map(str, tensor.shape), "a tensor is empty, or a single number")
    for tensor in map(example, operation.inputs):
        require(tensor.ndim > 1, "it has no batch of samples")
    return operation
