"""Makes a user's loss independent of the targets' units, by dividing it by the size of its gradient."""

import json

import numpy as np

from ..backends import Array, Backend
from ..custom.fingerprints import saved_digests
from ..data.inputs import InputArray, Rows
from ..data.statistics import merge_two
from ..distributed import Communicator
from ..formulas.losses import loss_gradient
from ..formulas.objective import Examples, Objective
from ..state import State
from .scaling import ROWS_TO_FIX_SCALE, summarisers


def is_measured(state: State, rescale: bool) -> bool:
    """Whether `with_loss_scale`, which has led to this state, would give the same for any further rows."""
    if not (state.summaries and (summary := state.summaries.loss_gradients)):
        return True
    return not rescale and bool(summary.nonzero.any()) and bool(summary.rows.max() >= ROWS_TO_FIX_SCALE)


def with_loss_scale(
    objective: Objective,
    state: State,
    backend: Backend,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
    rescale: bool | None,
) -> tuple[Objective, State]:
    """Measure how steep a user's loss is in the user's units, on these rows and for constant outputs.

    Training divides the loss by that, so rates and `l2` mean what they mean for the built-in losses, whatever
    the targets' units. The best outputs do not depend on it. `rescale` is None for a resumed fit.
    """
    known, scale, loss = state.summaries, state.scaling and state.scaling.targets, objective.loss
    if not (known and scale):
        return objective, state
    name = json.dumps([loss.name, saved_digests(objective.architecture, loss)])
    centre = scale.deviation if objective.architecture.output.kind == "exp" else scale.mean

    def gradient(_: Backend, y: Array) -> Array:
        xp, y = backend.xp, backend.put(y, backend.widest_float)
        a = backend.put(known.targets.mean if known.targets else centre, backend.widest_float)
        a = xp.broadcast_to(a, (y.shape[0], a.shape[1]))
        steepest = xp.zeros_like(a)
        # A bounded loss is flat until an output comes near its target.
        for outputs in [y + share * (a - y) for share in (1, 2**-4, 2**-8)] if known.targets else [a]:
            found = xp.abs(loss_gradient(xp, loss, outputs, y))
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
