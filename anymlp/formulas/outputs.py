"""The last layer's function: softmax, exp, or any activation."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import arguments
from ..backends import Array, Namespace
from .activations import (
    ACTIVATIONS,
    Activation,
    ActivationName,
    BuiltIn,
    activate,
    find_activation,
    through_derivative,
)


@dataclass(frozen=True)
class Output:
    source: str | Activation  # what the user asked for
    kind: str | None  # a built-in's name; None for a user's activation, whatever it is called
    value: Callable[[Namespace, Array], Array] = field(repr=False)
    training_value: Callable[[Namespace, Array], Array] = field(repr=False)
    # (xp, z, a, dE/da) -> dE/dz
    pull_back: Callable[[Namespace, Array, Array, Array], Array] = field(repr=False)
    training_pull_back: Callable[[Namespace, Array, Array, Array], Array] = field(repr=False)
    default_loss: str = "squared_error"
    threshold: float = 0.0

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else ActivationName(self.source)


def softmax_parts(xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
    """z less its largest entry, the exponentials of that, and their sum. None can overflow."""
    shifted = z - xp.max(z, axis=-1, keepdims=True)
    powers = xp.exp(shifted)
    return shifted, powers, xp.sum(powers, axis=-1, keepdims=True)


def softmax(xp: Namespace, z: Array) -> Array:
    _, powers, total = softmax_parts(xp, z)
    return powers / total


def _through_softmax(xp: Namespace, z: Array, a: Array, error: Array) -> Array:
    return a * (error - xp.sum(error * a, axis=-1, keepdims=True))


def exp_limit(xp: Namespace, dtype: Any) -> float:
    """Where training leaves exp for its tangent, so that even the square of the result stays finite."""
    return math.log(float(xp.finfo(dtype).max)) / 3


def limited_exp_slope(xp: Namespace, z: Array) -> Array:
    return xp.exp(xp.minimum(z, exp_limit(xp, z.dtype)))


def limited_exp(xp: Namespace, z: Array) -> Array:
    return limited_exp_slope(xp, z) * (1 + xp.maximum(z - exp_limit(xp, z.dtype), 0.0))


_OUTPUTS_ONLY = {
    "softmax": Output(
        "softmax", "softmax", softmax, softmax, _through_softmax, _through_softmax, "cross_entropy"
    ),
    "exp": Output(
        "exp",
        "exp",
        lambda xp, z: xp.exp(z),
        limited_exp,
        lambda xp, z, a, error: error * a,
        lambda xp, z, a, error: error * limited_exp_slope(xp, z),
        "poisson",
    ),
}


def find_output(output: str | Activation) -> Output:
    if not isinstance(output, Activation | ActivationName):
        arguments.choice("output", output, [*_OUTPUTS_ONLY, *ACTIVATIONS])
        if output in _OUTPUTS_ONLY:
            return _OUTPUTS_ONLY[output]
    activation = find_activation(output)
    kind, settings = (activation.name, activation.settings) if isinstance(activation, BuiltIn) else (None, {})

    def value(xp: Namespace, z: Array) -> Array:
        return activate(xp, activation, z)

    def pull_back(xp: Namespace, z: Array, a: Array, error: Array) -> Array:
        return through_derivative(xp, activation, z, a, error)

    return Output(
        activation, kind, value, value, pull_back, pull_back, threshold=settings.get("threshold", 0.0)
    )
