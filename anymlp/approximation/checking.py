"""Estimates a network's largest error, above all from points that it was not fitted to."""

import math
from typing import NamedTuple

import numpy as np

from ..network import MLP
from .box import Floats
from .function import FULL_CHECK_PER_INPUT, Function, Samples
from .suspects import apart, sharpest_bends, steepest_points

_POOL_PER_INPUT = 4000
_MIN_FRESH = 100  # times the square of the inputs
_MAX_CORNERS = 1024
_CLIMBERS_PER_INPUT, _TRIES, _CLIMBS = 16, 6, 14
_CANDIDATES = 2000
_SHARE_ACROSS_DECADES = 0.25
MAX_DOUBT = 2.0  # the factor on the error that a check with few points has found
_BENDS_PER_INPUT, _MAX_BENDS, _BEND_CLIMBS = 2, 8, 8
_RIPPLE_REACHES = (0.005, 0.3)  # in unit coordinates


class Verdict(NamedTuple):
    """What a check found. But for `max_error`, errors are in the checker's `units`."""

    max_error: float  # in the units of f
    worst_point: tuple[float, ...]
    highest: float
    mean: float
    peaks: Samples  # local maxima of the error
    peak_errors: Floats
    bound: float = math.inf  # what the check vouches for: more than it found if it had few points
    is_met: bool = False  # whether a thorough check found its goal met, even if it cannot vouch for that


class Checker:
    """Keeps a pool of points. A round then costs only the few evaluations of its search."""

    def __init__(self, f: Function) -> None:
        self._f, box = f, f.box
        corners = f(box.corners(max(2, f.affordable(_MAX_CORNERS, 0.1))))
        self._corners = len(corners.x)
        self.pool = corners.joined(self._fresh(f.affordable(_POOL_PER_INPUT * box.inputs, 0.3)))
        self.units = np.ones((1, corners.y.shape[1]))  # in which each output's errors are measured

    def _fresh(self, count: int) -> Samples:
        f, box = self._f, self._f.box
        logarithmic = int(_SHARE_ACROSS_DECADES * count) if box.is_wide.any() else 0
        samples = f(box.scattered(count - logarithmic))
        return samples.joined(f.at(box.across_decades(logarithmic))) if logarithmic else samples

    def errors(self, network: MLP, samples: Samples) -> Floats:
        """The largest of each point's outputs, in `units`."""
        return (_differences(network, samples) / self.units).max(axis=1)

    def doubt(self, fitted: int) -> float:
        """The factor on a thorough check's error, for the points that the budget leaves it."""
        inputs, budget = self._f.box.inputs, self._f.for_checking
        if budget == FULL_CHECK_PER_INPUT * inputs:
            return 1.0
        return MAX_DOUBT if budget / 2 >= max(_MIN_FRESH * inputs**2, fitted) else math.inf

    @property
    def most_fitted(self) -> float:
        """The most points that a network can be fitted to, if a check is to vouch for it."""
        return self._f.for_checking / 2 if self.doubt(0) == MAX_DOUBT else math.inf

    def glance(self, network: MLP, training: Samples) -> Verdict:
        """A check that costs few evaluations, and vouches for nothing."""
        f, is_scarce = self._f, self.doubt(len(training.x)) > 1
        budget = max(f.affordable(FULL_CHECK_PER_INPUT, 0.02), f.for_checking // 100 if is_scarce else 0)
        bends, budget = self._at_bends(network, training, budget, share=1.0 if is_scarce else 0.0)
        return self._search(network, training, self.pool.joined(bends), budget)

    def check(self, network: MLP, training: Samples, goal: float = math.inf) -> Verdict:
        """A thorough check, on fresh points. It saves them for a later network if this one misses `goal`."""
        budget, doubt = self._f.for_checking // 2, self.doubt(len(training.x))
        bends, left = self._at_bends(network, training, budget, share=0.5 if doubt > 1 else 0.0)
        samples = self.pool.joined(bends)
        if len(bends.x) and self.errors(network, bends).max() > goal / min(doubt, MAX_DOUBT):
            self.pool = samples
            return self._search(network, training, samples, 0)
        samples = samples.joined(self._fresh(budget))
        if doubt > 1 and goal < math.inf:
            left = left * 2 // 3  # the rest is for the last network's check
        verdict = self._search(network, training, samples, left, effort=4 if doubt == 1 else 1)
        if doubt > 1 and verdict.highest * MAX_DOUBT <= goal and (left := self._f.for_checking // 2):
            ripples = self._around(bends.joined(verdict.peaks), left * 2 // 3)
            samples = samples.joined(verdict.peaks).joined(ripples)
            verdict = self._search(network, training, samples, left - len(ripples.x))
        # What only the fresh points have shown must not be forgotten.
        self.pool = (self.pool if doubt == 1 else samples).joined(verdict.peaks)
        bound = verdict.highest * doubt if doubt < math.inf else math.inf
        return verdict._replace(bound=bound, is_met=verdict.highest * min(doubt, MAX_DOUBT) <= goal)

    def _search(
        self, network: MLP, training: Samples, samples: Samples, budget: int, effort: int = 1
    ) -> Verdict:
        """Climb from the worst of the samples and of the network's steepest points, within the budget."""
        f, box = self._f, self._f.box
        steep = steepest_points(network, self.pool.x, box.random)[: budget // 4]
        samples, tries = samples.joined(f(box.to_unit(steep))), (budget - len(steep)) // _TRIES
        found, climbs = self.errors(network, samples), min(_CLIMBS * effort, tries)
        climbers = min(_CLIMBERS_PER_INPUT * box.inputs * effort, tries // climbs if climbs else 1)
        spacing = min(0.5, 2 * len(found) ** (-1 / box.inputs))
        worst = np.argsort(-found)[: _CANDIDATES * effort]
        starts = worst[apart(box.to_unit(samples.x[worst]), min(0.5, 3 * spacing), climbers)]
        peaks, heights = self._climb(network, samples.at(starts), np.full(len(starts), spacing), climbs)
        known = peaks.joined(samples).joined(training)
        differences = _differences(network, known)
        return Verdict(
            float(differences.max()),
            tuple(known.x[differences.max(axis=1).argmax()].tolist()),
            float((differences / self.units).max()),
            float(found.mean()),
            peaks,
            heights,
        )

    def give_up(self, network: MLP, error: float) -> Samples:
        """Take the worst twentieth of the points above this error out of the pool. The corners stay."""
        found = self.errors(network, self.pool)
        leaves = (found > max(error, np.quantile(found, 0.95))) & (np.arange(len(found)) >= self._corners)
        given, self.pool = self.pool.at(leaves), self.pool.at(~leaves)
        return given

    def _at_bends(self, network: MLP, training: Samples, budget: int, share: float) -> tuple[Samples, int]:
        """The worst points near the network's sharpest bends, for a share of the budget, and what is left.

        Few scattered points would miss the tip of a cone, but the network shows where it is.
        """
        box, allowed = self._f.box, int(share * budget)
        count = min(
            allowed, _BENDS_PER_INPUT * box.inputs, _MAX_BENDS, 1 + allowed // (_TRIES * _BEND_CLIMBS)
        )
        if not count:
            return training.at(slice(0)), budget
        points, curvatures = sharpest_bends(network, box, box.to_unit(training.x), self.units, count)
        bends = self._f(points)
        # A tip that the network misses by e lies within about √(e / curvature) of the bend.
        errors = np.maximum(self.errors(network, bends), self.errors(network, self.pool).max())
        reaches = np.sqrt(errors / np.maximum(curvatures, 16 * errors + np.finfo(float).tiny))
        climbs = min(_CLIMBS, (allowed - len(points)) // (_TRIES * len(points)))
        return self._climb(network, bends, reaches, climbs)[0], budget - len(points) * (1 + _TRIES * climbs)

    def _around(self, centres: Samples, count: int) -> Samples:
        """Points at many distances from the centres. Beside a sharp feature, a network's error ripples."""
        box = self._f.box
        reaches = np.geomspace(*_RIPPLE_REACHES, count)[:, None]
        x = centres.x[np.arange(count) % len(centres.x)]
        return self._f.at(box.moved(x, reaches * box.random.normal(size=x.shape)))

    def _climb(self, network: MLP, peaks: Samples, reaches: Floats, climbs: int) -> tuple[Samples, Floats]:
        """Each point moves to the worst of a few neighbours, or else looks closer by."""
        box, count, heights = self._f.box, len(reaches), self.errors(network, peaks)
        for _ in range(climbs):
            offsets = reaches[:, None] * box.random.normal(size=(_TRIES, count, box.inputs))
            tried = self._f.at(box.moved(peaks.x, offsets).reshape(-1, box.inputs))
            options = np.concatenate([heights, self.errors(network, tried)]).reshape(-1, count)
            best = options.argmax(axis=0)
            peaks, heights = peaks.joined(tried).at(best * count + np.arange(count)), options.max(axis=0)
            reaches = np.where(best > 0, reaches, reaches / 2.5)
        return peaks, heights


def _differences(network: MLP, samples: Samples) -> Floats:
    return abs(network.predict(samples.x, engine="array") - samples.y)
