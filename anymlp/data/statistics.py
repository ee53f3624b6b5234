"""Summarises each column in one pass, and makes a scale of the summary."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..backends import Array, Backend
from ..formulas.scaling import Scale
from .source import Source

Floats = NDArray[np.float64]

# A column is constant if it varies by less than this share of its mean: the rest is rounding noise.
_FLOAT64_DEVIATION, _FLOAT32_RANGE = 1e-11, 5e-7
# In a column that is nearly always the same, the few other values lie very many deviations out. No value
# may end up further than this from 0.
_FURTHEST_INPUT = 16.0


class Summary(NamedTuple):
    """Weighted statistics in float64. All but the total weight are rows with an entry for each column."""

    weight: Floats
    mean: Floats
    deviation: Floats
    low: Floats
    high: Floats


def merge(summaries: Iterable[Summary | None]) -> Summary | None:
    """The summary of all their rows together."""
    total = None
    for summary in filter(None, summaries):
        total = _merge_two(total, summary) if total else summary
    return total


def _merge_two(a: Summary, b: Summary) -> Summary:
    weight, gap = a.weight + b.weight, b.mean - a.mean
    first, second = np.sqrt(a.weight / weight), np.sqrt(b.weight / weight)
    deviation = np.hypot(np.hypot(first * a.deviation, second * b.deviation), first * second * gap)
    mean = a.mean + b.weight / weight * gap
    return Summary(np.asarray(weight), mean, deviation, np.minimum(a.low, b.low), np.maximum(a.high, b.high))


def summarise(source: Source, weights_at: Callable[[slice], Floats] | None = None) -> Summary | None:
    """A row of weight 0 has no effect at all. By default each has the weight 1."""
    site = source.site if source.site.has_float64 else backends.host()
    return merge(
        _of_block(site, site.put(block), weights_at(place) if weights_at else None)
        for place, block in source.blocks()
    )


def _of_block(site: Backend, block: Array, weights: Floats | None) -> Summary | None:
    xp, weight = site.xp, float(block.shape[0]) if weights is None else weights.sum()
    if not weight:
        return None
    if weights is not None and not weights.all():
        block, weights = xp.take(block, site.put(np.flatnonzero(weights)), axis=0), weights[weights > 0]
    low, high = (xp.astype(backends.over_rows(end, block), xp.float64) for end in (xp.min, xp.max))
    # Measured from the middle and in units of the range, no square overflows, vanishes or cancels.
    reach = high / 2 - low / 2
    offsets = xp.astype(block, xp.float64)
    offsets -= low + reach
    offsets /= xp.where(reach > 0, reach, 1.0)
    if weights is None:
        shares = xp.full((1, block.shape[0]), 1 / weight, dtype=xp.float64, device=site.device)
    else:
        shares = site.put(weights[None, :] / weight)
    shift = shares @ offsets
    offsets *= offsets
    deviation = reach * xp.sqrt(xp.maximum(shares @ offsets - shift * shift, 0.0))
    rows = backends.to_host(xp.stack([low + reach + reach * shift, deviation, low, high]))
    return Summary(np.asarray(weight), *np.array(rows))


def _is_float32(values: Floats) -> Any:
    return values == values.astype(np.float32)


def input_scale(summary: Summary) -> Scale:
    _, mean, deviation, low, high = summary
    constant = deviation <= _FLOAT64_DEVIATION * abs(mean)
    constant |= (high - low <= _FLOAT32_RANGE * abs(mean)) & _is_float32(low) & _is_float32(high)
    deviation = np.maximum(deviation, np.maximum(high - mean, mean - low) / _FURTHEST_INPUT)
    return Scale(mean, np.where(constant, np.maximum(deviation, 1.0), deviation))


def target_scale(summary: Summary) -> Scale:
    return Scale(summary.mean, np.where(summary.deviation > 0, summary.deviation, 1.0))
