"""How much a candidate could change without its residuals showing it, by linearising the equations."""

import math

import numpy as np

from ..surrogates.box import Floats
from ..toolkit import evidence_rule, to_host, triangular_factor
from .checks import CheckedCandidate
from .collocation import SolveContext
from .fitting import CollocationProblem, Weighting

_EPSILON = float(np.finfo(float).eps)


class Sensitivity:
    """The inverse of the R in [J; √l2] = Q R, for the Jacobian J of a fit's weighted residuals.

    Its columns are changes of the parameters, each of which changes the residuals by 1. So the norm of a
    quantity's changes along them is the most by which a residual of 1 can move that quantity.
    """

    def __init__(self, context: SolveContext, checked: CheckedCandidate, weighting: Weighting) -> None:
        problem = CollocationProblem(context, checked, weighting)
        self._residuals, self._coefficients = problem.residuals, len(context.guesses)
        xp, put, batches = problem.xp, problem.backend.put, problem.all_batches
        rows = problem.residuals.rows(xp, problem.residuals.start, batches) / math.sqrt(problem.rows)
        jacobian, w = rows[:, :-1], to_host(problem.flatten(problem.residuals.start))
        is_weight = to_host(problem.is_weight())
        self.rounding = _EPSILON * float(xp.linalg.vector_norm(jacobian))  # the residuals' own error
        ridge = np.sqrt(weighting.l2 * is_weight) + self.rounding
        upper = triangular_factor(xp, xp.concat([jacobian, put(np.diag(ridge))]))
        self._changes = xp.linalg.inv(upper)

        is_data = np.concatenate([np.full(batch.x.shape[0], batch.term.is_measured) for batch in batches])
        data = xp.take(rows, put(np.flatnonzero(is_data)), axis=0)
        misfit, self._squares = float(xp.sum(data[:, -1] ** 2)), float(is_weight @ w**2)
        self.effective = float(xp.sum((data[:, :-1] @ self._changes) ** 2))  # the numbers that the data set
        self.noise = math.sqrt(misfit / max(1.0, is_data.sum() - self.effective))  # of one weighted reading
        self.l2 = evidence_rule(misfit, is_data.sum(), self.effective, self._squares)

    def of_outputs(self, points: Floats) -> Floats:
        """Return the most by which a residual of 1 can move each scaled output, at any of these points."""
        xp = self._residuals.xp
        moves = (
            each @ self._changes[: each.shape[1], :] for each in self._residuals.output_jacobians(points)
        )
        return np.array([float(xp.max(xp.linalg.vector_norm(each, axis=1))) for each in moves])

    def of_coefficients(self) -> Floats:
        """Return the most by which a residual of 1 can move each coefficient, in the user's units."""
        last = self._changes[self._changes.shape[0] - self._coefficients :, :]
        return np.linalg.norm(to_host(last), axis=1) * self._residuals.magnitudes
