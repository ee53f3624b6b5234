"""Generates vector code that copies chosen rows of a table."""

from ..graph import capacity
from ..kernels import Gather
from .ir import KINDS, SIZES, FunctionBuilder, Module
from .target import CACHE_LINE

_BYTES_AHEAD = 2048  # shuffled rows defeat the hardware's prefetcher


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
