"""Turns a plan into a module of LLVM IR: a function for each stage, and the entry points that call them.

A stage's function takes one thread through its part of the stage. This file also gives each temporary buffer
its place: in a thread's scratch if one chain or slice uses it, and otherwise in the working memory.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, NamedTuple

from ..executable import aligned
from ..graph import Dim, DynamicDim, Role, capacity
from ..kernels import (
    Buffer,
    Gather,
    Kernel,
    Loop,
    Matmul,
    Plan,
    Scatter,
    SparseLoop,
    SparseMatmul,
    keeps_to_slice,
    work,
)
from .bfloat16 import mark_bfloat16
from .entries import (
    HEADER_WORDS,
    STEP_WORK_PER_THREAD,
    Frame,
    Sharing,
    StepCode,
    emit_run_alone,
    emit_share_stages,
    emit_share_steps,
    max_lead,
)
from .ir import KINDS, FunctionBuilder, Module, Pointer, Value
from .loops import emit_gather, emit_loop
from .matmul import emit_matmul
from .rewrites import (
    CELL_ROWS,
    AddPartials,
    GridMatmul,
    PartialMatmul,
    SymmetricMatmul,
    emit_add_partials,
    mark_grids,
    mark_symmetric,
    reading_work,
    split_sums,
)
from .scatter import emit_scatter, emit_sparse_loop
from .scratch import place_private_buffers
from .shares import EVERYTHING, Ledger, Share
from .sparse import emit_sparse_matmul
from .stages import Chain, ChainStage, Section, by_rows, make_sections, split_at_carry
from .target import CACHE_LINE, Target

_BLOCK_ROWS = 528  # a multiple of most tile heights, and enough rows to repay the packing of a matmul
_SPARSE_BLOCK = 2**17  # elements: each block of a transposed sparse product searches all the sparse rows
_WORK_TO_SHARE = 20_000  # a smaller chain goes to one thread whole
_SHORT_STEP_WORK = 2_000_000  # below it, LLVM also optimises the code between the kernels
_ITEMS_IN_A_FUNCTION = 48  # chains or kernels
_MIN_STEP_THREADS = 4  # if fewer threads could take whole steps at once, the steps count as dependent


class GeneratedCode(NamedTuple):
    """A module of LLVM IR, and what its entry points expect."""

    text: str
    buffers: list[Buffer]  # those whose addresses are in the table, in order
    sharing: Sharing


def generate(plan: Plan, target: Target, cores: int) -> GeneratedCode:
    """Generate code that is tuned for `cores` cores, and correct on any number of threads."""
    kernels = mark_symmetric(split_sums(mark_bfloat16(plan.kernels, target)))
    step_work = sum(map(work, plan.kernels)) + sum(map(reading_work, kernels))
    independent, ordered = split_at_carry(kernels)
    step_threads = step_work // max(1, sum(map(work, ordered)))
    if step_threads < _MIN_STEP_THREADS or cores == 1:
        independent, ordered, step_threads = [], kernels, 1
    blocks = math.ceil(plan.step_rows / block) if (block := _fixed_block(kernels)) else cores
    parts = max(1, min(cores, blocks, step_work // STEP_WORK_PER_THREAD))
    usual_parts = min(parts, 2) if independent else parts  # long runs then give each thread whole steps
    independent, ordered = (mark_grids(each, usual_parts) for each in (independent, ordered))
    early, late = (
        make_sections(each, plan.members, parts, STEP_WORK_PER_THREAD) for each in (independent, ordered)
    )
    generator = _StageWriter(plan, [*early, *late], target, usual_parts)
    first, last = ([name for section in each for name in generator.define(section)] for each in (early, late))
    sizes = aligned(generator.working_bytes, 2 * CACHE_LINE), aligned(generator.scratch_bytes, 2 * CACHE_LINE)
    step = StepCode([*first, *last], len(first), plan.step_rows, step_work, *sizes, generator.optimised)
    ledger, lead = Ledger(len(step.stages), parts), max_lead(step, min(cores, step_threads))
    emit_run_alone(generator.module, target, step)
    if parts > 1:
        emit_share_stages(generator.module, target, step, ledger)
    if step_threads > 1:
        emit_share_steps(generator.module, target, step, lead)
    row_work = sum(work(kernel) for kernel in plan.kernels if _shrinks_with_rows(kernel))
    sharing = Sharing(plan.step_rows, row_work, step_work - row_work, ledger, step_threads, lead, *sizes)
    return GeneratedCode(generator.module.text(), list(generator.slots), sharing)


def _shrinks_with_rows(kernel: Kernel) -> bool:
    return any(isinstance(dim, DynamicDim) for dim in (*kernel.shape, getattr(kernel, "depth", 0)))


class _StageWriter:
    """Writes the functions of the stages. Blocks and tiles are sized for stages cut into `parts` parts."""

    def __init__(self, plan: Plan, sections: list[Section], target: Target, parts: int) -> None:
        self.target, self.parts = target, parts
        self.module, self.optimised = Module(), sum(map(work, plan.kernels)) < _SHORT_STEP_WORK
        self.flowing = set(plan.flowing)
        roles = (Role.FIXED, Role.CARRIED, Role.SCALAR, Role.SUMS)
        external = [*plan.flowing, *(buffer for role in roles for buffer in plan.inputs[role])]
        self.slots = {buffer: slot for slot, buffer in enumerate(external)}
        self.working_bytes = self.scratch_bytes = 0
        self._working: dict[Buffer, int] = {}
        self._small_chains = 0
        chains = [[chain for stage in section.stages for chain in stage] for section in sections]
        in_one_chain = self._used_by_one(chain for group in chains for chain in group)
        self._private = {buffer for buffer in in_one_chain if not buffer.is_joined}
        self._in_one_section = self._used_by_one([k for chain in group for k in chain] for group in chains)

    def _used_by_one(self, groups: Iterable[list[Kernel]]) -> set[Buffer]:
        """Return the temporary buffers that only one of these groups of kernels uses."""
        users = Counter(buffer for kernels in groups for buffer in _buffers(kernels))
        return {b for b, n in users.items() if n == 1 and b not in self.slots and not b.data}

    def _open_function(self, indices: int) -> list[Value]:
        """Start a function that takes a `Frame` and then `indices` integers, and return those integers."""
        self.code = code = FunctionBuilder(self.module, optimised=self.optimised)
        table, working, scratch = (code.pointer_parameter(kind) for kind in ("i64", "i8", "i8"))
        step, first_row, rows, *others = (code.index_parameter() for _ in range(3 + indices))
        self.frame = Frame(table, working, scratch, step, first_row, rows)
        return others

    def _open_stage(self) -> tuple[FunctionBuilder, Share]:
        """Start the function of a stage, `f(*frame, *share)`."""
        share = Share(*self._open_function(len(Share._fields)))
        self._of_slice: dict[Buffer, int] = {}  # offsets in scratch, which one slice after another reuses
        self._reserved = 0
        return self.code, share

    def _emit_each(self, items: Sequence[Any], emit: Callable[..., None], *indices: Value) -> None:
        """Call `emit(item, *indices)` for each item, in several functions if there are many.

        The time that LLVM takes over a function grows faster than the function's length.
        """
        if len(items) <= _ITEMS_IN_A_FUNCTION:
            for item in items:
                emit(item, *indices)
            return
        caller, frame = self.code, self.frame
        for start in range(0, len(items), _ITEMS_IN_A_FUNCTION):
            own = self._open_function(len(indices))
            self._emit_each(items[start : start + _ITEMS_IN_A_FUNCTION], emit, *own)
            caller.invoke(self.module.define(self.code, "piece"), *frame, *indices)
        self.code, self.frame = caller, frame

    def define(self, section: Section) -> list[str]:
        """Define the functions of a section, each of which a barrier must follow, and return their names."""
        if section.slices:
            return [self._define_sliced(section.stages, section.slices)]
        return [*map(self._define_stage, section.stages)]

    def _define_sliced(self, stages: list[ChainStage], slices: int) -> str:
        code, share = self._open_stage()
        chains = [chain for stage in stages for chain in stage]
        for write in (write for chain in chains for kernel in chain for write in kernel.writes):
            is_passed_on = write.buffer in self._in_one_section and write.buffer not in self._private
            if is_passed_on and keeps_to_slice(write, slices) and write.buffer not in self._of_slice:
                self._of_slice[write.buffer] = self._reserved
                self._reserved += aligned(write.buffer.nbytes // slices, CACHE_LINE)
        start, stop = share.of(slices)
        with code.when(start < stop), code.loop(start, stop) as one_slice:
            self._emit_each(chains, self._emit_all_rows, one_slice)
        return self.module.define(code, "stage")

    def _define_stage(self, stage: ChainStage) -> str:
        code, share = self._open_stage()
        self._emit_each(stage, self._emit_part, *share)
        return self.module.define(code, "stage")

    def _emit_all_rows(self, chain: Chain, one_slice: Value | None = None) -> None:
        rows = chain[0].shape[-2]
        self._emit_chain(chain, 0, self._length(rows), capacity(rows), one_slice)

    def _emit_part(self, chain: Chain, *edges: Value) -> None:
        """Emit one thread's share of a chain: cells of a grid, some columns, some rows, or all of it."""
        code, rows, groups = self.code, chain[0].shape[-2], getattr(chain[0], "groups", None)
        share, is_small = Share(*edges), self.parts == 1 or sum(map(work, chain)) < _WORK_TO_SHARE
        if isinstance(chain[0], GridMatmul):
            self._emit_cells(chain[0], share)
        elif is_small or (groups or capacity(rows)) == 1:
            self._small_chains += 1
            with code.when(share.has_item(self._small_chains)):
                self._emit_all_rows(chain)
        elif groups:
            self._emit_chain(chain, 0, self._length(rows), capacity(rows), columns=share)
        else:
            start, stop = share.of(self._length(rows), _fixed_block(chain) or 1)
            with code.when(start < stop):
                # Blocks stay large on many cores, since a run may be limited to a few threads.
                usual_rows = max(capacity(rows) / self.parts, min(capacity(rows) / 2, CELL_ROWS))
                self._emit_chain(chain, start, stop, math.ceil(usual_rows))

    def _emit_cells(self, matmul: GridMatmul, share: Share) -> None:
        """Lay the bands of rows end to end, and emit the columns that the share covers in each."""
        code, rows = self.code, capacity(matmul.shape[0])
        length = code.index(self._length(matmul.shape[0]))
        bands = (length // CELL_ROWS).at_least(1)
        with code.loop(
            share.start * bands // share.total, (share.stop * bands - 1) // share.total + 1
        ) as band:
            edges = (
                (edge * bands - band * share.total).at_least(0).at_most(share.total) for edge in share[:2]
            )
            start, stop = length * band // bands, length * (band + 1) // bands
            usual_rows = math.ceil(rows / max(1, rows // CELL_ROWS))
            self._emit_chain([matmul], start, stop, usual_rows, columns=(*edges, share.total))

    def _length(self, dim: Dim) -> Value | int:
        return self.frame.rows if isinstance(dim, DynamicDim) else dim

    def _emit_chain(
        self,
        chain: Chain,
        start: Value | int,
        stop: Value | int,
        usual_rows: int,
        one_slice: Value | None = None,
        columns: tuple[Value, ...] = (),
    ) -> None:
        """Run the chain on blocks of rows. Values that no other chain needs stay in the thread's scratch."""
        code = self.code
        block = _fixed_block(chain) or math.ceil(usual_rows / math.ceil(usual_rows / _max_block(chain)))
        aliases, offsets, nbytes = place_private_buffers(chain, self._private, block)
        used = self._reserved + nbytes
        self.scratch_bytes = max(self.scratch_bytes, used)

        def emit_kernel(kernel: Kernel, first: Value, rows: Value, *outer: Value) -> None:
            pointers = []
            for access, follows_rows in by_rows(kernel):
                kind, buffer = KINDS[access.buffer.dtype], aliases.get(access.buffer, access.buffer)
                moves = list(zip([*outer, first][: len(outer) + follows_rows], access.strides, strict=False))
                if buffer in offsets:
                    pointer, moves = self.frame.scratch + (self._reserved + offsets[buffer]), []
                elif buffer in self._of_slice:
                    pointer, moves = self.frame.scratch + self._of_slice[buffer], moves[1:]
                else:
                    pointer = self._address(buffer)
                pointer = pointer.to(kind) + access.offset
                for index, stride in moves:
                    pointer += index * stride if stride else 0
                pointers.append(pointer)
            self._call(kernel, pointers, first, rows, block, used, columns)

        with ExitStack() as loops:
            passes = (loops.enter_context(code.loop(0, self._length(dim))) for dim in chain[0].shape[:-2])
            outer = list(passes) if one_slice is None else [one_slice]
            first = loops.enter_context(code.loop(start, stop, block))
            self._emit_each(chain, emit_kernel, first, (stop - first).at_most(block), *outer)

    def _address(self, buffer: Buffer) -> Pointer:
        """Emit the address of a buffer in this step. A temporary gets its place on first use."""
        if buffer not in self.slots and not buffer.data:
            if buffer not in self._working:
                self._working[buffer] = self.working_bytes
                self.working_bytes += aligned(buffer.nbytes, CACHE_LINE)
            return self.frame.working + self._working[buffer]
        slot = self.slots.setdefault(buffer, len(self.slots))
        pointer = (self.frame.table + (HEADER_WORDS + slot)).load_pointer("i8")
        if buffer in self.flowing:  # for a caller's array, the table has the address of its data pointer
            return pointer.load_pointer("i8") + self.frame.first_row * (
                buffer.nbytes // capacity(buffer.shape[0])
            )
        if buffer.role is Role.FIXED:
            return pointer.load_pointer("i8")
        return pointer + self.frame.step * buffer.nbytes if buffer.role is Role.SCALAR else pointer

    def _call(
        self,
        kernel: Kernel,
        pointers: list[Pointer],
        first: Value,
        rows: Value,
        block: int,
        scratch_used: int,
        columns: tuple[Value, ...],
    ) -> None:
        """Call a kernel on a block: `rows` rows, at most `block`, from row `first` on."""
        if isinstance(kernel, AddPartials):
            blocks = (self.frame.rows + (kernel.block_rows - 1)) // kernel.block_rows
            sizes = rows * capacity(kernel.shape[-1]), capacity(kernel.reads[0].buffer.shape[1]), blocks
            self.code.invoke(emit_add_partials(self.module, kernel, self.target), *pointers, *sizes)
        elif isinstance(kernel, Loop):
            self.code.invoke(
                emit_loop(self.module, kernel, self.target), *pointers, rows, capacity(kernel.shape[-1])
            )
        elif isinstance(kernel, Scatter | SparseLoop):
            name, needed = (
                (emit_scatter(self.module, kernel), 0)
                if isinstance(kernel, Scatter)
                else emit_sparse_loop(self.module, kernel, self.target)
            )
            self.scratch_bytes = max(self.scratch_bytes, scratch_used + needed)
            self.code.invoke(
                name, *pointers, rows, *(columns or EVERYTHING), self.frame.scratch + scratch_used
            )
        elif isinstance(kernel, Gather):
            self.code.invoke(emit_gather(self.module, kernel), *pointers, rows)
        elif isinstance(kernel, SparseMatmul):
            name = emit_sparse_matmul(self.module, kernel, self.target)
            self.code.invoke(name, *pointers, first, rows, self._length(kernel.depth))
        elif isinstance(kernel, PartialMatmul):
            left, right, partials = pointers
            partial = partials + first // block * capacity(kernel.writes[0].buffer.shape[1])
            height, whole = capacity(kernel.depth), replace(kernel.whole, depth=DynamicDim(block))
            self._call_matmul(whole, height, scratch_used, [left, right, partial, height, rows])
        else:
            assert isinstance(kernel, Matmul)
            last = (first,) if isinstance(kernel, SymmetricMatmul) else columns
            self._call_matmul(
                kernel, block, scratch_used, [*pointers, rows, self._length(kernel.depth)], *last
            )

    def _call_matmul(
        self, kernel: Matmul, max_rows: int, used: int, arguments: list[Any], *last: Value
    ) -> None:
        matmul = emit_matmul(self.module, kernel, self.target, max_rows)
        self.scratch_bytes = max(self.scratch_bytes, used + aligned(matmul.scratch_bytes, CACHE_LINE))
        self.code.invoke(matmul.name, *arguments, self.frame.scratch + used, *last)


def _fixed_block(chain: Chain) -> int | None:
    """Return the rows in each block of a chain, if it has a split-K matmul, which fixes them."""
    return next((kernel.block_rows for kernel in chain if isinstance(kernel, PartialMatmul)), None)


def _max_block(chain: Chain) -> int:
    widths = (capacity(k.shape[-1]) for k in chain if isinstance(k, SparseMatmul) and k.is_transposed)
    return max([_BLOCK_ROWS, *(_SPARSE_BLOCK // width for width in widths)])


def _buffers(chain: Chain) -> set[Buffer]:
    return {access.buffer for kernel in chain for access in (*kernel.reads, *kernel.writes)}
