"""scikit-learn's two mixins, with a `score` that takes the device arrays that `fit` takes."""

from collections.abc import Callable
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from ..data.checks import require_same_columns
from ..data.inputs import column_names
from .inputs import check_weights, complete, on_host


def _score(metric: Callable[..., Any], estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    predicted = estimator.predict(X)
    require_same_columns("y", column_names(y), getattr(estimator, "_target_columns", None))
    y = y if hasattr(y, "toarray") else complete("y", y, are_labels=metric is accuracy_score)
    return float(metric(y, on_host(predicted), sample_weight=check_weights(sample_weight, y.shape[0])))


class Classifier(ClassifierMixin):  # type: ignore[misc]
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy."""
        return _score(accuracy_score, self, X, y, sample_weight)


class Regressor(RegressorMixin):  # type: ignore[misc]
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R²."""
        return _score(r2_score, self, X, y, sample_weight)
