"""The encodings of one column: piecewise-linear for numbers, calendar parts for times, target encoding."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import privacy
from .privacy import RowIds

FloatArray = NDArray[Any]
_PRIOR_ROWS = 5.0  # a level's mean is shrunk as if it had this many more rows at the overall mean
_BACKFITTING_ROUNDS = 3
_CLIP_LIMIT = 3.0  # scaled numbers are softly clipped to plus or minus this
_DAY = 86400.0
_BLOCK_ELEMENTS = 2**20
CALENDAR_PARTS = 5


class NumericEncoder(NamedTuple):
    """The piecewise-linear encoding of one number (Gorishniy et al. 2022).

    Its inputs are a ramp from 0 to 1 across each quantile bin, the number itself after robust scaling and
    soft clipping, and a missing-value indicator.
    """

    edges: FloatArray
    centre: float
    spread: float
    has_missing: bool

    @property
    def width(self) -> int:
        ramps = max(0, len(self.edges) - 1)
        return ramps + (ramps > 1) + self.has_missing


def fit_numerics(columns: Sequence[FloatArray], bins: int, row_ids: RowIds) -> list[NumericEncoder]:
    """Fit an encoder to each column of numbers, many columns at a time."""
    found: list[NumericEncoder] = []
    step = max(1, _BLOCK_ELEMENTS // len(row_ids.duplicates))
    for start in range(0, len(columns), step):
        values = np.array(columns[start : start + step])
        edges, quartiles = privacy.quantiles(values, bins, row_ids)
        edges.sort(axis=1)
        is_edge = ~np.isnan(edges)
        is_edge[:, 1:] &= edges[:, 1:] != edges[:, :-1]
        low, centres, high = np.nan_to_num(quartiles.T)
        with np.errstate(over="ignore"):
            spreads = np.where(high > low, high - low, edges[:, -1] / 2 - edges[:, 0] / 2)
        spreads = np.where(spreads > 0, np.nan_to_num(spreads), 1.0)
        has_missing = row_ids.has_enough_rows(np.isnan(values)) & row_ids.has_enough_rows(~np.isnan(values))
        kept = (each[chosen] for each, chosen in zip(edges, is_edge, strict=True))
        found += map(NumericEncoder, kept, centres.tolist(), spreads.tolist(), has_missing.tolist())
    return found


class PiecewiseLinear:
    """Applies many `NumericEncoder`s at once. `starts` has the index of the first input of each."""

    def __init__(self, numerics: Sequence[NumericEncoder], starts: Sequence[int]) -> None:
        edges, first = np.concatenate([[], *(n.edges for n in numerics)]), np.array(starts, np.intp)
        counts = np.array([len(n.edges) for n in numerics], np.intp)
        self.centres, self._spreads = np.array([[n.centre, n.spread] for n in numerics]).reshape(-1, 2).T
        ramps, numeric_of = np.maximum(counts - 1, 0), np.repeat(np.arange(len(counts)), counts)
        lower = np.flatnonzero(numeric_of[:-1] == numeric_of[1:])  # the edges at which a ramp starts
        self._ramped, self._lows, self._highs = numeric_of[lower], edges[lower, None], edges[lower + 1, None]
        self.ramp_inputs = (first - (np.cumsum(counts) - counts))[self._ramped] + lower
        self._clipped, self._with_missing = (
            np.flatnonzero(ramps > 1),
            np.flatnonzero([n.has_missing for n in numerics]),
        )
        self._clipped_inputs = (first + ramps)[self._clipped]
        self._missing_inputs = (first + ramps + (ramps > 1))[self._with_missing]

    def write(self, numbers: FloatArray, inputs: FloatArray) -> None:
        """Fill in `inputs`, (inputs, rows), for `numbers`, (numerics, rows)."""
        is_missing, centres = np.isnan(numbers), self.centres[:, None]
        x = np.where(is_missing, centres, numbers)
        with np.errstate(over="ignore", invalid="ignore"):
            ramps = (x[self._ramped] - self._lows) / (self._highs - self._lows)
            scaled = (x - centres)[self._clipped] / self._spreads[self._clipped, None]
        inputs[self.ramp_inputs] = np.clip(ramps, 0, 1, out=ramps)
        inputs[self._clipped_inputs] = _CLIP_LIMIT * np.sin(np.arctan(scaled / _CLIP_LIMIT))
        inputs[self._missing_inputs] = is_missing[self._with_missing]


def encode(numeric: NumericEncoder, values: FloatArray) -> FloatArray:
    """Encode one column of numbers as inputs of the shape (rows, width)."""
    inputs = np.empty((numeric.width, len(values)), np.float32)
    PiecewiseLinear([numeric], [0]).write(values[None], inputs)
    return inputs.T


def calendar(seconds: FloatArray) -> list[FloatArray]:
    """Split times into the time itself, time of day, weekday, day of the month and day of the year."""
    days = np.floor(np.nan_to_num(seconds) / _DAY).astype("M8[D]")
    days_elapsed = [(days - days.astype(f"M8[{unit}]")).astype(float) + 0 * seconds for unit in "MY"]
    return [seconds, seconds % _DAY, (seconds // _DAY + 3) % 7, *days_elapsed]


def target_encode(
    columns: Sequence[NDArray[Any]], levels: Sequence[int], targets: FloatArray, weights: FloatArray
) -> list[FloatArray]:
    """Smoothed target encoding (Micci-Barreca 2001): each level's mean target, shrunk towards 0.

    `columns` have the codes, and `levels` the counts of levels. They are fitted jointly, by backfitting, so
    a film's encoding is corrected for the people who rated it. `targets`, (rows, count), are centred. Each
    result is (levels + 1, count), with a last row of zeros for unknown levels.
    """
    # No row counts for more than an average one, or a level's encoding could be that row's target.
    weights, residuals = np.minimum(weights, 1.0), targets.T.copy()
    counts = [np.bincount(codes, weights, n + 1) for codes, n in zip(columns, levels, strict=True)]
    effects = [np.zeros((len(residuals), n + 1)) for n in levels]
    for _ in range(_BACKFITTING_ROUNDS if len(columns) > 1 else 1):
        for codes, count, effect in zip(columns, counts, effects, strict=True):
            for own, residual in zip(effect, residuals, strict=True):
                change = (np.bincount(codes, weights * residual, len(own)) - _PRIOR_ROWS * own) / (
                    count + _PRIOR_ROWS
                )
                own += change
                residual -= change[codes]
    for effect in effects:
        effect[:, -1] = 0
    return [privacy.rounded(effect.T, 2.0) for effect in effects]


def frequency_encode(codes: NDArray[Any], levels: int) -> FloatArray:
    """Return log2 of each level's row count, rounded to halves, followed by 0 for unknown levels."""
    return np.r_[np.rint(2 * np.log2(np.bincount(codes, minlength=levels + 1)[:levels])) / 2, 0.0]
