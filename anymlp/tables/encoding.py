"""Learns how to encode each column of a table, and makes the networks' inputs."""

import functools
import itertools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..toolkit import LazyMatrix, sample_rows
from . import privacy, text
from .columns import CATEGORIES, EMPTY, NUMBERS, TIMES, ZONED_TIMES, Column, Table, as_codes
from .features import (
    FloatArray,
    NumericEncoder,
    PiecewiseLinear,
    calendar,
    fit_numerics,
    frequency_encode,
    target_encode,
)
from .rows import TableRows

MAX_ENCODED_TARGETS = 8  # the most classes that get a target encoding in one column
_MAX_BINS, _MAX_RAMPS = 48, 512  # for one column, and for all columns together
_MAX_ONE_HOT = 64
_ONE_HOT_ROWS = 16  # a level needs this many rows for a one-hot input, if its column has too many levels
_SAMPLE_ROWS = 2**12
_CACHED_ELEMENTS = 2**18  # inputs are encoded in blocks of this size, which stay in the CPU's cache
_ROW_BLOCK_ELEMENTS = 2**19
_MANY_ROWS, _UNLIKELY = 20, 1e-3  # the warning of an unknown column needs more rows, and a smaller p-value
_WHOLE = re.compile(r"0|-?[1-9]\d{0,14}", re.ASCII)
_NO_ENCODINGS = np.zeros((1, 0))


class ColumnEncoder(NamedTuple):
    """How one column becomes inputs. An unused column has the kind EMPTY."""

    kind: str
    numerics: Sequence[NumericEncoder] = ()
    levels: Sequence[str | None] = ()  # the most frequent first
    one_hot_count: int = 0  # the number of leading levels that get an input each
    target_encodings: FloatArray = (
        _NO_ENCODINGS  # (levels + 1, numerics). The last numeric may be the frequency
    )
    has_infrequent: bool = False  # whether enough rows had no one-hot level to learn from them
    unknown_share: float = 0.0  # the share of the fit's rows with a missing value or a dropped level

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
        inputs[self._one_hot_inputs] = np.where(
            codes < self._limits, codes == self._levels, means[self._one_hot_inputs, None]
        )
        inputs -= means[:, None]
        inputs[np.isnan(inputs)] = 0
        return inputs


def row_blocks(rows: int, inputs: int) -> Iterator[slice]:
    """Cut rows into blocks that take a few MB once they are encoded."""
    step = max(1, _ROW_BLOCK_ELEMENTS // inputs)
    return (slice(start, start + step) for start in range(0, rows, step))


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

    def __init__(
        self,
        names: list[str] | None,
        columns: list[ColumnEncoder],
        means: FloatArray | None,
        is_strict: bool = False,
    ) -> None:
        """`is_strict` says whether a level must be spelled exactly as in the fit."""
        self.names, self.columns, self.is_strict, self.layout = names, columns, is_strict, Layout(columns)
        self.means = np.zeros(self.layout.width, np.float32) if means is None else means
        self._indices = [LevelIndex(each.levels, () if is_strict else _SPELLINGS) for each in columns]

    @classmethod
    def fit(cls, rows: TableRows, targets: FloatArray, folds: NDArray[Any]) -> tuple["Encoding", Features]:
        """Fit the encoders, and encode these rows. `targets`, (rows, count), are for target encoding."""
        weights, count = privacy.capped_weights(rows.weights, len(folds)), len(folds)
        bins = min(_MAX_RAMPS // len(rows.columns), count // 8, _MAX_BINS)
        numbers = [_numbers(column.kind, column.values) for column in rows.columns]
        numerics = iter(fit_numerics([*itertools.chain(*numbers)], max(2, bins), rows.row_ids))
        columns, values = [], []
        for column, own in zip(rows.columns, numbers, strict=True):
            if column.kind == CATEGORIES:
                encoder, column_values = _fit_levels(column, rows.row_ids)
            else:
                share = _coarse_share(np.isnan(column.values))
                encoder = ColumnEncoder(column.kind, [next(numerics) for _ in own], unknown_share=share)
                column_values = ColumnValues(own)
            columns.append(encoder)
            values.append(column_values)
        targets = targets - np.average(targets, axis=0, weights=weights)
        _add_target_encodings(columns, values, targets, weights, folds, rows)
        for index in (index for index, encoder in enumerate(columns) if not encoder.width):
            columns[index], values[index] = ColumnEncoder(EMPTY), ColumnValues([])
        encoding = cls(rows.names, columns, None)
        features = Features(encoding, values, count)
        sample = features[sample_rows(count, _SAMPLE_ROWS)]
        encoding.means[:] = privacy.rounded(sample.mean(axis=0, dtype=np.float64), 1.0)
        return encoding, features

    def features(self, table: Table) -> Features:
        """Encode a table to predict. Warns of a column that is missing or unseen in every row."""
        indices: Sequence[int] = range(table.width)
        if self.names and table.names and self.names != table.names:
            found = {name: index for index, name in enumerate(table.names)}
            if missing := [name for name in self.names if name not in found]:
                raise ValueError(f"X lacks the columns {missing}, which it had in fit")
            indices = [found[name] for name in self.names]
        read = map(_read, self.columns, self._indices, itertools.repeat(table), indices)
        features = self.features_of([*read], table.rows)
        if table.rows <= _MANY_ROWS:
            return features
        unknown = [
            table.label(index)
            for encoder, index, values in zip(self.columns, indices, features.values, strict=True)
            if _is_all_unknown(encoder, values)
        ]
        if unknown:
            warnings.warn(
                f"{' and '.join(unknown)}: all {table.rows:,} rows have a gap there, or a level that the fit "
                "did not see. They are predicted without it",
                stacklevel=4,
            )
        return features

    def features_of(self, read: list[Column], rows: int) -> Features:
        """Encode columns that already have the kinds and the order of the fit."""
        return Features(self, [*map(self._values, self.columns, self._indices, read)], rows)

    @staticmethod
    def _values(encoder: ColumnEncoder, index: "LevelIndex", column: Column) -> ColumnValues:
        if encoder.kind != CATEGORIES:
            return ColumnValues(_numbers(encoder.kind, column.values))
        if column.kind == EMPTY:
            column = Column(CATEGORIES, np.zeros(len(column.values), np.int32), [None])
        codes = index.codes(column.levels)[column.values]
        return ColumnValues([*encoder.target_encodings[codes].T] if encoder.numerics else [], codes)


def _numbers(kind: str, values: FloatArray) -> list[FloatArray]:
    """Return a column's numeric arrays: five for times, none for categories, and otherwise one."""
    return (
        calendar(values) if kind in (TIMES, ZONED_TIMES) else [] if kind in (CATEGORIES, EMPTY) else [values]
    )


def _coarse_share(chosen: NDArray[np.bool_]) -> float:
    """The share of True, rounded down to sixteenths so that it shows no single row."""
    return 16 * np.count_nonzero(chosen) // len(chosen) / 16


def _fit_levels(column: Column, row_ids: privacy.RowIds) -> tuple[ColumnEncoder, ColumnValues]:
    """Choose the levels of a category to keep, and give the commonest ones a one-hot encoding."""
    counts = np.bincount(column.values, minlength=len(column.levels))
    common = np.flatnonzero(row_ids.is_common(column.values, len(counts)))
    order = common[np.argsort(-counts[common], kind="stable")]
    indices = np.full(len(counts), len(order), np.int32)
    indices[order] = np.arange(len(order))
    codes, levels = indices[column.values], [column.levels[i] for i in order.tolist()]
    has_many = np.count_nonzero(counts) > _MAX_ONE_HOT
    one_hot_count = min(_MAX_ONE_HOT, int(np.sum(counts[order] >= _ONE_HOT_ROWS * has_many)))
    has_infrequent = bool(row_ids.has_enough_rows(codes[None] >= one_hot_count)[0])
    if len(levels) + has_infrequent < 2:
        return ColumnEncoder(EMPTY), ColumnValues([])
    encoder = ColumnEncoder(
        CATEGORIES, [], levels, one_hot_count, np.zeros((len(levels) + 1, 0)), has_infrequent
    )
    encoder = encoder._replace(unknown_share=_coarse_share(unknown_rows(encoder, ColumnValues([], codes))))
    return encoder, ColumnValues([], codes)


def _add_target_encodings(
    columns: list[ColumnEncoder],
    values: list[ColumnValues],
    targets: FloatArray,
    weights: FloatArray,
    folds: NDArray[Any],
    table: TableRows,
) -> None:
    """Give each category that has too many levels for one-hot a target and a frequency encoding, in place."""
    chosen = [index for index, each in enumerate(columns) if len(each.levels) > each.one_hot_count]
    if not chosen:
        return
    codes, levels = [np.asarray(values[i].codes) for i in chosen], [len(columns[i].levels) for i in chosen]

    min_rows = {index: _min_training_count(table.columns[index]) for index in chosen}

    def encode_from(rows: Any) -> Iterator[FloatArray]:
        """For each column, a row for each level: its target encodings, and then its frequency."""
        own = [each[rows] for each in codes]
        all_effects = target_encode(own, levels, targets[rows], weights[rows])
        for index, each, effects, frequencies in zip(chosen, own, all_effects, all_frequencies, strict=True):
            # One-hot levels get no effect, since the two together would reveal the mean of a row's fold.
            effects[: columns[index].one_hot_count] = 0
            is_known = np.bincount(each, minlength=len(effects)) >= min_rows[index]
            is_known[: columns[index].one_hot_count] = True
            yield np.c_[effects, frequencies] * is_known[:, None]

    # Cross-fitting: a row must not see its own target, so its encoding comes from the other folds.
    all_frequencies = [*map(frequency_encode, codes, levels)]
    out_of_fold = np.empty((len(chosen), len(targets), targets.shape[1] + 1))
    for is_held_out in (folds == fold for fold in np.unique(folds)):
        for found, own, by_level in zip(out_of_fold, codes, encode_from(~is_held_out), strict=True):
            found[is_held_out] = by_level[own[is_held_out]]
    for index, found, own, by_level in zip(
        chosen, out_of_fold, codes, [*encode_from(slice(None))], strict=True
    ):
        numerics = fit_numerics([*found.T], 2, table.row_ids)
        columns[index] = columns[index]._replace(numerics=numerics, target_encodings=by_level)
        values[index] = ColumnValues([*found.T], own)


def _min_training_count(column: Column) -> int:
    """Return the least count that a level needs in the training folds to get a target encoding.

    Where levels come in all sizes, many reach the minimum only because the held-out row is counted. A new
    row would find such a level unknown, so the held-out row must too.
    """
    sizes = np.bincount(np.bincount(column.values), minlength=privacy.MIN_ROWS + 1)
    return privacy.MIN_ROWS if 3 * sizes[privacy.MIN_ROWS - 1] > sizes[privacy.MIN_ROWS] else 0


def _read(encoder: ColumnEncoder, levels: "LevelIndex", table: Table, index: int) -> Column:
    """Read a column to predict, which must be of the kind that it had in the fit."""
    if encoder.kind == EMPTY:
        return Column(EMPTY, np.zeros(0))
    column = table.column(index, encoder.kind)
    if (encoder.kind, column.kind) == (CATEGORIES, NUMBERS) and levels.are_whole_numbers:
        column = as_codes(column)
    if column.kind not in (encoder.kind, EMPTY):
        raise ValueError(
            f"{table.label(index)} held {encoder.kind} in fit, but now holds {column.kind}. "
            "Give it the type that it had then"
        )
    return column


def _caseless(level: str) -> str:
    return text.normalized(level).casefold()


_SPELLINGS = (text.normalized, _caseless)


class LevelIndex:
    """Finds levels among the fitted ones: exactly, or else under a spelling that leaves just one match."""

    def __init__(self, fitted: Sequence[str | None], spellings: Sequence[Callable[[str], str]]) -> None:
        self._exact, self._spellings = {level: code for code, level in enumerate(fitted)}, spellings

    def codes(self, levels: Iterable[str | None]) -> NDArray[np.int32]:
        """Each level's index among the fitted levels, or their count if it is unknown."""
        exact = self._exact
        return np.array(
            [exact[level] if level in exact else self._by_spelling(level) for level in levels], np.int32
        )

    @functools.cached_property
    def are_whole_numbers(self) -> bool:
        """Whether every level survives being stored as an integer. 02134 does not."""
        return all(level is None or _WHOLE.fullmatch(level) for level in self._exact)

    def _by_spelling(self, level: str | None) -> int:
        for spell, codes in self._spelled:
            if (code := codes.get(level and spell(level))) is not None:
                return code
        return len(self._exact)

    @functools.cached_property
    def _spelled(self) -> list[tuple[Callable[[str], str], dict[str | None, int]]]:
        found = []
        for spell in self._spellings:
            keys = [level and spell(level) for level in self._exact]
            counts = Counter(keys)
            found.append((spell, {key: code for code, key in enumerate(keys) if counts[key] == 1}))
        return found


def unknown_rows(encoder: ColumnEncoder, values: ColumnValues) -> NDArray[np.bool_]:
    """Which rows of a used column have a missing value or an unknown level."""
    if values.codes is None:
        return np.isnan(values.numbers[0])
    return np.array([*(level is None for level in encoder.levels), True])[values.codes]


def _is_all_unknown(encoder: ColumnEncoder, values: ColumnValues) -> bool:
    """Whether all rows are missing or unknown, and the fit's share of such rows makes that unlikely."""
    if encoder.kind == EMPTY:
        return False
    unknown = unknown_rows(encoder, values)
    return bool(unknown.all() and (encoder.unknown_share + 1 / 16) ** len(unknown) < _UNLIKELY)
