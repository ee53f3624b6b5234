"""Times as several numbers: the trend, which is the time itself, and its place in each cycle."""

from collections.abc import Sequence

import numpy as np

from .features import FloatArray, NumericEncoder

CALENDAR = ("trend", "time of day", "weekday", "day of the month", "day of the year")
_CYCLES = (1, 7, 31, 366)  # the most days after which each part but the trend starts again
_DAY = 86400.0
_TREND_RATE = 4.0
_SEASON_DAYS = 1800  # the day of the year learns at the full rate if the data spans this many


def calendar(seconds: FloatArray) -> list[FloatArray]:
    """Split times into the parts of the `CALENDAR`."""
    days = np.floor(np.nan_to_num(seconds) / _DAY).astype("M8[D]")
    days_elapsed = [(days - days.astype(f"M8[{unit}]")).astype(float) + 0 * seconds for unit in "MY"]
    return [seconds, seconds % _DAY, (seconds // _DAY + 3) % 7, *days_elapsed]


def within_span(trend: NumericEncoder, *parts: NumericEncoder) -> list[NumericEncoder]:
    """Drop each calendar part of which the data spans one cycle or less: it would stand in for the trend."""
    days, unused = _days(trend), NumericEncoder(np.zeros(0), 0, 1, False)
    return [trend, *(part if days > cycle else unused for part, cycle in zip(parts, _CYCLES, strict=False))]


def rates(parts: Sequence[NumericEncoder]) -> FloatArray:
    """The relative learning rates of a time's inputs.

    Within a year, the day of the year rises with the trend. Whatever it learns of the trend is lost at New
    Year, so the trend's straight line learns quickly, and the day slowly while there are few years.
    """
    found, ramps = np.ones(sum(part.width for part in parts)), len(parts[0].edges) - 1
    found[len(found) - parts[-1].width :] = min(1, _days(parts[0]) / _SEASON_DAYS)
    if ramps > 1:
        found[ramps] = _TREND_RATE
    return found


def _days(trend: NumericEncoder) -> float:
    return float(np.ptp(trend.edges)) / _DAY if len(trend.edges) else 0.0
