"""A box of inputs, its unit coordinates, and points that fill it evenly.

Here and in `approximation`, `points` are rows in unit coordinates, from -1 to 1, and `x` are rows in the
user's units. Both have the shape (count, inputs).
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..toolkit import Scale, to_user

Floats = NDArray[np.float64]


def evenly_spread(start: Floats, indices: NDArray[Any]) -> Floats:
    """Return rows of a low-discrepancy sequence, which fills the cube from 0 to 1 evenly at any length.

    It is the additive recurrence on the generalised golden ratio, the root of x^(d+1) = x + 1.
    """
    root = 2.0
    for _ in range(60):
        root = (1 + root) ** (1 / (len(start) + 1))
    return (start + root ** -np.arange(1.0, len(start) + 1) * indices[:, None]) % 1


def unit_scale(low: Floats, high: Floats) -> Scale:
    """Return the scale that maps each column's range, from `low` to `high`, to the range from -1 to 1."""
    return Scale((low / 2 + high / 2)[None], (high / 2 - low / 2)[None])  # halved first, against overflow


class Box:
    """A range for each input, with the random generator that samples it."""

    def __init__(self, low: Floats, high: Floats, random: np.random.Generator) -> None:
        self.low, self.high, self.inputs, self.random = low, high, len(low), random
        self.scale = unit_scale(low, high)
        self._start, self._drawn = random.random(self.inputs), 0

    def to_user(self, points: Floats) -> Floats:
        """Map unit coordinates to the user's units, so that -1 and 1 give the edges exactly."""
        inside = np.clip(to_user(np, self._decoded(points), self.scale, float), self.low, self.high)
        return np.where(abs(points) < 1, inside, np.where(points < 0, self.low, self.high))

    def _decoded(self, points: Floats) -> Floats:
        """Map unit coordinates to x on `scale`. They are the same unless a subclass encodes its inputs."""
        return points

    def quasi_random(self, count: int) -> Floats:
        """Return the next points of the sequence, made denser near the edges, as Chebyshev's points are."""
        self._drawn += count
        return -np.cos(np.pi * evenly_spread(self._start, np.arange(self._drawn - count, self._drawn)))
