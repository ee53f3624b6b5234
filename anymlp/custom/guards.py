"""The guards of users' activations, losses and layers."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from .. import arguments
from ..backends import Array, Namespace
from ..formulas.activations import Activation, BuiltInActivation
from ..formulas.architecture import BUILT_IN_LAYERS, Architecture, check_depth, member_count
from ..formulas.duals import entrywise_derivative
from ..formulas.layers import Layer, Parameters, ParameterSpec
from ..formulas.losses import BuiltInLoss, Loss, find_loss, gradient_by_columns
from . import tracing
from .tracing import SAVED_DIGITS, Digests, trace, trace_on_rows

MAX_COUPLED_OUTPUTS = 100  # of a loss without a gradient: its time and memory grow with their square


class GuardedActivation(Activation):
    """A user's activation, on a layer of this width."""

    def __init__(self, given: Activation, width: int) -> None:
        super().__init__(given.name, self._value, given.derivative and self._derivative, gain=given.gain)
        self.given, self.width = given, width

    def as_name(self) -> str:
        return self.given.as_name()

    def _value(self, xp: Namespace, z: Array) -> Array:
        return _like(xp, _call(xp, self.given.value, z), z, f"the value of {self.name!r}")

    def _derivative(self, xp: Namespace, z: Array, a: Array) -> Array:
        found = _call(xp, self.given.derivative, z, a)
        if isinstance(found, numbers.Real):
            return float(found)
        return _like(xp, found, z, f"the derivative of {self.name!r}")

    def digests(self, digits: int = SAVED_DIGITS) -> Digests:
        formulas = ((self.given.value, [self.width]), (self.given.derivative, [self.width] * 2))
        return [tracing.digest_of(trace_on_rows(f, widths, digits)) for f, widths in formulas if f]

    def may_have_kink(self) -> bool:
        return tracing.has_branches(trace_on_rows(self.given.value, [self.width]))


class GuardedLoss(Loss):
    """A user's loss, on this many outputs. `checks.check_loss` tells it the width of the targets."""

    def __init__(self, given: Loss, outputs: int) -> None:
        super().__init__(given.name, self._value, self._gradient)
        self.given, self.outputs = given, outputs
        self.target_width: int | None = None

    @property
    def widths(self) -> list[int]:
        return [self.outputs, self.target_width or self.outputs]

    def _value(self, xp: Namespace, a: Array, y: Array) -> Array:
        terms = _call(xp, self.given.value, a, y)
        shape = getattr(terms, "shape", None)
        if shape == a.shape[:-1]:
            terms = terms[..., None]
        elif shape is None or shape[:-1] != a.shape[:-1] or not shape[-1]:
            raise ValueError(
                f"the value of {self.name!r} must be an array with one term or several for each row, "
                f"as of shape {tuple(a.shape)}, not {shape or terms!r}"
            )
        return xp.astype(terms, a.dtype, copy=False)

    def _gradient(self, xp: Namespace, a: Array, y: Array) -> Array:
        if self.given.gradient:
            return _like(xp, _call(xp, self.given.gradient, a, y), a, f"the gradient of {self.name!r}")
        traced = trace_on_rows(self.given.value, self.widths)
        if tracing.is_entrywise(traced, self.outputs):
            return entrywise_derivative(xp, self._value, a, y)
        if self.outputs > MAX_COUPLED_OUTPUTS:
            raise ValueError(
                f"the loss {self.name!r} combines more than {MAX_COUPLED_OUTPUTS} outputs, so it needs its "
                "gradient. Or let it return a term for each output, which depends on no other"
            )
        # Directions in front of a vector such as a[..., 0] would make its rows columns, which do not compile.
        has_vectors = bool(traced and any(c.is_elementwise and len(c.result) == 1 for c in traced.calls))
        return gradient_by_columns(xp, self._value, a, y, one_by_one=has_vectors)

    def digests(self, digits: int = SAVED_DIGITS) -> Digests:
        formulas = filter(None, (self.given.value, self.given.gradient))
        return [tracing.digest_of(trace_on_rows(f, self.widths, digits)) for f in formulas]

    def _mixes_rows(self) -> bool:
        formulas = filter(None, (self.given.value, self.given.gradient))
        return any(tracing.mixes_rows(formula, self.widths) for formula in formulas)


class GuardedLayer(Layer):
    """A user's layer, at one place in a network."""

    def __init__(self, given: Layer, inputs: int) -> None:
        self.given, self.name, self.inputs = given, type(given).__name__, inputs
        self.outputs = arguments.integer(f"{self.name}.output_width", given.output_width(inputs))
        self.specs = given.parameters(inputs)
        if not isinstance(self.specs, dict) or not all(
            isinstance(name, str) and name.isidentifier() and isinstance(spec, ParameterSpec)
            for name, spec in self.specs.items()
        ):
            raise TypeError(
                f"{self.name}.parameters must return a dict from names such as 'weights' to "
                f"anymlp.ParameterSpec, not {self.specs!r}"
            )
        self._trained = [name for name, spec in self.specs.items() if spec.role != "constant"]

    def output_width(self, inputs: int) -> int:
        return self.outputs

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        return self.specs

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        y = self.given.forward(xp, *_layer_arguments(xp, p, x))
        return self._checked(xp, y, (x.shape[-2], self.outputs), x, "forward")

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        found = self.given.backward(xp, *_layer_arguments(xp, p, x, y, grad))
        return self._checked(xp, found, x.shape[-2:], x, "backward")

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        found = self.given.gradients(xp, *_layer_arguments(xp, p, x, y, grad))
        if not isinstance(found, Mapping) or not set(self._trained) <= set(found) <= set(self.specs):
            has = list(found) if isinstance(found, Mapping) else type(found).__name__
            raise ValueError(f"{self.name}.gradients must return a dict of {self._trained}, not {has}")
        return {
            name: self._checked(xp, found[name], self.specs[name].shape, x, f"gradients[{name!r}]")
            for name in self._trained
        }

    def _checked(self, xp: Namespace, result: Any, shape: tuple[int, ...], like: Array, what: str) -> Array:
        found = getattr(result, "shape", None)
        if found is None or tuple(found[-2:]) != tuple(shape):
            raise ValueError(
                f"{self.name}.{what} must be an array of shape (..., {shape[0]}, {shape[1]}), "
                f"not {type(result).__name__ if found is None else tuple(found)}"
            )
        return xp.astype(result, like.dtype, copy=False)

    def trace(self, digits: int = SAVED_DIGITS, forward_only: bool = False) -> tracing.Trace | None:
        def formula(xp: Namespace, x: Array, grad: Array, *arrays: Array) -> Any:
            layer, p = self.given, dict(zip(self.specs, arrays, strict=True))
            y = layer.forward(xp, {**p}, x)
            if forward_only:
                return y
            by_inputs = layer.backward(xp, {**p}, x, y, grad)
            return y, by_inputs, sorted(layer.gradients(xp, p, x, y, grad).items())

        shapes = [spec.shape for spec in self.specs.values()]
        return trace(formula, (2, self.inputs), (2, self.outputs), *shapes, digits=digits)

    def digests(self, digits: int = SAVED_DIGITS) -> Digests:
        return [tracing.digest_of(self.trace(digits))]

    def may_have_kink(self) -> bool:
        return tracing.has_branches(self.trace(forward_only=True))


def guard(formula: Any, width: int) -> Any:
    """Return an activation or a layer, on inputs of this width, in a guard if it is a user's."""
    if isinstance(formula, Activation):
        return formula if type(formula) is BuiltInActivation else GuardedActivation(formula, width)
    return formula if type(formula) in BUILT_IN_LAYERS.values() else GuardedLayer(formula, width)


def make_loss(loss: str | Loss | None, architecture: Architecture) -> Loss:
    """Return the loss that a user's argument stands for, in a guard if it is the user's own."""
    found = find_loss(loss, architecture.output)
    return found if isinstance(found, BuiltInLoss) else GuardedLoss(found, architecture.outputs)


def make_architecture(
    inputs: int,
    layers: Sequence[Layer],
    output: str | Activation,
    dtype: str,
    members: int | None = None,
    tf32: bool = False,
    bf16: bool = False,
) -> Architecture:
    """Make a new network's architecture from a user's arguments."""
    count = None if members is None else member_count(members)
    rounding = arguments.flag("tf32", tf32), arguments.flag("bf16", bf16)
    architecture = Architecture(inputs, check_depth(layers), output, guard, dtype, count, *rounding)
    if architecture.output.kind == "softmax" and architecture.outputs == 1:
        raise ValueError("a softmax of one output is always 1: use two outputs, or output='sigmoid'")
    return architecture


def _call(xp: Namespace, formula: Any, *arrays: Array) -> Any:
    """Call a formula that expects (rows, columns), on arrays that may have more axes in front."""
    first = arrays[0]
    # The bound method is hashable even where the formula is not.
    if first.ndim <= 2 or tracing.takes_stacks(formula.__call__, tuple(a.shape[-1] for a in arrays)):
        return formula(xp, *_copies(xp, first.shape[:-2], arrays))
    members = ([a[k, ...] if a.ndim > 2 else a for a in arrays] for k in range(first.shape[0]))
    results = [_call(xp, formula, *member) for member in members]
    return xp.stack(results) if hasattr(results[0], "shape") else results[0]


def _copies(xp: Namespace, front: Sequence[int], arrays: Sequence[Array]) -> list[Array]:
    """Copy arrays of rows, and give all the same axes in front, so that `x *= grad` works too."""
    shapes = ((array, (*front, *array.shape[-2:])) for array in arrays)
    return [
        xp.astype(a if tuple(a.shape) == shape else xp.broadcast_to(a, shape), a.dtype, copy=True)
        for a, shape in shapes
    ]


def _layer_arguments(xp: Namespace, p: Parameters, *arrays: Array) -> list[Any]:
    front = max((tuple(array.shape[:-2]) for array in (*arrays, *p.values())), key=len)
    return [{name: xp.astype(a, a.dtype, copy=True) for name, a in p.items()}, *_copies(xp, front, arrays)]


def _like(xp: Namespace, result: Array, like: Array, what: str) -> Array:
    """Give the result of a user's formula the dtype of `like`. Raise if it has another shape."""
    shape = getattr(result, "shape", None)
    if shape != like.shape:
        raise ValueError(f"{what} must be an array of shape {tuple(like.shape)}, not {shape or result!r}")
    return xp.astype(result, like.dtype, copy=False)
