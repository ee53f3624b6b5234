"""Where exported C keeps its intermediate values: in a few arrays on the stack, used again and again.

Members run one after another, so the stack grows with the widest layers, and not with depth or members.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.graph import capacity
from ..compiler.kernels import Buffer, Kernel, Plan, is_stack, keeps_to_slice


class MemberLoop(NamedTuple):
    """Kernels that share one loop over the members."""

    kernels: list[Kernel]
    repeats: int  # the number of members, or 1 for a single kernel that has no members' axis


class Stack(NamedTuple):
    """The local arrays of the exported function."""

    arrays: list[tuple[str, int]]  # the dtype and the length of each
    places: dict[Buffer, int]  # the array that holds each buffer
    per_member: set[Buffer]  # used within one pass of a MemberLoop, so they need no members' axis


def _length(buffer: Buffer) -> int:
    return math.prod(map(capacity, buffer.shape))


def make_member_loops(plan: Plan) -> list[MemberLoop]:
    """Put consecutive kernels into one loop over the members, while no member reads another's values."""
    loops: list[MemberLoop] = []
    written: set[Buffer] = set()
    for kernel in plan.kernels:
        repeats = plan.members if is_stack(kernel.shape, plan.members) else 1
        shares = loops and 1 < repeats == loops[-1].repeats
        if not (shares and all(keeps_to_slice(r, repeats) for r in kernel.reads if r.buffer in written)):
            loops.append(MemberLoop([], repeats))
            written = set()
        loops[-1].kernels.append(kernel)
        written.update(write.buffer for write in kernel.writes)
    return loops


def make_stack(loops: Sequence[MemberLoop], result: Buffer) -> Stack:
    """Give each written buffer an array that is free from its first use to its last."""
    stack = Stack([], {}, set())
    busy_until: list[int] = []
    for buffer, (first, last, repeats) in sorted(_lifetimes(loops, result).items(), key=lambda item: item[1]):
        length = _length(buffer) // repeats
        fitting = (i for i, (dtype, _) in enumerate(stack.arrays) if dtype == buffer.dtype)
        free = [i for i in fitting if busy_until[i] < first]
        if not free:
            free.append(len(stack.arrays))
            stack.arrays.append((buffer.dtype, length))
            busy_until.append(last)
        place = stack.places[buffer] = min(free, key=lambda i: abs(stack.arrays[i][1] - length))
        stack.arrays[place], busy_until[place] = (buffer.dtype, max(length, stack.arrays[place][1])), last
        if repeats > 1:
            stack.per_member.add(buffer)
    return stack


def _lifetimes(loops: Sequence[MemberLoop], result: Buffer) -> dict[Buffer, tuple[int, int, int]]:
    """Return the first and last kernel that need each written buffer, and how many members reuse it."""
    uses: defaultdict[Buffer, list[tuple[int, range, int]]] = defaultdict(list)
    start = 0
    for kernels, repeats in loops:
        loop = range(start, start + len(kernels))
        for step, kernel in zip(loop, kernels, strict=True):
            for access in (*kernel.writes, *(read for read in kernel.reads if read.buffer in uses)):
                uses[access.buffer].append((step, loop, repeats))
        start = loop.stop
    uses[result].append((start, range(start, start + 1), 1))
    lifetimes = {}
    for buffer, ((first, first_loop, repeats), *_, (last, last_loop, _)) in uses.items():
        # What passes from one loop to another must last through every pass of both.
        is_local = first_loop == last_loop
        lifetimes[buffer] = (first, last, repeats) if is_local else (first_loop[0], last_loop[-1], 1)
    return lifetimes
