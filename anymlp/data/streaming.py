"""Data that is never whole in memory. A thread reads the next window of rows while the last one trains."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..formulas.objective import Examples
from .checks import elements_in_a_block
from .inputs import InputArray, Rows, is_on_disk
from .randomness import Shuffler

_WINDOW_ELEMENTS = {
    "sequential": 2**24,
    "random": 2**21,
}  # larger for a file, which is shuffled within a window
_MAX_WINDOW_ROWS = 2**20
_MAX_STRETCHES, _MIN_STRETCHES = 256, 16  # runs of consecutive rows of a file, in one window

Window = tuple[list[Rows], Rows]  # the rows to read, and the order to visit them in


def row_width(examples: Examples[InputArray]) -> int:
    """Count the numbers in a row of the inputs, the targets, and any gradients with their weights."""
    return examples.x.width + examples.y.width + (2 * examples.gradients.width if examples.gradients else 0)


class Streamer:
    """Reads some rows of host examples, or all, in windows, and puts each on the backend."""

    def __init__(
        self,
        sources: Examples[InputArray],
        conversions: Sequence[Callable[[Array], Array] | None],
        dtypes: Sequence[str],
        rows: Rows | None,
        backend: Backend,
    ) -> None:
        """`conversions` has a function for each source whose rows need more than a cast to its dtype."""
        self.sources, self.conversions, self.rows, self.backend = sources, conversions, rows, backend
        self.count = sources.x.rows if rows is None else len(rows)
        # With random access, the batches are the same as without streaming, so free memory may set the
        # window's size. A file's window decides its shuffling, and so must not depend on free memory.
        has_files = any(each and is_on_disk(each.array) for each in (sources.x, sources.y, sources.gradients))
        is_x_random = getattr(sources.x.array, "is_random_access", not has_files)
        self._is_random_access = is_x_random and not is_on_disk(sources.y.array)
        elements = _WINDOW_ELEMENTS["random" if is_x_random else "sequential"]
        if self._is_random_access:
            elements = int(min(elements, elements_in_a_block(backend)))
        self._window_rows = min(elements // row_width(sources), _MAX_WINDOW_ROWS)
        self._buffers: dict[int, list[Examples[Array]]] = {}
        first: Examples[Array] = Examples._make(
            each and np.zeros((1, each.width), dtype) for each, dtype in zip(sources, dtypes, strict=True)
        )
        self.first_row: Examples[Array] = trees.map_leaves(
            backend.put, first._replace(ids=np.zeros((1, 1), np.int32))
        )

    def blocks(
        self, shuffler: Shuffler | None, epoch: int, multiple: int
    ) -> Iterator[tuple[Examples[Array], Array]]:
        """Make one pass, as `Dataset.blocks` does."""
        size = min(self.count, max(1, self._window_rows // multiple) * multiple)
        if size not in self._buffers:
            self._buffers[size] = [self._make_buffers(size) for _ in range(2)]
        if shuffler is None:
            windows = self._in_order(size, lambda start, stop: np.arange(start, stop, dtype=np.int32))
        elif self._is_random_access:
            order = shuffler.order(self.count, epoch, backends.host())
            windows = self._in_order(size, lambda start, stop: order[start:stop])
        else:
            windows = self._mixed(size, multiple, shuffler.stream(epoch))
        buffers = itertools.cycle(self._buffers[size])

        def read_next() -> tuple[Examples[Array], Array] | None:
            window = next(windows, None)
            return window and self._read(window, next(buffers))

        with ThreadPoolExecutor(1, "anymlp") as reader:
            coming = reader.submit(read_next)
            while block := coming.result():
                coming = reader.submit(read_next)
                try:
                    yield block
                finally:
                    self.backend.finish()  # the block's memory is about to be used again

    def _make_buffers(self, size: int) -> Examples[Array]:
        return trees.map_leaves(
            lambda table: self.backend.staging(size, table), self.first_row._replace(ids=None)
        )

    def _in_order(self, size: int, places: Callable[[int, int], Rows]) -> Iterator[Window]:
        for start in range(0, self.count, size):
            picked = places(start, min(start + size, self.count))
            yield [picked], np.arange(len(picked), dtype=np.int32)

    def _mixed(self, size: int, multiple: int, random: np.random.Generator) -> Iterator[Window]:
        """Shuffle a file. Each window takes a stretch from each part, so a sorted file is spread evenly."""
        chunk_rows = getattr(self.sources.x.array, "chunk_rows", 1)
        length = chunk_rows * math.ceil(size / _MAX_STRETCHES / chunk_rows)
        length = min(length, math.ceil(size / _MIN_STRETCHES))
        rounds = math.ceil(self.count / size)
        starts = np.arange(math.ceil(self.count / length / rounds) * rounds) * length
        # Windows are equally long, to a batch. A short last one would end each epoch on one part of the file.
        ends = np.arange(rounds + 1) * math.ceil(self.count / multiple) // rounds * multiple
        sizes = iter(np.diff(np.minimum(ends, self.count)).tolist())
        stretches: list[Rows] = []
        room = size = next(sizes)
        for start in random.permuted(starts.reshape(-1, rounds), axis=1).T.flat:
            stretch = np.arange(start, min(start + length, self.count), dtype=np.int32)
            while room and len(stretch) >= room:
                yield [*stretches, stretch[:room]], random.permutation(size).astype(np.int32)
                stretches, stretch = [], stretch[room:]
                room = size = next(sizes, 0)
            if len(stretch):
                stretches.append(stretch)
                room -= len(stretch)

    def _read(self, window: Window, buffers: Examples[Array]) -> tuple[Examples[Array], Array]:
        stretches, order = window
        stretches = stretches if self.rows is None else [self.rows[stretch] for stretch in stretches]
        for source, convert, buffer in zip(self.sources, self.conversions, buffers, strict=False):
            if source is not None:
                _fill(buffer, source, stretches, convert)
        tables = trees.map_leaves(lambda buffer: buffer[: len(order)], buffers)
        host = (tables._replace(ids=np.concatenate(stretches)[:, None]), order)
        return trees.with_leaves(host, self.backend.upload(trees.leaves(host)))


def _fill(
    buffer: Array, source: InputArray, stretches: list[Rows], convert: Callable[[Array], Array] | None
) -> None:
    done = 0
    for rows in stretches:
        is_run = rows[-1] - rows[0] == len(rows) - 1 and (np.diff(rows) == 1).all()
        values = source.array[slice(rows[0], rows[-1] + 1) if is_run else rows, :]
        with np.errstate(all="ignore"):
            buffer[done : done + len(rows)] = convert(values) if convert else values
        done += len(rows)
