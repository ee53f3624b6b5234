"""The loss on a network's derivatives by its inputs, E = ½ Σ w (J - G)², and its gradient.

J is the Jacobian of each row, G its target and w its weights. With R = w (J - G) held fixed, dE/dp is the
derivative of Σ R J by the parameter p. Since J is a derivative by x, and derivatives commute, that is the
derivative by x of a gradient by p: backpropagation, run on dual numbers.

The cost grows with the narrower side of the network. So J, G, w and R are stacks with a matrix for each unit
of that side: (outputs, rows, inputs) or (inputs, rows, outputs), with any members before the rows.
"""

from array_api_compat import device

from ..backends import Array, Namespace
from .architecture import Architecture
from .duals import jvp, unit_tangents
from .layers import Parameters
from .propagation import backward, forward, gradients, unit_gradients


def is_by_output(architecture: Architecture) -> bool:
    return architecture.outputs <= architecture.inputs


def stacked(xp: Namespace, architecture: Architecture, table: Array) -> Array:
    """Turn a table of (rows, outputs · inputs) into a stack. Recorded rows cannot be reshaped."""
    inputs = architecture.inputs
    if is_by_output(architecture):
        stack, *others = (table[:, k * inputs : (k + 1) * inputs] for k in range(architecture.outputs))
    else:
        stack, *others = (table[:, k::inputs] for k in range(inputs))
    places = xp.arange(1 + len(others), dtype=xp.int32, device=device(table))
    places = xp.reshape(places, (-1, *[1] * len(architecture.leading_shape), 1, 1))
    for place, matrix in enumerate(others, 1):
        stack = xp.where(places == place, matrix, stack)
    return stack


def _output_delta(xp: Namespace, architecture: Architecture, z: Array, grad: Array) -> Array:
    output = architecture.output
    return output.training_backward(xp, z, output.training_value(xp, z), grad)


def _units(xp: Namespace, architecture: Architecture, x: Array, width: int) -> Array:
    """Return the stack of unit vectors of one side. For a single unit, it is one matrix."""
    like = xp.broadcast_to(x[:, :1], (*architecture.leading_shape, x.shape[0], width))
    return unit_gradients(xp, like) if width > 1 else xp.ones_like(like)


def jacobians(
    xp: Namespace, architecture: Architecture, parameters: Parameters, values: list[Array]
) -> Array:
    """Return the stack J, from the values of a forward pass."""
    x, z = values[0], values[-1]
    if is_by_output(architecture):
        delta = _output_delta(xp, architecture, z, _units(xp, architecture, x, architecture.outputs))
        return backward(xp, architecture, parameters, values, delta, to_inputs=True)[0]

    def outputs(xp: Namespace, x: Array) -> Array:
        return architecture.output.training_value(xp, forward(xp, architecture, parameters, x)[-1])

    tangents = unit_tangents(xp, x)
    return jvp(xp, outputs, x, tangents if architecture.inputs > 1 else tangents[0, ...])[1]


def gradient(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    x: Array,
    residuals: Array,
    delta: Array | None = None,
) -> Parameters:
    """Return the derivative of Σ R J by the parameters, for the fixed stack R of `residuals`.

    `delta` is dE/dz of a loss on the values, whose gradient is then added in the same pass.
    """
    count = min(architecture.inputs, architecture.outputs)
    units = _units(xp, architecture, x, count)
    seeds, directions = (units, residuals) if is_by_output(architecture) else (residuals, units)
    if delta is not None:
        delta = xp.broadcast_to(delta if count == 1 else delta / count, seeds.shape)

    def backpropagate(xp: Namespace, duals: tuple[Array, Array, Array]) -> Parameters:
        x, seeds, extra = duals
        values = forward(xp, architecture, parameters, x)
        grad = _output_delta(xp, architecture, values[-1], seeds)
        grad = grad if delta is None else grad + extra  # `extra` is 0, with the tangent δ
        grads = backward(xp, architecture, parameters, values, grad)
        return gradients(xp, architecture, parameters, values, grads)

    primal = xp.broadcast_to(x, directions.shape), seeds, xp.zeros_like(seeds)
    _, found = jvp(xp, backpropagate, primal, (directions, None, delta))
    return found if count == 1 else {name: xp.sum(each, axis=0) for name, each in found.items()}
