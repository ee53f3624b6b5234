"""Keeps single rows' values out of a fitted model: only a shared value is kept exactly."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

POOLED_ROWS = 5  # a saved statistic rests on at least this many rows
_GRID_OFFSET = 0.381966011250105  # in steps: it keeps round numbers off the grid of quantiles
_STEPS = 256  # a statistic is rounded to its scale divided by this


def is_shared(codes: NDArray[Any], count: int, groups: NDArray[np.intp]) -> NDArray[np.bool_]:
    """For each of `count` values, whether several groups have it. `codes` is (rows,) or (columns, rows)."""
    some_holder = np.zeros(count, np.intp)
    some_holder[codes] = groups
    return np.bincount(codes[some_holder[codes] != groups], minlength=count) > 0


def has_several(chosen: NDArray[np.bool_], groups: NDArray[np.intp]) -> NDArray[np.bool_]:
    """For each mask in `chosen`, (masks, rows), whether it selects rows of more than one group."""
    return (chosen & (groups != groups[chosen.argmax(axis=1), None])).any(axis=1)


def quantiles(values: NDArray[Any], bins: int, groups: NDArray[np.intp]) -> tuple[NDArray[Any], NDArray[Any]]:
    """The edges of each column's quantile bins, and its quartiles, none of them a single row's value.

    `values` is (columns, rows). A shared quantile is exact. Any other is rounded to a grid as coarse as the
    gap between its neighbours. The outermost value at each end counts only if it is shared. A column with too
    few values gets NaN.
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
    is_exact = is_shared(codes, len(distinct), groups)

    last_row = np.maximum(np.isfinite(values).sum(axis=1, keepdims=True) - 1, 0)
    first, last = ranked[:, :1], np.take_along_axis(ranked, last_row, axis=1)
    low, high = first + ~is_exact[first], np.maximum(last - ~is_exact[last], 0)
    shares = np.r_[0.25, 0.5, 0.75, np.linspace(0, 1, bins + 1)]
    picked = np.take_along_axis(ranked, np.rint(shares * last_row).astype(np.intp), axis=1)
    # A column with no more distinct values than bins gets an edge at each.
    picked[:, 3:] = np.where(high - low <= bins, low + np.arange(bins + 1), picked[:, 3:])
    picked = np.clip(picked, low, high)
    with np.errstate(all="ignore"):
        gap = distinct[np.clip(picked + 2, low, high)] - distinct[np.clip(picked - 2, low, high)]
        step = 2 ** np.ceil(np.log2(gap))
        cells = distinct[picked] / step - _GRID_OFFSET
        cells = np.select([picked == low, picked == high], [np.floor(cells), np.ceil(cells)], np.rint(cells))
        found = np.where(is_exact[picked], distinct[picked], (cells + _GRID_OFFSET) * step)
    is_kept = has_several(np.isfinite(values), groups)[:, None] & (high > low) & np.isfinite(found)
    found = np.where(is_kept, found, np.nan)
    return found[:, 3:], found[:, :3]


def rounded(value: Any, scale: Any = None) -> Any:
    """Round to about 1/256 of `scale`, by default of the value itself. More digits could reveal a row."""
    step = np.ldexp(1 / _STEPS, np.frexp(value if scale is None else scale)[1] - 1)
    return np.rint(value / step) * step


def capped_weights(weights: NDArray[Any]) -> NDArray[Any]:
    """Cap the few largest weights, so that no row dominates a statistic. Their mean is 1."""
    weights = np.minimum(weights, np.sort(weights)[-min(POOLED_ROWS, len(weights))])
    return weights / weights.mean()
