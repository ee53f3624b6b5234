"""`TabularClassifier`: calibrated class probabilities from a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.utils import column_or_1d

from ..estimators.inputs import check_targets, check_weights
from ..estimators.labels import class_indices, find_classes, with_class_weights
from ..estimators.scoring import Classifier
from ..toolkit import Schema, loss_with_output
from .base import BaseTabular, Fitted, SplitModel
from .blend import Blend
from .docstrings import with_shared_text
from .encoding import MAX_ENCODED_TARGETS, Encoding
from .ensemble import NetworkTrainer
from .features import FloatArray
from .importances import permutation_importances
from .model import Assessment, Classification
from .rows import Ids, TableRows, effective_rows
from .saving import CLASSIFIER
from .task import LearningTask, log_losses, store_features

_MAX_CLASSES = 1000


@with_shared_text
@dataclass(kw_only=True, eq=False, repr=False)
class TabularClassifier(Classifier, BaseTabular[Classification]):
    """An ensemble of networks that classifies the rows of a table, with nothing to tune.

    $table_method Probabilities are calibrated on the out-of-fold predictions by temperature scaling (Guo et
    al. 2017).

    Parameters
    ----------
    $table_parameters
    class_weight : dict or "balanced", optional
        A weight for each label, or weights that make all classes count the same. The probabilities are then
        those of the weighted classes.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        The labels, sorted.
    oof_prediction_ : ndarray of shape (n_samples, n_classes)
        The out-of-fold probabilities of each row of the fit. Files and pickles leave it out.
    oof_score_ : float
        Their accuracy.
    $table_attributes

    Examples
    --------
    >>> from anymlp.sklearn import TabularClassifier
    >>> X = [{"town": ["Bern", "Oslo"][i % 2], "area": 20 + i} for i in range(100)]
    >>> y = ["large" if row["area"] > 70 else "small" for row in X]
    >>> model = TabularClassifier(members=2, random_state=0).fit(X, y)
    >>> model.predict([{"town": "Oslo", "area": 110}]).tolist()
    ['large']
    >>> model.columns_
    {'town': 'categories', 'area': 'numbers'}
    """

    class_weight: Any = None

    _schema: ClassVar[Schema] = Schema(
        CLASSIFIER, "time_limit members cv backend random_state class_weight", effort=1.0, progress=None
    )

    def _targets(self, y: Any, weights: FloatArray) -> NDArray[Any]:
        y = column_or_1d(check_targets(self, y, rows := len(weights), None))
        self.classes_ = find_classes(y)
        if len(self.classes_) > _MAX_CLASSES:
            raise ValueError(f"y has {len(self.classes_):,} classes, but the limit is {_MAX_CLASSES:,}")
        check_weights(with_class_weights(self.class_weight, y, self.classes_, weights), rows, "class_weight")
        return class_indices(y, self.classes_)

    def _weights(self, rows: TableRows) -> FloatArray:
        """The sample weights times the class weights."""
        weights = rows.weights
        if self.class_weight == "balanced":
            totals = np.bincount(rows.y, weights)
            weights = totals.sum() / np.count_nonzero(totals) / totals[rows.y] * weights
        else:
            weights = with_class_weights(self.class_weight, self.classes_[rows.y], self.classes_, weights)
        return np.maximum(weights, 1e-12 * (weights.max() or 1))  # so that no fold has the weight 0

    def _fit(self, rows: TableRows, folds: Ids, trainer: NetworkTrainer) -> Fitted[Classification]:
        labels, weights = rows.y, self._weights(rows)
        totals = np.bincount(labels, weights, minlength=max(2, len(self.classes_)))
        commonest = np.argsort(-totals)[: min(len(totals) - 1, MAX_ENCODED_TARGETS)]
        encoding, features = Encoding.fit(rows, labels[:, None] == commonest, folds)
        baseline = np.log(np.maximum(totals / totals.sum(), 1e-9))
        inputs, loss = store_features(features, trainer.backend), loss_with_output("cross_entropy")
        task = LearningTask(inputs, encoding.layout, labels, weights, folds, *loss, baseline)
        blend, logits = Blend.fit(task, trainer.train_all(task))
        independent = effective_rows(rows.groups, task.losses(logits))
        factor = _fit_inverse_temperature(logits, labels, weights, independent)
        scaled = blend._replace(shares=factor * blend.shares)
        importances = permutation_importances(scaled, factor * logits, task, features, trainer.random)
        return Classification(encoding, blend, self.classes_, factor, Assessment(importances)), logits, task

    def _scores(self, y: NDArray[Any], predictions: FloatArray, weights: FloatArray) -> dict[str, float]:
        own, present = np.maximum(predictions[np.arange(len(y)), y], 1e-300), np.unique(y)
        scores = {"accuracy": accuracy_score(y, predictions.argmax(axis=1), sample_weight=weights)}
        scores["log loss"] = np.average(-np.log(own), weights=weights)
        if len(present) > 1:  # each class against the rest. With two, both areas are the same
            classes = present[1:] if len(present) == 2 else present
            areas = [roc_auc_score(y == k, predictions[:, k], sample_weight=weights) for k in classes]
            scores["AUC"] = np.mean(areas)
        return scores

    def _calibrated(self, model: Classification, tested: list[SplitModel[Classification]]) -> Classification:
        logits = np.concatenate([own.inverse_temperature * own.blend.logits(x) for own, *_, x in tested])
        labels, weights = np.hstack([(each.test.y, self._weights(each.test)) for each in tested])
        factor = _fit_inverse_temperature(logits, labels.astype(np.intp), weights, len(labels))
        return model._replace(inverse_temperature=model.inverse_temperature * min(1.0, factor))

    @with_shared_text
    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """Predict the calibrated probability of each class.

        Parameters
        ----------
        $table_X

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The probabilities, in the order of `classes_`.

        $table_errors
        """
        features = self._features(X)
        return self._model.predict(features)

    @with_shared_text
    def predict(self, X: Any) -> NDArray[Any]:
        """Predict the most probable class of each row.

        Parameters
        ----------
        $table_X

        Returns
        -------
        ndarray of shape (n_samples,)
            Labels from `classes_`.

        $table_errors
        """
        choices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[choices]


def _fit_inverse_temperature(logits: FloatArray, y: Ids, weights: FloatArray, independent: float) -> float:
    """Temperature scaling: the factor on the logits that minimises the log loss.

    `independent` is the effective number of rows.
    """

    # A weak prior on the log temperature keeps it finite on separable data.
    def cost(factor: float) -> float:
        loss = float(np.average(log_losses(factor * logits, y), weights=weights))
        return loss + np.log(factor) ** 2 / independent

    return float(minimize_scalar(cost, bounds=(0.05, 5)).x)
