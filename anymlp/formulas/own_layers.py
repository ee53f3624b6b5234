"""Keeps a mistake in a user's own layer from becoming a wrong result."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .. import arguments
from ..backends import Array, Backend, Namespace, to_host
from .activations import Activation
from .layers import Layer, Parameters, ParameterSpec

_ROWS = 3  # of the arrays on which a layer is tried


class GuardedLayer(Layer):
    """A user's layer at one place in a network.

    It hands the layer copies, which that may change in place, and checks the form of what comes back.
    """

    def __init__(self, layer: Layer, inputs: int) -> None:
        self.layer, self.kind, self.inputs = layer, type(layer).__name__, inputs
        self.outputs = arguments.integer(f"{self.kind}.output_width", layer.output_width(inputs))
        self.specs = layer.parameters(inputs)
        if not isinstance(self.specs, dict) or not all(
            isinstance(name, str) and name.isidentifier() and isinstance(spec, ParameterSpec)
            for name, spec in self.specs.items()
        ):
            raise TypeError(
                f"{self.kind}.parameters must return a dict from names such as 'weights' to "
                f"anymlp.ParameterSpec, not {self.specs!r}"
            )
        self._trained = [name for name, spec in self.specs.items() if spec.role != "constant"]

    def output_width(self, inputs: int) -> int:
        return self.outputs

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        return self.specs

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        y = self.layer.forward(xp, *_copies(xp, p, x))
        return self._conformed(xp, y, (x.shape[-2], self.outputs), x, "forward")

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        found = self.layer.backward(xp, *_copies(xp, p, x, y, grad))
        return self._conformed(xp, found, x.shape[-2:], x, "backward")

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        found = self.layer.gradients(xp, *_copies(xp, p, x, y, grad))
        if not isinstance(found, Mapping) or not set(self._trained) <= set(found) <= set(self.specs):
            has = list(found) if isinstance(found, Mapping) else type(found).__name__
            raise ValueError(f"{self.kind}.gradients must return a dict of {self._trained}, not {has}")
        return {
            name: self._conformed(xp, found[name], self.specs[name].shape, x, f"gradients[{name!r}]")
            for name in self._trained
        }

    def _conformed(self, xp: Namespace, result: Any, shape: tuple[int, ...], like: Array, what: str) -> Array:
        found = getattr(result, "shape", None)
        if found is None or tuple(found[-2:]) != tuple(shape):
            raise ValueError(
                f"{self.kind}.{what} must be an array of shape (..., {shape[0]}, {shape[1]}), "
                f"not {type(result).__name__ if found is None else tuple(found)}"
            )
        return xp.astype(result, like.dtype, copy=False)

    def results(self, xp: Namespace, p: Parameters, x: Array, grad: Array) -> list[Array]:
        """Run all three formulas. Returns y, dE/dx and each parameter's gradient."""
        y = self.forward(xp, p, x)
        return [y, self.backward(xp, p, x, y, grad), *self.gradients(xp, p, x, y, grad).values()]

    def as_activation(self) -> Activation:
        """Return `forward` as a function of x alone, for tracing."""

        def value(xp: Namespace, x: Array) -> Array:
            return self.forward(xp, {name: xp.ones(spec.shape) for name, spec in self.specs.items()}, x)

        return Activation(self.kind, value, lambda xp, z, a: NotImplemented)


def _copies(xp: Namespace, p: Parameters, *arrays: Array) -> list[Any]:
    """Copy a layer's arguments. The rows all get the same axes in front, so that `x *= grad` works too."""

    def copy(array: Array, shape: tuple[int, ...]) -> Array:
        return xp.astype(
            array if array.shape == shape else xp.broadcast_to(array, shape), array.dtype, copy=True
        )

    front = max((tuple(array.shape[:-2]) for array in (*arrays, *p.values())), key=len)
    own = {name: copy(array, array.shape) for name, array in p.items()}
    return [own, *(copy(array, (*front, *array.shape[-2:])) for array in arrays)]


def require_independent_rows(layer: GuardedLayer, start: Parameters, backend: Backend, dtype: str) -> None:
    """Refuse a layer that mixes rows, or that would confuse them with the axes that may come before them.

    It is tried on a few random rows, with parameters near `start`: as a matrix, and then in each stacked
    form that training uses. A failure proves a mistake.
    """
    random = np.random.default_rng(0)
    p = {name: array * random.uniform(0.9, 1, array.shape) + 0.01 for name, array in start.items()}
    x, grad = (random.uniform(0.1, 1, (_ROWS, width)) for width in (layer.inputs, layer.outputs))

    def results(p: Parameters, x: Array, grad: Array) -> list[Array]:
        own = {name: backend.put(array, dtype) for name, array in p.items()}
        with backend.active(), np.errstate(all="ignore"):
            found = layer.results(backend.xp, own, backend.put(x, dtype), backend.put(grad, dtype))
        return list(map(to_host, found))

    def row_by_row() -> list[Array]:
        y, by_inputs, *gradients = results(p, x[:, None], grad[:, None])
        return [y[:, 0], by_inputs[:, 0], *(gradient.sum(axis=0) for gradient in gradients)]

    def as_members(inputs: Array) -> list[Array]:
        """The first member is the plain case, and the second differs from it."""
        stacked = {name: np.stack([array, array / 2]) for name, array in p.items()}
        y, *others = results(stacked, inputs, np.stack([grad, grad / 2]))
        return [y[0] if y.ndim == 3 else y, *(each[0] for each in others)]

    held = dict(vars(layer.layer))
    expected = results(p, x, grad)
    for name, value in vars(layer.layer).items():
        if value is not held.get(name) and getattr(value, "shape", ())[:1] == (_ROWS,):
            raise ValueError(
                f"the layer {layer.kind} keeps an array of rows as self.{name}, but a layer holds "
                "settings only: backward and gradients get x and y, and can work out the rest again"
            )
    forms: list[Callable[[], list[Array]]] = [
        row_by_row,
        lambda: as_members(x),
        lambda: as_members(np.stack([x, x / 2])),
    ]
    rule = (
        f"the layer {layer.kind} must compute each row on its own, and count axes from the end (axis=-1, "
        "x.mT, x[..., :4]), since arrays may have more axes in front"
    )
    for form in forms:
        try:
            found = form()
        except Exception as error:  # each library has its own errors for shapes that do not match
            raise ValueError(f"{rule}. With such an axis it fails: {error}") from error
        for what, ours, theirs in zip(["forward", "backward", *["gradients"] * len(p)], found, expected):  # noqa: B905
            tolerance = 1e-2 * np.nan_to_num(abs(theirs)).max() + 1e-5
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance, equal_nan=True):
                hint = ": they must be summed over axis -2" if what == "gradients" else ""
                raise ValueError(f"{rule}. With such an axis, {what} gives other results{hint}")
