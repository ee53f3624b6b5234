"""Replaces some matmuls by kinds that are quicker, or easier for threads to share.

- Split-K cuts a sum over the rows of a step, such as a weight gradient, into blocks of rows. A thread then
  takes a block through the forward pass, the backward pass and the gradients while it is in cache. The blocks
  follow from the shapes alone and are added in order, so the number of threads changes no bit.
- A symmetric result, such as `X @ X.mT`, is half computed and half mirrored. A mirrored element has the same
  terms in the same order, so it has the same bits as a computed one.
- A grid shares a matmul by its columns too, since a thread with few rows would still read the whole right
  matrix. That costs a barrier on each side of the matmul, and changes no bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import DynamicDim, capacity
from ..kernels import Access, Buffer, Kernel, Loop, Matmul, work
from ..plan import copy_kernel
from .ir import KINDS, SIZES, FunctionBuilder, Module, Value
from .shares import Share
from .target import CACHE_LINE, Target

# Split-K
_MAX_BLOCK_ROWS = 512
_MIN_BLOCK_ROWS = 64
_MIN_BLOCK_WORK = 1_000_000
_MAX_WORK_OF_FEW_BLOCKS = 16_000_000  # for each block: above it, sharing rows keeps more cores busy
# Symmetric results
_MIN_SIDE = 128
# Grids
_MIN_ROWS_PER_THREAD = 48
_MIN_COLUMNS = 256
_MIN_RIGHT_ELEMENTS = 2**17
_READING_WORK = 12  # for one element of a right matrix that is not in the core's cache
CELL_ROWS = 128  # a grid's cells have at least this many rows, or all of them


@dataclass(frozen=True, eq=False)
class PartialMatmul(Matmul):
    """Writes each block's partial sum of `whole`. Its rows, and those of both its reads, are the step's."""

    whole: Matmul
    block_rows: int


@dataclass(frozen=True, eq=False)
class AddPartials(Loop):
    """Adds up the blocks' partial sums. Its read is the first, and the others follow in that buffer."""

    block_rows: int


def split_sums(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Replace each sum over the step's rows by a PartialMatmul and an AddPartials, if that pays."""
    block_rows = _choose_block_rows(kernels)
    split: list[Kernel] = []
    for kernel in kernels:
        if not (block_rows and isinstance(kernel, Matmul) and isinstance(kernel.depth, DynamicDim)):
            split.append(kernel)
            continue
        (left, right), (out, _, strides) = kernel.reads, kernel.writes[0]
        line = CACHE_LINE // out.itemsize
        padded = math.ceil(out.nbytes / CACHE_LINE) * line  # so that no two threads write to one line
        partials = Access(
            Buffer((math.ceil(capacity(kernel.depth) / block_rows), padded), out.dtype), 0, strides
        )
        reads, copy = (left._replace(strides=left.strides[::-1]), right), copy_kernel(out, out)
        split += [
            PartialMatmul(
                (kernel.depth, kernel.shape[1]), reads, (partials,), kernel.shape[0], kernel, block_rows
            ),
            AddPartials(kernel.shape, (partials,), kernel.writes, copy.body, copy.stores, block_rows),
        ]
    return split


def _choose_block_rows(kernels: Sequence[Kernel]) -> int | None:
    """Return the rows of a block, or None if the step is too small or its matrices are too large."""
    matmuls = [kernel for kernel in kernels if isinstance(kernel, Matmul)]
    depths = {matmul.depth for matmul in matmuls if isinstance(matmul.depth, DynamicDim)}
    if len(depths) != 1 or any(len(matmul.shape) > 2 for matmul in matmuls):
        return None
    # Each matmul's fixed dimensions. It has two if exactly one dimension is the step's rows.
    sides = [[dim for dim in (*matmul.shape, matmul.depth) if isinstance(dim, int)] for matmul in matmuls]
    if min(map(len, sides)) < 2:
        return None
    pairs = [pair for pair in sides if len(pair) == 2]
    # A block's activations must outnumber the weights and gradients that each block reads and writes.
    min_rows = max(_MIN_BLOCK_ROWS, 2 * sum(map(math.prod, pairs)) / sum(map(sum, pairs)))
    rows, step_work, blocks = capacity(depths.pop()), sum(map(work, kernels)), 1
    while rows > blocks * _MAX_BLOCK_ROWS:
        blocks *= 2
    # More blocks can use more threads, but each adds a partial sum. So the work required grows with them.
    while rows >= 2 * blocks * min_rows and step_work >= 2 * blocks * min(blocks, 8) * _MIN_BLOCK_WORK:
        blocks *= 2
    starves_cores = blocks < 8 and step_work > blocks * _MAX_WORK_OF_FEW_BLOCKS
    return None if blocks == 1 or rows < blocks * min_rows or starves_cores else math.ceil(rows / blocks)


def emit_add_partials(module: Module, kernel: AddPartials, target: Target) -> str:
    """Define `f(partials, out, elements, stride, blocks)`. The partials lie `stride` elements apart."""
    code, kind = FunctionBuilder(module), KINDS[kernel.writes[0].buffer.dtype]
    partials, out = code.pointer_parameter(kind), code.pointer_parameter(kind)
    elements, stride, blocks = (code.index_parameter() for _ in range(3))
    lanes = target.vector_bytes // SIZES[kind]

    def add(start: Value, count: Value | None) -> None:
        total = [code.constant(-0.0, kind, lanes)]
        with code.loop(0, blocks, 1, total) as block:
            total[0] += (partials + block * stride + start).load(lanes, count)
        (out + start).store(total[0], count)

    code.each_vector(elements, lanes, add)
    return module.define(code, "add_partials")


@dataclass(frozen=True, eq=False)
class SymmetricMatmul(Matmul):
    """A matmul that computes about half of the squares in its rows, and mirrors those into other rows."""


def mark_symmetric(kernels: Sequence[Kernel]) -> list[Kernel]:
    """Mark each large matmul of a matrix with its transpose, or of a symmetric matrix with itself."""
    marked: list[Kernel] = []
    symmetric: set[Access] = set()
    for kernel in kernels:
        if isinstance(kernel, Matmul) and isinstance(side := kernel.shape[-2], int):
            left, right = kernel.reads
            transposed = left._replace(strides=(*left.strides[:-2], left.strides[-1], left.strides[-2]))
            is_square = kernel.shape[-1] == side >= _MIN_SIDE
            is_squaring = right == left and left in symmetric and kernel.depth == side
            if is_square and (right == transposed or is_squaring):
                symmetric.add(kernel.writes[0])
                kernel = SymmetricMatmul(kernel.shape, kernel.reads, kernel.writes, kernel.depth)
        marked.append(kernel)
    return marked


def is_computed(row: Value, column: Value, squares: int) -> Value:
    """Whether to compute this square of a symmetric result, or else mirror it. A side has `squares` of them.

    Each row computes the half that follows its diagonal, wrapping round, so threads get equal shares.
    """
    twice_ahead = (column + squares - row) % squares * 2
    wins_tie = ((row.at_most(column) & 1).equals(0)).equals(row < column)
    return (twice_ahead < squares) | (twice_ahead.equals(squares) & wins_tie)


@dataclass(frozen=True, eq=False)
class GridMatmul(Matmul):
    """A matmul that is cut into cells of rows and columns, which the threads divide."""


def reading_work(kernel: Kernel) -> int:
    """Estimate the cost of reading a large right matrix, which outweighs the arithmetic of a few rows."""
    if type(kernel) is not Matmul or len(kernel.shape) > 2:
        return 0
    columns = capacity(kernel.shape[1])
    elements = capacity(kernel.depth) * columns
    return _READING_WORK * elements if columns >= _MIN_COLUMNS and elements >= _MIN_RIGHT_ELEMENTS else 0


def mark_grids(kernels: Sequence[Kernel], parts: int) -> list[Kernel]:
    """Mark the matmuls with a large right matrix and too few rows to share among `parts` threads."""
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

    For a grid, this adds the parameters of a `Share`, and leaves the function if that is empty.
    """
    columns = capacity(matmul.shape[-1])
    if not isinstance(matmul, GridMatmul):
        return 0, columns
    start, stop = Share.parameter(code).of(columns, unit)
    code.return_if(start.equals(stop))
    return start, stop
