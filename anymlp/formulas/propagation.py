"""The forward pass and backpropagation."""

from collections.abc import Sequence
from typing import NamedTuple

from array_api_compat import device

from ..backends import Array, Namespace, over_rows
from .activations import activate, through_derivative
from .architecture import Architecture, Parameters


class Layer(NamedTuple):
    """What the forward pass leaves for the backward pass. The last layer stops at z."""

    x: Array  # (rows, inputs)
    z: Array  # (rows, outputs)
    a: Array | None = None
    mask: Array | None = None  # dropout's factor on a


def forward(
    xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array, masks: Sequence[Array] = ()
) -> list[Layer]:
    """z = W x + c and a = f(z), layer by layer."""
    layers = []
    for index, (weights, bias) in enumerate(zip(parameters["weights"], parameters["biases"], strict=True)):
        z = x @ weights + bias
        if index == len(architecture.activations):
            layers.append(Layer(x, z))
            break
        a = activate(xp, architecture.activations[index], z)
        mask = masks[index] if masks else None
        layers.append(Layer(x, z, a, mask))
        x = a if mask is None else a * mask
    return layers


def member_outputs(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    return architecture.output.value(xp, forward(xp, architecture, parameters, x)[-1].z)


def logits(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    z = forward(xp, architecture, parameters, x)[-1].z
    return xp.mean(z, axis=0) if architecture.members else z


def outputs(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """The members' average, if there are members."""
    each = member_outputs(xp, architecture, parameters, x)
    return xp.mean(each, axis=0) if architecture.members else each


def backward(
    xp: Namespace, architecture: Architecture, parameters: Parameters, layers: list[Layer], error: Array
) -> list[Array]:
    """Each row's δ = dE/dz in every layer, from that of the last: δ_j = f'(z_j) Σ_k w_kj δ_k."""
    errors = [error]
    for index in reversed(range(len(layers) - 1)):
        _, z, a, mask = layers[index]
        error = error_at_inputs(parameters["weights"][index + 1], error)
        error = error if mask is None else error * mask
        error = through_derivative(xp, architecture.activations[index], z, a, error)
        errors.append(error)
    return errors[::-1]


def error_at_inputs(weights: Array, error: Array) -> Array:
    """dE/dx of a layer, from its δ. For the first layer, that is the gradient by the network's inputs."""
    return error @ weights.mT


def gradients(xp: Namespace, layers: list[Layer], errors: list[Array]) -> Parameters:
    """dE/dw_ji = Σ_rows δ_j x_i and dE/dc_j = Σ_rows δ_j."""
    return {
        "weights": tuple(layer.x.mT @ error for layer, error in zip(layers, errors, strict=True)),
        "biases": tuple(over_rows(xp.sum, error) for error in errors),
    }


def errors_by_output(
    xp: Namespace, architecture: Architecture, parameters: Parameters, layers: list[Layer]
) -> tuple[Array, list[Array]]:
    """The outputs a, and each layer's da/dz, with a new first axis that says of which output."""
    z, count = layers[-1].z, architecture.sizes[-1]
    a = architecture.output.value(xp, z)
    numbers = xp.arange(count, device=device(z))
    picks = xp.astype(xp.reshape(numbers, (count, *[1] * z.ndim)) == numbers, z.dtype)
    error = architecture.output.pull_back(xp, z, a, xp.broadcast_to(picks, (count, *z.shape)))
    return a, backward(xp, architecture, parameters, layers, error)


def input_slopes(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    """The derivative of each output by each input, (rows, outputs, inputs)."""
    _, errors = errors_by_output(xp, architecture, parameters, forward(xp, architecture, parameters, x))
    slopes = error_at_inputs(parameters["weights"][0], errors[0])
    return xp.permute_dims(xp.mean(slopes, axis=1) if architecture.members else slopes, (1, 0, 2))
