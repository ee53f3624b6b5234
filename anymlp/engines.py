"""Puts a function on an engine, to run it on batch after batch. All computing on rows goes through here.

The array engine runs each operation at once. The compiled engine records the function, and runs the
compiler's code for it. Either gives a `Scan`, a loop like `jax.lax.scan`.
"""

import functools
import itertools
import math
import operator
import warnings
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Generic, Literal, NamedTuple, TypeVar

import numpy as np

from . import backends, trees
from .backends import Array, Backend, Namespace, nan_unless_finite
from .compiler.cpu.lock import using_llvm
from .compiler.executable import Executable
from .compiler.graph import DynamicDim, Graph, NotCompilable, Role
from .compiler.namespace import make_graph
from .compiler.record import Recorder
from .cores import core_count
from .custom.fingerprints import step_constants
from .formulas.architecture import Architecture
from .formulas.losses import Loss
from .formulas.objective import Examples

EngineName = Literal["auto", "array", "compiled"]
MAX_STEPS = 4096  # in one call of `Scan.run`
# Limits on one run: (epochs, epochs times members). A run keeps a loss for each epoch and member, and every
# step updates that array. On a GPU, 64 losses would be split among blocks and need a launch of their own.
_HOST_EPOCHS, _DEVICE_EPOCHS = (128, 128), (60, 2**16)
ONE_INDEX = np.zeros(1, np.int32)  # an example of `Operands.rows`, for steps whose rows are indices
_STEPS_BETWEEN_FLUSHES = 32  # of subnormal numbers, on the array engine
_KEPT_PROGRAMS = 16  # the steps whose released scans an engine keeps
_KEPT_BYTES = 2**27  # a larger scan is freed on release, unless it stays bound

Carry = TypeVar("Carry")
Constants = TypeVar("Constants")
Scalars = TypeVar("Scalars")
Value = TypeVar("Value")
Tables = Examples[Array] | None
Arrays = Sequence[Array]
# step(xp, carry, constants, tables, rows, scalars) -> (carry, results), with a row of results for each row.
Step = Callable[[Namespace, Carry, Constants, Tables, Arrays, Scalars], tuple[Carry, Arrays]]


class Operands(NamedTuple, Generic[Carry, Constants, Scalars]):
    """A step's arguments. Each is a tree of arrays and numbers: nested tuples and dicts, or None."""

    carry: Carry  # what each step hands to the next
    constants: Constants  # the same for all steps
    tables: Tables  # likewise, but of any length: a step can only `take` rows from them
    rows: Arrays  # each step gets their next rows: examples, or their indices in the tables
    scalars: Scalars  # each is one number for all steps, or an array with an entry for each


class Later(Generic[Value]):
    """A value that is made when it is first asked for. All threads get the same object."""

    __slots__ = ("_made", "_make")

    def __init__(self, make: Callable[[], Value]) -> None:
        self._make: Callable[[], Value] | None = make
        self._made: list[Value] = []

    @property
    def is_made(self) -> bool:
        return self._make is None

    def __call__(self) -> Value:
        if (make := self._make) is not None:
            self._made.append(make())
            self._make = None  # it may hold on to much memory
        return self._made[0]


class StepKey(NamedTuple):
    """Identifies a step among those of one network, as the key to its cache of compiled scans."""

    name: Hashable | None  # the step and its `operand_form`. With None, the step is recorded on every use
    architecture: Architecture
    loss: Loss | None = None  # the loss that the step calls, if any


def record(
    step: Step[Any, Any, Any], example: Operands[Any, Any, Any], batch_size: int, architecture: Architecture
) -> Graph:
    """Record a step for operands with the shapes and dtypes of `example`."""
    dtype = architecture.dtype  # of the operands that are Python floats

    def graph(xp: Namespace, recorder: Recorder) -> Graph:
        def array(role: Role, x: Any) -> Any:
            if isinstance(x, int | float):
                return recorder.input(role, (), "int64" if isinstance(x, int) else dtype)
            return recorder.input(role, x.shape, x.dtype)

        def scalar(x: Any) -> Any:
            is_integer = np.asarray(x).dtype.kind == "i"
            return recorder.input(Role.SCALAR, np.shape(x)[1:], "int32" if is_integer else dtype)

        carry, results = step(
            xp,
            trees.map_leaves(lambda x: array(Role.CARRIED, x), example.carry),
            trees.map_leaves(lambda x: array(Role.FIXED, x), example.constants),
            trees.map_leaves(
                lambda x: recorder.input(Role.FIXED, (DynamicDim(), x.shape[1]), x.dtype), example.tables
            ),
            [
                recorder.input(Role.STREAM, (DynamicDim(batch_size), *x.shape[1:]), x.dtype)
                for x in example.rows
            ],
            trees.map_leaves(scalar, example.scalars),
        )
        return recorder.graph(trees.leaves(carry), results)

    return make_graph(graph)._replace(members=architecture.members or 1)


class Scan(ABC, Generic[Carry, Constants, Scalars]):
    """Runs one step on consecutive batches. It serves one caller at a time."""

    engine: Literal["array", "compiled"]
    reason: str | None = None  # why it is not compiled, if that was tried

    @property
    def idle(self) -> list[Any] | None:
        """The engine's list of released scans of this step, or None if the engine does not cache it."""
        return None

    @abstractmethod
    def load(self, carry: Carry) -> None:
        """Set the carry from which the next run starts."""

    @abstractmethod
    def load_zeros(self, like: Carry) -> None:
        """Load a carry of zeros. `like` has arrays of their shapes."""

    @abstractmethod
    def clear(self, part: Array) -> None:
        """Set one array of `peek()` to 0."""

    @abstractmethod
    def bind(self, constants: Constants, tables: Tables = None) -> None:
        """Set the operands that stay the same in every step."""

    def unbind(self) -> None:
        """Let go of the caller's arrays, if the scan may outlive the call."""

    @abstractmethod
    def run(self, rows: Arrays, scalars: Scalars, passes: int = 1) -> Arrays:
        """Take a step for each batch of `rows`, and return the results.

        The rows may be several passes of equal length. Each pass can then end with a short batch.
        """

    @abstractmethod
    def carry(self) -> Carry:
        """Return the carry. Later runs do not change it."""

    @abstractmethod
    def peek(self) -> Carry:
        """Return the carry without a copy. It is valid until the next load, run or release."""

    @abstractmethod
    def flat(self) -> Array:
        """Return a carry of floats as one vector, which may have gaps, and may be the carry's own memory."""

    @abstractmethod
    def load_flat(self, vector: Array) -> None:
        """Set the carry from a vector with the layout of `flat()`."""

    @abstractmethod
    def read(self, floats: Array, *counts: Any) -> tuple[list[float], bool]:
        """Return these parts of `peek()` as numbers, and whether all of it is finite, in one transfer."""

    def release(self, *, stay_bound: bool = False) -> None:
        """Return the scan to its engine's cache. With `stay_bound`, it keeps its constants and tables."""


class ArrayScan(Scan[Carry, Constants, Scalars]):
    """Calls the step on the backend's arrays, once for each batch."""

    engine = "array"

    def __init__(
        self, backend: Backend, step: Step[Carry, Constants, Scalars], batch_size: int, dtype: str
    ) -> None:
        self._backend, self._step, self._batch_size, self._dtype = backend, step, batch_size, dtype
        self._unflushed = 0

    def load(self, carry: Carry) -> None:
        self._carry, self._unflushed = carry, 0

    def load_zeros(self, like: Carry) -> None:
        self.load(trees.map_leaves(self._backend.xp.zeros_like, like))

    def clear(self, part: Array) -> None:
        zeros = self._backend.xp.zeros_like(part)
        self._carry = trees.map_leaves(lambda x: zeros if x is part else x, self._carry)

    def bind(self, constants: Constants, tables: Tables = None) -> None:
        self._constants, self._tables = constants, tables

    def run(self, rows: Arrays, scalars: Scalars, passes: int = 1) -> Arrays:
        total = rows[0].shape[0]
        length, size = total // passes, self._batch_size
        batches = [
            (start, min(start + size, first + length))
            for first in range(0, total, length)
            for start in range(first, first + length, size)
        ]
        build = trees.builder(scalars)
        columns, found = [self._by_step(number, len(batches)) for number in trees.leaves(scalars)], []
        with np.errstate(all="ignore"):  # callers check for NaN and infinity afterwards, and name the cause
            for index, (start, stop) in enumerate(batches):
                now = build(column[index] for column in columns)
                batch = rows if len(batches) == 1 else [each[start:stop, ...] for each in rows]
                self._carry, results = self._step(
                    self._backend.xp, self._carry, self._constants, self._tables, batch, now
                )
                found.append(results)
                self._unflushed += 1
                if self._unflushed == _STEPS_BETWEEN_FLUSHES:
                    self._flush()
        return [self._backend.join(blocks, total) for blocks in zip(*found, strict=True)]

    def _by_step(self, number: Any, steps: int) -> list[Any]:
        """List a scalar's value in each step: Python numbers, or with members, slices of one upload."""
        if not isinstance(number, np.ndarray):
            return [number] * steps
        if number.ndim == 1:
            return list(number.tolist())
        placed = self._backend.put(number, self._dtype)
        return [placed[step % len(number), ...] for step in range(steps)]

    def _flush(self) -> None:
        """Set subnormal numbers to 0. Moments decay into them and stay there, which slows a CPU badly."""
        xp = self._backend.xp

        def flushed(x: Array) -> Array:
            if isinstance(x, (int, float)) or not x.ndim:
                return x
            return xp.where(xp.abs(x) < float(xp.finfo(x.dtype).smallest_normal), 0.0, x)

        self._carry, self._unflushed = trees.map_leaves(flushed, self._carry), 0

    def carry(self) -> Carry:
        if self._unflushed:
            self._flush()
        return self._carry

    def peek(self) -> Carry:
        return self._carry

    def flat(self) -> Array:
        return trees.Flattener(self._backend.xp, self._carry).flatten(self._carry)

    def load_flat(self, vector: Array) -> None:
        self._carry = trees.Flattener(self._backend.xp, self._carry).unflatten(vector)

    def read(self, floats: Array, *counts: Any) -> tuple[list[float], bool]:
        xp = self._backend.xp
        # `isinstance` would skip a loss in float64, which NumPy derives from `float`.
        arrays = [x for x in trees.leaves(self._carry) if type(x) not in (int, float)]
        probe = sum(nan_unless_finite(xp, x) for x in arrays)
        together = xp.concat([xp.reshape(value, (-1,)) for value in (floats + xp.zeros_like(probe), probe)])
        *numbers, probed = backends.to_host(together).tolist()
        return [*numbers, *counts], probed == 0  # counts are on the host already


class _IdleScans(list[Any]):
    """The released scans of one step. It is a subclass because `list` allows no weak references."""


class CompiledScan(Scan[Carry, Constants, Scalars]):
    """Runs the step's executable, which holds the carry in its own memory."""

    engine = "compiled"

    def __init__(self, executable: Executable, carry: Carry, idle: _IdleScans) -> None:
        self._executable = executable
        self._idle = weakref.ref(idle)  # a cycle would hold on to a deleted network's memory
        self._build = trees.builder(carry)
        self._live = self._build(map(executable.peek, itertools.count()))
        # Arrays that equal the executable's, for `load` to skip.
        self._current: Callable[[], Carry] | None = None
        self._constants: Constants | None = None
        self._tables: Tables = None

    def load(self, carry: Carry) -> None:
        values, current = trees.leaves(carry), self._current and trees.leaves(self._current())
        self._current = None
        differs = map(operator.is_not, values, current) if current else itertools.repeat(True)
        for position in itertools.compress(range(len(values)), differs):
            self._executable.load(position, values[position])
        self._current = lambda: carry

    def load_zeros(self, like: Carry) -> None:
        self._current = None
        self._executable.clear()

    def clear(self, part: Array) -> None:
        self._current = None
        part.fill(0)

    def unbind(self) -> None:
        self._constants = self._tables = None
        self._executable.unbind()

    def bind(self, constants: Constants, tables: Tables = None) -> None:
        if constants is not self._constants or tables is not self._tables:
            self._constants = None
            self._executable.bind(trees.leaves((constants, tables)))
            self._constants, self._tables = constants, tables

    def run(self, rows: Arrays, scalars: Scalars, passes: int = 1) -> Arrays:
        self._current = None
        return self._executable.run(rows, () if scalars is None else trees.leaves(scalars), passes)

    def carry(self) -> Carry:
        return self._copy_carry()()

    def _copy_carry(self) -> Later[Carry]:
        """Copy the carry's memory. Making its arrays takes longer, so that waits until they are needed."""
        build, arrays_in, memory = self._build, self._executable.layout, self._executable.copy_carried()
        self._current = later = Later(lambda: build(iter(arrays_in(memory))))
        return later

    def step(self, rows: Arrays, numbers: Sequence[float], part: Array) -> tuple[Arrays, Later[Carry], float]:
        """Take one step, given the leaves of its scalars. On a GPU, it waits once.

        Returns the results, the carry, and this part of `peek()` as a number, or NaN unless all is finite.
        """
        self._current = None
        results = self._executable.run(rows, numbers)
        carry = self._copy_carry()
        (number,), is_finite = self._executable.read([part])
        return results, carry, number if is_finite else math.nan

    def peek(self) -> Carry:
        return self._live

    def flat(self) -> Array:
        self._current = None
        return self._executable.carried_floats()

    def load_flat(self, vector: Array) -> None:
        if vector is not self.flat():
            self.flat()[...] = vector

    def read(self, floats: Array, *counts: Any) -> tuple[list[float], bool]:
        return self._executable.read([floats, *counts])

    def release(self, *, stay_bound: bool = False) -> None:
        if not stay_bound:
            self.unbind()
        if (idle := self.idle) is not None and (stay_bound or self._executable.nbytes <= _KEPT_BYTES):
            idle.append(self)

    @property
    def idle(self) -> list[Any] | None:
        return self._idle()


class Engine:
    """The array engine, and the base of the compiled one."""

    name = "array"  # by which users choose it
    can_compile = False

    def __init__(self, backend: Backend) -> None:
        self.backend = backend

    def max_epochs(self, architecture: Architecture) -> int:
        """Return the most epochs to take in one call of `Scan.run`."""
        return 1

    def scan(
        self,
        step: Step[Carry, Constants, Scalars],
        example: Callable[[], Operands[Carry, Constants, Scalars]],
        batch_size: int,
        key: StepKey,
    ) -> Scan[Carry, Constants, Scalars]:
        """Prepare a step for operands like those of `example()`, and batches of up to `batch_size` rows.

        For the same key and batch size, the scan may be one that was released earlier.
        """
        return ArrayScan(self.backend, step, batch_size, key.architecture.dtype)


class CompiledEngine(Engine):
    """Compiles each step once, and keeps the executables. Any number of threads may use it at once.

    Under the name "auto", it runs on arrays whatever cannot be compiled.
    """

    def __init__(self, backend: Backend, name: str) -> None:
        super().__init__(backend)
        self.name = name
        self.can_compile = backend.is_numpy or backend.is_cupy
        self._has_warned = False
        self._idle: dict[
            Hashable, _IdleScans | str
        ] = {}  # a string is the reason why a step does not compile

    def max_epochs(self, architecture: Architecture) -> int:
        epochs, losses = _HOST_EPOCHS if self.backend.on_host else _DEVICE_EPOCHS
        return max(1, min(epochs, losses // (architecture.members or 1))) if self.can_compile else 1

    def scan(
        self,
        step: Step[Carry, Constants, Scalars],
        example: Callable[[], Operands[Carry, Constants, Scalars]],
        batch_size: int,
        key: StepKey,
    ) -> Scan[Carry, Constants, Scalars]:
        entry = _cache_key(key, batch_size)
        idle = self._idle.get(entry, _IdleScans())
        if not isinstance(idle, str):
            try:
                return idle.pop()
            except IndexError:
                pass
            try:
                if not self.can_compile:
                    raise NotCompilable(f"there is no compiled engine for {self.backend.name}")
                operands = example()
                executable = self._build(record(step, operands, batch_size, key.architecture))
                return CompiledScan(executable, operands.carry, self._keep(entry, idle))
            except NotCompilable as error:
                idle = self._keep(entry, str(error))
        if self.name != "auto":
            raise ValueError(f"engine='compiled' cannot be used: {idle}")
        scan = super().scan(step, example, batch_size, key)
        scan.reason = idle
        return scan

    def _build(self, graph: Graph) -> Executable:
        """Compile a graph. On a GPU, where arrays can be a hundred times slower, warn once of a failure."""
        try:
            return make_executable(graph, self.backend)
        except NotCompilable as error:
            if self.backend.is_cupy and self.name == "auto" and not self._has_warned:
                self._has_warned = True
                message = f"this network runs on the far slower array engine, because {error}"
                warnings.warn(message, RuntimeWarning, stacklevel=1)
            raise

    def _keep(self, key: Hashable | None, entry: Any) -> Any:
        """Cache an entry and return it. The dict is replaced, so that readers need no lock."""
        if key is not None:
            self._idle = dict([*self._idle.items(), (key, entry)][-_KEPT_PROGRAMS:])
        return entry


def _cache_key(key: StepKey, batch_size: int) -> Hashable | None:
    """Describe all that a recorded step depends on, the constants in a user's formulas included."""
    name, architecture, loss = key
    constants = step_constants(architecture, loss)
    if name is None or None in constants:
        return None
    return name, batch_size, architecture.members, architecture.dtype, architecture.precision, constants


def operand_form(*operands: Any) -> Hashable:
    """Describe tables, constants or scalars for a `StepKey`: which are there, with dtypes and widths."""
    return trees.form(operands, _leaf_form)


def _leaf_form(leaf: Any) -> Hashable:
    return () if getattr(leaf, "ndim", 0) < 2 else (leaf.shape[1:], leaf.dtype)


def make_engines(backend: Backend) -> dict[str, Engine]:
    """Make one network's engines, under the names by which users choose them."""
    return {
        "auto": CompiledEngine(backend, "auto"),
        "array": Engine(backend),
        "compiled": CompiledEngine(backend, "compiled"),
    }


@functools.cache
def _load_cpu_target() -> Callable[[Graph, int], Executable]:
    """Import the CPU target and LLVM. A fork in mid-import would leave the child waiting for the module."""
    try:
        with using_llvm():
            from .compiler.cpu.executable import CpuExecutable
    except (ImportError, OSError, MemoryError) as error:  # the last is how ctypes reports a ban on code
        raise NotCompilable(f"llvmlite cannot be loaded: {error!r}") from error
    return CpuExecutable


def make_executable(graph: Graph, backend: Backend) -> Executable:
    """Compile a graph for the backend's processor or GPU."""
    if backend.is_numpy:
        return _load_cpu_target()(graph, MAX_STEPS)
    from .compiler.cuda.device import open_device
    from .compiler.cuda.executable import CudaExecutable

    backend.require_no_capture()
    return CudaExecutable(graph, open_device(backend.device.id), MAX_STEPS)


# The size of one engine call, which bounds its memory and the wait for Ctrl-C or the time limit.
# No size depends on a measured time, so a run repeats bit for bit.
_UNIT_WORK = 200  # an activation and its derivative take about as long as this many operations of a matmul
_UPDATE_WORK = 100  # likewise for updating one parameter
_ENTRY_COST = 4  # a sparse row's entry takes about as long as this many of a dense row
_MIN_ROWS = 256  # below it, matmuls lose speed
_MANY_PARAMETERS = 50_000  # above it, a small batch repays a program of its own
_DEVICE_CAPACITIES = (32, 256, 2048, 16384)  # a program's memory grows with its capacity


def _budget(backend: Backend) -> tuple[int, int]:
    """Return the most operations and activations in one call: a fraction of a second, and tens of MB."""
    return (10**10, 2**22) if backend.on_host else (10**12, 2**28)


def _row_cost(architecture: Architecture, entries: int | None) -> tuple[int, int]:
    """Return the operations and the activations of one row. `entries` counts a sparse row's nonzeros."""
    absent = 0 if entries is None else max(0, architecture.inputs - _ENTRY_COST * entries)
    weights = architecture.dense_count - absent * (architecture.members or 1) * architecture.placed[0].outputs
    return 6 * weights + _UNIT_WORK * (architecture.unit_count - absent), architecture.unit_count - absent


def max_batch_rows(architecture: Architecture, backend: Backend, entries: int | None = None) -> int:
    """Return the most rows to push through the network together. A larger batch is taken in pieces."""
    (work, activations), (row_work, row_activations) = _budget(backend), _row_cost(architecture, entries)
    return max(_MIN_ROWS, min(2 * work // row_work, activations // row_activations))


def piece_rows(architecture: Architecture, backend: Backend, entries: int | None = None) -> int:
    """Return the rows of each piece, where a whole set is predicted or summed piece by piece."""
    enough = 2048 if backend.on_host else max(_MIN_ROWS, min(2**16, 2**25 // architecture.unit_count))
    return min(enough, max_batch_rows(architecture, backend, entries))


def capacity_for(rows: int, architecture: Architecture, backend: Backend, limit: int) -> int:
    """Return the batch size to compile for `rows` rows. There are few, since each costs a compilation."""
    capacities: tuple[int, ...] = _DEVICE_CAPACITIES
    if backend.on_host:  # a program for few rows has matmuls, and shares for threads, that suit them
        is_large = architecture.dense_count > _MANY_PARAMETERS
        capacities = (1, 16, 256) if is_large or architecture.bf16 else (1,)
    for capacity in capacities:
        if rows <= capacity < limit:
            return capacity
    return limit


def next_power_of_two(rows: int) -> int:
    """Round up to a power of two, so that folds of slightly different sizes share a program."""
    return 1 << (rows - 1).bit_length()


def chunk_steps(
    architecture: Architecture,
    backend: Backend,
    batch_size: int,
    engine: str,
    ranks: int = 1,
    entries: int | None = None,
) -> int:
    """Return the steps in one engine call, between checks for Ctrl-C and the time limit.

    It changes no result. It grows with the cores, except under MPI, where all ranks must agree on it.
    """
    max_work, _ = _budget(backend)
    row_work, _ = _row_cost(architecture, entries if ranks == 1 else None)
    work = batch_size * row_work + _UPDATE_WORK * (
        architecture.dense_count if engine == "compiled" and ranks == 1 else architecture.parameter_count
    )
    limit = MAX_STEPS if engine == "compiled" else _STEPS_BETWEEN_FLUSHES
    if work * limit > max_work and backend.on_host and ranks == 1:
        max_work *= max(1, core_count() // 2)
    return max(1, min(limit, max_work // work))
