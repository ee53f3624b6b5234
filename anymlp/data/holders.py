"""The things in which users hold host data, as arrays or as matrices that give rows on request."""

import mmap
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

_TIMES = re.compile("date|time|duration|period", re.IGNORECASE)


class Sparse:
    """A SciPy sparse matrix."""

    ndim = 2

    def __init__(self, matrix: Any) -> None:
        self._matrix = (matrix.reshape(-1, 1) if matrix.ndim == 1 else matrix).tocsr()
        self.shape, self.dtype = self._matrix.shape, matrix.dtype

    def __getitem__(self, key: tuple[Any, slice]) -> Any:
        return self._matrix[key[0]].toarray()


class Stored:
    """An HDF5 or Zarr array. It is read by slices, which are quickest when they hold whole chunks."""

    ndim = 2

    def __init__(self, array: Any) -> None:
        self._array, self.dtype = array, array.dtype
        self.shape = (*array.shape, 1)[:2]
        self.chunk_rows = int(np.max(array.chunks[0])) if array.chunks else 1

    def __getitem__(self, key: tuple[slice | NDArray[Any], slice]) -> Any:
        rows = key[0]
        if not isinstance(rows, slice):
            return self[slice(rows.min(), rows.max() + 1), key[1]][rows - rows.min()]
        return np.asarray(self._array[rows]).reshape(-1, self.shape[1])


def is_on_disk(array: Any) -> bool:
    while isinstance(array, np.ndarray | memoryview):
        array = array.base if isinstance(array, np.ndarray) else array.obj
    return isinstance(array, mmap.mmap | Stored)


def column_names(data: Any) -> tuple[str, ...] | None:
    """Those of a frame, unless they only count from 0."""
    labels = list(getattr(data, "column_names" if hasattr(data, "column_names") else "columns", ()))
    return None if labels == list(range(len(labels))) else tuple(map(str, labels))


def entry_names(row: Any) -> tuple[str, ...] | None:
    """The column names of a row that was taken from a pandas frame."""
    labels = list(row.index) if hasattr(row, "iloc") else []
    return tuple(map(str, labels)) if any(isinstance(label, str) for label in labels) else None


def is_missing(value: Any) -> bool:
    """Whether this is None, NaN, NaT, pandas' NA or a masked entry."""
    if hasattr(value, "__len__") and value is not np.ma.masked:
        return False
    is_self = value == value  # NaN and NaT are not, and the last two will not say
    return value is None or not isinstance(is_self, bool | np.bool_) or not is_self


def require_no_mask(name: str, data: Any) -> None:
    """NumPy would drop the mask of an array, or of the rows in a list, and use the values under it."""
    if isinstance(data, list | tuple) and any(issubclass(k, np.ma.MaskedArray) for k in set(map(type, data))):
        rows = [row for row, each in enumerate(data) if np.ma.is_masked(each)]
    else:
        rows = np.atleast_1d(data.mask).nonzero()[0].tolist() if isinstance(data, np.ma.MaskedArray) else []
    if rows:
        raise ValueError(f"{name} has a masked entry in row {rows[0]}: fill it or drop its row")


def open_holder(name: str, data: Any) -> tuple[Any, tuple[int, ...]]:
    """Something that takes `[rows, :]` if it is a matrix, and the shape of the data."""
    if type(data) is np.ndarray:
        return data, data.shape
    if hasattr(data, "tocsr"):
        return Sparse(data), data.shape
    if hasattr(data, "chunks") and isinstance(getattr(data, "dtype", None), np.dtype) and data.shape:
        return Stored(data), data.shape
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
    """A frame would turn a date into its own ticks in silence. Returns the columns' types."""
    kinds = [str(kind) for kind in (frame.dtypes if hasattr(frame, "dtypes") else frame.schema.types)]
    for label, kind in zip(column_names(frame) or range(len(kinds)), kinds, strict=True):
        if _TIMES.match(kind):
            raise TypeError(f"column {label!r} of {name} holds {kind}: turn it into numbers first")
    return kinds
