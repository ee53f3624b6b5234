"""Stand-ins for CuPy and cuBLAS, under which the CUDA target's own code and kernel text run on the host.

They show the indexing, the argument order and what a graph freezes. They do not show the driver's behaviour.
"""

import ctypes
import functools
import shutil
import subprocess
import sys
import tempfile
from ctypes import CFUNCTYPE, c_int, c_longlong, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from anymlp.compiler.cuda.device import Device
from anymlp.compiler.cuda.machine import CudaMachine

_captured = {}  # for each stream that is capturing, its work so far
_current = []  # the stack of `with stream`


def _submit(stream, work):
    _captured[stream].append(work) if stream in _captured else work()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr = id(self)

    def __enter__(self):
        _current.append(self)
        return self

    def __exit__(self, *error):
        _current.pop()

    def begin_capture(self):
        _captured[self.ptr] = []

    def end_capture(self):
        work = _captured.pop(self.ptr)
        return SimpleNamespace(launch=lambda: [each() for each in work])


_current.append(Stream())


@functools.cache
def _build(source):
    with tempfile.TemporaryDirectory() as folder:
        header, library = Path(__file__).with_name("host.h"), f"{folder}/kernels.so"
        options = [
            "-shared",
            "-fPIC",
            "-fno-gnu-unique",
            "-fsanitize=undefined",
            "-fsanitize-undefined-trap-on-error",
        ]
        command = ["g++", *options, "-include", header, "-o", library, "-x", "c++", "-"]
        subprocess.run(command, input=source, text=True, check=True)
        return ctypes.CDLL(library)


class RawKernel:
    def __init__(self, source, name, options):
        self.source, self.name = source, name

    def compile(self):
        self.library = _build(self.source)

    def __call__(self, grid, block, arguments):
        memory, *numbers = arguments
        assert [type(number) for number in numbers] == [np.int32] * 2  # CuPy passes them unchecked
        frozen = (
            getattr(self.library, self.name),
            *grid,
            *block,
            c_void_p(memory.ctypes.data),
            *map(int, numbers),
        )

        def work():
            assert self.library.launch(*frozen) == 0

        _submit(_current[-1].ptr, work)


def _asarray(array):
    assert not _captured, "the host cannot copy during a capture"
    return np.array(array)


CUPY = SimpleNamespace(
    ndarray=np.ndarray,
    empty=lambda shape, dtype: np.full(shape, 255 if dtype == np.uint8 else np.nan, dtype),  # NaN either way
    asarray=_asarray,
    isfinite=np.isfinite,
    concatenate=np.concatenate,
    RawKernel=RawKernel,
    cuda=SimpleNamespace(Stream=Stream, get_current_stream=lambda: _current[-1]),
)


class HostCublas:
    """The C functions, declared as in cublas_api.h, over column-major matrices."""

    def __init__(self):
        self.stream = self.workspace = None
        self.compute_types = []
        p, i, n = c_void_p, c_int, c_longlong
        self.cublasCreate_v2 = CFUNCTYPE(i, p)(lambda handle: 0)
        self.cublasSetStream_v2 = CFUNCTYPE(i, p, p)(lambda _, stream: self._set(stream, None))
        self.cublasSetWorkspace_v2 = CFUNCTYPE(i, p, p, c_size_t)(
            lambda _, at, size: self._set(self.stream, at)
        )
        self.cublasGemmEx = CFUNCTYPE(i, p, i, i, i, i, i, p, p, i, i, p, i, i, p, p, i, i, i, i)(
            self._single
        )
        self.cublasGemmStridedBatchedEx = CFUNCTYPE(
            i, p, i, i, i, i, i, p, p, i, i, n, p, i, i, n, p, p, i, i, n, i, i, i
        )(self._batched)

    def _set(self, stream, workspace):
        self.stream, self.workspace = stream, workspace
        return 0

    def _single(self, *args):
        return self._batched(*args[:10], 0, *args[10:13], 0, *args[13:17], 0, 1, *args[17:])

    def _batched(self, handle, turn_a, turn_b, m, n, k, alpha, *args):
        a, b, beta, c, (batch, compute, algorithm) = args[:4], args[4:8], args[8], args[9:13], args[13:]
        scalar = {(0, 68): ctypes.c_float, (0, 77): ctypes.c_float, (1, 70): ctypes.c_double}[c[1], compute]
        assert a[1] == b[1] == c[1]
        assert self.workspace
        assert (scalar.from_address(alpha).value, scalar.from_address(beta).value, algorithm) == (1, 0, -1)
        self.compute_types.append(compute)

        def matrices(address, _, leading, stride, rows, columns):
            assert leading >= rows
            start = np.ctypeslib.as_array((scalar * 1).from_address(address))
            strides = np.array([stride, 1, leading]) * start.itemsize
            return np.lib.stride_tricks.as_strided(start, (batch, rows, columns), strides)

        left = matrices(*a, k, m).mT if turn_a else matrices(*a, m, k)
        right = matrices(*b, n, k).mT if turn_b else matrices(*b, k, n)
        out = matrices(*c, m, n)

        def work():
            with np.errstate(all="ignore"):
                out[...] = left @ right

        _submit(self.stream, work)
        return 0


class HostDevice(Device):
    def __init__(self):
        if sys.platform != "linux" or not shutil.which("g++"):
            pytest.skip("running CUDA kernels on the host needs Linux and g++")
        self.library = HostCublas()
        super().__init__(CUPY, self.library)

    def address(self, array):
        return array.ctypes.data

    def make_machine(self, graph, backend=None, tf32=False, most_steps=1):
        return CudaMachine(graph, self, most_steps, tf32=tf32)
