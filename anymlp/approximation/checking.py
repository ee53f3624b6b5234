"""Estimates a network's largest error by random sampling and hill climbing, on held-out points."""

import math
from typing import NamedTuple

import numpy as np

from ..network import MLP
from .box import Floats
from .function import FULL_CHECK_PER_INPUT, BudgetedFunction, Samples
from .suspects import curvature_peaks, steepest_points, well_separated

_POOL_PER_INPUT = 4000
_MIN_FRESH = 100  # times the square of the inputs
_MAX_CORNERS = 1024
_CLIMBERS_PER_INPUT, _TRIES, _CLIMB_STEPS = 16, 6, 14
_CANDIDATES = 2000
_LOG_UNIFORM_SHARE = 0.25
MAX_SAFETY_FACTOR = 2.0  # on the error that a check with a small budget has found
_KINKS_PER_INPUT, _MAX_KINKS, _KINK_STEPS = 2, 8, 8
_RIPPLE_RADII = (0.005, 0.3)  # in unit coordinates


class ErrorEstimate(NamedTuple):
    """The result of one check. All errors except `max_error` are divided by the `error_scale`."""

    max_error: float  # in the units of f
    worst_point: tuple[float, ...]
    max_scaled: float
    mean_scaled: float
    peaks: Samples  # local maxima of the error
    peak_errors: Floats
    bound: float = math.inf  # max_scaled times the safety factor
    meets_goal: bool = False  # by a full check, even one with too few points for a finite bound


class ErrorEstimator:
    """Searches for a network's largest error. A pool of held-out points is reused between rounds."""

    def __init__(self, f: BudgetedFunction) -> None:
        self._f, box = f, f.box
        corners = f(box.corners(max(2, f.affordable(_MAX_CORNERS, 0.1))))
        self._corners = len(corners.x)
        self.pool = corners.joined(self._fresh(f.affordable(_POOL_PER_INPUT * box.inputs, 0.3)))
        self.error_scale = np.ones((1, corners.y.shape[1]))  # divides each output's errors

    def _fresh(self, count: int) -> Samples:
        """Evaluate f at new random points."""
        f, box = self._f, self._f.box
        logarithmic = int(_LOG_UNIFORM_SHARE * count) if box.spans_decades.any() else 0
        samples = f(box.random_points(count - logarithmic))
        return samples.joined(f.at(box.log_uniform(logarithmic))) if logarithmic else samples

    def errors(self, network: MLP, samples: Samples) -> Floats:
        """Each sample's largest scaled error over the outputs."""
        return (_differences(network, samples) / self.error_scale).max(axis=1)

    def safety_factor(self, fitted: int) -> float:
        """By how much the true error may exceed what a full check finds, given its budget.

        It is 1 with the full budget, 2 with a smaller one, and infinite if the check has too few points to be
        trusted, or fewer than the network was `fitted` to.
        """
        inputs, budget = self._f.box.inputs, self._f.check_budget
        if budget == FULL_CHECK_PER_INPUT * inputs:
            return 1.0
        return MAX_SAFETY_FACTOR if budget / 2 >= max(_MIN_FRESH * inputs**2, fitted) else math.inf

    @property
    def max_training_points(self) -> float:
        """The largest training set for which the safety factor stays finite."""
        return self._f.check_budget / 2 if self.safety_factor(0) == MAX_SAFETY_FACTOR else math.inf

    def quick_check(self, network: MLP, training: Samples) -> ErrorEstimate:
        """Estimate the error from the pool and a few new evaluations. It gives no `bound`."""
        f, is_scarce = self._f, self.safety_factor(len(training.x)) > 1
        budget = max(f.affordable(FULL_CHECK_PER_INPUT, 0.02), f.check_budget // 100 if is_scarce else 0)
        kinks, budget = self._at_curvature_peaks(network, training, budget, share=1.0 if is_scarce else 0.0)
        return self._maximize_error(network, training, self.pool.joined(kinks), budget)

    def full_check(self, network: MLP, training: Samples, goal: float = math.inf) -> ErrorEstimate:
        """Estimate the error on new points. If it clearly misses `goal`, stop early to save the budget."""
        budget, safety_factor = self._f.check_budget // 2, self.safety_factor(len(training.x))
        kinks, left = self._at_curvature_peaks(
            network, training, budget, share=0.5 if safety_factor > 1 else 0.0
        )
        samples = self.pool.joined(kinks)
        if len(kinks.x) and self.errors(network, kinks).max() > goal / min(safety_factor, MAX_SAFETY_FACTOR):
            self.pool = samples
            return self._maximize_error(network, training, samples, 0)
        samples = samples.joined(self._fresh(budget))
        if safety_factor > 1 and goal < math.inf:
            left = left * 2 // 3  # the rest is for the last network's check
        estimate = self._maximize_error(
            network, training, samples, left, effort=4 if safety_factor == 1 else 1
        )
        if (
            safety_factor > 1
            and estimate.max_scaled * MAX_SAFETY_FACTOR <= goal
            and (left := self._f.check_budget // 2)
        ):
            ripples = self._around(kinks.joined(estimate.peaks), left * 2 // 3)
            samples = samples.joined(estimate.peaks).joined(ripples)
            estimate = self._maximize_error(network, training, samples, left - len(ripples.x))
        # Later checks must see the peaks that only the new points have found.
        self.pool = (self.pool if safety_factor == 1 else samples).joined(estimate.peaks)
        bound = estimate.max_scaled * safety_factor if safety_factor < math.inf else math.inf
        return estimate._replace(
            bound=bound, meets_goal=estimate.max_scaled * min(safety_factor, MAX_SAFETY_FACTOR) <= goal
        )

    def _maximize_error(
        self, network: MLP, training: Samples, samples: Samples, budget: int, effort: int = 1
    ) -> ErrorEstimate:
        """Hill-climb the error from the worst samples and the network's steepest points."""
        f, box = self._f, self._f.box
        steep = steepest_points(network, self.pool.x, box.random)[: budget // 4]
        samples, tries = samples.joined(f(box.to_unit(steep))), (budget - len(steep)) // _TRIES
        found, steps = self.errors(network, samples), min(_CLIMB_STEPS * effort, tries)
        climbers = min(_CLIMBERS_PER_INPUT * box.inputs * effort, tries // steps if steps else 1)
        spacing = min(0.5, 2 * len(found) ** (-1 / box.inputs))
        worst = np.argsort(-found)[: _CANDIDATES * effort]
        starts = worst[well_separated(box.to_unit(samples.x[worst]), min(0.5, 3 * spacing), climbers)]
        peaks, heights = self._hill_climb(network, samples.at(starts), np.full(len(starts), spacing), steps)
        known = peaks.joined(samples).joined(training)
        differences = _differences(network, known)
        return ErrorEstimate(
            float(differences.max()),
            tuple(known.x[differences.max(axis=1).argmax()].tolist()),
            float((differences / self.error_scale).max()),
            float(found.mean()),
            peaks,
            heights,
        )

    def pop_worst(self, network: MLP, error: float) -> Samples:
        """Remove and return the pool's worst 5% of points, where above `error`. Corners stay."""
        found = self.errors(network, self.pool)
        leaves = (found > max(error, np.quantile(found, 0.95))) & (np.arange(len(found)) >= self._corners)
        given, self.pool = self.pool.at(leaves), self.pool.at(~leaves)
        return given

    def _at_curvature_peaks(
        self, network: MLP, training: Samples, budget: int, share: float
    ) -> tuple[Samples, int]:
        """Search near the network's curvature peaks. Return the worst points and the budget left.

        A few random points would miss a kink of f, such as the tip of a cone, but the network's curvature
        shows where it is. The search spends at most `share` of the `budget`.
        """
        box, allowed = self._f.box, int(share * budget)
        count = min(allowed, _KINKS_PER_INPUT * box.inputs, _MAX_KINKS, 1 + allowed // (_TRIES * _KINK_STEPS))
        if not count:
            return training.at(slice(0)), budget
        points, curvatures = curvature_peaks(network, box, box.to_unit(training.x), self.error_scale, count)
        kinks = self._f(points)
        # A tip that the network misses by e lies within about √(e / curvature) of the curvature's peak.
        errors = np.maximum(self.errors(network, kinks), self.errors(network, self.pool).max())
        radii = np.sqrt(errors / np.maximum(curvatures, 16 * errors + np.finfo(float).tiny))
        steps = min(_CLIMB_STEPS, (allowed - len(points)) // (_TRIES * len(points)))
        return self._hill_climb(network, kinks, radii, steps)[0], budget - len(points) * (1 + _TRIES * steps)

    def _around(self, centres: Samples, count: int) -> Samples:
        """Sample at many distances from the centres, since the error oscillates beside a sharp feature."""
        box = self._f.box
        radii = np.geomspace(*_RIPPLE_RADII, count)[:, None]
        x = centres.x[np.arange(count) % len(centres.x)]
        return self._f.at(box.perturbed(x, radii * box.random.normal(size=x.shape)))

    def _hill_climb(self, network: MLP, peaks: Samples, radii: Floats, steps: int) -> tuple[Samples, Floats]:
        """Move each point to its worst random neighbour, or shrink its radius if none is worse."""
        box, count, heights = self._f.box, len(radii), self.errors(network, peaks)
        for _ in range(steps):
            offsets = radii[:, None] * box.random.normal(size=(_TRIES, count, box.inputs))
            tried = self._f.at(box.perturbed(peaks.x, offsets).reshape(-1, box.inputs))
            options = np.concatenate([heights, self.errors(network, tried)]).reshape(-1, count)
            best = options.argmax(axis=0)
            peaks, heights = peaks.joined(tried).at(best * count + np.arange(count)), options.max(axis=0)
            radii = np.where(best > 0, radii, radii / 2.5)
        return peaks, heights


def _differences(network: MLP, samples: Samples) -> Floats:
    return abs(network.predict(samples.x, engine="array") - samples.y)
