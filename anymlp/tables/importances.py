"""Permutation importance (Breiman 2001): how much the held-out loss rises when a column is shuffled."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..network import MLP
from ..toolkit import find_activation
from .blend import Blend
from .encoding import Features
from .features import FloatArray, row_blocks
from .task import LearningTask

_CELLS, _MIN_ROWS, _MAX_ROWS = 2**16, 32, 2**13  # the sample's rows times columns, and limits on its rows
_MODEL_STANDARD_ERRORS, _COLUMN_STANDARD_ERRORS = 1.5, 1.0

Spans = Sequence[slice]  # each column's inputs


def permutation_importances(
    blend: Blend, out_of_fold: FloatArray, task: LearningTask, features: Features, random: np.random.Generator
) -> FloatArray:
    """Each column's share of all rises in the loss, (columns,).

    A rise that could be chance counts as 0, and so do all if the `out_of_fold` logits do not clearly beat a
    constant.
    """
    ends = features.layout.ends
    spans = [*map(slice, [0, *ends], ends)]
    used = [index for index, span in enumerate(spans) if span.stop > span.start]
    rises, squares = np.zeros((2, len(spans)))
    gains = (task.losses(task.baseline_logits()) - task.losses(out_of_fold)) * task.weights
    if not is_clearly_positive(gains):
        return rises
    count = int(np.clip(_CELLS // len(used), _MIN_ROWS, _MAX_ROWS))
    # A small table's rows are taken several times, each time with the values of another row.
    rows = np.resize(random.permutation(len(task.y)), min(count, 8 * len(task.y)))
    if np.ptp(task.weights):
        rows = random.choice(len(task.y), len(rows), p=task.weights / task.weights.sum())
    donors = random.permutation(rows)
    on_host = [network.to("numpy") for network in blend.networks]
    for fold in np.unique(task.folds[rows]).tolist():
        is_own = task.folds[rows] == fold
        own, x = rows[is_own], features[rows[is_own]]
        changes = features[donors[is_own]] - x
        members = [_shuffled_logits(network.member(fold), x, changes) for network in on_host]
        for block in row_blocks(len(used), len(own) * max(len(task.baseline), 64)):
            columns = used[block]
            chosen = [slice(0), *(spans[index] for index in columns)]  # first with no column shuffled
            logits = np.tensordot(blend.shares, [member(chosen) for member in members], 1)
            losses = task.losses(logits, np.tile(own, len(chosen))).reshape(len(chosen), -1)
            by_row = losses[1:] - losses[0]
            rises[columns] += by_row.sum(axis=1) / len(rows)
            squares[columns] += (by_row**2).sum(axis=1) / len(rows)
    rises[~_is_significant(rises, squares, min(len(rows), len(gains)), _COLUMN_STANDARD_ERRORS)] = 0
    return rises / (rises.sum() or 1)


def is_clearly_positive(values: FloatArray) -> bool:
    """Whether the mean of independent values is above 0 by more than chance explains."""
    return bool(_is_significant(values.mean(), np.mean(values**2), len(values), _MODEL_STANDARD_ERRORS))


def _is_significant(mean: Any, mean_square: Any, rows: int, standard_errors: float) -> Any:
    """Whether a mean over `rows` values exceeds 0 by the given number of standard errors."""
    return mean > standard_errors * np.sqrt(np.maximum(mean_square - mean**2, 0) / rows)


def _shuffled_logits(member: MLP, x: FloatArray, changes: FloatArray) -> Callable[[Spans], FloatArray]:
    """Make a function that gives the logits of all rows with each span of inputs changed, span after span.

    The first layer is linear, and most of the work. So it runs once, and each span adds its own change.
    """
    (first, *weights), (bias, *biases) = member.weights, member.biases
    activation, *later = member.activations
    z, rest = x @ first.T + bias, MLP.from_weights(weights, biases, activation=later)

    def logits(spans: Spans) -> FloatArray:
        shuffled = np.concatenate([z + changes[:, span] @ first[:, span].T for span in spans])
        return rest.logits(find_activation(activation).value(np, shuffled), engine="array")

    return logits
