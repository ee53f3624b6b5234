"""Searches for a network's largest error. Each point at which it evaluates f becomes a sample."""

import numpy as np

from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork
from ..toolkit import one_blas_thread
from .approximant import Approximant
from .box import Domain
from .function import TRIES, SampledFunction, SampleIds
from .goal import Goal

SAFETY_FACTOR = 2.0  # by which the true error may exceed what a check finds
POINTS_PER_SQUARED_INPUT = 100  # the default size of a check
_SWEEP_PER_INPUT, _MAX_SWEEP = 10_000, 40_000
_KEPT_BACK = 1 / 8  # of a budget that cannot pay for a check, to estimate the error all the same
_POINTS_PER_UNKNOWN = 2  # the least number of random points, for each fitted parameter of an output
_MAX_SEARCH_PER_INPUT = 2000  # the evaluations of the local search that follows the random points
_PARTS = 4  # each special kind of point gets one of this many parts of the random points, or of the search
_RIPPLE_RADII = (0.01, 0.3)  # the distances from the worst points, in unit coordinates
_STEPS_PER_INPUT, _MAX_STEPS = 7, 40  # of one hill climb
_STARTS = 2000  # the points from which the starts of hill climbs are chosen
_BISECTIONS = 52  # to find where a unit is steepest
_MOVES, _CLIMB_STEPS = 8, 10  # to find a curvature peak: the random moves in each step, and the steps
_DIFFERENCE_STEP, _PEAK_DISTANCE = 1e-4, 0.1  # in unit coordinates


class Checker:
    """Searches for the largest error: at `points` or more random points, and then by hill climbing."""

    def __init__(self, f: SampledFunction, points: int | None) -> None:
        """Without `points` or `max_evaluations`, the first full check also sweeps the box densely."""
        self._f, self.points = f, points or POINTS_PER_SQUARED_INPUT * f.box.inputs**2
        self._may_sweep = points is None and not f.has_budget
        self.least_cost = sum(self._sizes(0))  # the evaluations of a full check of a small network
        self.is_reserved = self.least_cost < f.left  # whether the budget for a full check is set aside

    def _sizes(self, unknowns: float) -> tuple[int, int]:
        """Return a check's random points and its evaluations for local search, for a fit of this size."""
        search = min(max(self.points, unknowns), _MAX_SEARCH_PER_INPUT * self._f.box.inputs)
        return int(max(self.points, _POINTS_PER_UNKNOWN * unknowns)), int(search)

    def spare(self, unknowns: float) -> float:
        """Return the evaluations that a fit of this size may spend, leaving enough for its check."""
        f, cost = self._f, sum(self._sizes(unknowns))
        return max(0, f.left - (cost if self.is_reserved else int(_KEPT_BACK * f.max_evaluations)))

    def quick_check(self, fitted: Approximant, goal: Goal, allowance: float) -> SampleIds:
        """Climb from the worst samples with few evaluations, and return the peaks of the error."""
        f, allowance = self._f, int(min(allowance, self.spare(fitted.unknowns) / _PARTS))
        steep = self._steepest(fitted)[: allowance // 2]
        f(steep)
        return self._climb_from_worst(fitted, goal, allowance - len(steep))

    def full_check(self, fitted: Approximant, goal: Goal, ends_early: bool) -> bool:
        """Check on new points, and return whether all were taken. `ends_early` stops at a clear miss."""
        f, box, (size, search) = self._f, self._f.box, self._sizes(fitted.unknowns)
        is_whole, share = size + search <= f.left, min(1.0, f.left / (size + search))
        size, search, end = int(share * size), int(share * search), f.evaluations + share * (size + search)

        def has_missed() -> bool:
            return ends_early and SAFETY_FACTOR * float(fitted.errors(goal).max()) > 1

        kinks = self._at_curvature_peaks(fitted, goal, search // _PARTS)
        if has_missed():
            return False
        logarithmic = size // _PARTS * bool(box.spans_decades.any())
        found = len(f.valid(f.at(box.log_uniform(logarithmic)))) if logarithmic else 0
        for _ in range(TRIES):
            if found < size and not f.is_cut_short:
                before = f.evaluations
                found += (new := f.spread_over(box.random_points(size - found)))
                end += max(0, f.evaluations - before - new)
        if has_missed():
            return False
        f(self._steepest(fitted)[: search // _PARTS])
        self._sample_around(np.append(kinks[:1], fitted.errors(goal).argmax()), search // _PARTS)
        self._climb_from_worst(fitted, goal, int(end - f.evaluations) // 2)
        # Beside a sharp feature, peaks lie closer together.
        self._climb_from_worst(fitted, goal, int(end - f.evaluations), closeness=5)
        if self._may_sweep and not has_missed():
            self._may_sweep = False  # its points stay among the samples, on which every network is judged
            f(box.random_points(min(_SWEEP_PER_INPUT * box.inputs, _MAX_SWEEP)))
            self._climb_from_worst(fitted, goal, search // 2)
        return is_whole and found >= size and not f.is_cut_short

    def _steepest(self, fitted: Approximant) -> Floats:
        """Return the points where trained units are steepest, in random order."""
        f = self._f
        if not fitted.is_trained:
            return f.x[:0]
        return f.box.random.permutation(_steepest_points(fitted.scaled, f.box.to_unit(f.x), f.box.random))

    def _climb_from_worst(
        self, fitted: Approximant, goal: Goal, allowance: int, closeness: int = 1
    ) -> SampleIds:
        """Climb from the worst samples that lie apart. `closeness` divides the distance between them."""
        f, inputs = self._f, self._f.box.inputs
        steps = min(_STEPS_PER_INPUT * inputs, _MAX_STEPS, allowance // 2)
        points, worst = f.box.to_unit(f.x), np.argsort(-fitted.errors(goal))[:_STARTS]
        spacing = min(0.5, 2 * fitted.unknowns ** (-1 / inputs)) / closeness
        starts = worst[_well_separated(points[worst], spacing, allowance // (2 * steps) if steps > 0 else 1)]
        # The first step is about as long as the gaps between the samples there.
        rank = min(2 * inputs, len(points) - 1)
        radii = [np.partition(abs(points - start).max(axis=1), rank)[rank] for start in points[starts]]
        return self._hill_climb(fitted, goal, starts, np.array(radii) / 2, steps)

    def _at_curvature_peaks(self, fitted: Approximant, goal: Goal, allowance: int) -> SampleIds:
        """Search near the network's curvature peaks, and return the worst rows.

        A few random points would miss a kink of f, such as the tip of a cone, but the network's curvature
        shows where it is.
        """
        f, box = self._f, self._f.box
        count = min(allowance, 2 * box.inputs, 1 + allowance // (2 * _STEPS_PER_INPUT * box.inputs))
        if not count:
            return f.spread[:0]
        points, curvatures = _curvature_peaks(fitted.scaled, box, box.to_unit(f.x), count)
        rows = f(points)
        # A tip that the network misses by e lies within about √(e / curvature) of the curvature's peak.
        error = fitted.errors(goal).max() * goal.scaled_tolerance
        radii = np.sqrt(error / np.maximum(curvatures, 16 * error + np.finfo(float).tiny))
        steps = min(_MAX_STEPS, (allowance - len(rows)) // (2 * len(rows)))
        return self._hill_climb(fitted, goal, rows[rows >= 0], radii[rows >= 0], steps)

    def _sample_around(self, centres: SampleIds, count: int) -> None:
        """Sample at many distances from the centres, since the error oscillates beside a sharp feature."""
        f, radii = self._f, np.geomspace(*_RIPPLE_RADII, count)[:, None]
        x = f.x[centres[np.arange(count) % len(centres)]]
        f.at(f.box.perturbed(x, radii * f.box.random.normal(size=x.shape)))

    def _hill_climb(
        self, fitted: Approximant, goal: Goal, peaks: SampleIds, radii: Floats, steps: int
    ) -> SampleIds:
        """Move each point to the worse of two opposite neighbours, or shrink its radius if neither is."""
        f, box, count = self._f, self._f.box, len(peaks)
        for step in range(steps if count else 0):
            directions = box.random.normal(size=(count, box.inputs))
            if step % 2:  # a step along an axis lets a point on a face of the box stay there
                directions = np.eye(box.inputs)[np.full(count, step // 2 % box.inputs)]
            offsets = radii[:, None] * directions / np.linalg.norm(directions, axis=1, keepdims=True)
            tried = f.at(box.perturbed(np.tile(f.x[peaks], (2, 1)), np.concatenate([offsets, -offsets])))
            options = np.concatenate([peaks, tried]).reshape(3, count)
            best = np.append(fitted.errors(goal), -1)[options].argmax(axis=0)  # NOT_EVALUATED picks the -1
            peaks = options[best, np.arange(count)]
            radii = np.where(best > 0, radii, radii / 2 ** (1 / box.inputs))
        return peaks


@one_blas_thread()
def _steepest_points(network: ScaledNetwork, x: Floats, random: np.random.Generator) -> Floats:
    """For each hidden unit, find a point where its z is 0, by bisection between rows of x.

    A steep unit can hide a jump of f that lies between all the sampled points.
    """
    x, found = x[random.permutation(len(x))[:_STARTS]], []
    for layer in range(1, len(network.sizes) - 1):
        front = network._replace(weights=network.weights[:layer], biases=network.biases[:layer]).to_mlp()
        signs = front.predict(x, engine="array") > 0
        units = np.flatnonzero(signs.any(axis=0) & ~signs.all(axis=0))
        below, above = x[signs.argmin(axis=0)[units]], x[signs.argmax(axis=0)[units]]
        for _ in range(_BISECTIONS if len(units) else 0):
            middle = below / 2 + above / 2
            is_above = (front.predict(middle, engine="array")[np.arange(len(units)), units] > 0)[:, None]
            below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
        found.append(below)
    return np.concatenate(found)


@one_blas_thread()
def _curvature_peaks(
    network: ScaledNetwork, box: Domain, samples: Floats, max_count: int
) -> tuple[Floats, Floats]:
    """Return local maxima of the network's curvature, and the curvature there, largest first.

    A smooth network rounds off a kink of f at such a place. The search starts from random points and from the
    latest `samples`, which are dense there. It takes central differences, and does not call f.
    """
    mlp = network.to_mlp()
    steps = _DIFFERENCE_STEP * np.concatenate(
        [np.zeros((1, box.inputs)), np.eye(box.inputs), -np.eye(box.inputs)]
    )

    def curvature(points: Floats) -> Floats:
        x = (points + steps[:, None]).reshape(-1, box.inputs)
        y = mlp.predict(x, engine="array").reshape(len(steps), len(points), -1)
        ahead, behind = np.split(y[1:] - y[0], 2)
        return abs(ahead + behind).sum(axis=0).max(axis=1) / _DIFFERENCE_STEP**2

    count = _STARTS // box.inputs  # each takes two passes for each input
    points = np.concatenate([samples[-count:], box.random_points(count)])
    points = points[np.argsort(-curvature(points))]
    points = points[_well_separated(points, _PEAK_DISTANCE, 2 * max_count)]
    for radius in _PEAK_DISTANCE / 2.0 ** np.arange(_CLIMB_STEPS):
        tried = (points + radius * box.random.normal(size=(_MOVES, *points.shape))).clip(-1, 1)
        options = np.concatenate([points[None], tried])
        found = curvature(options.reshape(-1, box.inputs)).reshape(options.shape[:2])
        points, peaks = options[found.argmax(axis=0), np.arange(len(points))], found.max(axis=0)
    order = np.argsort(-peaks)
    chosen = order[_well_separated(points[order], _PEAK_DISTANCE / 2, max_count)]
    return points[chosen], peaks[chosen]


def _well_separated(points: Floats, distance: float, max_count: int) -> list[int]:
    """Choose points that are over `distance` apart, greedily and in order, and return their indices."""
    chosen: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(chosen) < max_count:
        chosen.append(int(free.argmax()))
        free &= abs(points - points[chosen[-1]]).max(axis=1) > distance
    return chosen
