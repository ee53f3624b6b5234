"""The squared error as E = ½ ‖r‖², with the derivatives of the residuals r that least squares needs."""

from collections.abc import Callable, Sequence
from typing import Protocol

from ..backends import Array, Namespace
from . import derivative_loss
from .architecture import Architecture
from .duals import jvp, unit_tangents
from .layers import Parameters
from .objective import Examples, targets_like, weighted
from .propagation import (
    add_gradients,
    backward_from_outputs,
    forward,
    gradients,
    member_outputs,
    unit_gradients,
)


class Residuals(Protocol):
    """The residuals of an objective, as Levenberg-Marquardt asks for them, a batch at a time."""

    per_row: int  # how many residuals one row of a batch has
    is_linear_in_output_layer: bool  # with one design matrix for all outputs: see `output_layer_rows`

    def rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        """Return [J r], with a row for each residual, and J's columns in the order of the flat parameters."""

    def geodesic_rhs(self, xp: Namespace, path: Sequence[Parameters], batch: Examples[Array]) -> Parameters:
        """Return Jᵀ (r₋ - 2 r + r₊), for three evenly spaced parameters, with J at the middle ones."""

    def output_layer_rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        """Return [J r] for one unit of the last dense layer, with a column of r for each output."""


class ValueResiduals:
    """The `Residuals` of an ordinary fit: the outputs minus their targets."""

    def __init__(self, architecture: Architecture, has_target_weights: bool) -> None:
        self.architecture, self.per_row = architecture, architecture.outputs
        self.is_linear_in_output_layer = (
            architecture.output.kind == "identity"
            and bool(architecture.output_map)
            and not has_target_weights
        )

    def rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        return joined_rows(xp, *residuals_and_jacobian(xp, self.architecture, parameters, batch))

    def geodesic_rhs(self, xp: Namespace, path: Sequence[Parameters], batch: Examples[Array]) -> Parameters:
        architecture, (before, parameters, after) = self.architecture, path
        values = forward(xp, architecture, parameters, batch.x)
        a = architecture.output.value(xp, values[-1])
        ends = [member_outputs(xp, architecture, each, batch.x) - a for each in (before, after)]
        bend = _weighted(xp, batch, _weighted(xp, batch, ends[0] + ends[1]))  # once for r, and once for J
        bend = bend * _target_roots(xp, batch) ** 2
        grads = backward_from_outputs(xp, architecture, parameters, values, bend)
        return gradients(xp, architecture, parameters, values, grads)

    def output_layer_rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        *_, x, z = forward(xp, self.architecture, parameters, batch.x)
        inputs = xp.concat([x, xp.ones_like(x[:, :1])], axis=1)  # dr/dW and dr/dc, under an identity output
        return xp.concat([_weighted(xp, batch, inputs), residuals(xp, batch, z)], axis=1)


class GradientResiduals(ValueResiduals):
    """The `Residuals` of a fit to gradients too. Their rows of [J r] are the values', differentiated by x."""

    def __init__(self, architecture: Architecture, has_target_weights: bool) -> None:
        super().__init__(architecture, has_target_weights)
        self.per_row *= 1 + architecture.inputs
        self.is_linear_in_output_layer &= architecture.outputs == 1  # outputs differ in gradient weights

    def rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        return self._with_derivatives(super().rows, xp, parameters, batch)

    def output_layer_rows(self, xp: Namespace, parameters: Parameters, batch: Examples[Array]) -> Array:
        return self._with_derivatives(super().output_layer_rows, xp, parameters, batch)

    def _with_derivatives(
        self, rows: Callable[..., Array], xp: Namespace, parameters: Parameters, batch: Examples[Array]
    ) -> Array:
        """Return what `rows` gives, which is ordered by output and then by row, and its derivatives' rows."""
        shape = (batch.x.shape[0], self.architecture.outputs, self.architecture.inputs)
        weights = weighted(xp, batch.gradient_weights, batch.sample_weights)
        targets, roots = (
            xp.reshape(xp.permute_dims(xp.reshape(table, shape), (2, 1, 0)), (-1, 1))
            for table in (batch.gradients, xp.sqrt(weights))
        )
        tangents = unit_tangents(xp, batch.x)
        _, found = jvp(xp, lambda xp, x: rows(xp, parameters, Examples(x, batch.y)), batch.x, tangents)
        found = xp.reshape(found, (-1, found.shape[-1]))
        found = xp.concat([found[:, :-1], found[:, -1:] - targets], axis=1)
        return xp.concat([rows(xp, parameters, batch), weighted(xp, found, roots)])

    def geodesic_rhs(self, xp: Namespace, path: Sequence[Parameters], batch: Examples[Array]) -> Parameters:
        architecture = self.architecture
        before, middle, after = (
            derivative_loss.jacobians(xp, architecture, each, forward(xp, architecture, each, batch.x))
            for each in path
        )
        weights = weighted(xp, batch.gradient_weights, batch.sample_weights)
        bend = weighted(xp, before - 2 * middle + after, derivative_loss.stacked(xp, architecture, weights))
        own = derivative_loss.gradient(xp, architecture, path[1], batch.x, bend)
        return add_gradients(xp, architecture, super().geodesic_rhs(xp, path, batch), own)


def joined_rows(xp: Namespace, r: Array, jacobian: Parameters) -> Array:
    """Return [J r], from residuals of any shape and each parameter's dr/dp with those axes in front."""
    joined = xp.concat([xp.reshape(a, (*r.shape, -1)) for a in (*jacobian.values(), r)], axis=-1)
    return xp.reshape(joined, (-1, joined.shape[-1]))


def _weighted(xp: Namespace, batch: Examples[Array], rows: Array) -> Array:
    """Multiply rows, which lie along axis -2, by the roots of their sample weights."""
    if batch.sample_weights is None:
        return rows
    return xp.where(batch.sample_weights > 0, rows, 0.0) * xp.sqrt(batch.sample_weights)


def _target_roots(xp: Namespace, batch: Examples[Array]) -> Array:
    return 1.0 if batch.target_weights is None else xp.sqrt(batch.target_weights)


def residuals(xp: Namespace, batch: Examples[Array], a: Array) -> Array:
    return _weighted(xp, batch, a - targets_like(xp, batch.y, a)) * _target_roots(xp, batch)


def residuals_and_jacobian(
    xp: Namespace, architecture: Architecture, parameters: Parameters, batch: Examples[Array]
) -> tuple[Array, Parameters]:
    """Return r as (outputs, rows), and each parameter's dr/dp with those two axes in front."""
    values = forward(xp, architecture, parameters, batch.x)
    seeds = unit_gradients(xp, values[-1]) * _target_roots(xp, batch)
    grads = backward_from_outputs(xp, architecture, parameters, values, seeds)
    # The Jacobian is the gradient of each row as a batch of its own.
    for index, placed in enumerate(architecture.placed, 1):
        grads[index] = _weighted(xp, batch, grads[index])[..., None, :] if placed.is_trained else None
    jacobian = gradients(xp, architecture, parameters, [value[:, None, :] for value in values], grads)
    return residuals(xp, batch, architecture.output.value(xp, values[-1])).mT, jacobian
