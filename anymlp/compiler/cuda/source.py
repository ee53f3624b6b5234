"""CUDA C++ for one launch, in which each task has a range of the grid's blocks."""

import math
from collections.abc import Sequence

from ..c_expressions import CUDA, TYPES, instruction_count
from ..executable import aligned, carried_floats
from ..graph import Dim, Role
from ..kernels import (
    BFLOAT16,
    Access,
    Buffer,
    EntryLoop,
    Gather,
    Instruction,
    Loop,
    Matmul,
    Scatter,
    SparseLoop,
    Store,
)
from ..plan import dense_strides
from .loops import Code, gather_code, loop_code
from .matmul import SUM, matmul_code
from .memory import PASS_ROWS, STEPS_DONE, Memory
from .nests import Nest, Partials, is_number, is_rows
from .operands import THREADS, VECTOR_BYTES, WARP, Length, Operand, Part, block
from .scatter import entry_loop_code, scatter_code, sparse_loop_code
from .tasks import Task
from .tilings import MAX_SUM_REGISTERS, EpilogueCost, Tiling, choose_tiling, persistent_tiling, registers

_PERSISTENT_REGISTERS = 160  # for the sums that go on from tile to tile
_BFLOAT16_PERSISTENT_REGISTERS = 208  # `ldmatrix` needs few for operands and addresses
_SMALL_PERSISTENT_REGISTERS = 32  # where several blocks are to share a multiprocessor


def launch_source(name: str, tasks: Sequence[Task], memory: Memory, schedule: str, step_rows: int) -> str:
    """Write a kernel that takes `run_rows` rows, from the step that lies `ahead` of the steps done.

    A resident one runs all the steps that it has rows for.
    """
    writers = [_TaskWriter(task, memory, schedule, step_rows) for task in tasks]
    parameters = f"char* memory, char* working, {memory.control_type} control, int ahead, int run_rows"
    return block(
        f'extern "C" __global__ void __launch_bounds__({THREADS}, 1) {name}({parameters})',
        f"extern __shared__ __align__({VECTOR_BYTES}) char shared[];",
        "if (!run_rows) return;",
        f"int* const bad_index = {memory.pointer(memory.bad_index)};",
        f"const long long first_step = control[{STEPS_DONE}] + ahead;",
        "int block = blockIdx.x;",
        *(writer.code() for writer in writers),
    )


def advance_source(name: str) -> str:
    """Write the kernel that ends a graph, and counts its steps in the control block."""
    head = f'extern "C" __global__ void {name}(long long* control, int steps)'
    return block(head, f"control[{STEPS_DONE}] += steps;")


def check_source(name: str, memory: Memory) -> str:
    """Write the kernel in which each block sets its flag if it meets a carried number that is not finite."""
    searches = [
        f"has_non_finite<{TYPES[dtype]}>(memory + {span.start}LL, memory + {span.stop}LL)"
        for dtype, span in carried_floats(memory.spans).items()
    ]
    return block(
        f'extern "C" __global__ void {name}(char* memory)',
        f"const bool found = __syncthreads_or({' || '.join(searches) or 0});",
        f"if (threadIdx.x == 0) ({memory.pointer(memory.not_finite)})[blockIdx.x] = found;",
    )


class _TaskWriter:
    """Writes the C++ of one task."""

    def __init__(self, task: Task, memory: Memory, schedule: str, step_rows: int) -> None:
        self.task, self.memory, self.step_rows = task, memory, step_rows
        self.is_resident = schedule == "resident"
        self.constants: dict[str, str] = {}  # read once, by their C++
        self.scalars: dict[str, str] = {}  # read at the start of each step, long before they are needed
        self.before: list[str] = []
        self.after: list[str] = []
        self.persistent: dict[Nest, Tiling] = {}
        self.sum_registers = MAX_SUM_REGISTERS
        if task.takes_several_tiles:
            has_bfloat16 = any(buffer.dtype == BFLOAT16 for buffer in task.slots)
            budget = _BFLOAT16_PERSISTENT_REGISTERS if has_bfloat16 else _PERSISTENT_REGISTERS
            self.keep_sums(_SMALL_PERSISTENT_REGISTERS if schedule == "wide" else budget)

    def keep_sums(self, budget: int) -> None:
        """Choose the sums over rows that stay in registers. The others are added to in global memory."""
        parts = {nest: self.part(nest) for nest in self.task.nests if nest.sums_rows}
        for spare in (4, 1):  # a small sum is quicker in four registers, if there are enough for all
            tilings = {nest: persistent_tiling(part, spare) for nest, part in parts.items()}
            options = [(registers(t.rounds * t.sums, parts[nest]), nest, t) for nest, t in tilings.items()]
            if sum(needed for needed, _, _ in options) <= budget:
                break
        used = 0
        for needed, nest, tiling in sorted(options, key=lambda option: option[0]):
            if used + needed <= budget:
                self.persistent[nest], used = tiling, used + needed
        if used > _PERSISTENT_REGISTERS - 2 * MAX_SUM_REGISTERS:
            self.sum_registers //= 2

    def code(self) -> str:
        task, tile = self.task, self.task.tile
        copies_in, copies_out = self.phase(task.before), self.phase(task.after, is_last=True)
        repeats = self.is_resident or task.takes_several_tiles
        phases = [
            self.phase(phase, not (repeats or task.after) and phase is task.phases[-1])
            for phase in task.phases
        ]
        extent = "run_rows" if is_rows(task.extent) else str(task.extent)
        scalars = [f"const auto {name} = {value};" for value, name in self.scalars.items()]
        if self.is_resident:
            work = self.each_step(*scalars, *phases)
        else:
            head = f"for (int first = partial * {tile}; first < {extent}; first += blocks * {tile})"
            start = [] if task.takes_several_tiles else [f"const int first = partial * {tile};"]
            count = (
                f"const int count = min({tile}, {extent} - first), is_first_tile = first == partial * {tile};"
            )
            tiles = block(head if task.takes_several_tiles else "", *start, count, *phases)
            work = "\n".join(["const int rows = run_rows;", *scalars, tiles])
        return block(
            "",
            f"const int blocks = min({task.max_blocks}, ({extent} + {tile - 1}) / {tile});",
            block(
                f"if (block < {task.members} * blocks)",
                "const int member = as_int(block / blocks), partial = as_int(block % blocks);",
                "long long step = first_step;",
                *(f"const auto {name} = {value};" for value, name in self.constants.items()),
                copies_in,
                *self.before,
                work,
                *self.after,
                copies_out,
                "return;",
            ),
            f"block -= {task.members} * blocks;",
        )

    def each_step(self, *lines: str) -> str:
        """Write a resident kernel's loop. `left` counts down the rows of a pass, whose last step is short."""
        full = self.step_rows
        loop = block(
            f"for (int done = 0; done < run_rows; done += {full}, step++)",
            f"const int rows = min({full}, left);",
            "left = left > rows ? left - rows : pass_rows;",
            *lines,
        )
        start = f"int left = pass_rows - ahead % ((pass_rows - 1) / {full} + 1) * {full};"
        return "\n".join([f"const int pass_rows = control[{PASS_ROWS}];", start, loop])

    def phase(self, nests: Sequence[Nest], is_last: bool = False) -> str:
        """Write independent nests and a barrier. Each starts at the next warp, so small ones run together."""
        lines, first = [], 0
        for nest in nests:
            code = self.nest_code(nest)
            hidden = "afresh" * ("start_copy" in code.body and not isinstance(nest.kernel, Gather))
            number = f"const unsigned thread = {hidden}(thread_from<{first}, {THREADS}>());"
            updates_all = nest.member_axis is None and any(
                writes and access.buffer.role is Role.CARRIED for _, access, writes in nest.uses()
            )
            lines.append(
                block("if (member == 0)" * (updates_all and self.task.members > 1), number, code.body)
            )
            if code.before:
                self.before.append(code.before)
                self.after.append(block("", number, code.after))
            first = (first + aligned(code.threads, WARP)) % THREADS
        if any("start_copy" in line for line in lines):
            lines.append("finish_copies();")
        return "\n".join(lines + ["__syncthreads();"] * (bool(nests) and not is_last))

    def nest_code(self, nest: Nest) -> Code:
        part = self.part(nest)
        if isinstance(nest.kernel, Gather):
            return gather_code(part, self.read_once(self.memory.length(nest.reads[1].buffer), self.constants))
        if isinstance(nest.kernel, EntryLoop):
            lengths = (self.memory.length(table.buffer) for table in nest.reads[1:3])
            return entry_loop_code(part, [self.read_once(each, self.constants) for each in lengths])
        if isinstance(nest.kernel, Scatter):
            return scatter_code(part)
        if isinstance(nest.kernel, SparseLoop):
            return sparse_loop_code(part)
        if not isinstance(nest.kernel, Matmul):
            return loop_code(part)
        if nest.epilogue:
            epilogue = self.part(nest.epilogue, nest.writes[0].buffer)
        else:
            adds = nest.sums_rows and self.task.takes_several_tiles and nest not in self.persistent
            epilogue = _stored(part, adds)
        if nest in self.persistent:
            return matmul_code(part, self.persistent[nest], epilogue, f"sums{len(self.before)}")
        assert isinstance(epilogue.kernel, Loop)
        finish = EpilogueCost(instruction_count(epilogue.kernel), (*epilogue.reads, *epilogue.writes))
        return matmul_code(part, choose_tiling(part, self.sum_registers, finish), epilogue)

    def part(self, nest: Nest, in_registers: Buffer | None = None) -> Part:
        lengths = tuple(self.length(nest, axis, dim) for axis, dim in enumerate(nest.dims))
        in_registers = nest.writes[0].buffer if nest.epilogue else in_registers

        def operand(access: Access) -> Operand:
            if access.buffer is in_registers:
                return _value(SUM, access.buffer.dtype, len(lengths))
            return self.operand(nest, access, lengths)

        return Part(nest.kernel, lengths, tuple(map(operand, nest.reads)), tuple(map(operand, nest.writes)))

    def length(self, nest: Nest, axis: int, dim: Dim) -> Length:
        maximum = self.task.part(nest)[axis]
        if maximum == 1 or (isinstance(dim, int) and dim % maximum == 0):
            return Length.fixed(maximum)
        if axis == nest.tile_axis:
            return Length(maximum, "count", math.gcd(dim, maximum) if isinstance(dim, int) else 1)
        if isinstance(dim, Partials):
            return Length(maximum, f"min({maximum}, (rows + {dim.tile - 1}) / {dim.tile})", 1)
        return Length(maximum, "rows", 1)

    def operand(self, nest: Nest, access: Access, lengths: Sequence[Length]) -> Operand:
        """Locate this block's member, tile and step in a buffer."""
        buffer, offset, strides = access
        if is_number(buffer):
            return _value(CUDA.literal(buffer.data or b"", buffer.dtype), buffer.dtype, len(lengths))
        slot = self.task.slots.get(buffer)
        if slot and slot.strides and (axes := nest.axis_map(access)):
            offset = sum(index * stride for index, stride in zip(axes.start, slot.strides, strict=True))
            moves = {axis: slot.strides[target] * step for axis, (target, step) in axes.steps.items()}
            strides = tuple(moves.get(axis, 0) for axis in range(len(strides)))
        shifts = {"": (offset, 1)}  # for each variable, its stride and a divisor of its values
        if nest.member_axis is not None and not (slot and slot.member_axis is not None):
            shifts["member * "] = (strides[nest.member_axis], 1)
        if nest.tile_axis is not None and not (slot and slot.tile_axis is not None):
            shifts["first * "] = (strides[nest.tile_axis], self.task.tile)
        if access in nest.writes and buffer.shape and isinstance(buffer.shape[0], Partials):
            shifts["partial * "] = (dense_strides(buffer.shape)[0], 1)
        shifts["step * "] = (self.memory.step_stride(buffer), 1)
        is_long = not slot and self.memory.is_long(buffer)
        terms = [f"{name}{stride}{'LL' * is_long}" for name, (stride, _) in shifts.items() if stride]
        code = " + ".join([self.pointer(buffer), *terms])
        strides = tuple(
            stride * (length.maximum > 1) for stride, length in zip(strides, lengths, strict=True)
        )
        if buffer.role is Role.SCALAR and not any(strides) and not shifts.get("first * ", (0,))[0]:
            return _value(self.read_once(f"*({code})", self.scalars), buffer.dtype, len(lengths))
        start = (VECTOR_BYTES if slot else self.memory.alignment(buffer)) // buffer.itemsize
        alignment = math.gcd(start, *(stride * divisor for stride, divisor in shifts.values()))
        return Operand(code, buffer.dtype, strides, alignment, bool(slot), suffix="LL" * is_long)

    def pointer(self, buffer: Buffer) -> str:
        if buffer in self.task.offsets:
            return self.read_once(
                f"({TYPES[buffer.dtype]}*)(shared + {self.task.offsets[buffer]})", self.constants
            )
        return self.read_once(self.memory.pointer(buffer), self.constants)

    def read_once(self, value: str, among: dict[str, str]) -> str:
        return among.setdefault(value, f"c{len(self.constants) + len(self.scalars)}")


def _value(code: str, dtype: str, rank: int) -> Operand:
    return Operand(code, dtype, (0,) * rank, is_value=True)


def _stored(matmul: Part, adds: bool) -> Part:
    """Make an epilogue that stores the results or, if it `adds`, adds them to those of earlier tiles."""
    lengths, dtype = matmul.lengths[:-1], matmul.writes[0].dtype
    out = matmul.writes[0]._replace(strides=matmul.writes[0].strides[:-1])
    reads, body = [_value(SUM, dtype, len(lengths))], [Instruction("load", (), dtype, 0)]
    if adds:
        reads += [out, _value("is_first_tile", "bool", len(lengths))]
        body += [
            Instruction("load", (), dtype, 1),
            Instruction("load", (), "bool", 2),
            Instruction("add", (1, 0), dtype),
            Instruction("where", (2, 0, 3), dtype),
        ]
    loop = Loop(matmul.kernel.shape, (), (), tuple(body), (Store(len(body) - 1, None),))
    return Part(loop, lengths, tuple(reads), (out,))
