"""Learns a network's scaling in its first fit, and weighs any gradients against the values in those units."""

import functools
from collections.abc import Callable, Set
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..backends import Array, Backend
from ..data import statistics
from ..data.derivatives import GradientScaler
from ..data.inputs import InputArray, Rows, row_weights
from ..data.randomness import Stream, random_stream, sample_rows
from ..data.statistics import FURTHEST_INPUT, Flags, Floats, Summary, input_scale, merge, where
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scale, Scaling, box_scale
from ..state import Model, State, Summaries
from .output_scale import SampledLoss, output_scale

ROWS_TO_FIX_SCALE = 100  # later fits add to the statistics of a column that has had fewer
FEW_ROWS = 10  # fewer tell little of a column's spread
_SAMPLE_ROWS = 1024  # on which a loss is asked for the units of its outputs
_OUTLIER_SHARE = 0.01  # of all rows so far: fewer outliers, or a single one, are clipped
_LARGEST_STEEPNESS = 1e3  # in deviations of the values

Summarise = Callable[..., Summary]  # takes `statistics.summarise`'s transform, if any


class TrainingRows(NamedTuple):
    """The rows from which a scaling is learned. Those held out for validation are not among them."""

    examples: Examples[InputArray]
    rows: Rows | None  # None for all
    comm: Communicator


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


def with_first_scaling(
    state: State,
    model: Model,
    objective: Objective,
    training: TrainingRows,
    is_stream: bool,
    frozen: Set[str],
) -> State:
    """Learn a network's first scaling. Its initial weights are in scaled units, so nothing is folded in."""
    architecture, kind, examples = model.architecture, model.architecture.output.kind, training.examples

    def summary(summarise: Summarise, source: InputArray) -> Summary:
        found = summarise()
        if is_stream and found.rows.min() >= FEW_ROWS:  # one outlier would set the scale of all later rows
            scale = training.comm.broadcast("a robust scale", lambda: _robust_scale(source))
            return clip_rare_outliers(found, scale, summarise, scale.deviation > 0, found.rows)
        return found

    of_inputs, of_targets = summarisers(*training)
    inputs = summary(of_inputs, examples.x)
    input_side = input_scale_for(architecture, inputs)
    is_scaled = kind in ("identity", "exp")
    if is_scaled and objective.loss._takes_raw_targets:
        loss = SampledLoss(objective, model.backend, _sample_targets(training))
        if outputs := training.comm.broadcast(
            "the outputs' scale", lambda: None if loss.estimates_targets() else output_scale(loss, kind)
        ):
            return state._replace(scaling=Scaling(input_side, outputs), summaries=Summaries(inputs, None))
    targets = summary(of_targets, examples.y) if is_scaled else None
    if targets and not targets.deviation.all():  # with weights of 0, a constant target's output is exact
        varies = model.backend.put(targets.deviation > 0, architecture.dtype)
        last_layer = {
            n: state.parameters[n] * varies for n in architecture.output_map or () if n not in frozen
        }
        state = state._replace(parameters={**state.parameters, **last_layer})
    if targets and examples.gradients and kind == "identity":
        steepness = GradientScaler(architecture, Scaling(input_side)).steepness(1.0, *training)
        targets = targets._replace(deviation=_spread(targets.deviation, steepness))
    scaling = Scaling(input_side, targets and statistics.target_scale(targets, kind))
    return state._replace(scaling=scaling, summaries=Summaries(inputs, targets))


def input_scale_for(architecture: Architecture, summary: Summary) -> Scale:
    """Make the inputs' scale. Ids stay as they are, and a grid's box goes to the unit cube."""
    if grid := architecture.grid:
        for column in () if grid.box else np.flatnonzero(summary.low == summary.high):
            raise ValueError(
                f"column {column} of X is constant, so the rows show no box: give HashGrid(box=...)"
            )
        return box_scale(grid.box or np.concatenate([summary.low, summary.high]).T)
    is_id = np.isin(np.arange(architecture.inputs)[None], [*architecture.id_counts])
    return where(is_id, Scale(np.zeros(is_id.shape), np.ones(is_id.shape)), input_scale(summary))


def with_box(state: State, architecture: Architecture, training: TrainingRows) -> State:
    """Take a grid's box from the first fit's rows, in a network that learns no other scaling."""
    of_inputs, _ = summarisers(*training)
    return state._replace(scaling=Scaling(input_scale_for(architecture, of_inputs())))


def _sample_targets(training: TrainingRows) -> Floats:
    """Return some of all ranks' targets, in a random order, drawn in proportion to their weights."""
    (_, y, weights, *_), rows, comm = training
    shares = (
        row_weights(weights, rows, slice(0, y.rows)).mean(axis=1) if weights or rows is not None else None
    )
    picks = sample_rows(y.rows, _SAMPLE_ROWS, shares) if shares is None or shares.any() else np.arange(0)
    own = [
        backends.to_host(block)[picks[(span.start <= picks) & (picks < span.stop)] - span.start]
        for span, block in y.blocks()
    ]
    sample = np.concatenate(comm.all_gather("targets", np.concatenate(own)), dtype=float)
    return random_stream(0, Stream.SAMPLE).permutation(sample)


def _robust_scale(source: InputArray) -> Scale:
    """Return the medians of the first block of rows, and deviations from quantiles, which ignore outliers."""
    block = backends.to_host(next(source.blocks())[1])
    low, middle, high = np.quantile(block, [0.1, 0.5, 0.9], axis=0, keepdims=True).astype(float)
    return Scale(middle, high / 2 - low / 2)


def clip_rare_outliers(
    new: Summary, scale: Scale, summarise: Summarise, columns: Flags, all_rows: Any
) -> Summary:
    """Return the summary `new`, made again with rare outliers clipped in the flagged columns.

    A single 9999 would otherwise squeeze all other rows into a point.
    """
    reach = np.where(columns, FURTHEST_INPUT * scale.deviation, np.inf)
    low, high = scale.mean - reach, scale.mean + reach
    if ((new.low >= low) & (new.high <= high)).all():
        return new

    def clipped(backend: Backend, block: Array, picked: Any = slice(None)) -> Array:
        xp, (lowest, highest) = backend.xp, (backend.put(end[:, picked]) for end in (low, high))
        return xp.minimum(xp.maximum(xp.astype(block, xp.float64), lowest), highest)

    def is_outside(backend: Backend, block: Array, picked: Any = slice(None)) -> Array:
        xp = backend.xp
        return xp.astype(clipped(backend, block, picked) != xp.astype(block, xp.float64), block.dtype)

    is_rare = summarise(is_outside).mean * new.rows < np.maximum(1.5, _OUTLIER_SHARE * all_rows)
    return where(is_rare, summarise(clipped), new)


def _spread(deviations: Floats, steepness: Floats) -> Floats:
    """Return each output's deviation or, where its values happen to be nearly equal, its steepness.

    Samples of sin(kπ) tell nothing of the size of a sine, but their slopes do.
    """
    return np.where(steepness > _LARGEST_STEEPNESS * deviations, steepness, deviations)


def gradient_factors(scaling: Scaling, architecture: Architecture, training: TrainingRows) -> Floats:
    """Return the weight of each derivative's squared error, (outputs, inputs), in the network's units.

    A derivative counts as the change of its output over one deviation of its input. Each output's are then
    weighted together, so that a flat function loses as much on them as on the values, or less if they are
    small. Weighted each by its own size, a derivative that is 0 but for noise would count the most.
    """
    of_inputs, of_targets = summarisers(*training)
    if scaling.inputs:
        steps = np.isfinite(scaling.inputs.deviation).astype(float)
    else:
        inputs = of_inputs()
        steps = np.where(
            statistics.is_constant(inputs) | (architecture.log_inputs or False), 1.0, inputs.deviation
        )
    steepness = GradientScaler(architecture, scaling).steepness(steps, *training)
    spread = 1.0 if scaling.targets else _spread(of_targets().deviation, steepness)
    shares = np.where(steepness > spread, spread / steepness, 1.0)
    return (shares.T * steps) ** 2
