"""Where a program's buffers lie in global memory, and the control block through which kernels find them."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..c_expressions import TYPES
from ..executable import lay_out
from ..graph import DynamicDim, Role
from ..kernels import Buffer, Plan
from .nests import is_number
from .operands import VECTOR_BYTES

ALIGNMENT = 256


class Memory:
    """Lays out a program's own buffers in one allocation. The caller's arrays are read where they lie.

    The host writes a control block for each run, so nothing that varies is frozen in a graph. It has 64-bit
    words: the number of steps done, then the address and the length of each of the caller's arrays. A record
    of the scalar inputs for each step follows.
    """

    def __init__(self, plan: Plan, used: Iterable[Buffer]) -> None:
        self._flowing, self._scalars = plan.flowing, plan.inputs[Role.SCALAR]
        self.external = [*plan.inputs[Role.FIXED], *plan.flowing]
        self._words = {buffer: 1 + 2 * position for position, buffer in enumerate(self.external)}
        self._header_bytes = 8 * (1 + 2 * len(self.external))
        fields = [
            (f"n{position}", buffer.dtype, buffer.shape) for position, buffer in enumerate(self._scalars)
        ]
        self._record = np.dtype(fields, align=True)
        self.bad_index = Buffer((), "int32", data=bytes(4))
        own = [b for b in dict.fromkeys(used) if not b.role and b not in self._words and not is_number(b)]
        self.spans, self.nbytes = lay_out(plan, [(b, b.nbytes) for b in (self.bad_index, *own)], ALIGNMENT)

    def control_bytes(self, steps: int) -> int:
        return self._header_bytes + steps * self._record.itemsize

    def control(
        self, arrays: Sequence[tuple[int, int]], steps: int, scalars: Sequence[Any]
    ) -> NDArray[np.uint8]:
        """The control block, given the address and the length of each external array."""
        control = np.zeros(self.control_bytes(steps), np.uint8)
        control[8 : self._header_bytes].view(np.uint64)[:] = [word for array in arrays for word in array]
        for name, given in zip(self._record.names or (), scalars, strict=True):
            control[self._header_bytes :].view(self._record)[name] = given
        return control

    def pointer(self, buffer: Buffer) -> str:
        """C++ for the first element of a buffer, in the first step."""
        kind = TYPES[buffer.dtype]
        if buffer in self.spans:
            return f"({kind}*)(memory + {self.spans[buffer].start}LL)"
        if buffer.role is Role.SCALAR:
            field = self._record.fields[f"n{self._scalars.index(buffer)}"]  # type: ignore[index]
            return f"({kind}*)((char*)control + {self._header_bytes + field[1]})"
        return f"in_global<{kind}>(control[{self._words[buffer]}])"

    def length(self, table: Buffer) -> str:
        """C++ for the number of a table's rows."""
        return (
            f"control[{self._words[table] + 1}]"
            if isinstance(table.shape[0], DynamicDim)
            else str(table.shape[0])
        )

    def step_stride(self, buffer: Buffer) -> int:
        """The elements by which a buffer moves on with each step."""
        if buffer.role is Role.SCALAR:
            return self._record.itemsize // buffer.itemsize
        return buffer.nbytes // buffer.itemsize if buffer in self._flowing else 0

    def alignment(self, buffer: Buffer) -> int:
        """The bytes to which the code takes a buffer to be aligned. A caller's array may start at any row."""
        if buffer in self.spans:
            return VECTOR_BYTES
        columns = buffer.shape[-1] if buffer in self._words and len(buffer.shape) > 1 else 1
        return math.gcd(VECTOR_BYTES, buffer.itemsize * (columns if isinstance(columns, int) else 1))

    def is_long(self, buffer: Buffer) -> bool:
        """Whether indices into a buffer can overflow 32 bits. A table's row is found in 64 bits anyway."""
        return DynamicDim() not in buffer.shape and buffer.nbytes // buffer.itemsize >= 2**31
