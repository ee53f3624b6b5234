"""What a fit reports."""

from dataclasses import dataclass, field
from typing import ClassVar

from ..schemas import Saved, Schema


@dataclass
class History(Saved):
    """The record of one fit. Built-in losses are in the network's scaled units, and your own in yours.

    loss: for each epoch, the loss of its batches as they were trained on, with the L2 penalty.
    validation_loss: the same after each epoch on the validation set, without penalty or dropout.
    member_loss, member_validation_loss: with members, a list for each epoch with each member's loss.
        `loss` and `validation_loss` then hold the medians.
    diverged: the members that failed, and that the average leaves out.
    stop_reason: "epochs", "early_stopping", "converged", "stalled", "max_evaluations", "time_limit" or
        "callback". It is None during the fit.
    message: what to do about a fit that has stalled.
    loss_scale: what the solver divides a loss of your own by, to make up for its units.
    best_epoch: with early stopping, the index of the epoch whose weights are kept, or one for each member.
    l2: the penalty that the evidence rule has chosen, if it was used.
    engine: "compiled" or "array".
    engine_reason: why `engine="auto"` took the array engine, if it did.
    seconds: the time so far, with checking the data and compiling.
    """

    loss: list[float] = field(default_factory=list)
    validation_loss: list[float] = field(default_factory=list)
    member_loss: list[list[float]] = field(default_factory=list)
    member_validation_loss: list[list[float]] = field(default_factory=list)
    diverged: list[int] = field(default_factory=list)
    stop_reason: str | None = None
    best_epoch: int | list[int] | None = None
    l2: float | None = None
    engine: str = "array"
    engine_reason: str | None = None
    seconds: float = 0.0
    message: str | None = None
    loss_scale: float = 1.0

    _schema: ClassVar[Schema] = Schema(
        "History",
        "loss validation_loss member_loss member_validation_loss diverged stop_reason best_epoch l2 engine "
        "engine_reason seconds",
        message=None,
        loss_scale=1.0,
    )

    def __repr__(self) -> str:
        curves = {"loss": self.loss, "validation_loss": self.validation_loss}
        ends = "".join(f"last {name}={curve[-1]:.4g}, " for name, curve in curves.items() if curve)
        outcome = f"stop_reason={self.stop_reason!r}, engine={self.engine!r}"
        advice = f"; {self.message}" if self.message else ""
        return f"<History: {len(self.loss)} epochs, {ends}{outcome}{advice}>"


class DivergenceError(FloatingPointError, ValueError):
    """The loss or the weights stopped being finite. `history` has the epochs before that."""

    history: History


class DivergenceWarning(RuntimeWarning):
    """Some members diverged. The others go on without them."""
