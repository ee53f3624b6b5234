"""Learns how to encode each column of a table, and makes the networks' inputs."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.inputs import LazyMatrix
from . import privacy, text
from .columns import CATEGORIES, EMPTY, TIMES, ZONED_TIMES, Column, Table
from .features import Floats, NumericEncoder, PiecewiseLinear, calendar, fit_numerics, target_encode
from .rows import Rows

MAX_ENCODED_TARGETS = 8  # for the target encoding of one column
_MAX_BINS, _MAX_RAMPS = 24, 2048  # in a column, and in all together
_MAX_ONE_HOT = 64
_SAMPLE_ROWS = 2**14
_BLOCK_ELEMENTS = 2**18  # of the inputs that are made at a time: they stay in the cache
_MANY_ROWS, _UNLIKELY = 20, 1e-3  # a warning needs more rows than this, and a smaller p-value
_NO_ENCODINGS = np.zeros((1, 0))


class ColumnEncoder(NamedTuple):
    """How one column becomes inputs. An unused column has the kind EMPTY."""

    kind: str
    numerics: Sequence[NumericEncoder] = ()
    levels: Sequence[str | None] = ()  # the most frequent first
    one_hot_count: int = 0  # so many of the first levels get an input each
    target_encodings: Floats = _NO_ENCODINGS  # (levels + 1, numerics)
    has_infrequent: bool = False  # whether enough rows had no one-hot level to learn from them
    unknown_share: float = 0.0  # of the fit's rows that were missing, or had a level that is not kept

    @property
    def width(self) -> int:
        """The number of inputs that the column makes."""
        return self.one_hot_count + sum(numeric.width for numeric in self.numerics)


class ColumnValues(NamedTuple):
    """One column, ready to encode: the numbers for each `NumericEncoder`, and a category's codes."""

    numbers: list[Floats]
    codes: NDArray[np.int32] | None = None


class Features(LazyMatrix):
    """The encoded inputs, (rows, inputs), as a lazy array that makes a slice of rows when it is read."""

    dtype, ndim = np.dtype(np.float32), 2

    def __init__(self, columns: list[ColumnEncoder], values: list[ColumnValues], rows: int) -> None:
        self.columns, self.values = columns, values
        self.numerics = [numeric for encoder in columns for numeric in encoder.numerics]
        self.numbers = np.array([each for column in values for each in column.numbers]).reshape(-1, rows)
        self.starts: list[int] = []  # the first input of each of the `numerics`
        self.ends: list[int] = []  # past the last input of each column
        index = 0
        for encoder in columns:
            for numeric in encoder.numerics:
                self.starts.append(index)
                index += numeric.width
            index += encoder.one_hot_count
            self.ends.append(index)
        self.piecewise_linear = PiecewiseLinear(self.numerics, self.starts)
        self._one_hot_columns = [
            each for each in zip(columns, values, self.ends, strict=True) if each[0].one_hot_count
        ]
        self.shape = (rows, max(1, index))
        self.means = np.zeros(self.shape[1], np.float32)

    def __getitem__(self, rows: slice) -> Floats:
        chosen = range(self.shape[0])[rows]
        found, step = (
            np.empty((len(chosen), self.shape[1]), np.float32),
            max(16, _BLOCK_ELEMENTS // self.shape[1]),
        )
        for start in range(0, len(chosen), step):
            part = chosen[start : start + step]
            found[start : start + step] = self._block(slice(part.start, part.stop, part.step), len(part)).T
        found -= self.means
        found[np.isnan(found)] = 0
        return found

    def _block(self, rows: slice, count: int) -> Floats:
        """The uncentred inputs of some rows, transposed: (inputs, rows)."""
        inputs = np.zeros((self.shape[1], count), np.float32)
        self.piecewise_linear.write(self.numbers[:, rows], inputs)
        for encoder, values, end in self._one_hot_columns:
            codes, one_hot = np.asarray(values.codes)[rows], inputs[end - encoder.one_hot_count : end]
            one_hot[:] = codes == np.arange(encoder.one_hot_count)[:, None]
            if not encoder.has_infrequent:
                one_hot[:, codes >= encoder.one_hot_count] = np.nan  # becomes each input's mean
        return inputs


class Encoding(NamedTuple):
    """The fitted preprocessing of a whole table: an encoder for each column, and the inputs' means."""

    names: list[str] | None
    columns: list[ColumnEncoder]
    means: Floats
    is_strict: bool = False  # whether a level must be spelled exactly as in the fit

    @classmethod
    def fit(cls, rows: Rows, targets: Floats, folds: NDArray[Any]) -> tuple["Encoding", Features]:
        """Fit the encoders, and encode these rows. `targets`, (rows, count), are for target encoding."""
        weights, count = privacy.capped_weights(rows.weights, len(folds)), len(folds)
        targets = targets - np.average(targets, axis=0, weights=weights)
        bins = int(np.clip(min(_MAX_RAMPS // len(rows.columns), count // 8), 2, _MAX_BINS))
        numbers = [_numbers(column.kind, column.values) for column in rows.columns]
        numerics = iter(fit_numerics([*itertools.chain(*numbers)], bins, rows.row_ids))
        columns, values = [], []
        for column, own in zip(rows.columns, numbers, strict=True):
            if column.kind == CATEGORIES:
                encoder, column_values = _fit_levels(column, targets, weights, folds, rows.row_ids)
            else:
                share = _coarse_share(np.isnan(column.values))
                encoder = ColumnEncoder(column.kind, [next(numerics) for _ in own], unknown_share=share)
                column_values = ColumnValues(own)
            is_used = encoder.width > 0
            columns.append(encoder if is_used else ColumnEncoder(EMPTY))
            values.append(column_values if is_used else ColumnValues([]))
        features = Features(columns, values, count)
        sample = features[:: -(-count // _SAMPLE_ROWS)]
        features.means = privacy.rounded(sample.mean(axis=0, dtype=np.float64), 1.0).astype(np.float32)
        return cls(rows.names, columns, features.means), features

    def features(self, table: Table) -> Features:
        """Encode a table to predict. Warns of a column that is missing or unseen in every row."""
        indices: Sequence[int] = range(table.width)
        if self.names and table.names:
            found = {name: index for index, name in enumerate(table.names)}
            if missing := [name for name in self.names if name not in found]:
                raise ValueError(f"X lacks the columns {missing}, which it had in fit")
            indices = [found[name] for name in self.names]
        pairs = list(zip(self.columns, indices, strict=True))
        features = self.features_of([_read(encoder, table, index) for encoder, index in pairs], table.rows)
        unknown = [
            table.label(index)
            for (encoder, index), values in zip(pairs, features.values, strict=True)
            if table.rows > _MANY_ROWS and _is_all_unknown(encoder, values)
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
        values = [self._values(encoder, column) for encoder, column in zip(self.columns, read, strict=True)]
        features = Features(self.columns, values, rows)
        features.means = self.means
        return features

    def _values(self, encoder: ColumnEncoder, column: Column) -> ColumnValues:
        if encoder.kind != CATEGORIES:
            return ColumnValues(_numbers(encoder.kind, column.values))
        if column.kind == EMPTY:
            column = Column(CATEGORIES, np.zeros(len(column.values), np.int32), [None])
        codes = _match(column.levels, encoder.levels, () if self.is_strict else _SPELLINGS)[column.values]
        return ColumnValues([*encoder.target_encodings[codes].T], codes)


def _numbers(kind: str, values: Floats) -> list[Floats]:
    """The arrays of numbers that stand for a column: five for times, none for categories, else one."""
    return (
        calendar(values) if kind in (TIMES, ZONED_TIMES) else [] if kind in (CATEGORIES, EMPTY) else [values]
    )


def _coarse_share(chosen: NDArray[np.bool_]) -> float:
    """The share of True, rounded down to sixteenths so that it shows no single row."""
    return 16 * np.count_nonzero(chosen) // len(chosen) / 16


def _fit_levels(
    column: Column, targets: Floats, weights: Floats, folds: NDArray[Any], row_ids: privacy.RowIds
) -> tuple[ColumnEncoder, ColumnValues]:
    """Encode a category: one-hot for its commonest levels, and by target encoding for the rest."""
    counts = np.bincount(column.values, minlength=len(column.levels))
    common = np.flatnonzero(row_ids.is_common(column.values, len(counts)))
    order = common[np.argsort(-counts[common], kind="stable")]
    indices = np.full(len(counts), len(order), np.int32)
    indices[order] = np.arange(len(order))
    codes, levels = indices[column.values], [column.levels[i] for i in order.tolist()]
    one_hot_count = min(_MAX_ONE_HOT, len(levels))
    has_infrequent = bool(row_ids.has_enough_rows(codes[None] >= one_hot_count)[0])
    if len(levels) + has_infrequent < 2:
        return ColumnEncoder(EMPTY), ColumnValues([])
    encoder = ColumnEncoder(
        CATEGORIES, [], levels, one_hot_count, np.zeros((len(levels) + 1, 0)), has_infrequent
    )
    encoder = encoder._replace(unknown_share=_coarse_share(unknown_rows(encoder, ColumnValues([], codes))))
    if len(levels) == one_hot_count:
        return encoder, ColumnValues([], codes)

    def encode_from(chosen: Any) -> Floats:
        return target_encode(codes[chosen], one_hot_count, len(levels), targets[chosen], weights[chosen])

    # Cross-fitting: a row must not see its own target, so its encoding comes from the other folds.
    # One-hot levels get none, since the two together would give away the mean of the row's own fold.
    out_of_fold = np.empty(targets.shape)
    for fold in np.unique(folds):
        out_of_fold[folds == fold] = encode_from(folds != fold)[codes[folds == fold]]
    numerics = fit_numerics([*out_of_fold.T], 2, row_ids)
    encoder = encoder._replace(numerics=numerics, target_encodings=encode_from(slice(None)))
    return encoder, ColumnValues([*out_of_fold.T], codes)


def _read(encoder: ColumnEncoder, table: Table, index: int) -> Column:
    """Read a column to predict, which must be of the kind that it had in the fit."""
    if encoder.kind == EMPTY:
        return Column(EMPTY, np.zeros(0))
    column = table.column(index, encoder.kind)
    if column.kind not in (encoder.kind, EMPTY):
        raise ValueError(
            f"{table.label(index)} held {encoder.kind} in fit, but now holds {column.kind}. "
            "Give it the type that it had then"
        )
    return column


_SPELLINGS = (text.normalized, lambda level: text.normalized(level).casefold())


def _match(
    levels: Sequence[str | None], fitted: Sequence[str | None], spellings: Sequence[Callable[[str], str]]
) -> NDArray[np.int32]:
    """Each level's index among the `fitted` levels, or their count if it is unknown.

    A level without an exact match is tried under each of the `spellings`, and must then match just one.
    """
    indices = {level: index for index, level in enumerate(fitted)}
    found = np.array([indices.get(level, len(fitted)) for level in levels], np.int32)
    for spell in spellings:
        if new := np.flatnonzero(found == len(fitted)).tolist():
            keys = [level and spell(level) for level in fitted]
            counts = Counter(keys)
            indices = {key: index for index, key in enumerate(keys) if counts[key] == 1}
            found[new] = [indices.get((level := levels[i]) and spell(level), len(fitted)) for i in new]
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
