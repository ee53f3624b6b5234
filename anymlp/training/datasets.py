"""From the arguments of `fit` to the datasets and the state that the loop starts from."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Backend
from ..data.checks import Columns, Examples, check_examples, require_reachable_labels
from ..data.dataset import Dataset, Rows
from ..data.holders import require_no_mask
from ..data.inputs import open_array
from ..data.preparation import Preparation, row_weights
from ..data.randomness import Stream, random_stream
from ..distributed import Communicator
from ..formulas.scaling import Scaling
from ..state import State
from .scaling import Statistics, better_start, with_loss_scale, with_scaling
from .steps import Model

_SPLIT_ROWS = 2**20  # a share is drawn from so many rows at a time


class Given(NamedTuple):
    """The data of one fit, checked."""

    examples: Examples
    validation: Examples | NDArray[np.bool_] | float | None  # other rows, a mask or a share


def check_data(model: Model, backend: Backend, state: State, data: Any, validation: Any) -> Given:
    """`data` is X, y, the sample weights and the target weights."""
    architecture, loss = model.architecture, model.loss

    def checked(data: Any, columns: tuple[Columns, Columns], prefix: str = "") -> Examples:
        examples = check_examples(data, architecture, loss, backend, columns, prefix)
        require_reachable_labels(examples, architecture, loss)
        return examples

    examples = checked(data, (state.columns, state.target_columns))
    if _holds_examples(validation):
        x, y, weights, target_weights = (*validation, None, None)[:4]
        if target_weights is None and np.shape(data[3]) == architecture.sizes[-1:]:
            target_weights = data[3]  # a weight for each output holds for any rows
        validation = checked((x, y, weights, target_weights), _columns(state, examples), "validation ")
    elif isinstance(validation, tuple | list) or getattr(validation, "ndim", 0) > 0:
        validation = _check_mask(validation, examples.x.rows, architecture.members)
    elif validation is not None:
        validation = arguments.real("validation, as a share,", validation, at_least=0, below=1) or None
    return Given(examples, validation)


def _holds_examples(validation: Any) -> bool:
    """Whether it is (X, y, ...), and no list of booleans or of rows of them."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        return False
    rows = [each if isinstance(each, tuple | list) else [each] for each in validation]
    return not all(isinstance(entry, bool | np.bool_) for row in rows for entry in row)


def _columns(state: State, examples: Examples) -> tuple[Columns, Columns]:
    """The names of the inputs and the targets. A single target cannot be swapped, so it may have any."""
    y = examples.y
    return state.columns or examples.x.columns, state.target_columns or (y.columns if y.width > 1 else None)


def _check_mask(validation: Any, rows: int, members: int | None) -> NDArray[np.bool_]:
    require_no_mask("validation", validation)
    try:
        mask: NDArray[Any] = backends.to_host(validation)
    except ValueError:  # rows of unequal length
        mask = np.empty(0)
    if mask.dtype != bool or mask.shape not in ((rows,), (rows, members)):
        raise ValueError(
            "validation must be (X, y), (X, y, sample_weight), (X, y, sample_weight, target_weight), a share "
            f"of the rows, or {rows} booleans that are True for the rows to hold out"
            + (f", or a ({rows}, {members}) array with a column for each member" if members else "")
        )
    return mask


def make_datasets(
    model: Model,
    backend: Backend,
    state: State,
    given: Given,
    solver: Any,
    rescale: bool | None,
    team: Communicator,
) -> tuple[Model, tuple[Dataset, Dataset | None], State]:
    """The model with its loss's scale, the training and validation sets, and the state with its scaling.

    `rescale` is None for a resumed fit, whose rows the scaling knows already.
    """
    examples, validation = given
    if isinstance(validation, float):
        validation = _draw_mask(examples, validation, random_stream(state.seed, Stream.VALIDATION))
    training_rows = validation_rows = validation_weights = None
    if isinstance(validation, np.ndarray) and validation.ndim == 2:
        # Members share their batches, so each has the weight 0 on the rows that are not its own.
        weights = row_weights(examples.weights, None, slice(0, examples.x.rows))
        name = "the sample weight, under this validation,"
        examples = examples._replace(weights=open_array(name, weights * ~validation, backend))
        validation_weights = open_array(name, weights * validation, backend)
    elif isinstance(validation, np.ndarray):
        training_rows, validation_rows = _rows_where(~validation), _rows_where(validation)
    statistics, before = Statistics(examples, training_rows, team), state
    if rescale is not None:
        state = with_scaling(state, model.architecture, backend, statistics, rescale)
    model, state = with_loss_scale(model, state, backend, statistics, rescale)

    def prepared(examples: Examples) -> Preparation:
        return Preparation(examples, state.scaling or Scaling(), model.architecture, model.loss, backend)

    preparation, held_out = prepared(examples), None
    if isinstance(validation, Examples):
        held_out = prepared(validation).dataset(team)
    elif validation is not None:
        held_out = preparation.dataset(team, validation_rows, validation_weights)
    columns, target_columns = _columns(state, examples)
    datasets = preparation.dataset(team, training_rows), held_out
    state = better_start(model, datasets[0], solver, before, state)
    return model, datasets, state._replace(columns=columns, target_columns=target_columns)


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
