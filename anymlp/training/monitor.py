"""Watches a fit from epoch to epoch: it scores the validation set, fills the history, and stops early."""

import math
import time
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Backend
from ..data.dataset import Dataset
from ..data.statistics import Flags
from ..engines import Engine
from ..formulas.objective import Objective, Scalar
from ..state import State
from .accumulation import Accumulator, loss_accumulator, require_set_in_one_piece
from .history import History
from .optimizer import Losses
from .options import Options


class EarlyStopping(NamedTuple):
    """The best epoch, and the count of epochs since the last clear improvement, for each member."""

    best_loss: NDArray[np.float64]
    best_epoch: NDArray[np.int64]
    mark: NDArray[np.float64]  # the loss at the last clear improvement: many small gains add up to one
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
    """Turn mean losses into what the history holds, which may be sums."""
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

    def record(self, losses: Losses, judged: State, state: State) -> None:
        """Take in the mean training losses of the epochs that led to `state`. They belong to `judged`."""
        history, options = self._history, self._options
        losses = self._note(losses, self._training, state, history.loss, history.member_loss)
        if self._scorer and self._validation:
            total, judged = self._scorer.on_host(state.parameters), state
            losses = np.where(np.isnan(total), math.inf, total)[None] / self._validation.total
            losses = self._note(
                losses, self._validation, state, history.validation_loss, history.member_validation_loss
            )
        if self.stopping and options.patience:
            epoch, backend = len(history.loss) - 1, self._training.backend
            self.stopping = self.stopping.observe(
                backend, losses[0], epoch, judged, options.patience, options.min_improvement
            )
            best = self.stopping.best_epoch.tolist()
            history.best_epoch = best if self._members else best[0]
        history.seconds = self._earlier_seconds + time.monotonic() - options.started

    def _note(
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
