"""Learns the mean and the deviation of each column."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..backends import Array
from ..formulas.scaling import Scale
from .source import Source

# A column is constant if its deviation is below this share of its mean: the rest is rounding noise.
_NOISE = {"float32": 2e-7, "float64": 1e-11}
# In a column that is nearly always the same, the few other values lie very many deviations out. No value
# may end up further than this from 0.
_FURTHEST_INPUT = 16.0


def learn_scale(source: Source, weights: NDArray[np.float64] | None, *, limit_outliers: bool) -> Scale:
    """Weighted statistics in float64. A row of weight 0 has no effect at all."""
    site = source.site if source.site.has_float64 else backends.host()
    xp = site.xp
    shares = np.ones(source.rows) if weights is None else weights / weights.max()
    shares /= shares.sum()
    # Measuring from one of the rows makes the mean of a constant column exact.
    first = int(np.argmax(shares))
    origin = site.put(source.array[first : first + 1, :], "float64")

    def centred(centre: Array) -> Iterator[tuple[Array, Array]]:
        for place, block in source.blocks():
            share = site.put(shares[None, place])
            offsets = site.put(block, "float64") - centre
            yield share, offsets if shares[place].all() else xp.where(share.mT > 0, offsets, 0.0)

    shift, reach = xp.zeros_like(origin), xp.zeros_like(origin)
    for share, offsets in centred(origin):
        shift = shift + share @ offsets
        reach = xp.maximum(reach, xp.max(xp.abs(offsets), axis=0, keepdims=True))
    mean, unit = origin + shift, xp.where(reach > 0, reach, 1.0)
    variance, furthest = xp.zeros_like(origin), xp.zeros_like(origin)
    for share, offsets in centred(mean):
        squares = xp.square(offsets / unit)  # in these units no square overflows or vanishes
        variance = variance + share @ squares
        furthest = xp.maximum(furthest, xp.max(squares, axis=0, keepdims=True))
    mean, deviation, furthest = map(
        backends.to_host, (mean, unit * xp.sqrt(variance), unit * xp.sqrt(furthest))
    )
    constant = deviation <= _NOISE[source.float_dtype] * abs(mean)
    if limit_outliers:
        deviation = np.maximum(deviation, furthest / _FURTHEST_INPUT)
    return Scale(np.array(mean), np.where(constant, np.maximum(deviation, 1.0), deviation))
