"""What `fit` and `evaluate` go over: arrays, a chosen part of their rows, or an iterable of batches."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from fastbp.checks import real_number
from fastbp.data import Rows, input_rows
from fastbp.network import Network
from fastbp.training.loss import Loss, Targets


class Examples(NamedTuple):
    """Checked inputs and targets. `order` holds the numbers of the rows to use, if not all in turn."""

    x: Rows
    targets: Targets
    order: np.ndarray | None = None

    @staticmethod
    def checked(net: Network, loss: Loss, x: Any, y: Any, sample_weight: Any = None) -> "Examples":
        rows = input_rows(x, net.input_shape)
        if not rows.shape[0]:
            raise ValueError("x has no rows")
        return Examples(rows, loss.targets(y, sample_weight, rows.shape[0], net.output_shape))

    @property
    def size(self) -> int:
        return self.x.shape[0] if self.order is None else len(self.order)

    def shuffled(self, rng: np.random.Generator) -> "Examples":
        return self._replace(order=rng.permutation(self.size if self.order is None else self.order))

    def split(self, fraction: float, rng: np.random.Generator) -> tuple["Examples", "Examples"]:
        """Training rows and a random `fraction` for validation, neither of them copied."""
        held = round(self.size * real_number(fraction, "validation", 0, 1))
        if not 0 < held < self.size:
            raise ValueError(f"validation={fraction} of {self.size} rows leaves one of the two sets empty")
        order = rng.permutation(self.size)
        return self._replace(order=np.sort(order[held:])), self._replace(order=np.sort(order[:held]))


class Batches:
    """An iterable of (x, y) or (x, y, sample_weight), or a function that returns one for each pass."""

    def __init__(self, net: Network, loss: Loss, source: Any, passes: int) -> None:
        if hasattr(source, "shape") or not (
            callable(source) or hasattr(source, "__iter__") or hasattr(source, "__getitem__")
        ):
            raise ValueError(f"expected x and y, or an iterable of (x, y) batches, got a lone {type(source).__name__}")
        if passes > 1 and isinstance(source, Iterator):
            raise ValueError("an iterator is empty after one epoch: pass a function that makes a new one each time")
        self._net, self._loss = net, loss
        self._make: Callable[[], Any] = (
            source if callable(source) and not hasattr(source, "__iter__") else lambda: source
        )

    def __iter__(self) -> Iterator[Examples]:
        number = -1
        for number, batch in enumerate(self._make()):
            try:
                if not isinstance(batch, tuple | list) or len(batch) not in (2, 3):
                    raise ValueError(f"expected (x, y) or (x, y, sample_weight), got {type(batch).__name__}")
                examples = Examples.checked(self._net, self._loss, *batch)
            except ValueError as error:
                raise ValueError(f"batch {number}: {error}") from None
            yield examples
        if number < 0:
            raise ValueError("the iterable gave no batches")


Dataset = Examples | Batches


def dataset(net: Network, loss: Loss, x: Any, y: Any = None, sample_weight: Any = None, *, passes: int = 1) -> Dataset:
    if y is not None:
        return Examples.checked(net, loss, x, y, sample_weight)
    if sample_weight is not None:
        raise ValueError("with an iterable of batches, the weights go in each batch: (x, y, sample_weight)")
    return Batches(net, loss, x, passes)


def validation_dataset(net: Network, loss: Loss, validation: Any, passes: int) -> Dataset:
    is_short = isinstance(validation, tuple | list) and len(validation) in (2, 3)
    is_arrays = is_short and (isinstance(validation, tuple) or hasattr(validation[0], "shape"))
    try:
        return dataset(net, loss, *(validation if is_arrays else [validation]), passes=passes)
    except ValueError as error:
        raise ValueError(f"validation: {error}") from None
