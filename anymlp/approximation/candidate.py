"""One network of a given depth on its way to the tolerance."""

import itertools
import math

import numpy as np

from ..formulas.activations import Activation
from ..formulas.scaling import Scaling, to_scaled
from ..network import MLP
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..training.history import History
from .box import Floats
from .function import Samples
from .growth import Layers, grow

_MAX_ITERATIONS = 300
_WINDOW, _FALL = 15, 0.8  # a fit ends when so many iterations leave more than this share of the loss


class Candidate:
    """It trains in unit coordinates. `network` is the same function in the user's units."""

    def __init__(self, depth: int, activation: Activation, scaling: Scaling, sizes: tuple[int, int]) -> None:
        self.depth, self._activation, self._scaling = depth, activation, scaling
        self._inputs, self._outputs = sizes
        self._layers, self.width = Layers.empty(self._inputs, depth, self._outputs), 0
        self.max_error = self.loss = math.inf
        self.network: MLP | None = None

    def parameter_count(self, width: int) -> int:
        sizes = [self._inputs, *[width] * self.depth, self._outputs]
        return sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))

    def width_for(self, parameters: float, most_units: float) -> int:
        """The largest within both limits."""
        widths = itertools.takewhile(lambda n: n * self.depth <= most_units, itertools.count(1))
        return max(itertools.takewhile(lambda n: self.parameter_count(n) <= parameters, widths), default=1)

    def grow(self, width: int, x: Floats, errors: Floats, random: np.random.Generator) -> None:
        if width > self.width:
            unit = to_scaled(np, x, self._scaling.inputs, float)
            self._layers, self.width = (
                grow(self._layers, width, self._activation, unit, errors, random),
                width,
            )

    def fit(self, samples: Samples, enough: float, seconds: float) -> MLP:
        """Until the scaled root mean square error is down to `enough`, or falls too slowly."""

        def is_done(history: History) -> bool:
            loss = history.loss
            is_slow = len(loss) > 2 * _WINDOW and loss[-1] > _FALL * loss[-1 - _WINDOW]
            return is_slow or 2 * loss[-1] <= enough**2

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
        self._layers, self.loss = Layers(plain.weights, plain.biases), history.loss[-1]
        inputs, targets = (scale and (scale.mean[0], scale.deviation[0]) for scale in self._scaling)
        self.network = MLP.from_weights(
            *self._layers, activation=self._activation, input_scale=inputs, target_scale=targets, seed=0
        )
        return self.network
