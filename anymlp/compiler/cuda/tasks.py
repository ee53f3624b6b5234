"""How a block runs a group of nests: the phases between its barriers, and what it keeps in shared memory."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import NamedTuple

import numpy as np

from ..c_expressions import instruction_count
from ..executable import aligned
from ..graph import Dim, DynamicDim, Role, capacity
from ..kernels import Access, Buffer, Gather, Loop, Matmul, indexed_buffers
from ..plan import copy_kernel, dense_strides
from .grouping import Use, dependencies
from .nests import Nest, as_nest, is_number
from .operands import THREADS, VECTOR_BYTES
from .tilings import MAX_SUM_REGISTERS

_MAX_EPILOGUE_INSTRUCTIONS = 1200  # it is unrolled, and must not crowd the instruction cache
_MIN_BYTES_TO_RELOAD = 4096


class Keep(Enum):
    """Which buffers a task must fit in shared memory."""

    WHAT_FITS = "nothing"
    ALL = "the intermediates, and every matrix that a matmul reads"
    ROWS = "the intermediates; a large matrix is loaded again for each matmul"


class Slot(NamedTuple):
    """The layout of a block's part of a buffer in shared memory."""

    strides: tuple[int, ...] | None  # one for each axis of the buffer; None keeps its dense layout
    nbytes: int
    member_axis: int | None = None  # the axes of which only the block's part is here
    tile_axis: int | None = None


@dataclass
class Task:
    """A group of nests, and the blocks that run it."""

    members: int
    extent: Dim  # the length of the tile axis
    tile: int
    max_blocks: int  # for each member; with more tiles than that, each block takes several
    phases: list[list[Nest]] = field(default_factory=list)  # the nests of a phase are independent
    before: list[Nest] = field(default_factory=list)  # copies into shared memory
    after: list[Nest] = field(default_factory=list)  # copies back
    slots: dict[Buffer, Slot] = field(default_factory=dict)
    offsets: dict[Buffer, int] = field(default_factory=dict)  # in shared memory

    @property
    def shared_bytes(self) -> int:
        return max((offset + self.slots[buffer].nbytes for buffer, offset in self.offsets.items()), default=0)

    @property
    def nests(self) -> list[Nest]:
        return [*self.before, *(nest for phase in self.phases for nest in phase), *self.after]

    @property
    def takes_several_tiles(self) -> bool:
        return self.max_blocks * self.tile < capacity(self.extent)

    def blocks(self, rows: int) -> int:
        """The blocks that a step of so many rows needs."""
        extent = rows if isinstance(self.extent, DynamicDim) else self.extent
        return self.members * min(self.max_blocks, math.ceil(extent / self.tile))

    def part(self, nest: Nest) -> list[int]:
        """The largest length of each of a nest's axes within one block."""
        cut = {nest.member_axis: 1, nest.tile_axis: self.tile}
        return [cut.get(axis, capacity(dim)) for axis, dim in enumerate(nest.dims)]


def make_task(
    group: Sequence[Nest],
    private: Collection[Buffer],
    tile: int,
    max_blocks: int,
    keep: Keep,
    shared_bytes: int,
) -> Task | None:
    """Plan how blocks run a group, or return None if what they must keep exceeds `shared_bytes`.

    `private` are the buffers that only one group uses.
    """
    members = next((nest.dims[nest.member_axis] for nest in group if nest.member_axis is not None), 1)
    extent = 1 if group[0].tile_axis is None else group[0].dims[group[0].tile_axis]
    task = Task(capacity(members), extent, min(tile, capacity(extent)), max_blocks)
    task.phases = _phases(_with_epilogues(task, group, private))
    temporaries = [buffer for buffer in _uses(task) if buffer in private]
    if keep is Keep.ROWS:
        temporaries += _reload_matrices(task)
    uses = _uses(task)
    slots = {buffer: _slot(task, uses[buffer]) for buffer in temporaries}
    is_packed = _pack(task, slots, shared_bytes, len(slots) if keep is Keep.WHAT_FITS else 0)
    return task if is_packed and _keep_inputs(task, keep, shared_bytes) else None


def _uses(task: Task) -> dict[Buffer, list[Use]]:
    uses = defaultdict(list)
    for whole in task.nests:
        for nest, access, _ in whole.uses():
            uses[access.buffer].append((nest, access))
    return uses


def _with_epilogues(task: Task, group: Sequence[Nest], private: Collection[Buffer]) -> list[Nest]:
    """Fuse each matmul with the loop that alone reads it, which becomes the matmul's epilogue."""
    readers: defaultdict[Buffer, set[int]] = defaultdict(set)
    for position, nest in enumerate(group):
        for access in nest.reads:
            readers[access.buffer].add(position)
    nests = dict(enumerate(group))
    for position, matmul in enumerate(group):
        out = matmul.writes[0].buffer
        if isinstance(matmul.kernel, Matmul) and out in private and len(readers[out]) == 1:
            (later,) = readers[out]
            changed = {access.buffer for nest in group[position : later + 1] for access in nest.writes}
            is_movable = not any(access.buffer in changed for access in matmul.reads)
            if is_movable and _can_follow(task, matmul, nests[later]):
                nests[later] = replace(nests.pop(position), epilogue=nests[later])
    return list(nests.values())


def _can_follow(task: Task, matmul: Nest, loop: Nest) -> bool:
    (out,) = matmul.kernel.writes
    if not isinstance(loop.kernel, Loop) or loop.reduced_axis is not None:
        return False
    results_in_a_thread = min(MAX_SUM_REGISTERS, math.prod(task.part(loop)) / THREADS)
    return (
        (loop.dims, loop.member_axis, loop.tile_axis)
        == (matmul.kernel.shape, matmul.member_axis, matmul.tile_axis)
        and all(access == out for access in loop.reads if access.buffer is out.buffer)
        and results_in_a_thread * instruction_count(loop.kernel) <= _MAX_EPILOGUE_INSTRUCTIONS
    )


def _phases(nests: Sequence[Nest]) -> list[list[Nest]]:
    levels = [0] * len(nests)
    for first, second, _, _ in dependencies(nests):
        levels[second] = max(levels[second], levels[first] + 1)
    phases: list[list[Nest]] = [[] for _ in range(max(levels) + 1)]
    for nest, level in zip(nests, levels, strict=True):
        phases[level].append(nest)
    return phases


def _slot(task: Task, uses: Sequence[Use]) -> Slot:
    """Lay out a buffer in shared memory. Rows lie an odd number of vectors apart, against bank conflicts."""
    buffer = uses[0][1].buffer
    if not buffer.shape or not all(nest.axis_map(access) for nest, access in uses):
        return Slot(None, aligned(buffer.nbytes, VECTOR_BYTES))

    def common(axes: set[int | None]) -> int | None:
        return axes.pop() if len(axes) == 1 else None

    member_axis = common({nest.buffer_axis(access, nest.member_axis) for nest, access in uses})
    tile_axis = common({nest.buffer_axis(access, nest.tile_axis) for nest, access in uses})
    cut = {member_axis: 1, tile_axis: task.tile}
    *rows, pitch = (cut.get(axis, capacity(dim)) for axis, dim in enumerate(buffer.shape))
    if VECTOR_BYTES % (row_bytes := pitch * buffer.itemsize):
        pitch = (math.ceil(row_bytes / VECTOR_BYTES) | 1) * VECTOR_BYTES // buffer.itemsize
    nbytes = aligned(math.prod(rows) * pitch * buffer.itemsize, VECTOR_BYTES)
    return Slot(dense_strides((*rows, pitch)), nbytes, member_axis, tile_axis)


def _pack(task: Task, slots: dict[Buffer, Slot], shared_bytes: int, max_left_out: int) -> bool:
    """Place slots in shared memory, leaving out the largest until the rest fit. Returns whether they do."""
    lives: dict[Buffer, range] = {}
    for number, phase in enumerate(task.phases):
        for buffer in (access.buffer for nest in phase for _, access, _ in nest.uses()):
            lives[buffer] = range(lives[buffer].start if buffer in lives else number, number + 1)
    by_size = sorted(slots, key=lambda buffer: -slots[buffer].nbytes)

    def could_fit(left_out: int) -> bool:
        """Whether there is room for each phase's slots. This is much quicker than placing them."""
        changes = [0] * (len(task.phases) + 1)
        for buffer in by_size[left_out:]:
            changes[lives[buffer].start] += slots[buffer].nbytes
            changes[lives[buffer].stop] -= slots[buffer].nbytes
        return max(itertools.accumulate(changes)) <= shared_bytes

    counts = range(max_left_out + 1)
    for left_out in counts[bisect.bisect_left(counts, True, key=could_fit) :]:
        task.slots = {buffer: slots[buffer] for buffer in by_size[left_out:]}
        task.offsets = _offsets(task.slots, lives)
        if task.shared_bytes <= shared_bytes:
            return True
    return False


def _offsets(slots: dict[Buffer, Slot], lives: dict[Buffer, range]) -> dict[Buffer, int]:
    """Give each slot in turn the lowest offset that no other has during its phases."""
    begins, ends = (np.array([getattr(lives[buffer], end) for buffer in slots]) for end in ("start", "stop"))
    spans: list[tuple[int, int]] = []
    for count, (buffer, slot) in enumerate(slots.items()):
        overlaps = (begins[:count] < lives[buffer].stop) & (lives[buffer].start < ends[:count])
        offset = 0
        for start, stop in sorted(spans[other] for other in np.flatnonzero(overlaps)):
            if start < offset + slot.nbytes:
                offset = max(offset, stop)
        spans.append((offset, offset + slot.nbytes))
    return {buffer: start for buffer, (start, _) in zip(slots, spans, strict=True)}


def _persistent(task: Task) -> tuple[dict[Buffer, Slot], set[Buffer]]:
    """Find the buffers whose part is the same in every tile and step. Also return the written buffers."""
    written = {access.buffer for nest in task.nests for _, access, writes in nest.uses() if writes}
    indexed = {
        b
        for whole in task.nests
        for nest in {whole, whole.epilogue or whole}
        for b in indexed_buffers(nest.kernel)
    }
    persistent = {}
    for buffer, uses in _uses(task).items():
        if (
            is_number(buffer)
            or buffer.role in (Role.STREAM, Role.SCALAR)
            or (buffer in written and buffer.role is not Role.CARRIED)
            or any(isinstance(dim, DynamicDim) for dim in buffer.shape)
            or buffer in indexed
            or any(isinstance(nest.kernel, Gather) for nest, _ in uses)
            or any(_moves(access, nest.tile_axis) for nest, access in uses)
        ):
            continue
        slot = _slot(task, uses)
        is_per_member = buffer in written or any(_moves(access, nest.member_axis) for nest, access in uses)
        if task.members == 1 or slot.member_axis is not None or not is_per_member:
            persistent[buffer] = slot
    return persistent, written


def _moves(access: Access, axis: int | None) -> bool:
    return axis is not None and access.strides[axis] != 0


def _matmul_inputs(nest: Nest) -> list[Buffer]:
    return [access.buffer for access in nest.reads] if isinstance(nest.kernel, Matmul) else []


def _copy(source: Buffer, target: Buffer, slot: Slot) -> Nest:
    nest = as_nest(copy_kernel(source, target))
    added = len(nest.dims) - len(source.shape)
    return replace(nest, member_axis=None if slot.member_axis is None else slot.member_axis + added)


def _redirected(nest: Nest, copies: dict[Buffer, Buffer]) -> Nest:
    def moved(accesses: Sequence[Access]) -> tuple[Access, ...]:
        return tuple(access._replace(buffer=copies.get(access.buffer, access.buffer)) for access in accesses)

    epilogue = nest.epilogue and _redirected(nest.epilogue, copies)
    return replace(nest, reads=moved(nest.reads), writes=moved(nest.writes), epilogue=epilogue)


def _reload_matrices(task: Task) -> list[Buffer]:
    """Load each large matrix during the phase before its matmul, and return the copies."""
    persistent, written = _persistent(task)
    large = {b for b, slot in persistent.items() if slot.nbytes >= _MIN_BYTES_TO_RELOAD and b not in written}
    phases: list[list[Nest]] = [[]]
    made: list[Buffer] = []
    for phase in task.phases:
        copies = {b: Buffer(b.shape, b.dtype) for nest in phase for b in _matmul_inputs(nest) if b in large}
        phases[-1][:0] = [_copy(buffer, copy, persistent[buffer]) for buffer, copy in copies.items()]
        phases.append([_redirected(nest, copies) for nest in phase])
        made += copies.values()
    task.phases = [phase for phase in phases if phase]
    return made


def _keep_inputs(task: Task, keep: Keep, shared_bytes: int) -> bool:
    """Keep persistent buffers in the shared memory that is left, and return whether `keep` is met."""
    persistent, written = _persistent(task)
    factors = {buffer for nest in task.nests for buffer in _matmul_inputs(nest)}
    copies, end = {}, task.shared_bytes
    for buffer, slot in sorted(persistent.items(), key=lambda item: (item[0] not in factors, item[1].nbytes)):
        if end + slot.nbytes > shared_bytes:
            if buffer in factors and keep is not Keep.WHAT_FITS:
                return False
        elif buffer in factors or keep is not Keep.WHAT_FITS:
            copies[buffer] = copy = Buffer(buffer.shape, buffer.dtype)
            task.slots[copy], task.offsets[copy], end = slot, end, end + slot.nbytes
            task.before.append(_copy(buffer, copy, slot))
            if buffer in written:
                task.after.append(_copy(copy, buffer, slot))
    task.phases = [[_redirected(nest, copies) for nest in phase] for phase in task.phases]
    return True
