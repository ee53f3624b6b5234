"""One epoch of a gradient solver: its batches, their numbers, and the states that they lead to."""

import contextlib
import functools
import itertools
import math
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from .. import trees
from ..data.dataset import Blocks, Cursor, Dataset
from ..data.randomness import Shuffler, Stream, random_stream
from ..data.shards import rows_taken
from ..formulas.dropout import dropout_numbers, scramble
from ..solvers.base import GradientSolver
from ..solvers.schedules import Steps, rates_at
from ..state import State
from .drivers import Settled
from .engines import MAX_STEPS
from .members import for_members
from .options import Options
from .pacing import next_power_of_two, rows_at_once, steps_at_once
from .runners import Accumulator, gradient_accumulator, make_runner, require_one_piece
from .steps import Learning, Model, Numbers, Sums


class Descent:
    """Steps run ahead on the engine. `settle` reads them back; until then the network has its old state."""

    stop_reason = message = None

    def __init__(
        self,
        model: Model,
        solver: GradientSolver,
        options: Options,
        data: Dataset,
        state: State,
        epochs_done: int,
        compiled: bool,
    ) -> None:
        self._options, self._data, self._members = options, data, model.architecture.members
        self._rule, backend = solver, data.backend
        self._whole = whole = data.whole
        self._batch_size = min(options.batch_size or whole.rows, whole.rows)
        self._steps_per_epoch = math.ceil(whole.rows / self._batch_size)
        self.loss_precedes_step = self._steps_per_epoch == 1
        self._burst = self._batch_size * steps_at_once(
            model.architecture, backend, self._batch_size, compiled
        )
        self._solver, self._loss_scale = state.gradient_solver_state(backend.xp, solver), model.loss_scale
        self.start = state._replace(solver=self._solver)
        self._dropout_key = random_stream(state.seed, Stream.DROPOUT).integers(2**31, dtype=np.int32)
        self._first_row = np.int32(
            sum(whole.counts[: whole.team.rank]) % 2**31
        )  # so that masks differ by rank
        self._shuffler = Shuffler(state.seed) if options.shuffle and self._steps_per_epoch > 1 else None
        self._first_step = epochs_done * self._steps_per_epoch  # of the schedule, if the fit was resumed
        self._steps = self._settled_steps = 0
        self._epochs = state.epochs
        self.last_rate: float | None = None
        self._no_loss = model.no_loss(backend)
        self._input_rates = trees.map_leaves(
            lambda rates: backend.put(rates[..., None], model.architecture.dtype), options.input_rates
        )

        carry = Learning(state.parameters, self._solver.moments, self._no_loss, 0)
        numbers = self._numbers(np.zeros(1, np.int64), float(self._batch_size), 0.0)
        example: tuple[Any, ...]
        self._accumulate: Accumulator | None = None
        max_rows = rows_at_once(model.architecture, backend)
        require_one_piece(model, whole.team, self._batch_size, max_rows, "batches")
        if self._batch_size <= max_rows and whole.team.size == 1:
            rows = min(options.batch_size or max_rows, next_power_of_two(data.count), max_rows)
            example = (carry, (None, self._input_rates), data.example, numbers)
        else:
            share = math.ceil(self._batch_size * data.count / whole.rows)
            self._accumulate = gradient_accumulator(
                model, data, state.parameters, numbers.for_gradient(), compiled, share
            )
            rows, example = (
                1,
                (carry, (Sums(self._no_loss, state.parameters), self._input_rates), None, numbers),
            )
        self._runner = make_runner(
            model, backend, compiled, functools.partial(model.train, solver), rows, example
        )
        self._runner.load(carry)

    def epoch(self) -> Generator[int, None, None]:
        self._epochs += 1
        self._options.check_solver(self._members)  # a callback may have changed it
        accumulate = self._accumulate
        blocks = self._data.blocks(self._shuffler, self._epochs - 1, 1 if accumulate else self._batch_size)
        with contextlib.closing(blocks):
            yield from self._steps_apart(accumulate, blocks) if accumulate else self._whole_steps(blocks)

    def _whole_steps(self, blocks: Blocks) -> Iterator[int]:
        for tables, order in blocks:
            self._runner.bind((None, self._input_rates), tables)
            for start in range(0, order.shape[0], self._burst):
                rows = min(self._burst, order.shape[0] - start)
                self._runner.run(order[start : start + rows], self._next_numbers(rows))
                yield rows

    def _steps_apart(self, accumulate: Accumulator, blocks: Blocks) -> Iterator[int]:
        """The gradient in pieces or across the team, and then the update."""
        cursor, once = Cursor(blocks), self._data.backend.put(np.zeros(1, np.int32))
        whole, taken = self._whole, 0
        for first in range(0, whole.rows, self._burst):
            last = min(first + self._burst, whole.rows)
            batches = list(itertools.pairwise([*range(first, last, self._batch_size), last]))
            planned = [(self._next_numbers(stop - start), self.last_rate) for start, stop in batches]
            # A function of the step may depend on the shard, and nothing else would show it.
            rates = np.array([rate for _, rate in planned])
            if not all(
                np.allclose(rates, theirs, 1e-12, 0) for theirs in whole.team.all_gather("rates", rates)
            ):
                raise ValueError(
                    f"all ranks need the same rates, but theirs differ before step {self._steps}"
                )
            accumulate.announce(len(batches))
            for (numbers, _), (_, stop) in zip(planned, batches, strict=True):
                before, taken = taken, rows_taken(whole.counts, whole.team.rank, stop)
                own = cursor.take(taken - before)
                sums = accumulate.announced(self._runner.peek().parameters, own, numbers.for_gradient())
                self._runner.bind((sums, self._input_rates), None)
                self._runner.run(once, numbers)
            yield last - first

    @property
    def steps_done(self) -> int:
        return self._first_step + self._steps

    @property
    def is_far_ahead(self) -> bool:
        """A long epoch settles now and then, to bound what a rollback loses and what float32 sums."""
        return self._steps - self._settled_steps >= MAX_STEPS

    def settle(self) -> Settled:
        carry: Learning = self._runner.carry()
        (*losses, steps), is_finite = self._runner.read(carry.loss, carry.steps)
        self._runner.load(carry._replace(loss=self._no_loss))
        self._settled_steps = int(steps)
        state = self.start._replace(
            parameters=carry.parameters,
            epochs=self._epochs,
            steps=self.start.steps + int(steps),
            solver=self._solver._replace(steps=self._solver.steps + int(steps), moments=carry.moments),
        )
        return Settled(state, np.array(losses), is_finite)

    def go_on_from(self, state: State) -> None:
        moments = (state.solver or self._solver).moments
        self._runner.load(Learning(state.parameters, moments, self._no_loss, self._settled_steps))

    def _next_numbers(self, rows: int) -> Numbers:
        """The numbers of the next steps, which take `rows` rows between them."""
        full, rest = divmod(rows, self._batch_size)
        sizes = np.array([self._batch_size] * full + [rest], float) if rest else float(self._batch_size)
        steps = np.arange(self._steps, self._steps + full + bool(rest))
        self._steps += len(steps)
        return self._numbers(steps, sizes, self._rule.rate)

    def _numbers(self, steps: Steps, sizes: Any, rate: Any) -> Numbers:
        options, members = self._options, self._members

        def rates_of(rate: Any) -> Any:
            return rates_at(rate, self._first_step + steps, options.epochs * self._steps_per_epoch)

        counts, l2, decay = self._solver.steps + steps + 1, options.l2, self._rule.weight_decay
        mean_weight = self._whole.mean_weight
        penalty: Any
        if members:
            rates, counts = for_members(rate, members, rates_of), counts[:, None, None, None]
            penalty = for_members(l2, members) * np.reshape(sizes, (-1, 1, 1, 1))
            decay = for_members(decay, members) * rates
            mean_weight = np.reshape(mean_weight, (1, -1, 1, 1))
        else:
            rates = rates_of(rate)
            penalty, decay = l2 * sizes if l2 else 0.0, decay * rates if decay else 0.0
        self.last_rate = rates if isinstance(rates, float) else float(rates.max())
        dropout = None
        if any(options.dropout):
            keys = scramble((self.start.steps + steps).astype(np.int32) ^ self._dropout_key)
            dropout = dropout_numbers(keys + self._first_row, options.dropout)
        factor = (1 / sizes if options.reduction == "mean" else mean_weight) / self._loss_scale
        penalty = (
            penalty * self._loss_scale if np.any(l2) else None
        )  # no step then adds up the squares of the weights
        return Numbers(factor, dropout, penalty, self._rule.numbers(rates, counts) | {"decay": decay})
