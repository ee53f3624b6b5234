"""Tells one activation, loss or layer from another of the same name, since a function cannot be saved.

A built-in one is known by its settings, and a user's by the digest of its calls and constants. Samples of its
values stand in only where it cannot be traced, or where a file holds nothing else, as those of format 1 do.
"""

import functools
import math
from collections.abc import Callable, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Backend, Namespace
from ..schemas import as_json
from .activations import Activation, BuiltInActivation, activate
from .architecture import Architecture
from .losses import BuiltInLoss, Loss
from .own_layers import GuardedLayer
from .tracing import trace

Fingerprint = dict[str, Any]  # JSON
_ACTIVATION_POINTS = np.array([[-3.0, -0.75, -0.125, 0.25, 1.0, 2.5, 9.0]])
_MAX_SETTING_LENGTH = 100
_FACTORS = (1, -1, 1e-3, 7, -7, 50, 1e3, -1e3, 1e6)  # on the points. Format 1 has only the first


def of_activation(activation: Activation, width: int, backend: Backend, like: Any = ()) -> Fingerprint:
    """Describe an activation of this width, in the form of the fingerprint `like` if one is given."""
    if isinstance(activation, BuiltInActivation):
        return {"name": activation.name, "settings": activation.settings}
    found = None if "samples" in like else trace(activation.value, (2, width))
    if found:
        return {"name": activation.name, "calls": found.digest}
    value = functools.partial(activate, backend.xp, activation)
    return {"name": activation.name, "samples": _samples(value, _ACTIVATION_POINTS[None], backend, "float32")}


def of_loss(loss: Loss, architecture: Architecture, backend: Backend, like: Any = ()) -> Fingerprint:
    if isinstance(loss, BuiltInLoss):
        return {"name": loss.name, "settings": loss.settings}
    outputs = architecture.outputs
    digests = [_digest(formula, 2, outputs) for formula in (loss.value, loss.gradient)]
    if all(digests) and "samples" not in like:
        return {"name": loss.name, "calls": digests}
    points = np.random.RandomState(0).randint(1, 32, (2, 4, outputs)) / 16
    gradient = functools.partial(loss.gradient, backend.xp)
    return {"name": loss.name, "samples": _samples(gradient, points, backend, architecture.dtype)}


def of_layer(layer: GuardedLayer, backend: Backend) -> Fingerprint:
    """Describe a user's layer. Its plain settings let `load` make one from its class."""
    named = as_json(layer.layer).items()
    settings = {name: value for name, value in named if name != "kind" and _is_plain_setting(value)}
    found = {"own": layer.kind, "settings": settings}
    if digest := _layer_digest(layer, forward_only=True):
        return found | {"calls": digest}
    random = np.random.RandomState(0)
    p = {
        name: backend.put(random.uniform(0.1, 1, s.shape) / s.shape[0], "float32")
        for name, s in layer.specs.items()
    }
    x = random.uniform(-0.5, 1, (1, 1, layer.inputs))
    return found | {
        "samples": _samples(lambda x: layer.forward(backend.xp, p, x), x, backend, "float32", (1,))
    }


def _is_plain_setting(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= _MAX_SETTING_LENGTH and all(map(_is_plain_setting, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or (isinstance(value, int | str) and value != "function")


def _layer_digest(layer: GuardedLayer, forward_only: bool = False) -> str | None:
    def formula(xp: Namespace, x: Array, grad: Array, *arrays: Array) -> Any:
        own, p = layer.layer, dict(zip(layer.specs, arrays, strict=True))
        y = own.forward(xp, {**p}, x)
        if forward_only:
            return y
        return y, own.backward(xp, {**p}, x, y, grad), sorted(own.gradients(xp, p, x, y, grad).items())

    found = trace(formula, (2, layer.inputs), (2, layer.outputs), *(s.shape for s in layer.specs.values()))
    return found.digest if found else None


def current_digests(architecture: Architecture, loss: Loss | None = None) -> list[str | None]:
    """Return the digests of all the user's formulas. They change when a constant that a formula reads does.

    None stands for a formula that cannot be traced.
    """
    formulas = [
        (formula, arguments, width)
        for activation, width in architecture.own_activations
        for formula, arguments in ((activation.value, 1), (activation.derivative, 2))
    ]
    if loss is not None and not isinstance(loss, BuiltInLoss):
        formulas += [(formula, 2, architecture.outputs) for formula in (loss.value, loss.gradient)]
    return [*(_digest(*formula) for formula in formulas), *map(_layer_digest, architecture.own_layers)]


def _digest(formula: Callable[..., Array], arguments: int, width: int) -> str | None:
    return (_traced_digest if _is_self_contained(formula) else _traced_digest.__wrapped__)(
        formula, arguments, width
    )


@functools.lru_cache(256)
def _traced_digest(formula: Callable[..., Array], arguments: int, width: int) -> str | None:
    found = trace(formula, *[(2, width)] * arguments)
    return found.digest if found else None


def _is_self_contained(formula: Any) -> bool:
    """Whether it is a plain function that reads nothing but its arguments, and so never changes."""
    return (
        isinstance(formula, FunctionType)
        and not (formula.__closure__ or formula.__defaults__ or formula.__kwdefaults__)
        and formula.__globals__.keys().isdisjoint(formula.__code__.co_names)
        and CodeType not in map(type, formula.__code__.co_consts)
    )


def _samples(
    formula: Callable[..., Array],
    points: Any,
    backend: Backend,
    dtype: str,
    factors: Sequence[float] = _FACTORS,
) -> list[float | None]:
    with backend.active(), np.errstate(all="ignore"):
        found = [formula(*(backend.put(each * factor, dtype) for each in points)) for factor in factors]
    values = np.concatenate([backends.to_host(each).ravel() for each in found])
    return [value if np.isfinite(value) else None for value in values.tolist()]


def is_alike(ours: Any, theirs: Any) -> bool:
    """Whether two descriptions in JSON are equal. Samples of a function need only agree to rounding."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_alike, ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict) and "samples" in ours and "samples" in theirs:
        first, second = (np.array(each["samples"], float) for each in (ours, theirs))
        agree = len(first) >= len(second) and np.allclose(
            first[: len(second)], second, 1e-4, 1e-6, equal_nan=True
        )
        return {**ours, "samples": None} == {**theirs, "samples": None} and agree
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_alike(ours[key], theirs[key]) for key in ours)
    return bool(ours == theirs)
