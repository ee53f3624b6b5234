"""The settings of one fit, checked."""

import os
import time
from collections.abc import Callable
from dataclasses import InitVar, dataclass, field
from typing import Any

import numpy as np

from .. import arguments, backends
from ..data.holders import require_no_mask
from ..files.container import PathLike
from ..formulas.architecture import Architecture
from ..solvers.adam import Adam
from ..solvers.base import GradientSolver
from ..solvers.lbfgs import LBFGS
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..solvers.search import SearchSolver
from ..solvers.sgd import SGD
from .engines import ENGINES
from .history import History
from .members import check_count
from .steps import Model

REDUCTIONS = ("mean", "sum")
_SOLVERS: dict[str, Callable[[], GradientSolver | SearchSolver]] = {
    "adam": Adam,
    "sgd": SGD,
    "lbfgs": LBFGS,
    "lm": LevenbergMarquardt,
}


@dataclass
class Options:
    model: InitVar[Model]
    solver: GradientSolver | SearchSolver
    epochs: int
    batch_size: int | None
    shuffle: bool
    reduction: str
    l2: Any  # a float, or a tuple with one for each member
    dropout: Any  # becomes a tuple with a share for each hidden layer
    input_rates: Any  # becomes an array of float64
    rescale: bool
    patience: int | None
    min_improvement: float
    time_limit: float | None
    callback: Callable[[History], Any] | None
    progress: bool | None
    engine: str
    checkpoint: PathLike | None
    started: float = field(default_factory=time.monotonic)

    def __post_init__(self, model: Model) -> None:
        architecture = model.architecture
        self.solver = find_solver("adam" if self.solver is None else self.solver)
        self.check_solver(architecture.members)
        self.epochs = arguments.integer("epochs", self.epochs)
        self.shuffle = arguments.flag("shuffle", self.shuffle)
        self.rescale = arguments.flag("rescale", self.rescale)
        self.l2 = arguments.each(self.l2, lambda value: arguments.real("l2", value, at_least=0))
        check_count("l2", self.l2, architecture.members)
        self.dropout = _dropout_rates(self.dropout, len(architecture.activations))
        if self.input_rates is not None:
            self.input_rates = _input_rates(self.input_rates, architecture)
        self.min_improvement = arguments.real("min_improvement", self.min_improvement, at_least=0)
        arguments.choice("reduction", self.reduction, REDUCTIONS)
        arguments.choice("engine", self.engine, ENGINES)
        if self.batch_size is not None:
            self.batch_size = arguments.integer("batch_size", self.batch_size)
        if self.patience is not None:
            self.patience = arguments.integer("patience", self.patience)
        if self.time_limit is not None:
            self.time_limit = arguments.real("time_limit", self.time_limit, above=0)
        if self.callback is not None:
            arguments.function("callback", self.callback)
        if self.progress is not None:
            self.progress = arguments.flag("progress", self.progress)
        if self.checkpoint is not None and not isinstance(self.checkpoint, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {self.checkpoint!r}")
        if isinstance(self.solver, SearchSolver):
            self.solver.check_task(architecture, model.loss, self.l2)
            if any(self.dropout) or self.input_rates is not None:
                raise ValueError(
                    f"{type(self.solver).__name__} cannot use dropout or input_rates: use Adam or SGD"
                )

    def check_solver(self, members: int | None) -> None:
        self.solver.check()
        if isinstance(self.solver, GradientSolver):
            for name in ("rate", "weight_decay"):
                check_count(name, getattr(self.solver, name), members)


def find_solver(solver: Any) -> GradientSolver | SearchSolver:
    """A name stands for that solver with its defaults."""
    if isinstance(solver, str):
        return _SOLVERS[arguments.choice("solver", solver, _SOLVERS)]()
    if not isinstance(solver, GradientSolver | SearchSolver):
        raise TypeError(f"solver must be a name, or a solver such as anymlp.Adam(1e-3), not {solver!r}")
    return solver


def _input_rates(given: Any, architecture: Architecture) -> Any:
    require_no_mask("input_rates", given)
    rates, inputs = np.array(backends.to_host(given), np.float64), architecture.sizes[0]
    shapes = dict.fromkeys([(inputs,), (*architecture.leading_shape, inputs)])
    if rates.shape not in shapes:
        raise ValueError(
            f"input_rates must have the shape {' or '.join(map(str, shapes))}, not {rates.shape}"
        )
    for extreme in (rates.min(), rates.max()):
        arguments.real("input_rates", extreme, at_least=0)
    return rates


def _dropout_rates(dropout: Any, hidden_layers: int) -> tuple[float, ...]:
    rates = arguments.each(dropout, lambda rate: arguments.real("dropout", rate, at_least=0, below=1))
    if not isinstance(rates, tuple):
        return (rates,) * hidden_layers
    if len(rates) != hidden_layers:
        raise ValueError(f"dropout has {len(rates)} entries for {hidden_layers} hidden layers")
    return rates
