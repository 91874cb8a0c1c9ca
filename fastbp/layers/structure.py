"""Layers that reshape, branch and join."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from fastbp.checks import flag, whole_number
from fastbp.kernels import copying
from fastbp.layers.base import Layer, Shape, Site, Traced
from fastbp.passes.elementwise import NOTHING, Epilogue, activate, hadamard
from fastbp.passes.transposing import transpose_samples
from fastbp.runtime.symbols import Tensor


def layer_list(layers: object, name: str) -> tuple[Layer, ...]:
    if not isinstance(layers, list | tuple):
        raise ValueError(f"{name} must be a list of layers, got {layers!r}")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            hint = f": write {layer.__name__}()" if isinstance(layer, type) and issubclass(layer, Layer) else ""
            raise ValueError(f"{name}[{index}] must be a layer, got {layer!r}{hint}")
    return tuple(layers)


@dataclass(frozen=True)
class Flatten(Layer):
    """(…) → (n,), in channels-last order or, with `channels_first`, in the order that PyTorch would give."""

    channels_first: bool = field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        flag(self.channels_first, "channels_first")

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        return (math.prod(shape),)

    def forward(self, site: Site, x: Tensor) -> Traced:
        if not self.channels_first:
            return Traced(x, None)
        plan, shape = site.plan, self.output_shape(x.shape)

        def reorder(tensor: Tensor, channels: int, new_channels: int) -> Tensor:
            return transpose_samples(plan, transpose_samples(plan, tensor, x.size // channels), new_channels)

        return Traced(reorder(x, x.channels, shape[-1]), lambda delta, _: reorder(delta, shape[-1], x.channels))


@dataclass(frozen=True)
class Reshape(Flatten):
    """Gives each sample this shape, in which one size may be −1."""

    shape: Sequence[int]

    def __post_init__(self) -> None:
        super().__post_init__()
        sizes = self.shape if isinstance(self.shape, tuple | list) else [self.shape]
        self._settle(shape=tuple(whole_number(size, "shape", least=-1) for size in sizes))
        if not self.shape or 0 in self.shape or self.shape.count(-1) > 1:
            raise ValueError(f"shape must hold positive sizes and at most one -1, got {self.shape}")

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        free = math.prod(shape) // abs(math.prod(self.shape))
        result = tuple(free if size == -1 else size for size in self.shape)
        if math.prod(result) != math.prod(shape):
            raise ValueError(f"expected samples that fill shape {self.shape}, got {shape}")
        return result


@dataclass(frozen=True)
class Residual(Layer):
    """body(x) + shortcut(x), for two lists of layers. With no shortcut, body(x) + x."""

    body: Sequence[Layer]
    shortcut: Sequence[Layer] | None = None

    applies_activation = applies_gate = True

    def __post_init__(self) -> None:
        self._settle(body=layer_list(self.body, "body"), shortcut=layer_list(self.shortcut or (), "shortcut"))

    def branches(self) -> dict[str, Sequence[Layer]]:
        return {"body": self.body, "shortcut": self.shortcut or ()}

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        if branch_shapes[0] != branch_shapes[1]:
            raise ValueError(
                f"expected the body to give the shortcut's shape, {branch_shapes[1]}, got {branch_shapes[0]}"
            )
        return branch_shapes[0]

    def forward(self, site: Site, x: Tensor) -> Traced:
        (body, body_backward), (shortcut, shortcut_backward) = site.branch("body", x), site.branch("shortcut", x)

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            # The shortcut goes first, so that the sum follows the body's last call while its result is in cache.
            other, dx = shortcut_backward(delta, gate and NOTHING), body_backward(delta, gate and NOTHING)
            return hadamard(site.plan, dx, gate, plus=other) if gate else dx

        return Traced(activate(site.plan, body, site.activation, plus=shortcut)[0], backward)


@dataclass(frozen=True, init=False)
class Concat(Layer):
    """Runs each list of layers on the input and joins the results on the last axis. An empty list passes it on."""

    lists: Sequence[Sequence[Layer]]

    applies_gate = True

    def __init__(self, *branches: Sequence[Layer]) -> None:
        self._settle(lists=tuple(layer_list(layers, f"branch {i}") for i, layers in enumerate(branches)))
        if not self.lists:
            raise ValueError("Concat needs at least one list of layers")

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> "Concat":
        return cls(*settings.get("lists", ()))

    def branches(self) -> dict[str, Sequence[Layer]]:
        return {f"branches.{index}": layers for index, layers in enumerate(self.lists)}

    def output_shape(self, shape: Shape, *branch_shapes: Shape) -> Shape:
        if len({branch[:-1] for branch in branch_shapes}) > 1:
            raise ValueError(f"expected branches that differ only in the last axis, got {branch_shapes}")
        return *branch_shapes[0][:-1], sum(branch[-1] for branch in branch_shapes)

    def forward(self, site: Site, x: Tensor) -> Traced:
        plan, branches = site.plan, [site.branch(name, x) for name in self.branches()]
        y = plan.tensor(self.output_shape(x.shape, *(output.shape for output, _ in branches)))
        starts = [sum(output.channels for output, _ in branches[:index]) for index in range(len(branches))]

        def move(source: Tensor, source_start: int, target: Tensor, start: int) -> Tensor:
            block, columns = plan.pixels(y), min(source.channels, target.channels)
            pointers = block.of(source) + source_start, source.channels, block.of(target) + start, target.channels
            block.call(copying.copy_columns, *pointers, block.count, columns)
            return target

        def backward(delta: Tensor, gate: Epilogue | None) -> Tensor:
            total = None
            for (output, branch_backward), start in zip(branches, starts, strict=True):
                dx = branch_backward(move(delta, start, plan.tensor(output.shape), 0), gate and NOTHING)
                total = hadamard(plan, dx, gate if start == starts[-1] else NOTHING, plus=total) if gate else dx
            return total or delta

        for (output, _), start in zip(branches, starts, strict=True):
            move(output, 0, y, start)
        return Traced(y, backward)
