"""Checks of numbers, flags and names given as arguments, with errors that name the argument."""

import math
import numbers
from collections.abc import Callable, Collection
from typing import Any

import numpy as np


def real(
    name: str,
    value: Any,
    *,
    at_least: float = -math.inf,
    at_most: float = math.inf,
    above: float = -math.inf,
    below: float = math.inf,
) -> float:
    """Return a finite Python float: a NumPy scalar would widen float32 arrays."""
    if type(value) is not float and (isinstance(value, bool) or not isinstance(value, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not (at_least <= number <= at_most and above < number < below):
        limits = {"at least": at_least, "above": above, "at most": at_most, "below": below}
        terms = [f"{words} {limit:g}" for words, limit in limits.items() if math.isfinite(limit)]
        raise ValueError(f"{name} must be {' and '.join(['finite', *terms])}, not {value!r}")
    return number


def integer(name: str, value: Any, *, at_least: int = 1) -> int:
    if type(value) is not int and (isinstance(value, bool) or not isinstance(value, numbers.Integral)):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if int(value) < at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def choice(name: str, value: Any, options: Collection[str]) -> str:
    if not isinstance(value, str) or value not in options:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def function(name: str, value: Any) -> None:
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def each(value: Any, check: Callable[[Any], Any]) -> Any:
    """Check one value or, for a list or a vector, each entry. Entries come back as a tuple."""
    if type(value) is float:
        return check(value)
    if getattr(value, "ndim", None) == 1 and hasattr(value, "tolist"):  # on any device
        value = value.tolist()
    return tuple(map(check, value)) if isinstance(value, list | tuple) else check(value)
