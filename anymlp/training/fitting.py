"""From the arguments of `fit` to the datasets and the state that the loop starts from."""

from typing import Any

from .. import arguments
from ..backends import Backend
from ..data.dataset import Dataset, learn_scaling, prepare, select, split_rows
from ..data.examples import check_examples
from ..data.randomness import Stream, random_stream
from .state import State
from .steps import Model


def make_datasets(
    model: Model, backend: Backend, state: State, data: tuple[Any, Any, Any], validation: Any
) -> tuple[Dataset, Dataset | None, State]:
    """The training set, the validation set, and the state with its scaling learned."""
    architecture, loss, dtype = model.architecture, model.loss, model.architecture.dtype
    examples = check_examples(data, architecture, loss, backend, state.columns)
    columns = state.columns or examples.x.columns
    training_rows = validation_rows = held_out = None
    if isinstance(validation, tuple | list):
        if len(validation) not in (2, 3):
            raise ValueError("validation must be (X, y), (X, y, sample_weight), or a share of the rows")
        x, y, weights = (*validation, None)[:3]
        held_out = check_examples((x, y, weights), architecture, loss, backend, columns, "validation ")
    elif validation is not None:
        share = arguments.real("validation, unless it is (X, y),", validation, above=0, below=1)
        training_rows, validation_rows = split_rows(
            examples, share, random_stream(state.seed, Stream.VALIDATION)
        )

    scaling = learn_scaling(examples, architecture, training_rows) if state.scaling is None else state.scaling
    prepared = prepare(examples, scaling, architecture, loss, backend)
    training_set = select(prepared, examples.weights, training_rows, dtype, backend)
    validation_set = None
    if held_out is not None:
        prepared = prepare(held_out, scaling, architecture, loss, backend)
        validation_set = select(prepared, held_out.weights, None, dtype, backend)
    elif validation_rows is not None:
        validation_set = select(prepared, examples.weights, validation_rows, dtype, backend)
    return training_set, validation_set, state._replace(scaling=scaling, columns=columns)
