"""Looks for a network's largest error, at random points and by hill climbing. All it finds become samples."""

import math

import numpy as np

from .box import Floats
from .fitted import Fitted
from .function import Rows, SampledFunction
from .goal import Goal
from .suspects import curvature_peaks, steepest_points, well_separated

SAFETY_FACTOR = 2.0  # by which the true error may exceed what a check finds
POINTS_PER_SQUARED_INPUT = 100  # the default size of a check
_CHEAP_SECONDS, _SWEEP_PER_INPUT = 3e-6, 10_000  # of a point; and the points that such an f is swept with
_POINTS_PER_UNKNOWN = 2
_MAX_SEARCH_PER_INPUT = 2000
_KINK_SHARE, _RIPPLE_SHARE = 0.25, 0.25  # of a search
_LOG_UNIFORM_SHARE = 0.25
_STEPS_PER_INPUT, _MAX_STEPS, _CANDIDATES = 7, 40, 2000
_RIPPLE_RADII = (0.01, 0.3)  # in unit coordinates


class Checker:
    """Searches for the largest error: at `points` or more random points, and then by hill climbing."""

    def __init__(self, f: SampledFunction, points: int | None) -> None:
        """Without `points` or a budget, the check is small, and a cheap f gets one dense sweep on top."""
        self._f, self._points = f, points or POINTS_PER_SQUARED_INPUT * f.box.inputs**2
        self._may_sweep = points is None and f.max_evaluations == math.inf

    def _sizes(self, unknowns: float) -> tuple[int, int]:
        """The random points and the evaluations of the search, for a fit of this size."""
        search = min(max(self._points, unknowns), _MAX_SEARCH_PER_INPUT * self._f.box.inputs)
        return int(max(self._points, _POINTS_PER_UNKNOWN * unknowns)), int(search)

    def spare(self, unknowns: float) -> float:
        """The evaluations that a fit of this size may spend, so that enough are left for its check."""
        f, cost = self._f, sum(self._sizes(unknowns))
        if cost <= min(f.left, 0.85 * f.max_evaluations):
            return f.left - cost
        return max(0, f.left - f.max_evaluations // 8)  # too few to converge, but `max_error` needs some

    def quick_check(self, fitted: Fitted, goal: Goal, budget: float) -> Rows:
        """Climb from the worst samples. Return the peaks."""
        f, budget = self._f, int(min(budget, self.spare(fitted.unknowns) / 4))
        steep = self._steepest(fitted)[: budget // 2]
        f(steep)
        return self._climb_from_worst(fitted, goal, budget - len(steep))

    def full_check(self, fitted: Fitted, goal: Goal, ends_early: bool) -> bool:
        """Check on new points, and return whether all were taken. `ends_early` stops at a clear miss."""
        f, box, (size, search) = self._f, self._f.box, self._sizes(fitted.unknowns)
        is_whole, share = size + search <= f.left, min(1.0, f.left / (size + search))
        size, search, end = int(share * size), int(share * search), f.evaluations + share * (size + search)

        def has_missed() -> bool:
            return ends_early and SAFETY_FACTOR * fitted.errors(goal).max() > 1

        kinks = self._at_curvature_peaks(fitted, goal, int(_KINK_SHARE * search))
        if has_missed():
            return False
        logarithmic = int(_LOG_UNIFORM_SHARE * size) * bool(box.spans_decades.any())
        found = len(f.valid(f.at(box.log_uniform(logarithmic)))) if logarithmic else 0
        for _ in range(20):  # a point that fails is made up for
            if found < size:
                before = f.evaluations
                found += (new := f.spread_over(box.random_points(size - found)))
                end += max(0, f.evaluations - before - new)
        if has_missed():
            return False
        f(self._steepest(fitted)[: search // 4])
        self._around(np.append(kinks[:1], fitted.errors(goal).argmax()), int(_RIPPLE_SHARE * search))
        self._climb_from_worst(fitted, goal, int(end - f.evaluations) // 2)
        # Beside a sharp feature, peaks lie closer together.
        self._climb_from_worst(fitted, goal, int(end - f.evaluations), closeness=5)
        if self._may_sweep and f.seconds_per_point < _CHEAP_SECONDS and not has_missed():
            self._may_sweep = False  # its points stay among the samples, on which every network is judged
            f(box.random_points(_SWEEP_PER_INPUT * min(box.inputs, 4)))
            self._climb_from_worst(fitted, goal, search // 2)
        return is_whole and found >= size and not f.is_cut_short

    def _steepest(self, fitted: Fitted) -> Floats:
        """Return the points where trained units are steepest: a jump of f can hide there."""
        f = self._f
        if not fitted.is_trained:
            return f.x[:0]
        return f.box.random.permutation(steepest_points(fitted.plain, f.box.to_unit(f.x), f.box.random))

    def _climb_from_worst(self, fitted: Fitted, goal: Goal, budget: int, closeness: int = 1) -> Rows:
        f, inputs = self._f, self._f.box.inputs
        steps = min(_STEPS_PER_INPUT * inputs, _MAX_STEPS, budget // 2)
        points, worst = f.box.to_unit(f.x), np.argsort(-fitted.errors(goal))[:_CANDIDATES]
        spacing = min(0.5, 2 * fitted.unknowns ** (-1 / inputs)) / closeness
        starts = worst[well_separated(points[worst], spacing, budget // (2 * steps) if steps > 0 else 1)]
        # The first step is about as long as the gaps between the samples there.
        rank = min(2 * inputs, len(points) - 1)
        radii = [np.partition(abs(points - start).max(axis=1), rank)[rank] for start in points[starts]]
        return self._hill_climb(fitted, goal, starts, np.array(radii) / 2, steps)

    def _at_curvature_peaks(self, fitted: Fitted, goal: Goal, budget: int) -> Rows:
        """Search near the network's curvature peaks, and return the worst rows.

        A few random points would miss a kink of f, such as the tip of a cone, but the network's curvature
        shows where it is.
        """
        f, box = self._f, self._f.box
        count = min(budget, 2 * box.inputs, 8, 1 + budget // (2 * _STEPS_PER_INPUT * box.inputs))
        if not count:
            return f.spread[:0]
        points, curvatures = curvature_peaks(fitted.plain, box, box.to_unit(f.x), count)
        rows = f(points)
        # A tip that the network misses by e lies within about √(e / curvature) of the curvature's peak.
        error = fitted.errors(goal).max() * goal.scaled_tolerance
        radii = np.sqrt(error / np.maximum(curvatures, 16 * error + np.finfo(float).tiny))
        steps = min(_MAX_STEPS, (budget - len(rows)) // (2 * len(rows)))
        return self._hill_climb(fitted, goal, rows[rows >= 0], radii[rows >= 0], steps)

    def _around(self, centres: Rows, count: int) -> None:
        """Sample at many distances from the centres, since the error oscillates beside a sharp feature."""
        f, radii = self._f, np.geomspace(*_RIPPLE_RADII, count)[:, None]
        x = f.x[centres[np.arange(count) % len(centres)]]
        f.at(f.box.perturbed(x, radii * f.box.random.normal(size=x.shape)))

    def _hill_climb(self, fitted: Fitted, goal: Goal, peaks: Rows, radii: Floats, steps: int) -> Rows:
        """Move each point to the worse of two opposite neighbours, or shrink its radius if neither is."""
        f, box, count = self._f, self._f.box, len(peaks)
        for step in range(steps if count else 0):
            directions = box.random.normal(size=(count, box.inputs))
            if step % 2:  # along an axis, a point stays on its face of the box
                directions = np.eye(box.inputs)[np.full(count, step // 2 % box.inputs)]
            offsets = radii[:, None] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
            tried = f.at(box.perturbed(np.tile(f.x[peaks], (2, 1)), np.concatenate([offsets, -offsets])))
            options = np.concatenate([peaks, tried]).reshape(3, count)
            best = np.append(fitted.errors(goal), -1)[options].argmax(axis=0)  # -1 for those not evaluated
            peaks = options[best, np.arange(count)]
            radii = np.where(best > 0, radii, radii / 2 ** (1 / box.inputs))
        return peaks
