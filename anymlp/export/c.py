"""The recorded forward pass as one C99 file. It knows operations, and no formula of the network's.

The graph is planned for one row, and each kernel is printed as `for` loops. They are shaped so that
`cc -O2` vectorises them: fixed lengths, whole vectors, and no sum that would have to be reordered.
"""

import contextlib
import math
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..compiler.c_expressions import (
    C99,
    TYPES,
    c_number,
    clamped,
    expression,
    reduction_start,
    reduction_step,
)
from ..compiler.graph import DynamicDim, Graph, NotCompilable, Role, Shape, capacity
from ..compiler.kernels import Access, Buffer, Gather, Kernel, Loop, Matmul, entry_count
from ..compiler.plan import dense_strides, make_plan
from .c_memory import make_member_loops, make_stack
from .c_names import function_name
from .graph import freeze

_VECTOR_BYTES = 16  # what every x86-64 and ARM64 processor has
_PANEL_VECTORS = 8  # sums that a product keeps in registers: half of SSE's sixteen
_LANES = 8  # elements in whole vectors of either float type, up to AVX
_SMALL_STACK = 512 * 1024  # that of a thread on macOS

_FILE = """\
/* A neural network's prediction for one row, scaling included. Written by anymlp.
 *
 *     void {name}(const {type} *x, {type} *y);
 *
 * It reads x[0] to x[{last_input}], and writes y[0] to y[{last_output}]. They may overlap.
 * It keeps no state, so any number of threads may call it. Its arrays take {stack_bytes} bytes of stack.
 * Compile it as C99 or C++17 with optimisation but without -ffast-math, and link it with -lm.
 */
#include <math.h>
#include <stdbool.h>

/* The code relies on infinity, on NaN and on the order of its operations. */
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(_M_FP_FAST) \\
    || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__)
#error "fast math gives wrong predictions: compile this file with -fno-fast-math last (MSVC: /fp:precise)"
#endif

/* With this, GCC keeps a short loop's sums in vector registers. Clang needs no hint. */
#if defined(__GNUC__) && __GNUC__ >= 8 && !defined(__clang__)
#define {name}_PRAGMA(text) _Pragma(#text)
#else
#define {name}_PRAGMA(text)
#endif

{definitions}
#ifdef __cplusplus
extern "C"
#endif
void {name}(const {type} *x, {type} *y);

void {name}(const {type} *x, {type} *y) {{
{body}
}}
"""
_TANH = """\
/* Right to a few units in the last place and, unlike tanhf, vectorisable. */
static inline float {name}(float x) {{
    const float s = x * x;
    const float above = {above};
    const float below = {below};
    const float r = x * above / below;
    return ((fabsf(r) < 1) | (x != x)) ? r : copysignf(1, x);
}}
"""
_TANH_LAST_ODD = 25  # cut there, the fraction is exact in float until it reaches 1, and then stays above


def to_c(graph: Graph, arrays: list[Any], name: str) -> str:
    """Translate a graph, whose fixed inputs have these values. `x` and `y` have the dtype of its rows."""
    name, graph = function_name(name), freeze(graph, arrays)
    nodes = tuple(
        node._replace(shape=tuple(1 if isinstance(dim, DynamicDim) else dim for dim in node.shape))
        for node in graph.nodes
    )
    return _CWriter(graph._replace(nodes=nodes), name).file()


def _lengths(shape: Shape) -> list[int]:
    return [*map(capacity, shape)]


def _flat_index(offset: int, indices: Sequence[str], strides: Sequence[int]) -> str:
    pairs = zip(indices, strides, strict=True)
    terms = [i if stride == 1 else f"{i} * {stride}" for i, stride in pairs if stride and i != "0"]
    return " + ".join([*terms, str(offset)] if offset or not terms else terms)


class _CWriter:
    """Collects the definitions and the lines of one exported function."""

    def __init__(self, graph: Graph, name: str) -> None:
        plan = make_plan(graph)
        (self._x,), (self._y,) = plan.inputs[Role.STREAM], plan.results
        self._name, self._member_loops = name, make_member_loops(plan)
        self._stack = make_stack(self._member_loops, self._y)
        self._definitions: dict[str, str] = {}  # of the static symbols, by name
        self._constant_names: dict[Buffer, str] = {}
        self._lines: list[str] = []
        self._depth = 1

    def file(self) -> str:
        for number, (dtype, length) in enumerate(self._stack.arrays):
            self._add(f"{TYPES[dtype]} t{number}[{length}];")
        self._add("(void)x;")  # a result need not depend on it
        for kernels, repeats in self._member_loops:
            with self._for("m", 0, repeats) as member:
                for kernel in kernels:
                    self._kernel(kernel, [member] if repeats > 1 else [])
        inputs, outputs = (math.prod(_lengths(buffer.shape)) for buffer in (self._x, self._y))
        with self._for("j", 0, outputs) as j:
            self._add(f"y[{j}] = ({TYPES[self._x.dtype]}){self._array(self._y)}[{j}];")
        stack_bytes = sum(np.dtype(dtype).itemsize * length for dtype, length in self._stack.arrays)
        if stack_bytes > _SMALL_STACK:
            message = f"{self._name} needs {stack_bytes // 1024} KiB of stack, more than some threads have"
            warnings.warn(message, stacklevel=4)
        return _FILE.format(
            name=self._name,
            type=TYPES[self._x.dtype],
            last_input=inputs - 1,
            last_output=outputs - 1,
            stack_bytes=stack_bytes,
            definitions="\n".join(self._definitions.values()),
            body="\n".join(self._lines),
        )

    def _add(self, line: str) -> None:
        self._lines.append("    " * self._depth + line)

    @contextlib.contextmanager
    def _scope(self, head: str = "") -> Iterator[None]:
        self._add(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self._add("}")

    @contextlib.contextmanager
    def _for(self, index: str, start: int, stop: int, step: int = 1) -> Iterator[str]:
        """Open a loop, unless it would run only once, and yield the text of its index."""
        if start + step >= stop:
            yield str(start)
            return
        advance = f"{index}++" if step == 1 else f"{index} += {step}"
        with self._scope(f"for (long {index} = {start}; {index} < {stop}; {advance})"):
            yield index

    def _across(self, lanes: int, dtype: str, statement: str) -> None:
        """Write a loop over the lanes `l`, which becomes a few vector instructions."""
        vectors = math.ceil(lanes * np.dtype(dtype).itemsize / _VECTOR_BYTES)
        self._add(f"{self._name}_PRAGMA(GCC unroll {vectors})")
        self._add(f"for (long l = 0; l < {lanes}; l++) {statement}")

    def _constant(self, values: NDArray[Any]) -> str:
        name, dtype = f"{self._name}_c{len(self._definitions)}", values.dtype.name
        numbers = [c_number(value, dtype) for value in values.tolist()]
        rows = "".join(f"    {', '.join(numbers[i : i + 6])},\n" for i in range(0, len(numbers), 6))
        self._definitions[name] = f"static const {TYPES[dtype]} {name}[{len(numbers)}] = {{\n{rows}}};\n"
        return name

    def _tanh(self) -> str:
        name = f"{self._name}_tanh"
        self._definitions.setdefault(name, _tanh_function(name))
        return name

    def _array(self, buffer: Buffer) -> str:
        if buffer.data is None:
            return "x" if buffer is self._x else f"t{self._stack.places[buffer]}"
        if buffer not in self._constant_names:
            self._constant_names[buffer] = self._constant(np.frombuffer(buffer.data, buffer.dtype))
        return self._constant_names[buffer]

    def _at(self, access: Access, *indices: str) -> str:
        buffer, offset, strides = access
        if buffer in self._stack.per_member:
            strides = (0, *strides[1:])
        return f"{self._array(buffer)}[{_flat_index(offset, indices, strides)}]"

    def _kernel(self, kernel: Kernel, indices: list[str]) -> None:
        """Loop over all axes but the columns. `indices` are those of the loops that are already open."""
        with contextlib.ExitStack() as loops:
            loops.enter_context(self._scope())
            for axis, length in [*enumerate(_lengths(kernel.shape[:-1]))][len(indices) :]:
                indices = [*indices, loops.enter_context(self._for(f"i{axis}", 0, length))]
            if isinstance(kernel, Loop):
                self._loop(kernel, indices)
            elif isinstance(kernel, Matmul):
                self._matmul(kernel, indices)
            else:
                assert isinstance(kernel, Gather)  # an export takes dense rows
                self._gather(kernel, indices)

    def _loop(self, loop: Loop, row: list[str]) -> None:
        totals = {}
        for number, (value, reduction) in enumerate(loop.stores):
            if reduction:
                dtype = loop.body[value].dtype
                totals[number] = reduction_step(reduction, dtype, f"s{number}", f"v{value}", C99)
                self._add(f"{TYPES[dtype]} s{number} = {reduction_start(reduction, dtype, C99)};")
        columns = capacity(loop.shape[-1])
        whole = columns - columns % _LANES  # at -O2, GCC vectorises no loop that leaves a remainder
        for part in filter(None, (range(whole), range(whole, columns))):
            with self._for("j", part.start, part.stop) as j:
                for position, instruction in enumerate(loop.body):
                    if instruction.op == "load":
                        text = self._at(loop.reads[instruction.detail], *row, j)
                    elif instruction.op == "lookup":
                        table = loop.reads[instruction.detail]
                        index = clamped(f"v{instruction.args[0]}", entry_count(table.buffer))
                        text = f"(&{self._at(table, *row, j)})[{index}]"
                    elif (instruction.op, instruction.dtype) == ("tanh", "float32"):
                        text = f"{self._tanh()}(v{instruction.args[0]})"
                    else:
                        text = expression(instruction, [f"v{arg}" for arg in instruction.args], C99)
                    self._add(f"const {TYPES[instruction.dtype]} v{position} = {text};")
                for number, (value, _) in enumerate(loop.stores):
                    if number in totals:
                        self._add(totals[number])
                    else:
                        self._add(f"{self._at(loop.writes[number], *row, j)} = v{value};")
        for number in totals:
            self._add(f"{self._at(loop.writes[number], *row, '0')} = s{number};")

    def _gather(self, gather: Gather, row: list[str]) -> None:
        indices, table = gather.reads
        picked = np.frombuffer(indices.buffer.data or b"", indices.buffer.dtype)
        if not ((picked >= 0) & (picked < capacity(table.buffer.shape[0]))).all():
            raise NotCompilable("take has an index outside its table")
        with self._for("j", 0, capacity(gather.shape[-1])) as j:
            value = self._at(table, self._at(indices, *row, "0"), j)
            self._add(f"{self._at(gather.writes[0], *row, j)} = {value};")

    def _matmul(self, product: Matmul, row: list[str]) -> None:
        """Write a matmul: full panels of columns, then a narrower one, and then single columns."""
        columns, vector = capacity(product.shape[-1]), _VECTOR_BYTES // product.writes[0].buffer.itemsize
        width = _PANEL_VECTORS * vector
        full, whole = columns - columns % width, columns - columns % vector
        if whole - full < 2 * vector:  # one vector of sums would wait for each addition in turn
            whole = full
        for part, part_width in ((range(full), width), (range(full, whole), whole - full)):
            if part:
                with self._scope():
                    self._panels(product, row, part, part_width)
        if whole < columns:
            self._dot_products(product, row, range(whole, columns))

    def _panels(self, product: Matmul, row: list[str], columns: range, width: int) -> None:
        """Write these columns of a matmul in panels, each of which keeps `width` sums in registers."""
        (left, _), (out,) = product.reads, product.writes
        dtype, depth = out.buffer.dtype, capacity(product.depth)
        right = self._right_operand(product, columns, width)
        with self._for("j", columns.start, columns.stop, width) as j:
            self._pointer("w", right, *row[:-1], j, "0", "0")
            self._add(f"{TYPES[dtype]} s[{width}] = {{0}};")
            with self._for("k", 0, depth) as k:
                weight = f"w[{_flat_index(0, (k, 'l'), right.strides[-2:])}]"
                self._across(width, dtype, f"s[l] += {self._at(left, *row, k)} * {weight};")
            self._across(width, dtype, f"{self._at(out, *row, f'({j} + l)')} = s[l];")

    def _dot_products(self, product: Matmul, row: list[str], columns: range) -> None:
        """Write these columns of a matmul as dot products, each with several partial sums."""
        (left, _), (out,) = product.reads, product.writes
        dtype, depth = out.buffer.dtype, capacity(product.depth)
        right, whole = self._right_operand(product, columns, 1), depth - depth % _LANES

        def term(k: str) -> str:
            first, second = (
                _flat_index(0, [k], [stride]) for stride in (left.strides[-1], right.strides[-2])
            )
            return f"a[{first}] * w[{second}]"

        with self._for("j", columns.start, columns.stop) as j:
            self._pointer("a", left, *row, "0")
            self._pointer("w", right, *row[:-1], j, "0", "0")
            self._add(f"{TYPES[dtype]} total = 0;")
            if whole:
                self._add(f"{TYPES[dtype]} s[{_LANES}] = {{0}};")
                with self._for("k", 0, whole, _LANES) as k:
                    self._across(_LANES, dtype, f"s[l] += {term(f'({k} + l)')};")
                self._add(f"total = {' + '.join(f's[{lane}]' for lane in range(_LANES))};")
            if whole < depth:
                with self._for("k", whole, depth) as k:
                    self._add(f"total += {term(k)};")
            self._add(f"{self._at(out, *row, j)} = total;")

    def _pointer(self, name: str, access: Access, *indices: str) -> None:
        """Declare a pointer. Without it, GCC keeps a loop's sums in memory, which is 3 times slower."""
        self._add(f"const {TYPES[access.buffer.dtype]} *{name} = &{self._at(access, *indices)};")

    def _right_operand(self, product: Matmul, columns: range, width: int) -> Access:
        """Return an access to these columns, by (..., a panel's first column, depth, column in the panel).

        Weights are laid out anew, panel after panel, so that they are read in order.
        """
        buffer, offset, strides = product.reads[1]
        if buffer.data is None:
            return Access(buffer, offset, (*strides[:-2], strides[-1], *strides[-2:]))
        depth = capacity(product.depth)
        lead = [n if stride else 1 for n, stride in zip(_lengths(product.shape[:-2]), strides, strict=False)]
        values = np.ndarray(
            (*lead, depth, capacity(product.shape[-1])),
            buffer.dtype,
            buffer.data,
            offset * buffer.itemsize,
            [stride * buffer.itemsize for stride in strides],
        )
        panels = values[..., columns.start : columns.stop].reshape(*lead, depth, -1, width).swapaxes(-2, -3)
        packed = Buffer(panels.shape, buffer.dtype, data=panels.tobytes())
        return Access(packed, -columns.start * depth, (*dense_strides(panels.shape)[:-3], depth, width, 1))


def _tanh_function(name: str) -> str:
    """Write a float tanh, since libm's is not vectorised and would take most of a small network's time.

    It is Lambert's continued fraction, x / (1 + x² / (3 + x² / (5 + ...))), as a ratio of two polynomials.
    """
    square, above, below = (np.polynomial.Polynomial(c) for c in ([0, 1], [0], [1]))
    for odd in range(_TANH_LAST_ODD, 0, -2):
        above, below = below, odd * below + square * above

    def horner(coefficients: list[Any]) -> str:
        terms = [c_number(float(np.float32(c / coefficients[0])), "float32") for c in coefficients]
        return " + s * (".join(terms) + ")" * (len(terms) - 1)

    return _TANH.format(name=name, above=horner(above.coef.tolist()), below=horner(below.coef.tolist()))
