"""Chooses the weighted average of a table model's networks, and predicts with it."""

import functools
import weakref
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..network import MLP
from ..toolkit import backends, find_output, revision
from .encoding import Features
from .ensemble import TrainedNetwork
from .features import FloatArray, row_blocks
from .task import LearningTask

_PICKS, _MAX_PICKS = 6, 16  # greedy selection has a round for each network, but within these limits
_MANY_ROWS = 128  # from here on, a network predicts in its own dtype and on its own backend

# Each network's float64 copy on the host, with the revision that it was made from.
_copies: "weakref.WeakKeyDictionary[MLP, tuple[object, MLP]]" = weakref.WeakKeyDictionary()


def block_logits(network: MLP, block: FloatArray, table_rows: int) -> FloatArray:
    """Compute the members' mean logits for one block of a table, in float64.

    A small table goes through a float64 copy, so that no row's result depends on the rows around it.
    """
    if table_rows >= _MANY_ROWS:
        return backends.to_host(network.logits(block, check_finite=False)).astype(float)
    known = _copies.get(network)
    if not known or known[0] is not revision(network):  # users may train `networks_` further
        known = _copies[network] = revision(network), network.to("numpy", dtype="float64")
    return known[1].logits(block)


class Blend(NamedTuple):
    """A weighted average of networks' logits."""

    networks: list[MLP]
    shares: FloatArray  # they add up to 1

    @classmethod
    def fit(cls, task: LearningTask, trained: Sequence[TrainedNetwork]) -> tuple["Blend", FloatArray]:
        """Weight the networks by greedy ensemble selection (Caruana et al. 2004).

        Returns the blend and its out-of-fold logits. For those, each fold's epochs and shares are chosen on
        the other folds, so that the choices do not bias them.
        """
        networks, logits, _, nested, *_ = zip(*trained, strict=True)
        (shares,) = _greedy_shares(task, logits, np.ones((1, task.members)))
        nested_shares = _greedy_shares(task, nested, 1 - np.eye(task.members))
        out_of_fold = np.einsum("rn,nro->ro", nested_shares[task.folds], nested)
        return cls([networks[i] for i in np.flatnonzero(shares)], shares[shares > 0]), out_of_fold

    def logits(self, features: Features) -> FloatArray:
        blocks, rows = (features[block] for block in row_blocks(*features.shape)), features.shape[0]
        by_network = ([block_logits(each, block, rows) for each in self.networks] for block in blocks)
        return np.concatenate([np.einsum("n,nro->ro", self.shares, each) for each in by_network])

    @property
    def output(self) -> str:
        return self.networks[0].output

    def values(self, logits: FloatArray) -> FloatArray:
        """Apply a regressor's output function: from logits, (rows, 1), to scaled predictions, (rows,)."""
        return find_output(self.output).value(np, logits)[:, 0]


def _greedy_shares(task: LearningTask, logits: Sequence[FloatArray], fold_masks: FloatArray) -> FloatArray:
    """Select the networks' shares once for each row of `fold_masks`, by the loss on its folds of weight 1."""
    count = len(logits)

    @functools.cache
    def fold_losses(*picks: int) -> FloatArray:
        return task.fold_losses(np.asarray(sum(logits[pick] for pick in picks)) / len(picks))

    def shares(folds: FloatArray) -> FloatArray:
        picks: list[int] = []
        for _ in range(min(max(_PICKS, count), _MAX_PICKS)):
            picks.append(int(np.argmin([folds @ fold_losses(*sorted([*picks, i])) for i in range(count)])))
        return np.bincount(picks, minlength=count) / len(picks)

    return np.array([*map(shares, fold_masks)])
