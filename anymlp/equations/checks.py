"""How well a candidate meets the equations at some points, in measures that have no units."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ..surrogates.box import Floats
from ..toolkit import Scale, to_scaled
from .collocation import Candidate, Collocation, Linearized, SolveContext, knots_of, rms
from .equation import Term

LEAST_DATA_WEIGHT = 1e-3  # the factor on the residuals of noisy data, beside 1 for the other equations
NEAR = 3e-2  # a candidate with a smaller relative residual is a better start than a new one
CHANGE = 3  # a scale, a weight or a residual has changed once it differs by this factor
SLACK = 100  # terms that are within this factor of each other count as alike
_UNEVEN = 8  # a layer on one input is even, unless the solution needs spacings that differ by this factor
_LEAST_SHARE = 1e-7  # of a sum of large parts: float64 cannot give a smaller one to the default tolerance


class Check(NamedTuple):
    """How well a candidate meets one equation at some rows."""

    rows: Floats
    residuals: Floats
    sizes: Floats  # the magnitude of the equation's terms in each row. A residual divided by it has no units
    relative: float  # the RMS of the residuals over those sizes, or infinity if any is not finite
    by_output: Floats  # the magnitude of each output's terms, if it varied by its scale
    values: Floats  # the outputs, in the user's units
    steepness: Floats  # the norm of each row's scaled value and derivatives

    @property
    def rms(self) -> float:
        return float(rms(self.residuals)) if math.isfinite(self.relative) else math.inf


class CheckedCandidate(NamedTuple):
    """A candidate, with a check of each equation."""

    candidate: Candidate
    checks: dict[Term, Check]
    variation: Floats  # along each input: 1, or less if the equations flatten the solution along it

    def worst(self, *, is_measured: bool) -> float:
        """Return the largest relative residual of the equations with data, or of the others."""
        return max((c.relative for t, c in self.checks.items() if t.is_measured == is_measured), default=0.0)

    @property
    def score(self) -> float:
        """The relative residual by which candidates are ranked. Data count little, since they are noisy."""
        return math.hypot(self.worst(is_measured=False), LEAST_DATA_WEIGHT * self.worst(is_measured=True))

    @property
    def damping(self) -> float:
        """The damping with which a fit should start from here: the nearer the solution, the less."""
        if self.candidate.is_deep:
            return min(max(1e-4 * self.score**2, 1e-14), 1e-3)
        # It is a share of all that the weights change, which terms that cancel would make too large.
        stiffness = max(1.0, *(check.by_output.max() / check.sizes.min() for check in self.checks.values()))
        return (max(1e-14 * self.score**2, 1e-28) if self.score < NEAR else 1e-8) / stiffness**2

    def least_error(self) -> Floats:
        """Return each scaled output's largest relative residual. In a condition, that is its error itself."""
        exact = [check for term, check in self.checks.items() if not term.is_measured]
        return np.max([check.relative * (check.by_output > 0) for check in exact], axis=0, initial=0)

    def spread(self) -> Scale:
        """Return each output's mean, and its largest deviation in an equation."""
        values = [check.values for check in self.checks.values()]
        mean = np.mean([each.mean(axis=0, keepdims=True) for each in values], axis=0)
        return Scale(mean, np.max([rms(each - mean) for each in values], axis=0, keepdims=True))

    def output_scale(self) -> Scale:
        """Return the scale of the outputs as they are.

        An output that is constant, or 0, gets the deviation below which it is lost in rounding, in the
        noise of its data, or beside the other outputs in every equation that holds it.
        """
        (mean, deviation), old = self.spread(), self.candidate.network.targets
        terms = np.array([c.by_output for t, c in self.checks.items() if t.has_derivatives], ndmin=2)
        if terms.size:
            others = (terms * deviation / old.deviation) @ (1 - np.eye(mean.size))
            ratios = np.where(terms > 0, others / terms, math.inf).min(axis=0)
            deviation = np.maximum(deviation, np.nan_to_num(ratios, posinf=0) * old.deviation / SLACK)
        if noises := [c.rms / c.by_output for t, c in self.checks.items() if t.is_measured]:
            deviation = np.maximum(deviation, np.nan_to_num(np.min(noises, axis=0), posinf=0) * old.deviation)
        deviation = np.maximum(deviation, _LEAST_SHARE * abs(mean))
        return Scale(mean, np.where(deviation > 0, deviation, old.deviation))


def has_changed(first: ArrayLike, second: ArrayLike) -> bool:
    """Return whether any of these magnitudes differs from its partner by more than the factor `CHANGE`."""
    return bool(np.any(np.maximum(first, second) > CHANGE * np.minimum(first, second)))


def guessed_scale(spread: Scale) -> Scale:
    """Return a first scale from the spread of some values or, where they are constant, their magnitude."""
    mean, deviation = spread
    deviation = np.where(deviation > _LEAST_SHARE * abs(mean), deviation, abs(mean))
    return Scale(mean, np.where(deviation > 0, deviation, 1.0))


def is_uneven(knots: Floats) -> bool:
    """Return whether these points on a line are far denser in some places than in others."""
    return bool(np.diff(knots).max() > _UNEVEN * np.diff(knots).min())


def relative_rms(residuals: Floats, sizes: Floats) -> float:
    """Return the RMS of the residuals over their sizes, or infinity if any is not finite."""
    found = math.sqrt(np.mean((residuals / sizes) ** 2))
    return found if math.isfinite(found) else math.inf


def check(context: SolveContext, candidate: Candidate, rows: Mapping[Term, Floats]) -> CheckedCandidate:
    """Evaluate each equation at its rows, and measure its terms as they are for this candidate."""
    residuals = Collocation(context, candidate)
    found = {term: residuals.linearized(term, each) for term, each in rows.items()}
    variation = np.minimum(1, SLACK * _balance(found, context.encoding.inputs))
    if variation.min() < 1:
        widest = max(rows, key=lambda term: (term.dimensions, term.has_derivatives))
        variation = np.clip(SLACK * rms(residuals.gradients(widest, rows[widest])).max(axis=1), variation, 1)
    checks, knots = {}, knots_of(candidate.network)
    for term, (r, derivatives, slopes, values) in found.items():
        least = np.array([[variation[list(partial)].min(initial=1)] for partial in term.partials])
        terms = rms(slopes) * np.hypot(least, rms(derivatives))
        sizes = _size(terms)
        if knots is not None and is_uneven(knots):  # a fast transient's large terms count only where they are
            x = to_scaled(np, rows[term][:, :1], context.inputs, float)
            crowding = np.interp(x, knots, np.diff(knots).max() / np.gradient(knots))
            least = (crowding ** np.array([*map(len, term.partials)]))[..., None]
            sizes = _size(abs(slopes) * np.hypot(least, derivatives))
        sizes = np.full(len(r), np.where(sizes > 0, sizes, float(rms(r[np.isfinite(r)])) or 1.0))
        by_output, steepness = np.asarray(np.hypot.reduce(terms)), np.linalg.norm(derivatives, axis=(1, 2))
        checks[term] = Check(rows[term], r, sizes, relative_rms(r, sizes), by_output, values, steepness)
    return CheckedCandidate(candidate, checks, variation)


def _balance(found: Mapping[Term, Linearized], inputs: int) -> Floats:
    """Return how little u must vary along each input for its derivatives to be as small as other terms.

    It is tiny across a thin domain, where a second derivative has the factor 1 / thickness².
    """
    balance = np.ones(inputs)
    for term, (_, _, slopes, _) in found.items():
        factors = rms(slopes).max(axis=1)
        for index in range(inputs):
            is_along = np.array([index in partial for partial in term.partials])
            least_other = factors[~is_along & (factors > 0)].min(initial=math.inf)
            balance[index] = min(balance[index], least_other / factors[is_along].max(initial=0))
    return balance


def _size(terms: Floats) -> Floats:
    """Return an equation's size from that of its terms, (..., derivatives, outputs). The values' come first.

    The values of several outputs can cancel, as in a fast reaction. What is left of them balances the
    derivatives, so they count for no more than those do.
    """
    orders = np.asarray(np.hypot.reduce(terms, axis=-1))
    values, derivatives = orders[..., 0], np.hypot.reduce(orders[..., 1:], axis=-1, initial=0)
    can_cancel = (derivatives > 0) & (np.count_nonzero(terms[..., 0, :], axis=-1) > 1)
    values = np.where(can_cancel, np.clip(SLACK * derivatives, _LEAST_SHARE * values, values), values)
    return np.asarray(np.hypot(values, derivatives))
