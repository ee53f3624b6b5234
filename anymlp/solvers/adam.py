"""Adam, the default solver."""

from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.layers import ParameterSpec
from ..schemas import Schema
from .base import ADDED_SETTINGS, GradientSolver, ParameterState, Scalars


@dataclass
class Adam(GradientSolver):
    """The Adam optimizer (Kingma and Ba, 2015), with AdamW's weight decay (Loshchilov and Hutter, 2019).

    Step t is w ← w - rate · √(1 - β₂ᵗ) / (1 - β₁ᵗ) · m / (√v + ε), for running means m of the gradient and v
    of its square.

    Parameters
    ----------
    rate : float, Schedule or callable, default 1e-3
        The learning rate, or a function from the number of the step to it. With members, it may be a list
        with an entry for each.
    beta1, beta2 : float, default 0.9 and 0.999
        The share of m and of v that each step keeps.
    epsilon : float, default 1e-8
        Keeps the division finite.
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
    >>> solver = anymlp.Adam(anymlp.CosineDecay(3e-3), weight_decay=0.01)
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=solver, epochs=2)
    """

    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8

    _schema: ClassVar[Schema] = Schema("Adam", "rate beta1 beta2 epsilon weight_decay", **ADDED_SETTINGS)

    def check(self) -> None:
        super().check()
        arguments.real("beta1", self.beta1, at_least=0, below=1)
        arguments.real("beta2", self.beta2, at_least=0, below=1)
        arguments.real("epsilon", self.epsilon, at_least=1e-37)  # float32 must not round it to 0

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        return xp.zeros_like(parameter), xp.zeros_like(parameter)

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        beta1, beta2 = float(self.beta1), float(self.beta2)
        return {
            "length": -rate * (1 - beta2**step) ** 0.5 / (1 - beta1**step),
            "beta1": beta1,
            "beta2": beta2,
            "1 - beta1": 1 - beta1,
            "1 - beta2": 1 - beta2,
            "epsilon": float(self.epsilon),
        }

    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        m = scalars["beta1"] * state[0] + scalars["1 - beta1"] * gradient
        v = scalars["beta2"] * state[1] + scalars["1 - beta2"] * gradient * gradient
        return scalars["length"] * m / (xp.sqrt(v) + scalars["epsilon"]), (m, v)
