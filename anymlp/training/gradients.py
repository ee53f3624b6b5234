"""Gradients outside `fit`: those of a loss, for a user to read, and one step down a user's own."""

from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array
from ..data.dataset import make_datasets
from ..data.inputs import InputArray
from ..distributed import ALONE
from ..engines import Engine
from ..formulas.layers import Parameters
from ..formulas.losses import squared_error
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective
from ..formulas.scaling import Scaling
from ..solvers.base import GradientSolver
from ..state import Model, State
from .accumulation import gradient_accumulator, require_set_in_one_piece
from .history import DivergenceError
from .optimizer import BatchScalars, Optimizer
from .options import check_solver, find_solver


def loss_and_gradient(
    engine: Engine,
    objective: Objective,
    parameters: Parameters,
    scaling: Scaling,
    examples: Examples[InputArray],
    reduction: str,
    l2: float,
) -> tuple[Any, Parameters]:
    """Return the loss in the user's units, and its gradient by `parameters`, which lie inside `scaling`."""
    backend, subsets = engine.backend, [(None, examples.sample_weights)]
    if next(iter(parameters.values())).dtype != backend.dtype(objective.architecture.dtype):
        objective = objective._replace(architecture=objective.architecture.widened)
    (data,) = make_datasets(examples, subsets, scaling, objective, backend, ALONE, in_user_units=True)
    require_set_in_one_piece(objective, data, "data sets")
    rows, scalars = data.count, GradientScalars(1 / data.count)
    accumulate = gradient_accumulator(engine, objective, data, parameters, scalars, rows)
    found = objective.with_penalty(
        backend.xp, parameters, accumulate(parameters, scalars), l2 * rows, scalars.factor
    )
    value, gradient = (
        backends.to_host(found.loss).astype(float) / rows,
        trees.map_leaves(backend.copy, found.gradient),
    )
    accumulate.close()
    if reduction == "sum":
        total = np.asarray(rows * data.mean_weight)
        factor: Array = backend.put(total[..., None, None], objective.architecture.dtype)
        value, gradient = value * total, trees.map_leaves(lambda array: array * factor, gradient)
    return value if objective.architecture.members else float(value), gradient


def find_gradient_solver(solver: Any) -> GradientSolver:
    if not isinstance(found := find_solver(solver), GradientSolver):
        raise TypeError(
            f"solver must be one that follows the gradient, such as anymlp.Adam(), not {solver!r}"
        )
    check_solver(found, None)
    return found


def descend(
    model: Model, engine: Engine, state: State, gradient: Parameters, solver: GradientSolver
) -> State:
    """Take one step down a gradient. A schedule counts the steps that this kind of solver has taken."""
    done = state.solver.steps if state.solver and state.solver.kind == solver._kind else 0
    objective, scalars = Objective(model.architecture, squared_error()), BatchScalars(GradientScalars(1.0))
    optimizer = Optimizer(solver, engine, objective, state, scalars, (done, None))
    optimizer.apply(LossAndGradient(optimizer.no_loss, gradient), scalars)
    new, _, is_finite = optimizer.sync(state.epochs)
    optimizer.scan.release()
    if not is_finite:
        raise DivergenceError(
            f"a step at the rate {optimizer.last_rate:g} would make the weights NaN or infinite"
        )
    return new._replace(run=None, is_drawn=False)
