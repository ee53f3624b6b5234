"""Finds an array library and a device, moves arrays, and wraps what the Array API does not cover."""

import contextlib
import functools
import importlib
import itertools
import math
import os
import platform
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import array_api_compat as compat
import numpy as np

from . import cgroups

# The standard has no static types yet.
Array = Any
Namespace = Any

_MODULES = {
    "numpy": "array_api_compat.numpy",
    "cupy": "array_api_compat.cupy",
    "torch": "array_api_compat.torch",
    "jax": "jax.numpy",
}
_NAMES = {module: name for name, module in _MODULES.items()} | {name: name for name in _MODULES}
_UPLOAD_PIECE_BYTES = 2**22
_REDUCTION_GROUP = 256  # rows that `over_rows` reduces together
_DLPACK_CUDA = (2, 13)  # DLPack's device types for CUDA memory and for managed memory
_CUPY_ADVICE = (
    "The 'cupy' backend needs an NVIDIA GPU with its driver, and CuPy: install anymlp's 'cuda13' extra "
    "or run pip install 'cupy-cuda13x[ctk]' (for CUDA 12 or a V100, 'cuda12' or 'cupy-cuda12x[ctk]')."
)


class BackendUnavailable(ImportError, ValueError):
    """The library, or the hardware that it needs, is not on this machine."""


@dataclass(frozen=True, eq=False)
class Backend:
    """An Array API namespace and one of its devices."""

    name: str
    xp: Namespace
    device: Any

    def __str__(self) -> str:
        return "numpy" if self.is_numpy else f"{self.name} ({self.device})"

    @functools.cached_property
    def is_numpy(self) -> bool:
        return self.name == "numpy"

    @functools.cached_property
    def is_cupy(self) -> bool:
        return self.name == "cupy"

    @functools.cached_property
    def on_host(self) -> bool:
        """Whether its arrays are known to lie in the host's memory."""
        if self.name == "torch":
            return bool(self.device.type == "cpu")
        return self.is_numpy or (self.name == "jax" and getattr(self.device, "platform", "") == "cpu")

    @functools.cached_property
    def has_float64(self) -> bool:
        if self.name in ("numpy", "cupy"):
            return True
        if self.name == "torch":
            return bool(self.device.type != "mps")
        return "float64" in self.xp.__array_namespace_info__().dtypes(device=self.device)

    @property
    def widest_float(self) -> str:
        return "float64" if self.has_float64 else "float32"

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def float_name(self, dtype: Any) -> str:
        """Return the name of a float dtype, however it is spelled, if the device has it."""
        names = [name for name in ("float32", "float64") if _is_dtype(dtype, name, self.xp)]
        if not names:
            raise ValueError(f"dtype must be 'float32' or 'float64', not {dtype!r}")
        if names == ["float64"] and not self.has_float64:
            hint = ": call jax.config.update('jax_enable_x64', True) first" if self.name == "jax" else ""
            raise ValueError(f"{self} has no float64{hint}")
        return names[0]

    def address(self) -> tuple[str, str]:
        """Return text by which `find_again` finds this backend in another process."""
        return self.name, str(self.device.id if self.is_cupy else self.device)

    def holds(self, array: Array) -> bool:
        if self.is_numpy:
            return isinstance(array, np.ndarray)
        return isinstance(array, self._array_type) and compat.device(array) == self.device

    @functools.cached_property
    def _array_type(self) -> type:
        return type(self.xp.empty(0, device=self.device))

    def active(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context for computing here: CuPy uses the current device, wherever its arrays are."""
        if self.name == "jax":  # by default, JAX rounds float32 matmuls on a GPU
            return importlib.import_module("jax").default_matmul_precision("highest")
        return _on_gpu(self.device.id) if self.is_cupy else contextlib.nullcontext()

    def computing(self, waits: bool = False) -> contextlib.AbstractContextManager[Any]:
        """Like `active`, without NumPy's warnings: what is not finite is found, and reported by name.

        With `waits`, all results are complete at the end, so that any stream may read them next.
        """
        return np.errstate(all="ignore") if self.is_numpy else self._computing(waits)

    @contextlib.contextmanager
    def _computing(self, waits: bool) -> Iterator[None]:
        with self.active(), np.errstate(all="ignore"):
            try:
                yield
            finally:
                if waits:
                    self.finish()

    def put(self, array: Array, dtype: str | None = None) -> Array:
        """Convert any array to one of this backend. It may share memory with the original."""
        if self.is_numpy:
            laid_out = np.asarray(array if type(array) is np.ndarray else to_host(array), dtype, "C")
            return laid_out if laid_out.flags.aligned else laid_out.copy()
        with self.active():
            if self.holds(array):
                array = array if dtype is None else self.xp.astype(array, self.dtype(dtype), copy=False)
                return self.xp.asarray(array, order="C") if self.is_cupy else array
            if self.is_cupy and isinstance(array, np.ndarray) and array.nbytes > _UPLOAD_PIECE_BYTES:
                return self._in_pieces(array, dtype)
            # PyTorch refuses negative strides and warns about read-only memory.
            return self.xp.asarray(_host_array(array, dtype, ["C", "A", "W"]), device=self.device)

    def take_back(self, result: Array, dtype: str | None = None) -> Array:
        """Convert a result to the caller's kind of array, which is this backend's.

        If the caller's array was on the GPU that has the result, it shares the memory, by DLPack.
        """
        dtype = dtype if self.has_float64 else "float32"
        if self.on_host or self.is_cupy or not compat.is_cupy_array(result):
            return self.put(result, dtype)
        with result.device:
            return self.xp.from_dlpack(result.astype(dtype or result.dtype, "C", copy=False))

    def _in_pieces(self, array: Array, dtype: str | None) -> Array:
        """Upload in pieces: CuPy's `asarray` would pin host memory for all of it, and never free that."""
        placed = self.xp.empty(array.shape, dtype=dtype or array.dtype)
        rows = max(1, _UPLOAD_PIECE_BYTES * len(array) // array.nbytes)
        for start in range(0, len(array), rows):
            placed[start : start + rows].set(
                _host_array(array[start : start + rows], placed.dtype, ["C", "A"])
            )
        return placed

    def copy(self, array: Array, dtype: str | None = None) -> Array:
        """Like `put`, in memory of its own."""
        if not self.holds(array):
            return self.put(np.array(to_host(array), dtype, order="C"))
        if self.is_numpy:
            return np.array(array, dtype, order="C")
        with self.active():
            wanted = array.dtype if dtype is None else self.dtype(dtype)
            return self.put(self.xp.astype(array, wanted, copy=True))

    def join(self, blocks: Iterable[Array], rows: int) -> Array:
        """Concatenate blocks that have this many rows in total."""
        return self.join_each(([block] for block in blocks), rows)[0]

    def join_each(self, groups: Iterable[Iterable[Array]], rows: int) -> list[Array]:
        """Concatenate the first blocks of all groups, the second ones, and so on.

        NumPy and CuPy keep only one group beside the results.
        """
        remaining = iter(groups)
        first = list(next(remaining))
        if first[0].shape[0] == rows:
            return first
        if not (self.is_numpy or self.is_cupy):
            return [self.xp.concat(blocks) for blocks in zip(first, *remaining, strict=True)]
        joined, done = [self.xp.empty((rows, *block.shape[1:]), dtype=block.dtype) for block in first], 0
        for group in itertools.chain([first], remaining):
            for whole, block in zip(joined, group, strict=True):
                whole[done : done + len(block)] = block
            done += len(block)
        return joined

    def staging(self, rows: int, like: Array) -> Array:
        """Allocate host memory for `rows` rows of this table. For a GPU it is pinned, to upload faster."""
        empty = importlib.import_module("cupyx").empty_pinned if self.is_cupy else np.empty
        return empty((rows, like.shape[1]), to_host(like).dtype)

    def upload(self, arrays: list[Array]) -> list[Array]:
        """Copy host arrays to this backend, without waiting for its queued work. Any thread may call it."""
        if not self.is_cupy:
            return arrays if self.is_numpy else [self.copy(array) for array in arrays]
        with self.active(), self._side_stream as stream:
            uploaded = [self.xp.asarray(array) for array in arrays]
            stream.synchronize()
        return uploaded

    @functools.cached_property
    def _side_stream(self) -> Any:
        return importlib.import_module("cupy").cuda.Stream(non_blocking=True)

    def finish(self) -> None:
        """Wait for the work that this thread has queued. The arrays are then safe on any other stream."""
        if self.is_cupy:
            self._current_stream().synchronize()

    def throttle(self) -> Callable[[], None]:
        """Return a function to call after queueing each piece of work, which waits for the previous piece.

        The GPU stays busy, and the host, which checks the time and Ctrl-C, is at most two pieces ahead.
        """
        events = []

        def wait() -> None:
            if self.is_cupy:
                events.append(self._current_stream().record())
                if len(events) > 1:
                    events.pop(0).synchronize()

        return wait

    def _current_stream(self) -> Any:
        return sys.modules["cupy"].cuda.get_current_stream(self.device.id)

    def is_capturing(self) -> bool:
        """Whether work is being captured as a CUDA graph, and so cannot be waited for."""
        return self.is_cupy and self._current_stream().is_capturing()

    def require_no_capture(self) -> None:
        """Refuse to compile or to upload during the caller's capture."""
        if self.is_capturing():
            raise RuntimeError(
                "this call must first compile or upload, which a capture forbids: make the same call, with "
                "as many rows, once before the capture"
            )

    def keeping_memory(self, kept: list[Any]) -> contextlib.AbstractContextManager[Any]:
        """Return a context that adds CuPy's allocations to `kept`: a CUDA graph keeps no array alive."""
        cuda = sys.modules["cupy"].cuda
        allocate = cuda.get_allocator()

        def keep(nbytes: int) -> Any:
            kept.append(memory := allocate(nbytes))
            return memory

        return cuda.using_allocator(keep)

    def memory(self) -> float:
        """Return the device's memory in bytes, or infinity if that is unknown."""
        if self.is_cupy:
            return float(self.device.mem_info[1])
        return host_memory() if self.on_host else math.inf

    def available_memory(self) -> float:
        """Return the bytes that new arrays can take. A GPU cannot swap, so only its free memory counts."""
        if not self.is_cupy:
            return self.memory()
        with self.active():
            pool = importlib.import_module("cupy").get_default_memory_pool()
            allowed = (pool.get_limit() or math.inf) - pool.used_bytes()
            return float(min(allowed, self.device.mem_info[0] + pool.free_bytes()))


class QueuedWork:
    """Keeps objects alive until the GPU has done the work that reads them: deleting it waits for that work.

    CuPy hands freed memory out again at once, whatever another stream has yet to read there.
    """

    def __init__(self, *read: Any) -> None:
        self._events: dict[int, Any] = {}  # the latest event of each stream
        weakref.finalize(self, self._wait, self._events, read).atexit = False

    def note(self) -> None:
        """Record an event after the work that is queued on the current stream."""
        cuda = sys.modules["cupy"].cuda
        stream = cuda.get_current_stream()
        if stream.ptr not in self._events:
            self._events[stream.ptr] = cuda.Event(disable_timing=True)
        self._events[stream.ptr].record(stream)

    @staticmethod
    def _wait(events: dict[int, Any], read: Any) -> None:
        for event in events.values():
            if not event.done:
                event.synchronize()


class OutOfDeviceMemory(MemoryError):
    """The GPU's memory ran out. The network keeps its last whole state."""


def out_of_memory(gpu: int, cause: object) -> OutOfDeviceMemory:
    return OutOfDeviceMemory(
        f"GPU {gpu} is out of memory ({cause}) The network is still usable: "
        "try a smaller batch_size, fewer rows in a call or smaller layers, or free other arrays."
    )


@contextlib.contextmanager
def _on_gpu(number: int) -> Iterator[None]:
    cupy = sys.modules["cupy"]
    try:
        with cupy.cuda.Device(number):  # a new object each time: one must not be entered by two threads
            yield
    except cupy.cuda.memory.OutOfMemoryError as error:
        raise out_of_memory(number, error) from error


def _host_array(array: Array, dtype: Any, flags: Any) -> Array:
    return np.require(to_host(array), dtype, flags)


def _is_dtype(dtype: Any, name: str, xp: Namespace) -> bool:
    if type(dtype) is type(xp.float32) and dtype == getattr(xp, name, None):
        return True
    with contextlib.suppress(TypeError, ValueError):
        return dtype is not None and np.dtype(dtype) == name
    return False


def host_memory() -> float:
    """Return the bytes of RAM that this process may take: the machine's, or its container's."""
    return min(_physical_memory(), cgroups.memory_limit())


@functools.cache
def _physical_memory() -> float:
    if sys.platform == "win32":
        import psutil

        return psutil.virtual_memory().total
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def find(backend: str | Namespace, device: Any = None) -> Backend:
    """Return the backend for a name or a namespace, on `device` or else on the library's current device."""
    if isinstance(backend, str) and backend not in _MODULES:
        raise ValueError(
            f"backend must be an Array API namespace or one of {list(_MODULES)}, not {backend!r}"
        )
    label = backend if isinstance(backend, str) else getattr(backend, "__name__", type(backend).__name__)
    known = isinstance(backend, str) or (isinstance(backend, type(np)) and label in _NAMES)
    if not known and not all(hasattr(backend, name) for name in ("asarray", "matmul", "astype")):
        raise TypeError(f"backend must be a name or an Array API namespace, not {backend!r}")
    name = _NAMES[label] if known else f"<{label}>" if label in _NAMES else label
    xp: Namespace = _import(name) if known else backend
    try:
        if name == "cupy" and isinstance(device, int):
            device = importlib.import_module("cupy").cuda.Device(device)
        probe = xp.asarray(np.zeros(1, np.float32), device=device)
    except Exception as error:  # each library has its own way to refuse a device
        hint = " (give its number, such as device=1)" if name == "cupy" and isinstance(device, str) else ""
        raise ValueError(f"{name} cannot use the device {device!r}{hint}: {error}") from error
    return Backend(name, xp, compat.device(probe))


def find_again(address: Sequence[str], dtype: str) -> Backend:
    """Return the backend with this address, or else its default device, or else NumPy."""
    name, device = address
    try:
        backend = find(name if name in _MODULES else importlib.import_module(name))
        with contextlib.suppress(ValueError, StopIteration):
            if name in ("cupy", "torch"):
                backend = find(name, int(device) if name == "cupy" else device)
            else:
                devices = backend.xp.__array_namespace_info__().devices()
                backend = find(backend.xp, next(known for known in devices if str(known) == device))
        backend.float_name(dtype)
    except (ImportError, ValueError):
        return host()
    return backend


def _import(name: str) -> Namespace:
    advice = _CUPY_ADVICE if name == "cupy" else f"The {name!r} backend needs the package {name}."
    try:
        if name == "cupy" and not importlib.import_module("cupy").is_available():
            raise BackendUnavailable(advice)
        return importlib.import_module(_MODULES[name])
    except ImportError as error:
        raise BackendUnavailable(advice) from error


@functools.cache
def host() -> Backend:
    return find("numpy")


def is_foreign(array: Any) -> bool:
    """Whether this is an array of an Array API library other than NumPy."""
    return (
        not isinstance(array, (np.ndarray, np.generic))
        and compat.is_array_api_obj(array)
        and (not compat.is_pydata_sparse_array(array) and not compat.is_dask_array(array))
    )


def of(array: Any) -> Backend:
    """Return the backend that holds an array. Lists, frames and the like belong to NumPy."""
    if not is_foreign(array):
        return host()
    xp = compat.array_namespace(array)
    return Backend(_NAMES.get(xp.__name__, xp.__name__), xp, compat.device(array))


_COMMUNICATORS: dict[tuple[Any, ...], Any] = {}


def nccl_all_reduce(
    backend: Backend, rank: int, share: Callable[[str, Any], list[Any]]
) -> Callable[[Array], None] | None:
    """Make an in-place all-reduce through NCCL, or None unless every rank has NCCL and a GPU of its own.

    A communicator takes seconds to make, so the same processes on the same GPUs use theirs again.
    """
    gpu = None
    if backend.is_cupy:
        cuda, nccl = (importlib.import_module(name) for name in ("cupy.cuda", "cupy.cuda.nccl"))
        gpu = (platform.node(), backend.device.pci_bus_id) if nccl.available else None
    gpus, _ = group = tuple(zip(*share("GPUs", (gpu, os.getpid())), strict=True))
    if None in gpus or len(set(gpus)) < len(gpus):
        return None
    if not all(share("known communicators", group in _COMMUNICATORS)):
        key = share("NCCL's key", None if rank else nccl.get_unique_id())[0]
        with backend.active():
            _COMMUNICATORS[group] = nccl.NcclCommunicator(len(gpus), key, rank)
    communicator = _COMMUNICATORS[group]

    def all_reduce(array: Array) -> None:
        kind = nccl.NCCL_FLOAT32 if array.dtype == np.float32 else nccl.NCCL_FLOAT64
        with backend.active():
            start, stream = array.data.ptr, cuda.get_current_stream().ptr
            communicator.allReduce(start, start, array.size, kind, nccl.NCCL_SUM, stream)

    return all_reduce


def over_rows(reduce: Callable[..., Array], x: Array) -> Array:
    """Return `reduce(x, axis=-2, keepdims=True)`, for `xp.sum`, `xp.min` or `xp.max`.

    CuPy parallelises a reduction over the columns only. Reducing groups of rows first keeps the GPU busy.
    """
    while type(x) is not np.ndarray and compat.is_cupy_array(x) and x.shape[-2] > 4 * _REDUCTION_GROUP:
        *leading, rows, columns = x.shape
        whole = rows - rows % _REDUCTION_GROUP
        groups = reduce(x[..., :whole, :].reshape(*leading, -1, _REDUCTION_GROUP, columns), axis=-2)
        x = (
            groups
            if whole == rows
            else compat.array_namespace(x).concat([groups, x[..., whole:, :]], axis=-2)
        )
    return reduce(x, axis=-2, keepdims=True)


def extremes(array: Array) -> tuple[float, float]:
    """Return the smallest and the largest entry of a NumPy array. Both are NaN if any entry is."""
    return float(array.item(array.argmin())), float(array.item(array.argmax()))  # quicker than min and max


def nan_unless_finite(xp: Namespace, x: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Sum to 0 where all entries are finite, and to NaN elsewhere. Such sums add up without a transfer."""
    return xp.sum(x * 0, axis=axis)


def triangular_factor(xp: Namespace, matrix: Array) -> Array:
    """Return the R of a QR decomposition. The Array API always computes Q too, which doubles the time."""
    name = _NAMES.get(xp.__name__)
    if name in ("numpy", "cupy"):
        return importlib.import_module(name).linalg.qr(matrix, mode="r")
    return xp.linalg.qr(matrix).R


def is_jax_tracer(array: Any) -> bool:
    return "jax" in sys.modules and isinstance(array, sys.modules["jax"].core.Tracer)


def tracks_gradient(array: Any) -> bool:
    """Whether PyTorch expects derivatives of whatever is computed from this array."""
    if type(array) is np.ndarray or not compat.is_torch_array(array):
        return False
    torch = sys.modules["torch"]
    has_tangent = torch.autograd.forward_ad.unpack_dual(array).tangent is not None
    return bool(has_tangent or (array.requires_grad and torch.is_grad_enabled()))


def detached(array: Array) -> Array:
    """Detach a foreign array from autograd, and cast bfloat16 and float8 to float32."""
    if compat.is_torch_array(array):
        array = array.detach()
    if "bfloat16" in str(array.dtype) or "float8" in str(array.dtype):
        xp = compat.array_namespace(array)
        return xp.astype(array, xp.float32)
    return array


def as_cupy(data: Any) -> Any:
    """View another library's array on a CUDA GPU as CuPy's, if CuPy is loaded. Return all else as it is.

    The current stream then waits for the work that the other library has queued on the array.
    """
    cupy = sys.modules.get("cupy")
    if cupy is None or isinstance(data, cupy.ndarray):
        return data
    try:
        is_by_dlpack = data.__dlpack_device__()[0] in _DLPACK_CUDA
    except (AttributeError, BufferError, TypeError, ValueError):  # it has no DLPack, or cannot offer it
        return _by_array_interface(cupy, data) if hasattr(data, "__cuda_array_interface__") else data
    return cupy.from_dlpack(detached(data) if is_foreign(data) else data) if is_by_dlpack else data


def _by_array_interface(cupy: Any, data: Any) -> Array:
    """View an array by its CUDA array interface. CuPy's `asarray` would wait, and copy across devices."""
    interface, runtime = data.__cuda_array_interface__, cupy.cuda.runtime
    address, stream = interface["data"][0], interface.get("stream")
    with cupy.cuda.Device(runtime.pointerGetAttributes(address).device if address else None):
        current = cupy.cuda.get_current_stream()
        if stream not in (None, current.ptr or runtime.streamLegacy):
            runtime.eventRecord((event := cupy.cuda.Event(disable_timing=True)).ptr, stream)
            current.wait_event(event)
        return cupy.asarray(
            SimpleNamespace(__cuda_array_interface__=interface | {"stream": None}, owner=data)
        )


def readable(data: Any) -> Any:
    """View a GPU array that neither NumPy nor the Array API can read as CuPy's. Return all else as it is."""
    return data if hasattr(data, "__array__") or is_foreign(data) else as_cupy(data)


def to_host(array: Array) -> Array:
    """Convert any array to a NumPy array. It may share memory with the original."""
    if not is_foreign(array := readable(array)):
        return np.asarray(array)
    if compat.is_cupy_array(array):
        return array.get()
    if compat.is_torch_array(array):
        return array.numpy(force=True)
    return np.asarray(array) if compat.is_jax_array(array) else np.from_dlpack(array, device="cpu")
