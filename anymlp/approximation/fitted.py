"""A fitted network in the user's units, with its errors at the samples."""

import math

import numpy as np

from .. import backends
from ..formulas.activations import Activation
from ..formulas.architecture import make_architecture, stack_of_layers
from ..formulas.scaling import Scale, Scaling
from ..network import MLP
from ..state import State
from .box import Floats
from .function import SampledFunction
from .goal import Goal
from .growth import LayerWeights

EPSILON = float(np.finfo(float).eps)


class Fitted:
    """One round's network, with its errors at the samples of f.

    `layers` lead from unit coordinates to the goal's scaled targets, and so does the network `plain`.
    `unknowns` counts the parameters that were fitted, for each output.
    """

    def __init__(
        self,
        layers: LayerWeights,
        activation: Activation,
        f: SampledFunction,
        goal: Goal,
        points: int,
        is_trained: bool,
    ) -> None:
        self._f = f
        self._is_logarithmic = goal.is_logarithmic
        self.points = points
        self.is_trained = is_trained
        self.plain = MLP.from_weights(*layers, activation=activation, seed=0)
        sizes, parameters, (mean, deviation) = self.plain.sizes, self.plain.parameters, goal.scale
        self.unknowns = sum(a.size for a in parameters.values()) // sizes[-1] if is_trained else sizes[1]
        targets = goal.scale
        if goal.is_logarithmic:  # the scale of an exp output is a factor after it
            for name in (f"weights.{len(sizes) - 2}", f"biases.{len(sizes) - 2}"):
                parameters[name] *= deviation
            targets = Scale(np.zeros_like(mean), np.exp(mean))
        stack = stack_of_layers(sizes, activation, encoding=f.box.encoding)
        architecture = make_architecture(
            sizes[0], stack, "exp" if goal.is_logarithmic else "identity", "float64"
        )
        if f.box.encoding:
            parameters["log_factors.0"] = np.array([f.box.encoding.factors])
        ordered = {name: parameters[name] for name in architecture.specs}
        state = State(ordered, 0, Scaling(f.box.scale, targets))
        self.network = MLP._assemble(architecture, backends.host(), state)
        # Other engines and exported code sum the last layer in another order, and so round differently.
        reach = abs(goal.targets(f.y[f.is_valid])[0]).max(axis=0)
        terms = abs(layers.weights[-1]).sum(axis=1) + math.sqrt(sizes[-2]) * reach
        self._rounding = EPSILON * terms * deviation
        self._differences = np.empty((0, sizes[-1]))

    def differences(self) -> Floats:
        """The size of the error at each sample, (samples, outputs), with rounding. It is 0 where f failed."""
        x, y = self._f.x[len(self._differences) :], self._f.y[len(self._differences) :]
        if len(x):
            rounding = self._rounding * (abs(y) if self._is_logarithmic else 1) + EPSILON * abs(y)
            with np.errstate(all="ignore"):
                found = np.nan_to_num(abs(self.network.predict(x, engine="array") - y) + rounding, nan=np.inf)
            found[~np.isfinite(y).all(axis=1)] = 0
            self._differences = np.concatenate([self._differences, found])
        return self._differences

    def errors(self, goal: Goal) -> Floats:
        """Each sample's largest error over the outputs, in units of the error that is allowed."""
        with np.errstate(over="ignore"):
            return (self.differences() / goal.allowed(np.nan_to_num(self._f.y))).max(axis=1).clip(max=1e100)
