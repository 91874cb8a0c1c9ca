"""Programs catch and filter these errors and warnings by their wording, so it is scikit-learn's."""

import warnings
from typing import Any

DIVERGED = (
    "Solver produced non-finite parameter weights. The input data may contain large values and need to be preprocessed."
)
NOT_CONVERGED = "Stochastic Optimizer: Maximum iterations ({}) reached and the optimization hasn't converged yet."
BATCH_CLIPPED = "Got `batch_size` less than 1 or larger than sample size. It is going to be clipped"
INTERRUPTED = "Training interrupted by user."

_already_shown: dict[Any, Any] = {}


def lbfgs_failed(result: Any, max_iter: int) -> str:
    """For a result of SciPy's `minimize`."""
    lines = [f"lbfgs failed to converge after {result.nit} iteration(s) (status={result.status}):", result.message, ""]
    if result.nit == max_iter:
        lines.append(f"Increase the number of iterations to improve the convergence (max_iter={max_iter}).")
    lines.append("You might also want to scale the data as shown in:")
    lines.append("    https://scikit-learn.org/stable/modules/preprocessing.html")
    return "\n".join(lines)


def warn(mlp: Any, message: str, category: type[Warning] = UserWarning) -> None:
    """In the name of scikit-learn's module, since programs also filter with `module="sklearn"`."""
    warnings.warn_explicit(message, category, __file__, 0, mlp.peer.__module__, _already_shown)
