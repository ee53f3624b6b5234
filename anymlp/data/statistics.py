"""Summarises each column in one pass, and makes a scale of the summary."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..backends import Array, Backend
from ..formulas.scaling import Scale
from .inputs import InputArray
from .sparse import Entries

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# transform(backend, rows), or for sparse entries transform(backend, values, the column of each value).
Transform = Callable[..., Array]

# A column is constant if it varies by less than this share of its mean: the rest is rounding noise.
_FLOAT64_DEVIATION, _FLOAT32_RANGE = 1e-11, 5e-7
# In a column that is nearly always the same, the few other values lie very many deviations out. No value
# may end up further than this from 0.
FURTHEST_INPUT = 16.0
_SPARSE_SHARE = 0.1  # a column with a smaller share of nonzero entries is sparse
_MANY_SPARSE_COLUMNS = 64  # fewer are a table's indicator columns, and are scaled like its others


class Summary(NamedTuple):
    """Weighted statistics in float64. Each is a row with an entry for each column."""

    weight: Floats
    rows: Floats  # the number of rows whose weight is not 0
    mean: Floats
    deviation: Floats
    low: Floats
    high: Floats
    nonzero: Floats  # the weighted share of entries that are not 0


def where(flags: Flags, chosen: Any, other: Any) -> Any:
    """Return the summary or scale `other`, with the flagged columns of `chosen`."""
    if flags.all() or not flags.any():
        return chosen if flags.all() else other
    return other._make(np.where(flags, *pair) for pair in zip(chosen, other, strict=True))


def merge(summaries: Iterable[Summary | None]) -> Summary | None:
    """Return the summary of all their rows together."""
    total = None
    for summary in filter(None, summaries):
        total = merge_two(total, summary) if total else summary
    return total


def merge_two(a: Summary, b: Summary) -> Summary:
    weight, gap = a.weight + b.weight, b.mean - a.mean
    has_both = np.count_nonzero(a.weight) + np.count_nonzero(b.weight) == 2 * weight.size
    divisor = weight if has_both else np.where(weight > 0, weight, 1)
    share = b.weight / divisor
    first, second = np.sqrt(a.weight / divisor), np.sqrt(share)
    deviation = np.hypot(np.hypot(first * a.deviation, second * b.deviation), first * second * gap)
    low, high = np.minimum(a.low, b.low), np.maximum(a.high, b.high)
    nonzero = a.nonzero + share * (b.nonzero - a.nonzero)
    both = Summary(weight, a.rows + b.rows, a.mean + share * gap, deviation, low, high, nonzero)
    return both if has_both else where(b.weight == 0, a, where(a.weight == 0, b, both))


def summarise(
    source: InputArray,
    weights_at: Callable[[slice], Floats] | None = None,
    transform: Transform | None = None,
) -> Summary | None:
    """Return the statistics of the columns, or of what `transform` makes of each block of rows.

    `weights_at` gives a weight for each row, or for each entry. A weight of 0 has no effect at all.
    """
    backend = source.backend if source.backend.has_float64 else backends.host()

    def of_block(span: slice, block: Array) -> Summary | None:
        block, weights = backend.put(block), weights_at(span) if weights_at else None
        block = backend.put(transform(backend, block)) if transform else block
        if weights is None or weights.ndim == 1:
            return _of_block(backend, block, weights)
        empty = Summary._make(np.zeros((len(Summary._fields), 1, 1)))
        columns = [_of_block(backend, block[:, j : j + 1], each) or empty for j, each in enumerate(weights.T)]
        return Summary._make(map(np.hstack, zip(*columns, strict=True)))

    if source.is_one_block:
        return of_block(slice(0, source.rows), backend.put(source.array, source.float_dtype))
    return merge(of_block(span, block) for span, block in source.blocks())


def summarise_entries(
    entries: Entries, weights_at: Callable[[slice], Floats] | None = None, transform: Transform | None = None
) -> Summary | None:
    """Like `summarise`, from a sparse matrix's stored entries. `weights_at` gives a weight for each row."""
    zeros, parts = np.zeros((1, entries.width)), []
    zeros = transform(backends.host(), zeros) if transform else zeros
    for span, block in entries.blocks():
        values = block.values.astype(np.float64)
        values = transform(backends.host(), values[None], block.columns)[0] if transform else values
        block, weights = block._replace(values=values), weights_at(span) if weights_at else None
        if weights is not None and not weights.all():
            block, weights = block.chosen(weights > 0), weights[weights > 0]
        if block.rows:
            parts.append(_of_entries(block, zeros[0], np.ones(block.rows) if weights is None else weights))
    return merge(parts)


def _of_entries(block: Entries, zeros: Floats, weights: Floats) -> Summary:
    """Summarise a block of sparse rows. Each column's zeros count as one entry with all their weight."""
    weight, columns = weights.sum(), block.columns.astype(np.intp)
    shares = np.repeat(weights / weight, np.diff(block.starts))
    has_zeros = np.bincount(columns, minlength=block.width) < block.rows
    zero_shares = np.maximum(1 - np.bincount(columns, shares, block.width), 0) * has_zeros

    def mean(of_entries: Array, of_zeros: Array) -> Array:
        total = np.bincount(columns, shares * of_entries, block.width)
        return total + np.where(has_zeros, zero_shares * of_zeros, 0)

    low, high = block.column_extremes(zeros)
    half_range = high / 2 - low / 2  # as in `_of_block`
    middle, unit = low + half_range, np.where(half_range > 0, half_range, 1.0)
    offsets, zero_offsets = (block.values - middle[columns]) / unit[columns], (zeros - middle) / unit
    shift = mean(offsets, zero_offsets)
    deviation = half_range * np.sqrt(mean((offsets - shift[columns]) ** 2, (zero_offsets - shift) ** 2))
    counts = np.full(block.width, weight), np.full(block.width, float(block.rows))
    found = middle + half_range * shift, deviation, low, high, mean(block.values != 0, zeros != 0)
    return Summary._make(row[None] for row in (*counts, *found))


def summarise_rows(rows: Floats) -> Summary:
    """Return the statistics of a host matrix whose rows all have the weight 1."""
    found = _of_block(backends.host(), rows, None)
    assert found
    return found


def _of_block(backend: Backend, block: Array, weights: Floats | None) -> Summary | None:
    xp = (
        np if backend.is_numpy else backend.xp
    )  # array_api_compat's wrappers would double a small batch's time
    weight = float(block.shape[0]) if weights is None else weights.sum()
    if not weight:
        return None
    if weights is not None and not weights.all():
        block, weights = xp.take(block, backend.put(np.flatnonzero(weights)), axis=0), weights[weights > 0]
    low, high = (xp.astype(backends.over_rows(end, block), xp.float64) for end in (xp.min, xp.max))
    # Measured from the middle and in units of the range, no square overflows, vanishes or cancels.
    half_range = high / 2 - low / 2
    middle = low + half_range
    offsets = block - middle
    offsets /= xp.where(half_range > 0, half_range, 1.0)
    if weights is None:
        shares = xp.full((1, block.shape[0]), 1 / weight, dtype=xp.float64, device=backend.device)
    else:
        shares = backend.put(weights[None, :] / weight)
    shift = shares @ offsets
    offsets *= offsets
    deviation = half_range * xp.sqrt(xp.maximum(shares @ offsets - shift * shift, 0.0))
    nonzero = xp.astype(xp.astype(shares, xp.float32) @ xp.astype(block != 0, xp.float32), xp.float64)
    found = np.empty((len(Summary._fields), 1, block.shape[1]))
    found[0], found[1] = weight, block.shape[0]
    found[2:, 0] = backends.to_host(xp.concat([middle + half_range * shift, deviation, low, high, nonzero]))
    return Summary._make(found)


def is_constant(summary: Summary) -> Flags:
    """Whether each column of inputs varies by no more than rounding."""
    low, high, size = summary.low, summary.high, abs(summary.mean)
    is_float32 = (low == low.astype(np.float32)) & (high == high.astype(np.float32))
    return (summary.deviation <= _FLOAT64_DEVIATION * size) | (
        is_float32 & (high - low <= _FLOAT32_RANGE * size)
    )


def input_scale(summary: Summary) -> Scale:
    """Make the inputs' scale. A constant column gets an infinite deviation, so the network sees only 0."""
    mean, constant = summary.mean, is_constant(summary)
    furthest = np.maximum(summary.high - mean, mean - summary.low)
    deviation = np.maximum(summary.deviation, furthest / FURTHEST_INPUT)
    # The margin keeps a share of exactly a tenth on one side, however a backend rounds it.
    sparse = (summary.nonzero < _SPARSE_SHARE - 1e-4) & ~constant
    if sparse.sum() >= _MANY_SPARSE_COLUMNS:
        # Word counts keep their zeros and their proportions. Scaled each by its own deviation, the rarest
        # words would weigh the most. A column that is far from the others' size has other units.
        largest = np.maximum(summary.high, -summary.low)
        usual = np.quantile(largest[sparse], 0.99, method="lower")
        is_alike = (largest <= FURTHEST_INPUT * usual) & (usual <= FURTHEST_INPUT * largest)
        # If over 90% of the columns are sparse, scale the denser ones of similar size in the same way.
        if sparse.sum() > (1 - _SPARSE_SHARE) * (~constant).sum():
            sparse |= is_alike & (summary.nonzero < 1 - 1e-4)
        mean = np.where(sparse, 0.0, mean)
        deviation = np.where(sparse, np.where(is_alike, usual, largest), deviation)
    return Scale(mean, np.where(constant, np.inf, deviation))


def target_scale(summary: Summary, kind: str | None) -> Scale:
    """Make the targets' scale. Those of an `exp` output must stay positive, so they are not centred."""
    if kind == "exp":
        return Scale(np.zeros_like(summary.mean), np.where(summary.mean > 0, summary.mean, 1.0))
    return Scale(summary.mean, np.where(summary.deviation > 0, summary.deviation, 1.0))
