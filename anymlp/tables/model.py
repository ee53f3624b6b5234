"""A fitted table model: all that predictions need, and all that is saved."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..formulas.activations import find_output, softmax
from ..network import MLP
from .encoding import Encoding, Features
from .ensemble import Trainer
from .features import Floats
from .intervals import Drift, Extrapolation, NoiseModel
from .prediction import Predictor, row_blocks
from .task import Task

_PICKS, _MAX_PICKS = 6, 16  # the rounds of greedy selection: as many as there are networks, within these


class Blend:
    """A weighted average of networks' logits. The `shares` add up to 1."""

    def __init__(self, networks: list[MLP], shares: Floats) -> None:
        self.networks, self.shares, self._predictors = networks, shares, [*map(Predictor, networks)]

    @classmethod
    def fit(cls, task: Task, trainer: Trainer) -> tuple["Blend", Floats]:
        """Train the networks, and weight them by greedy ensemble selection (Caruana et al. 2004).

        Returns the blend and its out-of-fold logits. For those, each fold's epochs and shares are chosen on
        the other folds, so that the choices do not flatter them.
        """
        networks, logits, _, nested = zip(*trainer.train_all(task), strict=True)
        (shares,) = _greedy_shares(task, logits, np.ones((1, task.members)))
        nested_shares = _greedy_shares(task, nested, 1 - np.eye(task.members))
        out_of_fold = np.zeros_like(logits[0])
        for by_fold, each in zip(nested_shares.T, nested, strict=True):
            out_of_fold += by_fold[task.folds, None] * each
        return cls([networks[i] for i in np.flatnonzero(shares)], shares[shares > 0]), out_of_fold

    def logits(self, features: Features) -> Floats:
        def of(x: Floats) -> Floats:
            pairs = zip(self.shares.tolist(), self._predictors, strict=True)
            return sum(share * each.logits(x, features.shape[0]) for share, each in pairs)  # type: ignore[return-value]

        return np.concatenate([of(features[rows]) for rows in row_blocks(*features.shape)])

    @property
    def output(self) -> str:
        return self.networks[0].output

    def values(self, logits: Floats) -> Floats:
        """Apply a regressor's output function: from logits, (rows, 1), to scaled predictions, (rows,)."""
        return find_output(self.output).value(np, logits)[:, 0]


def _greedy_shares(task: Task, logits: Sequence[Floats], judges: Floats) -> Floats:
    """For each row of `judges`, which has 1 for the folds that count: each network's share of the blend."""
    count = len(logits)

    @functools.cache
    def fold_losses(*picks: int) -> Floats:
        return task.fold_losses(np.asarray(sum(logits[pick] for pick in picks)) / len(picks))

    def shares(folds: Floats) -> Floats:
        picks: list[int] = []
        for _ in range(min(max(_PICKS, count), _MAX_PICKS)):
            picks.append(int(np.argmin([folds @ fold_losses(*sorted([*picks, i])) for i in range(count)])))
        return np.bincount(picks, minlength=count) / len(picks)

    return np.array([*map(shares, judges)])


class Assessment(NamedTuple):
    """What a fit has found out on held-out rows. Models from before format 4 have neither."""

    importances: Floats | None = None  # (columns,)
    score: float | None = None


class Classification(NamedTuple):
    """A fitted classifier: the preprocessing, the networks and the calibration."""

    encoding: Encoding
    blend: Blend
    classes: NDArray[Any]
    inverse_temperature: float  # multiplies the logits
    assessment: Assessment = Assessment()

    def predict(self, features: Features) -> Floats:
        return self.probabilities(self.blend.logits(features))

    def probabilities(self, logits: Floats) -> Floats:
        return softmax(np, self.inverse_temperature * logits[:, : len(self.classes)])


class Regression(NamedTuple):
    """A fitted regressor: the preprocessing, the networks and the three parts of its uncertainty."""

    encoding: Encoding
    blend: Blend
    offset: float  # a target is offset + unit · the networks' output
    unit: float
    noise: NoiseModel
    extrapolation: Extrapolation
    drift: Drift
    assessment: Assessment = Assessment()

    def predict(self, features: Features) -> Floats:
        return self.offset + self.unit * self._scaled(features)

    def with_deviation(self, features: Features) -> tuple[Floats, Floats]:
        """The predictions, and the standard deviation of a new target around each."""
        predicted, scales = self._with_scales(features)
        deviations = scales * self.noise.deviation
        return predicted, self._widened(features, deviations, 1.0)

    def interval(self, features: Features, coverage: float) -> tuple[Floats, Floats]:
        """The prediction interval: that of the noise, widened for drift and extrapolation."""
        low, high = self.noise_interval(features, coverage)
        half = (high - low) / 2
        more = self._widened(features, half, ndtri(0.5 + coverage / 2)) - half
        return low - more, high + more

    def noise_interval(self, features: Features, coverage: float) -> tuple[Floats, Floats]:
        """The prediction interval for rows from the same distribution as the fit's."""
        (predicted, scales), (low, high) = self._with_scales(features), self.noise.error_bounds(coverage)
        return predicted + scales * low, predicted + scales * high

    def _scaled(self, features: Features) -> Floats:
        return self.blend.values(self.blend.logits(features))

    def _with_scales(self, features: Features) -> tuple[Floats, Floats]:
        scaled = self._scaled(features)
        return self.offset + self.unit * scaled, self.unit * self.noise.scales(features, scaled)

    def _widened(self, features: Features, noise: Floats, deviations: float) -> Floats:
        """Add drift and extrapolation in quadrature to `noise`, a width of so many standard `deviations`."""
        extrapolation = deviations * self.unit * self.extrapolation.deviations(features)
        return np.hypot(noise, np.hypot(self.drift.widths(features, noise, deviations), extrapolation))


Model = Classification | Regression
