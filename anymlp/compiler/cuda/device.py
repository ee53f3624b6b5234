"""What a machine needs from one GPU, through CuPy."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from .cublas import Cublas

COMPILER_OPTIONS = ("-std=c++17",)


class Device:
    """The device must be current whenever this is used."""

    def __init__(self, cupy: Any, cublas_library: Any) -> None:
        self.cupy, self.cublas = cupy, Cublas(cublas_library)
        self._capturing = cupy.cuda.Stream(non_blocking=True)  # the default stream cannot be captured
        self._lock = threading.Lock()

    def address(self, array: Any) -> int:
        if array.device.id != self._capturing.device_id:
            raise ValueError(
                f"compiled for GPU {self._capturing.device_id}, but given an array on {array.device}"
            )
        return int(array.data.ptr)

    def kernel(self, source: str, name: str) -> Any:
        kernel = self.cupy.RawKernel(source, name, COMPILER_OPTIONS)
        kernel.compile()  # now, and not during a capture
        return kernel

    def capture(self, warm_up: Callable[[], None], issue: Callable[[], None], workspace: Any) -> Any:
        """A graph of what `issue` launches. It keeps no array alive, and runs on the stream of its caller.

        `warm_up` runs for real before, because cuBLAS loads its kernels when it first needs them.
        """
        with self._lock:
            if workspace is not None:
                self.cublas.use(self.cupy.cuda.get_current_stream().ptr, self.address(workspace))
                warm_up()
                self.cublas.use(self._capturing.ptr, self.address(workspace))
            with self._capturing as stream:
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
    from cuda.pathfinder import load_nvidia_dynamic_lib

    with cupy.cuda.Device(number):
        return Device(cupy, ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path))
