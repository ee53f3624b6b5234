"""The interface of a compiled graph, and what all targets share: memory, carried arrays and checks.

Generated code trusts its pointers, so every array is verified here first. A call can take as little as a
microsecond, so whatever follows from the plan alone is worked out in the constructor.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .graph import DynamicDim, Role, capacity
from .kernels import Buffer, Plan

Array = Any  # a NumPy or a CuPy array


def aligned(nbytes: int, alignment: int) -> int:
    """Round up to a multiple of `alignment`."""
    return math.ceil(nbytes / alignment) * alignment


def place(sizes: Iterable[tuple[Buffer, int]], alignment: int) -> tuple[dict[Buffer, slice], int]:
    """Place buffers of these sizes one after another. Also return the size of all."""
    spans, end = {}, 0
    for buffer, size in sizes:
        spans[buffer] = slice(end, end + size)
        end += aligned(size, alignment)
    return spans, end


def lay_out(
    plan: Plan, others: Iterable[tuple[Buffer, int]], alignment: int
) -> tuple[dict[Buffer, slice], int]:
    """Place the carried buffers, `others` (with their sizes) and the sums in one allocation, with its size.

    Carried arrays come first and by dtype, so that one copy takes a snapshot and one pass checks it.
    """
    carried = sorted(plan.inputs[Role.CARRIED], key=lambda buffer: buffer.dtype)
    first, last = ([(buffer, buffer.nbytes) for buffer in each] for each in (carried, plan.inputs[Role.SUMS]))
    return place([*first, *others, *last], alignment)


def carried_floats(spans: dict[Buffer, slice]) -> dict[str, slice]:
    """Return the bytes that the carried arrays of each float dtype take, with the gaps between them."""
    found: dict[str, slice] = {}
    for buffer, span in spans.items():
        if buffer.role is Role.CARRIED and buffer.dtype.startswith("float"):
            found[buffer.dtype] = slice(found.get(buffer.dtype, span).start, span.stop)
    return found


class _Signature(NamedTuple):
    """The dtype and shape that an array of the caller must have."""

    dtype: np.dtype[Any]
    has_free_rows: bool  # whether its first dimension is given at run time
    shape: tuple[int, ...]  # without the first dimension, if that is free


def _signatures(buffers: Iterable[Buffer]) -> list[_Signature]:
    def signature(buffer: Buffer) -> _Signature:
        is_free = bool(buffer.shape) and isinstance(buffer.shape[0], DynamicDim)
        return _Signature(np.dtype(buffer.dtype), is_free, tuple(map(capacity, buffer.shape[is_free:])))

    return [*map(signature, buffers)]


class Executable(ABC):
    """A compiled graph with memory of its own.

    It serves one caller at a time, and can be kept and bound to other arrays any number of times.
    Executables of the same graph share their code.
    """

    layout: Callable[[Array], list[Array]]  # it keeps no executable alive

    def __init__(self, xp: Any, plan: Plan, spans: dict[Buffer, slice], nbytes: int, max_steps: int) -> None:
        """`max_steps` bounds the steps of one run, if the plan has scalar inputs."""
        self._array_type, self._empty, self._xp = xp.ndarray, xp.empty, xp
        self._spans, self._step_rows = spans, plan.step_rows
        self._max_steps = max_steps if plan.inputs[Role.SCALAR] else 2**62
        self._fixed, self._streams = (_signatures(plan.inputs[role]) for role in (Role.FIXED, Role.STREAM))
        self._results = [(shape, dtype) for dtype, _, shape in _signatures(plan.results)]
        self._bound: Sequence[Array] | None = None if self._fixed else ()
        self._memory = self._allocate(nbytes)
        carried = plan.inputs[Role.CARRIED]
        self._carried_memory = self._memory[: max((spans[buffer].stop for buffer in carried), default=0)]
        self.clear()
        self._carried = [self._view(self._memory, buffer) for buffer in carried]
        self._places = [
            (a.shape, a.dtype, spans[b].start) for a, b in zip(self._carried, carried, strict=True)
        ]
        self._floats = [self._memory[span].view(dtype) for dtype, span in carried_floats(spans).items()]
        for buffer, span in spans.items():
            if buffer.data:
                self._memory[span] = xp.asarray(np.frombuffer(buffer.data, np.uint8))
            elif buffer.role is Role.SUMS:
                self._memory[span].fill(0)

    @abstractmethod
    def _allocate(self, nbytes: int) -> Array: ...

    @abstractmethod
    def _attach(self, fixed: Sequence[Array]) -> None:
        """Point the generated code at the verified fixed inputs."""

    @abstractmethod
    def _execute(self, flowing: list[Array], scalars: Sequence[Any], pass_rows: int, passes: int) -> None:
        """Run the generated code. `flowing` has the verified streams and then the empty results."""

    @abstractmethod
    def read(self, arrays: Sequence[Array]) -> tuple[list[float], bool]:
        """Return the values of these small arrays from `peek`, and whether every carried number is finite."""

    @abstractmethod
    def copy_carried(self) -> Array:
        """Return a copy of the bytes that hold all carried arrays. `layout` finds them in it."""

    def snapshot(self) -> list[Array]:
        """Return copies of all carried arrays."""
        return self.layout(self.copy_carried())

    @property
    def nbytes(self) -> int:
        """The memory that the executable holds, without the caller's arrays and the shared code."""
        return int(self._memory.nbytes)

    def _view(self, memory: Array, buffer: Buffer) -> Array:
        return memory[self._spans[buffer]].view(buffer.dtype).reshape(buffer.shape)

    def clear(self) -> None:
        """Set all carried arrays to 0."""
        if len(self._carried_memory):
            self._carried_memory.fill(0)

    def load(self, position: int, value: Any) -> None:
        """Set one carried array."""
        self._carried[position][...] = value

    def peek(self, position: int) -> Array:
        """Return one carried array without a copy. The next run changes it."""
        return self._carried[position]

    def carried_floats(self) -> Array:
        """Return a flat view of all carried floats, which must have one dtype, with the gaps between them."""
        (floats,) = self._floats
        return floats

    def bind(self, arrays: Sequence[Array]) -> None:
        """Set the fixed inputs. They must not change while they are bound."""
        try:
            arrays = tuple(arrays)
            self._verify(arrays, self._fixed, 0)
            self._attach(arrays)
        except BaseException:
            self.unbind()
            raise
        self._bound = arrays

    def unbind(self) -> None:
        """Let go of the fixed inputs. If there are any, `run` refuses until the next `bind`."""
        self._bound = None if self._fixed else ()

    def run(self, streams: Sequence[Array], scalars: Sequence[Any] = (), passes: int = 1) -> list[Array]:
        """Take as many steps as the streams have rows for, and return the rows that the steps put out.

        The streams hold `passes` passes of equal length, one after another. Each pass is cut into steps by
        itself, so each may end with a short step. Each of `scalars` is one value for all steps, or has a
        value for each step of each pass. A graph with results takes only one pass.
        """
        pass_rows = rows = len(streams[0])
        if self._bound is None:
            raise ValueError("the fixed inputs are not bound")
        if passes != 1:
            if passes < 1 or rows % passes:
                raise ValueError(f"{rows} rows do not make {passes} passes of equal length")
            if self._results or not all(signature.has_free_rows for signature in self._streams):
                raise ValueError("a graph with results, or with a stream of fixed length, takes one pass")
            pass_rows //= passes
        if not 0 < (steps := -(-pass_rows // self._step_rows) * passes) <= self._max_steps:
            raise ValueError(f"a run takes 1 to {self._max_steps} steps, not {steps}")
        self._verify(streams, self._streams, rows)
        results = []
        for shape, dtype in self._results:
            results.append(self._empty((rows,) + shape, dtype))  # noqa: RUF005 (unpacking is slower)
        self._execute([*streams, *results], scalars, pass_rows, passes)
        return results

    def _verify(self, arrays: Sequence[Array], signatures: list[_Signature], rows: int) -> None:
        """Raise unless each array fits its signature. Free rows must number `rows`, unless that is 0."""
        if len(arrays) != len(signatures):
            raise ValueError(f"compiled for {len(signatures)} arrays, but given {len(arrays)}")
        position = 0  # a counter, since `zip` would take as long as checking an array
        for array in arrays:
            dtype, has_free_rows, shape = signatures[position]
            position += 1  # noqa: SIM113
            if not isinstance(array, self._array_type):
                raise TypeError(f"this compiled code cannot read a {type(array)}")
            if has_free_rows:  # no array has -1 rows, so an empty table is refused
                shape = (rows or (array.ndim and len(array)) or -1,) + shape  # noqa: RUF005
            if array.shape != shape or (array.dtype is not dtype and array.dtype != dtype):
                raise ValueError(f"compiled for {dtype} {shape}, but given {array.dtype} {array.shape}")
            flags = array.flags
            if not (flags.c_contiguous and getattr(flags, "aligned", True)):
                raise ValueError("compiled code needs contiguous, aligned arrays")
