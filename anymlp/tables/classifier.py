"""`TabularClassifier`: calibrated class probabilities from a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d

from ..estimators.inputs import check_targets, check_weights
from ..estimators.labels import class_indices, find_classes, with_class_weights
from ..estimators.scoring import Classifier
from ..toolkit import Schema, loss_with_output
from .base import BaseTabular, SplitModel
from .blend import Blend
from .docstrings import with_shared_text
from .encoding import MAX_ENCODED_TARGETS, Encoding
from .ensemble import NetworkTrainer
from .entities import Ids, effective_rows
from .features import FloatArray
from .importances import permutation_importances
from .model import Assessment, Classification
from .rows import TableRows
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

    def _targets(self, y: Any, rows: int, weights: FloatArray | None) -> NDArray[Any]:
        y = column_or_1d(check_targets(self, y, rows, None))
        self.classes_ = find_classes(y)
        if len(self.classes_) > _MAX_CLASSES:
            raise ValueError(f"y has {len(self.classes_):,} classes, but the limit is {_MAX_CLASSES:,}")
        check_weights(with_class_weights(self.class_weight, y, self.classes_, weights), rows, "class_weight")
        return class_indices(y, self.classes_)

    def _weights(self, rows: TableRows) -> FloatArray | None:
        """The sample weights times the class weights."""
        weights = rows.weights
        if self.class_weight == "balanced":
            totals = np.bincount(rows.y, weights)
            weights = (
                totals.sum() / np.count_nonzero(totals) / totals[rows.y] * (1 if weights is None else weights)
            )
        else:
            weights = with_class_weights(self.class_weight, self.classes_[rows.y], self.classes_, weights)
        return (
            None if weights is None else np.maximum(weights, 1e-12 * (weights.max() or 1))
        )  # so no fold has weight 0

    def _fit(self, rows: TableRows, folds: Ids, trainer: NetworkTrainer) -> tuple[Classification, FloatArray]:
        labels, weights = rows.y, self._weights(rows)
        totals = np.bincount(labels, weights, minlength=max(2, len(self.classes_)))
        commonest = np.argsort(-totals)[: min(len(totals) - 1, MAX_ENCODED_TARGETS)]
        encoding, features = Encoding.fit(rows, labels[:, None] == commonest, folds)
        baseline = np.log(np.maximum(totals / totals.sum(), 1e-9))
        inputs = store_features(features, trainer.backend)
        task = LearningTask(
            inputs, encoding.layout, labels, weights, folds, *loss_with_output("cross_entropy"), baseline
        )
        blend, logits = Blend.fit(task, trainer)
        independent = effective_rows(rows.row_ids.entities, task.losses(logits))
        inverse_temperature = _fit_inverse_temperature(logits, labels, weights, independent)
        shares = inverse_temperature * blend.shares
        importances = permutation_importances(
            blend.networks, shares, inverse_temperature * logits, task, features, trainer.random
        )
        model = Classification(encoding, blend, self.classes_, inverse_temperature, Assessment(importances))
        return model, model.probabilities(logits)

    def _score(self, y: NDArray[Any], predictions: FloatArray, weights: FloatArray | None) -> float:
        return float(accuracy_score(y, predictions.argmax(axis=1), sample_weight=weights))

    def _calibrated(
        self, model: Classification, split_models: list[SplitModel[Classification]]
    ) -> Classification:
        logits = np.concatenate(
            [each.model.inverse_temperature * each.model.blend.logits(each.features) for each in split_models]
        )
        labels = np.concatenate([split.test.y for split in split_models])
        weights = [each for split in split_models if (each := self._weights(split.test)) is not None]
        joint = np.concatenate(weights) if weights else None
        factor = _fit_inverse_temperature(logits, labels, joint, len(labels))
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


def _fit_inverse_temperature(
    logits: FloatArray, labels: NDArray[Any], weights: FloatArray | None, independent: float
) -> float:
    """Temperature scaling: the factor on the logits that minimises the log loss.

    `independent` is the effective number of rows.
    """

    # A weak prior on the log temperature keeps it finite on separable data.
    def cost(factor: float) -> float:
        loss = float(np.average(log_losses(factor * logits, labels), weights=weights))
        return loss + np.log(factor) ** 2 / independent

    return float(minimize_scalar(cost, bounds=(0.05, 5)).x)
