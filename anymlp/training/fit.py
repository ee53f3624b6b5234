"""One call of `fit`, from top to bottom: check the data, scale it, and train epoch after epoch."""

from collections.abc import Generator
from typing import Any, Protocol

import numpy as np

from ..backends import to_host
from ..custom.fingerprints import is_alike
from ..data.checks import Validation, check_fit_data
from ..data.dataset import Dataset, make_datasets, split
from ..data.derivatives import GradientScaler
from ..data.inputs import InputArray
from ..distributed import Communicator
from ..engines import Scan
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scaling
from ..solvers.base import SearchSolver
from ..state import Model, State
from . import advice, divergence, online
from .accumulation import total_loss
from .checkpoints import Checkpoints, FitState
from .freezing import frozen_names
from .fullbatch import FullBatchTrainer
from .history import DivergenceError, History
from .identity import rank_identity
from .loss_scale import with_loss_scale
from .minibatch import Chunk, make_minibatch_trainer
from .monitor import Callback, EarlyStopping, Monitor, show_progress
from .optimizer import Losses, SyncResult
from .options import Options
from .rescaling import undo_fold_if_untrained, with_updated_scaling
from .scaling import TrainingRows, gradient_factors, with_box, with_first_scaling
from .unseen import with_unseen_vectors

_SUSPECT_GROWTH = 100  # of the loss over its least value: the last step is then checked for divergence


def fit(
    model: Model,
    objective: Objective,
    given: Examples[Any],
    validation: Any,
    options: Options,
    comm: Communicator,
) -> History:
    """Train the model on the user's data, and return the record of that."""
    examples, validation, names = check_fit_data(
        given, validation, objective, model.backend, model.state.column_names
    )
    if examples.gradients:
        advice.warn_of_piecewise_linear(model, "its Jacobian is made of steps, which fit gradients poorly")
    start, checkpoints = _starting_point(model, objective, examples, validation, options, comm)
    history = start.history
    if history.stop_reason:  # the checkpoint is that of a finished fit
        model.state = start.state
        return history

    objective, datasets, state = _scale(model, objective, examples, validation, start, options, comm)
    if names != state.column_names:
        state = state._replace(columns=names[0], target_columns=names[1])
    if online.is_one_step(model, options, examples, objective, datasets):
        stepped = online.OnlineFit(model.backend, objective, options, datasets[0], state).first(
            model, examples
        )
        if stepped is not None:  # or else the loop finds out what went wrong
            model.repeats, stepped.seconds = None, options.budget.elapsed
            return stepped
    del examples, validation  # on a GPU they can hold an unscaled copy of the data

    loop = _TrainingLoop(
        model, objective, options, datasets, FitState(state, history, start.stopping), checkpoints
    )
    loop.run()
    advice.warn_of_diverged_members(history)
    advice.warn_of_too_few_steps(options, history, model.state.steps)
    advice.warn_of_stuck_schedule(model, options, loop.trainer.steps_per_epoch)
    return history


def _starting_point(
    model: Model,
    objective: Objective,
    examples: Examples[InputArray],
    validation: Validation,
    options: Options,
    comm: Communicator,
) -> tuple[FitState, Checkpoints | None]:
    """Return where the fit starts: at the model's state, which is rank 0's under MPI, or at a checkpoint."""
    backend, state = model.backend, model.state
    if comm.size > 1:
        comm.require_same(rank_identity(objective, backend, options, examples, validation), is_alike)
        state = comm.broadcast("the start", lambda: model.state.moved(to_host)).moved(backend.put)
    checkpoints = run = None
    if options.checkpoint is not None:
        checkpoints = Checkpoints(objective, backend, state, examples, validation, options, comm)
        if resumed := checkpoints.resume():
            return resumed, checkpoints
        run = checkpoints.run
    if state.diverged or state.is_unseeded or state.is_drawn or state.run != run:
        state = state._replace(diverged=(), is_unseeded=False, is_drawn=False, run=run)
    return FitState(state, History(), None), checkpoints


def _scale(
    model: Model,
    objective: Objective,
    examples: Examples[InputArray],
    validation: Validation,
    start: FitState,
    options: Options,
    comm: Communicator,
) -> tuple[Objective, list[Dataset], State]:
    """Learn the scaling from the training rows. The datasets are the training set and any validation set."""
    backend, architecture, state = model.backend, model.architecture, start.state
    subsets = split(examples, validation, state.seed, backend)
    rows, weights = subsets[0]
    training = TrainingRows(examples._replace(sample_weights=weights), rows, comm)
    resumed = bool(start.history.loss)  # its scaling has then seen these rows already
    frozen = frozen_names(options.solver)
    if state.scaling is None:
        state = with_first_scaling(state, model, objective, training, options.rescale, frozen)
    elif architecture.grid and not state.scaling.inputs:
        state = with_box(state, architecture, training)
    elif not resumed:
        state = with_updated_scaling(state, model, training, options.rescale, frozen)
    if objective.loss._takes_raw_targets:
        rescale = None if resumed else options.rescale
        objective, state = with_loss_scale(objective, state, backend, *training, rescale)

    scaling, sets = state.scaling or Scaling(), [(examples, subsets)]
    if isinstance(validation, Examples):
        sets.append((validation, [(None, validation.sample_weights)]))
    if examples.gradients:
        factors = gradient_factors(scaling, architecture, training) * objective.loss_scale
        scale_gradients = GradientScaler(architecture, scaling)
        sets = [(scale_gradients(each, factors) if each.gradients else each, parts) for each, parts in sets]
    datasets = [data for each in sets for data in make_datasets(*each, scaling, objective, backend, comm)]
    return (
        objective,
        datasets,
        undo_fold_if_untrained(objective, datasets[0], options.solver, start.state, state),
    )


class Trainer(Protocol):
    """Takes a solver's steps on an engine. They run ahead of the host, until `sync` reads them back."""

    start: State  # with the solver's own state in it
    scan: Scan[Any, Any, Any]
    loss_precedes_step: bool  # an epoch's loss then belongs to the state before it
    steps_per_epoch: int

    def chunks(self, epochs: int) -> Generator[Chunk, None, None]:
        """Cut the batches of the next epochs into chunks, each a fraction of a second's work."""

    def step(self, chunk: Chunk) -> None:
        """Take one step for each batch of the chunk."""

    def sync(self, copies: bool = True) -> SyncResult:
        """Wait for the steps so far, and read back their losses and their state, which need not be a copy."""

    def load_state(self, state: State) -> None:
        """Go on from this state, in place of the one that `sync` gave."""

    def epochs_at_once(self) -> int:
        """Return how many epochs fit into one chunk, and at least 1."""

    def close(self) -> None:
        """Hand the compiled code back to the engine."""

    @property
    def needs_sync(self) -> bool:
        """Whether to sync before the next chunk, though the epoch is not over."""

    @property
    def last_rate(self) -> float | None:
        """The largest learning rate of the last chunk, if the solver has one."""

    @property
    def verdict(self) -> tuple[str | None, str | None]:
        """The solver's own reason to end the fit, and its advice to the user."""


class _TrainingLoop:
    """Runs a fit's epochs. It hands each new finite state to the model, which therefore stays usable."""

    def __init__(
        self,
        model: Model,
        objective: Objective,
        options: Options,
        datasets: list[Dataset],
        start: FitState,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._model, self._objective, self._options, self._data = model, objective, options, datasets[0]
        self._history, self._checkpoints, comm = start.history, checkpoints, datasets[0].comm
        self._monitor = Monitor(objective, options, datasets, start.history, start.stopping)
        self._start_trainer(start.state)
        self._uncopied: State | None = None  # the latest state, if it lies only in the engine's memory
        self._rows_since_copy = 0
        has_callback = options.callback or comm.size > 1  # another rank may have one
        self._callback = Callback(model, objective, options, comm) if has_callback else None
        self._first_epoch = len(start.history.loss)
        self._keeps_each_epoch = bool(self._callback or checkpoints or options.patience)
        self._syncs_each_epoch = bool(self._keeps_each_epoch or datasets[1:])
        self._first_step = start.state.steps - self._first_epoch * self.trainer.steps_per_epoch  # if resumed

    def run(self) -> None:
        """Train epoch after epoch, until there is a reason to stop."""
        with self._options.budget.running(lambda: self._history):
            self._run_epochs()
        self.trainer.close()
        self._monitor.close()
        final = self._final(self._state, self._monitor.stopping)
        if self._data.comm.size > 1:  # the ranks have judged by their own rows
            found = {name: to_host(final.parameters[name]) for name in self._objective.architecture.constants}
            failed, found = self._data.comm.broadcast("the end", lambda: (final.diverged, found))
            constants = {name: self._data.backend.put(array) for name, array in found.items()}
            final = final._replace(diverged=failed, parameters={**final.parameters, **constants})
        self._adopt(final)

    def _run_epochs(self) -> None:
        history, checkpoints = self._history, self._checkpoints
        try:
            while history.stop_reason is None:
                before = self._state
                losses, is_whole = self._train(self._epochs_at_once())
                evaluated = before if self.trainer.loss_precedes_step else self._state
                self._monitor.record(losses, evaluated, self._uncopied or self._state)
                self._show_progress()
                history.stop_reason = self._stop_reason(is_whole)
                if history.stop_reason:
                    if self._uncopied:
                        self._accept(self.trainer.sync())
                    self._check_last_step(before)
                if checkpoints and is_whole:
                    steps = len(history.loss) * self.trainer.steps_per_epoch
                    checkpoints.offer(
                        FitState(self._state, history, self._monitor.stopping), steps, self._final
                    )
        except DivergenceError:
            if self._monitor.stopping and not self._objective.architecture.members:
                self._adopt(self._final(self._state, self._monitor.stopping))
            raise
        finally:
            if checkpoints:
                checkpoints.flush()

    def _show_progress(self, share_of_epoch: float = 0.0) -> None:
        if self._options.budget.shows_bar and not self._data.comm.rank:
            done = len(self._history.loss) + share_of_epoch
            show_progress(self._options, self._history, self._first_epoch, done)

    def _epochs_at_once(self) -> int:
        """Return how many epochs to run before the next sync. The last epoch always runs alone."""
        before_last = self._options.epochs - len(self._history.loss) - 1
        if self._syncs_each_epoch or before_last < 2:
            return 1
        return min(before_last, self.trainer.epochs_at_once())

    def _train(self, epochs: int) -> tuple[Losses, bool]:
        """Train for this many epochs. Returns each one's mean loss, and False if the time ran out first."""
        total: Losses | float = 0.0
        trainer, rows, all_rows = self.trainer, 0, self._data.total
        chunks, wait_for_device = trainer.chunks(epochs), self._data.backend.throttle()
        try:
            for chunk in chunks:
                trainer.step(chunk)  # for each of its batches, one `train_step`
                rows += chunk.rows
                self._rows_since_copy += chunk.rows * chunk.epochs
                if rows == all_rows:
                    break
                wait_for_device()
                if self._is_out_of_time():
                    break
                self._show_progress(rows / all_rows)
                if trainer.needs_sync:
                    total = total + self._accept(trainer.sync(self._is_copy_due()))
        except KeyboardInterrupt:  # keep the steps that have finished
            synced = trainer.sync()
            if synced.is_finite and synced.state.steps > self._state.steps:
                self._adopt(synced.state._replace(diverged=self._state.diverged))
            raise
        finally:
            chunks.close()
        synced = trainer.sync(self._keeps_each_epoch or self._is_copy_due())
        if epochs > 1 and not (synced.is_finite or self._uncopied):  # take them again, to find which failed
            self._syncs_each_epoch = True
            trainer.close()
            self._start_trainer(self._state)
            return self._train(1)
        return (total + self._accept(synced)) / rows, rows == all_rows

    def _is_copy_due(self) -> bool:
        """Whether to copy the state. A step touches little of a table, so that waits for a row per entry."""
        architecture = self._objective.architecture
        entries = (architecture.parameter_count - architecture.dense_count) // (architecture.members or 1)
        return self._rows_since_copy >= entries or bool(self._state.diverged)

    def _accept(self, synced: SyncResult) -> Losses:
        """Adopt the new state, with diverged members rolled back. Raise if all have diverged."""
        state, losses, is_finite, is_copy = synced
        if self._data.comm.size > 1:  # all use rank 0's losses, so that they stop together however they round
            losses = self._data.comm.all_gather("losses", losses)[0]
        if not is_copy:
            self._uncopied = state
            return losses
        self._uncopied, self._rows_since_copy = None, 0
        if self._state.diverged or not is_finite:
            rolled_back = divergence.roll_back(
                self._data.backend, self._state, state, losses[0], self._monitor.has_stopped()
            )
            if rolled_back is None:
                raise self._divergence_error(len(self._history.loss) + 1)
            self.trainer.load_state(state := rolled_back)
        self._adopt(state)
        return losses

    def _stop_reason(self, is_whole: bool) -> str | None:
        (own_reason, message), options = self.trainer.verdict, self._options
        if self._callback:
            asks_to_stop, changed = self._callback(self._history, self._state)
            if changed:
                self.trainer.close()
                self._start_trainer(changed)
                self._adopt(self._state)
                self._monitor.revise(self._state, self.trainer.loss_precedes_step)
                own_reason = None
            if asks_to_stop:
                return "callback"
        if own_reason:
            self._history.message = message
            return own_reason
        if self._monitor.stopping and self._monitor.has_stopped().all():
            return "early_stopping"
        if len(self._history.loss) >= options.epochs and is_whole:
            return "epochs"
        return "time_limit" if not is_whole or self._is_out_of_time() else None

    def _is_out_of_time(self) -> bool:
        options, comm = self._options, self._data.comm
        return options.time_limit is not None and any(comm.all_gather("the time", options.budget.is_spent))

    def _check_last_step(self, before: State) -> None:
        """If the loss has soared, check it after the last step too, which no batch has evaluated."""
        losses = self._history.loss
        if self._objective.architecture.members or losses[-1] <= _SUSPECT_GROWTH * abs(min(losses)):
            return
        if not np.isfinite(total_loss(self._objective, self._data, self._state.parameters)):
            self._history.stop_reason = None
            self._adopt(before)
            raise self._divergence_error(len(losses))

    def _divergence_error(self, epoch: int) -> DivergenceError:
        return divergence.error(self._objective, self._state, self._history, epoch, self.trainer.last_rate)

    def _final(self, state: State, stopping: EarlyStopping | None) -> State:
        """Return what the network is left with if the fit ends here."""
        state = stopping.restore(self._data.backend, state) if stopping else state
        if self._objective.architecture.members:
            state = divergence.with_runaways(self._objective, self._data, state)
        return with_unseen_vectors(
            self._objective, self._data, self._first_step, state, frozen_names(self._options.solver)
        )

    def _start_trainer(self, state: State) -> None:
        """Put the steps from this state on the engine, with the user's formulas as they are now."""
        options, history, comm = self._options, self._history, self._data.comm
        engine, solver = self._model.engines[options.engine], options.solver
        task = (engine, self._objective, options, self._data, state, len(history.loss))
        self.trainer: Trainer = (
            FullBatchTrainer(solver, *task)
            if isinstance(solver, SearchSolver)
            else make_minibatch_trainer(solver, *task)
        )
        self._monitor.prepare(engine, self.trainer.start)
        self._state = self.trainer.start
        history.engine, history.engine_reason = self.trainer.scan.engine, self.trainer.scan.reason
        if comm.size > 1:
            comm.require_same({"engine": history.engine}, is_alike)

    def _adopt(self, state: State) -> None:
        self._model.state = self._state = state
        self._history.diverged = list(state.diverged)
        self._history.l2 = state.solver.scalars.get("l2") if state.solver else None
