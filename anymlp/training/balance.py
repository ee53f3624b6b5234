"""Balances the loss on derivatives against the loss on values, whatever the units of either."""

import numpy as np

from ..data import statistics
from ..data.derivatives import GradientScaler
from ..data.inputs import InputArray, Rows
from ..data.statistics import Floats
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.objective import Examples
from ..formulas.scaling import Scaling
from ..state import State
from .scaling import summarisers

_LARGEST_STEEPNESS = 1e3  # in deviations of the values


def _spread(deviations: Floats, steepness: Floats) -> Floats:
    """Return each output's deviation or, where its values happen to be all but equal, its steepness.

    Samples of sin(kπ) tell nothing of the size of a sine, but their slopes do.
    """
    return np.where(steepness > _LARGEST_STEEPNESS * deviations, steepness, deviations)


def with_room_for_slopes(
    state: State,
    architecture: Architecture,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
) -> State:
    """Widen a first scaling of the targets, for outputs of which only the gradients show the size."""
    scaling, known = state.scaling, state.summaries
    if not (scaling and scaling.targets and known and known.targets) or architecture.output.kind == "exp":
        return state
    steepness = GradientScaler(architecture, Scaling(scaling.inputs)).steepness(examples, 1.0, rows, comm)
    spread = _spread(known.targets.deviation, steepness)
    deviation = np.where(spread > known.targets.deviation, spread, scaling.targets.deviation)
    return state._replace(
        scaling=scaling._replace(targets=scaling.targets._replace(deviation=deviation)),
        summaries=known._replace(targets=known.targets._replace(deviation=spread)),
    )


def gradient_factors(
    scaling: Scaling,
    architecture: Architecture,
    examples: Examples[InputArray],
    rows: Rows | None,
    comm: Communicator,
) -> Floats:
    """Return the weight of each derivative's squared error, (outputs, inputs), in the network's units.

    A derivative counts as the change of its output over one deviation of its input. Each output's are then
    weighted together, so that a flat function loses as much on them as on the values, or less if they are
    small. Weighted each by its own size, a derivative that is 0 but for noise would count the most.
    """
    of_inputs, of_targets = summarisers(examples, rows, comm)
    if scaling.inputs:
        steps = np.isfinite(scaling.inputs.deviation).astype(float)
    else:
        inputs = of_inputs()
        steps = np.where(
            statistics.is_constant(inputs) | (architecture.log_inputs or False), 1.0, inputs.deviation
        )
    steepness = GradientScaler(architecture, scaling).steepness(examples, steps, rows, comm)
    spread = 1.0 if scaling.targets else _spread(of_targets().deviation, steepness)
    shares = np.where(steepness > spread, spread / steepness, 1.0)
    return (shares.T * steps) ** 2
