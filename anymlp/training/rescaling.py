"""Updates a network's scaling in a later fit. There are three rules.

1. A column is open while it has been constant or has had fewer than 100 rows, and always under `rescale`.
   The new rows are added to an open column's statistics, with rare outliers clipped.
2. An open column gets a new scale when it first varies, or when its mean or deviation has drifted.
3. The change is folded into the weights, so that the network computes the same function. But a network that
   is still untrained keeps its scaled weights instead, if they give the lower loss.
   A frozen layer can take no change, so its side keeps its statistics and its scale. So does a grid.
"""

import functools
import math
from collections.abc import Callable, Iterable, Set
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..data import statistics
from ..data.dataset import Dataset
from ..data.inputs import Rows
from ..data.statistics import Flags, Summary, merge_two, where
from ..formulas.activations import is_rectifier
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.objective import Objective
from ..formulas.propagation import forward
from ..formulas.scaling import Scale, Scaling, between, fold, on_logits
from ..state import Model, State, Summaries
from .accumulation import total_loss
from .scaling import (
    FEW_ROWS,
    ROWS_TO_FIX_SCALE,
    Summarise,
    TrainingRows,
    clip_rare_outliers,
    input_scale_for,
    summarisers,
)

_DRIFT = 0.1  # of its deviation: a column gets a new scale once its mean or deviation has moved this far
_UNTRAINED_STEPS = 100  # after at most this many, a network is still mostly its random start
_FROZEN_RATE = 1e-7  # a fit at a lower learning rate is meant to change nothing
_MAX_WAITING_ELEMENTS, _MAX_COMPARED_ELEMENTS = 2**15, 2**20


def with_updated_scaling(
    state: State, model: Model, training: TrainingRows, rescale: bool, frozen: Set[str]
) -> State:
    """Apply the rules to these rows. If the scaling stays, the result has the same `Scaling` object."""
    known, old = state.summaries, state.scaling
    if not (known and old and old.inputs):  # it has no scaling, or one that the user has given
        return state
    if known.targets and training.examples.y.width != model.architecture.outputs:  # they estimate no targets
        known = known.up_to_date()._replace(targets=None, open_columns=None)
        state = state._replace(summaries=known)
    keeps_inputs, keeps_targets = _frozen_sides(model.architecture, old.inputs, frozen)
    if rescale:
        skipped = None if keeps_inputs or keeps_targets else _defer_batch(known, training)
    else:
        skipped = _skip_if_settled(known, training)
    if skipped:
        return state if skipped is known else state._replace(summaries=skipped)

    known, kind = known.up_to_date(), model.architecture.output.kind
    of_inputs, of_targets = summarisers(*training)
    inputs, new_inputs, targets, new_targets = known.inputs, old.inputs, known.targets, old.targets
    if not keeps_inputs:
        make_scale = functools.partial(input_scale_for, model.architecture)
        inputs, new_inputs = _update_columns(
            inputs, new_inputs, of_inputs, statistics.is_constant, make_scale, rescale
        )
    if targets and new_targets and not keeps_targets:
        make_scale = functools.partial(statistics.target_scale, kind=kind)
        targets, new_targets = _update_columns(
            targets, new_targets, of_targets, _is_constant_target, make_scale, rescale
        )
    summaries = known._replace(inputs=inputs, targets=targets, open_columns=None)
    if not rescale and inputs is known.inputs and targets is known.targets:
        summaries = summaries._replace(open_columns=_list_open_columns(summaries))
    if new_inputs is not old.inputs or new_targets is not old.targets:
        state = _with_new_scaling(state, model, known, old, Scaling(new_inputs, new_targets), frozen)
    return state._replace(summaries=summaries)


def is_settled(state: State) -> bool:
    """Whether no rows can change the scaling or its statistics, unless a fit asks to rescale."""
    if not (state.summaries and state.scaling and state.scaling.inputs):
        return True
    columns = state.summaries.open_columns or _list_open_columns(state.summaries)
    return columns is not None and not any(map(len, columns))


def _frozen_sides(architecture: Architecture, inputs: Scale, frozen: Set[str]) -> tuple[bool, bool]:
    """Whether a new scale of the inputs, and one of the targets, would change a frozen parameter or a box."""
    if not frozen:
        return bool(architecture.grid), False
    first, last = (
        not frozen.isdisjoint(end or ()) for end in (architecture.input_map, architecture.output_map)
    )
    return bool(architecture.grid) or first or (
        last and bool(np.isinf(inputs.deviation).all())
    ), last  # see `_restart_from_mean`


def _update_columns(
    known: Summary,
    scale: Scale,
    summarise: Summarise,
    is_constant: Callable[[Summary], Flags],
    make_scale: Callable[[Summary], Scale],
    rescale: bool,
) -> tuple[Summary, Scale]:
    """Apply rules 1 and 2 to the inputs or to the targets. Returns their new summary and scale."""
    was_constant = is_constant(known)
    is_open = was_constant | (known.rows < ROWS_TO_FIX_SCALE) | rescale
    if not is_open.any():
        return known, scale
    new = summarise()
    if was_constant.any():  # the same number, held once in float32 and once in float64, has not varied
        is_open &= ~(was_constant & is_constant(new) & _are_equal_in_float32(known.mean, new.mean))
    has_spread = is_open & ~was_constant & (known.rows >= FEW_ROWS)
    new = clip_rare_outliers(new, scale, summarise, has_spread, known.rows + new.rows)
    # Count the rows in which a column was constant as one row, so that they do not shrink its deviation.
    one_row = known._replace(weight=known.weight / np.maximum(known.rows, 1), rows=np.minimum(known.rows, 1))
    summary = where(is_open, merge_two(where(was_constant, one_row, known), new), known)
    wanted = make_scale(summary)
    gap = np.maximum(abs(wanted.mean - scale.mean), abs(wanted.deviation - scale.deviation))
    has_moved = is_open & ~is_constant(summary) & (was_constant | (gap > _DRIFT * scale.deviation))
    return summary, where(has_moved, wanted, scale)


def _is_constant_target(summary: Summary) -> Flags:
    return summary.deviation == 0


def _are_equal_in_float32(a: Any, b: Any) -> Flags:
    return (a.astype(np.float32) == b) | (a == b.astype(np.float32))


def _with_new_scaling(
    state: State, model: Model, known: Summaries, old: Scaling, new: Scaling, frozen: Set[str]
) -> State:
    """Apply rule 3: change the scaling, and the weights with it. `old` was made from `known`."""
    assert old.inputs
    assert new.inputs
    architecture, was_ignored = model.architecture, np.isinf(old.inputs.deviation)
    if was_ignored.all() and new.inputs is not old.inputs:
        parameters = _restart_from_mean(architecture, model.backend, state.parameters)
        return state._replace(parameters=parameters, scaling=new, solver=None)
    if not _is_untrained(state.steps, known):
        # Only an affine layer can absorb a change. A side without one rescales only its constant columns.
        if not architecture.input_map:
            first_varied = Scale(old.inputs.mean, new.inputs.deviation)
            new = new._replace(inputs=where(was_ignored, first_varied, old.inputs))
        if not architecture.output_map and known.targets:
            new = new._replace(targets=where(_is_constant_target(known.targets), new.targets, old.targets))
    kind, first = architecture.output.kind, architecture.input_map
    inputs, targets = map(between, on_logits(old, kind), on_logits(new, kind))
    if targets and known.targets:  # an output whose target was constant moves to the new mean
        unchanged = Scale(np.zeros_like(known.targets.mean), np.ones_like(known.targets.mean))
        targets = where(_is_constant_target(known.targets), unchanged, targets)
    if inputs and first and first.matrix not in architecture.trained:
        # Fourier frequencies are not trained, so those of a column that starts to vary must not become 0.
        inputs = Scale(inputs.mean, np.where(np.isinf(inputs.deviation), 1.0, inputs.deviation))
    folded = fold_change(state, model, Scaling(inputs, targets), balances=not frozen)
    kept = {name: state.parameters[name] for name in frozen}  # folding in no change would turn -0 into 0
    return folded._replace(parameters={**folded.parameters, **kept}, scaling=new)


def _restart_from_mean(architecture: Architecture, backend: Backend, parameters: Parameters) -> Parameters:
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


def fold_change(state: State, model: Model, change: Scaling, balances: bool) -> State:
    """Fold a change of scaling into the parameters and, if those are an average, into the solver's too."""
    architecture, backend = model.architecture, model.backend
    # Unless large offsets must cancel, the network's dtype will do, and spares wide networks some copies.
    dtype = architecture.dtype if all(map(_fits_float32, filter(None, change))) else "float64"
    change = trees.map_leaves(lambda row: row.astype(dtype), change)
    before = trees.map_leaves(backends.to_host, state.parameters)
    after = fold(architecture, before, change)
    factors = _balancing_factors(architecture, before, after) if balances else {}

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


def _fits_float32(change: Scale) -> bool:
    """Whether a change of scale is small enough to be folded in without float64."""
    ratios = np.where(np.isinf(change.deviation), 1.0, change.deviation)
    return bool(max(abs(change.mean).max(), ratios.max(), 1 / ratios.min()) < 100)


def _balancing_factors(architecture: Architecture, before: Parameters, after: Parameters) -> dict[str, Array]:
    """Return factors that keep the function, but spread the weights' growth evenly, where f(c z) = c f(z).

    If inputs and targets both widen a thousandfold, no weights are then left too large or too small to train.
    """
    if not (architecture.is_sizes_only and all(map(is_rectifier, architecture.activations))):
        return {}
    weights, biases = zip(*architecture.dense, strict=True)
    sizes = np.array(
        [[np.linalg.norm(p[w], axis=(-2, -1), keepdims=True) for w in weights] for p in (before, after)]
    )
    growth = np.log(np.where(sizes.all(axis=0), sizes[1] / sizes[0], 1))
    factors = np.exp(growth.mean(axis=0) - growth)
    return dict(zip((*weights, *biases), (*factors, *factors.cumprod(axis=0)), strict=True))


def _is_untrained(steps: int, summaries: Summaries) -> bool:
    return bool(steps <= _UNTRAINED_STEPS or summaries.inputs.rows.max() < FEW_ROWS)


def undo_fold_if_untrained(
    objective: Objective, data: Dataset, solver: Any, before: State, after: State
) -> State:
    """Give an untrained network its weights from before a change of scaling, if they have the lower loss.

    Its function is still mostly the random start, which was drawn for a narrower range and can be extreme in
    the new one. Its old weights, read in the new units, are then the better start.
    """
    was_restarted = before.solver and not after.solver
    if not before.summaries or after.parameters is before.parameters or was_restarted:
        return after
    rates = [getattr(rate, "rate", rate) for rate in trees.leaves(getattr(solver, "rate", 1.0))]
    is_frozen = all(not callable(rate) and rate < _FROZEN_RATE for rate in rates)
    if is_frozen or not _is_untrained(before.steps, before.summaries):
        return after
    folded, unfolded = (total_loss(objective, data, each.parameters) for each in (after, before))
    if data.comm.all_gather("the start", folded <= unfolded)[0]:
        return after
    return after._replace(parameters=before.parameters, solver=before.solver)


# A small batch's statistics take longer than its step. So each of these two shortcuts returns the summaries
# to go on with if it can do without statistics, and None otherwise.


def _skip_if_settled(known: Summaries, training: TrainingRows) -> Summaries | None:
    """Skip the statistics if the only open columns are constant ones, and still have their one value."""
    if known.open_columns is None:
        return None
    for columns, summary, source in zip(known.open_columns, known[:2], training.examples[:2], strict=False):
        if summary and len(columns):
            is_quick = (
                type(source.array) is np.ndarray and source.rows * len(columns) <= _MAX_COMPARED_ELEMENTS
            )
            if not (
                is_quick
                and training.comm.size == 1
                and (source.array[:, columns] == summary.low[:, columns]).all()
            ):
                return None
    return known


def _list_open_columns(known: Summaries) -> tuple[Rows, ...] | None:
    """List the open columns of the inputs and of any targets, or return None unless all are constant."""
    sides = [(known.inputs, statistics.is_constant(known.inputs))]
    sides += [(known.targets, _is_constant_target(known.targets))] if known.targets else []
    if all((is_constant | (summary.rows >= ROWS_TO_FIX_SCALE)).all() for summary, is_constant in sides):
        return tuple(np.flatnonzero(is_constant).astype(np.int32) for _, is_constant in sides)
    return None


def _defer_batch(known: Summaries, training: TrainingRows) -> Summaries | None:
    """Set a stream's small batch aside, to be summarised together with later ones.

    The rules are applied when a value lies outside the known range, or the row count has grown by about 6%.
    Neither depends on which rows still wait, so a stream that was saved goes on as an unsaved one does.
    """
    x, y, sample_weights, target_weights, *_ = training.examples
    if sample_weights or target_weights or training.rows is not None or training.comm.size > 1:
        return None
    seen = known.inputs.rows.item(known.inputs.rows.argmax()) + known.waiting_rows
    if seen < ROWS_TO_FIX_SCALE or int(16 * math.log(seen)) != int(16 * math.log(seen + x.rows)):
        return None
    batch = []
    for summary, source in ((known.inputs, x), (known.targets, y)):
        if summary:
            if not source.is_one_block:
                return None
            batch.append(values := source.array.astype(np.float64))
            if np.count_nonzero(values < summary.low) or np.count_nonzero(values > summary.high):
                return None
    known = known._replace(waiting=(*known.waiting, tuple(batch)), waiting_rows=known.waiting_rows + x.rows)
    return known.up_to_date() if known.waiting_rows * (x.width + y.width) > _MAX_WAITING_ELEMENTS else known
