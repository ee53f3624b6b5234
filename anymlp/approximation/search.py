"""`approximate`: it chooses between trained and laid-out networks, checks them, and keeps the best."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import arguments, backends
from ..backends import Backend, Namespace
from ..formulas.activations import Activation, find_activation
from ..training.options import progress_delay
from ..training.progress import Bar
from . import layout
from .box import Box
from .candidate import Candidate
from .checking import POINTS_PER_SQUARED_INPUT, SAFETY_FACTOR, Checker
from .fitted import EPSILON, Fitted
from .function import SampledFunction, read_samples
from .goal import Goal, Tolerance
from .refinement import Refinement
from .rounds import Approximation, Round
from .training import Training

_MIN_EVALUATIONS, _FIRST_POINTS, _CORNERS_PER_INPUT = 32, 12, 16
_TIME_TO_FIT = 0.95  # the rest is for the last check
_WORTH_A_CHECK = 0.45  # in tolerances
_QUICK_ROUNDS, _GAIN_IN_A_ROUND = 5, 30.0  # a trained network gets so many rounds first, and gains at most so
_KINK_RATIOS = {2: 0.2, 3: 0.4}  # by inputs: in two rounds a smooth f's error falls by more, a kink's by less
_UNRESOLVED = 0.2  # of half the range of f: such an error does not yet tell a kink from fine detail
_OUT_OF_REACH = 1e4  # in tolerances: a trained network with such an error will hardly reach its goal
_ROUNDING = 50 * EPSILON  # as a share of f: no fit gets below it
_ROUNDS_IN_NOISE = 3  # without gain at a small error, after which that counts as the noise of f
_BEST_TRAINED = 1e-6  # as a share of f: where the widest layer stops below it, training seldom does better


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
    short, and there are at most three inputs, it also lays out a wide layer and solves for the next one. A
    network is accepted if a check on new points finds no error above half of
    ``tolerance + relative_tolerance * abs(f)``.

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
        tried, and the better goes on. A laid-out network has one.
    time_limit : float, default 120.0
        The budget of seconds, those spent in `f` included.
    max_units : int, optional
        The budget of hidden units, in all layers together. Growth also stops at 5,000 trained parameters,
        and at 4,000 laid-out units.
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

    Notes
    -----
    Any exception that ends the search, those of `f` and `KeyboardInterrupt` included, gets two attributes:
    ``samples``, and ``approximation``, the result so far, which is None before the first network.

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
    arguments.function("f", f)
    wanted, found = Tolerance.checked(tolerance, relative_tolerance), backends.find(backend)
    found.float_name("float64")
    unit = find_activation(arguments.choice("activation", activation, ("tanh", "sigmoid")))
    seed = arguments.integer("seed", seed, at_least=0)
    box = Box(domain, np.random.default_rng(seed))
    if isinstance(f, np.ufunc) and f.nin < box.inputs:
        raise TypeError(
            f"f is the ufunc {f.__name__}, which takes {f.nin} of the domain's {box.inputs} inputs, and "
            "would take the next for its `out` argument: wrap it in a function of all inputs"
        )
    given = read_samples(([], []) if samples is None else samples, box.inputs)
    if len(given[0]):  # the same seed would check on the very points that it now trains on
        box = Box(domain, np.random.default_rng([seed, len(given[0])]))
    depths = (
        [1, 2][: box.inputs] if hidden_layers is None else [arguments.integer("hidden_layers", hidden_layers)]
    )
    unit_limit = _limit("max_units", max_units, depths[0])
    evaluation_limit = _limit("max_evaluations", max_evaluations, _MIN_EVALUATIONS)
    if check_points is not None:
        check_points = arguments.integer("check_points", check_points, at_least=_MIN_EVALUATIONS)
    search = _Search(wanted, found, arguments.real("time_limit", time_limit, above=0), progress)
    skips = arguments.flag("skip_failures", skip_failures)
    function = SampledFunction(f, box, given, evaluation_limit, search.deadline, skips, search.show)
    return search.run(function, Checker(function, check_points), unit, depths, unit_limit)


def _limit(name: str, given: int | None, least: int) -> float:
    return math.inf if given is None else arguments.integer(name, given, at_least=least)


class _Search:
    """Runs the rounds of one call of `approximate`, and keeps the best network."""

    _f: SampledFunction
    _checker: Checker
    _reason: str  # why the rounds have ended

    def __init__(self, tolerance: Tolerance, backend: Backend, seconds: float, progress: bool | None) -> None:
        self._tolerance, self._backend, self._seconds = tolerance, backend, seconds
        self._started, self._bar = time.monotonic(), Bar(progress_delay(progress))
        self.deadline = self._started + seconds
        self._rounds: list[Round] = []
        self._best: Fitted | None = None

    def run(
        self,
        f: SampledFunction,
        checker: Checker,
        activation: Activation,
        depths: list[int],
        max_units: float,
    ) -> Approximation:
        self._f, self._checker = f, checker
        try:
            self._take_first_samples()
            goal = self._goal()
            candidates = [Candidate(n, activation, f, goal, self._backend) for n in depths if n <= max_units]
            may_lay_out = f.box.inputs <= layout.MAX_INPUTS and depths[0] == 1
            refinement = Refinement(f, activation, self._backend, max_units) if may_lay_out else None
            return self._result(self._search(Training(f, checker, candidates, max_units), refinement))
        except BaseException as error:
            vars(error).update(samples=f.samples, approximation=self._best and self._result("interrupted"))
            if f.is_valid.any():
                error.add_note(
                    f"approximate has kept {len(f.samples[0]):,} samples as this exception's `samples`, and "
                    "the result so far as its `approximation`. Pass samples= to go on from them."
                )
            raise
        finally:
            self._bar.close()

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

    def _goal(self) -> Goal:
        return Goal(self._tolerance, self._f.y[self._f.is_valid])

    def _seconds_to_fit(self) -> float:
        return self._started + _TIME_TO_FIT * self._seconds - time.monotonic()

    def _search(self, training: Training, refinement: Refinement | None) -> str:
        """Check one network after another, and return the reason to stop."""
        for fitted in self._networks(training, refinement):
            goal, is_whole, earlier = self._goal(), None, self._best or fitted
            self._best = min(fitted, earlier, key=self._rank)  # the check may be interrupted
            if fitted.errors(goal).max() <= _WORTH_A_CHECK:
                is_whole = self._checker.full_check(fitted, goal, ends_early=True)
            seconds = time.monotonic() - self._started
            self._rounds.append(Round(fitted.network.sizes, fitted.points, self._error(fitted), seconds))
            if is_whole is not None and self._passes(fitted):  # more units cannot make up for a small check
                self._best = fitted
                return "tolerance" if is_whole else self._spent_budget()
            self._best = min(fitted, earlier, key=self._rank)
            if self._seconds_to_fit() <= 0:
                self._reason = "time_limit"
                break
            if self._is_within(self._best, _ROUNDING) and not self._passes(self._best):
                self._reason = "stalled"
                break
        assert self._best
        is_whole = self._checker.full_check(self._best, self._goal(), ends_early=False)
        return "tolerance" if is_whole and self._passes(self._best) else self._reason

    def _spent_budget(self) -> str:
        if self._f.is_cut_short:
            return "time_limit"
        return "max_evaluations" if self._f.max_evaluations < math.inf else "stalled"

    def _networks(self, training: Training, refinement: Refinement | None) -> Iterator[Fitted]:
        """Yield the networks of each round. At the end, set the reason why there are no more."""
        pace = 0.0  # of the last solve, in seconds for each cubed unit
        while not training.stop_reason or (refinement and not refinement.is_over):
            if not (refinement and not refinement.is_over and self._prefers(refinement, training)):
                yield from training.round(self._goal, self._seconds_to_fit, self.show)
                continue
            spare = self._checker.spare(refinement.units)
            if refinement.cost > spare or (not training.stop_reason and spare > self._checker.spare(0)):
                refinement.is_over = True  # a small trained network can still be checked
                continue
            if refinement.units > 1000 and pace * refinement.units**3 > self._seconds_to_fit():
                self._reason = "time_limit"  # a solve cannot be cut short
                return
            refinement.sample(spare)
            goal, started = self._goal(), time.monotonic()
            fitted = refinement.fit(goal)
            pace = (time.monotonic() - started) / refinement.units**3
            refinement.sample_held_out(self._checker.spare(refinement.units))
            self._checker.quick_check(fitted, goal, min(refinement.units / 4, 100 * self._f.box.inputs))
            yield fitted
            refinement.refine(errors := fitted.errors(goal))
            is_everywhere = np.median(errors) > errors.max() / 30  # as noise is, and a gap in the samples not
            is_done = refinement.has_done_all or (is_everywhere and refinement.is_flat(_ROUNDS_IN_NOISE))
            if is_done and self._best and self._is_within(self._best, _BEST_TRAINED):
                self._reason = (
                    "stalled" if refinement.is_flat(1) or not refinement.has_done_all else "max_units"
                )
                return
        self._reason = training.stop_reason

    def _prefers(self, refinement: Refinement, training: Training) -> bool:
        """Whether the next round goes to the laid-out layer."""
        if training.stop_reason or not training.errors:
            return bool(training.stop_reason)
        trained, rounds, laid_out = min(training.errors), len(training.errors), refinement.errors
        if rounds < _QUICK_ROUNDS and trained < _GAIN_IN_A_ROUND ** (_QUICK_ROUNDS - rounds):
            return False
        if self._f.box.inputs == 1 or len(laid_out) < 3 or trained > _OUT_OF_REACH:
            return True
        # At a kink the error falls only as the spacing of the units does, and training does better.
        is_fast = laid_out[-1] < laid_out[-3] * _KINK_RATIOS[self._f.box.inputs]
        is_unresolved = min(trained, laid_out[-1]) * self._goal().scaled_tolerance > _UNRESOLVED
        return is_fast or is_unresolved or refinement.units <= 2 * training.parameters

    def _passes(self, fitted: Fitted) -> bool:
        return bool(SAFETY_FACTOR * fitted.errors(self._goal()).max() <= 1)

    def _is_within(self, fitted: Fitted, share: float) -> bool:
        """Whether each error passes, or is below this share of its output's size."""
        goal, y = self._goal(), np.nan_to_num(self._f.y)
        floor = share * (abs(y) if goal.is_logarithmic else goal.largest)
        return bool((fitted.differences() <= np.maximum(goal.allowed(y) / SAFETY_FACTOR, floor)).all())

    def _rank(self, fitted: Fitted) -> float:
        """The sort key of a network. At a jump of f all have one largest error, so the mean counts too."""
        errors = fitted.errors(self._goal())
        return float(errors.max() + 5 * errors[self._f.spread].mean())

    def _error(self, fitted: Fitted) -> float:
        return float(fitted.differences().max())

    def _result(self, reason: str) -> Approximation:
        best, backend = self._best, self._backend
        assert best
        return Approximation(
            best.network.to(backend.xp, backend.device),
            self._error(best),
            reason == "tolerance",
            reason,
            tuple(self._f.x[best.differences().max(axis=1).argmax()].tolist()),
            self._f.evaluations,
            time.monotonic() - self._started,
            self._rounds,
            tuple(self._goal().absolute.tolist()),
            self._f.samples,
        )

    def show(self) -> None:
        if self._bar.is_due:
            f, seconds = self._f, time.monotonic() - self._started
            error = f", error={min(each.max_error for each in self._rounds):.2g}" if self._rounds else ""
            share = max(seconds / self._seconds, f.evaluations / f.max_evaluations)
            self._bar.show(min(share, 1.0), f"{f.evaluations:,} evaluations [{seconds:.0f} s{error}]")
