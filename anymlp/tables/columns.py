"""Reads the columns of a frame or an array as numbers, times or categories."""

import datetime
import functools
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from narwhals.dependencies import get_pandas
from numpy.typing import NDArray
from sklearn.utils import check_array

from ..estimators.inputs import on_host
from ..toolkit import is_missing
from . import text

NUMBERS, DURATIONS, CATEGORIES, EMPTY = "numbers", "durations", "categories", "nothing"
TIMES, ZONED_TIMES = "times", "times with a zone"
_KINDS: dict[Any, str] = {text.NUMBER: NUMBERS, text.DATE: TIMES, text.CLOCK: DURATIONS}
_FEW_ROWS = 64  # up to this many rows are quicker to read as Python objects than as typed columns
_BUILTIN_NUMBERS = frozenset({float, int, bool, type(None)})


class Column(NamedTuple):
    """One column's values, with the kind that it was read as."""

    kind: str
    values: NDArray[Any]  # floats, with times in seconds and NaN where missing; or indices into `levels`
    levels: Sequence[str | None] = ()  # None stands for a missing value


class Table:
    """A frame, array or list of rows. Columns are read on demand, so an unused one may hold anything."""

    def __init__(self, X: Any) -> None:
        self._data: Any = X  # a NumPy matrix, or a frame of any library
        self._keys: list[Any] | None = None
        self._is_pandas = isinstance(X, getattr(get_pandas(), "DataFrame", ()))
        if self._is_pandas:  # narwhals would take a fifth of the time that one row's prediction takes
            self._keys = X.columns.tolist()
        elif isinstance(self._frame, nw.DataFrame):
            self._data, self._keys = self._frame, self._frame.columns
        elif type(X) is dict:
            raise TypeError("X is a dict: put one row's dict in a list, or make a frame of a dict of columns")
        elif hasattr(X, "collect"):
            raise TypeError("X is a lazy frame: call its collect() first")
        elif isinstance(X, list | tuple) and X and all(isinstance(row, Mapping) for row in X):
            self._keys = keys = [*{key: None for row in X for key in row}]
            cells = np.fromiter((row.get(key) for row in X for key in keys), object)
            self._data = cells.reshape(len(X), len(keys))
        else:
            X = np.array(X, object) if isinstance(X, list | tuple) else on_host(X)
            if np.ma.is_masked(X):
                X = np.where(X.mask, np.array(None), X.data.astype(object))
            self._data = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        self.names = None if self._keys is None else [*map(str, self._keys)]
        if self.names and len(set(self.names)) < len(self.names):
            raise ValueError(f"the columns of X need different names, not {self.names}")
        self.rows, self.width = self._data.shape
        if not self.rows or not self.width:
            raise ValueError(f"X has the shape {self._data.shape}, and needs a row and a column")
        if self.names and self.width == 1 and (marks := re.findall("[;\t|]", self.names[0])):
            levels = self.column(0, CATEGORIES).levels
            if levels and all(marks[0] in (each or marks) for each in levels):
                raise ValueError(
                    f"X has the single {self.label(0)}, which seems to hold whole lines of a file. "
                    f"Read the file with the separator {marks[0]!r}"
                )

    def label(self, index: int) -> str:
        """Return the column's name for an error message."""
        return f"column {self.names[index] if self.names else index!r}"

    def column(self, index: int, kind: str | None = None) -> Column:
        """Read a column. `kind`, from the fit, decides how text and Python objects are parsed."""
        if kind and self.rows <= _FEW_ROWS and (column := _from_builtin_cells(self._cells(index), kind)):
            return column
        label = self.label(index)
        untyped: Any  # returns the raw values; None for a frame's column that has a dtype
        may_be_objects = self.rows <= _FEW_ROWS and kind in (NUMBERS, TIMES, ZONED_TIMES)
        array = self._data if isinstance(self._data, np.ndarray) else self._array if may_be_objects else None
        if array is not None:
            values = array[:, index]
            found = _from_array(values, label)
            is_text, is_string_array = found.kind == CATEGORIES, values.dtype.kind in "US"
            untyped = values.tolist
        else:
            series = self._frame.get_column((self._keys or [])[index])
            dtype = series.dtype
            found = _from_series(series, dtype, label)
            is_text = found.kind == CATEGORIES and (
                kind is not None or dtype not in (nw.Categorical, nw.Enum)
            )
            is_string_array, untyped = False, series.to_list if dtype in (nw.Object, nw.Unknown) else None
        if kind == CATEGORIES and found.kind != CATEGORIES and untyped:
            found = _categories([None if is_missing(value) else value for value in untyped()])
        elif kind and kind != CATEGORIES and is_text and untyped and (cells := _without_blanks(untyped())):
            found = _from_objects(cells, label)
        elif kind != CATEGORIES and is_text:
            found = _from_text(found, label, kind, is_string_array)
        is_empty = set(found.levels) == {None} if found.kind == CATEGORIES else np.isnan(found.values).all()
        return Column(EMPTY, np.full(self.rows, np.nan)) if is_empty else found

    def _cells(self, index: int) -> list[Any]:
        """A column as Python objects, or an empty list where there is no quick way to them."""
        if self._array is not None:
            return self._array[:, index].tolist()
        if self._keys and self._frame.implementation.is_polars():
            return self._frame.to_native().get_column(self._keys[index]).to_list()
        return []

    @functools.cached_property
    def _array(self) -> NDArray[Any] | None:
        if isinstance(self._data, np.ndarray):
            return self._data if self._data.dtype.kind in "biufO" else None
        return self._data.to_numpy(object) if self._is_pandas else None

    @functools.cached_property
    def _frame(self) -> Any:
        return nw.from_native(self._data, eager_only=True, pass_through=True)


def _from_builtin_cells(cells: list[Any], kind: str) -> Column | None:
    """Read cells of Python's own types for this kind, quickly. Returns None if they need the general path."""
    if not cells:
        return None
    if kind == NUMBERS:
        return (
            Column(NUMBERS, np.array(cells, float)) if _BUILTIN_NUMBERS.issuperset(map(type, cells)) else None
        )
    if kind == CATEGORIES:
        if all(type(cell) is str or cell is None or (type(cell) is float and cell != cell) for cell in cells):
            return Column(CATEGORIES, np.arange(len(cells)), [c if c == c else None for c in cells])
    elif kind == TIMES and all(isinstance(c, datetime.datetime) and c == c and not c.tzinfo for c in cells):
        return _from_array(np.array(cells, "M8[us]"), "")
    return None


def _without_blanks(cells: list[Any]) -> list[Any] | None:
    """Replace the texts among other objects by None, if all of them spell a missing value."""
    if any(text.stripped([*{cell for cell in cells if isinstance(cell, str)}])):
        return None
    return [None if isinstance(cell, str) else cell for cell in cells]


def as_codes(column: Column) -> Column:
    """Turn a column of whole numbers into categories. Any other stays as it is."""
    if (np.floor(column.values) < column.values).any():
        return column
    return _categories([None if math.isnan(value) else value for value in column.values.tolist()])


def _from_series(series: Any, dtype: Any, label: str) -> Column:
    if dtype.is_numeric() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        found = _from_array((series.cast(nw.Float64) if dtype == nw.Int128 else series).to_numpy(), label)
        return found._replace(kind=ZONED_TIMES) if getattr(dtype, "time_zone", None) else found
    values = [
        None if is_null else v
        for v, is_null in zip(series.to_list(), series.is_null().to_list(), strict=True)
    ]
    return (
        _categories(values) if dtype in (nw.Categorical, nw.Enum, nw.String) else _from_objects(values, label)
    )


def _from_array(array: NDArray[Any], label: str) -> Column:
    kind = array.dtype.kind
    if kind in "biuf":
        return Column(NUMBERS, array.astype(np.float64))
    if kind in "Mm":
        spans = array.astype("M8[us]") - np.datetime64(0, "us") if kind == "M" else array
        return Column(TIMES if kind == "M" else DURATIONS, spans / np.timedelta64(1, "s"))
    if kind in "US":
        return _categories(array.astype(str).tolist())
    return _from_objects(array.tolist(), label)


def _from_text(column: Column, label: str, kind: str | None, is_string_array: bool) -> Column:
    """Parse a column of text as numbers, durations or times, or leave it as categories."""
    texts = text.stripped(column.levels)
    kind = kind or _KINDS.get(
        text.detect_format(texts, np.bincount(column.values), label, is_string_array=is_string_array)
    )
    if kind == NUMBERS:
        found = Column(NUMBERS, text.numbers(texts, label))
    elif kind == DURATIONS:
        found = _from_array(text.clocks(texts, label), label)
    elif kind in (TIMES, ZONED_TIMES):
        times, is_zoned = text.dates(texts, label)
        found = _from_array(times, label)._replace(kind=ZONED_TIMES if is_zoned else TIMES)
    else:
        return column
    return found._replace(values=found.values[column.values])


def _from_objects(values: list[Any], label: str) -> Column:
    """Read Python objects as the kind that all their types share, or else as categories."""
    for value in {type(value): value for value in values}.values():
        if (hasattr(value, "__len__") and not isinstance(value, str | bytes)) or isinstance(value, complex):
            raise TypeError(f"{label} holds {value!r}: each argument must be a string, a number or a date")
    values = [None if is_missing(value) else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if all(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in types):
        return _from_array(np.array(values, "m8[us]"), label)
    if np.timedelta64 not in types and all(
        issubclass(kind, numbers.Real | np.bool_ | Decimal) for kind in types
    ):
        return Column(NUMBERS, np.array(values, np.float64))
    if all(issubclass(kind, datetime.time) for kind in types):
        return Column(
            DURATIONS, np.array([v and v.hour * 3600 + v.minute * 60 + v.second for v in values], float)
        )
    if all(hasattr(kind, "start_time") for kind in types):  # pandas' periods
        return _from_array(np.array([value and value.start_time for value in values], "M8[us]"), label)
    if not all(issubclass(kind, datetime.date | np.datetime64) for kind in types):
        return _categories(values)
    zoned = {bool(getattr(value, "tzinfo", None)) for value in values if value is not None}
    if len(zoned) > 1:
        raise ValueError(f"{label} has times with a zone and times without")
    if zoned == {True}:
        return Column(ZONED_TIMES, np.array([value and value.timestamp() for value in values], float))
    return _from_array(np.array(values, "M8[us]"), label)


def _categories(values: list[Any]) -> Column:
    """Factorize the values by their text, with the levels sorted and the missing level last."""
    indices: dict[Any, int] = {}
    found = np.array([indices.setdefault(value, len(indices)) for value in values], np.int32)
    # A missing value turns a column of whole numbers into floats, so 1.0 is 1.
    texts = [
        None if v is None else str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in indices
    ]
    levels = sorted(set(texts), key=lambda level: (level is None, level))  # whatever the order of the rows
    numbers_of = {level: number for number, level in enumerate(levels)}
    return Column(CATEGORIES, np.array([numbers_of[level] for level in texts], np.int32)[found], levels)
