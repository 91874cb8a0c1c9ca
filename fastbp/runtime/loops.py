"""The pieces of a plan.

A *loop* shares items (samples, rows, columns) among the *parts*, and each part makes the loop's calls on a *chunk* of
its items at a time. A *phase* is a list of loops with no waiting between them, and a barrier after the last.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from fastbp.runtime.footprints import Access
from fastbp.runtime.symbols import Tensor
from fastbp.simd.bridge import Index


class Label(NamedTuple):
    layer: str = ""
    direction: str = ""  # forward, backward, weight gradient, …
    algorithm: str = ""


@dataclass(eq=False)
class Call:
    kernel: Callable[..., None]
    description: tuple[Any, ...]  # the types of the arguments
    words: list[Any]
    accesses: list[Access]
    awaits_checks: bool  # it runs only if no call of its section reports a fault
    label: Label
    flops: float  # over the whole loop, for the largest batch
    moved: float  # numbers read and written over the whole loop, where its buffers do not tell
    portion: float
    bodies: tuple[str, ...]  # the kernel's name, and those of the kernels fused into it


@dataclass(eq=False)
class Loop:
    items: Index  # may grow with the batch
    most_items: int
    chunk: int
    parts: range
    grain: int = 1
    chunk_limit: int = 0  # in a loop over samples, which may be joined with others on a chunk up to this
    family: object = None  # equal in neighbours that share one job, and so never touch what another of them writes
    calls: list[Call] = field(default_factory=list)

    @property
    def is_over_samples(self) -> bool:
        return self.chunk_limit > 0


@dataclass(eq=False)
class PythonCall:
    """A phase that leaves compiled code: `function(context, step, *inputs, *outputs)`, on whole arrays."""

    function: Callable[..., None]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    label: Label

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return *self.inputs, *self.outputs


type Phase = list[Loop] | PythonCall
type Sections = dict[str, list[Phase]]  # runs of phases, each of which is launched by itself
