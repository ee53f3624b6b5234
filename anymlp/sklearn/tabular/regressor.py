"""Numbers with their uncertainty, from a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import column_or_1d

from ... import arguments
from ...formulas.activations import find_output
from ...formulas.losses import loss_with_output, row_losses
from ..inputs import check_targets
from ..scoring import Regressor
from . import privacy
from .base import BaseTabular, Trial, encoded
from .entities import Ids
from .features import Floats
from .intervals import CHECKED_COVERAGE, Doubt, Drift, Noise
from .model import Blend, Regression
from .rows import Rows
from .saving import REGRESSOR
from .stages import Task, Trainer, stop_jointly


@dataclass(kw_only=True, eq=False, repr=False)
class TabularRegressor(Regressor, BaseTabular[Regression]):
    """An ensemble of networks for a table as it comes, with nothing to tune.

    time_limit: in seconds. By default the size of the table decides, and a fit repeats exactly.
    members: the number of folds, each with its own networks.
    cv: a scikit-learn splitter, such as `TimeSeriesSplit()`, that holds rows out as new ones will come.
    loss: "squared_error", "absolute_error", "huber", "poisson", or one such as `anymlp.quantile(0.9)`.
    backend: where to train, such as "numpy" or "cupy".

    After a fit, `columns_` says how each column was read, or that it is "unused".
    """

    loss: Any = "squared_error"

    _KIND = REGRESSOR

    def _targets(self, y: Any, rows: int, weights: Floats | None) -> NDArray[Any]:
        y = column_or_1d(check_targets(self, y, rows, "float64"))
        if loss_with_output(self.loss)[1] == "exp" and y.min() < 0:
            raise ValueError(f"y has {y.min():g} in row {y.argmin()}, but the Poisson loss needs 0 or more")
        return y

    def _fit(self, rows: Rows, folds: Ids, trainer: Trainer) -> Regression:
        loss, output = loss_with_output(self.loss)
        # A wild target must not set the units of a loss that was chosen to withstand it.
        usual = rows.y if loss.name in ("squared_error", "poisson") else _tamed(rows.y)
        offset, unit = _units(usual, privacy.bounded(rows.weights, len(usual)), output)
        scaled = (rows.y - offset) / (unit or 1.0)
        encoding, features, inputs, held_out = encoded(rows, (usual[:, None] - offset) / (unit or 1.0), folds)

        def loss_of(logits: Floats) -> float:
            losses = row_losses(np, find_output(output), loss, logits, scaled[:, None])
            return float(np.average(losses[:, 0], weights=rows.weights))

        jointly = stop_jointly(rows.owners.entities, held_out.shape[1])
        task = Task(inputs, scaled, rows.weights, held_out, loss, output, np.zeros(1), jointly)
        blend, logits = Blend.fit(task, trainer, loss_of)
        noise = Noise.fit(task, blend.values(logits), trainer, rows.owners)
        return Regression(encoding, blend, offset, unit, noise, Doubt.fit(*blend, features), Drift())

    def _calibrated(self, model: Regression, trials: list[Trial[Regression]]) -> Regression:
        splits = [
            (
                trial.test.y,
                privacy.bounded(trial.test.weights, len(trial.test.y)),
                *trial.model.noise_interval(trial.features, CHECKED_COVERAGE),
            )
            for trial in trials
        ]
        last = (
            model.encoding.features_of(rows.columns, len(rows.y))
            for rows in (trials[0].train, trials[0].test)
        )
        return model._replace(drift=Drift.fit(splits, *last))

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """A number for each row.

        With `return_std`, also the deviation of a new target from the prediction, noise included.
        """
        features = self._features(X)
        return self._model.with_deviation(features) if return_std else self._model.predict(features)

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Floats, Floats]:
        """`(low, high)`, between which this share of new targets lies."""
        coverage, features = arguments.real("coverage", coverage, above=0, below=1), self._features(X)
        low, high = self._model.interval(features, coverage)
        return (np.maximum(low, 0), np.maximum(high, 0)) if self._model.blend.output == "exp" else (low, high)


def _units(y: Floats, weights: Floats, output: str) -> tuple[float, float]:
    """The offset and the unit of the networks' targets."""
    mean = np.average(y, weights=weights)
    if output == "exp":
        return 0.0, float(privacy.rounded(mean))
    if (y == y[0]).all():
        return float(y[0]), 0.0
    deviation = np.sqrt(np.average((y - mean) ** 2, weights=weights))
    return float(privacy.rounded(mean, deviation)), float(privacy.rounded(deviation))


def _tamed(y: Floats) -> Floats:
    low, high = np.quantile(y, [0.05, 0.95], method="nearest")
    return np.clip(y, 2 * low - high, 2 * high - low) if high > low else y
