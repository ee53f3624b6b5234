"""The layers of a network, each with its forward pass beside its backward pass."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import ClassVar, Literal, get_args

import numpy as np

from .. import arguments
from ..backends import Array, Namespace, over_rows
from ..schemas import Saved, Schema
from .activations import Activation, activation_backward, find_activation

ParameterRole = Literal["weight", "output_weight", "bias", "gain", "table", "constant"]
Initializer = Callable[[np.random.Generator, tuple[int, int]], Array]
Parameters = Mapping[str, Array]  # by name


@dataclass(frozen=True)
class ParameterSpec:
    """The shape, role and starting value of one parameter of a layer.

    Parameters
    ----------
    shape : tuple of two ints
        Every parameter is a matrix, so a bias is ``(1, units)``. With members, its array has their axis in
        front of these two.
    role : {"weight", "bias", "gain", "table", "constant"}, default "weight"
        L2 and weight decay act on weights and tables alone, and a constant is saved but never trained. A
        step leaves those entries of a table alone whose gradient is 0. A solver sees the weights of the last
        layer that has any as ``"output_weight"``.
    initial : float or callable, optional
        One number for all entries, or ``initial(random, shape)``, which draws them from a NumPy generator.
        By default weights are random, with a deviation that suits ``shape[0]`` inputs, gains are 1, and the
        rest are 0.
    name : str
        Its key in `MLP.parameters`. The network fills it in.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.ParameterSpec((1, 8), "bias", initial=0.5).is_weight
    False
    """

    shape: tuple[int, int]
    role: ParameterRole = "weight"
    initial: float | Initializer | None = field(default=None, repr=False)
    _: KW_ONLY
    name: str = ""

    def __post_init__(self) -> None:
        if not isinstance(self.shape, tuple | list) or len(self.shape) != 2:
            raise ValueError(f"a parameter's shape must be (rows, columns), as (1, 8) is, not {self.shape!r}")
        object.__setattr__(self, "shape", tuple(arguments.integer("a length", n) for n in self.shape))
        arguments.choice("role", self.role, get_args(ParameterRole))
        if self.initial is not None and not callable(self.initial):
            arguments.real("initial", self.initial)

    @property
    def is_weight(self) -> bool:
        """Whether L2 and weight decay act on the whole parameter."""
        return self.role in ("weight", "output_weight")


class Layer(Saved, ABC):
    """One stage of a network. Subclass it for a layer of your own, and pass that to `MLP.from_layers`.

    A layer holds settings only. The network owns the parameters, and hands them over as ``p``, a dict by
    the names from `parameters`. Write the formulas against the Array API namespace ``xp``, so that they run
    on every backend and engine.

    Each row must be computed on its own. Axes count from the end (``axis=-1``, ``x.mT``, ``x[..., :4]``),
    because arrays may have more axes in front, as for members. A new network checks these rules, and compares
    `backward` and `gradients` with the derivatives of `forward`.

    Attributes
    ----------
    exact : bool, default True
        False declares that `backward` and `gradients` are surrogates, which are then not compared.

    Examples
    --------
    >>> import anymlp
    >>> class Gain(anymlp.Layer):
    ...     def parameters(self, inputs):
    ...         return {"factors": anymlp.ParameterSpec((1, inputs), "gain")}
    ...
    ...     def forward(self, xp, p, x):
    ...         return x * p["factors"]
    ...
    ...     def backward(self, xp, p, x, y, grad):
    ...         return grad * p["factors"]
    ...
    ...     def gradients(self, xp, p, x, y, grad):
    ...         return {"factors": xp.sum(grad * x, axis=-2, keepdims=True)}
    >>> list(anymlp.MLP.from_layers(3, [Gain(), anymlp.Dense(1)]).parameters)
    ['factors.0', 'weights.0', 'biases.0']
    """

    exact = True

    def __repr__(self) -> str:
        settings = (f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"

    def output_width(self, inputs: int) -> int:
        """Return the number of output columns. By default it is that of the inputs.

        Parameters
        ----------
        inputs : int
            The number of input columns.
        """
        return inputs

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        """Describe the layer's parameters, by name. By default it has none.

        Parameters
        ----------
        inputs : int
            The number of input columns.
        """
        return {}

    @abstractmethod
    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        """Compute the output y, of shape (..., rows, outputs).

        Parameters
        ----------
        xp : namespace
            The Array API namespace to compute with.
        p : dict of arrays
            The layer's parameters.
        x : array of shape (..., rows, inputs)
            The layer's input.
        """

    @abstractmethod
    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        """Compute dE/dx, of shape (..., rows, inputs), from dE/dy.

        Work out again whatever `forward` had in between: the compiled engine computes it only once.

        Parameters
        ----------
        xp, p, x
            As `forward` had them.
        y : array of shape (..., rows, outputs)
            What `forward` returned.
        grad : array of shape (..., rows, outputs)
            dE/dy.
        """

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        """Compute dE/dp for each parameter that is no constant, by name, summed over the rows (axis -2).

        Parameters
        ----------
        xp, p, x, y, grad
            As for `backward`.
        """
        return {}


@dataclass(frozen=True)
class Dense(Layer):
    """A fully connected layer, z = W x + c.

    Examples are rows, so its parameter ``weights`` is Wᵀ, of shape (inputs, units), and ``biases`` is a row.
    Its start suits the activation that follows it.

    Parameters
    ----------
    units : int
        The number of outputs.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.MLP.from_layers(3, [anymlp.Dense(8), anymlp.Activate("tanh"), anymlp.Dense(1)]).sizes
    (3, 8, 1)
    """

    units: int

    _schema: ClassVar[Schema] = Schema("Dense", "units")

    def __post_init__(self) -> None:
        object.__setattr__(self, "units", arguments.integer("units", self.units))

    def output_width(self, inputs: int) -> int:
        return self.units

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        weights, biases = ParameterSpec((inputs, self.units)), ParameterSpec((1, self.units), "bias")
        return {"weights": weights, "biases": biases}

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return x @ p["weights"] + p["biases"]

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        return grad @ p["weights"].mT  # dE/dx_i = Σ_j w_ji δ_j

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        return {"weights": x.mT @ grad, "biases": over_rows(xp.sum, grad)}  # Σ_rows δ_j x_i and Σ_rows δ_j


@dataclass(frozen=True, init=False, repr=False)
class Activate(Layer):
    """An activation, a = f(z), applied to each entry.

    Parameters
    ----------
    activation : str or Activation
        A name such as ``"relu"``, or an `Activation`.

    Examples
    --------
    >>> import anymlp
    >>> anymlp.Activate(anymlp.leaky_relu(0.2))
    Activate(leaky_relu(slope=0.2))
    """

    activation: Activation

    _schema: ClassVar[Schema] = Schema("Activate", "activation")

    def __init__(self, activation: str | Activation) -> None:
        object.__setattr__(self, "activation", find_activation(activation))

    def __repr__(self) -> str:
        return f"Activate({self.activation.as_name()!r})"

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return self.activation.value(xp, x)

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        return activation_backward(xp, self.activation, x, y, grad)  # δ = f'(z) dE/da


@dataclass(frozen=True)
class Dropout(Layer):
    """A place at which ``fit(dropout=...)`` drops units (Srivastava et al., 2014).

    It passes its input on unchanged at all other times. The share to drop is an argument of `MLP.fit`.

    Examples
    --------
    >>> from anymlp import MLP, Activate, Dense, Dropout
    >>> net = MLP.from_layers(1, [Dense(8), Activate("relu"), Dropout(), Dense(1)])
    >>> history = net.fit([[0], [1]], [0, 1], dropout=0.1, epochs=2)
    """

    _schema: ClassVar[Schema] = Schema("Dropout", "")

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return x if p["mask"] is None else x * p["mask"]

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        return self.forward(xp, p, grad)


@dataclass(frozen=True)
class LayerNorm(Layer):
    """Layer normalization (Ba, Kiros and Hinton, 2016).

    Each row is brought to the mean 0 and the variance 1. Each column is then multiplied by one of the
    learned ``gains``, and moved by one of the learned ``shifts``.

    Parameters
    ----------
    epsilon : float, default 1e-5
        Added to the variance, so that a constant row stays finite.

    Examples
    --------
    >>> from anymlp import MLP, Activate, Dense, LayerNorm
    >>> net = MLP.from_layers(3, [Dense(8), LayerNorm(), Activate("relu"), Dense(1)])
    >>> net.parameters["gains.0"].shape
    (1, 8)
    """

    epsilon: float = 1e-5

    _schema: ClassVar[Schema] = Schema("LayerNorm", "epsilon")

    def __post_init__(self) -> None:
        object.__setattr__(self, "epsilon", arguments.real("epsilon", self.epsilon, at_least=1e-37))

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        if inputs == 1:
            raise ValueError("layer normalization turns a single unit into a constant: use two or more")
        return {"gains": ParameterSpec((1, inputs), "gain"), "shifts": ParameterSpec((1, inputs), "bias")}

    def _normalized(self, xp: Namespace, x: Array) -> tuple[Array, Array]:
        """Return the normalized rows, and the factor that gave each the variance 1."""
        centred = x - xp.mean(x, axis=-1, keepdims=True)
        variance = xp.mean(centred * centred, axis=-1, keepdims=True)
        factor = 1 / xp.sqrt(variance + self.epsilon) + 0 * variance  # an overflow gives NaN, and not 0
        return centred * factor, factor

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return self._normalized(xp, x)[0] * p["gains"] + p["shifts"]

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        (n, factor), g = self._normalized(xp, x), grad * p["gains"]
        return (g - xp.mean(g, axis=-1, keepdims=True) - n * xp.mean(g * n, axis=-1, keepdims=True)) * factor

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        n, _ = self._normalized(xp, x)
        return {"gains": over_rows(xp.sum, grad * n), "shifts": over_rows(xp.sum, grad)}


@dataclass(frozen=True)
class Fourier(Layer):
    """Random Fourier features (Tancik et al., 2020), with which a network can fit fine detail.

    It turns x into sin(2π B x) and cos(2π B x). B is drawn once, from the network's seed, and never trained.

    Parameters
    ----------
    frequencies : int, default 64
        The number of rows of B. There are twice as many outputs.
    scale : float, default 2
        The deviation of B's normal entries, in cycles for each unit of x. With ``standardize=True`` that
        unit is the input's standard deviation. Too small a scale blurs, and too large a one gives noise
        between the training points. The default suits a picture about 100 pixels wide.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([2, 64, 3], encoding=anymlp.Fourier(32, scale=3))
    >>> net.weights[0].shape
    (64, 64)
    """

    frequencies: int = 64
    scale: float = 2.0

    _schema: ClassVar[Schema] = Schema("Fourier", "frequencies scale")

    def __post_init__(self) -> None:
        object.__setattr__(self, "frequencies", arguments.integer("frequencies", self.frequencies))
        object.__setattr__(self, "scale", arguments.real("scale", self.scale, above=0))

    def output_width(self, inputs: int) -> int:
        return 2 * self.frequencies

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        # cos(u) = sin(u + π/2), so one sine gives both halves.
        def frequencies(random: np.random.Generator, shape: tuple[int, int]) -> Array:
            return np.tile(2 * math.pi * random.normal(0, self.scale, (inputs, self.frequencies)), 2)

        def phases(random: np.random.Generator, shape: tuple[int, int]) -> Array:
            return np.repeat([[0, math.pi / 2]], self.frequencies, axis=1)

        return {
            "frequencies": ParameterSpec((inputs, 2 * self.frequencies), "constant", frequencies),
            "phases": ParameterSpec((1, 2 * self.frequencies), "constant", phases),
        }

    def _angles(self, p: Parameters, x: Array) -> Array:
        return x @ p["frequencies"] + p["phases"]

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return xp.sin(self._angles(p, x))

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        return (grad * xp.cos(self._angles(p, x))) @ p["frequencies"].mT


@dataclass(frozen=True)
class Logarithm(Layer):
    """The first layer of a network with `Log` inputs: k ln x for each column's factor k, or x where k is 0.

    It gives NaN where such an x is not positive. So the scaling may divide those columns, but not shift them.
    """

    factors: Sequence[float]

    _schema: ClassVar[Schema] = Schema("Logarithm", "factors")

    def __post_init__(self) -> None:
        factors = tuple(arguments.real("a factor", each, at_least=0) for each in self.factors)
        object.__setattr__(self, "factors", factors)

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        if inputs != len(self.factors):
            raise ValueError(f"{self!r} needs {len(self.factors)} inputs, not {inputs}")
        return {"log_factors": ParameterSpec((1, inputs), "constant", lambda *_: np.array([self.factors]))}

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        k = p["log_factors"]
        return xp.where(k > 0, k * xp.log(self._argument(xp, k, x)), x)

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        k = p["log_factors"]
        return xp.where(k > 0, grad * k / self._argument(xp, k, x), grad)

    def _argument(self, xp: Namespace, k: Array, x: Array) -> Array:
        return xp.where(k > 0, xp.where(x > 0, x, x * math.nan), 1.0)


@dataclass(frozen=True, repr=False)
class Residual(Layer):
    """A residual connection (He et al., 2016): the input of some layers is added to their output.

    Parameters
    ----------
    layers : list of Layer
        The layers to go around. They must end with the width that they start with.

    Examples
    --------
    >>> from anymlp import MLP, Activate, Dense, LayerNorm, Residual
    >>> block = Residual([LayerNorm(), Dense(64), Activate("gelu"), Dense(16)])
    >>> MLP.from_layers(3, [Dense(16), block, block, Dense(1)]).sizes
    (3, 16, 64, 16, 64, 16, 1)
    """

    layers: Sequence[Layer]

    _schema: ClassVar[Schema] = Schema("Residual", "layers")

    def __post_init__(self) -> None:
        object.__setattr__(self, "layers", check_layers(self.layers))

    def __repr__(self) -> str:
        return f"Residual({list(self.layers)!r})"

    # A network runs the inner layers first, then this one, and adds the shortcut to its output.
    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        return x

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        return grad


def check_layers(layers: Sequence[Layer]) -> tuple[Layer, ...]:
    if not isinstance(layers, list | tuple) or not layers:
        raise TypeError(f"layers must be a list such as [anymlp.Dense(8), anymlp.Dense(1)], not {layers!r}")
    for index, layer in enumerate(layers):
        if not isinstance(layer, Layer):
            hint = ": wrap an activation in anymlp.Activate" if isinstance(layer, str | Activation) else ""
            raise TypeError(f"layers[{index}] must be an instance of anymlp.Layer, not {layer!r}{hint}")
    return tuple(layers)
