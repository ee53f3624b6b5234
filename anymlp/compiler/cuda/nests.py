"""A plan's kernels as loop nests, and the two axes along which blocks divide a nest between them.

The member axis is a leading axis of the inputs whose slices are independent: each block has one slice.
The tile axis, usually the rows of the batch, is cut into tiles.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..graph import Dim, DynamicDim, Role, Shape, capacity
from ..kernels import Access, Buffer, Gather, Kernel, Loop, Matmul, Plan, is_stack
from ..plan import dense_strides

_MIN_ROWS_TO_TILE = 8  # a flatter matrix is cut along its columns
_MIN_COLUMNS_TO_TILE = 64


@dataclass(frozen=True)
class Partials(DynamicDim):
    """The number of partial sums of a sum over the rows: one for each tile, up to the capacity."""

    tile: int = 1


class AxisMap(NamedTuple):
    """An access in terms of its buffer's axes, which holds for any layout of the buffer."""

    start: tuple[int, ...]  # the index on each axis of the buffer
    steps: dict[int, tuple[int, int]]  # for each axis of the nest that moves: the buffer's axis, and how far


@dataclass(frozen=True, eq=False)
class Nest:
    """A kernel as nested loops: every access has a stride for each of `dims`. A matmul's depth is last."""

    kernel: Kernel
    dims: Shape
    reads: tuple[Access, ...]
    writes: tuple[Access, ...]
    member_axis: int | None = None
    tile_axis: int | None = None
    epilogue: "Nest | None" = None  # a loop that takes a matmul's results while they are in registers

    @property
    def accesses(self) -> tuple[Access, ...]:
        return (*self.reads, *self.writes)

    @property
    def reduced_axis(self) -> int | None:
        kernel = self.kernel
        reduces = isinstance(kernel, Loop) and any(store.reduction for store in kernel.stores)
        return len(self.dims) - 1 if reduces or isinstance(kernel, Matmul) else None

    @property
    def row_axis(self) -> int | None:
        """The axis that runs over the rows of the batch."""
        return next((axis for axis, dim in enumerate(self.dims) if is_rows(dim)), None)

    @property
    def sums_rows(self) -> bool:
        return self.row_axis is not None and self.row_axis == self.reduced_axis

    def uses(self) -> Iterator[tuple["Nest", Access, bool]]:
        """Each access to memory, with the nest that makes it and whether it writes."""
        passed = self.writes[0].buffer if self.epilogue else None
        for nest in filter(None, (self, self.epilogue)):
            for position, access in enumerate(nest.accesses):
                if access.buffer is not passed:
                    yield nest, access, position >= len(nest.reads)

    def axis_map(self, access: Access) -> AxisMap | None:
        """Express an access by its buffer's axes, or return None if it runs across them after a reshape."""
        shape, dense = access.buffer.shape, dense_strides(access.buffer.shape)
        start, rest = [], access.offset
        for stride in dense:
            index, rest = divmod(rest, stride) if stride else (0, rest)
            start.append(index)

        def fits(dim: Dim, stride: int, target: int) -> bool:
            if not dense[target] or stride % dense[target]:
                return False
            if isinstance(dim, DynamicDim) or isinstance(shape[target], DynamicDim):
                return dim == shape[target] and stride == dense[target]
            return 0 <= start[target] + stride // dense[target] * (dim - 1) < capacity(shape[target])

        steps, unused = {}, list(range(len(shape)))
        for axis, (dim, stride) in enumerate(zip(self.dims, access.strides, strict=True)):
            if stride:
                target = next((target for target in unused if fits(dim, stride, target)), None)
                if target is None:
                    return None
                unused.remove(target)
                steps[axis] = (target, stride // dense[target])
        return AxisMap(tuple(start), steps)

    def buffer_axis(self, access: Access, axis: int | None) -> int | None:
        """Return the axis of the buffer whose index always equals that of this axis of the nest, if any."""
        if axis is None or not access.strides[axis] or not (found := self.axis_map(access)):
            return None
        target, step = found.steps[axis]
        return target if step == 1 and access.buffer.shape[target] == self.dims[axis] else None


def is_rows(dim: Dim) -> bool:
    return type(dim) is DynamicDim


def is_number(buffer: Buffer) -> bool:
    """Whether it is a single constant, which the code holds as a literal."""
    return buffer.data is not None and not buffer.shape


def as_nest(kernel: Kernel) -> Nest:
    if isinstance(kernel, Matmul):
        (left, right), (out,) = kernel.reads, kernel.writes
        reads = (
            left._replace(strides=(*left.strides[:-1], 0, left.strides[-1])),
            right._replace(strides=(*right.strides[:-2], 0, right.strides[-1], right.strides[-2])),
        )
        return Nest(kernel, (*kernel.shape, kernel.depth), reads, (out._replace(strides=(*out.strides, 0)),))
    if isinstance(kernel, Gather):  # the table's row comes from the indices, not from the nest
        indices, table = kernel.reads
        reads = (indices, table._replace(strides=(0, table.strides[-1])))
        return Nest(kernel, kernel.shape, reads, kernel.writes)
    return Nest(kernel, kernel.shape, kernel.reads, kernel.writes)


def with_member_axes(nests: Sequence[Nest], plan: Plan) -> list[Nest]:
    """Follow the members' axis from the inputs through every nest and buffer that it reaches."""
    inputs = (*plan.inputs[Role.CARRIED], *plan.inputs[Role.FIXED])
    in_buffer = {buffer: 0 for buffer in inputs if is_stack(buffer.shape, plan.members)}
    in_nest: dict[Nest, int] = {}
    known = -1
    while known < len(in_nest):
        known = len(in_nest)
        for nest in (*nests, *reversed(nests)):
            axes = (
                axis
                for access in nest.accesses
                if access.buffer in in_buffer
                for axis in range(len(nest.dims))
                if axis != nest.reduced_axis and nest.buffer_axis(access, axis) == in_buffer[access.buffer]
            )
            if nest not in in_nest and (axis := next(axes, None)) is not None:
                in_nest[nest] = axis
                for access in nest.accesses:
                    if not access.buffer.data and (target := nest.buffer_axis(access, axis)) is not None:
                        in_buffer.setdefault(access.buffer, target)
    return [replace(nest, member_axis=in_nest.get(nest)) for nest in nests]


def with_tile_axis(nest: Nest) -> Nest:
    """Choose the axis to cut into tiles: the batch's rows if the nest has them, or else one of its own."""
    if nest.row_axis is not None:
        return replace(nest, tile_axis=nest.row_axis)
    lengths = {
        axis: capacity(dim)
        for axis, dim in enumerate(nest.dims)
        if dim != 1 and axis not in (nest.member_axis, nest.reduced_axis)
    }
    columns = len(nest.kernel.shape) - 1
    is_long = lengths.pop(columns, 1) >= _MIN_COLUMNS_TO_TILE
    rows = max(lengths, key=lengths.__getitem__, default=None)
    is_flat = rows is None or lengths[rows] < _MIN_ROWS_TO_TILE
    return replace(nest, tile_axis=columns if is_long and is_flat else rows)


def split_sum(matmul: Matmul, partials: Partials) -> tuple[Matmul, Matmul]:
    """Split a sum over the rows into two matmuls: one writes each block's partial sum, one adds them."""
    (out,), (*leading, columns) = matmul.writes, matmul.shape
    buffer = Buffer((partials, *out.buffer.shape), out.buffer.dtype)
    strides = (*out.strides[:-1], 0, out.strides[-1])
    one = Buffer((), buffer.dtype, data=np.ones((), buffer.dtype).tobytes())
    ones = Access(one, 0, (0,) * len(strides))
    stacked = Access(buffer, 0, (*out.strides[:-1], dense_strides(buffer.shape)[0], out.strides[-1]))
    return (
        replace(matmul, writes=(out._replace(buffer=buffer),)),
        Matmul((*leading, 1, columns), (ones, stacked), (out._replace(strides=strides),), partials),
    )
