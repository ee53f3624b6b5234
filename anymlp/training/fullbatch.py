"""A search solver's training: the training set as its problem, and one iteration as an epoch."""

import functools
import math
from collections.abc import Generator, Iterator

import numpy as np

from ..backends import Array
from ..custom.solvers import guard_solver
from ..data.dataset import Dataset
from ..engines import Engine
from ..formulas.layers import Parameters
from ..formulas.least_squares import GradientResiduals, Residuals, ValueResiduals
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective, Scalar
from ..solvers.base import Point, SearchSolver
from ..state import EVALUATIONS, SolverState, State
from ..trees import Flattener
from .accumulation import Accumulator, gradient_accumulator, loss_accumulator, require_set_in_one_piece
from .minibatch import Chunk
from .optimizer import SyncResult
from .options import Options

_ROWS_TO_COUNT = 2**14
_DENSE_ELEMENTS = 2**21  # of sparse rows that are made dense at a time
_EXACT_FIT = 1e4  # times the square of the dtype's epsilon: a loss below it is rounding


class FullBatchProblem:
    """The mean loss over a whole dataset, as a function of one vector. `Problem` documents its methods."""

    def __init__(
        self, engine: Engine, objective: Objective, data: Dataset, start: Parameters, l2: float
    ) -> None:
        require_set_in_one_piece(objective, data, "training sets")
        self._engine, self._objective, self._data, self._start = engine, objective, data, start
        self.backend, self.xp, self.comm, self.rows = data.backend, data.backend.xp, data.comm, data.total
        self.architecture, self.l2, self.evaluations = objective.architecture, l2, 0
        self.has_target_weights = data.tables.target_weights is not None
        kind = ValueResiduals if data.tables.gradients is None else GradientResiduals
        self.residuals: Residuals = kind(self.architecture, self.has_target_weights)
        self._scalars = GradientScalars(1 / data.total / objective.loss_scale)
        self._flattener = Flattener(self.xp, {name: start[name] for name in self.architecture.trained})

    @functools.cached_property
    def losses(self) -> Accumulator[Scalar]:
        return loss_accumulator(self._engine, self._objective, self._data, self._start)

    @functools.cached_property
    def gradients(self) -> Accumulator[LossAndGradient]:
        return gradient_accumulator(
            self._engine, self._objective, self._data, self._start, self._scalars, self._data.count
        )

    def unflatten(self, w: Array) -> Parameters:
        return {**self._start, **self._flattener.unflatten(w)}

    def narrowed(self, w: Array) -> Array:
        """Give a vector the network's dtype: NumPy widens one that a float64 number multiplies."""
        return self.xp.astype(w, self.backend.dtype(self.architecture.dtype), copy=False)

    def flatten(self, arrays: Parameters) -> Array:
        return self._flattener.flatten({name: arrays[name] for name in self.architecture.trained})

    def loss(self, w: Array) -> float:
        self.evaluations += 1
        return self._mean(self.losses(self.unflatten(self.narrowed(w))))

    def loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        self.evaluations += 1
        parameters = self.unflatten(self.narrowed(w))
        strength = self.l2 * self.rows * self._objective.loss_scale
        found = self.gradients(parameters, self._scalars)
        total, gradient = self._objective.with_penalty(
            self.xp, parameters, found, strength, self._scalars.factor
        )
        return self._mean(total), self.flatten(gradient)

    def _mean(self, total: Scalar) -> float:
        return float(total) / self.rows / self._objective.loss_scale

    def batches(self, rows: int) -> Iterator[Examples[Array]]:
        is_sparse = self._data.row_entries is not None  # solvers get dense arrays even then
        rows = min(rows, math.ceil(_DENSE_ELEMENTS / self.architecture.inputs)) if is_sparse else rows
        for batch in self._data.batches(rows):
            x = self._objective.inputs(self.xp, batch, self._data.units)
            yield batch._replace(x=self.backend.put(x.to_scipy().toarray()) if is_sparse else x)

    @functools.cached_property
    def target_count(self) -> int:
        unweighted = 0 if self.has_target_weights else self.rows * self.architecture.outputs
        if unweighted and self._data.tables.gradients is None:
            return unweighted
        own = sum(
            int(self.xp.count_nonzero(weights))
            for batch in self.batches(_ROWS_TO_COUNT)
            for weights in (batch.target_weights, batch.gradient_weights)
            if weights is not None
        )
        return unweighted + sum(self.comm.all_gather("targets", own))


class FullBatchTrainer:
    """A `Trainer` that asks a search solver for one iteration in each epoch."""

    loss_precedes_step = needs_sync = False
    steps_per_epoch, last_rate = 1, None
    _point: Point

    def __init__(
        self,
        solver: SearchSolver,
        engine: Engine,
        objective: Objective,
        options: Options,
        data: Dataset,
        state: State,
        epochs_done: int,
    ) -> None:
        assert isinstance(options.l2, float)
        if objective.architecture.precision:  # a search compares losses that differ by less than rounding
            exact = objective.architecture.replace(tf32=False, bf16=False)
            objective = objective._replace(architecture=exact)
        self._solver, self._objective, self._iterations = guard_solver(solver), objective, 0
        self._problem = problem = FullBatchProblem(engine, objective, data, state.parameters, options.l2)
        self.scan = problem.gradients.scan if solver.uses_gradient else problem.losses.scan
        known = state.solver_of_kind(solver._kind)
        self._known = known or SolverState(
            solver._kind, 0, dict.fromkeys(objective.architecture.trained, ()), scalars={EVALUATIONS: 0.0}
        )
        self.start = state._replace(solver=self._known)
        self.load_state(self.start)
        if known and epochs_done:  # a resumed fit's first evaluation repeats its last, and does not count
            problem.evaluations = int(known.scalars.get(EVALUATIONS, 1)) - 1

    def epochs_at_once(self) -> int:
        return 1

    def chunks(self, epochs: int) -> Generator[Chunk, None, None]:
        yield Chunk(self._problem.rows)

    def step(self, chunk: Chunk) -> None:
        self._point = self._solver.step(self._problem, self._point)
        self._iterations += 1

    def sync(self, copies: bool = True) -> SyncResult:
        point, start, problem = self._point, self.start, self._problem
        scalars = {name: float(n) for name, n in {**point.scalars, EVALUATIONS: problem.evaluations}.items()}
        solver = self._known._replace(
            steps=self._known.steps + self._iterations, vectors=point.memory, scalars=scalars
        )
        state = start._replace(
            parameters=problem.unflatten(point.w), steps=start.steps + self._iterations, solver=solver
        )
        total = point.loss * problem.rows * self._objective.loss_scale
        return SyncResult(state, np.array([[total]]), math.isfinite(point.loss))

    def load_state(self, state: State) -> None:
        assert state.solver
        self._point = Point(
            self._problem.flatten(state.parameters), state.solver.vectors, state.solver.scalars
        )

    def close(self) -> None:
        self.scan.release()

    @property
    def verdict(self) -> tuple[str | None, str | None]:
        """The solver's reason to stop, and advice. A stall counts as convergence unless there are kinks."""
        architecture, point = self._objective.architecture, self._point
        if point.stop_reason != "stalled":
            return point.stop_reason, None
        is_exact = abs(point.loss) < _EXACT_FIT * float(np.finfo(architecture.dtype).eps) ** 2
        if not is_exact and (kinked := architecture.find_kink()):
            return "stalled", (
                f"no step lowers the loss, but a kink of {kinked!r} can cause that far from a minimum: "
                "use a smooth activation, such as 'tanh'"
            )
        return "converged", None
