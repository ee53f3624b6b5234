"""Prediction intervals: how large a regressor's error will be on each row.

`NoiseModel` gives normalised cross-conformal intervals from the out-of-fold errors (Papadopoulos et al. 2008;
Vovk 2015). `Extrapolation` widens them for inputs outside the training data, and `Drift` for the larger
errors that the user's `cv`, or folds of whole entities, showed.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.special import ndtri, stdtrit

from ..estimators.inputs import take_rows
from ..formulas.losses import Loss
from ..network import MLP
from ..toolkit import backends, sample_rows
from . import privacy, recipe
from .blend import Blend, block_logits
from .encoding import Features
from .ensemble import NetworkTrainer
from .features import FloatArray, NumericEncoder, encode, fit_numerics, row_blocks
from .rows import Ids, effective_rows, intraclass_correlation
from .task import LearningTask

_MAX_ELEMENTS = 2**21  # of the features that the noise network trains on
_MIN_QUANTILES, _MAX_QUANTILES = 4, 999
# For the noise network: the bins of its prediction input, the rate of its other inputs, and its members.
_BINS, _OTHER_RATES, _MEMBERS = 8, 0.1, 4
_SHRINKAGE_ROWS = 50  # with this many independent rows, the log scales are halved
_OUTLIER = 10  # errors are clipped at this multiple of their 99th percentile
_TAIL_DEGREES = 5  # of freedom, of the t distribution that extends the errors past the last quantile
_MAX_LOG_SCALE = 7.0  # a row's log scale is clipped to plus or minus this
CHECKED_COVERAGE = 0.9  # at which the drift is calibrated

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 128, 2**18
_SECANTS = (0.25, 0.5, 1.0)  # shares of a number's range, from its end, over which a slope is taken
_STEP = 1 / 16  # likewise, over which its wiggles are measured
_SLOPE_MARGIN = 1.25  # a fitted trend flattens towards its ends, and correlated columns share it
_MAX_DISTANCE = 1e6  # past the end of a range, in lengths of that range

# The negative log-likelihood of absolute errors y, under a Laplace distribution of the scale a.
_LAPLACE = Loss("Laplace", lambda xp, a, y: y / a + xp.log(a), lambda xp, a, y: (1 - y / a) / a)


class NoiseModel(NamedTuple):
    """Heteroscedastic noise: a network for each row's error scale, and quantiles of the scaled errors."""

    network: MLP  # from the features and the prediction to the logarithm of a row's scale
    prediction: NumericEncoder
    quantiles: FloatArray  # of held-out errors over their scales: the kth of n has k / (n + 1) below it
    deviation: float  # those errors' root mean square
    shrinkage: float  # multiplies the log scales, since few rows say little about how the noise varies

    @classmethod
    def fit(cls, task: LearningTask, predicted: FloatArray, trainer: NetworkTrainer, groups: Ids) -> Any:
        """Fit the noise to the errors of the out-of-fold predictions, (rows,).

        Also returns each squared error's excess over the noise's variance, or NaN if it was not sampled.
        """
        rows, inputs = task.features.shape
        independent = effective_rows(groups, task.y - predicted)
        picked = sample_rows(rows, math.ceil(_MAX_ELEMENTS / inputs))
        errors, (prediction,) = (task.y - predicted)[picked], fit_numerics([predicted], _BINS, groups)
        features, weights = take_rows(task.features, picked), task.weights[picked]
        with (place := backends.of(features)).active():
            features = place.xp.concat([features, place.put(encode(prediction, predicted[picked]))], axis=1)
        limit = _OUTLIER * np.quantile(abs(errors), 0.99, method="lower") or math.inf
        errors = np.clip(errors, -limit, limit)
        sizes = abs(errors) / (np.average(abs(errors), weights=weights) or 1.0) + 0.01
        folds = np.unique(task.folds[picked] % _MEMBERS, return_inverse=True)[1]
        folds = folds if folds.any() else np.arange(len(folds)) % _MEMBERS
        is_prediction = np.arange(features.shape[1]) >= inputs
        task = LearningTask(features, task.layout, sizes, weights, folds, _LAPLACE, "exp", np.zeros(1))
        # The prediction itself says most about the noise. The other inputs get a lower learning rate.
        rates = np.tile(np.where(is_prediction, 1.0, _OTHER_RATES), (task.members, 1))
        network, _, _, logits, *_ = trainer.train_one(task, recipe.noise_config(len(errors)), rates)
        shrinkage = float(privacy.rounded(independent / (independent + _SHRINKAGE_ROWS)))
        # Widen the errors, since a small sample understates the deviation of a new one.
        relative = math.sqrt(1 + 2 / independent) * errors / _scale(shrinkage * logits)
        weights = privacy.capped_weights(weights)
        deviation = float(privacy.rounded(np.sqrt(np.average(relative**2, weights=weights))))
        count = min(int(min(len(errors), independent)) // privacy.POOLED_ROWS, _MAX_QUANTILES)
        quantiles, excess = _smooth_quantiles(relative, weights, count), np.full(rows, np.nan)
        excess[picked] = errors**2 - (deviation * _scale(shrinkage * logits)) ** 2
        return cls(network, prediction, quantiles, deviation, shrinkage), excess

    def scales(self, features: Any, predicted: FloatArray) -> FloatArray:
        """Each row's error scale, (rows,)."""
        slices = row_blocks(*features.shape)
        blocks = (np.hstack([features[rows], encode(self.prediction, predicted[rows])]) for rows in slices)
        logits = np.concatenate([block_logits(self.network, block, len(predicted)) for block in blocks])
        return _scale(self.shrinkage * logits)

    def error_bounds(self, coverage: float) -> FloatArray:
        """The lower and upper scaled error between which this share of new errors falls."""
        ends = np.quantile(self.quantiles, [0.5 - coverage / 2, 0.5 + coverage / 2], method="weibull")
        asked, last = stdtrit(_TAIL_DEGREES, [0.5 + coverage / 2, 1 - 1 / (len(self.quantiles) + 1)])
        return ends.mean() + (ends - ends.mean()) * max(1.0, asked / last)


def _scale(logits: FloatArray) -> FloatArray:
    return np.exp(np.clip(logits[:, 0], -_MAX_LOG_SCALE, _MAX_LOG_SCALE))


def _smooth_quantiles(errors: FloatArray, weights: FloatArray, count: int) -> FloatArray:
    """Quantiles as rounded means of the errors around them, so that none is a single row's.

    With too few errors they are those of a t distribution.
    """
    if count < _MIN_QUANTILES:
        mean = np.average(errors, weights=weights)
        deviation = np.sqrt(np.average((errors - mean) ** 2, weights=weights))
        return privacy.rounded(mean + deviation * stdtrit(_TAIL_DEGREES, np.arange(1, 20) / 20))
    order = np.argsort(errors)
    shares = np.cumsum(np.r_[0, weights[order]]) / weights.sum()
    sums = np.cumsum(np.r_[0, weights[order] * errors[order]]) / weights.sum()
    bounds = (np.arange(count + 1) + 0.5) / (count + 1)
    return np.sort(privacy.rounded(np.diff(np.interp(bounds, shares, sums)) * (count + 1)))


class Extrapolation(NamedTuple):
    """The added standard deviation, in scaled units, for inputs outside the training data."""

    slopes: FloatArray  # (numerics, 2): for a distance of one range, below the range and above it
    walks: FloatArray  # (numerics,): likewise, but it grows with the root of the distance, as a random walk
    unknowns: FloatArray  # (columns,): for a new level, or a missing value where the fit had almost none

    @classmethod
    def fit(cls, blend: Blend, features: Features, predicted: FloatArray, excess: FloatArray) -> Self:
        """Measure by the Jacobian how much each column moves the prediction. `NoiseModel` gives `excess`."""
        (rows, inputs), layout = features.shape, features.layout
        picked = sample_rows(rows, int(np.clip(_SAMPLE_ELEMENTS // inputs, 8, _SAMPLE_ROWS)))
        sample, (low, high) = features[picked], layout.piecewise_linear.ranges.T[:, :, None]
        jacobians = [backends.to_host(each.jacobian(sample, engine="array"))[:, 0] for each in blend.networks]
        gradients = np.tensordot(blend.shares, jacobians, 1)

        def effect(changes: FloatArray, starts: Sequence[int], ends: Sequence[int]) -> FloatArray:
            """The typical change of the prediction, for these changes of each span of inputs."""
            sums = np.cumsum(np.c_[np.zeros(len(sample)), gradients * changes], axis=1)
            return np.sqrt(np.mean((sums[:, ends] - sums[:, starts]) ** 2, axis=0))

        def secant(numbers: FloatArray, share: float) -> FloatArray:
            """The effect of moving each of these numbers by a share of its range."""
            before, after = np.zeros((2, inputs, numbers.shape[1]))
            layout.piecewise_linear.write(numbers, before)
            layout.piecewise_linear.write(numbers + share * high - share * low, after)
            ends = [start + each.width for start, each in zip(layout.starts, layout.numerics, strict=True)]
            return effect(np.nan_to_num(after - before).T, layout.starts, ends)

        sides = (low, 1), (high, -1)
        slopes = [np.max([secant(end, way * x) / x for x in _SECANTS], axis=0) for end, way in sides]
        walks = secant(features.numbers[:, picked], -_STEP) / _STEP**0.5
        unknowns = effect(sample, [0, *layout.ends[:-1]], layout.ends)
        for index, (column, (_, codes)) in enumerate(zip(features.columns, features.values, strict=True)):
            if codes is None:
                unknowns[index] *= not any(numeric.has_missing for numeric in column.numerics)
                continue
            # Other columns may have told the levels apart too, and would mislead for a new one.
            guess = max(unknowns[index] ** 2, intraclass_correlation(predicted, codes) * predicted.var())
            # The errors of any rows with unknown levels correct that.
            seen = excess[(codes == len(column.levels)) & ~np.isnan(excess)]
            unknowns[index] = np.sqrt(max(0, np.r_[seen, [guess] * privacy.POOLED_ROWS].mean()))
        return cls(*map(privacy.rounded, (_SLOPE_MARGIN * np.transpose(slopes), walks, unknowns)))

    def deviations(self, features: Features) -> FloatArray:
        """Each row's added standard deviation, (rows,)."""
        variances, ranges = np.zeros(features.shape[0]), features.layout.piecewise_linear.ranges
        for x, (low, high), slopes, walk in zip(
            features.numbers, ranges, self.slopes, self.walks, strict=True
        ):
            if slopes.any():
                with np.errstate(all="ignore"):
                    past = np.nan_to_num(np.array([low - x, x - high]) / (high - low)).clip(0, _MAX_DISTANCE)
                variances += (slopes @ past) ** 2 + walk**2 * past.sum(axis=0)
        for encoder, (numbers, codes), size in zip(
            features.columns, features.values, self.unknowns, strict=True
        ):
            if size and encoder.width:
                is_new = np.isnan(numbers[0]) if codes is None else codes == len(encoder.levels)
                variances += size**2 * is_new
        return np.sqrt(variances)


class Drift(NamedTuple):
    """The added error on the new rows of `cv` or of new entities: the larger of two terms."""

    relative: float = 0.0  # times the row's noise
    absolute: float = 0.0  # a deviation in the target's units
    time_feature: int | None = None  # the numeric, such as a date, in which test rows lay past training rows
    horizon: float = 1.0  # how far past, on average. Further on, the error grows as a random walk does

    def covering(self, splits: Sequence[tuple[FloatArray, ...]]) -> "Drift":
        """Raise the added error until it gives the worst split its coverage.

        Each split has its targets, their weights, and the bounds of their intervals for the noise alone. The
        worst counts, because future rows are one more split and no mixture of them.
        """
        worst = np.zeros(2)
        for y, weights, low, high in splits:
            errors, halves = abs(y - (low + high) / 2), (high - low) / 2
            ratios = np.divide(errors, halves, np.zeros(len(y)), where=halves > 0)
            excesses = [np.minimum(ratios, _MAX_DISTANCE) ** 2 - 1, errors**2 - halves**2]
            # The worst of several splits is about one standard error worse by chance alone.
            standard_error = math.sqrt(CHECKED_COVERAGE * (1 - CHECKED_COVERAGE) / len(y)) * (len(splits) > 1)
            level, capped = CHECKED_COVERAGE - standard_error, privacy.capped_weights(weights)
            worst = np.maximum(worst, np.quantile(excesses, level, 1, weights=capped, method="inverted_cdf"))
        relative, absolute = privacy.rounded(np.sqrt(worst) / [1, ndtri(0.5 + CHECKED_COVERAGE / 2)]).tolist()
        return self._replace(relative=max(relative, self.relative), absolute=max(absolute, self.absolute))

    def with_horizon(self, train: Features, test: Features) -> "Drift":
        """Find the numeric in which a split's test rows lie past its training rows, if there is one."""
        with np.errstate(all="ignore"):
            past = test.numbers - np.fmax.reduce(train.numbers, axis=1, keepdims=True)
        is_past = np.isfinite(past) & (past > 0)
        is_past[[len(numeric.edges) < 2 for numeric in test.layout.numerics]] = False
        if not (is_past.mean(axis=1) > 0.5).any():
            return self
        time_feature = int(is_past.sum(axis=1).argmax())
        horizon = float(privacy.rounded(past[time_feature, is_past[time_feature]].mean()))
        return self._replace(time_feature=time_feature, horizon=horizon)

    def widths(self, features: Features, noise: FloatArray, deviations: float) -> FloatArray:
        """Return the drift's width in each row, at `deviations` sigmas, given the noise's width there."""
        widths = np.maximum(self.relative * noise, self.absolute * deviations)
        if self.time_feature is None:
            return widths
        end = features.layout.numerics[self.time_feature].edges[-1]
        with np.errstate(over="ignore"):
            past = (features.numbers[self.time_feature] - end) / self.horizon
        return widths * np.sqrt(np.clip(np.nan_to_num(past), 1, _MAX_DISTANCE))
