"""A search along one direction for a step that meets the strong Wolfe conditions."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

_DECREASE, _CURVATURE = 1e-4, 0.9
_MAX_TRIALS = 25
_MARGIN = 0.1  # a new trial keeps this share of the interval from both ends


class Trial(NamedTuple):
    length: float
    value: float
    slope: float
    payload: Any = None


def strong_wolfe(evaluate: Callable[[float], Trial], start: Trial, length: float) -> Trial:
    """Return a trial that meets the strong Wolfe conditions, or else the lowest, which may be `start`.

    `best` is the lowest trial that has fallen enough. Once `bound` is known, a minimum lies between the two.
    """
    best, bound = start, None
    for _ in range(_MAX_TRIALS):
        trial, previous = evaluate(length), best
        has_fallen = trial.value <= start.value + _DECREASE * length * start.slope
        if not (has_fallen and trial.value < best.value and math.isfinite(trial.slope)):
            bound = trial
        elif abs(trial.slope) <= -_CURVATURE * start.slope:
            return trial
        else:
            best = trial
            if trial.slope * (trial.length - previous.length) > 0:
                bound = previous
        if bound is None:
            length = _cubic_minimum(previous, best, 2 * length, 10 * length, otherwise=10 * length)
        else:
            near, far = (best.length + s * (bound.length - best.length) for s in (_MARGIN, 1 - _MARGIN))
            length = _cubic_minimum(best, bound, min(near, far), max(near, far), otherwise=near)
            if length in (best.length, bound.length):
                break
    return best


def _cubic_minimum(a: Trial, b: Trial, low: float, high: float, otherwise: float) -> float:
    """Where the cubic with the values and slopes of two trials has its minimum, kept within limits."""
    width = b.length - a.length
    bend = a.slope + b.slope - 3 * (b.value - a.value) / width
    square = bend * bend - a.slope * b.slope
    if not 0 <= square < math.inf:
        return otherwise
    root = math.copysign(math.sqrt(square), width)
    divisor = b.slope - a.slope + 2 * root
    return min(max(b.length - width * (b.slope + root - bend) / divisor, low), high) if divisor else otherwise
