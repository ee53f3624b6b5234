"""Makes a user's loss independent of the targets' units, by dividing it by its steepness."""

import json

import numpy as np

from ..backends import Array, Backend
from ..data.inputs import InputArray, Rows
from ..data.statistics import merge_two
from ..distributed import Communicator
from ..formulas.fingerprints import current_digests
from ..formulas.objective import Examples, Objective
from ..formulas.tracing import call_on_matrices
from ..state import State
from .scaling import ROWS_TO_FIX_SCALE, summarisers


def with_loss_scale(
    objective: Objective,
    state: State,
    backend: Backend,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
    rescale: bool | None,
) -> tuple[Objective, State]:
    """Measure how steep a user's loss is in the user's units, on these rows and with no model.

    Training divides the loss by that, so rates and `l2` mean what they mean for the built-in losses, whatever
    the targets' units. The best outputs do not depend on it. `rescale` is None for a resumed fit.
    """
    known, scale, loss = state.summaries, state.scaling and state.scaling.targets, objective.loss
    if not (known and known.targets and scale):
        return objective, state
    name, mean = json.dumps([loss.name, current_digests(objective.architecture, loss)]), known.targets.mean

    def gradient(_: Backend, y: Array) -> Array:
        xp, y = backend.xp, backend.put(y, backend.widest_float)
        steepest, errors = xp.zeros_like(y), backend.put(mean, backend.widest_float) - y
        for share in (1, 2**-4, 2**-8):  # a bounded loss is flat until the output comes near its target
            found = xp.abs(xp.astype(call_on_matrices(xp, loss.gradient, y + share * errors, y), y.dtype))
            steepest = xp.where(xp.isfinite(found) & (found > steepest), found, steepest)
        return steepest

    summary = known.loss_gradients if known.loss == name else None
    if summary and not summary.nonzero.any():  # the targets were constant
        summary = None
    if summary is None or rescale or (rescale is not None and summary.rows.max() < ROWS_TO_FIX_SCALE):
        new = summarisers(examples, rows, comm)[1](gradient)
        summary = merge_two(summary, new) if summary else new
    sizes = np.hypot(summary.mean, summary.deviation) * scale.deviation
    size = float(np.hypot.reduce(sizes, axis=None)) / sizes.size**0.5
    state = state._replace(summaries=known._replace(loss=name, loss_gradients=summary))
    return objective._replace(loss_scale=size or 1.0), state
