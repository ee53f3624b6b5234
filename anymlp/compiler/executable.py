"""What every target's machine has: memory, carried arrays, and checks. Generated code checks no array."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .graph import DynamicDim, Role, capacity
from .kernels import Buffer, Plan

Array = Any  # of NumPy or CuPy


def aligned(nbytes: int, alignment: int) -> int:
    return math.ceil(nbytes / alignment) * alignment


def lay_out(
    plan: Plan, others: Iterable[tuple[Buffer, int]], alignment: int
) -> tuple[dict[Buffer, slice], int]:
    """The bytes that each buffer takes in one allocation, and their end. `others` come with their sizes.

    Carried arrays come first and by dtype, so that one copy takes a snapshot and one pass checks it.
    """
    carried = sorted(plan.inputs[Role.CARRIED], key=lambda buffer: buffer.dtype)
    spans, end = {}, 0
    for buffer, size in (*((buffer, buffer.nbytes) for buffer in carried), *others):
        spans[buffer] = slice(end, end + size)
        end += aligned(size, alignment)
    return spans, end


class Executable(ABC):
    """A program with memory of its own. It serves one caller at a time; machines share their code."""

    def __init__(self, xp: Any, plan: Plan, spans: dict[Buffer, slice], nbytes: int, max_steps: int) -> None:
        """`max_steps` bounds the steps of one run, if the plan has scalar inputs."""
        self._xp, self._plan, self._spans, self._step_rows = xp, plan, spans, plan.step_rows
        self._max_rows = max_steps * self._step_rows if plan.inputs[Role.SCALAR] else math.inf
        self._bound: dict[Buffer, Array] | None = None if plan.inputs[Role.FIXED] else {}
        self._memory = self._allocate(nbytes)
        carried = plan.inputs[Role.CARRIED]
        self._carried_bytes = max((spans[buffer].stop for buffer in carried), default=0)
        self.clear()
        self._carried = [self._view(self._memory, buffer) for buffer in carried]
        self._floats = []
        for dtype in ("float32", "float64"):
            if own := [spans[buffer] for buffer in carried if buffer.dtype == dtype]:
                self._floats.append(self._memory[own[0].start : own[-1].stop].view(dtype))
        for buffer, span in spans.items():
            if buffer.data:
                self._memory[span] = xp.asarray(np.frombuffer(buffer.data, np.uint8))

    @abstractmethod
    def _allocate(self, nbytes: int) -> Array: ...

    @abstractmethod
    def _execute(self, arrays: dict[Buffer, Array], rows: int, scalars: Sequence[Any]) -> None:
        """Run, given the verified streams and the room for the results."""

    @abstractmethod
    def read(self, arrays: Sequence[Array]) -> tuple[list[float], bool]:
        """The numbers in these small arrays, and whether every carried number is finite."""

    def _view(self, memory: Array, buffer: Buffer) -> Array:
        return memory[self._spans[buffer]].view(buffer.dtype).reshape(buffer.shape)

    def clear(self) -> None:
        """Set all carried arrays to 0."""
        self._memory[: self._carried_bytes].fill(0)

    def load(self, position: int, value: Any) -> None:
        """Set one carried array."""
        self._carried[position][...] = value

    def peek(self, position: int) -> Array:
        """One carried array. The next run changes it."""
        return self._carried[position]

    def carried_floats(self) -> Array:
        """All carried arrays of floats, which must have one dtype, with the gaps between them."""
        (floats,) = self._floats
        return floats

    def snapshot(self) -> list[Array]:
        """Copies of all carried arrays."""
        memory = self._allocate(self._carried_bytes)
        memory[:] = self._memory[: self._carried_bytes]
        return [self._view(memory, buffer) for buffer in self._plan.inputs[Role.CARRIED]]

    def bind(self, arrays: Sequence[Array]) -> None:
        """Set the fixed inputs. They must not change while they are bound."""
        self._bound = None
        bound = dict(zip(self._plan.inputs[Role.FIXED], arrays, strict=True))
        for buffer, array in bound.items():
            self._verify(array, buffer)
        self._attach(bound)
        self._bound = bound

    @abstractmethod
    def _attach(self, bound: dict[Buffer, Array]) -> None: ...

    def run(self, streams: Sequence[Array], scalars: Sequence[Any] = ()) -> list[Array]:
        """Take as many steps as the streams have rows for, and return the rows that the steps put out.

        Each of `scalars` is one number for all steps, or a number for each.
        """
        rows = len(streams[0])
        if self._bound is None:
            raise ValueError("the fixed inputs are not bound")
        if not 0 < rows <= self._max_rows:
            raise ValueError(f"a run takes 1 to {self._max_rows} rows, not {rows}")
        arrays = dict(zip(self._plan.inputs[Role.STREAM], streams, strict=True))
        for buffer, array in arrays.items():
            self._verify(array, buffer, rows)
        for buffer in self._plan.results:
            arrays[buffer] = self._xp.empty((rows, *map(capacity, buffer.shape[1:])), buffer.dtype)
        self._execute(arrays, rows, scalars)
        return [arrays[buffer] for buffer in self._plan.results]

    def _verify(self, array: Array, buffer: Buffer, rows: int | None = None) -> None:
        """Whether `array` is laid out as `buffer` says. `rows` fixes a free first dimension."""
        if not isinstance(array, self._xp.ndarray):
            raise TypeError(f"this compiled code cannot read a {type(array)}")
        shape = buffer.shape
        if shape and isinstance(shape[0], DynamicDim) and array.ndim:
            shape = (len(array) if rows is None else rows, *shape[1:])
        if array.shape != shape or array.dtype != buffer.dtype:
            raise ValueError(f"compiled for {buffer.dtype} {shape}, but given {array.dtype} {array.shape}")
        if not (array.flags.c_contiguous and array.size and getattr(array.flags, "aligned", True)):
            raise ValueError("compiled code needs contiguous, aligned arrays that are not empty")
