"""Rates that change during a fit. Steps count batches, from 0 at the start of each fit."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..schemas import Saved, Schema

Steps = NDArray[np.int64]
Rates = NDArray[np.float64]


@dataclass(frozen=True)
class Schedule(Saved, ABC):
    rate: float

    def __post_init__(self) -> None:
        arguments.real("rate", self.rate, at_least=0)

    @abstractmethod
    def rates(self, steps: Steps, total: int) -> Rates:
        """The rates at these steps of a fit that is planned to take `total` steps."""


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """Rises in a line to `rate` over the share `warmup` of the fit, then falls along a cosine to `final`."""

    final: float = 0.0
    warmup: float = 0.0

    _schema: ClassVar[Schema] = Schema("CosineDecay", "rate final warmup")

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.real("final", self.final, at_least=0)
        arguments.real("warmup", self.warmup, at_least=0, below=1)

    def rates(self, steps: Steps, total: int) -> Rates:
        rising = int(self.warmup * total)
        height = 0.5 + 0.5 * np.cos(math.pi * (steps - rising) / (total - rising))
        falling = self.final + (self.rate - self.final) * height
        return np.where(steps < rising, self.rate * (steps + 1) / (rising + 1), falling)


@dataclass(frozen=True)
class ExponentialDecay(Schedule):
    """Falls by the same factor in each step, from `rate` in the first to `final` in the last."""

    final: float

    _schema: ClassVar[Schema] = Schema("ExponentialDecay", "rate final")

    def __post_init__(self) -> None:
        arguments.real("rate", self.rate, above=0)
        arguments.real("final", self.final, above=0)

    def rates(self, steps: Steps, total: int) -> Rates:
        return self.rate * np.float_power(self.final / self.rate, steps / max(1, total - 1))


@dataclass(frozen=True)
class StepDecay(Schedule):
    """Multiplies the rate by `factor` after `every` steps, again and again."""

    every: int
    factor: float = 0.1

    _schema: ClassVar[Schema] = Schema("StepDecay", "rate every factor")

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.integer("every", self.every)
        arguments.real("factor", self.factor, at_least=0, at_most=1)

    def rates(self, steps: Steps, total: int) -> Rates:
        with np.errstate(under="ignore"):
            return self.rate * np.float_power(self.factor, steps // self.every)


@dataclass(frozen=True)
class InverseDecay(Schedule):
    """rate / (1 + step / scale) ** power."""

    scale: float = 1.0
    power: float = 1.0

    _schema: ClassVar[Schema] = Schema("InverseDecay", "rate scale power")

    def __post_init__(self) -> None:
        super().__post_init__()
        arguments.real("scale", self.scale, above=0)
        arguments.real("power", self.power, at_least=0)

    def rates(self, steps: Steps, total: int) -> Rates:
        return self.rate / np.float_power(1 + steps / self.scale, self.power)


Rate = float | Schedule | Callable[[int], float]


def check_rate(rate: Any) -> Rate:
    return rate if isinstance(rate, Schedule) or callable(rate) else arguments.real("rate", rate, at_least=0)


def rates_at(rate: Rate, steps: Steps, total: int) -> Rates | float:
    """A rate for each step, or one for all."""
    if isinstance(rate, Schedule):
        return rate.rates(steps, total)
    if not callable(rate):
        return arguments.real("rate", rate, at_least=0)
    rates = np.array([float(rate(step)) for step in steps.tolist()])
    for index in np.flatnonzero(~((rates >= 0) & (rates < math.inf))):
        arguments.real(f"the rate at step {steps[index]}", float(rates[index]), at_least=0)
    return rates
