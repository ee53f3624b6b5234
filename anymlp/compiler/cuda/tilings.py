"""How a block's threads divide a product: the register tile that takes the fewest instructions."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .operands import THREADS, WARP, Operand, Part

MAX_SUM_REGISTERS = 32  # for a product that ends within a tile of rows
MMA_ROWS, MMA_COLUMNS, MMA_DEPTH = 16, 8, 8

# In multiply-adds that take as long. A multiprocessor does four of them for each value that it loads.
_SHARED_LOAD, _GLOBAL_LOAD, _SHUFFLE, _MMA = 5, 8, 6, 8


class Side(NamedTuple):
    """The rows, or the columns, of the results that one thread holds."""

    size: int
    run: int  # so many of them are neighbours
    tiles: int  # the register tiles that cover this side of the product


class Tiling(NamedTuple):
    rows: Side
    columns: Side
    units: int  # register tiles in all, or on tensor cores the tiles of whole warps
    lanes: int  # the threads that work on one unit; without tensor cores, they divide its depth
    depth_step: int
    on_tensor_cores: bool = False

    @property
    def threads(self) -> int:
        return min(THREADS, self.units * self.lanes)

    @property
    def rounds(self) -> int:
        return math.ceil(self.units * self.lanes / THREADS)

    @property
    def sums(self) -> int:
        """The results that a thread works on at a time."""
        return self.rows.size * self.columns.size


def registers(count: int, dtype: str) -> int:
    return count * np.dtype(dtype).itemsize // 4


def choose_tiling(part: Part, tf32: bool, max_registers: int, finish: int) -> Tiling:
    """`finish` counts the instructions for each result, and is 0 if results stay in their registers."""
    dtype, (rows, columns, depth) = part.writes[0].dtype, (length.most for length in part.lengths[-3:])
    is_sum = any(operand.is_value for operand in part.reads)  # it stays in full precision
    is_filled = min(2 * rows // MMA_ROWS, columns // MMA_COLUMNS, depth // MMA_DEPTH) > 0
    use_mma = tf32 and dtype == "float32" and is_filled and not is_sum
    options = _on_tensor_cores(part) if use_mma else _on_plain_cores(part, finish)

    def cost(option: tuple[Tiling, float]) -> float:
        tiling, instructions = option
        # Warps that it leaves idle can work on the other nests of its phase.
        return tiling.rounds * (instructions + tiling.sums * max(finish, 2)) * (2 + tiling.threads / THREADS)

    return min((each for each in options if registers(each[0].sums, dtype) <= max_registers), key=cost)[0]


def _load_cost(operand: Operand) -> int:
    return 0 if operand.is_value else _SHARED_LOAD if operand.is_shared else _GLOBAL_LOAD


def _sides(part: Part, operand: Operand, axis: int) -> Iterator[Side]:
    """Shared memory is padded, so a vector may reach past the end of a row."""
    length, vector = part.lengths[axis], operand.vector(axis)
    vector = vector if operand.is_shared else math.gcd(vector, length.divisor)
    for count in range(1, 9) if vector == 1 else (1, 2, 4, 8):
        if count < 2 * length.most:
            yield Side(count, min(count, vector), math.ceil(length.most / count))


def _on_plain_cores(part: Part, finish: int) -> Iterator[tuple[Tiling, float]]:
    (left, right), axis = part.reads, len(part.lengths) - 1
    stack, depth = math.prod(length.most for length in part.lengths[:-3]), part.lengths[axis].most
    vector = max(left.vector(axis), right.vector(axis))
    choices = (_sides(part, left, axis - 2), _sides(part, right, axis - 1), (1, 2, 4, 8, 16, 32))
    for rows, columns, lanes in itertools.product(*choices):
        if lanes <= depth:
            step = vector if lanes * vector <= depth else 1
            tiling = Tiling(rows, columns, stack * rows.tiles * columns.tiles, lanes, step)
            loads = sum(
                _load_cost(operand) * side.size / max(side.run, min(step, operand.vector(axis)))
                for operand, side in ((left, rows), (right, columns))
            )
            shuffles = math.log2(lanes) * _SHUFFLE * (tiling.sums + 2) * bool(finish)
            yield tiling, math.ceil(depth / lanes) * (tiling.sums + loads) + shuffles


def _on_tensor_cores(part: Part) -> Iterator[tuple[Tiling, float]]:
    """A thread holds two rows and two columns of each of its warp's `mma` tiles."""
    *stack, rows, columns, depth = (length.most for length in part.lengths)
    for down, across in itertools.product((1, 2, 3, 4), (1, 2, 3, 4, 6, 8)):
        tall = Side(2 * down, 1, math.ceil(rows / (MMA_ROWS * down)))
        wide = Side(2 * across, 2, math.ceil(columns / (MMA_COLUMNS * across)))
        tiling = Tiling(tall, wide, math.prod(stack) * tall.tiles * wide.tiles, WARP, MMA_DEPTH, True)
        loads = 4 * down * _load_cost(part.reads[0]) + 2 * across * _load_cost(part.reads[1])
        yield tiling, math.ceil(depth / MMA_DEPTH) * (down * across * _MMA + loads)
