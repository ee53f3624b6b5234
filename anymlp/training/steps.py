"""The steps that the engines run: gather a batch, then train on it, add up its gradient, or score it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from .. import trees
from ..backends import Array, Backend, Namespace
from ..data.dataset import Tables
from ..formulas.architecture import GROUPS, Architecture, Group, Parameters
from ..formulas.dropout import Dropout, dropout_masks
from ..formulas.losses import Loss
from ..formulas.objective import Batch, add_gradients, batch_loss, batch_loss_and_gradient, with_penalty
from ..formulas.scaling import to_scaled
from ..solvers.base import GradientSolver, Moments


class Numbers(NamedTuple):
    """What can differ from step to step, and from fit to fit, without a new compilation."""

    factor: Any  # the step descends factor * E
    dropout: Dropout | None = None
    penalty: Any = None
    solver: dict[str, Any] | None = None

    def for_gradient(self) -> "Numbers":
        """Of one step's numbers, those that all the pieces of its batch share."""
        shared = Numbers(self.factor, self.dropout)
        return trees.map_leaves(
            lambda n: n.item() if isinstance(n, np.ndarray) and n.ndim == 1 else n, shared
        )


class Learning(NamedTuple):
    """The carry of training."""

    parameters: Parameters
    moments: Moments
    loss: Any  # the sum of E over the steps since it was last set to 0
    steps: Any


class Sums(NamedTuple):
    loss: Any
    gradient: Parameters


class Model(NamedTuple):
    """An architecture with its loss."""

    architecture: Architecture
    loss: Loss
    groups: Mapping[str, Group] = GROUPS
    loss_scale: float = 1.0  # solvers see the loss divided by it

    def no_loss(self, backend: Backend) -> Any:
        """What a sum of E starts from."""
        members = self.architecture.members
        return backend.put(np.zeros(members, self.architecture.dtype)) if members else 0.0

    def gather(self, xp: Namespace, tables: Tables, rows: Array) -> Batch:
        batch = trees.map_leaves(lambda table: xp.take(table, rows, axis=0), tables.columns)
        if batch.weights is not None and batch.weights.shape[-1] > 1:  # a column for each member
            batch = batch._replace(weights=batch.weights.mT[..., None])
        return batch._replace(
            x=to_scaled(xp, batch.x, tables.input_scale, getattr(xp, self.architecture.dtype))
        )

    def gradient(
        self, xp: Namespace, parameters: Parameters, tables: Tables, rows: Array, numbers: Numbers
    ) -> Sums:
        batch, masks = self.gather(xp, tables, rows), []
        if numbers.dropout:
            ids = rows[:, None] if tables.ids is None else xp.take(tables.ids, rows, axis=0)
            masks = dropout_masks(xp, numbers.dropout, ids, self.architecture)
        arguments = (parameters, batch, tables.loss_units, numbers.factor, masks)
        return Sums(*batch_loss_and_gradient(xp, self.architecture, self.loss, *arguments))

    def add_gradient(
        self, xp: Namespace, sums: Sums, parameters: Parameters, tables: Tables, rows: Array, numbers: Numbers
    ) -> Sums:
        loss, gradient = self.gradient(xp, parameters, tables, rows, numbers)
        return Sums(sums.loss + loss, add_gradients(sums.gradient, gradient))

    def add_loss(
        self, xp: Namespace, total: Any, parameters: Parameters, tables: Tables, rows: Array, numbers: None
    ) -> Array:
        batch = self.gather(xp, tables, rows)
        return total + batch_loss(xp, self.architecture, self.loss, parameters, batch, tables.loss_units)

    def train(
        self,
        solver: GradientSolver,
        xp: Namespace,
        carry: Learning,
        given: tuple[Sums | None, Array | None],
        tables: Tables,
        rows: Array,
        numbers: Numbers,
    ) -> Learning:
        """One update, from the gradient of these rows unless one is given. So may the input rates be."""
        sums, input_rates = given
        loss, gradient = sums or self.gradient(xp, carry.parameters, tables, rows, numbers)
        loss, gradient = with_penalty(
            xp, self.groups, carry.parameters, loss, gradient, numbers.penalty, numbers.factor
        )
        parameters, moments = solver.update(
            xp, self.groups, carry.parameters, gradient, carry.moments, numbers.solver or {}, input_rates
        )
        return Learning(parameters, moments, carry.loss + loss, carry.steps + 1)
