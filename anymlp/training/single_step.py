"""One compiled step on rows as the user gave them, which stays with the model for the next such call.

Setting up a fit, and checking and scaling its rows on the host, takes longer than a small network's step.
Here the compiled code does the checks and the scaling. If it finds a bad value, or the step diverges, the
model keeps its state, and the caller takes the general path, which names the cause.
"""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Backend, Namespace
from ..custom.solvers import guard_solver
from ..custom.variables import Watcher
from ..engines import Arrays, CompiledScan, Engine, Later, Tables
from ..formulas.losses import Loss
from ..formulas.objective import LossAndGradient, Objective
from ..inference import Network
from ..solvers.base import GradientSolver
from ..state import Model, State
from . import journal
from .freezing import frozen_names, with_frozen
from .optimizer import Batches, BatchScalars, Optimizer, StepScalars, TrainCarry, TrainConstants, train_step
from .options import check_solver

# gradient_of(xp, objective, network, tables, rows, scalars) -> (found, results). Bad rows make the loss NaN.
GradientOf = Callable[..., tuple[LossAndGradient, Arrays]]
# scalars_of(first, steps) gives the batches' scalars for some steps. The first step of all has the number 0.
ScalarsOf = Callable[[int, int], BatchScalars]

# For each dtype that a step takes as it comes, the one in which the compiled code reads it.
_FLOATS = {np.dtype(code): "float32" if code in "?bBhHef" else "float64" for code in "?bBhHefiIlLqQd"}
_STEPS_AHEAD = 256  # whose scalars are worked out together, which costs little more than those of one


def _step_on_raw_rows(
    gradient_of: GradientOf,
    large: journal.LargeTables | None,
    objective: Objective,
    solver: GradientSolver,
    xp: Namespace,
    carry: TrainCarry,
    constants: TrainConstants,
    tables: Tables,
    rows: Arrays,
    scalars: StepScalars,
) -> tuple[TrainCarry, Arrays]:
    """Take a `train_step` on rows in the user's units. The new carry holds the loss of this step alone."""
    network = Network({**carry.parameters, **constants.untrained}, constants.units)
    found, results = gradient_of(xp, objective, network, tables, rows, scalars.batch.gradient)
    carry, constants = carry._replace(losses=0.0), constants._replace(given=found)
    carry, _ = train_step(objective, solver, xp, carry, constants, None, (), scalars)
    if large:
        carry, changes = journal.with_changes(xp, carry, found.gradient, large.names)
        results = [*results, *changes]
    return carry, results


def can_compile(engine: Engine, solver: Any) -> bool:
    """Whether single steps suit an engine and a solver. A user's solver is recorded anew for each call."""
    return engine.can_compile and isinstance(solver, GradientSolver) and guard_solver(solver) is solver


def plain_matrix(backend: Backend, data: Any) -> Array | None:
    """Return a plain array, on the host or on the backend, as a matrix of floats. Otherwise return None."""
    if type(data) is not np.ndarray and not (
        backend.is_cupy and backend.holds(data := backends.as_cupy(data))
    ):
        return None
    if data.ndim == 1:
        data = data[:, None]
    dtype = _FLOATS.get(data.dtype)
    return data.astype(dtype, "C", copy=False) if dtype and data.ndim == 2 else None


class SingleStep:
    """Takes step after step, as long as the model has the state that the last one left."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        solver: GradientSolver,
        state: State,
        gradient_of: GradientOf,
        batches: Batches,
        example: BatchScalars,
        schedule: tuple[int, int] | None,
        epochs: int,
    ) -> None:
        """Each step counts as `epochs` epochs. The other arguments are the `Optimizer`'s."""
        large = journal.large_tables(with_frozen(objective.architecture, frozen_names(solver)), batches.size)
        batches = batches._replace(step=functools.partial(_step_on_raw_rows, gradient_of, large))
        self._optimizer = optimizer = Optimizer(solver, engine, objective, state, example, schedule, batches)
        self.start, self._live = optimizer.start, None  # a caller may bring the start's summaries up to date
        self._backend, self._architecture, self._epochs = engine.backend, objective.architecture, epochs
        self._solver_form, self._journal, live = solver._form, None, optimizer.scan.peek()
        if large and self.is_compiled:
            self._journal = journal.Journal(engine.backend, large, optimizer.carry_of(self.start), live)
        if engine.backend.is_numpy:  # on a GPU, a reader's work could still be queued during the next step
            self._live = optimizer.state_after(self.start, live, 0, state.epochs)
        self._settings: dict[str, Any] = {}
        has_own_formulas = objective.architecture.guards or objective.loss._takes_raw_targets
        self._watcher = Watcher(objective.architecture, objective.loss) if has_own_formulas else None
        self._ahead: list[tuple[Any, ...]] = []  # the scalars of the next steps, the last one first
        self._ahead_for: Hashable = None
        self._left: Later[State] | None = None

    @property
    def solver(self) -> GradientSolver:
        return self._optimizer.solver

    @property
    def is_compiled(self) -> bool:
        return self._optimizer.scan.engine == "compiled"

    def release(self, model: Model) -> bool:
        """Hand the compiled code back to the engine, and return whether steps can go on.

        Only another `SingleStep` can take it from there, and that replaces this one. The engine keeps no code
        with much memory, but to set up anew would copy large tables.
        """
        scan = self._optimizer.scan
        scan.release()
        if not (goes_on := bool(scan.idle or self._journal)):
            model.state = model.state  # a state that is yet to be made would hold on to the code's memory
        return goes_on

    def can_go_on(self, model: Model, solver: Any, loss: Loss) -> bool:
        """Take a solver of the same kind, or its name, and return whether the compiled step still applies."""
        if model.latest is not self._left or (self._watcher and not self._watcher.is_unchanged(loss)):
            return False
        if solver is None or type(solver) is str:
            return True
        self._optimizer.solver = solver
        if type(solver.rate) is not float or vars(solver) != self._settings:
            check_solver(solver, self._architecture)
            if solver._form != self._solver_form:
                return False
            self._settings = vars(solver) | {"factors": solver.factors and {**solver.factors}}
            self._ahead_for = None
        return True

    def take(
        self, model: Model, tables: Tables, rows: Arrays, scalars_of: ScalarsOf, key: Hashable
    ) -> tuple[float, Arrays] | None:
        """Take a step, and return its loss and results. Or leave the model as it is, and return None.

        `key` describes all that `scalars_of` depends on, besides its arguments.
        """
        optimizer, backend, self._left = self._optimizer, self._backend, None  # a failure spoils the carry
        if key != self._ahead_for or not self._ahead:
            count = _STEPS_AHEAD if key == self._ahead_for and not callable(optimizer.solver.rate) else 1
            with np.errstate(all="ignore"):
                self._ahead = optimizer.scalars_by_step(scalars_of(optimizer.steps, count), count)[::-1]
            self._ahead_for = key
        if backend.is_cupy:
            rows = [*map(backend.put, rows)]
        scan, model.live = optimizer.scan, None
        assert isinstance(scan, CompiledScan)
        try:
            optimizer.next_step(tables)
            if self._journal:
                results, carry = self._journal.note(scan.run(rows, self._ahead.pop()))
                loss = float(scan.peek().losses)
            else:
                results, carry, loss = scan.step(rows, self._ahead.pop(), scan.peek().losses)
        except ValueError:  # the compiled code takes other shapes or dtypes
            return None
        if not math.isfinite(loss):
            return None
        start, steps = self.start, optimizer.steps
        epochs = start.epochs + self._epochs * steps
        model.latest = self._left = Later(lambda: optimizer.state_after(start, carry(), steps, epochs))
        model.live = self._live
        return loss, results
