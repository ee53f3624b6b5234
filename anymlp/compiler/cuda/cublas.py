"""A cuBLAS handle of our own, because CuPy refuses to use its handle while a graph is being captured."""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_longlong, c_size_t, c_void_p
from typing import Any

from ..graph import Free
from ..kernels import Access
from .products import Gemm, Operand

WORKSPACE_BYTES = 32 * 2**20  # what NVIDIA recommends for the H100

_MATRIX = (c_void_p, c_int, c_int, c_longlong)  # address, type, leading dimension, batch stride
_SIGNATURES = {
    "cublasCreate_v2": (c_void_p,),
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
_FORMATS = {"float32": (ctypes.c_float, 0, 68), "float64": (ctypes.c_double, 1, 70)}  # data and compute types
_COMPUTE_TF32, _DEFAULT_ALGORITHM, _ALLOCATION_FAILED = 77, -1, 3


class Cublas:
    """It belongs to the device that is current when it is made, and serves one caller at a time."""

    def __init__(self, library: Any) -> None:
        self._library, self._handle = library, c_void_p()
        for name, signature in _SIGNATURES.items():
            getattr(library, name).argtypes = signature
        self._call("cublasCreate_v2", ctypes.addressof(self._handle))

    def _call(self, name: str, *args: Any) -> None:
        status = getattr(self._library, name)(*args)
        if status:
            raise (MemoryError if status == _ALLOCATION_FAILED else RuntimeError)(
                f"{name} gave status {status}"
            )

    def use(self, stream: int, workspace: int) -> None:
        self._call("cublasSetStream_v2", self._handle, stream)
        # Setting the stream has discarded the workspace.
        self._call("cublasSetWorkspace_v2", self._handle, workspace, WORKSPACE_BYTES)

    def multiply(self, gemm: Gemm, address: Callable[[Access], int], step_rows: int, tf32: bool) -> None:
        """cuBLAS is column-major, so it is asked for outᵀ = rightᵀ leftᵀ."""
        dims = (*gemm.product.shape, gemm.product.depth)
        *batch, rows, columns, depth = (step_rows if isinstance(dim, Free) else dim for dim in dims)
        dtype = gemm.out.access.buffer.dtype
        scalar, data_type, compute_type = _FORMATS[dtype]
        one, zero = scalar(1), scalar(0)

        def matrix(operand: Operand) -> tuple[int, ...]:
            return (address(operand.access), data_type, operand.leading, *[operand.batch_stride] * len(batch))

        self._call(
            "cublasGemmStridedBatchedEx" if batch else "cublasGemmEx",
            *(self._handle, gemm.right.transposed, gemm.left.transposed, columns, rows, depth),
            *(ctypes.addressof(one), *matrix(gemm.right), *matrix(gemm.left)),
            *(ctypes.addressof(zero), *matrix(gemm.out)),
            *(*batch, _COMPUTE_TF32 if tf32 and dtype == "float32" else compute_type, _DEFAULT_ALGORITHM),
        )
