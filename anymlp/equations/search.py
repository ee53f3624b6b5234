"""The search of `solve`: ever finer fixed hidden layers, and then a deep network that grows.

Each stage is a generator of its rounds' results, so that `search` alone decides when to stop.
"""

import math
from collections.abc import Generator, Iterator

import numpy as np

from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork
from ..toolkit import Scale, has_levelled_off
from .checks import LEAST_DATA_WEIGHT, NEAR, CheckedCandidate, guessed_scale
from .collocation import Candidate
from .fitting import Weighting
from .marching import march
from .networks import CHEAP_WEIGHTS, fixed_layer, fixed_units, transferred, widened
from .rounds import UNMET, Rounds
from .sensitivity import Sensitivity
from .verification import Verdict, verify

_DEPTH, _WIDTHS = 5, (8, 11, 15, 20)  # of the deep network
_SLOW_ROUNDS, _SLOW_RATIO = 4, 0.6  # widen it if 4 rounds leave over 0.6 of the residual
_FAST = 0.1  # a finer layer gains fast if it leaves this share of the residual


def search(rounds: Rounds, start: Candidate) -> Verdict:
    """Run rounds until a candidate passes its verification, or nothing more can help, or time is up."""
    rounds.best = rounds.check(start)
    _regularize_if_needed(rounds, rounds.best)
    for found in _all_rounds(rounds, start):
        if rounds.meets_tolerance(found, rounds.margin) and (verdict := verify(rounds, found)).is_final:
            return verdict
        if rounds.is_out_of_time():
            verdict = verify(rounds, rounds.best)
            return verdict if verdict.is_final else verdict._replace(stop_reason="time_limit")
    return verify(rounds, rounds.best, has_stalled=True)


def first_candidate(rounds: Rounds, outputs: int, coefficients: Floats) -> Candidate:
    """Find a start, and its scale, from the equations without derivatives: boundary values and data."""
    context, scale = rounds.context, Scale(np.zeros((1, outputs)), np.ones((1, outputs)))
    layer = fixed_layer(context, fixed_units(context.encoding.inputs, outputs)[0], scale)

    def constant(scale: Scale) -> Candidate:
        return Candidate(layer._replace(targets=scale), coefficients)

    candidates = [constant(scale)]  # the most promising first
    if conditions := [term for term in context.terms if not term.has_derivatives]:
        scale = guessed_scale(
            rounds.fit_part(candidates[0], conditions, damping=1e-10, iterations=8).spread()
        )
        smooth = rounds.fit_part(constant(scale), conditions, damping=1e-4, iterations=2).candidate
        candidates = [smooth._replace(coefficients=coefficients), constant(scale)]
    candidates.append(constant(scale._replace(mean=scale.mean + scale.deviation)))
    return first_finite(rounds, candidates)


def first_finite(rounds: Rounds, candidates: list[Candidate]) -> Candidate:
    """Return the first of these candidates for which all residuals are finite."""
    for checked in map(rounds.check, candidates):
        if math.isfinite(checked.score):
            return checked.candidate
    term, check = max(checked.checks.items(), key=lambda pair: pair[1].relative)
    point = check.rows[np.argmin(np.isfinite(check.residuals)), : term.inputs]
    raise ValueError(
        f"{term.name} or its slope is NaN or infinite at {tuple(point.tolist())}, for each first guess of u: "
        "see to its divisions, roots and logarithms, and multiply a singular equation through"
    )


def _regularize_if_needed(rounds: Rounds, start: CheckedCandidate) -> None:
    """Start a penalty if the data must determine a whole function, and not just some constants."""
    context = rounds.context
    constants = 2 * start.candidate.network.sizes[-1] + len(context.guesses)  # of integration, and unknown
    if (
        context.has_data
        and Sensitivity(context, start, Weighting(LEAST_DATA_WEIGHT)).effective > constants + 1
    ):
        rounds.weighting = Weighting(l2=UNMET**2)  # the evidence rule soon replaces it


def _all_rounds(rounds: Rounds, start: Candidate) -> Iterator[CheckedCandidate]:
    """Run the stages in turn. A start that is already deep skips the fixed layers."""
    if not start.is_deep:
        start = yield from _fixed_layers(rounds, start)
        assert rounds.best
        if rounds.best.score < UNMET**2:  # a deep network would hardly beat that
            return
        empty = ScaledNetwork.empty(rounds.context.encoding.width, _DEPTH, "tanh", start.network.targets)
        start = start._replace(network=empty)
    yield from _deep_networks(rounds, start)


def _fixed_layers(rounds: Rounds, start: Candidate) -> Generator[CheckedCandidate, None, Candidate]:
    """Fit the output weights of ever finer fixed layers. Return a scale and coefficients to go on with."""
    context, outputs, first = rounds.context, start.network.sizes[-1], start
    last = yield from rounds.on_fixed_layer(start, sets_scale=True)
    start, error_before, may_march = start.rescaled(last.candidate.network.targets), math.inf, True
    for units in fixed_units(context.encoding.inputs, outputs):
        error, growth = last.worst(is_measured=False), units / last.candidate.network.sizes[1]
        if growth <= 1:
            continue
        is_worthwhile = error <= _FAST * min(error_before, _FAST) or units * outputs <= CHEAP_WEIGHTS
        if not is_worthwhile or 4 * rounds.iteration_seconds * growth**3 > context.budget.remaining():
            break
        source = last.candidate if error < NEAR else start
        finer = transferred(context, source, units, last.variation, ridge=1e-4 * min(error, 1))
        last, error_before = (yield from rounds.on_fixed_layer(finer)), error
        if may_march and last.worst(is_measured=False) > _FAST * error:
            may_march = False
            if marched := march(rounds, first):
                last, error_before = (yield from rounds.on_fixed_layer(marched)), math.inf
    return last.candidate if last.worst(is_measured=False) < NEAR else start


def _deep_networks(rounds: Rounds, start: Candidate) -> Iterator[CheckedCandidate]:
    """Train all weights of a deep network, and widen it whenever progress slows."""
    assert rounds.best
    rival, found, scores = rounds.best.score, None, list[float]()
    rounds.weighting = Weighting(l2=rounds.weighting.l2 / rounds.weighting.data**2)
    for width in (each for each in _WIDTHS if each >= start.network.sizes[1]):
        found = rounds.check(start._replace(network=widened(rounds.context, start.network, width, found)))
        damping, best = found.damping, [math.inf]  # the best score so far, after each round
        while not has_levelled_off(best, _SLOW_ROUNDS, _SLOW_RATIO):
            found, fit = rounds.run(found, damping)
            yield found
            damping = min(fit.damping, UNMET)
            best.append(min(best[-1], found.score))
        start, is_beaten = found.candidate, bool(scores) and _FAST * best[-1] > rival
        scores.append(best[-1])
        if is_beaten or has_levelled_off(scores, 2, _SLOW_RATIO):
            return
