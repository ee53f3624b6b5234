"""Reads the columns of a frame or an array as numbers, times or categories."""

import datetime
import numbers
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array

from ...data.holders import is_missing
from ..inputs import on_host

NUMBERS, DURATIONS, CATEGORIES, EMPTY = "numbers", "durations", "categories", "nothing"
TIMES, ZONED_TIMES = "times", "times with a zone"


class Column(NamedTuple):
    kind: str
    values: NDArray[Any]  # floats, with times in seconds and NaN where missing; or places in `levels`
    levels: Sequence[str | None] = ()  # None stands for a missing value


class Table:
    """Columns are read only when asked for, so one that the model does not use may hold anything."""

    def __init__(self, X: Any) -> None:
        self._frame: Any = nw.from_native(X, eager_only=True, pass_through=True)
        self.names: list[str] | None = None
        if isinstance(self._frame, nw.DataFrame):
            self.names = [*map(str, self._frame.columns)]
            if len(set(self.names)) < len(self.names):
                raise ValueError(f"the columns of X need different names, not {self.names}")
        elif hasattr(X, "collect"):
            raise TypeError("X is a lazy frame: call its collect() first")
        else:
            is_list = isinstance(X, list | tuple)
            X = np.array(X, object) if is_list else on_host(X)
            if np.ma.is_masked(X):
                X = np.where(X.mask, np.array(None), X.data.astype(object))
            self._frame = check_array(X, dtype=None, ensure_all_finite=False, input_name="X")
        self.rows, self.width = self._frame.shape
        if not self.rows or not self.width:
            raise ValueError(f"X has the shape {self._frame.shape}, and needs a row and a column")

    def label(self, index: int) -> str:
        return f"column {self.names[index] if self.names else index!r}"

    def column(self, index: int, may_be_codes: bool = False) -> Column:
        """With `may_be_codes`, numbers are categories where the column's type does not say otherwise."""
        values = self._frame[:, index]
        is_array = isinstance(values, np.ndarray)
        found = (_from_array if is_array else _from_series)(values, self.label(index))
        is_untyped = values.dtype.kind in "OUS" if is_array else values.dtype == nw.Object
        if may_be_codes and is_untyped and found.kind == NUMBERS:
            found = _categories(
                [None if is_missing(v) else v for v in (values.tolist() if is_array else values.to_list())]
            )
        is_empty = set(found.levels) == {None} if found.kind == CATEGORIES else np.isnan(found.values).all()
        return Column(EMPTY, np.full(self.rows, np.nan)) if is_empty else found


def _from_series(series: Any, label: str) -> Column:
    dtype = series.dtype
    if dtype.is_numeric() or dtype in (nw.Date, nw.Datetime, nw.Duration):
        found = _from_array((series.cast(nw.Float64) if dtype == nw.Int128 else series).to_numpy(), label)
        return found._replace(kind=ZONED_TIMES) if getattr(dtype, "time_zone", None) else found
    values = [None if gap else v for v, gap in zip(series.to_list(), series.is_null().to_list(), strict=True)]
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
    if kind in "US":  # NumPy turns a mixed table into text, numbers included
        try:
            return Column(NUMBERS, array.astype(np.float64))
        except ValueError:
            return _categories(array.astype(str).tolist())
    return _from_objects(array.tolist(), label)


def _from_objects(values: list[Any], label: str) -> Column:
    for value in {type(value): value for value in values}.values():
        if (hasattr(value, "__len__") and not isinstance(value, str | bytes)) or isinstance(value, complex):
            raise TypeError(f"{label} holds {value!r}: each argument must be a string, a number or a date")
    values = [None if is_missing(value) else value for value in values]
    types = set(map(type, values)) - {type(None)}
    if all(issubclass(kind, datetime.timedelta | np.timedelta64) for kind in types):
        return _from_array(np.array(values, "m8[us]"), label)
    if all(issubclass(kind, numbers.Real | np.bool_ | Decimal) for kind in types):
        return Column(NUMBERS, np.array(values, np.float64))
    if all(issubclass(kind, datetime.time) for kind in types):
        return Column(
            DURATIONS, np.array([v and v.hour * 3600 + v.minute * 60 + v.second for v in values], float)
        )
    if not all(issubclass(kind, datetime.date | np.datetime64) for kind in types):
        return _categories(values)
    zoned = {bool(getattr(value, "tzinfo", None)) for value in values if value is not None}
    if len(zoned) > 1:
        raise ValueError(f"{label} has times with a zone and times without")
    if zoned == {True}:
        return Column(ZONED_TIMES, np.array([value and value.timestamp() for value in values], float))
    return _from_array(np.array(values, "M8[us]"), label)


def _categories(values: list[Any]) -> Column:
    places: dict[Any, int] = {}
    found = np.array([places.setdefault(value, len(places)) for value in values], np.int32)
    # A gap turns a column of whole numbers into floats, so 1.0 is 1.
    texts = [
        None if v is None else str(int(v) if isinstance(v, float) and v.is_integer() else v) for v in places
    ]
    numbers_of = {text: number for number, text in enumerate(dict.fromkeys(texts))}
    return Column(CATEGORIES, np.array([numbers_of[text] for text in texts], np.int32)[found], [*numbers_of])
