"""What happens when training diverges: members are rolled back or left out, and a fit ends with an error."""

import numpy as np
from numpy.typing import NDArray

from .. import backends, trees
from ..backends import Backend, nan_unless_finite
from ..data.dataset import Dataset
from ..data.statistics import Flags
from ..formulas.layers import Parameters
from ..formulas.losses import BuiltInLoss
from ..formulas.objective import Objective, gather
from ..state import State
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
    """Mark the members that are still finite, but far worse than both no model at all and the best member."""
    xp, blocks = data.backend.xp, data.blocks()
    tables, order = next(blocks)
    sample = gather(xp, tables, order[:: max(1, order.shape[0] // _SAMPLE_ROWS)])

    def losses(parameters: Parameters) -> NDArray[np.float64]:
        return backends.to_host(objective.value(xp, parameters, sample, data.units))

    found, baseline = losses(state.parameters), losses(trees.map_leaves(xp.zeros_like, state.parameters))
    blocks.close()
    baseline = np.where(np.isnan(baseline), -0.0, baseline)  # a user's layer may not bear zeros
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
    if scaling and scaling.targets and not isinstance(objective.loss, BuiltInLoss):
        cause += f", or see that your loss does not overflow {objective.architecture.dtype} in your units"
    found = DivergenceError(
        f"training diverged in epoch {epoch}: the loss or the weights became NaN or infinite{cause}. "
        "The network keeps its last finite weights, but a new network is the better start."
    )
    found.history = history
    return found
