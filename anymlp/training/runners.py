"""Puts a model's steps on an engine."""

import contextlib
import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import backends, trees
from ..backends import Array, Backend
from ..data.dataset import Blocks, Dataset
from ..distributed import Communicator
from ..formulas.architecture import Parameters
from ..formulas.losses import BuiltInLoss
from ..formulas.tracing import mixes_rows
from .engines import ArrayRunner, CompiledRunner, Runner, Step
from .pacing import next_power_of_two, rows_at_once, rows_in_a_pass, steps_at_once
from .steps import Model, Numbers, Sums


def make_runner(
    model: Model, backend: Backend, compiled: bool, step: Step, batch_size: int, example: Any
) -> Runner:
    if compiled:
        return CompiledRunner(backend, step, batch_size, model.architecture, example)
    return ArrayRunner(backend, step, batch_size, model.architecture.dtype)


def require_one_piece(model: Model, team: Communicator, rows: int, max_rows: int, what: str) -> None:
    """Refuse to split rows that a user's loss ties together: its value would depend on the pieces."""
    loss, outputs = model.loss, model.architecture.sizes[-1]
    if isinstance(loss, BuiltInLoss) or (rows <= max_rows and team.size == 1):
        return
    if mixes_rows(loss.value, 2, outputs) or mixes_rows(loss.gradient, 2, outputs):
        raise ValueError(
            f"the loss {loss.name!r} combines rows, as a sum over axis 0 does, so it takes {what} of up to "
            f"{max_rows:,} rows in one process. This one has {rows:,}: use fewer rows, or let each row's "
            "terms depend on that row alone"
        )


def require_one_pass(model: Model, data: Dataset, what: str) -> None:
    """The same for a whole set, which an `Accumulator` takes in passes."""
    max_rows = rows_in_a_pass(model.architecture, data.backend)
    require_one_piece(model, data.whole.team, data.whole.rows, max_rows, what)


class Accumulator:
    """Adds up what a step gives over any number of rows, in bounded memory."""

    def __init__(
        self,
        model: Model,
        data: Dataset,
        compiled: bool,
        step: Step,
        example: tuple[Any, Any, Any],
        max_rows: int,
    ) -> None:
        """`example` has the sum of no rows, parameters and numbers. `max_rows` guides the compiler."""
        architecture, backend, (self._zeros, parameters, numbers) = model.architecture, data.backend, example
        if compiled:
            rows = min(rows_in_a_pass(architecture, backend), next_power_of_two(max_rows))
        else:
            rows = rows_at_once(architecture, backend)
        self._team, self._backend = data.whole.team, backend
        self._burst = rows * steps_at_once(architecture, backend, rows, compiled)
        self._runner = make_runner(
            model, backend, compiled, step, rows, (self._zeros, parameters, data.example, numbers)
        )
        if compiled:  # its memory is filled faster than copied into
            self._zeros = trees.map_leaves(lambda _: 0.0, self._zeros)

    def __call__(self, parameters: Parameters, blocks: Blocks, numbers: Any = None) -> Any:
        """The sum over the whole team. It is valid until the next call."""
        self.announce(1)
        return self.announced(parameters, blocks, numbers)

    def announce(self, count: int) -> None:
        """Tell the team of so many calls of `announced`."""
        if self._team.size > 1:
            self._team.expect_all_reduces(count, self._flat_example)

    @functools.cached_property
    def _flat_example(self) -> Array:
        self._runner.load(self._zeros)
        return self._runner.flat()

    def announced(self, parameters: Parameters, blocks: Blocks, numbers: Any) -> Any:
        self._runner.load(self._zeros)
        wait_for_device = self._backend.throttle()
        with contextlib.closing(blocks):
            for tables, order in blocks:
                self._runner.bind(parameters, tables)
                for start in range(0, order.shape[0], self._burst):
                    if start:
                        wait_for_device()
                    self._runner.run(order[start : min(start + self._burst, order.shape[0])], numbers)
        if self._team.size > 1:
            self._runner.load_flat(self._team.all_reduce(self._runner.flat()))
        return self._runner.peek()

    def on_host(self, parameters: Parameters, blocks: Blocks) -> NDArray[np.float64]:
        """A sum of losses, with an entry for each member."""
        return np.array(backends.to_host(self(parameters, blocks)), np.float64, ndmin=1)


def gradient_accumulator(
    model: Model, data: Dataset, parameters: Parameters, numbers: Numbers, compiled: bool, max_rows: int
) -> Accumulator:
    """E and its gradient, apart from any update."""
    zeros = Sums(model.no_loss(data.backend), trees.map_leaves(data.backend.xp.zeros_like, parameters))
    return Accumulator(model, data, compiled, model.add_gradient, (zeros, parameters, numbers), max_rows)


def loss_accumulator(model: Model, data: Dataset, parameters: Parameters, compiled: bool) -> Accumulator:
    """E, without dropout or penalty."""
    example = (model.no_loss(data.backend), parameters, None)
    return Accumulator(model, data, compiled, model.add_loss, example, max(data.count, 2048))
