"""Learns how to encode each column of a table, and makes the networks' inputs."""

import warnings
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc

from ..toolkit import LazyMatrix, hashing, sample_rows
from . import privacy, text, times
from .columns import CATEGORIES, EMPTY, NUMBERS, TIMES, ZONED_TIMES, Column, Table, as_codes, column_label
from .features import FloatArray, NumericEncoder, PiecewiseLinear, fit_numerics
from .levels import Levels
from .names import FittedNames
from .rows import Ids, TableRows
from .target_encoding import cross_fit

MAX_ENCODED_TARGETS = 8  # the most classes that get a target encoding in one column
_MAX_BINS, _MAX_RAMPS = 48, 512  # for one column, and for all columns together
_COARSE_BINS = 12  # of a number, where target encodings are corrected for it
_MAX_ONE_HOT = 256
_ONE_HOT_ROWS = 16  # a level needs this many rows for a one-hot input, if its column has too many levels
_SAMPLE_ROWS = 2**12
_CACHED_ELEMENTS = 2**16  # inputs are encoded in blocks of this size, which stay in the CPU's cache
_MANY_ROWS, _UNLIKELY = 20, 1e-3  # the warning of an unknown column needs more rows, and a smaller p-value
_SHARE_STEP = 1 / 16  # a share of rows is rounded down to a multiple of it, so that it shows no single row
_UNKNOWN = "have a gap or an unseen level there, far more than in the fit. They are predicted without it"
_NO_ENCODINGS, _NO_LEVELS = np.zeros((1, 0)), Levels(*hashing.hashed_levels([]))


class NoUsableColumn(ValueError):
    """Every column of the rows to fit is unused."""


class ColumnEncoder(NamedTuple):
    """How one column becomes inputs. An unused column has the kind EMPTY."""

    kind: str
    numerics: Sequence[NumericEncoder] = ()
    levels: Levels = _NO_LEVELS  # the most frequent first
    one_hot_count: int = 0  # the number of leading levels that get an input each
    target_encodings: FloatArray = _NO_ENCODINGS  # (levels + 1, numerics). The last may be the frequency
    has_infrequent: bool = False  # whether enough rows had no one-hot level to learn from them
    takes_numbers: bool = False  # whether some level spells a number, so that codes may come as numbers
    had_gaps: bool = False  # whether any row of the fit had a missing value
    unknown_share: float = 0.0  # the share of the fit's rows with a missing value or a dropped level
    zone: str | None = None  # of zoned times. With None, each time keeps its own clock
    why_unused: str | None = None

    @property
    def width(self) -> int:
        """The number of inputs that the column makes."""
        return self.one_hot_count + sum(numeric.width for numeric in self.numerics)


class ColumnValues(NamedTuple):
    """One column, ready to encode: the numbers for each `NumericEncoder`, and a category's codes."""

    numbers: list[FloatArray]
    codes: NDArray[np.int32] | None = None


class Layout:
    """Where each column's inputs lie among all inputs."""

    def __init__(self, columns: list[ColumnEncoder]) -> None:
        self.numerics = [numeric for encoder in columns for numeric in encoder.numerics]
        self.starts: list[int] = []  # the first input of each of the `numerics`
        self.ends: list[int] = []  # past the last input of each column
        index = 0
        for encoder in columns:
            for numeric in encoder.numerics:
                self.starts.append(index)
                index += numeric.width
            index += encoder.one_hot_count
            self.ends.append(index)
        self.width = max(1, index)
        self.rates = np.ones(self.width)  # factors on the inputs' learning rates
        for encoder, end in zip(columns, self.ends, strict=True):
            if encoder.kind in (TIMES, ZONED_TIMES):
                self.rates[end - encoder.width : end] = times.rates(encoder.numerics)
        self.piecewise_linear = PiecewiseLinear(self.numerics, self.starts)
        # For each one-hot input: its index, its column's index among the categorical ones, its level, and
        # the lowest code for which it takes its mean instead of 0 or 1.
        one_hot = []
        categories = (pair for pair in zip(columns, self.ends, strict=True) if pair[0].kind == CATEGORIES)
        for number, (encoder, end) in enumerate(categories):
            count = encoder.one_hot_count
            limit = len(encoder.levels) + 1 if encoder.has_infrequent else count
            one_hot += [(end - count + level, number, level, limit) for level in range(count)]
        self._one_hot_inputs, self._categories, *codes = np.array(one_hot, np.intp).reshape(-1, 4).T
        self._levels, self._limits = (each[:, None].astype(np.int32) for each in codes)

    def encode(self, numbers: FloatArray, codes: NDArray[np.int32], means: FloatArray) -> FloatArray:
        """Make the centred inputs from the numerics' and the categories' values. Rows are the last axis."""
        inputs, codes = np.zeros((self.width, numbers.shape[1]), np.float32), codes[self._categories]
        self.piecewise_linear.write(numbers, inputs)
        own_means = means[self._one_hot_inputs, None]
        inputs[self._one_hot_inputs] = np.where(codes < self._limits, codes == self._levels, own_means)
        inputs -= means[:, None]
        np.copyto(inputs, 0, where=np.isnan(inputs))
        return inputs


class Features(LazyMatrix):
    """The encoded inputs, (rows, inputs), as a lazy array that makes rows when they are read."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, encoding: "Encoding", values: list[ColumnValues], rows: int) -> None:
        self.columns, self.layout, self.means = encoding.columns, encoding.layout, encoding.means
        self.values, self.shape = values, (rows, self.layout.width)
        self.numbers = np.array([each for column in values for each in column.numbers]).reshape(-1, rows)
        codes = [column.codes for column in values if column.codes is not None]
        self._codes = np.array(codes, np.int32).reshape(-1, rows)

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> FloatArray:
        numbers, codes = self.numbers[:, rows], self._codes[:, rows]
        found = np.empty((numbers.shape[1], self.shape[1]), np.float32)
        step = max(16, _CACHED_ELEMENTS // self.shape[1])
        for start in range(0, len(found), step):
            part = slice(start, start + step)
            found[part] = self.layout.encode(numbers[:, part], codes[:, part], self.means).T
        return found


class Encoding:
    """The fitted preprocessing of a whole table: an encoder for each column, and the inputs' means."""

    def __init__(self, names: list[str] | None, columns: list[ColumnEncoder], means: Any = None) -> None:
        self.names, self.columns, self.layout = names, columns, Layout(columns)
        self.means = np.zeros(self.layout.width, np.float32) if means is None else means
        used = {name: each for name, each in zip(names or (), columns, strict=False) if each.kind != EMPTY}
        had_gaps = frozenset(name for name, each in used.items() if each.had_gaps)
        self.fitted_names = FittedNames(names, frozenset(used), had_gaps) if names else None

    @classmethod
    def fit(cls, rows: TableRows, targets: FloatArray, folds: Ids) -> tuple["Encoding", Features]:
        """Fit the encoders, and encode these rows. `targets`, (rows, count), are for target encoding."""
        count = len(folds)
        bins = min(_MAX_RAMPS // len(rows.columns), count // 8, _MAX_BINS)
        numbers = [_numbers(column.kind, column.values) for column in rows.columns]
        numerics = iter(fit_numerics([*chain(*numbers)], max(2, bins), rows.groups))
        columns, values = [], []
        for column, own in zip(rows.columns, numbers, strict=True):
            encoder, codes = _fit_column(column, [next(numerics) for _ in own], rows.groups)
            columns.append(encoder)
            values.append(ColumnValues(own, codes))
        _add_target_encodings(columns, values, targets, rows, folds)
        for index in (index for index, encoder in enumerate(columns) if not encoder.width):
            columns[index] = ColumnEncoder(EMPTY, why_unused=_why_unused(rows.columns[index]))
            values[index] = ColumnValues([])
        if all(encoder.kind == EMPTY for encoder in columns):
            reasons = (f"{column_label(rows.names, i)}: {each.why_unused}" for i, each in enumerate(columns))
            raise NoUsableColumn(f"X has no column to learn from. {'; '.join(reasons)}")
        encoding = cls(rows.names, columns)
        features = Features(encoding, values, count)
        sample = features[sample_rows(count, _SAMPLE_ROWS)]
        encoding.means[:] = privacy.rounded(sample.mean(axis=0, dtype=np.float64), 1.0)
        return encoding, features

    def features(self, table: Table) -> Features:
        """Encode a table to predict. Warns of a column with far more gaps or new levels than the fit had."""
        by_name = self.fitted_names.indices(table.names) if self.fitted_names and table.names else None
        features = self.features_of([*map(_read, self.columns, repeat(table), by_name or range(table.width))])
        for index, encoder in enumerate(self.columns if table.rows > _MANY_ROWS else ()):
            count = encoder.kind != EMPTY and np.count_nonzero(unknown_rows(encoder, features.values[index]))
            usual = min(1, encoder.unknown_share + 2 * _SHARE_STEP)
            if count and bdtrc(count - 1, table.rows, usual) < _UNLIKELY:
                message = f"{column_label(self.names, index)}: {count:,} of {table.rows:,} rows {_UNKNOWN}"
                warnings.warn(message, stacklevel=4)
        return features

    def features_of(self, read: list[Column]) -> Features:
        """Encode columns that already have the kinds and the order of the fit."""
        return Features(self, [*map(self._values, self.columns, read)], len(read[0].values))

    @staticmethod
    def _values(encoder: ColumnEncoder, column: Column) -> ColumnValues:
        if encoder.kind != CATEGORIES:
            return ColumnValues(_numbers(encoder.kind, column.values))
        if column.kind == EMPTY:
            column = Column(CATEGORIES, np.zeros(len(column.values), np.int32), [None])
        codes = encoder.levels.codes(column.levels)[column.values]
        return ColumnValues([*encoder.target_encodings[codes].T] if encoder.numerics else [], codes)


def _numbers(kind: str, values: FloatArray) -> list[FloatArray]:
    """Return a column's numeric arrays: five for times, none for categories, and otherwise one."""
    if kind in (TIMES, ZONED_TIMES):
        return times.calendar(values)
    return [] if kind in (CATEGORIES, EMPTY) else [values]


def _why_unused(column: Column) -> str:
    if len(np.unique(column.values)) == 1:
        return "it has no values" if column.kind == EMPTY else "it is constant"
    if column.kind == CATEGORIES:
        return "too few of its levels recur in other rows or groups, as with ids and free text"
    return "too few rows or groups differ in it"


def _fit_column(column: Column, numerics: list[NumericEncoder], groups: Ids) -> tuple[ColumnEncoder, Any]:
    """Fit one column's encoder, but for its target encodings. Also return a category's codes."""
    if column.kind == CATEGORIES:
        encoder, codes = _fit_levels(column, groups)
    else:
        zone, codes = column.zone if isinstance(column.zone, str) else None, None
        parts = numerics and times.within_span(*numerics)
        encoder = ColumnEncoder(column.kind, parts, had_gaps=bool(np.isnan(column.values).any()), zone=zone)
    share = unknown_rows(encoder, ColumnValues([column.values], codes)).mean() // _SHARE_STEP * _SHARE_STEP
    return encoder._replace(unknown_share=float(share)), codes


def _fit_levels(column: Column, groups: Ids) -> tuple[ColumnEncoder, NDArray[np.int32] | None]:
    """Keep the levels of a category that recur, and give the commonest ones a one-hot encoding."""
    counts = np.bincount(column.values, minlength=len(column.levels))
    kept = np.flatnonzero(privacy.is_shared(column.values, len(counts), groups))
    salt, hashes = hashing.hashed_levels([column.levels[index] for index in kept.tolist()])
    order = np.lexsort((hashes[0], -counts[kept]))  # the alphabet's order would help to guess them
    indices = np.full(len(counts), len(kept), np.int32)
    indices[kept[order]] = np.arange(len(kept))
    codes, one_hot = indices[column.values], len(kept)
    if np.count_nonzero(counts) > _MAX_ONE_HOT:
        one_hot = min(_MAX_ONE_HOT // 4, int(np.sum(counts[kept] >= _ONE_HOT_ROWS)))
    has_infrequent = bool(privacy.has_several(codes[None] >= one_hot, groups)[0])
    if len(kept) + has_infrequent < 2 or np.mean(codes < len(kept)) < _SHARE_STEP:
        return ColumnEncoder(EMPTY), None
    present = [column.levels[index] for index in np.flatnonzero(counts).tolist()]
    levels, effects = Levels(salt, hashes[:, order]), np.zeros((len(kept) + 1, 0))
    flags = has_infrequent, any(each and text.NUMBER.fullmatch(each) for each in present), None in present
    return ColumnEncoder(CATEGORIES, [], levels, one_hot, effects, *flags), codes


def _add_target_encodings(
    columns: list[ColumnEncoder], values: list[ColumnValues], targets: FloatArray, rows: TableRows, folds: Ids
) -> None:
    """Give each category that has too many levels for one-hot a target and a frequency encoding, in place."""
    chosen = [index for index, each in enumerate(columns) if len(each.levels) > each.one_hot_count]
    if not chosen:
        return
    others: list[Any] = [x for i, (_, x) in enumerate(values) if x is not None and i not in chosen]
    for encoder, own in zip(columns, values, strict=True):
        for (edges, *_), x in zip(encoder.numerics, own.numbers, strict=True):
            others.append(np.searchsorted(edges[:: 1 + len(edges) // _COARSE_BINS], x))
    coded = [(np.asarray(values[i].codes), columns[i].one_hot_count, len(columns[i].levels)) for i in chosen]
    encodings = cross_fit(coded, others, targets, rows.weights, folds)
    for index, (by_level, by_row) in zip(chosen, encodings, strict=True):
        numerics = fit_numerics([*by_row.T], 2, rows.groups)
        columns[index] = columns[index]._replace(numerics=numerics, target_encodings=by_level)
        values[index] = ColumnValues([*by_row.T], values[index].codes)


def _read(encoder: ColumnEncoder, table: Table, index: int | None) -> Column:
    """Read a column to predict, which must be of the kind that it had in the fit."""
    if encoder.kind == EMPTY or index is None:
        return Column(EMPTY, np.empty(table.rows, bool))
    column = table.column(index, encoder.kind, encoder.zone)
    if column.kind == NUMBERS and encoder.takes_numbers:
        column = as_codes(column)
    if column.kind not in (encoder.kind, EMPTY):
        change = f"held {encoder.kind} in fit, but now holds {column.kind}"
        raise ValueError(f"{column_label(table.names, index)} {change}. Give it the type that it had then")
    return column


def unknown_rows(encoder: ColumnEncoder, values: ColumnValues) -> NDArray[np.bool_]:
    """Which rows of a used column have a missing value or an unknown level."""
    if values.codes is None:
        return np.isnan(values.numbers[0])
    return (values.codes == len(encoder.levels)) | (values.codes == encoder.levels.missing_code)
