"""Code for `Scatter` and `SparseLoop`.

Threads divide the groups of columns, which never name the same row of the table. So no write is atomic, and
each sum runs in the order of the batch's rows on any number of threads. A thread finishes one group before
the next, so that only that group's part of the table has to stay in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..executable import aligned
from ..graph import capacity
from ..kernels import Access, Scatter, SparseLoop
from .ir import KINDS, SIZES, FunctionBuilder, Module, Pointer, Value
from .loops import emit_loop
from .shares import Share
from .target import CACHE_LINE, Target

_ROWS_AHEAD = 4  # to prefetch
_PACKED_ENTRIES = 1024  # of each matrix, which a sparse loop copies side by side: all stay in the L1 cache


class _Emitter:
    """Writes `f(*reads, *writes, rows, *share, scratch)`, with each pointer at its first row."""

    def __init__(self, module: Module, kernel: Scatter | SparseLoop) -> None:
        self.code = code = FunctionBuilder(module)
        self.reads, self.writes = (
            [code.pointer_parameter(KINDS[access.buffer.dtype]) for access in accesses]
            for accesses in (kernel.reads, kernel.writes)
        )
        self.rows, share = code.index_parameter(), Share.parameter(code)
        self.scratch, self.sums = code.pointer_parameter("i8"), self.writes[-1]
        self.height, self.width = map(capacity, kernel.writes[-1].buffer.shape[-2:])
        self.first_group, self.stop_group = share.of(kernel.groups)
        code.return_if(self.first_group.equals(self.stop_group))

    @contextmanager
    def own_groups(self, carried: list[Value] | None = None) -> Iterator[Value]:
        """Loop over this thread's groups, by their first columns."""
        with self.code.loop(self.first_group, self.stop_group, carried=carried) as group:
            yield group * self.width

    def row_start(self, indices: Pointer, access: Access, row: Value, column: Value) -> Value:
        """Return the index of the first entry that a group names. The whole row lies within the table."""
        index = (indices + row * access.strides[-2] + column * access.strides[-1]).load()
        return index.below((self.height - 1) * self.width + 1).cast("zext", "i64")

    def prefetch(
        self, tables: list[Pointer], indices: Pointer, access: Access, row: Value, column: Value
    ) -> None:
        """Prefetch the entries that a later row of the batch names, which no hardware can foresee."""
        start = self.row_start(indices, access, (row + _ROWS_AHEAD).at_most(self.rows - 1), column)
        for table in tables:
            (table + start).prefetch()


def emit_scatter(module: Module, kernel: Scatter) -> str:
    """Define the function of a `Scatter`: see `_Emitter`."""
    emitter = _Emitter(module, kernel)
    width, operands = emitter.width, list(zip(emitter.reads, kernel.reads, strict=True))
    with emitter.own_groups() as column, emitter.code.loop(0, emitter.rows) as row:
        for indices, (values, access) in zip(operands, operands[kernel.terms :], strict=False):
            down, along = access.strides[-2:]
            emitter.prefetch([emitter.sums], *indices, row, column)
            first, sums = (
                values + row * down + column * along,
                emitter.sums + emitter.row_start(*indices, row, column),
            )
            sums.store(
                sums.load(width) + (first.load(width) if along == 1 else first.gather(along, width, width))
            )
    return module.define(emitter.code, "scatter")


def emit_sparse_loop(module: Module, kernel: SparseLoop, target: Target) -> tuple[str, int]:
    """Define the function of a `SparseLoop`, and return its name and the bytes of scratch that it needs.

    It takes the sums of some rows of the batch, packs the touched rows of each matrix side by side, runs the
    ordinary loop on those, and puts the results back. A row that is named again has sums of 0 by then.
    """
    emitter, count = _Emitter(module, kernel), len(kernel.loop.reads)
    code, width, row_touches = emitter.code, emitter.width, len(kernel.indices)
    block = math.ceil(_PACKED_ENTRIES / (row_touches * width))
    matrices = [kernel.writes[-1], *(kernel.reads[i] for i in range(count) if kernel.is_entrywise(i))]
    pointers = dict(zip((*kernel.reads, *kernel.writes), (*emitter.reads, *emitter.writes), strict=True))
    starts, used = emitter.scratch.to("i64"), aligned(8 * block * row_touches, CACHE_LINE)
    packed: dict[Access, Pointer] = {}
    for access in dict.fromkeys(matrices):
        packed[access] = (emitter.scratch + used).to(kind := pointers[access].kind)
        used += aligned(SIZES[kind] * block * row_touches * width, CACHE_LINE)
    taken, *others = packed

    def copy(touched: Value, accesses: Sequence[Access], packs: bool) -> None:
        with code.loop(0, touched) as place:
            start = (starts + place).load()
            for access in accesses:
                near, far = packed[access] + place * width, pointers[access] + start
                (near if packs else far).store((far if packs else near).load(width))

    with emitter.own_groups() as column, code.loop(0, emitter.rows, block) as first:
        touched = [code.index(0)]
        with code.loop(first, (first + block).at_most(emitter.rows), carried=touched) as row:
            for indices in zip(emitter.reads[count:], kernel.indices, strict=True):
                start = emitter.row_start(*indices, row, column)
                emitter.prefetch([pointers[access] for access in packed], *indices, row, column)
                sums = (emitter.sums + start).load(width)
                (emitter.sums + start).store(sums.like(0))
                # A branch could not be predicted, so a row of zeros is listed too, and then overwritten.
                (starts + touched[0]).store(start)
                (packed[taken] + touched[0] * width).store(sums)
                touched[0] += sums.differs(0).any().cast("zext", "i64")
        if kernel.loop.stores:
            with code.when(touched[0] > 0):
                copy(touched[0], others, packs=True)
                reads = [
                    packed[a] if kernel.is_entrywise(i) else pointers[a]
                    for i, a in enumerate(kernel.reads[:count])
                ]
                writes = [packed[access] for access in kernel.writes[:-1]]
                code.invoke(emit_loop(module, kernel.loop, target), *reads, *writes, touched[0], width)
                copy(touched[0], kernel.writes[:-1], packs=False)
    return module.define(code, "sparse_loop"), used
