"""One GPU, through CuPy: its limits, its compiled kernels, cuBLAS and the capture of CUDA graphs."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from ...backends import out_of_memory
from ..graph import NotCompilable
from .cublas import Cublas
from .program import ADVANCE, CHECK, CudaProgram
from .schedules import Limits

COMPILER_OPTIONS = ("-std=c++17",)
_CAPTURE_ATTEMPTS = 4


class Device:
    """A GPU. It must be CuPy's current device whenever this object is used."""

    def __init__(self, cupy: Any) -> None:
        if cupy.cuda.runtime.is_hip:
            raise NotCompilable("the kernels are for NVIDIA's GPUs, and this CuPy is built for ROCm")
        self.cupy, current = cupy, cupy.cuda.Device()
        self._number, attributes = current.id, current.attributes
        self.limits = Limits(
            attributes["MultiProcessorCount"],
            attributes["MaxSharedMemoryPerBlockOptin"],
            int(current.compute_capability) >= 80,
        )
        self.schedule: str | None = None  # tests and benchmarks name one, in place of the choice by shape
        self.lock = threading.RLock()  # around a capture, and around calls of cuBLAS
        # The default stream cannot be captured.
        self._capturing, self.second_branch = (cupy.cuda.Stream(non_blocking=True) for _ in range(2))

    @contextlib.contextmanager
    def building(self, failure: str) -> Iterator[None]:
        """Turn what goes wrong in here into NotCompilable, but for a lack of memory, which may pass."""
        try:
            yield
        except (
            self.cupy.cuda.compiler.CompileException,
            ImportError,
            OSError,
            RuntimeError,
            AttributeError,
        ) as error:
            if any(name in str(error) for name in ("OUT_OF_MEMORY", "ALLOC_FAILED", "MemoryAllocation")):
                raise out_of_memory(self._number, f"{failure}: {error}.") from error
            raise NotCompilable(f"{failure}: {error}") from error

    @functools.cached_property
    def cublas(self) -> Cublas:
        """The device's one handle, for whoever holds the lock."""
        from cuda.pathfinder import load_nvidia_dynamic_lib

        path = load_nvidia_dynamic_lib("cublas").abs_path
        cublas, cuda = Cublas(ctypes.CDLL(path)), self.cupy.cuda.runtime.runtimeGetVersion() // 1000
        if cublas.major_version != cuda:
            raise RuntimeError(
                f"{path} is of CUDA {cublas.major_version}, but CuPy is built for CUDA {cuda}. "
                "Install only one CUDA version's packages, PyTorch's included"
            )
        return cublas

    def address(self, array: Any) -> int:
        if array.data.device_id != self._number:
            raise ValueError(f"compiled for GPU {self._number}, but given an array on {array.device}")
        return int(array.data.ptr)

    def kernels(self, program: CudaProgram) -> dict[str, Any]:
        """Return a program's kernels by name. They load now, and not during a capture.

        CuPy compiles each source once, and keeps its code on the device until the process ends.
        """
        shared_bytes = {ADVANCE: 0, CHECK: 0} | {name: nbytes for name, _, nbytes in program.launches}
        with self.building("the CUDA kernels could not be built"):
            module = self.cupy.RawModule(code=program.source, options=COMPILER_OPTIONS)
            kernels = {name: module.get_function(name) for name in shared_bytes}
            for name, kernel in kernels.items():
                kernel.max_dynamic_shared_size_bytes = shared_bytes[name]
        return kernels

    def capture(self, issue: Callable[[], None]) -> Any:
        """Capture what `issue` launches as a CUDA graph. The graph keeps no array alive."""
        for _ in range(_CAPTURE_ATTEMPTS - 1):
            # Another thread that waits for the whole device spoils a capture.
            with contextlib.suppress(RuntimeError):
                return self._capture(issue)
        return self._capture(issue)

    def _capture(self, issue: Callable[[], None]) -> Any:
        with self.lock, self._capturing as stream:
            try:
                stream.begin_capture()
                issue()
            except BaseException:
                with contextlib.suppress(RuntimeError):  # a capture that has failed also fails to end
                    stream.end_capture()
                raise
            return stream.end_capture()


@functools.cache
def open_device(number: int) -> Device:
    import cupy

    with cupy.cuda.Device(number):
        return Device(cupy)
