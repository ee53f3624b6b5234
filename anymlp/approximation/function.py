"""Calls the user's function, checks what it returns, and keeps the budgets of time and evaluations."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from .box import Box, Floats

FULL_CHECK_PER_INPUT = 80_000
_SHARE_TO_CHECK, _LAST_SHARE_TO_CHECK, _TIME_TO_CHECK = 0.35, 0.12, 0.05
_ADVICE = "If f takes single numbers, pass numpy.vectorize(f)."


class Samples(NamedTuple):
    """Points and values, both in the user's units."""

    x: Floats
    y: Floats

    def at(self, rows: Any) -> "Samples":
        return Samples(self.x[rows], self.y[rows])

    def joined(self, other: "Samples") -> "Samples":
        return Samples(np.concatenate([self.x, other.x]), np.concatenate([self.y, other.y]))


class BudgetedFunction:
    """The user's f, with the cost of its calls counted and a part of the budget reserved for checks."""

    def __init__(self, f: Callable[..., Any], box: Box, max_evaluations: float, deadline: float) -> None:
        self._f, self.box, self._max_evaluations, self._deadline = f, box, max_evaluations, deadline
        self._seconds_to_check = _TIME_TO_CHECK * self._seconds_left
        self.evaluations, self._seconds, self._share_to_check = 0, 0.0, _SHARE_TO_CHECK
        self._outputs: int | None = None
        self._outputs_first = False
        self._constants: dict[int, float] = {}  # the outputs that came as one number for all points

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    @property
    def _seconds_per_point(self) -> float:
        return self._seconds / self.evaluations if self._seconds else 1e-12

    @property
    def _left(self) -> float:
        """The evaluations that both budgets still allow."""
        return max(
            0.0, min(self._max_evaluations - self.evaluations, self._seconds_left / self._seconds_per_point)
        )

    @property
    def tighter_budget(self) -> str:
        """The name of the budget that will run out first."""
        is_slow = self._seconds_left / self._seconds_per_point < self._max_evaluations - self.evaluations
        return "time_limit" if is_slow else "max_evaluations"

    @property
    def check_budget(self) -> int:
        """The number of evaluations that are reserved for a full check."""
        share = self._share_to_check * (self.evaluations + self._left)
        return int(min(FULL_CHECK_PER_INPUT * self.box.inputs, share, self._left))

    def reduce_check_budget(self) -> None:
        """Release most of the reserved evaluations for training."""
        self._share_to_check = _LAST_SHARE_TO_CHECK

    @property
    def seconds_to_fit(self) -> float:
        """The time that is left, less what the last check will take."""
        return self._seconds_left - self._seconds_to_check - self.check_budget * self._seconds_per_point

    def affordable(self, wanted: int, share: float) -> int:
        """Cap `wanted` points at this share of the unreserved budget."""
        return int(max(0, min(wanted, share * (self._left - self.check_budget))))

    def __call__(self, points: Floats) -> Samples:
        """Evaluate f at points in unit coordinates."""
        return self.at(self.box.to_user(points))

    def at(self, x: Floats) -> Samples:
        """Evaluate f at points in the user's units."""
        if not len(x):
            return Samples(x, np.empty((0, self._outputs or 1)))
        started = time.monotonic()
        try:
            answer = self._f(*x.T.copy())
        except (TypeError, ValueError) as error:
            error.add_note(
                f"approximate called f with {self.box.inputs} arrays of {len(x)} numbers, one for each "
                f"input. {_ADVICE}"
            )
            raise
        self.evaluations += len(x)
        self._seconds += time.monotonic() - started
        if self._outputs is None and getattr(answer, "shape", None) == (len(x), len(x)):
            return self.at(x[1:])  # a square result hides which axis has the outputs
        y = self._as_rows(answer, len(x))
        for row, output in np.argwhere(~np.isfinite(y)):
            value = "NaN" if np.isnan(y[row, output]) else "infinite"
            raise ValueError(
                f"f is {value} at the point {tuple(x[row].tolist())}: shrink the domain, or mend f"
            )
        return Samples(x, y)

    def _as_rows(self, answer: Any, count: int) -> Floats:
        """Convert what f returned to the shape (count, outputs)."""
        if isinstance(answer, tuple | list):  # an output among them may be a constant
            parts = [backends.to_host(part) for part in answer]
            if any(part.shape == (count,) for part in parts):
                parts = [self._broadcast(part, index, count) for index, part in enumerate(parts)]
            answer = parts
        y = np.ma.filled(answer, np.nan) if np.ma.is_masked(answer) else backends.to_host(answer)
        if y.dtype.kind not in "biuf":
            raise TypeError(f"f must return real numbers, not {y.dtype}")
        shape = y.shape
        if y.ndim == 2 and self._outputs is None:
            self._outputs_first = len(y) != count or (isinstance(answer, list) and y.shape[1] == count)
        y = self._broadcast(y, 0, count)
        y = y[:, None] if y.ndim == 1 else y.T if self._outputs_first else y
        self._outputs = self._outputs or y.shape[-1]
        if y.shape != (count, self._outputs) or not y.size:
            raise ValueError(
                f"f returned the shape {shape} for {count} points: it must return one number for each point, "
                "or as many such arrays as it has outputs"
            )
        return np.array(y, float)

    def _broadcast(self, values: Floats, output: int, count: int) -> Floats:
        """Repeat a scalar output for all points. If it changes between calls, f is not vectorized."""
        if values.ndim:
            return values
        if not np.array_equal(self._constants.setdefault(output, values.item()), values, equal_nan=True):
            raise ValueError(f"f returned one number for {count} points, and it is no constant. {_ADVICE}")
        return np.full(count, values)
