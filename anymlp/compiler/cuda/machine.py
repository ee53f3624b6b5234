"""Runs a program on a GPU by replaying graphs. Only `read` waits for the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..graph import Graph
from ..kernels import Access, Buffer
from ..machine import Array, Machine
from .cublas import WORKSPACE_BYTES
from .device import Device
from .products import Gemm
from .program import Launch, make_program

_STEPS_IN_A_GRAPH = 16  # a replay takes the host about as long as a small step takes the device
_KEPT_GRAPHS = 16


class CudaMachine(Machine):
    def __init__(self, graph: Graph, device: Device, most_steps: int = 1, *, tf32: bool = False) -> None:
        self._program = program = make_program(graph)
        self._device, self._tf32 = device, tf32
        nbytes = program.control + program.header_bytes + most_steps * program.record.itemsize
        super().__init__(device.cupy, program.plan, program.spans, nbytes, most_steps)
        self._base = device.address(self._memory)
        launches = [launch for launch in (program.advance, *program.step) if isinstance(launch, Launch)]
        self._kernels = {launch: device.kernel(program.source, launch.name) for launch in launches}
        self._gemms = [gemm for gemm in program.step if isinstance(gemm, Gemm)]
        self._workspace = self._allocate(WORKSPACE_BYTES) if self._gemms else None
        self._graphs: dict[tuple[int, int], Any] = {}

    def _allocate(self, nbytes: int) -> Array:
        return self._xp.empty(nbytes, np.uint8)

    def _attach(self, bound: dict[Buffer, Array]) -> None:
        """Tables are read where they lie. The rest is copied, since its address is frozen in the graphs."""
        for buffer, array in bound.items():
            if buffer in self._spans:
                self._view(self._memory, buffer)[...] = array

    def read(self, arrays: Sequence[Array]) -> tuple[list[float], bool]:
        xp = self._xp
        checks = [xp.isfinite(floats).all() for floats in self._floats]
        values = [self._view(self._memory, self._program.bad_index), *checks, *arrays]
        bad_index, *numbers = xp.concatenate([value.astype(np.float64).ravel() for value in values]).tolist()
        if bad_index:
            raise IndexError("an index lay outside its table")
        return numbers[len(checks) :], all(numbers[: len(checks)])

    def _execute(self, arrays: dict[Buffer, Array], rows: int, scalars: Sequence[Any]) -> None:
        program, (full, rest) = self._program, divmod(rows, self._step_rows)
        arrays = arrays | (self._bound or {})
        words = [0, *(n for b in program.external for n in (self._device.address(arrays[b]), len(arrays[b])))]
        records = np.zeros(full + bool(rest), program.record)
        for name, given in zip(program.record.names or (), scalars, strict=True):
            records[name] = given
        control = np.frombuffer(np.array(words, np.uint64).tobytes() + records.tobytes(), np.uint8)
        self._memory[program.control : program.control + len(control)] = self._xp.asarray(control)
        # Even a short step is a graph, so that Ctrl-C cannot fall between two kernels of one step.
        many, few = divmod(full, _STEPS_IN_A_GRAPH)
        replays = [(_STEPS_IN_A_GRAPH, self._step_rows)] * many + [(1, self._step_rows)] * few
        for steps, step_rows in replays + [(1, rest)] * bool(rest):
            self._graph(steps, step_rows).launch()

    def _graph(self, steps: int, rows: int) -> Any:
        def warm_up() -> None:  # products write only to working space
            for gemm in self._gemms:
                self._issue(gemm, 0, rows)

        def issue() -> None:
            for ahead in range(steps):
                for launch in self._program.step:
                    self._issue(launch, ahead, rows)
            self._issue(self._program.advance, steps, rows)

        if (steps, rows) not in self._graphs:
            if len(self._graphs) == _KEPT_GRAPHS:
                self._graphs.clear()
            self._graphs[steps, rows] = self._device.capture(warm_up, issue, self._workspace)
        return self._graphs[steps, rows]

    def _issue(self, launch: Launch | Gemm, ahead: int, rows: int) -> None:
        if isinstance(launch, Gemm):
            self._device.cublas.multiply(launch, self._address, rows, self._tf32)
        else:
            arguments = (self._memory, np.int32(ahead), np.int32(rows))
            self._kernels[launch]((launch.blocks,), (launch.threads,), arguments)

    def _address(self, access: Access) -> int:
        return int(self._base + self._spans[access.buffer].start + access.offset * access.buffer.itemsize)
