"""Vector code for matrix products.

The result is computed in tiles that live in registers: each step of a tile broadcasts a few numbers of
the left matrix and multiplies them by a few vectors of the right one. A column of tiles is a panel. Every
tile of a panel reads the same strip of the right matrix, so that strip is first packed, if need be, into a
form that stays in the first-level cache. No blocking changes the order of a sum between rows, so a row's
result does not depend on which thread computes it.
"""

import math
from typing import NamedTuple

from ..graph import capacity
from ..kernels import Product
from .ir import KINDS, SIZES, Function, Module, Pointer, Value
from .target import CACHE_LINE, Target

_DEPTH_BLOCK = 256
_TALLEST_TILE = 8  # each row of a tile keeps its address in a register
_FIRST_LEVEL_CACHE = 32 * 1024


class _Tile(NamedTuple):
    rows: int
    columns: int
    lanes: int

    @property
    def vectors(self) -> int:
        return math.ceil(self.columns / self.lanes)

    def cycles(self, rows: int) -> float:
        """For one step of a whole panel, at two multiply-adds and two loads a cycle, and latency 4."""
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        return math.ceil(rows / self.rows) * (max(products / 2, loads / 2, 4.5) + loads / 16)


def _choose_tiles(rows: int, columns: int, lanes: int, registers: int) -> list[_Tile]:
    """The tile of the full panels, then that of the last panel if it is narrower."""

    def best(width: int) -> _Tile:
        vectors = math.ceil(width / lanes)
        tallest = max(1, min(_TALLEST_TILE, (registers - 1 - vectors) // vectors))
        return min(
            (_Tile(height, width, lanes) for height in range(1, tallest + 1)), key=lambda t: t.cycles(rows)
        )

    def cycles(width: int) -> float:
        rest = columns % width
        return columns // width * best(width).cycles(rows) + (best(rest).cycles(rows) if rest else 0)

    width = min((min(vectors * lanes, columns) for vectors in range(1, 9)), key=cycles)
    return [best(width), best(columns % width)] if columns % width else [best(width)]


class ProductKernel:
    """Defines `f(left, right, out, rows, depth, scratch)` for at most `most_rows` rows at a time."""

    def __init__(self, module: Module, product: Product, target: Target, most_rows: int) -> None:
        self.module = module
        self.kind = KINDS[product.writes[0].buffer.dtype]
        self.size = size = SIZES[self.kind]
        self.left, self.right = (access.strides[-2:] for access in product.reads)
        self.columns, self.depth = capacity(product.shape[-1]), capacity(product.depth)
        self.lanes = target.vector_bytes // size
        self.tiles = _choose_tiles(most_rows, self.columns, self.lanes, target.vector_registers)
        self.depth_block = math.ceil(self.depth / math.ceil(self.depth / _DEPTH_BLOCK))

        reused = most_rows > 2 * self.tiles[0].rows
        contiguous = self.right[1] == 1 or self.columns == 1
        self.packs_right = not contiguous or (
            reused and self._overflows_cache(self.right[0], self.depth_block)
        )
        panels = math.ceil(self.columns / self.tiles[0].columns)
        self.packs_left = (
            panels > 2 and self.left[0] == 1 and self._overflows_cache(self.left[1], self.depth_block)
        )
        self.strip = self.tiles[0].vectors * self.lanes
        self.left_scratch = self.strip * self.depth_block
        self.scratch_bytes = size * (
            self.left_scratch + self.packs_left * (most_rows + 2 * _TALLEST_TILE) * (self.depth_block + 1)
        )
        self.name = self._define()

    def _overflows_cache(self, stride: int, count: int) -> bool:
        """Whether `count` short pieces, `stride` apart, would push one another out of the first level."""
        spacing = max(2 * CACHE_LINE, math.gcd(stride * self.size, 4096))  # such addresses share cache sets
        return count * min(spacing, abs(stride) * self.size) > _FIRST_LEVEL_CACHE // 2

    def _define(self) -> str:
        code = Function(self.module)
        left, right, out = (code.pointer_parameter(self.kind) for _ in range(3))
        rows, whole_depth = code.index_parameter(), code.index_parameter()
        scratch = code.pointer_parameter(self.kind)
        tile = self.tiles[0]
        if self.packs_left:
            self.tiles = [t._replace(rows=tile.rows) for t in self.tiles]
        with code.loop(0, whole_depth if self.depth > self.depth_block else 1, self.depth_block) as done:
            depth = (whole_depth - done).at_most(self.depth_block)
            left, right = left + done * self.left[1], right + done * self.right[0]
            if self.packs_left:
                packed = scratch + self.left_scratch
                self._pack_left(code, left, packed, rows, depth)
                left = packed

            def panel(tile: _Tile, column: Value | int) -> None:
                strip, stride = right + column * self.right[1], self.right[0]
                upcoming = strip + tile.columns * self.right[1]
                if self.packs_right:
                    code.invoke(self._define_pack(tile), strip, scratch, depth, *self.right)
                    strip, stride = scratch, tile.vectors * self.lanes
                left_strides = (
                    (tile.rows * (self.depth_block + 1), 1, tile.rows)
                    if self.packs_left
                    else (tile.rows * self.left[0], *self.left)
                )
                name = self._define_panel(tile, left_strides, stride)
                code.invoke(name, left, strip, out + column, upcoming, rows, depth, done)

            full = self.columns - self.columns % tile.columns
            with code.loop(0, full, tile.columns) as column:
                panel(tile, column)
            if full < self.columns:
                panel(self.tiles[-1], full)
        return self.module.define(code, "product")

    def _define_panel(self, tile: _Tile, left_strides: tuple[int, int, int], right_stride: int) -> str:
        code = Function(self.module)
        left, right, out, upcoming = (code.pointer_parameter(self.kind) for _ in range(4))
        rows, depth, done = (code.index_parameter() for _ in range(3))
        tile_stride, row_stride, depth_stride = left_strides
        counts = [min(self.lanes, tile.columns - start) for start in range(0, tile.columns, self.lanes)]
        with code.loop(0, rows, tile.rows) as first:
            # Past the last row, a tile repeats that row: it stores the same numbers twice.
            offsets = [code.index(0), *((rows - first - 1).at_most(i) for i in range(1, tile.rows))]
            base = left + first * (tile_stride // tile.rows)
            sources = [
                base + (i if self.packs_left else offset * row_stride) for i, offset in enumerate(offsets)
            ]
            targets = [
                (out + (first + offset) * self.columns + vector * self.lanes, count)
                for offset in offsets
                for vector, count in enumerate(counts)
            ]
            sums = [code.constant(0, self.kind, self.lanes)] * len(targets)
            with code.loop(0, depth, 1, sums) as k:
                vectors = [
                    (right + k * right_stride + i * self.lanes).load(
                        self.lanes, None if self.packs_right else count
                    )
                    for i, count in enumerate(counts)
                ]
                for i, source in enumerate(sources):
                    factor = (source + k * depth_stride).load().splat(self.lanes)
                    for j, vector in enumerate(vectors, i * len(vectors)):
                        sums[j] = factor.mul_add(vector, sums[j])
            if self.depth > self.depth_block:
                partial = sums
                sums = code.replace_when(
                    done > 0,
                    partial,
                    lambda: [s + at.load(self.lanes, n) for s, (at, n) in zip(partial, targets, strict=True)],
                )
            for total, (at, count) in zip(sums, targets, strict=True):
                at.store(total, count)
        return self.module.define(code, "panel")

    def _pack_left(self, code: Function, left: Pointer, packed: Pointer, rows: Value, depth: Value) -> None:
        height = self.tiles[0].rows
        lanes = 1 << (height - 1).bit_length()
        with code.loop(0, depth) as k, code.loop(0, rows, height) as first:
            values = (left + k * self.left[1] + first).load(lanes, (rows - first).at_most(height))
            (packed + first * (self.depth_block + 1) + k * height).store(values, height)

    def _define_pack(self, tile: _Tile) -> str:
        code = Function(self.module)
        source, packed = code.pointer_parameter(self.kind), code.pointer_parameter(self.kind)
        depth, depth_stride, column_stride = (code.index_parameter() for _ in range(3))
        width = tile.vectors * self.lanes
        if self.right[1] == 1 or self.columns == 1:
            with code.loop(0, depth) as k:
                for start in range(0, tile.columns, self.lanes):
                    count = min(self.lanes, tile.columns - start)
                    (packed + k * width + start).store(
                        (source + k * depth_stride + start).load(self.lanes, count)
                    )
            return self.module.define(code, "pack")
        side = 16 // self.size
        full = depth & -side if self.right[0] == 1 else code.index(0)
        with code.loop(0, width, side) as column:
            lines = [source + (column + i).at_most(tile.columns - 1) * column_stride for i in range(side)]
            with code.when(full > 0), code.loop(0, full, side) as k:
                for i, vector in enumerate(_transpose([(line + k).load(side) for line in lines])):
                    (packed + (k + i) * width + column).store(vector)
            with code.when(full < depth), code.loop(full, depth) as k:
                (packed + k * width + column).store(
                    code.vector([(line + k * depth_stride).load() for line in lines])
                )
        return self.module.define(code, "pack")


def _transpose(vectors: list[Value]) -> list[Value]:
    """Transpose a square by interleaving its halves, log₂(side) times."""
    side, half = len(vectors), len(vectors) // 2
    picks = [[lane for i in range(start, start + half) for lane in (i, side + i)] for start in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [vectors[i].shuffle(lanes, vectors[i + half]) for i in range(half) for lanes in picks]
    return vectors
