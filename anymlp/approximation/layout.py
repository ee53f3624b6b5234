"""A tanh layer that is laid out evenly over [-1, 1]ᵈ, not trained, and the linear solve for the next layer.

Its wide units overlap so much that their sums come within rounding of any smooth function.
"""

import math

import numpy as np
from array_api_compat import device

from ..backends import Array, Namespace, triangular_factor
from .box import Floats, evenly_spread

MAX_INPUTS = 3
POINTS_PER_UNIT = (3, 2, 2)  # Chebyshev points that the solve needs, for one, two and three inputs
CENTRES_PAST_END = 8  # of a row
_OVERLAP = 0.24  # a unit's slope times the spacing of its row
_SLOPE = 0.075  # with several inputs, for each unit along an axis
_OVERHANG = 0.8  # with several inputs, how far past the box the units' centres reach, in z
_RIDGE = 3e-15


def row(centres: Floats, spacings: Floats) -> tuple[Floats, Floats]:
    """The weights (units, 1) and biases of units on one input, each as wide as its spacing needs."""
    slopes = _OVERLAP / spacings
    return slopes[:, None], -slopes * centres


def laid_out(inputs: int, units: int) -> tuple[Floats, Floats]:
    """The weights (units, inputs) and biases of a layer. One input needs about 30 units or more.

    With several inputs each unit has a direction of its own. Rows of parallel units all repeat the same slow
    functions, and gave errors 10 to 1,000 times as large.
    """
    if inputs == 1:
        spacing = 2 / (units - 1 - 2 * CENTRES_PAST_END)
        return row(spacing * (np.arange(units) - (units - 1) / 2), np.full(units, spacing))
    shares = evenly_spread(np.full(inputs, 0.3), np.arange(units))
    angles = math.pi * (inputs - 1) * shares[:, -2]
    directions = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    if inputs == 3:  # even heights cover a hemisphere evenly
        heights = shares[:, :1]
        directions = np.concatenate([np.sqrt(1 - heights**2) * directions, heights], axis=1)
    weights = _SLOPE * units ** (1 / inputs) * directions
    return weights, (1 - 2 * shares[:, -1]) * (abs(weights).sum(axis=1) + _OVERHANG)


def ridge_solution(xp: Namespace, features: Array, targets: Array, ridge: float = _RIDGE) -> Array:
    """The w that minimises ‖features w - targets‖², for features of about size 1.

    They are dependent to within rounding, so it takes QR and the smallest of ridges, never normal equations.
    """
    (rows, unknowns), place = features.shape, {"dtype": features.dtype, "device": device(features)}
    diagonal = ridge * math.sqrt(rows) * xp.eye(unknowns, unknowns + targets.shape[1], **place)
    upper = triangular_factor(xp, xp.concat([xp.concat([features, targets], axis=1), diagonal]))[:unknowns, :]
    return xp.linalg.solve(upper[:, :unknowns], upper[:, unknowns:])
