"""What training minimises: the weighted loss of a batch and the L2 penalty, with their gradients."""

from typing import Generic, NamedTuple, TypeVar

from array_api_compat import device

from ..backends import Array, Namespace
from . import derivative_loss
from .architecture import Architecture
from .dropout import DropoutScalars, dropout_masks
from .layers import Parameters
from .losses import Loss, output_delta, row_losses
from .propagation import backward, forward, gradients
from .scaling import Scale, Scaling, to_scaled, to_user
from .sparse import SparseMatrix, SparseRows

Matrix = TypeVar("Matrix")
Scalar = Array  # a Python number or a recorded one, or an array with an entry for each member or step


class Examples(NamedTuple, Generic[Matrix]):
    """Inputs, targets and their weights: matrices with a row for each example."""

    x: Matrix  # (rows, inputs), or `SparseRows`
    y: Matrix  # (rows, outputs), or a column of class labels
    sample_weights: Matrix | None = None  # a column, or one for each member
    target_weights: Matrix | None = None  # (rows, outputs): a factor on each term of the loss
    ids: Matrix | None = None  # a column of numbers from which dropout makes each row's masks
    gradients: Matrix | None = None  # (rows, outputs · inputs): targets for each row's Jacobian
    gradient_weights: Matrix | None = None  # likewise: a factor on each of their squared errors


class LossAndGradient(NamedTuple):
    loss: Scalar  # E, with an entry for each member
    gradient: Parameters


class GradientScalars(NamedTuple):
    """The numbers on which the gradient of one batch depends. They are inputs of the compiled code."""

    factor: Scalar  # the gradient is that of factor * E
    dropout: DropoutScalars | None = None


def is_zero(number: Scalar) -> bool:
    """Whether a term can be skipped. A recorded number never can: one program serves all its values."""
    return isinstance(number, float) and number == 0


def targets_like(xp: Namespace, y: Array, z: Array) -> Array:
    """Turn integer class labels into one-hot rows like `z`. Other targets stay as they are."""
    if y.dtype != xp.int32:
        return y
    return xp.astype(y == xp.arange(z.shape[-1], dtype=y.dtype, device=device(y)), z.dtype)


def gather(xp: Namespace, tables: Examples[Array], rows: Array) -> Examples[Array]:
    """Pick a batch out of all examples. Members' sample weights move to a leading axis."""
    if isinstance(tables.x, SparseRows):
        batch = gather(xp, tables._replace(x=tables.x.spans), rows)
        return batch._replace(x=tables.x._replace(spans=batch.x))
    x, y, weights, target_weights, ids, *more = (t if t is None else xp.take(t, rows, axis=0) for t in tables)
    if weights is not None and weights.shape[-1] > 1:
        weights = weights.mT[..., None]
    return Examples(x, y, weights, target_weights, rows[:, None] if ids is None else ids, *more)


class Objective(NamedTuple):
    """A network's architecture with its loss.

    The methods take `units`: the scaling that the batch has not had. They apply it to the inputs, and undo it
    on the last layer's z, so that the loss compares outputs and targets in the user's units. If the batch
    has gradients, which are always in scaled units, the loss on those is added.
    """

    architecture: Architecture
    loss: Loss
    loss_scale: float = 1.0  # solvers see the loss divided by it

    def value(self, xp: Namespace, parameters: Parameters, batch: Examples[Array], units: Scaling) -> Array:
        """Return E, the sum of the weighted losses of the batch's rows."""
        values = forward(xp, self.architecture, parameters, self.inputs(xp, batch, units))
        z = in_units(xp, values[-1], units.targets)
        losses = None if batch.gradients is None else self._on_gradients(xp, parameters, batch, values)[0]
        return self._total(xp, batch, z, targets_like(xp, batch.y, z), losses)

    def value_and_gradient(
        self,
        xp: Namespace,
        parameters: Parameters,
        batch: Examples[Array],
        units: Scaling,
        scalars: GradientScalars,
    ) -> LossAndGradient:
        """Return E, and the gradient of `scalars.factor * E`."""
        architecture = self.architecture
        if scalars.dropout:
            parameters = {**parameters, **dropout_masks(xp, scalars.dropout, batch.ids, architecture)}
        values = forward(xp, architecture, parameters, self.inputs(xp, batch, units))
        z = in_units(xp, values[-1], units.targets)
        y = targets_like(xp, batch.y, z)
        delta = self.delta(xp, z, y, units.targets, scalars.factor)
        delta = delta if batch.sample_weights is None else delta * batch.sample_weights
        delta = delta if batch.target_weights is None else delta * batch.target_weights
        if batch.gradients is not None:
            losses, residuals = self._on_gradients(xp, parameters, batch, values)
            residuals = weighted(xp, residuals, batch.sample_weights) * scalars.factor
            gradient = derivative_loss.gradient(xp, architecture, parameters, values[0], residuals, delta)
            return LossAndGradient(self._total(xp, batch, z, y, losses), gradient)
        total = self._total(xp, batch, z, y)
        grads = backward(xp, architecture, parameters, values, delta)
        return LossAndGradient(total, gradients(xp, architecture, parameters, values, grads))

    def inputs(self, xp: Namespace, batch: Examples[Array], units: Scaling) -> Array:
        if isinstance(batch.x, SparseRows):
            return SparseMatrix(xp, batch.x, self.architecture.inputs)
        return to_scaled(xp, batch.x, units.inputs, getattr(xp, self.architecture.input_dtype))

    def delta(self, xp: Namespace, z: Array, y: Array, units: Scale | None, factor: Scalar) -> Array:
        """Return the derivative of `factor * E` by the last layer's output, before `units` made it `z`."""
        delta = output_delta(xp, self.architecture.output, self.loss, z, y) * factor
        if units is None:
            return delta
        return xp.astype(delta * units.deviation, getattr(xp, self.architecture.dtype), copy=False)

    def _on_gradients(
        self, xp: Namespace, parameters: Parameters, batch: Examples[Array], values: list[Array]
    ) -> tuple[Array, Array]:
        """Return each row's loss on its gradients, and the derivative of that by the network's."""
        architecture = self.architecture
        targets = derivative_loss.stacked(xp, architecture, batch.gradients)
        errors = derivative_loss.jacobians(xp, architecture, parameters, values) - targets
        residuals = errors * derivative_loss.stacked(xp, architecture, batch.gradient_weights)
        losses = xp.sum(0.5 * errors * residuals, axis=-1, keepdims=True)
        return xp.sum(losses, axis=0) if losses.ndim > values[-1].ndim else losses, residuals

    def _total(
        self, xp: Namespace, batch: Examples[Array], z: Array, y: Array, more: Array | None = None
    ) -> Array:
        losses = row_losses(xp, self.architecture.output, self.loss, z, y, batch.target_weights)
        losses = xp.astype(losses, getattr(xp, self.architecture.dtype), copy=False)
        return xp.sum(
            weighted(xp, losses if more is None else losses + more, batch.sample_weights), axis=(-2, -1)
        )

    def with_penalty(
        self, xp: Namespace, parameters: Parameters, found: LossAndGradient, strength: Scalar, factor: Scalar
    ) -> LossAndGradient:
        """Add `strength / 2 · ΣW²` to E, and its derivative to the gradient of `factor * E`."""
        weights = {n: parameters[n] for n, spec in self.architecture.trained.items() if spec.is_weight}
        if is_zero(strength) or not weights:
            return found
        squares: Array = sum(xp.sum(w * w, axis=(-2, -1), keepdims=True) for w in weights.values())
        penalised = {name: found.gradient[name] + strength * factor * w for name, w in weights.items()}
        return LossAndGradient(
            found.loss + (0.5 * strength * squares)[..., 0, 0], {**found.gradient, **penalised}
        )


def weighted(xp: Namespace, rows: Array, weights: Array | None) -> Array:
    """Multiply rows by their weights. A weight of 0 gives 0, even in a row that has overflowed."""
    return rows if weights is None else xp.where(weights > 0, rows, 0.0) * weights


def in_units(xp: Namespace, z: Array, units: Scale | None) -> Array:
    """Undo a scale, in the scale's dtype. That is float64 where the targets have a large offset."""
    return z if units is None else to_user(xp, z, units, units.mean.dtype)
