"""`solve` and its result."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..network import MLP
from ..surrogates.box import unit_scale
from ..toolkit import Backend, Budget, Namespace, Saved, Scale, Schema, arguments, backends, make_engines
from .collocation import SolveContext
from .equation import Equation, Term
from .rounds import UNMET, Rounds
from .search import search

_MAX_OUTPUTS = 16
_MAX_GAP = 1e-3  # a condition may lie this share of a range outside a box, which may avoid a singular point


@dataclass(frozen=True)
class Solution(Saved):
    """The result of `solve`: a network, and how well it meets each equation.

    **A small residual is no bound on the error.** Where a condition is missing, or the problem amplifies
    small changes, a network can meet every equation and still be far from the solution that you mean.

    Attributes
    ----------
    network : MLP
        The best network found. It is in float64, on the backend of the call, and takes and gives your units.
    residuals : tuple of float
        For each equation, the root mean square of its residual, in its own units. A box is checked on points
        that the network was not fitted to. Given points are checked themselves.
    relative_residuals : tuple of float
        The same, each divided by the size of the equation's terms, so that they have no units.
    stop_reason : {"tolerance", "stalled", "unmet", "time_limit", "interrupted"}
        Why the search ended. "stalled" means that more units no longer help, and "unmet" that this happened
        while an equation was still far from being met. "interrupted" marks the ``result`` of a
        `KeyboardInterrupt`.
    coefficients : dict of float
        The fitted value of each unknown coefficient, by name.
    seconds : float
        The time that the search took.
    message : str or None
        Which equation is far from being met, if any is.

    Examples
    --------
    See `solve`.
    """

    network: MLP
    residuals: tuple[float, ...]
    relative_residuals: tuple[float, ...]
    stop_reason: str
    coefficients: dict[str, float]
    seconds: float
    message: str | None

    _schema: ClassVar[Schema] = Schema(
        "Solution", "network residuals relative_residuals stop_reason coefficients seconds message"
    )


def solve(
    equations: Sequence[Equation],
    *,
    outputs: int = 1,
    coefficients: Mapping[str, float] | None = None,
    tolerance: float = 1e-8,
    time_limit: float = 60.0,
    progress: bool | None = None,
    backend: str | Namespace = "numpy",
    seed: int = 0,
) -> Solution:
    """Find a network that solves differential equations, with their initial and boundary conditions.

    It chooses the network, the points and the weight of each equation itself, whatever their units, and
    minimises the residuals by Levenberg-Marquardt.

    Parameters
    ----------
    equations : list of Equation
        The differential equations, up to the second order, their conditions, and any measured data.
    outputs : int, default 1
        The number of unknown functions, at most 16. With several, a residual reads ``u[0]``, ``u[1]``, ...
    coefficients : dict of float, optional
        Unknown numbers to fit along with the network, each with a first guess of about the right magnitude.
        A residual reads them as ``u.coefficients["name"]``.
    tolerance : float, default 1e-8
        It stops once every relative residual is this small. That is no bound on the error of the solution.
        With noisy data, it also stops once the other equations are met far more closely than the data.
    time_limit : float, default 60.0
        The budget of seconds. The iteration that is under way is finished.
    progress : bool, optional
        Whether to show a progress bar. By default one appears after two seconds, in a terminal or notebook.
    backend : str or namespace, default "numpy"
        Where to compute, as for `MLP`. It must have float64.
    seed : int, default 0
        Fixes the points and the first weights, so a call repeats unless `time_limit` constrains it.

    Returns
    -------
    Solution
        The best network found, even if it is poor: check `stop_reason` and `residuals`.

    Raises
    ------
    ValueError
        If an argument is out of range, the equations disagree on the number of inputs or leave an output
        out, or a residual has the wrong shape or is not finite for any first guess.
    TypeError
        If an argument has the wrong type, or a residual cannot be differentiated.
    KeyboardInterrupt
        On Ctrl-C. Its attribute ``result`` is the `Solution` so far, or None before the first network.

    Examples
    --------
    >>> import anymlp
    >>> from anymlp import Equation
    >>> decay = Equation(lambda xp, u, t: u.d(t) + u.value, [(0, 2)])
    >>> start = Equation(lambda xp, u, t: u.value - 1, [0])
    >>> result = anymlp.solve([decay, start])
    >>> result.stop_reason
    'tolerance'
    >>> result.network.predict([[1.0]]).round(6)
    array([[0.367879]])
    """
    budget = Budget(arguments.real("time_limit", time_limit, above=0), progress)
    rounds: Rounds | None = None
    with budget.running(lambda: rounds and rounds.best and _solution(rounds, "interrupted")):
        outputs, guesses = arguments.integer("outputs", outputs), _read_coefficients(coefficients)
        if outputs > _MAX_OUTPUTS:
            raise ValueError(f"outputs must be at most {_MAX_OUTPUTS}, not {outputs}")
        tolerance = arguments.real("tolerance", tolerance, above=0)
        random = np.random.default_rng(arguments.integer("seed", seed, at_least=0))
        (found := backends.find(backend)).float_name("float64")
        with found.computing(waits=True):
            terms = _make_terms(equations, outputs, guesses, found, random)
            engine = make_engines(found)["auto"]
            context = SolveContext(terms, _input_scale(terms), list(guesses), found, engine, budget, random)
            rounds = Rounds(context, tolerance)
            search(rounds, outputs, np.array(list(guesses.values())))
        return _solution(rounds, rounds.stop_reason or "stalled")


def _solution(rounds: Rounds, reason: str) -> Solution:
    """Make the result from the best candidate, and name any equation that it is far from meeting."""
    assert rounds.best
    (candidate, checks), context = rounds.best, rounds.context
    relative, worst = max((0.0 if t.is_measured else check.relative, t.name) for t, check in checks.items())
    message = None
    if relative > max(UNMET, rounds.tolerance):
        message = f"{worst} is not met: its relative residual is {relative:.1g}"
        cause = "the solution may be too rough"
    elif missed := rounds.missed_source(checks):
        message = f"{missed[1]} is not met: its residual is {missed[0]:.1g} times that of a constant u"
        cause = "the solution may grow by too many orders of magnitude"
    if message and reason == "stalled":
        reason, message = "unmet", f"{message}. The equations may contradict each other, or {cause}"
    return Solution(
        candidate.network.in_user_units(context.inputs).to(context.backend.xp, context.backend.device),
        tuple(check.rms for check in checks.values()),
        tuple(check.relative for check in checks.values()),
        reason,
        dict(zip(context.names, candidate.coefficients.tolist(), strict=True)),
        context.budget.elapsed,
        message,
    )


def _read_coefficients(given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"coefficients must map names to first guesses, as in {{'k': 1.0}}, not {given!r}")
    return {name: arguments.real(f"coefficients[{name!r}]", guess) for name, guess in (given or {}).items()}


def _make_terms(
    equations: Any, outputs: int, guesses: dict[str, float], backend: Backend, random: np.random.Generator
) -> list[Term]:
    """Check the equations against each other, and probe each residual."""
    if not isinstance(equations, list | tuple) or not all(isinstance(each, Equation) for each in equations):
        raise TypeError(f"equations must be a list of anymlp.Equation, not {equations!r}")
    if not equations:
        raise ValueError("equations must have at least one Equation")
    terms = [Term(equation, index, outputs, random) for index, equation in enumerate(equations)]
    coefficients = {name: backend.put(np.array(guess)) for name, guess in guesses.items()}
    unused = set(range(outputs))
    for term in terms:
        if term.inputs != terms[0].inputs:
            raise ValueError(
                f"{term.name} has {term.inputs} inputs, but equations[0] has {terms[0].inputs}. "
                "A box has one entry for each input: [(0, 1)] is a range, and [0, 1] a point"
            )
        unused -= term.probe(backend.xp, backend.put(term.sample(3)[:3]), coefficients)
    if unused:
        raise ValueError(f"no equation reads {'u' if outputs == 1 else f'u[{min(unused)}]'}")
    if unread := [name for name in guesses if not any(name in term.coefficients for term in terms)]:
        raise ValueError(f"no equation reads u.coefficients[{unread[0]!r}]")
    _require_contact(terms)
    return terms


def _require_contact(terms: list[Term]) -> None:
    """Refuse a condition outside every differential equation's box: nothing would tie it to the solution."""
    domains = [term for term in terms if term.has_derivatives and term.dimensions == term.inputs]
    if not domains or any(term.table is not None for term in domains):  # given points have no known boundary
        return
    for term in terms:
        gaps = (
            np.maximum(box.low - term.high, term.low - box.high) / (box.high - box.low) for box in domains
        )
        if min(gap.max() for gap in gaps) > _MAX_GAP:
            raise ValueError(
                f"{term.name} lies outside the box of every differential equation: extend one to reach it"
            )


def _input_scale(terms: list[Term]) -> Scale:
    """Return the scale that maps the box around all equations to unit coordinates."""
    low = np.min([term.low for term in terms], axis=0)
    high = np.max([term.high for term in terms], axis=0)
    if (low == high).any():
        raise ValueError(f"input {np.argmax(low == high)} is fixed in every equation: give it a range in one")
    return unit_scale(low, high)
