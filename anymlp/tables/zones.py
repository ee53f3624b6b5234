"""Time zones, so that hours and weekdays are those of the local clock. Times and offsets are in seconds."""

import datetime
import zoneinfo
from typing import Any

import numpy as np
from numpy.typing import NDArray

# A zone's name, such as "Europe/Berlin" or "+01:00", or where there is none, each time's own offset from UTC.
Zone = str | NDArray[Any]
_QUARTER_HOUR = 900  # clocks change only at multiples of it
_YEARS_2_TO_9998 = -6.21e10, 2.533e11  # the times that Python's own type can hold in any zone


def by_name(name: Any) -> datetime.tzinfo | None:
    """Return the zone of this name, or None if there is no such zone."""
    try:
        is_offset = name[0] in "+-"
        return datetime.datetime.strptime(name, "%z").tzinfo if is_offset else zoneinfo.ZoneInfo(name)
    except (LookupError, OSError, TypeError, ValueError):
        return None


def of_objects(times: list[datetime.datetime | None]) -> Zone:
    """Return the zone that all these times name, or else their offsets."""
    name, *others = {getattr(time.tzinfo, "key", None) or str(time.tzinfo) for time in times if time}
    if not others and by_name(name):
        return name
    return np.array([time and time.utcoffset() for time in times], "m8[s]") / np.timedelta64(1, "s")


def find_name(times: NDArray[Any], zone: Zone) -> str | None:
    """Name a zone. Offsets get the first one whose rules give them all, or None if they are of several."""
    if isinstance(zone, str):
        return zone
    pairs = np.unique(np.c_[_quarters(times), zone][~np.isnan(times)], axis=0).tolist()
    if len(own := {int(offset) // 60 for _, offset in pairs}) == 1:
        return "{}{:02}:{:02}".format("-" if min(own) < 0 else "+", *divmod(abs(min(own)), 60))
    names = sorted(name for name in zoneinfo.available_timezones() if "/" in name)
    return next((name for name in names if all(_offset(t, by_name(name)) == at for t, at in pairs)), None)


def local_times(times: NDArray[Any], zone: Zone) -> NDArray[Any]:
    """Convert times in UTC to what a clock in this zone shows."""
    if not isinstance(zone, str):
        return times + zone
    (quarters, indices), rules = np.unique(_quarters(times), return_inverse=True), by_name(zone)
    return times + np.array([_offset(time, rules) for time in quarters.tolist()])[indices]


def _quarters(times: NDArray[Any]) -> NDArray[Any]:
    return np.clip(np.nan_to_num(times), *_YEARS_2_TO_9998) // _QUARTER_HOUR * _QUARTER_HOUR


def _offset(time: float, rules: datetime.tzinfo | None) -> float:
    moment = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC) + datetime.timedelta(seconds=time)
    return (moment.astimezone(rules).utcoffset() or datetime.timedelta()).total_seconds()
