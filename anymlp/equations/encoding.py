"""The first layer of a network that repeats exactly in some of its inputs."""

import math
from collections.abc import Sequence

import numpy as np

from ..formulas.layers import Fourier
from ..surrogates.box import Floats

_GENTLE = 0.5  # the frequency of an input that does not repeat. Its sine rises over all of [-1, 1]
_HEIGHT = 0.2  # of a unit's wave along a periodic input, over the slope that it would have along another


class Encoding:
    """A `Fourier` layer with set frequencies on unit coordinates x, or no layer if no input is periodic.

    Its first columns are one sine for each input: sin πx if that is periodic. Then come the periodic inputs'
    cos πx, and a column of zeros if one is needed to make their number even.
    """

    def __init__(self, inputs: int, periodic: Sequence[int] = ()) -> None:
        self.inputs, self.periodic = inputs, sorted(periodic)
        self.layer = Fourier(math.ceil((inputs + len(periodic)) / 2)) if periodic else None
        self.width = self.layer.output_width(inputs) if self.layer else inputs
        self._cosines = list(range(inputs, inputs + len(periodic)))
        frequencies, phases = _GENTLE * np.eye(inputs, self.width), np.zeros((1, self.width))
        frequencies[self.periodic, self.periodic] = frequencies[self.periodic, self._cosines] = math.pi
        phases[0, self._cosines] = math.pi / 2
        self._own = {"frequencies": frequencies, "phases": phases} if periodic else {}
        self.parameters = {f"{name}.0": array for name, array in self._own.items()}  # as a network names them

    def __call__(self, x: Floats) -> Floats:
        return self.layer.forward(np, self._own, x) if self.layer else x

    def without_edges(self, x: Floats) -> Floats:
        """Spread points that are dense near the edges evenly over the periodic inputs."""
        return np.where(np.isin(range(self.inputs), self.periodic), np.arcsin(x) * 2 / math.pi, x)

    def wrapped(self, weights: Floats, biases: Floats, random: np.random.Generator) -> tuple[Floats, Floats]:
        """Turn the weights (units, inputs) and biases of units on x into like ones on the encoded x.

        Each slope along a periodic input becomes a wave with a random phase.
        """
        if not self.layer:
            return weights, biases
        found = np.pad(weights / math.sin(_GENTLE), ((0, 0), (0, self.width - self.inputs)))
        phases = random.uniform(0, 2 * math.pi, (len(weights), len(self.periodic)))
        heights = _HEIGHT * weights[:, self.periodic]
        found[:, self.periodic], found[:, self._cosines] = heights * np.cos(phases), heights * np.sin(phases)
        new, old = (np.hypot(2, np.linalg.norm(each, axis=1)) for each in (found, weights))  # the reach of z
        return found, biases * new / old
