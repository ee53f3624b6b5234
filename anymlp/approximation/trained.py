"""The rounds of trained networks: each adds units, and training points where the error is large."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..surrogates.box import Floats
from ..surrogates.growth import grow
from ..surrogates.network import ScaledNetwork, parameter_count
from ..toolkit import has_levelled_off, to_host
from ..training.history import History
from .approximant import PEAK, Approximant, Design, has_stalled, threads_for
from .checking import SAFETY_FACTOR, Checker
from .function import SampledFunction, SampleIds
from .goal import Goal

_MAX_ITERATIONS = 300
_PLATEAU_ITERATIONS, _PLATEAU_RATIO = 15, 0.8  # a fit ends if 15 iterations leave over 0.8 of the loss
_FIRST_UNITS, _GROWTH = 6, 1.4  # the factor is on the parameters, in a round
POINTS_PER_PARAMETER = 4
_HELD_OUT = 0.3  # the points that test a fit, as a share of its training points. The next round fits them
_RESOLVED = 0.1  # a mean error below this share of half the range of f
_DEPTH_CHOICE_PARAMETERS = 200  # past this size, only the better depth goes on
_DEPTH_BONUS = 10  # divides the loss for each layer, since a deeper network gains more from later units
_STALLED_ROUNDS, _STALLED_PARAMETERS = 6, 400  # a larger network stalls if 6 rounds do not halve its error


def first_parameters(inputs: int, outputs: int) -> float:
    """Return the size of the first round's networks."""
    return _FIRST_UNITS * (inputs + 1.0 + outputs)


def first_samples(inputs: int) -> float:
    """Return the samples that the first round needs for one output."""
    return (1 + _HELD_OUT) * POINTS_PER_PARAMETER * first_parameters(inputs, 1)


class GrowingNetwork:
    """A network of one depth, which each round widens and trains further."""

    def __init__(self, depth: int, f: SampledFunction, goal: Goal, design: Design) -> None:
        self.depth, self._f, self._backend, self._max_units = depth, f, design.backend, design.max_units
        self._network = ScaledNetwork.empty(f.box.inputs, depth, design.activation, goal.scale)
        self._is_logarithmic = goal.is_logarithmic
        self.loss = math.inf
        self.fitted: Approximant | None = None

    @property
    def width(self) -> int:
        return self._network.sizes[1]

    def max_width(self, parameters: float) -> int:
        """Return the largest width that keeps within these parameters and `max_units`, and at least 1."""
        inputs, *_, outputs = self._network.sizes
        widths = range(1, int(min(parameters, self._max_units / self.depth)) + 1)
        count = bisect.bisect_right(
            widths, parameters, key=lambda width: parameter_count([inputs, *[width] * self.depth, outputs])
        )
        return max(1, count)

    def grow(self, width: int, rows: SampleIds, goal: Goal) -> None:
        """Widen the hidden layers, with the new units placed where the errors at these rows are large."""
        if width > self.width:
            box, errors = self._f.box, self.fitted.errors(goal)[rows] if self.fitted else np.ones(len(rows))
            self._network = grow(self._network, width, box.to_unit(self._f.x[rows]), errors, box.random)

    def fit(
        self, rows: SampleIds, goal: Goal, target_rmse: float, seconds: float, on_progress: Callable[[], None]
    ) -> Approximant:
        """Run Levenberg-Marquardt until the scaled RMS error reaches `target_rmse`, or levels off."""

        def is_done(history: History) -> bool:
            on_progress()
            settled = history.loss[_PLATEAU_ITERATIONS:]  # the first iterations may be slow to gain
            is_level = has_levelled_off(settled, _PLATEAU_ITERATIONS, _PLATEAU_RATIO)
            return is_level or 2 * history.loss[-1] <= target_rmse**2

        f, start = self._f, self._network.rescaled(goal.scale)  # new samples may have changed the scale
        if goal.is_logarithmic != self._is_logarithmic:  # the output layer was fitted to another function
            start = start.with_output_layer(0 * start.weights[-1], 0 * start.biases[-1])
        mlp = start.to_mlp(backend=self._backend.xp, device=self._backend.device)
        (targets, factors), options = goal.targets(f.y[rows]), dict[str, Any]()
        if factors is not None:  # with sample weights, the solver can still solve for the last layer
            options["sample_weight" if goal.outputs == 1 else "target_weight"] = factors**2
        with threads_for(parameter_count(start.sizes)):
            history = mlp.fit(
                f.box.to_unit(f.x[rows]),
                targets,
                solver=LevenbergMarquardt(damping=min(1e-3, max(self.loss, 1e-30))),
                epochs=_MAX_ITERATIONS,
                time_limit=max(seconds, 1e-9),
                callback=is_done,
                progress=False,
                engine="array",  # each round has other shapes, and the linear algebra takes the time
                **options,
            )
        self._network = start._replace(
            weights=[*map(to_host, mlp.weights)], biases=[*map(to_host, mlp.biases)]
        )
        self.loss, self._is_logarithmic = history.loss[-1], goal.is_logarithmic
        self.fitted = Approximant(self._network, f, goal, rows, is_trained=True)
        return self.fitted


class TrainedRounds:
    """The growing networks, their size, and the samples that they train on.

    A round is `begin_round`, then `fit` and `add_worst_samples` for each of `networks`, and then `end_round`.
    """

    def __init__(
        self, f: SampledFunction, checker: Checker, goal: Callable[[], Goal], design: Design
    ) -> None:
        self._f, self._checker, self._goal, self._outputs = f, checker, goal, f.y.shape[1]
        self.networks = [GrowingNetwork(n, f, goal(), design) for n in design.depths if n <= design.max_units]
        self.parameters = first_parameters(f.box.inputs, self._outputs)  # of each network in the next round
        self._rows = f.spread[:0]
        self.errors: list[float] = []  # of each round's best network, as a multiple of the allowed error
        self.is_resolved = False  # whether a network has the overall shape of f
        self.stop_reason: str | None = None

    @property
    def _wanted(self) -> int:
        """The evenly spread training points that this round needs."""
        return int(POINTS_PER_PARAMETER * (self.parameters / self._outputs))

    def begin_round(self) -> None:
        """Sample f for networks of the next size, and hold some of the samples out."""
        f, spare = self._f, self._checker.spare(self.parameters / self._outputs)
        f.cover(int((1 + _HELD_OUT) * self._wanted), spare / 2)
        count = min(self._wanted, math.ceil(len(f.spread) / (1 + _HELD_OUT / 2)))
        self._rows = np.union1d(self._rows, f.spread[:count])

    def fit(
        self, network: GrowingNetwork, seconds: Callable[[], float], on_progress: Callable[[], None]
    ) -> Approximant:
        """Grow a network and train it. Train it again if its error has high peaks between the points."""
        network.grow(network.max_width(self.parameters), self._rows, self._goal())
        for _ in range(3):
            goal = self._goal()
            target = goal.scaled_tolerance / SAFETY_FACTOR / PEAK
            fitted = network.fit(self._rows, goal, target, seconds(), on_progress)
            peaks = self._checker.quick_check(fitted, goal, self._wanted / 4)
            if not self._add_points_at_peaks(fitted, goal, peaks) or seconds() <= 0:
                break
        return fitted

    def add_worst_samples(self, errors: Floats) -> float:
        """Train on the worst of the other samples too. Return the RMS error of the training points before."""
        rmse, others = math.sqrt(np.mean(errors[self._rows] ** 2)), errors.copy()
        others[self._rows] = 0
        worst = np.argsort(-others)[: len(self._rows) // 8 + 1]
        self._rows = np.union1d(self._rows, worst[others[worst] > 3 * rmse])
        return rmse

    def end_round(self) -> None:
        """Record the round's error, and set the next round's size, or else `stop_reason`."""
        goal = self._goal()
        errors = min((each.fitted.errors(goal) for each in self.networks if each.fitted), key=np.max)
        self.errors.append(errors.max())
        if self.parameters >= _DEPTH_CHOICE_PARAMETERS:
            self.networks = [min(self.networks, key=lambda each: each.loss / _DEPTH_BONUS**each.depth)]
        self.is_resolved = float(errors[self._f.spread].mean()) * goal.scaled_tolerance < _RESOLVED
        self.stop_reason = self._stop_reason()
        self.parameters = min(self.parameters * _GROWTH, LevenbergMarquardt.max_parameters)

    def _add_points_at_peaks(self, fitted: Approximant, goal: Goal, peaks: SampleIds) -> bool:
        """Add training points at the error's peaks. Return whether they are so high as to need a new fit."""
        f, box, errors = self._f, self._f.box, fitted.errors(goal)
        if SAFETY_FACTOR * errors.max() <= 1:
            return False
        rmse = self.add_worst_samples(errors)
        # A very high peak is narrow, but its width is unknown, so it gets points at many distances.
        sharp = np.repeat(f.x[peaks[errors[peaks] > PEAK * rmse][:4]], 8, axis=0)
        radii = 1e-3 ** box.random.random((len(sharp), 1)) * len(self._rows) ** (-1 / box.inputs)
        near = box.perturbed(sharp, 2 * radii * box.random.normal(size=sharp.shape))
        count = int(min(len(near), self._checker.spare(fitted.unknowns) / 5))
        self._rows = np.union1d(self._rows, f.valid(f.at(near[:count])))
        return bool(errors.max() > PEAK * rmse)

    def _stop_reason(self) -> str | None:
        """Return the budget that has run out, or "stalled", or None to go on."""
        if 2 * self.parameters > len(self._rows) * self._outputs:
            return "max_evaluations" if self._f.has_budget else "stalled"
        is_widest = all(
            each.width == each.max_width(LevenbergMarquardt.max_parameters) for each in self.networks
        )
        if is_widest and has_stalled(self.errors, 2):
            return "max_units"
        may_stall = self.is_resolved and self.parameters > _STALLED_PARAMETERS
        if may_stall and has_stalled(self.errors, _STALLED_ROUNDS):
            return "stalled"
        return None
