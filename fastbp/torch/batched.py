"""Backward for a batch of output gradients at once, as `jacobian(vectorize=True)` and `is_grads_batched` ask for.

Such a batch looks like one tensor, but has no address. Only an operator gets its members, one by one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor

from fastbp.torch.memory import Blank

type Gradients = list[torch.Tensor | None]
type Backward = Callable[[torch.Tensor], Gradients]

_running: dict[int, Backward] = {}  # by their ids, for an operator takes no functions


def is_batched(delta: torch.Tensor) -> bool:
    return is_legacy_batchedtensor(delta) or is_batchedtensor(delta)


@torch.library.custom_op("fastbp::joined_gradients", mutates_args=())
def _joined_gradients(delta: torch.Tensor, key: int) -> torch.Tensor:
    """Autograd's own batching loops over any operator that gives a single tensor."""
    return torch.cat([gradient.flatten() for gradient in _running[key](delta) if gradient is not None])


@_joined_gradients.register_vmap
def _under_vmap(_: Any, axes: tuple[int, None], deltas: torch.Tensor, key: int) -> tuple[torch.Tensor, int]:
    return torch.stack([_joined_gradients(delta, key) for delta in deltas.unbind(axes[0])]), 0


def backward_of_each(backward: Backward, deltas: torch.Tensor, blanks: Sequence[Blank | None]) -> Gradients:
    """What `backward` gives for each member of the batch. `blanks` describes its results."""
    _running[id(backward)] = backward
    try:
        joined = _joined_gradients(deltas, id(backward))
    finally:
        del _running[id(backward)]
    pieces = iter(joined.split([blank.size for blank in blanks if blank]))
    return [next(pieces).reshape(blank.shape) if blank else None for blank in blanks]
