"""Learns a network's scaling from a fit's rows. A later change of it leaves the network's function alone."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..data import statistics
from ..data.dataset import Rows
from ..data.examples import Examples
from ..data.preparation import row_weights
from ..data.source import Source
from ..data.statistics import FURTHEST_INPUT, Flags, Summary, input_scale, merge, merge_two, where
from ..formulas.architecture import Architecture, Parameters
from ..formulas.fingerprints import calls_now
from ..formulas.losses import BuiltInLoss
from ..formulas.propagation import forward
from ..formulas.scaling import Scale, Scaling, between, fold, on_logits
from ..formulas.tracing import call_on_matrices
from ..state import State, Summaries
from ..team import Team
from .steps import Model

_ROWS_TO_SETTLE = 100  # later fits add to the statistics of a column that has had fewer
_DRIFT = 0.1  # of its deviation: a column is scaled anew once its mean or deviation has moved so far
_OUTLIER_SHARE = 0.01  # of all rows so far: fewer do not stretch a scale that is in use
_TOO_FEW_ROWS, _FEW_ROWS = 4, 8  # to tell a deviation at all, and to tell it well

Summarise = Callable[..., Summary]  # takes `statistics.summarise`'s transform, if any


class Statistics:
    """Summaries of the rows that one fit trains on, over all ranks."""

    def __init__(self, examples: Examples, rows: Rows | None, team: Team) -> None:
        self._examples, self._rows, self._team = examples, rows, team

    def of_inputs(self, transform: Any = None) -> Summary:
        return self._summary(self._examples.x, None, transform)

    def of_targets(self, transform: Any = None) -> Summary:
        return self._summary(self._examples.y, self._examples.target_weights, transform)

    def _summary(self, source: Source, entry_weights: Source | None, transform: Any) -> Summary:
        weights, rows = self._examples.weights, self._rows

        def weights_at(place: slice) -> Any:
            found = row_weights(weights, rows, place).mean(axis=1)
            return found[:, None] * (entry_weights.array[place, :] > 0) if entry_weights else found

        is_weighted = weights or entry_weights or rows is not None
        own = statistics.summarise(source, weights_at if is_weighted else None, transform)
        if not (total := merge(self._team.share("statistics", own))):
            raise ValueError("sample_weight is 0 for every row to train on")
        return total


def with_scaling(
    state: State, architecture: Architecture, backend: Backend, data: Statistics, rescale: bool
) -> State:
    """The state after these rows have had their say in its scaling."""
    if state.scaling is None:
        return _with_first_scaling(state, architecture, backend, data, rescale)
    known, old, kind = state.summaries, state.scaling, architecture.output.kind
    if not (known and old.inputs):  # it does no scaling, or has none of its own making
        return state
    inputs, new_inputs = _updated(
        known.inputs, old.inputs, data.of_inputs, statistics.is_constant, input_scale, rescale
    )
    targets, new_targets = known.targets, old.targets
    if targets and new_targets:
        make_scale = functools.partial(statistics.target_scale, kind=kind)
        targets, new_targets = _updated(
            targets, new_targets, data.of_targets, lambda summary: summary.deviation == 0, make_scale, rescale
        )
    state = state._replace(summaries=known._replace(inputs=inputs, targets=targets))
    if new_inputs is old.inputs and new_targets is old.targets:
        return state
    new = Scaling(new_inputs, new_targets)
    if np.isinf(old.inputs.deviation).all() and new_inputs is not old.inputs:
        parameters = _with_fresh_start(architecture, backend, state.parameters, inputs.rows.max())
        return state._replace(parameters=parameters, scaling=new, solver=None)
    change = Scaling(*map(between, on_logits(old, kind), on_logits(new, kind)))
    wide = fold(
        trees.map_leaves(lambda array: backends.to_host(array).astype(float), state.parameters), change
    )
    parameters = trees.map_leaves(lambda array: backend.put(array, architecture.dtype), wide)
    return state._replace(parameters=parameters, scaling=new)


def _with_first_scaling(
    state: State, architecture: Architecture, backend: Backend, data: Statistics, is_stream: bool
) -> State:
    """The weights are a start in scaled units, so here they stay as they are."""
    kind, weights = architecture.output.kind, list(state.parameters["weights"])
    inputs, targets = data.of_inputs(), data.of_targets() if kind in ("identity", "exp") else None
    if targets and not targets.deviation.all():  # a constant target's output starts exactly right
        weights[-1] = weights[-1] * backend.put(targets.deviation > 0, architecture.dtype)
    if is_stream or inputs.rows.max() < _TOO_FEW_ROWS:
        weights[0] = weights[0] * _caution(inputs.rows.max())
    return state._replace(
        parameters=state.parameters | {"weights": tuple(weights)},
        scaling=Scaling(input_scale(inputs), targets and statistics.target_scale(targets, kind)),
        summaries=Summaries(inputs, targets),
    )


def _caution(rows: float) -> float:
    """A factor on the first weights. Two rows can show a twentieth of a column's true deviation."""
    return 0.05 ** (1 / (float(rows) - 1)) if 1 < rows < _FEW_ROWS else 1.0


def _with_fresh_start(
    architecture: Architecture, backend: Backend, parameters: Parameters, rows: float
) -> Parameters:
    """For a network that has seen no input vary, and so has learned nothing but a mean.

    It still gives the mean, now by its last biases alone, so its hidden layers can keep their random weights.
    With zeros there, half its units would never learn.
    """
    zeros = backend.put(np.zeros((1, architecture.sizes[0]), architecture.dtype))
    logits = forward(backend.xp, architecture, parameters, zeros)[-1].z
    weights = [parameters["weights"][0] * _caution(rows), *parameters["weights"][1:]]
    return {"weights": (*weights[:-1], 0 * weights[-1]), "biases": (*parameters["biases"][:-1], logits)}


def _updated(
    known: Summary,
    scale: Scale,
    summarise: Summarise,
    is_constant: Callable[[Summary], Flags],
    make_scale: Callable[[Summary], Scale],
    rescale: bool,
) -> tuple[Summary, Scale]:
    """The summary and the scale of the inputs or the targets, after a later fit's rows."""
    was_constant = is_constant(known)
    is_open = was_constant | (known.rows < _ROWS_TO_SETTLE) | rescale
    if not is_open.any():
        return known, scale
    new = summarise()
    # The same number, held once in float32 and once in float64, has not varied.
    is_open &= ~(was_constant & is_constant(new) & _are_one_float32(known.mean, new.mean))
    new = _without_outliers(known, new, scale, summarise, is_open & ~was_constant)
    # All that a column's constant past tells of its spread is one row's worth.
    one_row = known._replace(weight=known.weight / np.maximum(known.rows, 1), rows=np.minimum(known.rows, 1))
    summary = where(is_open, merge_two(where(was_constant, one_row, known), new), known)
    wanted = make_scale(summary)
    gap = np.maximum(abs(wanted.mean - scale.mean), abs(wanted.deviation - scale.deviation))
    has_moved = is_open & ~is_constant(summary) & (was_constant | (gap > _DRIFT * scale.deviation))
    return summary, where(has_moved, wanted, scale) if has_moved.any() else scale


def _are_one_float32(a: Any, b: Any) -> Flags:
    return (a.astype(np.float32) == b) | (a == b.astype(np.float32))


def _without_outliers(
    known: Summary, new: Summary, scale: Scale, summarise: Summarise, watched: Flags
) -> Summary:
    """`new`, with a few wild values pulled in. One 9999 would squeeze all other rows into a point."""
    reach = np.where(watched, FURTHEST_INPUT * scale.deviation, np.inf)
    low, high = np.minimum(scale.mean - reach, known.low), np.maximum(scale.mean + reach, known.high)
    if ((new.low >= low) & (new.high <= high)).all():
        return new

    def clipped(site: Backend, block: Array) -> Array:
        wide = site.xp.astype(block, site.xp.float64)
        return site.xp.minimum(site.xp.maximum(wide, site.put(low)), site.put(high))

    def is_outside(site: Backend, block: Array) -> Array:
        return site.xp.astype(clipped(site, block) != site.xp.astype(block, site.xp.float64), block.dtype)

    is_rare = summarise(is_outside).mean * new.rows < _OUTLIER_SHARE * (known.rows + new.rows)
    return where(is_rare, summarise(clipped), new)


def with_loss_scale(
    model: Model, state: State, backend: Backend, data: Statistics, rescale: bool | None
) -> tuple[Model, State]:
    """Measure how steep a user's loss is in the user's units, on these rows and with no model.

    Training divides the loss by that, so rates and `l2` mean what they mean for the built-in losses, whatever
    the targets' units. The best outputs do not depend on it.
    """
    known, scale, loss = state.summaries, state.scaling and state.scaling.targets, model.loss
    if isinstance(loss, BuiltInLoss) or not (known and known.targets and scale):
        return model, state
    name, mean = json.dumps([loss.name, calls_now(model.architecture, loss)]), known.targets.mean

    def gradient(site: Backend, y: Array) -> Array:
        xp, y = backend.xp, backend.put(y, backend.widest_float)
        a = xp.broadcast_to(backend.put(mean, backend.widest_float), y.shape)
        found = xp.astype(xp.broadcast_to(call_on_matrices(xp, loss.gradient, a, y), y.shape), y.dtype)
        return xp.where(xp.isfinite(found), found, 0.0)

    summary = known.loss_gradients if known.loss == name else None
    if summary and not summary.nonzero.any():  # the targets were constant
        summary = None
    if summary is None or rescale or (rescale is not None and summary.rows.max() < _ROWS_TO_SETTLE):
        new = data.of_targets(gradient)
        summary = merge_two(summary, new) if summary else new
    sizes = np.hypot(summary.mean, summary.deviation) * scale.deviation
    size = float(np.hypot.reduce(sizes, axis=None)) / sizes.size**0.5
    state = state._replace(summaries=known._replace(loss=name, loss_gradients=summary))
    return model._replace(loss_scale=size or 1.0), state
