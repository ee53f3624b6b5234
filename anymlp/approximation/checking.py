"""Estimates a network's largest error, from points that it was not fitted to."""

import math
from typing import NamedTuple

import numpy as np

from ..network import MLP
from .box import Floats
from .function import FULL_CHECK_PER_INPUT, Function, Samples

_POOL_PER_INPUT = 4000
_FEWEST_FRESH = 100  # times the square of the inputs
_MOST_CORNERS = 1024
_CLIMBERS_PER_INPUT, _TRIES, _CLIMBS = 16, 6, 14
_CANDIDATES = 2000
_ENDS, _HALVINGS = 1000, 52


class Verdict(NamedTuple):
    max_error: float
    mean_error: float
    worst_point: tuple[float, ...]
    peaks: Samples  # local maxima of the error
    peak_errors: Floats
    bound: float  # what the check vouches for: more than it found if it was small, and infinity if too small


def errors(network: MLP, samples: Samples) -> Floats:
    """The largest of each point's outputs."""
    return abs(network.predict(samples.x, engine="array") - samples.y).max(axis=1)


class Checker:
    """Keeps a pool of points. A round then costs only the few evaluations of its search."""

    def __init__(self, f: Function) -> None:
        self._f, box = f, f.box
        corners = f(box.corners(max(2, f.affordable(_MOST_CORNERS, 0.1))))
        self._corners = len(corners.x)
        self.pool = corners.joined(f(box.scattered(f.affordable(_POOL_PER_INPUT * box.inputs, 0.3))))

    def doubt(self, fitted: int) -> float:
        """The factor on a thorough check's error, for the points that the budget leaves it."""
        inputs, budget = self._f.box.inputs, self._f.for_checking
        if budget == FULL_CHECK_PER_INPUT * inputs:
            return 1.0
        return 2.0 if budget / 2 >= max(_FEWEST_FRESH * inputs**2, fitted) else math.inf

    def check(self, network: MLP, fitted: int | None = None) -> Verdict:
        """Given the number of points that the network was fitted to, the check is thorough."""
        f, box, samples, thorough = self._f, self._f.box, self.pool, fitted is not None
        doubt = math.inf if fitted is None else self.doubt(fitted)
        budget = f.for_checking // 2 if thorough else f.affordable(FULL_CHECK_PER_INPUT, 0.02)
        if thorough:
            samples = samples.joined(f(box.scattered(budget)))
        steep = _steepest_points(network, self.pool.x, box.random)[: budget // 4]
        samples = samples.joined(f(box.to_unit(steep)))
        found = errors(network, samples)
        effort = 4 if doubt == 1 else 1
        climbers = min(
            _CLIMBERS_PER_INPUT * box.inputs * effort, (budget - len(steep)) // (_TRIES * _CLIMBS * effort)
        )
        spacing = min(0.5, 2 * len(found) ** (-1 / box.inputs))
        worst = np.argsort(-found)[: _CANDIDATES * effort]
        starts = worst[_apart(box.to_unit(samples.x[worst]), min(0.5, 3 * spacing), max(1, climbers))]
        peaks, heights = samples.at(starts), found[starts]
        if climbers:
            peaks, heights = self._climb(network, peaks, heights, spacing, _CLIMBS * effort)
        if thorough:  # what only the fresh points have shown must not be forgotten
            self.pool = (self.pool if doubt == 1 else samples).joined(peaks)
        return Verdict(
            float(heights.max()),
            float(found.mean()),
            tuple(peaks.x[heights.argmax()].tolist()),
            peaks,
            heights,
            float(heights.max()) * doubt if doubt < math.inf else math.inf,
        )

    def give_up(self, network: MLP, error: float) -> Samples:
        """Take the worst twentieth of the points above this error out of the pool. The corners stay."""
        found = errors(network, self.pool)
        leaves = (found > max(error, np.quantile(found, 0.95))) & (np.arange(len(found)) >= self._corners)
        given, self.pool = self.pool.at(leaves), self.pool.at(~leaves)
        return given

    def _climb(
        self, network: MLP, peaks: Samples, heights: Floats, reach: float, climbs: int
    ) -> tuple[Samples, Floats]:
        """Each point moves to the worst of a few neighbours, or else looks closer by."""
        box, count = self._f.box, len(heights)
        reaches = np.full(count, reach)
        for _ in range(climbs):
            offsets = reaches[:, None] * box.random.normal(size=(_TRIES, count, box.inputs))
            tried = self._f(np.clip(box.to_unit(peaks.x) + offsets, -1, 1).reshape(-1, box.inputs))
            options = np.concatenate([heights, errors(network, tried)]).reshape(-1, count)
            best = options.argmax(axis=0)
            peaks, heights = peaks.joined(tried).at(best * count + np.arange(count)), options.max(axis=0)
            reaches = np.where(best > 0, reaches, reaches / 2.5)
        return peaks, heights


def _steepest_points(network: MLP, x: Floats, random: np.random.Generator) -> Floats:
    """Points where a hidden unit's z is 0. A steep unit can hide a jump of f between all other points."""
    x, found = x[random.permutation(len(x))[:_ENDS]], []
    for layer in range(1, len(network.sizes) - 1):
        front = MLP.from_weights(
            network.weights[:layer], network.biases[:layer], activation=network.activations[0]
        )
        signs = front.predict(x, engine="array") > 0
        units = np.flatnonzero(signs.any(axis=0) & ~signs.all(axis=0))
        below, above = x[signs.argmin(axis=0)[units]], x[signs.argmax(axis=0)[units]]
        for _ in range(_HALVINGS if len(units) else 0):
            middle = below / 2 + above / 2
            is_above = (front.predict(middle, engine="array")[np.arange(len(units)), units] > 0)[:, None]
            below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
        found.append(below)
    return np.concatenate(found)


def _apart(points: Floats, distance: float, most: int) -> list[int]:
    """The first points that are not near any earlier choice."""
    chosen: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(chosen) < most:
        chosen.append(int(free.argmax()))
        free &= abs(points - points[chosen[-1]]).max(axis=1) > distance
    return chosen
