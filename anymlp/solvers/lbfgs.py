"""L-BFGS. Its vectors stay on the device: only inner products are read."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from .. import arguments, backends
from ..backends import Array
from ..schemas import Schema
from .base import Point, Problem, SearchSolver
from .line_search import Trial, strong_wolfe


@dataclass(kw_only=True)
class LBFGS(SearchSolver):
    """Limited-memory BFGS (Liu and Nocedal, 1989), a quasi-Newton method for smooth losses.

    Each epoch is one iteration over all rows.

    Parameters
    ----------
    memory : int, default 10
        The number of past steps from which it estimates the curvature.
    tolerance : float, default 1e-9
        It has converged when no entry of the mean loss's gradient is larger, or when no step helps.
    max_evaluations : int, optional
        It stops after the iteration in which a fit has evaluated the loss so often.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([1, 8, 1], activation="tanh", dtype="float64", seed=0)
    >>> net.fit([[0], [1], [2]], [0, 1, 4], solver=anymlp.LBFGS()).stop_reason
    'converged'
    """

    memory: int = 10
    tolerance: float = 1e-9
    max_evaluations: int | None = None

    _schema: ClassVar[Schema] = Schema("LBFGS", "memory tolerance max_evaluations")

    def check(self) -> None:
        arguments.integer("memory", self.memory)
        arguments.real("tolerance", self.tolerance, at_least=0)
        if self.max_evaluations is not None:
            arguments.integer("max_evaluations", self.max_evaluations)

    def step(self, problem: Problem, point: Point) -> Point:
        xp, w, memory = problem.xp, point.w, point.memory[-2 * self.memory :]
        loss, gradient = point.cache or problem.loss_and_gradient(w)
        found = _search(problem, w, loss, gradient, memory)
        if memory and not found.length:  # the stored curvature may mislead: try steepest descent
            memory = ()
            found = _search(problem, w, loss, gradient, memory)
        if not found.length:
            is_flat = float(xp.max(xp.abs(gradient))) <= self.tolerance
            return Point(w, loss=loss, stop_reason="converged" if is_flat else "stalled")
        new_w, new_gradient = found.payload
        s, y = new_w - w, new_gradient - gradient
        curvature, change, largest = backends.to_host(
            xp.stack([s @ y, y @ y, xp.max(xp.abs(new_gradient))])
        ).tolist()
        if largest <= self.tolerance:
            return Point(new_w, loss=found.value, stop_reason="converged")
        if curvature > float(xp.finfo(w.dtype).eps) * change:
            scale = 1 / math.sqrt(curvature)  # so that s·y = 1, and the recursion needs no divisions
            memory = (*memory, s * scale, y * scale)[-2 * self.memory :]
        is_spent = problem.evaluations >= (self.max_evaluations or math.inf)
        cache = (found.value, new_gradient)
        return Point(new_w, memory, {}, found.value, cache, "max_evaluations" if is_spent else None)


def _search(problem: Problem, w: Array, loss: float, gradient: Array, memory: tuple[Array, ...]) -> Trial:
    direction = _direction(problem, gradient, memory)
    start = Trial(0.0, loss, float(gradient @ direction))

    def evaluate(length: float) -> Trial:
        there = w + length * direction
        value, gradient = problem.loss_and_gradient(there)
        return Trial(length, value, float(gradient @ direction), (there, gradient))

    if not -math.inf < start.slope < 0:
        return start
    return strong_wolfe(evaluate, start, 1.0 if memory else 1 / math.sqrt(-start.slope))


def _direction(problem: Problem, gradient: Array, memory: tuple[Array, ...]) -> Array:
    """Return -H g. On a GPU, each small operation would be a launch, so two matmuls stand for them all.

    There the recursion runs on the host, on each vector's coefficients in the basis of the stored vectors.
    """
    if problem.backend.on_host:
        return _two_loops(gradient, memory, operator.matmul)
    vectors = problem.xp.stack([*memory, gradient])
    gram = backends.to_host(vectors @ vectors.mT).astype(np.float64)
    *units, last = np.eye(len(gram))
    shares = _two_loops(last, units, lambda a, b: a @ gram @ b)
    return problem.backend.put(shares, problem.architecture.dtype) @ vectors


def _two_loops(gradient: Array, memory: Sequence[Array], dot: Callable[[Array, Array], Array]) -> Array:
    """Return -H g by the two-loop recursion. `memory` alternates steps s and changes y of the gradient."""
    pairs, q, alphas = list(zip(memory[::2], memory[1::2], strict=True)), -gradient, []
    for s, y in reversed(pairs):
        alphas.append(dot(s, q))
        q = q - alphas[-1] * y
    if pairs:
        q = q / dot(memory[-1], memory[-1])
    for (s, y), alpha in zip(pairs, reversed(alphas), strict=True):
        q = q + (alpha - dot(y, q)) * s
    return q
