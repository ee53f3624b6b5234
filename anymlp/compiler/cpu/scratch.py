"""Places the values that only one chain uses, so that a block of rows touches as little memory as it can."""

from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from ..executable import aligned
from ..graph import capacity
from ..kernels import Buffer, Loop
from .stages import Chain
from .target import CACHE_LINE


class Places(NamedTuple):
    """Where the private buffers of a chain lie."""

    aliases: dict[Buffer, Buffer]  # for a loop that works in place: its input, and the output that holds it
    offsets: dict[Buffer, int]  # of the other buffers in the thread's scratch, one block of rows each
    nbytes: int


def place_private_buffers(chain: Chain, private: Collection[Buffer], block_rows: int) -> Places:
    """Place a chain's private buffers. Loops work in place, and memory is reused after its last read."""
    last_use = {read.buffer: kernel for kernel in chain for read in kernel.reads}
    aliases: dict[Buffer, Buffer] = {}
    for kernel in reversed(chain):
        if isinstance(kernel, Loop):
            dying = [r.buffer for r in kernel.reads if r.buffer in private and last_use[r.buffer] is kernel]
            aliases |= {old: aliases.get(new, new) for old, new in _overwritable(kernel, dying).items()}
    offsets: dict[Buffer, int] = {}
    sizes: dict[Buffer, int] = {}
    free, end = defaultdict[int, list[int]](list), 0
    for kernel in chain:
        for write in kernel.writes:
            buffer = aliases.get(write.buffer, write.buffer)
            if buffer in private and buffer not in offsets:
                width = write.strides[-2] or capacity(kernel.shape[-1])
                sizes[buffer] = size = aligned(buffer.itemsize * block_rows * width, CACHE_LINE)
                offsets[buffer], end = (free[size].pop(), end) if free[size] else (end, end + size)
        for buffer in dict.fromkeys(read.buffer for read in kernel.reads):
            if buffer in offsets and last_use[buffer] is kernel:
                free[sizes[buffer]].append(offsets[buffer])
    return Places(aliases, offsets, end)


def _overwritable(loop: Loop, dying: list[Buffer]) -> dict[Buffer, Buffer]:
    """Pair buffers that a loop reads for the last time with temporaries that it writes in the same order."""
    pairs: dict[Buffer, Buffer] = {}
    for write, store in zip(loop.writes, loop.stores, strict=True):
        new = write.buffer
        # In rows shorter than a vector, each load would wait for the store before it.
        if (
            new.role
            or new.is_joined
            or store.reduction
            or capacity(loop.shape[-1]) * new.itemsize < CACHE_LINE
        ):
            continue
        for old in dying:
            reads = [read._replace(buffer=new) for read in loop.reads if read.buffer is old]
            if old not in pairs and (old.shape, old.dtype) == (new.shape, new.dtype) and reads == [write]:
                pairs[old] = new
                break
    return pairs
