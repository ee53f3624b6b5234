"""Runs a compiled graph on the CPU, on as many threads as speed it up."""

import collections
import ctypes
import functools
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cores import core_count
from ...threads import thread_limit
from ..executable import Executable, lay_out
from ..graph import Graph, NotCompilable, Role
from ..kernels import Gather, Plan
from .entries import (
    COUNTER_SPACING,
    COUNTERS,
    EARLIER_STEPS,
    HEADER_WORDS,
    LEDGER,
    OWN_MEMORY,
    PASS_ROWS,
    PASSES,
    THREAD_MEMORY,
)
from .jit import compile_graph
from .pool import run_on_threads
from .sparse import find_sparse_tables
from .target import CACHE_LINE

_LONE_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
# In NumPy's C ABI the data pointer follows the object's header. `array.ctypes.data` takes a microsecond.
_DATA_FIELD = object.__basicsize__
# The threads' memory of the last shared run. It grows with the cores, so all executables share one block.
_spare_memory: collections.deque[NDArray[np.uint8]] = collections.deque(maxlen=1)


class _Lookup(NamedTuple):
    """An array of indices, and the tables whose rows it picks."""

    position: int  # among the fixed inputs and then the streams
    unsigned: np.dtype[Any]
    first_negative: int  # the most negative index, read as unsigned
    tables: list[int]  # positions among the fixed inputs


def _find_lookups(plan: Plan) -> list[_Lookup]:
    """List the arrays of indices that each run must check against their tables."""
    given = [*plan.inputs[Role.FIXED], *plan.inputs[Role.STREAM]]
    lookups: dict[int, _Lookup] = {}
    for indices, table in ((r.buffer for r in k.reads) for k in plan.kernels if isinstance(k, Gather)):
        if indices not in given or table.role is not Role.FIXED:
            raise ValueError("take needs a fixed table, and indices that come from the caller")
        position, size = given.index(indices), indices.itemsize
        lookup = lookups.setdefault(position, _Lookup(position, np.dtype(f"u{size}"), 1 << 8 * size - 1, []))
        lookup.tables.append(given.index(table))
    return list(lookups.values())


def _address(array: NDArray[Any]) -> int:
    """Return the address of an array's first element."""
    return ctypes.c_size_t.from_address(id(array) + _DATA_FIELD).value


class CpuExecutable(Executable):
    """A graph compiled for this processor. It takes NumPy arrays."""

    def __init__(self, graph: Graph, max_steps: int = 1) -> None:
        if _address(probe := np.empty(1)) != probe.ctypes.data:
            raise NotCompilable("this NumPy keeps an array's data pointer in an unknown place")
        self._program = plan, code, native = compile_graph(graph, core_count())
        own = [(buffer, buffer.nbytes) for buffer in code.buffers if buffer.data]
        own += [(buffer, buffer.nbytes * max_steps) for buffer in plan.inputs[Role.SCALAR]]
        spans, end = lay_out(plan, own, CACHE_LINE)
        super().__init__(np, plan, spans, end, max_steps)
        self._scalars = [
            self._memory[spans[b]].view(b.dtype).reshape(-1, *b.shape) for b in plan.inputs[Role.SCALAR]
        ]
        # Python's own numbers are far quicker to write through a memoryview.
        self._number_views = [values.data for values in self._scalars]
        self._number_types = [type(values.item(0)) if values.ndim == 1 else None for values in self._scalars]
        places = self._places
        self.layout = lambda memory: [
            np.ndarray(shape, dtype, memory, start) for shape, dtype, start in places
        ]
        self._lookups, self._sparse_tables = _find_lookups(plan), find_sparse_tables(plan)
        base = _address(self._memory)
        addresses = [base + spans[buffer].start if buffer in spans else 0 for buffer in code.buffers]
        table = np.array([*[0] * HEADER_WORDS, *addresses], np.uint64)
        self._table, self._first_fixed_slot = table.data, HEADER_WORDS + len(plan.flowing)
        self._table_address, self._sharing = _address(table), code.sharing
        self._entries = native.addresses
        self._run_alone = functools.partial(
            _LONE_ENTRY(self._entries["run_alone"]), ctypes.byref(ctypes.c_char.from_buffer(table.data))
        )
        self._rows_to_share = code.sharing.min_rows()
        self._choose = functools.lru_cache(8)(code.sharing.choose)
        self._own_memory = self._allocate(code.sharing.memory_bytes("run_alone", 1))
        self._table[OWN_MEMORY] = _address(self._own_memory)
        self._ledger = code.sharing.ledger.new()
        self._table[LEDGER] = _address(self._ledger)

    @property
    def nbytes(self) -> int:
        return super().nbytes + self._own_memory.nbytes

    def _borrow(self, nbytes: int) -> NDArray[np.uint8]:
        """Take the spare memory, or new memory if that is too small or another run has it."""
        try:
            memory = _spare_memory.pop()
        except IndexError:
            return self._allocate(nbytes)
        return memory if len(memory) >= nbytes else self._allocate(nbytes)

    def _allocate(self, nbytes: int) -> NDArray[np.uint8]:
        memory = np.empty(nbytes + CACHE_LINE, np.uint8)
        start = -_address(memory) % CACHE_LINE
        return memory[start : start + nbytes]

    def copy_carried(self) -> NDArray[np.uint8]:
        memory = self._allocate(len(self._carried_memory))
        memory[:] = self._carried_memory
        return memory

    def read(self, arrays: Sequence[Any]) -> tuple[list[float], bool]:
        numbers = [number for array in arrays for number in array.ravel().tolist()]
        for floats in self._floats:  # argmin and argmax stop at a NaN, and are far quicker than isfinite
            if not -math.inf < floats.item(floats.argmin()) <= floats.item(floats.argmax()) < math.inf:
                return numbers, False
        return numbers, True

    def _attach(self, fixed: Sequence[NDArray[Any]]) -> None:
        for tables in self._sparse_tables:
            tables.verify(fixed, self._bound)
        table, slot = self._table, self._first_fixed_slot
        for array in fixed:
            table[slot] = id(array) + _DATA_FIELD
            slot += 1

    def _execute(
        self, flowing: list[NDArray[Any]], scalars: Sequence[Any], pass_rows: int, passes: int
    ) -> None:
        if self._lookups:
            self._verify_indices([*(self._bound or ()), *flowing])
        if self._scalars or scalars:
            self._write_scalars(scalars, -(-pass_rows // self._step_rows) * passes)
        table, slot = self._table, HEADER_WORDS
        table[PASS_ROWS], table[PASSES] = pass_rows, passes
        for array in flowing:
            table[slot] = id(array) + _DATA_FIELD
            slot += 1
        # The thread limit is read only where it can matter: that can take a third of a short run's time.
        if pass_rows * passes < self._rows_to_share or self._choose(pass_rows, passes, sys.maxsize)[1] == 1:
            self._run_alone()
        else:
            self._run_on_threads(pass_rows, passes)

    def _write_scalars(self, scalars: Sequence[Any], steps: int) -> None:
        if steps == 1 and [*map(type, scalars)] == self._number_types:
            for position, view in enumerate(self._number_views):
                view[0] = scalars[position]
            return
        for values, given in zip(self._scalars, scalars, strict=True):
            values[:steps] = given

    def _run_on_threads(self, pass_rows: int, passes: int) -> None:
        entry, threads = self._choose(pass_rows, passes, limit := thread_limit())
        if threads == 1:
            self._run_alone()
            return
        counter_bytes = 8 * COUNTER_SPACING * (max(threads, self._sharing.places(entry, threads)) + 2)
        memory = self._borrow(counter_bytes + self._sharing.memory_bytes(entry, threads))
        memory[:counter_bytes].fill(0)
        self._table[COUNTERS] = start = _address(memory)
        self._table[THREAD_MEMORY] = start + counter_bytes
        run_on_threads(self._entries[entry], self._table_address, threads, limit)
        self._table[EARLIER_STEPS] += -(-pass_rows // self._step_rows) * passes
        _spare_memory.append(memory)

    def _verify_indices(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Raise if an index lies outside its table. `arrays` are the fixed inputs and then the streams."""
        for position, unsigned, first_negative, tables in self._lookups:
            indices = arrays[position].view(unsigned)
            largest = indices.item(indices.argmax())  # read as unsigned, a negative index is huge too
            for table in tables:
                if largest >= len(arrays[table]) or largest >= first_negative:
                    raise IndexError(f"an index lies outside a table of {len(arrays[table])} rows")
