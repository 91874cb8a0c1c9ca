"""Runs a fastbp network's layers with PyTorch's functions, on channels-last tensors."""

import math

import numpy as np
import torch
from torch.nn import functional as F

import fastbp as fb

ACTIVATIONS = {
    fb.ReLU: F.relu,
    fb.LeakyReLU: F.leaky_relu,
    fb.Sigmoid: torch.sigmoid,
    fb.Tanh: torch.tanh,
    fb.GELU: F.gelu,
    fb.SiLU: F.silu,
    fb.ELU: F.elu,
    fb.Softplus: F.softplus,
    fb.ReLU6: F.relu6,
    fb.Hardtanh: F.hardtanh,
    fb.Hardswish: F.hardswish,
    fb.Hardsigmoid: lambda z: F.relu6(z + 3) / 6,  # PyTorch's own has a sixth in float32 as its slope
    fb.Mish: F.mish,
    fb.SELU: F.selu,
}


def explicit_padding(layer, x):
    """F.pad's argument."""
    pairs, axes = [], x.ndim - 2
    kernel, stride, dilation = (np.broadcast_to(v, axes) for v in (layer.kernel_size, layer.stride, layer.dilation))
    for axis, size in enumerate(x.shape[2:]):
        reach = (kernel[axis] - 1) * dilation[axis]
        total = max(0, (math.ceil(size / stride[axis]) - 1) * stride[axis] + reach + 1 - size)
        own = layer.padding if isinstance(layer.padding, str | int) else layer.padding[axis]
        named = {"same": (total // 2, total - total // 2), "causal": (reach, 0)}
        pairs.append(named[own] if isinstance(own, str) else np.broadcast_to(own, 2))
    return [int(amount) for pair in reversed(pairs) for amount in pair]


class TorchTwin:
    def __init__(self, net):
        self.layers = net.layers
        self.arrays = {
            name: torch.tensor(a, requires_grad="running" not in name) for name, a in net.state_dict().items()
        }

    def __call__(self, x, training):
        self.training = training
        return self.chain(self.layers, x, "")

    def chain(self, layers, x, prefix):
        for index, layer in enumerate(layers):
            x = self.apply(layer, x, f"{prefix}{index}.")
        return x

    def apply(self, layer, x, prefix):
        w, b = self.arrays.get(prefix + "weight"), self.arrays.get(prefix + "bias")
        match layer:
            case _ if type(layer) in ACTIVATIONS:
                return ACTIVATIONS[type(layer)](x, **layer.settings())
            case fb.Dense():
                return F.linear(x, w.T, b)
            case fb.Softmax():
                return x.softmax(-1)
            case fb.LogSoftmax():
                return x.log_softmax(-1)
            case fb.Scale():
                return x * w
            case fb.RMSNorm():
                return F.rms_norm(x, x.shape[-1:], w, layer.eps)
            case fb.GlobalMaxPool():
                return x.flatten(1, -2).max(1).values
            case fb.LayerNorm():
                return F.layer_norm(x, x.shape[-1:], w, b, layer.eps)
            case fb.Rescale():
                return x * torch.tensor(layer.scale, dtype=x.dtype) + torch.tensor(layer.offset, dtype=x.dtype)
            case fb.Flatten(channels_first=True):
                *positions, channels = getattr(layer, "shape", [-1])
                return x.movedim(-1, 1).reshape(len(x), channels, *positions).movedim(1, -1)
            case fb.Reshape():
                return x.reshape(len(x), *layer.shape)
            case fb.Flatten():
                return x.flatten(1)
            case fb.GlobalAvgPool():
                return x.flatten(1, -2).mean(1)
            case fb.Sequential():
                return self.chain(layer.layers, x, prefix)
            case fb.Residual():
                return self.chain(layer.body, x, prefix + "body.") + self.chain(layer.shortcut, x, prefix + "shortcut.")
            case fb.Concat():
                return torch.cat(
                    [self.chain(layers, x, f"{prefix}{key}.") for key, layers in layer.branches().items()], -1
                )
        y = self.channels_first(layer, x.movedim(-1, 1).contiguous(), w, b, prefix)
        if y.requires_grad:  # PyTorch's batch norm misreads some strides of a gradient that has an axis of 1
            y.register_hook(lambda gradient: gradient.clone(memory_format=torch.contiguous_format))
        return y.movedim(1, -1)

    def channels_first(self, layer, x, w, b, prefix):
        axes, options = x.ndim - 2, layer.settings()
        match layer:
            case fb.BatchNorm():
                statistics = self.arrays[prefix + "running_mean"], self.arrays[prefix + "running_var"]
                return F.batch_norm(x, *statistics, w, b, self.training, layer.momentum, layer.eps)
            case fb.GroupNorm():
                return F.group_norm(x, layer.num_groups, w, b, layer.eps)
            case fb.InstanceNorm():
                return F.instance_norm(x, weight=w, bias=b, eps=layer.eps)
            case fb.PReLU():
                return F.prelu(x, w)
            case fb.Upsample() | fb.Resize():
                return F.interpolate(x, **options | {"align_corners": options.get("align_corners") or None})
            case fb.AdaptiveAvgPool():
                return getattr(F, f"adaptive_avg_pool{axes}d")(x, layer.output_size)
            case fb.MaxPool2d():
                return getattr(F, f"max_pool{axes}d")(x, **options)
            case fb.AvgPool2d():
                return getattr(F, f"avg_pool{axes}d")(x, **options)
        options = {key: options[key] for key in ("stride", "padding", "dilation", "groups")}
        w = w.permute(axes + 1, axes, *range(axes)).contiguous()
        if hasattr(layer, "output_padding"):
            return getattr(F, f"conv_transpose{axes}d")(x, w, b, output_padding=layer.output_padding, **options)
        mode = layer.padding_mode.replace("zeros", "constant")
        x, options["padding"] = F.pad(x, explicit_padding(layer, x), mode), 0
        return getattr(F, f"conv{axes}d")(x, w, b, **options)
