"""What training minimises: the weighted loss of a batch and the L2 penalty, with their gradients."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from array_api_compat import device

from ..backends import Array, Namespace
from .architecture import Architecture, Group, Parameters
from .losses import Loss, output_error, row_losses
from .propagation import backward, forward, gradients
from .scaling import Scale, to_user


class Batch(NamedTuple):
    x: Array  # (rows, inputs)
    y: Array  # (rows, outputs), or a column of integer labels
    weights: Array | None  # a column, or one for each member on a leading axis
    target_weights: Array | None = None  # (rows, outputs): a factor on each term of the loss


def is_zero(number: Any) -> bool:
    """Whether a term can be skipped. A recorded number never can: one program serves all its values."""
    return isinstance(number, float) and number == 0


def targets_like(xp: Namespace, y: Array, z: Array) -> Array:
    """Labels become one-hot rows."""
    if y.dtype == z.dtype:
        return y
    return xp.astype(y == xp.arange(z.shape[-1], dtype=y.dtype, device=device(y)), z.dtype)


def _in_units(xp: Namespace, z: Array, units: Scale | None) -> Array:
    """In the dtype of `units`, which is float64 where the targets have a large offset."""
    return z if units is None else to_user(xp, z, units, units.mean.dtype)


def _total(xp: Namespace, architecture: Architecture, loss: Loss, batch: Batch, z: Array) -> Array:
    losses = row_losses(xp, architecture.output, loss, z, targets_like(xp, batch.y, z), batch.target_weights)
    losses, weights = xp.astype(losses, batch.x.dtype, copy=False), batch.weights
    if weights is not None:
        losses = xp.where(weights > 0, losses, 0.0) * weights  # a row that does not count may overflow
    return xp.sum(losses, axis=(-2, -1))


def batch_loss(
    xp: Namespace,
    architecture: Architecture,
    loss: Loss,
    parameters: Parameters,
    batch: Batch,
    units: Scale | None,
) -> Array:
    """E. With `units`, the loss compares outputs and targets in the user's units."""
    z = _in_units(xp, forward(xp, architecture, parameters, batch.x)[-1].z, units)
    return _total(xp, architecture, loss, batch, z)


def batch_loss_and_gradient(
    xp: Namespace,
    architecture: Architecture,
    loss: Loss,
    parameters: Parameters,
    batch: Batch,
    units: Scale | None,
    factor: Any,
    masks: Sequence[Array] = (),
) -> tuple[Array, Parameters]:
    """E, and the gradient of `factor * E`."""
    layers = forward(xp, architecture, parameters, batch.x, masks)
    z = _in_units(xp, layers[-1].z, units)
    batch = batch._replace(y=targets_like(xp, batch.y, z))  # once, for the gradient and the value
    error = output_error(xp, architecture.output, loss, z, batch.y) * factor
    error = error if units is None else xp.astype(error * units.deviation, batch.x.dtype, copy=False)
    error = error if batch.weights is None else error * batch.weights
    error = error if batch.target_weights is None else error * batch.target_weights
    value = _total(xp, architecture, loss, batch, z)
    return value, gradients(xp, layers, backward(xp, architecture, parameters, layers, error))


def with_penalty(
    xp: Namespace,
    groups: Mapping[str, Group],
    parameters: Parameters,
    value: Array,
    gradient: Parameters,
    strength: Any,
    factor: Any,
) -> tuple[Array, Parameters]:
    """Add `strength / 2 · ΣW²` to E, and its derivative to the gradient of `factor * E`."""
    gradient = dict(gradient)
    for name, arrays in parameters.items():
        if (share := groups[name].penalty_factor) and strength is not None and not is_zero(strength):
            squares = sum(xp.sum(w * w, axis=(-2, -1), keepdims=True) for w in arrays)
            value = value + (0.5 * share * strength * squares)[..., 0, 0]
            gradient[name] = tuple(
                g + strength * factor * share * w for g, w in zip(gradient[name], arrays, strict=True)
            )
    return value, gradient


def add_gradients(first: Parameters, second: Parameters) -> Parameters:
    return {name: tuple(a + b for a, b in zip(first[name], second[name], strict=True)) for name in first}
