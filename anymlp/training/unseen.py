"""Finds the vector that an `Embedding` gives the ids which training never saw.

The origin will not do: while the biases are still far off, all trained vectors drift away from it together.
Nor will their mean, since the network is not linear. So the vector is fitted: with it in place of each row's
own, the outputs are to change as little as they can, and so they become the average over the ids.
"""

import itertools
import math
from collections.abc import Sequence, Set

import numpy as np

from ..backends import Array, Namespace, to_host
from ..data.dataset import Dataset
from ..data.randomness import Stream, random_stream
from ..formulas.architecture import Architecture
from ..formulas.encodings import Embedding, is_untrained
from ..formulas.layers import Parameters
from ..formulas.objective import Objective
from ..formulas.propagation import backward_from_outputs, forward
from ..solvers.adam import Adam
from ..state import State

_ROWS, _STEPS = 512, 40  # each step has rows of its own, if there are so many
_RATE = 0.3  # of the first step, as a share of the size of the trained vectors' entries
_FITS_IN_A_DOUBLING = 4  # of the network's steps. Refitting after each short fit would take longer than it


def with_unseen_vectors(
    objective: Objective, data: Dataset, first_step: int, state: State, frozen: Set[str]
) -> State:
    """Return the state with new vectors for the unseen ids, after a fit that began at `first_step`."""
    architecture, backend = objective.architecture, data.backend
    old, new = (int(_FITS_IN_A_DOUBLING * math.log2(steps + 1)) for steps in (first_step, state.steps))
    if not architecture.id_counts or old == new or state.steps <= first_step + 1:
        return state

    is_unseen = {
        column: to_host(is_untrained(state.parameters[f"embedding.{column}"][..., 0]))
        for column in architecture.id_counts
        if f"embedding.{column}" not in frozen
    }
    columns = [column for column, each in is_unseen.items() if each.any()]
    if not columns:
        return state

    x = to_host(objective.inputs(backend.xp, data.sample(_ROWS * _STEPS), data.units))
    # Members that train on different rows have different unseen ids. One that has none gets any id.
    unseen_ids = np.zeros((*is_unseen[columns[0]].shape[:-1], 1, architecture.inputs), x.dtype)
    for column in columns:
        unseen_ids[..., 0, column] = is_unseen[column].argmax(axis=-1)

    # Each example is a row with one column hidden, so all the vectors are fitted in the same steps.
    count = min(len(x) * len(columns), _ROWS * _STEPS)
    examples = random_stream(state.seed, Stream.SAMPLE).choice(len(x) * len(columns), count, replace=False)
    batches = []
    for part in np.array_split(examples, math.ceil(count / _ROWS)):
        is_hidden = np.take(columns, part // len(x))[:, None] == np.arange(architecture.inputs)
        batches.append((backend.put(x[part % len(x)]), backend.put(is_hidden)))
    vectors = _vectors(backend.xp, architecture, state.parameters, columns, backend.put(unseen_ids), batches)
    return state._replace(parameters={**state.parameters, **vectors})


def _vectors(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    columns: Sequence[int],
    unseen_ids: Array,
    batches: Sequence[tuple[Array, Array]],
) -> Parameters:
    """Fit these columns' vectors by Adam. Each batch is rows, and which of their ids to replace."""
    layer, output, solver = architecture.layers[0], architecture.output.value, Adam()
    assert isinstance(layer, Embedding)
    places = {f"unseen.{column}": (column, layer.outputs_of(column)) for column in columns}
    own = forward(xp, architecture, parameters, batches[0][0])[1]
    vectors, sizes, moments = {}, {}, {}
    for name, (_, place) in places.items():
        vectors[name] = xp.mean(own[..., place], axis=-2, keepdims=True)
        sizes[name] = xp.sqrt(xp.mean(own[..., place] ** 2, axis=(-2, -1), keepdims=True))
        moments[name] = solver.init(xp, architecture.specs[name], vectors[name])
    for step, (x, is_hidden) in zip(range(_STEPS), itertools.cycle(batches), strict=False):
        current = {**parameters, **vectors}  # so a row whose own id is unseen pulls nowhere
        wanted = output(xp, forward(xp, architecture, current, x)[-1])
        values = forward(xp, architecture, current, xp.where(is_hidden, unseen_ids, x))
        grad = backward_from_outputs(xp, architecture, current, values, output(xp, values[-1]) - wanted)[1]
        scalars = solver.scalars(_RATE * (1 - step / _STEPS), step + 1)  # type: ignore[arg-type]
        for name, (column, place) in places.items():
            terms = xp.where(is_hidden[:, column : column + 1], grad[..., place], 0.0)
            gradient, spec = xp.sum(terms, axis=-2, keepdims=True), architecture.specs[name]
            change, moments[name] = solver.update(xp, spec, gradient, moments[name], scalars)
            vectors[name] = vectors[name] + sizes[name] * change
    # A member that has diverged must stay finite.
    return {name: xp.where(xp.isfinite(vector), vector, 0.0) for name, vector in vectors.items()}
