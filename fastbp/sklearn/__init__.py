"""`MLPClassifier` and `MLPRegressor`, in place of those of `sklearn.neural_network`."""

from fastbp.support.extras import import_extra

import_extra("sklearn", "scikit-learn", "fastbp.sklearn")

from fastbp.sklearn.estimators import MLPClassifier, MLPRegressor  # noqa: E402

__all__ = ["MLPClassifier", "MLPRegressor"]
