"""Damped linear least squares, from blocks of rows [J r] that are never held together."""

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from array_api_compat import device

from ..backends import Array, Backend, to_host, triangular_factor
from ..distributed import Communicator

Inverse = Callable[[Array], Array]
_SMALL_TRIANGLE = 64


class LinearSystem(ABC):
    """All ranks' rows of [J r], divided by √`rows` and reduced to a square matrix. r can be a matrix."""

    def __init__(
        self, backend: Backend, comm: Communicator, blocks: Iterable[Array], unknowns: int, rows: int
    ) -> None:
        self._backend, self._xp, self._n = backend, backend.xp, unknowns
        self._matrix = self._mean(functools.reduce(self._add_rows, blocks, None), comm, rows)

    @abstractmethod
    def _add_rows(self, matrix: Array | None, block: Array) -> Array: ...

    @abstractmethod
    def _mean(self, matrix: Array, comm: Communicator, rows: int) -> Array: ...

    @abstractmethod
    def gram(self) -> Array:
        """JᵀJ."""

    @abstractmethod
    def size(self) -> float:
        """The trace of JᵀJ."""

    @abstractmethod
    def gain(self, s: Array) -> Array:
        """The fall of the loss that the linear model predicts for a step s: (‖r‖² - ‖J s + r‖²) / 2."""

    @abstractmethod
    def solve(self, damping: Array, pull: Array) -> tuple[Array, Inverse]:
        """The s that minimises ‖J s + r‖² + sᵀ D s + 2 pullᵀ s, and a function that applies (JᵀJ + D)⁻¹.

        `damping` is D's diagonal, as a column. If the solve fails, s may be anything, NaN included.
        """

    def _diagonal(self, column: Array) -> Array:
        return self._xp.eye(self._n, dtype=column.dtype, device=device(column)) * column

    def _solved(self, matrix: Array, right: Array) -> Array:
        # NumPy raises a ValueError and PyTorch a RuntimeError. CuPy and JAX raise nothing.
        with contextlib.suppress(ValueError, RuntimeError):
            return self._xp.linalg.solve(matrix, right)
        return right * math.nan

    def _factored_inverse(self, upper: Array) -> Inverse:
        """Return a function that applies (Uᵀ U)⁻¹, for an upper triangle U."""
        return lambda right: self._substituted(upper, self._substituted(upper.mT, right, True), False)

    def _substituted(self, triangle: Array, right: Array, is_lower: bool) -> Array:
        """Solve a triangular system by halves. The standard's `solve` would factor all of it again."""
        if triangle.shape[0] <= _SMALL_TRIANGLE:
            return self._solved(triangle, right)
        order = 1 if is_lower else -1
        first, second = (slice(triangle.shape[0] // 2), slice(triangle.shape[0] // 2, None))[::order]
        known = self._substituted(triangle[first, first], right[first, :], is_lower)
        rest = right[second, :] - triangle[second, first] @ known
        return self._xp.concat([known, self._substituted(triangle[second, second], rest, is_lower)][::order])


class NormalEquations(LinearSystem):
    """Keeps [J r]ᵀ [J r]. It is several times as fast as QR, but squares the condition number."""

    def _add_rows(self, matrix: Array | None, block: Array) -> Array:
        return block.mT @ block if matrix is None else matrix + block.mT @ block

    def _mean(self, matrix: Array, comm: Communicator, rows: int) -> Array:
        return comm.sum(matrix) / rows

    def gram(self) -> Array:
        return self._matrix[: self._n, : self._n]

    def size(self) -> float:
        return float(self._xp.linalg.trace(self.gram()))

    def gain(self, s: Array) -> Array:
        return -self._xp.sum(s * (self._matrix[: self._n, self._n :] + 0.5 * (self.gram() @ s)))

    def solve(self, damping: Array, pull: Array) -> tuple[Array, Inverse]:
        inverse = self._inverse(self.gram() + self._diagonal(damping))
        return -inverse(self._matrix[: self._n, self._n :] + pull), inverse

    def _inverse(self, matrix: Array) -> Inverse:
        """Factor the matrix once, for all right sides."""
        try:
            lower = self._xp.linalg.cholesky(matrix)
        except (ValueError, RuntimeError):  # rounding has left it indefinite
            return functools.partial(self._solved, matrix)
        return self._factored_inverse(lower.mT)


class QRFactor(LinearSystem):
    """Keeps the R of [J r] = Q R."""

    def _add_rows(self, matrix: Array | None, block: Array) -> Array:
        return triangular_factor(self._xp, block if matrix is None else self._xp.concat([matrix, block]))

    def _mean(self, matrix: Array, comm: Communicator, rows: int) -> Array:
        if comm.size > 1:
            factors = comm.all_gather("factors", to_host(matrix))
            matrix = functools.reduce(self._add_rows, map(self._backend.put, factors))
        return matrix / math.sqrt(rows)

    def gram(self) -> Array:
        return self._matrix[:, : self._n].mT @ self._matrix[:, : self._n]

    def size(self) -> float:
        return float(self._xp.sum(self._matrix[:, : self._n] ** 2))

    def gain(self, s: Array) -> Array:
        change = self._matrix[:, : self._n] @ s
        return -self._xp.sum(change * (self._matrix[:, self._n :] + 0.5 * change))

    def solve(self, damping: Array, pull: Array) -> tuple[Array, Inverse]:
        xp, n, root = self._xp, self._n, self._xp.sqrt(damping)
        damped = self._add_rows(self._matrix, xp.concat([self._diagonal(root), pull / root], axis=1))
        upper = damped[:n, :n]
        return -self._substituted(upper, damped[:n, n:], False), self._factored_inverse(upper)
