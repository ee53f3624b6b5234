"""Runs a compiled graph on a GPU, by launches or by replaying CUDA graphs. Only reading a number waits."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..executable import Array, Executable
from ..graph import Graph, Role, capacity
from ..kernels import Access, Buffer, Gather
from .cublas import Gemm
from .device import Device
from .operands import THREADS
from .program import ADVANCE, Launch, make_program

_STEPS_IN_A_GRAPH = 16  # a replay takes the host about as long as a small step takes the device
_KEPT_GRAPHS = 16


class CudaExecutable(Executable):
    """A graph compiled for one GPU. It takes CuPy arrays."""

    def __init__(self, graph: Graph, device: Device, max_steps: int = 1) -> None:
        self._program = program = make_program(graph, device.limits, device.schedule)
        self._device, self._kernels, memory = device, device.kernels(program), program.memory
        if program.gemms:
            self._cublas = device.open_cublas()
        super().__init__(device.cupy, program.plan, memory.spans, memory.nbytes, max_steps)
        self._workspaces: dict[bool, Array] = {}  # for cuBLAS on the first and on the second branch
        for gemm, is_aside, _ in program.step:
            if isinstance(gemm, Gemm):
                branch = is_aside and program.is_replayed
                if gemm.workspace_bytes > len(self._workspaces.get(branch, ())):
                    self._workspaces[branch] = self._allocate(gemm.workspace_bytes)
        self._control = self._allocate(memory.control_bytes(max_steps)) if program.is_replayed else None
        self._external: dict[Buffer, Array] = {}
        self._graphs: dict[tuple[int, ...], Any] = {}  # they hold no address of the caller's
        self._bad_index, self._may_have_bad_index = self._view(self._memory, memory.bad_index), False
        self._has_gathers = any(isinstance(kernel, Gather) for kernel in program.plan.kernels)

    def _allocate(self, nbytes: int) -> Array:
        return self._xp.empty(nbytes, np.uint8)

    @property
    def nbytes(self) -> int:
        others = [*self._workspaces.values(), *([] if self._control is None else [self._control])]
        return super().nbytes + sum(array.nbytes for array in others)

    def snapshot(self) -> list[Array]:
        memory = self._carried_memory.copy()
        return [self._view(memory, buffer) for buffer in self._plan.inputs[Role.CARRIED]]

    def _attach(self, fixed: Sequence[Array]) -> None:
        if self._may_have_bad_index and self._bound is None:  # an earlier use must not fail this one
            self._forget_bad_index()
        self._external = self._aligned(dict(zip(self._plan.inputs[Role.FIXED], fixed, strict=True)))

    def unbind(self) -> None:
        super().unbind()
        self._external = {}

    def _forget_bad_index(self) -> None:
        self._bad_index.fill(0)
        self._may_have_bad_index = False

    def _aligned(self, arrays: dict[Buffer, Array]) -> dict[Buffer, Array]:
        """Copy the arrays that start at an odd address, since kernels read whole vectors."""
        address, alignment = self._device.address, self._program.memory.alignment
        return {b: array.copy() if address(array) % alignment(b) else array for b, array in arrays.items()}

    def read(self, arrays: Sequence[Array]) -> tuple[list[float], bool]:
        xp = self._xp
        checks = [xp.isfinite(floats).all() for floats in self._floats]
        values = [self._bad_index, *checks, *arrays]
        joined = xp.concatenate([value.reshape(-1).view(np.uint8) for value in values]).get()
        pieces = np.split(joined, list(itertools.accumulate(value.nbytes for value in values[:-1])))
        bad_index, *numbers = (
            number
            for piece, value in zip(pieces, values, strict=True)
            for number in piece.view(value.dtype).tolist()
        )
        self._may_have_bad_index = False
        if bad_index:
            self._forget_bad_index()
            raise IndexError("an index lay outside its table")
        return numbers[len(checks) :], all(numbers[: len(checks)])

    def _execute(self, flowing: list[Array], scalars: Sequence[Any], pass_rows: int, passes: int) -> None:
        self._may_have_bad_index = self._has_gathers
        arrays, steps = dict(zip(self._plan.flowing, flowing, strict=True)), -(-pass_rows // self._step_rows)
        if passes == 1:
            self._run_pass(arrays, pass_rows, scalars)
            return
        by_pass = [
            np.split(np.broadcast_to(given, (passes * steps, *map(capacity, b.shape))), passes)
            for b, given in zip(self._plan.inputs[Role.SCALAR], scalars, strict=True)
        ]
        for done in range(passes):
            rows = slice(done * pass_rows, (done + 1) * pass_rows)
            self._run_pass({b: a[rows] for b, a in arrays.items()}, pass_rows, [v[done] for v in by_pass])

    def _run_pass(self, arrays: dict[Buffer, Array], rows: int, scalars: Sequence[Any]) -> None:
        program, (full, rest) = self._program, divmod(rows, self._step_rows)
        arrays = self._external | self._aligned(arrays)
        places = [(arrays[b].data.ptr, len(arrays[b]) if b.shape else 1) for b in program.memory.external]
        control = self._xp.asarray(program.memory.control(places, full + bool(rest), scalars))
        if self._control is None:
            at_once = program.steps_in_a_launch * self._step_rows
            for start in range(0, rows, at_once):
                for call in program.step:
                    self._issue(
                        call.target, control, start // self._step_rows, min(at_once, rows - start), arrays
                    )
            return
        # Even one short step is a graph, so that Ctrl-C cannot fall between two kernels of a step.
        self._control[: len(control)] = control
        many, few = divmod(full, _STEPS_IN_A_GRAPH)
        last = (self._step_rows,) * few + (rest,) * bool(rest)
        for steps in [(self._step_rows,) * _STEPS_IN_A_GRAPH] * many + [last] * bool(last):
            self._graph(steps).launch()

    def _graph(self, steps: tuple[int, ...]) -> Any:
        """Return the CUDA graph of steps with these numbers of rows, capturing it if it is new."""
        if steps not in self._graphs:
            if len(self._graphs) == _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            # cuBLAS loads a kernel when it first needs it. Matmuls write only to working space.
            for rows, (target, is_aside, _) in itertools.product(set(steps), self._program.step):
                if isinstance(target, Gemm):
                    self._multiply(target, self._xp.cuda.get_current_stream(), is_aside, 0, rows, {})
            self._graphs[steps] = self._device.capture(functools.partial(self._issue_steps, steps))
        return self._graphs[steps]

    def _issue_steps(self, steps: tuple[int, ...]) -> None:
        main, aside = self._xp.cuda.get_current_stream(), self._device.second_branch
        for ahead, rows in enumerate(steps):
            for target, is_aside, joins in self._program.step:
                if joins:
                    main.wait_event(aside.record())
                if is_aside and isinstance(target, Gemm):
                    aside.wait_event(main.record())
                    self._multiply(target, aside, True, ahead, rows, {})
                else:
                    self._issue(target, self._control, ahead, rows, {})
        if len(steps) == _STEPS_IN_A_GRAPH:  # a shorter graph is the last of its run
            self._kernels[ADVANCE](
                (1,), (1,), (self._memory, self._control, np.int32(len(steps)), np.int32(0))
            )

    def _issue(
        self, target: Launch | Gemm, control: Array, ahead: int, rows: int, arrays: dict[Buffer, Array]
    ) -> None:
        if isinstance(target, Gemm):
            self._multiply(target, self._xp.cuda.get_current_stream(), False, ahead, rows, arrays)
        else:
            arguments = (self._memory, control, np.int32(ahead), np.int32(rows))
            kernel = self._kernels[target.name]
            kernel((target.blocks(rows),), (THREADS,), arguments, shared_mem=target.shared_bytes)

    def _multiply(
        self, gemm: Gemm, stream: Any, is_aside: bool, step: int, rows: int, arrays: dict[Buffer, Array]
    ) -> None:
        def address(access: Access) -> int:
            buffer, offset, _ = access
            start = (
                arrays[buffer].data.ptr
                if buffer in arrays
                else self._memory.data.ptr + self._spans[buffer].start
            )
            return int(start + (offset + step * self._program.memory.step_stride(buffer)) * buffer.itemsize)

        workspace = self._workspaces[is_aside]
        with self._device.lock:
            self._cublas.use(stream.ptr, workspace.data.ptr, len(workspace))
            self._cublas.multiply(gemm, address, rows)
