"""The settings of one fit, checked."""

import operator
import os
from collections.abc import Callable, Mapping
from dataclasses import InitVar, dataclass, fields
from typing import Any, Literal, get_args

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..budget import Budget
from ..custom.solvers import SOLVERS, guard_solver
from ..data.inputs import require_no_mask
from ..engines import EngineName
from ..files.container import PathLike
from ..formulas.architecture import Architecture
from ..formulas.objective import Objective
from ..solvers.base import GradientSolver, SearchSolver
from .freezing import frozen_names
from .history import History

Solver = GradientSolver | SearchSolver
Reduction = Literal["mean", "sum"]
REDUCTIONS, ENGINES = get_args(Reduction), get_args(EngineName)


class _Default(int):
    """A default value, which can be told from the same number given by the user."""


DEFAULT_EPOCHS: int = _Default(100)


@dataclass(eq=False)
class Options:
    """The settings of one fit, under the names of `MLP.fit`'s arguments.

    It takes them as the user gave them, and converts them to the types below. Those that a resumed fit must
    keep are in `identity.SETTINGS`.
    """

    objective: InitVar[Objective]
    solver: Solver
    epochs: int
    batch_size: int | None
    shuffle: bool
    reduction: str
    l2: float | tuple[float, ...]  # a tuple has one for each member
    dropout: tuple[float, ...]  # one for each `Dropout` layer
    input_rates: NDArray[np.float64] | None
    rescale: bool
    patience: int | None
    min_improvement: float
    time_limit: float | None
    callback: Callable[[History], Any] | None
    progress: bool | None
    engine: str
    checkpoint: PathLike | None

    @classmethod
    def from_arguments(cls, objective: Objective, given: Mapping[str, Any]) -> "Options":
        """Pick the settings out of all arguments of `MLP.fit`."""
        return cls(objective, *_pick_settings(given))

    def __post_init__(self, objective: Objective) -> None:
        architecture, self.budget = objective.architecture, Budget(self.time_limit, self.progress)
        self.solver = find_solver("adam" if self.solver is None else self.solver, architecture)
        self.has_default_epochs = self.epochs is DEFAULT_EPOCHS
        self.epochs = arguments.integer("epochs", self.epochs)
        if self.batch_size is not None:
            self.batch_size = arguments.integer("batch_size", self.batch_size)
        self.shuffle = arguments.flag("shuffle", self.shuffle)
        arguments.choice("reduction", self.reduction, REDUCTIONS)
        self.l2 = arguments.each(self.l2, _check_l2)
        require_one_for_each_member("l2", self.l2, architecture.members)
        self.has_penalty = any(self.l2) if isinstance(self.l2, tuple) else self.l2 > 0
        self.dropout = _dropout_rates(self.dropout, architecture)
        if self.input_rates is not None:
            self.input_rates = _input_rates(self.input_rates, architecture)
        self.rescale = arguments.flag("rescale", self.rescale)
        if self.patience is not None:
            self.patience = arguments.integer("patience", self.patience)
        self.min_improvement = arguments.real("min_improvement", self.min_improvement, at_least=0)
        if self.callback is not None:
            arguments.function("callback", self.callback)
        arguments.choice("engine", self.engine, ENGINES)
        if self.checkpoint is not None and not isinstance(self.checkpoint, str | os.PathLike):
            raise TypeError(f"checkpoint must be a path, not {self.checkpoint!r}")
        if isinstance(self.solver, SearchSolver):
            self._check_search(self.solver, objective)

    def _check_search(self, solver: SearchSolver, objective: Objective) -> None:
        if objective.architecture.members:
            raise ValueError(f"{solver._kind} cannot train members: use Adam, SGD or Muon")
        if any(self.dropout) or self.input_rates is not None:
            raise ValueError(f"{solver._kind} cannot use dropout or input_rates: use Adam, SGD or Muon")
        if self.l2 and objective.architecture.tables:
            raise ValueError(
                f"{solver._kind} cannot put l2 on a table's touched entries: use Adam, SGD or Muon"
            )
        assert isinstance(self.l2, float)
        solver.check_task(objective.architecture, objective.loss, self.l2)


_pick_settings = operator.itemgetter(*(field.name for field in fields(Options)))


def find_solver(solver: Any, architecture: Architecture) -> Solver:
    """Return the checked solver. A name stands for that solver with its defaults."""
    if isinstance(solver, str):
        return SOLVERS[arguments.choice("solver", solver, SOLVERS)]()
    if not isinstance(solver, (GradientSolver, SearchSolver)):
        raise TypeError(f"solver must be a name, or a solver such as anymlp.Adam(1e-3), not {solver!r}")
    check_solver(solver, architecture)  # it may have changed since it was made
    return solver


def check_solver(solver: Solver, architecture: Architecture) -> None:
    guard_solver(solver).check()
    if isinstance(solver, GradientSolver):
        require_one_for_each_member("rate", solver.rate, architecture.members)
        require_one_for_each_member("weight_decay", solver.weight_decay, architecture.members)
        if solver.factors:
            for name, factor in solver.factors.items():
                arguments.choice(
                    "each name in factors", name, architecture.trained if factor else architecture.specs
                )
            if frozen_names(solver).issuperset(architecture.trained):
                raise ValueError("factors freezes every parameter, so there is nothing to train")


def require_one_for_each_member(name: str, value: Any, members: int | None) -> None:
    if isinstance(value, tuple) and len(value) != members:
        has = "no members" if members is None else f"{members} members"
        raise ValueError(f"{name} has {len(value)} entries, but the network has {has}")


def _check_l2(l2: Any) -> float:
    return arguments.real("l2", l2, at_least=0)


def _input_rates(given: Any, architecture: Architecture) -> NDArray[np.float64]:
    if not architecture.dense or architecture.input_map != architecture.dense[0]:
        raise ValueError("input_rates needs a network whose inputs go into a dense layer, and nowhere else")
    require_no_mask("input_rates", given)
    rates, inputs = np.array(backends.to_host(given), np.float64), architecture.inputs
    shapes = dict.fromkeys([(inputs,), (*architecture.leading_shape, inputs)])
    if rates.shape not in shapes:
        raise ValueError(
            f"input_rates must have the shape {' or '.join(map(str, shapes))}, not {rates.shape}"
        )
    for extreme in (rates.min(), rates.max()):
        arguments.real("input_rates", extreme, at_least=0)
    return rates


def _dropout_rates(dropout: Any, architecture: Architecture) -> tuple[float, ...]:
    """Return a share for each `Dropout` layer."""
    count = len(architecture.dropouts)
    rates = arguments.each(dropout, lambda rate: arguments.real("dropout", rate, at_least=0, below=1))
    if rates and not count and not architecture.is_sizes_only:
        raise ValueError("dropout needs a place in the network: put anymlp.Dropout() among its layers")
    if not isinstance(rates, tuple):
        return (rates,) * count
    if len(rates) != count:
        raise ValueError(f"dropout has {len(rates)} entries for {count} hidden layers")
    return rates
