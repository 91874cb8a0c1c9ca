"""What `fit` and `evaluate` go over: arrays, a chosen part of their rows, or an iterable of batches."""

import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fastbp.data.columns import Names, check_columns
from fastbp.data.rows import Rows
from fastbp.network import Network
from fastbp.network.engine import Inputs
from fastbp.support.checks import real_number
from fastbp.training.base_loss import TargetForm, Targets
from fastbp.training.objective import Objective


class Examples(NamedTuple):
    """Checked inputs, and each head's targets. `order` holds the numbers of the rows to use, if not all in turn."""

    inputs: Inputs
    targets: Sequence[Targets]
    order: np.ndarray | None = None

    @staticmethod
    def checked(net: Network, objective: Objective, x: Any, y: Any = None, sample_weight: Any = None) -> Examples:
        inputs = net.engine.inputs(x)
        if not inputs.size:
            raise ValueError("x has no rows")
        examples = Examples(inputs, objective.targets(inputs.model, y, sample_weight, inputs.size))
        examples.check_columns(net.columns)
        return examples

    @property
    def arrays(self) -> list[Rows]:
        """All but the weights."""
        return [*self.inputs.arrays, *[rows for targets in self.targets for rows in targets.arrays]]

    @property
    def weights(self) -> list[Rows]:
        return [targets.weights for targets in self.targets if targets.weights is not None]

    @property
    def forms(self) -> tuple[TargetForm, ...]:
        return tuple([targets.form for targets in self.targets])

    @property
    def columns(self) -> dict[str, Names]:
        return {rows.name: rows.columns for rows in self.arrays if rows.columns}

    def check_columns(self, known: Mapping[str, Names]) -> None:
        for role, names in self.columns.items():
            check_columns(known, role, names)

    @property
    def size(self) -> int:
        return self.inputs.size if self.order is None else len(self.order)

    def shuffled(self, rng: np.random.Generator) -> Examples:
        return self._replace(order=rng.permutation(self.size if self.order is None else self.order))

    def split(self, fraction: float, rng: np.random.Generator) -> tuple[Examples, Examples]:
        """Training rows and a random `fraction` for validation, neither of them copied."""
        held = round(self.size * real_number(fraction, "validation", 0, 1))
        if not 0 < held < self.size:
            raise ValueError(f"validation={fraction} of {self.size} rows leaves one of the two sets empty")
        order = rng.permutation(self.size)
        return self._replace(order=np.sort(order[held:])), self._replace(order=np.sort(order[:held]))


class Batches:
    """An iterable of (x, y) or (x, y, sample_weight), or a function that returns one for each pass."""

    def __init__(self, net: Network, objective: Objective, source: Any, passes: int) -> None:
        if _is_arrays(source) or not (
            callable(source) or hasattr(source, "__iter__") or hasattr(source, "__getitem__")
        ):
            raise ValueError(f"expected x and y, or an iterable of (x, y) batches, got a lone {type(source).__name__}")
        if passes > 1 and isinstance(source, Iterator):
            raise ValueError("an iterator is empty after one epoch: pass a function that makes a new one each time")
        self._net = net
        self._objective = objective
        self.count = 0  # of batches, unless it does not tell
        with suppress(NotImplementedError):
            self.count = operator.length_hint(source)
        self._make: Callable[[], Any] = (
            source if callable(source) and not hasattr(source, "__iter__") else lambda: source
        )

    def __iter__(self) -> Iterator[Examples]:
        number = -1
        for number, batch in enumerate(_in_turn(self._make())):
            try:
                if not self._objective.needs_targets and _is_inputs(self._net, batch):
                    batch = (batch,)
                if not isinstance(batch, tuple | list) or not 1 + self._objective.needs_targets <= len(batch) <= 3:
                    raise ValueError(f"expected (x, y) or (x, y, sample_weight), got {type(batch).__name__}")
                examples = Examples.checked(self._net, self._objective, *batch)
            except ValueError as error:
                raise ValueError(f"batch {number}: {error}") from None
            yield examples
        if number < 0:
            raise ValueError("the iterable gave no batches")


def _is_arrays(x: Any) -> bool:
    return hasattr(x, "shape") or isinstance(x, Mapping)


def _is_inputs(net: Network, x: Any) -> bool:
    """Whether it can only be inputs, with no targets beside them."""
    structure = net.engine.model.input_structure
    takes_tuple = bool(structure.keys) and not structure.is_dict
    return _is_arrays(x) or (takes_tuple and isinstance(x, tuple | list) and all(map(_is_arrays, x)))


def _in_turn(batches: Any) -> Iterable[Any]:
    """Python's own iteration by index waits for an IndexError, which many loaders never raise."""
    goes_by_index = getattr(type(batches), "__iter__", None) in (None, Sequence.__iter__)
    if goes_by_index and hasattr(batches, "__len__"):
        return (batches[index] for index in range(len(batches)))
    return batches


Dataset = Examples | Batches


def dataset(
    net: Network, objective: Objective, x: Any, y: Any = None, sample_weight: Any = None, *, passes: int = 1
) -> Dataset:
    if y is not None or (not objective.needs_targets and _is_inputs(net, x)):
        return Examples.checked(net, objective, x, y, sample_weight)
    if sample_weight is not None:
        raise ValueError("with an iterable of batches, the weights go in each batch: (x, y, sample_weight)")
    return Batches(net, objective, x, passes)


def validation_dataset(net: Network, objective: Objective, validation: Any, training: Dataset, passes: int) -> Dataset:
    is_short = isinstance(validation, tuple | list) and 1 + objective.needs_targets <= len(validation) <= 3
    is_arrays = is_short and (isinstance(validation, tuple) or _is_inputs(net, validation[0]))
    is_arrays = is_arrays and (objective.needs_targets or not _is_inputs(net, validation))
    try:
        held_out = dataset(net, objective, *(validation if is_arrays else [validation]), passes=passes)
        if isinstance(held_out, Examples) and isinstance(training, Examples):
            held_out.check_columns(training.columns)
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
    return held_out
