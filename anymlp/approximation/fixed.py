"""The rounds of the fixed hidden layer: each makes it finer, and solves for the output weights."""

import numpy as np
from numpy.typing import NDArray

from ..surrogates import layout
from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork
from ..toolkit import to_host
from .approximant import PEAK, Approximant, Design, has_stalled, threads_for
from .function import SampledFunction
from .goal import Goal

_MAX_UNITS = (2100, 4000, 4000)  # for one, two and three inputs: time grows with the cube
_POINTS_PER_UNIT = (3, 2, 2)  # likewise: the Chebyshev points that a solve needs
_GROWTH, _ROUNDS = 1.5, 12  # with several inputs: the factor on the units in a round, and the rounds
_HELD_OUT = 0.1  # the new points that test a solve, as a share of those it needed. The next one fits them
_MAX_POINTS_PER_UNIT, _CHEAP_POINTS = 4, 4000  # a solve takes about this many samples at most, by the larger
_STALLED_ROUNDS = 16  # without halving the error, as at a jump, end the refinement
_ROUNDS_IN_NOISE = 3  # an evenly spread error that this many rounds do not halve is the noise of f
_FIRST_LEVEL, _LAST_LEVEL = 3, 40  # on level l, centres are 2⁻ˡ apart
_PATCH = np.arange(-12, 13)  # the centres that go around a point with a large error


class _EvenLayer:
    """A layer for several inputs. Its units cover the box evenly, and each round has more of them."""

    def __init__(self, inputs: int) -> None:
        self._inputs, self._rounds_left = inputs, _ROUNDS - 1
        self.local_points = np.empty((0, inputs))

    @property
    def units(self) -> int:
        return round(_MAX_UNITS[self._inputs - 1] / _GROWTH**self._rounds_left)

    even_units = units

    def weights(self) -> tuple[Floats, Floats]:
        return layout.even_layer(self._inputs, self.units)

    def refine(self, points: Floats, errors: Floats) -> bool:
        self._rounds_left -= 1
        return True


class _PatchedLayer:
    """A layer for one input: evenly spaced units, and patches of finer ones where the error is large."""

    def __init__(self) -> None:
        self._level, self._patches = _FIRST_LEVEL, np.empty((0, 2), np.int64)  # rows of (level, index)
        self.local_points = np.empty((0, 1))  # the points at which the patches need samples

    @property
    def even_units(self) -> int:
        return int(2 * (2**self._level + layout.CENTRES_PAST_END) + 1)

    @property
    def units(self) -> int:
        return self.even_units + len(self._patches)

    def _centres(self, units: NDArray[np.int64] | None = None) -> tuple[Floats, Floats]:
        """Return the centres and the spacings of these units, or of all."""
        if units is None:
            indices = np.arange(self.even_units) - self.even_units // 2
            units = np.concatenate([np.c_[np.full_like(indices, self._level), indices], self._patches])
        levels, positions = units.T.astype(float)
        return positions * 0.5**levels, 0.5**levels

    def weights(self) -> tuple[Floats, Floats]:
        return layout.units_on_line(*self._centres())

    def refine(self, points: Floats, errors: Floats) -> bool:
        """Halve the spacing where the errors are large, or everywhere. Return whether units were added."""
        worst = points[errors > max(errors.max() / 4, min(errors.max() / 2, 0.2)), 0]
        levels = np.full(len(worst), self._level + 1)
        for level in np.unique(self._patches[:, 0]):
            is_covered = np.isin(np.rint(worst * 2.0**level), self._patches[self._patches[:, 0] == level, 1])
            levels[is_covered] = level + 1
        indices = np.rint(worst * 2.0**levels).astype(np.int64)[:, None] + _PATCH
        new = np.unique(np.c_[np.repeat(levels, len(_PATCH)), indices.ravel()], axis=0)
        new = new[(abs(new[:, 1]) <= 2 ** new[:, 0] + layout.CENTRES_PAST_END) & (new[:, 0] <= _LAST_LEVEL)]
        before, patches = self.units, np.unique(np.concatenate([self._patches, new]), axis=0)
        self._level += int(np.sum(patches[:, 0] == self._level + 1) > self.even_units * 2 // 3)
        self._patches = patches[patches[:, 0] > self._level]
        centres, spacings = self._centres(self._patches)
        around = (centres[:, None] + spacings[:, None] * [-0.3, 0.2]).reshape(-1, 1)
        # Points beyond an end are folded back, and so cluster near it as Chebyshev's points do.
        self.local_points = np.where(abs(around) > 1, np.sign(around) * (1 - (abs(around) - 1) / 8), around)
        return self.units != before


class FixedRounds:
    """Fits fixed layers of growing size. It `is_over` once the layer cannot grow, or a budget forbids it."""

    def __init__(self, f: SampledFunction, design: Design) -> None:
        self._f, self._design, inputs = f, design, f.box.inputs
        self._layer = _PatchedLayer() if inputs == 1 else _EvenLayer(inputs)
        self.is_over = self.units > design.max_units
        self.is_exhausted = False  # whether the layer has its largest size, or has long stopped gaining
        self.errors: list[float] = []  # the largest of each round, as a multiple of the allowed error
        self._local_rows, self._is_everywhere = f.spread[:0], False

    @property
    def units(self) -> int:
        """The size of the next round."""
        return self._layer.units

    @property
    def is_in_noise(self) -> bool:
        """Whether the error has stopped falling and is everywhere, as noise is, unlike a kink's."""
        return self._is_everywhere and has_stalled(self.errors, _ROUNDS_IN_NOISE)

    @property
    def _wanted(self) -> int:
        """The evenly spread points that the next solve needs."""
        return _POINTS_PER_UNIT[self._f.box.inputs - 1] * self._layer.even_units

    @property
    def cost(self) -> float:
        """About how many evaluations the next round needs."""
        missing = max(0, self._wanted - len(self._f.spread)) + _HELD_OUT * self._wanted
        return missing + self._f.count_new(self._layer.local_points)

    def sample(self, allowance: float) -> None:
        """Evaluate f where the next solve needs it."""
        f, end = self._f, self._f.evaluations + allowance
        self._local_rows = f.valid(f(self._layer.local_points))
        f.cover(self._wanted, end - f.evaluations)

    def sample_held_out(self, allowance: float) -> None:
        """Evaluate f at new points, which test the last solve."""
        self._f.cover(len(self._f.spread) + int(_HELD_OUT * self._wanted), allowance)

    def fit(self, goal: Goal) -> Approximant:
        """Solve for the output weights, on the evenly spread samples and the latest others."""
        f, backend, xp = self._f, self._design.backend, self._design.backend.xp
        valid, most = np.flatnonzero(f.is_valid), max(_MAX_POINTS_PER_UNIT * self.units, _CHEAP_POINTS)
        rows = np.unique(
            np.concatenate([f.spread[: max(self._wanted, most // 2)], valid[-most // 2 :], self._local_rows])
        )
        (weights, biases), (targets, factors) = self._layer.weights(), goal.targets(f.y[rows])
        with backend.computing(), threads_for(self.units):
            a = xp.tanh(backend.put(f.box.to_unit(f.x[rows])) @ backend.put(weights.T) + backend.put(biases))
            a, y = xp.concat([a, xp.ones_like(a[:, :1])], axis=1), backend.put(targets)
            if factors is None:
                solution = to_host(layout.ridge_solution(xp, a, y))
            else:  # each output weighs the points differently
                sides = ((backend.put(factors[:, [i]]), y[:, i : i + 1]) for i in range(goal.outputs))
                solution = np.hstack([to_host(layout.ridge_solution(xp, k * a, k * t)) for k, t in sides])
        network = ScaledNetwork([weights, solution[:-1].T], [biases, solution[-1]], "tanh", goal.scale)
        return Approximant(self._design.converted(network), f, goal, rows, is_trained=False)

    def refine(self, errors: Floats) -> None:
        """Choose the next round's layer, from the last one's errors at the samples."""
        self.errors.append(errors.max())
        self._is_everywhere = bool(errors.max() < PEAK * np.median(errors))
        has_grown = self._layer.refine(self._f.box.to_unit(self._f.x), errors)
        is_full = not has_grown or self.units > _MAX_UNITS[self._f.box.inputs - 1]
        self.is_exhausted = is_full or has_stalled(self.errors, _STALLED_ROUNDS)
        self.is_over = self.is_exhausted or self.units > self._design.max_units
