"""Warnings about calls that succeed, but hardly do what the user meant. None of them changes a result."""

import contextlib
import inspect
import warnings
from typing import Any, NamedTuple

import numpy as np

from .. import trees
from ..backends import to_host
from ..formulas.activations import Activation
from ..solvers.base import GradientSolver
from ..solvers.schedules import Rate, rates_at
from ..state import Model
from .history import DivergenceWarning, History
from .options import DEFAULT_EPOCHS, Options

_FEW_STEPS = 500
_STILL_FALLING = 0.005  # of the first epoch's loss, from one fifth of the epochs to the next
_REPEATS = 5  # of a fit, before its schedule is examined
_GRID, _SHARE_OF_KINKS = np.linspace(-4, 4, 65)[:, None], 0.1


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the user's own line, however many of this package's calls lie between."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith("anymlp."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


def warn_of_diverged_members(history: History) -> None:
    if history.diverged:
        message = f"members {history.diverged} diverged, and predict leaves them out of its average"
        warn(message, DivergenceWarning)


def warn_of_too_few_steps(options: Options, history: History, steps: int) -> None:
    """Warn if the default number of epochs has ended a short fit whose loss was still falling.

    `steps` are those that the network has taken in all its fits.
    """
    is_default = options.has_default_epochs and history.stop_reason == "epochs"
    if not (is_default and steps < _FEW_STEPS and isinstance(options.solver, GradientSolver)):
        return
    curve = history.validation_loss or history.loss
    *_, before, last = map(np.mean, np.array_split(curve, 5))
    if before - last > _STILL_FALLING * abs(curve[0]):
        warn(
            f"the loss was still falling when the default of {DEFAULT_EPOCHS} epochs ended the fit, after "
            f"only {steps} steps: pass a larger epochs=, or epochs={DEFAULT_EPOCHS} if this is enough"
        )


class _Repeats(NamedTuple):
    """Consecutive fits with the same schedule and the same number of epochs."""

    schedules: list[Rate]  # each member may have one
    epochs: int
    fits: int


def warn_of_stuck_schedule(model: Model, options: Options, steps_per_epoch: int) -> None:
    """Warn if repeated fits each end on a schedule's first rate, which one long fit would have left."""
    rate, last, model.repeats = getattr(options.solver, "rate", 0.0), model.repeats, None
    if isinstance(rate, float):
        return
    schedules: list[Any] = list(filter(callable, trees.leaves(rate)))
    fits = last.fits + 1 if last and last[:2] == (schedules, options.epochs) else 1
    model.repeats = _Repeats(schedules, options.epochs, fits)
    if fits < _REPEATS:
        return
    steps = options.epochs * steps_per_epoch
    for schedule in schedules:
        if _changes(schedule, [0, fits * steps - 1], fits * steps) and not _changes(
            schedule, range(steps), steps
        ):
            warn(
                "the learning rate has never left its schedule's first value, since a schedule starts afresh "
                "in each fit: train in one fit with more epochs, or set solver.rate before each fit"
            )


def _changes(schedule: Rate, steps: range | list[int], total: int) -> bool:
    with contextlib.suppress(LookupError, ValueError):  # a user's function may end with the fit's last step
        return bool(np.ptp(rates_at(schedule, np.asarray(steps), total)))
    return False


def warn_of_piecewise_linear(model: Model, consequence: str) -> None:
    """Warn if derivatives are asked of a network with an activation such as relu."""
    architecture = model.architecture
    for activation, width in {(id(f), n): (f, n) for f, n in architecture.functions}.values():
        if isinstance(activation, Activation) and _is_piecewise_linear(model, activation, width):
            cure = "use a smooth activation, such as 'tanh'"
            warn(f"{activation.name!r} is piecewise linear, so {consequence}: {cure}")
            return


def _is_piecewise_linear(model: Model, activation: Activation, width: int) -> bool:
    """Whether its second differences on a grid are rounding errors, except at a few kinks."""
    backend, dtype = model.backend, model.architecture.dtype
    backend.require_no_capture()
    with backend.computing():
        a = to_host(activation.value(backend.xp, backend.put(_GRID.repeat(width, axis=1), dtype)))
        bends = abs(np.diff(a, 2, axis=0)) > 8 * np.finfo(dtype).eps * abs(a).max(axis=0)
    return bool(0 < bends.mean() < _SHARE_OF_KINKS)
