"""The squared error as E = ½ ‖r‖², with the derivatives of the residuals r that least squares needs."""

from collections.abc import Sequence

from ..backends import Array, Namespace
from .architecture import Architecture, Parameters
from .objective import Batch, targets_like
from .propagation import Layer, backward, errors_by_output, forward, gradients, member_outputs


def _weighted(xp: Namespace, batch: Batch, rows: Array) -> Array:
    """Rows, on the last axis but one, times the roots of their weights."""
    if batch.weights is None:
        return rows
    return xp.where(batch.weights > 0, rows, 0.0) * xp.sqrt(batch.weights)


def _target_roots(xp: Namespace, batch: Batch) -> Array:
    return 1.0 if batch.target_weights is None else xp.sqrt(batch.target_weights)


def residuals(xp: Namespace, batch: Batch, a: Array) -> Array:
    return _weighted(xp, batch, a - targets_like(xp, batch.y, a)) * _target_roots(xp, batch)


def residuals_and_slopes(
    xp: Namespace, architecture: Architecture, parameters: Parameters, batch: Batch
) -> tuple[Array, Parameters]:
    """r as (outputs, rows), and each parameter's dr/dw with those two axes in front."""
    layers = forward(xp, architecture, parameters, batch.x)
    a, errors = errors_by_output(xp, architecture, parameters, layers)
    if batch.target_weights is not None:
        errors = [error * _target_roots(xp, batch).mT[..., None] for error in errors]
    # The Jacobian is the gradient of each row as a batch of its own.
    alone = [layer._replace(x=layer.x[:, None, :]) for layer in layers]
    slopes = gradients(xp, alone, [_weighted(xp, batch, error)[..., None, :] for error in errors])
    return residuals(xp, batch, a).mT, slopes


def output_layer_rows(
    xp: Namespace, architecture: Architecture, parameters: Parameters, batch: Batch
) -> Array:
    """[x, 1, r] of the last layer. Under an identity output, r is linear in that layer's parameters."""
    last: Layer = forward(xp, architecture, parameters, batch.x)[-1]
    inputs = xp.concat([last.x, xp.ones_like(last.x[:, :1])], axis=1)
    return xp.concat([_weighted(xp, batch, inputs), residuals(xp, batch, last.z)], axis=1)


def bend_gradient(
    xp: Namespace, architecture: Architecture, path: Sequence[Parameters], batch: Batch
) -> Parameters:
    """Jᵀ (r₋ - 2 r + r₊), for three evenly spaced parameters and the Jacobian J at the middle ones."""
    before, parameters, after = path
    layers = forward(xp, architecture, parameters, batch.x)
    a = architecture.output.value(xp, layers[-1].z)
    ends = [member_outputs(xp, architecture, each, batch.x) - a for each in (before, after)]
    bend = _weighted(xp, batch, _weighted(xp, batch, ends[0] + ends[1]))  # once for r, and once for J
    error = architecture.output.pull_back(xp, layers[-1].z, a, bend * _target_roots(xp, batch) ** 2)
    return gradients(xp, layers, backward(xp, architecture, parameters, layers, error))
