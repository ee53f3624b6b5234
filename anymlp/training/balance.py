"""Balances the loss on derivatives against the loss on values, whatever the units of either."""

import numpy as np

from ..data import derivatives, statistics
from ..data.inputs import InputArray, Rows
from ..distributed import Communicator
from ..formulas.objective import Examples
from ..formulas.scaling import Scaling
from ..state import State
from .scaling import summarisers


def with_room_for_slopes(
    state: State, examples: Examples[InputArray], rows: Rows | None, comm: Communicator
) -> State:
    """Widen a first scaling of the targets, for outputs of which only the gradients show the size."""
    scaling, known = state.scaling, state.summaries
    if not (scaling and scaling.targets and known and known.targets):
        return state
    by_scaled_inputs = derivatives.scaled(examples, scaling._replace(targets=None), 1.0)
    steepness = derivatives.steepness(by_scaled_inputs, np.ones((1, examples.x.width)), rows, comm)
    spread = derivatives.spread_of_values(known.targets.deviation, steepness)
    deviation = np.where(spread > known.targets.deviation, spread, scaling.targets.deviation)
    return state._replace(
        scaling=scaling._replace(targets=scaling.targets._replace(deviation=deviation)),
        summaries=known._replace(targets=known.targets._replace(deviation=spread)),
    )


def gradient_factors(
    scaling: Scaling, examples: Examples[InputArray], rows: Rows | None, comm: Communicator
) -> derivatives.Floats:
    """Return the weight of each derivative's squared error, (outputs, inputs), in the network's units.

    A derivative counts as the change of its output over one deviation of its input. Each output's are then
    weighted together, so that a flat function loses as much on them as on the values, or less if they are
    small. Weighted each by its own size, a derivative that is 0 but for noise would count the most.
    """
    of_inputs, of_targets = summarisers(examples, rows, comm)
    if scaling.inputs:
        runs = np.isfinite(scaling.inputs.deviation).astype(float)
    else:
        inputs = of_inputs()
        runs = np.where(statistics.is_constant(inputs), 1.0, inputs.deviation)
    steepness = derivatives.steepness(derivatives.scaled(examples, scaling, 1.0), runs, rows, comm)
    spread = 1.0 if scaling.targets else derivatives.spread_of_values(of_targets().deviation, steepness)
    shares = np.where(steepness > spread, spread / steepness, 1.0)
    return (shares.T * runs) ** 2
