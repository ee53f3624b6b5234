"""Lets threads share a matmul by its columns too, where each would get too few of its rows.

A thread that has a few rows still reads, and maybe packs, the whole right matrix. In a grid it reads only its
own columns. That costs a barrier on each side of the matmul, and changes no bit.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import capacity
from ..kernels import Kernel, Matmul
from .ir import FunctionBuilder, Value

_MIN_ROWS_PER_THREAD = 48
_MIN_COLUMNS = 256
_MIN_RIGHT_ELEMENTS = 2**17
_READING_WORK = 12  # for one element of a right matrix that is not in the core's cache
CELL_ROWS = 128  # a grid's cells have at least this many rows, or all of them


@dataclass(frozen=True, eq=False)
class GridMatmul(Matmul):
    """A matmul that is cut into cells of rows and columns, one for each thread."""


def reading_work(kernel: Kernel) -> int:
    """The cost of reading a large right matrix, which outweighs the arithmetic when there are few rows."""
    if type(kernel) is not Matmul or len(kernel.shape) > 2:
        return 0
    columns = capacity(kernel.shape[1])
    elements = capacity(kernel.depth) * columns
    return _READING_WORK * elements if columns >= _MIN_COLUMNS and elements >= _MIN_RIGHT_ELEMENTS else 0


def mark_grids(kernels: Sequence[Kernel], parts: int) -> list[Kernel]:
    """Mark the matmuls with a large right matrix and too few rows for so many threads."""
    return [
        GridMatmul(k.shape, k.reads, k.writes, k.depth, precision=k.precision)
        if isinstance(k, Matmul)
        and parts > 1
        and reading_work(k)
        and capacity(k.shape[0]) < _MIN_ROWS_PER_THREAD * parts
        else k
        for k in kernels
    ]


def own_columns(code: FunctionBuilder, matmul: Matmul, unit: int) -> tuple[Value | int, Value | int]:
    """Return the start and the stop of the columns that a matmul's function computes, in whole `unit`s.

    For a grid, this adds the parameters `part` and `parts`, and leaves the function if the part is empty.
    """
    columns = capacity(matmul.shape[-1])
    if not isinstance(matmul, GridMatmul):
        return 0, columns
    part, parts = code.index_parameter(), code.index_parameter()
    start, stop = ((p * -(-columns // unit) // parts * unit).at_most(columns) for p in (part, part + 1))
    code.return_if(start.equals(stop))
    return start, stop
