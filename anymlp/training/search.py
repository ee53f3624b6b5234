"""One epoch of a solver that searches: the training set as its problem, and its points as states."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator

import numpy as np

from .. import trees
from ..backends import Array
from ..data.dataset import Dataset
from ..formulas.activations import Activation, may_have_kink
from ..formulas.architecture import Parameters
from ..formulas.objective import Batch, with_penalty
from ..schemas import kind_of
from ..solvers.search import Point, SearchSolver
from ..state import SolverState, State
from ..trees import Layout
from .drivers import Settled
from .runners import gradient_accumulator, loss_accumulator, require_one_pass
from .steps import Model, Numbers

_EVALUATIONS = "evaluations"
_ROWS_TO_COUNT = 2**14
_EXACT_FIT = 1e4  # times the square of the dtype's epsilon: a loss below it is rounding


class WholeSet:
    """A `Problem`."""

    def __init__(
        self, model: Model, data: Dataset, like: Parameters, l2: float, uses_gradient: bool, compiled: bool
    ) -> None:
        require_one_pass(model, data, "training sets")
        self._model, self._data = model, data
        self._numbers = Numbers(1 / data.whole.rows / model.loss_scale)
        self.has_target_weights = data.example.columns.target_weights is not None
        self.backend, self.architecture, self.l2 = data.backend, model.architecture, l2
        self.team, self.rows = data.whole.team, data.whole.rows
        self.layout, self.evaluations = Layout(data.backend.xp, like), 0
        if uses_gradient:
            self._accumulate = gradient_accumulator(model, data, like, self._numbers, compiled, data.count)
        else:
            self._accumulate = loss_accumulator(model, data, like, compiled)

    @functools.cached_property
    def target_count(self) -> int:
        if not self.has_target_weights:
            return self.rows * self.architecture.sizes[-1]
        xp, batches = self.backend.xp, self.batches(_ROWS_TO_COUNT)
        own = sum(int(xp.count_nonzero(batch.target_weights)) for batch in batches)
        return sum(self.team.all_gather("targets", own))

    def loss(self, w: Array) -> float:
        self.evaluations += 1
        return self._mean(self._accumulate(self.layout.split(w), self._data.blocks()))

    def _mean(self, total: Array) -> float:
        return float(total) / self.rows / self._model.loss_scale

    def loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        self.evaluations += 1
        parameters = self.layout.split(w)
        value, gradient = self._accumulate(parameters, self._data.blocks(), self._numbers)
        value, gradient = with_penalty(
            self.backend.xp,
            self._model.groups,
            parameters,
            value,
            gradient,
            self.l2 * self.rows * self._model.loss_scale,
            self._numbers.factor,
        )
        return self._mean(value), self.layout.join(gradient)

    def batches(self, rows: int) -> Iterator[Batch]:
        with contextlib.closing(self._data.blocks()) as blocks:
            for tables, order in blocks:
                for start in range(0, order.shape[0], rows):
                    picked = order[start : min(start + rows, order.shape[0])]
                    yield self._model.gather(self.backend.xp, tables, picked)


class Search:
    """A `Driver`."""

    loss_precedes_step = is_far_ahead = False
    last_rate: float | None = None
    _point: Point

    def __init__(
        self,
        model: Model,
        solver: SearchSolver,
        l2: float,
        data: Dataset,
        state: State,
        epochs_done: int,
        compiled: bool,
    ) -> None:
        self._solver, self._kind = solver, kind_of(solver)
        self._model, self._epochs_done = model, epochs_done
        self._problem = WholeSet(model, data, state.parameters, l2, solver.uses_gradient, compiled)
        self._split: dict[int, tuple[Array, list[Array]]] = {}
        self._iterations = 0
        known = state.solver_state(self._kind)
        self.start = state._replace(solver=known) if known else self._state(state, Point(None), 0)
        self.go_on_from(self.start)
        if known and epochs_done:  # the first evaluation only finds again what the fit knew
            self._problem.evaluations = int(known.numbers.get(_EVALUATIONS, 1)) - 1

    @property
    def stop_reason(self) -> str | None:
        reason = self._point.stop_reason
        return "converged" if reason == "stalled" and not self.message else reason

    @property
    def message(self) -> str | None:
        """Where no step helps, a smooth network is at a minimum. One with kinks may only be at a kink."""
        architecture, point = self._model.architecture, self._point
        if point.stop_reason != "stalled":
            return None
        if abs(point.loss) < _EXACT_FIT * float(np.finfo(architecture.dtype).eps) ** 2:
            return None
        for activation, width in architecture.layer_functions:
            if isinstance(activation, Activation) and may_have_kink(activation, width):
                return (
                    f"no step lowers the loss, but a kink of {activation.name!r} can cause that "
                    "far from a minimum: use a smooth activation, such as 'tanh'"
                )
        return None

    @property
    def steps_done(self) -> int:
        return self._epochs_done + self._iterations

    def epoch(self) -> Generator[int, None, None]:
        self._solver.check()  # a callback may have changed it
        self._point = self._solver.step(self._problem, self._point)
        self._iterations += 1
        yield self._problem.rows

    def settle(self) -> Settled:
        point, start = self._point, self.start
        moved = start._replace(
            parameters=self._problem.layout.split(point.w), steps=start.steps + self._iterations
        )
        state = self._state(moved, point, (start.solver.steps if start.solver else 0) + self._iterations)
        total = point.loss * self._problem.rows * self._model.loss_scale
        return Settled(state, np.array([total]), math.isfinite(point.loss))

    def _state(self, state: State, point: Point, steps: int) -> State:
        """The point's memory becomes moments. Most of its vectors were split in the last epoch."""
        self._split = {
            id(vector): self._split.get(id(vector))
            or (vector, trees.leaves(self._problem.layout.split(vector)))
            for vector in point.memory
        }
        vectors = [self._split[id(vector)][1] for vector in point.memory]
        by_array = (tuple(each[i] for each in vectors) for i in range(len(trees.leaves(state.parameters))))
        numbers = {**point.numbers, _EVALUATIONS: float(self._problem.evaluations)}
        moments = trees.with_leaves(state.parameters, by_array)
        return state._replace(solver=SolverState(self._kind, steps, moments, numbers))

    def go_on_from(self, state: State) -> None:
        layout, solver = self._problem.layout, state.solver
        by_array = [moments for group in solver.moments.values() for moments in group] if solver else []
        memory = tuple(layout.join({"": vector}) for vector in zip(*by_array, strict=True))
        self._point = Point(layout.join(state.parameters), memory, solver.numbers if solver else {})
