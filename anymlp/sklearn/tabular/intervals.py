"""How large a regressor's error will be on each row.

`Noise` is learned from its errors on held-out rows. `Doubt` is added for what no row of the fit was like,
and `Drift` for how much larger the errors were in the user's splits.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri, stdtrit

from ...formulas.losses import Loss
from ...network import MLP
from . import privacy
from .columns import EMPTY
from .encoding import Features, Known
from .entities import effective_rows
from .features import Floats, Numeric, encode, fit_numerics
from .privacy import MIN_ROWS, Owners
from .stages import Stage, Task, Trainer, held_out_logits, predicted_logits, with_steps

_MAX_ELEMENTS = 2**23  # of the features that it learns from
_MIN_QUANTILES, _MAX_QUANTILES = 4, 999
_STAGE, _STEPS = Stage((32,), "silu", 1, 0.1), 400
_BINS, _OTHER_RATES, _MEMBERS = 8, 0.1, 4
_ROWS_TO_TRUST, _CHOICES_PER_MEMBER = 50, 3
_WILD = 10  # times the 99th percentile: a larger error counts as this large
_TAIL = 5  # the degrees of freedom of the t distribution that continues the errors past the last quantile
_WIDEST = 7.0  # no row's scale is further than e to this power from the mean one
CHECKED_COVERAGE = 0.9

_SAMPLE_ROWS, _SAMPLE_ELEMENTS = 128, 2**18
_CHORDS = (0.25, 0.5, 1.0)  # shares of a number's range, from its end, over which a slope is taken
_STEEPER = 1.25  # a fitted trend flattens towards its ends, and columns that rise together share it
_FARTHEST = 1e6  # ranges past the end

# The negative log-likelihood of absolute errors y, under a Laplace distribution of the scale a.
_LAPLACE = Loss("Laplace", lambda xp, a, y: y / a + xp.log(a), lambda xp, a, y: (1 - y / a) / a)


class Noise(NamedTuple):
    network: MLP  # from the features and the prediction to the logarithm of a row's scale
    prediction: Numeric
    quantiles: Floats  # of held-out errors over their scales: the kth of n has k / (n + 1) below it
    deviation: float  # those errors' root mean square
    trust: float  # the factor on the network's logarithms: few rows say little about how the noise varies

    @classmethod
    def fit(cls, task: Task, predicted: Floats, trainer: Trainer, owners: Owners) -> "Noise":
        rows, inputs = task.features.shape
        independent = effective_rows(owners.entities, task.y - predicted)
        picked = slice(0, rows, math.ceil(rows * inputs / _MAX_ELEMENTS))
        errors, (prediction,) = (task.y - predicted)[picked], fit_numerics([predicted], _BINS, owners)
        weights = None if task.weights is None else task.weights[picked]
        features = np.hstack([task.features[picked], encode(prediction, predicted[picked])])
        reach = _WILD * np.quantile(abs(errors), 0.99, method="lower") or math.inf
        errors = np.clip(errors, -reach, reach)
        sizes = abs(errors) / (np.average(abs(errors), weights=weights) or 1.0) + 0.01
        parts = np.unique(task.folds[picked].argmax(axis=1) % _MEMBERS, return_inverse=True)[1]
        parts = parts if parts.any() else np.arange(len(parts)) % _MEMBERS
        folds, choosers = parts[:, None] == np.unique(parts), 2 if task.stops_jointly else task.folds.shape[1]
        task = Task(features, sizes, weights, folds, _LAPLACE, "exp", np.zeros(1))
        # The prediction itself says most about the noise. The other inputs must earn their place.
        rates = np.tile(
            np.where(np.arange(features.shape[1]) < inputs, _OTHER_RATES, 1.0), (folds.shape[1], 1)
        )
        network = trainer.finish(task, with_steps(_STAGE, _STEPS, len(errors)), rates)
        trust = float(privacy.rounded(independent / (independent + _ROWS_TO_TRUST)))
        # The held-out rows have also chosen the members' epochs, which makes their errors too small.
        optimism = math.sqrt(1 + _CHOICES_PER_MEMBER * choosers / independent)
        relative = optimism * errors / _scale(trust * held_out_logits(network, task))
        weights = privacy.bounded(weights, len(errors))
        deviation = float(privacy.rounded(np.sqrt(np.average(relative**2, weights=weights))))
        count = min(int(min(len(errors), independent)) // MIN_ROWS, _MAX_QUANTILES)
        return cls(network, prediction, _smooth_quantiles(relative, weights, count), deviation, trust)

    def scales(self, features: Any, predicted: Floats) -> Floats:
        step = max(1, _MAX_ELEMENTS // features.shape[1])
        places = (slice(start, start + step) for start in range(0, len(predicted), step))
        blocks = (np.hstack([features[place], encode(self.prediction, predicted[place])]) for place in places)
        return np.concatenate(
            [_scale(self.trust * predicted_logits(self.network, block)) for block in blocks]
        )

    def ends(self, coverage: float) -> Floats:
        """The errors, over their scales, between which this share of new ones falls."""
        ends = np.quantile(self.quantiles, [0.5 - coverage / 2, 0.5 + coverage / 2], method="weibull")
        stretch = stdtrit(_TAIL, 0.5 + coverage / 2) / stdtrit(_TAIL, 1 - 1 / (len(self.quantiles) + 1))
        return ends.mean() + (ends - ends.mean()) * max(1.0, stretch)


def _scale(logits: Floats) -> Floats:
    return np.exp(np.clip(logits[:, 0], -_WIDEST, _WIDEST))


def _smooth_quantiles(errors: Floats, weights: Floats, count: int) -> Floats:
    """Each is a rounded mean of the errors around it, and no row's own. Too few errors get a set shape."""
    if count < _MIN_QUANTILES:
        mean = np.average(errors, weights=weights)
        deviation = np.sqrt(np.average((errors - mean) ** 2, weights=weights))
        return privacy.rounded(mean + deviation * stdtrit(_TAIL, np.arange(1, 20) / 20))
    order = np.argsort(errors)
    shares = np.cumsum(np.r_[0, weights[order]]) / weights.sum()
    sums = np.cumsum(np.r_[0, weights[order] * errors[order]]) / weights.sum()
    bounds = (np.arange(count + 1) + 0.5) / (count + 1)
    return np.sort(privacy.rounded(np.diff(np.interp(bounds, shares, sums)) * (count + 1)))


class Doubt(NamedTuple):
    """How far a prediction may be off for inputs that no row of the fit had, in the networks' units."""

    slopes: Floats  # (numerics, 2): for each range's length below a number's range, and above it
    unknowns: Floats  # (columns,): for a gap or a new level, where the fit had next to none

    @classmethod
    def fit(cls, networks: Sequence[MLP], shares: Floats, features: Features) -> "Doubt":
        """Both say how much the prediction depends on the column, so an idle one widens nothing."""
        rows, inputs = features.shape
        sample = features[:: math.ceil(rows / np.clip(_SAMPLE_ELEMENTS // inputs, 8, _SAMPLE_ROWS))]
        gradients = sum(
            share * np.asarray(network.jacobian(sample, engine="array"))[:, 0].astype(float)
            for share, network in zip(shares, networks, strict=True)
        )

        def effect(changes: Floats, starts: Sequence[int], ends: Sequence[int]) -> Floats:
            """The typical change of the prediction, for these changes of each span of inputs."""
            sums = np.cumsum(np.c_[np.zeros(len(sample)), gradients * changes], axis=1)
            return np.sqrt(np.mean((sums[:, ends] - sums[:, starts]) ** 2, axis=0))

        low, high = _ranges(features.numerics).T
        along = np.array([0, *_CHORDS, 1, *(1 - share for share in _CHORDS)])
        points = np.zeros((inputs, len(along)))
        features.encoder.write(low[:, None] * (1 - along) + high[:, None] * along, points)
        starts = features.starts
        ends = [start + numeric.width for start, numeric in zip(starts, features.numerics, strict=True)]
        slopes = [
            np.max(
                [effect((x - end) / share, starts, ends) for x, share in zip(inner, _CHORDS, strict=True)],
                axis=0,
            )
            for end, *inner in np.split(np.nan_to_num(points.T), 2)
        ]
        unknowns = effect(sample, [0, *features.ends[:-1]], features.ends)
        unknowns[[*map(_knows_blanks, features.columns)]] = 0
        return cls(privacy.rounded(_STEEPER * np.transpose(slopes)), privacy.rounded(unknowns))

    def deviations(self, features: Features) -> Floats:
        variances = np.zeros(features.shape[0])
        for values, (low, high), slopes in zip(
            features.numbers, _ranges(features.numerics), self.slopes, strict=True
        ):
            if slopes.any():
                with np.errstate(all="ignore"):
                    past = np.clip(
                        np.nan_to_num(np.array([low - values, values - high]) / (high - low)), 0, _FARTHEST
                    )
                variances += (slopes @ past) ** 2
        for known, parts, unknown in zip(features.columns, features.parts, self.unknowns, strict=True):
            if unknown and known.kind != EMPTY:
                is_new = (
                    np.isnan(parts.numbers[0]) if parts.codes is None else parts.codes == len(known.levels)
                )
                variances += unknown**2 * is_new
        return np.sqrt(variances)


class Drift(NamedTuple):
    """The error besides the noise, on rows that come as in the user's splits. It is the larger of two."""

    relative: float = 0.0  # times the row's noise
    absolute: float = 0.0  # a deviation in the target's units
    clock: int | None = None  # the number, such as a date, that the test rows had past the training rows'
    horizon: float = 1.0  # how far past, on average. Further on, the error grows as a random walk does

    @classmethod
    def fit(cls, splits: Sequence[tuple[Floats, ...]], train: Features, test: Features) -> "Drift":
        """Each split has its targets, their weights, and the ends of their intervals for the noise alone.

        The rows to come are one more split, not a mixture of them, so the worst one counts.
        `train` and `test` are the rows of the last split.
        """
        worst = np.zeros(2)
        for y, weights, low, high in splits:
            errors, halves = abs(y - (low + high) / 2), (high - low) / 2
            ratios = np.divide(errors, halves, np.zeros(len(y)), where=halves > 0)
            excesses = [np.minimum(ratios, _FARTHEST) ** 2 - 1, errors**2 - halves**2]
            # The worst of several splits is about one standard error worse by luck alone.
            luck = math.sqrt(CHECKED_COVERAGE * (1 - CHECKED_COVERAGE) / len(y)) * (len(splits) > 1)
            found = np.quantile(excesses, CHECKED_COVERAGE - luck, 1, weights=weights, method="inverted_cdf")
            worst = np.maximum(worst, found)
        relative, absolute = privacy.rounded(np.sqrt(worst) / [1, ndtri(0.5 + CHECKED_COVERAGE / 2)]).tolist()
        with np.errstate(all="ignore"):
            past = test.numbers - np.fmax.reduce(train.numbers, axis=1, keepdims=True)
        is_past = np.isfinite(past) & (past > 0)
        is_past[[len(numeric.edges) < 2 for numeric in test.numerics]] = False
        if not (is_past.mean(axis=1) > 0.5).any():
            return cls(relative, absolute)
        clock = int(is_past.sum(axis=1).argmax())
        return cls(relative, absolute, clock, float(privacy.rounded(past[clock, is_past[clock]].mean())))

    def widths(self, features: Features, noise: Floats, deviations: float) -> Floats:
        """So many `deviations` of it, for rows at which as many of the noise are `noise`."""
        widths = np.maximum(self.relative * noise, self.absolute * deviations)
        if self.clock is None:
            return widths
        with np.errstate(over="ignore"):
            past = (features.numbers[self.clock] - features.numerics[self.clock].edges[-1]) / self.horizon
        return widths * np.sqrt(np.clip(np.nan_to_num(past), 1, _FARTHEST))


def _ranges(numerics: Sequence[Numeric]) -> Floats:
    return np.array([(n.edges[0], n.edges[-1]) if len(n.edges) else (0, 0) for n in numerics], float).reshape(
        -1, 2
    )


def _knows_blanks(known: Known) -> bool:
    """Whether the held-out errors already include those of rows with a gap, or with a new level."""
    return known.kind == EMPTY or (
        known.blank_share > 0 and known.has_others if known.levels else known.numerics[0].has_gaps
    )
