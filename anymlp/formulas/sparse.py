"""Sparse rows as the input of a first layer, whose formulas stay `x @ W` and `x.mT @ grad`."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..backends import Array, Namespace, to_host


class SparseRows(NamedTuple):
    """The stored entries of some rows. Taking rows of `spans` picks a batch, and moves no entry."""

    spans: Array  # int64 (rows, 2): where each row's entries start and stop
    columns: Array  # int32 (entries, 1). For `mT`, they must rise within each row
    values: Array  # (entries, 1), scaled already

    @property
    def row_entries(self) -> int:
        """The mean number of entries in a row, as a power of 2, so that similar data shares a program."""
        return 1 << (len(self.values) // len(self.spans)).bit_length()


@dataclass(frozen=True)
class SparseMatrix:
    """A matrix that can only stand on the left of `@`. The product costs in proportion to its entries."""

    xp: Namespace
    rows: SparseRows
    width: int
    is_transposed: bool = False

    @property
    def mT(self) -> "SparseMatrix":
        return replace(self, is_transposed=not self.is_transposed)

    def __matmul__(self, dense: Array) -> Array:
        if hasattr(self.xp, "sparse_matmul"):  # the step is being recorded
            return self.xp.sparse_matmul(*self.rows, dense, self.width, self.is_transposed)
        matrix, dense = self.to_scipy(), to_host(dense)
        return self.xp.asarray(
            matrix @ dense if dense.ndim == 2 else np.stack([matrix @ each for each in dense])
        )

    def to_scipy(self) -> Array:
        from scipy.sparse import csr_array

        spans = to_host(self.rows.spans)
        lengths = spans[:, 1] - spans[:, 0]
        starts = np.concatenate([[0], lengths.cumsum()])
        picked = np.arange(starts[-1]) + np.repeat(spans[:, 0] - starts[:-1], lengths)
        columns, values = (to_host(each[picked, 0]) for each in self.rows[1:])
        matrix = csr_array((values, columns, starts), (len(spans), self.width))
        return matrix.T if self.is_transposed else matrix
