"""The work behind `loss_and_gradient`, `parameter_gradients` and the optimizer step of `backward`."""

import itertools
import math
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, nan_unless_finite
from ..data.dataset import make_datasets
from ..data.inputs import InputArray
from ..distributed import ALONE
from ..engines import Engine
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.losses import squared_error
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective
from ..formulas.scaling import Scaling
from ..parameters import gradient_in_user_units, in_user_units, with_finite_scaling
from ..solvers.base import GradientSolver
from ..state import Model, State
from .accumulation import gradient_accumulator, require_set_in_one_piece
from .history import DivergenceError
from .optimizer import BatchScalars, Optimizer
from .options import find_solver

_FLOAT32_UNITS = 1e9  # float32 may not hold the loss of targets this much larger or smaller than 1
# A step whose gradient is given evaluates no loss, and does not weight that gradient.
_ANY_LOSS, _UNIT_SCALARS = squared_error(), BatchScalars(GradientScalars(1.0))


def loss_and_gradient(
    model: Model,
    engine: Engine,
    objective: Objective,
    examples: Examples[InputArray],
    reduction: str,
    l2: float | None,
) -> tuple[Any, Parameters]:
    """Return the loss in the user's units, and its gradient.

    With ``l2=None``, that is by the scaled parameters. With a number, it is by those that `in_user_units`
    gives, and the penalty is on those.
    """
    backend, architecture, state = model.backend, model.architecture, model.state
    parameters, scaling = (
        (state.parameters, state.scaling or Scaling()) if l2 is None else with_finite_scaling(model)
    )
    if scaling.targets and architecture.dtype != backend.widest_float:
        low, high = backends.extremes(scaling.targets.deviation)
        if max(high, 1 / low) > _FLOAT32_UNITS:
            objective = objective._replace(architecture=architecture.replace(dtype="float64"))
            parameters = {name: backend.put(array, "float64") for name, array in parameters.items()}
    subsets = [(None, examples.sample_weights)]
    (data,) = make_datasets(examples, subsets, scaling, objective, backend, ALONE, in_user_units=True)
    require_set_in_one_piece(objective, data, "data sets")
    scalars = GradientScalars(1 / data.count)
    accumulate = gradient_accumulator(engine, objective, data, parameters, scalars, data.count)
    accumulate(parameters, scalars)
    total, gradient = accumulate.scan.carry()
    accumulate.close()
    found = LossAndGradient(
        total / data.count, gradient if l2 is None else gradient_in_user_units(model, gradient, scaling)
    )
    if l2:
        found = objective.with_penalty(backend.xp, in_user_units(model), found, l2, 1.0)
    value, gradient = backends.to_host(found.loss).astype(float), found.gradient
    if reduction == "sum":
        weight = np.asarray(data.count * data.mean_weight)
        factor: Array = backend.put(weight[..., None, None], objective.architecture.dtype)
        value, gradient = value * weight, {name: array * factor for name, array in gradient.items()}
    return value if architecture.members else float(value), gradient


def require_no_overflow(model: Model, objective: Objective, x: InputArray, loss: Any, gradient: Any) -> None:
    """Raise if a float32 network's loss or gradient has overflowed. `gradient` is a dict, or two lists.

    The gradients are read only if the loss or an input is huge, since that would slow every call.
    """
    (low, high), architecture = x.extremes, model.architecture
    largest = float(loss.max()) if architecture.members else loss
    if (largest < _FLOAT32_UNITS and max(-low, high) < _FLOAT32_UNITS) or architecture.dtype != "float32":
        return
    # A user's formula may mean to give infinity, and a member that has diverged must not hide the others.
    if architecture.guards or objective.loss._takes_raw_targets or model.state.diverged:
        return
    caller = x.caller_backend
    arrays = gradient.values() if isinstance(gradient, dict) else itertools.chain(*gradient)
    with caller.computing():
        probe = sum(float(nan_unless_finite(caller.xp, array)) for array in arrays)
    if not math.isfinite(largest + probe):
        raise ValueError("the loss or its gradient overflows float32: call this on net.to(dtype='float64')")


def find_gradient_solver(solver: Any, architecture: Architecture) -> GradientSolver:
    if not isinstance(found := find_solver(solver, architecture), GradientSolver):
        raise TypeError(
            f"solver must be one that follows the gradient, such as anymlp.Adam(), not {solver!r}"
        )
    if found.average:
        raise ValueError(
            "a step of backward cannot have average=True: your gradient would be that of the lagging "
            "average, and steps that follow it overshoot. Use fit, or a falling rate"
        )
    return found


def descend(model: Model, engine: Engine, gradient: Parameters, solver: GradientSolver) -> State:
    """Take one step down a gradient. A schedule counts the steps that this kind of solver has taken."""
    state = model.state
    done = known.steps if (known := state.solver_of_kind(solver._kind)) else 0
    objective, scalars = Objective(model.architecture, _ANY_LOSS), _UNIT_SCALARS
    optimizer = Optimizer(solver, engine, objective, state, scalars, (done, None))
    optimizer.apply(LossAndGradient(optimizer.no_loss, gradient), scalars)
    new, _, is_finite = optimizer.sync(state.epochs)
    optimizer.scan.release()
    if not is_finite:
        raise DivergenceError(
            f"a step at the rate {optimizer.last_rate:g} would make the weights NaN or infinite"
        )
    return new._replace(run=None, is_drawn=False) if new.run or new.is_drawn else new
