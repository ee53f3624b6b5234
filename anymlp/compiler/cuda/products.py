"""Which products go to cuBLAS, and how it is to read their operands."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..graph import Dim, Role, capacity
from ..kernels import Access, Buffer, Kernel, Plan, Product
from ..plan import copy_kernel
from .source import serial_steps

# A call of cuBLAS is a launch of its own, and cuts a fused kernel in two. A small product is done in place.
_MOST_SERIAL_STEPS = 128
_MOST_STEPS_OF_ALL_ROWS = 2**20


class Operand(NamedTuple):
    """A row-major matrix, or the transpose of one."""

    access: Access
    transposed: bool
    leading: int  # elements from one stored row to the next
    batch_stride: int


class Gemm(NamedTuple):
    product: Product
    left: Operand
    right: Operand
    out: Operand


def _is_small(product: Product) -> bool:
    steps, rows = serial_steps(product), math.prod(map(capacity, product.shape[:-1]))
    return steps <= _MOST_SERIAL_STEPS and steps * rows <= _MOST_STEPS_OF_ALL_ROWS


def with_plain_operands(plan: Plan) -> Plan:
    """cuBLAS cannot broadcast one number, and a graph fixes its addresses, so it cannot follow a stream."""
    kernels: list[Kernel] = []

    def plain(access: Access, depth: Dim, depth_axis: int) -> Access:
        buffer = access.buffer
        if buffer.data and not buffer.shape:
            strides = [0] * len(access.strides)
            strides[depth_axis] = 1
            return Access(
                Buffer((depth,), buffer.dtype, data=buffer.data * capacity(depth)), 0, tuple(strides)
            )
        if buffer.role is Role.STREAM:
            access = access._replace(buffer=Buffer(buffer.shape, buffer.dtype))
            kernels.append(copy_kernel(buffer, access.buffer))
        return access

    for kernel in plan.kernels:
        if isinstance(kernel, Product) and not _is_small(kernel):
            left, right = kernel.reads
            kernel = replace(kernel, reads=(plain(left, kernel.depth, -1), plain(right, kernel.depth, -2)))
        kernels.append(kernel)
    return plan._replace(kernels=tuple(kernels))


def as_gemm(kernel: Kernel, plan: Plan) -> Gemm | None:
    """None for what is better done, or can only be done, by generated code."""
    if not isinstance(kernel, Product) or _is_small(kernel) or len(kernel.shape) > 3:
        return None
    if any(access.buffer in plan.flowing for access in kernel.reads):
        return None
    rows, columns, depth = map(capacity, (*kernel.shape[-2:], kernel.depth))
    left, right = _operand(kernel.reads[0], rows, depth), _operand(kernel.reads[1], depth, columns)
    out = _operand(kernel.writes[0], rows, columns)
    return Gemm(kernel, left, right, out) if left and right and out else None


def _operand(access: Access, rows: int, columns: int) -> Operand | None:
    *batch, down, along = access.strides
    batch_stride = batch[0] if batch else 0
    for transposed, lines, length, leading, within in [
        (False, rows, columns, down, along),
        (True, columns, rows, along, down),
    ]:
        leading = length if lines == 1 else leading
        if (within == 1 or length == 1) and length <= leading < 2**31 and batch_stride >= 0:
            return Operand(access, transposed, leading, batch_stride)
    return None
