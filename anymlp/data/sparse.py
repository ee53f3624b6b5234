"""The stored entries of a sparse matrix: checked, put in order and scaled, without making it dense."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Backend, extremes
from ..formulas.architecture import Architecture
from ..formulas.scaling import Scale, to_scaled
from ..formulas.sparse import SparseRows

_MAX_DENSITY = 0.1  # above it, dense products catch up
_BLOCK = 2**16  # entries: a block and its temporaries stay in cache

Indices = NDArray[np.integer[Any]]


class Entries(NamedTuple):
    """Compressed sparse rows. The methods that work on columns need them sorted, by `in_order`."""

    starts: Indices  # where each row's entries begin, and then where the last row's end
    columns: Indices
    values: NDArray[Any]
    width: int

    @property
    def rows(self) -> int:
        return len(self.starts) - 1

    def part(self, start: int, stop: int) -> "Entries":
        """Return these rows, without copying their entries."""
        starts = self.starts[start : stop + 1]
        own = slice(starts[0], starts[-1])
        return Entries(starts - starts[0], self.columns[own], self.values[own], self.width)

    def chosen(self, flags: NDArray[np.bool_]) -> "Entries":
        """Return the flagged rows."""
        lengths = np.diff(self.starts)
        kept = np.repeat(flags, lengths)
        return Entries(
            np.append(0, lengths[flags].cumsum()), self.columns[kept], self.values[kept], self.width
        )

    def blocks(self) -> Iterator[tuple[slice, "Entries"]]:
        """Yield blocks of rows, each with its span. Each has far more entries than there are columns."""
        size = 16 * max(_BLOCK, self.width)
        ends = np.searchsorted(self.starts, np.arange(size, len(self.values), size))
        for start, stop in itertools.pairwise(np.unique([0, *ends, self.rows]).tolist()):
            yield slice(start, stop), self.part(start, stop)

    def column_extremes(self, zeros: Any = 0.0) -> NDArray[np.float64]:
        """Return a row of lowest values and one of highest. What is not stored counts as `zeros`."""
        has_zeros = np.bincount(self.columns, minlength=self.width) < self.rows
        ends, values = np.where(has_zeros, zeros, [[np.inf], [-np.inf]]), self.values.astype(np.float64)
        with np.errstate(invalid="ignore"):
            np.minimum.at(ends[0], self.columns, values)
            np.maximum.at(ends[1], self.columns, values)
        return ends

    def with_columns(self, full: Indices) -> "Entries":
        """Store the zeros of these columns too."""
        row_keys = np.arange(self.rows + 1, dtype=np.int64) * self.width
        keys = np.append(np.repeat(row_keys[:-1], np.diff(self.starts)) + self.columns, row_keys[-1])
        wanted = (row_keys[:-1, None] + full).ravel()
        places = np.searchsorted(keys, wanted)
        is_missing = keys[places] != wanted
        wanted, places = wanted[is_missing], places[is_missing]
        columns = np.insert(self.columns, places, wanted % self.width)
        values = np.insert(self.values, places, 0)
        return Entries(self.starts + np.searchsorted(wanted, row_keys), columns, values, self.width)


def require_valid_indices(name: str, matrix: Any) -> None:
    """Refuse a CSR or CSC matrix whose indices lead outside it. SciPy makes one, and then trusts it."""
    if getattr(matrix, "format", None) not in ("csr", "csc"):
        return
    shape = (1, *matrix.shape)[-2:]
    lines, length = shape if matrix.format == "csr" else shape[::-1]
    starts, count = matrix.indptr, min(len(matrix.indices), len(matrix.data))
    if len(starts) != lines + 1 or starts[0] or starts[-1] > count or (starts[1:] < starts[:-1]).any():
        raise ValueError(f"{name} is a broken sparse matrix: its indptr does not match its entries")
    indices = matrix.indices[: starts[-1]]
    if len(indices) and not 0 <= indices.min() <= indices.max() < length:
        raise ValueError(f"{name} is a broken sparse matrix: an index lies outside its shape {matrix.shape}")


def entries_of(matrix: Any) -> Entries:
    """Return the entries of a CSR matrix, without a copy."""
    count = matrix.indptr[-1]
    return Entries(matrix.indptr, matrix.indices[:count], matrix.data[:count], matrix.shape[1])


def in_order(matrix: Any) -> Any:
    """Return a CSR matrix with each row's columns sorted and duplicates added: a copy, if need be."""
    starts, columns, values, _ = entries_of(matrix)
    # SciPy's own flag for this is cached, and so is out of date once a user has edited the indices.
    rises = np.ones(len(columns) + 1, bool)
    np.greater(columns[1:], columns[:-1], out=rises[1:-1])
    rises[starts] = True
    if not rises.all():
        matrix = type(matrix)((values, columns, starts), matrix.shape, copy=True)
        matrix.sum_duplicates()
    return matrix


class SparseScaler:
    """Scales sparse inputs for one network, to exactly the numbers that dense inputs would have.

    Centring moves a column's zeros, so all rows of such a column are stored. `input_scale` centres only a
    few sparse columns. A correction after the product would be cheaper, but cancels where offsets are large.
    """

    def __init__(self, architecture: Architecture, backend: Backend, scale: Scale | None) -> None:
        self._scale, self._dtype = scale, architecture.dtype
        self.backend = backend
        self._can_multiply = (backend.is_numpy or backend.is_cupy) and architecture.input_map is not None
        is_centred = () if scale is None else (scale.mean != 0) & np.isfinite(scale.deviation)
        self.centred = np.flatnonzero(is_centred)
        self._safe_value = safe = float(np.finfo(self._dtype).max) / 2
        if scale is not None:
            self._safe_value = min(safe, safe * float(scale.deviation.min()) - float(abs(scale.mean).max()))

    def count(self, entries: Entries) -> int:
        """Return how many entries there are at most once they are scaled."""
        return len(entries.values) + entries.rows * len(self.centred)

    def is_faster(self, entries: Entries) -> bool:
        """Whether the first layer can take these rows as sparse ones, and is faster that way."""
        return self._can_multiply and self.count(entries) <= _MAX_DENSITY * entries.rows * entries.width

    def is_in_range(self, entries: Entries) -> bool:
        """Whether a quick bound shows that no sum of entries overflows, before or after scaling."""
        values, kind = entries.values, entries.values.dtype.kind
        low, high = extremes(values) if len(values) else (0.0, 0.0)
        largest = 1 if kind == "b" else (np.finfo if kind == "f" else np.iinfo)(values.dtype).max
        return len(values) * max(-low, high) < min(self._safe_value, float(largest) / 2)

    def __call__(self, entries: Entries) -> SparseRows:
        """Scale checked entries, and put them on the backend. No memory is shared, so no index can change."""
        starts, given, unscaled, _ = entries.with_columns(self.centred) if len(self.centred) else entries
        spans = np.empty((entries.rows, 2), np.int64)
        spans[:, 0], spans[:, 1] = starts[:-1], starts[1:]
        # Compiled code takes no empty array, so there is one entry more, which is in no row.
        columns, values = (np.zeros((len(given) + 1, 1), dtype) for dtype in (np.int32, self._dtype))
        columns[:-1, 0] = given
        for start in range(0, len(given), _BLOCK):
            block = slice(start, min(start + _BLOCK, len(given)))
            picked = given[block].astype(np.intp)
            scale = self._scale and Scale(self._scale.mean.take(picked), self._scale.deviation.take(picked))
            values[block, 0] = to_scaled(np, unscaled[block], scale, self._dtype)
        return SparseRows(*map(self.backend.put, (spans, columns, values)))
