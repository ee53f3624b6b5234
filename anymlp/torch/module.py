"""`Module`: holds a network's parameters and scaling as PyTorch's tensors, and checks each call."""

import copy
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from .. import backends
from ..custom.guards import make_architecture
from ..formulas.architecture import FLOAT32_INTEGERS
from ..formulas.scaling import Scale, Scaling
from ..inference import without_diverged
from ..network import MLP
from ..state import State
from . import autograd
from .runner import SCALES, Runner, make_runner, tensor_shapes

_DTYPES = {torch.float32: "float32", torch.float64: "float64"}
_KEPT_STATE = ("seed", "columns", "target_columns", "epochs", "steps", "is_unseeded")


class Numbered(torch.nn.Module):  # type: ignore[misc]
    """The tensors that share a name, such as all "weights", by their numbers."""

    def __getitem__(self, number: int) -> torch.Tensor:
        if not hasattr(self, str(number)):
            raise IndexError(f"there is no tensor with the number {number!r}")
        return getattr(self, str(number))

    def forward(self) -> None:
        """Do nothing. Pruning and the older weight norms compute their tensors in a hook on this call."""


class Module(torch.nn.Module):  # type: ignore[misc]
    """A network as a PyTorch module, whose forward and backward passes are compiled code.

    It computes what `MLP.predict` does, on NumPy for CPU tensors and on CuPy for CUDA tensors. Gradients
    reach the inputs and the parameters, and can be differentiated once more. Its parameters have the names,
    shapes and units of `MLP.parameters`, so ``module.weights[0]`` is ``"weights.0"``.

    Parameters
    ----------
    net : MLP
        It is copied, to its own device, without its optimizer state or any members that have diverged.

    Attributes
    ----------
    input_scale, target_scale : Tensor of shape (2, columns)
        Buffers with each column's mean and deviation. They stay float64 in a module of any dtype.

    Raises
    ------
    TypeError, ValueError
        If `net` is no network, or its first fit has yet to learn the scaling.

    Examples
    --------
    >>> import anymlp
    >>> import torch
    >>> module = anymlp.torch.Module(anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.5]], dtype="float32"))
    >>> x = torch.tensor([[3.0, 1.0]], requires_grad=True)
    >>> module(x).sum().backward()
    >>> x.grad.tolist(), module.weights[0].grad.tolist()
    ([[2.0, -1.0]], [[3.0], [1.0]])
    """

    def __init__(self, net: MLP) -> None:
        super().__init__()
        if not isinstance(net, MLP):
            raise TypeError(f"net must be an anymlp.MLP, not {type(net).__name__}")
        net._require_scaling("anymlp.torch.Module")
        backend, state = net._model.backend, net._model.state
        with backend.active():
            architecture, parameters = without_diverged(net._model.architecture, backend, state)
            arrays = {name: backends.host().copy(array) for name, array in parameters.items()}
        # Pickles hold these attributes, so they have only public objects.
        self._form = {
            "inputs": architecture.inputs,
            "layers": copy.deepcopy(architecture.layers),
            "output": architecture._output,
            **{name: getattr(architecture, name) for name in ("members", "tf32", "bf16")},
        }
        self._kept = {name: getattr(state, name) for name in _KEPT_STATE}
        self._places = [name.split(".") for name in tensor_shapes(architecture) if name not in SCALES]
        self._runners: dict[tuple[torch.dtype, torch.device], Runner] = {}
        for kind, number in self._places:
            if kind not in self._modules:
                self.add_module(kind, Numbered())
            tensor = torch.from_numpy(arrays[f"{kind}.{number}"]).clone()
            if f"{kind}.{number}" in architecture.trained:
                self._modules[kind].register_parameter(number, torch.nn.Parameter(tensor))
            else:
                self._modules[kind].register_buffer(number, tensor)
        widths = architecture.inputs, architecture.outputs
        for name, scale, width in zip(SCALES, state.scaling or (), widths, strict=True):
            self.register_buffer(name, torch.from_numpy(np.concatenate(scale or _unit_scale(width))).clone())
        if backend.is_cupy or backend.name == "torch":
            self.to(torch.device("cuda", backend.device.id) if backend.is_cupy else backend.device)

    def _tensors(self) -> list[torch.Tensor]:
        """Return the tensors in a `Runner`'s order, as they are now: PyTorch's tools swap them at will."""
        found, groups = [], self._modules
        for kind, number in self._places:
            tensor = (group := groups[kind])._parameters.get(number)  # ten times quicker than `getattr`
            if tensor is None and group._forward_pre_hooks:
                group()
            found.append(getattr(group, number) if tensor is None else tensor)
        return [*found, *map(self._buffers.get, SCALES)]

    def _runner(self, dtype: torch.dtype, device: torch.device) -> Runner:
        if (runner := self._runners.get((dtype, device))) is None:
            if dtype not in _DTYPES:
                raise TypeError(
                    f"an anymlp.torch.Module computes in float32 or float64, but its parameters are {dtype}. "
                    "For the speed of fewer bits, make the network with bf16=True"
                )
            architecture = make_architecture(dtype=_DTYPES[dtype], **self._form)
            runner = self._runners[dtype, device] = make_runner(architecture, device)
        return runner

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Compute the network's outputs. With members, they are averaged.

        Parameters
        ----------
        x : Tensor of shape (..., inputs)
            On the module's device.

        Returns
        -------
        Tensor of shape (..., outputs)
            In the parameters' dtype, or in float64 if x is.

        Raises
        ------
        TypeError, ValueError
            If x has a wrong shape, dtype or device or, on the CPU, an id that the `Embedding` lacks.
        """
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"x must be a tensor, not {type(x).__name__}")
        autograd.require_eager()
        tensors = self._tensors()
        dtype, device = tensors[0].dtype, tensors[0].device
        runner = self._runner(dtype, device)
        architecture, count = runner.architecture, len(runner.trained)
        parameters, buffers = tensors[:count], tensors[count:]
        if x.device != device:
            raise ValueError(f"x is on {x.device}, but the module is on {device}")
        if not x.ndim or x.shape[-1] != architecture.inputs:
            raise ValueError(f"x must have the shape (..., {architecture.inputs}), not {tuple(x.shape)}")
        for buffer in buffers:
            if buffer.requires_grad:
                raise ValueError("the module's buffers are constants, and cannot require a gradient")
        if x.dtype is torch.float64 or (x.dtype is dtype and architecture.input_dtype == architecture.dtype):
            return autograd.call(runner, x, parameters, buffers)
        if x.is_complex():
            raise TypeError(f"x must be real, not {x.dtype}")
        if not x.is_floating_point():  # float32 would round a large id or time
            return autograd.call(runner, x.double(), parameters, buffers).to(dtype)
        if max(architecture.id_counts.values(), default=0) > FLOAT32_INTEGERS:
            raise TypeError(f"{x.dtype} cannot tell so many ids apart, so give x as integers or as float64")
        return autograd.call(runner, x.to(dtype), parameters, buffers)

    def to_mlp(self) -> MLP:
        """Return a copy as a network, on NumPy or, for a module on a GPU, on CuPy.

        Returns
        -------
        MLP
            It has the module's present parameters and scaling, and no optimizer state.

        Raises
        ------
        ValueError
            If a parameter is not finite.
        """
        with torch.no_grad():
            tensors = self._tensors()
        runner = self._runner(tensors[0].dtype, tensors[0].device)
        runner.verify(tensors)
        architecture = runner.architecture.replace(layers=copy.deepcopy(runner.architecture.layers))
        arrays = dict(zip(tensor_shapes(architecture), map(backends.host().copy, tensors), strict=True))
        inputs, targets = (Scale(arrays[name][:1], arrays[name][1:]) for name in SCALES)
        for name in architecture.specs:
            if not np.isfinite(arrays[name]).all():
                raise ValueError(f"the module's {name} has a value that is not finite")
        scaling = Scaling(inputs if architecture.grid else _unless_unit(inputs), _unless_unit(targets))
        state = State({name: arrays[name] for name in architecture.specs}, scaling=scaling, **self._kept)
        return MLP._assemble(architecture, runner.backend, state.moved(runner.backend.put))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        """Behind `to`, `float` and `cuda`. The scales move but stay float64, which a large offset needs."""
        probe = next(self.parameters()).new_empty(0)
        if probe.dtype is torch.float64 and fn(probe).dtype is torch.float32:
            self.to_mlp().to(dtype="float32")  # it refuses a cast that would spoil the outputs
        scales = {name: self._buffers[name] for name in SCALES}
        super()._apply(fn, recurse)
        for name, scale in scales.items():
            if (changed := self._buffers[name]).dtype != scale.dtype:
                self._buffers[name] = scale.to(changed.device)
        self._runners = {}  # their views would keep the old tensors alive
        return self

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_runners": {}}

    def __repr__(self) -> str:
        form = self._form
        members = f", members={form['members']}" if form["members"] else ""
        return (
            f"anymlp.torch.Module({form['inputs']}, {[*form['layers']]}, output={form['output']!r}{members})"
        )


def _unit_scale(width: int) -> Scale:
    return Scale(np.zeros((1, width)), np.ones((1, width)))


def _unless_unit(scale: Scale) -> Scale | None:
    return scale if scale.mean.any() or (scale.deviation != 1).any() else None
