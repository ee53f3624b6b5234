"""When an MLP estimator stops: scikit-learn's rule as a callback, and the split for early stopping."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..estimators.inputs import Random
from ..training.history import History
from .settings import uses_batches

_SMALLEST_ADAPTIVE_RATE = 1e-6
_LBFGS_FTOL = 2.2e-9  # SciPy's default: the least relative improvement of the loss in an iteration


def reset_stopping_rule(estimator: Any) -> None:
    """Forget the best loss and the count of epochs without improvement, and restore the learning rate."""
    estimator._best_monitored, estimator._plateau_epochs, estimator._rate_factor = math.inf, 0, 1.0


class EpochCallback:
    """The callback of `MLP.fit` that records the loss curves, sets the rate, and returns True to stop.

    `score` computes the validation score. It is given only with early stopping.
    """

    def __init__(
        self, estimator: Any, solver: Any, rows: int, has_validation: bool, score: Callable[[], float] | None
    ) -> None:
        self._estimator, self._solver, self._rows, self._score = estimator, solver, rows, score
        earlier = vars(estimator)
        estimator.n_iter_, estimator.t_ = 0, earlier.get("t_", 0)
        estimator.loss_curve_ = earlier.get("loss_curve_") or []
        estimator.validation_loss_curve_ = (
            (earlier.get("validation_loss_curve_") or []) if has_validation else None
        )
        estimator.validation_scores_ = (earlier.get("validation_scores_") or []) if score else None
        estimator.best_validation_score_ = -math.inf if score else None
        estimator.best_loss_ = None if score else estimator._best_monitored
        self._set_rate(estimator._rate_factor)

    def __call__(self, history: History) -> bool:
        estimator = self._estimator
        estimator.n_iter_ += 1
        estimator.t_ += self._rows if uses_batches(estimator) else 0
        estimator.loss_ = monitored = history.loss[-1]
        estimator.loss_curve_.append(monitored)
        report = ""
        if history.validation_loss:
            estimator.validation_loss_curve_.append(history.validation_loss[-1])
            report += f", validation loss = {history.validation_loss[-1]:.8f}"
        if self._score:
            monitored = history.validation_loss[-1]
            estimator.validation_scores_.append(score := self._score())
            estimator.best_validation_score_ = max(estimator.best_validation_score_, score)
            report += f"\nValidation score: {score:f}"
        else:
            estimator.best_loss_ = min(estimator.best_loss_, monitored)
        if estimator.verbose:
            print(f"Iteration {estimator.n_iter_}, loss = {estimator.loss_:.8f}{report}")
        if estimator.solver == "sgd" and estimator.learning_rate == "invscaling":
            self._set_rate((estimator.t_ + 1) ** -estimator.power_t)
        return self._has_stalled(monitored, history.loss_scale) and not self._lowers_rate()

    def _has_stalled(self, loss: float, unit: float) -> bool:
        """Record this epoch's loss, and say whether it has stopped improving. `unit` is the loss's scale."""
        estimator = self._estimator
        improvement = estimator._best_monitored - loss
        estimator._best_monitored = min(estimator._best_monitored, loss)
        if estimator.solver == "lbfgs":
            return bool(improvement < min(_LBFGS_FTOL, estimator.tol**2) * max(abs(loss), unit))
        # Levenberg-Marquardt is chosen for losses far below any absolute tolerance.
        min_improvement = estimator.tol * (loss if estimator.solver == "lm" else unit)
        estimator._plateau_epochs = 0 if improvement >= min_improvement else estimator._plateau_epochs + 1
        return bool(estimator._plateau_epochs > estimator.n_iter_no_change)

    def _lowers_rate(self) -> bool:
        """Divide an "adaptive" learning rate by 5, and say whether training goes on with it."""
        estimator = self._estimator
        adapts = estimator.solver == "sgd" and estimator.learning_rate == "adaptive"
        if not adapts or self._solver.rate <= _SMALLEST_ADAPTIVE_RATE:
            return False
        self._set_rate(estimator._rate_factor / 5)
        estimator._plateau_epochs = 0
        return True

    def _set_rate(self, factor: float) -> None:
        estimator = self._estimator
        if estimator.solver == "sgd" and estimator.learning_rate != "constant":
            estimator._rate_factor, self._solver.rate = factor, estimator.learning_rate_init * factor


def stratified_holdout(share: float, strata: NDArray[Any], weights: Any, random: Random) -> NDArray[np.bool_]:
    """A mask of validation rows: about `share` of each stratum, among rows of positive weight.

    Unlike scikit-learn's split, it accepts a stratum of one row, and leaves each a row to train on.
    """
    rows = random.permutation(len(strata))
    rows = rows if weights is None else rows[weights[rows] > 0]
    rows = rows[np.argsort(strata[rows], kind="stable")]
    _, starts, sizes = np.unique(strata[rows], return_index=True, return_counts=True)
    rank, size = np.arange(len(rows)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    is_eligible = rank < size - 1
    chosen = rows[is_eligible][np.argsort(((rank + 0.5) / size)[is_eligible], kind="stable")]
    mask = np.zeros(len(strata), bool)
    mask[chosen[: math.ceil(share * len(rows))]] = True
    if mask.sum() < 2:
        raise ValueError(
            f"The validation set is too small: it has {mask.sum()} of n_samples={len(strata)} rows "
            "and needs 2. Raise validation_fraction, or turn early_stopping off."
        )
    return mask
