"""A network's derivatives by its inputs, and theirs by its parameters: backpropagation on dual numbers."""

import collections
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from array_api_compat import device

from ..formulas.layers import Dense
from ..toolkit import Architecture, Array, Namespace, Parameters, backward, forward, jvp

Partial = tuple[int, ...]  # the inputs to differentiate by, in order: () is the value, and (0, 0) is ∂²/∂x₀²
Derivatives = Mapping[Partial, Array]


def _parts(partial: Partial) -> list[Partial]:
    """Return the derivatives that one pass on nested duals gives: for (i, j), these are (), i, j and ij."""
    parts: list[Partial] = [()]
    for index in partial:
        parts += [(*part, index) for part in parts]
    return parts


def with_lower(partials: Collection[Partial]) -> list[Partial]:
    """Return these derivatives, with the lower ones that their passes also give."""
    return sorted({part for partial in partials for part in _parts(partial)})


def _passes(partials: Collection[Partial]) -> list[Partial]:
    """Return the derivatives that need a pass of their own. The others are parts of those passes."""
    return [p for p in partials if not any(p != other and p in _parts(other) for other in partials)]


def _nested(xp: Namespace, function: Callable[[Namespace, Any], Any], parts: tuple[Any, ...]) -> Any:
    """Call a function on a nested dual number. It and the result are given as 1, 2 or 4 parts."""
    if len(parts) == 1:
        return (function(xp, parts[0]),)
    half = len(parts) // 2
    values, tangents = jvp(xp, lambda xp, lower: _nested(xp, function, lower), parts[:half], parts[half:])
    return (*values, *tangents)


def _input_derivative(xp: Namespace, x: Array, part: Partial) -> Array:
    """Return a derivative of x by itself: x, a unit row for the first order, and None for 0."""
    if len(part) != 1:
        return None if part else x
    return xp.astype(xp.arange(x.shape[1], device=device(x)) == part[0], x.dtype)[None, :]


def derivatives(
    xp: Namespace,
    architecture: Architecture,
    parameters: Parameters,
    x: Array,
    partials: Collection[Partial],
    layer: int = -1,
) -> Derivatives:
    """Return these derivatives of the outputs, or of the inputs of a layer. Each has a row for each of x."""

    def values(xp: Namespace, x: Array) -> Array:
        return forward(xp, architecture, parameters, x)[layer]

    found: dict[Partial, Array] = {}
    for parts in map(_parts, _passes(partials)):
        found |= zip(
            parts, _nested(xp, values, tuple(_input_derivative(xp, x, p) for p in parts)), strict=True
        )
    return {partial: found[partial] for partial in partials}


def dense_factors(
    xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array, slopes: Derivatives
) -> list[tuple[Derivatives, Derivatives]]:
    """Backpropagate a residual r of each row, given its `slopes` by the derivatives of the outputs.

    Returns, for each dense layer, the derivatives of its input, and r's slopes by those of its output.
    """
    places = [index for index, placed in enumerate(architecture.placed) if type(placed.layer) is Dense]

    def forward_and_backward(xp: Namespace, given: tuple[Array, Array]) -> tuple[tuple[Array, Array], ...]:
        values = forward(xp, architecture, parameters, given[0])
        grads = backward(xp, architecture, parameters, values, given[1])
        return tuple((values[index], grads[index + 1]) for index in places)

    passes = [*map(_parts, _passes(slopes))]
    uses = collections.Counter(itertools.chain(*passes))
    zeros = xp.zeros_like(slopes[()])
    shares = {part: slopes.get(part, zeros) / count for part, count in uses.items()}
    factors: list[Any] = [({}, {}) for _ in places]
    for parts in passes:
        # By the product rule, the highest derivative of a product pairs each part with its complement.
        pairs = list(zip(parts, reversed(parts), strict=True))
        found = _nested(
            xp,
            forward_and_backward,
            tuple((_input_derivative(xp, x, part), shares[other]) for part, other in pairs),
        )
        for (part, other), layers in zip(pairs, found, strict=True):
            for (inputs, deltas), (value, grad) in zip(factors, layers, strict=True):
                inputs[part] = value
                deltas[other] = deltas[other] + grad if other in deltas else grad
    return factors


def dense_jacobian(xp: Namespace, inputs: Derivatives, deltas: Derivatives) -> tuple[Array, Array]:
    """Return each row's dr/dW and dr/db of a dense layer, from its `dense_factors`.

    The layer is linear, so each derivative passes through the weights like one more row, but meets no bias.
    """
    x, grad = (xp.stack([each[part] for part in deltas], axis=1) for each in (inputs, deltas))
    return x.mT @ grad, deltas[()]


# `derivatives` and `dense_factors` in the form of an engine's step, once the first two arguments are bound.


def derivatives_step(
    architecture: Architecture,
    partials: Collection[Partial],
    xp: Namespace,
    carry: Any,
    parameters: Parameters,
    tables: Any,
    rows: Sequence[Array],
    scalars: None,
) -> tuple[Any, Sequence[Array]]:
    return carry, [*derivatives(xp, architecture, parameters, rows[0], partials).values()]


def factors_step(
    architecture: Architecture,
    partials: Collection[Partial],
    xp: Namespace,
    carry: Any,
    parameters: Parameters,
    tables: Any,
    rows: Sequence[Array],
    scalars: None,
) -> tuple[Any, Sequence[Array]]:
    factors = dense_factors(xp, architecture, parameters, rows[0], dict(zip(partials, rows[1:], strict=True)))
    return carry, [side[part] for pair in factors for side in pair for part in with_lower(partials)]
