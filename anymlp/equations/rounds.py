"""One round of `solve`: fit a candidate, check it on new points, and keep it if it is the best."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from .collocation import LEAST_DATA_WEIGHT, Candidate, Check, CheckedCandidate, Collocation, SolveContext
from .equation import Term
from .fitting import CollocationFit, point_count

WARM_START_RESIDUAL = 3e-2  # a candidate with a smaller relative residual is a better start than a new one
UNMET = 1e-3  # an equation is far from met above this relative residual, or this share of its source
_CHECKED_PER_FITTED = 16  # a deep network is checked on 16 times the points that it is fitted to
_MAX_GIVEN_ROWS = 10_000  # of an equation, in one round
_MAX_RESCALINGS = 6  # an output that is 0 everywhere would shrink for ever
_LEAST_SOURCE = 1e-6  # a smaller relative residual is no source: the constant's own error may cause it
_MAIN_SOURCE = 0.1  # a source must be this share of the largest, or the solution's own error may hide it
_BELOW_NOISE = 1e-4  # with noisy data, the other equations are met at this share of the data's residual


class Rounds:
    """Runs the rounds of one call, and holds what passes from one to the next.

    That is the best candidate, the weight of the data, and the sources: the residuals of a constant u, such
    as a forcing or a boundary value, which drive the solution.
    """

    def __init__(self, context: SolveContext, tolerance: float) -> None:
        self.context, self.tolerance = context, tolerance
        self.best: CheckedCandidate | None = None
        self.data_weight, self._rescalings_left = 1.0, _MAX_RESCALINGS
        self.iteration_seconds = 0.0  # on average, in the last fit
        self._sources: dict[Term, float] = {}
        self._is_solved = False

    @property
    def stop_reason(self) -> str | None:
        """The reason why no further round may start, if there is one."""
        return "tolerance" if self._is_solved else "time_limit" if self.context.budget.is_spent else None

    def check(self, candidate: Candidate, terms: Sequence[Term] = ()) -> CheckedCandidate:
        """Evaluate these equations, or all, on new points. The next fit chooses its points from those."""
        residuals, checks = Collocation(self.context, candidate), {}
        for term in terms or self.context.terms:
            count = point_count(term, candidate) * (_CHECKED_PER_FITTED if candidate.is_deep else 1)
            rows = term.sample(count, is_uniform=candidate.is_deep)
            if term.table is not None and len(rows) > _MAX_GIVEN_ROWS:
                rows = self.context.random.choice(rows, _MAX_GIVEN_ROWS, replace=False)
            checks[term] = residuals.check(term, rows)
        return CheckedCandidate(candidate, checks)

    def run(
        self, start: CheckedCandidate, damping: float, iterations: int, *, sets_scale: bool = False
    ) -> tuple[CheckedCandidate, CollocationFit]:
        """Run a round on all equations. Return its result, and the fit that led there.

        The outputs are rescaled to suit the result if that is near the solution, or if `sets_scale`.
        """
        fit = CollocationFit(self.context, start, self.data_weight, damping)
        try:
            fit.run(iterations, 0.03 * self.tolerance * self.data_weight, self._show)
        except KeyboardInterrupt:  # the iterations that have finished may have given the best candidate
            self._keep_if_best(self.check(fit.candidate))
            raise
        found, self.iteration_seconds = self.check(fit.candidate), fit.iteration_seconds
        if sets_scale or found.score < WARM_START_RESIDUAL:
            found = self._rescaled(found)
        self._is_solved = self._meets_tolerance(found, start)
        self._keep_if_best(found)
        error, misfit = found.worst(is_measured=False), found.worst(is_measured=True)
        if 0 < misfit < math.inf:  # as in a likelihood, each kind of residual is weighed against its own size
            self.data_weight = min(1.0, max(error / misfit, self.data_weight / 10, LEAST_DATA_WEIGHT))
        return found, fit

    def fit_part(
        self, candidate: Candidate, terms: Sequence[Term], damping: float, iterations: int, goal: float = 0.0
    ) -> CheckedCandidate:
        """Fit only a part of the problem. The result can start a round, but is never kept as the best."""
        fit = CollocationFit(self.context, self.check(candidate, terms), self.data_weight, damping)
        fit.run(iterations, goal, self._show)
        self.iteration_seconds = fit.iteration_seconds
        return self.check(fit.candidate, terms)

    def find_sources(self, constant: Candidate) -> None:
        """Record each equation's residual for a constant u. A solution must reduce the largest of these."""
        if any(term.is_measured for term in self.context.terms):  # data fix the size of the solution anyway
            return
        checks = {t: check for t, check in self.check(constant).checks.items() if check.relative < math.inf}
        least = max(
            _LEAST_SOURCE if constant.network.targets.mean.any() else 0.0,
            _MAIN_SOURCE * max((check.relative for check in checks.values()), default=0.0),
        )
        self._sources = {term: check.rms for term, check in checks.items() if check.relative > least}

    def missed_source(self, checks: Mapping[Term, Check]) -> tuple[float, str] | None:
        """If a candidate leaves too much of a source, return the share that is left and the equation's name.

        Relative residuals cannot tell: a huge solution of the equations without sources makes them all small.
        """
        shares = [(checks[term].rms / source, term.name) for term, source in self._sources.items()]
        return max(shares) if shares and max(shares)[0] > max(UNMET, math.sqrt(self.tolerance)) else None

    def _meets_tolerance(self, found: CheckedCandidate, before: CheckedCandidate) -> bool:
        """Return whether all equations are met, but for data whose residual has settled at their noise."""
        error, misfit = found.worst(is_measured=False), found.worst(is_measured=True)
        has_settled = 0.9 * before.worst(is_measured=True) < misfit < math.inf
        is_noise = has_settled and self.data_weight == LEAST_DATA_WEIGHT
        is_met = max(error, misfit) <= self.tolerance or (is_noise and error <= _BELOW_NOISE * misfit)
        return is_met and not self.missed_source(found.checks)

    def _keep_if_best(self, found: CheckedCandidate) -> None:
        if self._is_solved or not self.best or found.score < self.best.score:
            self.best = found

    def _rescaled(self, found: CheckedCandidate) -> CheckedCandidate:
        """Give the outputs the scale of the candidate's own values, if theirs is far from that."""
        old, new = found.candidate.network.targets, found.output_scale()
        is_off = (abs(np.log(new.deviation / old.deviation)) > math.log(3)).any()
        if not (is_off and self._rescalings_left):
            return found
        self._rescalings_left -= 1
        self.best = self.best and self.check(self.best.candidate.rescaled(new))  # scores depend on the scale
        return self.check(found.candidate.rescaled(new))

    def _show(self) -> None:
        budget = self.context.budget
        if budget.shows_bar:
            best = f", relative residual={self.best.worst(is_measured=False):.2g}" if self.best else ""
            budget.show(0.0, f"[{budget.elapsed:.0f} s{best}]")
