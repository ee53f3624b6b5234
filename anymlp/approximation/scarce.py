"""The last fit of a search that is short of samples: a wide layer, or a copy of it in the shape demanded."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..surrogates.box import Floats
from ..surrogates.network import ScaledNetwork
from ..toolkit import Budget
from . import evidence
from .approximant import Approximant, Design, threads_for
from .function import SampledFunction, read_samples
from .goal import Goal
from .trained import POINTS_PER_PARAMETER, GrowingNetwork, first_parameters

_MAX_COPY_PARAMETERS = 600
_CLOSER = 10  # a copy is this many times as close to the wide layer as that is to f, or must be


def fit_scarce(
    f: SampledFunction, goal: Goal, design: Design, budget: Budget, count: int, show: Callable[[], None]
) -> Approximant:
    """Fit to up to `count` of the evenly spread samples. The errors there are those of leaving each out."""

    def goes_on() -> bool:
        show()
        return not budget.is_spent

    # The latest come first, since the user's own may crowd into a part of the box. A repeated sample would
    # stand in for its twin when that is left out.
    rows = f.spread[np.sort(np.unique(f.x[f.spread], axis=0, return_index=True)[1])][::-1][:count]
    points, targets = f.box.to_unit(f.x[rows]), goal.targets(f.y[rows])[0]
    with threads_for(len(rows)):
        wide, errors = evidence.fit_by_evidence(points, targets, goal.scale, f.box.random, goes_on)
    if design.depths[0] == 1 and wide.sizes[1] <= design.max_units:
        fitted = Approximant(design.converted(wide), f, goal, rows, is_trained=False)
    else:
        teacher, rmse = Approximant(wide, f, goal, rows, is_trained=False), np.sqrt(np.mean(errors**2))
        copy = _distilled(teacher, max(rmse, goal.scaled_tolerance) / _CLOSER, f, goal, design, budget, show)
        fitted = Approximant(copy, f, goal, rows, is_trained=True)
    fitted.count_left_out(errors)
    return fitted


def _distilled(
    teacher: Approximant,
    target_rmse: float,
    f: SampledFunction,
    goal: Goal,
    design: Design,
    budget: Budget,
    show: Callable[[], None],
) -> ScaledNetwork:
    """Train a network on the teacher's outputs, which cost no evaluations. Widen it until it is close."""

    def predict(*x: Floats) -> Any:
        return teacher.network.predict(np.column_stack(x), engine="array", check_finite=False)

    box, outputs = f.box, goal.outputs
    taught = SampledFunction(predict, box, read_samples(([], []), box.inputs), np.inf, Budget(), True)
    network, parameters = (
        GrowingNetwork(design.depths[0], taught, goal, design),
        first_parameters(box.inputs, outputs),
    )
    while True:
        taught.cover(2 * POINTS_PER_PARAMETER * parameters / outputs, np.inf, box.uniform_points)
        network.grow(network.max_width(parameters), taught.spread, goal)
        copy = network.fit(taught.spread, goal, target_rmse, budget.remaining(), show).scaled
        is_widest = network.width >= network.max_width(_MAX_COPY_PARAMETERS)
        if is_widest or 2 * network.loss <= target_rmse**2 or budget.is_spent:
            return copy
        parameters = min(2 * parameters, _MAX_COPY_PARAMETERS)
