"""Matrix products: cutting them into blocks that fit the caches, and deciding what to pack.

A block of the right matrix stays in the second-level cache while every row of tiles passes over it. The
order of each sum depends on the shape alone, not on which thread computes a row or which rows are beside it.
"""

import math
from typing import NamedTuple

from ..graph import capacity
from ..kernels import Matmul
from .ir import KINDS, SIZES, Module
from .narrow import emit_columns, emit_dots, emit_one_row, emit_one_row_by_dots, matmul_function
from .packing import emit_pack
from .target import CACHE_LINE, Target
from .tiles import TALLEST, OperandStrides, choose_tiles, emit_tiles

_DEPTH_BLOCK = 512
_FIRST_LEVEL_BYTES = 32 * 1024


class MatmulCode(NamedTuple):
    name: str  # of f(left, right, out, rows, depth, scratch)
    scratch_bytes: int


def _even_share(total: int, most: int) -> int:
    return math.ceil(total / math.ceil(total / most))


def _thrashes(stride_bytes: int, count: int) -> bool:
    """Whether `count` short pieces at this stride push one another out of the first-level cache."""
    spacing = max(CACHE_LINE, math.gcd(stride_bytes, 4096))  # addresses 4096 apart share a cache set
    return count * min(spacing, abs(stride_bytes)) > _FIRST_LEVEL_BYTES // 2


def emit_matmul(module: Module, product: Matmul, target: Target, max_rows: int) -> MatmulCode:
    kind = KINDS[product.writes[0].buffer.dtype]
    rows, columns = map(capacity, product.shape[-2:])
    lanes, depth = target.vector_bytes // SIZES[kind], product.depth
    (row_stride, depth_stride), right = (read.strides[-2:] for read in product.reads)
    if rows == 1 and (right[1] == 1 or columns == 1):
        return MatmulCode(
            *emit_one_row(module, kind, target, (capacity(depth), columns), depth_stride, right[0])
        )
    if rows == 1 and right[0] == 1 and isinstance(depth, int) and depth >= lanes:
        return MatmulCode(
            *emit_one_row_by_dots(module, kind, target, (depth, columns), depth_stride, right[1])
        )
    if 2 * columns <= lanes <= rows:
        if depth_stride == 1 and isinstance(depth, int) and depth >= 4 * columns and depth >= lanes:
            return MatmulCode(*emit_dots(module, kind, target, (depth, columns), row_stride, right))
        if row_stride == 1:
            return MatmulCode(*emit_columns(module, kind, target, columns, depth_stride, right))
    return _emit_tiled(module, kind, product, target, max_rows)


def _emit_tiled(module: Module, kind: str, product: Matmul, target: Target, max_rows: int) -> MatmulCode:
    size, columns, whole_depth = SIZES[kind], capacity(product.shape[-1]), capacity(product.depth)
    (row_stride, left_stride), (right_stride, column_stride) = (read.strides[-2:] for read in product.reads)
    column_stride = 1 if columns == 1 else column_stride
    tiles = choose_tiles(max_rows, columns, target.vector_bytes // size, target)
    tile, width = tiles[0], tiles[0].padded_columns
    block_depth = _even_share(whole_depth, _DEPTH_BLOCK)
    panels = math.ceil(columns / tile.columns)
    block_panels = _even_share(panels, max(1, target.second_level_bytes // 2 // (block_depth * width * size)))

    right = OperandStrides(1, 1, right_stride)
    crowded = _thrashes(right_stride * size, block_depth)
    packed_depth = block_depth + 1  # the spare line keeps groups from sharing cache sets
    if column_stride != 1 or (max_rows > 2 * tile.rows and panels > 1 and crowded):
        right = OperandStrides(packed_depth, 1, width, packed=True)
    left = OperandStrides(row_stride, row_stride, left_stride)
    if row_stride == 1 and panels > 2 and _thrashes(left_stride * size, block_depth):
        left = OperandStrides(packed_depth, 1, tile.rows, packed=True)
        tiles = [each._replace(rows=tile.rows) for each in tiles]
    right_room = right.packed * block_panels * width * packed_depth
    left_room = left.packed * (max_rows + TALLEST) * packed_depth

    code, left_start, right_start, out, rows, depth_now, scratch = matmul_function(module, kind)
    with code.loop(0, depth_now if whole_depth > block_depth else 1, block_depth) as done:
        depth = (depth_now - done).at_most(block_depth)
        left_block = left_start + done * left_stride
        if left.packed:
            pack = emit_pack(module, kind, tile.rows, tile.rows * packed_depth, (1, left_stride), tile.lanes)
            code.invoke(pack, left_block, scratch + right_room, rows, depth)
            left_block = scratch + right_room
        with code.loop(0, columns, block_panels * tile.columns) as first:
            count = (columns - first).at_most(block_panels * tile.columns)
            right_block = right_start + done * right_stride + first * column_stride
            if right.packed:
                pack = emit_pack(
                    module, kind, width, width * packed_depth, (column_stride, right_stride), tile.lanes
                )
                code.invoke(pack, right_block, scratch, count, depth)
                right_block = scratch
            full = count - count % tile.columns
            for each, (start, length) in zip(
                tiles, [(code.index(0), full), (full, count - full)], strict=False
            ):
                name = emit_tiles(module, kind, each, left, right, columns, whole_depth > block_depth)
                with code.when(length > 0):
                    at = right_block + start * right.across
                    code.invoke(name, left_block, at, out + first + start, rows, length, depth, done)
    return MatmulCode(module.define(code, "product"), (right_room + left_room) * size)
