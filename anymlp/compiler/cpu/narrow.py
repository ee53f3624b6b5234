"""Matmuls that are too narrow for tiles: those with one row, and those whose columns cannot fill a vector.

Each emitter returns its function's name and the bytes of scratch that the function needs.
"""

import functools
import math
import operator

from ..graph import capacity
from ..kernels import Matmul
from .ir import SIZES, FunctionBuilder, Module, Pointer, Value
from .rewrites import own_columns
from .target import CACHE_LINE, Target
from .tiles import MAX_TILE_ROWS, Tile

_SUMS_IN_FLIGHT = 8  # a core starts two multiply-adds a cycle, and each takes four cycles


def emit_dots(
    module: Module, kind: str, target: Target, shape: tuple[int, int], row_stride: int, right: tuple[int, ...]
) -> tuple[str, int]:
    """Define a matmul of few columns, by dot products with contiguous left rows. `right` has strides."""
    (depth, columns), lanes = shape, target.vector_bytes // SIZES[kind]
    height = min(MAX_TILE_ROWS, lanes // columns)
    full, padded = depth - depth % lanes, math.ceil(depth / lanes) * lanes
    code, left_start, right_start, out, rows, _, scratch = matmul_function(module, kind)
    with code.loop(0, depth) as k:
        for column in range(columns):
            (scratch + column * padded + k).store((right_start + k * right[0] + column * right[1]).load())
    with code.loop(0, rows, height) as first:
        lines = [left_start + (first + i).at_most(rows - 1) * row_stride for i in range(height)]
        sums = [code.constant(0, kind, lanes)] * (height * columns)

        def add_terms(k: Value | int, count: int) -> None:
            factors = [(scratch + column * padded + k).load(lanes, count) for column in range(columns)]
            for i, line in enumerate(lines):
                vector = (line + k).load(lanes, count)
                for j, factor in enumerate(factors, i * columns):
                    sums[j] = vector.mul_add(factor, sums[j])

        with code.loop(0, full, lanes, sums) as k:
            add_terms(k, lanes)
        if full < depth:
            add_terms(full, depth - full)
        _store_first(out + first * columns, _totals(sums), len(sums), (rows - first) * columns)
    return module.define(code, "dots"), columns * padded * SIZES[kind]


def _totals(vectors: list[Value]) -> Value:
    """Return a vector whose lane i is the sum of all lanes of vector i."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]


def emit_columns(
    module: Module, kind: str, target: Target, columns: int, depth_stride: int, right: tuple[int, ...]
) -> tuple[str, int]:
    """Define a matmul of few columns, with vectors that run down the left matrix's contiguous columns."""
    lanes = target.vector_bytes // SIZES[kind]
    height = lanes * max(1, min(4, 8 // columns))
    code, left_start, right_start, out, rows, depth, scratch = matmul_function(module, kind)
    with code.loop(0, rows, height) as first:
        count = (rows - first).at_most(height)
        starts = range(0, height, lanes)
        sums = [code.constant(0, kind, lanes)] * (columns * len(starts))
        masks = [code.first_lanes(count - start, lanes) for start in starts]
        with code.loop(0, depth, 1, sums) as k:
            line = left_start + first + k * depth_stride
            vectors = [(line + start).load_where(mask) for start, mask in zip(starts, masks, strict=True)]
            for column in range(columns):
                factor = (right_start + k * right[0] + column * right[1]).load().splat(lanes)
                for j, vector in enumerate(vectors, column * len(starts)):
                    sums[j] = factor.mul_add(vector, sums[j])
        for j, total in enumerate(sums):
            (scratch + j * lanes).store(total)
        with code.loop(0, count) as row:
            for column in range(columns):
                (out + (first + row) * columns + column).store((scratch + column * height + row).load())
    return module.define(code, "columns"), columns * height * SIZES[kind]


def emit_one_row(module: Module, kind: str, target: Target, matmul: Matmul) -> tuple[str, int]:
    """Define the product of one row with a matrix whose rows are contiguous."""
    columns, lanes = capacity(matmul.shape[-1]), target.vector_bytes // SIZES[kind]
    left_stride, right_stride = matmul.reads[0].strides[-1], matmul.reads[1].strides[-2]
    code, left, right, out, _, depth, _ = matmul_function(module, kind)

    def emit_panel(first: Value | int, width: int) -> None:
        tile = Tile(1, width, min(lanes, 1 << (width - 1).bit_length()))
        count = len(tile.vectors)

        def add_terms(sums: list[Value], start: Value | int, stop: Value) -> list[Value]:
            sums, ways = list(sums), len(sums) // count
            with code.loop(start, stop, ways, sums) as k:
                line, factors = right + first + k * right_stride, left + k * left_stride
                for way in range(ways):
                    factor = (factors + way * left_stride).load().splat(tile.lanes)
                    for j, (column, used) in enumerate(tile.vectors, way * count):
                        vector = (line + (way * right_stride + column)).load(tile.lanes, used)
                        sums[j] = factor.mul_add(vector, sums[j])
            return sums

        # Terms take turns among several sums, so that a multiply-add need not wait for the one before.
        ways = max(1, min(_SUMS_IN_FLIGHT // count, capacity(matmul.depth) // 8))
        zeros = [code.constant(0, kind, tile.lanes)] * (ways * count)
        if ways == 1:
            totals = add_terms(zeros, 0, depth)
        else:
            full = depth - depth % ways
            sums = code.replace_when(full > 0, zeros, lambda: add_terms(zeros, 0, full))
            sums = [functools.reduce(operator.add, sums[j::count]) for j in range(count)]
            totals = code.replace_when(full < depth, sums, lambda: add_terms(sums, full, depth))
        for total, (column, used) in zip(totals, tile.vectors, strict=True):
            (out + first + column).store(total, used)

    width = lanes * target.vector_registers // 2
    (start, stop), full = own_columns(code, matmul, width), columns - columns % width
    if full:
        end = stop.at_most(full) if isinstance(stop, Value) else full
        with code.when(code.index(start) < end), code.loop(start, end, width) as first:
            emit_panel(first, width)
    if full < columns:
        with code.when(code.index(stop) > full):
            emit_panel(full, columns - full)
    return module.define(code, "one_row"), 0


def emit_one_row_by_dots(module: Module, kind: str, target: Target, matmul: Matmul) -> tuple[str, int]:
    """Define the product of one row with a matrix whose columns are contiguous, as its transpose."""
    left_stride, column_stride = (read.strides[-1] for read in matmul.reads)
    shape = capacity(matmul.depth), 1
    dots, scratch_bytes = emit_dots(module, kind, target, shape, column_stride, (left_stride, 0))
    code, left, right, out, _, depth, scratch = matmul_function(module, kind)
    start, stop = own_columns(code, matmul, CACHE_LINE // SIZES[kind])
    code.invoke(dots, right + start * column_stride, left, out + start, stop - start, depth, scratch)
    return module.define(code, "one_row"), scratch_bytes


def _store_first(at: Pointer, vector: Value, used: int, room: Value) -> None:
    """Store the first `used` lanes, or the first `room` if that is fewer."""
    with at.code.when(room >= used):
        at.store(vector, used)
    with at.code.when(room < used):
        at.store(vector, room)


def matmul_function(
    module: Module, kind: str
) -> tuple[FunctionBuilder, Pointer, Pointer, Pointer, Value, Value, Pointer]:
    """Begin `f(left, right, out, rows, depth, scratch)`, the form of every matmul."""
    code = FunctionBuilder(module)
    left, right, out = (code.pointer_parameter(kind) for _ in range(3))
    rows, depth = code.index_parameter(), code.index_parameter()
    return code, left, right, out, rows, depth, code.pointer_parameter(kind)
