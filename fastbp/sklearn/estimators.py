"""The two estimators. scikit-learn's manual describes their parameters, and docs/scikit-learn.md the added ones."""

from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
from scipy.special import expit, softmax
from sklearn import neural_network
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.preprocessing import LabelBinarizer, StandardScaler
from sklearn.utils import compute_class_weight, compute_sample_weight
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target, unique_labels

from fastbp.sklearn.base import BaseMLP
from fastbp.sklearn.samples import Samples, dense


def _is_stochastic(mlp: BaseMLP) -> bool:
    return mlp.solver != "lbfgs"


@dataclass(eq=False, repr=False)
class MLPClassifier(ClassifierMixin, BaseMLP):
    """scikit-learn's multi-layer perceptron classifier, with additions such as `dropout` and `class_weight`."""

    class_weight: Any = field(default=None, kw_only=True)

    peer = neural_network.MLPClassifier
    loss = "log_loss"  # as in scikit-learn, an attribute but no parameter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    @available_if(_is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None, classes: Any = None) -> Self:
        """One epoch on this data. The first call must list all the `classes`."""
        if not hasattr(self, "classes_"):
            if classes is None:
                raise ValueError("classes must be passed on the first call to partial_fit")
            self._learn_classes(y if type_of_target(y).startswith("multilabel") else classes)
        elif classes is not None and not np.array_equal(self.classes_, unique_labels(classes)):
            raise ValueError(f"classes={classes!r} differs from the first call's {self.classes_!r}")
        return self._fit(X, y, sample_weight, None, incremental=True)

    def _learn_classes(self, y: Any) -> None:
        self._label_binarizer = LabelBinarizer().fit(y)
        self.classes_ = self._label_binarizer.classes_

    def _targets(self, y: Any, reset: bool, incremental: bool) -> np.ndarray:
        if reset and not incremental:
            self._learn_classes(y)
        elif not incremental and set(found := unique_labels(y)) != set(self.classes_):
            raise ValueError(  # in scikit-learn's words, which its tests match
                "warm_start can only be used where `y` has the same classes as in the previous call to fit. "
                f"Previously got {self.classes_}, `y` has {found}"
            )
        elif unknown := set(unique_labels(y).tolist()) - set(self.classes_.tolist()):
            raise ValueError(f"y has classes {sorted(unknown)} that are not in classes_, {self.classes_}")
        if y.ndim > 1 or len(self.classes_) == 1 or self._label_binarizer.y_type_.startswith("multilabel"):
            return self._label_binarizer.transform(y).astype(bool)
        # `transform` would check y twice more, which takes a third of a short fit.
        one_hot = np.searchsorted(self.classes_, y)[:, None] == np.arange(len(self.classes_))
        return one_hot[:, 1:] if len(self.classes_) == 2 else one_hot

    def _output_activation(self) -> str:
        return "softmax" if self._label_binarizer.y_type_ == "multiclass" else "logistic"

    def _with_class_weights(self, weights: np.ndarray | None, y: np.ndarray, incremental: bool) -> np.ndarray | None:
        if self.class_weight is None:
            return weights
        if incremental and self.class_weight == "balanced":
            raise ValueError("partial_fit cannot balance classes that it has not all seen: pass class_weight as a dict")
        if y.ndim == 2:
            by_class = compute_sample_weight(self.class_weight, y)
        else:
            by_class = compute_class_weight(self.class_weight, classes=self.classes_, y=y, sample_weight=weights)
            by_class = by_class[np.searchsorted(self.classes_, y)]
        return by_class if weights is None else by_class * weights

    def _probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return softmax(outputs, axis=1) if self.out_activation_ == "softmax" else expit(outputs)

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        return self._label_binarizer.inverse_transform(outputs, threshold=0)

    def _default_score(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        if self.out_activation_ == "softmax":
            return float(np.average(outputs.argmax(axis=1) == targets.argmax(axis=1), weights=weights))
        return float(np.average(((outputs > 0) == targets).all(axis=1), weights=weights))

    def predict_proba(self, X: Any) -> np.ndarray:
        probabilities = self._probabilities(self._outputs(X))
        return np.hstack([1 - probabilities, probabilities]) if self.n_outputs_ == 1 else probabilities

    def predict_log_proba(self, X: Any) -> np.ndarray:
        return np.log(self.predict_proba(X))


@dataclass(eq=False, repr=False)
class _LossFirst:
    loss: str = "squared_error"


@dataclass(eq=False, repr=False)
class MLPRegressor(RegressorMixin, BaseMLP, _LossFirst):
    """scikit-learn's multi-layer perceptron regressor, with additions such as `dropout` and `scoring`."""

    scale_targets: bool = field(default=False, kw_only=True)

    peer = neural_network.MLPRegressor

    def _scaling_of(self, samples: Samples) -> tuple[np.ndarray, np.ndarray] | None:
        if not self.scale_targets:
            return None
        scaler = StandardScaler().fit(samples.targets.astype(np.float64), sample_weight=samples.weights)
        return scaler.mean_, scaler.scale_

    @available_if(_is_stochastic)
    def partial_fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """One epoch on this data."""
        if self.scale_targets and not hasattr(self, "coefs_") and np.shape(y)[:1] == (1,):
            raise ValueError("scale_targets takes the targets' spread from the first call, which needs several rows")
        return self._fit(X, y, sample_weight, None, incremental=True)

    def _targets(self, y: Any, reset: bool, incremental: bool) -> np.ndarray:
        if self.loss == "poisson" and y.min() < 0:
            raise ValueError(f"the Poisson loss needs targets of at least 0, got {y.min()}")
        return dense(y).reshape(y.shape[0], -1)

    def _output_activation(self) -> str:
        return "exp" if self.loss == "poisson" else "identity"

    def _decisions(self, outputs: np.ndarray) -> np.ndarray:
        values = np.exp(outputs) if self.out_activation_ == "exp" else outputs
        return values.ravel() if values.shape[1] == 1 else values

    def _default_score(self, targets: np.ndarray, outputs: np.ndarray, weights: np.ndarray | None) -> float:
        return r2_score(targets, self._decisions(outputs), sample_weight=weights)
