"""A fitted table model: all that predictions need, and all that is saved."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ...formulas.activations import find_output
from ...network import MLP
from .encoding import Encoding, Features
from .ensemble import Task, Trainer, predicted_logits
from .features import Floats
from .intervals import Drift, Extrapolation, NoiseModel

_PICKS = 6  # the rounds of greedy selection: a network's share is a multiple of 1/6


class Blend(NamedTuple):
    """A weighted average of networks' logits. The `shares` add up to 1."""

    networks: list[MLP]
    shares: Floats

    @classmethod
    def fit(cls, task: Task, trainer: Trainer, loss_of: Callable[[Floats], float]) -> tuple["Blend", Floats]:
        """Train the networks, and weight them by greedy ensemble selection (Caruana et al. 2004).

        Returns the blend and its out-of-fold logits.
        """
        networks, logits = trainer.train_all(task, loss_of)
        picks = np.zeros(len(networks))
        for count in range(1, _PICKS + 1):
            total = np.tensordot(picks, logits, 1)
            picks[np.argmin([loss_of((total + each) / count) for each in logits])] += 1
        blend = cls([networks[config] for config in np.flatnonzero(picks)], picks[picks > 0] / _PICKS)
        return blend, np.tensordot(picks / _PICKS, logits, 1)

    def logits(self, features: Features) -> Floats:
        return np.tensordot(
            self.shares, [predicted_logits(network, features) for network in self.networks], 1
        )

    @property
    def output(self) -> str:
        return self.networks[0].output

    def values(self, logits: Floats) -> Floats:
        """Apply a regressor's output function: from logits, (rows, 1), to scaled predictions, (rows,)."""
        return find_output(self.output).value(np, logits)[:, 0]


class Classification(NamedTuple):
    """A fitted classifier: the preprocessing, the networks and the calibration."""

    encoding: Encoding
    blend: Blend
    classes: NDArray[Any]
    inverse_temperature: float  # multiplies the logits


class Regression(NamedTuple):
    """A fitted regressor: the preprocessing, the networks and the three parts of its uncertainty."""

    encoding: Encoding
    blend: Blend
    offset: float  # a target is offset + unit · the networks' output
    unit: float
    noise: NoiseModel
    extrapolation: Extrapolation
    drift: Drift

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
