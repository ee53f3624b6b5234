"""Finds the kernels that repeat one computation for each slice along a leading axis.

A thread can take one slice through a whole bundle of them. It waits for no other thread on the way, and the
values in between stay in its cache.
"""

import math
from collections import defaultdict
from typing import NamedTuple

from ..kernels import Access, Hazards, Kernel, Matmul, Plan, work
from ..stages import Stage, make_stages

_LEAST_BALANCE = 0.8


class Phase(NamedTuple):
    stages: list[Stage]
    slices: int | None  # None unless it is a bundle


def make_phases(plan: Plan, threads: int, work_to_share: int) -> list[Phase]:
    """Bundles alternate with the kernels that all slices share. Each phase needs only earlier ones."""
    leads = (k.shape[0] for k in plan.kernels if isinstance(k, Matmul) and len(k.shape) == 3)
    count = next((lead for lead in leads if isinstance(lead, int) and lead > 1), 0)
    is_small = count and sum(map(work, plan.kernels)) < count * work_to_share
    if not count or not (is_small or count / threads >= _LEAST_BALANCE * math.ceil(count / threads)):
        return [Phase(make_stages(plan), None)]
    phases: defaultdict[int, list[Kernel]] = defaultdict(list)  # the odd ones are bundles
    hazards: Hazards[tuple[int, bool]] = Hazards()
    for kernel in plan.kernels:
        is_bundled = len(kernel.shape) == 3 and kernel.shape[0] == count
        accesses = [
            (access.buffer, index >= len(kernel.reads), not is_bundled or keeps_to_slice(access, count))
            for index, access in enumerate((*kernel.reads, *kernel.writes))
        ]
        earliest = [
            other + (not (is_local and other_is_local))
            for buffer, writes, is_local in accesses
            for other, other_is_local in hazards.before(buffer, writes)
        ]
        phase = max(earliest, default=0)
        phase += phase % 2 != is_bundled
        phases[phase].append(kernel)
        for buffer, writes, is_local in accesses:
            hazards.add(buffer, writes, (phase, is_local))
    return [
        Phase(make_stages(plan._replace(kernels=tuple(kernels))), count if phase % 2 else None)
        for phase, kernels in sorted(phases.items())
    ]


def keeps_to_slice(access: Access, count: int) -> bool:
    return access.strides[0] * count * access.buffer.itemsize == access.buffer.nbytes
