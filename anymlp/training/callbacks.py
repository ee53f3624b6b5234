"""Calls the user's callback after an epoch, and finds out what it has changed, on any rank."""

from typing import Any

from ..backends import to_host
from ..distributed import Communicator
from ..formulas.fingerprints import current_digests, is_alike
from ..formulas.objective import Objective
from ..schemas import as_json
from ..solvers.base import GradientSolver, update_digests
from ..state import Model, State
from .history import History
from .options import Options, check_solver


class Callback:
    """Wraps the user's callback, which may stop the fit, or change the weights, the solver or a formula."""

    def __init__(self, model: Model, objective: Objective, options: Options, comm: Communicator) -> None:
        self._model, self._objective, self._options, self._comm = model, objective, options, comm
        self._compiled_in: Any = None

    def _constants(self, state: State) -> Any:
        """Describe what the compiled step holds as constants. A built-in solver's numbers are inputs."""
        solver, architecture = self._options.solver, self._objective.architecture
        settings = getattr(solver, "average", None) if solver._is_built_in else as_json(solver)
        if state.solver and isinstance(solver, GradientSolver) and not solver._is_built_in:
            front = architecture.leading_shape
            settings = (
                settings,
                update_digests(solver, architecture.trained, state.solver.by_parameter, front),
            )
        return settings, current_digests(architecture, self._objective.loss)

    def __call__(self, history: History, state: State) -> tuple[bool, State | None]:
        """Return whether the fit is to stop and, if its steps must be made anew, the state to go on from."""
        options, comm = self._options, self._comm
        self._compiled_in = self._compiled_in or self._constants(state)
        asks_to_stop = bool(options.callback and _is_true(options.callback(history)))
        check_solver(options.solver, self._objective.architecture.members)
        if self._model.architecture.precision != self._objective.architecture.precision:
            raise ValueError("a callback cannot change bf16 or tf32: end the fit, set it, and fit again")
        if comm.size > 1:
            comm.require_same({"solver": as_json(options.solver)}, is_alike)
        now, before, self._compiled_in = self._model.state, self._compiled_in, self._constants(state)
        news = comm.all_gather(
            "the callback", (asks_to_stop, now is not state or self._compiled_in != before)
        )
        asks_to_stop, has_changed = map(any, zip(*news, strict=True))
        if not has_changed:
            return asks_to_stop, None
        if now.summaries is not state.summaries and now.scaling is not state.scaling:
            raise ValueError(
                "a callback has fitted the network that is being fitted, and changed its scaling"
            )
        if comm.size > 1:
            offered = None if now is state else now.moved(to_host)
            if first := next(filter(None, comm.all_gather("the callback's weights", offered)), None):
                now = first.moved(self._model.backend.put)
        return asks_to_stop, now._replace(run=state.run)


def _is_true(answer: object) -> bool:
    """Only True, or an array's True, stops a fit: `lambda h: file.write(...)` returns a count."""
    return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))
