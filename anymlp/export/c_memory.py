"""Where exported C keeps its intermediate values: in a few arrays on the stack, used again and again.

Members run one after another, so the stack grows with the widest layers, and not with depth or members.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from ..compiler.graph import capacity
from ..compiler.kernels import Access, Buffer, Kernel


class Block(NamedTuple):
    """Kernels that share one loop over their first axis: the members', usually."""

    kernels: list[Kernel]
    repeats: int  # the length of that axis, or 1 for a single kernel with no shared loop


class Stack(NamedTuple):
    arrays: list[tuple[str, int]]  # the dtype and the length of each
    places: dict[Buffer, int]  # the array that holds each buffer
    per_repeat: set[Buffer]  # these live within one turn of a block's loop, and lose their first axis


def _length(buffer: Buffer) -> int:
    return math.prod(map(capacity, buffer.shape))


def _repeats(kernel: Kernel) -> int:
    return capacity(kernel.shape[0]) if len(kernel.shape) > 2 else 1


def _stays_in_turn(read: Access, repeats: int) -> bool:
    """Whether turn i reads only the ith part of its buffer, which is the part that turn i has written."""
    return read.strides[0] * repeats == _length(read.buffer)


def make_blocks(kernels: Sequence[Kernel]) -> list[Block]:
    """Join neighbours with the same first axis, where no turn needs the values of another."""
    blocks: list[Block] = []
    written: set[Buffer] = set()
    for kernel in kernels:
        repeats = _repeats(kernel)
        shares = blocks and 1 < repeats == blocks[-1].repeats
        if not (shares and all(_stays_in_turn(r, repeats) for r in kernel.reads if r.buffer in written)):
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
    """The first and the last kernel that need each written buffer, and how many turns share its memory."""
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
        # What passes from one block to another must last through every turn of both.
        is_local = first_block == last_block
        lifetimes[buffer] = (first, last, repeats) if is_local else (first_block[0], last_block[-1], 1)
    return lifetimes
