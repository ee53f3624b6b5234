"""Fits a candidate to equations: chooses their points and weights, and runs Levenberg-Marquardt."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from ..solvers.base import Point, Problem
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..surrogates.box import Floats
from ..toolkit import ALONE, Array, Parameters, has_levelled_off
from .checks import Check, CheckedCandidate
from .collocation import Batch, Candidate, Collocation, SolveContext
from .equation import Term

_POINTS_PER_WEIGHT = (3, 4)  # for a fixed layer, and for a deep network
_FACE_DENSITY = 3  # a face gets 3 times the points that a grid over the whole box would put on it


class Weighting(NamedTuple):
    """What measured data and the weights' size count for in the loss, beside 1 for the other equations."""

    data: float = 1.0  # the factor on the residuals of data
    l2: float = 0.0  # the penalty that keeps an unknown function from fitting the noise


class CollocationFit:
    """One run of Levenberg-Marquardt on the equations that were checked, at points chosen from that check.

    Its attributes are those of the last whole iteration, so they hold after Ctrl-C too.
    """

    def __init__(
        self, context: SolveContext, start: CheckedCandidate, weighting: Weighting, damping: float
    ) -> None:
        self._budget, self._problem = context.budget, CollocationProblem(context, start, weighting)
        self._solver = LevenbergMarquardt(damping=damping)
        self.candidate, self.damping = start.candidate, damping  # the next fit can start from both
        self.has_run_out = False  # whether it took all its iterations and was still gaining
        self.iteration_seconds = 0.0  # on average

    def run(self, iterations: int, goal: float, is_out_of_time: Callable[[], bool]) -> None:
        """Iterate until the relative residuals reach the goal or level off, or iterations or time run out."""
        problem, residuals = self._problem, self._problem.residuals
        if not problem.rows:
            return
        point, losses = Point(problem.flatten(residuals.start)), list[float]()
        started, span = self._budget.elapsed, max(1, iterations // 10)
        for _ in range(iterations):
            point = self._solver.step(cast(Problem, problem), point)
            if not math.isfinite(point.loss):  # the Jacobian was not finite
                return
            losses.append(point.loss)
            self.candidate = residuals.candidate(problem.unflatten(point.w))
            self.damping = point.scalars.get("damping", self._solver.damping)
            self.iteration_seconds = (self._budget.elapsed - started) / len(losses)
            is_level = not self.candidate.is_deep and has_levelled_off(losses, span, 0.9)
            if is_out_of_time() or is_level or 2 * point.loss < goal**2 or point.stop_reason:
                return
        self.has_run_out = True


class CollocationProblem:
    """A `Problem` whose loss is half the sum, over the equations, of their weighted mean squares."""

    comm = ALONE

    def __init__(self, context: SolveContext, start: CheckedCandidate, weighting: Weighting) -> None:
        self.residuals = residuals = Collocation(context, start.candidate)
        self.architecture, self.l2, self.evaluations = residuals.architecture, weighting.l2, 0
        self.backend, self.xp = residuals.backend, residuals.xp
        samples = _choose_rows(context, start, weighting.data)
        self.rows = sum(len(rows) for rows, _ in samples.values())
        self.all_batches = [
            batch
            for term, (rows, weight) in samples.items()
            for batch in residuals.batches(term, rows, weight * math.sqrt(self.rows / len(rows)))
        ]

    def flatten(self, arrays: Parameters) -> Array:
        return self.residuals.flattener.flatten({name: arrays[name] for name in self.residuals.trained})

    def unflatten(self, w: Array) -> Parameters:
        return {**self.residuals.start, **self.residuals.flattener.unflatten(w)}

    def is_weight(self) -> Array:
        """Return 1 for each parameter that the penalty acts on, and 0 for the others."""
        weights, start = {matrix for matrix, _ in self.architecture.dense}, self.residuals.start
        return self.flatten({name: self.xp.full_like(start[name], float(name in weights)) for name in start})

    def batches(self, rows: int) -> Iterator[list[Batch]]:
        yield self.all_batches

    def loss(self, w: Array) -> float:
        self.evaluations += 1
        return float(self.xp.mean(self.residuals.values(self.unflatten(w), self.all_batches) ** 2)) / 2


def point_count(term: Term, candidate: Candidate) -> int:
    """Return the number of points at which to fit an equation on a box."""
    points = _POINTS_PER_WEIGHT[candidate.is_deep] * candidate.trained_count / candidate.network.sizes[-1]
    return math.ceil(min(points, _FACE_DENSITY * points ** (term.dimensions / term.inputs)))


def _choose_rows(
    context: SolveContext, checked: CheckedCandidate, data_weight: float
) -> dict[Term, tuple[Floats, Floats]]:
    """Choose each equation's rows from those of its check, with weights that take away its units."""
    samples, shares = {}, _data_shares({t: check for t, check in checked.checks.items() if t.is_measured})
    for term, check in checked.checks.items():
        is_finite, count = np.isfinite(check.residuals), point_count(term, checked.candidate)
        rows = check.rows[is_finite]
        weights = (data_weight * shares[term] if term.is_measured else 1.0) / check.sizes[is_finite]
        if term.table is None and checked.candidate.is_deep and len(rows) > count:
            # More points go where the residual is large or the solution steep, and get smaller weights.
            needs = ((check.residuals / check.sizes)[is_finite] ** 2, check.steepness[is_finite])
            chances = _chances(1 + np.sum([each / (each.mean() or 1.0) for each in needs], axis=0), count)
            picked = _evenly_picked(rows, chances, context.random)
            rows, weights = rows[picked], (weights * (chances.min() / chances) ** 0.4)[picked]
        if len(rows):
            samples[term] = rows, weights
    return samples


def _data_shares(checks: Mapping[Term, Check]) -> dict[Term, float]:
    """Weigh sets of measurements as a likelihood does, by their rows and their noise. The largest gets 1."""
    counts = np.array([len(check.rows) for check in checks.values()])
    squares = counts * np.array([check.relative for check in checks.values()]) ** 2
    if not 0 < squares.sum() < math.inf:
        return dict.fromkeys(checks, 1.0)
    # Each set gets one more row with the mean noise of all, or a set of one row would claim to have none.
    variances = (squares + squares.sum() / counts.sum()) / (counts + 1)
    shares = np.sqrt(counts / variances)
    return dict(zip(checks, (shares / shares.max()).tolist(), strict=True))


def _chances(shares: Floats, count: int) -> Floats:
    """Return chances in proportion to the shares, but at most 1, that add up to about `count`."""
    for _ in range(20):
        shares = np.minimum(shares * count / shares.sum(), 1.0)
    return shares


def _evenly_picked(rows: Floats, chances: Floats, random: np.random.Generator) -> NDArray[np.intp]:
    """Pick each row with its chance, without clumps or gaps.

    The picks are evenly spaced along a Z-order curve, which keeps neighbours together.
    """
    inputs = rows.shape[1]
    bits = min(60 // inputs, 12)
    cells = (
        (rows - rows.min(axis=0)) / (np.ptp(rows, axis=0) + np.finfo(float).tiny) * (2**bits - 1)
    ).astype(np.int64)
    codes = np.sum(
        [(cells >> bit & 1) << (bit * inputs + np.arange(inputs)) for bit in range(bits)], axis=(0, 2)
    )
    order = np.argsort(codes, kind="stable")
    return order[np.diff(np.floor(np.cumsum(chances[order]) + random.random()), prepend=0) > 0]
