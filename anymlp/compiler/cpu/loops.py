"""Generates vector code for the kernels that are no matmuls: fused loops and gathers."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..graph import Role, capacity
from ..kernels import Access, Buffer, Gather, Instruction, Loop, entry_count
from . import elementary
from .ir import FLOATS, KINDS, SIZES, FunctionBuilder, Module, Pointer, Value, concatenate
from .target import CACHE_LINE, Target

_SMALLEST_NORMAL = {"float": 2.0**-126, "double": 2.0**-1022}
_BYTES_AHEAD = 2048  # that a gather prefetches, since shuffled rows defeat the hardware's prefetcher


def _maximum(x: Value, y: Value) -> Value:
    return y.differs(y).select(y, x.at_least(y))  # the test folds away when y is a constant


def _minimum(x: Value, y: Value) -> Value:
    return y.differs(y).select(y, x.at_most(y))


def _shift_count(count: Value) -> Value:
    """Clamp the count of a shift, since LLVM leaves a shift past the width undefined."""
    last = 8 * SIZES[count.kind] - 1
    return (count < 0).select(last, count.at_most(last))


_OPERATIONS: dict[str, Callable[..., Value]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": abs,
    "maximum": _maximum,
    "minimum": _minimum,
    "where": Value.select,
    "equal": Value.equals,
    "not_equal": Value.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_left_shift": lambda x, n: _shift_count(n).equals(n).select(x << _shift_count(n), 0),
    "bitwise_right_shift": lambda x, n: x >> _shift_count(n),
    "sqrt": lambda x: x.intrinsic("sqrt"),
    "floor": lambda x: x.intrinsic("floor"),
    "ceil": lambda x: x.intrinsic("ceil"),
    "trunc": lambda x: x.intrinsic("trunc"),
    "round": lambda x: x.intrinsic("rint"),
    "copysign": lambda x, y: x.intrinsic("copysign", y),
    "flush": lambda x: (abs(x) < _SMALLEST_NORMAL[x.kind]).select(0, x),
    **{name: getattr(elementary, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sin", "cos")},
}
_REDUCTIONS: dict[str, tuple[Callable[[Value, Value], Value], float]] = {
    "sum": (operator.add, -0.0),
    "max": (_maximum, -math.inf),
}


def _convert(x: Value, kind: str) -> Value:
    if kind == x.kind:
        return x
    if kind == "i1":
        return x.differs(0)
    if x.kind == "i1":
        return x.select(x.code.constant(1, kind, x.lanes), 0)
    wider = SIZES[kind] > SIZES[x.kind]
    if x.kind in FLOATS:
        return x.cast(("fpext" if wider else "fptrunc") if kind in FLOATS else "fptosi", kind)
    return x.cast("sitofp" if kind in FLOATS else "sext" if wider else "trunc", kind)


def _look_up(first: Pointer, table: Buffer, indices: Value) -> Value:
    """Load a table's entries. Neighbouring lanes name one of its rows, so they share a load."""
    run = math.gcd(capacity(table.shape[-1]), indices.lanes)
    starts = indices.below(entry_count(table) - run + 1)
    picked = (starts.lane(lane).cast("zext", "i64") for lane in range(0, indices.lanes, run))
    return concatenate([(first + start).load(run) for start in picked])


class _Body:
    """Emits a loop's instructions on vectors. `known` has the values that an enclosing loop has emitted."""

    def __init__(self, code: FunctionBuilder, loop: Loop, lanes: int, reads: Sequence[Pointer]) -> None:
        self.code, self.loop, self.lanes, self.reads = code, loop, lanes, reads
        self.known: dict[int, Value] = {}

    def given(self, loads: dict[int, Value]) -> "_Body":
        """Return a copy that also has these loaded values, and has emitted all that they determine."""
        body = _Body(self.code, self.loop, self.lanes, self.reads)
        body.known |= self.known
        for position, instruction in enumerate(self.loop.body):
            if position in body.known:
                continue
            if instruction.op == "load":
                if instruction.detail in loads:
                    body.known[position] = loads[instruction.detail]
            elif all(arg in body.known for arg in instruction.args):
                body.known[position] = self._apply(instruction, [body.known[a] for a in instruction.args])
        return body

    def _apply(self, instruction: Instruction, args: Sequence[Value]) -> Value:
        op, _, dtype, detail = instruction
        if op == "constant":
            return self.code.constant(np.frombuffer(detail, dtype).item(), KINDS[dtype], self.lanes)
        if op == "lookup":
            return _look_up(self.reads[detail], self.loop.reads[detail].buffer, args[0])
        if op == "astype":
            return _convert(args[0], KINDS[dtype])
        return _OPERATIONS.get(op, functools.partial(elementary.c_library, op))(*args)


def _with_flushed_carry(loop: Loop) -> Loop:
    """Make a loop store 0 for subnormal carried numbers, which would otherwise stay subnormal and slow."""
    body, stores = list(loop.body), list(loop.stores)
    for i, (buffer, _, _) in enumerate(loop.writes):
        if buffer.role is Role.CARRIED and KINDS[buffer.dtype] in FLOATS:
            body.append(Instruction("flush", (stores[i].value,), buffer.dtype))
            stores[i] = stores[i]._replace(value=len(body) - 1)
    return replace(loop, body=tuple(body), stores=tuple(stores))


def emit_loop(module: Module, loop: Loop, target: Target) -> str:
    """Define `f(*reads, *writes, rows, columns)`, with each pointer at its first row."""
    if not target.is_x86:  # x86 runs in a mode that flushes every result
        loop = _with_flushed_carry(loop)
    code = FunctionBuilder(module)
    reads, writes = (
        [code.pointer_parameter(KINDS[access.buffer.dtype]) for access in accesses]
        for accesses in (loop.reads, loop.writes)
    )
    rows, runtime_columns = code.index_parameter(), code.index_parameter()
    columns = capacity(loop.shape[-1])
    lanes = target.vector_bytes // max(4, *(SIZES[KINDS[instruction.dtype]] for instruction in loop.body))
    flat = _is_flat(loop)
    short_rows = not flat and target.has_masks and _has_short_rows(loop, lanes)
    if not flat and not short_rows:
        lanes = min(lanes, 1 << (columns - 1).bit_length())
    scalars = {i: reads[i].load().splat(lanes) for i, access in enumerate(loop.reads) if _is_scalar(access)}
    body = _Body(code, loop, lanes, reads).given(scalars)
    if flat:
        _emit_flat(body, reads, writes, rows * runtime_columns)
    elif short_rows:
        _emit_short_rows(body, reads, writes, rows)
    else:
        with code.loop(0, rows) as row:
            at_row = [
                [
                    pointer + row * access.strides[-2]
                    for pointer, access in zip(pointers, accesses, strict=True)
                ]
                for pointers, accesses in ((reads, loop.reads), (writes, loop.writes))
            ]
            _emit_row(body, at_row[0], at_row[1], columns)
    return module.define(code, "loop")


def _is_scalar(access: Access) -> bool:
    return access.strides[-2:] == (0, 0)


def _is_flat(loop: Loop) -> bool:
    """Whether the loop can run over one long row, which fills the vectors even if there are few columns."""
    rows, columns = loop.shape[-2:]
    dense = (0 if rows == 1 else columns, 0 if columns == 1 else 1)
    return not any(store.reduction for store in loop.stores) and all(
        _is_scalar(access) or access.strides[-2:] == dense for access in (*loop.reads, *loop.writes)
    )


def _emit_flat(body: _Body, reads: list[Pointer], writes: list[Pointer], elements: Value) -> None:
    """Emit the code for rows that are treated as one long vector."""
    code, loop, lanes = body.code, body.loop, body.lanes

    def vector(start: Value, count: Value | None) -> None:
        varying = [i for i, access in enumerate(loop.reads) if not _is_scalar(access)]
        values = body.given({i: (reads[i] + start).load(lanes, count) for i in varying}).known
        for pointer, store in zip(writes, loop.stores, strict=True):
            (pointer + start).store(values[store.value], count)

    code.each_vector(elements, lanes, vector)


def _has_short_rows(loop: Loop, lanes: int) -> bool:
    """Whether a vector has room for several rows, and each read is dense, one column or one row."""
    rows, columns = map(capacity, loop.shape[-2:])
    layouts = [access.strides[-2:] for access in (*loop.reads, *loop.writes)]
    return rows > 1 < columns <= lanes // 2 and all(s in ((columns, 1), (1, 0)) or not s[0] for s in layouts)


def _emit_short_rows(body: _Body, reads: list[Pointer], writes: list[Pointer], rows: Value) -> None:
    """Put as many whole rows in each vector as fit, such as five rows of three logits."""
    code, loop, lanes, columns = body.code, body.loop, body.lanes, capacity(body.loop.shape[-1])
    group, strides = lanes // columns, [access.strides[-2:] for access in loop.reads]
    row_of, column_of = [lane // columns for lane in range(lanes)], [lane % columns for lane in range(lanes)]
    same_in_each_row = [(i, along) for i, (down, along) in enumerate(strides) if along and not down]
    body = body.given(
        {i: reads[i].gather(along, lanes, columns).shuffle(column_of) for i, along in same_in_each_row}
    )
    with code.loop(0, rows, group) as first:
        count = (rows - first).at_most(group)
        start, elements = first * columns, count * columns
        loads = {
            i: (reads[i] + start).load(lanes, elements)
            if along
            else (reads[i] + first).load(lanes, count).shuffle(row_of)
            for i, (down, along) in enumerate(strides)
            if down
        }
        values = body.given(loads).known
        for pointer, store in zip(writes, loop.stores, strict=True):
            value = values[store.value]
            if not store.reduction:
                (pointer + start).store(value, elements)
                continue
            combine, identity = _REDUCTIONS[store.reduction]
            for half in reversed([1 << bit for bit in range((columns - 1).bit_length())]):
                partners = [
                    i + half if column_of[i] + half < columns and row_of[i] < group else lanes
                    for i in range(lanes)
                ]
                value = combine(value, value.shuffle(partners, value.like(identity)))
            (pointer + first).store(
                value.shuffle([min(row, group - 1) * columns for row in range(lanes)]), count
            )


def _emit_row(body: _Body, reads: list[Pointer], writes: list[Pointer], columns: int) -> None:
    """Emit the code for one row, a vector of columns at a time."""
    code, loop, lanes = body.code, body.loop, body.lanes
    strides = [access.strides[-1] for access in loop.reads]
    constant_along_row = [i for i, access in enumerate(loop.reads) if access.strides[-2] and not strides[i]]
    body = body.given({i: reads[i].load().splat(lanes) for i in constant_along_row})
    reductions = [
        (pointer, store.value, *_REDUCTIONS[store.reduction])
        for pointer, store in zip(writes, loop.stores, strict=True)
        if store.reduction
    ]
    totals = [code.constant(identity, pointer.kind, lanes) for pointer, _, _, identity in reductions]

    def load(i: int, start: Any, count: int) -> Value:
        first: Pointer = reads[i] + start * strides[i]
        return first.load(lanes, count) if strides[i] == 1 else first.gather(strides[i], lanes, count)

    def vector(start: Value | int, count: int) -> None:
        values = body.given({i: load(i, start, count) for i, stride in enumerate(strides) if stride}).known
        for pointer, store in zip(writes, loop.stores, strict=True):
            if not store.reduction:
                (pointer + start).store(values[store.value], count)
        for i, (_, value, combine, identity) in enumerate(reductions):
            terms = code.first_lanes(count, lanes).select(values[value], identity)
            totals[i] = combine(terms, totals[i])

    full = columns - columns % lanes
    if full:
        with code.loop(0, full, lanes, totals) as start:
            vector(start, lanes)
    if full < columns:
        vector(full, columns - full)
    for total, (pointer, _, combine, _) in zip(totals, reductions, strict=True):
        while total.lanes > 1:
            half = total.lanes // 2
            total = combine(total.shuffle(range(half)), total.shuffle(range(half, 2 * half)))
        pointer.store(total)


def emit_gather(module: Module, gather: Gather) -> str:
    """Define `f(indices, table, out, rows)`, with `indices` and `out` at their first row."""
    code = FunctionBuilder(module)
    indices, table, out = (
        code.pointer_parameter(KINDS[access.buffer.dtype]) for access in (*gather.reads, *gather.writes)
    )
    rows = code.index_parameter()
    columns, line = capacity(gather.shape[-1]), CACHE_LINE // SIZES[table.kind]
    rows_ahead = 1 + _BYTES_AHEAD // (max(columns, 2 * line) * SIZES[table.kind])
    with code.loop(0, rows) as row:
        picked = [(indices + at).load() for at in (row, (row + rows_ahead).at_most(rows - 1))]
        source, upcoming = (
            table + (i if i.kind == "i64" else i.cast("sext", "i64")) * columns for i in picked
        )
        destination = out + row * columns
        full = columns - columns % line
        if full:
            with code.loop(0, full, line) as start:
                (upcoming + start).prefetch()
                (destination + start).store((source + start).load(line))
        (upcoming + (columns - 1)).prefetch()
        if full < columns:
            (destination + full).store((source + full).load(columns - full))
    return module.define(code, "gather")
