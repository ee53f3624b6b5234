"""Learns a network's scaling from a fit's rows. A later change of it leaves the network's function alone."""

import functools
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..data import statistics
from ..data.checks import Examples
from ..data.dataset import Dataset, Rows
from ..data.inputs import InputArray
from ..data.preparation import row_weights
from ..data.statistics import FURTHEST_INPUT, Flags, Summary, input_scale, merge, merge_two, where
from ..distributed import Communicator
from ..formulas.activations import BuiltIn
from ..formulas.architecture import Architecture, Parameters
from ..formulas.fingerprints import calls_now
from ..formulas.losses import BuiltInLoss
from ..formulas.propagation import forward
from ..formulas.scaling import Scale, Scaling, between, fold, on_logits
from ..formulas.tracing import call_on_matrices
from ..state import State, Summaries
from .runners import loss_accumulator
from .steps import Model

_ROWS_TO_SETTLE = 100  # later fits add to the statistics of a column that has had fewer
_DRIFT = 0.1  # of its deviation: a column is scaled anew once its mean or deviation has moved so far
_OUTLIER_SHARE = 0.01  # of all rows so far: fewer, or a single one, do not stretch a stream's scale
_FEW_ROWS = 10  # fewer tell little of a column's spread
_UNTRAINED_STEPS, _STILL_RATE = 100, 1e-7

Summarise = Callable[..., Summary]  # takes `statistics.summarise`'s transform, if any


class Statistics:
    """Summaries of the rows that one fit trains on, over all ranks."""

    def __init__(self, examples: Examples, rows: Rows | None, team: Communicator) -> None:
        self.examples, self._rows, self._team = examples, rows, team

    def of_inputs(self, transform: Any = None) -> Summary:
        return self._summary(self.examples.x, None, transform)

    def of_targets(self, transform: Any = None) -> Summary:
        return self._summary(self.examples.y, self.examples.target_weights, transform)

    def robust_scale(self, source: InputArray) -> Scale:
        """The medians of the first block of rows, and deviations that its outliers have no part in."""
        low, middle, high = np.quantile(
            backends.to_host(next(source.blocks())[1]), [0.1, 0.5, 0.9], axis=0, keepdims=True
        ).astype(float)
        return self._team.all_gather("a robust scale", Scale(middle, high / 2 - low / 2))[0]

    def _summary(self, source: InputArray, entry_weights: InputArray | None, transform: Any) -> Summary:
        weights, rows = self.examples.weights, self._rows

        def weights_at(place: slice) -> Any:
            found = row_weights(weights, rows, place).mean(axis=1)
            return found[:, None] * (entry_weights.array[place, :] > 0) if entry_weights else found

        is_weighted = weights or entry_weights or rows is not None
        own = statistics.summarise(source, weights_at if is_weighted else None, transform)
        if not (total := merge(self._team.all_gather("statistics", own))):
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
        parameters = _with_fresh_start(architecture, backend, state.parameters)
        return state._replace(parameters=parameters, scaling=new, solver=None)
    change = Scaling(*map(between, on_logits(old, kind), on_logits(new, kind)))
    if change.targets and known.targets:  # an output that was constant has learned nothing but its mean
        unchanged = Scale(np.zeros_like(known.targets.mean), np.ones_like(known.targets.mean))
        change = change._replace(targets=where(known.targets.deviation == 0, unchanged, change.targets))
    before = trees.map_leaves(lambda array: backends.to_host(array).astype(float), state.parameters)
    after = _balanced(architecture, before, fold(before, change))
    parameters = trees.map_leaves(lambda array: backend.put(array, architecture.dtype), after)
    return state._replace(parameters=parameters, scaling=new)


def _with_first_scaling(
    state: State, architecture: Architecture, backend: Backend, data: Statistics, is_stream: bool
) -> State:
    """The weights are a start in scaled units, so here they stay as they are."""
    kind, parameters = architecture.output.kind, state.parameters

    def summary(summarise: Summarise, source: InputArray) -> Summary:
        found = summarise()
        if is_stream and found.rows.min() >= _FEW_ROWS:  # a wild value would set the scale of all to come
            scale = data.robust_scale(source)
            return _without_outliers(found, scale, summarise, scale.deviation > 0, found.rows)
        return found

    inputs = summary(data.of_inputs, data.examples.x)
    targets = summary(data.of_targets, data.examples.y) if kind in ("identity", "exp") else None
    if targets and not targets.deviation.all():  # a constant target's output starts exactly right
        varies = backend.put(targets.deviation > 0, architecture.dtype)
        parameters = {name: (*arrays[:-1], arrays[-1] * varies) for name, arrays in parameters.items()}
    scaling = Scaling(input_scale(inputs), targets and statistics.target_scale(targets, kind))
    return state._replace(parameters=parameters, scaling=scaling, summaries=Summaries(inputs, targets))


def _with_fresh_start(architecture: Architecture, backend: Backend, parameters: Parameters) -> Parameters:
    """For a network that has seen no input vary, and so has learned nothing but a mean.

    It still gives the mean, now by its last biases alone, so its hidden layers can keep their random weights.
    With zeros there, half its units would never learn.
    """
    zeros = backend.put(np.zeros((1, architecture.sizes[0]), architecture.dtype))
    logits = forward(backend.xp, architecture, parameters, zeros)[-1].z
    *hidden, last = parameters["weights"]
    return {"weights": (*hidden, 0 * last), "biases": (*parameters["biases"][:-1], logits)}


def _balanced(architecture: Architecture, before: Parameters, after: Parameters) -> Parameters:
    """The same function, with the weights' growth spread evenly over the layers, where f(c z) = c f(z).

    If inputs and targets both widen a thousandfold, no weights are then left too large or too small to train.
    """
    if not all(isinstance(f, BuiltIn) and f.name in ("relu", "leaky_relu") for f in architecture.activations):
        return after
    sizes = np.array(
        [[np.linalg.norm(w, axis=(-2, -1), keepdims=True) for w in p["weights"]] for p in (before, after)]
    )
    growth = np.log(np.where(sizes.all(axis=0), sizes[1] / sizes[0], 1))
    factors = np.exp(growth.mean(axis=0) - growth)
    return {
        "weights": tuple(map(np.multiply, after["weights"], factors)),
        "biases": tuple(map(np.multiply, after["biases"], factors.cumprod(axis=0))),
    }


def better_start(model: Model, data: Dataset, solver: Any, before: State, after: State) -> State:
    """Where a fit starts after a change of scaling: a network that is all but untrained has a choice.

    Its function is still mostly the random start, which was drawn for a narrower range and can be wild in
    the new one. Its old weights, read in the new units, are then the better start. A fit at a rate of
    about 0 is to change nothing, and so has no such choice.
    """
    if not before.summaries or after.parameters is before.parameters or after.solver is not before.solver:
        return after
    is_untrained = before.steps <= _UNTRAINED_STEPS or before.summaries.inputs.rows.max() < _FEW_ROWS
    rates = [getattr(rate, "rate", rate) for rate in trees.leaves(getattr(solver, "rate", 1.0))]
    if not is_untrained or all(not callable(rate) and rate < _STILL_RATE for rate in rates):
        return after
    accumulator = loss_accumulator(model, data, after.parameters, False)
    kept, old = (accumulator.on_host(each.parameters, data.blocks()).sum() for each in (after, before))
    if data.whole.team.all_gather("the start", kept <= old)[0]:
        return after
    return after._replace(parameters=before.parameters)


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
    if was_constant.any():  # the same number, held once in float32 and once in float64, has not varied
        is_open &= ~(was_constant & is_constant(new) & _are_one_float32(known.mean, new.mean))
    watched = is_open & ~was_constant & (known.rows >= _FEW_ROWS)
    new = _without_outliers(new, scale, summarise, watched, known.rows + new.rows)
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
    new: Summary, scale: Scale, summarise: Summarise, watched: Flags, all_rows: Any
) -> Summary:
    """`new`, with a few wild values pulled in. One 9999 would squeeze all other rows into a point."""
    reach = np.where(watched, FURTHEST_INPUT * scale.deviation, np.inf)
    low, high = scale.mean - reach, scale.mean + reach
    if ((new.low >= low) & (new.high <= high)).all():
        return new

    def clipped(site: Backend, block: Array) -> Array:
        wide = site.xp.astype(block, site.xp.float64)
        return site.xp.minimum(site.xp.maximum(wide, site.put(low)), site.put(high))

    def is_outside(site: Backend, block: Array) -> Array:
        return site.xp.astype(clipped(site, block) != site.xp.astype(block, site.xp.float64), block.dtype)

    is_rare = summarise(is_outside).mean * new.rows < np.maximum(1.5, _OUTLIER_SHARE * all_rows)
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
        steepest, errors = xp.zeros_like(y), backend.put(mean, backend.widest_float) - y
        for share in (1, 2**-4, 2**-8):  # a bounded loss is flat until the output comes near its target
            found = xp.abs(xp.astype(call_on_matrices(xp, loss.gradient, y + share * errors, y), y.dtype))
            steepest = xp.where(xp.isfinite(found) & (found > steepest), found, steepest)
        return steepest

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
