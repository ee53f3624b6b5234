"""From the arguments of `fit` to the datasets and the state that the loop starts from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Backend
from ..data.dataset import Dataset, Rows
from ..data.examples import Examples, check_examples, require_reachable_labels, require_same_columns
from ..data.preparation import Preparation, row_weights
from ..data.randomness import Stream, random_stream
from ..data.source import Source, open_source
from ..data.statistics import Summary, input_scale, merge, summarise, target_scale
from ..formulas.scaling import Scaling
from ..state import State, Summaries
from ..team import Team
from .steps import Model

_SPLIT_ROWS = 2**20  # a share is drawn from so many rows at a time


class Given(NamedTuple):
    """The data of one fit, checked."""

    examples: Examples
    validation: Examples | NDArray[np.bool_] | float | None  # other rows, a mask or a share


def check_data(model: Model, backend: Backend, state: State, data: Any, validation: Any) -> Given:
    architecture, loss = model.architecture, model.loss
    examples = check_examples(data, architecture, loss, backend, state.columns)
    require_reachable_labels(examples, architecture, loss)
    if isinstance(validation, tuple | list) and len(validation) in (2, 3):
        x, y, weights = (*validation, None)[:3]
        columns = state.columns or examples.x.columns
        validation = check_examples((x, y, weights), architecture, loss, backend, columns, "validation ")
        require_same_columns(validation.y, examples.y.columns)
    elif isinstance(validation, tuple | list) or getattr(validation, "ndim", 0) > 0:
        validation = _check_mask(validation, examples.x.rows, architecture.members)
    elif validation is not None:
        validation = arguments.real("validation, as a share,", validation, above=0, below=1)
    return Given(examples, validation)


def _check_mask(validation: Any, rows: int, members: int | None) -> NDArray[np.bool_]:
    mask: NDArray[Any] = backends.to_host(validation if hasattr(validation, "shape") else [])
    if mask.dtype != bool or mask.shape not in ((rows,), (rows, members)):
        raise ValueError(
            "validation must be (X, y), (X, y, sample_weight), a share of the rows, "
            f"or an array of {rows} booleans that are True for the rows to hold out"
            + (f", or a ({rows}, {members}) array with a column for each member" if members else "")
        )
    return mask


def make_datasets(
    model: Model, backend: Backend, state: State, given: Given, rescale: bool, team: Team
) -> tuple[Dataset, Dataset | None, State]:
    """The training set, the validation set, and the state with its scaling learned."""
    examples, validation = given
    if isinstance(validation, float):
        validation = _draw_mask(examples, validation, random_stream(state.seed, Stream.VALIDATION))
    training_rows = validation_rows = validation_weights = None
    if isinstance(validation, np.ndarray) and validation.ndim == 2:
        # Members share their batches, so each has the weight 0 on the rows that are not its own.
        weights = row_weights(examples.weights, None, slice(0, examples.x.rows))
        name = "the sample weight, under this validation,"
        examples = examples._replace(weights=open_source(name, weights * ~validation, backend))
        validation_weights = open_source(name, weights * validation, backend)
    elif isinstance(validation, np.ndarray):
        training_rows, validation_rows = _rows_where(~validation), _rows_where(validation)
    if state.scaling is None or (rescale and state.summaries):
        state = _with_scaling(state, model, backend, examples, training_rows, team)

    def prepared(examples: Examples) -> Preparation:
        return Preparation(examples, state.scaling or Scaling(), model.architecture, model.loss, backend)

    preparation, held_out = prepared(examples), None
    if isinstance(validation, Examples):
        held_out = prepared(validation).dataset(team)
    elif validation is not None:
        held_out = preparation.dataset(team, validation_rows, validation_weights)
    columns = state.columns or examples.x.columns
    return preparation.dataset(team, training_rows), held_out, state._replace(columns=columns)


def _draw_mask(examples: Examples, share: float, random: np.random.Generator) -> NDArray[np.bool_]:
    """A share of the rows that count."""
    mask = np.zeros(examples.x.rows, bool)
    for start in range(0, len(mask), _SPLIT_ROWS):
        place = slice(start, min(start + _SPLIT_ROWS, len(mask)))
        counting = random.permutation(np.flatnonzero(row_weights(examples.weights, None, place).any(axis=1)))
        mask[start + counting[: max(1, round(share * len(counting)))]] = True
    return mask


def _rows_where(mask: NDArray[np.bool_]) -> Rows:
    if not mask.any():
        raise ValueError(f"validation must leave some of the {len(mask)} rows to train on, and hold out some")
    starts = range(0, len(mask), _SPLIT_ROWS)
    return np.concatenate([np.flatnonzero(mask[i : i + _SPLIT_ROWS]).astype(np.int32) + i for i in starts])


def _with_scaling(
    state: State, model: Model, backend: Backend, examples: Examples, rows: Rows | None, team: Team
) -> State:
    is_weighted = examples.weights is not None or rows is not None

    def weights_at(place: slice) -> Any:
        return row_weights(examples.weights, rows, place).mean(axis=1)

    def summary(source: Source) -> Summary | None:
        return merge(team.share("statistics", summarise(source, weights_at if is_weighted else None)))

    found = summary(examples.x), summary(examples.y) if model.architecture.output.kind == "identity" else None
    inputs, targets = map(merge, zip(state.summaries or (None, None), found, strict=True))
    if inputs is None:
        raise ValueError("sample_weight is 0 for every row to train on")
    parameters = state.parameters
    if targets and not state.summaries and not targets.deviation.all():
        # A constant target has no scale of its own, so its output starts exactly right.
        *others, last = parameters["weights"]
        varies = backend.put(targets.deviation > 0, model.architecture.dtype)
        parameters = parameters | {"weights": (*others, last * varies)}
    if model.architecture.output.kind == "exp" and not state.summaries:
        # An exp output cannot be scaled, but it can start at the targets' mean.
        *others, last = parameters["biases"]
        mean = (summary(examples.y) or inputs).mean
        shift = backend.put(np.log(np.where(mean > 0, mean, 1.0)), model.architecture.dtype)
        parameters = parameters | {"biases": (*others, last + shift)}
    scaling = Scaling(input_scale(inputs), targets and target_scale(targets))
    return state._replace(parameters=parameters, scaling=scaling, summaries=Summaries(inputs, targets))
