"""Orders a plan's kernels for threads: into chains, stages and sections.

A chain is a list of kernels in which row r of each needs only row r of the earlier ones, so a thread may run
the whole chain on a block of rows while that block is in cache. The chains of one stage are independent, and
a barrier follows each stage. A section is a run of stages that threads share in the same way.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Role, capacity
from ..kernels import (
    Access,
    Buffer,
    Hazards,
    Kernel,
    Loop,
    Matmul,
    Scatter,
    SparseLoop,
    is_stack,
    keeps_to_slice,
    work,
)
from ..plan import connected_components
from .rewrites import GridMatmul, PartialMatmul, SymmetricMatmul

Chain = list[Kernel]
ChainStage = list[Chain]
_BY_COLUMNS = {
    GridMatmul,
    Scatter,
    SparseLoop,
}  # threads share these otherwise, so each is a chain of its own
_MIN_BALANCE = 0.8  # the share of the time that threads must be busy, where slices divide unevenly


def by_rows(kernel: Kernel) -> list[tuple[Access, bool]]:
    """Return a kernel's reads and then its writes, each with whether row r touches only its row r."""
    if isinstance(kernel, PartialMatmul):
        return [*((access, True) for access in kernel.reads), (kernel.writes[0], False)]
    is_entrywise = isinstance(kernel, Loop | Scatter | SparseLoop)
    reads = [(access, is_entrywise or i == 0) for i, access in enumerate(kernel.reads)]
    return reads + [(access, not isinstance(kernel, SymmetricMatmul)) for access in kernel.writes]


def make_stages(kernels: Sequence[Kernel]) -> list[ChainStage]:
    """Put each kernel in the earliest stage that its inputs allow, in a chain with those that feed it."""
    stage_of: dict[Kernel, int] = {}
    links: list[tuple[Kernel, Kernel]] = []
    hazards: Hazards[tuple[Kernel, int]] = Hazards()
    for kernel in kernels:
        operands = [(access.buffer, i >= len(kernel.reads)) for i, (access, _) in enumerate(by_rows(kernel))]
        earlier = [
            (other, _same_rows(kernel, i, other, j))
            for i, operand in enumerate(operands)
            for other, j in hazards.before(*operand)
        ]
        stage_of[kernel] = max((stage_of[other] + (not local) for other, local in earlier), default=0)
        links += [(other, kernel) for other, _ in earlier if stage_of[other] == stage_of[kernel]]
        for i, operand in enumerate(operands):
            hazards.add(*operand, (kernel, i))
    stages: list[ChainStage] = [[] for _ in range(max(stage_of.values()) + 1)]
    for chain in connected_components(kernels, links):
        stages[stage_of[chain[0]]].append(chain)
    return stages


def _same_rows(first: Kernel, i: int, second: Kernel, j: int) -> bool:
    """Whether operand i of one kernel and operand j of another meet only in equal rows."""
    if first.shape[:-1] != second.shape[:-1] or _BY_COLUMNS & {type(first), type(second)}:
        return False
    if all(dim == 1 for dim in first.shape[:-1]):
        return True
    strides = _row_strides(first, i)
    return strides is not None and strides == _row_strides(second, j)


def _row_strides(kernel: Kernel, operand: int) -> tuple[int, ...] | None:
    """Return the strides that lead to a row, if each row of the kernel stays in one row of the buffer."""
    access, follows_rows = by_rows(kernel)[operand]
    *outer, inner = access.strides
    width = capacity(getattr(kernel, "depth", kernel.shape[-1]) if operand == 0 else kernel.shape[-1])
    ends = (access.offset, access.offset + inner * (width - 1))
    spacing = [stride for stride, dim in zip(outer, kernel.shape, strict=False) if dim != 1]
    return tuple(outer) if follows_rows and min(ends) >= 0 and max(ends) < min(spacing) else None


class Section(NamedTuple):
    """Stages that threads share by rows or, if there is a number of `slices`, by slices.

    A slice is one entry along a leading axis that all the kernels have, such as one member of an ensemble.
    A thread takes its slice through the whole section without waiting, so the values stay in its cache.
    """

    stages: list[ChainStage]
    slices: int | None


def split_at_carry(kernels: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that do not depend on earlier steps, and then those that do."""
    independent: list[Kernel] = []
    ordered: list[Kernel] = []
    from_carry: set[Buffer] = set()
    for kernel in kernels:
        buffers = [access.buffer for access in (*kernel.reads, *kernel.writes)]
        if any(buffer.role in (Role.CARRIED, Role.SUMS) or buffer in from_carry for buffer in buffers):
            from_carry.update(access.buffer for access in kernel.writes)
            ordered.append(kernel)
        else:
            independent.append(kernel)
    return independent, ordered


def make_sections(kernels: Sequence[Kernel], members: int, threads: int, work_to_share: int) -> list[Section]:
    """Alternate sliced sections with those of the kernels that all slices share, if slicing is quicker.

    It is if the slices divide evenly enough among the threads, or if each has under `work_to_share`.
    The slices are the members. Without members, any stack of matmuls is sliced, which takes up to a third
    off a step on a stack of Jacobians.
    """
    stacks = [k.shape[0] for k in kernels if isinstance(k, Matmul) and len(k.shape) == 3]
    count = next((length for length in (members, *stacks) if isinstance(length, int) and length > 1), 1)
    is_small = sum(map(work, kernels)) < count * work_to_share
    if count == 1 or not (is_small or count / threads >= _MIN_BALANCE * math.ceil(count / threads)):
        return [Section(make_stages(kernels), None)] if kernels else []
    sections: defaultdict[int, list[Kernel]] = defaultdict(list)  # the odd ones are sliced
    hazards: Hazards[tuple[int, bool]] = Hazards()
    for kernel in kernels:
        is_sliced = is_stack(kernel.shape, count)
        accesses = [
            (access.buffer, index >= len(kernel.reads), not is_sliced or keeps_to_slice(access, count))
            for index, access in enumerate((*kernel.reads, *kernel.writes))
        ]
        earliest = [
            other + (not (is_local and other_is_local))
            for buffer, writes, is_local in accesses
            for other, other_is_local in hazards.before(buffer, writes)
        ]
        section = max(earliest, default=0)
        section += section % 2 != is_sliced
        sections[section].append(kernel)
        for buffer, writes, is_local in accesses:
            hazards.add(buffer, writes, (section, is_local))
    return [
        Section(make_stages(own), count if section % 2 else None) for section, own in sorted(sections.items())
    ]
