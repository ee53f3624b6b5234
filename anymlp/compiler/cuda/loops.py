"""CUDA C++ for a block's part of a loop or a gather. Neighbouring threads take neighbouring vectors."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..c_expressions import TYPES, clamped, expression, instruction_count, reduction_start, reduction_step
from ..kernels import Gather, Loop, entry_count, itemsize
from .operands import THREADS, WARP, Operand, Part, block, unravel, when, within

_UNROLLED_INSTRUCTIONS, _MAX_UNROLL = 64, 4


class Code(NamedTuple):
    """C++ for one nest. It finds its own thread's number in `thread`."""

    body: str
    threads: int  # how many it keeps busy
    before: str = ""  # ahead of the block's first tile
    after: str = ""  # behind its last


def loop_code(part: Part) -> Code:
    """Write a fused loop."""
    assert isinstance(part.kernel, Loop)
    if any(store.reduction for store in part.kernel.stores):
        return _reduction(part, part.kernel)
    width, indices = _vector_width(part), index_names(part)
    is_copy = [instruction.op for instruction in part.kernel.body] == ["load"] and len(part.writes) == 1
    if is_copy and not part.reads[0].is_value:
        return each_vector(part, width, 1, _copy(part.writes[0], part.reads[0], indices, width))
    return each_vector(part, width, instruction_count(part.kernel), *vector_code(part, indices, width))


def gather_code(part: Part, table_rows: str) -> Code:
    """Write a gather. A bad index sets a flag, since checking on the host would make the host wait."""
    assert isinstance(part.kernel, Gather)
    (picks, table), width, indices = part.reads, _vector_width(part), index_names(part)
    pitch = part.kernel.reads[1].strides[0]
    row = table._replace(code=f"{table.code} + picked * {pitch}", alignment=math.gcd(table.alignment, pitch))
    return each_vector(
        part,
        width,
        4,
        f"const unsigned long long picked = *({picks.address(indices)});",
        f"if (picked >= {table_rows}) *bad_index = 1;",
        block("else", _copy(part.writes[0], row, indices, width)),
    )


def vector_code(part: Part, indices: Sequence[str], width: int) -> list[str]:
    """Write a loop's body for `width` neighbouring columns. The reduction of store n adds to `total{n}`."""
    loop = part.kernel
    assert isinstance(loop, Loop)
    before, inside, after = [], [], []
    for position, instruction in enumerate(loop.body):
        if instruction.op == "lookup":
            index = clamped(f"v{instruction.args[0]}", entry_count(loop.reads[instruction.detail].buffer))
            value = f"({part.reads[instruction.detail].address(indices)})[{index}]"
        elif instruction.op != "load":
            value = expression(instruction, [f"v{arg}" for arg in instruction.args])
        elif (operand := part.reads[instruction.detail]).is_value:
            value = operand.code
        else:
            before.append(f"const auto in{position} = {_load(operand, indices, width)};")
            value = f"in{position}.at[e]"
        inside.append(f"const {TYPES[instruction.dtype]} v{position} = {value};")
    for number, (operand, store) in enumerate(zip(part.writes, loop.stores, strict=True)):
        if store.reduction:
            inside.append(reduction_step(store.reduction, operand.dtype, f"total{number}", f"v{store.value}"))
        else:
            before.append(f"Vector<{TYPES[loop.body[store.value].dtype]}, {width}> out{number};")
            inside.append(f"out{number}.at[e] = v{store.value};")
            after.append(_store(operand, indices, width, f"out{number}"))
    return [*before, "#pragma unroll", block(f"for (int e = 0; e < {width}; e++)", *inside), *after]


def _load(operand: Operand, indices: Sequence[str], width: int) -> str:
    return f"load<{width}, {_spacing(operand, width)}>({operand.address(indices)})"


def _store(operand: Operand, indices: Sequence[str], width: int, vector: str) -> str:
    return f"store<{_spacing(operand, width)}>({operand.address(indices)}, {vector});"


def _spacing(operand: Operand, width: int) -> str:
    """Write the template arguments that tell `load` and `store` how the columns lie."""
    return f"{operand.strides[-1]}{operand.suffix}, {min(width, operand.vector(len(operand.strides) - 1))}"


def _copy(target: Operand, source: Operand, indices: Sequence[str], width: int) -> str:
    columns = len(indices) - 1
    is_whole = (
        min(target.vector(columns), source.vector(columns)) >= width and width * itemsize(target.dtype) >= 4
    )
    if is_whole and target.dtype == source.dtype and target.is_shared and not source.is_shared:
        return f"start_copy<{width}>({target.address(indices)}, {source.address(indices)});"
    return _store(target, indices, width, _load(source, indices, width))


def index_names(part: Part) -> list[str]:
    """Return the names of a thread's indices along a part's axes."""
    return [*(f"i{axis}" for axis in range(len(part.lengths) - 1)), "column"]


def _vector_width(part: Part) -> int:
    """Choose the widest vector that the operands allow, or less if shared memory would idle threads."""
    operands = [each for each in (*part.reads, *part.writes) if each.strides[-1] == 1]
    width = min((each.vector(len(part.lengths) - 1) for each in operands), default=1)
    elements = math.prod(length.maximum for length in part.lengths)
    while width > 1 and elements < width * THREADS and all(each.is_shared for each in operands):
        width //= 2
    return math.gcd(width, part.lengths[-1].divisor)


def _unroll(instructions: int) -> str:
    return f"#pragma unroll {max(1, min(_MAX_UNROLL, _UNROLLED_INSTRUCTIONS // instructions))}"


def each_vector(part: Part, width: int, instructions: int, *lines: str) -> Code:
    """Run these lines, which take about so many instructions, for each `width` columns of a part."""
    counts = [length.maximum for length in part.lengths]
    counts[-1] //= width
    items = math.prod(counts)
    inside = [f"item < {items}"] * bool(items % THREADS) + within(index_names(part), part.lengths)
    rounds = block(
        f"for (unsigned round = 0; round < {math.ceil(items / THREADS)}; round++)",
        f"const unsigned item = round * {THREADS} + thread;",
        *unravel("item", counts),
        f"const int column = i{len(counts) - 1} * {width};",
        when(inside, *lines),
    )
    return Code(f"{_unroll(instructions * width)}\n{rounds}", min(items, THREADS))


def _reduction(part: Part, loop: Loop) -> Code:
    """Write a loop with reductions. Lanes of one warp share each row, so its total has a fixed order."""
    (*outer, columns), width, indices = part.lengths, _vector_width(part), index_names(part)
    rows, lanes = math.prod(length.maximum for length in outer), 1
    is_global = any(each.strides[-1] and not each.is_shared for each in part.reads)
    while (
        lanes < WARP and 2 * lanes * width <= columns.maximum and (is_global or 2 * lanes * rows <= THREADS)
    ):
        lanes *= 2
    starts, shuffles, stores = [], [], []
    for number, (operand, store) in enumerate(zip(part.writes, loop.stores, strict=True)):
        if store.reduction:
            dtype, total = operand.dtype, f"total{number}"
            starts.append(f"{TYPES[dtype]} {total} = {reduction_start(store.reduction, dtype)};")
            shuffles.append(f"const {TYPES[dtype]} other{number} = __shfl_xor_sync(~0u, {total}, gap);")
            shuffles.append(reduction_step(store.reduction, dtype, total, f"other{number}"))
            stores.append(f"*({operand.address(indices[:-1])}) = {total};")
    inside = [f"item < {rows}", *within(indices, outer)]
    along = f"for (int column = lane * {width}; column < {columns.code}; column += {lanes * width})"
    rounds = block(
        f"for (unsigned round = 0; round < {math.ceil(rows * lanes / THREADS)}; round++)",
        f"const unsigned item = (round * {THREADS} + thread) / {lanes}, lane = thread % {lanes};",
        f"if (item - thread % {WARP} / {lanes} >= {rows}) break;",
        *unravel("item", [length.maximum for length in outer]),
        *starts,
        when(
            inside, _unroll(instruction_count(loop) * width), block(along, *vector_code(part, indices, width))
        ),
        "#pragma unroll",
        block(f"for (int gap = 1; gap < {lanes}; gap *= 2)", *shuffles),
        when([*inside, "lane == 0"], *stores),
    )
    return Code(f"#pragma unroll 1\n{rounds}", min(rows * lanes, THREADS))
