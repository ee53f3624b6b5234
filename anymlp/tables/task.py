"""What a table's networks train on: the stored inputs, with the targets and the folds."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..estimators.inputs import take_rows
from ..estimators.labels import log_softmax
from ..formulas.losses import Loss
from ..network import MLP
from ..toolkit import Array, LazyMatrix, backends, find_output, fits_in_memory, one_blas_thread, row_losses
from .encoding import Features, Layout
from .features import FloatArray, row_blocks
from .rows import Ids

_MAX_HOST_ELEMENTS = 2**24
_MIN_SAVING = 3  # packing slows training, so it must save this many times the memory


def store_features(features: Features, backend: backends.Backend) -> Array:
    """Encode all rows once, for `MLP.fit`. If they fit in memory in no form, they stay lazy."""
    (rows, inputs), elements = features.shape, math.prod(features.shape)
    packed_bytes = inputs / 8 + 16 * len(features.layout.numerics)  # for one row
    is_packable = _MIN_SAVING * packed_bytes < 4 * inputs
    is_large = backend.on_host and elements > _MAX_HOST_ELEMENTS
    if not fits_in_memory(elements, 4, backend) or (is_large and is_packable):
        return PackedFeatures(features) if is_packable else features
    with backend.active():
        return backend.join((backend.put(features[block]) for block in row_blocks(rows, inputs)), rows)


class PackedFeatures(LazyMatrix):
    """Encoded inputs in about a tenth of their memory.

    Before centring, most are 0 or 1, and take a bit. The others, two for each number, form a sparse matrix.
    """

    def __init__(self, features: Features) -> None:
        self.shape, self.dtype, self._means = features.shape, features.dtype, features.means
        bits, rest = [], []
        for rows in row_blocks(*self.shape):
            block = features[rows] + self._means
            is_one = block == 1
            bits.append(np.packbits(is_one, axis=1))
            rest.append(sparse.csr_array(block - is_one))
        self._bits, self._rest = np.concatenate(bits), sparse.vstack(rest, "csr")

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> FloatArray:
        block = self._rest[rows].toarray()
        block += np.unpackbits(self._bits[rows], axis=1, count=self.shape[1])
        block -= self._means
        return block


def log_losses(logits: FloatArray, labels: Ids) -> FloatArray:
    """Each row's cross-entropy, from the index of its class."""
    return -log_softmax(np, logits)[np.arange(len(labels)), labels]


class LearningTask(NamedTuple):
    """A supervised problem. Member k of each network holds out the rows of fold k."""

    features: Array  # (rows, inputs), from `store_features`
    layout: Layout
    y: FloatArray  # scaled numbers, or the indices of classes
    weights: FloatArray
    folds: Ids
    loss: Loss
    output: str
    baseline: FloatArray  # the logits of the best constant prediction, at which the output biases start
    y_with_auxiliary: FloatArray | None = None  # y, then centred auxiliary targets for training only

    @property
    def members(self) -> int:
        return int(self.folds.max()) + 1

    def losses(self, logits: FloatArray, rows: Any = slice(None)) -> FloatArray:
        """The loss of each of these rows, given their logits."""
        y = self.y[rows]
        if self.output == "softmax":
            return log_losses(logits, y)
        return row_losses(np, find_output(self.output), self.loss, logits, y[:, None])[:, 0]

    def baseline_logits(self) -> FloatArray:
        return np.broadcast_to(self.baseline, (len(self.y), len(self.baseline)))

    def fold_losses(self, logits: FloatArray) -> FloatArray:
        """Each fold's part of the mean loss, (members,)."""
        return np.bincount(self.folds, self.weights * self.losses(logits)) / self.weights.sum()

    def held_out_logits(self, network: MLP) -> FloatArray:
        """The out-of-fold logits: for each row, those of the member that has not trained on it."""
        found = np.empty((len(self.y), len(self.baseline)))
        with one_blas_thread():
            for fold in range(self.members):
                member, own = network.member(fold), np.flatnonzero(self.folds == fold)
                for rows in (own[block] for block in row_blocks(len(own), self.features.shape[1])):
                    # Each member is used once, which would not repay compiling it.
                    logits = member.logits(take_rows(self.features, rows), engine="array", check_finite=False)
                    found[rows] = backends.to_host(logits)
        return found
