"""Calls the user's function within its budgets, checks what it returns, and keeps every sample."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..surrogates.box import Floats
from ..toolkit import Budget, backends, open_array
from .box import Domain

SampleIds = NDArray[np.intp]  # row numbers in a `SampledFunction`'s x and y
NOT_EVALUATED = -1
_FIRST_BATCH, _BATCH_SHARE = 16, 8  # a call gets at most 16 points, or an eighth of all so far
_POINTS_PER_LOGARITHMIC = 8  # where an input spans decades, one log-uniform point is added for every 8
TRIES = 20  # to replace the points at which f fails
_ADVICE = "If f takes single numbers, pass numpy.vectorize(f)."


def read_samples(samples: Any, inputs: int) -> tuple[Floats, Floats]:
    """Check the samples that a user brings. A failed point has NaN among its values."""
    if not isinstance(samples, tuple | list) or len(samples) != 2:
        raise TypeError("samples must be a pair (X, y), as result.samples is")
    if np.shape(samples[0])[:1] == np.shape(samples[1])[:1] == (0,):
        return np.empty((0, inputs)), np.empty((0, 1))
    x, y = (open_array(f"samples[{i}]", backends.to_host(a), backends.host()) for i, a in enumerate(samples))
    if x.width != inputs or x.rows != y.rows:
        raise ValueError(
            f"samples must have the shapes (points, {inputs}) and (points, outputs), not "
            f"{x.array.shape} and {y.array.shape}"
        )
    x.require_finite("float64")
    return np.array(x.array, float), np.array(y.array, float)


class SampledFunction:
    """The user's f and its samples `x` and `y`, to which rows are only added. No point is evaluated twice."""

    def __init__(
        self,
        f: Callable[..., Any],
        box: Domain,
        given: tuple[Floats, Floats],
        max_evaluations: float,
        budget: Budget,
        skips_failures: bool,
    ) -> None:
        self._f, self.box, self.max_evaluations, self._budget = f, box, max_evaluations, budget
        self._skips_failures = skips_failures
        self.on_progress: Callable[[], None] = lambda: None  # called after each batch
        self.evaluations = 0
        self.is_cut_short = False  # whether the time limit has left a point unevaluated
        self.last_failure: Exception | None = None  # once f has raised one, it gets its points one by one
        self._outputs: int | None = None  # once f has answered
        self._outputs_first: bool | None = None  # whether f returns the shape (outputs, points)
        self._constants: dict[int, float] = {}  # the outputs that came as one number for all points
        x, y = self._given = tuple(side[np.isfinite(given[1]).all(axis=1) | skips_failures] for side in given)
        inside = box.random.permutation(
            np.flatnonzero(box.contains(x))
        )  # shuffled, so that any prefix is spread out
        self.x, self.y = x[inside], y[inside]
        self._first_new, self._rows = len(inside), {row.tobytes(): i for i, row in enumerate(self.x)}
        # The rows that cover the box evenly. The others cluster where some network's error was large.
        self.spread = np.flatnonzero(self.is_valid)

    @property
    def is_valid(self) -> NDArray[np.bool_]:
        return np.asarray(np.isfinite(self.y).all(axis=1))

    @property
    def has_budget(self) -> bool:
        """Whether the user has limited the evaluations."""
        return self.max_evaluations < np.inf

    @property
    def left(self) -> float:
        """The evaluations that the user still allows."""
        return self.max_evaluations - self.evaluations

    @property
    def samples(self) -> tuple[Floats, Floats]:
        """The given samples, those outside the box included, and then the new ones."""
        (x, y), new = self._given, slice(self._first_new, None)
        return np.concatenate([x, self.x[new]]), np.concatenate([self._as_wide(y, self.y), self.y[new]])

    def cover(self, count: float, allowance: float, draw: Callable[[int], Floats] | None = None) -> None:
        """Spend up to `allowance` evaluations, to have `count` rows in `spread`. `draw` gives the points."""
        box = self.box
        for _ in range(TRIES):
            wanted = int(max(0, min(count - len(self.spread), allowance)))
            if not wanted:
                break
            self.spread_over((draw or box.quasi_random)(wanted))
            extra = int(min(wanted // _POINTS_PER_LOGARITHMIC * box.spans_decades.any(), allowance - wanted))
            if extra > 0:
                self.at(box.log_uniform(extra))
            allowance -= wanted + extra

    def spread_over(self, points: Floats) -> int:
        """Evaluate f at points that cover the box. Return how many did not fail."""
        known, rows = len(self.x), self(points)
        rows = self.valid(rows)
        self.spread = np.concatenate([self.spread, np.unique(rows[rows >= known])])
        return len(rows)

    def count_new(self, points: Floats) -> int:
        """Count the points at which f is not yet known."""
        return sum(row.tobytes() not in self._rows for row in self.box.to_user(points))

    def valid(self, rows: SampleIds) -> SampleIds:
        """Return those of the rows that were evaluated and did not fail."""
        return rows[np.append(self.is_valid, False)[rows]]

    def __call__(self, points: Floats) -> SampleIds:
        """Evaluate f at points in unit coordinates."""
        return self.at(self.box.to_user(points))

    def at(self, x: Floats) -> SampleIds:
        """Evaluate f at points in the user's units. Return their rows, or NOT_EVALUATED past a budget."""
        keys = [row.tobytes() for row in x]
        new = x[list({key: i for i, key in enumerate(keys) if key not in self._rows}.values())]
        new = new[: int(min(len(new), self.left))]
        while len(new):
            if len(self.x) and self._budget.is_spent:
                self.is_cut_short = True
                break
            # Modest batches lose little to an exception, and overrun the time limit by little.
            count = 1 if self.last_failure else max(_FIRST_BATCH, self.evaluations // _BATCH_SHARE)
            new = new[self._evaluate(new[: int(min(count, self.left))]) :] if self.left else new[:0]
            self.on_progress()
        return np.array([self._rows.get(key, NOT_EVALUATED) for key in keys], np.intp)

    def _evaluate(self, x: Floats) -> int:
        """Call f on one batch. Return how many of its first rows are now known."""
        self.evaluations += len(x)
        try:
            answer = self._f(*x.T.copy())
        except Exception as error:
            if self._skips_failures:
                self.last_failure = error
                return self._keep(x, np.full((1, self.y.shape[1]), np.nan)) if len(x) == 1 else 0
            if isinstance(error, TypeError | ValueError):
                error.add_note(
                    f"approximate called f with {self.box.inputs} arrays of {len(x)} numbers, one for each "
                    f"input. {_ADVICE}"
                )
            raise
        if self._outputs_first is None and len(x) > 1 and getattr(answer, "shape", None) == (len(x),) * 2:
            return self._evaluate(x[:1]) if self.left else 0  # a square hides which axis has the outputs
        y = self._as_rows(answer, len(x))
        self._keep(x, y)
        for row, output in np.argwhere(~np.isfinite(y) & (not self._skips_failures)):
            value = "NaN" if np.isnan(y[row, output]) else "infinite"
            raise ValueError(
                f"f is {value} at the point {tuple(x[row].tolist())}: shrink the domain, mend f, or pass "
                "skip_failures=True"
            )
        return len(x)

    def _keep(self, x: Floats, y: Floats) -> int:
        self._as_wide(self._given[1], y)  # raises if the user's samples have another number of outputs
        known = len(self.x)
        self.x, self.y = np.concatenate([self.x, x]), np.concatenate([self._as_wide(self.y, y), y])
        self._rows |= {row.tobytes(): i for i, row in enumerate(x, known)}
        return len(x)

    @staticmethod
    def _as_wide(y: Floats, new: Floats) -> Floats:
        """Give y as many columns as `new`. The number of outputs is unknown while all points have failed."""
        if y.shape[1] == new.shape[1]:
            return y
        if np.isfinite(y).any():
            raise ValueError(f"f has {new.shape[1]} outputs, but the samples have {y.shape[1]}")
        return np.full((len(y), new.shape[1]), np.nan)

    def _as_rows(self, answer: Any, count: int) -> Floats:
        """Convert what f returned to the shape (count, outputs)."""
        if isinstance(answer, tuple | list):  # an output among them may be a constant
            parts = [backends.to_host(part) for part in answer]
            if any(part.shape == (count,) for part in parts) or (count == 1 and isinstance(answer, tuple)):
                parts = [self._broadcast(part, index, count) for index, part in enumerate(parts)]
            answer = parts
        y = np.ma.filled(answer, np.nan) if np.ma.is_masked(answer) else backends.to_host(answer)
        if y.dtype.kind not in "biuf":
            raise TypeError(f"f must return real numbers, not {y.dtype}")
        shape = y.shape
        if y.ndim == 2 and self._outputs_first is None:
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
        if count > 1 and not np.array_equal(
            self._constants.setdefault(output, values.item()), values, equal_nan=True
        ):
            raise ValueError(f"f returned one number for {count} points, and it is no constant. {_ADVICE}")
        return np.full(count, values)
