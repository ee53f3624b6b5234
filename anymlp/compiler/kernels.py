"""What a plan is made of: buffers, and the kinds of kernel that a target must implement.

Each kernel covers a shape `(..., rows, columns)`. Only its columns always have a fixed length.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from .graph import Dim, Precision, Role, Shape, capacity

Entry = TypeVar("Entry")
BFLOAT16 = "bfloat16"  # no graph has this dtype, only the buffers that a target adds
_INDEXED_WORK = 50  # for one access at a computed index, in the units of `work`


def itemsize(dtype: str) -> int:
    return 2 if dtype == BFLOAT16 else np.dtype(dtype).itemsize


@dataclass(frozen=True, eq=False)
class Buffer:
    """Dense, C-ordered memory: an input (it has a role), a constant (it has data), or working space."""

    shape: Shape
    dtype: str
    role: Role | None = None
    data: bytes | None = None
    is_joined: bool = False  # it holds a concat, so each write fills only a part of it

    @property
    def itemsize(self) -> int:
        return itemsize(self.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(map(capacity, self.shape)) * self.itemsize


class Access(NamedTuple):
    """A strided window on a buffer. The offset and the strides count elements."""

    buffer: Buffer
    offset: int
    strides: tuple[int, ...]

    def at_first_entries(self) -> "Access":
        """Return the access that stays at the start of each matrix, from where an index is counted."""
        return self._replace(strides=(*self.strides[:-2], 0, 0))


class Instruction(NamedTuple):
    """One value in a loop's body. `args` are the positions of earlier instructions."""

    op: str  # "load", "lookup", "constant", or an elementwise operation
    args: tuple[int, ...]
    dtype: str
    detail: Any = None  # a load's or a lookup's position among the reads; a constant's bytes


class Store(NamedTuple):
    """Which value of a loop's body goes to one of its writes."""

    value: int  # a position in the body
    reduction: str | None  # "sum" or "max" along the columns, or None to store every element


@dataclass(frozen=True, eq=False)
class Loop:
    """Fused elementwise operations, some of which may end in a reduction. One store for each write.

    A lookup's read stands at the first entry of a matrix. Its argument is the index, which it clamps.
    """

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    body: tuple[Instruction, ...]
    stores: tuple[Store, ...]


@dataclass(frozen=True, eq=False)
class Matmul:
    """A matrix multiplication. It reads `(..., rows, depth)` and `(..., depth, columns)`."""

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    depth: Dim
    precision: Precision = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False)
class Gather:
    """Copies rows of a table. It reads the indices, as a column, and the table."""

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]


@dataclass(frozen=True, eq=False)
class SparseMatmul:
    """A product with sparse rows, or their transpose, on the left. Only the CPU has it.

    It reads the rows' spans, the entries' columns and values, and `(..., depth, columns)` in C order.
    """

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    depth: Dim
    is_transposed: bool


@dataclass(frozen=True, eq=False)
class Scatter:
    """Adds values to a matrix of sums, at computed indices. Its shape is that of the values.

    It reads `terms` arrays of indices, as many of values and, if the sums are integers, the values' bound.
    The columns come in `groups`. Each names one whole row of the matrix, which no other group ever names.
    """

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    terms: int
    groups: int


@dataclass(frozen=True, eq=False)
class SparseLoop:
    """Runs a loop over a matrix on only those entries that a `Scatter` has touched, and clears their sums.

    It has that kernel's shape. It reads what the loop reads and then the indices, and it writes what the loop
    writes and then the sums. Its accesses to a matrix stand at the first entry.
    """

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    loop: Loop
    groups: int

    @property
    def indices(self) -> tuple[Access, ...]:
        return self.reads[len(self.loop.reads) :]

    def is_entrywise(self, read: int) -> bool:
        """Whether one of the loop's reads differs from entry to entry. The others are one number or row."""
        access, sums = self.loop.reads[read], self.writes[-1].buffer
        is_row = not access.strides[-2] and (sums.shape[-2] != 1 or not access.strides[-1])
        return not is_row or access.buffer is sums


@dataclass(frozen=True, eq=False)
class EntryLoop:
    """A GPU's form of `SparseMatmul`: each element of (..., rows, columns) goes over its row's entries.

    It reads the rows' spans, the entries' columns and values, and then what its `job` needs:

    - "product": a matrix, whose rows it adds up by the entries.
    - "sizes": nothing. It adds up the sizes of the values.
    - "scatter": a factor for each element, and a bound. It adds to integer sums, as a `Scatter` does.
    - "clear": the same. It puts back the zeros of those sums.
    """

    shape: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    job: Literal["product", "sizes", "scatter", "clear"]


Kernel = Loop | Matmul | Gather | SparseMatmul | Scatter | SparseLoop | EntryLoop


def entry_count(matrices: Buffer) -> int:
    """Return the number of entries in each matrix of a buffer."""
    return math.prod(map(capacity, matrices.shape[-2:]))


def indexed_buffers(kernel: Kernel) -> set[Buffer]:
    """Return the buffers that a kernel reads or writes at computed indices."""
    if isinstance(kernel, Loop):
        return {kernel.reads[each.detail].buffer for each in kernel.body if each.op == "lookup"}
    if isinstance(kernel, SparseLoop):
        reads = (kernel.reads[i] for i in range(len(kernel.loop.reads)) if kernel.is_entrywise(i))
        return {access.buffer for access in (*reads, *kernel.writes)}
    if isinstance(kernel, EntryLoop):
        matrix = {"product": kernel.reads[3:], "sizes": ()}.get(kernel.job, kernel.writes)
        return {access.buffer for access in (*kernel.reads[:3], *matrix)}
    return {kernel.writes[0].buffer} if isinstance(kernel, Scatter) else set()


class Plan(NamedTuple):
    """One step: kernels to run in order. Carried inputs are updated in place."""

    kernels: tuple[Kernel, ...]
    inputs: dict[Role, list[Buffer]]
    results: list[Buffer]
    members: int  # as in `Graph`

    @property
    def flowing(self) -> list[Buffer]:
        """The caller's arrays through which the steps advance row by row: the streams, then the results."""
        return [*self.inputs[Role.STREAM], *self.results]

    @property
    def step_rows(self) -> int:
        """The number of rows in a full step."""
        return max((capacity(buffer.shape[0]) for buffer in self.flowing), default=1)


def is_stack(shape: Shape, count: int) -> bool:
    """Whether a kernel or a buffer of this shape is a stack of `count` matrices, such as one per member."""
    return count > 1 and len(shape) == 3 and shape[0] == count


def keeps_to_slice(access: Access, count: int) -> bool:
    """Whether matrix i of a stacked kernel touches only the i-th of `count` equal pieces of the buffer."""
    stride, buffer = access.strides[0], access.buffer
    return stride != 0 and stride * count * buffer.itemsize == buffer.nbytes  # a table has no `nbytes`


class Hazards(Generic[Entry]):
    """Records the uses of each buffer, so that a later use can find those that it must wait for."""

    def __init__(self) -> None:
        self._uses: defaultdict[tuple[Buffer, bool], list[Entry]] = defaultdict(list)

    def add(self, buffer: Buffer, writes: bool, use: Entry) -> None:
        self._uses[buffer, writes].append(use)

    def before(self, buffer: Buffer, writes: bool) -> list[Entry]:
        """Return the earlier uses to wait for: the reads for a write, and the writes for a read.

        No write waits for another, since a step writes each element only once.
        """
        return self._uses[buffer, not writes]


def work(kernel: Kernel) -> int:
    """Estimate a kernel's time, in floating-point operations of a matmul that would take as long."""
    elements = math.prod(map(capacity, kernel.shape))
    if isinstance(kernel, Matmul):
        return 2 * elements * capacity(kernel.depth)
    if isinstance(kernel, SparseMatmul | EntryLoop):  # the number of entries is not known, so this is a guess
        return elements * (4 if getattr(kernel, "is_transposed", False) else 200)
    if isinstance(kernel, Scatter):
        return elements * kernel.terms * _INDEXED_WORK
    if isinstance(kernel, SparseLoop):
        return elements * len(kernel.indices) * len(kernel.writes) * _INDEXED_WORK
    costs = (_INDEXED_WORK if each.op == "lookup" else 2 for each in getattr(kernel, "body", ()))
    return elements * (16 + sum(costs))
