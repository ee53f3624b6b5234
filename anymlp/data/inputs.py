"""Opens the user's arrays, lists, frames and files, so that all are read alike: in blocks of rows."""

import bisect
import functools
import math
import mmap
import numbers
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..backends import Array, Backend
from .sparse import Entries, entries_of, in_order, require_valid_indices

_HOST_BLOCK = 2**16  # elements: a block and its temporaries stay in cache
_DEVICE_BLOCK = 2**25
_GPU_DTYPES = "?efd" + np.typecodes["AllInteger"]
USE_JACOBIAN = "net.jacobian(X) gives the derivatives, and net.backward(X, gradient) passes a gradient back"
USE_TWO_COLUMNS = "Complex data not supported: give the real and the imaginary part a column each"
_STORED_READS = (2**20, 2**24)  # the fewest and the most elements to ask of a file at a time
_TIMES = re.compile("date|time|duration|period", re.IGNORECASE)

LARGEST = {name: float(np.finfo(name).max) for name in ("float32", "float64")}

Rows = NDArray[np.int32]  # indices, in rising order


@dataclass(eq=False)
class InputArray:
    """A matrix of real numbers in any dtype and layout. It is never changed, and read in blocks."""

    name: str
    array: Array
    backend: Backend  # where `array` lies: on the host, or on the network's device
    caller_backend: Backend  # the kind of array that the user gave
    columns: tuple[str, ...] | None = None  # a frame's column names
    was_vector: bool = False

    def __post_init__(self) -> None:
        self.rows, self.width = map(int, self.array.shape)
        # The narrower of float32 and float64 that holds the values, as far as its backend allows.
        dtype, backend = self.array.dtype, self.backend
        if isinstance(dtype, np.dtype) and backend.has_float64:
            self.float_dtype = "float32" if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else "float64"
        else:
            self.float_dtype = "float32" if dtype == backend.xp.float32 else backend.widest_float
        # A small array in memory is used whole, which saves the calls that cut and join blocks.
        self.is_one_block = type(self.array) is np.ndarray and self.array.size <= _HOST_BLOCK
        self._extremes: tuple[float, float] | None = None

    @property
    def entries(self) -> Entries | None:
        """The stored entries in order, if it is a sparse matrix."""
        return self.array.entries if isinstance(self.array, SparseReader) else None

    def as_one_row(self, data: Any) -> "InputArray":
        """Return a vector as a single example. `data`, as the user gave it, may name its entries."""
        is_sparse = isinstance(self.array, SparseReader)
        row = SparseReader(self.name, data.reshape(1, -1)) if is_sparse else self.array[0 : self.rows, :].mT
        return replace(self, array=row, columns=entry_names(data), was_vector=False)

    def on_host(self) -> "InputArray":
        if self.backend.is_numpy:
            return self
        return replace(self, array=backends.to_host(self.array), backend=backends.host())

    def uploaded(self, gpu: Backend) -> "InputArray":
        """Upload a host array in its own dtype and memory order, so that the host converts nothing."""
        array = self.array
        if not self.backend.is_numpy:
            return self
        dtype = None if array.dtype.isnative and array.dtype.char in _GPU_DTYPES else self.float_dtype
        placed = gpu.put(array.T, dtype).T if array.flags.f_contiguous else gpu.put(array, dtype)
        return replace(self, array=placed, backend=gpu)

    def blocks(self, rows: int | None = None, skipped: int = 0) -> Iterator[tuple[slice, Array]]:
        """Yield consecutive blocks of rows, as contiguous floats on its backend, each with its span."""
        rows = rows or max(1, (_HOST_BLOCK if self.backend.on_host else _DEVICE_BLOCK) // self.width)
        # A file is read many blocks at a time, but cut into the usual blocks, so that sums keep their bits.
        at_once = rows
        if hasattr(self.array, "chunk_rows"):
            wanted = int(np.clip(2 * self.array.chunk_rows * self.width, *_STORED_READS))
            at_once *= max(1, wanted // (rows * self.width))
        for first in range(skipped, self.rows, at_once):
            read = self.array[first : min(first + at_once, self.rows), :]
            for start in range(0, read.shape[0], rows):
                stop = min(start + rows, read.shape[0])
                block = read if at_once == rows else read[start:stop]
                yield slice(first + start, first + stop), self.backend.put(block, self.float_dtype)

    def whole(self) -> Array:
        """Return all rows as contiguous floats on its backend, without a copy if they are that already."""
        return self.backend.put(self.array[0 : self.rows, :], self.float_dtype)

    def converted(self, convert: Callable[[Array], Array]) -> Array:
        """Return one array of what `convert` makes of each block."""
        if self.is_one_block:
            return convert(self.backend.put(self.array, self.float_dtype))
        return self.backend.join((convert(block) for _, block in self.blocks()), self.rows)

    def refuse_any(self, is_wrong: Callable[[Any], Any], reason: str) -> None:
        """Raise an error about the first entry, if any, for which `is_wrong` holds. It gets NumPy rows.

        With several columns, the valid values of each must form one interval: sparse rows are searched by
        their extremes.
        """
        for span, block in self.blocks(skipped=self._rows_without(is_wrong)):
            values = backends.to_host(block)
            with np.errstate(all="ignore"):
                found = np.argwhere(is_wrong(values))
            if len(found):
                row, column = found[0].tolist()
                where = self.position(span.start + row, column)
                raise ValueError(f"{self.name} has {_show(values[row, column])} {where}: {reason}")

    def _rows_without(self, is_wrong: Callable[[Any], Any]) -> int:
        """Count a sparse matrix's rows before its first wrong entry, without making them dense."""
        if not (entries := self.entries) or self.width == 1:
            return 0

        def has_wrong(last_row: int) -> bool:
            return bool(is_wrong(entries.part(0, last_row + 1).column_extremes()).any())

        with np.errstate(all="ignore"):
            return bisect.bisect_left(range(self.rows), True, key=has_wrong)

    def refuse(self, is_wrong: Callable[[Any], Any], reason: str) -> NoReturn:
        """Like `refuse_any`, when such an entry is known to be there."""
        self.refuse_any(is_wrong, reason)
        raise ValueError(f"{self.name} changed while it was being read: {reason}")

    def position(self, row: int, column: int) -> str:
        if self.was_vector:
            return f"in row {row}"
        return f"in row {row}, column {column}" + (f" ({self.columns[column]!r})" if self.columns else "")

    @property
    def extremes(self) -> tuple[float, float]:
        """The smallest and the largest entry. Both are NaN if any entry is."""
        if self._extremes is None:
            xp, ends = self.backend.xp, self.array
            if entries := self.entries:
                start = entries.values[0] if len(entries.values) == self.rows * self.width else 0
                ends = np.array([entries.values.min(initial=start), entries.values.max(initial=start)])
            elif not (self.is_one_block and ends.dtype.kind in "biuf"):
                ends = backends.to_host(
                    xp.stack([end(block) for _, block in self.blocks() for end in (xp.min, xp.max)])
                )
            self._extremes = backends.extremes(ends)
        return self._extremes

    def require_finite(self, dtype: str) -> tuple[float, float]:
        """Refuse what `dtype` cannot hold, and return the extremes."""
        (low, high), limit = self.extremes, LARGEST[dtype]
        if not -math.inf < low <= high < math.inf:
            self.refuse(lambda values: ~np.isfinite(values), "every value must be finite")
        if max(-low, high) > limit:
            self.refuse(lambda values: abs(values) > limit, f"that overflows {dtype}")
        return low, high


def _show(value: Any) -> str:
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else "infinity" if value > 0 else "-infinity"
    return str(int(value)) if value == round(value) and abs(value) < 1e15 else str(value)


def require_no_tracer(name: str, data: Any) -> None:
    if backends.is_jax_tracer(data):
        raise TypeError(
            f"{name} is traced by jax.grad or jax.jit, which cannot see into anymlp: {USE_JACOBIAN}"
        )


def open_array(name: str, data: Any, backend: Backend) -> InputArray:
    """Check the kind and the rank of `data`, for a network on `backend`. A vector becomes a column."""
    if type(data) is np.ndarray and 0 < data.ndim <= 2 and data.size and data.dtype.kind in "biuf":
        host, is_vector = backends.host(), data.ndim == 1  # the usual case needs none of what follows
        return InputArray(name, data[:, None] if is_vector else data, host, host, None, is_vector)
    require_no_tracer(name, data)
    caller = home = backends.of(data)
    if (view := (backends.as_cupy if backend.is_cupy else backends.readable)(data)) is not data:
        data, caller = view, backends.of(view) if caller.is_numpy else caller  # results return as CuPy's
    if caller.is_numpy:
        array, shape = _as_matrix_like(name, data)
    else:
        array, shape = backends.detached(data), data.shape
        held = backend.holds(array)
        if not held and not caller.on_host:
            raise ValueError(
                f"{name} is on {caller}, but the network is on {backend}: "
                f"move the data, or copy the network there with net.to(...)"
            )
        if held and (backend.has_float64 or array.dtype == backend.xp.float32):
            home = backend
        else:  # without float64, large integers would be rounded before they are scaled
            array, home = backends.to_host(array), backends.host()
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must have one row for each example, but its shape is {tuple(shape)}")
    if shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    matrix = array[:, None] if array.ndim == 1 else array
    return _require_real(InputArray(name, matrix, home, caller, column_names(data), len(shape) == 1))


def _require_real(source: InputArray) -> InputArray:
    name, array = source.name, source.array
    if not source.backend.is_numpy:
        if source.backend.xp.isdtype(array.dtype, "complex floating"):
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}. {USE_TWO_COLUMNS}")
    elif array.dtype == object and isinstance(array, np.ndarray):  # frames of mixed types, among others
        if not all(map(_is_number, set(map(type, array.flat)))):
            array = array.copy()
            for (row, column), value in np.ndenumerate(array):
                if not _is_number(type(value)):
                    if not is_missing(value):
                        reason = (
                            USE_TWO_COLUMNS if isinstance(value, numbers.Complex) else "that is no number"
                        )
                        raise TypeError(f"{name} has {value!r} {source.position(row, column)}: {reason}")
                    array[row, column] = np.nan
        try:
            return replace(source, array=array.astype(np.float64))
        except OverflowError as error:
            raise ValueError(f"{name} has a value that overflows float64") from error
    elif array.dtype.kind == "c":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}. {USE_TWO_COLUMNS}")
    elif array.dtype.kind not in "biuf" and "float" not in array.dtype.name:
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}: encode text and dates first")
    return source


def _is_number(kind: type) -> bool:
    return kind is not np.timedelta64 and issubclass(kind, numbers.Real | np.bool_ | Decimal)


def row_weights(weights: InputArray | None, rows: Rows | None, span: slice) -> Array:
    """Return the sample weights of a span of rows, as float64, with 0 for what is not among `rows`."""
    length = span.stop - span.start
    found = np.ones((length, 1)) if weights is None else weights.array[span, :].astype(np.float64)
    if rows is None:
        return found
    chosen = np.zeros((length, 1))
    first, last = np.searchsorted(rows, np.array([span.start, span.stop], rows.dtype))
    chosen[rows[first:last] - span.start] = 1
    return found * chosen


class RowReader:
    """A host matrix that is never whole in memory. `[rows, :]` gives a slice or a list of its rows."""

    ndim = 2
    is_random_access = False  # whether scattered rows are as quick to read as consecutive ones
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class SparseReader(RowReader):
    """A SciPy sparse matrix."""

    is_random_access = True

    def __init__(self, name: str, matrix: Any) -> None:
        require_valid_indices(name, matrix)
        self._matrix = (matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix).tocsr()
        self.shape, self.dtype = self._matrix.shape, matrix.dtype

    @property
    def unordered_entries(self) -> Entries:
        return entries_of(self._matrix)

    @functools.cached_property
    def entries(self) -> Entries:
        return entries_of(in_order(self._matrix))

    def __getitem__(self, key: tuple[Any, slice]) -> Any:
        return self._matrix[key[0]].toarray()


class LazyMatrix:
    """A base for matrices that compute their rows when those are read. Large ones are streamed."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class ChunkReader(RowReader):
    """Reads an HDF5 or Zarr array by slices, which are fastest as whole chunks, or a `LazyMatrix`."""

    def __init__(self, array: Any) -> None:
        self._array, self.dtype, self.is_random_access = array, array.dtype, isinstance(array, LazyMatrix)
        self.shape = (array.shape[0], math.prod(array.shape[1:]))
        self.chunk_rows = int(np.max(array.chunks[0])) if getattr(array, "chunks", None) else 1

    def __getitem__(self, key: tuple[slice | NDArray[Any], slice]) -> Any:
        rows = key[0]
        if not (isinstance(rows, slice) or self.is_random_access):
            return self[slice(rows.min(), rows.max() + 1), key[1]][rows - rows.min()]
        return np.asarray(self._array[rows]).reshape(-1, self.shape[1])


class DerivedRows(RowReader):
    """A float64 matrix of the shape of `base`, whose rows `compute` makes when they are read."""

    def __init__(self, base: Any, compute: Callable[[Any], Any]) -> None:
        self.base, self._compute, self.shape, self.dtype = base, compute, base.shape, np.dtype(np.float64)
        if hasattr(base, "chunk_rows"):
            self.chunk_rows = base.chunk_rows

    def __getitem__(self, key: tuple[Any, slice]) -> Any:
        return self._compute(key[0])


def is_on_disk(array: Any) -> bool:
    while isinstance(array, (np.ndarray, memoryview, DerivedRows)):
        array = array.obj if isinstance(array, memoryview) else array.base
    return isinstance(array, (mmap.mmap, ChunkReader))


def column_names(data: Any) -> tuple[str, ...] | None:
    """Return a frame's column names, unless they only count from 0."""
    if type(data) is np.ndarray:
        return None
    labels = list(getattr(data, "column_names" if hasattr(data, "column_names") else "columns", ()))
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def entry_names(row: Any) -> tuple[str, ...] | None:
    """Return the column names of a row that was taken from a pandas frame."""
    labels = list(row.index) if hasattr(row, "iloc") else []
    return tuple(map(str, labels)) if any(isinstance(label, str) for label in labels) else None


def is_missing(value: Any) -> bool:
    """Whether this is None, NaN, NaT, pandas' NA or a masked entry."""
    if hasattr(value, "__len__") and value is not np.ma.masked:
        return False
    is_self = value == value  # False for NaN and NaT, and no boolean for NA and masked entries
    return value is None or not isinstance(is_self, bool | np.bool_) or not is_self


def require_no_mask(name: str, data: Any) -> None:
    """Refuse masked entries. NumPy would drop the mask, and use the values under it."""
    if isinstance(data, list | tuple) and any(issubclass(k, np.ma.MaskedArray) for k in set(map(type, data))):
        rows = [row for row, each in enumerate(data) if np.ma.is_masked(each)]
    else:
        rows = np.atleast_1d(data.mask).nonzero()[0].tolist() if isinstance(data, np.ma.MaskedArray) else []
    if rows:
        raise ValueError(f"{name} has a masked entry in row {rows[0]}: fill it or drop its row")


def _as_matrix_like(name: str, data: Any) -> tuple[Any, tuple[int, ...]]:
    """Return host data as something that takes `[rows, :]` if it is a matrix, and its shape."""
    if type(data) is np.ndarray:
        return data, data.shape
    if isinstance(data, LazyMatrix):
        return ChunkReader(data), data.shape
    if hasattr(data, "tocsr"):
        return SparseReader(name, data), data.shape
    if hasattr(data, "chunks") and isinstance(getattr(data, "dtype", None), np.dtype) and data.shape:
        return ChunkReader(data), data.shape
    if data is None or isinstance(data, str | bytes | dict | set | Iterator) or not hasattr(data, "__len__"):
        raise TypeError(f"{name} must be an array, a list or a frame, not {type(data).__name__}")
    require_no_mask(name, data)
    if hasattr(data, "columns") and "category" in require_no_times(name, data):
        data = data.astype(object)  # or else a missing category would become a number
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from error
    except TypeError as error:
        raise TypeError(f"{name} must be one array, and no list of a device's arrays: {error}") from error
    return array, array.shape


def require_no_times(name: str, frame: Any) -> list[str]:
    """Refuse dates, which a frame would silently turn into integers. Returns the columns' types."""
    kinds = [str(kind) for kind in (frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types)]
    for label, kind in zip(column_names(frame) or range(len(kinds)), kinds, strict=True):
        if _TIMES.match(kind):
            raise TypeError(f"column {label!r} of {name} holds {kind}: turn it into numbers first")
    return kinds
