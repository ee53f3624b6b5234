"""The box-shaped domain of the function, and ways to sample it.

Throughout the package, `points` are rows in unit coordinates, from -1 to 1, and `x` are rows in the user's
units. Both have the shape (count, inputs).
"""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..formulas.scaling import Scale, to_scaled, to_user

Floats = NDArray[np.float64]
_MAX_INPUTS = 64
_LOG_SCALE_RATIO = 100  # of a range's ends, from which it is also checked on a log scale


def _smallest_magnitude(low: float, high: float) -> float:
    """The magnitude at which a log scale for this range starts. A range that holds 0 needs a cut-off."""
    largest = max(-low, high)
    if low < 0 < high:  # not too near 0, where formulas such as (1 - cos x) / x² are all rounding
        return 1e-3 if largest >= _LOG_SCALE_RATIO else largest
    return min(abs(low), abs(high)) or min(1e-9 * largest, 1e-3)


class Box:
    """A range (low, high) for each input, with the random generator that samples it."""

    def __init__(self, domain: Any, random: np.random.Generator) -> None:
        pairs = np.array(domain, object, ndmin=2)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not 0 < len(pairs) <= _MAX_INPUTS:
            raise ValueError(f"domain must have a pair (low, high) for each of 1 to {_MAX_INPUTS} inputs")
        for index, (low, high) in enumerate(pairs):
            low = arguments.real(f"the low end of domain[{index}]", low)
            arguments.real(f"the high end of domain[{index}]", high, above=low)
        self._low, self._high = pairs.astype(float).T[:, None, :]
        self.inputs, self.random = len(pairs), random
        self.scale = Scale(self._low / 2 + self._high / 2, self._high / 2 - self._low / 2)
        smallest = [*map(_smallest_magnitude, self._low[0], self._high[0])]
        self._logs = np.log([smallest, np.maximum(-self._low[0], self._high[0])])
        self.spans_decades = self._logs[1] - self._logs[0] >= np.log(_LOG_SCALE_RATIO)  # for each input
        # An additive recurrence on the generalised golden ratio, the root of x^(d+1) = x + 1, fills a cube
        # evenly however many points are taken.
        root = 2.0
        for _ in range(60):
            root = (1 + root) ** (1 / (self.inputs + 1))
        self._stride, self._last = root ** -np.arange(1.0, self.inputs + 1), random.random(self.inputs)

    def to_user(self, points: Floats) -> Floats:
        """Map unit coordinates to the user's units, so that -1 and 1 give the edges exactly."""
        inside = np.clip(to_user(np, points, self.scale, float), self._low, self._high)
        return np.where(abs(points) < 1, inside, np.where(points < 0, self._low, self._high))

    def to_unit(self, x: Floats) -> Floats:
        return to_scaled(np, x, self.scale, float)

    def quasi_random(self, count: int) -> Floats:
        """The next points of a low-discrepancy sequence, denser near the edges, where errors peak."""
        shares = (self._last + self._stride * np.arange(count + 1)[:, None]) % 1
        self._last = shares[-1]
        return -np.cos(np.pi * shares[:-1])

    def random_points(self, count: int) -> Floats:
        """Random points: half uniform, half denser near the boundary, and some of those on it."""
        points = self.random.uniform(-1, 1, (count, self.inputs))
        points[::2] = np.sin(np.pi / 2 * points[::2])
        if self.inputs > 1:
            points[::4] = np.clip(1.5 * points[::4], -1, 1)
        return points

    def log_uniform(self, count: int) -> Floats:
        """Rows of x in which the inputs that span decades are a Latin hypercube on a log scale.

        They are in the user's units, because unit coordinates would round the small values away.
        """
        random, shape = self.random, (count, self.inputs)
        strata = random.permuted(np.indices(shape)[0], axis=0)
        magnitudes = np.exp(
            self._logs[0] + np.diff(self._logs, axis=0) * (strata + random.random(shape)) / count
        )
        is_negative = (self._high <= 0) | ((self._low < 0) & (random.random(shape) < 0.5))
        x = np.where(is_negative, -magnitudes, magnitudes).clip(self._low, self._high)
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
            scaled = (x * factors).clip(self._low, self._high)
        return np.where(self.spans_decades & (self.random.random(offsets.shape) < 0.5), scaled, stepped)

    def corners(self, max_count: int) -> Floats:
        """All corners of the box, or `max_count` random ones if there are more."""
        if 2**self.inputs <= max_count:
            return np.array(list(itertools.product((-1.0, 1.0), repeat=self.inputs)))
        return self.random.choice((-1.0, 1.0), (max_count, self.inputs))
