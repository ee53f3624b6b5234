"""Gradient descent, with momentum if wished."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.objective import is_zero
from ..schemas import Schema
from .base import GradientSolver
from .schedules import Rate, Rates, Steps


@dataclass
class SGD(GradientSolver):
    """v ← momentum · v - rate · g, then w ← w + v. Nesterov's form adds momentum · v - rate · g instead.

    `rate` is a number, a schedule, or a function of the step. `weight_decay` also takes
    rate · weight_decay · w from each weight, but not from the biases. Both can be lists with an entry for
    each member.
    """

    rate: Rate | Sequence[Rate] = 0.01
    _: KW_ONLY
    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float | Sequence[float] = 0.0

    _schema: ClassVar[Schema] = Schema("SGD", "rate momentum nesterov weight_decay")
    moment_count: ClassVar[int] = 1

    def check(self) -> None:
        super().check()
        arguments.real("momentum", self.momentum, at_least=0, at_most=1)
        arguments.flag("nesterov", self.nesterov)

    def numbers(self, rates: Rates | float, counts: Steps) -> dict[str, Any]:
        momentum = float(self.momentum)
        shares = (momentum, 1.0) if self.nesterov else (1.0, 0.0)
        return {"rate": rates, "momentum": momentum, "of velocity": shares[0], "of descent": shares[1]}

    def change(
        self, xp: Namespace, gradient: Array, moments: tuple[Array, ...], numbers: dict[str, Any]
    ) -> tuple[Array, tuple[Array, ...]]:
        descent, momentum = -numbers["rate"] * gradient, numbers["momentum"]
        if is_zero(momentum):
            return descent, (descent,)
        velocity = momentum * moments[0] + descent
        return numbers["of velocity"] * velocity + numbers["of descent"] * descent, (velocity,)
