"""Where exported C keeps its intermediate values: in a few arrays on the stack, used again and again.

Members run one after another, so the stack grows with the widest layers, and not with depth or members.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.graph import capacity
from ..compiler.kernels import Buffer, Kernel, Plan, is_stack, keeps_to_slice


class Block(NamedTuple):
    """Kernels that share one loop over the members."""

    kernels: list[Kernel]
    repeats: int  # the number of members, or 1 for a single kernel that has no members' axis


class Stack(NamedTuple):
    """The local arrays of the exported function."""

    arrays: list[tuple[str, int]]  # the dtype and the length of each
    places: dict[Buffer, int]  # the array that holds each buffer
    per_repeat: set[Buffer]  # these live within one pass of a block's loop, so they need no members' axis


def _length(buffer: Buffer) -> int:
    return math.prod(map(capacity, buffer.shape))


def make_blocks(plan: Plan) -> list[Block]:
    """Put consecutive kernels into one loop over the members, while no member reads another's values."""
    blocks: list[Block] = []
    written: set[Buffer] = set()
    for kernel in plan.kernels:
        repeats = plan.members if is_stack(kernel.shape, plan.members) else 1
        shares = blocks and 1 < repeats == blocks[-1].repeats
        if not (shares and all(keeps_to_slice(r, repeats) for r in kernel.reads if r.buffer in written)):
            blocks.append(Block([], repeats))
            written = set()
        blocks[-1].kernels.append(kernel)
        written.update(write.buffer for write in kernel.writes)
    return blocks


def make_stack(blocks: Sequence[Block], result: Buffer) -> Stack:
    """Give each written buffer an array that is free from its first use to its last."""
    stack = Stack([], {}, set())
    busy_until: list[int] = []
    for buffer, (first, last, repeats) in sorted(
        _lifetimes(blocks, result).items(), key=lambda item: item[1]
    ):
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
            stack.per_repeat.add(buffer)
    return stack


def _lifetimes(blocks: Sequence[Block], result: Buffer) -> dict[Buffer, tuple[int, int, int]]:
    """The first and the last kernel that need each written buffer, and how many members share its memory."""
    uses: defaultdict[Buffer, list[tuple[int, range, int]]] = defaultdict(list)
    start = 0
    for kernels, repeats in blocks:
        block = range(start, start + len(kernels))
        for step, kernel in zip(block, kernels, strict=True):
            for access in (*kernel.writes, *(read for read in kernel.reads if read.buffer in uses)):
                uses[access.buffer].append((step, block, repeats))
        start = block.stop
    uses[result].append((start, range(start, start + 1), 1))
    lifetimes = {}
    for buffer, ((first, first_block, repeats), *_, (last, last_block, _)) in uses.items():
        # What passes from one block to another must last through every pass of both.
        is_local = first_block == last_block
        lifetimes[buffer] = (first, last, repeats) if is_local else (first_block[0], last_block[-1], 1)
    return lifetimes
