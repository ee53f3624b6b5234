"""The recorded form of one step of a loop: a list of array operations, hashable as a whole."""

from dataclasses import dataclass
from enum import Enum
from typing import Any, Literal, NamedTuple


class NotCompilable(Exception):
    """The code uses something outside the compiler's closed list of operations."""


@dataclass(frozen=True)
class DynamicDim:
    """A dimension whose length is given at run time, so that one program serves every length.

    With a capacity it is the number of rows in a step, from 1 to that capacity. Without one it is the
    length of a table, which only `take` can read.
    """

    capacity: int | None = None


Dim = int | DynamicDim
Shape = tuple[Dim, ...]
# The coarsest format to which a float32 matmul may round its operands. A target may keep more digits.
Precision = Literal["tf32", "bf16"] | None


def capacity(dim: Dim) -> int:
    """Return the largest length that `dim` can have."""
    if isinstance(dim, int):
        return dim
    if dim.capacity is None:
        raise NotCompilable("a table can only be read with take")
    return dim.capacity


class Role(Enum):
    """Where an input's value comes from in each step."""

    CARRIED = "the step before"
    FIXED = "the caller, the same in every step"
    STREAM = "the next rows of the caller's array"
    SCALAR = "the next entry of a list of numbers"
    SUMS = "zeros, which each step puts back"  # only a plan has these, for the results of `scatter_add`


class Node(NamedTuple):
    """One operation of a graph. `args` are the positions of earlier nodes."""

    op: str
    args: tuple[int, ...]
    shape: Shape
    dtype: str
    detail: Any = None  # such as an input's role and position, a constant's bytes or a view's layout


class Graph(NamedTuple):
    """One step of a loop: its operations in order, and which of them are its outputs."""

    nodes: tuple[Node, ...]
    updates: tuple[int, ...]  # the next value of each carried input, in order
    results: tuple[int, ...]  # the rows that each step appends to an output
    members: int = 1  # how many independent problems lie along the first axis of the stacked inputs


SOURCES = frozenset({"input", "constant"})
VIEWS = frozenset({"permute", "reshape", "slice", "broadcast"})
REDUCTIONS = frozenset({"sum", "max"})  # along the last axis, which is kept
MAX_ENTRIES = 2**31 - 1  # of a matrix that is read or written at computed indices, which are int32

# Elementwise operations, by the kinds of dtype that they take: b(oolean), i(nteger), f(loat).
COMPARISONS = frozenset({"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"})
ELEMENTWISE: dict[str, str] = {
    **dict.fromkeys(["astype", "where", "equal", "not_equal"], "bif"),
    **dict.fromkeys(["less", "less_equal", "greater", "greater_equal"], "if"),
    **dict.fromkeys(["add", "subtract", "multiply", "negative", "abs", "maximum", "minimum"], "if"),
    **dict.fromkeys(["bitwise_and", "bitwise_or", "bitwise_xor"], "bi"),
    **dict.fromkeys(["bitwise_left_shift", "bitwise_right_shift"], "i"),
    **dict.fromkeys(["divide", "sqrt", "pow", "hypot", "copysign", "floor", "ceil", "round", "trunc"], "f"),
    **dict.fromkeys(["exp", "expm1", "log", "log1p", "sin", "cos", "tan", "sinh", "cosh", "tanh"], "f"),
    **dict.fromkeys(["asin", "acos", "atan", "atan2", "asinh", "acosh", "atanh"], "f"),
}
DTYPES = ("bool", "int32", "int64", "float32", "float64")
