"""What happens between epochs: validation, the history, early stopping, the bar and the user's callback."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Backend, to_host
from ..custom.fingerprints import is_alike, solver_constants, step_constants
from ..data.dataset import Dataset
from ..data.statistics import Flags
from ..distributed import Communicator
from ..engines import Engine
from ..formulas.objective import Objective, Scalar
from ..schemas import as_json
from ..state import Model, State
from .accumulation import Accumulator, loss_accumulator, require_set_in_one_piece
from .history import History
from .optimizer import Losses
from .options import Options, check_solver


class EarlyStopping(NamedTuple):
    """The best epoch, and the count of epochs since the last improvement, for each member."""

    best_loss: NDArray[np.float64]
    best_epoch: NDArray[np.int64]
    mark: NDArray[np.float64]  # the loss when it last fell by `min_improvement`, perhaps in many steps
    stale_epochs: NDArray[np.int64]
    best_state: State

    @classmethod
    def start(cls, count: int, state: State) -> "EarlyStopping":
        never = np.full(count, np.inf)
        return cls(never, np.full(count, -1), never, np.zeros(count, np.int64), state)

    def observe(
        self,
        backend: Backend,
        losses: Losses,
        epoch: int,
        state: State,
        patience: int,
        min_improvement: float,
    ) -> "EarlyStopping":
        """Take in one epoch's losses. A member whose patience has run out is no longer watched."""
        watched = self.stale_epochs < patience
        better = watched & (losses < self.best_loss)
        clearly = watched & (losses < self.mark - min_improvement)
        return EarlyStopping(
            np.where(better, losses, self.best_loss),
            np.where(better, epoch, self.best_epoch),
            np.where(clearly, losses, self.mark),
            np.where(clearly, 0, self.stale_epochs + 1),
            self.best_state.with_members_of(state, better, backend),
        )

    def restore(self, backend: Backend, state: State) -> State:
        """Put the best parameters and their optimizer state into `state`. The random streams go on."""
        return state.with_members_of(self.best_state, self.best_epoch >= 0, backend)


def as_reported(means: Scalar, data: Dataset, options: Options) -> Scalar:
    """Turn mean losses into those of the history, which are sums under ``reduction="sum"``."""
    return means * data.total * data.mean_weight if options.reduction == "sum" else means


class Monitor:
    """Takes in each epoch's outcome, and holds the state of early stopping."""

    def __init__(
        self,
        objective: Objective,
        options: Options,
        datasets: list[Dataset],
        history: History,
        stopping: EarlyStopping | None,
    ) -> None:
        """`datasets` has the training set and perhaps a validation set. `stopping` is a resumed fit's."""
        self._objective, self._options, self._history, self.stopping = objective, options, history, stopping
        self._training, self._validation = datasets[0], datasets[1] if datasets[1:] else None
        self._members, self._earlier_seconds = objective.architecture.members, history.seconds
        self._scorer: Accumulator[Scalar] | None = None
        history.loss_scale, history.streamed = objective.loss_scale, self._training.streamer is not None
        if self._validation:
            require_set_in_one_piece(objective, self._validation, "validation sets")

    def prepare(self, engine: Engine, state: State) -> None:
        """Get ready for training that starts from this state, with the user's formulas as they are now."""
        if self._validation:
            self.close()
            self._scorer = loss_accumulator(engine, self._objective, self._validation, state.parameters)
        if self._options.patience and not self.stopping:
            self.stopping = EarlyStopping.start(self._members or 1, state)

    def record(self, losses: Losses, evaluated: State, state: State) -> None:
        """Take in the mean training losses of the epochs that led to `state`. They are `evaluated`'s."""
        history, options = self._history, self._options
        losses = self._append_losses(losses, self._training, state, history.loss, history.member_loss)
        if self._scorer and self._validation:
            total, evaluated = self._scorer.on_host(state.parameters), state
            losses = np.where(np.isnan(total), math.inf, total)[None] / self._validation.total
            losses = self._append_losses(
                losses, self._validation, state, history.validation_loss, history.member_validation_loss
            )
        if self.stopping and options.patience:
            epoch, backend = len(history.loss) - 1, self._training.backend
            self.stopping = self.stopping.observe(
                backend, losses[0], epoch, evaluated, options.patience, options.min_improvement
            )
            best = self.stopping.best_epoch.tolist()
            history.best_epoch = best if self._members else best[0]
        history.seconds = self._earlier_seconds + options.budget.elapsed

    def _append_losses(
        self, losses: Losses, data: Dataset, state: State, curve: list[float], by_member: list[list[float]]
    ) -> Losses:
        losses = as_reported(losses, data, self._options)
        if self._members:
            by_member += losses.tolist()
            # One runaway member would swamp a mean.
            curve += np.median(np.delete(losses, state.diverged, axis=1), axis=1).tolist()
        else:
            curve += losses.ravel().tolist()
        return losses

    def revise(self, state: State, loss_precedes_step: bool) -> None:
        """Take note that a callback has replaced the state that this epoch ended with."""
        if self.stopping and (self._scorer or not loss_precedes_step):
            is_best = self.stopping.best_epoch == len(self._history.loss) - 1
            best_state = self.stopping.best_state.with_members_of(state, is_best, self._training.backend)
            self.stopping = self.stopping._replace(best_state=best_state)

    def has_stopped(self) -> Flags:
        """Whether each member's patience has run out."""
        if self.stopping is None or self._options.patience is None:
            return np.zeros(self._members or 1, bool)
        return self.stopping.stale_epochs >= self._options.patience

    def close(self) -> None:
        if self._scorer:
            self._scorer.close()


def show_progress(options: Options, history: History, first_epoch: int, epochs_done: float) -> None:
    """Draw the bar of a fit that began, or was resumed, at `first_epoch`."""
    from tqdm import tqdm

    budget, elapsed = options.budget, options.budget.elapsed
    share = budget.share_done((epochs_done - first_epoch) / (options.epochs - first_epoch))
    remaining = tqdm.format_interval(elapsed / share - elapsed) if share else "?"
    curves = {"loss": history.loss, "validation": history.validation_loss}
    losses = "".join(f", {name}={curve[-1]:.4g}" for name, curve in curves.items() if curve)
    times = f"{tqdm.format_interval(elapsed)}<{remaining}"
    budget.show(share, f"{epochs_done:.1f}/{options.epochs} epochs [{times}{losses}]")


class Callback:
    """Wraps the user's callback, which may stop the fit, or change the weights, the solver or a formula."""

    def __init__(self, model: Model, objective: Objective, options: Options, comm: Communicator) -> None:
        self._model, self._objective, self._options, self._comm = model, objective, options, comm
        self._compiled_in: Any = None

    def _constants(self, state: State) -> Any:
        """Describe what the compiled step holds as constants."""
        (architecture, loss, _), moments = self._objective, state.solver.by_parameter if state.solver else {}
        of_solver = solver_constants(self._options.solver, architecture, moments)
        return of_solver, getattr(self._options.solver, "_form", None), step_constants(architecture, loss)

    def __call__(self, history: History, state: State) -> tuple[bool, State | None]:
        """Return whether the fit is to stop and, if its steps must be made anew, the state to go on from."""
        options, comm = self._options, self._comm
        self._compiled_in = self._compiled_in or self._constants(state)
        asks_to_stop = bool(options.callback and _is_true(self._model.lock.lend(options.callback, history)))
        check_solver(options.solver, self._objective.architecture)
        if self._model.architecture.precision != self._objective.architecture.precision:
            raise ValueError("a callback cannot change bf16 or tf32: end the fit, set it, and fit again")
        if comm.size > 1:
            comm.require_same({"solver": as_json(options.solver)}, is_alike)
        now, before, self._compiled_in = self._model.state, self._compiled_in, self._constants(state)
        news = comm.all_gather(
            "the callback", (asks_to_stop, now is not state or self._compiled_in != before)
        )
        asks_to_stop, has_changed = map(any, zip(*news, strict=True))
        if not has_changed:
            return asks_to_stop, None
        if now.summaries is not state.summaries and now.scaling is not state.scaling:
            raise ValueError(
                "a callback has fitted the network that is being fitted, and changed its scaling"
            )
        if comm.size > 1:
            offered = None if now is state else now.moved(to_host)
            if first := next(filter(None, comm.all_gather("the callback's weights", offered)), None):
                now = first.moved(self._model.backend.put)
        return asks_to_stop, now._replace(run=state.run)


def _is_true(answer: object) -> bool:
    """Only True, or an array's True, stops a fit: `lambda h: file.write(...)` returns a count."""
    return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))
