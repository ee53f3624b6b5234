"""`TabularRegressor`: predictions with calibrated intervals from a table."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error
from sklearn.utils import column_or_1d

from ..estimators.inputs import check_targets
from ..estimators.scoring import Regressor
from ..toolkit import Likelihood, Schema, arguments, backends, loss_with_output, open_array
from . import advice, privacy
from .base import BaseTabular, Fitted, SplitModel
from .blend import Blend
from .docstrings import with_shared_text
from .encoding import Encoding
from .ensemble import NetworkTrainer
from .features import FloatArray
from .importances import permutation_importances
from .intervals import CHECKED_COVERAGE, Drift, Extrapolation, NoiseModel
from .model import Assessment, Regression
from .rows import Ids, TableRows
from .saving import REGRESSOR
from .task import LearningTask, store_features

_AUXILIARY_TARGETS, _AUXILIARY_WEIGHT = 15, 0.7  # their count, and their joint standard deviation


@with_shared_text
@dataclass(kw_only=True, eq=False, repr=False)
class TabularRegressor(Regressor, BaseTabular[Regression]):
    """An ensemble of networks that predicts a number for each row of a table, with nothing to tune.

    $table_method Intervals are normalised cross-conformal intervals (Papadopoulos et al. 2008; Vovk 2015): a
    small network learns the size of the out-of-fold errors.

    Parameters
    ----------
    $table_parameters
    loss : str or Loss, default "squared_error"
        "squared_error", "absolute_error", "huber", "poisson" for counts, "gamma" for amounts above 0,
        "tweedie" for amounts that are often 0, or a built-in loss with settings, such as
        `anymlp.quantile(0.9)` or `anymlp.tweedie(1.3)`.

    Attributes
    ----------
    oof_prediction_ : ndarray of shape (n_samples,)
        The out-of-fold prediction of each row of the fit. Files and pickles leave it out.
    oof_score_ : float
        Their R².
    $table_attributes

    Examples
    --------
    >>> from anymlp.sklearn import TabularRegressor
    >>> X = [{"town": ["Bern", "Oslo"][i % 2], "area": 20 + i} for i in range(100)]
    >>> y = [5 * row["area"] + i % 7 for i, row in enumerate(X)]
    >>> model = TabularRegressor(members=2, random_state=0).fit(X, y)
    >>> model.score(X, y) > 0.95
    True
    >>> low, high = model.predict_interval(X[:3], coverage=0.9)
    >>> (low < high).tolist()
    [True, True, True]
    """

    loss: Any = "squared_error"

    _schema: ClassVar[Schema] = Schema(
        REGRESSOR, "time_limit members cv backend random_state loss", effort=1.0, progress=None
    )

    def _targets(self, y: Any, weights: FloatArray) -> NDArray[Any]:
        y = column_or_1d(check_targets(self, y, len(weights), "float64"))
        if isinstance(loss := loss_with_output(self.loss)[0], Likelihood):
            counted = np.where(weights > 0, y, 1.0)
            open_array("y", counted, backends.host()).refuse_any(loss.refuses, loss.requirement)
        return y

    def _fit(self, rows: TableRows, folds: Ids, trainer: NetworkTrainer) -> Fitted[Regression]:
        loss, output = loss_with_output(self.loss)
        # Under a robust loss, an outlier must not set the scale of the targets.
        clipped = rows.y if loss.name == "squared_error" or output == "exp" else _winsorized(rows.y)
        offset, unit = _units(clipped, privacy.capped_weights(rows.weights), output)
        scaled = (rows.y - offset) / (unit or 1.0)
        encoding, features = Encoding.fit(rows, (clipped[:, None] - offset) / (unit or 1.0), folds)
        inputs, layout = store_features(features, trainer.backend), encoding.layout
        targets = _with_auxiliary_targets(scaled) if loss.name == "squared_error" else None
        task = LearningTask(inputs, layout, scaled, rows.weights, folds, loss, output, np.zeros(1), targets)
        blend, logits = Blend.fit(task, trainer.train_all(task))
        noise, excess = NoiseModel.fit(task, predicted := blend.values(logits), trainer, rows.groups)
        extrapolation = Extrapolation.fit(blend, features, predicted, excess)
        uncertainty = noise, extrapolation, Drift(), bool(rows.y.min() >= 0)
        assessment = Assessment(permutation_importances(blend, logits, task, features, trainer.random))
        return Regression(encoding, blend, offset, unit, *uncertainty, assessment), logits, task

    def _scores(self, y: NDArray[Any], predictions: FloatArray, weights: FloatArray) -> dict[str, float]:
        metrics = {"R²": r2_score, "RMSE": root_mean_squared_error, "MAE": mean_absolute_error}
        return {name: metric(y, predictions, sample_weight=weights) for name, metric in metrics.items()}

    def _widened(self, model: Regression, rows: TableRows, logits: FloatArray) -> Regression:
        low, high = model.noise_interval(model.encoding.features_of(rows.columns), CHECKED_COVERAGE)
        # Widen the errors, since few groups understate the deviation of a new one.
        errors = (rows.y - model.outputs(logits)) * np.sqrt(1 + 4 / (rows.groups.max() + 1))
        split = (low + high) / 2 + errors, rows.weights, low, high
        return model._replace(drift=model.drift.covering([split]))

    def _calibrated(self, model: Regression, tested: list[SplitModel[Regression]]) -> Regression:
        splits = [(t.y, t.weights, *own.noise_interval(x, CHECKED_COVERAGE)) for own, _, t, x in tested]
        last = (model.encoding.features_of(rows.columns) for rows in (tested[0].train, tested[0].test))
        return model._replace(drift=model.drift.covering(splits).with_horizon(*last))

    def _advice(self, given: TableRows) -> list[str]:
        found, (loss, _) = super()._advice(given), loss_with_output(self.loss)
        if loss.name in ("squared_error", "poisson"):  # the others are robust, or are meant for long tails
            found += advice.on_gross_targets(given, self._oof_prediction)
        return found

    @with_shared_text
    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Predict the target of each row.

        Parameters
        ----------
        $table_X
        return_std : bool, default False
            Whether to return standard deviations too.

        Returns
        -------
        predictions : ndarray of shape (n_samples,)
            In the units of y.
        std : ndarray of shape (n_samples,)
            The standard deviation of a new target around its prediction, noise included. Only returned with
            `return_std`.

        $table_errors
        """
        features = self._features(X)
        return self._model.with_deviation(features) if return_std else self._model.predict(features)

    @with_shared_text
    def predict_interval(self, X: Any, coverage: float = 0.9) -> tuple[FloatArray, FloatArray]:
        """Predict an interval for the target of each row.

        It widens for numbers outside the range of the fit, and for unseen levels.

        Parameters
        ----------
        $table_X
        coverage : float, default 0.9
            The share of new targets that should lie in their intervals, above 0 and below 1.

        Returns
        -------
        low : ndarray of shape (n_samples,)
            The lower bounds.
        high : ndarray of shape (n_samples,)
            The upper bounds.

        $table_errors
        """
        coverage, features = arguments.real("coverage", coverage, above=0, below=1), self._features(X)
        return self._model.interval(features, coverage)


def _units(y: FloatArray, weights: FloatArray, output: str) -> tuple[float, float]:
    """The offset and scale that standardize the targets. Counts are only divided by their mean."""
    mean = np.average(y, weights=weights)
    if output == "exp":
        return 0.0, float(privacy.rounded(mean))
    if (y == y[0]).all():
        return float(y[0]), 0.0
    deviation = np.sqrt(np.average((y - mean) ** 2, weights=weights))
    return float(privacy.rounded(mean, deviation)), float(privacy.rounded(deviation))


def _with_auxiliary_targets(y: FloatArray) -> FloatArray:
    """Append to y a ramp across each of its quantile bins. Learning those makes outliers matter less."""
    edges = np.quantile(y, np.linspace(0, 1, _AUXILIARY_TARGETS + 1))
    ramps = np.zeros((len(y), _AUXILIARY_TARGETS), np.float32)
    for ramp, low, high in zip(ramps.T, edges, edges[1:], strict=False):
        if high > low:
            values = np.clip((y - low) / (high - low), 0, 1)
            ramp[:] = (values - values.mean()) / values.std()
    ramps *= _AUXILIARY_WEIGHT / (int(np.count_nonzero(np.diff(edges))) or 1) ** 0.5
    return np.c_[y.astype(np.float32), ramps]


def _winsorized(y: FloatArray) -> FloatArray:
    """Clip outliers that lie beyond the 5th or 95th percentile by more than the range between the two."""
    low, high = np.quantile(y, [0.05, 0.95], method="nearest")
    return np.clip(y, 2 * low - high, 2 * high - low) if high > low else y
