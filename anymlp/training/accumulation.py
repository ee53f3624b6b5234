"""Adds up the loss, or the loss and its gradient, over any number of rows and ranks, in bounded memory."""

import contextlib
import functools
import math
from collections.abc import Hashable
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .. import backends
from ..backends import Array, Backend, Namespace
from ..data.checks import require_one_piece
from ..data.dataset import Blocks, Dataset
from ..engines import (
    ONE_INDEX,
    Arrays,
    Engine,
    Operands,
    Step,
    StepKey,
    Tables,
    chunk_steps,
    max_batch_rows,
    next_power_of_two,
    operand_form,
    piece_rows,
)
from ..formulas.layers import Parameters
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective, Scalar, gather
from ..formulas.propagation import add_gradients
from ..formulas.scaling import Scaling

Total = TypeVar("Total")
_GROUP_ACTIVATIONS = 2**22  # of the members that `batch_loss` takes at once


class _Constants(NamedTuple):
    parameters: Parameters
    units: Scaling


def _add_loss(
    objective: Objective,
    xp: Namespace,
    total: Scalar,
    constants: _Constants,
    tables: Tables,
    rows: Arrays,
    _: None,
) -> tuple[Scalar, Arrays]:
    assert tables
    return total + objective.value(xp, constants.parameters, gather(xp, tables, rows[0]), constants.units), ()


def _add_gradient(
    objective: Objective,
    xp: Namespace,
    total: LossAndGradient,
    constants: _Constants,
    tables: Tables,
    rows: Arrays,
    scalars: GradientScalars,
) -> tuple[LossAndGradient, Arrays]:
    assert tables
    batch = gather(xp, tables, rows[0])
    loss, gradient = objective.value_and_gradient(xp, constants.parameters, batch, constants.units, scalars)
    return LossAndGradient(
        total.loss + loss, add_gradients(xp, objective.architecture, total.gradient, gradient)
    ), ()


class Accumulator(Generic[Total]):
    """Runs a step that adds to a total, over blocks of a dataset."""

    def __init__(
        self,
        engine: Engine,
        objective: Objective,
        data: Dataset,
        step: Step[Total, _Constants, Any],
        example: tuple[Total, Parameters, GradientScalars | None],
        max_rows: int,
        name: Hashable,
    ) -> None:
        """Prepare the step for operands like `example`, and for calls of about `max_rows` rows."""
        architecture, backend = objective.architecture, data.backend
        total, parameters, scalars = example
        self._data, entries = data, data.row_entries
        rows = min(_piece_rows(objective, data, entries), next_power_of_two(max_rows))

        def operands() -> Operands[Total, _Constants, Any]:
            return Operands(total, _Constants(parameters, data.units), data.tables, [ONE_INDEX], scalars)

        key = StepKey((name, operand_form(data.tables, data.units, scalars)), architecture, objective.loss)
        self.scan = engine.scan(step, operands, rows, key)
        steps = chunk_steps(architecture, backend, rows * data.passes, self.scan.engine, entries=entries)
        self._chunk_rows = rows * steps
        self._total = total

    def __call__(self, parameters: Parameters, scalars: GradientScalars | None = None) -> Total:
        """Return the total over the whole set, in all ranks. It is valid until the next call."""
        self.expect(1)
        return self.over_blocks(parameters, self._data.blocks(), scalars)

    def expect(self, count: int) -> None:
        """Declare how many calls of `over_blocks` follow, so that a failing rank can still join them."""
        if self._data.comm.size > 1:
            self._data.comm.expect_all_reduces(count, self._flat_example)

    @functools.cached_property
    def _flat_example(self) -> Array:
        self.scan.load_zeros(self._total)
        return self.scan.flat()

    def over_blocks(self, parameters: Parameters, blocks: Blocks, scalars: GradientScalars | None) -> Total:
        """Return the total over these blocks and those of the other ranks."""
        scan, comm, wait_for_device = self.scan, self._data.comm, self._data.backend.throttle()
        scan.load_zeros(self._total)
        with contextlib.closing(blocks):
            for tables, order in blocks:
                scan.bind(_Constants(parameters, self._data.units), tables)
                for start in range(0, order.shape[0], self._chunk_rows):
                    if start:
                        wait_for_device()
                    scan.run([order[start : min(start + self._chunk_rows, order.shape[0])]], scalars)
        if comm.size > 1:
            scan.load_flat(comm.all_reduce(scan.flat()))
        return scan.peek()

    def on_host(self, parameters: Parameters) -> NDArray[np.float64]:
        """Return a total of losses, with an entry for each member."""
        return np.array(backends.to_host(self(parameters)), np.float64, ndmin=1)

    def close(self) -> None:
        self.scan.release()


def whole_batch_rows(objective: Objective, data: Dataset, entries: int | None = None) -> int:
    """Return the most rows to take in one piece. `entries` is a sparse row's number of entries."""
    return math.ceil(max_batch_rows(objective.architecture, data.backend, entries) / data.passes)


def _piece_rows(objective: Objective, data: Dataset, entries: int | None = None) -> int:
    usual = piece_rows(objective.architecture, data.backend, entries)
    return min(usual, whole_batch_rows(objective, data, entries))


def _no_loss(objective: Objective, backend: Backend) -> Scalar:
    architecture = objective.architecture
    return backend.put(np.zeros(architecture.leading_shape, architecture.dtype))


def gradient_accumulator(
    engine: Engine,
    objective: Objective,
    data: Dataset,
    parameters: Parameters,
    scalars: GradientScalars,
    max_rows: int,
) -> Accumulator[LossAndGradient]:
    """Make an accumulator of E and its gradient."""
    trained = {name: parameters[name] for name in objective.architecture.trained}
    example = (LossAndGradient(_no_loss(objective, data.backend), trained), parameters, scalars)
    step = functools.partial(_add_gradient, objective)
    return Accumulator(engine, objective, data, step, example, max_rows, ("add gradient", *trained))


def loss_accumulator(
    engine: Engine, objective: Objective, data: Dataset, parameters: Parameters
) -> Accumulator[Scalar]:
    """Make an accumulator of E, without dropout or penalty."""
    example = (_no_loss(objective, data.backend), parameters, None)
    step = functools.partial(_add_loss, objective)
    return Accumulator(engine, objective, data, step, example, max(data.count, 2048), "add loss")


def batch_loss(
    objective: Objective, data: Dataset, parameters: Parameters, batch: Examples[Array]
) -> NDArray[np.float64]:
    """Return each member's E on one batch, for checks that are too rare to be worth compiling.

    On arrays, every layer's values are in memory at once, so the members are taken a group at a time.
    """
    architecture, weights, losses = objective.architecture, batch.sample_weights, []
    members = architecture.members or 1
    size = max(1, _GROUP_ACTIVATIONS * members // (batch.y.shape[0] * architecture.unit_count * data.passes))
    for start in range(0, members, size):
        group, stop = parameters, min(start + size, members)
        if size < members:
            objective = objective._replace(architecture=architecture.replace(members=stop - start))
            group = {name: array[start:stop, ...] for name, array in parameters.items()}
            if weights is not None and weights.ndim == 3:
                batch = batch._replace(sample_weights=weights[start:stop, ...])
        losses.append(backends.to_host(objective.value(data.backend.xp, group, batch, data.units)))
    return np.concatenate(losses, axis=None, dtype=np.float64)


def local_loss(objective: Objective, data: Dataset, parameters: Parameters) -> NDArray[np.float64]:
    """Return each member's E over this rank's rows."""
    batches = data.batches(_piece_rows(objective, data, data.row_entries))
    return np.sum([batch_loss(objective, data, parameters, batch) for batch in batches], axis=0)


def total_loss(objective: Objective, data: Dataset, parameters: Parameters) -> float:
    """Return E, summed over all ranks and members."""
    return float(data.comm.sum(local_loss(objective, data, parameters)).sum())


class RowCursor:
    """Cuts one pass over a dataset into portions of any length."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._used, self._length = blocks, 0, 0

    def take(self, count: int) -> Blocks:
        while count:
            if self._used == self._length:
                self._tables, self._order = next(self._blocks)
                self._used, self._length = 0, self._order.shape[0]
            start, self._used = self._used, min(self._used + count, self._length)
            count -= self._used - start
            yield self._tables, self._order[start : self._used]


def require_set_in_one_piece(objective: Objective, data: Dataset, what: str) -> None:
    """Refuse a loss that combines rows, if an `Accumulator` would take this set in pieces."""
    require_one_piece(objective, data.comm, data.total, _piece_rows(objective, data), what)
