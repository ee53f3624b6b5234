"""`scatter_add` on a GPU, where threads add in any order: in fixed point, whose sums ignore the order.

The unit is 2⁻⁶¹ of the sum of all the values' sizes, so no sum can overflow. Each member has its own.
"""

import numpy as np

from .. import record
from ..c_expressions import clamped, instruction_count
from ..graph import Graph
from ..kernels import Scatter, SparseLoop, entry_count
from ..record import Recorder, Tensor
from .loops import Code, each_vector, index_names, vector_code
from .operands import Length, Operand, Part, block

_UNITS = 2.0**61


def in_fixed_point(graph: Graph) -> Graph:
    """Give each `scatter_add` integer sums and its values' bound, and convert the sums on reading."""
    if all(node.op != "scatter_add" for node in graph.nodes):
        return graph
    recorder = Recorder()
    new: list[Tensor] = []
    fixed: dict[int, tuple[Tensor, Tensor]] = {}  # the sums and the bound, by the old node's position

    def as_float(sums: Tensor, bound: Tensor) -> Tensor:
        return record.astype(sums, bound.dtype) * (1 / _UNITS) * bound

    for position, (op, old_args, shape, dtype, detail) in enumerate(graph.nodes):
        args, source = [new[arg] for arg in old_args], fixed.get(old_args[0]) if old_args else None
        if op == "scatter_add":
            first, *others = map(abs, args[len(args) // 2 :])
            sizes = record.reduce("sum", record.reduce("sum", sum(others, first), -1), -2)
            bound = sizes + np.finfo(dtype).smallest_normal
            fixed[position] = recorder.add(op, [*args, bound], shape, "int64", detail), bound
            new.append(as_float(*fixed[position]))
        elif source and op == "lookup":
            new.append(as_float(record.lookup(source[0], args[1]), source[1]))
        elif source and (op, dtype) == ("astype", "bool"):
            new.append(record.astype(source[0], bool))
        else:
            new.append(recorder.add(op, args, shape, dtype, detail))
    updates, results = (tuple(new[old].position for old in each) for each in (graph.updates, graph.results))
    return graph._replace(nodes=tuple(recorder.nodes), updates=updates, results=results)


def scatter_code(part: Part) -> Code:
    """Write a `Scatter`. If the bound is not finite, each term counts as 1, so no sum is finite either."""
    assert isinstance(part.kernel, Scatter)
    terms, indices, (*operands, bound) = part.kernel.terms, index_names(part), part.reads
    additions = [
        block(
            "",
            _sum_address(part, index),
            f"const auto share = {_element(value, indices)} / bound;",
            f"const long long term = isfinite(bound) ? (long long)(share * {_UNITS!r}f) : 1;",
            "if (term) atomicAdd(address, (unsigned long long)term);",
        )
        for index, value in zip(operands, operands[terms:], strict=False)
    ]
    return each_vector(part, 1, 20 * terms, f"const auto bound = {_element(bound, indices)};", *additions)


def sparse_loop_code(part: Part) -> Code:
    """Write a `SparseLoop`. Of the threads that name one entry, the one that takes its sum runs the loop."""
    kernel, indices = part.kernel, index_names(part)
    assert isinstance(kernel, SparseLoop)
    count = len(kernel.loop.reads)

    def at_entry(operand: Operand) -> Operand:
        return operand._replace(code=f"{operand.address(indices)} + at", strides=(0,), alignment=1)

    def read(position: int, operand: Operand) -> Operand:
        if kernel.reads[position].buffer is kernel.writes[-1].buffer:
            return Operand("sum", operand.dtype, (0,), is_value=True)
        if kernel.is_entrywise(position):
            return at_entry(operand)
        return Operand(_element(operand, indices), operand.dtype, (0,), is_value=True)

    reads = tuple(read(*each) for each in enumerate(part.reads[:count]))
    entry = Part(kernel.loop, (Length.fixed(1),), reads, tuple(map(at_entry, part.writes[:-1])))
    visits = [
        block(
            "",
            _sum_address(part, index),
            block("if (const long long sum = atomicExch(address, 0ull))", *vector_code(entry, ["0"], 1)),
        )
        for index in part.reads[count:]
    ]
    return each_vector(part, 1, len(visits) * (1 + instruction_count(kernel.loop)), *visits)


def _element(operand: Operand, indices: list[str]) -> str:
    return operand.code if operand.is_value else f"*({operand.address(indices)})"


def _sum_address(part: Part, index: Operand) -> str:
    """Define `at`, the index of this thread's entry, and the `address` of its sum."""
    indices, entries = index_names(part), entry_count(part.kernel.writes[-1].buffer)
    return "\n".join(
        [
            f"const int named = {_element(index, indices)}, at = {clamped('named', entries)};",
            f"const auto address = (unsigned long long*)({part.writes[-1].address(indices)} + at);",
        ]
    )
