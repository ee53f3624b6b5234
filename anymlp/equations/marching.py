"""Follows an initial value problem of one input through time, one short window after another.

On all of the time at once, least squares tends to break the equation early and then rest at an equilibrium.
A window has a scale of its own, so it also follows growth from a tiny start, and a fast transient.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ..surrogates.box import Floats, unit_scale
from ..toolkit import Array, Namespace, Scale, to_scaled, to_user
from .checks import SLACK, CheckedCandidate, is_uneven
from .collocation import Candidate, Collocation, SolveContext
from .equation import Equation, Term, Unknown
from .networks import fixed_layer, fixed_units, from_function, scaled_outputs
from .rounds import UNMET, Rounds

_WINDOW_TOLERANCE = UNMET**2
_FIRST_WINDOWS, _MAX_ATTEMPTS = 8, 100  # the first window is an 8th of the time
_STEPS = 64  # the knots in each window, once they are smoothed


class _Window(NamedTuple):
    """The solution from one time to another, in the window's own scales."""

    low: float
    high: float
    context: SolveContext
    candidate: Candidate

    def __call__(self, times: Floats) -> Floats:
        x, network = to_scaled(np, times, self.context.inputs, float), self.candidate.network
        return np.asarray(to_user(np, scaled_outputs(self.context, network, x), network.targets, float))


def march(rounds: Rounds, start: Candidate) -> Candidate | None:
    """Return the windows' solution on one fixed layer, which is finest where they are shortest.

    Returns None if the problem is no initial value problem, or the windows do not reach its ends.
    """
    context = rounds.context
    known = dict(
        zip(context.guesses, map(context.backend.put, map(np.array, start.coefficients)), strict=True)
    )
    terms = [term.with_coefficients(known) for term in context.terms if not term.is_measured]
    origins = {float(term.low[0]) for term in terms if not term.dimensions}
    if (
        context.encoding.width > 1
        or len(origins) != 1
        or any(t.table is not None for t in terms if t.dimensions)
    ):
        return None
    ends, windows = (min(t.low[0] for t in terms), max(t.high[0] for t in terms)), list[_Window]()
    for end in set(ends) - origins:
        windows += _windows(rounds, terms, start.network.targets, min(origins), end)
        if not any(end in (window.low, window.high) for window in windows):
            return None
    if not windows:
        return None
    windows.sort(key=lambda window: window.low)
    edges = np.array([*(window.low for window in windows), ends[1]])

    def solution(times: Floats) -> Floats:
        places = np.searchsorted(edges[1:-1], times[:, 0])
        return np.stack([window(times.clip(*ends)) for window in windows])[places, np.arange(len(times))]

    knots = to_scaled(np, edges[:, None], context.inputs, float)[:, 0]
    knots[[0, -1]] = -1, 1
    knots = _smoothed(knots) if is_uneven(knots) else None  # an even layer is more precise
    for units in fixed_units(1, start.network.sizes[-1]):
        found = from_function(context, solution, start.coefficients, units, knots)
        # A coarser layer would slide off the solution.
        if rounds.check(found, terms).score < _WINDOW_TOLERANCE:
            break
    return found


def _windows(
    rounds: Rounds, terms: Sequence[Term], scale: Scale, now: float, end: float
) -> Iterator[_Window]:
    """Yield solved windows from the initial values towards one end, each as long as one layer allows."""
    length, handover = (end - now) / _FIRST_WINDOWS, list[Term]()
    for _ in range(_MAX_ATTEMPTS):
        stop = now + length if round((end - now) / length) > 1 else end
        low, high = sorted((now, stop))
        if low == high or rounds.is_out_of_time():
            return
        parts = [
            part for term in terms if (term.dimensions or not handover) and (part := term.within(low, high))
        ]
        inputs = unit_scale(np.array([low]), np.array([high]))
        context = rounds.context._replace(terms=parts + handover, inputs=inputs, guesses={})
        found = _solved(context, scale)
        if found.score > _WINDOW_TOLERANCE:
            length = (stop - now) / 3
            continue
        yield (window := _Window(low, high, context, found.candidate))
        scale = found.candidate.network.targets._replace(mean=window(np.array([[stop]])))
        length, now = length * (2 if found.score < _WINDOW_TOLERANCE / SLACK else 1), stop
        handover = _initial_values(window, now)


def _solved(context: SolveContext, scale: Scale) -> CheckedCandidate:
    """Solve one window on the smallest fixed layer, from a constant."""
    rounds = Rounds(context, _WINDOW_TOLERANCE / SLACK)
    start = Candidate(fixed_layer(context, fixed_units(1, scale.mean.size)[0], scale), np.zeros(0))
    *_, last = rounds.on_fixed_layer(start, sets_scale=True)
    return last


def _initial_values(window: _Window, time: float) -> list[Term]:
    """Return conditions that carry a window's values over, and its slopes if an equation has second order."""
    context, candidate, at = window.context, window.candidate, np.array([[time]])
    states = [window(at)[0]]
    if any((0, 0) in term.partials for term in context.terms):
        slopes = Collocation(context, candidate).gradients(context.terms[0], at)[0]
        states.append((slopes * candidate.network.targets.deviation / context.inputs.deviation)[0])

    def condition(order: int, output: int, value: float, xp: Namespace, u: Unknown, t: Array) -> Array:
        return u[output].d(*[t] * order) - value

    terms = []
    for (order, output), value in np.ndenumerate(states):
        equation = Equation(functools.partial(condition, order, output, float(value)), [time])
        terms.append(Term(equation, 0, len(states[0]), context.random))
        terms[-1].probe(context.backend, {})
    return terms


def _smoothed(knots: Floats) -> Floats:
    """Return more knots with the same ends and density, whose spacing changes gradually."""
    indices = np.linspace(0, len(knots) - 1, (len(knots) - 1) * _STEPS + 1)
    fine = np.pad(np.interp(indices, np.arange(len(knots)), knots), 2 * _STEPS, "reflect", reflect_type="odd")
    bell = np.hanning(4 * _STEPS + 1) ** 3
    return np.convolve(fine, bell / bell.sum(), "valid")
