"""The modules and functions that the results of `to_torch` are made of. Their pickles name these."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn


class Converted(nn.Module):
    """Runs its steps in order. Each fills the next *slot*, from those of the inputs and of earlier steps.

    It takes one tensor, or several as the network does, or as separate arguments. `module[0]` and `module["stem"]` are
    the modules of those layers.
    """

    def __init__(self, input_keys: Sequence[Any] | None, output_keys: Sequence[Any] | None) -> None:
        super().__init__()
        self._keys = input_keys, output_keys
        self._steps: list[tuple[Callable[..., Any], tuple[int, ...]]] = []
        self._last_uses: list[list[int]] = []  # the slots that each step is the last to read
        self._outputs: list[int] = []

    def _next_slot(self) -> int:
        return len(self._keys[0] or [None]) + len(self._steps)

    def add_step(self, function: Callable[..., Any], *slots: int) -> int:
        self._steps.append((function, slots))
        return self._next_slot() - 1

    def _owner(self, name: str) -> tuple[nn.Module, str]:
        """The module under which this name goes, and a key that is free there."""
        owner: nn.Module = self
        *path, key = name.split(".")
        for word in path:
            while hasattr(owner, word) and word not in owner._modules:
                word += "_"
            owner = owner._modules.setdefault(word, nn.Module())
        while hasattr(owner, key):
            key += "_"
        return owner, key

    def add_layer(self, name: str, module: nn.Module) -> None:
        owner, key = self._owner(name)
        owner.add_module(key, module)

    def add_parameter(self, name: str, parameter: nn.Parameter) -> int:
        owner, key = self._owner(name)
        owner.register_parameter(key, parameter)
        return self.add_step(partial(getattr, owner, key))

    def add_constant(self, tensor: torch.Tensor) -> int:
        key = f"_constant{self._next_slot()}"
        self.register_buffer(key, tensor, persistent=False)
        return self.add_step(partial(getattr, self, key))

    def finish(self, outputs: list[int]) -> None:
        self._outputs = outputs
        self._last_uses = [[] for _ in self._steps]
        last_readers = {slot: number for number, (_, slots) in enumerate(self._steps) for slot in slots}
        for slot, number in last_readers.items():
            self._last_uses[number] += [] if slot in outputs else [slot]

    def __getitem__(self, name: int | str) -> nn.Module:
        return self.get_submodule(str(name))

    def forward(self, /, *inputs: Any, **named: Any) -> Any:
        input_keys, output_keys = self._keys
        if input_keys and len(inputs) == 1 and not isinstance(inputs[0], torch.Tensor):
            (joined,) = inputs
            return self.forward(**joined) if isinstance(joined, Mapping) else self.forward(*joined)
        if unknown := set(named) - set(input_keys or ()):
            raise TypeError(f"{unknown.pop()!r} is not among the inputs {input_keys}")
        slots = [*inputs, *(named.get(key) for key in (input_keys or ())[len(inputs) :])]
        for (function, sources), done in zip(self._steps, self._last_uses, strict=True):
            slots.append(function(*[slots[source] for source in sources]))
            for slot in done:
                slots[slot] = None
        outputs = [slots[slot] for slot in self._outputs]
        if not output_keys:
            return outputs[0]
        return dict(zip(output_keys, outputs, strict=True)) if isinstance(output_keys[0], str) else tuple(outputs)


class NoiseLike(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.randn_like(x) if self.training else torch.zeros_like(x)


class DropTogether(nn.Module):
    def __init__(self, p: float, dims: Sequence[int]) -> None:
        super().__init__()
        self.p, self.dims = p, dims

    def extra_repr(self) -> str:
        return f"p={self.p}, dims={self.dims}"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        ones = x.new_ones([1 if dim in self.dims else size for dim, size in enumerate(x.shape)])
        return x * nn.functional.dropout(ones, self.p) if self.training else x


class Jitter(nn.Module):
    """Flips or shifts each sample at random, along one axis."""

    def __init__(self, dim: int, flips: bool, reach: int) -> None:
        super().__init__()
        self.dim, self.flips, self.reach = dim, flips, reach

    def extra_repr(self) -> str:
        return f"dim={self.dim}, flips={self.flips}, reach={self.reach}"

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x
        draws, size = (len(x), *[1] * (x.ndim - 1)), x.shape[self.dim]
        if self.flips:
            return torch.where(torch.rand(draws, device=x.device) < 0.5, x.flip(self.dim), x)
        places = torch.arange(size, device=x.device).reshape(size, *[1] * (x.ndim - 1 - self.dim))
        places = places + torch.randint(-self.reach, self.reach + 1, draws, device=x.device)
        return torch.where((places >= 0) & (places < size), x.take_along_dim(places.clamp(0, size - 1), self.dim), 0)


def resize(x: torch.Tensor, sizes: Sequence[int | None], mode: str, align_corners: bool | None) -> torch.Tensor:
    whole = [new or old for new, old in zip(sizes, x.shape[2:], strict=True)]
    return nn.functional.interpolate(x, whole, mode=mode, align_corners=align_corners)


def times_epsilon(x: torch.Tensor) -> torch.Tensor:
    return x * torch.finfo(x.dtype).eps


def broadcast(x: torch.Tensor, batch: torch.Tensor, shape: Sequence[int], is_batch: bool) -> torch.Tensor:
    return x.expand(batch.shape[0], *shape) if is_batch else x.expand(shape)


def reshape(x: torch.Tensor, shape: Sequence[int], is_batch: bool) -> torch.Tensor:
    if is_batch and x.ndim > 1 and tuple(shape) == (-1,):
        return x.flatten(1)
    return x.reshape(x.shape[0], *shape) if is_batch else x.reshape(shape)


def concatenate(*pieces: torch.Tensor, dim: int) -> torch.Tensor:
    return torch.cat(pieces, dim)


def index(x: torch.Tensor, key: Sequence[Any]) -> torch.Tensor:
    """Slices are (start, stop, step). PyTorch's own have no negative steps."""
    dim = 0
    for entry in key:
        if entry is None:
            x = x.unsqueeze(dim)
        elif isinstance(entry, int):
            x = x.select(dim, entry)
        elif (entry[2] or 1) < 0:
            x = x.index_select(dim, torch.arange(*slice(*entry).indices(x.shape[dim]), device=x.device))
        else:
            x = x[(*[slice(None)] * dim, slice(*entry))]
        dim += not isinstance(entry, int)
    return x


def take_along(x: torch.Tensor, indices: torch.Tensor, dim: int) -> torch.Tensor:
    """As NumPy's, for a negative `dim`. Either may lack the batch axis."""
    rank = max(x.ndim, indices.ndim)
    x, indices = (tensor if tensor.ndim == rank else tensor[None] for tensor in (x, indices.long()))
    return torch.take_along_dim(x, torch.where(indices < 0, indices + x.shape[dim], indices), dim)


# Only modules that were pickled in the time of format 1 hold the rest.


class Residual(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.body(x) + self.shortcut(x)


class Concat(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.cat([branch(x) for branch in self.branches], dim=1)


class OnLastAxis(nn.Module):
    """Runs a module with the channels moved last."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.inner(x.movedim(1, -1)).movedim(-1, 1)


class Rescale(nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * self.scale + self.offset
