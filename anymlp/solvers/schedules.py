"""Learning rates that change during a fit. Steps count batches, from 0 at the start of each fit."""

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
    """A learning rate that changes during a fit. Subclass it for one that depends on the fit's length.

    Steps count batches, from 0 at the start of each fit. For a rate that depends on the step alone, a
    function will do.

    Parameters
    ----------
    rate : float
        The largest learning rate.

    Examples
    --------
    >>> import anymlp
    >>> class LinearDecay(anymlp.Schedule):
    ...     def rates(self, steps, total):
    ...         return self.rate * (1 - steps / total)
    >>> LinearDecay(0.1)(50, total=100)
    0.05
    """

    rate: float

    def __post_init__(self) -> None:
        arguments.real("rate", self.rate, at_least=0)

    @abstractmethod
    def rates(self, steps: Steps, total: int) -> Rates:
        """Return the learning rate of each step.

        Parameters
        ----------
        steps : ndarray of int
            The numbers of some steps.
        total : int
            The number of steps that the fit is planned to take.
        """

    def __call__(self, step: Any, total: int | None = None) -> Any:
        """Return the learning rate of one step, or of an array of them.

        Parameters
        ----------
        step : int or array of int
        total : int, optional
            The number of steps in the fit. `CosineDecay` and `ExponentialDecay` need it.

        Raises
        ------
        ValueError
            If the schedule needs `total`, and it is not given.
        """
        try:
            rates = self.rates(np.asarray(step), total)  # type: ignore[arg-type]
        except TypeError as error:
            if total is not None:
                raise
            raise ValueError(
                f"{type(self).__name__} depends on the total number of steps, which is not known here: use "
                "StepDecay, InverseDecay, or a function such as lambda step: schedule(step, total=1000)"
            ) from error
        return rates if np.ndim(step) else float(rates)


@dataclass(frozen=True)
class CosineDecay(Schedule):
    """A learning rate that falls along a cosine over the fit, after a linear warm-up if wished.

    Parameters
    ----------
    rate : float
        The largest learning rate.
    final : float, default 0
        The rate at the end of the fit.
    warmup : float, default 0
        The share of the fit over which the rate first rises to `rate`.

    Examples
    --------
    >>> import anymlp
    >>> round(anymlp.CosineDecay(0.1)(50, total=100), 6)
    0.05
    """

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
    """A learning rate that falls by the same factor in each step.

    Parameters
    ----------
    rate, final : float
        The rates of the first and the last step of the fit.

    Examples
    --------
    >>> import anymlp
    >>> round(anymlp.ExponentialDecay(0.1, 0.001)(50, total=101), 6)
    0.01
    """

    final: float

    _schema: ClassVar[Schema] = Schema("ExponentialDecay", "rate final")

    def __post_init__(self) -> None:
        arguments.real("rate", self.rate, above=0)
        arguments.real("final", self.final, above=0)

    def rates(self, steps: Steps, total: int) -> Rates:
        return self.rate * np.float_power(self.final / self.rate, steps / max(1, total - 1))


@dataclass(frozen=True)
class StepDecay(Schedule):
    """A learning rate that drops at regular intervals.

    Parameters
    ----------
    rate : float
        The first learning rate.
    every : int
        The number of steps, which count batches, between drops.
    factor : float, default 0.1
        What each drop multiplies the rate by.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.StepDecay(0.1, every=100, factor=0.5)([0, 99, 100]).tolist()
    [0.1, 0.1, 0.05]
    """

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
    """The learning rate ``rate / (1 + step / scale) ** power``.

    Parameters
    ----------
    rate : float
        The first learning rate.
    scale : float, default 1
        The number of steps after which the rate has been divided by ``2 ** power``.
    power : float, default 1
        How fast it falls.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.InverseDecay(0.1, scale=100)(100)
    0.05
    """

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


def rates_at(rate: Rate, steps: Steps, total: int | None) -> Rates | float:
    """Return the learning rate of each step, or one for all."""
    if not callable(rate):
        return arguments.real("rate", rate, at_least=0)
    if isinstance(rate, Schedule):
        rates = np.broadcast_to(rate(steps, total), steps.shape).astype(float)
    else:
        rates = np.array([float(rate(step)) for step in steps.tolist()])
    for index in np.flatnonzero(~((rates >= 0) & (rates < math.inf))):
        arguments.real(f"the rate at step {steps[index]}", float(rates[index]), at_least=0)
    return rates
