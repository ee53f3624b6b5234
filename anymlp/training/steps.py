"""The steps that the engines run: gather a batch, then train on it, add up its gradient, or score it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .. import trees
from ..backends import Array, Namespace
from ..formulas.architecture import GROUPS, Architecture, Group, Parameters
from ..formulas.dropout import Dropout, dropout_masks
from ..formulas.losses import Loss
from ..formulas.objective import Batch, add_gradients, batch_loss, batch_loss_and_gradient, with_penalty
from ..solvers.base import GradientSolver, Moments


class Numbers(NamedTuple):
    """What can differ from step to step, and from fit to fit, without a new compilation."""

    factor: Any  # the step descends factor * E
    dropout: Dropout | None = None
    penalty: Any = None
    solver: dict[str, Any] | None = None


class Learning(NamedTuple):
    """The carry of training."""

    parameters: Parameters
    moments: Moments
    loss: Any  # the sum of E over the steps since it was last set to 0
    steps: Any


class Sums(NamedTuple):
    loss: Any
    gradient: Parameters


Gradient = Callable[[Namespace, Parameters, Batch, Array, Numbers], Sums]


class Model(NamedTuple):
    """An architecture with its loss."""

    architecture: Architecture
    loss: Loss
    groups: Mapping[str, Group] = GROUPS

    def gradient(
        self, xp: Namespace, parameters: Parameters, tables: Batch, rows: Array, numbers: Numbers
    ) -> Sums:
        batch = _gather(xp, tables, rows)
        widths = self.architecture.sizes[1:-1]
        masks = dropout_masks(xp, numbers.dropout, rows, widths, batch.x.dtype) if numbers.dropout else ()
        return Sums(
            *batch_loss_and_gradient(
                xp, self.architecture, self.loss, parameters, batch, numbers.factor, masks
            )
        )

    def add_gradient(
        self, xp: Namespace, sums: Sums, parameters: Parameters, tables: Batch, rows: Array, numbers: Numbers
    ) -> Sums:
        loss, gradient = self.gradient(xp, parameters, tables, rows, numbers)
        return Sums(sums.loss + loss, add_gradients(sums.gradient, gradient))

    def add_loss(
        self, xp: Namespace, total: Any, parameters: Parameters, tables: Batch, rows: Array, numbers: None
    ) -> Array:
        return total + batch_loss(xp, self.architecture, self.loss, parameters, _gather(xp, tables, rows))

    def train(
        self,
        solver: GradientSolver,
        gradient_of: Gradient,
        xp: Namespace,
        carry: Learning,
        _: None,
        tables: Batch,
        rows: Array,
        numbers: Numbers,
    ) -> Learning:
        loss, gradient = gradient_of(xp, carry.parameters, tables, rows, numbers)
        loss, gradient = with_penalty(
            xp, self.groups, carry.parameters, loss, gradient, numbers.penalty, numbers.factor
        )
        parameters, moments = solver.update(
            xp, self.groups, carry.parameters, gradient, carry.moments, numbers.solver or {}
        )
        return Learning(parameters, moments, carry.loss + loss, carry.steps + 1)


def _gather(xp: Namespace, tables: Batch, rows: Array) -> Batch:
    return trees.map_leaves(lambda table: xp.take(table, rows, axis=0), tables)
