"""`approximate`, in rounds: fit, estimate the error, and add units and points where it is large."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .. import arguments
from ..formulas.activations import Activation, find_activation
from ..formulas.scaling import Scale, Scaling
from ..network import MLP
from ..schemas import Saved, Schema
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from .box import Box
from .candidate import Candidate
from .checking import MAX_SAFETY_FACTOR, ErrorEstimate, ErrorEstimator
from .function import BudgetedFunction

_DEFAULT_TOLERANCE = 1e-6  # of each output's size
_MARGIN = 0.9  # the goal is this share of the tolerance, because the error is an estimate
_GROWTH = 1.4  # of the parameters, in a round
_POINTS_PER_PARAMETER = 4
_PEAK_TO_RMS = 10.0  # the least ratio of largest to RMS error that a fit allows for
_MAX_SCARCE_PEAK_TO_RMS = 100.0  # with few points, a higher peak lies between them: no fit removes it
_DEPTH_CHOICE_PARAMETERS = 200  # past this size, only the better depth goes on
_DEPTH_BONUS = 10  # divides the loss for each layer, since a deeper network gains more from later units
_STALLED_ROUNDS, _STALLED_PARAMETERS = 6, 400
_ROUNDING, _NEAR_ROUNDING = 1e-14, 1e-10  # relative errors: no fit gets below the first
_MIN_EVALUATIONS = 32


# Pickles hold the fields in order, so a new one needs a default.
class Round(NamedTuple):
    """The record of one network that `approximate` tried.

    Attributes
    ----------
    sizes : tuple of int
        The number of inputs, of units in each hidden layer, and of outputs.
    points : int
        The number of training points at the end of the round.
    max_error : float
        The largest absolute error that the round's check found, in the units of `f`.
    seconds : float
        The time from the start of `approximate` to the end of the round.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> first = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-2).rounds[0]
    >>> first.sizes
    (1, 5, 1)
    """

    sizes: tuple[int, ...]
    points: int
    max_error: float
    seconds: float


@dataclass(frozen=True)
class Approximation(Saved):
    """The result of `approximate`: a network, with an estimate of its largest error.

    Attributes
    ----------
    network : MLP
        The best network found. It is in float64, and takes and gives the units of `f`.
    max_error : float
        An estimate of the network's largest absolute error on the box. A feature of `f` that is narrower than
        the spacing of the checked points can be missed.
    converged : bool
        Whether each output's error is within its tolerance, by a check on enough held-out points.
    stop_reason : {"tolerance", "stalled", "time_limit", "max_units", "max_evaluations"}
        Why the search ended. "stalled" means that more units no longer help.
    worst_point : tuple of float
        The inputs at which the error is `max_error`.
    evaluations : int
        The number of points at which `f` was evaluated.
    seconds : float
        The time that the search took.
    rounds : list of Round
        Each network that was tried, in order.
    tolerance : tuple of float
        The absolute error that each output was allowed.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-2)
    >>> result.stop_reason, result.tolerance
    ('tolerance', (0.01,))
    """

    network: MLP
    max_error: float
    converged: bool
    stop_reason: str
    worst_point: tuple[float, ...]
    evaluations: int
    seconds: float
    rounds: list[Round] = field(repr=False)
    tolerance: tuple[float, ...] = ()

    _schema: ClassVar[Schema] = Schema(
        "Approximation",
        "network max_error converged stop_reason worst_point evaluations seconds rounds",
        tolerance=(),
    )


def approximate(
    f: Callable[..., Any],
    domain: Any,
    *,
    tolerance: float | None = None,
    activation: str = "tanh",
    hidden_layers: int | None = None,
    time_limit: float = 120.0,
    max_units: int | None = None,
    max_evaluations: int | None = None,
    seed: int = 0,
) -> Approximation:
    """Find a network whose largest absolute error from `f` on a box is within a tolerance.

    It works in rounds. Each fits the network by Levenberg-Marquardt (Levenberg 1944; Marquardt 1963),
    searches for its largest error on held-out points, and adds hidden units and training points there.

    Parameters
    ----------
    f : callable
        Takes one array of shape (points,) for each input. Returns an array of shape (points,), a tuple of
        such arrays with one for each output, or an array of shape (points, outputs). Wrap a function of
        single numbers in `numpy.vectorize`.
    domain : sequence of (float, float)
        A finite pair `(low, high)` for each of 1 to 64 inputs.
    tolerance : float, optional
        The largest absolute error allowed, in the units of `f`. By default it is, for each output, a
        millionth of half its range.
    activation : {"tanh", "sigmoid"}, default "tanh"
        The activation of the hidden units.
    hidden_layers : int, optional
        The number of hidden layers. By default it is one for one input. For more inputs, one and two are
        tried, and the better goes on.
    time_limit : float, default 120.0
        The budget of seconds, those spent in `f` included.
    max_units : int, optional
        The budget of hidden units, in all layers together. Growth also stops at 5,000 parameters.
    max_evaluations : int, optional
        The budget of points given to `f`, at least 32.
    seed : int, default 0
        Fixes the sampled points and the new units. Unlike `MLP`'s seed it defaults to 0, so a call repeats
        unless `time_limit` constrains it.

    Returns
    -------
    Approximation
        The best network found, even if it misses the tolerance: check `converged`.

    Raises
    ------
    ValueError
        If an argument is out of range, or `f` returns NaN, infinity or the wrong shape.
    TypeError
        If an argument has the wrong type, or `f` does not return real numbers.

    Examples
    --------
    >>> import numpy as np
    >>> import anymlp
    >>> result = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-4)
    >>> result.converged
    True
    >>> result.network.predict([[1.0]]).round(2)
    array([[0.84]])
    """
    started = time.monotonic()
    arguments.function("f", f)
    tolerance = None if tolerance is None else arguments.real("tolerance", tolerance, above=0)
    unit = find_activation(arguments.choice("activation", activation, ("tanh", "sigmoid")))
    box = Box(domain, np.random.default_rng(arguments.integer("seed", seed, at_least=0)))
    depths = (
        [1, 2][: box.inputs] if hidden_layers is None else [arguments.integer("hidden_layers", hidden_layers)]
    )
    unit_limit = (
        math.inf if max_units is None else arguments.integer("max_units", max_units, at_least=depths[0])
    )
    evaluation_limit = math.inf
    if max_evaluations is not None:
        evaluation_limit = arguments.integer("max_evaluations", max_evaluations, at_least=_MIN_EVALUATIONS)
    function = BudgetedFunction(
        f, box, evaluation_limit, started + arguments.real("time_limit", time_limit, above=0)
    )
    return _Refinement(function, tolerance, unit, depths, unit_limit, started).run()


class _Refinement:
    """The state of one `approximate` call: the training points, the candidates and the best results."""

    def __init__(
        self,
        f: BudgetedFunction,
        tolerance: float | None,
        activation: Activation,
        depths: list[int],
        max_units: float,
        started: float,
    ) -> None:
        self._f, self._max_units, self._started = f, max_units, started
        self._training = f(f.box.quasi_random(5))  # a few, to learn how long f takes
        self._estimator = ErrorEstimator(f)
        seen = self._training.joined(self._estimator.pool).y
        low, high = seen.min(axis=0, keepdims=True), seen.max(axis=0, keepdims=True)
        halves, largest = high / 2 - low / 2, np.maximum(high, -low)
        if tolerance is None:  # an output that hardly varies must not be asked for less than its rounding
            sizes = np.maximum(halves, _DEFAULT_TOLERANCE * largest)
            self._estimator.error_scale = np.where(sizes > 0, sizes, 1.0)
        # From here on, errors and the tolerance are divided by the error scale.
        self._tolerance, error_scale = tolerance or _DEFAULT_TOLERANCE, self._estimator.error_scale
        self._output_scale = (
            float((halves / error_scale).max()) or 1.0
        )  # one for all outputs, like the tolerance
        scaling = Scaling(f.box.scale, Scale(low / 2 + high / 2, self._output_scale * error_scale))
        self._is_below_rounding = self._tolerance < _ROUNDING * (largest / error_scale).max()
        self._outputs = seen.shape[1]
        ends = (f.box.inputs, self._outputs)
        self._candidates = [Candidate(n, activation, scaling, ends) for n in depths if n <= max_units]
        self._peak_to_rms = _PEAK_TO_RMS
        self._rounds: list[Round] = []
        self._best_by_round: list[tuple[ErrorEstimate, MLP]] = []  # after each round

    def run(self) -> Approximation:
        """Run rounds of growing size until one gives a reason to stop."""
        parameters = 6.0 * (self._f.box.inputs + 1 + self._outputs)
        while not (reason := self._round(parameters)):
            parameters = min(parameters * _GROWTH, LevenbergMarquardt.max_parameters)
        estimate, network = self._best_by_round[-1]
        if reason != "tolerance":
            last = self._estimator.full_check(network, self._training)
            estimate = last if last.max_scaled >= estimate.max_scaled else estimate
        converged = estimate.bound <= self._tolerance
        return Approximation(
            network,
            estimate.max_error,
            converged,
            "tolerance" if converged else reason,
            estimate.worst_point,
            self._f.evaluations,
            time.monotonic() - self._started,
            self._rounds,
            tuple((self._tolerance * self._estimator.error_scale[0]).tolist()),
        )

    def _round(self, parameters: float) -> str | None:
        """Grow each candidate to this many parameters and fit it. Return the reason to stop, if any."""
        f = self._f
        wanted = _POINTS_PER_PARAMETER * parameters / self._outputs
        # Take down to half as many if the check could not cover more, and leave a fifth for added points.
        if wanted / 2 <= (limit := 0.8 * self._estimator.max_training_points) < wanted:
            wanted = limit
        missing = int(wanted) - len(self._training.x)
        self._training = self._training.joined(f(f.box.quasi_random(f.affordable(missing, 0.3))))
        results = self._best_by_round[-1:]
        for candidate in self._candidates:
            estimate, network = self._improve(candidate, parameters)
            results.append((estimate, network))
            if estimate.meets_goal:
                break
        self._best_by_round.append(min(results, key=lambda result: self._rank(result[0])))
        if parameters >= _DEPTH_CHOICE_PARAMETERS:
            self._candidates = [min(self._candidates, key=lambda each: each.loss / _DEPTH_BONUS**each.depth)]
        if (best := self._best_by_round[-1][0]).meets_goal:  # more units cannot make up for too small a check
            return "tolerance" if best.bound < math.inf else f.tighter_budget
        return self._stop_reason(parameters)

    def _rank(self, estimate: ErrorEstimate) -> tuple[bool, float]:
        """The sort key of a network. At a jump of f all have one largest error, so the mean counts too."""
        return not estimate.meets_goal, estimate.max_scaled + 5 * estimate.mean_scaled

    def _improve(self, candidate: Candidate, parameters: float) -> tuple[ErrorEstimate, MLP]:
        """Widen a candidate, then fit it and add points at the error's peaks, up to three times."""
        f, known, goal = self._f, self._training, _MARGIN * self._tolerance
        found = (
            self._estimator.errors(candidate.network, known) if candidate.network else np.ones(len(known.x))
        )
        candidate.grow(candidate.max_width(parameters, self._max_units), known.x, found, f.box.random)
        for _ in range(3):
            network = candidate.fit(
                self._training, goal / self._output_scale / self._peak_to_rms, f.seconds_to_fit
            )
            estimate = self._estimator.quick_check(network, self._training)
            safety_factor = self._estimator.safety_factor(len(self._training.x))
            if estimate.max_scaled * min(safety_factor, MAX_SAFETY_FACTOR) <= goal:
                estimate = self._estimator.full_check(network, self._training, goal)
                if (
                    not estimate.meets_goal
                    and self._estimator.safety_factor(len(self._training.x)) == math.inf
                ):
                    f.reduce_check_budget()  # no later check can give a finite bound
            rmse = self._output_scale * math.sqrt(2 * candidate.loss)
            self._peak_to_rms = max(_PEAK_TO_RMS, 4 * estimate.max_scaled / rmse if rmse else 0)
            self._add_points(estimate, rmse)
            if safety_factor > 1:  # points are scarce, so train on the held-out ones with large errors
                self._peak_to_rms = min(self._peak_to_rms, _MAX_SCARCE_PEAK_TO_RMS)
                self._training = self._training.joined(self._estimator.pop_worst(network, 3 * rmse))
            if estimate.meets_goal or estimate.max_scaled < 30 * rmse or f.seconds_to_fit <= 0:
                break
        seconds = time.monotonic() - self._started
        self._rounds.append(Round(network.sizes, len(self._training.x), estimate.max_error, seconds))
        return estimate, network

    def _add_points(self, estimate: ErrorEstimate, rmse: float) -> None:
        """Add training points near the error's peaks. The peaks themselves stay held out."""
        f, box = self._f, self._f.box
        peaks = box.to_unit(estimate.peaks.x[estimate.peak_errors > 3 * rmse])
        spacing = len(self._training.x) ** (-1 / box.inputs)
        # A very high peak is narrow, but its width is unknown, so it gets points at many distances.
        sharp = np.repeat(box.to_unit(estimate.peaks.x[estimate.peak_errors > 10 * rmse][:4]), 8, axis=0)
        radii = np.concatenate([np.full(len(peaks), 0.3), 1e-5 ** box.random.random(len(sharp))]) * spacing
        around = np.concatenate([peaks, sharp])
        near = np.concatenate(
            [peaks * (1 - 1e-9), around + radii[:, None] * box.random.normal(size=around.shape)]
        )
        near = np.where(abs(near) > 1, (2 * np.sign(near) - near), near).clip(-1 + 1e-9, 1 - 1e-9)
        self._training = self._training.joined(f(near[: f.affordable(len(near), 0.2)]))

    def _stop_reason(self, parameters: float) -> str | None:
        """The budget that has run out, or "stalled", or None to go on."""
        f, found = self._f, [estimate.max_scaled for estimate, _ in self._best_by_round]
        if f.seconds_to_fit <= 0:
            return "time_limit"
        if parameters > len(self._training.x) * self._outputs:
            return f.tighter_budget
        is_full = all(
            each.width == each.max_width(LevenbergMarquardt.max_parameters, self._max_units)
            for each in self._candidates
        )
        if is_full and len(found) > 2 and found[-1] > 0.7 * found[-3]:
            return "max_units"
        if self._is_below_rounding and found[-1] < _NEAR_ROUNDING * self._output_scale:
            return "stalled"
        is_roughly_fitted = min(each.loss for each in self._candidates) < 1e-2
        is_large = parameters > _STALLED_PARAMETERS and len(found) > _STALLED_ROUNDS
        if is_roughly_fitted and is_large and found[-1] > 0.5 * found[-1 - _STALLED_ROUNDS]:
            return "stalled"
        return None
