"""Runs a compiled program. Generated code checks nothing, so every array is verified here."""

import contextlib
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..graph import Free, Graph, Role, capacity
from ..kernels import Buffer, Gather
from .driver import aligned, step_rows
from .jit import compile_graph
from .target import CACHE_LINE
from .teamwork import COUNTER_SPACING
from .threads import core_count, thread_limit

_WORK_TO_START_THREADS = 30_000_000  # a thread takes about 0.1 ms to start


def _allocate(nbytes: int) -> NDArray[np.uint8]:
    memory = np.empty(nbytes + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + nbytes]


def _verify(array: Any, buffer: Buffer, rows: int | None = None) -> int:
    """The address of `array`, if it is laid out as `buffer` says. `rows` fixes a free first dimension."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"compiled code needs a NumPy array, not {type(array).__name__}")
    shape = buffer.shape
    if shape and isinstance(shape[0], Free) and array.ndim:
        shape = (len(array) if rows is None else rows, *shape[1:])
    if array.shape != shape or array.dtype != buffer.dtype:
        raise ValueError(f"compiled for {buffer.dtype} {shape}, but given {array.dtype} {array.shape}")
    if not (array.flags.c_contiguous and array.flags.aligned):
        raise ValueError("compiled code needs contiguous, aligned arrays")
    return array.ctypes.data


class Machine:
    """A program with memory of its own. It serves one caller at a time; machines share their code."""

    def __init__(self, graph: Graph, most_steps: int = 1) -> None:
        """`most_steps` bounds the steps of one run, if the graph has scalar inputs."""
        self._program = program = compile_graph(graph, core_count())
        plan, source = program.plan, program.source
        self._inputs, self._results = plan.inputs, plan.results
        self._step_rows = step_rows(plan)
        self._most_rows = most_steps * self._step_rows if plan.inputs[Role.SCALAR] else math.inf
        self._slots = {buffer: slot for slot, buffer in enumerate(source.buffers)}
        self._lookups = [[read.buffer for read in k.reads] for k in plan.kernels if isinstance(k, Gather)]
        self._bound: dict[Buffer, NDArray[Any]] | None = None if plan.inputs[Role.FIXED] else {}

        # Carried arrays come first and by dtype, so that one copy takes a snapshot and one pass checks it.
        carried = sorted(plan.inputs[Role.CARRIED], key=lambda buffer: buffer.dtype)
        working = [b for b in source.buffers if b.role in (None, Role.SCALAR) and b not in plan.results]
        self._spans: dict[Buffer, slice] = {}
        end = 0
        for buffer in (*carried, *working):
            size = buffer.nbytes * (most_steps if buffer.role is Role.SCALAR else 1)
            self._spans[buffer] = slice(end, end + size)
            end += aligned(size)
        self._memory = _allocate(end + source.threads * source.scratch_bytes)
        self._carried_bytes = self._spans[carried[-1]].stop if carried else 0
        self._memory[: self._carried_bytes] = 0
        self._floats = []
        for dtype in ("float32", "float64"):
            if spans := [self._spans[buffer] for buffer in carried if buffer.dtype == dtype]:
                self._floats.append(self._memory[spans[0].start : spans[-1].stop].view(dtype))
        self._carried = self._carried_views(self._memory)
        self._scalars = [self._memory[self._spans[b]].view(b.dtype) for b in plan.inputs[Role.SCALAR]]

        base = self._memory.ctypes.data
        self._table = np.zeros(len(source.buffers), np.uint64)
        for buffer, span in self._spans.items():
            self._table[self._slots[buffer]] = base + span.start
            if buffer.data:
                self._memory[span] = np.frombuffer(buffer.data, np.uint8)
        self._table_address, self._scratch_address = self._table.ctypes.data, base + end

    def _carried_views(self, memory: NDArray[np.uint8]) -> list[NDArray[Any]]:
        return [
            np.ndarray(buffer.shape, buffer.dtype, memory, self._spans[buffer].start)  # type: ignore[arg-type]
            for buffer in self._inputs[Role.CARRIED]
        ]

    def load(self, position: int, value: Any) -> None:
        """Set one carried array."""
        self._carried[position][...] = value

    def peek(self, position: int) -> NDArray[Any]:
        """One carried array. The next run changes it."""
        return self._carried[position]

    def snapshot(self) -> list[NDArray[Any]]:
        """Copies of all carried arrays."""
        memory = _allocate(self._carried_bytes)
        memory[:] = self._memory[: self._carried_bytes]
        return self._carried_views(memory)

    def is_finite(self) -> bool:
        return all(np.isfinite(floats).all() for floats in self._floats)

    def bind(self, arrays: Sequence[NDArray[Any]]) -> None:
        """Set the fixed inputs. They are read where they lie."""
        self._bound = None
        bound = dict(zip(self._inputs[Role.FIXED], arrays, strict=True))
        for buffer, array in bound.items():
            self._table[self._slots[buffer]] = _verify(array, buffer)
        self._bound = bound

    def run(self, streams: Sequence[NDArray[Any]], scalars: Sequence[Any] = ()) -> list[NDArray[Any]]:
        """Take as many steps as the streams have rows for, and return the rows that the steps put out.

        Each of `scalars` is one number for all steps, or a number for each.
        """
        rows = len(streams[0])
        if self._bound is None:
            raise ValueError("the fixed inputs are not bound")
        if not 0 < rows <= self._most_rows:
            raise ValueError(f"a run takes 1 to {self._most_rows} rows, not {rows}")
        for buffer, array in zip(self._inputs[Role.STREAM], streams, strict=True):
            self._table[self._slots[buffer]] = _verify(array, buffer, rows)
        if self._lookups:
            self._verify_indices(self._bound | dict(zip(self._inputs[Role.STREAM], streams, strict=True)))
        steps = -(-rows // self._step_rows)
        for values, given in zip(self._scalars, scalars, strict=True):
            values[:steps] = given
        results = []
        for buffer in self._results:
            results.append(np.empty((rows, *map(capacity, buffer.shape[1:])), buffer.dtype))
            self._table[self._slots[buffer]] = results[-1].ctypes.data
        source = self._program.source
        worth_sharing = source.step_work * rows >= _WORK_TO_START_THREADS * self._step_rows
        threads = min(source.threads, thread_limit()) if source.threads > 1 and worth_sharing else 1
        if threads == 1:
            self._program.run(self._table_address, self._scratch_address, rows, 0, 0, 1)
        else:
            self._run_together(rows, threads)
        return results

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

        helpers = []
        try:
            with contextlib.suppress(RuntimeError):  # the system is out of threads: fewer can do the work
                for thread in range(1, threads):
                    helper = threading.Thread(target=work, args=(thread,), name="anymlp")
                    helper.start()
                    helpers.append(helper)
        finally:
            work(0)  # also after Ctrl-C, so that nothing still writes to memory when the caller goes on
        for helper in helpers:
            helper.join()
