"""A run as one autograd function.

A graph may hold many small runs, each in place of a single operation of PyTorch's, so a call does as little as it can.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch._C._dynamo.guards import TensorGuards
from torch._C._functorch import is_batchedtensor, is_legacy_batchedtensor
from torch.autograd import forward_ad

from fastbp.runtime import threads
from fastbp.runtime.segment import Stopped
from fastbp.torch import plans, replay, transforms
from fastbp.torch.drafts import autocast_type
from fastbp.torch.held import Unsupported
from fastbp.torch.memory import Blank, Pool
from fastbp.torch.passes import Gradients, Passes
from fastbp.torch.runs import Run

MOST_FORMS, MOST_PLANS = 512, 64
MOST_SETTINGS = 8  # values of a float such as dropout's p that get plans, before eager mode is the faster way


def _is_plain(delta: torch.Tensor) -> bool:
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(delta).tangent is not None
    return not (has_tangent or is_legacy_batchedtensor(delta) or is_batchedtensor(delta))


class Kernel:
    """Computes a run under autograd. The parameters stay PyTorch's.

    It keeps nothing of a call, for a graph may be called many times before one backward, even for different modules.
    """

    def __init__(self, run: Run, precision: str | None) -> None:
        self._run, self._precision = run, precision
        self._tensor_count = len(run.tensors)
        self._forms = lru_cache(MOST_FORMS)(self._prepare)
        self._plan = lru_cache(MOST_PLANS)(plans.program)
        self._last: tuple[Any, ...] = None, None, None
        self._settings: set[tuple[float, ...]] = set()
        self._tapes = Pool()
        self._gradient_pools = defaultdict[int, Pool](Pool)  # for each input
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        # `Function.apply` itself only adds Python for functorch, which cannot transform this function anyway.
        function: Any = super(torch.autograd.Function, type("Fastbp", (torch.autograd.Function,), methods))
        self._apply = function.apply

    @cached_property
    def _eager(self) -> Any:
        return self._run.eager().forward

    def _prepare(
        self, blanks: tuple[Blank, ...], numbers: tuple[Any, ...], needs_gradient: tuple[bool, ...], thread_count: int
    ) -> Passes | None:
        """None if PyTorch must make this call."""
        settings = tuple(number for number in numbers if isinstance(number, float))
        if len(self._settings) >= MOST_SETTINGS and settings not in self._settings:
            return None
        self._settings.add(settings)
        try:
            reading = self._run.read((*blanks, *numbers))
        except Unsupported:
            return None
        precision = self._precision or ("mixed" if autocast_type() else "full")
        return Passes(reading, blanks, needs_gradient, precision, thread_count, self._plan)

    def _passes_for(self, tensors: Sequence[torch.Tensor], numbers: tuple[Any, ...]) -> Passes | None:
        has_gradients, thread_count = torch.is_grad_enabled(), threads.following(torch.get_num_threads())
        circumstances = numbers, has_gradients, thread_count
        guards, last_circumstances, passes = self._last
        if circumstances == last_circumstances and guards.check(*tensors):
            return passes
        needs_gradient = tuple(has_gradients and tensor.requires_grad for tensor in tensors)
        passes = self._forms(tuple(map(Blank.of, tensors)), numbers, needs_gradient, thread_count)
        self._last = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None), circumstances, passes
        return passes

    def __call__(self, *arguments: Any) -> Sequence[torch.Tensor]:
        tensors, numbers = arguments[: self._tensor_count], arguments[self._tensor_count :]
        if transforms.are_active() or (passes := self._passes_for(tensors, numbers)) is None:
            return self._eager(*arguments)
        random_state = torch.randint(2**62, (2,), device="cpu") if passes.is_random else None
        try:
            if passes.wanted:
                return self._apply((passes, numbers, random_state), *tensors)
            return passes.forward(tensors, None, random_state)
        except Stopped as stop:
            if stop.kind is FloatingPointError:
                raise FloatingPointError(str(stop)) from None
        return self._eager(*arguments)  # an id or a label is out of range, and PyTorch has its own error for that

    def _forward(self, context: Any, call: tuple[Any, ...], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        passes, _, random_state = context.call = call
        context.autocast = autocast_type()
        tape = self._tapes.bytes(passes.workspace_size)
        outputs = passes.forward(tensors, tape, None if random_state is None else random_state.clone())
        context.save_for_backward(*tensors, tape)
        context.set_materialize_grads(False)
        if len(passes.seeds) < len(outputs):
            context.mark_non_differentiable(*(y for number, y in enumerate(outputs) if number not in passes.seeds))
        return tuple(outputs)

    def _backward(self, context: Any, *deltas: Any) -> tuple[torch.Tensor | None, ...]:
        """As in PyTorch, the caller sees any NaN for itself."""
        passes = context.call[0]
        # Only what is unpacked must still be as it was, and a checkpoint unpacks each tensor just once.
        slots, saved = context._raw_saved_tensors, {}
        given = [number for number in passes.seeds if deltas[number] is not None]
        if not given:
            return (None,) * len(slots)
        if not torch.is_grad_enabled() and all(_is_plain(deltas[number]) for number in given):
            saved = {number: slots[number].unpack() for number in passes.kept}
            gradients = passes.backward(slots[-1].unpack(), [*saved.values()], deltas, self._gradient_pools)
            if len(given) == len(passes.seeds):
                return None, *gradients
            reached = set().union(*(passes.reach[number] for number in given))
            gradients = [gradient if number in reached else None for number, gradient in enumerate(gradients)]
            # The zeros of an unused output may have met an infinity.
            if all(gradient is None or gradient.sum().isfinite() for gradient in gradients):
                return None, *gradients
        tensors = [saved[n] if n in saved else slots[n].unpack() for n in range(self._tensor_count)]
        return None, *self._replay(context, tensors, deltas)

    def _replay(self, context: Any, tensors: Sequence[torch.Tensor], deltas: Sequence[Any]) -> Gradients:
        passes, numbers, random_state = context.call
        autocast = torch.autocast("cpu", context.autocast, enabled=bool(context.autocast))
        return replay.gradients(autocast(self._eager), passes, (*tensors, *numbers), random_state, deltas)
