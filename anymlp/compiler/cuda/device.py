"""One GPU, through CuPy: its limits, its compiled kernels, cuBLAS and the capture of CUDA graphs."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from ..graph import NotCompilable
from .cublas import Cublas
from .program import ADVANCE, CudaProgram
from .schedules import Limits

COMPILER_OPTIONS = ("-std=c++17",)
_CACHED_MODULES = 64


class Device:
    """A GPU. It must be CuPy's current device whenever this object is used."""

    def __init__(self, cupy: Any) -> None:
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
        self.kernels = functools.lru_cache(_CACHED_MODULES)(self._compile)

    def open_cublas(self) -> Cublas:
        with self.lock:
            return self._cublas

    @functools.cached_property
    def _cublas(self) -> Cublas:
        try:
            from cuda.pathfinder import load_nvidia_dynamic_lib

            return Cublas(ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path))
        except (ImportError, OSError, RuntimeError, AttributeError) as error:
            raise NotCompilable(f"cuBLAS could not be opened: {error}") from error

    def address(self, array: Any) -> int:
        if array.data.device_id != self._number:
            raise ValueError(f"compiled for GPU {self._number}, but given an array on {array.device}")
        return int(array.data.ptr)

    def _compile(self, program: CudaProgram) -> dict[str, Any]:
        """Compile a program and return its kernels by name. They load now, and not during a capture."""
        shared_bytes = {ADVANCE: 0} | {launch.name: launch.shared_bytes for launch in program.launches}
        try:
            module = self.cupy.RawModule(code=program.source, options=COMPILER_OPTIONS)
            kernels = {name: module.get_function(name) for name in shared_bytes}
            for name, kernel in kernels.items():
                kernel.max_dynamic_shared_size_bytes = shared_bytes[name]
        except (self.cupy.cuda.compiler.CompileException, ImportError, OSError, RuntimeError) as error:
            raise NotCompilable(f"the CUDA kernels could not be built: {error}") from error
        return kernels

    def capture(self, issue: Callable[[], None]) -> Any:
        """Capture what `issue` launches as a CUDA graph. The graph keeps no array alive."""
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
