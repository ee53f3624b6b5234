"""The random streams of one seed, the order of an epoch's rows, and samples of rows."""

from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from ..backends import Array, Backend

_MAX_ROWS_TO_SHUFFLE_AFRESH = 2**12
_FEISTEL_ROUNDS = 3


class Stream(IntEnum):
    """The independent uses of one seed."""

    START = 0
    ORDER = 1
    DROPOUT = 2
    VALIDATION = 3
    PATTERN = 4
    SAMPLE = 5


def random_stream(seed: int, stream: Stream, count: int = 0) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(np.random.SeedSequence(seed, spawn_key=(stream, count))))


def sample_rows(rows: int, size: int, weights: NDArray[np.float64] | None = None) -> NDArray[np.int64]:
    """Return the sorted indices of `size` of this many rows, or of all if there are no more.

    They are random, since a stride would fall in step with any periodic data, but the same in every call.
    With `weights`, there are always `size`, and a row recurs in proportion to its weight.
    """
    if weights is not None:
        return np.sort(random_stream(0, Stream.SAMPLE).choice(rows, size, p=weights / weights.sum()))
    if rows <= size:
        return np.arange(rows)
    return np.sort(random_stream(0, Stream.SAMPLE).choice(rows, size, replace=False))


class Shuffler:
    """Draws each epoch's order of rows, which depends only on the seed, the epoch and the row count."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._pattern: Array = None

    def stream(self, epoch: int) -> np.random.Generator:
        return random_stream(self._seed, Stream.ORDER, epoch)

    def order(self, count: int, first: int, backend: Backend, epochs: int = 1) -> Array:
        """Return a permutation of `count` rows for each epoch from `first` on, as int32 on the backend."""
        streams = map(self.stream, range(first, first + epochs))
        if count <= _MAX_ROWS_TO_SHUFFLE_AFRESH:
            return backend.put(np.concatenate([each.permutation(count) for each in streams], dtype=np.int32))
        # The host shuffles more slowly than a GPU trains. One fixed permutation, shifted modulo `count` by
        # a random amount, is as good, and puts a row among new neighbours each time.
        if self._pattern is None or self._pattern.shape[0] != count:
            self._pattern = _keyed_permutation(count, random_stream(self._seed, Stream.PATTERN), backend)
        amounts = backend.put(np.array([[random.integers(count)] for random in streams]), "int32")
        return backend.xp.reshape(_rotated(self._pattern, amounts, count), (-1,))


def row_numbers(count: int, backend: Backend) -> Array:
    if backend.is_numpy:  # array_api_compat's wrapper is slower than a short arange
        return np.arange(count, dtype=np.int32)
    return backend.xp.arange(count, dtype=backend.xp.int32, device=backend.device)


def _keyed_permutation(count: int, random: np.random.Generator, backend: Backend) -> Array:
    """Compute a permutation on the backend from a few thousand random numbers, by a Feistel network.

    The numbers fill a grid that is about square. Each round moves the entries of each full row by a key of
    that row's own, and then rotates each column by a key of the column's own.
    """
    xp, bits, numbers = backend.xp, count.bit_length() // 2, row_numbers(count, backend)
    width = 1 << bits
    heights = count // width + (np.arange(width) < count % width)
    rows, columns = numbers >> bits, numbers & (width - 1)

    def looked_up(table: Array, places: Array) -> Array:
        return xp.take(backend.put(table, "int32"), places)

    for _ in range(_FEISTEL_ROUNDS):
        columns = columns ^ looked_up(np.append(random.integers(width, size=count // width), 0), rows)
        rows = _rotated(rows, looked_up(random.integers(heights), columns), looked_up(heights, columns))
    return (rows << bits) | columns


def _rotated(numbers: Array, amount: Array, count: Array | int) -> Array:
    """Return (numbers - amount) modulo count, without a division."""
    lowered = numbers - amount
    return lowered + ((lowered >> 31) & count)
