"""Groups kernels into chains that threads can share by rows, and chains into stages between barriers.

A chain is a list of kernels in which row r of each needs only row r of the earlier ones, so a thread may run
the whole chain on a block of rows while that block is in cache. The chains of one stage are independent.
Between stages, all work must finish.
"""

from collections.abc import Sequence

from ..graph import capacity
from ..kernels import Access, Hazards, Kernel, Loop
from ..plan import connected_components
from .grids import GridMatmul
from .split_sums import PartialMatmul
from .symmetry import SymmetricMatmul

Chain = list[Kernel]
Stage = list[Chain]


def by_rows(kernel: Kernel) -> list[tuple[Access, bool]]:
    """Return a kernel's reads and then its writes, each with whether row r touches only its row r."""
    if isinstance(kernel, PartialMatmul):
        return [*((access, True) for access in kernel.reads), (kernel.writes[0], False)]
    reads = [(access, isinstance(kernel, Loop) or i == 0) for i, access in enumerate(kernel.reads)]
    return reads + [(access, not isinstance(kernel, SymmetricMatmul)) for access in kernel.writes]


def make_stages(kernels: Sequence[Kernel]) -> list[Stage]:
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
    stages: list[Stage] = [[] for _ in range(max(stage_of.values()) + 1)]
    for chain in connected_components(kernels, links):
        stages[stage_of[chain[0]]].append(chain)
    return stages


def _same_rows(first: Kernel, i: int, second: Kernel, j: int) -> bool:
    """Whether operand i of one kernel and operand j of another meet only in equal rows."""
    if first.shape[:-1] != second.shape[:-1] or GridMatmul in (type(first), type(second)):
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
