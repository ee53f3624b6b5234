"""scikit-learn's two mixins, with a `score` that accepts GPU arrays as `fit` does."""

from collections.abc import Callable
from typing import Any

from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score

from ..toolkit import column_names, require_same_columns
from .docstrings import SAMPLE_WEIGHT, shared_text
from .inputs import check_weights, checked_array, on_host

with_shared_text = shared_text(
    score_parameters=f"""\
Parameters
----------
X : array-like of shape (n_samples, n_features)
    The inputs, as `predict` takes them.
y : array-like of shape (n_samples,) or (n_samples, n_outputs)
    The true targets.
{SAMPLE_WEIGHT}"""
)


def _score(metric: Callable[..., Any], estimator: Any, X: Any, y: Any, sample_weight: Any) -> float:
    predicted = estimator.predict(X)
    require_same_columns("y", column_names(y), getattr(estimator, "_target_columns", None))
    y = y if hasattr(y, "toarray") else checked_array("y", y, are_labels=metric is accuracy_score)
    return float(metric(y, on_host(predicted), sample_weight=check_weights(sample_weight, y.shape[0])))


class Classifier(ClassifierMixin):  # type: ignore[misc]
    @with_shared_text
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute the accuracy of the predictions.

        $score_parameters

        Returns
        -------
        float
            The weighted share of rows that are right. With several labels, all of a row's must be right.
        """
        return _score(accuracy_score, self, X, y, sample_weight)


class Regressor(RegressorMixin):  # type: ignore[misc]
    @with_shared_text
    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Compute R², the coefficient of determination of the predictions.

        $score_parameters

        Returns
        -------
        float
            1 for perfect predictions, and 0 for the mean of y. Several outputs are averaged.
        """
        return _score(r2_score, self, X, y, sample_weight)
