"""Adds hidden units where the error is large, without changing the network's function."""

import itertools
from typing import NamedTuple

import numpy as np

from ..formulas.activations import Activation
from ..network import MLP
from .box import Floats

_SLOPES = (0.3, 1.5)
_GENTLE_UNITS = 10  # up to this width no unit is steep: the first ones must fit the overall shape
_STEEP_SHARE, _STEEPER, _NEIGHBOURS = 0.3, 10.0, 8


class LayerWeights(NamedTuple):
    """Each layer's weights and biases for scaled data, as `MLP.from_weights` takes them."""

    weights: list[Floats]
    biases: list[Floats]

    @classmethod
    def empty(cls, inputs: int, hidden_layers: int, outputs: int) -> "LayerWeights":
        sizes = [inputs, *[0] * hidden_layers, outputs]
        return cls([np.zeros((n, m)) for m, n in itertools.pairwise(sizes)], [*map(np.zeros, sizes[1:])])


def grow(
    layers: LayerWeights,
    width: int,
    activation: Activation,
    x: Floats,
    errors: Floats,
    random: np.random.Generator,
) -> LayerWeights:
    """Widen each hidden layer to `width` units.

    A new unit is centred on a row of x, drawn with a probability in proportion to its error. Its outgoing
    weights are 0.
    """
    weights, biases = list(layers.weights), list(layers.biases)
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
    return LayerWeights(weights, biases)


def _steepness(x: Floats, centres: Floats, width: int, random: np.random.Generator) -> Floats:
    """The norm of each new first-layer unit's weights.

    Most suit an even division of the box. Some are larger, the more so where the training points are dense.
    """
    even = width ** (1 / x.shape[1])
    distances = np.array([np.sort(abs(x - centre).max(axis=1))[:_NEIGHBOURS][-1] for centre in centres])
    steepest = np.maximum(_STEEPER, 1 / (even * np.maximum(distances, 1e-9)))
    is_steep = random.random(len(centres)) < (_STEEP_SHARE if width > _GENTLE_UNITS else 0)
    return even * np.where(is_steep, steepest ** random.random(len(centres)), 1.0)
