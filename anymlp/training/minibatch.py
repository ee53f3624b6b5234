"""A gradient solver's epochs: their batches, in chunks, and the scalars of each batch."""

import contextlib
import itertools
import math
from collections.abc import Callable, Generator
from typing import Any, NamedTuple

import numpy as np

from .. import trees
from ..backends import Array
from ..data.checks import require_one_piece
from ..data.dataset import Dataset
from ..data.randomness import Shuffler, Stream, random_stream
from ..distributed import rows_taken
from ..engines import Engine, Tables, chunk_steps, next_power_of_two
from ..formulas.dropout import dropout_scalars, scramble
from ..formulas.objective import GradientScalars, Objective
from ..solvers.base import GradientSolver
from ..state import State
from .accumulation import RowCursor, gradient_accumulator, whole_batch_rows
from .optimizer import Batches, BatchScalars, Optimizer, SyncResult, for_members
from .options import Options

_MAX_INDICES = 2**24  # row indices in a chunk of several epochs


class Chunk(NamedTuple):
    """Consecutive batches, which the engine takes in one call."""

    rows: int  # in each of its epochs, over all ranks
    tables: Tables = None
    order: Array = None  # the indices of its rows in the tables
    epochs: int = 1


def compiled_rows(objective: Objective, options: Options, data: Dataset) -> int:
    """Return the batch size to compile a step for."""
    limit = whole_batch_rows(objective, data, data.row_entries)
    return min(options.batch_size or limit, next_power_of_two(data.count), limit)


def dropout_keys(state: State, options: Options) -> Callable[[int, int], Array] | None:
    """Return a function from the first of some steps after this state, and their count, to their keys."""
    if not any(options.dropout):
        return None
    key, done = random_stream(state.seed, Stream.DROPOUT).integers(2**31, dtype=np.int32), state.steps
    return lambda first, count: scramble((done + first + np.arange(count)).astype(np.int32) ^ key)


def batch_scalars(
    objective: Objective,
    options: Options,
    sizes: Any,
    mean_weight: Any,
    keys: Array | None,
    epoch: Any = None,
) -> BatchScalars:
    """Compute the scalars of batches of these sizes: one for all, or one for each. `keys` are dropout's."""
    members, loss_scale, penalty = objective.architecture.members, objective.loss_scale, None
    if options.has_penalty and members:
        penalty = for_members(options.l2, members) * np.reshape(sizes, (-1, 1, 1, 1)) * loss_scale
    elif options.has_penalty:
        penalty = options.l2 * sizes * loss_scale
    if options.reduction == "sum":
        factor = (np.reshape(mean_weight, (1, -1, 1, 1)) if members else mean_weight) / loss_scale
    else:
        factor = 1 / sizes / loss_scale
    dropout = None if keys is None else dropout_scalars(keys, options.dropout)
    return BatchScalars(GradientScalars(factor, dropout), penalty, epoch)


class MinibatchTrainer:
    """A `Trainer` whose batches are small enough to take whole, so that a step is one compiled function."""

    verdict = (None, None)
    _passes = 1  # the epochs that the last chunk had

    def __init__(
        self,
        solver: GradientSolver,
        engine: Engine,
        objective: Objective,
        options: Options,
        data: Dataset,
        state: State,
        epochs_done: int,
    ) -> None:
        self._engine, self._objective, self._options, self._data = engine, objective, options, data
        self._batch_size = min(options.batch_size or data.total, data.total)
        self.steps_per_epoch = math.ceil(data.total / self._batch_size)
        self.loss_precedes_step = self.steps_per_epoch == 1
        self._shuffler = Shuffler(state.seed) if options.shuffle and self.steps_per_epoch > 1 else None
        self._epochs, self._dropout_keys = state.epochs, dropout_keys(state, options)
        batches = self._batches()
        self._loss_slots = engine.max_epochs(objective.architecture) if batches else 1
        schedule = (epochs_done * self.steps_per_epoch, options.epochs * self.steps_per_epoch)
        self._example = self._batch_scalars(0, self._batch_size)
        self._optimizer = Optimizer(
            solver, engine, objective, state, self._example, schedule, batches, options.input_rates
        )
        self.start, self.scan = self._optimizer.start, self._optimizer.scan
        self._chunk_steps = chunk_steps(
            objective.architecture,
            data.backend,
            self._batch_size * data.passes,
            self.scan.engine,
            data.comm.size,
            data.row_entries,
        )

    def _batches(self) -> Batches | None:
        data = self._data
        return Batches(compiled_rows(self._objective, self._options, data), data.tables, data.units)

    def _chunk_rows(self) -> int:
        return self._batch_size * min(self._chunk_steps, self._optimizer.steps_before_sync())

    def epochs_at_once(self) -> int:
        fitting = min(self._chunk_rows(), _MAX_INDICES) // self._batch_size // self.steps_per_epoch
        return 1 if self._data.streamer else max(1, min(self._loss_slots, fitting))

    def chunks(self, epochs: int) -> Generator[Chunk, None, None]:
        data, first = self._data, self._epochs
        self._epochs, self._passes = first + epochs, epochs
        if epochs > 1:
            yield Chunk(data.count, data.tables, data.order(self._shuffler, first, epochs), epochs)
            return
        with contextlib.closing(data.blocks(self._shuffler, first, self._batch_size)) as blocks:
            for tables, order in blocks:
                start = 0
                while rows := min(self._chunk_rows(), order.shape[0] - start):
                    yield Chunk(rows, tables, order[start : start + rows])
                    start += rows

    def step(self, chunk: Chunk) -> None:
        scalars = self._batch_scalars(self._optimizer.steps, chunk.rows, chunk.epochs)
        steps = chunk.epochs * math.ceil(chunk.rows / self._batch_size)
        self._optimizer.run(chunk.tables, chunk.order, scalars, steps, chunk.epochs)

    def _batch_scalars(self, first: int, rows: int, epochs: int = 1) -> BatchScalars:
        """Compute the scalars of the steps from `first` on, which cover `rows` rows in each epoch."""
        full, rest = divmod(rows, self._batch_size)
        count = full + bool(rest)
        sizes: Any = (
            np.tile([*[float(self._batch_size)] * full, rest], epochs)
            if full and rest
            else float(rest or self._batch_size)
        )
        keys = epoch = None
        if self._dropout_keys:
            # Ranks number their rows alike, but their masks must differ.
            first_row = np.int32(sum(self._data.counts[: self._data.comm.rank]) % 2**31)
            keys = self._dropout_keys(first, count * epochs) + first_row
        if self._loss_slots > 1:
            epoch = np.arange(count * epochs) // count if epochs > 1 else 0
        return batch_scalars(self._objective, self._options, sizes, self._data.mean_weight, keys, epoch)

    def sync(self, copies: bool = True) -> SyncResult:
        return self._optimizer.sync(self._epochs, self._passes, copies)

    def load_state(self, state: State) -> None:
        self._optimizer.load_state(state)

    def close(self) -> None:
        self.scan.release()
        del self._data

    @property
    def needs_sync(self) -> bool:
        return self._optimizer.needs_sync

    @property
    def last_rate(self) -> float:
        return self._optimizer.last_rate


class AccumulatingTrainer(MinibatchTrainer):
    """A `Trainer` that adds up each batch's gradient in pieces, or over the ranks, before its step."""

    def __init__(self, *task: Any) -> None:
        super().__init__(*task)
        objective, data = self._objective, self._data
        require_one_piece(
            objective, data.comm, self._batch_size, whole_batch_rows(objective, data), "batches"
        )
        own_rows = math.ceil(self._batch_size * data.count / data.total)
        example = _for_all_pieces(self._example.gradient)
        self._accumulate = gradient_accumulator(
            self._engine, self._optimizer.objective, data, self.start.parameters, example, own_rows
        )

    def _batches(self) -> None:
        return None

    def chunks(self, epochs: int) -> Generator[Chunk, None, None]:
        self._epochs += 1
        with contextlib.closing(self._data.blocks(self._shuffler, self._epochs - 1)) as blocks:
            self._cursor, self._rows_done = RowCursor(blocks), 0
            while rows := min(self._chunk_rows(), self._data.total - self._rows_done):
                yield Chunk(rows)

    def step(self, chunk: Chunk) -> None:
        data, optimizer, first, rates = self._data, self._optimizer, self._rows_done, []
        self._rows_done += chunk.rows
        batches = list(
            itertools.pairwise([*range(first, self._rows_done, self._batch_size), self._rows_done])
        )
        self._accumulate.expect(len(batches))
        for start, stop in batches:
            scalars = self._batch_scalars(optimizer.steps, stop - start)
            own = rows_taken(data.counts, data.comm.rank, stop) - rows_taken(
                data.counts, data.comm.rank, start
            )
            parameters = {**self.start.parameters, **self.scan.peek().parameters}
            found = self._accumulate.over_blocks(
                parameters, self._cursor.take(own), _for_all_pieces(scalars.gradient)
            )
            optimizer.apply(found, scalars)
            rates.append(optimizer.last_rate)
        # A function of the step may depend on the rank's data, and nothing else would show it.
        if not all(np.allclose(rates, theirs, 1e-12, 0) for theirs in data.comm.all_gather("rates", rates)):
            raise ValueError(
                f"all ranks need the same rates, but theirs differ before step {optimizer.steps}"
            )

    def close(self) -> None:
        super().close()
        self._accumulate.close()


def _for_all_pieces(scalars: GradientScalars) -> GradientScalars:
    """Turn the scalars of one step into ones that hold for any number of steps."""
    return trees.map_leaves(lambda n: n.item() if isinstance(n, np.ndarray) and n.ndim == 1 else n, scalars)


def make_minibatch_trainer(
    solver: GradientSolver,
    engine: Engine,
    objective: Objective,
    options: Options,
    data: Dataset,
    state: State,
    epochs_done: int,
) -> MinibatchTrainer:
    rows = min(options.batch_size or data.total, data.total)
    is_whole = data.comm.size == 1 and rows <= whole_batch_rows(objective, data, data.row_entries)
    kind = MinibatchTrainer if is_whole else AccumulatingTrainer
    return kind(solver, engine, objective, options, data, state, epochs_done)
