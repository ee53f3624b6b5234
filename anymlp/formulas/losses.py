"""Losses, each beside its gradient. A value has one term for each row and output; E is their sum."""

import functools
import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar

from .. import arguments
from ..backends import Array, Namespace
from ..schemas import Saved, Schema
from .activations import (
    BuiltIn,
    Output,
    limited_exp,
    limited_exp_derivative,
    log_one_plus_exp,
    logistic,
    softmax,
    softmax_parts,
)
from .duals import jvp, unit_tangents


@dataclass(frozen=True)
class Loss(Saved):
    """A loss of your own.

    Write it against the Array API namespace ``xp``. It gets the outputs ``a``, of shape (rows, outputs), and
    the targets ``y``, a matrix of any width. Both are in your own units.

    Parameters
    ----------
    name : str
        Its name in messages and in checkpoints.
    value : callable
        ``value(xp, a, y)`` returns one term or several for each row. Training minimises their sum.
    gradient : callable, optional
        ``gradient(xp, a, y)`` returns the derivative of that sum by ``a``, of shape (rows, outputs). By
        default it is worked out from `value`. One that you give is checked against that, on your targets.
    exact : bool, default True
        False declares that `gradient` is a surrogate. It is not checked.

    Examples
    --------
    >>> import anymlp
    >>> fourth = anymlp.Loss("fourth", lambda xp, a, y: (a - y) ** 4 / 4)
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], loss=fourth, epochs=2)
    """

    name: str
    value: Callable[[Namespace, Array, Array], Array] = field(repr=False)
    gradient: Callable[[Namespace, Array, Array], Array] | None = field(default=None, repr=False)
    _: KW_ONLY
    exact: bool = field(default=True, repr=False)

    _schema: ClassVar[Schema] = Schema("Loss", "name value gradient", exact=False)
    # Whether it takes targets as the user gave them, in any units and of any width, and not standardised.
    _takes_raw_targets: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"a loss's name must be text, not {self.name!r}")
        arguments.function("a loss's value", self.value)
        if self.gradient is not None:
            arguments.function("a loss's gradient", self.gradient)
        arguments.flag("exact", self.exact)

    def _mixes_rows(self) -> bool:
        """Whether a row's terms depend on other rows. Its guard finds that out for a user's loss."""
        return False


@dataclass(frozen=True, eq=False, repr=False)
class BuiltInLoss(BuiltIn, Loss):
    settings: dict[str, float] = field(default_factory=dict, kw_only=True)

    _takes_raw_targets: ClassVar[bool] = False

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(LOSSES[self.name], **self.settings), ()


@dataclass(frozen=True, eq=False, repr=False)
class Likelihood(BuiltInLoss):
    """A loss that belongs to one output and takes its raw z, so that no logarithm of 0 is ever needed."""

    output: str = "identity"
    largest_target: float = 1.0
    allows_zero: bool = True  # whether a target may be 0

    def refuses(self, y: Array) -> Array:
        """Whether each target is outside the loss's domain."""
        return (y < 0 if self.allows_zero else y <= 0) | (y > self.largest_target)

    @property
    def requirement(self) -> str:
        allowed = "0 or more" if self.allows_zero else "above 0"
        allowed = "between 0 and 1" if self.largest_target == 1 else allowed
        return f"the targets of the loss {self.name!r} must be {allowed}"


def squared_error() -> Loss:
    return BuiltInLoss("squared_error", lambda xp, a, y: 0.5 * (a - y) ** 2, lambda xp, a, y: a - y)


def _sign(xp: Namespace, x: Array) -> Array:
    return xp.astype(x > 0, x.dtype) - xp.astype(x < 0, x.dtype)  # xp.sign would make CuPy wait


def absolute_error() -> Loss:
    return BuiltInLoss("absolute_error", lambda xp, a, y: xp.abs(a - y), lambda xp, a, y: _sign(xp, a - y))


def huber(delta: float = 1.0) -> Loss:
    """Make Huber's loss: the squared error while abs(a - y) is within `delta`, and its tangent beyond.

    Parameters
    ----------
    delta : float, default 1
        Where a network scales its targets, it counts their standard deviations.

    Examples
    --------
    >>> import anymlp
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], loss=anymlp.huber(0.5), epochs=2)
    """
    delta = arguments.real("delta", delta, above=0)

    def gradient(xp: Namespace, a: Array, y: Array) -> Array:
        return xp.minimum(xp.maximum(a - y, -delta), delta)

    def value(xp: Namespace, a: Array, y: Array) -> Array:
        slope = gradient(xp, a, y)
        return slope * (a - y - 0.5 * slope)

    return BuiltInLoss("huber", value, gradient, settings={"delta": delta})


def quantile(level: float = 0.5) -> Loss:
    """Make the pinball loss, with which a network learns a quantile of the targets.

    Parameters
    ----------
    level : float, default 0.5
        The share of the targets that is to lie below the output.

    Examples
    --------
    >>> import anymlp
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], loss=anymlp.quantile(0.9), epochs=2)
    """
    level = arguments.real("level", level, above=0, below=1)

    def gradient(xp: Namespace, a: Array, y: Array) -> Array:
        return xp.astype(a > y, a.dtype) * (1 - level) - xp.astype(a < y, a.dtype) * level

    return BuiltInLoss(
        "quantile", lambda xp, a, y: (a - y) * gradient(xp, a, y), gradient, settings={"level": level}
    )


def cross_entropy() -> Loss:
    def value(xp: Namespace, z: Array, y: Array) -> Array:
        shifted, _, total = softmax_parts(xp, z)
        return y * (xp.log(total) - shifted)

    return Likelihood("cross_entropy", value, lambda xp, z, y: softmax(xp, z) - y, "softmax")


def binary_cross_entropy() -> Loss:
    def value(xp: Namespace, z: Array, y: Array) -> Array:
        return y * log_one_plus_exp(xp, -z) + (1 - y) * log_one_plus_exp(xp, z)

    return Likelihood("binary_cross_entropy", value, lambda xp, z, y: logistic(xp, z) - y, "sigmoid")


def _log_unless_zero(xp: Namespace, y: Array) -> Array:
    return xp.log(xp.where(y > 0, y, 1.0))


def poisson() -> Loss:
    """y log(y / a) - y + a with a = exp(z): half the deviance, 0 for a perfect fit."""

    def value(xp: Namespace, z: Array, y: Array) -> Array:
        return y * (_log_unless_zero(xp, y) - z) - y + limited_exp(xp, z)

    return Likelihood("poisson", value, lambda xp, z, y: limited_exp_derivative(xp, z) - y, "exp", math.inf)


def gamma() -> Loss:
    """y / a - log(y / a) - 1 with a = exp(z): half the deviance, 0 for a perfect fit."""

    def value(xp: Namespace, z: Array, y: Array) -> Array:
        return y * limited_exp(xp, -z) - _log_unless_zero(xp, y) + z - 1

    def gradient(xp: Namespace, z: Array, y: Array) -> Array:
        return 1 - y * limited_exp_derivative(xp, -z)

    return Likelihood("gamma", value, gradient, "exp", math.inf, allows_zero=False)


def tweedie(power: float = 1.5) -> Loss:
    """Make the Tweedie loss, for amounts that are often exactly 0, such as insurance claims.

    It is half the Tweedie deviance, and needs ``output="exp"``. The network learns the targets' mean.

    Parameters
    ----------
    power : float, default 1.5
        From 1 to 2: the variance of a target grows as its mean to this power. 1 gives the loss "poisson",
        and 2 gives "gamma".

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([1, 8, 1], output="exp")
    >>> history = net.fit([[0], [1]], [0, 250], loss=anymlp.tweedie(1.3), epochs=2)
    """
    power = arguments.real("power", power, at_least=1, at_most=2)
    if power in (1, 2):
        return poisson() if power == 1 else gamma()
    up, down = 2 - power, power - 1

    def value(xp: Namespace, z: Array, y: Array) -> Array:
        lowest = y * xp.exp(-down * _log_unless_zero(xp, y)) / (up * down)  # makes the loss 0 at a = y
        return limited_exp(xp, up * z) / up + y * limited_exp(xp, -down * z) / down - lowest

    def gradient(xp: Namespace, z: Array, y: Array) -> Array:
        return limited_exp_derivative(xp, up * z) - y * limited_exp_derivative(xp, -down * z)

    return Likelihood("tweedie", value, gradient, "exp", math.inf, settings={"power": power})


LOSSES: dict[str, Callable[[], Loss]] = {
    make.__name__: make
    for make in (
        *(squared_error, absolute_error, huber, quantile),
        *(cross_entropy, binary_cross_entropy, poisson, gamma, tweedie),
    )
}


_BY_NAME = {name: make() for name, make in LOSSES.items()}


def loss_with_output(loss: str | Loss) -> tuple[Loss, str]:
    """Return the loss, and the name of the output function that goes with it."""
    if not isinstance(loss, (str, Loss)):
        raise TypeError(f"loss must be a name or an anymlp.Loss, not {loss!r}")
    found = loss if isinstance(loss, Loss) else _BY_NAME[arguments.choice("loss", loss, LOSSES)]
    return found, found.output if isinstance(found, Likelihood) else "identity"


def find_loss(loss: str | Loss | None, output: Output) -> Loss:
    loss, _ = loss_with_output(output.default_loss if loss is None else loss)
    if isinstance(loss, Likelihood) and loss.output != output.kind:
        raise ValueError(f"the loss {loss.name!r} needs output={loss.output!r}, not {output.name!r}")
    return loss


def _loss_input(xp: Namespace, output: Output, loss: Loss, z: Array) -> Array:
    if isinstance(loss, Likelihood):
        return z - output.threshold if output.threshold else z
    return output.training_value(xp, z)


def row_losses(
    xp: Namespace, output: Output, loss: Loss, z: Array, y: Array, target_weights: Array | None = None
) -> Array:
    """Return each row's share of E, as a column, from the last layer's z."""
    terms = loss.value(xp, _loss_input(xp, output, loss, z), y)
    if target_weights is not None:
        if terms.shape != z.shape:
            raise ValueError(
                f"target_weight needs a term for each output, but {loss.name!r} has others. Use "
                "sample_weight, or pass the weights to your loss as further columns of y"
            )
        terms = terms * target_weights
    return xp.sum(terms, axis=-1, keepdims=True)


def loss_gradient(xp: Namespace, loss: Loss, a: Array, y: Array) -> Array:
    """Return dE/da."""
    assert loss.gradient  # a user's loss gets one from its guard
    return loss.gradient(xp, a, y)


def gradient_by_columns(
    xp: Namespace, value: Callable[..., Array], a: Array, y: Array, one_by_one: bool
) -> Array:
    """Differentiate a loss of independent rows on dual numbers, in one direction for each output."""

    def row_sums(xp: Namespace, arrays: tuple[Array, Array]) -> Array:
        return xp.sum(value(xp, *arrays), axis=-1, keepdims=True)

    units = unit_tangents(xp, a)
    if one_by_one:
        columns = [jvp(xp, row_sums, (a, y), (units[k, ...], None))[1] for k in range(a.shape[-1])]
        return xp.concat(columns, axis=-1)
    _, found = jvp(xp, row_sums, (a, y), (units, None))  # (outputs, ..., rows, 1)
    return xp.permute_dims(found[..., 0], (*range(1, a.ndim), 0))


def output_delta(xp: Namespace, output: Output, loss: Loss, z: Array, y: Array) -> Array:
    """Return δ = dE/dz of the last layer."""
    a = _loss_input(xp, output, loss, z)
    grad = loss_gradient(xp, loss, a, y)
    return grad if isinstance(loss, Likelihood) else output.training_backward(xp, z, a, grad)
