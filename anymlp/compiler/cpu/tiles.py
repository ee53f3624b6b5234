"""The innermost code of a matmul, which keeps a tile of the result in registers.

Each step of a tile broadcasts a few numbers of the left matrix and multiplies them by a few vectors of
the right one. The columns of the right matrix that one tile needs are a panel.
"""

import math
from typing import NamedTuple

from .bfloat16 import add_dots
from .ir import FunctionBuilder, Module, Value
from .target import Target

MAX_TILE_ROWS = 8  # each row of a tile keeps its address in a register
_MAX_VECTORS = 8
_MAX_PANEL_BYTES = 256
_ELEMENTS_AHEAD = 128  # to prefetch


class Tile(NamedTuple):
    """The shape of a piece of the result that is kept in vector registers."""

    rows: int
    columns: int
    lanes: int

    @property
    def vectors(self) -> list[tuple[int, int]]:
        """The first column of each vector, and how many of its lanes are in use."""
        return [
            (start, min(self.lanes, self.columns - start)) for start in range(0, self.columns, self.lanes)
        ]

    @property
    def padded_columns(self) -> int:
        return len(self.vectors) * self.lanes

    def cycles(self, rows: int) -> float:
        """Estimate the cycles for one term of `rows` rows: two multiply-adds and two loads a cycle."""
        multiplies, loads = self.rows * len(self.vectors), self.rows + len(self.vectors)
        return math.ceil(rows / self.rows) * (max(multiplies / 2, loads / 2, 4.5) + loads / 16)


def choose_tiles(rows: int, columns: int, lanes: int, target: Target) -> list[Tile]:
    """Choose the tile of the full panels, and then that of the last panel if it is narrower."""

    def best(width: int) -> Tile:
        vectors = math.ceil(width / lanes)
        tallest = max(1, min(MAX_TILE_ROWS, (target.vector_registers - 1 - vectors) // vectors))
        tiles = [Tile(height, width, lanes) for height in range(1, tallest + 1)]
        return min(tiles, key=lambda tile: tile.cycles(rows))

    def cycles(width: int) -> float:
        rest = columns % width
        return columns // width * best(width).cycles(rows) + (best(rest).cycles(rows) if rest else 0)

    # Wider tiles are shorter, and so stream the right matrix from the second-level cache more often.
    max_vectors = min(_MAX_VECTORS, _MAX_PANEL_BYTES // target.vector_bytes) if rows > 4 else _MAX_VECTORS
    width = min((min(count * lanes, columns) for count in range(1, max_vectors + 1)), key=cycles)
    return [best(width), best(columns % width)] if columns % width else [best(width)]


class OperandStrides(NamedTuple):
    """Where a tile finds an operand's elements, in a matrix as it was given or in a packed copy.

    A line is a row of the left matrix or a column of the right one. In the tile that starts at line `first`,
    term `k` of line `first + i` lies at `first * across + i * within + k * depth`.
    """

    across: int
    within: int
    depth: int
    packed: bool = False


def emit_tiles(
    module: Module,
    kind: str,
    tile: Tile,
    left: OperandStrides,
    right: OperandStrides,
    out_stride: int,
    accumulates: bool,
    in_pairs: bool,
) -> str:
    """Define `f(left, right, out, rows, columns, depth, done, *strides)`.

    It adds to `out` unless `done`, the number of terms summed so far, is 0. `strides` stand for `across` and
    `depth` of a right matrix that may be packed. `in_pairs` says that each element is two bfloat16 terms.
    """
    code, mul_add = FunctionBuilder(module), add_dots if in_pairs else Value.mul_add
    left_start, right_start, out = (code.pointer_parameter(kind) for _ in range(3))
    rows, columns, depth, done, *strides = (code.index_parameter() for _ in range(6))
    across, term_stride = strides if right.packed else (right.across, right.depth)
    with code.loop(0, rows, tile.rows) as first:
        # A tile's rows past the end alias the last row. They are stored first, so its true values win.
        offsets = [code.index(0), *((rows - first - 1).at_most(i) for i in range(1, tile.rows))]
        corner = left_start + first * left.across
        sources = [corner + (i if left.packed else offset) * left.within for i, offset in enumerate(offsets)]
        lines = [out + (first + offset) * out_stride for offset in offsets]
        with code.loop(0, columns, tile.columns) as column:
            panel = right_start + column * across
            targets = [(line + column + start, count) for line in lines for start, count in tile.vectors]
            sums = [code.constant(0, kind, tile.lanes)] * len(targets)
            if accumulates:
                for line in lines:
                    (line + column + (tile.columns - 1)).prefetch()
            with code.loop(0, depth, 1, sums) as k:
                terms = panel + k * term_stride
                vectors = [
                    (terms + start).load(tile.lanes, None if right.packed else count)
                    for start, count in tile.vectors
                ]
                if right.packed:
                    (terms + _ELEMENTS_AHEAD).prefetch()
                for i, source in enumerate(sources):
                    factor = (source + k * left.depth).load().splat(tile.lanes)
                    for j, vector in enumerate(vectors, i * len(vectors)):
                        sums[j] = mul_add(factor, vector, sums[j])
            if accumulates:
                pairs = list(zip(sums, targets, strict=True))
                sums = code.replace_when(
                    done > 0, sums, lambda: [s + at.load(tile.lanes, n) for s, (at, n) in pairs]
                )
            for total, (at, count) in zip(sums[::-1], targets[::-1], strict=True):
                at.store(total, count)
    return module.define(code, "tiles")
