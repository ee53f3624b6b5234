"""CUDA C++ for a segment: consecutive kernels of a chain, which one launch runs together.

A team of up to 32 threads takes each row through all of them. A team lies within one warp, so it needs no
shared memory, and its sums have a fixed order. A lone elementwise kernel gets a thread for each element.
"""

import math
import textwrap
from collections.abc import Callable, Sequence

import numpy as np

from ..graph import Dim, Free, capacity
from ..kernels import Access, Buffer, Gather, Instruction, Kernel, Loop, Product
from .expressions import TYPES, expression, literal

WARP = 32
_REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}


def block(head: str, *lines: str) -> str:
    return "\n".join([f"{head} {{".lstrip(), *(textwrap.indent(line, "  ") for line in lines), "}"])


def _team_for(count: int) -> int:
    return min(WARP, 1 << (count - 1).bit_length())


def serial_steps(product: Product) -> int:
    """The multiply-adds that each thread of a team would do, one after another, for one row."""
    columns = capacity(product.shape[-1])
    across = _team_for(columns)
    return math.ceil(columns / across) * math.ceil(capacity(product.depth) * across / WARP)


def _length(dim: Dim) -> str:
    return "rows" if isinstance(dim, Free) else str(dim)


class Segment:
    """`code` runs in `threads` threads, each of which has its number in `index`.

    `address` and `table_rows` give C++ for a buffer's first byte and for the length of a table.
    """

    def __init__(
        self, kernels: Sequence[Kernel], address: Callable[[Buffer], str], table_rows: Callable[[Buffer], str]
    ) -> None:
        self._address, self._table_rows = address, table_rows
        first, *others = kernels
        *outer, columns = first.shape
        self._rows = [f"i{axis}" for axis in range(len(outer))]
        reduces = isinstance(first, Loop) and any(store.reduction for store in first.stores)
        if others or reduces or isinstance(first, Product):
            self._team = width = _team_for(
                max(capacity(k.shape[-1]) * capacity(getattr(k, "depth", 1)) for k in kernels)
            )
            start = [
                f"const int lane = index % {width};",
                f"const unsigned team = {hex(2**width - 1)}u << (threadIdx.x % {WARP} - lane);",
            ]
            body = ["\n__syncwarp(team);\n".join(block("", *self._by_team(kernel)) for kernel in kernels)]
        else:
            width = capacity(columns)
            start, body = [f"const long long column = index % {width};"], self._element(first)
        self.threads = width
        for axis in reversed(range(len(outer))):
            wrapped = f" % {capacity(outer[axis])}" if axis else ""
            start.append(f"const long long i{axis} = index / {self.threads}{wrapped};")
            self.threads *= capacity(outer[axis])
        inside = " && ".join(f"i{axis} < {_length(dim)}" for axis, dim in enumerate(outer))
        self.code = [*start, block(f"if ({inside})", *body)]

    def _at(self, access: Access, *indices: str) -> str:
        terms = [f"{i} * {stride}LL" for i, stride in zip(indices, access.strides, strict=True) if stride]
        offset = " + ".join([str(access.offset), *terms])
        return f"(({TYPES[access.buffer.dtype]}*)({self._address(access.buffer)}))[{offset}]"

    def _here(self, access: Access) -> str:
        return self._at(access, *self._rows, "column")

    def _element(self, kernel: Kernel) -> list[str]:
        if isinstance(kernel, Gather):
            indices, table = kernel.reads
            # Checking the indices on the host would make it wait, so a bad one is reported afterwards.
            return [
                f"const unsigned long long picked = {self._here(indices)};",
                f"if (picked >= (unsigned long long){self._table_rows(table.buffer)}) *bad_index = 1;",
                f"else {self._here(kernel.writes[0])} = {self._at(table, 'picked', 'column')};",
            ]
        assert isinstance(kernel, Loop)
        lines = []
        for position, instruction in enumerate(kernel.body):
            if instruction.op == "load":
                value = self._here(kernel.reads[instruction.detail])
            else:
                value = expression(instruction, [f"v{arg}" for arg in instruction.args])
            lines.append(f"const {TYPES[instruction.dtype]} v{position} = {value};")
        for number, (access, store) in enumerate(zip(kernel.writes, kernel.stores, strict=True)):
            if store.reduction:
                lines.append(
                    _combine(store.reduction, access.buffer.dtype, f"total{number}", f"v{store.value}")
                )
            else:
                lines.append(f"{self._here(access)} = v{store.value};")
        return lines

    def _by_team(self, kernel: Kernel) -> list[str]:
        if isinstance(kernel, Product):
            return [self._product(kernel)]
        before, after = [], []
        for number, (access, store) in enumerate(
            zip(kernel.writes, getattr(kernel, "stores", ()), strict=False)
        ):
            if store.reduction:
                dtype, total = access.buffer.dtype, f"total{number}"
                identity = np.array(_REDUCTIONS[store.reduction][1], dtype).tobytes()
                before.append(f"{TYPES[dtype]} {total} = {literal(identity, dtype)};")
                after.append(self._across_team(store.reduction, dtype, total, 1))
                after.append(f"if (lane == 0) {self._at(access, *self._rows, '0')} = {total};")
        head = f"for (int column = lane; column < {kernel.shape[-1]}; column += {self._team})"
        return [*before, block(head, *self._element(kernel)), *after]

    def _product(self, product: Product) -> str:
        """Threads that no column needs take a share of the depth."""
        (left, right), out, columns = product.reads, product.writes[0], capacity(product.shape[-1])
        across, dtype = min(self._team, _team_for(columns)), out.buffer.dtype
        term = f"{self._at(left, *self._rows, 'k')} * {self._at(right, *self._rows[:-1], 'k', 'column')}"
        terms = f"for (int k = lane / {across}; k < {_length(product.depth)}; k += {self._team // across})"
        return block(
            f"for (int first = 0; first < {columns}; first += {across})",
            f"const int column = first + lane % {across};",
            f"{TYPES[dtype]} total = 0;",
            block(f"if (column < {columns})", "#pragma unroll 8", f"{terms} total += {term};"),
            self._across_team("sum", dtype, "total", across),
            f"if (column < {columns} && lane < {across}) {self._here(out)} = total;",
        )

    def _across_team(self, reduction: str, dtype: str, total: str, spacing: int) -> str:
        """Combine `total` over the threads that lie a multiple of `spacing` apart."""
        return block(
            f"for (int gap = {spacing}; gap < {self._team}; gap *= 2)",
            f"const {TYPES[dtype]} other = __shfl_xor_sync(team, {total}, gap);",
            _combine(reduction, dtype, total, "other"),
        )


def _combine(reduction: str, dtype: str, total: str, term: str) -> str:
    return f"{total} = {expression(Instruction(_REDUCTIONS[reduction][0], (), dtype), [total, term])};"
