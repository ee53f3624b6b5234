"""One round of `solve`: fit a candidate, check it on new points, and keep it if it is the best."""

import math
from collections.abc import Generator, Sequence

import numpy as np

from ..surrogates.box import Floats
from .checks import CHANGE, LEAST_DATA_WEIGHT, NEAR, CheckedCandidate, check, has_changed
from .collocation import Candidate, SolveContext
from .equation import Term
from .fitting import CollocationFit, Weighting, point_count
from .networks import sample
from .sensitivity import Sensitivity

UNMET = 1e-3  # an equation is far from met above this relative residual
_SEARCH_SHARE = 0.9  # of the time limit. The rest is kept for the second solve
_CHECKED_PER_FITTED = 16  # a deep network is checked on 16 times the points that it is fitted to
_MAX_GIVEN_ROWS = 10_000  # of an equation, in one round
_MAX_ROUNDS = 12  # on one fixed layer
_MAX_RESCALINGS = 6  # an output that is 0 everywhere would shrink for ever


class Rounds:
    """Runs the rounds of one call, and holds what passes from one to the next."""

    def __init__(self, context: SolveContext, tolerance: float) -> None:
        self.context, self.tolerance = context, tolerance
        self.best: CheckedCandidate | None = None
        self.weighting = Weighting()
        self.margin = 1.0  # the share of the tolerance to reach: less, once an error has proved too large
        self._missed: dict[Term, Floats] = {}  # the points at which a sweep has found large residuals
        self.iteration_seconds = 0.0  # on average, in the last fit
        self._rescalings_left = _MAX_RESCALINGS
        self._noise = 0.0  # the data's relative residual, if that has settled

    def is_out_of_time(self, share: float = _SEARCH_SHARE, seconds: float = 0.0) -> bool:
        """Return whether at most these seconds are left of a share of the time. It draws the progress bar."""
        budget = self.context.budget
        if budget.shows_bar:
            best = f", relative residual={self.best.worst(is_measured=False):.2g}" if self.best else ""
            budget.show(0.0, f"[{budget.elapsed:.0f} s{best}]")
        return budget.remaining(share) <= seconds

    @property
    def allowed(self) -> float:
        """The relative residual that counts as 0: the tolerance, or one far below the noise of the data."""
        return max(self.tolerance, LEAST_DATA_WEIGHT / 10 * self._noise)

    def meets_tolerance(self, found: CheckedCandidate, margin: float = 1.0) -> bool:
        """Return whether all equations are met, but for data whose residual has settled at their noise."""
        is_explained = bool(self._noise) or found.worst(is_measured=True) <= self.tolerance
        return is_explained and found.worst(is_measured=False) <= margin * self.allowed

    def check(self, candidate: Candidate, terms: Sequence[Term] = ()) -> CheckedCandidate:
        """Evaluate these equations, or all, on new points. The next fit chooses its points from those."""
        rows = {}
        for term in terms or self.context.terms:
            count = point_count(term, candidate) * (_CHECKED_PER_FITTED if candidate.is_deep else 1)
            rows[term] = sample(self.context, term, count, candidate.network)
            if term.table is not None and len(term.table) > _MAX_GIVEN_ROWS:
                rows[term] = self.context.random.choice(term.table, _MAX_GIVEN_ROWS, replace=False)
            if term in self._missed:
                rows[term] = np.concatenate([rows[term], self._missed[term]])
        return check(self.context, candidate, rows)

    def remember(self, term: Term, rows: Floats) -> None:
        """Check an equation at these rows too from now on, the best candidate's first."""
        self._missed[term] = rows
        self.best = self.best and self.check(self.best.candidate)

    def run(
        self, start: CheckedCandidate, damping: float, *, sets_scale: bool = False
    ) -> tuple[CheckedCandidate, CollocationFit]:
        """Run a round on all equations. Return its result, and the fit that led there.

        The outputs are rescaled to suit the result if that is near the solution, or if `sets_scale`.
        """
        fit = CollocationFit(self.context, start, self.weighting, damping)
        goal = NEAR * self.margin * self.tolerance * self.weighting.data  # new points have larger residuals
        try:
            fit.run(start.candidate.iterations, goal, self.is_out_of_time)
        except KeyboardInterrupt:  # the iterations that have finished may have given the best candidate
            self._keep_if_best(self.check(fit.candidate))
            raise
        found, self.iteration_seconds = self.check(fit.candidate), fit.iteration_seconds
        if sets_scale or found.score < NEAR:
            found = self._rescaled(found)
        self._reweigh(found, start)
        self._keep_if_best(found)
        return found, fit

    def on_fixed_layer(
        self, start: Candidate, *, sets_scale: bool = False
    ) -> Generator[CheckedCandidate, None, CheckedCandidate]:
        """Run rounds on one fixed layer while they help."""
        found = self.check(start)
        damping = found.damping
        for _ in range(_MAX_ROUNDS):
            before, weighting = found, self.weighting
            found, fit = self.run(before, damping, sets_scale=sets_scale)
            yield found
            damping = min(fit.damping, max(damping, found.damping))
            is_gaining = fit.has_run_out and CHANGE * found.score < before.score
            is_reweighed = has_changed([*found.variation, *self.weighting], [*before.variation, *weighting])
            if not (is_gaining or is_reweighed or found.candidate is not fit.candidate):  # that is, rescaled
                break
        return found

    def fit_part(
        self, candidate: Candidate, terms: Sequence[Term], damping: float, iterations: int
    ) -> CheckedCandidate:
        """Fit only a part of the problem. The result can start a round, but is never kept as the best."""
        fit = CollocationFit(self.context, self.check(candidate, terms), self.weighting, damping)
        fit.run(iterations, 0.0, self.is_out_of_time)
        return self.check(fit.candidate, terms)

    def _reweigh(self, found: CheckedCandidate, before: CheckedCandidate) -> None:
        """Weigh each kind of residual against its own size, as a likelihood does, and so any penalty too."""
        error, misfit, old = found.worst(is_measured=False), found.worst(is_measured=True), self.weighting
        if not 0 < misfit < math.inf:
            return
        data = min(1.0, max(error / misfit, old.data / 10, LEAST_DATA_WEIGHT))
        l2 = old.l2 and Sensitivity(self.context, found, old).l2 * (data / old.data) ** 2
        self.weighting = Weighting(data, l2)
        has_settled = misfit > 0.9 * before.worst(is_measured=True) and not has_changed(self.weighting, old)
        self._noise = misfit if has_settled and old.data == LEAST_DATA_WEIGHT else 0.0

    def _keep_if_best(self, found: CheckedCandidate) -> None:
        if not self.best or found.score < self.best.score:
            self.best = found

    def _rescaled(self, found: CheckedCandidate) -> CheckedCandidate:
        """Give the outputs the scale of the candidate's own values, if theirs is far from that."""
        old, new = found.candidate.network.targets, found.output_scale()
        if not (has_changed(new.deviation, old.deviation) and self._rescalings_left):
            return found
        self._rescalings_left -= 1
        self.best = self.best and self.check(self.best.candidate.rescaled(new))  # scores depend on the scale
        return self.check(found.candidate.rescaled(new))
