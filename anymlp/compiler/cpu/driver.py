"""Generates the function that takes a thread through its share of one stage, and lays out its memory."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from ..executable import aligned
from ..graph import Dim, DynamicDim, Role, capacity
from ..kernels import Buffer, Gather, Kernel, Loop, Plan, work
from ..stages import Chain, Stage, by_rows
from .bundles import keeps_to_slice, make_phases
from .gathers import emit_gather
from .ir import KINDS, Function, Module, Pointer, Value
from .loops import emit_loop
from .products import emit_product
from .target import CACHE_LINE, Target
from .teamwork import HEADER_WORDS, emit_entry

_BLOCK_ROWS = 528  # a multiple of most tile heights, and enough rows to repay the packing of a product
_WORK_PER_THREAD = 2_000_000  # in a step; below it, waiting for one another costs more than it saves
_WORK_TO_SHARE = 20_000  # a smaller chain goes to one thread whole
_ITEMS_IN_A_FUNCTION = 48  # chains or kernels


class Source(NamedTuple):
    """LLVM IR for `run`, and what that function expects."""

    text: str
    buffers: list[Buffer]  # the table of addresses, in order
    scratch_bytes: int  # for each thread
    threads: int  # the most that pay
    step_work: int


def generate(plan: Plan, target: Target, threads: int) -> Source:
    step_work = sum(map(work, plan.kernels))
    threads = max(1, min(threads, step_work // _WORK_PER_THREAD))
    driver = _Driver(plan, target, threads)
    stages = []
    for phase in driver.phases:
        if phase.slices:
            stages.append(driver.define_bundle(phase.stages, phase.slices))
        else:
            stages += map(driver.define_stage, phase.stages)
    emit_entry(driver.module, target, stages, plan.step_rows)
    return Source(driver.module.text(), list(driver.slots), driver.scratch_bytes, threads, step_work)


class _Driver:
    def __init__(self, plan: Plan, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads
        self.module = Module()
        self.phases = make_phases(plan, threads, _WORK_PER_THREAD)
        self.flowing = set(plan.flowing)
        roles = (Role.FIXED, Role.CARRIED, Role.SCALAR)
        external = [*plan.flowing, *(buffer for role in roles for buffer in plan.inputs[role])]
        self.slots = {buffer: slot for slot, buffer in enumerate(external)}
        self.scratch_bytes = 0
        self._small_chains = 0
        chains = [[chain for stage in phase.stages for chain in stage] for phase in self.phases]
        self._private = self._used_by_one(chain for group in chains for chain in group)
        self._in_one_phase = self._used_by_one([k for chain in group for k in chain] for group in chains)

    def _used_by_one(self, groups: Iterable[list[Kernel]]) -> set[Buffer]:
        users = Counter(buffer for kernels in groups for buffer in _buffers(kernels))
        return {b for b, n in users.items() if n == 1 and b not in self.slots and not b.data}

    def _open_function(self, indices: int) -> list[Value]:
        """Start `f(table, scratch, step, rows, ...)` with so many more indices, and return those."""
        self.code = code = Function(self.module)
        self.table, self.scratch = code.pointer_parameter("i64"), code.pointer_parameter("i8")
        self.step, self.first_row, self.rows, *others = (code.index_parameter() for _ in range(3 + indices))
        return others

    def _begin(self) -> tuple[Function, Value, Value]:
        """Start `f(table, scratch, step, rows, part, parts)`."""
        part, parts = self._open_function(2)
        self._of_slice: dict[Buffer, int] = {}  # the places in scratch that each slice uses in turn
        self._reserved = 0
        return self.code, part, parts

    def _emit_each(self, items: Sequence[Any], emit: Callable[..., None], *indices: Value) -> None:
        """`emit(item, *indices)` for each item, in several functions if there are many.

        The time that LLVM takes over a function grows faster than the function's length.
        """
        if len(items) <= _ITEMS_IN_A_FUNCTION:
            for item in items:
                emit(item, *indices)
            return
        caller, shared = self.code, (self.table, self.scratch, self.step, self.first_row, self.rows)
        for start in range(0, len(items), _ITEMS_IN_A_FUNCTION):
            own = self._open_function(len(indices))
            self._emit_each(items[start : start + _ITEMS_IN_A_FUNCTION], emit, *own)
            caller.invoke(self.module.define(self.code, "piece"), *shared, *indices)
        self.code, (self.table, self.scratch, self.step, self.first_row, self.rows) = caller, shared

    def define_bundle(self, stages: list[Stage], slices: int) -> str:
        code, part, parts = self._begin()
        chains = [chain for stage in stages for chain in stage]
        for write in (write for chain in chains for kernel in chain for write in kernel.writes):
            is_passed_on = write.buffer in self._in_one_phase and write.buffer not in self._private
            if is_passed_on and keeps_to_slice(write, slices):
                self._of_slice[write.buffer] = self._reserved
                self._reserved += aligned(write.buffer.nbytes // slices, CACHE_LINE)
        with code.loop(part * slices // parts, (part + 1) * slices // parts) as one_slice:
            self._emit_each(chains, self._emit_whole, one_slice)
        return self.module.define(code, "stage")

    def define_stage(self, stage: Stage) -> str:
        code, part, parts = self._begin()
        self._emit_each(stage, self._emit_part, part, parts)
        return self.module.define(code, "stage")

    def _emit_whole(self, chain: Chain, one_slice: Value | None = None) -> None:
        rows = chain[0].shape[-2]
        self._emit_chain(chain, 0, self._length(rows), capacity(rows), one_slice)

    def _emit_part(self, chain: Chain, part: Value, parts: Value) -> None:
        code, rows = self.code, chain[0].shape[-2]
        if capacity(rows) == 1 or self.threads == 1 or sum(map(work, chain)) < _WORK_TO_SHARE:
            self._small_chains += 1
            with code.when((code.index(self._small_chains) % parts).equals(part)):
                self._emit_whole(chain)
        else:
            start, stop = (self._length(rows) * p // parts for p in (part, part + 1))
            with code.when(start < stop):
                self._emit_chain(chain, start, stop, math.ceil(capacity(rows) / self.threads))

    def _length(self, dim: Dim) -> Value | int:
        return self.rows if isinstance(dim, DynamicDim) else dim

    def _emit_chain(
        self, chain: Chain, start: Value | int, stop: Value | int, share: int, one_slice: Value | None = None
    ) -> None:
        """Run the chain on blocks of rows. Values that no other chain needs stay in the thread's scratch."""
        code = self.code
        block = math.ceil(share / math.ceil(share / _BLOCK_ROWS))
        local: dict[Buffer, int] = {}
        used = self._reserved
        for kernel in chain:
            for access in kernel.writes:
                if access.buffer in self._private:
                    local[access.buffer] = used
                    width = access.strides[-2] or capacity(kernel.shape[-1])
                    used += aligned(access.buffer.itemsize * block * width, CACHE_LINE)
        self.scratch_bytes = max(self.scratch_bytes, used)

        def emit_kernel(kernel: Kernel, first: Value, rows: Value, *outer: Value) -> None:
            pointers = []
            for access, follows_rows in by_rows(kernel):
                kind = KINDS[access.buffer.dtype]
                if access.buffer in local:
                    pointers.append((self.scratch + local[access.buffer]).to(kind) + access.offset)
                    continue
                moves = list(zip([*outer, first][: len(outer) + follows_rows], access.strides, strict=False))
                if access.buffer in self._of_slice:
                    pointer, moves = self.scratch + self._of_slice[access.buffer], moves[1:]
                else:
                    pointer = self._address(access.buffer)
                pointer = pointer.to(kind) + access.offset
                for index, stride in moves:
                    pointer += index * stride if stride else 0
                pointers.append(pointer)
            self._call(kernel, pointers, rows, block, used)

        with ExitStack() as loops:
            passes = (loops.enter_context(code.loop(0, self._length(dim))) for dim in chain[0].shape[:-2])
            outer = list(passes) if one_slice is None else [one_slice]
            first = loops.enter_context(code.loop(start, stop, block))
            self._emit_each(chain, emit_kernel, first, (stop - first).at_most(block), *outer)

    def _address(self, buffer: Buffer) -> Pointer:
        slot = self.slots.setdefault(buffer, len(self.slots))
        pointer = (self.table + (HEADER_WORDS + slot)).load_pointer("i8")
        if buffer in self.flowing:  # for a caller's array, the table has the address of its data pointer
            return pointer.load_pointer("i8") + self.first_row * (buffer.nbytes // capacity(buffer.shape[0]))
        if buffer.role is Role.FIXED:
            return pointer.load_pointer("i8")
        return pointer + self.step * buffer.nbytes if buffer.role is Role.SCALAR else pointer

    def _call(
        self, kernel: Kernel, pointers: list[Pointer], rows: Value, block: int, scratch_used: int
    ) -> None:
        if isinstance(kernel, Loop):
            self.code.invoke(
                emit_loop(self.module, kernel, self.target), *pointers, rows, capacity(kernel.shape[-1])
            )
        elif isinstance(kernel, Gather):
            self.code.invoke(emit_gather(self.module, kernel), *pointers, rows)
        else:
            product = emit_product(self.module, kernel, self.target, block)
            self.scratch_bytes = max(
                self.scratch_bytes, scratch_used + aligned(product.scratch_bytes, CACHE_LINE)
            )
            self.code.invoke(
                product.name, *pointers, rows, self._length(kernel.depth), self.scratch + scratch_used
            )


def _buffers(chain: Chain) -> set[Buffer]:
    return {access.buffer for kernel in chain for access in (*kernel.reads, *kernel.writes)}
