"""A gradient that comes from outside: back through the network, and one step down it if wished."""

from typing import Any

import numpy as np

from .. import arguments, backends, trees
from ..backends import Array, Backend
from ..data.inputs import InputArray
from ..data.preparation import require_scalable, scale_at
from ..formulas.architecture import GROUPS, Architecture, Parameters
from ..formulas.objective import add_gradients
from ..formulas.propagation import backward, error_at_inputs, forward, gradients
from ..formulas.scaling import Scaling, to_scaled
from ..solvers.base import GradientSolver
from ..state import SolverState, State
from .history import DivergenceError
from .options import find_solver
from .pacing import rows_at_once


def pass_back(
    architecture: Architecture, backend: Backend, state: State, x: InputArray, errors: InputArray
) -> tuple[Array, Parameters]:
    """dE/dx in the user's units, and the gradient by the scaled parameters. `errors` are dE/da."""
    if architecture.members:
        raise ValueError("backward needs a network without members")
    if (errors.rows, errors.width) != (wanted := (x.rows, architecture.sizes[-1])):
        raise ValueError(f"{errors.name} must have the shape {wanted}, not {(errors.rows, errors.width)}")
    xp, dtype, scaling = backend.xp, architecture.dtype, state.scaling or Scaling()
    require_scalable(x, scaling.inputs, dtype)
    errors.require_finite(dtype)
    input_scale, rows = scale_at(x.site, scaling.inputs), rows_at_once(architecture, backend)
    per_input, per_output = (backend.put(s.deviation, dtype) if s else 1.0 for s in scaling)
    total, by_inputs = trees.map_leaves(xp.zeros_like, state.parameters), []
    for (_, inputs), (_, error) in zip(x.blocks(rows), errors.blocks(rows), strict=True):
        inputs = backend.put(to_scaled(x.site.xp, inputs, input_scale, x.site.dtype(dtype)))
        layers = forward(xp, architecture, state.parameters, inputs)
        z, output = layers[-1].z, architecture.output
        error = output.pull_back(xp, z, output.value(xp, z), backend.put(error, dtype) * per_output)
        deltas = backward(xp, architecture, state.parameters, layers, error)
        total = add_gradients(total, gradients(xp, layers, deltas))
        by_inputs.append(error_at_inputs(state.parameters["weights"][0], deltas[0]) / per_input)
    return x.origin.put(backend.join(by_inputs, x.rows)), total


def descend(backend: Backend, state: State, gradient: Parameters, solver: Any) -> State:
    if not isinstance(solver := find_solver(solver), GradientSolver):
        raise TypeError(f"solver must be an anymlp.Adam or an anymlp.SGD, not {solver!r}")
    solver.check()
    rate, decay = (arguments.real(name, getattr(solver, name)) for name in ("rate", "weight_decay"))
    xp, known = backend.xp, state.gradient_solver_state(backend.xp, solver)
    numbers = {name: float(n) for name, n in solver.numbers(rate, np.array(known.steps + 1)).items()}
    learned = solver.update(
        xp, GROUPS, state.parameters, gradient, known.moments, numbers | {"decay": rate * decay}
    )
    if backends.to_host(sum(xp.sum(array * 0) for array in trees.leaves(learned))) != 0:
        raise DivergenceError(f"a step at the rate {rate:g} would make the weights NaN or infinite")
    return state._replace(
        parameters=learned[0],
        steps=state.steps + 1,
        solver=SolverState(known.kind, known.steps + 1, learned[1]),
        run=None,
        is_drawn=False,
    )
