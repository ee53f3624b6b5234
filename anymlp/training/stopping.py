"""Early stopping. Each array has an entry for each member, or a single entry."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Backend
from ..state import State
from .members import select


class EarlyStopping(NamedTuple):
    """Remembers the best epoch, and counts the epochs since the last clear improvement."""

    best_loss: NDArray[np.float64]
    best_epoch: NDArray[np.int64]
    mark: NDArray[np.float64]  # the loss at the last clear improvement: many small gains add up to one
    stale_epochs: NDArray[np.int64]
    best_state: State

    @classmethod
    def start(cls, count: int, state: State) -> "EarlyStopping":
        return cls(
            np.full(count, np.inf),
            np.full(count, -1),
            np.full(count, np.inf),
            np.zeros(count, np.int64),
            state,
        )

    def observe(
        self, backend: Backend, losses: Any, epoch: int, state: State, patience: int, min_improvement: float
    ) -> "EarlyStopping":
        """A member whose patience has run out is no longer watched."""
        watched = self.stale_epochs < patience
        better, clearly = (
            watched & (losses < self.best_loss),
            watched & (losses < self.mark - min_improvement),
        )
        return EarlyStopping(
            np.where(better, losses, self.best_loss),
            np.where(better, epoch, self.best_epoch),
            np.where(clearly, losses, self.mark),
            np.where(clearly, 0, self.stale_epochs + 1),
            select(backend, better, state, self.best_state),
        )

    def revised(self, backend: Backend, epoch: int, state: State) -> "EarlyStopping":
        """After a callback has replaced the state that this epoch ended with."""
        return self._replace(best_state=select(backend, self.best_epoch == epoch, state, self.best_state))

    def restore(self, backend: Backend, state: State) -> State:
        """The best weights with their moments. The random streams go on from where they are."""
        return select(backend, self.best_epoch >= 0, self.best_state, state)
