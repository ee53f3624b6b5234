"""Activations a = f(z) and output functions, each beside its derivative."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, ClassVar, Self

from .. import arguments
from ..backends import Array, Namespace
from ..schemas import Saved, Schema
from .duals import entrywise_derivative


@dataclass(frozen=True)
class Activation(Saved):
    """An activation function of your own.

    Write it against the Array API namespace ``xp``. It then runs on every backend and engine.

    Parameters
    ----------
    name : str
        Its name in messages and in saved files.
    value : callable
        ``value(xp, z)`` returns f(z), entry by entry.
    derivative : callable, optional
        ``derivative(xp, z, a)`` returns f'(z), and may use ``a = f(z)``. By default it is worked out from
        `value`. One that you give is checked against that, when a network is made.
    gain : float, default 1
        A factor on the initial weights of the layer before it. Use √2 if it cuts off half of its inputs.
    exact : bool, default True
        False declares that `derivative` is a surrogate, as in a straight-through estimator, and unchecked.

    Examples
    --------
    >>> import anymlp
    >>> softsign = anymlp.Activation("softsign", lambda xp, z: z / (1 + xp.abs(z)))
    >>> net = anymlp.MLP([3, 16, 1], activation=softsign)
    """

    name: str
    value: Callable[[Namespace, Array], Array] = field(repr=False)
    derivative: Callable[[Namespace, Array, Array], Array] | None = field(default=None, repr=False)
    _: KW_ONLY
    gain: float = field(default=1.0, repr=False)
    exact: bool = field(default=True, repr=False)

    _schema: ClassVar[Schema] = Schema("Activation", "name value derivative gain", exact=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str):
            raise TypeError(f"an activation's name must be text, not {self.name!r}")
        arguments.function("an activation's value", self.value)
        if self.derivative is not None:
            arguments.function("an activation's derivative", self.derivative)
        arguments.real("gain", self.gain, above=0)
        arguments.flag("exact", self.exact)

    def as_name(self) -> str:
        """Return the name, as text that stands for the whole activation when it is passed back in."""
        return ActivationName(self)


class BuiltIn:
    """An activation or a loss that its name and settings describe in full."""

    name: str
    settings: dict[str, float]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and (other.name, other.settings) == (self.name, self.settings)

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value!r}' for name, value in self.settings.items())})"


@dataclass(frozen=True, eq=False, repr=False)
class BuiltInActivation(BuiltIn, Activation):
    settings: dict[str, float] = field(default_factory=dict)

    def __reduce__(self) -> tuple[Any, ...]:
        return built_in, (self.name, self.settings)


class ActivationName(str):
    """An activation's name, as a network reports it. Passed back in, it stands for the whole activation."""

    activation: Activation

    def __new__(cls, activation: Activation) -> Self:
        name = super().__new__(cls, activation.name)
        name.activation = activation
        return name

    def __reduce__(self) -> tuple[Any, ...]:
        return ActivationName, (self.activation,)

    def __eq__(self, other: object) -> bool:
        return (
            self.activation == other.activation if isinstance(other, ActivationName) else str(self) == other
        )

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        has_defaults = isinstance(self.activation, BuiltIn) and self.activation == built_in(str(self), {})
        return repr(str(self) if has_defaults else self.activation)


def logistic(xp: Namespace, z: Array) -> Array:
    """1 / (1 + exp(-z)), in a form whose exponential cannot overflow."""
    small = xp.exp(-xp.abs(z))
    return xp.where(z > 0, 1.0, small) / (1 + small)  # at 0 the left piece, as for the derivative of abs


def log_one_plus_exp(xp: Namespace, z: Array) -> Array:
    return xp.maximum(z, 0.0) + xp.log1p(xp.exp(-xp.abs(z)))


def sigmoid(threshold: float = 0.0) -> Activation:
    """Make the logistic activation 1 / (1 + exp(-(z - threshold))).

    Parameters
    ----------
    threshold : float, default 0
        The z at which it is one half.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([2, 2, 1], activation=anymlp.sigmoid(0.5))
    """
    threshold = arguments.real("threshold", threshold)
    return BuiltInActivation(
        "sigmoid",
        lambda xp, z: logistic(xp, z - threshold if threshold else z),
        lambda xp, z, a: a * (1 - a),
        {"threshold": threshold},
        gain=2.0,
    )


def tanh() -> Activation:
    return BuiltInActivation("tanh", lambda xp, z: xp.tanh(z), lambda xp, z, a: 1 - a * a)


_RECTIFIER_GAIN = math.sqrt(2)  # makes up for the half of the signal that is cut off


def relu() -> Activation:
    return BuiltInActivation(
        "relu",
        lambda xp, z: xp.maximum(z, 0.0),
        lambda xp, z, a: xp.astype(a > 0, a.dtype),
        gain=_RECTIFIER_GAIN,
    )


def leaky_relu(slope: float = 0.01) -> Activation:
    """Make the activation that is z where z is positive, and ``slope * z`` elsewhere.

    Parameters
    ----------
    slope : float, default 0.01
        From 0 to 1.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([3, 16, 1], activation=anymlp.leaky_relu(0.2))
    """
    slope = arguments.real("slope", slope, at_least=0, at_most=1)
    return BuiltInActivation(
        "leaky_relu",
        lambda xp, z: xp.maximum(z, slope * z),
        lambda xp, z, a: xp.maximum(xp.astype(a > 0, a.dtype), slope),
        {"slope": slope},
        gain=_RECTIFIER_GAIN,
    )


def silu() -> Activation:
    def derivative(xp: Namespace, z: Array, a: Array) -> Array:
        gate = logistic(xp, z)
        return gate + a * (1 - gate)

    return BuiltInActivation("silu", lambda xp, z: z * logistic(xp, z), derivative, gain=_RECTIFIER_GAIN)


def gelu() -> Activation:
    """z (1 + tanh(√(2/π) (z + 0.044715 z³))) / 2."""
    scale, cubic = math.sqrt(2 / math.pi), 0.044715

    def gate(xp: Namespace, z: Array) -> tuple[Array, Array]:
        square = xp.minimum(xp.abs(z), 10.0) ** 2  # the gate is 0 or 1 from there on, and z³ might overflow
        return 0.5 + 0.5 * xp.tanh(z * (scale + scale * cubic * square)), square

    def derivative(xp: Namespace, z: Array, a: Array) -> Array:
        share, square = gate(xp, z)
        return share + a * (1 - share) * (2 * scale + 6 * scale * cubic * square)

    return BuiltInActivation("gelu", lambda xp, z: z * gate(xp, z)[0], derivative, gain=_RECTIFIER_GAIN)


def softplus() -> Activation:
    return BuiltInActivation(
        "softplus", log_one_plus_exp, lambda xp, z, a: logistic(xp, z), gain=_RECTIFIER_GAIN
    )


def sine(frequency: float | None = None) -> Activation:
    """Make the activation sin(frequency · z), for signals with fine detail such as images and sound.

    Parameters
    ----------
    frequency : float, optional
        If it is given, the network starts as a SIREN does (Sitzmann et al., 2020, who use 30). Its first
        layer then spans many periods, and the higher the frequency, the finer the detail that it can fit.
        The frequency also multiplies the effect of each step, so at 30 train with ``Adam(1e-4)``, as they do.
        Without it, the activation is sin z, with the usual start.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([2, 128, 128, 3], activation=anymlp.sine(frequency=30))
    """
    omega = 1.0 if frequency is None else arguments.real("frequency", frequency, above=0)

    def times_omega(z: Array) -> Array:
        return z if omega == 1 else omega * z

    return BuiltInActivation(
        "sine",
        lambda xp, z: xp.sin(times_omega(z)),
        lambda xp, z, a: times_omega(xp.cos(times_omega(z))),
        {} if frequency is None else {"frequency": omega},
        gain=math.sqrt(2) / omega,
    )


def identity() -> Activation:
    return BuiltInActivation("identity", lambda xp, z: z, lambda xp, z, a: 1.0)


ACTIVATIONS: dict[str, Callable[..., Activation]] = {
    make.__name__: make for make in (sigmoid, tanh, relu, leaky_relu, silu, gelu, softplus, sine, identity)
}


_BY_NAME = {name: make() for name, make in ACTIVATIONS.items()}


def built_in(name: str, settings: dict[str, float]) -> Activation:
    arguments.choice("activation", name, ACTIVATIONS)
    return ACTIVATIONS[name](**settings) if settings else _BY_NAME[name]


def find_activation(activation: str | Activation) -> Activation:
    if not isinstance(activation, (str, Activation)):
        raise TypeError(f"activation must be a name or an anymlp.Activation, not {activation!r}")
    if isinstance(activation, ActivationName):
        return activation.activation
    return activation if isinstance(activation, Activation) else built_in(activation, {})


def is_rectifier(activation: Activation) -> bool:
    """Whether it is a built-in one with f(c z) = c f(z) for any c > 0."""
    return isinstance(activation, BuiltIn) and activation.name in ("relu", "leaky_relu")


def activation_backward(xp: Namespace, activation: Activation, z: Array, a: Array, grad: Array) -> Array:
    """Apply the chain rule: return dE/dz from `grad`, which is dE/da."""
    if activation.derivative is None:
        return grad * entrywise_derivative(xp, activation.value, z)
    derivative = activation.derivative(xp, z, a)
    return grad if isinstance(derivative, float) and derivative == 1 else grad * derivative


@dataclass(frozen=True)
class Output:
    """The function after the last layer: softmax, exp, or any activation."""

    source: str | Activation  # "softmax", "exp" or the activation
    kind: str | None  # a built-in's name; None for a user's activation, whatever it is called
    value: Callable[[Namespace, Array], Array] = field(repr=False)
    training_value: Callable[[Namespace, Array], Array] = field(repr=False)  # like `value`, but no overflow
    # (xp, z, a, dE/da) -> dE/dz
    backward: Callable[[Namespace, Array, Array, Array], Array] = field(repr=False)
    training_backward: Callable[[Namespace, Array, Array, Array], Array] = field(repr=False)
    default_loss: str = "squared_error"
    threshold: float = 0.0

    @property
    def name(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.as_name()


def softmax_parts(xp: Namespace, z: Array) -> tuple[Array, Array, Array]:
    """Return z less its largest entry, the exponentials of that, and their sum. None can overflow."""
    shifted = z - xp.max(z, axis=-1, keepdims=True)
    powers = xp.exp(shifted)
    return shifted, powers, xp.sum(powers, axis=-1, keepdims=True)


def softmax(xp: Namespace, z: Array) -> Array:
    _, powers, total = softmax_parts(xp, z)
    return powers / total


def _softmax_backward(xp: Namespace, z: Array, a: Array, grad: Array) -> Array:
    return a * (grad - xp.sum(grad * a, axis=-1, keepdims=True))


def exp_limit(xp: Namespace, dtype: Any) -> float:
    """Return the z above which training continues exp as a line, so that squared gradients stay finite."""
    return math.log(float(xp.finfo(dtype).max)) / 3


def limited_exp_derivative(xp: Namespace, z: Array) -> Array:
    return xp.exp(xp.minimum(z, exp_limit(xp, z.dtype)))


def limited_exp(xp: Namespace, z: Array) -> Array:
    return limited_exp_derivative(xp, z) * (1 + xp.maximum(z - exp_limit(xp, z.dtype), 0.0))


_OUTPUTS_ONLY = {
    "softmax": Output(
        "softmax", "softmax", softmax, softmax, _softmax_backward, _softmax_backward, "cross_entropy"
    ),
    "exp": Output(
        "exp",
        "exp",
        lambda xp, z: xp.exp(z),
        limited_exp,
        lambda xp, z, a, grad: grad * a,
        lambda xp, z, a, grad: grad * limited_exp_derivative(xp, z),
        "poisson",
    ),
}


def find_output(output: str | Activation) -> Output:
    if not isinstance(output, Activation | ActivationName):
        arguments.choice("output", output, [*_OUTPUTS_ONLY, *ACTIVATIONS])
        if output in _OUTPUTS_ONLY:
            return _OUTPUTS_ONLY[output]
    activation = find_activation(output)
    kind, settings = (activation.name, activation.settings) if isinstance(activation, BuiltIn) else (None, {})

    def backward(xp: Namespace, z: Array, a: Array, grad: Array) -> Array:
        return activation_backward(xp, activation, z, a, grad)

    value, threshold = activation.value, settings.get("threshold", 0.0)
    return Output(activation, kind, value, value, backward, backward, threshold=threshold)
