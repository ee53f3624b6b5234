"""One epoch of a gradient solver: its batches, their numbers, and the states that they lead to."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..data.dataset import Dataset
from ..data.randomness import Shuffler, Stream, random_stream
from ..formulas.dropout import dropout_numbers, scramble
from ..solvers.schedules import rates_at
from .engines import MOST_STEPS
from .options import Options
from .pacing import steps_at_once
from .runners import training_runner
from .state import SolverState, State
from .steps import Learning, Model, Numbers


class Settled(NamedTuple):
    state: State
    loss: float  # the sum of E since the last time; NaN if anything is not finite


class Descent:
    """Steps run ahead on the engine. `settle` reads them back; until then the network has its old state."""

    def __init__(self, model: Model, options: Options, data: Dataset, state: State, compiled: bool) -> None:
        self._options, self._data, self._start = options, data, state
        solver, rows = options.solver, len(data.rows)
        self._batch_size = min(options.batch_size or rows, rows)
        self.steps_per_epoch = math.ceil(rows / self._batch_size)
        self._burst = self._batch_size * steps_at_once(
            model.architecture, data.backend, self._batch_size, compiled
        )
        kind = type(solver).__name__
        if state.solver and state.solver.kind == kind:
            self._solver = state.solver
        else:
            self._solver = SolverState(kind, 0, solver.initial_moments(data.backend.xp, state.parameters))
        self._dropout_key = random_stream(state.seed, Stream.DROPOUT).integers(2**31, dtype=np.int32)
        shuffles = options.shuffle and self.steps_per_epoch > 1
        self._shuffler = Shuffler(state.seed, data.backend) if shuffles else None
        self._steps = self._settled_steps = 0
        self._epochs = state.epochs
        self.last_rate = 0.0
        carry = Learning(state.parameters, self._solver.moments, 0.0, 0)
        self._runner = training_runner(
            model, solver, data, self._batch_size, carry, self._numbers(self._batch_size, 0.0), compiled
        )
        self._runner.load(carry)

    def epoch(self) -> Iterator[int]:
        """Train on each row once. It pauses often, and gives the number of rows since the last pause."""
        self._epochs += 1
        self._options.solver.check()  # a callback may have changed it
        for tables, order in self._data.blocks(self._shuffler, self._epochs - 1):
            self._runner.bind(None, tables)
            for start in range(0, order.shape[0], self._burst):
                rows = min(self._burst, order.shape[0] - start)
                steps = np.arange(self._steps, self._steps + math.ceil(rows / self._batch_size))
                rates = rates_at(
                    self._options.solver.rate, steps, self._options.epochs * self.steps_per_epoch
                )
                self.last_rate = rates if isinstance(rates, float) else float(rates.max())
                self._runner.run(order[start : start + rows], self._numbers(rows, rates))
                self._steps += len(steps)
                yield rows

    @property
    def is_far_ahead(self) -> bool:
        """Whether a long epoch should settle now, to bound what a rollback loses and what float32 sums."""
        return self._steps - self._settled_steps >= MOST_STEPS

    def settle(self) -> Settled:
        carry: Learning = self._runner.carry()
        loss, counted = self._runner.read(carry.loss, carry.steps) or (math.nan, 0)
        steps = int(counted)
        self._runner.load(carry._replace(loss=0.0))
        self._settled_steps = steps
        state = self._start._replace(
            parameters=carry.parameters,
            epochs=self._epochs,
            steps=self._start.steps + steps,
            solver=SolverState(self._solver.kind, self._solver.steps + steps, carry.moments),
        )
        return Settled(state, loss)

    def _numbers(self, rows: int, rates: np.ndarray | float) -> Numbers:
        """The numbers of the next steps, which take `rows` rows between them."""
        options = self._options
        full, rest = divmod(rows, self._batch_size)
        sizes = np.array([self._batch_size] * full + [rest], float) if rest else float(self._batch_size)
        steps = np.arange(self._steps, self._steps + full + bool(rest))
        dropout = None
        if any(options.dropout):
            keys = scramble((self._start.steps + steps).astype(np.int32) ^ self._dropout_key)
            dropout = dropout_numbers(keys, options.dropout)
        return Numbers(
            factor=1 / sizes if options.reduction == "mean" else self._data.mean_weight,
            dropout=dropout,
            penalty=options.l2 * sizes if options.l2 else 0.0,
            solver=options.solver.step_numbers(rates, self._solver.steps + steps + 1),
        )
