"""Generates a matmul: chooses its kernel, cuts it into blocks that fit the caches, and decides what to pack.

A block of the right matrix stays in the second-level cache while every row of tiles passes over it. The
order of each sum depends on the shape alone, not on which thread computes a row or which rows are beside it.
"""

import contextlib
import math
from typing import NamedTuple

from ..executable import aligned
from ..graph import capacity
from ..kernels import Matmul
from .ir import KINDS, SIZES, Module, Pointer, Value
from .narrow import emit_columns, emit_dots, emit_one_row, emit_one_row_by_dots, matmul_function
from .packing import emit_pack
from .rewrites import SymmetricMatmul, is_computed, own_columns
from .target import CACHE_LINE, Target
from .tiles import MAX_TILE_ROWS, OperandStrides, Tile, choose_tiles, emit_tiles

_DEPTH_BLOCK = 512  # of the summed axis, in floats or in pairs of bfloat16
_PASSES_TO_PACK = 16  # with fewer rows of tiles, packing a right matrix with contiguous rows does not pay
_FIRST_LEVEL_BYTES = 32 * 1024


class MatmulCode(NamedTuple):
    """A function `f(left, right, out, rows, depth, scratch)`, with `left` and `out` at their first row.

    That of a SymmetricMatmul takes the whole `out`, and the number of its first row as a last argument.
    That of a GridMatmul takes the `Share` of the columns to compute.
    """

    name: str
    scratch_bytes: int


def _even_share(total: int, limit: int) -> int:
    """Return the size of the fewest equal pieces of `total` that are at most `limit` long."""
    return math.ceil(total / math.ceil(total / limit))


def _thrashes(stride_bytes: int, count: int) -> bool:
    """Whether `count` short pieces at this stride push one another out of the first-level cache."""
    spacing = max(CACHE_LINE, math.gcd(stride_bytes, 4096))  # addresses 4096 apart share a cache set
    return count * min(spacing, abs(stride_bytes)) > _FIRST_LEVEL_BYTES // 2


def emit_matmul(module: Module, matmul: Matmul, target: Target, max_rows: int) -> MatmulCode:
    """Define the function that computes up to `max_rows` rows of a matmul."""
    kind = KINDS[matmul.writes[0].buffer.dtype]
    rows, columns = map(capacity, matmul.shape[-2:])
    lanes, depth = target.vector_bytes // SIZES[kind], matmul.depth
    (row_stride, depth_stride), right = (read.strides[-2:] for read in matmul.reads)
    if rows == 1 and (right[1] == 1 or columns == 1):
        return MatmulCode(*emit_one_row(module, kind, target, matmul))
    if rows == 1 and right[0] == 1 and isinstance(depth, int) and depth >= lanes:
        return MatmulCode(*emit_one_row_by_dots(module, kind, target, matmul))
    if 2 * columns <= lanes <= rows:
        if depth_stride == 1 and isinstance(depth, int) and depth >= 4 * columns and depth >= lanes:
            return MatmulCode(*emit_dots(module, kind, target, (depth, columns), row_stride, right))
        if row_stride == 1:
            return MatmulCode(*emit_columns(module, kind, target, columns, depth_stride, right))
    return _emit_tiled(module, kind, matmul, target, max_rows)


class _Blocking(NamedTuple):
    """How a matmul is cut into blocks and tiles, and how the tiles find its operands."""

    tiles: list[Tile]
    depth: int  # of a block, in terms
    columns: int  # of a block
    left: OperandStrides
    right: OperandStrides
    terms: int  # in an element of a packed operand: 2 for pairs of bfloat16
    left_group: int  # the rows of the left matrix that are packed together, or 0 if it is not packed


def _choose_blocking(matmul: Matmul, size: int, target: Target, max_rows: int) -> _Blocking:
    columns = capacity(matmul.shape[-1])
    (row_stride, left_stride), (right_stride, column_stride) = (read.strides[-2:] for read in matmul.reads)
    tiles = choose_tiles(max_rows, columns, target.vector_bytes // size, target)
    tile, width = tiles[0], tiles[0].padded_columns
    terms, panels = 2 if matmul.precision else 1, math.ceil(columns / tile.columns)
    depth = _even_share(math.ceil(capacity(matmul.depth) / terms), _DEPTH_BLOCK)
    block_panels = _even_share(panels, max(1, target.second_level_bytes // 2 // (depth * width * size)))
    packed_depth = depth + 1  # the spare line keeps groups from sharing cache sets
    right = OperandStrides(1, 1, right_stride)
    repays_packing = (
        max_rows > _PASSES_TO_PACK * tile.rows and panels > 1 and _thrashes(right_stride * size, depth)
    )
    if terms > 1 or repays_packing or (column_stride != 1 and columns > 1):
        right = OperandStrides(packed_depth, 1, width, packed=True)
    left, left_group = OperandStrides(row_stride, row_stride, left_stride), 0
    if row_stride == 1 and (terms > 1 or (panels > 2 and _thrashes(left_stride * size, depth))):
        left, left_group = OperandStrides(packed_depth, 1, tile.rows, packed=True), tile.rows
        tiles = [each._replace(rows=tile.rows) for each in tiles]
    elif terms > 1:
        pitch = aligned(packed_depth, tile.lanes)
        left, left_group = OperandStrides(pitch, pitch, 1), 1
    return _Blocking(tiles, depth * terms, block_panels * tile.columns, left, right, terms, left_group)


def _emit_tiled(module: Module, kind: str, matmul: Matmul, target: Target, max_rows: int) -> MatmulCode:
    blocking = _choose_blocking(matmul, SIZES[kind], target, max_rows)
    tiles, block_depth, block_columns, left, right, terms, left_group = blocking
    (row_stride, left_stride), (right_stride, column_stride) = (read.strides[-2:] for read in matmul.reads)
    columns, accumulates = capacity(matmul.shape[-1]), capacity(matmul.depth) > block_depth
    tile, width = tiles[0], tiles[0].padded_columns
    right_room = right.packed * block_columns // tile.columns * width * right.across
    left_room = bool(left_group) * (max_rows + MAX_TILE_ROWS) * left.across
    code, left_start, right_start, out, rows, whole_depth, scratch = matmul_function(module, kind)

    def pack_left(source: Pointer, height: Value) -> Pointer:
        if not left_group:
            return source
        strides = row_stride, left_stride
        pack = emit_pack(module, kind, left_group, left_group * left.across, strides, tile.lanes, terms)
        code.invoke(pack, source, scratch + right_room, height, depth)
        return scratch + right_room

    # A run with far fewer rows than the capacity skips packing, if the tiles can read the matrix unpacked.
    may_skip_packing = right.packed and terms == 1 and column_stride == 1 and columns % tile.lanes == 0
    across, term_stride = code.index(right.across), code.index(right.depth)
    if may_skip_packing:
        packs = rows > _PASSES_TO_PACK * tile.rows // 2
        across, term_stride = packs.select(across, 1), packs.select(term_stride, right_stride)

    def pack_right(source: Pointer, count: Value) -> Pointer:
        if not right.packed:
            return source
        strides = column_stride, right_stride
        pack = emit_pack(module, kind, width, width * right.across, strides, tile.lanes, terms)
        with code.when(packs) if may_skip_packing else contextlib.nullcontext():
            code.invoke(pack, source, scratch, count, depth)
        return (
            packs.select(scratch.address(), source.address()).as_pointer(kind)
            if may_skip_packing
            else scratch
        )

    def multiply(
        left_block: Pointer, right_block: Pointer, corner: Pointer, height: Value, count: Value
    ) -> None:
        full, elements = count - count % tile.columns, (depth + (terms - 1)) // terms
        for each, (start, length) in zip(tiles, [(code.index(0), full), (full, count - full)], strict=False):
            name = emit_tiles(module, kind, each, left, right, columns, accumulates, terms > 1)
            with code.when(length > 0):
                panels = right_block + start * across
                code.invoke(
                    name,
                    left_block,
                    panels,
                    corner + start,
                    height,
                    length,
                    elements,
                    done,
                    across,
                    term_stride,
                )

    def multiply_half(first_row: Value, right_block: Pointer, first: Value, count: Value) -> None:
        """Compute and mirror the squares of a symmetric result that lie in these rows and columns."""
        side, end = tile.columns, first_row + rows
        mirror = emit_pack(module, kind, columns, 0, (columns, 1), tile.lanes)
        with code.loop(first_row - first_row % side, end, side) as edge:
            top = edge.at_least(first_row)
            height = (edge + side).at_most(end) - top
            left_block = pack_left(left_start + done * left_stride + (top - first_row) * row_stride, height)
            with (
                code.loop(first, first + count, side) as column,
                code.when(is_computed(edge // side, column // side, math.ceil(columns / side))),
            ):
                corner, length = out + top * columns + column, (columns - column).at_most(side)
                multiply(left_block, right_block + (column - first) * across, corner, height, length)
                with code.when(edge.differs(column) & (done + depth).equals(whole_depth)):
                    code.invoke(mirror, corner, out + column * columns + top, height, length)

    start, stop = own_columns(code, matmul, tile.columns)
    first_row = code.index_parameter() if isinstance(matmul, SymmetricMatmul) else None
    with code.loop(0, whole_depth if accumulates else 1, block_depth) as done:
        depth = (whole_depth - done).at_most(block_depth)
        left_block = pack_left(left_start + done * left_stride, rows) if first_row is None else left_start
        with code.loop(start, stop, block_columns) as first:
            count = (stop - first).at_most(block_columns)
            right_block = pack_right(right_start + done * right_stride + first * column_stride, count)
            if first_row is None:
                multiply(left_block, right_block, out + first, rows, count)
            else:
                multiply_half(first_row, right_block, first, count)
    return MatmulCode(module.define(code, "matmul"), (right_room + left_room) * SIZES[kind])
