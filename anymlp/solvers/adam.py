"""Adam (Kingma and Ba), with decoupled weight decay (Loshchilov and Hutter)."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import numpy as np

from .. import arguments
from ..backends import Array, Namespace
from ..schemas import Schema
from .base import GradientSolver
from .schedules import Rate, Rates, Steps


@dataclass
class Adam(GradientSolver):
    """w ← w - rate · √(1 - β₂ᵗ) / (1 - β₁ᵗ) · m / (√v + ε), for running means m of g and v of g².

    `rate` is a number, a schedule, or a function of the step. `weight_decay` also takes
    rate · weight_decay · w from each weight, but not from the biases. Both can be lists with an entry for
    each member.
    """

    rate: Rate | Sequence[Rate] = 1e-3
    _: KW_ONLY
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float | Sequence[float] = 0.0

    _schema: ClassVar[Schema] = Schema("Adam", "rate beta1 beta2 epsilon weight_decay")
    moment_count: ClassVar[int] = 2

    def check(self) -> None:
        super().check()
        arguments.real("beta1", self.beta1, at_least=0, below=1)
        arguments.real("beta2", self.beta2, at_least=0, below=1)
        arguments.real("epsilon", self.epsilon, at_least=1e-37)  # float32 must not round it to 0

    def numbers(self, rates: Rates | float, counts: Steps) -> dict[str, Any]:
        beta1, beta2 = float(self.beta1), float(self.beta2)
        return {
            "step": -rates * np.sqrt(1 - beta2**counts) / (1 - beta1**counts),
            "beta1": beta1,
            "beta2": beta2,
            "1 - beta1": 1 - beta1,
            "1 - beta2": 1 - beta2,
            "epsilon": float(self.epsilon),
        }

    def change(
        self, xp: Namespace, gradient: Array, moments: tuple[Array, ...], numbers: dict[str, Any]
    ) -> tuple[Array, tuple[Array, ...]]:
        m = numbers["beta1"] * moments[0] + numbers["1 - beta1"] * gradient
        v = numbers["beta2"] * moments[1] + numbers["1 - beta2"] * gradient * gradient
        return numbers["step"] * m / (xp.sqrt(v) + numbers["epsilon"]), (m, v)
