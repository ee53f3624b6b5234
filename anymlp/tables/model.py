"""A fitted table model: all that predictions need, and all that is saved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from ..toolkit import find_output
from .blend import Blend
from .encoding import Encoding, Features
from .explanations import contributions, secant
from .features import FloatArray
from .intervals import Drift, Extrapolation, NoiseModel


class Assessment(NamedTuple):
    """What held-out rows showed. Models from older formats lack some or all of it."""

    importances: FloatArray | None = None  # (columns,)
    scores: Mapping[str, float] = {}  # by name. The first is that of `score`
    folds: str | None = None  # how the rows were held out, in words


class Classification(NamedTuple):
    """A fitted classifier: the preprocessing, the networks and the calibration."""

    encoding: Encoding
    blend: Blend
    classes: NDArray[Any]
    inverse_temperature: float  # multiplies the logits
    assessment: Assessment = Assessment()

    def predict(self, features: Features) -> FloatArray:
        return self.outputs(self.blend.logits(features))

    def outputs(self, logits: FloatArray) -> FloatArray:
        """Turn the blend's logits into calibrated probabilities."""
        return find_output("softmax").value(np, self.inverse_temperature * logits[:, : len(self.classes)])

    def explain(self, features: Features) -> tuple[FloatArray, FloatArray]:
        parts, baseline = (self.inverse_temperature * each for each in contributions(self.blend, features))
        return parts[..., : len(self.classes)], baseline[: len(self.classes)]


class Regression(NamedTuple):
    """A fitted regressor: the preprocessing, the networks and the three parts of its uncertainty."""

    encoding: Encoding
    blend: Blend
    offset: float  # a target is offset + unit · the networks' output
    unit: float
    noise: NoiseModel
    extrapolation: Extrapolation
    drift: Drift
    is_never_negative: bool  # whether no target was, so that no prediction or bound is
    assessment: Assessment = Assessment()

    def predict(self, features: Features) -> FloatArray:
        return self.outputs(self.blend.logits(features))

    def outputs(self, logits: FloatArray) -> FloatArray:
        """Turn logits, (rows, 1), into predictions in the targets' units."""
        return self._floored(self.offset + self.unit * self.blend.values(logits))

    def explain(self, features: Features) -> tuple[FloatArray, float]:
        parts, baseline = contributions(self.blend, features)
        change, start = parts.sum(axis=1), self.outputs(baseline[None])
        # The output function is one more activation, with a secant of its own.
        slopes = secant(self.outputs(baseline + change) - start, change[:, 0])
        return parts[..., 0] * slopes[:, None], float(start[0])

    def with_deviation(self, features: Features) -> tuple[FloatArray, FloatArray]:
        """The predictions, and the standard deviation of a new target around each."""
        predicted, scales = self._with_scales(features)
        return self._floored(predicted), self._widened(features, scales * self.noise.deviation, 1.0)

    def interval(self, features: Features, coverage: float) -> tuple[FloatArray, FloatArray]:
        """The prediction interval: that of the noise, widened for drift and extrapolation."""
        low, high = self.noise_interval(features, coverage)
        half = (high - low) / 2
        more = self._widened(features, half, ndtri(0.5 + coverage / 2)) - half
        return self._floored(low - more), self._floored(high + more)

    def noise_interval(self, features: Features, coverage: float) -> tuple[FloatArray, FloatArray]:
        """The prediction interval for rows from the same distribution as the fit's."""
        (predicted, scales), (low, high) = self._with_scales(features), self.noise.error_bounds(coverage)
        return predicted + scales * low, predicted + scales * high

    def _floored(self, targets: FloatArray) -> FloatArray:
        return np.maximum(targets, 0) if self.is_never_negative else targets

    def _with_scales(self, features: Features) -> tuple[FloatArray, FloatArray]:
        scaled = self.blend.values(self.blend.logits(features))
        return self.offset + self.unit * scaled, self.unit * self.noise.scales(features, scaled)

    def _widened(self, features: Features, noise: FloatArray, deviations: float) -> FloatArray:
        """Add drift and extrapolation in quadrature to `noise`, which is `deviations` sigmas wide."""
        extrapolation = deviations * self.unit * self.extrapolation.deviations(features)
        return np.hypot(noise, np.hypot(self.drift.widths(features, noise, deviations), extrapolation))


TableModel = Classification | Regression
