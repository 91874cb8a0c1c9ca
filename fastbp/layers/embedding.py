"""A table of learned rows."""

from dataclasses import dataclass

import numpy as np

from fastbp.graph.ops.tables import LookUp
from fastbp.graph.symbolic import Symbolic, emit
from fastbp.layers.base import Layer, Scope, Weight
from fastbp.support.checks import whole_number


@dataclass(frozen=True)
class Embedding(Layer):
    """Ids of (…) → (…, embedding_dim): the rows of a weight of (num_embeddings, embedding_dim), first standard normal.

    Ids are whole numbers from 0 to num_embeddings − 1. The row `padding_idx` starts as zeros, and gets no gradient.
    """

    num_embeddings: int
    embedding_dim: int
    padding_idx: int | None = None

    takes_ids = True

    def __post_init__(self) -> None:
        rows = whole_number(self.num_embeddings, "num_embeddings")
        self._settle(num_embeddings=rows, embedding_dim=whole_number(self.embedding_dim, "embedding_dim"))
        if self.padding_idx is not None:
            self._settle(padding_idx=whole_number(self.padding_idx, "padding_idx", -rows, rows - 1) % rows)

    def _initial(self, rng: np.random.Generator) -> np.ndarray:
        table = rng.standard_normal((self.num_embeddings, self.embedding_dim))
        if self.padding_idx is not None:
            table[self.padding_idx] = 0
        return table

    def apply(self, ids: Symbolic, scope: Scope) -> Symbolic:
        table = scope.weight("weight", Weight((self.num_embeddings, self.embedding_dim), self._initial))
        return emit(LookUp(self.padding_idx), table, ids)
