"""The user's function: its answers checked, and its calls kept within the budget."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .box import Box, Floats


class Samples(NamedTuple):
    """Points and values, both in the user's units."""

    x: Floats
    y: Floats

    def at(self, rows: Any) -> "Samples":
        return Samples(self.x[rows], self.y[rows])

    def joined(self, other: "Samples") -> "Samples":
        return Samples(np.concatenate([self.x, other.x]), np.concatenate([self.y, other.y]))


class Function:
    def __init__(self, f: Callable[..., Any], box: Box, most_evaluations: float, deadline: float) -> None:
        self._f, self.box, self._most_evaluations, self._deadline = f, box, most_evaluations, deadline
        self.evaluations, self._seconds = 0, 0.0
        self._outputs: int | None = None
        self._outputs_first = False

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def evaluations_left(self) -> float:
        return self._most_evaluations - self.evaluations

    def affordable(self, wanted: int, share: float) -> int:
        """As many of the wanted points as this share of the remaining budget pays for."""
        in_time = self.seconds_left * self.evaluations / self._seconds if self._seconds else math.inf
        return int(max(0, min(wanted, share * self.evaluations_left, share * in_time)))

    def __call__(self, points: Floats) -> Samples:
        x = self.box.to_user(points)
        if not len(x):
            return Samples(x, np.empty((0, self._outputs or 1)))
        started = time.monotonic()
        try:
            answer = self._f(*x.T.copy())
        except (TypeError, ValueError) as error:
            error.add_note(
                f"approximate called f with {self.box.inputs} arrays of {len(x)} numbers, one for each "
                "input. If f takes single numbers, pass numpy.vectorize(f)."
            )
            raise
        self.evaluations += len(x)
        self._seconds += time.monotonic() - started
        y = self._as_rows(answer, len(x))
        for row, output in np.argwhere(~np.isfinite(y)):
            value = "NaN" if np.isnan(y[row, output]) else "infinite"
            raise ValueError(
                f"f is {value} at the point {tuple(x[row].tolist())}: shrink the domain, or mend f"
            )
        return Samples(x, y)

    def _as_rows(self, answer: Any, count: int) -> Floats:
        if isinstance(answer, tuple | list):  # an output among them may be a constant
            parts = [backends.to_host(part) for part in answer]
            if any(part.shape == (count,) for part in parts):
                parts = [np.full(count, part) if part.ndim == 0 else part for part in parts]
            answer = parts
        y = np.ma.filled(answer, np.nan) if np.ma.is_masked(answer) else backends.to_host(answer)
        if y.dtype.kind not in "biuf":
            raise TypeError(f"f must return real numbers, not {y.dtype}")
        shape = y.shape
        if y.ndim == 2 and self._outputs is None:
            self._outputs_first = len(y) != count or (isinstance(answer, list) and y.shape[1] == count)
        y = np.full(count, y) if y.ndim == 0 else y
        y = y[:, None] if y.ndim == 1 else y.T if self._outputs_first else y
        self._outputs = self._outputs or y.shape[-1]
        if y.shape != (count, self._outputs) or not y.size:
            raise ValueError(
                f"f returned the shape {shape} for {count} points: it must return one number for each point, "
                "or as many such arrays as it has outputs"
            )
        return np.array(y, float)
