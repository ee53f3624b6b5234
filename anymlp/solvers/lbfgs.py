"""L-BFGS. Its vectors stay on the device: only their inner products are read."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Array, times_vector
from ..schemas import Schema
from .base import Point, Problem, SearchSolver
from .line_search import Trial, strong_wolfe

Floats = NDArray[np.float64]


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
        loss, gradient, products = point.cache or (*problem.loss_and_gradient(w), None)
        # The rows are steps s and changes y of the gradient in turn, and then the gradient g.
        vectors = xp.reshape(xp.concat([*memory, gradient]), (len(memory) + 1, -1))
        if products is None or len(products) != len(memory):
            products = _products(vectors, point.scalars)
        found = _search(problem, w, loss, vectors, products)
        if memory and not found.length:  # what it remembers may mislead: try straight downhill
            memory, vectors, products = (), vectors[-1:, :], products[:0, :0]
            found = _search(problem, w, loss, vectors, products)
        if not found.length:
            is_flat = float(xp.max(xp.abs(gradient))) <= self.tolerance
            return Point(w, loss=loss, stop_reason="converged" if is_flat else "stalled")
        new_w, new_gradient = found.payload
        s, y = new_w - w, new_gradient - gradient
        numbers = times_vector(s, y), times_vector(y, y), xp.max(xp.abs(new_gradient))
        with_y = _on_host(xp.concat([times_vector(vectors[:-1, :], y), *(each[None] for each in numbers)]))
        curvature, change, largest = with_y[-3:].tolist()
        if largest <= self.tolerance:
            return Point(new_w, loss=found.value, stop_reason="converged")
        if curvature > float(xp.finfo(w.dtype).eps) * change:
            scale = 1 / math.sqrt(curvature)  # so that s·y = 1, and the recursion needs no divisions
            memory = (*memory, s * scale, y * scale)[-2 * self.memory :]
            products = _extended(products, with_y[:-3] * scale, change / curvature, self.memory)
        is_spent = problem.evaluations >= (self.max_evaluations or math.inf)
        scalars = dict(zip(_names(products.size), products.ravel().tolist(), strict=True))
        cache = (found.value, new_gradient, products)
        return Point(new_w, memory, scalars, found.value, cache, "max_evaluations" if is_spent else None)


def _on_host(array: Array) -> Floats:
    return backends.to_host(array).astype(np.float64)


@functools.lru_cache(32)
def _names(count: int) -> list[str]:
    return [f"product {number}" for number in range(count)]


def _products(vectors: Array, scalars: Mapping[str, float]) -> Floats:
    """Return the inner product of each remembered vector with each y. An earlier fit may have left them."""
    pairs = vectors.shape[0] // 2
    if sum(name in scalars for name in _names(2 * pairs**2 + 1)) != 2 * pairs**2:
        products = _on_host(vectors[:-1, :] @ vectors[1::2, :].mT)
        products[::2] = np.triu(products[::2], 1) + np.eye(pairs)
        return products
    return np.reshape([scalars[name] for name in _names(2 * pairs**2)], (2 * pairs, pairs))


def _extended(products: Floats, with_y: Floats, square: float, most: int) -> Floats:
    """Add a pair's products, and keep those of the `most` newest. A step's with an earlier y count as 0."""
    extended = np.zeros((len(products) + 2, products.shape[1] + 1))
    extended[:-2, :-1], extended[:, -1], extended[-1, :-1] = products, [*with_y, 1, square], with_y[1::2]
    return extended[-2 * most :, -most:]


def _search(problem: Problem, w: Array, loss: float, vectors: Array, products: Floats) -> Trial:
    with_gradient = _on_host(times_vector(vectors, vectors[-1, :]))
    shares = _direction(products, with_gradient)
    direction = times_vector(vectors.mT, problem.backend.put(shares, problem.architecture.dtype))
    start = Trial(0.0, loss, float(with_gradient @ shares))

    def evaluate(length: float) -> Trial:
        there = w + length * direction
        value, gradient = problem.loss_and_gradient(there)
        return Trial(length, value, float(times_vector(gradient, direction)), (there, gradient))

    if not -math.inf < start.slope < 0:
        return start
    return strong_wolfe(evaluate, start, 1.0 if len(products) else 1 / math.sqrt(-start.slope))


def _direction(products: Floats, with_gradient: Floats) -> Floats:
    """Return -H g as a share of each vector, from their inner products.

    This is the two-loop recursion in the compact form of Byrd, Nocedal and Schnabel (1994). It touches no
    long vector, so a GPU has one matmul to do in place of sixty kernels.
    """
    sy, yy, sg, yg = products[::2], products[1::2], with_gradient[:-1:2], with_gradient[1::2]
    shares = np.full(len(with_gradient), -1.0)
    if len(sy):
        # Each loop solves a triangular system: sy has s_i·y_j from the diagonal on, and 1 on it.
        inverse, gamma = np.linalg.inv(sy), 1 / yy[-1, -1]
        alpha = -inverse @ sg
        shares[:-1:2] = (alpha + gamma * (yg + yy @ alpha)) @ inverse
        shares[1::2], shares[-1] = -gamma * alpha, -gamma
    return shares
