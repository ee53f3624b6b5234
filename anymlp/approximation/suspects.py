"""Finds where a network's error is likely to be large, from the network alone and without calling f.

The networks here take unit coordinates.
"""

import numpy as np

from ..network import MLP
from .box import Box, Floats

_MAX_BRACKET_POINTS, _BISECTIONS = 1000, 52
_STARTS, _TRIES, _CLIMB_STEPS = 2000, 8, 10
_STEP, _PEAK_DISTANCE = 1e-4, 0.1  # in unit coordinates


def steepest_points(network: MLP, x: Floats, random: np.random.Generator) -> Floats:
    """For each hidden unit, a point where its z is 0, by bisection between rows of x.

    A steep unit can hide a jump of f that lies between all the sampled points.
    """
    x, found = x[random.permutation(len(x))[:_MAX_BRACKET_POINTS]], []
    for layer in range(1, len(network.sizes) - 1):
        front = MLP.from_weights(
            network.weights[:layer], network.biases[:layer], activation=network.activations[0]
        )
        signs = front.predict(x, engine="array") > 0
        units = np.flatnonzero(signs.any(axis=0) & ~signs.all(axis=0))
        below, above = x[signs.argmin(axis=0)[units]], x[signs.argmax(axis=0)[units]]
        for _ in range(_BISECTIONS if len(units) else 0):
            middle = below / 2 + above / 2
            is_above = (front.predict(middle, engine="array")[np.arange(len(units)), units] > 0)[:, None]
            below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
        found.append(below)
    return np.concatenate(found)


def curvature_peaks(network: MLP, box: Box, fitted: Floats, max_count: int) -> tuple[Floats, Floats]:
    """Local maxima of the network's curvature, and the curvature there, largest first.

    A smooth network rounds off a kink of f at such a place. The search starts from random points and from the
    `fitted` ones, which are dense there, and takes central differences.
    """
    steps = _STEP * np.concatenate([np.zeros((1, box.inputs)), np.eye(box.inputs), -np.eye(box.inputs)])

    def curvature(points: Floats) -> Floats:
        x = (points + steps[:, None]).reshape(-1, box.inputs)
        y = network.predict(x, engine="array").reshape(len(steps), len(points), -1)
        ahead, behind = np.split(y[1:] - y[0], 2)
        return abs(ahead + behind).sum(axis=0).max(axis=1) / _STEP**2

    count = _STARTS // box.inputs  # each takes two passes for each input
    points = np.concatenate([fitted[-count:], box.random_points(count)])
    points = points[np.argsort(-curvature(points))]
    points = points[well_separated(points, _PEAK_DISTANCE, 2 * max_count)]
    for radius in _PEAK_DISTANCE / 2.0 ** np.arange(_CLIMB_STEPS):
        tried = (points + radius * box.random.normal(size=(_TRIES, *points.shape))).clip(-1, 1)
        options = np.concatenate([points[None], tried])
        found = curvature(options.reshape(-1, box.inputs)).reshape(options.shape[:2])
        points, peaks = options[found.argmax(axis=0), np.arange(len(points))], found.max(axis=0)
    order = np.argsort(-peaks)
    chosen = order[well_separated(points[order], _PEAK_DISTANCE / 2, max_count)]
    return points[chosen], peaks[chosen]


def well_separated(points: Floats, distance: float, max_count: int) -> list[int]:
    """The indices of a greedy choice of points, in order, that are over `distance` apart."""
    chosen: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(chosen) < max_count:
        chosen.append(int(free.argmax()))
        free &= abs(points - points[chosen[-1]]).max(axis=1) > distance
    return chosen
