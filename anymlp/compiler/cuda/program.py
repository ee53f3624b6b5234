"""From a plan to the launches of one step, their source text, and the layout of their memory."""

import functools
import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from ..graph import Free, Graph, Role
from ..kernels import Buffer, Kernel, Plan
from ..machine import lay_out
from ..plan import make_plan
from ..stages import Chain, make_stages
from .products import Gemm, as_gemm, with_plain_operands
from .source import Segment, block

BLOCK_THREADS = 128
_ALIGNMENT = 256
_CACHED_PROGRAMS = 64
_PARAMETERS = "char* memory, int ahead, int rows"  # `ahead` is the step's place within its graph


class Launch(NamedTuple):
    name: str
    blocks: int
    threads: int = BLOCK_THREADS


class Program:
    """All of a program's own memory is one allocation. It ends with the control block.

    The host writes that block before each run, so nothing that varies is frozen in a graph. It has 64-bit
    words: the number of steps done, then the address and the length of each of the caller's arrays. A record
    of the scalar inputs for each step follows.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan = plan = with_plain_operands(plan)
        scalars = plan.inputs[Role.SCALAR]
        self.record = np.dtype(
            [(f"n{i}", buffer.dtype, buffer.shape) for i, buffer in enumerate(scalars)], align=True
        )
        tables = [b for b in plan.inputs[Role.FIXED] if b.shape and isinstance(b.shape[0], Free)]
        self.external = [*tables, *plan.flowing]
        self.header_bytes = 8 * (1 + 2 * len(self.external))
        self.bad_index = Buffer((), "int32", data=bytes(4))
        used = [access.buffer for kernel in plan.kernels for access in (*kernel.reads, *kernel.writes)]
        own = [
            (buffer, buffer.nbytes)
            for buffer in dict.fromkeys([self.bad_index, *used])
            if buffer.role in (None, Role.FIXED) and buffer not in self.external
        ]
        self.spans, self.control = lay_out(plan, own, _ALIGNMENT)
        self.advance = Launch("advance", 1, 1)
        self._functions = [
            block(
                f'extern "C" __global__ void advance({_PARAMETERS})',
                f"*(long long*)(memory + {self.control}LL) += ahead;",
            )
        ]
        self.step: list[Launch | Gemm] = []
        for stage in make_stages(plan):
            # Chains are lined up by their ends, so that all the updates share one launch.
            rounds = itertools.zip_longest(*(self._pieces(chain)[::-1] for chain in stage))
            for pieces in reversed(list(rounds)):
                self.step += [piece for piece in pieces if isinstance(piece, Gemm)]
                if segments := [piece for piece in pieces if piece and isinstance(piece, list)]:
                    self.step.append(self._define(segments))
        self.source = "\n\n".join(self._functions) + "\n"

    def _pieces(self, chain: Chain) -> list[Any]:
        """Segments, which may be empty, with a product for cuBLAS between each two."""
        pieces: list[Any] = [[]]
        for kernel in chain:
            if gemm := as_gemm(kernel, self.plan):
                pieces += [gemm, []]
            else:
                pieces[-1].append(kernel)
        return pieces

    def _define(self, segments: list[list[Kernel]]) -> Launch:
        """One function, in which each segment has a range of the grid's blocks."""
        name, blocks = f"fused{len(self._functions)}", 0
        branches: list[str] = []
        for kernels in segments:
            segment = Segment(kernels, self._address, lambda table: self._control_word(table, 1))
            index = f"const long long index = (blockIdx.x - {blocks}LL) * {BLOCK_THREADS} + threadIdx.x;"
            blocks += math.ceil(segment.threads / BLOCK_THREADS)
            branches.append(
                block(f"{'else ' * bool(branches)}if (blockIdx.x < {blocks})", index, *segment.code)
            )
        self._functions.append(
            block(
                f'extern "C" __global__ void __launch_bounds__({BLOCK_THREADS}, 1) {name}({_PARAMETERS})',
                f"const long long* control = (const long long*)(memory + {self.control}LL);",
                f"int* bad_index = (int*)({self._address(self.bad_index)});",
                "const long long step = control[0] + ahead;",
                *branches,
            )
        )
        return Launch(name, blocks)

    def _control_word(self, buffer: Buffer, which: int) -> str:
        return f"control[{1 + 2 * self.external.index(buffer) + which}]"

    def _address(self, buffer: Buffer) -> str:
        if buffer in self.spans:
            return f"memory + {self.spans[buffer].start}LL"
        if buffer.role is Role.SCALAR:
            field = self.record.fields[f"n{self.plan.inputs[Role.SCALAR].index(buffer)}"]  # type: ignore[index]
            return f"memory + {self.control + self.header_bytes + field[1]}LL + step * {self.record.itemsize}"
        start = f"(char*){self._control_word(buffer, 0)}"
        return f"{start} + step * {buffer.nbytes}LL" if buffer in self.plan.flowing else start


@functools.lru_cache(_CACHED_PROGRAMS)
def make_program(graph: Graph) -> Program:
    return Program(make_plan(graph))
