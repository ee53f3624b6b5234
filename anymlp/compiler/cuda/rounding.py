"""Gives each matmul of a plan the operands that its precision and the device allow.

bfloat16 is only a way to store a float32: a store to such a buffer rounds, and a load widens. A matmul that
allows bfloat16 but keeps float32 operands rounds them to TF32 as it reads them.
"""

from collections.abc import Callable
from dataclasses import replace

from ..graph import COMPARISONS, capacity
from ..kernels import BFLOAT16, Access, Buffer, Gather, Kernel, Loop, Matmul, Plan, indexed_buffers
from ..plan import copy_kernel
from .nests import is_number

_MIN_LENGTH = 16  # of the rows, the columns and the depth: the side of a tensor core's tile


def exact(plan: Plan) -> Plan:
    """Let no matmul round, for a device without tensor cores for it."""
    kernels = (replace(k, precision=None) if isinstance(k, Matmul) else k for k in plan.kernels)
    return plan._replace(kernels=tuple(kernels))


def with_bfloat16_operands(plan: Plan, is_chosen: Callable[[Kernel], bool] = lambda _: True) -> Plan:
    """Let the chosen matmuls read copies in bfloat16, where they allow that.

    The loop that makes an operand stores its copy too, and no float32 if nothing else needs one.
    """
    rounding = {kernel for kernel in plan.kernels if _may_round(kernel) and is_chosen(kernel)}
    if not rounding:
        return plan
    operands = {read.buffer for matmul in rounding for read in matmul.reads}
    needed = {*plan.results} | {
        read.buffer
        for kernel in plan.kernels
        for position, read in enumerate(kernel.reads)
        if kernel not in rounding and not _takes_only_sign(kernel, position)
    }
    copies: dict[Buffer, Buffer] = {}  # of what each buffer holds at this point of the step
    kernels: list[Kernel] = []

    def copy_of(access: Access) -> Access:
        return access._replace(buffer=copies.get(access.buffer, access.buffer))

    for kernel in plan.kernels:
        for buffer in (read.buffer for read in kernel.reads if kernel in rounding):
            if buffer not in copies:
                copies[buffer] = Buffer(buffer.shape, BFLOAT16)
                kernels.append(copy_kernel(buffer, copies[buffer]))
        reads = tuple(
            copy_of(read) if kernel in rounding or _takes_only_sign(kernel, position) else read
            for position, read in enumerate(kernel.reads)
        )
        writes: list[tuple[int, Access]] = []  # each with the position of the write that it stands for
        for position, write in enumerate(kernel.writes):
            buffer = write.buffer
            copies.pop(buffer, None)
            keeps_float32 = buffer not in operands or buffer in needed or buffer.role
            if buffer in operands and _can_store_copy(kernel, position, bool(keeps_float32)):
                copies[buffer] = Buffer(buffer.shape, BFLOAT16)
                writes.append((position, copy_of(write)))
            if keeps_float32 or buffer not in copies:
                writes.append((position, write))
        kernel = replace(kernel, reads=reads, writes=tuple(write for _, write in writes))
        if isinstance(kernel, Loop):
            kernel = replace(kernel, stores=tuple(kernel.stores[position] for position, _ in writes))
        kernels.append(kernel)
    return plan._replace(kernels=tuple(kernels))


def _may_round(kernel: Kernel) -> bool:
    return (
        isinstance(kernel, Matmul)
        and kernel.precision == "bf16"
        and min(map(capacity, (*kernel.shape[-2:], kernel.depth))) >= _MIN_LENGTH
        and not any(is_number(read.buffer) for read in kernel.reads)
    )


def _can_store_copy(kernel: Kernel, position: int, beside_float32: bool) -> bool:
    if isinstance(kernel, Loop):
        return not (kernel.stores[position].reduction or kernel.writes[position].buffer.is_joined)
    return isinstance(kernel, Gather) and not beside_float32


def _takes_only_sign(kernel: Kernel, read: int) -> bool:
    """Whether a loop only compares a read with 0, as ReLU's derivative does. Rounding keeps the answer."""
    if not isinstance(kernel, Loop) or kernel.reads[read].buffer in indexed_buffers(kernel):
        return False
    body = kernel.body
    load = next(place for place, each in enumerate(body) if (each.op, each.detail) == ("load", read))
    zeros = {place for place, each in enumerate(body) if each.op == "constant" and not any(each.detail)}
    return all(store.value != load for store in kernel.stores) and all(
        each.op in COMPARISONS and zeros.intersection(each.args) for each in body if load in each.args
    )
