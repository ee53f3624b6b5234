"""One array argument of the user's, and the block reader through which everything reads it."""

import numbers
from collections.abc import Callable, Iterator
from decimal import Decimal
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import backends
from ..backends import Array, Backend

_HOST_BLOCK = 2**18  # elements: a block and its temporaries stay in cache
_DEVICE_BLOCK = 2**25


class Source(NamedTuple):
    """A matrix of real numbers in any dtype and layout. It is never changed, and never converted whole."""

    name: str
    array: Array
    site: Backend  # where `array` lies: on the host, or on the network's device
    origin: Backend  # the kind of array that the user gave
    columns: tuple[str, ...] | None = None  # a frame's column names
    was_vector: bool = False

    @property
    def rows(self) -> int:
        return int(self.array.shape[0])

    @property
    def width(self) -> int:
        return int(self.array.shape[1])

    @property
    def float_dtype(self) -> str:
        """The narrower of float32 and float64 that holds the values, as far as the site allows."""
        xp, dtype = self.site.xp, self.array.dtype
        if self.site.is_numpy:
            return "float32" if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else "float64"
        return "float32" if dtype == xp.float32 else self.site.widest_float

    def blocks(self, rows: int | None = None) -> Iterator[tuple[slice, Array]]:
        """Consecutive blocks of rows, as contiguous floats on the site, each with its place."""
        rows = rows or max(1, (_HOST_BLOCK if self.site.on_host else _DEVICE_BLOCK) // self.width)
        for start in range(0, self.rows, rows):
            place = slice(start, min(start + rows, self.rows))
            yield place, self.site.put(self.array[place, :], self.float_dtype)

    def refuse(self, is_wrong: Callable[[Any], Any], reason: str) -> NoReturn:
        """Raise an error about the first entry for which `is_wrong`, given NumPy rows, holds."""
        for place, block in self.blocks():
            values = backends.to_host(block)
            with np.errstate(all="ignore"):
                found = np.argwhere(is_wrong(values))
            if len(found):
                row, column = found[0]
                where = self.place(place.start + row, column)
                raise ValueError(f"{self.name} has {_show(values[row, column])} {where}: {reason}")
        raise ValueError(f"{self.name} changed while it was being read: {reason}")

    def place(self, row: int, column: int) -> str:
        if self.was_vector:
            return f"in row {row}"
        return f"in row {row}, column {column}" + (f" ({self.columns[column]!r})" if self.columns else "")

    def extremes(self) -> tuple[float, float]:
        """The smallest and the largest entry. Both are NaN if any entry is."""
        xp = self.site.xp
        ends = xp.stack([end(block) for _, block in self.blocks() for end in (xp.min, xp.max)])
        host_ends = backends.to_host(ends)
        return float(host_ends.min()), float(host_ends.max())

    def require_finite(self, dtype: str) -> tuple[float, float]:
        """Refuse what `dtype` cannot hold, and return the extremes."""
        low, high = self.extremes()
        limit = float(np.finfo(dtype).max)
        if np.isnan(low) or np.isinf([low, high]).any():
            self.refuse(lambda values: ~np.isfinite(values), "every value must be finite")
        if max(-low, high) > limit:
            self.refuse(lambda values: abs(values) > limit, f"that overflows {dtype}")
        return low, high


def _show(value: Any) -> str:
    if not np.isfinite(value):
        return "NaN" if np.isnan(value) else "infinity" if value > 0 else "-infinity"
    return str(int(value)) if value == round(value) and abs(value) < 1e15 else str(value)


def open_source(name: str, data: Any, backend: Backend) -> Source:
    """Check the kind and the rank of `data`, for a network on `backend`. A vector becomes a column."""
    origin = site = backends.of(data)
    columns = None
    if origin.is_numpy:
        labels = list(getattr(data, "columns", ()))
        columns = tuple(labels) if labels and all(isinstance(label, str) for label in labels) else None
        array = _as_numpy(name, data)
    else:
        array = backends.plain(data)
        if backend.holds(array):
            site = backend
        elif origin.on_host:
            array, site = backends.to_host(array), backends.host()
        else:
            raise ValueError(
                f"{name} is on {origin}, but the network is on {backend}: "
                f"move the data, or copy the network there with net.to(...)"
            )
    if array.ndim not in (1, 2):
        raise ValueError(f"{name} must have one row for each example, but its shape is {tuple(array.shape)}")
    if array.shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    source = Source(
        name, array[:, None] if array.ndim == 1 else array, site, origin, columns, array.ndim == 1
    )
    return _require_real(source)


def _as_numpy(name: str, data: Any) -> Array:
    if type(data) is np.ndarray:
        return data
    if hasattr(data, "toarray"):
        raise TypeError(f"{name} is sparse: pass {name}.toarray()")
    if data is None or isinstance(data, str | bytes | dict | set | Iterator):
        raise TypeError(f"{name} must be an array, a list or a frame, not {type(data).__name__}")
    if hasattr(data, "mask") and np.ma.is_masked(data):
        place = tuple(np.argwhere(data.mask)[0].tolist())
        raise ValueError(f"{name} has a masked entry at {place}: fill it or drop its row")
    try:
        return np.asarray(data)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from error


def _require_real(source: Source) -> Source:
    name, array = source.name, source.array
    if not source.site.is_numpy:
        if source.site.xp.isdtype(array.dtype, "complex floating"):
            raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    elif array.dtype == object:  # frames with columns of mixed types, among others
        allowed = numbers.Real | np.bool_ | Decimal
        if not all(issubclass(kind, allowed) for kind in set(map(type, array.flat))):
            row, column = next(i for i, value in np.ndenumerate(array) if not isinstance(value, allowed))
            raise TypeError(
                f"{name} has {array[row, column]!r} {source.place(row, column)}: that is no number"
            )
        try:
            return source._replace(array=array.astype(np.float64))
        except OverflowError as error:
            raise ValueError(f"{name} has a value that overflows float64") from error
    elif array.dtype.kind not in "biuf":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}: encode text and dates first")
    return source
