"""The search of `approximate`: it samples f, fits and checks networks in rounds, and keeps the best."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from ..surrogates import layout
from ..toolkit import Budget
from . import evidence
from .approximant import EPSILON, Approximant, Design, has_stalled
from .checking import POINTS_PER_SQUARED_INPUT, SAFETY_FACTOR, Checker
from .fixed import FixedRounds
from .function import SampledFunction
from .goal import Goal, Tolerance
from .rounds import CAUSES, Approximation, Round
from .scarce import fit_scarce
from .trained import TrainedRounds, first_samples

_FIRST_POINTS, _CORNERS_PER_INPUT, _CORNER_SHARE = 12, 16, 1 / 8  # the share is of the budget
_TIME_AT_END = 0.05  # the share of the time limit for the last check, and again for the last fit
# Train for up to 5 rounds before trying a fixed layer. Assume that a round divides the error by at most 30.
_QUICK_ROUNDS, _GAIN_IN_A_ROUND = 5, 30.0
_KINK_RATIO = 0.4  # two rounds of a fixed layer leave less of the error if f is smooth, and more at a kink
_OUT_OF_REACH = 1e4  # training will hardly meet the tolerance from this multiple of it
_ROUNDING = 50 * EPSILON  # no fit gets its error below this share of f
_PRECISE = 1e-6  # no other kind of network is likely to beat an error below this share of f


def prefers_fixed_layer(
    trained: Sequence[float], fixed: Sequence[float], inputs: int, is_resolved: bool, size_ratio: float
) -> bool:
    """Return whether the next round should fit a fixed layer, rather than train.

    `trained` and `fixed` are the errors of each kind's rounds so far, as multiples of the tolerance. Until
    the shape of f `is_resolved`, they do not tell a kink from fine detail. `size_ratio` is the next fixed
    layer's units over the next trained network's parameters.
    """
    if not trained:
        return False
    best, quick_rounds_left = min(trained), _QUICK_ROUNDS - len(trained)
    if quick_rounds_left > 0 and best < _GAIN_IN_A_ROUND**quick_rounds_left:
        return False
    if inputs == 1 or len(fixed) <= 2 or best > _OUT_OF_REACH:
        return True
    # At a kink the error falls only as the spacing of the units does, and training does better.
    is_smooth = fixed[-1] < fixed[-3] * _KINK_RATIO
    return is_smooth or not is_resolved or size_ratio <= 2


class Search:
    """One call of `approximate`. `_search` has its steps, and the methods after it are in their order."""

    def __init__(
        self, f: SampledFunction, checker: Checker, tolerance: Tolerance, design: Design, budget: Budget
    ) -> None:
        self._f, self._checker, f.on_progress = f, checker, self._show
        self._tolerance, self._design, self._budget = tolerance, design, budget
        self._rounds: list[Round] = []
        self._best: Approximant | None = None
        self._limit = "max_evaluations"  # why no further network is proposed, once none is
        self._seconds_per_cubed_unit = 0.0  # of the last fixed layer's solve

    def run(self) -> Approximation:
        """Search, and return the result. An exception takes along the samples and the result so far."""
        f = self._f
        try:
            return self._result(self._search())
        except BaseException as error:
            # An exception of f's may have a `result` of its own, which is not ours to replace.
            if "approximation" in vars(error) or not hasattr(error, "result"):
                vars(error)["result"] = self.result_so_far
            vars(error).update(samples=f.samples, approximation=self.result_so_far)
            if f.is_valid.any():
                error.add_note(
                    f"approximate has kept {len(f.samples[0]):,} samples as this exception's `samples`, and "
                    "the result so far as its `approximation`. Pass samples= to go on from them."
                )
            raise

    def _search(self) -> str:
        """Find the best network, and return the reason to stop."""
        f, checker = self._f, self._checker
        has_rounds = checker.is_reserved or len(f.spread) + f.left >= first_samples(f.box.inputs)
        self._take_first_samples(has_rounds)

        for fitted in self._networks() if has_rounds else ():
            if self._assess(fitted):
                return "tolerance"
            if self._best_is_within(_ROUNDING) or self._seconds_to_fit() <= 0:
                # More units can make up neither for rounding, nor for a check that a budget has cut short.
                self._limit = "max_evaluations" if f.has_budget and self._passes(fitted) else "stalled"
                break

        best = self._best
        if best and checker.full_check(best, self._goal(), ends_early=False) and self._passes(best):
            return "tolerance"  # a default tolerance grows with the range of the samples
        are_scarce = f.has_budget or len(f.x) <= evidence.MAX_SAMPLES
        if are_scarce and not (best and self._best_is_within(_PRECISE)):
            self._fit_scarce_samples()
        return "time_limit" if self._seconds_to_fit() <= 0 else self._limit

    def _take_first_samples(self, has_rounds: bool) -> None:
        f, box = self._f, self._f.box
        corners = int(min(_CORNERS_PER_INPUT * box.inputs, _CORNER_SHARE * f.left))
        if self._checker.is_reserved:
            f.cover(_FIRST_POINTS, f.left / 2)
            f(box.corners(corners))
        else:
            if 2**box.inputs <= corners:
                f.spread_over(box.corners(corners))
            if has_rounds:
                self._give_up_the_check()
            else:
                f.cover(math.inf, f.left, box.uniform_points)
        if not len(f.spread):
            f.cover(POINTS_PER_SQUARED_INPUT, f.left / 2)
        if not len(f.spread):
            cause = f", last with {f.last_failure!r}" if f.last_failure else ""
            raise ValueError(
                f"f has failed at nearly all of its first {len(f.x)} points{cause}"
            ) from f.last_failure

    def _give_up_the_check(self) -> None:
        """Spend half of the check's random points on the fit, since the budget cannot pay for both."""
        f, checker = self._f, self._checker
        checker.is_reserved = False
        count = min(checker.points / 2, evidence.MAX_SAMPLES)
        f.cover(len(f.spread) + count, checker.spare(0), f.box.uniform_points)

    def _networks(self) -> Iterator[Approximant]:
        """Yield networks, from the kind that promises more. Once neither can go on, set `_limit`."""
        f, design = self._f, self._design
        trained = TrainedRounds(f, self._checker, self._goal, design)
        may_fix = f.box.inputs <= layout.MAX_INPUTS and design.depths[0] == 1
        fixed = FixedRounds(f, design) if may_fix else None
        while True:
            if fixed and self._is_turn_of(fixed, trained):
                if self._seconds_per_cubed_unit * fixed.units**3 > self._seconds_to_fit():
                    self._limit = "time_limit"  # a solve cannot be cut short
                    return
                yield (fitted := self._fit_fixed_layer(fixed))
                fixed.refine(fitted.errors(self._goal()))
                if (fixed.is_exhausted or fixed.is_in_noise) and self._best_is_within(_PRECISE):
                    is_gaining = fixed.is_exhausted and not has_stalled(fixed.errors, 1)
                    self._limit = "max_units" if is_gaining else "stalled"
                    return
            elif not trained.stop_reason:
                trained.begin_round()
                for network in trained.networks:
                    yield (fitted := trained.fit(network, self._seconds_to_fit, self._show))
                    trained.add_worst_samples(fitted.errors(self._goal()))
                trained.end_round()
            elif trained.stop_reason == "max_evaluations" and self._checker.is_reserved:
                self._give_up_the_check()
                trained.stop_reason = None
            else:
                self._limit = trained.stop_reason
                return

    def _is_turn_of(self, fixed: FixedRounds, trained: TrainedRounds) -> bool:
        if fixed.is_over or fixed.cost > self._checker.spare(fixed.units):
            return False
        return bool(trained.stop_reason) or prefers_fixed_layer(
            trained.errors,
            fixed.errors,
            self._f.box.inputs,
            trained.is_resolved,
            fixed.units / trained.parameters,
        )

    def _fit_fixed_layer(self, fixed: FixedRounds) -> Approximant:
        """Solve for the next fixed layer, and test it on a few new points."""
        checker, units = self._checker, fixed.units
        fixed.sample(checker.spare(units))
        goal, started = self._goal(), self._budget.elapsed
        fitted = fixed.fit(goal)
        self._seconds_per_cubed_unit = (self._budget.elapsed - started) / units**3
        fixed.sample_held_out(checker.spare(units))
        checker.quick_check(fitted, goal, units / 4)
        return fitted

    def _assess(self, fitted: Approximant) -> bool:
        """Check a network that passes so far, and keep the best one. Return whether it has converged."""
        earlier = self._best or fitted
        self._best = min(fitted, earlier, key=self._rank)  # for now, since the check may be interrupted
        is_checked = self._passes(fitted) and self._checker.full_check(fitted, self._goal(), ends_early=True)
        self._record(fitted)
        self._best = fitted if self._passes(fitted) else min(fitted, earlier, key=self._rank)
        return is_checked and self._passes(fitted)

    def _fit_scarce_samples(self) -> None:
        """Fit a wide layer by the evidence. It replaces the best network, unless that is clearly better."""
        f, budget, best, goal = self._f, self._budget, self._best, self._goal()
        # A costly f has often spent all the time, and a fit to its few samples is quick.
        is_late = self._limit == "time_limit" or self._seconds_to_fit() <= 0
        count = evidence.samples_for_slopes(f.box.inputs) if is_late else evidence.MAX_SAMPLES
        seconds = Budget(max(budget.remaining(), _TIME_AT_END * budget.limit))
        fitted = fit_scarce(f, goal, self._design, seconds, count, self._show)
        self._record(fitted)
        if best and len(unseen := np.setdiff1d(np.flatnonzero(f.is_valid), best.rows)):
            # The best network was picked on these very samples, so it must win by a margin.
            old, new = (np.linalg.norm(each.errors(goal)[unseen]) for each in (best, fitted))
            fitted = best if SAFETY_FACTOR * old < new else fitted
        self._best = fitted

    def _rank(self, fitted: Approximant) -> float:
        """Return a network's sort key. The mean error counts too, since at a jump the largest never falls."""
        errors = fitted.errors(self._goal())
        return float(errors.max() + 5 * errors[self._f.spread].mean())

    def _record(self, fitted: Approximant) -> None:
        error = float(fitted.differences().max())
        self._rounds.append(Round(fitted.network.sizes, len(fitted.rows), error, self._budget.elapsed))

    def _goal(self) -> Goal:
        return Goal(self._tolerance, self._f.y[self._f.is_valid])

    def _seconds_to_fit(self) -> float:
        return self._budget.remaining(1 - _TIME_AT_END)

    def _passes(self, fitted: Approximant) -> bool:
        return bool(SAFETY_FACTOR * fitted.errors(self._goal()).max() <= 1)

    def _best_is_within(self, share: float) -> bool:
        """Return whether each error of the best network passes, or is below this share of its output."""
        assert self._best
        goal, y = self._goal(), np.nan_to_num(self._f.y)
        floor = share * (abs(y) if goal.is_logarithmic else goal.largest)
        return bool((self._best.differences() <= np.maximum(goal.allowed(y) / SAFETY_FACTOR, floor)).all())

    @functools.cached_property
    def result_so_far(self) -> Approximation | None:
        """The result of a search that an exception has ended, if it has a network."""
        return self._result("interrupted") if self._best else None

    def _result(self, reason: str) -> Approximation:
        best, backend = self._best, self._design.backend
        assert best
        return Approximation(
            best.network.to(backend.xp, backend.device),
            float(best.differences().max()),
            reason == "tolerance",
            reason,
            tuple(self._f.x[best.differences().max(axis=1).argmax()].tolist()),
            self._f.evaluations,
            self._budget.elapsed,
            self._rounds,
            tuple(self._goal().absolute.tolist()),
            self._f.samples,
            None if reason == "tolerance" else f"{self._shortfall(best)}. {CAUSES[reason]}",
        )

    def _shortfall(self, best: Approximant) -> str:
        """Say how a network that has not converged falls short."""
        if self._passes(best):
            return (
                "The errors that were found are within the tolerance, but the check is incomplete: it takes "
                f"at least {self._checker.least_cost:,} evaluations"
            )
        ratio = best.errors(self._goal()).max()
        return f"The largest error is {ratio:.3g} times the tolerance, where up to 0.5 passes"

    def _show(self) -> None:
        """Draw the progress bar, if it is due."""
        if self._budget.shows_bar:
            f, seconds = self._f, self._budget.elapsed
            error = f", error={min(each.max_error for each in self._rounds):.2g}" if self._rounds else ""
            text = f"{f.evaluations:,} evaluations [{seconds:.0f} s{error}]"
            self._budget.show(f.evaluations / f.max_evaluations, text)
