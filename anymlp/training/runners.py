"""Puts a model's steps on an engine."""

import functools
import math
from typing import Any

from .. import trees
from ..backends import Array, Backend, Namespace
from ..data.dataset import Dataset
from ..formulas.architecture import Parameters
from ..formulas.objective import Batch
from ..solvers.base import GradientSolver
from .engines import ArrayRunner, CompiledRunner, Runner, Step
from .pacing import rows_at_once, rows_in_a_pass, steps_at_once
from .steps import Learning, Model, Numbers, Sums


def _runner(
    model: Model, backend: Backend, compiled: bool, step: Step, batch_size: int, example: Any
) -> Runner:
    if compiled:
        return CompiledRunner(backend, step, batch_size, model.architecture, example)
    return ArrayRunner(backend, step, batch_size)


def _slices(rows: Array, length: int) -> list[Array]:
    return [rows[start : min(start + length, rows.shape[0])] for start in range(0, rows.shape[0], length)]


def training_runner(
    model: Model,
    solver: GradientSolver,
    data: Dataset,
    batch_size: int,
    carry: Learning,
    numbers: Numbers,
    compiled: bool,
) -> Runner:
    """The whole step as one program or, for a very large batch, the gradient in pieces and the update."""
    if batch_size <= rows_at_once(model.architecture, data.backend):
        step = functools.partial(model.train, solver, model.gradient)
        return _runner(model, data.backend, compiled, step, batch_size, (carry, None, data.tables, numbers))
    gradient = GradientInPieces(model, data, carry.parameters, numbers, compiled)
    return ArrayRunner(data.backend, functools.partial(model.train, solver, gradient), batch_size)


class GradientInPieces:
    """The loss and the gradient over any number of rows, in bounded memory, apart from any update."""

    def __init__(self, model: Model, data: Dataset, parameters: Parameters, numbers: Numbers, compiled: bool):
        self._rows = rows_at_once(model.architecture, data.backend)
        self._zeros = Sums(0.0, trees.map_leaves(data.backend.xp.zeros_like, parameters))
        example = (self._zeros, parameters, data.tables, Numbers(numbers.factor, numbers.dropout))
        self._runner = _runner(model, data.backend, compiled, model.add_gradient, self._rows, example)

    def __call__(
        self, xp: Namespace, parameters: Parameters, tables: Batch, rows: Array, numbers: Numbers
    ) -> Sums:
        self._runner.load(self._zeros)
        self._runner.bind(parameters, tables)
        for piece in _slices(rows, self._rows):
            self._runner.run(piece, Numbers(numbers.factor, numbers.dropout))
        return self._runner.carry()  # type: ignore[no-any-return]


class Scorer:
    """E over a dataset, without dropout or penalty."""

    def __init__(self, model: Model, data: Dataset, parameters: Parameters, compiled: bool) -> None:
        architecture, backend, self._data = model.architecture, data.backend, data
        batch_size = (rows_in_a_pass if compiled else rows_at_once)(architecture, backend)
        self._rows = batch_size * steps_at_once(architecture, backend, batch_size, compiled)
        example = (0.0, parameters, data.tables, None)
        self._runner = _runner(model, backend, compiled, model.add_loss, batch_size, example)

    def __call__(self, parameters: Parameters) -> float:
        self._runner.load(0.0)
        for tables, order in self._data.blocks():
            self._runner.bind(parameters, tables)
            for rows in _slices(order, self._rows):
                self._runner.run(rows, None)
        total = float(self._runner.carry())
        return math.inf if math.isnan(total) else total
