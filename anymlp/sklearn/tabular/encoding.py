"""From a table to the network's inputs."""

import itertools
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import privacy, text
from .columns import CATEGORIES, EMPTY, TIMES, ZONED_TIMES, Column, Table
from .features import Encoder, Floats, Numeric, calendar, fit_numerics, level_effects
from .rows import Rows

MAX_EFFECTS = 8  # targets, for each category
_MAX_BINS, _MAX_RAMPS = 24, 2048  # in a column, and in all together
_MAX_FLAGS = 64
_SAMPLE_ROWS = 2**14
_BLOCK_ELEMENTS = 2**18  # of the inputs that are made at a time: they stay in the cache
_MANY_ROWS, _UNLIKELY = 20, 1e-3  # a warning needs more rows, and a smaller chance that they are as usual
_NO_EFFECTS = np.zeros((1, 0))


class Known(NamedTuple):
    """What the fit has learned of one column. An unused one has the kind EMPTY."""

    kind: str
    numerics: Sequence[Numeric] = ()
    levels: Sequence[str | None] = ()  # the most frequent first
    flagged: int = 0  # so many of them get an input each
    effects: Floats = _NO_EFFECTS  # numbers that stand for a level: (levels + 1, numerics)
    has_others: bool = False  # whether rows without a flag showed what to make of a new level
    blank_share: float = 0.0  # of the rows that had a gap, or a level that is not kept

    @property
    def width(self) -> int:
        return self.flagged + sum(numeric.width for numeric in self.numerics)


class Parts(NamedTuple):
    """A column's values, ready for its encoding."""

    numbers: list[Floats]
    codes: NDArray[np.int32] | None = None


class Features:
    """The inputs of some rows. They are made a slice at a time, so `MLP.fit` streams a large table."""

    dtype, chunks, ndim = np.dtype(np.float32), (1,), 2

    def __init__(self, columns: list[Known], parts: list[Parts], rows: int) -> None:
        self.columns, self.parts = columns, parts
        self.numerics = [numeric for known in columns for numeric in known.numerics]
        self.numbers = np.array([each for part in parts for each in part.numbers]).reshape(-1, rows)
        self.starts: list[int] = []  # the first input of each of the `numerics`
        self.ends: list[int] = []  # past the last input of each column
        place = 0
        for known in columns:
            for numeric in known.numerics:
                self.starts.append(place)
                place += numeric.width
            place += known.flagged
            self.ends.append(place)
        self.encoder = Encoder(self.numerics, self.starts)
        self._flagged = [each for each in zip(columns, parts, self.ends, strict=True) if each[0].flagged]
        self.shape = (rows, max(1, place))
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
        inputs = np.zeros((self.shape[1], count), np.float32)
        self.encoder.write(self.numbers[:, rows], inputs)
        for known, parts, end in self._flagged:
            codes, flags = np.asarray(parts.codes)[rows], inputs[end - known.flagged : end]
            flags[:] = codes == np.arange(known.flagged)[:, None]
            if not known.has_others:
                flags[:, codes >= known.flagged] = np.nan  # it will take each flag's mean
        return inputs


class Encoding(NamedTuple):
    names: list[str] | None
    columns: list[Known]
    means: Floats
    is_strict: bool = False  # whether a level must be spelled exactly as in the fit

    @classmethod
    def fit(cls, rows: Rows, targets: Floats, folds: NDArray[Any]) -> tuple["Encoding", Features]:
        """`targets` has a column for each number to predict."""
        weights, count = privacy.bounded(rows.weights, len(folds)), len(folds)
        targets = targets - np.average(targets, axis=0, weights=weights)
        bins = int(np.clip(min(_MAX_RAMPS // len(rows.columns), count // 8), 2, _MAX_BINS))
        numbers = [_numbers(column.kind, column.values) for column in rows.columns]
        numerics = iter(fit_numerics([*itertools.chain(*numbers)], bins, rows.owners))
        columns, parts = [], []
        for column, own in zip(rows.columns, numbers, strict=True):
            if column.kind == CATEGORIES:
                known, part = _fit_levels(column, targets, weights, folds, rows.owners)
            else:
                share = _coarse_share(np.isnan(column.values))
                known, part = Known(column.kind, [next(numerics) for _ in own], blank_share=share), Parts(own)
            is_used = known.width > 0
            columns.append(known if is_used else Known(EMPTY))
            parts.append(part if is_used else Parts([]))
        features = Features(columns, parts, count)
        sample = features[:: -(-count // _SAMPLE_ROWS)]
        features.means = privacy.rounded(sample.mean(axis=0, dtype=np.float64), 1.0).astype(np.float32)
        return cls(rows.names, columns, features.means), features

    def features(self, table: Table) -> Features:
        """The inputs for a table to predict. Warns of columns that tell the model nothing in any row."""
        places: Sequence[int] = range(table.width)
        if self.names and table.names:
            found = {name: place for place, name in enumerate(table.names)}
            if missing := [name for name in self.names if name not in found]:
                raise ValueError(f"X lacks the columns {missing}, which it had in fit")
            places = [found[name] for name in self.names]
        pairs = list(zip(self.columns, places, strict=True))
        features = self.features_of([_read(known, table, place) for known, place in pairs], table.rows)
        blank = [
            table.label(place)
            for (known, place), parts in zip(pairs, features.parts, strict=True)
            if table.rows > _MANY_ROWS and _is_blank(known, parts)
        ]
        if blank:
            warnings.warn(
                f"{' and '.join(blank)}: all {table.rows:,} rows have a gap there, or a level that the fit "
                "did not see. They are predicted without it",
                stacklevel=4,
            )
        return features

    def features_of(self, read: list[Column], rows: int) -> Features:
        """The inputs for columns that have the kinds and the order of the fit."""
        parts = [self._parts(known, column) for known, column in zip(self.columns, read, strict=True)]
        features = Features(self.columns, parts, rows)
        features.means = self.means
        return features

    def _parts(self, known: Known, column: Column) -> Parts:
        if known.kind != CATEGORIES:
            return Parts(_numbers(known.kind, column.values))
        if column.kind == EMPTY:
            column = Column(CATEGORIES, np.zeros(len(column.values), np.int32), [None])
        codes = _match(column.levels, known.levels, () if self.is_strict else _SPELLINGS)[column.values]
        return Parts([*known.effects[codes].T], codes)


def _numbers(kind: str, values: Floats) -> list[Floats]:
    return (
        calendar(values) if kind in (TIMES, ZONED_TIMES) else [] if kind in (CATEGORIES, EMPTY) else [values]
    )


def _coarse_share(chosen: NDArray[np.bool_]) -> float:
    return 16 * np.count_nonzero(chosen) // len(chosen) / 16


def _fit_levels(
    column: Column, targets: Floats, weights: Floats, folds: NDArray[Any], owners: privacy.Owners
) -> tuple[Known, Parts]:
    counts = np.bincount(column.values, minlength=len(column.levels))
    common = np.flatnonzero(owners.share(column.values, len(counts)))
    order = common[np.argsort(-counts[common], kind="stable")]
    places = np.full(len(counts), len(order), np.int32)
    places[order] = np.arange(len(order))
    codes, levels = places[column.values], [column.levels[i] for i in order.tolist()]
    flagged = min(_MAX_FLAGS, len(levels))
    has_others = bool(owners.share_any(codes[None] >= flagged)[0])
    if len(levels) + has_others < 2:
        return Known(EMPTY), Parts([])
    known = Known(CATEGORIES, [], levels, flagged, np.zeros((len(levels) + 1, 0)), has_others)
    known = known._replace(blank_share=_coarse_share(blank_rows(known, Parts([], codes))))
    if len(levels) == flagged:
        return known, Parts([], codes)

    def effects(chosen: Any) -> Floats:
        return level_effects(codes[chosen], flagged, len(levels), targets[chosen], weights[chosen])

    # The other levels get their effect on the target. A row must not see its own target, so it gets the
    # effect from the other folds. With a flag beside it, that would give away the mean of its own fold.
    crossed = np.empty(targets.shape)
    for fold in np.unique(folds):
        crossed[folds == fold] = effects(folds != fold)[codes[folds == fold]]
    numerics = fit_numerics([*crossed.T], 2, owners)
    return known._replace(numerics=numerics, effects=effects(slice(None))), Parts([*crossed.T], codes)


def _read(known: Known, table: Table, place: int) -> Column:
    if known.kind == EMPTY:
        return Column(EMPTY, np.zeros(0))
    column = table.column(place, known.kind)
    if column.kind not in (known.kind, EMPTY):
        raise ValueError(
            f"{table.label(place)} held {known.kind} in fit, but now holds {column.kind}. "
            "Give it the type that it had then"
        )
    return column


_SPELLINGS = (text.spaced, lambda level: text.spaced(level).casefold())


def _match(
    levels: Sequence[str | None], known: Sequence[str | None], spellings: Sequence[Callable[[str], str]]
) -> NDArray[np.int32]:
    """Each level's place among the known ones, or past them. A looser spelling must fit just one."""
    places = {level: place for place, level in enumerate(known)}
    found = np.array([places.get(level, len(known)) for level in levels], np.int32)
    for spell in spellings:
        if new := np.flatnonzero(found == len(known)).tolist():
            keys = [level and spell(level) for level in known]
            counts = Counter(keys)
            places = {key: place for place, key in enumerate(keys) if counts[key] == 1}
            found[new] = [places.get((level := levels[i]) and spell(level), len(known)) for i in new]
    return found


def blank_rows(known: Known, parts: Parts) -> NDArray[np.bool_]:
    """The rows of a used column that have a gap or an unknown level."""
    if parts.codes is None:
        return np.isnan(parts.numbers[0])
    return np.array([*(level is None for level in known.levels), True])[parts.codes]


def _is_blank(known: Known, parts: Parts) -> bool:
    if known.kind == EMPTY:
        return False
    blank = blank_rows(known, parts)
    return bool(blank.all() and (known.blank_share + 1 / 16) ** len(blank) < _UNLIKELY)
