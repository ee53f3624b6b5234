"""How one column becomes inputs of the network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import privacy
from .privacy import Owners

Floats = NDArray[Any]
_PRIOR_ROWS = 5.0  # a level's effect is shrunk as if it had so many more rows at the overall mean
_SQUASH = 3.0  # no scaled number lies further from 0
_DAY = 86400.0
_BLOCK_ELEMENTS = 2**20
CALENDAR_PARTS = 5


class Numeric(NamedTuple):
    """A number becomes a ramp for each quantile bin, itself scaled and squashed, and a flag for gaps."""

    edges: Floats
    centre: float
    spread: float
    has_gaps: bool

    @property
    def width(self) -> int:
        ramps = max(0, len(self.edges) - 1)
        return ramps + (ramps > 1) + self.has_gaps


def fit_numerics(columns: Sequence[Floats], bins: int, owners: Owners) -> list[Numeric]:
    """A `Numeric` for each column of numbers. A wide table is done many columns at a time."""
    found: list[Numeric] = []
    step = max(1, _BLOCK_ELEMENTS // len(owners.copies))
    for start in range(0, len(columns), step):
        values = np.array(columns[start : start + step])
        edges, quartiles = privacy.quantiles(values, bins, owners)
        edges.sort(axis=1)
        is_edge = ~np.isnan(edges)
        is_edge[:, 1:] &= edges[:, 1:] != edges[:, :-1]
        low, centres, high = np.nan_to_num(quartiles.T)
        with np.errstate(over="ignore"):
            spreads = np.where(high > low, high - low, edges[:, -1] / 2 - edges[:, 0] / 2)
        spreads = np.where(spreads > 0, np.nan_to_num(spreads), 1.0)
        has_gaps = owners.share_any(np.isnan(values)) & owners.share_any(~np.isnan(values))
        kept = (each[chosen] for each, chosen in zip(edges, is_edge, strict=True))
        found += map(Numeric, kept, centres.tolist(), spreads.tolist(), has_gaps.tolist())
    return found


class Encoder:
    """Makes the inputs of many numbers at once. Those of each `Numeric` begin at its place in `starts`."""

    def __init__(self, numerics: Sequence[Numeric], starts: Sequence[int]) -> None:
        edges, first = np.concatenate([[], *(n.edges for n in numerics)]), np.array(starts, np.intp)
        counts = np.array([len(n.edges) for n in numerics], np.intp)
        self.centres, self._spreads = np.array([[n.centre, n.spread] for n in numerics]).reshape(-1, 2).T
        ramps, owner = np.maximum(counts - 1, 0), np.repeat(np.arange(len(counts)), counts)
        lower = np.flatnonzero(owner[:-1] == owner[1:])  # the edges at which a ramp starts
        self._ramped, self._lows, self._highs = owner[lower], edges[lower, None], edges[lower + 1, None]
        self._ramp_places = (first - (np.cumsum(counts) - counts))[self._ramped] + lower
        self._squashed, self._gapped = (
            np.flatnonzero(ramps > 1),
            np.flatnonzero([n.has_gaps for n in numerics]),
        )
        self._squash_places = (first + ramps)[self._squashed]
        self._gap_places = (first + ramps + (ramps > 1))[self._gapped]

    def write(self, numbers: Floats, inputs: Floats) -> None:
        """Fill in `inputs`, (inputs, rows), for `numbers`, (numerics, rows)."""
        gaps, centres = np.isnan(numbers), self.centres[:, None]
        x = np.where(gaps, centres, numbers)
        with np.errstate(over="ignore", invalid="ignore"):
            ramps = (x[self._ramped] - self._lows) / (self._highs - self._lows)
            scaled = (x - centres)[self._squashed] / self._spreads[self._squashed, None]
        inputs[self._ramp_places] = np.clip(ramps, 0, 1, out=ramps)
        inputs[self._squash_places] = _SQUASH * np.sin(np.arctan(scaled / _SQUASH))
        inputs[self._gap_places] = gaps[self._gapped]


def encode(numeric: Numeric, values: Floats) -> Floats:
    """The inputs of one number, (rows, width)."""
    inputs = np.empty((numeric.width, len(values)), np.float32)
    Encoder([numeric], [0]).write(values[None], inputs)
    return inputs.T


def calendar(seconds: Floats) -> list[Floats]:
    """A time, and its place in its day, week, month and year."""
    days = np.floor(np.nan_to_num(seconds) / _DAY).astype("M8[D]")
    places = [(days - days.astype(f"M8[{unit}]")).astype(float) + 0 * seconds for unit in "MY"]
    return [seconds, seconds % _DAY, (seconds // _DAY + 3) % 7, *places]


def level_effects(codes: NDArray[Any], first: int, levels: int, targets: Floats, weights: Floats) -> Floats:
    """How far each level's mean target lies from the overall mean, shrunk the more the rarer the level is.

    `targets` are centred. Levels before the `first` get zeros. So does a last row, for all other levels.
    """
    # No row counts for more than an average one, or a level's effect could be that row's target.
    weights = np.minimum(weights, 1.0)
    counts = np.bincount(codes, weights, levels + 1)[:, None]
    sums = np.stack([np.bincount(codes, weights * column, levels + 1) for column in targets.T], axis=1)
    sums[:first] = sums[levels] = 0
    return privacy.rounded(sums / (counts + _PRIOR_ROWS), 2.0)
