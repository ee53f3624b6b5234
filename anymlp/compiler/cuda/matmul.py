"""CUDA C++ for a block's part of a matmul. `tiles.cuh` has the inner loops."""

import math

from ..c_expressions import TYPES
from .loops import Code, vector_code
from .operands import THREADS, WARP, Operand, Part, block, unravel, when, within
from .tilings import COLUMNS, MMA_COLUMNS, MMA_ROWS, ROWS, Side, Tiling

SUM = "sums[i][j + e]"  # how an epilogue reads the matmul's result
_UNROLLED_TERMS, _MAX_UNROLL = 256, 8


def matmul_code(part: Part, tiling: Tiling, epilogue: Part, persistent: str | None = None) -> Code:
    """Write a matmul. With a name for `persistent` sums, they stay in registers until the last tile."""
    writer = _Writer(part, tiling)
    declaration = f"[{tiling.rows.size}][{tiling.columns.size}] = {{}};"
    kind, multiply, finish = TYPES[part.writes[0].dtype], writer.multiply(), writer.finish(epilogue)
    if persistent is None:
        return Code(
            writer.rounds("#pragma unroll 1", f"{kind} sums{declaration}", multiply, finish), tiling.threads
        )
    own = f"auto& sums = {persistent}[round];"
    return Code(
        writer.rounds("#pragma unroll", own, multiply),
        tiling.threads,
        f"{kind} {persistent}[{tiling.rounds}]{declaration}",
        writer.rounds("#pragma unroll", own, finish),
    )


class _Writer:
    def __init__(self, part: Part, tiling: Tiling) -> None:
        self.part, self.tiling = part, tiling
        self.stack = [f"i{axis}" for axis in range(len(part.lengths) - 3)]

    def spacing(self, side: Side) -> int:
        """Return the distance from one of a thread's runs of neighbouring results to its next."""
        return MMA_COLUMNS if self.tiling.on_tensor_cores else side.tiles * side.run

    def rounds(self, pragma: str, *lines: str) -> str:
        """Run the lines for each of this thread's units. Whole warps take part, as shuffles need."""
        tiling, gap, lanes = self.tiling, self.tiling.lane_gap, self.tiling.lanes
        rows, columns = tiling.rows, tiling.columns
        digits = tiling.order[::-1]
        counts = [*(length.maximum for length in self.part.lengths[:-3]), *(digit.base for digit in digits)]
        down, across = (
            " + ".join(
                f"i{axis} * {d.weight}" for axis, d in enumerate(digits, len(self.stack)) if d.side == side
            )
            for side in (ROWS, COLUMNS)
        )
        if tiling.on_tensor_cores:
            own_row = "mma_row(lane)" if tiling.on_tensor_cores == "tf32" else "lane / 4"
            row = f"({down}) * {rows.size // 2 * MMA_ROWS} + {own_row}"
            column = f"({across}) * {columns.size // 2 * MMA_COLUMNS} + lane % 4 * 2"
        else:
            row, column = f"({down}) * {rows.run}", f"({across}) * {columns.run}"
        number = f"min(unit, {tiling.units - 1}u)" if tiling.units * lanes % WARP else "unit"
        is_full = tiling.units * lanes % THREADS == 0
        loop = block(
            f"for (unsigned round = 0; round < {tiling.rounds}; round++)",
            f"const unsigned item = round * {THREADS} + thread, lane = thread / {gap} % {lanes};",
            f"const unsigned unit = item / {gap * lanes} * {gap} + item % {gap}, number = {number};",
            *unravel("number", counts),
            f"const int first_row = as_int({row}), first_column = as_int({column});",
            when([] if is_full else [f"item / {WARP} < {math.ceil(tiling.units * lanes / WARP)}"], *lines),
        )
        return f"{pragma}\n{loop}"

    def multiply(self) -> str:
        tiling, (left, right), axis = self.tiling, self.part.reads, len(self.part.lengths) - 1
        depth = self.part.lengths[axis]
        if tiling.on_tensor_cores == "bf16":
            rows = self.matrices(left, axis - 2, tiling.rows.size * tiling.rows.tiles, "first_row - lane / 4")
            groups = tiling.columns.size // 2 * tiling.columns.tiles
            columns = self.matrices(right, axis - 1, groups, "first_column - lane % 4 * 2")
            return f"multiply_bf16<{depth.maximum}>(sums, {rows}, {columns}, lane, {depth.code});"
        rows = self.factor(left, axis - 2, tiling.rows, "first_row")
        if tiling.on_tensor_cores:
            side = Side(tiling.columns.size // 2, 1, tiling.columns.tiles)
            columns = self.factor(right, axis - 1, side, "as_int(first_column - lane % 4 * 2 + lane / 4)")
            function = f"multiply_tf32<{int(right.strides[axis] != 1)}>"
        else:
            columns = self.factor(right, axis - 1, tiling.columns, "first_column")
            unroll = max(1, min(_MAX_UNROLL, _UNROLLED_TERMS // (tiling.sums * tiling.depth_step)))
            function = f"multiply<{tiling.depth_step}, {tiling.lanes}, {unroll}>"
        return f"{function}(sums, {rows}, {columns}, lane, {depth.code});"

    def factor(self, operand: Operand, axis: int, side: Side, first: str) -> str:
        """Write an operand. A thread past the end reads the last line or matrix again, for no result."""
        kind, length = TYPES[operand.dtype], self.part.lengths[axis]
        if operand.is_value:
            return f"Uniform<{kind}>{{{operand.code}}}"
        covered = side.tiles * side.size * (MMA_COLUMNS if self.tiling.on_tensor_cores else 1)
        overhangs = covered >= length.maximum + side.run or (length.varies and not operand.is_shared)
        line, step = (f"{operand.strides[each]}{operand.suffix}" for each in (axis, -1))
        vector = operand.vector(len(operand.strides) - 1)
        form = f"{kind}, {line}, {step}, {side.run}, {self.spacing(side)}, {vector}, {int(overhangs)}"
        return f"Factor<{form}>{{{self.matrix(operand)}, {first}, {length.code}}}"

    def matrices(self, operand: Operand, axis: int, groups: int, first: str) -> str:
        """Write an operand for `ldmatrix`, of which the warps take so many groups of eight lines in all."""
        lines, depth = self.part.lengths[axis].maximum, self.part.lengths[-1].maximum
        form = f"{operand.strides[axis]}, {operand.strides[-1]}, {lines}, {depth}, {int(8 * groups > lines)}"
        return f"Bf16Factor<{form}>{{{self.matrix(operand)}, as_int({first})}}"

    def matrix(self, operand: Operand) -> str:
        """Write the address of this unit's matrix in a stack of them."""
        pairs = zip(self.stack, self.part.lengths, strict=False)
        return operand.address([f"min({i}, {count.code} - 1)" if count.varies else i for i, count in pairs])

    def finish(self, epilogue: Part) -> str:
        """Add up the lanes of each unit, and pass the results through the epilogue."""
        tiling, (rows, columns) = self.tiling, (self.tiling.rows, self.tiling.columns)
        indices, lengths = [*self.stack, "row", "column"], epilogue.lengths
        width = math.gcd(columns.run, lengths[-1].divisor)
        spread = (
            MMA_ROWS // 2 if tiling.on_tensor_cores else 1,
            MMA_COLUMNS // 2 if tiling.on_tensor_cores else 1,
        )
        inside = [
            f"{index} < {length.code}"
            for index, length, side, threads in zip(
                indices[-2:], lengths[-2:], (rows, columns), spread, strict=True
            )
            if length.varies or side.tiles * side.size * threads > length.maximum
        ]
        each_vector = block(
            f"for (int j = 0; j < {columns.size}; j += {width})",
            f"const int row = first_row + spread<{rows.run}, {self.spacing(rows)}>(i);",
            f"const int column = first_column + spread<{columns.run}, {self.spacing(columns)}>(j);",
            when(inside, *vector_code(epilogue, indices, width)),
        )
        each_row = block(f"for (int i = 0; i < {rows.size}; i++)", "#pragma unroll", each_vector)
        is_split = tiling.lanes > 1 and not tiling.on_tensor_cores
        owns = ["lane == 0"] * is_split + [f"unit < {tiling.units}"] * bool(
            tiling.units * tiling.lanes % WARP
        )
        shuffles = f"add_across_lanes<{tiling.lanes}, {tiling.lane_gap}>(sums);\n" * is_split
        return shuffles + when([*owns, *within(self.stack, lengths)], "#pragma unroll", each_row)
