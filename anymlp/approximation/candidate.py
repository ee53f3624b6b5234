"""A network of fixed depth that is widened and refitted in each round."""

import bisect
import math

import numpy as np

from ..formulas.activations import Activation
from ..formulas.architecture import make_architecture, stack_of_layers
from ..formulas.scaling import Scaling, to_scaled
from ..network import MLP
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..training.history import History
from .box import Floats
from .function import Samples
from .growth import LayerWeights, grow

_MAX_ITERATIONS = 300
_PLATEAU_ITERATIONS, _PLATEAU_RATIO = 15, 0.8  # a fit ends if 15 iterations leave over 0.8 of the loss


class Candidate:
    """A growing network. It trains on scaled data, and `network` is the same function in the user's units."""

    def __init__(self, depth: int, activation: Activation, scaling: Scaling, sizes: tuple[int, int]) -> None:
        self.depth, self._activation, self._scaling = depth, activation, scaling
        self._inputs, self._outputs = sizes
        self._layers, self.width = LayerWeights.empty(self._inputs, depth, self._outputs), 0
        self.max_error = self.loss = math.inf
        self.network: MLP | None = None

    def parameter_count(self, width: int) -> int:
        sizes = [self._inputs, *[width] * self.depth, self._outputs]
        return make_architecture(
            sizes[0], stack_of_layers(sizes, self._activation), "identity", "float64"
        ).parameter_count

    def max_width(self, parameters: float, max_units: float) -> int:
        """The widest hidden layers that keep within both limits, and at least 1."""
        widths = range(1, int(min(parameters, max_units / self.depth)) + 1)
        return max(1, bisect.bisect_right(widths, parameters, key=self.parameter_count))

    def grow(self, width: int, x: Floats, errors: Floats, random: np.random.Generator) -> None:
        """Widen the hidden layers, with the new units placed where the `errors` at x are large."""
        if width > self.width:
            unit = to_scaled(np, x, self._scaling.inputs, float)
            self._layers, self.width = (
                grow(self._layers, width, self._activation, unit, errors, random),
                width,
            )

    def fit(self, samples: Samples, target_rmse: float, seconds: float) -> MLP:
        """Run Levenberg-Marquardt until the scaled RMS error reaches `target_rmse`, or levels off."""

        def is_done(history: History) -> bool:
            loss = history.loss
            is_slow = (
                len(loss) > 2 * _PLATEAU_ITERATIONS
                and loss[-1] > _PLATEAU_RATIO * loss[-1 - _PLATEAU_ITERATIONS]
            )
            return is_slow or 2 * loss[-1] <= target_rmse**2

        plain = MLP.from_weights(*self._layers, activation=self._activation, seed=0)
        x, y = (to_scaled(np, side, scale, float) for side, scale in zip(samples, self._scaling, strict=True))
        solver = LevenbergMarquardt(damping=min(1e-3, max(self.loss, 1e-30)))
        history = plain.fit(
            x,
            y,
            solver=solver,
            epochs=_MAX_ITERATIONS,
            time_limit=max(seconds, 1e-9),
            callback=is_done,
            progress=False,
            engine="array",  # each round has other shapes, and the linear algebra takes the time
        )
        self._layers, self.loss = LayerWeights(plain.weights, plain.biases), history.loss[-1]
        inputs, targets = (scale and (scale.mean[0], scale.deviation[0]) for scale in self._scaling)
        self.network = MLP.from_weights(
            *self._layers, activation=self._activation, input_scale=inputs, target_scale=targets, seed=0
        )
        return self.network
