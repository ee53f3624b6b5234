"""Early stopping."""

import math
from dataclasses import dataclass

from ..state import State


@dataclass
class EarlyStopping:
    """Remembers the best epoch, and counts the epochs since the last clear improvement."""

    patience: int
    min_improvement: float
    best_loss: float = math.inf
    best_epoch: int | None = None
    best_state: State | None = None
    mark: float = math.inf  # the loss at the last clear improvement: many small gains add up to one
    stale_epochs: int = 0

    def observe(self, loss: float, epoch: int, state: State) -> None:
        if loss < self.best_loss:
            self.best_loss, self.best_epoch, self.best_state = loss, epoch, state
        if loss < self.mark - self.min_improvement:
            self.mark, self.stale_epochs = loss, 0
        else:
            self.stale_epochs += 1

    @property
    def exhausted(self) -> bool:
        return self.stale_epochs >= self.patience

    def restore(self, state: State) -> State:
        """The best weights with their moments. The random streams go on from where they are."""
        best = self.best_state or state
        return state._replace(parameters=best.parameters, solver=best.solver)
