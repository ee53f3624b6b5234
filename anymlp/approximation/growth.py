"""New hidden units, placed where the error is. They start with no effect on the outputs."""

import itertools
from typing import NamedTuple

import numpy as np

from ..formulas.activations import Activation
from .box import Floats

_SLOPES = (0.3, 1.5)
_GENTLE_UNITS = 10  # the first ones must carry the overall shape
_STEEP_SHARE, _STEEPER, _NEIGHBOURS = 0.3, 10.0, 8


class Layers(NamedTuple):
    """As `MLP.from_weights` takes them, in unit coordinates."""

    weights: list[Floats]
    biases: list[Floats]

    @classmethod
    def empty(cls, inputs: int, hidden_layers: int, outputs: int) -> "Layers":
        sizes = [inputs, *[0] * hidden_layers, outputs]
        return cls([np.zeros((n, m)) for m, n in itertools.pairwise(sizes)], [*map(np.zeros, sizes[1:])])


def grow(
    layers: Layers, width: int, activation: Activation, x: Floats, errors: Floats, random: np.random.Generator
) -> Layers:
    """Each hidden layer gets `width` units. A new one is steepest at a point that is drawn by its error."""
    weights, biases = list(layers.weights), list(layers.biases)
    chances = errors + errors.mean() * 1e-3 + np.finfo(float).tiny
    for layer in range(len(weights) - 1):
        added = width - len(biases[layer])
        centres, slopes = (
            x[random.choice(len(x), added, p=chances / chances.sum())],
            random.normal(size=(added, x.shape[1])),
        )
        if layer == 0:
            lengths = _steepness(x, centres, width, random) / np.linalg.norm(slopes, axis=1)
        else:
            lengths = 1 / (2 * (x @ slopes.T).std(axis=0) + 1e-3)
        slopes *= (activation.gain * random.uniform(*_SLOPES, added) * lengths)[:, None]
        weights[layer] = np.concatenate([weights[layer], slopes])
        biases[layer] = np.concatenate([biases[layer], -(slopes * centres).sum(axis=1)])
        weights[layer + 1] = np.pad(weights[layer + 1], ((0, 0), (0, added)))
        x = activation.value(np, x @ weights[layer].T + biases[layer])
    return Layers(weights, biases)


def _steepness(x: Floats, centres: Floats, width: int, random: np.random.Generator) -> Floats:
    """Most units share the box evenly. Some are steeper, the more so where the points have gathered."""
    even = width ** (1 / x.shape[1])
    gaps = np.array([np.sort(abs(x - centre).max(axis=1))[:_NEIGHBOURS][-1] for centre in centres])
    most = np.maximum(_STEEPER, 1 / (even * np.maximum(gaps, 1e-9)))
    is_steep = random.random(len(centres)) < (_STEEP_SHARE if width > _GENTLE_UNITS else 0)
    return even * np.where(is_steep, most ** random.random(len(centres)), 1.0)
