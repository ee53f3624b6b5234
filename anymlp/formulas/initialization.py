"""The starting values of a network's parameters. They are drawn on the host, so all backends start alike."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ..backends import Array, Namespace
from .activations import Activation, BuiltIn, is_rectifier
from .architecture import Architecture, PlacedLayer
from .layers import Activate, Dense, Parameters, ParameterSpec


def initial_parameters(
    architecture: Architecture, streams: Callable[[int], np.random.Generator]
) -> Parameters:
    """Draw all parameters. `streams` gives the random numbers of each member."""
    bounds, factors = _dense_bounds(architecture), _residual_factors(architecture)

    def draw(random: np.random.Generator) -> Parameters:
        drawn = {}
        for name in (name for each in architecture.placed for name in each.names.values()):
            if spec := architecture.specs.get(name):
                values = _draw(spec, bounds.get(name), random) * factors.get(name, 1)
                drawn[name] = values.astype(architecture.dtype)
        return {name: drawn[name] for name in architecture.specs}

    members = [draw(streams(member)) for member in range(architecture.members or 1)]
    return stack_members(np, members) if architecture.members else members[0]


def stack_members(xp: Namespace, members: Sequence[Parameters]) -> Parameters:
    return {name: xp.stack([member[name] for member in members]) for name in members[0]}


def _draw(spec: ParameterSpec, bound: float | None, random: np.random.Generator) -> Array:
    if callable(spec.initial):
        values = np.asarray(spec.initial(random, spec.shape), float)
        if values.shape != spec.shape or not np.isfinite(values).all():
            raise ValueError(f"the initial values of {spec.name} must be finite, of shape {spec.shape}")
        return values
    if spec.initial is not None:
        return np.full(spec.shape, float(spec.initial))
    if bound is None and not spec.is_weight:
        return np.full(spec.shape, float(spec.role == "gain"))
    bound = math.sqrt(3 / spec.shape[0]) if bound is None else bound
    return random.uniform(-bound, bound, spec.shape)


def _dense_bounds(architecture: Architecture) -> dict[str, float]:
    """The bounds of the uniform weights and biases of each dense layer, by the activation that follows it."""
    bounds: dict[str, float] = {}
    placed, starts = architecture.placed, architecture.with_weights
    before: Activation | None = None
    for start, stop in zip(starts, [*starts[1:], len(placed)], strict=False):
        after = next((p.layer.activation for p in placed[start:stop] if type(p.layer) is Activate), None)
        if type(placed[start].layer) is Dense:
            found = _bounds(
                placed[start], before, after, start == 0, len(starts) - 1 if stop == len(placed) else None
            )
            bounds |= zip(placed[start].names.values(), found, strict=True)
        before = after
    return bounds


def _bounds(
    dense: PlacedLayer, before: Activation | None, after: Activation | None, is_first: bool, depth: int | None
) -> tuple[float, float]:
    """Return the bounds of one dense layer's uniform weights and biases.

    `depth` is None but for the last layer, where it counts the layers with weights before it.
    """
    inputs = dense.inputs
    if depth is not None and after is None:
        if before and _is_siren(before):
            return before.gain * math.sqrt(3 / inputs), 0.0
        # Small output weights start near the targets' mean. A deep network's gradients need larger ones.
        return min(max(depth / 8, 0.25), 0.5) * math.sqrt(6 / (inputs + dense.outputs)), 0.0
    bias = 1 / math.sqrt(inputs)  # so that the units do not all bend at the origin
    if is_first and after and _is_siren(after):
        return 1 / inputs, bias
    factor = first_layer_factor(after, inputs) if is_first and after else 1.0
    return factor * (after.gain if after else 1.0) * math.sqrt(3 / inputs), bias


def first_layer_factor(activation: Activation, inputs: int) -> float:
    """Return the size of the first layer's weights, as a share of the size that would keep the variance.

    Random weights on inputs that do not matter are noise that training must undo, so they start small. But
    with few inputs, a smooth activation then starts out nearly linear. Later layers keep the variance, so
    the signal shrinks only once, however deep the network.
    """
    return 0.3 if is_rectifier(activation) else min(max(math.sqrt(2 / inputs), 0.3), 1.0)


def _is_siren(activation: Activation) -> bool:
    return isinstance(activation, BuiltIn) and "frequency" in activation.settings


def _residual_factors(architecture: Architecture) -> dict[str, float]:
    """Return factors that start the last trained layer in each of n residual connections at 1/n its size.

    Their sum then stays about as large as one of them, however deep the network.
    """
    ends = [index for indices in architecture.shortcuts.values() for index in indices]
    factors = {}
    for end in ends:
        inside = architecture.placed[architecture.placed[end].shortcut : end]
        last = next((each for each in reversed(inside) if each.is_trained), None)
        for name in last.names.values() if last else ():
            if name in architecture.trained:
                factors[name] = 1 / len(ends)
    return factors
