"""The search in rounds: fit, check, and add units and points where the error is."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from .. import arguments
from ..formulas.activations import Activation, find_activation
from ..formulas.scaling import Scale, Scaling
from ..network import MLP
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from .box import Box
from .candidate import Candidate
from .checking import Checker, Verdict, errors
from .function import Function

_MARGIN = 0.9  # it goes on to this share of the tolerance, because the error is an estimate
_GROWTH = 1.4  # of the parameters, in a round
_POINTS_PER_PARAMETER = 4
_PEAKINESS = 10.0  # a fit may end when its root mean square error is this far below the tolerance
_RACE_PARAMETERS = 200  # only the better depth grows past it
_DEPTH_BONUS = 10  # on its loss: the deeper one gains more from later units
_STALLED_ROUNDS, _STALLED_PARAMETERS = 6, 400
_ROUNDING, _NEAR_ROUNDING = 1e-14, 1e-10  # of the values: no fit gets below the first
_FEWEST_EVALUATIONS = 32


class Round(NamedTuple):
    sizes: tuple[int, ...]
    points: int
    max_error: float
    seconds: float


@dataclass(frozen=True)
class Approximation:
    """What `approximate` found.

    network: the best one, in float64 and in the units of f.
    max_error: an estimate of its largest absolute error on the box, which it has at `worst_point`.
    converged: whether that is within the tolerance, by a check of enough fresh points.
    stop_reason: "tolerance", "stalled", "time_limit", "max_units" or "max_evaluations".
    evaluations: the number of points at which f was evaluated.
    rounds: each network that was tried.
    """

    network: MLP
    max_error: float
    converged: bool
    stop_reason: str
    worst_point: tuple[float, ...]
    evaluations: int
    seconds: float
    rounds: list[Round] = field(repr=False)


def approximate(
    f: Callable[..., Any],
    domain: Any,
    *,
    tolerance: float = 1e-6,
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
    activation: "tanh" or "sigmoid".
    hidden_layers: by default one for one input. For more, it tries one and two and goes on with the better.
    time_limit, max_units, max_evaluations: budgets of seconds, of hidden units, and of points given to f.
    """
    started = time.monotonic()
    arguments.function("f", f)
    tolerance = arguments.real("tolerance", tolerance, above=0)
    unit = find_activation(arguments.choice("activation", activation, ("tanh", "sigmoid")))
    box = Box(domain, np.random.default_rng(arguments.whole("seed", seed, at_least=0)))
    depths = (
        [1, 2][: box.inputs] if hidden_layers is None else [arguments.whole("hidden_layers", hidden_layers)]
    )
    most_units = (
        math.inf if max_units is None else arguments.whole("max_units", max_units, at_least=depths[0])
    )
    most_evaluations = math.inf
    if max_evaluations is not None:
        most_evaluations = arguments.whole("max_evaluations", max_evaluations, at_least=_FEWEST_EVALUATIONS)
    function = Function(f, box, most_evaluations, started + arguments.real("time_limit", time_limit, above=0))
    return _Search(function, tolerance, unit, depths, most_units, started).run()


class _Search:
    def __init__(
        self,
        f: Function,
        tolerance: float,
        activation: Activation,
        depths: list[int],
        most_units: float,
        started: float,
    ) -> None:
        self._f, self._tolerance, self._most_units, self._started = f, tolerance, most_units, started
        self._training = f(f.box.even(5))  # a few, to learn how long f takes
        self._checker = Checker(f)
        seen = self._training.joined(self._checker.pool).y
        low, high = seen.min(axis=0, keepdims=True), seen.max(axis=0, keepdims=True)
        self._reach = float((high / 2 - low / 2).max()) or 1.0  # one for all outputs, like the tolerance
        scaling = Scaling(f.box.scale, Scale(low / 2 + high / 2, np.full_like(low, self._reach)))
        self._is_out_of_reach = tolerance < _ROUNDING * abs(seen).max()
        self._outputs = seen.shape[1]
        sizes = (f.box.inputs, self._outputs)
        self._candidates = [Candidate(n, activation, scaling, sizes) for n in depths if n <= most_units]
        self._peakiness = _PEAKINESS
        self._rounds: list[Round] = []
        self._bests: list[tuple[Verdict, MLP]] = []  # after each round

    def run(self) -> Approximation:
        parameters = 6.0 * (self._f.box.inputs + 1 + self._outputs)
        while not (reason := self._round(parameters)):
            parameters = min(parameters * _GROWTH, LevenbergMarquardt.max_parameters)
        verdict, network = self._bests[-1]
        if reason != "tolerance":
            last = self._checker.check(network, len(self._training.x))
            verdict = last if last.max_error >= verdict.max_error else verdict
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
        )

    def _round(self, parameters: float) -> str | None:
        f, goal = self._f, _MARGIN * self._tolerance
        missing = int(_POINTS_PER_PARAMETER * parameters / self._outputs) - len(self._training.x)
        self._training = self._training.joined(f(f.box.even(f.affordable(missing, 0.3))))
        results = self._bests[-1:]
        for candidate in self._candidates:
            verdict, network = self._improve(candidate, parameters)
            results.append((verdict, network))
            if verdict.bound <= goal:
                break
        self._bests.append(min(results, key=lambda result: self._rank(result[0])))
        if parameters >= _RACE_PARAMETERS:
            self._candidates = [min(self._candidates, key=lambda each: each.loss / _DEPTH_BONUS**each.depth)]
        if self._bests[-1][0].bound <= goal:
            return "tolerance"
        return self._reason_to_give_up(parameters)

    def _rank(self, verdict: Verdict) -> tuple[bool, float]:
        """At a jump all networks have about the same largest error, and the mean one tells them apart."""
        return verdict.bound > _MARGIN * self._tolerance, verdict.max_error + 5 * verdict.mean_error

    def _improve(self, candidate: Candidate, parameters: float) -> tuple[Verdict, MLP]:
        f, known, goal = self._f, self._training, _MARGIN * self._tolerance
        found = errors(candidate.network, known) if candidate.network else np.ones(len(known.x))
        candidate.grow(candidate.width_for(parameters, self._most_units), known.x, found, f.box.random)
        for _ in range(3):
            network = candidate.fit(self._training, goal / self._reach / self._peakiness, f.seconds_to_fit)
            verdict, fitted = self._checker.check(network), len(self._training.x)
            if (doubt := self._checker.doubt(fitted)) < math.inf and verdict.max_error * doubt <= goal:
                verdict = self._checker.check(network, fitted)
            typical = self._reach * math.sqrt(2 * candidate.loss)
            self._peakiness = max(_PEAKINESS, 4 * verdict.max_error / typical if typical else 0)
            self._add_points(verdict, typical)
            if doubt > 1:  # points are scarce, so those that have shown an error are put to use
                self._training = self._training.joined(self._checker.give_up(network, 3 * typical))
            if verdict.bound <= goal or verdict.max_error < 30 * typical or f.seconds_to_fit <= 0:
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
        f, found = self._f, [verdict.max_error for verdict, _ in self._bests]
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
