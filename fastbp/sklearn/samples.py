"""An estimator's training data, once it has been checked."""

from typing import Any, NamedTuple

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils import check_array


class Samples(NamedTuple):
    X: Any
    y: np.ndarray  # as it was given, but dense
    targets: np.ndarray  # (n, outputs)
    weights: np.ndarray | None

    def split(self, fraction: float, is_stratified: bool, rng: np.random.RandomState) -> list[Samples]:
        """The training and the validation samples, as scikit-learn would draw them."""
        options = {"random_state": rng, "test_size": fraction, "stratify": self.targets if is_stratified else None}
        try:
            halves = train_test_split(np.arange(len(self.y)), **options)
            if len(halves[1]) < 2:
                raise ValueError("raise validation_fraction, or give more samples")
        except ValueError as error:
            raise ValueError(f"The validation set is too small: {error}") from None
        return [Samples._make(None if array is None else array[rows] for array in self) for rows in halves]


def dense(y: Any) -> np.ndarray:
    return y.toarray() if hasattr(y, "toarray") else y


def checked_weights(sample_weight: Any, rows: int) -> np.ndarray | None:
    if sample_weight is None:
        return None
    given = np.full(rows, sample_weight) if np.isscalar(sample_weight) else sample_weight
    weights = check_array(given, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (rows,):
        raise ValueError(f"expected sample_weight of shape {(rows,)}, got {weights.shape}")
    if not weights.any():
        raise ValueError("sample_weight is zero for all samples: at least one weight must be non-zero")
    return weights
