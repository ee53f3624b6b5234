"""Products with too few columns to fill a vector. Their vectors run along the left matrix instead."""

import math

from .ir import SIZES, Function, Module, Pointer, Value
from .target import Target
from .tiles import TALLEST


def emit_dots(
    module: Module, kind: str, target: Target, shape: tuple[int, int], row_stride: int, right: tuple[int, ...]
) -> tuple[str, int]:
    """For a left matrix with contiguous rows. `shape` and `right` are the right one's, and its strides."""
    (depth, columns), lanes = shape, target.vector_bytes // SIZES[kind]
    height = min(TALLEST, lanes // columns)
    full, padded = depth - depth % lanes, math.ceil(depth / lanes) * lanes
    code, left_start, right_start, out, rows, _, scratch = product_function(module, kind)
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
    """A vector whose lane i is the sum of all lanes of vector i."""
    lanes = vectors[0].lanes
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        evens, odds = range(0, 2 * lanes, 2), range(1, 2 * lanes, 2)
        vectors = [a.shuffle(evens, b) + a.shuffle(odds, b) for a, b in pairs]
    return vectors[0]


def emit_columns(
    module: Module, kind: str, target: Target, columns: int, depth_stride: int, right: tuple[int, ...]
) -> tuple[str, int]:
    """For a left matrix with contiguous columns."""
    lanes = target.vector_bytes // SIZES[kind]
    height = lanes * max(1, min(4, 8 // columns))
    code, left_start, right_start, out, rows, depth, scratch = product_function(module, kind)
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


def _store_first(at: Pointer, vector: Value, used: int, room: Value) -> None:
    with at.code.when(room >= used):
        at.store(vector, used)
    with at.code.when(room < used):
        at.store(vector, room)


def product_function(
    module: Module, kind: str
) -> tuple[Function, Pointer, Pointer, Pointer, Value, Value, Pointer]:
    """Begin `f(left, right, out, rows, depth, scratch)`, the form of every product."""
    code = Function(module)
    left, right, out = (code.pointer_parameter(kind) for _ in range(3))
    rows, depth = code.index_parameter(), code.index_parameter()
    return code, left, right, out, rows, depth, code.pointer_parameter(kind)
