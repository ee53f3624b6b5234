"""One round of `solve`: choose the equations' points and weights, fit, and check on fresh points."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..approximation.box import Floats
from ..formulas.scaling import Scale
from ..training.progress import Bar
from .collocation import Check, Collocation, Guess, Setting
from .equation import Term
from .fitting import Fitted, Samples, fit_guess

_POINTS_PER_WEIGHT = (3, 4)  # of a laid-out layer, and of a deep network
_CHECKED_PER_FITTED = 16  # points, for a deep network
_FACE_DENSITY = 3  # times that of a grid with as many points as the whole box has
_MAX_GIVEN_ROWS = 10_000  # of an equation, in one round
_MAX_RESCALINGS = 6  # an output that is 0 everywhere would shrink for ever
_LEAST_DATA_WEIGHT = 1e-3
NEAR = 3e-2  # the relative residual of a guess that is a better start than a new one
UNMET = 1e-3  # a relative residual, or a share of a source
_LEAST_SOURCE = 1e-6  # the relative residual that an inexact constant may cause
_MAIN_SOURCE = 0.1  # of the largest. Far smaller ones may drown in the solution's own error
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
        """Return each output's mean, and its largest deviation in an equation or else its magnitude."""
        values = [check.values for check in self.checks.values()]
        mean = np.mean([each.mean(axis=0, keepdims=True) for each in values], axis=0)
        deviation = np.sqrt(
            np.max([((each - mean) ** 2).mean(axis=0, keepdims=True) for each in values], axis=0)
        )
        deviation = np.where(deviation > 1e-7 * abs(mean), deviation, abs(mean))
        return Scale(mean, np.where(deviation > 0, deviation, self.guess.targets.deviation))


class Finished(Exception):
    """Ends the search from any depth. Its text is the stop reason."""


class Rounds:
    """Runs the rounds of one call, and keeps the best guess. It raises `Finished` when the call is over."""

    def __init__(
        self,
        setting: Setting,
        tolerance: float,
        started: float,
        seconds: float,
        random: np.random.Generator,
        bar: Bar,
    ) -> None:
        self.setting, self.tolerance, self.random = setting, tolerance, random
        self._started, self._seconds, self._bar = started, seconds, bar
        self.data_weight, self._rescalings_left = 1.0, _MAX_RESCALINGS
        self.iteration_seconds = 0.0  # on average, in the last round
        self.best: Judged | None = None
        self._sources: dict[Term, float] = {}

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

    def find_sources(self, constant: Guess) -> None:
        """Note the main residuals that a constant leaves, such as a forcing. They drive the solution."""
        if not any(term.is_measured for term in self.setting.terms):  # data hold its scale anyway
            checks = {
                t: check for t, check in self.judge(constant).checks.items() if check.relative < math.inf
            }
            least = max(
                _LEAST_SOURCE if constant.targets.mean.any() else 0.0,
                _MAIN_SOURCE * max((check.relative for check in checks.values()), default=0.0),
            )
            self._sources = {term: check.rms for term, check in checks.items() if check.relative > least}

    def missed_source(self, checks: Mapping[Term, Check]) -> tuple[float, str] | None:
        """If a guess misses a source, return the share that is left of it, and the equation's name.

        Relative residuals cannot tell: a huge solution of the equations without sources makes them all small.
        """
        shares = [(checks[term].rms / source, term.name) for term, source in self._sources.items()]
        return max(shares) if shares and max(shares)[0] > max(UNMET, math.sqrt(self.tolerance)) else None

    def _rescaled(self, judged: Judged) -> Judged:
        """Give the outputs a new scale, if the solution turns out to have quite another."""
        guess, new = judged.guess, judged.scale()
        is_off = (abs(np.log(new.deviation / guess.targets.deviation)) > math.log(3)).any()
        if not (is_off and self._rescalings_left):
            return judged
        self._rescalings_left -= 1
        self.best = self.best and self.judge(self.best.guess.rescaled(new))  # so that the scores compare
        return self.judge(guess.rescaled(new))

    def improve(
        self, judged: Judged, damping: float, iterations: int, *, is_pilot: bool = False
    ) -> tuple[Judged, Fitted]:
        """Run a round on all equations, and end the search if they are met.

        The outputs take the scale of the result, if that is near the solution or the first of all (a pilot).
        """
        fitted = self.fit(judged, damping, iterations, 0.03 * self.tolerance * self.data_weight)
        found = self.judge(fitted.guess)
        found = self._rescaled(found) if is_pilot or found.score < NEAR else found
        error, misfit = (found.worst(is_measured=kind) for kind in (False, True))
        is_noise = (
            self.data_weight == _LEAST_DATA_WEIGHT
            and 0.9 * judged.worst(is_measured=True) < misfit < math.inf
        )
        is_met = max(error, misfit) <= self.tolerance or (is_noise and error <= _BELOW_NOISE * misfit)
        is_met = is_met and not self.missed_source(found.checks)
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

        def is_done(loss: list[float]) -> bool:
            self._show()
            self.iteration_seconds = (time.monotonic() - started) / len(loss)
            is_level = not guess.is_deep and len(loss) > span and loss[-1] > 0.9 * loss[-1 - span]
            return is_level or 2 * loss[-1] < goal**2

        samples = self._samples(guess, judged.checks)
        if not samples:
            return Fitted(guess, damping, False, False)
        residuals, started = Collocation(self.setting, guess), time.monotonic()
        return fit_guess(residuals, samples, damping, iterations, is_done, lambda: self.seconds_left <= 0)

    def _count(self, term: Term, guess: Guess) -> int:
        """Return the number of points at which to fit an equation on a box."""
        points = _POINTS_PER_WEIGHT[guess.is_deep] * guess.trained_count / guess.sizes[-1]
        return math.ceil(min(points, _FACE_DENSITY * points ** (term.dimensions / term.inputs)))

    def _samples(self, guess: Guess, checks: Mapping[Term, Check]) -> Samples:
        """Choose each equation's rows, with weights that take away its units."""
        samples, shares = {}, _data_shares({t: check for t, check in checks.items() if t.is_measured})
        for term, check in checks.items():
            is_finite, count = np.isfinite(check.residuals), self._count(term, guess)
            rows = check.rows[is_finite]
            weights = np.full(
                len(rows), (self.data_weight * shares[term] if term.is_measured else 1.0) / check.size
            )
            if term.table is None and len(rows) > count:
                # Points go where the residual is large or the solution steep. Their weights partly undo that.
                signs = ((check.residuals[is_finite] / check.size) ** 2, check.steepness[is_finite])
                chances = _capped(1 + np.sum([each / (each.mean() or 1.0) for each in signs], axis=0), count)
                picked = _evenly_picked(rows, chances, self.random)
                rows, weights = rows[picked], (weights * (chances.min() / chances) ** 0.4)[picked]
            if len(rows):
                samples[term] = rows, weights
        return samples

    def _show(self) -> None:
        if self._bar.is_due:
            seconds = self._seconds - self.seconds_left
            best = f", relative residual={self.best.worst(is_measured=False):.2g}" if self.best else ""
            self._bar.show(min(seconds / self._seconds, 1.0), f"[{seconds:.0f} s{best}]")


def _data_shares(checks: Mapping[Term, Check]) -> dict[Term, float]:
    """Weigh sets of measurements as a likelihood does, by their rows and their noise. The largest gets 1."""
    counts = np.array([len(check.rows) for check in checks.values()])
    squares = counts * np.array([check.relative for check in checks.values()]) ** 2
    if not 0 < squares.sum() < math.inf:
        return dict.fromkeys(checks, 1.0)
    # Each set gets one more row with the mean noise of all, or a set of one row would claim to have none.
    variances = (squares + squares.sum() / counts.sum()) / (counts + 1)
    shares = np.sqrt(counts / variances)
    return dict(zip(checks, (shares / shares.max()).tolist(), strict=True))


def _capped(shares: Floats, count: int) -> Floats:
    """Return chances in proportion to the shares, but at most 1, that add up to about `count`."""
    for _ in range(20):
        shares = np.minimum(shares * count / shares.sum(), 1.0)
    return shares


def _evenly_picked(rows: Floats, chances: Floats, random: np.random.Generator) -> NDArray[np.intp]:
    """Pick each row with its chance, without clumps or gaps.

    The picks are evenly spaced along a Z-order curve, which keeps neighbours together.
    """
    inputs = rows.shape[1]
    bits = min(60 // inputs, 12)
    cells = (
        (rows - rows.min(axis=0)) / (np.ptp(rows, axis=0) + np.finfo(float).tiny) * (2**bits - 1)
    ).astype(np.int64)
    codes = np.sum(
        [(cells >> bit & 1) << (bit * inputs + np.arange(inputs)) for bit in range(bits)], axis=(0, 2)
    )
    order = np.argsort(codes, kind="stable")
    return order[np.diff(np.floor(np.cumsum(chances[order]) + random.random()), prepend=0) > 0]
