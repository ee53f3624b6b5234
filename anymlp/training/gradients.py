"""The work behind `loss_and_gradient`, `parameter_gradients` and the optimizer step of `backward`."""

import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Namespace, nan_unless_finite
from ..data import in_step
from ..data.dataset import make_datasets, scale_on
from ..data.inputs import InputArray
from ..distributed import ALONE
from ..engines import Arrays, Engine, Tables, max_batch_rows, next_power_of_two
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.losses import squared_error
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective
from ..formulas.scaling import Scaling
from ..inference import BACKWARD_WITH_GRADIENT, Network
from ..parameters import gradient_in_user_units, in_user_units, with_finite_scaling
from ..solvers.base import GradientSolver
from ..state import Model, State
from .accumulation import gradient_accumulator, require_set_in_one_piece
from .history import DivergenceError
from .optimizer import Batches, BatchScalars, Optimizer
from .options import find_solver
from .single_step import SingleStep, can_compile, plain_matrix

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
    """Take one step down a gradient."""
    state = model.state
    objective, scalars = Objective(model.architecture, _ANY_LOSS), _UNIT_SCALARS
    optimizer = Optimizer(solver, engine, objective, state, scalars, schedule=None)
    optimizer.apply(LossAndGradient(optimizer.no_loss, gradient), scalars)
    new, _, is_finite, _ = optimizer.sync(state.epochs, 1, copies=True)
    optimizer.scan.release()
    if not is_finite:
        raise DivergenceError(
            f"a step at the rate {optimizer.last_rate:g} would make the weights NaN or infinite"
        )
    return new._replace(run=None, is_drawn=False) if new.run or new.is_drawn else new


def _passed_back(
    xp: Namespace, objective: Objective, network: Network, tables: Tables, rows: Arrays, _: GradientScalars
) -> tuple[LossAndGradient, Arrays]:
    """Check and scale X, and return the gradient that `output_gradient` leads to, and dE/dX."""
    architecture, grad = objective.architecture, xp.astype(rows[1], getattr(xp, objective.architecture.dtype))
    x, probe = in_step.scaled_inputs(xp, architecture, rows[0], network.scaling.inputs)
    results, gradient = BACKWARD_WITH_GRADIENT.formula(xp, architecture, network, x, grad)
    assert gradient
    return LossAndGradient(
        probe + nan_unless_finite(xp, grad) + nan_unless_finite(xp, results[0]), gradient
    ), results


def _unit_scalars(first: int, steps: int) -> BatchScalars:
    return _UNIT_SCALARS


class BackwardStep:
    """The set-up of `backward(solver=)` on one batch."""

    def __init__(
        self, model: Model, engine: Engine, solver: GradientSolver, rows: Arrays, call: Hashable
    ) -> None:
        state, backend, architecture = model.state, model.backend, model.architecture
        assert state.scaling is not None
        self.call, self._backend = call, backend
        capacity = min(next_power_of_two(len(rows[0])), max_batch_rows(architecture, backend))
        self._counts = range(next_power_of_two(capacity) // 2 + 1, capacity + 1)
        units = Scaling(*(scale_on(backend, scale) for scale in state.scaling))
        batches = Batches(capacity, None, units, rows, name="backward")
        objective, start = Objective(architecture, _ANY_LOSS), state._replace(run=None, is_drawn=False)
        self._step = SingleStep(
            engine, objective, solver, start, _passed_back, batches, _UNIT_SCALARS, None, 0
        )

    def first(self, model: Model, rows: Arrays) -> Array | None:
        taken = self._step.take(model, None, rows, _unit_scalars, "") if self._step.is_compiled else None
        model.single_step = self if self._step.release(model) and taken else None
        return taken and taken[1][0]

    def again(self, model: Model, X: Any, output_gradient: Any, solver: Any) -> Array | None:
        """Repeat the call on plain arrays. If they need more than that, change nothing and return None."""
        x, grad = plain_matrix(self._backend, X), plain_matrix(self._backend, output_gradient)
        if (
            x is None
            or grad is None
            or len(x) not in self._counts
            or not self._step.can_go_on(model, solver, _ANY_LOSS)
        ):
            return None
        if (taken := self._step.take(model, None, [x, grad], _unit_scalars, "")) is None:
            return None
        return taken[1][0] if type(taken[1][0]) is type(X) else backends.of(X).take_back(taken[1][0])


def step_on_one_batch(
    model: Model, engine: Engine, solver: GradientSolver, x: InputArray, grad: InputArray, call: Hashable
) -> Array | None:
    """Take the step of `backward` as a `SingleStep`, and return dE/dX. Or change nothing and return None."""
    if not can_compile(engine, solver) or x.rows > max_batch_rows(model.architecture, model.backend):
        return None
    rows = [x.whole(), grad.whole()]
    found = BackwardStep(model, engine, solver, rows, call).first(model, rows)
    return None if found is None else x.caller_backend.take_back(found)
