"""Fits a guess to equations at given points, by Levenberg-Marquardt."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

from ..approximation.box import Floats
from ..backends import Array
from ..distributed import ALONE
from ..formulas.layers import Parameters
from ..solvers.base import Point, Problem
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from .collocation import Batch, Collocation, Guess
from .equation import Term

Samples = Mapping[Term, tuple[Floats, Floats]]  # each equation's rows, and the factor on each one's residual


class _Problem:
    """A `Problem` whose loss is half the sum, over the equations, of their weighted mean squares."""

    comm, l2 = ALONE, 0.0

    def __init__(self, residuals: Collocation, samples: Samples) -> None:
        self.residuals, self.architecture, self.evaluations = residuals, residuals.architecture, 0
        self.backend, self.xp = residuals.backend, residuals.xp
        self.rows = sum(len(rows) for rows, _ in samples.values())
        self._batches = [
            batch
            for term, (rows, weight) in samples.items()
            for batch in residuals.batches(term, rows, weight * math.sqrt(self.rows / len(rows)))
        ]

    def flatten(self, arrays: Parameters) -> Array:
        return self.residuals.flattener.flatten({name: arrays[name] for name in self.residuals.trained})

    def unflatten(self, w: Array) -> Parameters:
        return {**self.residuals.start, **self.residuals.flattener.unflatten(w)}

    def batches(self, rows: int) -> Iterator[list[Batch]]:
        yield self._batches

    def loss(self, w: Array) -> float:
        self.evaluations += 1
        return float(self.xp.mean(self.residuals.values(self.unflatten(w), self._batches) ** 2)) / 2


class Fitted(NamedTuple):
    guess: Guess
    damping: float  # for the next fit to start from
    has_run_out: bool  # of iterations
    is_interrupted: bool


def fit_guess(
    residuals: Collocation,
    samples: Samples,
    damping: float,
    iterations: int,
    is_done: Callable[[list[float]], bool],
    is_out_of_time: Callable[[], bool],
) -> Fitted:
    """Take some iterations. Ctrl-C, or a Jacobian that is not finite, leaves the last whole one."""
    problem, solver = _Problem(residuals, samples), LevenbergMarquardt(damping=damping)
    point, losses = Point(problem.flatten(residuals.start)), list[float]()
    has_run_out = is_interrupted = False
    try:
        while math.isfinite((new := solver.step(cast(Problem, problem), point)).loss):
            point = new
            losses.append(point.loss)
            if is_done(losses) or point.stop_reason:
                break
            if (has_run_out := len(losses) == iterations) or is_out_of_time():
                break
    except KeyboardInterrupt:
        is_interrupted = True
    guess = residuals.guess(problem.unflatten(point.w))
    return Fitted(guess, point.scalars.get("damping", damping), has_run_out, is_interrupted)
