"""The search in rounds: fit, check, and add units and points where the error is."""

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
from .checking import MAX_DOUBT, Checker, Verdict
from .function import Function

_DEFAULT_TOLERANCE = 1e-6  # of each output's size
_MARGIN = 0.9  # it goes on to this share of the tolerance, because the error is an estimate
_GROWTH = 1.4  # of the parameters, in a round
_POINTS_PER_PARAMETER = 4
_PEAKINESS = 10.0  # a fit may end when its root mean square error is this far below the tolerance
_MAX_SCARCE_PEAKINESS = 100.0  # with few points, a higher peak lies between them, where no fit helps
_RACE_PARAMETERS = 200  # only the better depth grows past it
_DEPTH_BONUS = 10  # on its loss: the deeper one gains more from later units
_STALLED_ROUNDS, _STALLED_PARAMETERS = 6, 400
_ROUNDING, _NEAR_ROUNDING = 1e-14, 1e-10  # of the values: no fit gets below the first
_MIN_EVALUATIONS = 32


class Round(NamedTuple):
    """One network that was tried. Pickles hold the fields in order, so a new one needs a default."""

    sizes: tuple[int, ...]
    points: int
    max_error: float
    seconds: float


@dataclass(frozen=True)
class Approximation(Saved):
    """What `approximate` found.

    network: the best one, in float64 and in the units of f.
    max_error: an estimate of its largest absolute error on the box, which it has at `worst_point`.
    converged: whether that is within the tolerance, by a check of enough fresh points.
    stop_reason: "tolerance", "stalled", "time_limit", "max_units" or "max_evaluations".
    evaluations: the number of points at which f was evaluated.
    rounds: each network that was tried.
    tolerance: the absolute error that each output was allowed.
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
    """Find a network whose largest absolute error from `f` on a box is within `tolerance`.

    f: takes an array for each input. It returns an array, or one for each output.
    domain: a pair (low, high) for each input.
    tolerance: in the units of f. By default it is, for each output, a millionth of half its range.
    activation: "tanh" or "sigmoid".
    hidden_layers: by default one for one input. For more, it tries one and two and goes on with the better.
    time_limit, max_units, max_evaluations: budgets of seconds, of hidden units, and of points given to f.
    """
    started = time.monotonic()
    arguments.function("f", f)
    tolerance = None if tolerance is None else arguments.real("tolerance", tolerance, above=0)
    unit = find_activation(arguments.choice("activation", activation, ("tanh", "sigmoid")))
    box = Box(domain, np.random.default_rng(arguments.integer("seed", seed, at_least=0)))
    depths = (
        [1, 2][: box.inputs] if hidden_layers is None else [arguments.integer("hidden_layers", hidden_layers)]
    )
    most_units = (
        math.inf if max_units is None else arguments.integer("max_units", max_units, at_least=depths[0])
    )
    most_evaluations = math.inf
    if max_evaluations is not None:
        most_evaluations = arguments.integer("max_evaluations", max_evaluations, at_least=_MIN_EVALUATIONS)
    function = Function(f, box, most_evaluations, started + arguments.real("time_limit", time_limit, above=0))
    return _Search(function, tolerance, unit, depths, most_units, started).run()


class _Search:
    def __init__(
        self,
        f: Function,
        tolerance: float | None,
        activation: Activation,
        depths: list[int],
        most_units: float,
        started: float,
    ) -> None:
        self._f, self._most_units, self._started = f, most_units, started
        self._training = f(f.box.even(5))  # a few, to learn how long f takes
        self._checker = Checker(f)
        seen = self._training.joined(self._checker.pool).y
        low, high = seen.min(axis=0, keepdims=True), seen.max(axis=0, keepdims=True)
        halves, largest = high / 2 - low / 2, np.maximum(high, -low)
        if tolerance is None:  # an output that hardly varies must not be asked for less than its rounding
            sizes = np.maximum(halves, _DEFAULT_TOLERANCE * largest)
            self._checker.units = np.where(sizes > 0, sizes, 1.0)
        # From here on, errors and the tolerance are in the checker's units.
        self._tolerance, units = tolerance or _DEFAULT_TOLERANCE, self._checker.units
        self._reach = float((halves / units).max()) or 1.0  # one for all outputs, like the tolerance
        scaling = Scaling(f.box.scale, Scale(low / 2 + high / 2, self._reach * units))
        self._is_out_of_reach = self._tolerance < _ROUNDING * (largest / units).max()
        self._outputs = seen.shape[1]
        ends = (f.box.inputs, self._outputs)
        self._candidates = [Candidate(n, activation, scaling, ends) for n in depths if n <= most_units]
        self._peakiness = _PEAKINESS
        self._rounds: list[Round] = []
        self._bests: list[tuple[Verdict, MLP]] = []  # after each round

    def run(self) -> Approximation:
        parameters = 6.0 * (self._f.box.inputs + 1 + self._outputs)
        while not (reason := self._round(parameters)):
            parameters = min(parameters * _GROWTH, LevenbergMarquardt.max_parameters)
        verdict, network = self._bests[-1]
        if reason != "tolerance":
            last = self._checker.check(network, self._training)
            verdict = last if last.highest >= verdict.highest else verdict
        converged = verdict.bound <= self._tolerance
        return Approximation(
            network,
            verdict.max_error,
            converged,
            "tolerance" if converged else reason,
            verdict.worst_point,
            self._f.evaluations,
            time.monotonic() - self._started,
            self._rounds,
            tuple((self._tolerance * self._checker.units[0]).tolist()),
        )

    def _round(self, parameters: float) -> str | None:
        f = self._f
        wanted = _POINTS_PER_PARAMETER * parameters / self._outputs
        # Down to half as many will do, if more would be too many for the check. Peaks need some room too.
        if wanted / 2 <= (room := 0.8 * self._checker.most_fitted) < wanted:
            wanted = room
        missing = int(wanted) - len(self._training.x)
        self._training = self._training.joined(f(f.box.even(f.affordable(missing, 0.3))))
        results = self._bests[-1:]
        for candidate in self._candidates:
            verdict, network = self._improve(candidate, parameters)
            results.append((verdict, network))
            if verdict.is_met:
                break
        self._bests.append(min(results, key=lambda result: self._rank(result[0])))
        if parameters >= _RACE_PARAMETERS:
            self._candidates = [min(self._candidates, key=lambda each: each.loss / _DEPTH_BONUS**each.depth)]
        if (best := self._bests[-1][0]).is_met:  # more units cannot make up for too small a check
            return "tolerance" if best.bound < math.inf else f.tighter_budget
        return self._reason_to_give_up(parameters)

    def _rank(self, verdict: Verdict) -> tuple[bool, float]:
        """At a jump all networks have about the same largest error, and the mean one tells them apart."""
        return not verdict.is_met, verdict.highest + 5 * verdict.mean

    def _improve(self, candidate: Candidate, parameters: float) -> tuple[Verdict, MLP]:
        f, known, goal = self._f, self._training, _MARGIN * self._tolerance
        found = self._checker.errors(candidate.network, known) if candidate.network else np.ones(len(known.x))
        candidate.grow(candidate.width_for(parameters, self._most_units), known.x, found, f.box.random)
        for _ in range(3):
            network = candidate.fit(self._training, goal / self._reach / self._peakiness, f.seconds_to_fit)
            verdict = self._checker.glance(network, self._training)
            doubt = self._checker.doubt(len(self._training.x))
            if verdict.highest * min(doubt, MAX_DOUBT) <= goal:
                verdict = self._checker.check(network, self._training, goal)
                if not verdict.is_met and self._checker.doubt(len(self._training.x)) == math.inf:
                    f.keep_less_for_checking()  # no later check can vouch for a network
            typical = self._reach * math.sqrt(2 * candidate.loss)
            self._peakiness = max(_PEAKINESS, 4 * verdict.highest / typical if typical else 0)
            self._add_points(verdict, typical)
            if doubt > 1:  # points are scarce, so those that have shown an error are put to use
                self._peakiness = min(self._peakiness, _MAX_SCARCE_PEAKINESS)
                self._training = self._training.joined(self._checker.give_up(network, 3 * typical))
            if verdict.is_met or verdict.highest < 30 * typical or f.seconds_to_fit <= 0:
                break
        seconds = time.monotonic() - self._started
        self._rounds.append(Round(network.sizes, len(self._training.x), verdict.max_error, seconds))
        return verdict, network

    def _add_points(self, verdict: Verdict, typical: float) -> None:
        """Close to the peaks of the error, but not on them: the check keeps its points to itself."""
        f, box = self._f, self._f.box
        peaks = box.to_unit(verdict.peaks.x[verdict.peak_errors > 3 * typical])
        spacing = len(self._training.x) ** (-1 / box.inputs)
        # A peak that stands far out is narrow, by how much is unknown: it gets points at many distances.
        sharp = np.repeat(box.to_unit(verdict.peaks.x[verdict.peak_errors > 10 * typical][:4]), 8, axis=0)
        reaches = np.concatenate([np.full(len(peaks), 0.3), 1e-5 ** box.random.random(len(sharp))]) * spacing
        around = np.concatenate([peaks, sharp])
        near = np.concatenate(
            [peaks * (1 - 1e-9), around + reaches[:, None] * box.random.normal(size=around.shape)]
        )
        near = np.where(abs(near) > 1, (2 * np.sign(near) - near), near).clip(-1 + 1e-9, 1 - 1e-9)
        self._training = self._training.joined(f(near[: f.affordable(len(near), 0.2)]))

    def _reason_to_give_up(self, parameters: float) -> str | None:
        f, found = self._f, [verdict.highest for verdict, _ in self._bests]
        if f.seconds_to_fit <= 0:
            return "time_limit"
        if parameters > len(self._training.x) * self._outputs:
            return f.tighter_budget
        is_full = all(
            each.width == each.width_for(LevenbergMarquardt.max_parameters, self._most_units)
            for each in self._candidates
        )
        if is_full and len(found) > 2 and found[-1] > 0.7 * found[-3]:
            return "max_units"
        if self._is_out_of_reach and found[-1] < _NEAR_ROUNDING * self._reach:
            return "stalled"
        has_shape = min(each.loss for each in self._candidates) < 1e-2
        is_large = parameters > _STALLED_PARAMETERS and len(found) > _STALLED_ROUNDS
        if has_shape and is_large and found[-1] > 0.5 * found[-1 - _STALLED_ROUNDS]:
            return "stalled"
        return None
