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

    x = to_host(objective.inputs(backend.xp, data.sample(_ROWS * _STEPS), data.units))
    batches = np.array_split(
        random_stream(state.seed, Stream.SAMPLE).permutation(x), math.ceil(len(x) / _ROWS)
    )
    vectors = {}
    for column in architecture.id_counts:
        is_unseen = to_host(is_untrained(state.parameters[f"embedding.{column}"][..., 0]))
        unseen = np.flatnonzero(np.atleast_2d(is_unseen).all(axis=0))
        if len(unseen) and f"embedding.{column}" not in frozen:
            is_column = np.arange(architecture.inputs) == column
            pairs = [(backend.put(x), backend.put(np.where(is_column, int(unseen[0]), x))) for x in batches]
            vectors[f"unseen.{column}"] = _vector(backend.xp, architecture, state.parameters, column, pairs)
    return state._replace(parameters={**state.parameters, **vectors}) if vectors else state


def _vector(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    column: int,
    batches: Sequence[tuple[Array, Array]],
) -> Array:
    """Fit one column's vector by Adam. Each batch comes with its own ids, and with an unseen one."""
    layer, name, output, solver = (
        architecture.layers[0],
        f"unseen.{column}",
        architecture.output.value,
        Adam(),
    )
    assert isinstance(layer, Embedding)
    place, spec = layer.outputs_of(column), architecture.specs[name]
    own = forward(xp, architecture, parameters, batches[0][0])[1][..., place]
    vector = xp.mean(own, axis=-2, keepdims=True)
    size, moments = xp.sqrt(xp.mean(own * own, axis=(-2, -1), keepdims=True)), solver.init(xp, spec, vector)
    for step, (x, hidden) in zip(range(_STEPS), itertools.cycle(batches), strict=False):
        wanted = output(xp, forward(xp, architecture, parameters, x)[-1])
        values = forward(xp, architecture, {**parameters, name: vector}, hidden)
        grads = backward_from_outputs(xp, architecture, parameters, values, output(xp, values[-1]) - wanted)
        gradient = xp.sum(grads[1][..., place], axis=-2, keepdims=True)
        scalars = solver.scalars(_RATE * (1 - step / _STEPS), step + 1)  # type: ignore[arg-type]
        change, moments = solver.update(xp, spec, gradient, moments, scalars)
        vector = vector + size * change
    return xp.where(xp.isfinite(vector), vector, 0.0)  # a member that has diverged must stay finite
