"""Runs a network's passes on tensors, which compiled code reads where they lie, through NumPy or CuPy."""

import functools
import importlib
from collections.abc import Iterable, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .. import backends, engines
from ..backends import Array, Backend
from ..custom.fingerprints import step_constants
from ..data.checks import require_valid_inputs
from ..data.inputs import open_array
from ..engines import Arrays, Scan
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.scaling import Scale
from .passes import Operands, Passes, Request

Tensors = Sequence[torch.Tensor]
SCALES = ("input_scale", "target_scale")
_KEPT_PROGRAMS = 32


def tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    """List a module's tensors in a `Runner`'s order: the trained ones, the constants, and the scales."""
    names, front = [*architecture.trained, *architecture.constants], architecture.leading_shape
    scales = zip(SCALES, [(2, architecture.inputs), (2, architecture.outputs)], strict=True)
    return {name: (*front, *architecture.specs[name].shape) for name in names} | dict(scales)


class Buffers:
    """A module's buffers as a forward pass read them, for its backward passes.

    A running scale may change before those, and `DistributedDataParallel` writes all buffers in each call.
    Autograd would refuse saved tensors then.
    """

    def __init__(self, tensors: Tensors) -> None:
        self._tensors, self._marks = tensors, _marks(tensors)
        self._copies = [tensor.clone() for tensor in tensors]

    def equal(self, tensors: Tensors) -> bool:
        return _marks(tensors) == self._marks

    def as_then(self) -> Tensors:
        return self._tensors if self.equal(self._tensors) else self._copies  # a runner has views of the first


def _marks(tensors: Tensors) -> list[tuple[int, int]]:
    return [(tensor.data_ptr(), tensor._version) for tensor in tensors]


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """Lay a tensor's values out in order. Autograd hands on zeros without memory, among other things."""
    if torch._C._functorch.is_legacy_batchedtensor(tensor) or torch._C._functorch.is_batchedtensor(tensor):
        raise NotImplementedError(
            "an anymlp.torch.Module takes no batch of gradients, as from vectorize=True or is_grads_batched"
        )
    return (tensor.clone() if tensor._is_zerotensor() else tensor.to_dense()).resolve_neg().contiguous()


class Runner:
    """Runs the passes of one architecture on CPU tensors. Any number of threads may call it at once."""

    def __init__(self, architecture: Architecture, device: torch.device, backend: Backend) -> None:
        self.architecture, self.backend, self._device = architecture, backend, device
        self.passes, self.trained = Passes(architecture), tuple(architecture.trained)
        self._engine = engines.CompiledEngine(backend, "auto")
        self._piece_rows = engines.piece_rows(architecture, backend)
        # A GPU would have to wait for the check, so there a row that is refused only gives NaN.
        self._checks_rows = backend.is_numpy and bool(architecture.id_counts or architecture.log_inputs)
        self._idle = functools.lru_cache(_KEPT_PROGRAMS)(lambda *key: list[Any]())
        self._viewed: tuple[Any, Any] = None, None  # where the last call's tensors lay, and their operands
        self._buffers = Buffers(())

    @staticmethod
    def _as_array(tensor: torch.Tensor) -> Array:
        try:
            return tensor.contiguous().numpy()
        except (RuntimeError, TypeError):
            return _with_memory(tensor).numpy()

    _as_tensor = staticmethod(torch.from_numpy)

    @staticmethod
    def _gradient(scan: Scan[Parameters, Operands, None]) -> Iterable[Array]:
        return [array.copy() for array in scan.peek().values()]

    def remember(self, buffers: Tensors) -> Buffers:
        """Keep the buffers' present values. They are copied only if they have changed since the last call."""
        if not (kept := self._buffers).equal(buffers):
            kept = self._buffers = Buffers(buffers)
        return kept

    def verify(self, tensors: Tensors) -> None:
        """Raise unless a module's tensors have the network's shapes and dtype, and lie on this device."""
        for (name, shape), tensor in zip(tensor_shapes(self.architecture).items(), tensors, strict=True):
            dtype = getattr(torch, "float64" if name in SCALES else self.architecture.dtype)
            if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, self._device):
                raise ValueError(
                    f"the module's {name} must be {dtype} of shape {shape} on {self._device}, "
                    f"but is {tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
                )

    def _view(self, tensors: Tensors) -> Operands:
        self.verify(tensors)
        arrays = dict(zip(tensor_shapes(self.architecture), map(self._as_array, tensors), strict=True))
        inputs, targets = (Scale(scale[:1], scale[1:]) for scale in map(arrays.pop, SCALES))
        return Operands(arrays, inputs, targets)

    def run(
        self, request: Request, tensors: Tensors, rows: Tensors, tangents: Tensors = (), stream: int = 0
    ) -> list[torch.Tensor]:
        """Return what the request wants, in the order of its fields. `rows` may have any leading axes."""
        # Views see changes in place, so they serve until a tensor moves.
        places = [(tensor.data_ptr(), tensor.shape, tensor.is_contiguous()) for tensor in tensors]
        known, operands = self._viewed
        if places != known:
            operands = self._view(tensors)
            if all(is_contiguous for *_, is_contiguous in places):  # the others' arrays are copies
                self._viewed = places, operands
        if tangents:
            named = zip(request.tangents, map(self._as_array, tangents), strict=True)
            operands = operands._replace(tangents=dict(named))
        arrays = [*map(self._as_array, rows)]
        if not arrays[0].size:
            return self._for_no_rows(request, tensors, rows[0])
        if arrays[0].ndim == 2:
            results, gradient = self._compute(request, operands, arrays, stream)
        else:
            front = arrays[0].shape[:-1]
            flat = [array.reshape(-1, *array.shape[len(front) :]) for array in arrays]
            results, gradient = self._compute(request, operands, flat, stream)
            results = [result.reshape(*front, *result.shape[1:]) for result in results]
        return [*map(self._as_tensor, (*results, *gradient))]

    def _for_no_rows(self, request: Request, tensors: Tensors, x: torch.Tensor) -> list[torch.Tensor]:
        widths = [self.architecture.outputs] * request.outputs + [self.architecture.inputs] * request.inputs
        gradient = (torch.zeros_like(tensors[self.trained.index(name)]) for name in request.parameters)
        return [*(x.new_zeros((*x.shape[:-1], width)) for width in widths), *gradient]

    def _compute(
        self, request: Request, operands: Operands, rows: list[Array], stream: int
    ) -> tuple[Arrays, Iterable[Array]]:
        """Return the results that have a row for each row, and the gradient."""
        architecture, x = self.architecture, rows[0]
        batch_size = engines.capacity_for(len(x), architecture, self.backend, self._piece_rows)
        constants = step_constants(architecture, None) if architecture.guards else ()
        # A scan's memory is safe to use again only behind the work of its own stream.
        idle = self._idle(request, len(rows), x.dtype, batch_size, constants, stream)
        try:
            scan, like = idle.pop()
        except IndexError:
            like = {name: operands.parameters[name] for name in request.parameters}
            example, key = (
                engines.Operands(like, operands, None, rows, None),
                engines.StepKey(None, architecture),
            )
            scan = self._engine.scan(self.passes.step(request), lambda: example, batch_size, key)
        scan.load_zeros(like)
        scan.bind(operands)
        results = scan.run(rows, None)
        results = results if request.outputs or request.inputs else []  # see `Passes.step`
        gradient = self._gradient(scan) if like else ()
        if None not in constants:  # else a user's formula may change unseen
            idle.append((scan, like))
        if scan.engine != "compiled":  # its results may be read-only views
            results = [*map(self.backend.copy, results)]
        if self._checks_rows and not request.order and np.isnan(results[0]).any():
            require_valid_inputs(open_array("x", x, self.backend), architecture)
        return results, gradient


class GpuRunner(Runner):
    """Runs them on CUDA tensors, by DLPack. PyTorch and CuPy work on one stream, so neither has to wait."""

    @staticmethod
    def _as_array(tensor: torch.Tensor) -> Array:
        return importlib.import_module("cupy").from_dlpack(_with_memory(tensor).detach())

    @staticmethod
    def _as_tensor(array: Array) -> torch.Tensor:
        return torch.from_dlpack(array)

    @staticmethod
    def _gradient(scan: Scan[Parameters, Operands, None]) -> Iterable[Array]:
        return scan.carry().values()  # in one launch

    def run(
        self, request: Request, tensors: Tensors, rows: Tensors, tangents: Tensors = (), stream: int = 0
    ) -> list[torch.Tensor]:
        stream = torch.cuda.current_stream(self._device).cuda_stream
        handle = SimpleNamespace(__cuda_stream__=lambda: (0, stream))  # an older PyTorch lacks the protocol
        shared = importlib.import_module("cupy").cuda.Stream.from_external
        with torch.cuda.device(self._device), self.backend.active(), shared(handle):
            if self.backend.is_capturing():  # CuPy would hand out memory that the graph goes on writing to
                raise RuntimeError("a CUDA graph cannot capture an anymlp.torch.Module")
            return super().run(request, tensors, rows, tangents, stream)


def make_runner(architecture: Architecture, device: torch.device) -> Runner:
    if device.type == "cpu":
        return Runner(architecture, device, backends.host())
    if device.type == "cuda":
        return GpuRunner(architecture, device, backends.find("cupy", device.index))
    raise ValueError(f"an anymlp.torch.Module runs on the CPU or on CUDA, not on {device}")
