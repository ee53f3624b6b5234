"""`solve` and its result."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..network import MLP
from ..surrogates.box import unit_scale
from ..toolkit import Backend, Budget, Namespace, Saved, Scale, Schema, arguments, backends, make_engines
from .collocation import Candidate, SolveContext
from .encoding import Encoding
from .equation import Equation, Term
from .networks import resumed
from .rounds import Rounds
from .search import first_candidate, first_finite, search
from .verification import Verdict

_MAX_OUTPUTS = 16
_MAX_GAP = 1e-3  # a condition may lie this share of a range outside a box, which may avoid a singular point


@dataclass(frozen=True)
class Solution(Saved):
    """The result of `solve`: a network, an estimate of its error, and how well it meets each equation.

    Attributes
    ----------
    network : MLP
        The best network found. It is in float64, on the backend of the call, and takes and gives your units.
    error : tuple of float
        For each output, an estimate of its largest error, in its own units: the difference from a second
        solution, plus twice the standard error that any noise in the data causes. It is infinite if no time
        was left for one, an equation is far from being met, or the equations leave u free.
    stop_reason : {"tolerance", "stalled", "unmet", "time_limit", "interrupted"}
        Why the search ended. "stalled" means that more units no longer help, and "unmet" that the result is
        not to be trusted either. "interrupted" marks the ``result`` of a `KeyboardInterrupt`.
    message : str or None
        Unless it has converged: what is wrong, and the likely cause.
    residuals : tuple of float
        For each equation, the root mean square of its residual, in its own units. A box is checked on points
        that the network was not fitted to. Given points are checked themselves.
    relative_residuals : tuple of float
        The same, each divided by the size of the equation's terms, so that they have no units.
    coefficients : dict of float
        The fitted value of each unknown coefficient, by name.
    coefficient_errors : dict of float
        Their standard errors, by name. They are infinite whenever `error` is.
    seconds : float
        The time that the call took.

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
    error: tuple[float, ...]
    coefficient_errors: dict[str, float]

    _schema: ClassVar[Schema] = Schema(
        "Solution",
        "network residuals relative_residuals stop_reason coefficients seconds message",
        error=None,
        coefficient_errors=None,
    )

    @property
    def converged(self) -> bool:
        """Whether the residuals and the estimated error are both small: the stop reason is "tolerance"."""
        return self.stop_reason == "tolerance" and all(map(math.isfinite, self.error))

    def __setstate__(self, saved: dict[str, Any]) -> None:
        super().__setstate__(saved)
        if "error" not in saved:  # nothing estimated the errors of an older release's result
            unknown = dict.fromkeys(self.coefficients, math.inf)
            vars(self).update(error=(math.inf,) * self.network.sizes[-1], coefficient_errors=unknown)


def solve(
    equations: Sequence[Equation],
    *,
    outputs: int = 1,
    coefficients: Mapping[str, float] | None = None,
    periodic: Sequence[int] = (),
    start: Solution | None = None,
    tolerance: float = 1e-8,
    time_limit: float = 60.0,
    progress: bool | None = None,
    backend: str | Namespace = "numpy",
    device: Any = None,
    seed: int = 0,
) -> Solution:
    """Find a network that solves differential equations, with their initial and boundary conditions.

    It chooses the network, the points and the weight of each equation itself, whatever their units, and
    minimises the residuals by Levenberg-Marquardt. It then estimates the error by solving a second time.

    Parameters
    ----------
    equations : list of Equation
        The differential equations, up to the second order, their conditions, and any measured data.
    outputs : int, default 1
        The number of unknown functions, at most 16. With several, a residual reads ``u[0]``, ``u[1]``, ...
    coefficients : dict of float, optional
        Unknown numbers to fit along with the network, each with a first guess of about the right magnitude.
        A residual reads them as ``u.coefficients["name"]``.
    periodic : list of int, optional
        The inputs, counted from 0, in which u repeats exactly. The period is the range of the boxes.
    start : Solution, optional
        An earlier result to go on from, for the same equations or similar ones. Its coefficients replace the
        first guesses.
    tolerance : float, default 1e-8
        It has converged once every relative residual is this small, and each output's estimated error is
        within √tolerance of its range. With noisy data, both need only be small beside the noise.
    time_limit : float, default 60.0
        The budget of seconds, of which the last tenth is kept for the estimate. The iteration that is under
        way is finished.
    progress : bool, optional
        Whether to show a progress bar. By default one appears after two seconds, in a terminal or notebook.
    backend : str or namespace, default "numpy"
        Where to compute, as for `MLP`. It must have float64.
    device : optional
        One of the backend's devices. By default it is the current one.
    seed : int, default 0
        Fixes the points and the first weights, so a call repeats unless `time_limit` constrains it.

    Returns
    -------
    Solution
        The best network found, even if it is poor: check `converged` and `error`.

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
    >>> result.converged, result.error[0] < 1e-8
    (True, True)
    >>> result.network.predict([[1.0]]).round(6)
    array([[0.367879]])
    """
    budget = Budget(arguments.real("time_limit", time_limit, above=0), progress)
    rounds: Rounds | None = None

    def interrupted() -> Solution | None:
        if not (rounds and rounds.best):
            return None
        finding = "it was interrupted before the error could be estimated"
        return _solution(rounds.context, Verdict(rounds.best, "interrupted", finding))

    with budget.running(interrupted):
        outputs, guesses = arguments.integer("outputs", outputs), _read_coefficients(coefficients)
        if outputs > _MAX_OUTPUTS:
            raise ValueError(f"outputs must be at most {_MAX_OUTPUTS}, not {outputs}")
        if not isinstance(start, Solution | None):
            raise TypeError(f"start must be an earlier result of solve, not {start!r}")
        tolerance = arguments.real("tolerance", tolerance, above=0)
        random = np.random.default_rng(arguments.integer("seed", seed, at_least=0))
        (found := backends.find(backend, device)).float_name("float64")
        with found.computing(waits=True):
            terms = _make_terms(equations, outputs, guesses, found, random)
            encoding = Encoding(terms[0].inputs, _read_periodic(periodic, terms))
            _require_contact(terms)
            inputs, engine = _input_scale(terms), make_engines(found)["auto"]
            context = SolveContext(terms, inputs, encoding, guesses, found, engine, budget, random)
            rounds = Rounds(context, tolerance)
            verdict = search(rounds, _start(rounds, outputs, start))
        return _solution(context, verdict)


def _start(rounds: Rounds, outputs: int, earlier: Solution | None) -> Candidate:
    """Return the candidate from which the search starts."""
    context = rounds.context
    if earlier is None:
        return first_candidate(rounds, outputs, np.array([*context.guesses.values()]))
    inputs, *_, old_outputs = earlier.network.sizes
    if (inputs, old_outputs) != (context.encoding.inputs, outputs):
        raise ValueError(
            f"start has {inputs} inputs and {old_outputs} outputs, but these equations have "
            f"{context.encoding.inputs} and {outputs}"
        )
    coefficients = [earlier.coefficients.get(name, guess) for name, guess in context.guesses.items()]
    return first_finite(rounds, [resumed(context, earlier.network, np.array(coefficients))])


def _solution(context: SolveContext, verdict: Verdict) -> Solution:
    candidate, checks, encoding = verdict.checked.candidate, verdict.checked.checks.values(), context.encoding
    network = candidate.network.in_user_units(context.inputs, encoding.layer, constants=encoding.parameters)
    cause = "The time limit has ended the search" if verdict.stop_reason == "time_limit" else verdict.cause
    coefficient_errors = np.full(len(context.guesses), verdict.coefficient_errors)
    return Solution(
        network.to(context.backend.xp, context.backend.device),
        tuple(check.rms for check in checks),
        tuple(check.relative for check in checks),
        verdict.stop_reason,
        dict(zip(context.guesses, candidate.coefficients.tolist(), strict=True)),
        context.budget.elapsed,
        ". ".join(filter(None, (verdict.finding, cause))) or None,
        tuple(np.full(network.sizes[-1], verdict.error).tolist()),
        dict(zip(context.guesses, coefficient_errors.tolist(), strict=True)),
    )


def _read_periodic(given: Any, terms: list[Term]) -> list[int]:
    """Check the periodic inputs, and tell each equation of them."""
    if not isinstance(given, list | tuple | range | np.ndarray | None):
        raise TypeError(f"periodic must be a list of inputs, counted from 0, such as [0], not {given!r}")
    found = sorted(
        {
            arguments.integer("an entry of periodic", each, at_least=0)
            for each in (() if given is None else given)
        }
    )
    for index in found:
        if index >= terms[0].inputs:
            raise ValueError(f"periodic has the input {index}, but the last is {terms[0].inputs - 1}")
        if not any(term.table is None and term.low[index] < term.high[index] for term in terms):
            raise ValueError(f"the periodic input {index} needs a range in a box, which gives its period")
    for term in terms:
        term.periodic = found
    return found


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
        unused -= term.probe(backend, coefficients)
    if unused:
        raise ValueError(f"no equation reads {'u' if outputs == 1 else f'u[{min(unused)}]'}")
    if unread := [name for name in guesses if not any(name in term.coefficients for term in terms)]:
        raise ValueError(f"no equation reads u.coefficients[{unread[0]!r}]")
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
        if min(np.delete(gap, term.periodic).max(initial=0) for gap in gaps) > _MAX_GAP:
            raise ValueError(
                f"{term.name} lies outside the box of every differential equation: extend one to reach it"
            )


def _input_scale(terms: list[Term]) -> Scale:
    """Return the scale that maps the box around all equations to unit coordinates."""
    lows, highs = np.array([term.low for term in terms]), np.array([term.high for term in terms])
    # A period is the range of the boxes alone, since a point may lie in any period.
    is_range = np.array([[term.table is None] for term in terms]) & (lows < highs)
    counts = is_range | ~np.isin(range(terms[0].inputs), terms[0].periodic)
    low, high = (
        lows.min(axis=0, where=counts, initial=math.inf),
        highs.max(axis=0, where=counts, initial=-math.inf),
    )
    if (low == high).any():
        raise ValueError(f"input {np.argmax(low == high)} is fixed in every equation: give it a range in one")
    return unit_scale(low, high)
