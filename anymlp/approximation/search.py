"""`approximate`: in each round it trains networks or fits a fixed layer, checks them, and keeps the best."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..surrogates import layout
from ..surrogates.box import Floats
from ..toolkit import Backend, Budget, Namespace, arguments, backends
from .approximant import EPSILON, Approximant
from .box import Domain
from .checking import POINTS_PER_SQUARED_INPUT, SAFETY_FACTOR, Checker
from .fixed import FixedRounds
from .function import SampledFunction, read_samples
from .goal import Goal, Tolerance
from .rounds import Approximation, Round
from .trained import GrowingNetwork, TrainedRounds

_MIN_EVALUATIONS, _FIRST_POINTS, _CORNERS_PER_INPUT = 32, 12, 16
_TIME_TO_FIT = 0.95  # the share of the time limit for the rounds. The rest is for the last check
_WORTH_A_CHECK = 0.45  # a network gets a full check once its errors are within this share of the tolerance
# Train for up to 5 rounds before trying a fixed layer. Assume that a round divides the error by at most 30.
_QUICK_ROUNDS, _GAIN_IN_A_ROUND = 5, 30.0
# By the number of inputs: two rounds of a fixed layer leave less of the error if f is smooth, more at a kink.
_KINK_RATIOS = {2: 0.2, 3: 0.4}
_UNRESOLVED = 0.2  # an error above this share of half the range of f does not tell a kink from fine detail
_OUT_OF_REACH = 1e4  # training will hardly meet the tolerance from this multiple of it
_ROUNDING = 50 * EPSILON  # no fit gets its error below this share of f
_ROUNDS_IN_NOISE = 3  # an evenly spread error that this many rounds do not halve is the noise of f
_BEST_TRAINED = 1e-6  # training seldom beats a fixed layer whose error is below this share of f


def approximate(
    f: Callable[..., Any],
    domain: Any,
    *,
    tolerance: float | Sequence[float] | None = None,
    relative_tolerance: float | Sequence[float] = 0.0,
    activation: str = "tanh",
    hidden_layers: int | None = None,
    time_limit: float = 120.0,
    max_units: int | None = None,
    max_evaluations: int | None = None,
    check_points: int | None = None,
    samples: tuple[Any, Any] | None = None,
    skip_failures: bool = False,
    progress: bool | None = None,
    backend: str | Namespace = "numpy",
    seed: int = 0,
) -> Approximation:
    """Find a network whose largest error from `f` on a box is within a tolerance.

    It first trains small networks by Levenberg-Marquardt (Levenberg 1944; Marquardt 1963). If those fall
    short, and there are at most three inputs, it also tries a wide, fixed hidden layer, for which one linear
    solve gives the output weights. A network is accepted if a check on new points finds no error above half
    of ``tolerance + relative_tolerance * abs(f)``.

    Parameters
    ----------
    f : callable
        Takes one NumPy array of shape (points,) for each input. Returns an array of shape (points,), a tuple
        of such arrays with one for each output, or an array of shape (points, outputs). Wrap a function of
        single numbers in `numpy.vectorize`.
    domain : sequence of (float, float) or Log
        A finite pair `(low, high)`, or a `Log`, for each of 1 to 64 inputs.
    tolerance : float or list of float, optional
        The absolute error allowed, in the units of `f`, for all outputs or for each. By default it is a
        millionth of half the output's range, or 0 if the output has a relative tolerance and keeps its sign.
    relative_tolerance : float or list of float, default 0
        The share of ``abs(f)`` that is allowed besides, for all outputs or for each.
    activation : {"tanh", "sigmoid"}, default "tanh"
        The activation of the hidden units.
    hidden_layers : int, optional
        The number of hidden layers. By default it is one for one input. For more inputs, one and two are
        tried, and the better goes on. A network with a fixed layer has one.
    time_limit : float, default 120.0
        The budget of seconds, those spent in `f` included.
    max_units : int, optional
        The budget of hidden units, in all layers together. Growth also stops at 5,000 trained parameters,
        and at 4,000 units in a fixed layer.
    max_evaluations : int, optional
        The budget of points given to `f`, at least 32.
    check_points : int, optional
        The least number of new random points on which a network is checked. By default it is 100 n² for n
        inputs. Without it and `max_evaluations`, an `f` that takes under 3 µs a point is also swept with
        10,000 n points, and at most 40,000, so that narrow features are found.
    samples : pair of arrays of shape (points, inputs) and (points, outputs), optional
        Values of `f` that are known already, such as an earlier result's `samples`.
    skip_failures : bool, default False
        Whether to leave out the points at which `f` is not finite or raises an exception.
    progress : bool, optional
        Whether to show a bar. By default only long calls do, on a terminal or in a notebook.
    backend : str or namespace, default "numpy"
        Where the fits run and the network lies, as for `MLP`. It needs float64.
    seed : int, default 0
        Fixes the sampled points and the new units. Unlike `MLP`'s seed it defaults to 0, so a call repeats
        unless `time_limit` ends it.

    Returns
    -------
    Approximation
        The best network found, even if it misses the tolerance: check `converged`.

    Raises
    ------
    ValueError
        If an argument is out of range, or `f` returns NaN, infinity or the wrong shape.
    TypeError
        If an argument has the wrong type, or `f` does not return real numbers, or is a NumPy ufunc of fewer
        inputs than the domain has.
    KeyboardInterrupt
        On Ctrl-C. Its attribute ``result`` is the `Approximation` so far, or None before the first network.

    Notes
    -----
    Any exception that ends the search, those of `f` and `KeyboardInterrupt` included, gets the attributes
    ``samples`` and ``approximation``, the result so far. That is its ``result`` too, unless it has its own.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-12)
    >>> result.converged
    True
    >>> result.network.predict([[1.0]]).round(8)
    array([[0.84147098]])
    """
    budget = Budget(arguments.real("time_limit", time_limit, above=0), progress)
    search: _Search | None = None
    with budget.running(lambda: search and search.result_so_far):
        wanted, found = Tolerance.checked(tolerance, relative_tolerance), backends.find(backend)
        found.float_name("float64")
        activation = arguments.choice("activation", activation, ("tanh", "sigmoid"))
        box, given = _read_problem(f, domain, samples, arguments.integer("seed", seed, at_least=0))
        depths = [1, 2][: box.inputs]
        if hidden_layers is not None:
            depths = [arguments.integer("hidden_layers", hidden_layers)]
        unit_limit = _limit("max_units", max_units, depths[0])
        evaluation_limit = _limit("max_evaluations", max_evaluations, _MIN_EVALUATIONS)
        if check_points is not None:
            check_points = arguments.integer("check_points", check_points, at_least=_MIN_EVALUATIONS)
        skips = arguments.flag("skip_failures", skip_failures)
        function = SampledFunction(f, box, given, evaluation_limit, budget, skips)
        search = _Search(function, Checker(function, check_points), wanted, found, budget)
        return search.run(activation, depths, unit_limit)


def _read_problem(f: Any, domain: Any, samples: Any, seed: int) -> tuple[Domain, tuple[Floats, Floats]]:
    """Check f, its domain and the user's samples against each other. Return the last two."""
    arguments.function("f", f)
    box = Domain(domain, np.random.default_rng(seed))
    if isinstance(f, np.ufunc) and f.nin < box.inputs:
        raise TypeError(
            f"f is the ufunc {f.__name__}, which takes {f.nin} of the domain's {box.inputs} inputs, and "
            "would take the next for its `out` argument: wrap it in a function of all inputs"
        )
    given = read_samples(([], []) if samples is None else samples, box.inputs)
    if len(given[0]):  # the same seed would check on the very points that it now trains on
        box = Domain(domain, np.random.default_rng([seed, len(given[0])]))
    return box, given


def _limit(name: str, given: int | None, least: int) -> float:
    return math.inf if given is None else arguments.integer(name, given, at_least=least)


def prefers_fixed_layer(
    trained: Sequence[float], fixed: Sequence[float], inputs: int, scaled_tolerance: float, size_ratio: float
) -> bool:
    """Return whether the next round should fit a fixed layer, rather than train.

    `trained` and `fixed` are the errors of each kind's rounds so far, as multiples of the tolerance, which is
    `scaled_tolerance` times half the range of f. `size_ratio` is the next fixed layer's units over the next
    trained network's parameters.
    """
    if not trained:
        return False
    best, quick_rounds_left = min(trained), _QUICK_ROUNDS - len(trained)
    if quick_rounds_left > 0 and best < _GAIN_IN_A_ROUND**quick_rounds_left:
        return False
    if inputs == 1 or len(fixed) < 3 or best > _OUT_OF_REACH:
        return True
    # At a kink the error falls only as the spacing of the units does, and training does better.
    is_smooth = fixed[-1] < fixed[-3] * _KINK_RATIOS[inputs]
    is_unresolved = min(best, fixed[-1]) * scaled_tolerance > _UNRESOLVED
    return is_smooth or is_unresolved or size_ratio <= 2


class _Search:
    """Runs the rounds of one call of `approximate`, and keeps the best network.

    The methods that run or assess a round return the reason to stop, or None to go on.
    """

    def __init__(
        self, f: SampledFunction, checker: Checker, tolerance: Tolerance, backend: Backend, budget: Budget
    ) -> None:
        self._f, self._checker, f.on_progress = f, checker, self._show
        self._tolerance, self._backend, self._budget = tolerance, backend, budget
        self._rounds: list[Round] = []
        self._best: Approximant | None = None
        self._seconds_per_cubed_unit = 0.0  # of the last fixed layer's solve

    @functools.cached_property
    def result_so_far(self) -> Approximation | None:
        """The result of a search that an exception has ended, if it has a network."""
        return self._result("interrupted") if self._best else None

    def run(self, activation: str, depths: list[int], max_units: float) -> Approximation:
        """Search, and return the result. An exception takes along the samples and the result so far."""
        f = self._f
        try:
            self._take_first_samples()
            return self._result(self._run_rounds(activation, depths, max_units))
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

    def _take_first_samples(self) -> None:
        f = self._f
        f.cover(_FIRST_POINTS, f.left / 2)
        f(f.box.corners(int(min(_CORNERS_PER_INPUT * f.box.inputs, f.left / 8))))
        if not len(f.spread):
            f.cover(POINTS_PER_SQUARED_INPUT, f.left / 2)
        if not len(f.spread):
            cause = f", last with {f.last_failure!r}" if f.last_failure else ""
            raise ValueError(
                f"f has failed at nearly all of its first {len(f.x)} points{cause}"
            ) from f.last_failure

    def _run_rounds(self, activation: str, depths: list[int], max_units: float) -> str:
        """Give each round to the kind of network that promises more, until there is a reason to stop."""
        f, goal, backend = self._f, self._goal(), self._backend
        networks = [GrowingNetwork(n, activation, f, goal, backend) for n in depths if n <= max_units]
        trained = TrainedRounds(f, self._checker, self._goal, networks, max_units)
        may_fix = f.box.inputs <= layout.MAX_INPUTS and depths[0] == 1
        fixed, reason = FixedRounds(f, activation, backend, max_units) if may_fix else None, None
        while not reason:
            if fixed and not fixed.is_over and self._is_turn_of(fixed, trained):
                reason = self._fixed_round(fixed, can_train=not trained.stop_reason)
            elif trained.stop_reason:
                reason = self._last_check(trained.stop_reason)
            else:
                reason = self._trained_round(trained)
        return reason

    def _is_turn_of(self, fixed: FixedRounds, trained: TrainedRounds) -> bool:
        size_ratio, tolerance = fixed.units / trained.parameters, self._goal().scaled_tolerance
        return bool(trained.stop_reason) or prefers_fixed_layer(
            trained.errors, fixed.errors, self._f.box.inputs, tolerance, size_ratio
        )

    def _trained_round(self, trained: TrainedRounds) -> str | None:
        """Grow, train and assess the network of each depth."""
        trained.begin_round()
        for network in trained.networks:
            fitted = trained.fit(network, self._seconds_to_fit, self._show)
            if reason := self._assess(fitted):
                return reason
            trained.add_worst_samples(fitted.errors(self._goal()))
        trained.end_round()
        return None

    def _fixed_round(self, fixed: FixedRounds, can_train: bool) -> str | None:
        """Fit and assess the next fixed layer, if the budgets allow it, and then refine the layer."""
        checker, units = self._checker, fixed.units
        spare = checker.spare(units)
        # `spare` exceeds that of the smallest network only when it has given up on a whole check.
        if fixed.cost > spare or (can_train and spare > checker.spare(0)):
            fixed.is_over = True
            return None
        if units > 1000 and self._seconds_per_cubed_unit * units**3 > self._seconds_to_fit():
            return self._last_check("time_limit")  # a solve cannot be cut short
        fixed.sample(spare)
        goal, started = self._goal(), self._budget.elapsed
        fitted = fixed.fit(goal)
        self._seconds_per_cubed_unit = (self._budget.elapsed - started) / units**3
        fixed.sample_held_out(checker.spare(units))
        checker.quick_check(fitted, goal, min(units / 4, 100 * self._f.box.inputs))
        if reason := self._assess(fitted):
            return reason
        fixed.refine(errors := fitted.errors(goal))
        is_everywhere = np.median(errors) > errors.max() / 30  # as noise is, unlike a gap in the samples
        is_at_limit = fixed.is_exhausted or (is_everywhere and fixed.is_flat(_ROUNDS_IN_NOISE))
        if is_at_limit and self._best_is_within(_BEST_TRAINED):
            return self._last_check("stalled" if fixed.is_flat(1) or not fixed.is_exhausted else "max_units")
        return None

    def _assess(self, fitted: Approximant) -> str | None:
        """Check a new network if it may meet the tolerance, record it, and keep it if it is the best."""
        goal, earlier = self._goal(), self._best or fitted
        self._best = min(fitted, earlier, key=self._rank)  # for now, since the check may be interrupted
        is_promising = fitted.errors(goal).max() <= _WORTH_A_CHECK
        is_whole = is_promising and self._checker.full_check(fitted, goal, ends_early=True)
        error = float(fitted.differences().max())
        self._rounds.append(Round(fitted.network.sizes, fitted.points, error, self._budget.elapsed))
        if is_promising and self._passes(fitted):  # more units cannot make up for a check that is cut short
            self._best = fitted
            return "tolerance" if is_whole else self._spent_budget()
        self._best = min(fitted, earlier, key=self._rank)
        if self._seconds_to_fit() <= 0:
            return self._last_check("time_limit")
        if self._best_is_within(_ROUNDING) and not self._passes(self._best):
            return self._last_check("stalled")
        return None

    def _last_check(self, reason: str) -> str:
        """Check the best network in full before giving up. Return the reason, unless it passes after all."""
        assert self._best
        is_whole = self._checker.full_check(self._best, self._goal(), ends_early=False)
        return "tolerance" if is_whole and self._passes(self._best) else reason

    def _spent_budget(self) -> str:
        """Return the reason why a check was cut short."""
        if self._f.is_cut_short:
            return "time_limit"
        return "max_evaluations" if self._f.max_evaluations < math.inf else "stalled"

    def _goal(self) -> Goal:
        return Goal(self._tolerance, self._f.y[self._f.is_valid])

    def _seconds_to_fit(self) -> float:
        return self._budget.remaining(_TIME_TO_FIT)

    def _passes(self, fitted: Approximant) -> bool:
        return bool(SAFETY_FACTOR * fitted.errors(self._goal()).max() <= 1)

    def _best_is_within(self, share: float) -> bool:
        """Return whether each error of the best network passes, or is below this share of its output."""
        assert self._best
        goal, y = self._goal(), np.nan_to_num(self._f.y)
        floor = share * (abs(y) if goal.is_logarithmic else goal.largest)
        return bool((self._best.differences() <= np.maximum(goal.allowed(y) / SAFETY_FACTOR, floor)).all())

    def _rank(self, fitted: Approximant) -> float:
        """Return a network's sort key. The mean error counts too, since at a jump the largest never falls."""
        errors = fitted.errors(self._goal())
        return float(errors.max() + 5 * errors[self._f.spread].mean())

    def _result(self, reason: str) -> Approximation:
        best, backend = self._best, self._backend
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
        )

    def _show(self) -> None:
        """Draw the progress bar, if it is due."""
        if self._budget.shows_bar:
            f, seconds = self._f, self._budget.elapsed
            error = f", error={min(each.max_error for each in self._rounds):.2g}" if self._rounds else ""
            text = f"{f.evaluations:,} evaluations [{seconds:.0f} s{error}]"
            self._budget.show(f.evaluations / f.max_evaluations, text)
