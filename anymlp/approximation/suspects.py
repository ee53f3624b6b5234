"""Places where a network may hide a large error. They are found from the network alone, without asking f."""

import numpy as np

from ..formulas.scaling import to_user
from ..network import MLP
from .box import Box, Floats

_ENDS, _HALVINGS = 1000, 52
_STARTS, _TRIES, _CLIMBS = 2000, 8, 10
_STEP, _BENDS_APART = 1e-4, 0.1  # in unit coordinates


def steepest_points(network: MLP, x: Floats, random: np.random.Generator) -> Floats:
    """Points where a hidden unit's z is 0. A steep unit can hide a jump of f between all other points."""
    x, found = x[random.permutation(len(x))[:_ENDS]], []
    for layer in range(1, len(network.sizes) - 1):
        front = MLP.from_weights(
            network.weights[:layer], network.biases[:layer], activation=network.activations[0]
        )
        signs = front.predict(x, engine="array") > 0
        units = np.flatnonzero(signs.any(axis=0) & ~signs.all(axis=0))
        below, above = x[signs.argmin(axis=0)[units]], x[signs.argmax(axis=0)[units]]
        for _ in range(_HALVINGS if len(units) else 0):
            middle = below / 2 + above / 2
            is_above = (front.predict(middle, engine="array")[np.arange(len(units)), units] > 0)[:, None]
            below, above = np.where(is_above, below, middle), np.where(is_above, middle, above)
        found.append(below)
    return np.concatenate(found)


def sharpest_bends(network: MLP, box: Box, fitted: Floats, units: Floats, most: int) -> tuple[Floats, Floats]:
    """Points where the network's curvature peaks, and that curvature, the largest first.

    A smooth network rounds off a kink or a tip of f there. `fitted` are points, which gather at such places.
    """
    steps = _STEP * np.concatenate([np.zeros((1, box.inputs)), np.eye(box.inputs), -np.eye(box.inputs)])

    def curvature(points: Floats) -> Floats:
        x = to_user(np, (points + steps[:, None]).reshape(-1, box.inputs), box.scale, float)
        y = (network.predict(x, engine="array") / units).reshape(len(steps), len(points), -1)
        ahead, behind = np.split(y[1:] - y[0], 2)
        return abs(ahead + behind).sum(axis=0).max(axis=1) / _STEP**2

    count = _STARTS // box.inputs  # each takes two passes for each input
    points = np.concatenate([fitted[-count:], box.scattered(count)])
    points = points[np.argsort(-curvature(points))]
    points = points[apart(points, _BENDS_APART, 2 * most)]
    for reach in _BENDS_APART / 2.0 ** np.arange(_CLIMBS):
        tried = (points + reach * box.random.normal(size=(_TRIES, *points.shape))).clip(-1, 1)
        options = np.concatenate([points[None], tried])
        found = curvature(options.reshape(-1, box.inputs)).reshape(options.shape[:2])
        points, peaks = options[found.argmax(axis=0), np.arange(len(points))], found.max(axis=0)
    order = np.argsort(-peaks)
    chosen = order[apart(points[order], _BENDS_APART / 2, most)]
    return points[chosen], peaks[chosen]


def apart(points: Floats, distance: float, most: int) -> list[int]:
    """The first points that are not near any earlier choice."""
    chosen: list[int] = []
    free = np.ones(len(points), bool)
    while free.any() and len(chosen) < most:
        chosen.append(int(free.argmax()))
        free &= abs(points - points[chosen[-1]]).max(axis=1) > distance
    return chosen
