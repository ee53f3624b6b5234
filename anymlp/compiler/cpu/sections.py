"""Cuts a plan into sections, which run one after another and which threads share in different ways."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..graph import Role
from ..kernels import Buffer, Hazards, Kernel, Matmul, is_stack, keeps_to_slice, work
from .stages import Stage, make_stages

_MIN_BALANCE = 0.8  # the share of the time that threads must be busy, where slices divide unevenly


class Section(NamedTuple):
    """Stages that threads share by rows or, if there is a number of `slices`, by slices.

    A slice is one entry along a leading axis that all the kernels have, such as one member of an ensemble.
    A thread takes its slice through the whole section without waiting, so the values stay in its cache.
    """

    stages: list[Stage]
    slices: int | None


def split_at_carry(kernels: Sequence[Kernel]) -> tuple[list[Kernel], list[Kernel]]:
    """Return the kernels that do not depend on earlier steps, and then those that do."""
    independent: list[Kernel] = []
    ordered: list[Kernel] = []
    from_carry: set[Buffer] = set()
    for kernel in kernels:
        buffers = [access.buffer for access in (*kernel.reads, *kernel.writes)]
        if any(buffer.role is Role.CARRIED or buffer in from_carry for buffer in buffers):
            from_carry.update(access.buffer for access in kernel.writes)
            ordered.append(kernel)
        else:
            independent.append(kernel)
    return independent, ordered


def make_sections(kernels: Sequence[Kernel], members: int, threads: int, work_to_share: int) -> list[Section]:
    """Alternate sliced sections with those of the kernels that all slices share, where slicing pays.

    It does if the slices divide evenly enough among the threads, or if each has under `work_to_share`.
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
