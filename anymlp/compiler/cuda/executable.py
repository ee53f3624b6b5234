"""Runs a compiled graph on a GPU, by launches or by replaying CUDA graphs. Only reading a number waits."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ..executable import Array, Executable
from ..graph import Graph
from ..kernels import Buffer, Gather
from .cublas import Gemm
from .device import Device
from .memory import CHECK_BLOCKS
from .operands import THREADS
from .program import ADVANCE, CHECK, Launch, make_program

_STEPS_IN_A_GRAPH = 16  # a replay takes the host about as long as a small step takes the device
_KEPT_GRAPHS = 16


class _Run(NamedTuple):
    """The memory in which a run's launches work."""

    working: Array
    control: Any  # the control block: on the device, or on the host if it is passed by value
    external: Sequence[Array] = ()  # the fixed inputs, the streams and the results


class CudaExecutable(Executable):
    """A graph compiled for one GPU. It takes CuPy arrays, and works on the current stream.

    Unless it replays graphs, each run has working space of its own. So runs without a carry may be in flight
    on several streams at once.
    """

    def __init__(self, graph: Graph, device: Device, max_steps: int = 1) -> None:
        self._program = program = make_program(graph, device.limits, device.schedule)
        self._device, self._kernels, memory = device, device.kernels(program), program.memory
        super().__init__(device.cupy, program.plan, memory.spans, memory.nbytes, max_steps)
        view, places = self._array_type, self._places
        self.layout = lambda copy: [view(shape, dtype, copy.data + start) for shape, dtype, start in places]
        self._positions = {buffer: position for position, buffer in enumerate(memory.external)}
        self._alignments = [*map(memory.alignment, memory.external)]
        self._tables = [self._positions[table] for table in memory.tables]
        self._fixed_arrays: Sequence[Array] = ()
        self._graphs: dict[tuple[tuple[int, ...], bool], Any] = {}  # they hold no address of the caller's
        self._bad_index, self._may_have_bad_index = self._view(self._memory, memory.bad_index), False
        self._has_gathers = any(isinstance(kernel, Gather) for kernel in program.plan.kernels)
        self._replayed: _Run | None = None
        if program.is_replayed:
            self._replayed = _Run(
                *map(self._allocate, (memory.working_bytes, memory.control_bytes(max_steps)))
            )
        self._try_out()

    def _try_out(self) -> None:
        """Make each kind of call, so that one that is refused shows while another engine can step in."""
        device, program = self._device, self._program
        read = {access.buffer for gemm in program.gemms for access in gemm.accesses}
        stand_ins = [self._allocate(b.nbytes) if b in read else None for b in program.memory.external]
        working = self._replayed.working if self._replayed else self._allocate(program.memory.working_bytes)
        run = _Run(working, program.memory.no_control, stand_ins)
        with device.building("cuBLAS could not be used"):
            for gemm in program.gemms:
                self._multiply(gemm, run, 0, rows=1)
        with device.building("the CUDA kernels could not be launched"):
            for launch in program.launches:
                self._launch(launch, run, 0, rows=0)
            self._xp.cuda.get_current_stream().synchronize()  # any stream may read the constants next

    def _allocate(self, nbytes: int) -> Array:
        return self._xp.empty(nbytes, np.uint8)

    @property
    def nbytes(self) -> int:
        kept = self._replayed
        return super().nbytes + (kept.working.nbytes + kept.control.nbytes if kept else 0)

    def copy_carried(self) -> Array:
        return self._carried_memory.copy()

    def _attach(self, fixed: Sequence[Array]) -> None:
        if self._may_have_bad_index and self._bound is None:  # an earlier use must not fail this one
            self._forget_bad_index()
        # Runs with results may be on different streams, so each makes any copies for itself.
        self._fixed_arrays = fixed if self._results else self._aligned(fixed)

    def unbind(self) -> None:
        super().unbind()
        self._fixed_arrays = ()

    def _forget_bad_index(self) -> None:
        self._bad_index.fill(0)
        self._may_have_bad_index = False

    def _aligned(self, external: Sequence[Array]) -> list[Array]:
        """Copy the arrays that start at an odd address, since kernels read whole vectors."""
        address, pairs = self._device.address, zip(external, self._alignments, strict=False)
        return [array.copy() if address(array) % alignment else array for array, alignment in pairs]

    def read(self, arrays: Sequence[Array]) -> tuple[list[float], bool]:
        # The flags follow the carried arrays, so one download has them and any arrays near the end.
        self._kernels[CHECK]((CHECK_BLOCKS,), (THREADS,), (self._memory,))
        flags, base = self._spans[self._program.memory.not_finite], self._memory.data.ptr
        arrays = [self._bad_index, *arrays]
        start = min(array.data.ptr for array in arrays) - base
        found = self._memory[start : flags.stop].get()
        copies = (np.ndarray(a.shape, a.dtype, found, a.data.ptr - base - start, a.strides) for a in arrays)
        bad_index, *numbers = (number for copy in copies for number in copy.ravel().tolist())
        self._may_have_bad_index = False
        if bad_index:
            self._forget_bad_index()
            raise IndexError("an index lay outside its table")
        return numbers, not found[flags.start - start :].any()

    def _execute(self, flowing: list[Array], scalars: Sequence[Any], pass_rows: int, passes: int) -> None:
        self._may_have_bad_index = self._has_gathers
        program, memory, pass_steps = self._program, self._program.memory, -(-pass_rows // self._step_rows)
        if passes > 1:
            flowing = [self._in_whole_steps(stream, passes, pass_steps) for stream in flowing]
        external = self._aligned([*self._fixed_arrays, *flowing])
        words = [len(external[table]) for table in self._tables] + [array.data.ptr for array in external]
        control = memory.control(pass_rows, words, passes * pass_steps, scalars)
        try:
            if self._replayed:
                self._replayed.control[: len(control)] = self._xp.asarray(control)
                self._replay(pass_rows, passes)
                return
            working = self._allocate(memory.working_bytes) if memory.working_bytes else self._memory
            run = _Run(
                working, control if memory.is_control_by_value else self._xp.asarray(control), external
            )
            rows, at_once = len(flowing[0]), program.steps_in_a_launch * self._step_rows
            for start in range(0, rows, at_once):
                for call in program.step:
                    self._issue(call.target, run, start // self._step_rows, min(at_once, rows - start))
        except RuntimeError as error:
            raise RuntimeError(f"the GPU refused compiled code ({error}): try engine='array'") from error

    def _in_whole_steps(self, stream: Array, passes: int, pass_steps: int) -> Array:
        """Leave a gap after each pass that ends with a short step, so that steps lie evenly apart."""
        by_pass = stream.reshape(passes, -1, *stream.shape[1:])
        if by_pass.shape[1] % self._step_rows == 0:
            return stream
        spaced = self._empty((passes, pass_steps * self._step_rows, *stream.shape[1:]), stream.dtype)
        spaced[:, : by_pass.shape[1]] = by_pass
        return spaced.reshape(-1, *stream.shape[1:])

    def _replay(self, pass_rows: int, passes: int) -> None:
        """Even one short step is a graph, so that Ctrl-C cannot fall between two kernels of a step."""
        full, rest = divmod(pass_rows, self._step_rows)
        one_pass = (self._step_rows,) * full + (rest,) * bool(rest)
        together = max(1, _STEPS_IN_A_GRAPH // len(one_pass))  # whole passes, so that few graphs serve all
        for done in range(0, passes, together):
            steps = one_pass * min(together, passes - done)
            for start in range(0, len(steps), _STEPS_IN_A_GRAPH):
                piece = steps[start : start + _STEPS_IN_A_GRAPH]
                self._graph(piece, may_go_on=passes > 1 or len(piece) == _STEPS_IN_A_GRAPH).launch()

    def _graph(self, steps: tuple[int, ...], may_go_on: bool) -> Any:
        """Return the CUDA graph of steps with these numbers of rows, capturing it if it is new."""
        assert self._replayed
        if (key := (steps, may_go_on)) not in self._graphs:
            if len(self._graphs) == _KEPT_GRAPHS:
                del self._graphs[next(iter(self._graphs))]
            # cuBLAS loads a kernel when it first needs it. Matmuls write only to working space.
            for rows, gemm in itertools.product(set(steps), self._program.gemms):
                self._issue(gemm, self._replayed, 0, rows)
            self._graphs[key] = self._device.capture(
                functools.partial(self._issue_steps, self._replayed, *key)
            )
        return self._graphs[key]

    def _issue_steps(self, run: _Run, steps: tuple[int, ...], may_go_on: bool) -> None:
        main, aside = self._xp.cuda.get_current_stream(), self._device.second_branch
        for ahead, rows in enumerate(steps):
            for target, is_aside, joins in self._program.step:
                if joins:
                    main.wait_event(aside.record())
                if is_aside and isinstance(target, Gemm):
                    aside.wait_event(main.record())
                    self._multiply(target, run, ahead, rows, aside)
                else:
                    self._issue(target, run, ahead, rows)
        if may_go_on:
            self._kernels[ADVANCE]((1,), (1,), (run.control, np.int32(len(steps))))

    def _issue(self, target: Launch | Gemm, run: _Run, ahead: int, rows: int) -> None:
        if isinstance(target, Gemm):
            self._multiply(target, run, ahead, rows)
        else:
            self._launch(target, run, ahead, rows)

    def _launch(self, launch: Launch, run: _Run, ahead: int, rows: int) -> None:
        arguments = (self._memory, run.working, run.control, np.int32(ahead), np.int32(rows))
        blocks = launch.blocks(rows or 1)
        self._kernels[launch.name]((blocks,), (THREADS,), arguments, shared_mem=launch.shared_bytes)

    def _multiply(self, gemm: Gemm, run: _Run, step: int, rows: int, aside: Any = None) -> None:
        """Issue a matmul on the current stream, or on the one `aside`."""
        memory = self._program.memory

        def address(buffer: Buffer) -> int:
            if buffer in memory.working:
                return int(run.working.data.ptr + memory.working[buffer].start)
            if buffer in self._spans:
                return int(self._memory.data.ptr + self._spans[buffer].start)
            start = run.external[self._positions[buffer]].data.ptr
            return int(start + step * memory.step_stride(buffer) * buffer.itemsize)

        stream, workspace = aside or self._xp.cuda.get_current_stream(), self._program.workspaces[bool(aside)]
        with self._device.lock:
            cublas = self._device.cublas
            cublas.use(stream.ptr, address(workspace), workspace.nbytes)
            cublas.multiply(gemm, address, rows)
