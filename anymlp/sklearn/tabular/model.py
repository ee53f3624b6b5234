"""A fitted table model: all that predictions need, and all that is saved."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ...formulas.activations import find_output
from ...network import MLP
from .encoding import Encoding, Features
from .features import Floats
from .intervals import Doubt, Drift, Noise
from .stages import Task, Trainer, predicted_logits

_PICKS = 6  # a stage's share of the blend is a multiple of one in so many


class Blend(NamedTuple):
    """The stages in use, and their shares of the logits."""

    networks: list[MLP]
    shares: Floats

    @classmethod
    def fit(cls, task: Task, trainer: Trainer, loss_of: Callable[[Floats], float]) -> tuple["Blend", Floats]:
        """Train, and pick the stages whose mean does best on held-out rows. Its logits for those follow."""
        networks, logits = trainer.run(task, loss_of)
        picks = np.zeros(len(networks))
        for count in range(1, _PICKS + 1):
            total = np.tensordot(picks, logits, 1)
            picks[np.argmin([loss_of((total + each) / count) for each in logits])] += 1
        blend = cls([networks[stage] for stage in np.flatnonzero(picks)], picks[picks > 0] / _PICKS)
        return blend, np.tensordot(picks / _PICKS, logits, 1)

    def logits(self, features: Features) -> Floats:
        return np.tensordot(
            self.shares, [predicted_logits(network, features) for network in self.networks], 1
        )

    @property
    def output(self) -> str:
        return self.networks[0].output

    def values(self, logits: Floats) -> Floats:
        """The single output of a regressor."""
        return find_output(self.output).value(np, logits)[:, 0]


class Classification(NamedTuple):
    encoding: Encoding
    blend: Blend
    classes: NDArray[Any]
    sharpness: float  # the factor on the logits: one over the temperature


class Regression(NamedTuple):
    encoding: Encoding
    blend: Blend
    offset: float  # a target is offset + unit · the networks' output
    unit: float
    noise: Noise
    doubt: Doubt
    drift: Drift

    def predict(self, features: Features) -> Floats:
        return self.offset + self.unit * self._scaled(features)

    def with_deviation(self, features: Features) -> tuple[Floats, Floats]:
        predicted, scales = self._with_scales(features)
        deviations = scales * self.noise.deviation
        return predicted, self._widened(features, deviations, 1.0)

    def interval(self, features: Features, coverage: float) -> tuple[Floats, Floats]:
        low, high = self.noise_interval(features, coverage)
        half = (high - low) / 2
        more = self._widened(features, half, ndtri(0.5 + coverage / 2)) - half
        return low - more, high + more

    def noise_interval(self, features: Features, coverage: float) -> tuple[Floats, Floats]:
        """The interval for rows that are like those of the fit in every way."""
        (predicted, scales), (low, high) = self._with_scales(features), self.noise.ends(coverage)
        return predicted + scales * low, predicted + scales * high

    def _scaled(self, features: Features) -> Floats:
        return self.blend.values(self.blend.logits(features))

    def _with_scales(self, features: Features) -> tuple[Floats, Floats]:
        scaled = self._scaled(features)
        return self.offset + self.unit * scaled, self.unit * self.noise.scales(features, scaled)

    def _widened(self, features: Features, noise: Floats, deviations: float) -> Floats:
        """A width that spans so many `deviations` of the noise, with the drift and the doubt added."""
        doubt = deviations * self.unit * self.doubt.deviations(features)
        return np.hypot(noise, np.hypot(self.drift.widths(features, noise, deviations), doubt))


Model = Classification | Regression
