"""The two ways to run a step again and again: array by array, or recorded and compiled."""

import itertools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import numpy as np

from .. import arguments, backends, trees
from ..backends import Array, Backend, Namespace
from ..compiler.executable import Executable
from ..compiler.graph import DynamicDim, Graph, NotCompilable, Role
from ..compiler.namespace import make_graph
from ..compiler.record import Recorder
from ..data.dataset import Tables
from ..formulas.architecture import Architecture
from ..formulas.objective import is_zero
from ..trees import Layout

ENGINES = ("auto", "array", "compiled")
MAX_STEPS = 4096  # in one run
_STEPS_BETWEEN_FLUSHES = 32

# step(xp, carry, parameters, tables, rows, numbers) -> carry. The step changes only the carry. `parameters`
# are those that it reads without carrying them, and `rows` are the numbers of the batch's rows in `tables`.
Step = Callable[[Namespace, Any, Any, Tables, Array, Any], Any]
Built = TypeVar("Built")


class Runner(Protocol):
    """Runs a step on consecutive batches."""

    def load(self, carry: Any) -> None: ...

    def bind(self, parameters: Any, tables: Tables | None) -> None: ...

    def run(self, rows: Array, numbers: Any) -> None:
        """Take a step for each batch of `rows`. Each of `numbers` is one for all steps, or one for each."""

    def carry(self) -> Any:
        """The carry now. Later runs do not change it."""

    def peek(self) -> Any:
        """The carry now, without a copy. It is valid until the next load or run."""

    def flat(self) -> Array:
        """A carry of floats as one vector, which may have gaps, and may be the carry's own memory."""

    def load_flat(self, vector: Array) -> None: ...

    def read(self, losses: Any, *counts: Any) -> tuple[list[float], bool]:
        """These parts of the carry as numbers, in one read of the device, and whether all of it is finite."""


def choose(engine: str, backend: Backend, build: Callable[[bool], Built]) -> tuple[Built, str, str | None]:
    """`build(compiled)` for the engine that applies, its name, and why it is not the compiled one."""
    if arguments.choice("engine", engine, ENGINES) == "array":
        return build(False), "array", None
    try:
        if backend.name not in ("numpy", "cupy"):
            raise NotCompilable(f"there is no compiled engine for {backend.name}")
        return build(True), "compiled", None
    except NotCompilable as error:
        if engine == "compiled":
            raise ValueError(f"engine='compiled' cannot be used: {error}") from error
        return build(False), "array", str(error)


def make_executable(graph: Graph, backend: Backend, tf32: bool, max_steps: int = 1) -> Executable:
    if backend.is_numpy:
        try:
            from ..compiler.cpu.executable import CpuExecutable  # loads LLVM
        except (ImportError, OSError, MemoryError) as error:  # the last is how ctypes reports a ban on code
            raise NotCompilable(f"llvmlite cannot be loaded: {error!r}") from error
        return CpuExecutable(graph, max_steps)
    from ..compiler.cuda.device import open_device
    from ..compiler.cuda.executable import CudaExecutable

    return CudaExecutable(graph, open_device(backend.device.id), max_steps, tf32=tf32)


class ArrayRunner:
    def __init__(self, backend: Backend, step: Step, batch_size: int, dtype: str) -> None:
        self._backend, self._step, self._batch_size, self._dtype = backend, step, batch_size, dtype
        self._unflushed = 0

    def load(self, carry: Any) -> None:
        self._carry, self._unflushed = carry, 0

    def bind(self, parameters: Any, tables: Tables | None) -> None:
        self._fixed: tuple[Any, Any] = parameters, tables

    def run(self, rows: Array, numbers: Any) -> None:
        starts = range(0, rows.shape[0], self._batch_size)
        columns = [self._by_step(number, len(starts)) for number in trees.leaves(numbers)]
        for index, start in enumerate(starts):
            batch = rows[start : min(start + self._batch_size, rows.shape[0])]
            now = trees.with_leaves(numbers, [column[index] for column in columns])
            self._carry = self._step(self._backend.xp, self._carry, *self._fixed, batch, now)
            self._unflushed += 1
            if self._unflushed == _STEPS_BETWEEN_FLUSHES:
                self._flush()

    def _by_step(self, number: Any, steps: int) -> list[Any]:
        """Python's numbers reach a device as arguments of its kernels. Those of members take one transfer."""
        if not isinstance(number, np.ndarray):
            return [number] * steps
        if number.ndim == 1:
            return list(number.tolist())
        placed = self._backend.put(number, self._dtype)
        return [placed[step % len(number), ...] for step in range(steps)]

    def _flush(self) -> None:
        """Moments decay into subnormal numbers and stay there, which slows a CPU many times over."""
        xp = self._backend.xp

        def flushed(x: Array) -> Array:
            if isinstance(x, int | float) or not x.ndim:
                return x
            return xp.where(xp.abs(x) < float(xp.finfo(x.dtype).smallest_normal), 0.0, x)

        self._carry, self._unflushed = trees.map_leaves(flushed, self._carry), 0

    def carry(self) -> Any:
        if self._unflushed:
            self._flush()
        return self._carry

    def peek(self) -> Any:
        return self._carry

    def flat(self) -> Array:
        put = self._backend.put
        self._carry = trees.map_leaves(
            lambda x: put(np.array(x), self._dtype) if isinstance(x, float) else x, self._carry
        )
        return Layout(self._backend.xp, self._carry).join(self._carry)

    def load_flat(self, vector: Array) -> None:
        self._carry = Layout(self._backend.xp, self._carry).split(vector)

    def read(self, losses: Any, *counts: Any) -> tuple[list[float], bool]:
        xp = self._backend.xp
        arrays = [x for x in trees.leaves(self._carry) if not isinstance(x, int | float)]
        probe = sum(xp.sum(x * 0) for x in arrays)  # NaN unless all is finite
        together = xp.concat([xp.reshape(value, (-1,)) for value in (losses + xp.zeros_like(probe), probe)])
        *numbers, probed = backends.to_host(together).tolist()
        return [*numbers, *counts], probed == 0  # counts are on the host already


class CompiledRunner:
    def __init__(
        self, backend: Backend, step: Step, batch_size: int, architecture: Architecture, example: Any
    ) -> None:
        """`example` has the carry, parameters, tables and numbers of a run, for their shapes and dtypes."""
        carry, parameters, tables, numbers = example
        dtype = architecture.dtype

        def graph(xp: Namespace, recorder: Recorder) -> Graph:
            def array(role: Role, x: Any) -> Any:
                if isinstance(x, int | float):
                    return recorder.input(role, (), "int64" if isinstance(x, int) else dtype)
                return recorder.input(role, x.shape, x.dtype)

            def number(x: Any) -> Any:
                return recorder.input(
                    Role.SCALAR, np.shape(x)[1:], "int32" if np.asarray(x).dtype.kind == "i" else dtype
                )

            def table(x: Any) -> Any:
                return recorder.input(Role.FIXED, (DynamicDim(), x.shape[1]), x.dtype)

            def fixed(tree: Any) -> Any:
                return trees.map_leaves(lambda x: array(Role.FIXED, x), tree)

            new_carry = step(
                xp,
                trees.map_leaves(lambda x: array(Role.CARRIED, x), carry),
                fixed(parameters),
                tables and Tables(*trees.map_leaves(table, tables[:2]), *fixed(tables[2:])),
                recorder.input(Role.STREAM, (DynamicDim(batch_size),), "int32"),
                trees.map_leaves(number, numbers),
            )
            return recorder.graph(trees.leaves(new_carry))

        self._machine = make_executable(make_graph(graph), backend, architecture.tf32, MAX_STEPS)
        self._live = trees.with_leaves(carry, map(self._machine.peek, itertools.count()))
        self._current: list[Array] = []  # the last snapshot, while the machine still holds the same values

    def load(self, carry: Any) -> None:
        values = trees.leaves(carry)
        if all(map(is_zero, values)):
            self._machine.clear()
        else:
            for position, value in enumerate(values):
                if not self._current or value is not self._current[position]:
                    self._machine.load(position, value)
        self._current = []

    def bind(self, parameters: Any, tables: Tables | None) -> None:
        self._machine.bind(trees.leaves((parameters, tables)))

    def run(self, rows: Array, numbers: Any) -> None:
        self._current = []
        self._machine.run([rows], trees.leaves(numbers))

    def carry(self) -> Any:
        self._current = self._machine.snapshot()
        return trees.with_leaves(self._live, self._current)

    def peek(self) -> Any:
        return self._live

    def flat(self) -> Array:
        return self._machine.carried_floats()

    def load_flat(self, vector: Array) -> None:
        if vector is not self.flat():
            self.flat()[...] = vector

    def read(self, losses: Any, *counts: Any) -> tuple[list[float], bool]:
        return self._machine.read([losses, *counts])
