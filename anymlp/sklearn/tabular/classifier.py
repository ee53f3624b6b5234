"""Calibrated probabilities of classes, from a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.utils import column_or_1d

from ...formulas.losses import cross_entropy
from ..inputs import check_targets, check_weights
from ..labels import class_numbers, find_classes, with_class_weights
from ..scoring import Classifier
from .base import BaseTabular, Trial, encoded
from .encoding import MAX_EFFECTS
from .entities import Ids, effective_rows
from .features import Floats
from .model import Blend, Classification
from .rows import Rows
from .saving import CLASSIFIER
from .stages import Task, Trainer, stop_jointly

_MAX_CLASSES = 1000


@dataclass(kw_only=True, eq=False, repr=False)
class TabularClassifier(Classifier, BaseTabular[Classification]):
    """An ensemble of networks for a table as it comes, with nothing to tune.

    time_limit: in seconds. By default the size of the table decides, and a fit repeats exactly.
    members: the number of folds, each with its own networks.
    cv: a scikit-learn splitter, such as `TimeSeriesSplit()`, that holds rows out as new ones will come.
    class_weight: "balanced", or a dict from labels to weights. It tilts the probabilities too.
    backend: where to train, such as "numpy" or "cupy".

    After a fit, `columns_` says how each column was read, or that it is "unused".
    """

    class_weight: Any = None

    _KIND = CLASSIFIER

    def _targets(self, y: Any, rows: int, weights: Floats | None) -> NDArray[Any]:
        y = column_or_1d(check_targets(self, y, rows, None))
        self.classes_ = find_classes(y)
        if len(self.classes_) > _MAX_CLASSES:
            raise ValueError(f"y has {len(self.classes_):,} classes, but the limit is {_MAX_CLASSES:,}")
        check_weights(with_class_weights(self.class_weight, y, self.classes_, weights), rows, "class_weight")
        return class_numbers(y, self.classes_)

    def _weights(self, rows: Rows) -> Floats | None:
        """The rows' own, times those of their classes."""
        weights = rows.weights
        if self.class_weight == "balanced":
            totals = np.bincount(rows.y, weights)
            weights = (
                totals.sum() / np.count_nonzero(totals) / totals[rows.y] * (1 if weights is None else weights)
            )
        else:
            weights = with_class_weights(self.class_weight, self.classes_[rows.y], self.classes_, weights)
        return None if weights is None else np.maximum(weights, 1e-12 * (weights.max() or 1))  # no empty fold

    def _fit(self, rows: Rows, folds: Ids, trainer: Trainer) -> Classification:
        labels, weights = rows.y, self._weights(rows)
        totals = np.bincount(labels, weights, minlength=max(2, len(self.classes_)))
        commonest = np.argsort(-totals)[: min(len(totals) - 1, MAX_EFFECTS)]
        encoding, _, inputs, held_out = encoded(rows, labels[:, None] == commonest, folds)
        start = np.log(np.maximum(totals / totals.sum(), 1e-9))
        jointly = stop_jointly(rows.owners.entities, held_out.shape[1])
        task = Task(inputs, labels, weights, held_out, cross_entropy(), "softmax", start, jointly)
        blend, logits = Blend.fit(task, trainer, lambda logits: _log_loss(logits, labels, weights))
        losses = log_softmax(logits, axis=1)[np.arange(len(labels)), labels]
        sharpness = _sharpness(logits, labels, weights, effective_rows(rows.owners.entities, losses))
        return Classification(encoding, blend, self.classes_, sharpness)

    def _calibrated(self, model: Classification, trials: list[Trial[Classification]]) -> Classification:
        logits = np.concatenate(
            [each.model.sharpness * each.model.blend.logits(each.features) for each in trials]
        )
        labels = np.concatenate([trial.test.y for trial in trials])
        weights = [each for trial in trials if (each := self._weights(trial.test)) is not None]
        joint = np.concatenate(weights) if weights else None
        factor = _sharpness(logits, labels, joint, len(labels))
        return model._replace(sharpness=model.sharpness * min(1.0, factor))

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        """The probability of each of `classes_`, (rows, classes)."""
        features = self._features(X)
        return softmax(
            self._model.sharpness * self._model.blend.logits(features)[:, : len(self.classes_)], axis=1
        )

    def predict(self, X: Any) -> NDArray[Any]:
        """The most probable class of each row."""
        choices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[choices]


def _log_loss(logits: Floats, labels: NDArray[Any], weights: Floats | None) -> float:
    return -float(np.average(log_softmax(logits, axis=1)[np.arange(len(labels)), labels], weights=weights))


def _sharpness(logits: Floats, labels: NDArray[Any], weights: Floats | None, independent: float) -> float:
    """The factor on the logits that does best on these rows, which count as so many `independent` ones."""

    # Separable classes would drive it up without end, so one row's worth of doubt holds it.
    def cost(factor: float) -> float:
        return _log_loss(factor * logits, labels, weights) + np.log(factor) ** 2 / independent

    return float(minimize_scalar(cost, bounds=(0.05, 5)).x)
