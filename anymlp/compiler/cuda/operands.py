"""A block's part of a nest as the generated code sees it: lengths, pointers and strides."""

import textwrap
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..kernels import Kernel, itemsize

THREADS, WARP = 256, 32  # so few threads can each have all 255 registers
VECTOR_BYTES = 16


def block(head: str, *lines: str) -> str:
    """Lines of C++ between braces."""
    return "\n".join([f"{head} {{".lstrip(), *(textwrap.indent(line, "  ") for line in lines if line), "}"])


class Length(NamedTuple):
    """The length of an axis within a block."""

    maximum: int
    code: str  # what it is at run time
    divisor: int  # of every value that it can have

    @classmethod
    def fixed(cls, length: int) -> "Length":
        return cls(length, str(length), length)

    @property
    def varies(self) -> bool:
        return self.code != str(self.maximum)


class Operand(NamedTuple):
    """Strided memory, or one value that stands for all its elements."""

    code: str  # a pointer to the first element, or the value
    dtype: str
    strides: tuple[int, ...]
    alignment: int = 1  # in elements
    is_shared: bool = False
    is_value: bool = False
    suffix: str = ""  # "LL" on the strides of a buffer whose indices need 64 bits

    def address(self, indices: Sequence[str]) -> str:
        """A pointer to the element with these first indices."""
        terms = [
            index if stride == 1 else f"{index} * {stride}{self.suffix}"
            for index, stride in zip(indices, self.strides, strict=False)
            if stride
        ]
        return " + ".join([self.code, *terms])

    def vector(self, axis: int) -> int:
        """Return the most elements along this axis that one aligned load can take."""
        others = [stride for other, stride in enumerate(self.strides) if other != axis]
        widest = min(4, VECTOR_BYTES // itemsize(self.dtype))
        return int(np.gcd.reduce([widest, self.alignment, *others])) if self.strides[axis] == 1 else 1


class Part(NamedTuple):
    """One block's part of a nest: its lengths and its operands."""

    kernel: Kernel
    lengths: tuple[Length, ...]
    reads: tuple[Operand, ...]
    writes: tuple[Operand, ...]


def unravel(number: str, lengths: Sequence[int]) -> list[str]:
    """Define i0, i1, ... as the indices of the element with this number, in C order."""
    lines, below = [], 1
    for axis, length in reversed(list(enumerate(lengths))):
        index = number + f" / {below}" * (below > 1) + f" % {length}" * any(n > 1 for n in lengths[:axis])
        lines.append(f"const int i{axis} = {f'as_int({index})' if length > 1 else 0};")
        below *= length
    return lines[::-1]


def within(indices: Sequence[str], lengths: Sequence[Length]) -> list[str]:
    """The conditions that keep these indices below the lengths that vary."""
    return [f"{i} < {length.code}" for i, length in zip(indices, lengths, strict=False) if length.varies]


def when(conditions: Sequence[str], *lines: str) -> str:
    return block(f"if ({' && '.join(conditions)})" if conditions else "", *lines)
