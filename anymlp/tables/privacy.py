"""Keeps single rows' values out of a fitted model, by a minimum count as in k-anonymity, and by rounding."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_ROWS = 5  # a model keeps a level or a number only if this many rows share it
_GRID_OFFSET = 0.381966011250105  # in steps: it keeps round numbers off the grid of quantiles
_STEPS = 256  # a statistic is rounded to its scale divided by this


class RowIds(NamedTuple):
    """Which rows are duplicates, and which are of one entity. Neither kind of repeat makes a value common."""

    duplicates: NDArray[np.intp]  # a number from 0 for each row, which only its duplicates share
    entities: NDArray[np.intp]  # likewise, for the rows of one entity

    def is_common(self, codes: NDArray[Any], count: int) -> NDArray[np.bool_]:
        """For each of `count` values, whether enough independent rows hold it.

        `codes` is (rows,) or (columns, rows).
        """

        def holders(ids: NDArray[np.intp]) -> NDArray[Any]:
            """Count the distinct ids among the rows of each value."""
            total = int(ids.max()) + 1
            held = codes if total == len(ids) else np.unique(codes * np.int64(total) + ids) // total
            return np.bincount(held.ravel(), minlength=count)

        # With a few large entities, such as hospitals, requiring five of them would drop most values.
        min_entities = np.clip((self.entities.max() + 1) // 4, 2, MIN_ROWS)
        return (holders(self.duplicates) >= MIN_ROWS) & (holders(self.entities) >= min_entities)

    def has_enough_rows(self, chosen: NDArray[np.bool_]) -> NDArray[np.bool_]:
        """For each mask in `chosen`, (masks, rows), whether it selects enough independent rows."""
        codes = 2 * np.arange(len(chosen))[:, None] + chosen
        return self.is_common(codes, 2 * len(chosen))[1::2]


def quantiles(values: NDArray[Any], bins: int, row_ids: RowIds) -> tuple[NDArray[Any], NDArray[Any]]:
    """The edges of each column's quantile bins, and its quartiles, none of them a single row's value.

    `values` is (columns, rows). A quantile that enough rows share is exact. Any other is rounded to a grid as
    coarse as the five values around it. The two outermost values at each end count only if they are common. A
    column with too few values gets NaN.
    """
    # All columns at once: their distinct values follow one another in `distinct`.
    values = np.where(np.isfinite(values), values, np.inf)
    order = np.argsort(values, axis=1)
    ordered = np.take_along_axis(values, order, axis=1)
    is_first = np.ones(values.shape, bool)
    is_first[:, 1:] = ordered[:, 1:] != ordered[:, :-1]
    ranked, codes = np.cumsum(is_first).reshape(values.shape) - 1, np.empty(values.shape, np.intp)
    np.put_along_axis(codes, order, ranked, axis=1)
    distinct = ordered[is_first]
    is_common = row_ids.is_common(codes, len(distinct)) & np.isfinite(distinct)

    last_row = np.maximum(np.isfinite(values).sum(axis=1, keepdims=True) - 1, 0)
    first, last = ranked[:, :1], np.take_along_axis(ranked, last_row, axis=1)
    indices = np.arange(len(distinct))
    first_common = np.minimum.reduceat(np.where(is_common, indices, len(indices)), first[:, 0])[:, None]
    last_common = np.maximum.reduceat(np.where(is_common, indices, -1), first[:, 0])[:, None]
    margin = np.where(last_common < 0, np.clip((last - first + 1 - MIN_ROWS) // 3, 0, 2), 2)
    low, high = np.minimum(first + margin, first_common), np.maximum(last - margin, last_common)

    shares = np.r_[0.25, 0.5, 0.75, np.linspace(0, 1, bins + 1)]
    picked = np.take_along_axis(ranked, np.rint(shares * last_row).astype(np.intp), axis=1)
    # A column with no more distinct values than bins gets an edge at each.
    picked[:, 3:] = np.where(high - low <= bins, low + np.arange(bins + 1), picked[:, 3:])
    picked = np.clip(picked, low, high)
    start = np.clip(picked - MIN_ROWS // 2, low, np.maximum(low, high - MIN_ROWS + 1))
    with np.errstate(all="ignore"):
        width = distinct[np.minimum(start + MIN_ROWS - 1, high)] - distinct[start]
        step = 2 ** np.ceil(np.log2(width))
        cells = distinct[picked] / step - _GRID_OFFSET
        cells = np.where(
            picked == low, np.floor(cells), np.where(picked == high, np.ceil(cells), np.rint(cells))
        )
        found = np.where(is_common[picked], distinct[picked], (cells + _GRID_OFFSET) * step)
    is_kept = row_ids.has_enough_rows(np.isfinite(values))[:, None] & (high > low) & np.isfinite(found)
    found = np.where(is_kept, found, np.nan)
    return found[:, 3:], found[:, :3]


def rounded(value: Any, scale: Any = None) -> Any:
    """Round to about 1/256 of `scale`, by default of the value itself. More digits could reveal a row."""
    step = np.ldexp(1 / _STEPS, np.frexp(value if scale is None else scale)[1] - 1)
    return np.rint(value / step) * step


def capped_weights(weights: NDArray[Any] | None, rows: int) -> NDArray[Any]:
    """Cap the weights at the fifth largest, so that no few rows dominate a statistic. Their mean is 1."""
    if weights is None:
        return np.ones(rows)
    weights = np.minimum(weights, np.sort(weights)[-min(MIN_ROWS, rows)])
    return weights / weights.mean()
