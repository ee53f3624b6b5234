"""One round of `solve`: choose the points and the weights of the equations, fit, and check on fresh points."""

import math
import os
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..approximation.box import Floats
from ..formulas.scaling import Scale
from ..training.history import History
from ..training.progress import Bar
from .collocation import Check, Collocation, Guess, Setting
from .equation import Term
from .fitting import Fitted, Samples, fit_guess

K = lambda n, d: float(os.environ.get(n, d))
_POINTS_PER_WEIGHT = K("PTS", 3)
_CHECKED_PER_FITTED = K("POOL", 8)  # points, for a deep network
_FACE_DENSITY = 3  # times that of a grid with as many points as the whole box has
_MAX_GIVEN_ROWS = 10_000  # of an equation, in one round
_MAX_RESCALINGS = 6  # an output that is 0 everywhere would shrink for ever
_LEAST_DATA_WEIGHT = 1e-3
NEAR = 3e-2  # the relative residual of a guess that is a better start than a new one
_BELOW_NOISE = 1e-4  # times the data's residual: the other equations need not be met more closely


class Judged(NamedTuple):
    """A guess, with a check of each equation on fresh points."""

    guess: Guess
    checks: dict[Term, Check]

    def worst(self, *, is_measured: bool) -> float:
        """Return the largest relative residual of the measured equations, or of the others."""
        return max((c.relative for t, c in self.checks.items() if t.is_measured == is_measured), default=0.0)

    @property
    def score(self) -> float:
        return math.hypot(self.worst(is_measured=False), _LEAST_DATA_WEIGHT * self.worst(is_measured=True))

    def scale(self) -> Scale:
        """Return each output's mean, and its largest deviation in an equation. A constant goes by its magnitude."""
        values = [check.values for check in self.checks.values()]
        mean = np.mean([each.mean(axis=0, keepdims=True) for each in values], axis=0)
        deviation = np.sqrt(np.max([((each - mean) ** 2).mean(axis=0, keepdims=True) for each in values], axis=0))
        deviation = np.where(deviation > 1e-7 * abs(mean), deviation, abs(mean))
        return Scale(mean, np.where(deviation > 0, deviation, self.guess.targets.deviation))


class Finished(Exception):
    """Ends the search from any depth. Its text is the stop reason."""


class Rounds:
    """Runs the rounds of one call, and keeps the best guess. It raises `Finished` when the call is over."""

    def __init__(
        self, setting: Setting, tolerance: float, started: float, seconds: float, random: np.random.Generator, bar: Bar
    ) -> None:
        self.setting, self.tolerance, self.random = setting, tolerance, random
        self._started, self._seconds, self._bar = started, seconds, bar
        self.data_weight, self._rescalings_left = 1.0, _MAX_RESCALINGS
        self.iteration_seconds = 0.0  # on average, in the last round
        self.best: Judged | None = None

    @property
    def seconds_left(self) -> float:
        return self._started + self._seconds - time.monotonic()

    def judge(self, guess: Guess, terms: Sequence[Term] = ()) -> Judged:
        """Check these equations, or all, on fresh points. The next round picks its points from those."""
        residuals, terms = Collocation(self.setting, guess), terms or self.setting.terms
        checks = {}
        for term in terms:
            count = self._count(term, guess) * (_CHECKED_PER_FITTED if guess.is_deep else 1)
            rows = term.sample(int(count), is_uniform=guess.is_deep)
            if term.table is not None and len(rows) > _MAX_GIVEN_ROWS:
                rows = self.random.choice(rows, _MAX_GIVEN_ROWS, replace=False)
            checks[term] = residuals.check(term, rows)
        return Judged(guess, checks)

    def _rescaled(self, judged: Judged) -> Judged:
        """Give the outputs a new scale, if the solution turns out to have quite another."""
        guess, new = judged.guess, judged.scale()
        is_off = (abs(np.log(new.deviation / guess.targets.deviation)) > math.log(3)).any()
        if not (is_off and self._rescalings_left):
            return judged
        self._rescalings_left -= 1
        self.best = self.best and self.judge(self.best.guess.rescaled(new))  # so that the scores compare
        return self.judge(guess.rescaled(new))

    def improve(self, judged: Judged, damping: float, iterations: int, *, is_pilot: bool = False) -> tuple[Judged, Fitted]:
        """Run a round on all equations, and end the search if they are met.

        The outputs take the scale of the result, if that is near the solution or there is only a pilot's.
        """
        fitted = self.fit(judged, damping, iterations, 0.03 * self.tolerance * self.data_weight)
        found = self.judge(fitted.guess)
        found = self._rescaled(found) if is_pilot or found.score < NEAR else found
        error, misfit = (found.worst(is_measured=kind) for kind in (False, True))
        if K("V", 0):
            print(found.guess.sizes, f"{-self.seconds_left:.1f} it={self._its} mu={fitted.damping:.0e} dw={self.data_weight:.0e}", *(f"{c.relative:.1e}" for c in found.checks.values()), found.guess.coefficients, found.guess.targets.deviation[0], self.spy(found.guess.network(self.setting.inputs)))  # DEBUG
        is_noise = self.data_weight == _LEAST_DATA_WEIGHT and 0.9 * judged.worst(is_measured=True) < misfit < math.inf
        is_met = max(error, misfit) <= self.tolerance or (is_noise and error <= _BELOW_NOISE * misfit)
        if is_met or not self.best or found.score < self.best.score:
            self.best = found
        if is_met or fitted.is_interrupted:
            raise Finished("interrupted" if fitted.is_interrupted else "tolerance")
        if 0 < misfit < math.inf:  # as in a likelihood, each kind of residual is weighed against its own size
            self.data_weight = min(1.0, max(error / misfit, self.data_weight / 10, _LEAST_DATA_WEIGHT))
        return found, fitted

    def attempt(self, judged: Judged, damping: float, iterations: int, goal: float) -> Judged:
        """Run a round on the equations that were judged. They need not be all, so it is never the result."""
        fitted = self.fit(judged, damping, iterations, goal)
        if fitted.is_interrupted:
            raise KeyboardInterrupt
        return self.judge(fitted.guess, list(judged.checks))

    def fit(self, judged: Judged, damping: float, iterations: int, goal: float) -> Fitted:
        """Take up to so many iterations, until the relative residuals reach the goal."""
        if self.best and self.seconds_left <= 0:
            raise Finished("time_limit")
        guess, span = judged.guess, max(1, iterations // 10)

        def is_done(history: History) -> bool:
            self._its = len(history.loss)  # DEBUG
            self._show()
            loss, self.iteration_seconds = history.loss, history.seconds / len(history.loss)
            is_level = not guess.is_deep and len(loss) > span and loss[-1] > 0.9 * loss[-1 - span]
            return is_level or 2 * loss[-1] < goal**2

        samples = self._samples(guess, judged.checks)
        if not samples:
            return Fitted(guess, damping, False, False)
        return fit_guess(Collocation(self.setting, guess), samples, damping, iterations, self.seconds_left, is_done)

    def _count(self, term: Term, guess: Guess) -> int:
        """Return the number of points at which to fit an equation on a box."""
        points = _POINTS_PER_WEIGHT * guess.trained_count / guess.sizes[-1]
        return math.ceil(min(points, _FACE_DENSITY * points ** (term.dimensions / term.inputs)))

    def _samples(self, guess: Guess, checks: Mapping[Term, Check]) -> Samples:
        """Choose each equation's rows, with weights that take away its units."""
        samples = {}
        for term, check in checks.items():
            is_finite, count = np.isfinite(check.residuals), self._count(term, guess)
            rows, sizes = check.rows[is_finite], abs(check.residuals[is_finite] / check.size) ** K("POW", 2)
            weights = np.full(len(rows), (self.data_weight if term.is_measured else 1.0) / check.size)
            if term.table is None and len(rows) > count:
                # Points go where the residual is large. Their weights undo that, but for a factor.
                chances = 1 + sizes / (sizes.mean() or 1.0)
                picked, times = _evenly_picked(rows, chances, count, self.random)
                rows, weights = rows[picked], weights[picked] * np.sqrt(times / chances[picked] ** K("IMP", 0.5))
            if len(rows):
                samples[term] = rows, weights
        return samples

    def _show(self) -> None:
        if self._bar.is_due:
            seconds = self._seconds - self.seconds_left
            best = f", relative residual={self.best.worst(is_measured=False):.2g}" if self.best else ""
            self._bar.show(min(seconds / self._seconds, 1.0), f"[{seconds:.0f} s{best}]")


def _evenly_picked(rows: Floats, chances: Floats, count: int, random: np.random.Generator) -> tuple[Any, Any]:
    """Draw rows in proportion to their chances, without clumps. Returns their indices, and how often each.

    The draws are evenly spaced along a Z-order curve, which keeps neighbours together.
    """
    bits, inputs = 60 // rows.shape[1], rows.shape[1]
    ranks = np.argsort(np.argsort(rows, axis=0, kind="stable"), axis=0) * (np.ptp(rows, axis=0) > 0)
    cells = ranks * 2 ** min(bits, 12) // len(rows)
    codes = sum((cells >> bit & 1) << (bit * inputs + np.arange(inputs)) for bit in range(min(bits, 12)))
    order = np.argsort(np.sum(codes, axis=1), kind="stable")
    totals = np.cumsum(chances[order])
    marks = (np.arange(count) + random.random()) / count * totals[-1]
    return np.unique(order[np.searchsorted(totals[:-1], marks)], return_counts=True)
