"""Where a fit keeps its encoded inputs: whole on the backend or, for a large table on the host, packed."""

import math

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from ..backends import Array, Backend
from ..data.checks import fits_in_memory
from ..data.inputs import LazyMatrix
from .encoding import Features
from .features import Floats
from .prediction import row_blocks

_MAX_HOST_ELEMENTS = 2**24
_MIN_SAVING = 3  # packing slows training, so it must save this many times the memory


def stored(features: Features, backend: Backend) -> Array:
    """Encode all rows once, for `MLP.fit`. If they fit in memory in no form, they stay lazy."""
    (rows, inputs), elements = features.shape, math.prod(features.shape)
    packed_bytes = inputs / 8 + 16 * len(features.layout.numerics)  # of a row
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

    def __getitem__(self, rows: slice | NDArray[np.intp]) -> Floats:
        block = self._rest[rows].toarray()
        block += np.unpackbits(self._bits[rows], axis=1, count=self.shape[1])
        block -= self._means
        return block
