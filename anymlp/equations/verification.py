"""Verifies a candidate by means that its fit did not use: a dense sweep, and a second solve."""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ..surrogates.box import Floats
from ..toolkit import to_scaled
from .checks import CHANGE, NEAR, SLACK, CheckedCandidate, relative_rms
from .collocation import Candidate, Collocation, SolveContext
from .fitting import CollocationFit, Weighting
from .networks import CHEAP_WEIGHTS, fixed_units, sample, scaled_outputs, transferred, widened
from .rounds import UNMET, Rounds
from .sensitivity import Sensitivity

_SWEPT = 100_000  # points in the box of an equation, and a tenth of that on a face
_CROWDED = np.tanh(np.linspace(-8, 8, 1001)) / math.tanh(8)  # knots that are densest at both ends
_CROWDING = 10 * math.cosh(8) ** 2  # ten times the ratio of their spacings, which alone can amplify so much
_COMPARED = 1000  # points of each equation, at which the two solutions are compared

_NOT_UNIQUE = "the solution is not unique, or too ill-conditioned for float64"
_MISSING = "A condition may be missing or, as at a resonance, the equations may contradict each other"
_FEW_POINTS = (
    "An equation may have too few points, so that u is free between them, or a condition may be missing"
)
_FEW_DATA = "The data are too few or too noisy"
_STALLED = "More units no longer help"
_ROUGH = "The equations may contradict each other, or the solution may be too rough"
_ILL_CONDITIONED = (
    "The problem may be ill-conditioned, so that it amplifies residuals, or have too few points"
)


class Verdict(NamedTuple):
    """A candidate, with what is known of its error."""

    checked: CheckedCandidate
    stop_reason: str
    finding: str = ""  # what is wrong with it
    cause: str = ""  # the likely reason for that
    error: Floats | float = math.inf  # of each output, in the user's units
    coefficient_errors: Floats | float = math.inf
    is_final: bool = False  # whether a smaller residual would change nothing


def verify(rounds: Rounds, first: CheckedCandidate, *, has_stalled: bool = False) -> Verdict:
    """Estimate a candidate's error, and say whether it is a solution or else why not."""
    context = rounds.context

    # Are the equations met everywhere?
    if not context.budget.is_spent:
        first = _swept(rounds, first)
    relative, name = max((0.0 if t.is_measured else c.relative, t.name) for t, c in first.checks.items())
    is_met, residual = rounds.meets_tolerance(first), f"{name} has a relative residual of {relative:.1g}"
    if not is_met and relative > NEAR:
        return Verdict(first, "unmet", residual, _ROUGH)
    if context.budget.remaining() <= rounds.iteration_seconds:
        return Verdict(first, "time_limit", f"{residual}, and no time was left to estimate the error")

    # Do they, and any data, leave one solution?
    points = _points_to_compare(context, first.candidate)
    noise, standard_errors = _effects_of_noise(rounds, first, points)
    loose = _loose_coefficients(context, first.candidate, standard_errors)
    if not (loose or _is_unique(rounds, first, points)):
        cause = _FEW_POINTS if context.has_given_points else _MISSING
        return Verdict(first, "unmet", _NOT_UNIQUE, cause, is_final=is_met)

    # Does a second solve find the same one?
    second, x = _second_solve(rounds, first), to_scaled(np, points, context.inputs, float)
    values, others = (scaled_outputs(context, each.network, x) for each in (first.candidate, second))
    difference = np.maximum(abs(values - others).max(axis=0), first.least_error())
    ranges = np.maximum(np.ptp(values, axis=0), 1)
    share = np.max(difference / ranges)
    excess = np.max(difference / np.maximum(math.sqrt(rounds.tolerance) * ranges, noise))
    error = (difference + noise) * first.candidate.network.targets.deviation[0]
    coefficient_errors = np.hypot(first.candidate.coefficients - second.coefficients, standard_errors)

    def verdict(stop_reason: str, finding: str = "", cause: str = "", *, is_final: bool = False) -> Verdict:
        return Verdict(first, stop_reason, finding, cause, error, coefficient_errors, is_final)

    if loose:
        what = f"tell {' and '.join(loose)} apart" if loose[1:] else f"determine {loose[0]}"
        return verdict("unmet", "the coefficients are not unique", f"The data cannot {what}", is_final=is_met)
    if rounds.weighting.l2 and (noise > ranges).any():
        return verdict("unmet", "the solution is not unique", _FEW_DATA, is_final=is_met)
    if not (is_met or (has_stalled and max(relative, share) <= SLACK * rounds.tolerance)):
        finding = f"{residual}, and a second solution differs by {share:.1g} of the range"
        is_far = max(relative, share) > UNMET
        return verdict("unmet", finding, _ROUGH) if is_far else verdict("stalled", finding, _STALLED)
    if not excess <= 1:
        rounds.margin = min(rounds.margin, relative / rounds.allowed / excess)
        finding = f"the residuals are small, but a second solution differs by {share:.1g} of the range"
        return verdict("unmet", finding, _ILL_CONDITIONED)
    return verdict("tolerance", is_final=True)


def _swept(rounds: Rounds, checked: CheckedCandidate) -> CheckedCandidate:
    """Evaluate the equations on many new points, and remember any at which a check has missed something."""
    residuals, checks = Collocation(rounds.context, checked.candidate), {}
    for term, check in checked.checks.items():
        rows = term.sample(_SWEPT if term.dimensions == term.inputs else _SWEPT // 10, is_uniform=True)
        order = np.argsort(check.rows[:, 0])  # the sizes differ only with one input
        sizes = np.interp(rows[:, 0], check.rows[order, 0], check.sizes[order])
        relative = relative_rms(found := residuals.sweep(term, rows), sizes)
        checks[term] = check._replace(relative=max(relative, check.relative))
        if not term.is_measured and relative > max(rounds.allowed, CHANGE * check.relative):
            rounds.remember(term, rows[np.argsort(abs(found / sizes))[-len(check.rows) // 10 :]])
    return checked._replace(checks=checks)


def _points_to_compare(context: SolveContext, candidate: Candidate) -> Floats:
    """Return points of each equation, and some between the given points of a domain."""
    found, random = [], context.random
    has_derivatives = any(term.has_derivatives for term in context.terms)
    for term in context.terms:
        points = sample(context, term, _COMPARED, candidate.network)[:, : term.inputs]
        found.append(points := random.permutation(points)[: 10 * _COMPARED])
        if term.table is not None and term.has_derivatives == has_derivatives:
            x = to_scaled(np, points, context.inputs, float)
            distances = (
                np.sum(x**2, axis=1) - 2 * x[:_COMPARED] @ x.T
            )  # squared, but for a constant in each row
            nearest = np.argsort(distances, axis=1)[:, 1 : 1 + 2 * term.inputs]
            found.append(np.reshape(points[:_COMPARED, None] / 2 + points[nearest] / 2, (-1, term.inputs)))
    corners = [np.array([t.low, t.high]) for t in context.terms if t.table is None]
    return np.concatenate([random.permutation(each)[:_COMPARED] for each in found + corners])


def _effects_of_noise(rounds: Rounds, checked: CheckedCandidate, points: Floats) -> tuple[Floats, Floats]:
    """Return twice each scaled output's largest standard error, and each coefficient's standard error."""
    context, outputs = rounds.context, np.zeros(checked.candidate.network.sizes[-1])
    if not (context.guesses or context.has_data):
        return outputs, np.zeros(0)
    found = Sensitivity(context, checked, rounds.weighting)
    if checked.worst(is_measured=True) > rounds.tolerance:
        outputs = 2 * found.noise * found.of_outputs(points)
    # Exact data too are known only to the tolerance, or coefficients that are free would seem precise.
    return outputs, max(found.noise, rounds.tolerance * rounds.weighting.data) * found.of_coefficients()


def _loose_coefficients(context: SolveContext, candidate: Candidate, standard_errors: Floats) -> list[str]:
    """Name the coefficients whose standard error is above both their value and their first guess."""
    magnitudes = np.maximum(abs(candidate.coefficients), [abs(g) or 1 for g in context.guesses.values()])
    return [*map(repr, itertools.compress(context.guesses, standard_errors > magnitudes))]


def _is_unique(rounds: Rounds, checked: CheckedCandidate, points: Floats) -> bool:
    """Return whether the equations, linearised at the candidate, leave u no freedom.

    Two solves cannot tell: of many solutions, both tend to find the smoothest. But then the factor by which
    a residual can move u has no bound: it keeps growing on finer layers, until rounding sets it.
    """
    context, network = rounds.context, checked.candidate.network
    if rounds.weighting.l2:  # the penalty picks one solution, and the standard errors say how freely
        return True
    least = fixed_units(context.encoding.inputs, network.sizes[-1])[0]

    @functools.cache
    def amplification(units: int, *, is_crowded: bool = False) -> float:
        knots = _CROWDED if is_crowded else None
        probe = transferred(context, checked.candidate, units, checked.variation, knots=knots)
        found = Sensitivity(context, rounds.check(probe), Weighting())
        largest = float(found.of_outputs(points).max())
        return largest if largest * found.rounding < NEAR else math.inf

    if context.has_given_points:  # a fine enough layer is always free between those, so only this one counts
        return amplification(max(least, network.sizes[1])) * checked.score <= math.sqrt(rounds.tolerance)
    own = network.sizes[1] if context.encoding.inputs == 1 else 0  # with more, such layers take too long
    units = max(least, own, CHEAP_WEIGHTS // 2 // network.sizes[-1])
    if context.encoding.width == 1 and amplification(320, is_crowded=True) > _CROWDING * amplification(units):
        return False  # u is free in a boundary layer, which is too thin for evenly spread units
    for coarse, fine in itertools.pairwise(map(amplification, (units // 2, units, 2 * units))):
        if fine < CHANGE * coarse or fine == math.inf:
            return fine < math.inf
    return fine * UNMET < 1


def _second_solve(rounds: Rounds, first: CheckedCandidate) -> Candidate:
    """Solve again, from another start, with another size of network and other points, as far as it goes."""
    context, start = rounds.context, first.candidate
    units, distance = start.network.sizes[1], math.sqrt(max(first.score, rounds.tolerance))
    if start.is_deep:
        start = start._replace(network=widened(context, start.network, units + 1))
    else:  # the ridge drops the detail that the equations determine least, which must then be found anew
        change = units // 8 if start.trained_count <= CHEAP_WEIGHTS else -(units // 8)
        start = transferred(context, start, units + change, first.variation, ridge=distance)
    weights, biases = start.network.weights[-1], start.network.biases[-1]
    weights = weights + context.random.normal(0, distance / math.sqrt(units), weights.shape)
    start = start._replace(network=start.network.with_output_layer(weights, biases))
    fit = CollocationFit(context, rounds.check(start), rounds.weighting, first.damping)
    fit.run(start.iterations, 0.0, lambda: rounds.is_out_of_time(1.0, 2 * fit.iteration_seconds))
    return fit.candidate
