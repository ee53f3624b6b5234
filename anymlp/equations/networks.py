"""Makes the networks that `solve` fits, and carries a function over from one to another."""

import math
from collections.abc import Callable

import numpy as np

from ..network import MLP
from ..surrogates import layout
from ..surrogates.box import Box, Floats
from ..surrogates.growth import grow
from ..surrogates.network import ScaledNetwork
from ..toolkit import Scale, to_host, to_scaled, to_user
from .checks import CheckedCandidate, guessed_scale
from .collocation import Candidate, SolveContext, knots_of, rms
from .equation import Term

# The units of each fixed layer, by the number of inputs. With more inputs, one small layer finds the scale.
FIXED_UNITS = {1: (40, 80, 160, 320, 640), 2: (200, 500, 1100, 2200), 3: (300, 1000, 2500)}
_RIDGE = 1e-12  # of a fit to another network
# Output weights: a layer with over 700 is tried only while the residuals fall fast, and none with over 2,600.
CHEAP_WEIGHTS, _MAX_WEIGHTS = 700, 2600


def fixed_units(inputs: int, outputs: int) -> list[int]:
    """Return the sizes of the fixed layers to try."""
    first, *others = FIXED_UNITS.get(inputs, [100])
    return [first, *(units for units in others if units * outputs <= _MAX_WEIGHTS)]


def fixed_layer(
    context: SolveContext,
    units: int,
    targets: Scale,
    variation: Floats | float = 1.0,
    knots: Floats | None = None,
) -> ScaledNetwork:
    """Return a network with one hidden layer, and output weights of 0.

    Along an input with little `variation`, the units are as flat as the solution. With one input, they are
    as dense as any `knots`, which run from -1 to 1.
    """
    inputs, outputs = context.encoding.inputs, targets.mean.size
    if knots is None:
        weights, biases = layout.even_layer(inputs, units)
        weights, biases = context.encoding.wrapped(weights * np.sqrt(variation), biases, context.random)
    else:
        inside = _graded(np.linspace(-1, 1, units - 2 * layout.CENTRES_PAST_END), knots)
        centres = np.pad(inside, layout.CENTRES_PAST_END, "reflect", reflect_type="odd")
        weights, biases = layout.units_on_line(centres, np.gradient(centres))
    return ScaledNetwork([weights, np.zeros((outputs, units))], [biases, np.zeros(outputs)], "tanh", targets)


def _graded(x: Floats, knots: Floats | None) -> Floats:
    """Move unit coordinates, so that evenly spaced ones become as dense as the knots."""
    return x if knots is None else np.interp(x, np.linspace(-1, 1, len(knots)), knots)


def sample(context: SolveContext, term: Term, count: int, network: ScaledNetwork) -> Floats:
    """Return rows of an equation at which to fit a network: where a fixed layer's units are dense, more."""
    rows, knots = term.sample(count, is_uniform=len(network.weights) > 2), knots_of(network)
    if knots is None or term.table is not None or not term.dimensions:
        return rows
    knots = to_user(np, knots[None], context.inputs, float)[0]
    ends = np.concatenate([term.low, term.high])
    even = np.interp(rows, ends, np.interp(ends, knots, np.linspace(-1, 1, len(knots))))
    return _graded(even, knots).clip(*ends)


def scaled_outputs(context: SolveContext, network: ScaledNetwork, x: Floats) -> Floats:
    """Return a network's scaled outputs at unit coordinates x."""
    return np.asarray(network.to_mlp().predict(context.encoding(x), engine="array"))


def _fitting_points(context: SolveContext, units: int, knots: Floats | None) -> Floats:
    ones = np.ones(context.encoding.inputs)
    return _graded(
        context.encoding.without_edges(Box(-ones, ones, context.random).quasi_random(2 * units)), knots
    )


def _fitted(context: SolveContext, layer: ScaledNetwork, x: Floats, y: Floats, ridge: float) -> ScaledNetwork:
    """Set a fixed layer's output weights so that it gives the scaled outputs y at unit coordinates x."""
    hidden = MLP.from_weights(layer.weights[:1], layer.biases[:1], output="tanh")
    features = hidden.predict(context.encoding(x), engine="array")
    found = layout.ridge_solution(np, np.column_stack([features, np.ones(len(x))]), y, ridge)
    return layer.with_output_layer(found[:-1].T, found[-1])


def transferred(
    context: SolveContext,
    source: Candidate,
    units: int,
    variation: Floats,
    ridge: float = _RIDGE,
    knots: Floats | None = None,
) -> Candidate:
    """Return about the source's function on a fixed layer of this size, with these knots or else its own."""
    knots = knots_of(source.network) if knots is None else knots
    layer = fixed_layer(context, units, source.network.targets, variation, knots)
    x = _fitting_points(context, units, knots)
    return source._replace(
        network=_fitted(context, layer, x, scaled_outputs(context, source.network, x), ridge)
    )


def from_function(
    context: SolveContext,
    function: Callable[[Floats], Floats],
    coefficients: Floats,
    units: int,
    knots: Floats | None = None,
    ridge: float = _RIDGE,
) -> Candidate:
    """Return a fixed layer that is fitted to a function in the user's units, and has its scale."""
    x = _fitting_points(context, units, knots)
    y = function(to_user(np, x, context.inputs, float))
    mean = y.mean(axis=0, keepdims=True)
    scale = guessed_scale(Scale(mean, rms(y - mean)[None]))
    layer = fixed_layer(context, units, scale, knots=knots)
    return Candidate(_fitted(context, layer, x, to_scaled(np, y, scale, float), ridge), coefficients)


def resumed(context: SolveContext, earlier: MLP, coefficients: Floats) -> Candidate:
    """Return an earlier result's network as a candidate. If its box was another, fit a fixed layer to it."""
    saved = {name: to_host(array).astype(float) for name, array in earlier.to_dict()["tensors"].items()}
    inputs, targets = (
        Scale(*(saved[f"scaling.{side}.{part}"] for part in Scale._fields)) for side in ("inputs", "targets")
    )
    old, new = (each.get("frequencies.0", ()) for each in (saved, context.encoding.parameters))
    if np.array_equal(inputs, context.inputs) and np.array_equal(old, new):
        layers = range(len(earlier.sizes) - 1)
        weights, biases = [saved[f"weights.{i}"].T for i in layers], [saved[f"biases.{i}"][0] for i in layers]
        return Candidate(ScaledNetwork(weights, biases, "tanh", targets), coefficients)

    def function(x: Floats) -> Floats:
        inside = x.clip(inputs.mean - inputs.deviation, inputs.mean + inputs.deviation)
        return np.asarray(to_host(earlier.predict(inside, engine="array")))

    units = fixed_units(context.encoding.inputs, targets.mean.size)[0]
    return from_function(context, function, coefficients, units, ridge=math.sqrt(_RIDGE))


def widened(
    context: SolveContext, network: ScaledNetwork, width: int, checked: CheckedCandidate | None = None
) -> ScaledNetwork:
    """Add units without changing the function: where the residuals are large, if those are known."""
    inputs = context.encoding.inputs
    x = context.random.uniform(-1, 1, (512, inputs))
    errors = np.ones(len(x))
    if checked:
        checks = checked.checks.values()
        x = to_scaled(np, np.concatenate([c.rows[:, :inputs] for c in checks]), context.inputs, float)
        errors = np.nan_to_num(np.concatenate([abs(c.residuals / c.sizes) for c in checks]), posinf=0)
    return grow(network, width, context.encoding(x), errors, context.random)
