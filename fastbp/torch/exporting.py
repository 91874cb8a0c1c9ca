"""A network's graph as a PyTorch module."""

from collections.abc import Callable, Sequence
from functools import partial, singledispatchmethod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from fastbp.graph.ops import elementwise, linear, norms, randomness, shapes, windows
from fastbp.graph.ops.tables import LookUp
from fastbp.graph.values import Op, Value
from fastbp.layers.linear import NUMPYS_MODES
from fastbp.lowering.resampling import average_corrections
from fastbp.network import Network
from fastbp.torch import modules

Order = tuple[int, ...]
RENAMED = {"equal": torch.eq, "power": torch.pow, "epsilon": modules.times_epsilon}
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


class _Held(NamedTuple):
    """A tensor whose axis j, after any batch axis, is the value's axis order[j]. Axes move only when they must."""

    slot: int
    order: Order


def _plain(value: Value) -> Order:
    return tuple(range(len(value.shape)))


def _channels_first(value: Value) -> Order:
    return _plain(value)[-1:] + _plain(value)[:-1]


def _pad(pairs: Sequence[Sequence[int]], value: float | None = None, mode: str = "constant") -> Callable[..., Any]:
    return partial(nn.functional.pad, pad=[size for pair in pairs[::-1] for size in pair], mode=mode, value=value)


def _linear_mode(axes: int) -> str:
    if axes > 3:
        raise NotImplementedError
    return ("linear", "bilinear", "trilinear")[axes - 1]


class _Exporter:
    def __init__(self, net: Network) -> None:
        model = net.engine.model
        self._dtype = getattr(torch, net.dtype.name)
        self._state = net.state_dict()
        self._names = {value: name for name, value in model.graph.weights.items()}
        self._frozen = {name for name, owner in model.owners.items() if owner in net.frozen}
        self._layers: dict[str, list[tuple[str, nn.Module]]] = {}  # each call's module, after its settings
        self.module = modules.Converted(model.input_structure.keys, model.output_structure.keys)
        self._held = {value: _Held(slot, _channels_first(value)) for slot, value in enumerate(model.graph.inputs)}
        for op, inputs, (self._result, *_), label in model.graph.nodes:
            self._layer = label.layer.rpartition(" (")[0] or "expression"
            try:
                self._held[self._result] = self._convert(op, *inputs)
            except NotImplementedError:
                raise ValueError(f"layer {label.layer} has no counterpart in PyTorch") from None
            except ValueError as error:
                raise ValueError(f"layer {label.layer}: {error}") from None
        self.module.finish([self._slot(value, _channels_first(value)) for value in model.graph.outputs])

    def _hold(self, value: Value) -> _Held:
        if value not in self._held:  # a constant or a Parameter
            name = self._names.get(value)
            if name is None:
                slot = self.module.add_constant(torch.tensor(value.constant, dtype=self._dtype))
            else:
                slot = self.module.add_parameter(
                    name, nn.Parameter(torch.tensor(self._state[name]), name not in self._frozen)
                )
            self._held[value] = _Held(slot, _plain(value))
        return self._held[value]

    def _slot(self, value: Value, order: Order) -> int:
        """With its axes in this order, which may have more of them, as in broadcasting."""
        slot, own = self._hold(value)
        if own and (missing := len(order) - len(own)):
            slot = self.module.add_step(partial(modules.index, key=(None,) * missing), slot)
            own = (*range(missing), *(axis + missing for axis in own))
        if own in (order, ()):
            return slot
        axes = [0] * value.is_batch + [own.index(axis) + value.is_batch for axis in order]
        return self.module.add_step(partial(torch.permute, dims=axes), slot)

    def _call(self, function: Callable[..., Any], order: Order, *inputs: Value) -> _Held:
        return _Held(self.module.add_step(function, *(self._slot(x, order) for x in inputs)), order)

    def _in_turn(self, x: Value, order: Order, *functions: Callable[..., Any]) -> _Held:
        slot = self._slot(x, order)
        for function in functions:
            slot = self.module.add_step(function, slot)
        return _Held(slot, order)

    def _module(self, module: nn.Module, *weights: Value) -> nn.Module:
        """Gives it the layer's name and arrays. A layer that is called again gets the same module, or shares them."""
        calls = self._layers.setdefault(self._layer, [])
        if same := [earlier for settings, earlier in calls if settings == repr(module)]:
            return same[0]
        module.to(self._dtype)
        for name in filter(None, map(self._names.get, weights)):
            key = name.rpartition(".")[2]
            if calls:
                setattr(module, key, getattr(calls[0][1], key))
                continue
            array = self._state[name]
            if array.ndim > 1 and not isinstance(module, nn.Embedding):
                array = np.moveaxis(array, (-1, -2), (0, 1))
            getattr(module, key).detach().copy_(torch.from_numpy(array))
            module.requires_grad_(name not in self._frozen)
        self.module.add_layer(self._layer, module)
        calls.append((repr(module), module))
        return module

    @singledispatchmethod
    def _convert(self, op: Op, *inputs: Value) -> _Held:
        raise NotImplementedError

    def _order_of_largest(self, inputs: Sequence[Value]) -> Order:
        return self._hold(max(inputs, key=lambda x: (len(x.shape), x.is_batch))).order

    @_convert.register
    def _(self, op: elementwise.Apply, *inputs: Value) -> _Held:
        if op.function == "real":
            one = Value((), is_batch=False, constant=np.ones(()))
            return self._call(torch.Tensor.type_as, self._order_of_largest(inputs), *inputs, one)
        return self._call(
            RENAMED.get(op.function) or getattr(torch, op.function), self._order_of_largest(inputs), *inputs
        )

    @_convert.register
    def _(self, op: elementwise.Activate, z: Value) -> _Held:
        if not op.name:
            raise NotImplementedError
        return self._call(self._module(getattr(nn, op.name)(**op.settings)), self._hold(z).order, z)

    @_convert.register
    def _(self, op: elementwise.StopGradient, x: Value) -> _Held:
        return self._call(torch.detach, self._hold(x).order, x)

    @_convert.register
    def _(self, op: elementwise.Broadcast, x: Value) -> _Held:
        spread = partial(modules.broadcast, shape=op.shape, is_batch=op.is_batch)
        return _Held(self.module.add_step(spread, self._slot(x, _plain(x)), 0), _plain(self._result))

    @_convert.register
    def _(self, op: randomness.Drop, x: Value) -> _Held:
        return self._call(self._module(nn.Dropout(op.p)), self._hold(x).order, x)

    @_convert.register
    def _(self, op: randomness.DropTogether, x: Value) -> _Held:
        order = self._hold(x).order
        dims = [order.index(axis) + 1 for axis in op.axes]
        return self._call(self._module(modules.DropTogether(op.p, dims)), order, x)

    @_convert.register
    def _(self, op: randomness.Jitter, x: Value) -> _Held:
        order = self._hold(x).order
        return self._call(self._module(modules.Jitter(order.index(op.axis) + 1, op.flips, op.reach)), order, x)

    @_convert.register
    def _(self, op: LookUp, table: Value, ids: Value) -> _Held:
        embedding = self._module(nn.Embedding(*table.shape, padding_idx=op.fixed), table)
        return self._in_turn(ids, _plain(ids), torch.Tensor.long, embedding)._replace(order=_plain(self._result))

    @_convert.register
    def _(self, op: randomness.NoiseLike, x: Value) -> _Held:
        return self._call(self._module(modules.NoiseLike()), self._hold(x).order, x)

    @_convert.register
    def _(self, op: linear.MatMul, x: Value, w: Value, *bias: Value) -> _Held:
        if self._names.get(w) == f"{self._layer}.weight":
            return self._call(self._module(nn.Linear(*w.shape, bias=bool(bias)), w, *bias), _plain(x), x)
        slots = self._slot(x, _plain(x)), self._slot(w, (0, 1) if op.is_transposed else (1, 0))
        return _Held(
            self.module.add_step(nn.functional.linear, *slots, *(self._slot(b, (0,)) for b in bias)), _plain(x)
        )

    def _convolution(self, kind: Any, op: Any, x: Value, weights: Sequence[Value], **options: Any) -> nn.Module:
        options |= {"stride": op.sliding.stride, "dilation": op.sliding.dilation, "groups": op.groups}
        module = kind(x.shape[-1], self._result.shape[-1], op.sliding.kernel, bias=len(weights) > 1, **options)
        return self._module(module, *weights)

    @_convert.register
    def _(self, op: linear.Convolve, x: Value, *weights: Value) -> _Held:
        pairs = op.sliding.paddings(x.shape)
        build = partial(self._convolution, getattr(nn, f"Conv{len(pairs)}d"), op, x, weights)
        if all(before == after for before, after in pairs):
            return self._call(build(padding=[before for before, _ in pairs]), _channels_first(x), x)
        return self._in_turn(x, _channels_first(x), _pad(pairs), build())

    @_convert.register
    def _(self, op: linear.ConvolveTransposed, x: Value, *weights: Value) -> _Held:
        pairs = op.sliding.croppings(op.output_padding)
        build = partial(self._convolution, getattr(nn, f"ConvTranspose{len(pairs)}d"), op, x, weights)
        extras = [before - after for before, after in pairs]
        if all(0 <= extra < stride for extra, stride in zip(extras, op.sliding.stride, strict=True)):
            return self._call(
                build(padding=[before for before, _ in pairs], output_padding=extras), _channels_first(x), x
            )
        surplus = [max(0, -after) for _, after in pairs]  # cells that only the bias reaches
        crop = _pad([(-before, -max(after, 0)) for before, after in pairs])
        return self._in_turn(x, _channels_first(x), build(output_padding=surplus), crop)

    @_convert.register
    def _(self, op: norms.NormaliseBatch, x: Value, gamma: Value, *others: Value) -> _Held:
        if len(x.shape) > 4:
            raise NotImplementedError
        kind = getattr(nn, f"BatchNorm{max(1, len(x.shape) - 1)}d")
        module = kind(x.shape[-1], op.eps, op.momentum, affine=gamma in self._names)
        return self._call(self._module(module, gamma, *others), _channels_first(x), x)

    @_convert.register
    def _(self, op: norms.NormaliseRows, x: Value, gamma: Value, beta: Value) -> _Held:
        return self._call(
            self._module(nn.LayerNorm(x.shape[-1], op.eps, gamma in self._names), gamma, beta), _plain(x), x
        )

    @_convert.register
    def _(self, op: norms.NormaliseGroups, x: Value, gamma: Value, beta: Value) -> _Held:
        module = nn.GroupNorm(op.groups, x.shape[-1], op.eps, affine=gamma in self._names)
        return self._call(self._module(module, gamma, beta), _channels_first(x), x)

    @_convert.register
    def _(self, op: norms.ToProbabilities | norms.ToLogProbabilities, z: Value) -> _Held:
        order, kind = self._hold(z).order, nn.Softmax if isinstance(op, norms.ToProbabilities) else nn.LogSoftmax
        return self._call(self._module(kind(order.index(len(order) - 1) + z.is_batch)), order, z)

    @_convert.register
    def _(self, op: windows.MaxPool | windows.AveragePool, x: Value) -> _Held:
        sliding = op.sliding
        if isinstance(op, windows.MaxPool):
            build = partial(
                getattr(nn, f"MaxPool{len(sliding.kernel)}d"), sliding.kernel, sliding.stride, dilation=sliding.dilation
            )
        else:
            build = partial(
                getattr(nn, f"AvgPool{len(sliding.kernel)}d"),
                sliding.kernel,
                sliding.stride,
                count_include_pad=op.counts_padding,
            )
        pairs = sliding.padding or sliding.paddings(x.shape)
        if all(before == after <= size // 2 for (before, after), size in zip(pairs, sliding.kernel, strict=True)):
            pool = build(
                padding=tuple(before for before, _ in pairs), ceil_mode=sliding.ceil_mode and bool(sliding.padding)
            )
            return self._call(self._module(pool), _channels_first(x), x)
        if isinstance(op, windows.MaxPool):
            return self._in_turn(x, _channels_first(x), _pad(sliding.paddings(x.shape), -np.inf), self._module(build()))
        if None in x.shape[:-1]:
            raise ValueError("its padding is uneven, which needs a fixed input size")
        means = self._in_turn(x, _channels_first(x), _pad(sliding.paddings(x.shape)), self._module(build()))
        factors = self.module.add_constant(torch.tensor(average_corrections(op, x.shape), dtype=self._dtype))
        return means._replace(slot=self.module.add_step(torch.mul, means.slot, factors))

    @_convert.register
    def _(self, op: windows.Enlarge, x: Value) -> _Held:
        mode = "nearest" if op.repeats else _linear_mode(len(op.factors))
        return self._call(self._module(nn.Upsample(scale_factor=op.factors, mode=mode)), _channels_first(x), x)

    @_convert.register
    def _(self, op: windows.Refit, x: Value) -> _Held:
        mode = {"nearest": "nearest", "average": "area"}.get(op.method) or _linear_mode(len(op.sizes))
        resize = partial(modules.resize, sizes=op.sizes, mode=mode, align_corners=op.method == "corners" or None)
        return self._call(resize, _channels_first(x), x)

    @_convert.register
    def _(self, op: windows.Extend, x: Value) -> _Held:
        mode = next(name for name, numpys in NUMPYS_MODES.items() if numpys == op.mode)
        return self._call(_pad(op.widths, mode=mode), _channels_first(x), x)

    @_convert.register
    def _(self, op: shapes.View, x: Value) -> _Held:
        view = partial(modules.reshape, shape=op.shape, is_batch=x.is_batch)
        return self._call(view, _plain(x), x)._replace(order=_plain(self._result))

    @_convert.register
    def _(self, op: shapes.Transpose, x: Value) -> _Held:
        slot, order = self._hold(x)
        return _Held(slot, tuple(map(op.axes.index, order)))

    @_convert.register
    def _(self, op: shapes.Slice, x: Value) -> _Held:
        key = ((None, None, None),) * x.is_batch + op.key
        return self._call(partial(modules.index, key=key), _plain(x), x)._replace(order=_plain(self._result))

    @_convert.register
    def _(self, op: shapes.Pad, x: Value, filler: Value) -> _Held:
        order = self._hold(x).order
        return self._call(_pad([op.widths[axis] for axis in order], np.asarray(filler.constant).item()), order, x)

    @_convert.register
    def _(self, op: shapes.Concatenate, *pieces: Value) -> _Held:
        order = self._hold(pieces[0]).order
        return self._call(partial(modules.concatenate, dim=order.index(op.axis) + pieces[0].is_batch), order, *pieces)

    @_convert.register
    def _(self, op: shapes.Reduce, x: Value) -> _Held:
        if not op.axes:
            return self._hold(x)
        order = self._hold(x).order
        dims = [order.index(axis) + x.is_batch for axis in op.axes]
        held = self._call(partial(REDUCTIONS[op.function], dim=dims, keepdim=op.keeps_axes), order, x)
        left = [axis for axis in order if op.keeps_axes or axis not in op.axes]
        return held._replace(order=tuple(map(sorted(left).index, left)))

    @_convert.register
    def _(self, op: shapes.TakeAlong, x: Value, indices: Value) -> _Held:
        return self._call(partial(modules.take_along, dim=op.axis - len(x.shape)), _plain(x), x, indices)


def to_torch(net: Network) -> nn.Module:
    """A module with copies of the weights, which takes and gives channels first. It is in evaluation mode."""
    with torch.random.fork_rng(devices=[]):
        return _Exporter(net).module.eval()
