"""Divides a matmul among a block's threads: the register tile and the order of lanes that cost least.

The cost counts instructions, and the passes that the first warp's loads and stores take through memory. So a
layout with bank conflicts, or with scattered reads of global memory, loses to one without.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ..graph import Precision
from ..kernels import BFLOAT16, Matmul, itemsize
from .operands import THREADS, VECTOR_BYTES, WARP, Operand, Part

MAX_SUM_REGISTERS = 32  # for a matmul that ends within a tile of rows
_MAX_PERSISTENT_REGISTERS = 64
MMA_ROWS, MMA_COLUMNS = 16, 8
_MMA_DEPTHS = {"tf32": 8, "bf16": 16}
ROWS, COLUMNS = 0, 1

# In multiply-adds that take as long.
_PASS, _GLOBAL_LOAD, _SHUFFLE, _MMA = 2, 4, 6, 8
_USUAL_PASSES = 2
_FINALISTS = 6  # the register tiles whose layouts are compared
_LINE_BYTES, _BANKS = 128, 32


class Side(NamedTuple):
    """The rows, or the columns, of the results that one thread holds."""

    size: int
    run: int  # so many of them are neighbours
    tiles: int  # the register tiles that cover this side of the matmul


class Digit(NamedTuple):
    """One digit of a unit's number in a mixed radix, and how far it moves the unit along a side."""

    side: int
    base: int
    weight: int = 1


class Tiling(NamedTuple):
    """A division of a matmul's result into units: register tiles, each for one or more threads."""

    rows: Side
    columns: Side
    units: int  # register tiles in all, or on tensor cores the tiles of whole warps
    lanes: int  # the threads that work on one unit; without tensor cores, they divide its depth
    depth_step: int
    order: tuple[Digit, ...]  # the lowest digit first
    lane_gap: int = 1  # between the threads of one unit
    on_tensor_cores: Precision = None  # the format in which they take the operands, if they are used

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

    def first_warp(self) -> list[tuple[int, int, int]]:
        """The row, the column and the depth at which each thread starts."""
        starts = []
        for thread in range(WARP):
            unit = thread // (self.lane_gap * self.lanes) * self.lane_gap + thread % self.lane_gap
            place = [0, 0]
            for side, base, weight in self.order:
                unit, digit = divmod(unit, base)
                place[side] += digit * weight
            depth = thread // self.lane_gap % self.lanes * self.depth_step
            starts.append((place[ROWS] * self.rows.run, place[COLUMNS] * self.columns.run, depth))
        return starts


class EpilogueCost(NamedTuple):
    """The instructions and the operands that an epilogue takes for each result."""

    instructions: int
    operands: Sequence[Operand]


def registers(count: int, part: Part) -> int:
    """The registers that so many of a matmul's results take."""
    return count * itemsize(part.writes[0].dtype) // 4


def persistent_tiling(part: Part, spare: int) -> Tiling:
    """Choose the tiling of a sum that stays in registers from one tile of rows to the next.

    A thread gets less than twice an even share of the results, or `spare` of them, if any tiling allows that.
    """
    options = _options(part, _MAX_PERSISTENT_REGISTERS)
    share = math.ceil(math.prod(length.maximum for length in part.lengths[:-1]) / THREADS)
    most = max(spare, 2 * share - 1, min(tiling.rounds * tiling.sums for tiling in options))
    return _cheapest(part, [tiling for tiling in options if tiling.rounds * tiling.sums <= most], None)


def choose_tiling(part: Part, max_registers: int, finish: EpilogueCost) -> Tiling:
    """Choose the tiling of a matmul that is finished within one tile of rows."""
    return _cheapest(part, _options(part, max_registers), finish)


def _options(part: Part, max_registers: int) -> list[Tiling]:
    rows, columns, depth = (length.maximum for length in part.lengths[-3:])
    assert isinstance(part.kernel, Matmul)
    is_filled = min(2 * rows // MMA_ROWS, columns // MMA_COLUMNS, depth // _MMA_DEPTHS["tf32"]) > 0
    uses_mma = part.kernel.precision and is_filled and not any(operand.is_value for operand in part.reads)
    options = _on_tensor_cores(part) if uses_mma else _on_plain_cores(part)
    return [tiling for tiling in options if registers(tiling.sums, part) <= max_registers]


def _cheapest(part: Part, options: Sequence[Tiling], finish: EpilogueCost | None) -> Tiling:
    """Return the option and layout of least cost. Without a `finish`, the results stay in registers."""
    finalists = heapq.nsmallest(_FINALISTS, options, key=lambda tiling: _cost(part, tiling, finish, None))
    if finalists[0].on_tensor_cores:  # their layout is fixed, and free of conflicts
        return finalists[0]
    layouts = (layout for tiling in finalists for layout in _layouts(tiling))
    return min(layouts, key=lambda tiling: _cost(part, tiling, finish, tiling.first_warp()))


def passes(addresses: Sequence[int], nbytes: int, is_shared: bool) -> int:
    """Count the memory transactions of a warp in which each thread takes `nbytes` at its address."""
    if not is_shared:
        return len({address // _LINE_BYTES for address in addresses})
    words = max(1, nbytes // 4)
    together = WARP // words
    # Twice as many threads are served at once if they come in pairs that ask for the same vector.
    if words > 1 and any(all(addresses[i] == addresses[i ^ bit] for i in range(WARP)) for bit in (1, 2)):
        together *= 2
    groups = ({address // 4 for address in addresses[i : i + together]} for i in range(0, WARP, together))
    return sum(max(Counter(word % _BANKS for word in group).values()) for group in groups)


def _cost(
    part: Part, tiling: Tiling, finish: EpilogueCost | None, starts: list[tuple[int, int, int]] | None
) -> float:
    """Estimate a thread's time. Without the first warp's `starts`, all layouts cost the same."""
    (left, right), axis = part.reads, len(part.lengths) - 1

    def for_each_element(operand: Operand, width: int, strides: Sequence[int]) -> float:
        if operand.is_value:
            return 0
        size, count = itemsize(operand.dtype), _USUAL_PASSES
        if starts:
            down, along, deep = (stride * size for stride in strides)
            addresses = [row * down + column * along + k * deep for row, column, k in starts]
            count = passes(addresses, width * size, operand.is_shared)
        return ((1 if operand.is_shared else _GLOBAL_LOAD) + _PASS * count) / width

    if tiling.on_tensor_cores:
        fragments = 2 * tiling.rows.size + tiling.columns.size
        # In bfloat16, one instruction loads four fragments, with a pass for each.
        load = 1 / 4 + _PASS if tiling.on_tensor_cores == "bf16" else 1 + _PASS * _USUAL_PASSES
        step = tiling.sums / 4 * _MMA + fragments * load
        total = math.ceil(part.lengths[axis].maximum / tiling.depth_step) * step
    else:
        step = tiling.sums
        for operand, side in ((left, tiling.rows), (right, tiling.columns)):
            width = max(side.run, min(tiling.depth_step, operand.vector(axis)))
            step += side.size * for_each_element(operand, width, operand.strides[-3:])
        total = math.ceil(part.lengths[axis].maximum / tiling.lanes) * step
        total += math.log2(tiling.lanes) * _SHUFFLE * (tiling.sums + 2) * bool(finish)
    if finish:
        accesses = (for_each_element(o, tiling.columns.run, (*o.strides[-2:], 0)) for o in finish.operands)
        total += tiling.sums * (finish.instructions + sum(accesses))
    # Warps that it leaves idle can work on the other nests of its phase.
    return tiling.rounds * total * (2 + tiling.threads / THREADS)


def _sides(part: Part, operand: Operand, axis: int) -> Iterator[Side]:
    """Yield the choices for one side of a register tile. In padded shared memory, vectors may overhang."""
    length, vector = part.lengths[axis], operand.vector(axis)
    vector = vector if operand.is_shared else math.gcd(vector, length.divisor)
    for size in range(1, 9) if vector == 1 else (1, 2, 4, 8):
        if size < 2 * length.maximum:
            yield Side(size, min(size, vector), math.ceil(length.maximum / size))


def _tiling(part: Part, rows: Side, columns: Side, lanes: int, depth_step: int) -> Tiling:
    units = math.prod(length.maximum for length in part.lengths[:-3]) * rows.tiles * columns.tiles
    return Tiling(
        rows, columns, units, lanes, depth_step, (Digit(COLUMNS, columns.tiles), Digit(ROWS, rows.tiles))
    )


def _on_plain_cores(part: Part) -> Iterator[Tiling]:
    (left, right), axis = part.reads, len(part.lengths) - 1
    depth, vector = part.lengths[axis].maximum, max(left.vector(axis), right.vector(axis))
    choices = (_sides(part, left, axis - 2), _sides(part, right, axis - 1), (1, 2, 4, 8, 16, 32))
    for rows, columns, lanes in itertools.product(*choices):
        if lanes <= depth:
            yield _tiling(part, rows, columns, lanes, vector if lanes * vector <= depth else 1)


def _layouts(tiling: Tiling) -> Iterator[Tiling]:
    """Yield the ways to assign the same register tiles to threads."""
    orders = [tiling.order, tiling.order[::-1]]
    if tiling.rows.tiles % 8 == 0 and tiling.columns.tiles % 2 == 0:
        # Half a warp takes 8 x 2 units, in pairs that share a row and pairs that share a column.
        half_warp = (Digit(ROWS, 2, 2), Digit(COLUMNS, 2), Digit(ROWS, 2, 4), Digit(ROWS, 2))
        rest = Digit(COLUMNS, tiling.columns.tiles // 2, 2), Digit(ROWS, tiling.rows.tiles // 8, 8)
        orders.append((*half_warp, *rest))
    gaps = sorted({1, WARP // tiling.lanes}) if tiling.lanes > 1 else [1]
    for order, gap, step in itertools.product(orders, gaps, sorted({tiling.depth_step, 1})):
        yield tiling._replace(order=order, lane_gap=gap, depth_step=step)


def _on_tensor_cores(part: Part) -> Iterator[Tiling]:
    """Yield the tilings for tensor cores, where a thread holds 2 x 2 results of each `mma` tile."""
    rows, columns, _ = (length.maximum for length in part.lengths[-3:])
    form: Literal["tf32", "bf16"] = "bf16" if all(map(_suits_ldmatrix, part.reads)) else "tf32"
    for down, across in itertools.product((1, 2, 3, 4), (1, 2, 3, 4, 6, 8)):
        tall = Side(2 * down, 1, math.ceil(rows / (MMA_ROWS * down)))
        wide = Side(2 * across, 2, math.ceil(columns / (MMA_COLUMNS * across)))
        yield _tiling(part, tall, wide, WARP, _MMA_DEPTHS[form])._replace(on_tensor_cores=form)


def _suits_ldmatrix(operand: Operand) -> bool:
    """Whether it is in bfloat16 and in shared memory, with contiguous lines that start at whole vectors."""
    others = [stride for stride in operand.strides if stride != 1]
    is_aligned = math.gcd(operand.alignment, *others) * itemsize(operand.dtype) % VECTOR_BYTES == 0
    return (
        operand.dtype == BFLOAT16 and operand.is_shared and is_aligned and operand.strides[-3:].count(1) == 1
    )
