"""Online learning: `fit(epochs=1)` on one small batch, again and again.

Setting up a fit takes longer than one step of a small network. So a fit of one step leaves its set-up with
the model, and the same call with other rows only checks those, scales them and takes the step.
"""

import time
from collections.abc import Hashable
from typing import Any

from ..data.checks import check_fit_data
from ..data.dataset import Dataset, make_datasets
from ..distributed import ALONE
from ..engines import next_power_of_two
from ..formulas.losses import BuiltInLoss
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scaling
from ..solvers.base import GradientSolver
from ..state import Model, State
from .history import History
from .minibatch import MinibatchTrainer
from .monitor import as_reported
from .options import Options, check_solver
from .scaling import with_scaling


class OnlineFit:
    """The set-up of a fit that took one step, and led to `state`."""

    def __init__(
        self, objective: Objective, options: Options, trainer: MinibatchTrainer, data: Dataset, state: State
    ) -> None:
        assert isinstance(options.solver, GradientSolver)
        self._objective, self._options, self._trainer = objective, options, trainer
        self._state: State | None = state
        self._solver, self._averages = options.solver, options.solver.average
        self._form, self._rows = _form(data), data.count

    def again(self, model: Model, given: Examples[Any], solver: Any) -> History | None:
        """Repeat the fit on these examples. None says that only a whole fit will do, and changes nothing."""
        started, state, objective, backend = time.monotonic(), model.state, self._objective, model.backend
        if state is not self._state or not self._takes(solver):
            return None
        known = state.columns, state.target_columns
        examples, _, columns = check_fit_data(given, None, objective, backend, known)
        if examples.x.rows > self._rows or columns != known:
            return None
        scaled = with_scaling(state, model, examples, None, ALONE, self._options.rescale)
        if scaled.scaling is not state.scaling:
            return None
        (data,) = make_datasets(
            examples, [(None, examples.sample_weights)], state.scaling or Scaling(), objective, backend, ALONE
        )
        if _form(data) != self._form:
            return None
        self._state = None  # a step that fails leaves the set-up unusable
        new, losses, is_finite = self._trainer.step_on(data, self._solver)
        if not is_finite:
            return None
        model.state = self._state = (
            new if new.summaries is scaled.summaries else new._replace(summaries=scaled.summaries)
        )
        loss = as_reported(losses.item() / data.count, data, self._options)
        return History(
            [float(loss)], stop_reason="epochs", engine="compiled", seconds=time.monotonic() - started
        )

    def _takes(self, solver: Any) -> bool:
        """Take up this call's solver, if it needs the same code. A name is the same as before."""
        if solver is None or isinstance(solver, str):
            return True
        if type(solver) is not type(self._solver):
            return False
        check_solver(solver, None)
        self._solver = solver
        return isinstance(solver.rate, float) and solver.average == self._averages


def online_fit(
    objective: Objective, options: Options, trainer: Any, data: Dataset, state: State
) -> OnlineFit | None:
    """Keep a finished fit's set-up, if it took one compiled step that reads nothing but its inputs."""
    architecture, solver = objective.architecture, options.solver
    is_one_step = type(trainer) is MinibatchTrainer and trainer.steps_per_epoch == 1 and not data.streamer
    if not (is_one_step and isinstance(getattr(solver, "rate", None), float)):
        return None
    if architecture.members or architecture.has_own_formulas or not isinstance(objective.loss, BuiltInLoss):
        return None
    return OnlineFit(objective, options, trainer, data, state) if solver._is_built_in else None


def _form(data: Dataset) -> Hashable:
    """Describe all about a dataset that can differ between calls, and that the compiled step depends on."""
    _, y, sample_weights, target_weights, *_ = data.tables
    return (
        next_power_of_two(data.count),
        data.row_entries is None,
        y.dtype,
        sample_weights is None,
        target_weights is None,
        data.streamer,
    )
