"""Vector code for the product of sparse rows, or of their transpose, with a dense matrix.

Each sum runs in the order of the stored entries, however the result's rows are shared among threads.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..graph import Role, capacity
from ..kernels import Gather, Plan, SparseMatmul
from .ir import KINDS, SIZES, FunctionBuilder, Module, Pointer, Value
from .target import Target

# Emits one tile, given its first column and each vector's offset and number of used lanes.
_EmitTile = Callable[[Value | int, list[tuple[int, int]]], None]


class SparseTables(NamedTuple):
    """The positions, among the fixed inputs, of the tables that hold a sparse matrix, and its width."""

    spans: int
    columns: int
    values: int
    width: int

    def verify(self, fixed: Sequence[NDArray[Any]], verified: Sequence[NDArray[Any]] | None) -> None:
        """Raise if an index leads out of bounds. `verified` are the arrays that were bound until now."""
        if verified and all(fixed[position] is verified[position] for position in self[:3]):
            return
        spans, columns, values = (fixed[position] for position in self[:3])
        # A negative index looks huge when it is read as unsigned.
        if spans.view(np.uint64).max() > min(len(columns), len(values)):
            raise IndexError("a sparse row's entries lie outside their tables")
        if columns.view(np.uint32).max() >= min(self.width, 2**31):
            raise IndexError(f"an entry lies outside a sparse matrix of {self.width} columns")


def find_sparse_tables(plan: Plan) -> set[SparseTables]:
    sources = {k.writes[0].buffer: k.reads[1].buffer for k in plan.kernels if isinstance(k, Gather)}
    found, position = set(), plan.inputs[Role.FIXED].index
    for kernel in plan.kernels:
        if isinstance(kernel, SparseMatmul):
            spans, columns, values, _ = (read.buffer for read in kernel.reads)
            width = capacity(kernel.shape[-2] if kernel.is_transposed else kernel.depth)
            found.add(SparseTables(position(sources[spans]), position(columns), position(values), width))
    return found


def emit_sparse_matmul(module: Module, kernel: SparseMatmul, target: Target) -> str:
    """Define `f(spans, columns, values, dense, out, first, rows, depth)`.

    It computes `rows` rows of the result, from row `first`, at which `out` points. So does `spans`, unless
    the kernel is transposed.
    """
    code = FunctionBuilder(module)
    pointers = [code.pointer_parameter(KINDS[each.buffer.dtype]) for each in (*kernel.reads, *kernel.writes)]
    first, rows, depth = (code.index_parameter() for _ in range(3))
    emitter = _SparseEmitter(pointers, capacity(kernel.shape[-1]), target)
    if kernel.is_transposed:
        emitter.scatter(first, rows, depth)
    else:
        emitter.gather(rows)
    return module.define(code, "sparse")


class _SparseEmitter:
    def __init__(self, pointers: list[Pointer], width: int, target: Target) -> None:
        self.spans, self.columns, self.values, self.dense, self.out = pointers
        self.code, self.width = self.out.code, width
        self.lanes = min(target.vector_bytes // SIZES[self.out.kind], 1 << (width - 1).bit_length())
        self.tile_width = self.lanes * target.vector_registers // 2
        self.zeros = self.code.constant(0, self.out.kind, self.lanes)

    def gather(self, rows: Value) -> None:
        """Emit sparse @ dense: each row of the result sums the rows of `dense` that its entries pick."""
        code, lanes = self.code, self.lanes

        def tile(left: Value | int, vectors: list[tuple[int, int]]) -> None:
            def sums() -> list[Value]:
                totals = [self.zeros] * len(vectors)
                with code.loop(start, stop, carried=totals) as entry:
                    source = self.dense + self._column(entry) * self.width + left
                    value = (self.values + entry).load().splat(lanes)
                    for i, (at, count) in enumerate(vectors):
                        totals[i] = value.mul_add((source + at).load(lanes, count), totals[i])
                return totals

            found = code.replace_when(start < stop, [self.zeros] * len(vectors), sums)
            for total, (at, count) in zip(found, vectors, strict=True):
                (self.out + row * self.width + left + at).store(total, count)

        with code.loop(0, rows) as row:
            start, stop = self._span(row)
            self._each_tile(tile)

    def scatter(self, first: Value, rows: Value, sparse_rows: Value) -> None:
        """Emit sparse.T @ dense: each row of `dense` is added to the result's rows that its entries name."""
        code, lanes = self.code, self.lanes

        def tile(left: Value | int, vectors: list[tuple[int, int]]) -> None:
            terms = [(self.dense + row * self.width + left + at).load(lanes, count) for at, count in vectors]
            with code.loop(start, stop) as entry:
                # The limits only matter if the columns are out of order: they keep the writes in bounds.
                place = (self._column(entry) - first).at_least(0).at_most(rows - 1)
                sums, value = self.out + place * self.width + left, (self.values + entry).load().splat(lanes)
                for term, (at, count) in zip(terms, vectors, strict=True):
                    (sums + at).store(value.mul_add(term, (sums + at).load(lanes, count)), count)

        code.each_vector(rows * self.width, lanes, lambda at, count: (self.out + at).store(self.zeros, count))
        with code.loop(0, sparse_rows) as row:
            ends = self._span(row)
            with code.when(ends[0] < ends[1]):
                start, stop = self._search(*ends, [first, first + rows])
                with code.when(start < stop):
                    self._each_tile(tile)

    def _search(self, start: Value, stop: Value, wanted: list[Value]) -> list[Value]:
        """For each wanted column, bisect for the first entry of a row that does not lie before it."""
        code, bits = self.code, (stop - start).intrinsic("ctlz", self.code.constant(0, "i1"))
        places = [start] * len(wanted)
        with code.loop(bits, 64, carried=places) as level:
            for i, column in enumerate(wanted):
                further = (places[i] + (code.index(1) << (63 - level))).at_most(stop)
                places[i] = (self._column(further - 1) < column).select(further, places[i])
        return places

    def _each_tile(self, emit: _EmitTile) -> None:
        """Cover the result's columns in tiles that fit the registers."""

        def vectors(width: int) -> list[tuple[int, int]]:
            return [(at, min(self.lanes, width - at)) for at in range(0, width, self.lanes)]

        whole = self.width - self.width % self.tile_width
        if whole:
            with self.code.loop(0, whole, self.tile_width) as left:
                emit(left, vectors(self.tile_width))
        if whole < self.width:
            emit(whole, vectors(self.width - whole))

    def _span(self, row: Value) -> tuple[Value, Value]:
        return (self.spans + 2 * row).load(), (self.spans + 2 * row + 1).load()

    def _column(self, entry: Value) -> Value:
        return (self.columns + entry).load().cast("sext", "i64")
