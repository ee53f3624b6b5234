"""The search for a solution, in rounds: choose points and weights, fit, and check on fresh points."""

import math
import os
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..approximation.box import Floats
from ..approximation.growth import LayerWeights, grow
from ..formulas.activations import find_activation
from ..formulas.scaling import Scale, to_scaled
from ..training.history import History
from .collocation import Check, Collocation, Guess, Setting
from .equation import Term
from .fitting import fit_guess

K = lambda n, d: float(os.environ.get(n, d))
_MAX_GIVEN_ROWS = 10_000  # of an equation, in one round
_LEAST_DATA_WEIGHT = 1e-3
_BELOW_NOISE = 1e-4  # times the data's residual: the other equations need not be met better


def laid_out(d, directions, centres, random):
    if d == 1:
        h = 2 / (centres - 25)
        c = (np.arange(centres) - (centres - 1) / 2) * h
        v = np.ones((1, 1))
    else:
        c = np.linspace(-1, 1, centres) * 1.25 * d**0.5
        h = c[1] - c[0]
        a = (np.arange(directions) + 0.5) * np.pi / directions
        v = np.stack([np.cos(a), np.sin(a)], 1) if d == 2 else random.normal(size=(directions, d))
        v /= np.linalg.norm(v, axis=1, keepdims=True)
    return np.repeat(v, centres, 0) * 0.25 / h, -np.tile(c, len(v)) * 0.25 / h


class Judged(NamedTuple):
    """A guess, with a check of each equation on fresh points."""

    guess: Guess
    checks: list[Check]
    error: float  # the largest relative residual of the exact equations
    misfit: float  # likewise of the measured ones

    @property
    def score(self) -> float:
        return math.hypot(self.error, _LEAST_DATA_WEIGHT * self.misfit)


class Finished(Exception):
    """Ends the search from any depth. Its argument is the stop reason."""


class Search:
    """The state of one call of `solve`. It tries wide fixed layers first, and then trains a deep network."""

    def __init__(
        self,
        setting: Setting,
        tolerance: float,
        deadline: float,
        random: np.random.Generator,
        show: Callable[[float], None],
    ) -> None:
        self._setting, self._terms, self._tolerance = setting, setting.terms, tolerance
        self._deadline, self._random, self._show = deadline, random, show
        self._inputs = setting.inputs.mean.shape[1]
        self._data_weight = 1.0
        self.best: Judged | None = None

    def run(self, outputs: int, coefficients: Floats) -> str:
        """Search until there is a reason to stop, and return that. `best` then has the result."""
        try:
            start = self._start(outputs, coefficients)
            if K("LAID", 1):
                self._try_fixed_layers(start)
            self._train(self.best.guess if self.best.score < 1e-2 else start.guess)
        except Finished as finished:
            return str(finished)
        except KeyboardInterrupt:
            if self.best is None:
                raise
            return "interrupted"
        return "stalled"

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    # The stages

    def _fixed_layers(self, outputs: int) -> Iterator[LayerWeights]:
        d = self._inputs
        shapes = {
            1: [(1, 41), (1, 89), (1, 153), (1, 281), (1, 537), (1, 1049)],
            2: [(10, 20), (16, 32), (24, 48), (36, 64)],
        }.get(d, [(25, 10), (60, 16), (100, 24)])
        for index, shape in enumerate(shapes):
            w, b = laid_out(d, *shape, self._random)
            if not index or len(b) * outputs < 2500:
                yield LayerWeights([w, np.zeros((outputs, len(b)))], [b, np.zeros(outputs)])

    def _start(self, outputs: int, coefficients: Floats) -> Judged:
        """Find a first guess from the equations without derivatives, such as boundary values and data."""
        layers, scale = (
            next(self._fixed_layers(outputs)),
            Scale(np.zeros((1, outputs)), np.ones((1, outputs))),
        )
        guess = Guess(layers, scale, coefficients)
        plain = [term for term in self._terms if term.partials == [()]]
        guesses = [guess]
        for damping in (1e-10, 1e-4) if plain else ():
            residuals = Collocation(self._setting, guesses[-1], trains_hidden=False)
            checks = {
                term: residuals.check(term, self._sample(term, 3 * _size(guess, False))) for term in plain
            }
            fitted = self._fit(residuals, checks, damping, 8 if damping < 1e-5 else 2)[0]._replace(
                coefficients=coefficients
            )
            if damping < 1e-5:
                residuals = Collocation(self._setting, fitted, trains_hidden=False)
                values = np.concatenate([residuals.check(term, c.rows).values for term, c in checks.items()])
                fitted = guess.constant(_scale_of(values, scale, is_rough=True))
            guesses.append(fitted)
        scale = guesses[-1].targets
        guesses.insert(0, guess.constant(scale._replace(mean=scale.mean + scale.deviation)))
        for guess in reversed(guesses):
            if math.isfinite((judged := self._judge(guess, False)).score):
                self.best = judged
                return judged
        term, check = next(
            (t, c) for t, c in zip(self._terms, judged.checks, strict=True) if c.relative == math.inf
        )
        point = check.rows[~np.isfinite(check.residuals)][0, : self._inputs]
        raise ValueError(
            f"{term.name} or its slope is NaN or infinite at {tuple(point.tolist())} for every first guess of u: "
            "see to divisions, roots and logarithms, and multiply a singular equation through"
        )

    def _try_fixed_layers(self, start: Judged) -> None:
        """Fit only the output weights, of ever finer layers. That solves a linear equation in one step."""
        last, seconds, errors = start, 0.0, []
        for layers in self._fixed_layers(start.guess.sizes[-1]):
            guess, began = last.guess._replace(layers=layers), time.monotonic()
            is_cheap = _size(guess, False) < 700
            if errors and seconds * (guess.sizes[1] / last.guess.sizes[1]) ** 2.5 > self._seconds_left / 2:
                return
            if not is_cheap and errors and errors[-1] > 0.1 * min([0.1, *errors[-2:-1]]):
                return
            is_near = last.score < 1e-2
            source = last if is_near else start
            judged = self._judge(
                self._copied(
                    source.guess,
                    guess._replace(targets=source.guess.targets, coefficients=source.guess.coefficients),
                    source is start,
                )
                if errors
                else start.guess,
                False,
            )
            damping = min(1e-6, judged.score**2 * 1e-8) if not is_near else max(1e-28, last.score**2 * 1e-14)
            iterations = int(np.clip(K("IT", 2e9) / _size(guess, False) ** 3, 3, 100))
            for _ in range(8):
                before = judged
                judged, damping = self._round(before, False, damping, iterations)
                if not errors and (new := self._rescaled(judged)) is not judged:
                    judged = new
                elif not (judged.score < 0.3 * before.score and self._was_cut_short or self._reweighted):
                    break
            last, seconds = judged, time.monotonic() - began
            errors.append(judged.error)

    def _copied(self, source: Guess, guess: Guess, is_rough: bool) -> Guess:
        """Set the output weights so that the guess is the same function as the source."""
        from ..approximation.box import Box
        from ..solvers.linear_least_squares import QRFactor
        from ..backends import host
        from ..distributed import ALONE

        x = Box([(-1, 1)] * self._inputs, self._random).quasi_random(int(1.5 * guess.sizes[1]))
        y = source.network(Scale(np.zeros((1, self._inputs)), np.ones((1, self._inputs)))).predict(
            x, engine="array"
        )
        y = to_scaled(np, y, guess.targets, float)
        A = np.tanh(x @ guess.layers.weights[0].T + guess.layers.biases[0])
        A = np.concatenate([A, np.ones((len(A), 1))], 1)
        n = A.shape[1]
        f = QRFactor(host(), ALONE, [np.concatenate([A, -y], 1)], n, len(A))
        s = f.solve(np.full((n, 1), f.size() * 1e-22), np.zeros((n, y.shape[1])))[0] if 0 else None
        R = np.linalg.qr(np.block([[A, y], [np.eye(n) * 1e-9, np.zeros((n, y.shape[1]))]]), mode="r")
        s = np.linalg.solve(R[:n, :n], R[:n, n:])
        return guess._replace(
            layers=LayerWeights([guess.layers.weights[0], s[:-1].T], [guess.layers.biases[0], s[-1]])
        )

    def _train(self, start: Guess) -> None:
        """Train all weights of a deep network, and widen it whenever progress slows."""
        self._data_weight = 1.0
        guess = start._replace(layers=LayerWeights.empty(self._inputs, int(K("DEPTH", 3)), start.sizes[-1]))
        x, errors, scores, by_width = self._random.uniform(-1, 1, (512, self._inputs)), np.ones(512), [], []
        for width in eval(os.environ.get("WIDTHS", "(10, 14, 19, 26, 34)")):
            layers = grow(guess.layers, width, find_activation("tanh"), x, errors, self._random)
            judged, scores = self._judge(guess._replace(layers=layers), True), []
            damping = min(1e-3, max(judged.score**2 * 1e-2, 1e-14))
            while len(scores) < 5 or min(scores[-3:]) < K("SLOW", 0.6) * min(scores[:-3]):
                judged, damping = self._round(judged, True, damping, int(K("ROUND", 20)))
                judged = self._rescaled(judged)
                scores.append(judged.score)
            by_width.append(min(scores))
            if len(by_width) > 2 and by_width[-1] > 0.5 * by_width[-3]:
                return
            guess, worst = judged.guess, max(judged.checks, key=lambda check: len(check.rows))
            x = to_scaled(np, worst.rows[:, : self._inputs], self._setting.inputs, float)
            errors = np.nan_to_num(abs(worst.residuals / worst.size), posinf=0)

    # One round

    def _round(self, judged: Judged, is_deep: bool, damping: float, iterations: int) -> tuple[Judged, float]:
        """Fit on new points, check the result, and end the search if there is a reason to."""
        if self._seconds_left <= 0:
            raise Finished("time_limit")
        residuals = Collocation(self._setting, judged.guess, trains_hidden=is_deep)
        points = K("PTS", 3) * _size(judged.guess, is_deep)
        checks = {
            term: self._thinned(check, self._count(term, points)) if is_deep and term.table is None else check
            for term, check in zip(self._terms, judged.checks, strict=True)
        }
        guess, damping, is_interrupted = self._fit(residuals, checks, damping, iterations, not is_deep)
        found = self._judge(guess, is_deep)
        if K("V", 0):
            print(
                guess.sizes,
                f"{-self._seconds_left:.1f} it={self._its} mu={damping:.0e} dw={self._data_weight:.0e}",
                *(f"{c.relative:.1e}" for c in found.checks),
                guess.coefficients,
                guess.targets.deviation[0],
                self.spy(guess.network(self._setting.inputs)),
            )
        assert self.best
        is_settled = found.misfit > 0.9 * judged.misfit and self._data_weight == _LEAST_DATA_WEIGHT
        is_met = max(found.error, found.misfit) <= self._tolerance or (
            is_settled and found.error <= _BELOW_NOISE * found.misfit
        )
        if is_met or found.score < self.best.score:
            self.best = found
        if is_met or is_interrupted:
            raise Finished("tolerance" if is_met else "interrupted")
        self._reweighted = (
            found.misfit > 0.5 * judged.misfit and found.misfit > 0 and self._data_weight > _LEAST_DATA_WEIGHT
        )
        if self._reweighted:
            self._data_weight = max(_LEAST_DATA_WEIGHT, self._data_weight / 10)
        return found, damping

    def _fit(
        self,
        residuals: Collocation,
        checks: dict[Term, Check],
        damping: float,
        iterations: int,
        may_level=False,
    ) -> tuple[Guess, float, bool]:
        self._was_cut_short = True

        def watch(history: History) -> bool:
            self._its = len(history.loss)
            self._show(self.best.error if self.best else math.inf)
            loss, n = history.loss, max(1, iterations // 10)
            if 2 * loss[-1] < (0.01 * self._tolerance * self._data_weight) ** 2:
                self._was_cut_short = False
            if may_level and len(loss) > n and loss[-1] > 0.9 * loss[-1 - n]:
                self._was_cut_short = False
            return not self._was_cut_short

        samples = {
            term: (
                rows,
                (self._data_weight if term.is_measured else 1.0)
                / check.size
                * check.weights
                * (K("BC", 1) if term.dimensions < self._inputs else 1),
            )
            for term, check in checks.items()
            if len(rows := check.rows[np.isfinite(check.residuals)])
        }
        if not samples:
            return residuals.guess(residuals.start), damping, False
        return fit_guess(residuals, samples, damping, iterations, self._seconds_left, watch)

    def _judge(self, guess: Guess, is_deep: bool) -> Judged:
        """Check each equation on fresh points. The next round picks its points from these."""
        residuals = Collocation(self._setting, guess, trains_hidden=is_deep)
        points = K("PTS", 3) * _size(guess, is_deep) * (K("POOL", 8) if is_deep else 1)
        checks = [residuals.check(term, self._sample(term, points, is_deep)) for term in self._terms]
        pairs = list(zip(self._terms, checks, strict=True))
        error, misfit = (
            max((check.relative for term, check in pairs if term.is_measured == kind), default=0.0)
            for kind in (False, True)
        )
        return Judged(guess, checks, error, misfit)

    def _rescaled(self, judged: Judged) -> Judged:
        """Give the outputs a new scale, if the solution turns out to have another."""
        guess = judged.guess
        new = _scale_of(max(judged.checks, key=lambda check: len(check.rows)).values, guess.targets)
        if (abs(np.log(new.deviation / guess.targets.deviation)) < math.log(3)).all():
            return judged
        return self._judge(guess.rescaled(new), len(guess.sizes) > 3)

    # The points

    def _count(self, term: Term, points: float) -> int:
        """Return an equation's share of the points. A face gets twice as many as a grid would give it."""
        whole = sum(each.dimensions == self._inputs and each.table is None for each in self._terms)
        points /= max(1, whole)
        return math.ceil(min(points, K("FACE", 3) * points ** (term.dimensions / self._inputs)))

    def _sample(self, term: Term, points: float, is_uniform: bool = False) -> Floats:
        rows = term.sample(self._count(term, points), is_uniform=is_uniform)
        return (
            self._random.choice(rows, _MAX_GIVEN_ROWS, replace=False)
            if term.table is not None and len(rows) > _MAX_GIVEN_ROWS
            else rows
        )

    def _thinned(self, check: Check, count: int) -> Check:
        """Pick some of the rows, in proportion to their residual plus the mean one (Wu et al., 2023)."""
        sizes = np.nan_to_num(abs(check.residuals / check.size), posinf=0) ** K("POW", 1)
        chances = sizes + (sizes.mean() or 1.0)
        picked = self._random.choice(len(sizes), min(count, len(sizes)), False, chances / chances.sum())
        return check._replace(
            rows=check.rows[picked],
            residuals=check.residuals[picked],
            weights=(chances.mean() / 2 / chances[picked]) ** K("IMP", 0),
        )


def _size(guess: Guess, is_deep: bool) -> int:
    """Return the number of weights that are trained."""
    return sum(w.size + len(w) for w in guess.layers.weights[0 if is_deep else -1 :])


def _scale_of(values: Floats, old: Scale, is_rough: bool = False) -> Scale:
    """Return the mean and the deviation of each output. A constant one is measured by its magnitude."""
    mean, deviation = values.mean(axis=0, keepdims=True), values.std(axis=0, keepdims=True)
    is_constant = deviation <= 1e-7 * abs(mean)
    deviation = np.where(is_constant, abs(mean), deviation)
    return Scale(mean, np.where(deviation > 0, deviation, old.deviation))
