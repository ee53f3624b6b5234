"""Muon: momentum that is orthogonalised before each step."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.layers import ParameterSpec
from ..schemas import Schema
from .adam import Adam
from .base import ParameterState, Scalars
from .schedules import Rate

# Each round maps a singular value s to a s + b s³ + c s⁵ (Jordan et al., 2024).
_ROUNDS = [(3.4445, -4.7750, 2.0315)] * 5
_SMALLEST_NORM = 1e-12  # a gradient of 0 gives a step of 0


@dataclass
class Muon(Adam):
    """The Muon optimizer (Jordan et al., 2024) on the hidden weight matrices, and Adam on all else.

    It replaces each matrix's momentum by a nearby matrix whose singular values are all about 1. That needs
    fewer epochs than Adam, but each step has some matrix products more, so give it large batches.

    Parameters
    ----------
    rate : float, Schedule or callable, default 0.02
        The learning rate, or a function from the number of the step to it. With members, it may be a list
        with an entry for each.
    momentum : float, default 0.95
        The share of the momentum that each step keeps.
    adam_factor : float, default 0.05
        Adam's learning rate, for the biases, the gains and the last layer, as a multiple of `rate`.
    beta1, beta2, epsilon : float
        Adam's, with its defaults.
    weight_decay : float or list of float, default 0
        Each step also takes ``rate * weight_decay * w`` from each weight, but not from the biases.
    average : bool, default False
        Whether the network predicts from a running average of its weights: see `GradientSolver`.

    Examples
    --------
    >>> import anymlp
    >>> solver = anymlp.Muon(0.02, average=True)
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=solver, batch_size=1024, epochs=2)
    """

    rate: Rate | Sequence[Rate] = 0.02
    _: KW_ONLY
    momentum: float = 0.95
    adam_factor: float = 0.05

    _schema: ClassVar[Schema] = Schema(
        "Muon", "rate momentum adam_factor beta1 beta2 epsilon weight_decay average"
    )

    def check(self) -> None:
        super().check()
        arguments.real("momentum", self.momentum, at_least=0, below=1)
        arguments.real("adam_factor", self.adam_factor, at_least=0)

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        return (xp.zeros_like(parameter),) if spec.role == "weight" else super().init(xp, spec, parameter)

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        adam, momentum = super().scalars(rate * float(self.adam_factor), step), float(self.momentum)
        return {**adam, "rate": rate, "momentum": momentum, "1 - momentum": 1 - momentum}

    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        if spec.role != "weight":
            return super().update(xp, spec, gradient, state, scalars)
        fresh = scalars["1 - momentum"] * gradient
        momentum = scalars["momentum"] * state[0] + fresh
        direction = orthogonalize(xp, scalars["momentum"] * momentum + fresh)  # Nesterov's form
        inputs, outputs = spec.shape
        return -scalars["rate"] * max(1, outputs / inputs) ** 0.5 * direction, (momentum,)


def orthogonalize(xp: Namespace, x: Array) -> Array:
    """Bring the singular values of each matrix near 1, by Newton-Schulz rounds on its shorter side."""
    is_tall = x.shape[-2] > x.shape[-1]
    x = x / (xp.sqrt(xp.sum(x * x, axis=(-2, -1), keepdims=True)) + _SMALLEST_NORM)
    for a, b, c in _ROUNDS:
        gram = x.mT @ x if is_tall else x @ x.mT
        polynomial = b * gram + c * (gram @ gram)
        x = a * x + (x @ polynomial if is_tall else polynomial @ x)
    return x
