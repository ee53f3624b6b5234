"""One call of `fit`, from the user's data to the end of the loop."""

import warnings
from typing import Any

from ..backends import Backend, to_host
from ..distributed import Communicator
from ..formulas.fingerprints import is_alike
from .checkpoints import Checkpoints, Standing
from .datasets import check_data, make_datasets
from .history import DivergenceWarning, History
from .identity import team_identity
from .loop import StateHolder, Training
from .options import Options
from .steps import Model


def fit(
    model: Model,
    backend: Backend,
    network: StateHolder,
    data: tuple[Any, ...],
    options: Options,
    team: Communicator,
) -> History:
    """`data` is X, y, the sample weights, the target weights and the validation."""
    state = network.read()
    given = check_data(model, backend, state, data[:4], data[4])
    if team.size > 1:
        team.require_same(team_identity(model, backend, options, given), is_alike)
        state = team.broadcast("the start", lambda: state.moved(to_host)).moved(backend.put)
    checkpoints = (
        None if options.checkpoint is None else Checkpoints(model, backend, state, given, options, team)
    )
    resumed = checkpoints and checkpoints.resume(given)
    if resumed and resumed.history.stop_reason:
        network.publish(resumed.state)
        return resumed.history
    fresh = state._replace(
        diverged=(), is_unseeded=False, is_drawn=False, run=checkpoints.run if checkpoints else None
    )
    standing = resumed or Standing(fresh, History(), None)
    model, datasets, state = make_datasets(
        model, backend, standing.state, given, options.solver, None if resumed else options.rescale, team
    )
    del given  # on a GPU it can hold an unscaled copy of the data
    history = Training(model, options, datasets, standing._replace(state=state), network, checkpoints).run()
    if history.diverged:
        message = f"members {history.diverged} diverged, and predict leaves them out of its average"
        warnings.warn(message, DivergenceWarning, stacklevel=3)
    return history
