"""Numbers with their uncertainty, from a table."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.utils import column_or_1d

from ... import arguments
from ...formulas.losses import BuiltInLoss, loss_with_output, row_losses
from ...formulas.outputs import find_output
from ..inputs import Random, check_targets
from ..scoring import Regressor
from .base import BaseTabular
from .columns import Table
from .features import Floats
from .noise import Noise
from .stages import Task, Trainer


@dataclass(kw_only=True, eq=False, repr=False)
class TabularRegressor(Regressor, BaseTabular):
    """An ensemble of networks for a table as it comes, with nothing to tune.

    time_limit: in seconds. By default the size of the table decides, and a fit repeats exactly.
    members: the number of folds, each with its own networks.
    loss: "squared_error", "absolute_error", "huber", "poisson", or one such as `anymlp.quantile(0.9)`.
    backend: where to train, such as "numpy" or "cupy".
    """

    loss: Any = "squared_error"

    def _fit(self, table: Table, y: Any, trainer: Trainer, random: Random) -> None:
        loss, output = loss_with_output(self.loss)
        if not isinstance(loss, BuiltInLoss) or output not in ("identity", "exp"):
            raise ValueError(f"loss must be one of the built-in losses for numbers, not {loss.name!r}")
        y = column_or_1d(check_targets(self, y, table.rows, "float64"))
        if output == "exp" and y.min() < 0:
            raise ValueError(f"y has {y.min():g} in row {y.argmin()}, but the Poisson loss needs 0 or more")
        # A wild target must not set the units of a loss that was chosen to withstand it.
        usual = y if loss.name in ("squared_error", "poisson") else _tamed(y)
        self._offset = 0.0 if output == "exp" else float(usual.mean())
        self._unit = float(y.mean() if output == "exp" else usual.std())
        scaled = (y - self._offset) / (self._unit or 1.0)
        features, folds, originals = self._encode(
            table, y, (usual[:, None] - self._offset) / (self._unit or 1.0), random
        )

        def loss_of(logits: Floats) -> float:
            return float(row_losses(np, find_output(output), loss, logits, scaled[:, None]).mean())

        task = Task(features, scaled, None, folds, loss, output, np.zeros(1))
        self._noise = Noise.fit(task, self._scaled(self._blend(task, trainer, loss_of)), trainer, originals)

    def _scaled(self, logits: Floats) -> Floats:
        return find_output(self.networks_[0].output).value(np, logits)[:, 0]

    def _with_scales(self, X: Any) -> tuple[Floats, Floats]:
        features = self._features(X)
        scaled = self._scaled(self._logits(features))
        return self._offset + self._unit * scaled, self._unit * self._noise.scales(features, scaled)

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """With `return_std`, also the deviation of a new target from the prediction, noise included."""
        if return_std:
            predicted, scales = self._with_scales(X)
            return predicted, scales * self._noise.deviation
        scaled = self._scaled(self._logits(self._features(X)))
        return self._offset + self._unit * scaled

    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[Floats, Floats]:
        """`(low, high)`, between which this share of new targets lies."""
        coverage = arguments.real("coverage", coverage, above=0, below=1)
        predicted, scales = self._with_scales(X)
        low, high = (predicted + scales * error for error in self._noise.quantiles(coverage))
        return np.maximum(low, 0) if self.networks_[0].output == "exp" else low, high


def _tamed(y: Floats) -> Floats:
    low, high = np.quantile(y, [0.05, 0.95], method="nearest")
    return np.clip(y, 2 * low - high, 2 * high - low) if high > low else y
