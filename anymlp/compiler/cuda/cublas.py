"""Matmuls as calls of cuBLAS. The handle is our own, because CuPy's refuses to work during a capture."""

import ctypes
import itertools
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from dataclasses import replace
from typing import Any, NamedTuple

from ..graph import DynamicDim, Role, capacity
from ..kernels import BFLOAT16, Access, Buffer, Kernel, Matmul, Plan
from ..plan import copy_kernel

_MAX_WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA recommends for the H100
_MIN_WORKSPACE_BYTES = 2**17

_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, type, leading dimension, batch stride
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
    "cublasGetVersion_v2": (c_void_p, c_void_p),
    "cublasSetStream_v2": (c_void_p, c_void_p),
    "cublasSetWorkspace_v2": (c_void_p, c_void_p, c_size_t),
    "cublasGemmStridedBatchedEx": (
        *(c_void_p, *[c_int] * 5),
        *(c_void_p, *_MATRIX, *_MATRIX),
        *(c_void_p, *_MATRIX),
        *[c_int] * 3,
    ),
    "cublasGemmEx": (
        *(c_void_p, *[c_int] * 5),
        *(c_void_p, *_MATRIX[:3], *_MATRIX[:3]),
        *(c_void_p, *_MATRIX[:3]),
        *[c_int] * 2,
    ),
}
_DATA_TYPES = {"float32": 0, "float64": 1, BFLOAT16: 14}
# For each dtype of the result: that of the scalars, and the compute type.
_RESULTS = {"float32": (ctypes.c_float, 68), "float64": (ctypes.c_double, 70)}
_COMPUTE_TF32, _DEFAULT_ALGORITHM = 77, -1
_STATUSES = {
    1: "NOT_INITIALIZED",
    3: "ALLOC_FAILED",
    7: "INVALID_VALUE",
    8: "ARCH_MISMATCH",
    11: "MAPPING_ERROR",
    13: "EXECUTION_FAILED",
    14: "INTERNAL_ERROR",
    15: "NOT_SUPPORTED",
}


class Matrix(NamedTuple):
    """A row-major matrix, or the transpose of one."""

    access: Access
    transposed: bool
    leading: int  # elements from one stored row to the next


class Gemm(NamedTuple):
    matmul: Matmul
    left: Matrix
    right: Matrix
    out: Matrix

    @property
    def accesses(self) -> tuple[Access, Access, Access]:
        return self.left.access, self.right.access, self.out.access

    @property
    def workspace_bytes(self) -> int:
        """The room for partial results if cuBLAS splits the depth, which grows with the depth."""
        partial_results = min(256, capacity(self.matmul.depth) // 32) * self.out.access.buffer.nbytes
        return min(max(1 << partial_results.bit_length(), _MIN_WORKSPACE_BYTES), _MAX_WORKSPACE_BYTES)


def as_gemm(kernel: Kernel) -> Gemm | None:
    """Describe a kernel as a cuBLAS matmul, or return None if cuBLAS cannot do it."""
    if not isinstance(kernel, Matmul) or any(isinstance(dim, DynamicDim) for dim in kernel.shape[:-3]):
        return None
    rows, columns, depth = map(capacity, (*kernel.shape[-2:], kernel.depth))
    left, right = _matrix(kernel.reads[0], rows, depth), _matrix(kernel.reads[1], depth, columns)
    out = _matrix(kernel.writes[0], rows, columns)
    return Gemm(kernel, left, right, out) if left and right and out else None


def _matrix(access: Access, rows: int, columns: int) -> Matrix | None:
    *stack, down, along = access.strides
    if access.buffer.role is Role.SCALAR or min(stack, default=0) < 0:
        return None
    for transposed, lines, length, leading, within in [
        (False, rows, columns, down, along),
        (True, columns, rows, along, down),
    ]:
        leading = length if lines == 1 else leading
        if (within == 1 or length == 1) and length <= leading < 2**31:
            return Matrix(access, transposed, leading)
    return None


def with_own_operands(plan: Plan, is_gemm: Callable[[Kernel], bool]) -> Plan:
    """Copy the caller's arrays that cuBLAS reads, since a graph fixes the addresses that it is given."""
    kernels: list[Kernel] = []
    copies: dict[Buffer, Buffer] = {}

    def own(access: Access) -> Access:
        buffer = access.buffer
        if buffer.role in (Role.FIXED, Role.STREAM) and buffer not in copies:
            copies[buffer] = Buffer(buffer.shape, buffer.dtype)
            kernels.append(copy_kernel(buffer, copies[buffer]))
        return access._replace(buffer=copies.get(buffer, buffer))

    for kernel in plan.kernels:
        kernel = replace(kernel, reads=tuple(map(own, kernel.reads))) if is_gemm(kernel) else kernel
        kernels.append(kernel)
    return plan._replace(kernels=tuple(kernels))


class Cublas:
    """A cuBLAS handle. It belongs to the device that is current when it is made, and to one caller."""

    def __init__(self, library: Any) -> None:
        self._library, self._handle = library, c_void_p()
        for name, signature in _SIGNATURES.items():
            getattr(library, name).argtypes = signature
        self._call("cublasCreate_v2", ctypes.addressof(self._handle))
        version = c_int()
        self._call("cublasGetVersion_v2", self._handle, ctypes.addressof(version))
        self.major_version = version.value // 10000

    def _call(self, name: str, *args: Any) -> None:
        if status := getattr(self._library, name)(*args):
            raise RuntimeError(f"{name} gave CUBLAS_STATUS_{_STATUSES.get(status, status)}")

    def use(self, stream: int, workspace: int, workspace_bytes: int) -> None:
        self._call("cublasSetStream_v2", self._handle, stream)
        # Setting the stream has discarded the workspace.
        self._call("cublasSetWorkspace_v2", self._handle, workspace, workspace_bytes)

    def multiply(self, gemm: Gemm, address: Callable[[Buffer], int], step_rows: int) -> None:
        """Issue a matmul, as outᵀ = rightᵀ leftᵀ because cuBLAS is column-major."""
        dims = (*gemm.matmul.shape, gemm.matmul.depth)
        *stack, rows, columns, depth = (step_rows if isinstance(dim, DynamicDim) else dim for dim in dims)
        dtype, batch = gemm.out.access.buffer.dtype, stack[-1:]
        scalar, compute_type = _RESULTS[dtype]
        if gemm.matmul.precision and gemm.left.access.buffer.dtype == "float32":
            compute_type = _COMPUTE_TF32
        one, zero = scalar(1), scalar(0)

        def matrix(operand: Matrix, index: tuple[int, ...]) -> tuple[int, ...]:
            buffer, offset, strides = operand.access
            offset += sum(i * stride for i, stride in zip(index, strides, strict=False))
            start = address(buffer) + offset * buffer.itemsize
            return (start, _DATA_TYPES[buffer.dtype], operand.leading, *strides[-3:-2])

        for index in itertools.product(*map(range, stack[:-1])):
            self._call(
                "cublasGemmStridedBatchedEx" if batch else "cublasGemmEx",
                *(self._handle, gemm.right.transposed, gemm.left.transposed, columns, rows, depth),
                *(ctypes.addressof(one), *matrix(gemm.right, index), *matrix(gemm.left, index)),
                *(ctypes.addressof(zero), *matrix(gemm.out, index)),
                *(*batch, compute_type, _DEFAULT_ALGORITHM),
            )
