"""One epoch of a gradient solver: its batches, their numbers, and the states that they lead to."""

import contextlib
import functools
import math
from collections.abc import Generator, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..data.dataset import Blocks, Cursor, Dataset
from ..data.randomness import Shuffler, Stream, random_stream
from ..formulas.dropout import dropout_numbers, scramble
from ..solvers.schedules import rates_at
from ..state import SolverState, State
from .engines import MOST_STEPS
from .options import Options
from .pacing import rows_at_once, steps_at_once
from .runners import Accumulator, gradient_accumulator, make_runner
from .steps import Learning, Model, Numbers, Sums


class Settled(NamedTuple):
    state: State
    loss: float  # the sum of E since the last time; NaN if anything is not finite


class Descent:
    """Steps run ahead on the engine. `settle` reads them back; until then the network has its old state."""

    def __init__(self, model: Model, options: Options, data: Dataset, state: State, compiled: bool) -> None:
        self._options, self._data, self._start = options, data, state
        solver, rows = options.solver, data.count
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
        self._shuffler = Shuffler(state.seed) if shuffles else None
        self._steps = self._settled_steps = 0
        self._epochs = state.epochs
        self.last_rate = 0.0
        self._no_loss = model.no_loss(data.backend)
        carry = Learning(state.parameters, self._solver.moments, self._no_loss, 0)
        numbers, step = self._numbers(self._batch_size, 0.0), functools.partial(model.train, solver)
        example: tuple[Any, ...]
        self._accumulate: Accumulator | None = None
        if self._batch_size <= rows_at_once(model.architecture, data.backend):
            rows, example = self._batch_size, (carry, None, data.example, numbers)
        else:
            self._accumulate = gradient_accumulator(
                model, data, state.parameters, numbers.for_gradient(), compiled, self._batch_size
            )
            rows, example = 1, (carry, Sums(self._no_loss, state.parameters), None, numbers)
        self._runner = make_runner(model, data.backend, compiled, step, rows, example)
        self._runner.load(carry)

    def epoch(self) -> Generator[int, None, None]:
        """Train on each row once. It pauses often, and gives the number of rows since the last pause."""
        self._epochs += 1
        self._options.solver.check()  # a callback may have changed it
        blocks = self._data.blocks(
            self._shuffler, self._epochs - 1, 1 if self._accumulate else self._batch_size
        )
        with contextlib.closing(blocks):
            yield from (
                self._steps_apart(self._accumulate, blocks) if self._accumulate else self._whole_steps(blocks)
            )

    def _whole_steps(self, blocks: Blocks) -> Iterator[int]:
        for tables, order in blocks:
            self._runner.bind(None, tables)
            for start in range(0, order.shape[0], self._burst):
                rows = min(self._burst, order.shape[0] - start)
                self._runner.run(order[start : start + rows], self._next_numbers(rows))
                yield rows

    def _steps_apart(self, accumulate: Accumulator, blocks: Blocks) -> Iterator[int]:
        """The gradient in pieces, and then the update."""
        cursor, once = Cursor(blocks), self._data.backend.put(np.zeros(1, np.int32))
        for start in range(0, self._data.count, self._batch_size):
            rows = min(self._batch_size, self._data.count - start)
            numbers = self._next_numbers(rows)
            sums = accumulate(self._runner.peek().parameters, cursor.take(rows), numbers.for_gradient())
            self._runner.bind(sums, None)
            self._runner.run(once, numbers)
            yield rows

    def _next_numbers(self, rows: int) -> Numbers:
        steps = np.arange(self._steps, self._steps + math.ceil(rows / self._batch_size))
        rates = rates_at(self._options.solver.rate, steps, self._options.epochs * self.steps_per_epoch)
        self.last_rate = rates if isinstance(rates, float) else float(rates.max())
        numbers = self._numbers(rows, rates)
        self._steps += len(steps)
        return numbers

    @property
    def is_far_ahead(self) -> bool:
        """Whether a long epoch should settle now, to bound what a rollback loses and what float32 sums."""
        return self._steps - self._settled_steps >= MOST_STEPS

    def settle(self) -> Settled:
        carry: Learning = self._runner.carry()
        loss, counted = self._runner.read(carry.loss, carry.steps) or (math.nan, 0)
        steps = int(counted)
        self._runner.load(carry._replace(loss=self._no_loss))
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
