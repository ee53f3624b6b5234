"""Levenberg-Marquardt, with geodesic acceleration (Transtrum and Sethna) and MacKay's evidence rule."""

import functools
import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

from .. import arguments, trees
from ..backends import Array
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.losses import Loss, squared_error
from ..formulas.objective import Examples
from ..schemas import Schema
from .base import Point, Problem, SearchSolver
from .linear_least_squares import Inverse, LinearSystem, NormalEquations, QRFactor

_BLOCK_ELEMENTS = 2**21  # of the Jacobian
_PROBE = 0.1  # the share of a step over which the residuals' second derivative is measured
_MAX_ACCELERATION = 1.5  # times the step's length
_OUTPUT_DAMPING = 0.1  # of the step's damping. Undamped output weights would amplify rounding
_MAX_DAMPING = 1e4
_NORMAL_EQUATIONS_DAMPING = 2  # times the dtype's epsilon: below it, their rounding outweighs the damping
_FIRST_PENALTY, _PENALTY_GROWTH = 1e-6, 1.3  # the starting L2 penalty over JᵀJ's trace; its growth


@dataclass(kw_only=True)
class LevenbergMarquardt(SearchSolver):
    """The Levenberg-Marquardt method, which gives the most precise fit to the squared error.

    Each epoch is one iteration over all rows, which solves (JᵀJ + μ I) s = -Jᵀ r for the step s. It has
    converged when no step lowers the loss.

    Parameters
    ----------
    damping : float, default 1e-3
        The first μ, as a share of the trace of JᵀJ.
    evidence : bool, default False
        Whether to set the L2 penalty from the data (MacKay, 1992), as MATLAB's trainbr does.
    max_parameters : int, default 5000
        Larger networks are refused. Memory grows with the square of their size, and time with the cube.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([1, 8, 1], activation="tanh", dtype="float64", seed=0)
    >>> history = net.fit([[0], [1], [2]], [0, 1, 4], solver=anymlp.LevenbergMarquardt())
    >>> history.loss[-1] < 1e-20
    True
    """

    damping: float = 1e-3
    evidence: bool = False
    max_parameters: int = 5000

    _schema: ClassVar[Schema] = Schema("LevenbergMarquardt", "damping evidence max_parameters")
    uses_gradient: ClassVar[bool] = False

    def check(self) -> None:
        arguments.real("damping", self.damping, above=0, below=_MAX_DAMPING)
        arguments.flag("evidence", self.evidence)
        arguments.integer("max_parameters", self.max_parameters)

    def check_task(self, architecture: Architecture, loss: Loss, l2: float) -> None:
        if loss != squared_error():
            raise ValueError(
                f"Levenberg-Marquardt needs loss='squared_error', not {loss.name!r}: LBFGS takes any loss"
            )
        if architecture.tables:
            raise ValueError(
                f"Levenberg-Marquardt cannot train the table {architecture.tables[0]}: use Adam or LBFGS"
            )
        if architecture.parameter_count > self.max_parameters:
            raise ValueError(
                f"{architecture.parameter_count:,} parameters are too many for Levenberg-Marquardt, whose "
                f"max_parameters is {self.max_parameters:,}: use LBFGS or Adam, or a smaller network"
            )
        if self.evidence and l2:
            raise ValueError("the evidence rule sets the penalty itself, so leave out l2")

    def step(self, problem: Problem, point: Point) -> Point:
        damping = point.scalars.get("damping", self.damping)
        here = _Iteration(problem, point, damping)
        if not math.isfinite(here.error + here.size):
            return Point(point.w)
        if self.evidence:
            here.l2 = here.evidence_penalty(point.scalars.get("l2"))
        chosen, growth = {"l2": here.l2} if self.evidence else {}, 2.0
        while damping < _MAX_DAMPING:
            w, error, ratio = here.trial(damping * here.size)
            if ratio > 0:  # Nielsen's rule: the better the linear model predicted the fall, the less damping
                damping = max(damping * max(0.2, 1 - (2 * min(ratio, 1) - 1) ** 3), here.epsilon**2)
                return Point(w, (), chosen | {"damping": damping}, error + here.reported_penalty(w), error)
            damping, growth = damping * growth, growth * 2
        return Point(point.w, (), chosen, here.error + here.reported_penalty(point.w), None, "stalled")


def evidence_rule(misfit: float, targets: int, effective: float, squares: float) -> float:
    """Return MacKay's L2 penalty: the noise's variance over the weights', both per degree of freedom.

    `misfit` and `squares` are the sums of the squared residuals and weights. `effective` counts the
    parameters that the `targets` determine.
    """
    return misfit / max(1.0, targets - effective) * effective / max(squares, sys.float_info.epsilon)


class _Iteration:
    """The problem, linearised at one point. It works in the widest dtype, whatever the network's."""

    def __init__(self, problem: Problem, point: Point, damping: float) -> None:
        self._problem, self._xp = problem, problem.xp
        self._dtype, self._own_dtype = problem.backend.dtype(problem.backend.widest_float), point.w.dtype
        self._w, self.l2 = self._widened(point.w), problem.l2
        self.epsilon = float(self._xp.finfo(self._dtype).eps)
        self.error: float = problem.loss(point.w) if point.cache is None else point.cache
        parameters = self._parameters(self._w)
        weights = {name for name, spec in problem.architecture.trained.items() if spec.is_weight}
        self._penalised = problem.flatten(
            {name: self._xp.full_like(array, float(name in weights)) for name, array in parameters.items()}
        )
        self._method = NormalEquations if damping > _NORMAL_EQUATIONS_DAMPING * self.epsilon else QRFactor
        rows = functools.partial(problem.residuals.rows, self._xp, parameters)
        self._linear = self._reduce(rows, self._w.shape[0], problem.residuals.per_row)
        self.size = self._linear.size()

    def _widened(self, array: Array) -> Array:
        is_float = array.dtype == self._own_dtype  # labels stay as they are
        return self._xp.astype(array, self._dtype, copy=False) if is_float else array

    def _parameters(self, w: Array) -> Parameters:
        return trees.map_leaves(self._widened, self._problem.unflatten(w))

    def _batches(self, unknowns: int, lines_per_row: int = 1) -> Iterator[Examples[Array]]:
        lines = max(_BLOCK_ELEMENTS // unknowns, 2 * unknowns)  # a shorter block would mostly refactor R
        for batch in self._problem.batches(max(1, lines // lines_per_row)):
            yield batch if self._own_dtype == self._dtype else trees.map_leaves(self._widened, batch)

    def _reduce(
        self, rows: Callable[[Examples[Array]], Array], unknowns: int, lines_per_row: int = 1
    ) -> LinearSystem:
        blocks = map(rows, self._batches(unknowns, lines_per_row))
        problem = self._problem
        return self._method(problem.backend, problem.comm, blocks, unknowns, problem.rows)

    def _squares(self, w: Array) -> float:
        return float(self._xp.sum(self._penalised * self._widened(w) ** 2))

    def _penalty(self, w: Array) -> float:
        return 0.5 * self.l2 * self._squares(w) if self.l2 else 0.0

    def reported_penalty(self, w: Array) -> float:
        """Return the penalty by the user's `l2`. The evidence rule's changes, so losses would not compare."""
        return self._penalty(w) if self._problem.l2 else 0.0

    def trial(self, mu: float) -> tuple[Array, float, float]:
        """Try a step. Returns the new parameters, their error, and the actual over the predicted fall."""
        xp, w, strength = self._xp, self._w, self.l2 * self._penalised[:, None]
        column, inverse = self._linear.solve(strength + mu, strength * w[:, None])
        s, penalty = column[:, 0], self._penalty(w)
        predicted = float(self._linear.gain(column)) + penalty - self._penalty(w + s)
        if not self.epsilon * self.error < predicted < math.inf:
            return w, math.nan, 0.0
        acceleration = self._acceleration(s, inverse)
        if float(acceleration @ acceleration) < _MAX_ACCELERATION**2 * float(s @ s):
            s = s + 0.5 * acceleration
        new = xp.astype(self._with_best_output_layer(w + s, _OUTPUT_DAMPING * mu), self._own_dtype)
        error = self._problem.loss(new)
        return new, error, (self.error - error + penalty - self._penalty(new)) / predicted

    def _acceleration(self, s: Array, inverse: Inverse) -> Array:
        """Return the geodesic acceleration: how the step must bend to follow a curved valley."""
        path = [self._parameters(self._w + share * s) for share in (-_PROBE, 0.0, _PROBE)]
        architecture = self._problem.architecture
        total: Array = sum(
            self._problem.flatten(self._problem.residuals.geodesic_rhs(self._xp, path, batch))
            for batch in self._batches(architecture.unit_count)
        )
        return -inverse(self._problem.comm.sum(total)[:, None] / (_PROBE**2 * self._problem.rows))[:, 0]

    def _with_best_output_layer(self, w: Array, mu: float) -> Array:
        """Solve for the last dense layer alone, in which the residuals are linear."""
        xp, architecture, residuals = self._xp, self._problem.architecture, self._problem.residuals
        if not (residuals.is_linear_in_output_layer and architecture.output_map):
            return w
        parameters, (weights, biases) = self._parameters(w), architecture.output_map
        layer = xp.concat([parameters[weights], parameters[biases]])
        strength = self.l2 * xp.concat([xp.ones_like(layer[:-1, :1]), xp.zeros_like(layer[-1:, :1])])
        linear = self._reduce(functools.partial(residuals.output_layer_rows, xp, parameters), layer.shape[0])
        layer = layer + linear.solve(strength + mu, strength * layer)[0]
        return self._problem.flatten({**parameters, weights: layer[:-1, :], biases: layer[-1:, :]})

    def evidence_penalty(self, last: float | None) -> float:
        """Move the L2 penalty towards that of `evidence_rule`.

        It starts small and grows slowly. While the fit is still poor, all of the signal would pass for noise.
        """
        if not last:
            return _FIRST_PENALTY * self.size
        zeros = self._xp.zeros_like(self._w[:, None])
        _, inverse = self._linear.solve(zeros + last, zeros)
        effective = float(self._xp.linalg.trace(inverse(self._linear.gram())))  # MacKay's γ
        wanted = evidence_rule(2 * self.error, self._problem.target_count, effective, self._squares(self._w))
        return min(max(wanted, last / 10, self.epsilon**2), last * _PENALTY_GROWTH) if wanted >= 0 else last
