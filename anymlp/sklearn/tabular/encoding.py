"""From a table to the network's inputs."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import CATEGORIES, EMPTY, TIMES, ZONED_TIMES, Column, Table
from .features import Floats, Numeric, calendar, level_effects

MOST_EFFECTS = 8  # targets, for each category
_MOST_BINS, _MOST_RAMPS = 24, 2048  # in a column, and in all together
_MOST_FLAGS = 64
_NUMBER = re.compile(r"-?[\d.]+|True|False")
_SAMPLE_ROWS = 2**14


class Known(NamedTuple):
    """What the fit has learned of one column."""

    kind: str
    numerics: list[Numeric]
    levels: list[str | None]  # the most frequent first
    flagged: int  # so many of them get an input each
    effects: Floats  # numbers that stand for a level: (levels + 1, numerics)


class Parts(NamedTuple):
    """A column's values, ready for its encoding."""

    numbers: list[Floats]
    codes: NDArray[np.int32] | None = None


class Features:
    """The inputs of some rows. They are made a slice at a time, so `MLP.fit` streams a large table."""

    dtype, chunks, ndim = np.dtype(np.float32), (1,), 2

    def __init__(self, columns: list[Known], parts: list[Parts], rows: int, means: Floats | float) -> None:
        self._pairs, self._means = list(zip(columns, parts, strict=True)), means
        self.shape = (rows, max(1, sum(k.flagged + sum(n.width for n in k.numerics) for k in columns)))

    def __getitem__(self, rows: slice) -> Floats:
        with np.errstate(over="ignore"):
            blocks = [block for block in self._blocks(rows) if block.shape[1]]
        blocks = blocks or [np.zeros((len(range(self.shape[0])[rows]), 1))]
        centred = np.concatenate(blocks, axis=1, dtype=np.float32) - self._means
        return np.where(np.isnan(centred), 0, centred)

    def _blocks(self, rows: slice) -> Iterator[Floats]:
        for known, parts in self._pairs:
            for numeric, values in zip(known.numerics, parts.numbers, strict=True):
                yield numeric.encode(values[rows])
            if parts.codes is not None:
                codes = parts.codes[rows, None]
                flags = codes == np.arange(known.flagged)
                # Where no row of the fit was without a flag, a new level takes each flag's mean.
                is_new = (codes == known.flagged) & (known.flagged == len(known.levels))
                yield np.where(is_new, np.nan, flags) if is_new.any() else flags


class Encoding(NamedTuple):
    names: list[str] | None
    columns: list[Known]
    means: Floats

    @classmethod
    def fit(
        cls, table: Table, read: list[Column], targets: Floats, folds: NDArray[Any]
    ) -> tuple["Encoding", Features]:
        """`read` are the table's columns. `targets` has a column for each number to predict."""
        targets = targets - targets.mean(axis=0)
        bins = int(np.clip(min(_MOST_RAMPS // table.width, table.rows // 8), 2, _MOST_BINS))
        fitted = [_fit_column(column, targets, folds, bins) for column in read]
        columns, parts = [known for known, _ in fitted], [parts for _, parts in fitted]
        sample = Features(columns, parts, table.rows, 0.0)[:: -(-table.rows // _SAMPLE_ROWS)]
        means = sample.mean(axis=0, dtype=np.float64).astype(np.float32)
        return cls(table.names, columns, means), Features(columns, parts, table.rows, means)

    def features(self, table: Table) -> Features:
        places: Any = range(table.width)
        if self.names and table.names:
            if missing := [name for name in self.names if name not in table.names]:
                raise ValueError(f"X lacks the columns {missing}, which it had in fit")
            places = map(table.names.index, self.names)
        parts = [_read(known, table, place) for known, place in zip(self.columns, places, strict=True)]
        return Features(self.columns, parts, table.rows, self.means)


def _numbers(kind: str, values: Floats) -> list[Floats]:
    return calendar(values) if kind in (TIMES, ZONED_TIMES) else [values]


def _fit_column(column: Column, targets: Floats, folds: NDArray[Any], bins: int) -> tuple[Known, Parts]:
    if column.kind != CATEGORIES:
        numbers = [] if column.kind == EMPTY else _numbers(column.kind, column.values)
        return Known(column.kind, [Numeric.fit(n, bins) for n in numbers], [], 0, np.zeros((1, 0))), Parts(
            numbers
        )
    counts = np.bincount(column.values)
    order = np.argsort(-counts, kind="stable")
    codes = np.argsort(order).astype(np.int32)[column.values]
    levels = [column.levels[i] for i in order.tolist()]
    flagged = min(_MOST_FLAGS, int((counts > 2).sum()))
    if len(levels) == flagged:
        return Known(CATEGORIES, [], levels, flagged, np.zeros((len(levels) + 1, 0))), Parts([], codes)
    # The other levels get their effect on the target. A row must not see its own target, so it gets the
    # effect from the other folds. With a flag beside it, that would give away the mean of its own fold.
    crossed = np.empty(targets.shape)
    for fold in np.unique(folds):
        inside = folds == fold
        crossed[inside] = level_effects(codes[~inside], flagged, len(levels), targets[~inside])[codes[inside]]
    numerics = [Numeric.fit(values, 2) for values in crossed.T]
    known = Known(CATEGORIES, numerics, levels, flagged, level_effects(codes, flagged, len(levels), targets))
    return known, Parts([*crossed.T], codes)


def _read(known: Known, table: Table, place: int) -> Parts:
    if known.kind == EMPTY:
        return Parts([])
    column = table.column(place, any(_NUMBER.fullmatch(level or "") for level in known.levels))
    if column.kind not in (known.kind, EMPTY):
        raise ValueError(f"{table.label(place)} held {known.kind} in fit, but now holds {column.kind}")
    if known.kind != CATEGORIES:
        return Parts(_numbers(known.kind, column.values))
    if column.kind == EMPTY:
        column = Column(CATEGORIES, np.zeros(table.rows, np.int32), [None])
    numbers = {level: number for number, level in enumerate(known.levels)}
    codes = np.array([numbers.get(level, len(numbers)) for level in column.levels], np.int32)[column.values]
    return Parts([*known.effects[codes].T], codes)
