"""Joins a network's passes to PyTorch's autograd. Each pass is a function whose backward is the next pass.

The functions' inputs end with the trained parameters. Around a small network this file and PyTorch take
longer than the mathematics, so the first two passes spare every call that they can.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from .passes import Request
from .runner import Buffers, Runner, Tensors

Gradients = tuple[torch.Tensor | None, ...]
_OUTPUTS, _WITH_ACTIVATIONS = Request(0, outputs=True), Request(0, outputs=True, activations=True)


def require_eager() -> None:
    """Raise inside PyTorch's transforms and tracers. A tracer would take the outputs for constants."""
    if torch._C._are_functorch_transforms_active():
        raise NotImplementedError(
            "torch.func cannot transform an anymlp.torch.Module. It takes any leading axes without vmap, "
            "and torch.autograd.grad gives its derivatives"
        )
    if torch._C._is_tracing() or (torch._C._len_torch_dispatch_stack() and get_proxy_mode()):
        raise NotImplementedError("PyTorch cannot trace an anymlp.torch.Module: export its to_mlp() instead")


def call(runner: Runner, x: torch.Tensor, parameters: Tensors, buffers: Tensors) -> torch.Tensor:
    """Compute the outputs, as a node of autograd's graph."""
    return _apply_forward((runner, buffers, torch.is_grad_enabled()), x, *parameters)


def _wanted(ctx: Any, flags: Sequence[bool], first: int) -> tuple[bool, ...]:
    """Narrow the flags of `needs_input_grad`, whose `first` are not the parameters', to this backward pass.

    They stay set for the parameters in `torch.autograd.grad(y, x)`, which would throw those gradients away.
    A table's would take longer than all the rest.
    """
    used = [_is_used(node) for node, _ in ctx.next_functions]
    return *used[:first], *(flags[first:] if any(used[first:]) else used[first:])


def _is_used(node: Any) -> bool:
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # it is raised for a leaf whose gradient `torch.autograd.grad` is to return
        return True


@functools.lru_cache
def _first_order(trained: tuple[str, ...], flags: tuple[bool, ...]) -> Request:
    return Request(1, inputs=flags[0], parameters=tuple(itertools.compress(trained, flags[1:])))


def _spread(flags: Iterable[bool], values: Iterable[torch.Tensor]) -> list[torch.Tensor | None]:
    """Hand out the values to the flags that are set, and None to the others."""
    remaining = iter(values)
    return [next(remaining) if flag else None for flag in flags]


class _Forward(torch.autograd.Function):  # type: ignore[misc]
    """y, from x and the parameters."""

    @staticmethod
    def forward(
        ctx: Any, setting: tuple[Runner, Tensors, bool], x: torch.Tensor, *parameters: torch.Tensor
    ) -> torch.Tensor:
        runner, buffers, has_graph = setting
        if not (has_graph and any(ctx.needs_input_grad)):
            return runner.run(_OUTPUTS, (*parameters, *buffers), (x,))[0]
        y, *activations = runner.run(_WITH_ACTIVATIONS, (*parameters, *buffers), (x,))
        ctx.setting = runner, runner.remember(buffers)
        ctx.save_for_backward(*parameters, x, *activations)
        return y

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, grad: torch.Tensor) -> Gradients:
        (runner, buffers), saved, flags = ctx.setting, ctx.saved_tensors, ctx.needs_input_grad[1:]
        count = len(flags) - 1
        parameters, x, activations = saved[:count], saved[count], saved[count + 1 :]
        flags = _wanted(ctx, flags, 1) if flags[0] else flags
        request = _first_order(runner.trained, flags)
        if torch.is_grad_enabled():  # by create_graph=True
            found = _Backward.apply((runner, buffers, request, activations), grad, x, *parameters)
        else:
            found = runner.run(request, (*parameters, *buffers.as_then()), (x, grad, *activations))
        return None, *_spread(flags, found)

    @staticmethod
    def jvp(ctx: Any, *tangents: torch.Tensor) -> NoReturn:
        raise NotImplementedError("an anymlp.torch.Module has no forward mode: use torch.autograd.grad")


# `Function.apply` only adds support for torch.func to this, which `require_eager` has ruled out.
_apply_forward = super(torch.autograd.Function, _Forward).apply


class _Backward(torch.autograd.Function):  # type: ignore[misc]
    """The requested gradients of E, from dE/dy, x and the parameters."""

    @staticmethod
    def forward(
        ctx: Any,
        setting: tuple[Runner, Buffers, Request, Tensors],
        grad: torch.Tensor,
        x: torch.Tensor,
        *parameters: torch.Tensor,
    ) -> Gradients:
        runner, buffers, request, activations = setting
        ctx.setting = runner, buffers, request
        ctx.save_for_backward(grad, x, *parameters)
        ctx.set_materialize_grads(False)
        return tuple(runner.run(request, (*parameters, *buffers.as_then()), (x, grad, *activations)))

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *tangents: torch.Tensor | None) -> Gradients:
        runner, buffers, first = ctx.setting
        for guard in runner.architecture.guards:
            if not guard.given.exact:  # its derivatives do not commute
                raise NotImplementedError(
                    f"{guard.name!r} has a surrogate gradient, which cannot be differentiated again"
                )
        flags = _wanted(ctx, ctx.needs_input_grad[1:], 2)
        u, *others = tangents if first.inputs else (None, *tangents)
        v = {name: each for name, each in zip(first.parameters, others, strict=True) if each is not None}
        if u is None and not v:
            return (None,) * len(ctx.needs_input_grad)
        names = tuple(itertools.compress(runner.trained, flags[2:]))
        request = Request(2, flags[0], False, flags[1], names, tuple(v))
        found = _SecondBackward.apply((runner, buffers, request), u, *v.values(), *ctx.saved_tensors)
        return None, *_spread(flags, found)


class _SecondBackward(torch.autograd.Function):  # type: ignore[misc]
    """The requested gradients of a loss on `_Backward`'s results, from u, v and `_Backward`'s own inputs."""

    @staticmethod
    def forward(
        ctx: Any, setting: tuple[Runner, Buffers, Request], u: torch.Tensor | None, *others: torch.Tensor
    ) -> Gradients:
        runner, buffers, request = setting
        v, (grad, x, *parameters) = others[: len(request.tangents)], others[len(request.tangents) :]
        rows = (x, grad) if u is None else (x, grad, u)
        return tuple(runner.run(request, (*parameters, *buffers.as_then()), rows, v))

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> NoReturn:
        raise NotImplementedError(
            "an anymlp.torch.Module can be differentiated twice, but not a third time. In place of "
            "torch.autograd.functional.hvp, use vhp. For a loss on second derivatives, as in a differential "
            "equation, see anymlp.solve"
        )
