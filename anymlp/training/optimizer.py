"""One step of a gradient solver, and the optimizer that runs such steps on an engine."""

import functools
import itertools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import trees
from ..backends import Array, Namespace, to_host
from ..custom.solvers import guard_solver
from ..engines import (
    MAX_STEPS,
    ONE_INDEX,
    Arrays,
    Engine,
    Operands,
    StepKey,
    Tables,
    operand_form,
)
from ..formulas.architecture import Architecture
from ..formulas.encodings import as_read
from ..formulas.indexing import squared_norm, where_touched
from ..formulas.layers import Parameters, ParameterSpec
from ..formulas.objective import GradientScalars, LossAndGradient, Objective, Scalar, gather, is_zero
from ..formulas.scaling import Scaling
from ..solvers.base import GradientSolver, ParameterState, Scalars
from ..solvers.schedules import rates_at
from ..state import AVERAGED_STEPS, SolverState, State
from .freezing import frozen_names, with_frozen

Losses = NDArray[np.float64]  # (epochs, members or 1)


class TrainCarry(NamedTuple):
    """What each step hands to the next."""

    parameters: Parameters  # the trained ones
    optimizer_state: dict[str, ParameterState]
    average: Parameters | None
    losses: Scalar  # the sum of E since the last sync, with an entry for each epoch if a run may have several
    steps: Any  # how many have finished


class TrainConstants(NamedTuple):
    untrained: Parameters  # constants and frozen ones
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
    max_norm: Scalar | None
    factors: dict[str, Scalar] | None  # on the changes of some parameters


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

    gradient: Parameters = {name: found.gradient[name] for name in architecture.trained}
    clip = None if scalars.max_norm is None else _clip_factor(xp, gradient, scalars.max_norm)
    new, new_state = {}, {}
    for name, spec in architecture.trained.items():
        is_first = constants.input_rates is not None and name == architecture.dense[0].matrix
        old, state = carry.parameters[name], carry.optimizer_state[name]
        start = as_read(
            xp, {**constants.untrained, name: old}, name
        )  # an id goes on from the unseen ids' vector
        rates = constants.input_rates if is_first else None
        updated = _updated(xp, solver, spec, start, state, gradient[name], clip, scalars, rates)
        new[name], new_state[name] = (
            _if_touched(xp, gradient[name], updated, old, state) if spec.role == "table" else updated
        )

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


def _clip_factor(xp: Namespace, gradient: Parameters, max_norm: Scalar) -> Array:
    """Return the factor that scales each member's whole gradient down to `max_norm`, if it is longer."""
    norm = xp.sqrt(sum(squared_norm(xp, g) for g in gradient.values()))
    # A norm that overflows gives NaN, which is reported. A factor of 0 would stall the fit in silence.
    return max_norm / xp.where(norm > max_norm, norm, max_norm) + 0 * norm


def _updated(
    xp: Namespace,
    solver: GradientSolver,
    spec: ParameterSpec,
    parameter: Array,
    state: ParameterState,
    gradient: Array,
    clip: Array | None,
    scalars: StepScalars,
    row_rates: Array | None,
) -> tuple[Array, ParameterState]:
    """Return one parameter and its optimizer state after the step."""
    is_table, (weighting, penalty, _) = spec.role == "table", scalars.batch
    followed = gradient if clip is None else gradient * clip
    if is_table and penalty is not None:  # `with_penalty` would take a pass over all entries
        followed = followed + penalty * weighting.factor * parameter
    change, new_state = solver.update(xp, spec, followed, state, scalars.solver)
    if row_rates is not None:
        change = change * row_rates
    if (spec.is_weight or is_table) and not is_zero(scalars.decay):
        change = change - scalars.decay * parameter
    if scalars.factors and spec.name in scalars.factors:
        change = change * scalars.factors[spec.name]
    return parameter + change, new_state


def _if_touched(
    xp: Namespace, gradient: Array, updated: tuple[Array, ParameterState], table: Array, state: ParameterState
) -> tuple[Array, ParameterState]:
    """Keep a table's old entries, and their optimizer state, wherever the gradient is 0."""
    new, *kept = (
        where_touched(xp, gradient, after, before) if before.shape == table.shape else after
        for before, after in zip((table, *state), (updated[0], *updated[1]), strict=True)
    )
    return new, tuple(kept)


class Batches(NamedTuple):
    """Where an optimizer's steps get their rows."""

    size: int  # of the largest
    tables: Tables
    units: Scaling  # the scaling that is left to each step
    rows: Arrays = (ONE_INDEX,)  # an example
    step: Callable[..., tuple[TrainCarry, Arrays]] = train_step
    name: Hashable = None  # of any other step


class SyncResult(NamedTuple):
    state: State
    losses: Losses  # the sums of E since the last sync
    is_finite: bool  # True if the losses, the parameters and the optimizer state are all finite
    is_copy: bool = True  # or else the state lies in the engine's memory, and the next step changes it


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
        schedule: tuple[int, int] | None,
        batches: Batches | None = None,
        input_rates: NDArray[np.float64] | None = None,
    ) -> None:
        """`schedule` is the first step's position in the learning rate's schedule, and the total of steps.

        With None, the position is the optimizer state's count of steps. Without `batches`, each step is given
        its gradient.
        """
        self.solver = solver = guard_solver(solver)
        self._frozen = frozen_names(solver)
        architecture, backend = with_frozen(objective.architecture, self._frozen), engine.backend
        self.objective = objective = objective._replace(architecture=architecture)
        self._architecture, self._backend = architecture, backend
        self._known = _solver_state(solver, backend.xp, architecture, state)
        self._schedule = schedule or (self._known.steps, None)
        self.start = state if self._known is state.solver else state._replace(solver=self._known)
        self.steps = self._synced_steps = 0
        self._last_rates: Any = None
        self._has_old_losses = False  # whether the carry still holds losses that `sync` has read

        shape = architecture.leading_shape + (
            () if example.epoch is None else (1, engine.max_epochs(architecture))
        )
        self.no_loss = backend.put(np.zeros(shape, architecture.dtype))
        carry = self.carry_of(self.start)
        batch_size, tables, units, rows, step, step_name = batches or Batches(1, None, Scaling())
        rates = None if input_rates is None else backend.put(input_rates[..., None], architecture.dtype)
        untrained = {name: state.parameters[name] for name in architecture.constants}
        given = None if batches else LossAndGradient(self.no_loss, carry.parameters)
        self._constants = TrainConstants(untrained, rates, units, given)

        def operands() -> Operands[TrainCarry, TrainConstants, StepScalars]:
            return Operands(carry, self._constants, tables, rows, self._scalars(example, 1, 0.0))

        # A solver that may read anything is recorded anew each time. Equal graphs compile once.
        name = (
            step_name,
            solver._kind,
            solver._form,
            operand_form(tables, units, rates, example, tuple(rows)),
        )
        key = StepKey(name if solver._reads_only_scalars else None, architecture, objective.loss)
        self.scan = engine.scan(functools.partial(step, objective, solver), operands, batch_size, key)
        self.scan.load(carry)

    def carry_of(self, state: State) -> TrainCarry:
        assert state.solver
        parts: Any = state.parameters, state.solver.iterates, state.solver.by_parameter
        if self._architecture.constants:
            parts = (part and {name: part[name] for name in self._architecture.trained} for part in parts)
        own, iterates, moments = parts
        average = iterates and {name: own[name] for name in own if name not in self._architecture.tables}
        return TrainCarry(iterates or own, moments, average, self.no_loss, self._synced_steps)

    def run(self, tables: Tables, rows: Array, scalars: BatchScalars, steps: int, passes: int = 1) -> None:
        """Take this many steps, on the batches of these rows of the tables."""
        self._run(self._constants, tables, rows, scalars, steps, passes)

    def apply(self, found: LossAndGradient, scalars: BatchScalars) -> None:
        """Take one step down a gradient that was worked out elsewhere."""
        given = LossAndGradient(
            found.loss, {name: found.gradient[name] for name in self._architecture.trained}
        )
        self._run(self._constants._replace(given=given), None, self._backend.put(ONE_INDEX), scalars, 1, 1)

    def next_step(self, tables: Tables) -> None:
        """Prepare the scan for one step, which the caller takes with an entry of `scalars_by_step`."""
        self.scan.bind(self._constants, tables)
        self.steps += 1

    def scalars_by_step(self, batch: BatchScalars, count: int) -> list[tuple[Any, ...]]:
        """Return the leaves of the scalars of each of the next `count` steps. Not for members."""
        leaves = trees.leaves(self._scalars(batch, count, self.solver.rate))
        columns = [n.tolist() if isinstance(n, np.ndarray) else itertools.repeat(n, count) for n in leaves]
        return list(zip(*columns, strict=True))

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
        factors = (
            {name: float(f) for name, f in sorted(solver.factors.items()) if f} if solver.factors else None
        )
        return StepScalars(batch, own, decay, share, solver.max_norm and float(solver.max_norm), factors)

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

    def sync(self, epochs: int, passes: int, copies: bool) -> SyncResult:
        """Read back the finished steps. The new state counts `epochs`, and `passes` of them have just run.

        Unless it `copies`, it looks only at the losses, as long as those are finite.
        """
        live, self._has_old_losses = self.scan.peek(), True
        own = live.losses[..., :passes] if live.losses.ndim > 1 else live.losses
        if not copies and np.isfinite(sums := to_host(own).astype(float)).all():
            self._synced_steps = self.steps
            state = self.state_after(self.start, live, self.steps, epochs)
            return SyncResult(state, sums.reshape(-1, passes).T, True, False)
        carry = self.scan.carry()
        (*losses, steps), is_finite = self.scan.read(own, live.steps)
        self._synced_steps = steps = int(steps)
        state = self.state_after(self.start, carry, steps, epochs)
        return SyncResult(state, np.array(losses).reshape(-1, passes).T, is_finite)

    def state_after(self, start: State, carry: TrainCarry, steps: int, epochs: int) -> State:
        """Return the state that `steps` steps from the start have led to, and that counts `epochs`."""
        known = self._known
        own, iterates, scalars = carry.parameters, None, known.scalars
        if carry.average is not None:
            own, iterates, scalars = (
                {**own, **carry.average},
                own,
                {AVERAGED_STEPS: scalars[AVERAGED_STEPS] + steps},
            )
        is_verified = self.solver._reads_only_scalars  # a user's solver may have the name of a built-in one
        moments = carry.optimizer_state
        if self._frozen:
            moments, iterates = (
                known.by_parameter | moments,
                iterates and {**(known.iterates or {}), **iterates},
            )
        solver = SolverState(known.kind, known.steps + steps, moments, iterates, (), scalars, is_verified)
        parameters = {**start.parameters, **own} if self._architecture.constants else own
        return start._replace(parameters=parameters, epochs=epochs, steps=start.steps + steps, solver=solver)

    def load_state(self, state: State) -> None:
        self.scan.load(self.carry_of(state))


def _solver_state(
    solver: GradientSolver, xp: Namespace, architecture: Architecture, state: State
) -> SolverState:
    """Return the last solver's state if this one can go on from it, or else a new state.

    A frozen parameter has none. So when it thaws, all starts anew, as Adam's correction of its bias needs.
    """
    known, specs, parameters = state.solver_of_kind(solver._kind), architecture.trained, state.parameters
    names = [name for name, spec in architecture.specs.items() if spec.role != "constant"]
    if not (
        known and known.is_verified and solver._reads_only_scalars and all(map(known.by_parameter.get, specs))
    ):
        new = {name: solver.init(xp, spec, parameters[name]) for name, spec in specs.items()}
        old = known and {name: known.by_parameter[name] for name in specs}
        shapes = [trees.form(each, lambda a: tuple(a.shape)) for each in (new, old)]
        if not known or shapes[0] != shapes[1]:
            known = SolverState(solver._kind, 0, {name: new.get(name, ()) for name in names})
    if solver.average != bool(known.iterates):
        # Without averaging, the steps go on from the parameters that the network predicts with.
        iterates = {name: parameters[name] for name in names} if solver.average else None
        known = known._replace(iterates=iterates, scalars={AVERAGED_STEPS: 0.0} if solver.average else {})
    if frozen := [name for name in names if name not in specs]:
        known = known._replace(
            by_parameter=known.by_parameter | dict.fromkeys(frozen, ()),
            iterates=known.iterates and {**known.iterates, **{name: parameters[name] for name in frozen}},
        )
    return known
