"""`scatter_add` on a GPU, where threads add in any order: in fixed point, whose sums ignore the order.

The unit is 2⁻⁶¹ of the sum of all the values' sizes, so no sum can overflow. Each member has its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import record
from ..c_expressions import TYPES, clamped, instruction_count
from ..graph import Graph, Shape, capacity
from ..kernels import EntryLoop, Scatter, SparseLoop, entry_count
from ..record import Recorder, Tensor
from .loops import Code, each_vector, index_names, vector_code
from .operands import Length, Operand, Part, block

_UNITS = 2.0**61


def in_fixed_point(graph: Graph) -> Graph:
    """Give each `scatter_add` integer sums and its values' bound, and convert the sums on reading.

    A product with the transpose of sparse rows is such a sum too.
    """
    if all(node.op not in ("scatter_add", "sparse_matmul") for node in graph.nodes):
        return graph
    recorder = Recorder()
    new: list[Tensor] = []
    fixed: dict[int, tuple[Tensor, Tensor]] = {}  # the sums and the bound, by the old node's position

    def add_sums(op: str, args: list[Tensor], shape: Shape, detail: Any, sizes: Tensor) -> Tensor:
        bound = (
            record.reduce("sum", record.reduce("sum", sizes, -1), -2) + np.finfo(sizes.dtype).smallest_normal
        )
        fixed[len(new)] = recorder.add(op, [*args, bound], shape, "int64", detail), bound
        return _as_float(*fixed[len(new)])

    for op, old_args, shape, dtype, detail in graph.nodes:
        args, source = [new[arg] for arg in old_args], fixed.get(old_args[0]) if old_args else None
        if op == "scatter_add":
            first, *others = map(abs, args[len(args) // 2 :])
            new.append(add_sums(op, args, shape, detail, sum(others, first)))
        elif op == "sparse_matmul" and detail:
            sizes = recorder.add("entry_loop", args[:3], (args[0].shape[0], 1), dtype, "sizes")
            new.append(add_sums("entry_loop", args, shape, "scatter", sizes * abs(args[3])))
        elif op == "sparse_matmul":
            new.append(recorder.add("entry_loop", args, shape, dtype, "product"))
        elif source and op == "lookup":
            new.append(_as_float(record.lookup(source[0], args[1]), source[1]))
        elif source and (op, dtype) == ("astype", "bool"):
            new.append(record.astype(source[0], bool))
        else:
            new.append(recorder.add(op, args, shape, dtype, detail))
    updates, results = (tuple(new[old].position for old in each) for each in (graph.updates, graph.results))
    return graph._replace(nodes=tuple(recorder.nodes), updates=updates, results=results)


def _as_float(sums: Tensor, bound: Tensor) -> Tensor:
    return record.astype(sums, bound.dtype) * (1 / _UNITS) * bound


def _add_term(value: str, bound: str) -> str:
    """Add a value to the sum at `address`. If the bound is not finite, it counts as 1, and spoils it."""
    term = f"isfinite({bound}) ? (long long)({value} / {bound} * {_UNITS!r}f) : 1"
    return f"if (const long long term = {term}) atomicAdd(address, (unsigned long long)term);"


def scatter_code(part: Part) -> Code:
    """Write a `Scatter`."""
    assert isinstance(part.kernel, Scatter)
    terms, indices, (*operands, bound) = part.kernel.terms, index_names(part), part.reads
    additions = [
        block("", _sum_address(part, index), _add_term(_element(value, indices), "bound"))
        for index, value in zip(operands, operands[terms:], strict=False)
    ]
    return each_vector(part, 1, 20 * terms, f"const auto bound = {_element(bound, indices)};", *additions)


def entry_loop_code(part: Part, lengths: Sequence[str]) -> Code:
    """Write an `EntryLoop`, given the lengths of its columns and values. No index leads outside them."""
    kernel, indices, (out,) = part.kernel, index_names(part), part.writes
    assert isinstance(kernel, EntryLoop)
    (spans, columns, values, *others), value = part.reads, f"({part.reads[2].code})[entry]"
    matrix = kernel.reads[3] if kernel.job == "product" else kernel.writes[0]
    height, width = map(capacity, matrix.buffer.shape[-2:])
    at = f"(long long)({clamped(f'({columns.code})[entry]', height)}) * {width} + column"
    before, after = f"{TYPES[values.dtype]} total = 0;", f"{_element(out, indices)} = total;"
    if kernel.job == "product":
        inside = [f"total += {value} * ({others[0].address(indices)})[{at}];"]
    elif kernel.job == "sizes":
        inside = [f"total += {value} < 0 ? -{value} : {value};"]
    else:
        before, after = (
            "const auto factor = {}, bound = {};".format(*(_element(o, indices) for o in others)),
            "",
        )
        inside = [f"const auto address = (unsigned long long*)({out.address(indices)} + {at});"]
        inside.append(_add_term(f"{value} * factor", "bound") if kernel.job == "scatter" else "*address = 0;")
    within = " && ".join(f"entry < {end}" for end in ("span[1]", *lengths))
    span = f"const auto span = (const unsigned long long*)({spans.address(indices)});"
    loop = block(f"for (auto entry = span[0]; {within}; entry++)", *inside)
    return each_vector(part, 1, 100, span, before, loop, after)


def sparse_loop_code(part: Part) -> Code:
    """Write a `SparseLoop`. Of the threads that name one entry, the one that takes its sum runs the loop."""
    kernel, indices = part.kernel, index_names(part)
    assert isinstance(kernel, SparseLoop)
    count = len(kernel.loop.reads)

    def at_entry(operand: Operand, at: str = "at") -> Operand:
        return operand._replace(code=f"{operand.address(indices)} + {at}", strides=(0,), alignment=1)

    def read(position: int, operand: Operand) -> Operand:
        if kernel.reads[position].buffer is kernel.writes[-1].buffer:
            return Operand("sum", operand.dtype, (0,), is_value=True)
        if kernel.is_entrywise(position):
            return at_entry(operand)
        if along := kernel.loop.reads[position].strides[-1]:
            return at_entry(operand, f"at % {kernel.loop.shape[-1]} * {along}")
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
