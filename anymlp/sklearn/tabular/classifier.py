"""Calibrated probabilities of classes, from a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax
from sklearn.utils import column_or_1d

from ...formulas.losses import cross_entropy
from ..inputs import Random, check_targets, check_weights
from ..labels import class_numbers, find_classes, with_class_weights
from ..scoring import Classifier
from .base import BaseTabular
from .columns import Table
from .encoding import MOST_EFFECTS
from .features import Floats
from .stages import Task, Trainer

_MOST_CLASSES = 1000


@dataclass(kw_only=True, eq=False, repr=False)
class TabularClassifier(Classifier, BaseTabular):
    """An ensemble of networks for a table as it comes, with nothing to tune.

    time_limit: in seconds. By default the size of the table decides, and a fit repeats exactly.
    members: the number of folds, each with its own networks.
    class_weight: "balanced", or a dict from labels to weights. It tilts the probabilities too.
    backend: where to train, such as "numpy" or "cupy".
    """

    class_weight: Any = None

    def _fit(self, table: Table, y: Any, trainer: Trainer, random: Random) -> None:
        y = column_or_1d(check_targets(self, y, table.rows, None))
        self.classes_ = find_classes(y)
        if len(self.classes_) > _MOST_CLASSES:
            raise ValueError(f"y has {len(self.classes_):,} classes, but the limit is {_MOST_CLASSES:,}")
        weights = check_weights(
            with_class_weights(self.class_weight, y, self.classes_, None), len(y), "class_weight"
        )
        labels = class_numbers(y, self.classes_)
        totals = np.bincount(labels, weights, minlength=2)
        commonest = np.argsort(-totals)[: min(len(totals) - 1, MOST_EFFECTS)]
        features, folds, originals = self._encode(table, labels, labels[:, None] == commonest, random)

        def loss_of(logits: Floats) -> float:
            return -float(np.average(log_softmax(logits, axis=1)[np.arange(len(y)), labels], weights=weights))

        start = np.log(np.maximum(totals / totals.sum(), 1e-9))
        floored = (
            None if weights is None else np.maximum(weights, 1e-12 * weights.max())
        )  # no fold may be empty
        logits = self._blend(
            Task(features, labels, floored, folds, cross_entropy(), "softmax", start), trainer, loss_of
        )
        # Separable classes would drive the sharpness up without end, so one row's worth of doubt holds it.
        self._sharpness = float(
            minimize_scalar(lambda s: loss_of(s * logits) + np.log(s) ** 2 / originals, bounds=(0.2, 5)).x
        )

    def predict_proba(self, X: Any) -> NDArray[np.float64]:
        logits = self._logits(self._features(X))[:, : len(self.classes_)]
        return softmax(self._sharpness * logits, axis=1)

    def predict(self, X: Any) -> NDArray[Any]:
        choices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[choices]
