"""A trained network of fixed depth that is widened and refitted in each round."""

import bisect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..backends import Backend, to_host
from ..formulas.activations import Activation
from ..formulas.architecture import make_architecture, stack_of_layers
from ..network import MLP
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..training.history import History
from .fitted import Fitted
from .function import Rows, SampledFunction
from .goal import Goal
from .growth import LayerWeights, grow

_MAX_ITERATIONS = 300
_PLATEAU_ITERATIONS, _PLATEAU_RATIO = 15, 0.8  # a fit ends if 15 iterations leave over 0.8 of the loss


class Candidate:
    """A growing network, which trains on unit coordinates and scaled targets."""

    def __init__(
        self, depth: int, activation: Activation, f: SampledFunction, goal: Goal, backend: Backend
    ) -> None:
        self.depth, self._activation, self._f, self._goal, self._backend = depth, activation, f, goal, backend
        self._layers, self.width = LayerWeights.empty(f.box.inputs, depth, goal.outputs), 0
        self.loss = math.inf
        self.fitted: Fitted | None = None

    def parameter_count(self, width: int) -> int:
        sizes = [self._f.box.inputs, *[width] * self.depth, self._goal.outputs]
        return make_architecture(
            sizes[0], stack_of_layers(sizes, self._activation), "identity", "float64"
        ).parameter_count

    def max_width(self, parameters: float, max_units: float) -> int:
        """The widest hidden layers that keep within both limits, and at least 1."""
        widths = range(1, int(min(parameters, max_units / self.depth)) + 1)
        return max(1, bisect.bisect_right(widths, parameters, key=self.parameter_count))

    def grow(self, width: int, rows: Rows, goal: Goal) -> None:
        """Widen the hidden layers, with the new units placed where the errors at these rows are large."""
        if width > self.width:
            box, errors = self._f.box, self.fitted.errors(goal)[rows] if self.fitted else np.ones(len(rows))
            points = box.to_unit(self._f.x[rows])
            self._layers = grow(self._layers, width, self._activation, points, errors, box.random)
            self.width = width

    def fit(
        self, rows: Rows, goal: Goal, target_rmse: float, seconds: float, on_progress: Callable[[], None]
    ) -> Fitted:
        """Run Levenberg-Marquardt until the scaled RMS error reaches `target_rmse`, or levels off."""

        def is_done(history: History) -> bool:
            on_progress()
            loss = history.loss
            is_slow = (
                len(loss) > 2 * _PLATEAU_ITERATIONS
                and loss[-1] > _PLATEAU_RATIO * loss[-1 - _PLATEAU_ITERATIONS]
            )
            return is_slow or 2 * loss[-1] <= target_rmse**2

        self._adopt(goal)
        f, backend = self._f, self._backend
        plain = MLP.from_weights(
            *self._layers, activation=self._activation, backend=backend.xp, device=backend.device, seed=0
        )
        (targets, factors), options = goal.targets(f.y[rows]), dict[str, Any]()
        if factors is not None:  # with sample weights, the solver can still solve for the last layer
            options["sample_weight" if goal.outputs == 1 else "target_weight"] = factors**2
        history = plain.fit(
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
        self._layers = LayerWeights([*map(to_host, plain.weights)], [*map(to_host, plain.biases)])
        self.loss = history.loss[-1]
        self.fitted = Fitted(self._layers, self._activation, f, goal, len(rows), is_trained=True)
        return self.fitted

    def _adopt(self, goal: Goal) -> None:
        """Restate the last layer for the targets of a goal that has seen more of f."""
        old, new, (weights, biases) = self._goal.scale, goal.scale, self._layers
        is_alike = goal.is_logarithmic == self._goal.is_logarithmic
        ratio, shift = is_alike * old.deviation / new.deviation, is_alike * (old.mean - new.mean)
        last = weights[-1] * ratio.T, (biases[-1] * ratio + shift / new.deviation)[0]
        self._layers, self._goal = LayerWeights([*weights[:-1], last[0]], [*biases[:-1], last[1]]), goal
