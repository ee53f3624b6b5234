"""The domain of `approximate`: a box whose inputs may be logarithmic, and the ways to sample it."""

import itertools
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from ..surrogates.box import Box, Floats
from ..toolkit import Logarithm, Saved, Scale, Schema, arguments, to_scaled

_MAX_INPUTS = 64
_LOG_SCALE_RATIO = 100  # a range whose magnitudes differ by this factor is also sampled on a log scale


@dataclass(frozen=True)
class Log(Saved):
    """The range of a positive input that spans decades, for `approximate`.

    The input is sampled evenly in its logarithm. The network takes the input itself, and its first layer
    takes the logarithm, in saved and exported networks too.

    Parameters
    ----------
    low, high : float
        The ends of the range, with 0 < low < high.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.log10, [anymlp.Log(1e-6, 1e3)], tolerance=1e-3)
    >>> result.network.predict([[1e-5]]).round(2)
    array([[-5.]])
    """

    low: float
    high: float

    _schema: ClassVar[Schema] = Schema("Log", "low high")

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", arguments.real("the low end of Log", self.low, above=0))
        object.__setattr__(self, "high", arguments.real("the high end of Log", self.high, above=self.low))


def _smallest_magnitude(low: float, high: float) -> float:
    """Return the magnitude at which this range's log scale starts. A range that holds 0 needs a cut-off."""
    largest = max(-low, high)
    if low < 0 < high:  # not too near 0, where formulas such as (1 - cos x) / x² are all rounding
        return 1e-3 if largest >= _LOG_SCALE_RATIO else largest
    return min(abs(low), abs(high)) or min(1e-9 * largest, 1e-3)


class Domain(Box):
    """The box that a user gives to `approximate`. The unit coordinate of a `Log` input is logarithmic."""

    def __init__(self, domain: Any, random: np.random.Generator) -> None:
        ranges = list(domain) if isinstance(domain, list | tuple) else [domain] * isinstance(domain, Log)
        ends = [(each.low, each.high) if isinstance(each, Log) else each for each in ranges]
        pairs = np.array(ends or domain, object, ndmin=2)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not 0 < len(pairs) <= _MAX_INPUTS:
            raise ValueError(f"domain must have a pair (low, high) for each of 1 to {_MAX_INPUTS} inputs")
        for index, (low, high) in enumerate(pairs):
            low = arguments.real(f"the low end of domain[{index}]", low)
            arguments.real(f"the high end of domain[{index}]", high, above=low)
        lows, highs = pairs.astype(float).T
        super().__init__(lows, highs, random)
        self._is_log = np.array([i < len(ranges) and isinstance(ranges[i], Log) for i in range(self.inputs)])
        smallest = np.array([*map(_smallest_magnitude, lows, highs)])
        self._logs = np.log(np.stack([smallest, np.maximum(-lows, highs)]))  # the ends of each log scale
        lengths = self._logs[1] - self._logs[0]
        # For each input, whether it spans decades without being a `Log`.
        self.spans_decades = (lengths >= np.log(_LOG_SCALE_RATIO)) & ~self._is_log
        # A network divides a `Log` input by the geometric middle of its range, and then takes the logarithm.
        self.scale = Scale(
            np.where(self._is_log, 0, self.scale.mean),
            np.where(self._is_log, np.exp(self._logs.mean(axis=0)), self.scale.deviation),
        )
        self._log_factors = np.divide(2, lengths, out=np.zeros(self.inputs), where=self._is_log)

    @property
    def encoding(self) -> Logarithm | None:
        """The layer, if one is needed, that leads from x on `scale` to unit coordinates."""
        return Logarithm(self._log_factors.tolist()) if self._is_log.any() else None

    def _decoded(self, points: Floats) -> Floats:
        scaled = points.clip(-1, 1)
        scaled[..., self._is_log] = np.exp(scaled[..., self._is_log] / self._log_factors[self._is_log])
        return scaled

    def to_unit(self, x: Floats) -> Floats:
        scaled, layer = to_scaled(np, x, self.scale, float), self.encoding
        return layer.forward(np, {"log_factors": self._log_factors}, scaled) if layer else scaled

    def contains(self, x: Floats) -> NDArray[np.bool_]:
        return np.asarray(((self.low <= x) & (x <= self.high)).all(axis=1))

    def _latin_hypercube(self, count: int) -> Floats:
        """Return random rows from 0 to 1. Each column has one entry in each of `count` equal parts."""
        shape = (count, self.inputs)
        return (self.random.permuted(np.indices(shape)[0], axis=0) + self.random.random(shape)) / count

    def uniform_points(self, count: int) -> Floats:
        """Return a Latin hypercube in unit coordinates."""
        return 2 * self._latin_hypercube(count) - 1

    def random_points(self, count: int) -> Floats:
        """Return random points: half uniform, half denser near the boundary, and some of those on it."""
        points = np.empty((count, self.inputs))
        points[::2] = -np.cos(np.pi * self._latin_hypercube(len(points[::2])))
        points[1::2] = self.uniform_points(count // 2)
        if self.inputs > 1:  # one coordinate stays inside, since the corners have been sampled already
            is_moved = np.arange(self.inputs) != self.random.integers(self.inputs, size=(len(points[::4]), 1))
            points[::4] = np.where(is_moved, np.clip(1.5 * points[::4], -1, 1), points[::4])
        return points

    def log_uniform(self, count: int) -> Floats:
        """Return rows of x in which the inputs that span decades are a Latin hypercube on a log scale.

        They are in the user's units, because unit coordinates would round the small values away.
        """
        random, shape = self.random, (count, self.inputs)
        magnitudes = np.exp(self._logs[0] + np.diff(self._logs, axis=0) * self._latin_hypercube(count))
        is_negative = (self.high <= 0) | ((self.low < 0) & (random.random(shape) < 0.5))
        x = np.where(is_negative, -magnitudes, magnitudes).clip(self.low, self.high)
        # A feature can be narrow in only some of the inputs that span decades.
        is_logarithmic = self.spans_decades & (random.random(shape) < 0.5 + 0.5 / self.spans_decades.sum())
        return np.where(is_logarithmic, x, self.to_user(self.random_points(count)))

    def perturbed(self, x: Floats, offsets: Floats) -> Floats:
        """Move x by `offsets` in unit coordinates. An input that spans decades also takes log-scale steps."""
        stepped = self.to_user(np.clip(self.to_unit(x) + offsets, -1, 1))
        if not self.spans_decades.any():
            return stepped
        with np.errstate(over="ignore"):
            factors = np.exp((offsets * np.diff(self._logs, axis=0) / 2).clip(-50, 50))
            scaled = (x * factors).clip(self.low, self.high)
        return np.where(self.spans_decades & (self.random.random(offsets.shape) < 0.5), scaled, stepped)

    def corners(self, max_count: int) -> Floats:
        """Return all corners of the box, or `max_count` random ones if there are more."""
        if 2**self.inputs <= max_count:
            return np.array(list(itertools.product((-1.0, 1.0), repeat=self.inputs)))
        return self.random.choice((-1.0, 1.0), (max_count, self.inputs))
