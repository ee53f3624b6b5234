"""Online learning: `fit(epochs=1)` on one small batch, again and again.

Setting up a fit takes longer than one step of a small network. So a fit of one step leaves its set-up with
the model, and the same call with other rows only checks those, scales them and takes the step.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import numpy as np

from .. import budget
from ..custom.solvers import guard_solver
from ..data.checks import check_fit_data
from ..data.dataset import Dataset, make_datasets
from ..distributed import ALONE
from ..engines import next_power_of_two
from ..formulas.losses import BuiltInLoss, Likelihood
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scaling
from ..solvers.base import GradientSolver
from ..state import Model, State
from .freezing import frozen_names
from .history import History
from .minibatch import MinibatchTrainer
from .monitor import as_reported
from .options import Options, check_solver
from .rescaling import with_updated_scaling
from .scaling import TrainingRows

Fit = TypeVar("Fit", bound=Callable[..., History])

# The arguments of `MLP.fit` that `OnlineFit.again` reads anew in each call.
_READ_AGAIN = frozenset({"sample_weight", "target_weight", "solver"})
# Those that it takes from the set-up. With any other argument that is not None, the call is a whole fit.
_SET_UP = frozenset(
    {"loss", "epochs", "batch_size", "shuffle", "reduction", "l2", "dropout", "rescale", "progress", "engine"}
)
_IMMUTABLE = frozenset({bool, int, float, np.float64, str, BuiltInLoss, Likelihood})


def with_shortcut(whole_fit: Fit) -> Fit:
    """Decorate `MLP.fit`, so that a call like the last one takes its step with that call's set-up."""

    @functools.wraps(whole_fit)
    def fit(network: Any, X: Any, y: Any, **keywords: Any) -> History:
        model, call = network._model, _describe_call(keywords)
        if call and (kept := model.online_fit) and kept.call == call:
            given = Examples(X, y, keywords.get("sample_weight"), keywords.get("target_weight"))
            with model.backend.computing(waits=True):
                if history := kept.again(model, given, keywords.get("solver")):
                    return history
        history = whole_fit(network, X, y, **keywords)
        if call and model.online_fit:
            model.online_fit.call = call
        else:
            model.online_fit = None
        return history

    return cast(Fit, fit)


def _describe_call(keywords: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a call's settings, so that equal ones need the same set-up. None if it needs a whole fit."""
    solver = keywords.get("solver")
    call: dict[str, Any] = {"solver": solver if isinstance(solver, str) else type(solver)}
    for name, value in keywords.items():
        if value is None or (name in _SET_UP and type(value) in _IMMUTABLE):
            call[name] = type(value), value  # True equals 1, but is no number of epochs
        elif name not in _READ_AGAIN:
            return None
    return call


class OnlineFit:
    """The set-up of a fit that took one step, and led to `state`."""

    call: dict[str, Any] | None = None  # as `_describe_call` gives it

    def __init__(
        self, objective: Objective, options: Options, trainer: MinibatchTrainer, data: Dataset, state: State
    ) -> None:
        assert isinstance(options.solver, GradientSolver)
        self._objective, self._options, self._trainer = objective, options, trainer
        self._state: State | None = state
        self._solver, self._solver_form = options.solver, options.solver._form
        self._form, self._rows = _form(data), data.count

    def again(self, model: Model, given: Examples[Any], solver: Any) -> History | None:
        """Repeat the fit on these examples. If they need a whole fit, change nothing and return None."""
        started, state, objective, backend = budget.clock(), model.state, self._objective, model.backend
        if state is not self._state or not self._adopt_solver(solver):
            return None
        known = state.column_names
        examples, _, names = check_fit_data(given, None, objective, backend, known)
        if examples.x.rows > self._rows or names != known:
            return None
        scaled = with_updated_scaling(
            state,
            model,
            TrainingRows(examples, None, ALONE),
            self._options.rescale,
            frozen_names(self._solver),
        )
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
            [float(loss)], stop_reason="epochs", engine="compiled", seconds=budget.clock() - started
        )

    def _adopt_solver(self, solver: Any) -> bool:
        """Take this call's solver, which is of the same kind. Returns whether the compiled step suits it."""
        if solver is None or isinstance(solver, str):
            return True
        check_solver(solver, self._objective.architecture)
        self._solver = solver
        return isinstance(solver.rate, float) and solver._form == self._solver_form


def keep_set_up(
    model: Model, objective: Objective, options: Options, trainer: Any, data: Dataset, start: State
) -> None:
    """Leave a finished fit's set-up with the model, if it took one compiled step that cannot change."""
    architecture, solver = objective.architecture, options.solver
    if options.epochs > 1 or options.progress or type(trainer) is not MinibatchTrainer or data.streamer:
        return
    is_one_compiled_step = trainer.steps_per_epoch == 1 and trainer.scan.idle
    # While a stream's scaling keeps changing, the next call would only find that it needs a whole fit.
    is_steady = start.scaling is None or model.state.scaling is start.scaling
    if not (is_one_compiled_step and is_steady and isinstance(getattr(solver, "rate", None), float)):
        return
    is_fixed = (
        not architecture.guards and type(objective.loss) in _IMMUTABLE and guard_solver(solver) is solver
    )
    if is_fixed and not architecture.members:
        model.online_fit = OnlineFit(objective, options, trainer, data, model.state)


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
