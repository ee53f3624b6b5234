"""How one column becomes inputs of the network."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[Any]
_PRIOR_ROWS = 5.0  # a level's effect is shrunk as if it had so many more rows at the overall mean
_SQUASH = 3.0  # no scaled number lies further from 0
_DAY = 86400.0


class Numeric(NamedTuple):
    """A number becomes a ramp for each quantile bin, itself scaled and squashed, and a flag for gaps."""

    edges: Floats
    centre: float
    spread: float
    has_gaps: bool

    @classmethod
    def fit(cls, values: Floats, bins: int) -> "Numeric":
        known = values[np.isfinite(values)]
        known = known if len(known) else np.zeros(1)
        edges = np.unique(known)
        if len(edges) > bins + 1:
            edges = np.unique(np.quantile(known, np.linspace(0, 1, bins + 1), method="nearest"))
        low, centre, high = np.quantile(known / 2, [0.25, 0.5, 0.75]) * 2
        spread = high - low if high > low else edges[-1] / 2 - edges[0] / 2
        return cls(edges, float(centre), float(spread), bool(np.isnan(values).any()))

    @property
    def width(self) -> int:
        ramps = len(self.edges) - 1
        return ramps + (ramps > 1) + self.has_gaps

    def encode(self, values: Floats) -> Floats:
        gaps = np.isnan(values)[:, None]
        x = np.where(gaps, self.centre, values[:, None])
        parts = [np.clip((x - self.edges[:-1]) / np.diff(self.edges), 0, 1)]
        if len(self.edges) > 2:
            parts.append(_SQUASH * np.sin(np.arctan((x - self.centre) / self.spread / _SQUASH)))
        return np.concatenate([*parts, gaps] if self.has_gaps else parts, axis=1, dtype=np.float32)


def calendar(seconds: Floats) -> list[Floats]:
    """A time, and its place in its day, week, month and year."""
    days = np.floor(np.nan_to_num(seconds) / _DAY).astype("M8[D]")
    places = [(days - days.astype(f"M8[{unit}]")).astype(float) + 0 * seconds for unit in "MY"]
    return [seconds, seconds % _DAY, (seconds // _DAY + 3) % 7, *places]


def level_effects(codes: NDArray[Any], first: int, levels: int, targets: Floats) -> Floats:
    """How far each level's mean target lies from the overall mean, shrunk the more the rarer the level is.

    `targets` are centred. Levels before the `first` get zeros. So does a last row, for those never seen.
    """
    counts = np.bincount(codes, minlength=levels + 1)[:, None]
    sums = np.stack([np.bincount(codes, column, levels + 1) for column in targets.T], axis=1)
    sums[:first] = 0
    return sums / (counts + _PRIOR_ROWS)
