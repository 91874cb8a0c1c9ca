"""A network as a PyTorch module."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

import fastbp as fb
from fastbp.layers.activations import BY_NAME
from fastbp.layers.base import Shape
from fastbp.layers.pooling import average_corrections
from fastbp.model import Node


class Residual(nn.Module):
    def __init__(self, body: nn.Module, shortcut: nn.Module) -> None:
        super().__init__()
        self.body, self.shortcut = body, shortcut

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class Concat(nn.Module):
    def __init__(self, *branches: nn.Module) -> None:
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class OnLastAxis(nn.Module):
    """Runs a module with the channels moved last."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x.movedim(1, -1)).movedim(-1, 1)


class Rescale(nn.Module):
    def __init__(self, scale: np.ndarray, offset: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale))
        self.register_buffer("offset", torch.tensor(offset))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.offset


def _in_order(*modules: nn.Module) -> nn.Module:
    return modules[0] if len(modules) == 1 else nn.Sequential(*modules)


def _pad(pairs: Sequence[tuple[int, int]], value: float = 0.0) -> nn.Module:
    return (nn.ConstantPad1d, nn.ConstantPad2d)[len(pairs) - 1]([size for pair in pairs[::-1] for size in pair], value)


def _convolution(layer: Any, shape: Shape) -> list[nn.Module]:
    sliding, pairs = layer.sliding, layer.geometry(shape).paddings()[-layer.axes :]
    options = {"stride": sliding.stride, "dilation": sliding.dilation, "groups": layer.groups, "bias": layer.bias}
    build = partial(getattr(nn, type(layer).__name__), shape[-1], layer.filters, sliding.kernel, **options)
    befores, extras = [before for before, _ in pairs], [before - after for before, after in pairs]
    if isinstance(layer, fb.ConvTranspose2d):
        if all(0 <= extra < stride for extra, stride in zip(extras, sliding.stride, strict=True)):
            return [build(padding=befores, output_padding=extras)]
        surplus = [max(0, -after) for _, after in pairs]  # cells that only the bias reaches
        return [build(output_padding=surplus), _pad([(-before, -max(after, 0)) for before, after in pairs])]
    if all(0 <= extra < stride for extra, stride in zip(extras, sliding.stride, strict=True)):
        return [build(padding=befores)]
    return [_pad(pairs), build()]


def _pool(layer: Any, shape: Shape) -> list[nn.Module]:
    kind, sliding = getattr(nn, type(layer).__name__), layer.sliding
    paddings = zip(sliding.padding or [(0, 1)] * layer.axes, sliding.kernel, strict=True)
    if all(before == after <= size // 2 for (before, after), size in paddings):
        return [kind(**{**layer.settings(), "padding": tuple(before for before, _ in sliding.padding)})]
    pairs = [(axis.before, axis.after) for axis in sliding.window(shape)[2 - layer.axes : 2]]
    if isinstance(layer, fb.MaxPool2d):
        return [_pad(pairs, -np.inf), kind(sliding.kernel, sliding.stride, dilation=sliding.dilation)]
    return [_pad(pairs), kind(sliding.kernel, sliding.stride), Rescale(average_corrections(layer, shape), np.zeros(()))]


def _modules(node: Node, shape: Shape, chain: Callable[[list[Node], Shape], nn.Module]) -> list[nn.Module]:
    layer, channels, is_flat = node.layer, shape[-1], len(shape) == 1
    on_last_axis: Callable[[nn.Module], nn.Module] = (lambda module: module) if is_flat else OnLastAxis
    match layer:
        case _ if type(layer) in BY_NAME.values() or type(layer) in (fb.Dropout, fb.Upsample):
            settings = layer.settings() | (
                {"mode": ("linear", "bilinear")[len(shape) - 2]} if "linear" in getattr(layer, "mode", "") else {}
            )
            return [getattr(nn, type(layer).__name__)(**settings)]
        case fb.Dense():
            return [on_last_axis(nn.Linear(channels, layer.units, layer.bias))]
        case fb.LayerNorm():
            return [on_last_axis(nn.LayerNorm(channels, **layer.settings()))]
        case fb.BatchNorm() if len(shape) < 5:
            return [getattr(nn, f"BatchNorm{max(1, len(shape) - 1)}d")(channels, **layer.settings())]
        case fb.Conv1d() | fb.Conv2d() | fb.ConvTranspose2d():
            return _convolution(layer, shape)
        case fb.MaxPool2d() | fb.AvgPool2d():
            return _pool(layer, shape)
        case fb.GlobalAvgPool():
            return [nn.Flatten(2), nn.AdaptiveAvgPool1d(1), nn.Flatten()]
        case fb.Softmax():
            return [nn.Softmax(dim=1)]
        case fb.Rescale():
            return [Rescale(*(np.reshape(v, (-1, *[1] * (len(shape) - 1))) for v in (layer.scale, layer.offset)))]
        case fb.Flatten():
            *positions, last = node.output_shape
            sizes = (last, *positions) if layer.channels_first else node.output_shape
            reshape = _in_order(nn.Flatten(), *([nn.Unflatten(1, sizes)] if positions else []))
            return [reshape if layer.channels_first else OnLastAxis(reshape)]
        case fb.Residual() | fb.Concat():
            kind = Residual if isinstance(layer, fb.Residual) else Concat
            return [kind(*(chain(branch, shape) for branch in node.branches.values()))]
    raise ValueError(f"layer {node.title} has no counterpart in PyTorch")


def _as_parameter(weight: np.ndarray) -> torch.Tensor:
    """(…, in, out) → (out, in, …)"""
    return torch.from_numpy(weight if weight.ndim == 1 else np.moveaxis(weight, (-1, -2), (0, 1)))


def to_torch(net: fb.Network) -> nn.Sequential:
    """A module with copies of the weights, which takes and gives channels first. It is in evaluation mode."""
    state, frozen = net.state_dict(), net.frozen

    def chain(nodes: list[Node], shape: Shape) -> nn.Sequential:
        modules = []
        for node in nodes:
            modules.append(_in_order(*_modules(node, shape, chain)).to(getattr(torch, net.dtype.name)))
            for key in node.parameters:
                owner = next(module for module in modules[-1].modules() if hasattr(module, key))
                getattr(owner, key).detach().copy_(_as_parameter(state[f"{node.name}.{key}"]))
            if node.parameters and node.name in frozen:
                modules[-1].requires_grad_(False)
            shape = node.output_shape
        return nn.Sequential(*modules)

    with torch.random.fork_rng(devices=[]):
        return chain(net.engine.model.nodes, net.input_shape).eval()
