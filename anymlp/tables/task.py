"""An encoded table with its targets and folds, and the out-of-fold predictions of a network on it."""

import contextlib
import math
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..backends import Array
from ..estimators.inputs import take_rows
from ..estimators.labels import log_softmax
from ..formulas.activations import find_output
from ..formulas.losses import Loss, row_losses
from ..network import MLP
from ..threads import one_blas_thread
from .encoding import Layout
from .entities import Ids
from .features import Floats
from .prediction import engine_for, row_blocks


def log_losses(logits: Floats, labels: Ids) -> Floats:
    """Each row's cross-entropy, from the index of its class."""
    return -log_softmax(np, logits)[np.arange(len(labels)), labels]


class Task(NamedTuple):
    """A supervised problem. Member k of each network holds out the rows of fold k."""

    features: Array  # (rows, inputs): as `stored` gives them
    layout: Layout
    y: Floats  # scaled numbers, or the indices of classes
    weights: Floats | None
    folds: Ids
    loss: Loss
    output: str
    baseline: Floats  # the logits of the best constant prediction, at which the output biases start
    with_auxiliary: Floats | None = None  # y, beside more targets with the mean 0 that only training sees

    @property
    def members(self) -> int:
        return int(self.folds.max()) + 1

    def losses(self, logits: Floats, rows: Any = slice(None)) -> Floats:
        """The loss of each of these rows, given their logits."""
        y = self.y[rows]
        if self.output == "softmax":
            return log_losses(logits, y)
        return row_losses(np, find_output(self.output), self.loss, logits, y[:, None])[:, 0]

    def baseline_logits(self) -> Floats:
        return np.broadcast_to(self.baseline, (len(self.y), len(self.baseline)))

    def fold_losses(self, logits: Floats) -> Floats:
        """Each fold's part of the mean loss, (members,)."""
        weights = np.ones(len(self.y)) if self.weights is None else self.weights
        return np.bincount(self.folds, weights * self.losses(logits)) / weights.sum()

    def sample(self, count: int) -> Array:
        """The features of about so many evenly spread rows."""
        return take_rows(self.features, np.arange(0, len(self.y), math.ceil(len(self.y) / count)))

    def held_out_logits(self, network: MLP) -> Floats:
        """The out-of-fold logits: for each row, those of the member that has not trained on it."""
        found = np.empty((len(self.y), len(self.baseline)))
        engine = engine_for(len(self.y))
        with one_blas_thread() if engine == "array" else contextlib.nullcontext():
            for fold in range(self.members):
                member, own = network.member(fold), np.flatnonzero(self.folds == fold)
                for rows in (own[block] for block in row_blocks(len(own), self.features.shape[1])):
                    found[rows] = backends.to_host(
                        member.logits(take_rows(self.features, rows), engine=engine)
                    )
        return found
