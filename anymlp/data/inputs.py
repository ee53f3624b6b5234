"""One array argument of the user's, and the block reader through which everything reads it."""

import functools
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NoReturn

import numpy as np

from .. import backends
from ..backends import Array, Backend
from .holders import Stored, column_names, entry_names, is_missing, open_holder

_HOST_BLOCK = 2**16  # elements: a block and its temporaries stay in cache
_DEVICE_BLOCK = 2**25
_GPU_DTYPES = "?efd" + np.typecodes["AllInteger"]
USE_JACOBIAN = "net.jacobian(X) gives the derivatives, and net.backward(X, gradient) passes a gradient back"
USE_TWO_COLUMNS = "Complex data not supported: give the real and the imaginary part a column each"
_STORED_READS = (2**20, 2**24)  # the fewest and the most elements to ask of a file at a time


@dataclass(eq=False)
class InputArray:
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
        if isinstance(dtype, np.dtype) and self.site.has_float64:
            return "float32" if dtype.itemsize <= (4 if dtype.kind == "f" else 2) else "float64"
        return "float32" if dtype == xp.float32 else self.site.widest_float

    def as_one_row(self, data: Any) -> "InputArray":
        """A vector, read as a single example. `data`, as the user gave it, may name its entries."""
        row = self.array[0 : self.rows, :].mT
        return replace(self, array=row, columns=entry_names(data), was_vector=False)

    def on_host(self) -> "InputArray":
        if self.site.is_numpy:
            return self
        return replace(self, array=backends.to_host(self.array), site=backends.host())

    def uploaded(self, gpu: Backend) -> "InputArray":
        """A host array on the GPU, in the dtype and the order in which it lies, so the host only copies."""
        array = self.array
        if not self.site.is_numpy:
            return self
        dtype = None if array.dtype.isnative and array.dtype.char in _GPU_DTYPES else self.float_dtype
        placed = gpu.put(array.T, dtype).T if array.flags.f_contiguous else gpu.put(array, dtype)
        return replace(self, array=placed, site=gpu)

    def blocks(self, rows: int | None = None) -> Iterator[tuple[slice, Array]]:
        """Consecutive blocks of rows, as contiguous floats on the site, each with its place."""
        rows = rows or max(1, (_HOST_BLOCK if self.site.on_host else _DEVICE_BLOCK) // self.width)
        # A file is read many blocks at a time. The blocks stay the same, and so do sums over them.
        at_once = rows
        if isinstance(self.array, Stored):
            wanted = int(np.clip(2 * self.array.chunk_rows * self.width, *_STORED_READS))
            at_once *= max(1, wanted // (rows * self.width))
        for first in range(0, self.rows, at_once):
            read = self.array[first : min(first + at_once, self.rows), :]
            for start in range(0, read.shape[0], rows):
                stop = min(start + rows, read.shape[0])
                block = read if at_once == rows else read[start:stop]
                yield slice(first + start, first + stop), self.site.put(block, self.float_dtype)

    def find(self, is_wrong: Callable[[Any], Any], reason: str) -> None:
        """Raise an error about the first entry, if any, for which `is_wrong` holds. It gets NumPy rows."""
        for place, block in self.blocks():
            values = backends.to_host(block)
            with np.errstate(all="ignore"):
                found = np.argwhere(is_wrong(values))
            if len(found):
                row, column = found[0].tolist()
                where = self.place(place.start + row, column)
                raise ValueError(f"{self.name} has {_show(values[row, column])} {where}: {reason}")

    def refuse(self, is_wrong: Callable[[Any], Any], reason: str) -> NoReturn:
        """Like `find`, when such an entry is known to be there."""
        self.find(is_wrong, reason)
        raise ValueError(f"{self.name} changed while it was being read: {reason}")

    def place(self, row: int, column: int) -> str:
        if self.was_vector:
            return f"in row {row}"
        return f"in row {row}, column {column}" + (f" ({self.columns[column]!r})" if self.columns else "")

    @functools.cached_property
    def extremes(self) -> tuple[float, float]:
        """The smallest and the largest entry. Both are NaN if any entry is."""
        xp = self.site.xp
        ends = xp.stack([end(block) for _, block in self.blocks() for end in (xp.min, xp.max)])
        host_ends = backends.to_host(ends)
        return float(host_ends.min()), float(host_ends.max())

    def require_finite(self, dtype: str) -> tuple[float, float]:
        """Refuse what `dtype` cannot hold, and return the extremes."""
        low, high = self.extremes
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


def require_no_tracer(name: str, data: Any) -> None:
    if backends.is_jax_tracer(data):
        raise TypeError(
            f"{name} is traced by jax.grad or jax.jit, which cannot see into anymlp: {USE_JACOBIAN}"
        )


def open_array(name: str, data: Any, backend: Backend) -> InputArray:
    """Check the kind and the rank of `data`, for a network on `backend`. A vector becomes a column."""
    require_no_tracer(name, data)
    origin = site = backends.of(data)
    if origin.is_numpy:
        array, shape = open_holder(name, data)
    else:
        array, shape = backends.plain(data), data.shape
        held = backend.holds(array)
        if not held and not origin.on_host:
            raise ValueError(
                f"{name} is on {origin}, but the network is on {backend}: "
                f"move the data, or copy the network there with net.to(...)"
            )
        if held and (backend.has_float64 or array.dtype == backend.xp.float32):
            site = backend
        else:  # without float64, large integers would be rounded before they are scaled
            array, site = backends.to_host(array), backends.host()
    if len(shape) not in (1, 2):
        raise ValueError(f"{name} must have one row for each example, but its shape is {tuple(shape)}")
    if shape[0] == 0:
        raise ValueError(f"{name} has no rows")
    matrix = array[:, None] if array.ndim == 1 else array
    return _require_real(InputArray(name, matrix, site, origin, column_names(data), len(shape) == 1))


def _require_real(source: InputArray) -> InputArray:
    name, array = source.name, source.array
    if not source.site.is_numpy:
        if source.site.xp.isdtype(array.dtype, "complex floating"):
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
                        raise TypeError(f"{name} has {value!r} {source.place(row, column)}: {reason}")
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
