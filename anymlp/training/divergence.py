"""What happens when training diverges: members are rolled back or left out, and a fit ends with an error."""

import numpy as np
from numpy.typing import NDArray

from .. import backends, trees
from ..backends import Backend, nan_unless_finite
from ..data.dataset import Dataset
from ..data.statistics import Flags
from ..formulas.objective import Objective
from ..state import State
from .accumulation import batch_loss, local_loss
from .history import DivergenceError, History

_SAMPLE_ROWS = 512


def roll_back(
    backend: Backend, last: State, new: State, losses: NDArray[np.float64], has_stopped: Flags
) -> State | None:
    """Return `new`, with each member that has failed as it was in `last`. None if all have failed."""
    xp, count = backend.xp, len(losses)
    probe = sum(
        nan_unless_finite(xp, xp.reshape(array, (count, -1)), 1) for array in trees.leaves(new.arrays)
    )
    failed = np.isnan(backends.to_host(probe)) | ~np.isfinite(losses)
    failed[list(last.diverged)] = True
    counts = failed & ~has_stopped  # a member that has stopped will get its best weights back
    if counts.all():
        return None
    return _with_diverged(new.with_members_of(last, failed, backend)._replace(diverged=last.diverged), counts)


def with_runaways(objective: Objective, data: Dataset, state: State) -> State:
    """Mark the members that are still finite, but far worse than both no model at all and the best member.

    They are compared on a sample of the rows, or on all if some member has no row of its own in the sample.
    """
    sample = data.sample(_SAMPLE_ROWS)
    weights = sample.sample_weights
    has_all_members = weights is None or backends.to_host(weights).any(axis=-2).all()
    found, baseline = (
        batch_loss(objective, data, each, sample) if has_all_members else local_loss(objective, data, each)
        for each in (state.parameters, trees.map_leaves(data.backend.xp.zeros_like, state.parameters))
    )
    baseline = np.where(
        np.isnan(baseline), -0.0, baseline
    )  # a user's layer may be undefined at parameters of 0
    best = np.delete(np.where(np.isnan(found), np.inf, found), state.diverged).min()
    return _with_diverged(state, ~(found <= np.maximum(baseline + abs(baseline), best + 9 * abs(best))))


def _with_diverged(state: State, flags: Flags) -> State:
    return state._replace(diverged=tuple(sorted({*state.diverged, *np.flatnonzero(flags).tolist()})))


def error(
    objective: Objective, state: State, history: History, epoch: int, rate: float | None
) -> DivergenceError:
    """Make the error that ends a fit, with the likely cures."""
    scaling = state.scaling
    advice = "check the data's scaling" if scaling and scaling.inputs else "use standardize=True for scaling"
    cause = f". Please {advice}" if rate is None else f" at the rate {rate:g}. Lower the rate, or {advice}"
    if scaling and scaling.targets and objective.loss._takes_raw_targets:
        cause += f", or see that your loss does not overflow {objective.architecture.dtype} in your units"
    found = DivergenceError(
        f"training diverged in epoch {epoch}: the loss or the weights became NaN or infinite{cause}. "
        "The network keeps its last finite weights, but a new network is the better start."
    )
    found.history = history
    return found
