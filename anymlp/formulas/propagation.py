"""The forward pass and backpropagation: two loops over the layers, and what follows from them."""

from collections.abc import Callable
from typing import Any

from ..backends import Array, Namespace
from .architecture import Architecture, PlacedLayer
from .duals import jvp, unit_tangents
from .indexing import where_touched
from .layers import Parameters


def _apply(
    formula: Callable[..., Any], xp: Namespace, placed: PlacedLayer, parameters: Parameters, *arrays: Array
) -> Any:
    """Call one of a layer's formulas, with the layer's own parameters and at the layer's precision."""
    own = {own: parameters.get(name) for own, name in placed.names.items()}
    if placed.precision and hasattr(xp, "matmul_precision"):  # only compiled code can round
        with xp.matmul_precision(placed.precision):
            return formula(xp, own, *arrays)
    return formula(xp, own, *arrays)


def forward_through(xp: Namespace, placed: PlacedLayer, parameters: Parameters, x: Array) -> Array:
    return _apply(placed.layer.forward, xp, placed, parameters, x)


def forward(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> list[Array]:
    """Return the input of each layer, and then the output of the last: the logits z."""
    values = [x]
    for placed in architecture.placed:
        y = forward_through(xp, placed, parameters, values[-1])
        values.append(y if placed.shortcut is None else y + values[placed.shortcut])
    return values


def backward(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    values: list[Array],
    grad: Array,
    to_inputs: bool = False,
) -> list[Array]:
    """Return dE/dv for each v of `forward`'s values, from `grad`, that of the last.

    Unless `to_inputs` is set, it stops where no parameter needs more, and leaves None before that.
    """
    grads: list[Array] = [*[None] * len(architecture.placed), grad]
    for index in reversed(range(0 if to_inputs else architecture.first_trained + 1, len(grads) - 1)):
        placed = architecture.placed[index]
        grad = _apply(placed.layer.backward, xp, placed, parameters, values[index], values[index + 1], grad)
        for end in architecture.shortcuts.get(index, ()):
            grad = grad + grads[end + 1]
        grads[index] = grad
    return grads


def gradients(
    xp: Namespace, architecture: Architecture, parameters: Parameters, values: list[Array], grads: list[Array]
) -> Parameters:
    """Return dE/dp for each trained parameter p, summed over the rows."""
    found = dict.fromkeys(architecture.trained)
    for index, placed in enumerate(architecture.placed):
        if placed.is_trained:
            x, y, grad = values[index], values[index + 1], grads[index + 1]
            for own, gradient in _apply(placed.layer.gradients, xp, placed, parameters, x, y, grad).items():
                found[placed.names[own]] = gradient
    return found


def add_gradients(
    xp: Namespace, architecture: Architecture, total: Parameters, more: Parameters
) -> Parameters:
    sums = {name: total[name] + more[name] for name in total}
    return sums | {
        n: where_touched(xp, more[n], sums[n], total[n]) for n in architecture.tables if n in total
    }


def member_outputs(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    return architecture.output.value(xp, forward(xp, architecture, parameters, x)[-1])


def outputs(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """Return the network's outputs, (rows, outputs), averaged over any members."""
    each = member_outputs(xp, architecture, parameters, x)
    return xp.mean(each, axis=0) if architecture.members else each


def logits(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """Return the last layer's z, (rows, outputs), averaged over any members."""
    z = forward(xp, architecture, parameters, x)[-1]
    return xp.mean(z, axis=0) if architecture.members else z


def backward_from_outputs(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    values: list[Array],
    grad: Array,
    to_inputs: bool = False,
) -> list[Array]:
    """Like `backward`, but `grad` is the derivative by the outputs, after the output function."""
    z, output = values[-1], architecture.output
    delta = output.backward(xp, z, output.value(xp, z), grad)
    return backward(xp, architecture, parameters, values, delta, to_inputs)


def unit_gradients(xp: Namespace, z: Array) -> Array:
    """Return each output's derivative by all outputs, (outputs, *z.shape): a Jacobian starts from them."""
    return xp.broadcast_to(unit_tangents(xp, z), (z.shape[-1], *z.shape))


def jacobian(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """Return the derivative of each output by each input, (rows, outputs, inputs)."""
    values = forward(xp, architecture, parameters, x)
    seeds = unit_gradients(xp, values[-1])
    found = backward_from_outputs(xp, architecture, parameters, values, seeds, to_inputs=True)[0]
    return xp.permute_dims(xp.mean(found, axis=1) if architecture.members else found, (1, 0, 2))


def hessian(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """Return the second derivatives, (rows, outputs, inputs, inputs): the Jacobian's, along each input."""
    _, found = jvp(xp, lambda xp, x: jacobian(xp, architecture, parameters, x), x, unit_tangents(xp, x))
    return xp.astype(xp.permute_dims(found, (1, 2, 0, 3)), x.dtype, copy=True)  # `jvp` gives a read-only view
