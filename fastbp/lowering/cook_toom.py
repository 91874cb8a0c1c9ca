"""The matrices of Winograd's minimal filtering, y = Aᵀ·((G·filter) ⊙ (Bᵀ·x)), from their interpolation points."""

from functools import cache
from typing import NamedTuple

import numpy as np

from fastbp.kernels.winograd import Transform

# By tile size; ∞ is the last point of each. Those of 5 and 6 give about the least `bulk`, and so the least rounding.
POINTS: dict[int, list[float]] = {
    1: [],
    4: [0, 1, -1],
    5: [0, 0.75, -0.75, 1.75],
    6: [0, 0.625, -0.625, 1.5, -1.5],
    8: [0, 1, -1, 0.5, -0.5, 2, -2],
}


class Matrices(NamedTuple):
    """The transforms along one axis."""

    source: Transform  # Bᵀ
    filter: Transform  # G
    result: Transform  # Aᵀ

    def adjoint(self) -> Matrices:
        """From δ to the gradients of the overlapping input tiles."""
        return Matrices(self.result.transposed(), self.filter, self.source.transposed())

    def for_gradient(self) -> Matrices:
        """From the source and a partner of the result's shape to the filter's gradient."""
        return Matrices(self.source, self.result.transposed(), self.filter.transposed())

    @cache  # noqa: B019
    def bulk(self) -> float:
        """Σ leverage·|spectrum| over the size of a result, where the two factors are white noise."""
        source, filters, result = (np.array(transform.matrix) for transform in self)
        spectrum = np.linalg.norm(source, axis=1) * np.linalg.norm(filters, axis=1)
        terms = np.einsum("of,fi,fk->oik", result, source, filters)
        return float(spectrum @ self.result.leverages() / np.sqrt(np.square(terms).sum(axis=(1, 2)).mean()))


def _powers(points: list[float], count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` coefficients at the points and at ∞."""
    return np.vstack([np.vander(np.array(points, float), count, increasing=True), np.eye(count)[-1]])


@cache
def matrices(tile: int, taps: int) -> Matrices:
    """For `tile` inputs, and so tile − taps + 1 outputs."""
    points, polynomial = POINTS[tile], np.polynomial.polynomial
    vanishing = [polynomial.polyfromroots(points[:i] + points[i + 1 :]) for i in range(tile)]
    image = np.array([np.pad(row, (0, tile - len(row))) for row in vanishing])
    scales = [polynomial.polyval(point, row) for point, row in zip(points, vanishing, strict=False)]
    filters, results = _powers(points, taps) / np.array([*scales, 1])[:, None], _powers(points, tile - taps + 1)
    return Matrices(*(Transform(tuple(map(tuple, array.tolist()))) for array in (image, filters, results.T)))
