"""The domain, and ways to spread points over it. Points are rows in unit coordinates, from -1 to 1."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..formulas.scaling import Scale, to_scaled, to_user

Floats = NDArray[np.float64]
_MOST_INPUTS = 64


class Box:
    def __init__(self, domain: Any, random: np.random.Generator) -> None:
        pairs = np.array(domain, object, ndmin=2)
        if pairs.ndim != 2 or pairs.shape[1] != 2 or not 0 < len(pairs) <= _MOST_INPUTS:
            raise ValueError(f"domain must have a pair (low, high) for each of 1 to {_MOST_INPUTS} inputs")
        for index, (low, high) in enumerate(pairs):
            low = arguments.real(f"the low end of domain[{index}]", low)
            arguments.real(f"the high end of domain[{index}]", high, above=low)
        self._low, self._high = pairs.astype(float).T[:, None, :]
        self.inputs, self.random = len(pairs), random
        self.scale = Scale(self._low / 2 + self._high / 2, self._high / 2 - self._low / 2)
        # Steps by the powers of the root of x^(d+1) = x + 1 fill a cube evenly, however many are taken.
        root = 2.0
        for _ in range(60):
            root = (1 + root) ** (1 / (self.inputs + 1))
        self._stride, self._last = root ** -np.arange(1.0, self.inputs + 1), random.random(self.inputs)

    def to_user(self, points: Floats) -> Floats:
        """Rounding must neither leave the box nor miss its edges."""
        inside = np.clip(to_user(np, points, self.scale, float), self._low, self._high)
        return np.where(abs(points) < 1, inside, np.where(points < 0, self._low, self._high))

    def to_unit(self, x: Floats) -> Floats:
        return to_scaled(np, x, self.scale, float)

    def even(self, count: int) -> Floats:
        """The next points of one even sequence, crowded toward the edges, where errors tend to be largest."""
        shares = (self._last + self._stride * np.arange(count + 1)[:, None]) % 1
        self._last = shares[-1]
        return -np.cos(np.pi * shares[:-1])

    def scattered(self, count: int) -> Floats:
        """Half are uniform. The others crowd toward the edges, and some of them lie on faces and edges."""
        points = self.random.uniform(-1, 1, (count, self.inputs))
        points[::2] = np.sin(np.pi / 2 * points[::2])
        if self.inputs > 1:
            points[::4] = np.clip(1.5 * points[::4], -1, 1)
        return points

    def corners(self, most: int) -> Floats:
        if 2**self.inputs <= most:
            return np.array(list(itertools.product((-1.0, 1.0), repeat=self.inputs)))
        return self.random.choice((-1.0, 1.0), (most, self.inputs))
