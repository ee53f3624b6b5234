"""One step of a gradient solver, and the optimizer that runs such steps on an engine."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import trees
from ..backends import Array, Namespace
from ..custom.solvers import guard_solver
from ..data.dataset import Dataset
from ..engines import MAX_STEPS, ONE_INDEX, Arrays, Engine, Operands, StepKey, Tables, operand_form
from ..formulas.layers import Parameters, ParameterSpec
from ..formulas.objective import GradientScalars, LossAndGradient, Objective, Scalar, gather, is_zero
from ..formulas.scaling import Scaling
from ..solvers.base import GradientSolver, ParameterState, Scalars
from ..solvers.schedules import rates_at
from ..state import AVERAGED_STEPS, SolverState, State

Losses = NDArray[np.float64]  # (epochs, members or 1)


class TrainCarry(NamedTuple):
    """What each step hands to the next."""

    parameters: Parameters  # the trained ones
    optimizer_state: dict[str, ParameterState]
    average: Parameters | None
    losses: Scalar  # the sum of E since the last sync, with an entry for each epoch if a run may have several
    steps: Any  # how many have finished


class TrainConstants(NamedTuple):
    untrained: Parameters
    input_rates: Array | None  # a column of factors on the change of each input's weights
    units: Scaling
    given: LossAndGradient | None  # the gradient, if it was accumulated outside the step


class BatchScalars(NamedTuple):
    gradient: GradientScalars
    penalty: Scalar | None = None  # None if no step has one
    epoch: Any = None  # the index in `TrainCarry.losses` to which the batch's loss is added


class StepScalars(NamedTuple):
    """The run-time scalars of a compiled step. They change without a new compilation."""

    batch: BatchScalars
    solver: Scalars
    decay: Scalar
    average_share: Scalar | None


def train_step(
    objective: Objective,
    solver: GradientSolver,
    xp: Namespace,
    carry: TrainCarry,
    constants: TrainConstants,
    tables: Tables,
    rows: Arrays,
    scalars: StepScalars,
) -> tuple[TrainCarry, Arrays]:
    """Take one optimizer step, down the gradient of these rows or down the one that is given."""
    architecture, batch_scalars, found = objective.architecture, scalars.batch, constants.given
    if found is None:
        assert tables
        parameters, batch = {**carry.parameters, **constants.untrained}, gather(xp, tables, rows[0])
        found = objective.value_and_gradient(xp, parameters, batch, constants.units, batch_scalars.gradient)
    if batch_scalars.penalty is not None:
        found = objective.with_penalty(
            xp, carry.parameters, found, batch_scalars.penalty, batch_scalars.gradient.factor
        )

    new, new_state = {}, {}
    for name, spec in architecture.trained.items():
        parameter, state = carry.parameters[name], carry.optimizer_state[name]
        change, new_state[name] = solver.update(xp, spec, found.gradient[name], state, scalars.solver)
        if constants.input_rates is not None and name == architecture.dense[0].matrix:
            change = change * constants.input_rates
        if spec.is_weight and not is_zero(scalars.decay):
            change = change - scalars.decay * parameter
        new[name] = parameter + change

    average = carry.average and {
        name: a + scalars.average_share * (new[name] - a) for name, a in carry.average.items()
    }
    loss = found.loss
    if batch_scalars.epoch is not None:
        places = xp.arange(carry.losses.shape[-1], dtype=xp.int32)
        loss = xp.where(
            places == batch_scalars.epoch, xp.reshape(loss, (*architecture.leading_shape, 1, 1)), 0.0
        )
    return TrainCarry(new, new_state, average, carry.losses + loss, carry.steps + 1), ()


class SyncResult(NamedTuple):
    state: State
    losses: Losses  # the sums of E since the last sync
    is_finite: bool  # True if the losses, the parameters and the optimizer state are all finite


def for_members(value: Any, members: int, of_one: Callable[[Any], Any] = float) -> NDArray[np.float64]:
    """Turn a setting, or a tuple with one for each member, into an array of (steps or 1, members, 1, 1)."""
    columns = [np.atleast_1d(of_one(each)) for each in (value if isinstance(value, tuple) else [value])]
    stacked = np.stack(np.broadcast_arrays(*columns), axis=1)
    return np.broadcast_to(stacked, (len(stacked), members))[..., None, None]


class Optimizer:
    """Runs `train_step` on an engine, and keeps its carry. `fit` and `backward` take their steps here."""

    def __init__(
        self,
        solver: GradientSolver,
        engine: Engine,
        objective: Objective,
        state: State,
        example: BatchScalars,
        schedule: tuple[int, int | None],
        batches: tuple[Dataset, int] | None = None,
        input_rates: NDArray[np.float64] | None = None,
    ) -> None:
        """`schedule` is the first step's position in the learning rate's schedule, and the total of steps.

        `batches` is the dataset and the largest batch. Without it, each step is given its gradient.
        """
        architecture, backend = objective.architecture, engine.backend
        self.solver = solver = guard_solver(solver)
        self._schedule = schedule
        self._architecture, self._backend = architecture, backend
        self._known = _solver_state(solver, backend.xp, architecture.trained, state)
        self.start = state if self._known is state.solver else state._replace(solver=self._known)
        self.steps = self._synced_steps = 0
        self._last_rates: Any = None
        self._has_old_losses = False  # whether the carry still holds losses that `sync` has read

        shape = architecture.leading_shape + (
            () if example.epoch is None else (1, engine.max_epochs(architecture))
        )
        self.no_loss = backend.put(np.zeros(shape, architecture.dtype))
        carry, (data, batch_size) = self._carry_of(self.start), batches or (None, 1)
        tables, units = (data.tables, data.units) if data else (None, Scaling())
        rates = None if input_rates is None else backend.put(input_rates[..., None], architecture.dtype)
        untrained = {name: state.parameters[name] for name in architecture.constants}
        given = None if data else LossAndGradient(self.no_loss, carry.parameters)
        self._constants = TrainConstants(untrained, rates, units, given)

        def operands() -> Operands[TrainCarry, TrainConstants, StepScalars]:
            return Operands(carry, self._constants, tables, [ONE_INDEX], self._scalars(example, 1, 0.0))

        # A solver that may read anything is recorded anew each time. Equal graphs compile once.
        name = (solver._kind, solver.average, operand_form(tables, units, rates, example))
        key = StepKey(name if solver._reads_only_scalars else None, architecture, objective.loss)
        self.scan = engine.scan(functools.partial(train_step, objective, solver), operands, batch_size, key)
        self.scan.load(carry)

    def _carry_of(self, state: State) -> TrainCarry:
        assert state.solver
        own, iterates = state.parameters, state.solver.iterates
        if self._architecture.constants:
            own = {name: own[name] for name in self._architecture.trained}
        return TrainCarry(
            iterates or own, state.solver.by_parameter, iterates and own, self.no_loss, self._synced_steps
        )

    def run(self, tables: Tables, rows: Array, scalars: BatchScalars, steps: int, passes: int = 1) -> None:
        """Take this many steps, on the batches of these rows of the tables."""
        self._run(self._constants, tables, rows, scalars, steps, passes)

    def apply(self, found: LossAndGradient, scalars: BatchScalars) -> None:
        """Take one step down a gradient that was worked out elsewhere."""
        self._run(self._constants._replace(given=found), None, self._backend.put(ONE_INDEX), scalars, 1, 1)

    def _run(
        self,
        constants: TrainConstants,
        tables: Tables,
        rows: Array,
        batch: BatchScalars,
        steps: int,
        passes: int,
    ) -> None:
        if self._has_old_losses:
            self.scan.clear(self.scan.peek().losses)
            self._has_old_losses = False
        if self.solver.refresh_every and self._is_refresh_due():
            self._refresh()
        scalars = self._scalars(batch, steps, self.solver.rate)
        self.scan.bind(constants, tables)
        self.steps += steps
        self.scan.run([rows], scalars, passes)

    def _scalars(self, batch: BatchScalars, count: int, rate: Any) -> StepScalars:
        """Work out the scalars of the next `count` steps."""
        solver, members, (first, total) = self.solver, self._architecture.members, self._schedule
        known, done = self._known, self._known.steps + self.steps
        numbers = np.arange(done + 1, done + 1 + count)
        share = 8 / (numbers + (known.scalars[AVERAGED_STEPS] - known.steps + 7)) if known.iterates else None
        shift = first - known.steps - 1  # from the solver's count of a step to its place in the schedule
        rates: Scalar
        decay: Scalar
        if members:
            rates = for_members(rate, members, lambda each: rates_at(each, numbers + shift, total))
            decay = for_members(solver.weight_decay, members) * rates
        else:
            rates = rate if isinstance(rate, float) else rates_at(rate, numbers + shift, total)
            decay = solver.weight_decay * rates if solver.weight_decay else 0.0
        self._last_rates = rates
        own = solver.scalars(rates, numbers[:, None, None, None] if members else numbers)
        return StepScalars(batch, own, decay, share)

    @property
    def last_rate(self) -> float:
        return float(np.max(self._last_rates))

    def steps_before_sync(self) -> int:
        """Return the steps until the next refresh or sync. Syncs limit rollbacks and float32 sums."""
        every, room = self.solver.refresh_every, MAX_STEPS - (self.steps - self._synced_steps)
        return min(room, every - (self._known.steps + self.steps) % every) if every else room

    @property
    def needs_sync(self) -> bool:
        return self.steps - self._synced_steps >= MAX_STEPS or self._is_refresh_due()

    def _is_refresh_due(self) -> bool:
        """Whether to refresh before the next step. It counts the solver's steps, so a resumed fit agrees."""
        every, done = self.solver.refresh_every, self._known.steps + self.steps
        return bool(every and done and not done % every)

    def _refresh(self) -> None:
        xp, carry, specs = self._backend.xp, self.scan.carry(), self._architecture.trained
        refreshed = {
            name: self.solver.refresh(xp, specs[name], s) for name, s in carry.optimizer_state.items()
        }
        self.scan.load(carry._replace(optimizer_state=refreshed))

    def sync(self, epochs: int, passes: int = 1) -> SyncResult:
        """Read back the finished steps. The new state counts `epochs`, and `passes` of them have just run."""
        carry, self._has_old_losses = self.scan.carry(), True
        start, known = self.start, self._known
        live = self.scan.peek()
        (*losses, steps), is_finite = self.scan.read(
            live.losses[..., :passes] if live.losses.ndim > 1 else live.losses, live.steps
        )
        self._synced_steps = steps = int(steps)
        own, iterates, scalars = carry.parameters, None, known.scalars
        if carry.average:
            own, iterates, scalars = carry.average, own, {AVERAGED_STEPS: scalars[AVERAGED_STEPS] + steps}
        is_verified = self.solver._reads_only_scalars  # a user's solver may have the name of a built-in one
        solver = SolverState(
            known.kind, known.steps + steps, carry.optimizer_state, iterates, (), scalars, is_verified
        )
        parameters = {**start.parameters, **own} if self._architecture.constants else own
        state = start._replace(parameters=parameters, epochs=epochs, steps=start.steps + steps, solver=solver)
        return SyncResult(state, np.array(losses).reshape(-1, passes).T, is_finite)

    def load_state(self, state: State) -> None:
        self.scan.load(self._carry_of(state))


def _solver_state(
    solver: GradientSolver, xp: Namespace, specs: dict[str, ParameterSpec], state: State
) -> SolverState:
    """Return the last solver's state if this one can go on from it, or else a new state."""
    known = state.solver_of_kind(solver._kind)
    if not (known and known.is_verified and solver._reads_only_scalars):
        new = {name: solver.init(xp, spec, state.parameters[name]) for name, spec in specs.items()}
        shapes = [trees.form(each, lambda a: tuple(a.shape)) for each in (new, known and known.by_parameter)]
        known = known if known and shapes[0] == shapes[1] else SolverState(solver._kind, 0, new)
    if solver.average == bool(known.iterates):
        return known
    # Without averaging, the steps go on from the parameters that the network predicts with.
    iterates = {name: state.parameters[name] for name in specs} if solver.average else None
    return known._replace(iterates=iterates, scalars={AVERAGED_STEPS: 0.0} if solver.average else {})
