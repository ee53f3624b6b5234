"""The piecewise-linear encoding of numbers."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import privacy

FloatArray = NDArray[Any]
_CLIP_LIMIT = 3.0  # scaled numbers are softly clipped to plus or minus this
_BLOCK_ELEMENTS = 2**19


def row_blocks(rows: int, width: int) -> Iterator[slice]:
    """Cut rows of this width into blocks that take a few MB."""
    step = max(1, _BLOCK_ELEMENTS // width)
    return (slice(start, start + step) for start in range(0, rows, step))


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


def fit_numerics(columns: Sequence[FloatArray], bins: int, groups: NDArray[np.intp]) -> list[NumericEncoder]:
    """Fit an encoder to each column of numbers, many columns at a time."""
    found: list[NumericEncoder] = []
    for block in row_blocks(len(columns), len(groups)):
        values = np.array(columns[block])
        edges, quartiles = privacy.quantiles(values, bins, groups)
        edges.sort(axis=1)
        is_edge = ~np.isnan(edges)
        is_edge[:, 1:] &= edges[:, 1:] != edges[:, :-1]
        low, centres, high = np.nan_to_num(quartiles.T)
        with np.errstate(over="ignore"):
            spreads = np.where(high > low, high - low, edges[:, -1] / 2 - edges[:, 0] / 2)
        spreads = np.where(spreads > 0, np.nan_to_num(spreads), 1.0)
        is_gap = np.isnan(values)
        has_missing = privacy.has_several(is_gap, groups) & privacy.has_several(~is_gap, groups)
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
        self._clipped = np.flatnonzero(ramps > 1)
        self._with_missing = np.flatnonzero([n.has_missing for n in numerics])
        # The lowest and highest edge of each number.
        self.ranges = np.reshape([n.edges[[0, -1]] if len(n.edges) else (0, 0) for n in numerics], (-1, 2))
        self._clipped_inputs = (first + ramps)[self._clipped]
        self._missing_inputs = (first + ramps + (ramps > 1))[self._with_missing]

    def write(self, numbers: FloatArray, inputs: FloatArray) -> None:
        """Fill in `inputs`, (inputs, rows), for `numbers`, (numerics, rows)."""
        is_missing, centres = np.isnan(numbers), self.centres[:, None]
        x = np.where(is_missing, centres, numbers)
        with np.errstate(over="ignore", invalid="ignore"):
            ramps = x[self._ramped]  # in place from here on, since this is much of a prediction's time
            np.divide(np.subtract(ramps, self._lows, out=ramps), self._highs - self._lows, out=ramps)
            scaled = np.clip((x - centres)[self._clipped] / self._spreads[self._clipped, None], -1e9, 1e9)
        inputs[self.ramp_inputs] = np.clip(ramps, 0, 1, out=ramps)
        inputs[self._clipped_inputs] = scaled / np.sqrt(1 + (scaled / _CLIP_LIMIT) ** 2)
        inputs[self._missing_inputs] = is_missing[self._with_missing]


def encode(numeric: NumericEncoder, values: FloatArray) -> FloatArray:
    """Encode one column of numbers as inputs of the shape (rows, width)."""
    inputs = np.empty((numeric.width, len(values)), np.float32)
    PiecewiseLinear([numeric], [0]).write(values[None], inputs)
    return inputs.T
