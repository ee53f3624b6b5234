"""A network's parameters, loss and gradient in the user's units."""

from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Backend
from ..data.checks import Examples
from ..data.preparation import Preparation, scale_at
from ..distributed import ALONE
from ..formulas.architecture import Architecture, Parameters
from ..formulas.objective import with_penalty
from ..formulas.scaling import Scale, Scaling, between, fold, on_logits
from ..state import State
from .runners import gradient_accumulator, require_one_pass
from .steps import Model, Numbers


def user_parameters(architecture: Architecture, backend: Backend, state: State) -> Parameters:
    """With scaling they come in the widest dtype, because large offsets cancel in them."""
    if state.scaling is None or state.scaling.inputs is None:
        return state.parameters
    return _folded(state.parameters, on_logits(state.scaling, architecture.output.kind), backend)


def with_user_parameters(
    architecture: Architecture, backend: Backend, state: State, given: Parameters
) -> State:
    """The way back from `user_parameters`. An input that was constant counts once it has a weight."""
    scaling = finite = state.scaling or Scaling()
    if inputs := scaling.inputs:
        deviation = np.where(np.isinf(inputs.deviation), np.maximum(abs(inputs.mean), 1), inputs.deviation)
        has_weight = (
            backends.to_host(given["weights"][0]).any(axis=-1).reshape(-1, deviation.size).any(axis=0)
        )
        finite = scaling._replace(inputs=Scale(inputs.mean, deviation))
        scaling = scaling._replace(
            inputs=Scale(inputs.mean, np.where(has_weight, deviation, inputs.deviation))
        )
    change = Scaling(*(between(None, scale) for scale in on_logits(finite, architecture.output.kind)))
    wide, dtype = _folded(given, change, backends.host()), architecture.dtype
    if not all((abs(array) <= np.finfo(dtype).max).all() for array in trees.leaves(wide)):
        raise ValueError(f"these weights overflow {dtype}")
    return state._replace(parameters=trees.map_leaves(lambda a: backend.put(a, dtype), wide), scaling=scaling)


def _folded(parameters: Parameters, scaling: Scaling, backend: Backend) -> Parameters:
    wide = trees.map_leaves(lambda array: backend.put(array, backend.widest_float), parameters)
    return fold(wide, Scaling(*(scale_at(backend, scale) for scale in scaling)))


def loss_and_gradient(
    model: Model, backend: Backend, state: State, examples: Examples, reduction: str, l2: float
) -> tuple[Any, Any]:
    parameters = user_parameters(model.architecture, backend, state)
    dtype = "float32" if parameters["weights"][0].dtype == backend.xp.float32 else "float64"
    model = model._replace(architecture=model.architecture._replace(dtype=dtype))
    data = Preparation(examples, Scaling(), model.architecture, model.loss, backend).dataset(ALONE)
    require_one_pass(model, data, "data sets")
    rows = data.count
    numbers = Numbers(1 / rows)
    gradient_of = gradient_accumulator(model, data, parameters, numbers, False, rows)
    value, gradient = gradient_of(parameters, data.blocks(), numbers)
    value, gradient = with_penalty(
        backend.xp, model.groups, parameters, value, gradient, l2 * rows, numbers.factor
    )
    value = backends.to_host(value).astype(float) / rows
    if reduction == "sum":
        total = np.asarray(rows * data.whole.mean_weight)
        factor = backend.put(total[..., None, None], dtype)
        value, gradient = value * total, trees.map_leaves(lambda array: array * factor, gradient)
    return value if model.architecture.members else float(value), gradient


def averaged(architecture: Architecture, backend: Backend, state: State) -> tuple[Architecture, Parameters]:
    """The members that count in an average."""
    if not state.diverged:
        return architecture, state.parameters
    kept = np.delete(np.arange(architecture.members or 1), state.diverged)
    parameters = trees.map_leaves(
        lambda array: backend.xp.take(array, backend.put(kept), axis=0), state.parameters
    )
    return architecture._replace(members=len(kept)), parameters
