"""Learns a network's scaling from a fit's rows. A later change of it leaves the network's function alone."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..data import statistics
from ..data.dataset import Dataset
from ..data.inputs import InputArray, Rows, row_weights
from ..data.statistics import FURTHEST_INPUT, Flags, Summary, input_scale, merge, merge_two, where
from ..distributed import Communicator
from ..formulas.activations import is_rectifier
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.objective import Examples, Objective
from ..formulas.propagation import forward
from ..formulas.scaling import Scale, Scaling, between, fold, on_logits
from ..state import Model, State, Summaries
from .divergence import total_loss

ROWS_TO_FIX_SCALE = 100  # later fits add to the statistics of a column that has had fewer
_DRIFT = 0.1  # of its deviation: a column is scaled anew once its mean or deviation has moved so far
_OUTLIER_SHARE = 0.01  # of all rows so far: fewer, or a single one, do not stretch a stream's scale
_MAX_WAITING_ELEMENTS = 2**15
_FEW_ROWS = 10  # fewer tell little of a column's spread
_UNTRAINED_STEPS, _STILL_RATE = 100, 1e-7

Summarise = Callable[..., Summary]  # takes `statistics.summarise`'s transform, if any


def summarisers(
    examples: Examples[InputArray], rows: Rows | None, comm: Communicator
) -> tuple[Summarise, Summarise]:
    """Make the functions that summarise the inputs and the targets of these rows, over all ranks."""
    weights = examples.sample_weights

    def summarise(source: InputArray, entry_weights: InputArray | None, transform: Any = None) -> Summary:
        def weights_at(span: slice) -> Any:
            found = row_weights(weights, rows, span).mean(axis=1)
            return found[:, None] * (entry_weights.array[span, :] > 0) if entry_weights else found

        weighting = weights_at if weights or entry_weights or rows is not None else None
        if source is examples.x and source.entries:
            own = statistics.summarise_entries(source.entries, weighting, transform)
        else:
            own = statistics.summarise(source, weighting, transform)
        if not (total := merge(comm.all_gather("statistics", own)) if comm.size > 1 else own):
            raise ValueError("sample_weight is 0 for every row to train on")
        return total

    return functools.partial(summarise, examples.x, None), functools.partial(
        summarise, examples.y, examples.target_weights
    )


def with_scaling(
    state: State,
    model: Model,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
    rescale: bool,
) -> State:
    """Return the state with its scaling learned from these rows, or brought up to date with them."""
    if state.scaling is None:
        return _with_first_scaling(state, model, examples, rows, comm, rescale)
    architecture, known, old = model.architecture, state.summaries, state.scaling
    if not (known and old.inputs):  # it does no scaling, or has none of its own making
        return state
    if known.constant_columns and not rescale and _are_still_constant(known, examples, comm):
        return state
    if rescale and rows is None and comm.size == 1 and (later := _deferred(known, examples)):
        return state._replace(summaries=later)
    known = known.up_to_date()
    of_inputs, of_targets = summarisers(examples, rows, comm)
    inputs, new_inputs = _updated(
        known.inputs, old.inputs, of_inputs, statistics.is_constant, input_scale, rescale
    )
    targets, new_targets, kind = known.targets, old.targets, architecture.output.kind
    if targets and new_targets:
        make_scale = functools.partial(statistics.target_scale, kind=kind)
        targets, new_targets = _updated(
            targets, new_targets, of_targets, _is_constant_target, make_scale, rescale
        )
    if inputs is not known.inputs or targets is not known.targets:
        state = state._replace(
            summaries=known._replace(inputs=inputs, targets=targets, constant_columns=None)
        )
    elif not rescale:
        state = state._replace(summaries=known._replace(constant_columns=_constant_columns(known)))
    if new_inputs is old.inputs and new_targets is old.targets:
        return state
    if np.isinf(old.inputs.deviation).all() and new_inputs is not old.inputs:
        parameters = _with_fresh_start(architecture, model.backend, state.parameters)
        return state._replace(parameters=parameters, scaling=Scaling(new_inputs, new_targets), solver=None)
    if not _is_untrained(state.steps, known):
        # A side that no layer can absorb a change on keeps its scale, but for columns that were constant.
        if not architecture.input_map:
            first_varied = Scale(old.inputs.mean, new_inputs.deviation)
            new_inputs = where(np.isinf(old.inputs.deviation), first_varied, old.inputs)
        if not architecture.output_map and known.targets:
            new_targets = where(known.targets.deviation == 0, new_targets, old.targets)
    new = Scaling(new_inputs, new_targets)
    change = Scaling(*map(between, on_logits(old, kind), on_logits(new, kind)))
    if change.targets and known.targets:  # an output that was constant has learned nothing but its mean
        unchanged = Scale(np.zeros_like(known.targets.mean), np.ones_like(known.targets.mean))
        change = change._replace(targets=where(known.targets.deviation == 0, unchanged, change.targets))
    if change.inputs and architecture.input_map and architecture.input_map.matrix not in architecture.trained:
        # The frequencies of a column that starts to vary must stay: from 0 they would never be learned.
        mean, ratio = change.inputs
        change = change._replace(inputs=Scale(mean, np.where(np.isinf(ratio), 1.0, ratio)))
    return _with_same_function(state, model, change)._replace(scaling=new)


def _deferred(known: Summaries, examples: Examples[InputArray]) -> Summaries | None:
    """Set a stream's batch aside, if it is small and ordinary: its statistics take longer than its step.

    The scale gets a look whenever a column leaves its range, and whenever the rows have grown by a sixteenth.
    Neither depends on which rows still wait, so a saved stream goes on as the unsaved one does.
    """
    x, y, sample_weights, target_weights, *_ = examples
    seen = known.inputs.rows.item(known.inputs.rows.argmax()) + known.waiting_rows
    if seen < ROWS_TO_FIX_SCALE or sample_weights or target_weights:
        return None
    if int(16 * math.log(seen)) != int(16 * math.log(seen + x.rows)):
        return None
    batch = []
    for summary, source in ((known.inputs, x), (known.targets, y)):
        if summary:
            if not source.is_one_block:
                return None
            batch.append(values := source.array.astype(np.float64))
            if np.count_nonzero((values < summary.low) | (values > summary.high)):
                return None
    known = known._replace(waiting=(*known.waiting, tuple(batch)), waiting_rows=known.waiting_rows + x.rows)
    return known.up_to_date() if known.waiting_rows * (x.width + y.width) > _MAX_WAITING_ELEMENTS else known


def _is_constant_target(summary: Summary) -> Flags:
    return summary.deviation == 0


def _constant_columns(known: Summaries) -> tuple[Rows, ...] | None:
    """List each side's constant columns, if all its other columns have had enough rows to fix their scale."""
    sides = [(known.inputs, statistics.is_constant(known.inputs))]
    sides += [(known.targets, _is_constant_target(known.targets))] if known.targets else []
    if all((is_constant | (summary.rows >= ROWS_TO_FIX_SCALE)).all() for summary, is_constant in sides):
        return tuple(np.flatnonzero(is_constant).astype(np.int32) for _, is_constant in sides)
    return None


def _are_still_constant(known: Summaries, examples: Examples[InputArray], comm: Communicator) -> bool:
    """Whether it is plain, without any statistics, that these rows cannot change the scaling."""
    for columns, summary, source in zip(known.constant_columns or (), known[:2], examples[:2], strict=False):
        if summary and len(columns):
            is_at_hand = comm.size == 1 and source.is_one_block
            if not (is_at_hand and (source.array[:, columns] == summary.low[:, columns]).all()):
                return False
    return True


def _with_first_scaling(
    state: State,
    model: Model,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
    is_stream: bool,
) -> State:
    """Learn a network's first scaling. Its initial weights are in scaled units, so nothing is folded in."""
    architecture, kind, parameters = model.architecture, model.architecture.output.kind, state.parameters

    def summary(summarise: Summarise, source: InputArray) -> Summary:
        found = summarise()
        if is_stream and found.rows.min() >= _FEW_ROWS:  # a wild value would set the scale of all to come
            scale = comm.broadcast("a robust scale", lambda: _robust_scale(source))
            return _without_outliers(found, scale, summarise, scale.deviation > 0, found.rows)
        return found

    of_inputs, of_targets = summarisers(examples, rows, comm)
    inputs = summary(of_inputs, examples.x)
    targets = summary(of_targets, examples.y) if kind in ("identity", "exp") else None
    if targets and not targets.deviation.all():  # a constant target's output starts exactly right
        varies = model.backend.put(targets.deviation > 0, architecture.dtype)
        parameters = {
            **parameters,
            **{name: parameters[name] * varies for name in architecture.output_map or ()},
        }
    scaling = Scaling(input_scale(inputs), targets and statistics.target_scale(targets, kind))
    return state._replace(parameters=parameters, scaling=scaling, summaries=Summaries(inputs, targets))


def _robust_scale(source: InputArray) -> Scale:
    """Return the medians of the first block of rows, and deviations that its outliers have no part in."""
    block = backends.to_host(next(source.blocks())[1])
    low, middle, high = np.quantile(block, [0.1, 0.5, 0.9], axis=0, keepdims=True).astype(float)
    return Scale(middle, high / 2 - low / 2)


def _with_fresh_start(architecture: Architecture, backend: Backend, parameters: Parameters) -> Parameters:
    """Restart a network that has seen no input vary, and so has learned nothing but a mean.

    It still gives the mean, now by its last biases alone, so its hidden layers can keep their random weights.
    With zeros there, half its units would never learn.
    """
    if not architecture.output_map:
        return parameters
    zeros = backend.put(np.zeros((1, architecture.inputs), architecture.dtype))
    weights, biases = architecture.output_map
    return {
        **parameters,
        weights: 0 * parameters[weights],
        biases: forward(backend.xp, architecture, parameters, zeros)[-1],
    }


def _with_same_function(state: State, model: Model, change: Scaling) -> State:
    """Fold a change of scaling into the parameters and, if those are an average, into the solver's too."""
    architecture, backend = model.architecture, model.backend
    # Unless large offsets must cancel, the network's dtype will do, and spares wide networks some copies.
    dtype = architecture.dtype if all(map(_is_mild, filter(None, change))) else "float64"
    change = trees.map_leaves(lambda row: row.astype(dtype), change)
    before = trees.map_leaves(backends.to_host, state.parameters)
    after = fold(architecture, before, change)
    factors = _balancing_factors(architecture, before, after)

    def balanced(folded: Parameters, names: Iterable[str]) -> Parameters:
        arrays = {
            name: folded[name] * factors[name].astype(dtype) if factors else folded[name] for name in names
        }
        return {name: backend.put(array, architecture.dtype) for name, array in arrays.items()}

    solver = state.solver
    if solver and solver.iterates:
        iterates = fold(
            architecture, {**before, **trees.map_leaves(backends.to_host, solver.iterates)}, change
        )
        solver = solver._replace(iterates=balanced(iterates, solver.iterates))
    return state._replace(parameters=balanced(after, after), solver=solver)


def _is_mild(change: Scale) -> bool:
    ratios = np.where(np.isinf(change.deviation), 1.0, change.deviation)
    return bool(max(abs(change.mean).max(), ratios.max(), 1 / ratios.min()) < 100)


def _balancing_factors(architecture: Architecture, before: Parameters, after: Parameters) -> dict[str, Array]:
    """Return factors that keep the function, but spread the weights' growth evenly, where f(c z) = c f(z).

    If inputs and targets both widen a thousandfold, no weights are then left too large or too small to train.
    """
    if not (architecture.is_plain and all(map(is_rectifier, architecture.activations))):
        return {}
    weights, biases = zip(*architecture.dense, strict=True)
    sizes = np.array(
        [[np.linalg.norm(p[w], axis=(-2, -1), keepdims=True) for w in weights] for p in (before, after)]
    )
    growth = np.log(np.where(sizes.all(axis=0), sizes[1] / sizes[0], 1))
    factors = np.exp(growth.mean(axis=0) - growth)
    return dict(zip((*weights, *biases), (*factors, *factors.cumprod(axis=0)), strict=True))


def _is_untrained(steps: int, summaries: Summaries) -> bool:
    return bool(steps <= _UNTRAINED_STEPS or summaries.inputs.rows.max() < _FEW_ROWS)


def better_start(objective: Objective, data: Dataset, solver: Any, before: State, after: State) -> State:
    """Choose where a fit starts after a change of scaling, if the network is all but untrained.

    Its function is still mostly the random start, which was drawn for a narrower range and can be wild in
    the new one. Its old weights, read in the new units, are then the better start. A fit at a rate of
    about 0 is to change nothing, and so has no such choice.
    """
    if not before.summaries or after.parameters is before.parameters or (before.solver and not after.solver):
        return after
    rates = [getattr(rate, "rate", rate) for rate in trees.leaves(getattr(solver, "rate", 1.0))]
    is_still = all(not callable(rate) and rate < _STILL_RATE for rate in rates)
    if is_still or not _is_untrained(before.steps, before.summaries):
        return after
    kept, old = (total_loss(objective, data, each).sum() for each in (after, before))
    if data.comm.all_gather("the start", kept <= old)[0]:
        return after
    return after._replace(parameters=before.parameters, solver=before.solver)


def _updated(
    known: Summary,
    scale: Scale,
    summarise: Summarise,
    is_constant: Callable[[Summary], Flags],
    make_scale: Callable[[Summary], Scale],
    rescale: bool,
) -> tuple[Summary, Scale]:
    """Return the summary and the scale of the inputs or the targets, after a later fit's rows."""
    was_constant = is_constant(known)
    is_open = was_constant | (known.rows < ROWS_TO_FIX_SCALE) | rescale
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
    """Return `new` with a few wild values pulled in. One 9999 would squeeze all other rows into a point."""
    reach = np.where(watched, FURTHEST_INPUT * scale.deviation, np.inf)
    low, high = scale.mean - reach, scale.mean + reach
    if ((new.low >= low) & (new.high <= high)).all():
        return new

    def clipped(backend: Backend, block: Array, columns: Any = slice(None)) -> Array:
        xp, (lowest, highest) = backend.xp, (backend.put(end[:, columns]) for end in (low, high))
        return xp.minimum(xp.maximum(xp.astype(block, xp.float64), lowest), highest)

    def is_outside(backend: Backend, block: Array, columns: Any = slice(None)) -> Array:
        xp = backend.xp
        return xp.astype(clipped(backend, block, columns) != xp.astype(block, xp.float64), block.dtype)

    is_rare = summarise(is_outside).mean * new.rows < np.maximum(1.5, _OUTLIER_SHARE * all_rows)
    return where(is_rare, summarise(clipped), new)
