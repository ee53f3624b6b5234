"""Stochastic gradient descent, with momentum if wished."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.layers import ParameterSpec
from ..formulas.objective import is_zero
from ..schemas import Schema
from .base import ADDED_SETTINGS, GradientSolver, ParameterState, Scalars
from .schedules import Rate


@dataclass
class SGD(GradientSolver):
    """Stochastic gradient descent: v ← momentum · v - rate · g, and then w ← w + v.

    Parameters
    ----------
    rate : float, Schedule or callable, default 0.01
        The learning rate, or a function from the number of the step to it. With members, it may be a list
        with an entry for each.
    momentum : float, default 0
        The share of the velocity v that each step keeps.
    nesterov : bool, default False
        Whether to add momentum · v - rate · g to w, in place of v.
    weight_decay : float or list of float, default 0
        Each step also takes ``rate * weight_decay * w`` from each weight, but not from the biases.
    average : bool, default False
        Whether the network predicts from a running average of its weights: see `GradientSolver`.
    max_norm : float, optional
        Clips the whole gradient to this length.
    factors : dict of float, optional
        Factors on the rate of named parameters, where 0 freezes one: see `GradientSolver`.

    Examples
    --------
    >>> import anymlp
    >>> solver = anymlp.SGD(0.05, momentum=0.9)
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=solver, epochs=2)
    """

    rate: Rate | Sequence[Rate] = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False

    _schema: ClassVar[Schema] = Schema("SGD", "rate momentum nesterov weight_decay", **ADDED_SETTINGS)

    def check(self) -> None:
        super().check()
        arguments.real("momentum", self.momentum, at_least=0, at_most=1)
        arguments.flag("nesterov", self.nesterov)

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        return (xp.zeros_like(parameter),)

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        momentum = float(self.momentum)
        shares = (momentum, 1.0) if self.nesterov else (1.0, 0.0)
        return {"rate": rate, "momentum": momentum, "of velocity": shares[0], "of descent": shares[1]}

    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        descent, momentum = -scalars["rate"] * gradient, scalars["momentum"]
        if is_zero(momentum):
            return descent, (descent,)
        velocity = momentum * state[0] + descent
        return scalars["of velocity"] * velocity + scalars["of descent"] * descent, (velocity,)
