"""Adds hidden units where the error is large, without changing the network's function."""

import numpy as np

from ..formulas.layers import Activate
from ..network import MLP
from .box import Floats
from .network import ScaledNetwork

_SLOPES = (0.3, 1.5)  # the range of a random factor on a new unit's weights
_GENTLE_UNITS = 10  # up to this width no unit is steep: the first ones must fit the overall shape
_STEEP_SHARE = 0.3  # of the new units in a wider first layer
_STEEPER = 10.0  # the largest factor on a steep unit's weights, unless dense points allow a larger one
_NEIGHBOURS = 8  # the nearest points, whose distance measures that density


def grow(
    network: ScaledNetwork, width: int, x: Floats, errors: Floats, random: np.random.Generator
) -> ScaledNetwork:
    """Widen each hidden layer to `width` units.

    A new unit is centred on a row of x, which is in unit coordinates. The row is drawn with a probability in
    proportion to its error. The unit's outgoing weights are 0.
    """
    weights, biases = list(network.weights), list(network.biases)
    activation = Activate(network.activation).activation
    probabilities = errors + errors.mean() * 1e-3 + np.finfo(float).tiny
    for layer in range(len(weights) - 1):
        added = width - len(biases[layer])
        centres = x[random.choice(len(x), added, p=probabilities / probabilities.sum())]
        slopes = random.normal(size=(added, x.shape[1]))
        if layer == 0:
            lengths = _steepness(x, centres, width, random) / np.linalg.norm(slopes, axis=1)
        else:
            lengths = 1 / (2 * (x @ slopes.T).std(axis=0) + 1e-3)
        slopes *= (activation.gain * random.uniform(*_SLOPES, added) * lengths)[:, None]
        weights[layer] = np.concatenate([weights[layer], slopes])
        biases[layer] = np.concatenate([biases[layer], -(slopes * centres).sum(axis=1)])
        weights[layer + 1] = np.pad(weights[layer + 1], ((0, 0), (0, added)))
        x = MLP.from_weights([weights[layer]], [biases[layer]], output=activation).predict(x, engine="array")
    return network._replace(weights=weights, biases=biases)


def _steepness(x: Floats, centres: Floats, width: int, random: np.random.Generator) -> Floats:
    """Return the norm of each new first-layer unit's weights.

    Most suit an even division of the box. Some are larger, the more so where the training points are dense.
    """
    even = width ** (1 / x.shape[1])
    distances = np.array([np.sort(abs(x - centre).max(axis=1))[:_NEIGHBOURS][-1] for centre in centres])
    steepest = np.maximum(_STEEPER, 1 / (even * np.maximum(distances, 1e-9)))
    is_steep = random.random(len(centres)) < (_STEEP_SHARE if width > _GENTLE_UNITS else 0)
    return even * np.where(is_steep, steepest ** random.random(len(centres)), 1.0)
