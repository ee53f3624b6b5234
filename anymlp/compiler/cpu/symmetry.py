"""Finds the matmuls whose result is symmetric, such as `X @ X.mT`, so that half of it can be mirrored.

A mirrored element has the same terms in the same order, so it has the same bits as a computed one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..kernels import Access, Kernel, Matmul
from .ir import Value

_MIN_SIDE = 128


@dataclass(frozen=True, eq=False)
class SymmetricMatmul(Matmul):
    """A matmul that computes about half of the squares in its rows, and mirrors those into other rows."""


def mark_symmetric(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Mark each large matmul of a matrix with its transpose, or of a symmetric matrix with itself."""
    marked: list[Kernel] = []
    symmetric: set[Access] = set()
    for kernel in kernels:
        if isinstance(kernel, Matmul) and isinstance(side := kernel.shape[-2], int):
            left, right = kernel.reads
            transposed = left._replace(strides=(*left.strides[:-2], left.strides[-1], left.strides[-2]))
            is_square = kernel.shape[-1] == side >= _MIN_SIDE
            is_squaring = right == left and left in symmetric and kernel.depth == side
            if is_square and (right == transposed or is_squaring):
                symmetric.add(kernel.writes[0])
                kernel = SymmetricMatmul(kernel.shape, kernel.reads, kernel.writes, kernel.depth)
        marked.append(kernel)
    return marked


def is_computed(row: Value, column: Value, squares: int) -> Value:
    """Whether to compute this square of a grid with so many `squares` a side, and not its mirror image.

    Each row computes the half that follows its diagonal, wrapping round, so threads get equal shares.
    """
    twice_ahead = (column + squares - row) % squares * 2
    wins_tie = ((row.at_most(column) & 1).equals(0)).equals(row < column)
    return (twice_ahead < squares) | (twice_ahead.equals(squares) & wins_tie)
