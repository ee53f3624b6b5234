"""Splits the matmuls that sum over the rows of a step, such as weight gradients, into blocks of rows.

This is split-K. A thread then takes a block through the forward pass, the backward pass and the gradients
while the block is in its cache, and only the small partial sums pass between cores. The blocks follow from
the shapes alone and are added in order, so the number of threads changes no bit.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from ..graph import DynamicDim, capacity
from ..kernels import Access, Buffer, Kernel, Loop, Matmul, work
from ..plan import copy_kernel
from .ir import KINDS, SIZES, FunctionBuilder, Module, Value
from .target import CACHE_LINE, Target

_MAX_BLOCK_ROWS = 512
_MIN_BLOCK_ROWS = 64
_MIN_BLOCK_WORK = 1_000_000
_MAX_WORK_OF_FEW_BLOCKS = 16_000_000  # a block is one thread's, and more work than this could use several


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
    # The fixed dimensions of each matmul: two, if it runs over the step's rows once.
    sides = [[dim for dim in (*matmul.shape, matmul.depth) if isinstance(dim, int)] for matmul in matmuls]
    if min(map(len, sides)) < 2:
        return None
    pairs = [pair for pair in sides if len(pair) == 2]
    # A block must have more numbers than the matrices that it is multiplied by or adds to.
    min_rows = max(_MIN_BLOCK_ROWS, 2 * sum(map(math.prod, pairs)) / sum(map(sum, pairs)))
    rows, step_work, blocks = capacity(depths.pop()), sum(map(work, kernels)), 1
    while rows > blocks * _MAX_BLOCK_ROWS:
        blocks *= 2
    # More blocks let more threads in, but each has a partial sum to be added. So later ones need more work.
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
