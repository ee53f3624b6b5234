"""Runs a compiled program on the CPU, on as many threads as pay."""

import _thread
import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..executable import Executable, lay_out
from ..graph import Graph, Role
from ..kernels import Buffer, Gather
from .jit import compile_graph
from .target import CACHE_LINE
from .teamwork import COUNTER_SPACING
from .threads import core_count, thread_limit

_WORK_TO_START_THREADS = 30_000_000  # a thread takes about 0.1 ms to start


class CpuExecutable(Executable):
    def __init__(self, graph: Graph, max_steps: int = 1) -> None:
        self._program = program = compile_graph(graph, core_count())
        plan, source = program.plan, program.source
        working = [
            (buffer, buffer.nbytes * (max_steps if buffer.role else 1))
            for buffer in source.buffers
            if buffer.role in (None, Role.SCALAR) and buffer not in plan.results
        ]
        spans, end = lay_out(plan, working, CACHE_LINE)
        super().__init__(np, plan, spans, end + source.threads * source.scratch_bytes, max_steps)
        self._slots = {buffer: slot for slot, buffer in enumerate(source.buffers)}
        self._lookups = [[read.buffer for read in k.reads] for k in plan.kernels if isinstance(k, Gather)]
        self._scalars = [
            self._memory[spans[b]].view(b.dtype).reshape(-1, *b.shape) for b in plan.inputs[Role.SCALAR]
        ]
        base = self._memory.ctypes.data
        self._table = np.zeros(len(source.buffers), np.uint64)
        for buffer, span in spans.items():
            self._table[self._slots[buffer]] = base + span.start
        self._table_address, self._scratch_address = self._table.ctypes.data, base + end

    def _allocate(self, nbytes: int) -> NDArray[np.uint8]:
        memory = np.empty(nbytes + CACHE_LINE, np.uint8)
        start = -memory.ctypes.data % CACHE_LINE
        return memory[start : start + nbytes]

    def read(self, arrays: Sequence[Any]) -> tuple[list[float], bool]:
        numbers = [number for array in arrays for number in array.ravel().tolist()]
        return numbers, all(np.isfinite(floats).all() for floats in self._floats)

    def _attach(self, bound: dict[Buffer, NDArray[Any]]) -> None:
        for buffer, array in bound.items():
            self._table[self._slots[buffer]] = array.ctypes.data

    def _execute(self, arrays: dict[Buffer, NDArray[Any]], rows: int, scalars: Sequence[Any]) -> None:
        self._attach(arrays)
        if self._lookups:
            self._verify_indices(arrays | (self._bound or {}))
        steps = -(-rows // self._step_rows)
        for values, given in zip(self._scalars, scalars, strict=True):
            values[:steps] = given
        source = self._program.source
        worth_sharing = source.step_work * rows >= _WORK_TO_START_THREADS * self._step_rows
        threads = min(source.threads, thread_limit()) if source.threads > 1 and worth_sharing else 1
        if threads == 1:
            self._program.run(self._table_address, self._scratch_address, rows, 0, 0, 1)
        else:
            self._run_together(rows, threads)

    def _verify_indices(self, arrays: dict[Buffer, NDArray[Any]]) -> None:
        shortest: dict[Buffer, int] = {}
        for indices, table in self._lookups:
            if indices not in arrays or table not in arrays or table.role is not Role.FIXED:
                raise ValueError("take needs a fixed table, and indices that come from the caller")
            shortest[indices] = min(len(arrays[table]), shortest.get(indices, len(arrays[table])))
        for indices, length in shortest.items():
            if arrays[indices].min() < 0 or arrays[indices].max() >= length:
                raise IndexError(f"an index lies outside a table of {length} rows")

    def _run_together(self, rows: int, threads: int) -> None:
        """No thread outlives the call, so there is no pool to mend after a fork."""
        counters = np.zeros((threads + 1) * COUNTER_SPACING, np.int64)

        def work(thread: int) -> None:
            scratch = self._scratch_address + thread * self._program.source.scratch_bytes
            self._program.run(self._table_address, scratch, rows, counters.ctypes.data, thread, threads)

        def assist(thread: int, is_busy: _thread.LockType) -> None:
            try:
                work(thread)
            finally:
                is_busy.release()

        locks = []
        try:
            with contextlib.suppress(RuntimeError):  # the system is out of threads: fewer can do the work
                for thread in range(1, threads):
                    lock = _thread.allocate_lock()
                    lock.acquire()
                    _thread.start_new_thread(assist, (thread, lock))  # Thread.start would wait for it
                    locks.append(lock)
        finally:
            work(0)  # also after Ctrl-C, so that nothing still writes to memory when the caller goes on
        for lock in locks:
            lock.acquire()
