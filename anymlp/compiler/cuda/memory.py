"""Where a program's buffers lie in global memory, and the control block through which kernels find them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..c_expressions import TYPES
from ..executable import lay_out, place
from ..graph import DynamicDim, Role
from ..kernels import Buffer, Plan
from .nests import is_number
from .operands import VECTOR_BYTES

ALIGNMENT = 256
STEPS_DONE, PASS_ROWS = range(_HEADER_WORDS := 2)
CHECK_BLOCKS = 128  # of the kernel that looks for carried numbers that are not finite
_MAX_ARGUMENT_BYTES = 4000  # CUDA allows 4,096 for all of a kernel's arguments


class Memory:
    """Lays out a program's buffers in two allocations. The caller's arrays are read where they lie.

    The first allocation has what lasts: the carried arrays, the flags and the constants. The second has the
    working space, in which nothing outlasts a step.

    The host writes a control block for each run, so nothing that varies is frozen in a graph. It has 64-bit
    words: the steps done, the rows of a pass, the length of each table, and the address of each of the
    caller's arrays. A record of the scalar inputs for each step follows.
    """

    def __init__(self, plan: Plan, used: Iterable[Buffer], is_replayed: bool) -> None:
        self._flowing, self._scalars = plan.flowing, plan.inputs[Role.SCALAR]
        self.tables = [buffer for buffer in plan.inputs[Role.FIXED] if DynamicDim() in buffer.shape]
        self.external, first = [*plan.inputs[Role.FIXED], *plan.flowing], _HEADER_WORDS + len(self.tables)
        self._words = {buffer: word for word, buffer in enumerate(self.external, first)}
        self._header_bytes = 8 * (first + len(self.external))
        fields = [
            (f"n{position}", buffer.dtype, buffer.shape) for position, buffer in enumerate(self._scalars)
        ]
        self._record = np.dtype(fields, align=True)
        # As an argument, the control block needs no upload, and the caller can capture the launches.
        self.is_control_by_value = not (is_replayed or fields) and self._header_bytes <= _MAX_ARGUMENT_BYTES
        self.no_control = np.zeros(1, (np.void, self._header_bytes if self.is_control_by_value else 8))
        self.bad_index, self.not_finite = Buffer((), "int32", data=bytes(4)), Buffer((CHECK_BLOCKS,), "bool")
        own = [b for b in dict.fromkeys(used) if not b.role and b not in self._words and not is_number(b)]
        lasting = [self.bad_index, self.not_finite, *(buffer for buffer in own if buffer.data)]
        self.spans, self.nbytes = lay_out(plan, [(b, b.nbytes) for b in lasting], ALIGNMENT)
        self.working, self.working_bytes = place([(b, b.nbytes) for b in own if not b.data], ALIGNMENT)

    def control_bytes(self, steps: int) -> int:
        return self._header_bytes + steps * self._record.itemsize

    def control(self, pass_rows: int, words: list[int], steps: int, scalars: Sequence[Any]) -> NDArray[Any]:
        """Make the control block. `words` are the tables' lengths, and then the external addresses."""
        header = np.array([0, pass_rows, *words], np.uint64)
        if self.is_control_by_value:
            return header.view(self.no_control.dtype)
        control = np.empty(self.control_bytes(steps), np.uint8)
        control[: self._header_bytes] = header.view(np.uint8)
        for name, given in zip(self._record.names or (), scalars, strict=True):
            control[self._header_bytes :].view(self._record)[name] = given
        return control

    @property
    def control_type(self) -> str:
        """The C++ type in which kernels take the control block."""
        return f"Words<{self._header_bytes // 8}>" if self.is_control_by_value else "long long*"

    def pointer(self, buffer: Buffer) -> str:
        """C++ for the first element of a buffer, in the first step."""
        kind = TYPES[buffer.dtype]
        for name, spans in (("memory", self.spans), ("working", self.working)):
            if buffer in spans:
                return f"({kind}*)({name} + {spans[buffer].start}LL)"
        if buffer.role is Role.SCALAR:
            field = self._record.fields[f"n{self._scalars.index(buffer)}"]  # type: ignore[index]
            return f"({kind}*)((char*)control + {self._header_bytes + field[1]})"
        return f"in_global<{kind}>(control[{self._words[buffer]}])"

    def length(self, table: Buffer) -> str:
        """C++ for the number of a table's rows."""
        if table in self.tables:
            return f"control[{_HEADER_WORDS + self.tables.index(table)}]"
        return str(table.shape[0])

    def step_stride(self, buffer: Buffer) -> int:
        """The elements by which a buffer moves on with each step."""
        if buffer.role is Role.SCALAR:
            return self._record.itemsize // buffer.itemsize
        return buffer.nbytes // buffer.itemsize if buffer in self._flowing else 0

    def alignment(self, buffer: Buffer) -> int:
        """The bytes to which the code takes a buffer to be aligned. A caller's array may start at any row."""
        if buffer in self.spans or buffer in self.working:
            return VECTOR_BYTES
        columns = buffer.shape[-1] if buffer in self._words and len(buffer.shape) > 1 else 1
        return math.gcd(VECTOR_BYTES, buffer.itemsize * (columns if isinstance(columns, int) else 1))

    def is_long(self, buffer: Buffer) -> bool:
        """Whether indices into a buffer can overflow 32 bits. A table's row is found in 64 bits anyway."""
        return DynamicDim() not in buffer.shape and buffer.nbytes // buffer.itemsize >= 2**31
