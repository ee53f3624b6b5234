"""A fitted table model: all that predictions need, and all that is saved."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..toolkit import find_output
from .blend import Blend
from .encoding import Encoding, Features
from .features import FloatArray
from .intervals import Drift, Extrapolation, NoiseModel


class Assessment(NamedTuple):
    """The importances and the score on held-out rows. Models from before format 4 have neither."""

    importances: FloatArray | None = None  # (columns,)
    score: float | None = None


class Classification(NamedTuple):
    """A fitted classifier: the preprocessing, the networks and the calibration."""

    encoding: Encoding
    blend: Blend
    classes: NDArray[Any]
    inverse_temperature: float  # multiplies the logits
    assessment: Assessment = Assessment()

    def predict(self, features: Features) -> FloatArray:
        return self.probabilities(self.blend.logits(features))

    def probabilities(self, logits: FloatArray) -> FloatArray:
        return find_output("softmax").value(np, self.inverse_temperature * logits[:, : len(self.classes)])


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

    def predict(self, features: Features) -> FloatArray:
        return self.offset + self.unit * self._scaled(features)

    def with_deviation(self, features: Features) -> tuple[FloatArray, FloatArray]:
        """The predictions, and the standard deviation of a new target around each."""
        predicted, scales = self._with_scales(features)
        deviations = scales * self.noise.deviation
        return predicted, self._widened(features, deviations, 1.0)

    def interval(self, features: Features, coverage: float) -> tuple[FloatArray, FloatArray]:
        """The prediction interval: that of the noise, widened for drift and extrapolation."""
        low, high = self.noise_interval(features, coverage)
        half = (high - low) / 2
        more = self._widened(features, half, ndtri(0.5 + coverage / 2)) - half
        return low - more, high + more

    def noise_interval(self, features: Features, coverage: float) -> tuple[FloatArray, FloatArray]:
        """The prediction interval for rows from the same distribution as the fit's."""
        (predicted, scales), (low, high) = self._with_scales(features), self.noise.error_bounds(coverage)
        return predicted + scales * low, predicted + scales * high

    def _scaled(self, features: Features) -> FloatArray:
        return self.blend.values(self.blend.logits(features))

    def _with_scales(self, features: Features) -> tuple[FloatArray, FloatArray]:
        scaled = self._scaled(features)
        return self.offset + self.unit * scaled, self.unit * self.noise.scales(features, scaled)

    def _widened(self, features: Features, noise: FloatArray, deviations: float) -> FloatArray:
        """Add drift and extrapolation in quadrature to `noise`, which is `deviations` sigmas wide."""
        extrapolation = deviations * self.unit * self.extrapolation.deviations(features)
        return np.hypot(noise, np.hypot(self.drift.widths(features, noise, deviations), extrapolation))


TableModel = Classification | Regression
