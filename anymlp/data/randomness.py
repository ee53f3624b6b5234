"""The random streams of one seed, and the order of an epoch's rows."""

from enum import IntEnum

import numpy as np

from ..backends import Array, Backend

_MOST_ROWS_TO_SHUFFLE_AFRESH = 2**14


class Stream(IntEnum):
    """The independent uses of one seed."""

    START = 0
    ORDER = 1
    DROPOUT = 2
    VALIDATION = 3
    PATTERN = 4


def random_stream(seed: int, stream: Stream, count: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream, count))))


class Shuffler:
    """An order depends only on the seed, the epoch and the number of rows."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pattern: Array = None

    def stream(self, epoch: int) -> np.random.Generator:
        return random_stream(self._seed, Stream.ORDER, epoch)

    def order(self, count: int, epoch: int, backend: Backend) -> Array:
        """A permutation of `count` numbers, as int32 on the backend."""
        random = self.stream(epoch)
        if count <= _MOST_ROWS_TO_SHUFFLE_AFRESH:
            return backend.put(random.permutation(count), "int32")
        # The host shuffles more slowly than a GPU trains. One permutation with its values turned round by
        # a random amount is just as uniform, and puts a row among new neighbours each time.
        if self._pattern is None or self._pattern.shape[0] != count:
            self._pattern = backend.put(random_stream(self._seed, Stream.PATTERN).permutation(count), "int32")
        turned = self._pattern - int(random.integers(count))
        return turned + ((turned >> 31) & count)
