"""The whole way from a graph to a plan: forward → gradient → rewrites → lowering. All interfaces come through here."""

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from fastbp.graph import rewrites
from fastbp.graph.fusion import fuse_elementwise
from fastbp.graph.gradients import differentiate
from fastbp.graph.modes import Mode, Pass, forward_pass
from fastbp.graph.ops.elementwise import Activate, Broadcast
from fastbp.graph.ops.outside import Load, StartSection, Store
from fastbp.graph.symbolic import Builder, Symbolic, emit, emit_all
from fastbp.graph.values import Graph, Kind, Node, Shape, Value, pruned
from fastbp.kernels import copying
from fastbp.lowering import pooled_gradient, thresholds, tiling
from fastbp.lowering.lowerer import Lowerer
from fastbp.runtime.loops import Label
from fastbp.runtime.plan import FIRST_SAMPLE, Plan
from fastbp.runtime.symbols import Reference, Tensor
from fastbp.simd.cpu import CPU

NEXT_PASS = np.array([0, 1])


class Job(Builder):
    """Builds the graph of everything that one program does. Unless it `fuses`, no rewrite is made.

    `random_state` is a seed and a count of passes.
    """

    def __init__(self, plan: Plan, random_state: Reference | None = None, fuses: bool = True) -> None:
        super().__init__()
        self.plan = plan
        self._fuses = fuses
        self._given: dict[Value, Tensor] = {}
        self._outputs: list[Value] = []  # that go to the caller
        self._random_state = random_state
        self._random_copy: Symbolic | None = None
        self.streams = 0  # of random numbers

    def given(self, data: Reference, shape: Shape, is_batch: bool = False, kind: Kind = Kind.REAL) -> Symbolic:
        """An array that is used where it lies."""
        value = Value(shape, kind, is_batch)
        self._given[value] = Tensor(data, shape, is_batch)
        return self.wrap(value)

    def load(self, name: str, like: Value, source_type: str | None = None, may_borrow: bool = False) -> Symbolic:
        return emit(Load(name, like, source_type, may_borrow))

    def store(self, x: Symbolic, target: Reference, awaits_checks: bool = False) -> None:
        emit_all(Store(target, awaits_checks), x)

    def deliver(self, x: Symbolic, name: str) -> None:
        """Stores x where the run's input of this name points: a batch, after those of the earlier steps."""
        size, is_batch = x.value.size, x.value.is_batch
        target = self.plan.external(name, x.value.kind.dtype(self.plan.dtype)).within(
            0, size * (self.plan.capacity if is_batch else 1)
        )
        self.store(x, target + FIRST_SAMPLE * size if is_batch else target)

    def zeros(self, like: Value) -> Symbolic:
        return emit(Broadcast(like.shape, like.is_batch), 0)

    def section(self, name: str) -> None:
        emit_all(StartSection(name))

    def _next_stream(self) -> tuple[int, Symbolic]:
        if self._random_copy is None:  # a copy, so that backward sees the state that forward saw
            self.plan.label = Label("random state", "forward")
            copy = self.plan.buffer(2, np.int64)
            self.plan.split(1).call(copying.copy, self._random_state, copy, 2)
            self._random_copy = self.given(copy, (2,), kind=Kind.INDEX)
        self.streams += 1
        return self.streams, self._random_copy

    def forward(self, graph: Graph, inputs: Sequence[Symbolic], weights: Mapping[str, Symbolic], mode: Mode) -> Pass:
        mode = mode._replace(has_one_sample=self.plan.capacity == 1)
        result = forward_pass(graph, inputs, weights, mode, self._next_stream)
        self._outputs += [x.value for x in result.outputs]
        self.simplify([*self._outputs, *(x.value for x in result.statistics.values())])
        return result

    def simplify(self, kept: Sequence[Value]) -> None:
        """The rewrites that come before the gradient, which then gains by them too."""
        passes = [rewrites.absorb_transposes, rewrites.absorb_padding, rewrites.pool_before_relu]
        passes += [rewrites.fold_norms] if self.plan.folds_constants else []
        self._rewrite([*passes, rewrites.undilate(partial(tiling.repays_copies, self.plan))], kept)

    def commit(self, statistics: Iterable[tuple[Symbolic, Reference]]) -> None:
        """Moves these and the random state on, once all that the first section checks has been found good."""
        self.label = self.plan.label = Label("statistics", "update")
        for values, target in statistics:
            self.store(values, target, awaits_checks=True)
        if self.streams:
            self.plan.split(1).call(copying.count_up, self._random_state, NEXT_PASS, 2, awaits_checks=True)

    def gradients(
        self, seeds: Iterable[tuple[Symbolic, Symbolic]], wanted: Mapping[Any, Symbolic]
    ) -> dict[Any, Symbolic]:
        """See `differentiate`."""
        return differentiate(list(self.nodes), seeds, wanted)

    def _rewrite(self, passes: Iterable[rewrites.Rewrite], kept: Sequence[Value]) -> None:
        for rewrite in passes if self._fuses else ():
            self.nodes = rewrite(self.nodes, kept)

    def _pays_to_recompute(self, node: Node) -> bool:
        """A batch norm is faster than a fetch from memory. An activation is not, but is cheap beside a wide layer."""
        plan, result = self.plan, node.outputs[0]
        size = plan.capacity * result.size * plan.dtype.itemsize
        if isinstance(node.op, Activate):
            is_wide = math.prod(result.shape[-1:]) >= thresholds.WIDE_ACTIVATION
            return result.is_batch and is_wide and size >= thresholds.LARGE_ACTIVATION_BYTES
        return size >= thresholds.CACHED_BATCH * CPU.block_bytes * plan.parts

    def lower(self) -> Plan:
        self.nodes = pruned(self.nodes)
        stored = {node.inputs[0] for node in self.nodes if isinstance(node.op, Store)}
        passes = (
            rewrites.use_winners(partial(pooled_gradient.pays, self.plan)),
            pruned,
            rewrites.join_halves,
            rewrites.fuse_activations,
            rewrites.fuse_hadamards,
            rewrites.keep_masks,
            rewrites.open_norms,
            partial(rewrites.recompute, pays=self._pays_to_recompute),
            fuse_elementwise,
        )
        self._rewrite(passes, [value for value in self._outputs if value in stored])
        Lowerer(self.plan, self.nodes, self._given).run()
        return self.plan
