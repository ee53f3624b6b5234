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
from narwhals.stable.v2.dependencies import get_pandas
from numpy.typing import NDArray
from sklearn.utils import check_array

from ..estimators.inputs import on_host
from ..toolkit import hashing, is_missing
from . import text, zones
from .names import FittedNames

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
    zone: zones.Zone | None = None  # of zoned times


def column_label(names: list[str] | None, index: int) -> str:
    """Return a column's name for a message."""
    return f"column {names[index] if names else index!r}"


class Table:
    """A frame, array or list of rows. Columns are read on demand, so an unused one may hold anything."""

    def __init__(self, X: Any, fitted: FittedNames | None = None) -> None:
        """A list of dicts gets the `fitted` columns, or without them a column for each of its keys."""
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
            self._keys = keys = fitted.names if fitted else [*{key: None for row in X for key in row}]
            cells = fitted.cells(X) if fitted else (row.get(key) for row in X for key in keys)
            self._data = np.fromiter(cells, object).reshape(len(X), len(keys))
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
                    f"X has the single column {self.names[0]!r}, which seems to hold whole lines of a file. "
                    f"Read the file with the separator {marks[0]!r}"
                )

    def column(self, index: int, kind: str | None = None, zone: str | None = None) -> Column:
        """Read a column. The fit's `kind` decides how it is parsed, and times are those in the fit's `zone`.

        Without a kind it finds both, and levels that differ only in their spaces become one.
        """
        found = self._parsed(index, kind)
        if found.kind == CATEGORIES and not kind:
            spelled = _categories([level and hashing.normalized(level) for level in found.levels])
            return spelled._replace(values=spelled.values[found.values])
        if found.zone is None:
            return found
        zone = zone if kind else zones.find_name(found.values, found.zone)
        return Column(ZONED_TIMES, zones.local_times(found.values, zone or found.zone), zone=zone)

    def _parsed(self, index: int, kind: str | None) -> Column:
        if kind and (plain := self._cells(index)) is not None and (column := _from_plain_cells(plain, kind)):
            return column
        label = column_label(self.names, index)
        untyped: Any  # returns the raw values; None for a frame's column that has a dtype
        if isinstance(self._data, np.ndarray):
            found, untyped = _from_array(self._data[:, index], label), self._data[:, index].tolist
            is_text = found.kind == CATEGORIES
        else:
            series = self._frame.get_column((self._keys or [])[index])
            found = _from_series(series, dtype := series.dtype, label)
            is_text = found.kind == CATEGORIES and (bool(kind) or dtype not in (nw.Categorical, nw.Enum))
            untyped = series.to_list if dtype in (nw.Object, nw.Unknown) else None
        if kind == CATEGORIES and found.kind != CATEGORIES and untyped:
            found = _categories([None if is_missing(value) else value for value in untyped()])
        elif kind and kind != CATEGORIES and is_text and untyped and (cells := _without_blanks(untyped())):
            found = _from_objects(cells, label)
        elif kind != CATEGORIES and is_text:
            found = _from_text(found, label, kind)
        is_empty = set(found.levels) == {None} if found.kind == CATEGORIES else np.isnan(found.values).all()
        return Column(EMPTY, np.full(self.rows, np.nan)) if is_empty else found

    def _cells(self, index: int) -> NDArray[Any] | None:
        """A column as an array, if there is a quicker way to it than through narwhals."""
        if self.rows <= _FEW_ROWS and self._array is not None:
            return self._array[:, index]
        if self._is_pandas:
            return np.asarray(self._series[index].array)
        if self._keys and self.rows <= _FEW_ROWS and self._frame.implementation.is_polars():
            return np.fromiter(self._frame.to_native().get_column(self._keys[index]), object)
        return None

    @functools.cached_property
    def _series(self) -> list[Any]:
        return [series for _, series in self._data.items()]

    @functools.cached_property
    def _array(self) -> NDArray[Any] | None:
        if isinstance(self._data, np.ndarray):
            return self._data if self._data.dtype.kind in "biufO" else None
        return self._data.to_numpy(object) if self._is_pandas else None

    @functools.cached_property
    def _frame(self) -> Any:
        return nw.from_native(self._data, eager_only=True, pass_through=True)


def _from_plain_cells(array: NDArray[Any], kind: str) -> Column | None:
    """Quickly read cells of the usual types for this kind. Returns None if they need the general path."""
    if array.dtype.kind in {NUMBERS: "biuf", TIMES: "M"}.get(kind, ""):
        return _from_array(array, "")
    if array.dtype != object:
        return None
    cells = array.tolist()
    if kind == NUMBERS and _BUILTIN_NUMBERS.issuperset(map(type, cells)):
        return Column(NUMBERS, np.array(cells, float))
    if kind == CATEGORIES and {str, float, type(None)}.issuperset(map(type, cells)):
        codes = {cell: code for code, cell in enumerate(dict.fromkeys(cells))}
        if not any(type(cell) is float and cell == cell for cell in codes):  # NaN is a missing value
            levels = [cell if cell == cell else None for cell in codes]
            return Column(CATEGORIES, np.array([*map(codes.get, cells)]), levels)
    if kind == TIMES and all(isinstance(c, datetime.datetime) and c == c and not c.tzinfo for c in cells):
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
    zone = getattr(dtype, "time_zone", None)
    if zones.by_name(zone) if zone else dtype.is_numeric() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        found = _from_array((series.cast(nw.Float64) if dtype == nw.Int128 else series).to_numpy(), label)
        return Column(ZONED_TIMES, found.values, zone=zone) if zone else found
    values = [None if gap else v for v, gap in zip(series.to_list(), series.is_null().to_list(), strict=True)]
    is_text = dtype in (nw.Categorical, nw.Enum, nw.String)
    return _categories(values) if is_text else _from_objects(values, label)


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


def _from_text(column: Column, label: str, kind: str | None) -> Column:
    """Parse a column of text as numbers, durations or times, or leave it as categories."""
    texts = text.stripped(column.levels)
    kind = kind or _KINDS.get(text.detect_format(texts, np.bincount(column.values), label))
    if kind == NUMBERS:
        found = Column(NUMBERS, text.numbers(texts, label))
    elif kind == DURATIONS:
        found = _from_array(text.clocks(texts, label), label)
    elif kind in (TIMES, ZONED_TIMES):
        times, offsets = text.dates(texts, label)
        found = _from_array(times, label)
        if offsets is not None:
            found = Column(ZONED_TIMES, found.values, zone=offsets[column.values])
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

    def all_are(kinds: Any) -> bool:
        return all(issubclass(kind, kinds) for kind in types)

    if all_are(datetime.timedelta | np.timedelta64):
        return _from_array(np.array(values, "m8[us]"), label)
    if np.timedelta64 not in types and all_are(numbers.Real | np.bool_ | Decimal):
        return Column(NUMBERS, np.array(values, np.float64))
    if all_are(datetime.time):
        seconds = [v and v.hour * 3600 + v.minute * 60 + v.second for v in values]
        return Column(DURATIONS, np.array(seconds, float))
    if all(hasattr(kind, "start_time") for kind in types):  # pandas' periods
        return _from_array(np.array([value and value.start_time for value in values], "M8[us]"), label)
    if not all_are(datetime.date | np.datetime64):
        return _categories(values)
    zoned = {bool(getattr(value, "tzinfo", None)) for value in values if value is not None}
    if len(zoned) > 1:
        raise ValueError(f"{label} has times with a zone and times without")
    if zoned == {True}:
        times = np.array([value and value.timestamp() for value in values], float)
        return Column(ZONED_TIMES, times, zone=zones.of_objects(values))
    return _from_array(np.array(values, "M8[us]"), label)


def _categories(values: list[Any]) -> Column:
    """Factorize the values by their text, with the levels sorted and the missing level last."""
    texts = [value if type(value) is str else _as_text(value) for value in values]
    levels = sorted(set(texts), key=lambda level: (level is None, level))  # whatever the order of the rows
    numbers_of = {level: number for number, level in enumerate(levels)}
    return Column(CATEGORIES, np.array([numbers_of[level] for level in texts], np.int32), levels)


def _as_text(value: Any) -> str | None:
    # A missing value turns a column of whole numbers into floats, so 1.0 is 1.
    is_whole = isinstance(value, float) and value.is_integer()
    return None if value is None else str(int(value) if is_whole else value)
