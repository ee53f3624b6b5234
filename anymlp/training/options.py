"""The settings of one fit, checked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .. import arguments
from ..solvers.base import GradientSolver
from .engines import ENGINES
from .history import History

REDUCTIONS = ("mean", "sum")


@dataclass
class Options:
    solver: GradientSolver
    epochs: int
    batch_size: int | None
    shuffle: bool
    reduction: str
    l2: float
    dropout: tuple[float, ...]
    rescale: bool
    patience: int | None
    min_improvement: float
    time_limit: float | None
    callback: Callable[[History], Any] | None
    progress: bool | None
    engine: str

    def __post_init__(self) -> None:
        if not isinstance(self.solver, GradientSolver):
            raise TypeError(f"solver must be a solver such as anymlp.Adam(1e-3), not {self.solver!r}")
        self.solver.check()
        self.epochs = arguments.whole("epochs", self.epochs)
        self.shuffle = arguments.flag("shuffle", self.shuffle)
        self.rescale = arguments.flag("rescale", self.rescale)
        self.l2 = arguments.real("l2", self.l2, at_least=0)
        self.min_improvement = arguments.real("min_improvement", self.min_improvement, at_least=0)
        arguments.choice("reduction", self.reduction, REDUCTIONS)
        arguments.choice("engine", self.engine, ENGINES)
        if self.batch_size is not None:
            self.batch_size = arguments.whole("batch_size", self.batch_size)
        if self.patience is not None:
            self.patience = arguments.whole("patience", self.patience)
        if self.time_limit is not None:
            self.time_limit = arguments.real("time_limit", self.time_limit, above=0)
        if self.callback is not None:
            arguments.function("callback", self.callback)
        if self.progress is not None:
            self.progress = arguments.flag("progress", self.progress)


def dropout_rates(dropout: float | Sequence[float], hidden_layers: int) -> tuple[float, ...]:
    rates = dropout if isinstance(dropout, list | tuple) else [dropout] * max(1, hidden_layers)
    checked = tuple(arguments.real("dropout", rate, at_least=0, below=1) for rate in rates)
    if isinstance(dropout, list | tuple) and len(checked) != hidden_layers:
        raise ValueError(f"dropout has {len(checked)} entries for {hidden_layers} hidden layers")
    return checked[:hidden_layers]
