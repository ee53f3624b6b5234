"""Lays out a fixed hidden layer of tanh units evenly over [-1, 1]ᵈ, and solves for the output weights.

As in an extreme learning machine, the hidden layer is not trained. Its wide units overlap so much that their
sums come within rounding of any smooth function.
"""

import math

import numpy as np
from array_api_compat import device

from ..toolkit import Array, Namespace, triangular_factor
from .box import Floats, evenly_spread

MAX_INPUTS = 3
CENTRES_PAST_END = 8  # with one input, the units that are centred beyond each end of the range
_OVERLAP = 0.24  # with one input, a unit's slope times the spacing of the centres
_SLOPE = 0.075  # with several inputs, a unit's slope divided by the number of units along one axis
_OVERHANG = 0.8  # with several inputs, how far past the box the units' centres reach, in z
_RIDGE = 3e-15


def units_on_line(centres: Floats, spacings: Floats) -> tuple[Floats, Floats]:
    """Return the weights (units, 1) and biases of units on one input, each as wide as its spacing needs."""
    slopes = _OVERLAP / spacings
    return slopes[:, None], -slopes * centres


def even_layer(inputs: int, units: int) -> tuple[Floats, Floats]:
    """Return the weights (units, inputs) and biases of a layer. One input needs about 30 units or more.

    With several inputs each unit has a direction of its own. Parallel units would all repeat the same slowly
    varying functions, which makes the errors 10 to 1,000 times as large.
    """
    if inputs == 1:
        spacing = 2 / (units - 1 - 2 * CENTRES_PAST_END)
        return units_on_line(spacing * (np.arange(units) - (units - 1) / 2), np.full(units, spacing))
    shares = evenly_spread(np.full(inputs, 0.3), np.arange(units))
    angles = math.pi * (inputs - 1) * shares[:, -2]
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    if inputs == 3:  # even heights cover a hemisphere evenly
        heights = shares[:, :1]
        directions = np.concatenate([np.sqrt(1 - heights**2) * directions, heights], axis=1)
    elif inputs > MAX_INPUTS:
        directions = np.random.default_rng(0).normal(size=(units, inputs))
        directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    weights = _SLOPE * units ** (1 / inputs) * directions
    return weights, (1 - 2 * shares[:, -1]) * (abs(weights).sum(axis=1) + _OVERHANG)


def ridge_solution(xp: Namespace, features: Array, targets: Array, ridge: float = _RIDGE) -> Array:
    """Return the w that minimises ‖features w - targets‖², for features of about size 1.

    The features are linearly dependent to within rounding, so this needs QR and a tiny ridge: the normal
    equations would square the condition number.
    """
    (rows, unknowns), place = features.shape, {"dtype": features.dtype, "device": device(features)}
    diagonal = ridge * math.sqrt(rows) * xp.eye(unknowns, unknowns + targets.shape[1], **place)
    upper = triangular_factor(xp, xp.concat([xp.concat([features, targets], axis=1), diagonal]))[:unknowns, :]
    return xp.linalg.solve(upper[:, :unknowns], upper[:, unknowns:])
