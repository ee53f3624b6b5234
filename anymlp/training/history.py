"""What a fit reports."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar

from ..schemas import Saved, Schema


@dataclass
class History(Saved):
    """The record of one fit, as `MLP.fit` returns it.

    Built-in losses are in the network's scaled units, and your own in yours. Iterating gives a dict for each
    epoch, so ``pandas.DataFrame(history)`` is a table of the curves.

    Attributes
    ----------
    loss : list of float
        For each epoch, the loss of its batches as they were trained on, with the L2 penalty.
    validation_loss : list of float
        The loss on the validation set after each epoch, without penalty or dropout.
    member_loss, member_validation_loss : list of lists of float
        With members, each one's loss in each epoch. `loss` and `validation_loss` then hold the medians.
    diverged : list of int
        The members that failed, and that the average leaves out. `MLP.diverged` has the same as a tuple.
    stop_reason : str or None
        ``"epochs"``, ``"early_stopping"``, ``"converged"``, ``"stalled"``, ``"max_evaluations"``,
        ``"time_limit"`` or ``"callback"``. It is None during the fit.
    best_epoch : int, list of int or None
        With early stopping, the index of the epoch whose weights are kept, or one for each member.
    l2 : float or None
        The penalty that ``LevenbergMarquardt(evidence=True)`` has chosen. It is not the `l2` of the call.
    engine : str
        ``"compiled"`` or ``"array"``.
    engine_reason : str or None
        Why ``engine="auto"`` took the array engine, if it did.
    streamed : bool
        Whether the training rows were read a window at a time, and never held whole on the backend.
    seconds : float
        The time so far, including the checks of the data and compiling.
    message : str or None
        What to do about a fit that has stalled.
    loss_scale : float
        What the solver divides a loss of your own by, to make up for its units.

    Examples
    --------
    >>> import anymlp
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], epochs=3)
    >>> [list(epoch) for epoch in history][-1], history.stop_reason
    (['epoch', 'loss'], 'epochs')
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
    streamed: bool = False

    _schema: ClassVar[Schema] = Schema(
        "History",
        "loss validation_loss member_loss member_validation_loss diverged stop_reason best_epoch l2 engine "
        "engine_reason seconds",
        message=None,
        loss_scale=1.0,
        streamed=False,
    )

    def __iter__(self) -> Iterator[dict[str, float]]:
        curves = {"loss": self.loss, "validation_loss": self.validation_loss}
        by_member = {"loss": self.member_loss, "validation_loss": self.member_validation_loss}
        for epoch in range(len(self.loss)):
            row = {"epoch": epoch} | {name: curve[epoch] for name, curve in curves.items() if curve}
            for name, curve in by_member.items():
                row |= {f"member_{k}_{name}": loss for k, loss in enumerate(curve[epoch] if curve else ())}
            yield row

    def plot(self, ax: Any = None) -> Any:
        """Draw the losses by epoch with matplotlib, on a log scale if all are positive.

        Any members are drawn faintly behind their median, and a dotted line marks the best epoch.

        Parameters
        ----------
        ax : matplotlib.axes.Axes, optional
            Where to draw. By default it makes a new figure.

        Returns
        -------
        matplotlib.axes.Axes

        Raises
        ------
        ImportError
            If matplotlib is not installed.
        """
        if ax is None:
            try:
                from matplotlib import pyplot
            except ImportError as error:
                raise ImportError(
                    "plot needs the package matplotlib: install anymlp's 'plot' extra"
                ) from error
            ax = pyplot.subplots()[1]
        curves = {
            "training": (self.loss, self.member_loss),
            "validation": (self.validation_loss, self.member_validation_loss),
        }
        for label, (curve, by_member) in curves.items():
            if curve:
                (line,) = ax.plot(curve, label=label, marker="o" if len(curve) == 1 else None)
            if by_member:
                kept = [[loss for k, loss in enumerate(row) if k not in self.diverged] for row in by_member]
                ax.plot(kept, color=line.get_color(), alpha=0.2, linewidth=0.7)
        if isinstance(self.best_epoch, int):
            ax.axvline(self.best_epoch, color="grey", linestyle=":", label="best epoch")
        is_positive = min(self.loss + self.validation_loss, default=0) > 0
        ax.set(xlabel="epoch", ylabel="loss", yscale="log" if is_positive else "linear")
        ax.legend()
        return ax

    def __repr__(self) -> str:
        curves = {"loss": self.loss, "validation_loss": self.validation_loss}
        ends = "".join(f"last {name}={curve[-1]:.4g}, " for name, curve in curves.items() if curve)
        outcome = f"stop_reason={self.stop_reason!r}, engine={self.engine!r}"
        advice = f"; {self.message}" if self.message else ""
        return f"<History: {len(self.loss)} epochs, {ends}{outcome}{advice}>"


class DivergenceError(FloatingPointError, ValueError):
    """The loss or the weights stopped being finite. The network keeps its last finite weights.

    Attributes
    ----------
    history : History
        The epochs before that, if a fit raised it.
    """

    history: History


class DivergenceWarning(RuntimeWarning):
    """Some members diverged. The others go on without them."""
