"""A small builder of LLVM IR text, with Python's operators on its values.

The code is written in SSA and vector form directly, so no optimisation pass needs to run. Pointers are
spelled with types, which every supported LLVM reads.

llvmlite.ir also writes text, but is slower, since it first makes an object of every type and instruction.
It has no operators either, and does not merge equal functions, which here takes one look-up of their text.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

# A kind is one of LLVM's scalar types.
KINDS = {"bool": "i1", "int32": "i32", "int64": "i64", "float32": "float", "float64": "double"}
SIZES = {"i1": 1, "i8": 1, "i32": 4, "i64": 8, "float": 4, "double": 8}
FLOATS = ("float", "double")


def _binary(on_floats: str, on_integers: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def operator(self: Value, other: Any) -> Value:
        left, right = (self.like(other), self) if reflected else (self, self.like(other))
        op = on_floats if self.kind in FLOATS else on_integers
        return self.code.emit(f"{op} {left}, {right.name}", "i1" if "cmp" in op else self.kind, self.lanes)

    return operator


class Value:
    """A scalar (`lanes` is 0) or a vector. Python numbers in its arithmetic become constants."""

    __slots__ = ("code", "kind", "lanes", "name")

    def __init__(self, code: FunctionBuilder, name: str, kind: str, lanes: int = 0) -> None:
        self.code, self.name, self.kind, self.lanes = code, name, kind, lanes

    @property
    def type(self) -> str:
        return type_of(self.kind, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    __add__ = __radd__ = _binary("fadd", "add")
    __mul__ = __rmul__ = _binary("fmul", "mul")
    __sub__, __rsub__ = _binary("fsub", "sub"), _binary("fsub", "sub", reflected=True)
    __truediv__, __floordiv__, __mod__ = _binary("fdiv", ""), _binary("", "udiv"), _binary("", "urem")
    __and__, __or__, __xor__ = _binary("", "and"), _binary("", "or"), _binary("", "xor")
    __lshift__, __rshift__ = _binary("", "shl"), _binary("", "ashr")
    __lt__, __le__ = _binary("fcmp olt", "icmp slt"), _binary("fcmp ole", "icmp sle")
    __gt__, __ge__ = _binary("fcmp ogt", "icmp sgt"), _binary("fcmp oge", "icmp sge")
    equals, differs = _binary("fcmp oeq", "icmp eq"), _binary("fcmp une", "icmp ne")

    def __neg__(self) -> Value:
        if self.kind in FLOATS:
            return self.code.emit(f"fneg {self}", self.kind, self.lanes)
        return self.code.emit(f"sub {self.like(0)}, {self.name}", self.kind, self.lanes)

    def __abs__(self) -> Value:
        return self.intrinsic("fabs") if self.kind in FLOATS else self.at_least(-self)

    def like(self, other: Any) -> Value:
        """Turn a Python number into a constant of this value's type. A `Value` stays as it is."""
        return other if isinstance(other, Value) else self.code.constant(other, self.kind, self.lanes)

    def at_most(self, limit: Any) -> Value:
        """Return the smaller of the two. A NaN in `self` passes through."""
        return Value.select(self > limit, limit, self)

    def at_least(self, limit: Any) -> Value:
        return Value.select(self < limit, limit, self)

    def below(self, count: int) -> Value:
        """Clamp an index to `range(count)`. It is frozen first: one that was cast from NaN is undefined."""
        frozen = self.code.emit(f"freeze {self}", self.kind, self.lanes)
        return frozen.intrinsic("smax", 0).intrinsic("smin", count - 1)

    def select(self, chosen: Any, other: Any) -> Value:
        model = chosen if isinstance(chosen, Value) else other
        text = f"select {self}, {model.like(chosen)}, {model.like(other)}"
        return self.code.emit(text, model.kind, model.lanes)

    def cast(self, op: str, kind: str) -> Value:
        return self.code.emit(f"{op} {self} to {type_of(kind, self.lanes)}", kind, self.lanes)

    def any(self) -> Value:
        """Whether any lane of a vector of booleans is true."""
        return self.code.emit(f"bitcast {self} to i{self.lanes}", f"i{self.lanes}").differs(0)

    def as_pointer(self, kind: str) -> Pointer:
        return Pointer(self.code, self.cast("inttoptr", "i8*").name, kind)

    def intrinsic(self, name: str, *others: Any) -> Value:
        args = [self, *map(self.like, others)]
        return self.code.call(f"llvm.{name}.{mangled(self.kind, self.lanes)}", args, self.kind, self.lanes)

    def mul_add(self, factor: Any, term: Any) -> Value:
        """Return `self * factor + term`, as one instruction where the processor has it."""
        return self.intrinsic("fmuladd", factor, term)

    def shuffle(self, lanes: Sequence[int], other: Value | None = None) -> Value:
        """Pick lanes; those of `other` are numbered after the value's own."""
        picks = ", ".join(f"i32 {lane}" for lane in lanes)
        second = f"{self.type} undef" if other is None else other
        text = f"shufflevector {self}, {second}, <{len(lanes)} x i32> <{picks}>"
        return self.code.emit(text, self.kind, len(lanes))

    def lane(self, index: int) -> Value:
        return self.code.emit(f"extractelement {self}, i32 {index}", self.kind)

    def splat(self, lanes: int) -> Value:
        return self.code.vector([self]).shuffle([0] * lanes)


class Pointer:
    """An address and the kind of element there. Booleans take a byte each."""

    __slots__ = ("code", "kind", "name")

    def __init__(self, code: FunctionBuilder, name: str, kind: str) -> None:
        self.code, self.name, self.kind = code, name, kind

    type = "i8*"

    def __str__(self) -> str:
        return f"i8* {self.name}"

    def __add__(self, elements: Value | int) -> Pointer:
        if isinstance(elements, int) and elements == 0:
            return self
        offset = self.code.index(elements * SIZES[self.kind])
        return Pointer(
            self.code, self.code.emit(f"getelementptr i8, {self}, {offset}", "i8*").name, self.kind
        )

    def to(self, kind: str) -> Pointer:
        return Pointer(self.code, self.name, kind)

    def typed(self, kind: str, lanes: int = 0) -> Value:
        target = f"{type_of(kind, lanes)}*"
        return self.code.emit(f"bitcast {self} to {target}", target)

    def load(self, lanes: int = 0, count: Value | int | None = None) -> Value:
        """Load a scalar or a vector. With a `count`, later lanes are zero and their memory is not touched."""
        if self.kind == "i1":
            return self.to("i8").load(lanes, count).differs(0)
        address, size = self.typed(self.kind, lanes), SIZES[self.kind]
        if count is None or count == lanes:
            return self.code.emit(
                f"load {type_of(self.kind, lanes)}, {address}, align {size}", self.kind, lanes
            )
        if isinstance(count, int) and count & (count - 1) == 0:
            return self.load(count).shuffle(
                [min(lane, count) for lane in range(lanes)], self.code.constant(0, self.kind, count)
            )
        return self.load_where(self.code.first_lanes(count, lanes))

    def load_pointer(self, kind: str) -> Pointer:
        """Load an address, of elements of this kind."""
        return self.to("i64").load().as_pointer(kind)

    def address(self) -> Value:
        return self.code.emit(f"ptrtoint {self} to i64", "i64")

    def load_atomic(self) -> Value:
        return self.code.emit(f"load atomic i64, {self.typed('i64')} acquire, align 8", "i64")

    def update_atomic(self, op: str, operand: Value | int) -> Value:
        """Apply "add" or "xchg" to a 64-bit word, and return the word's old value."""
        return self.code.emit(
            f"atomicrmw {op} {self.typed('i64')}, {self.code.index(operand)} acq_rel", "i64"
        )

    def compare_and_swap(self, old: Value | int, new: Value | int) -> Value:
        """Atomically set a 64-bit word to `new` if it is `old`, and return whether it was."""
        operands = f"{self.typed('i64')}, {self.code.index(old)}, {self.code.index(new)}"
        swap = self.code.emit(f"cmpxchg {operands} acq_rel acquire", "{ i64, i1 }")
        return self.code.emit(f"extractvalue {swap}, 1", "i1")

    def load_where(self, mask: Value) -> Value:
        code, lanes, suffix = self.code, mask.lanes, mangled(self.kind, mask.lanes)
        alignment, zeros = code.constant(SIZES[self.kind], "i32"), code.constant(0, self.kind, lanes)
        args = [self.typed(self.kind, lanes), alignment, mask, zeros]
        return code.call(f"llvm.masked.load.{suffix}.p0{suffix}", args, self.kind, lanes)

    def gather(self, stride: int, lanes: int, count: int) -> Value:
        """Load `count` elements that lie `stride` apart."""
        return self.code.vector([(self + lane * stride).load() for lane in range(count)], lanes)

    def store(self, value: Value, count: Value | int | None = None) -> None:
        if value.kind == "i1":
            value = value.cast("zext", "i8")
        if isinstance(count, int) and count < value.lanes:
            value = value.shuffle(range(count))  # masked stores are slow on some processors
        address, size = self.typed(value.kind, value.lanes), SIZES[value.kind]
        if isinstance(count, Value):
            args = [
                value,
                address,
                self.code.constant(size, "i32"),
                self.code.first_lanes(count, value.lanes),
            ]
            suffix = mangled(value.kind, value.lanes)
            self.code.call(f"llvm.masked.store.{suffix}.p0{suffix}", args)
        else:
            self.code.line(f"store {value}, {address}, align {size}")

    def prefetch(self) -> None:
        """Prefetch the cache line at this address, which need not be valid."""
        options = [self.code.constant(number, "i32") for number in (0, 3, 1)]
        self.code.call("llvm.prefetch.p0i8", [self, *options])


def concatenate(vectors: list[Value]) -> Value:
    """Join vectors of equal length. The last is repeated until their number is a power of 2."""
    while len(vectors) > 1:
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
        vectors = [a.shuffle(range(2 * a.lanes), b) for a, b in pairs]
    return vectors[0]


def type_of(kind: str, lanes: int) -> str:
    return f"<{lanes} x {kind}>" if lanes else kind


def mangled(kind: str, lanes: int) -> str:
    name = {"float": "f32", "double": "f64"}.get(kind, kind)
    return f"v{lanes}{name}" if lanes else name


def _literal(number: Any, kind: str) -> str:
    if kind not in FLOATS:
        return str(int(number))
    if kind == "float":
        (number,) = struct.unpack("f", struct.pack("f", number))
    return "0x" + struct.pack(">d", number).hex().upper()


class Module:
    """Functions and declarations. Functions with the same text are compiled once."""

    def __init__(self) -> None:
        self.declarations: dict[str, str] = {}
        self._names: dict[str, str] = {}
        self._definitions: list[str] = []

    def define(self, function: FunctionBuilder, name: str, *, exported: bool = False) -> str:
        """Add a function, and return the name to call it by."""
        text = function.text()
        if text not in self._names:
            name = name if exported else f"{name}.{len(self._names)}"
            self._names[text] = name
            self._definitions.append(f"define {'' if exported else 'internal '}void @{name}{text}")
        return self._names[text]

    def text(self) -> str:
        # Without the width, LLVM splits AVX-512 vectors in two.
        attributes = 'attributes #0 = { nounwind "min-legal-vector-width"="512" "prefer-vector-width"="512" }'
        return "\n".join([*self.declarations.values(), *self._definitions, attributes])


class FunctionBuilder:
    """Collects the parameters and the body of a function that returns nothing.

    LLVM compiles a function that is not `optimised` several times sooner, which suits those that only call.
    """

    def __init__(self, module: Module, *, optimised: bool = True) -> None:
        self.module, self._attributes = module, "#0" if optimised else "noinline optnone #0"
        self.block = "entry"
        self._parameters: list[str] = []
        self._lines = ["entry:"]
        self._count = 0

    def text(self) -> str:
        return (
            f"({', '.join(self._parameters)}) {self._attributes} {{\n"
            + "\n".join(self._lines)
            + "\nret void\n}"
        )

    def _fresh(self, prefix: str) -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def index_parameter(self) -> Value:
        value = Value(self, self._fresh("%n"), "i64")
        self._parameters.append(str(value))
        return value

    def pointer_parameter(self, kind: str) -> Pointer:
        pointer = Pointer(self, self._fresh("%p"), kind)
        self._parameters.append(str(pointer))
        return pointer

    def line(self, text: str) -> None:
        self._lines.append(text)

    def emit(self, text: str, kind: str, lanes: int = 0) -> Value:
        value = Value(self, self._fresh("%v"), kind, lanes)
        self._lines.append(f"{value.name} = {text}")
        return value

    def constant(self, number: Any, kind: str, lanes: int = 0) -> Value:
        if lanes:
            return self.constants([number] * lanes, kind)
        return Value(self, _literal(number, kind), kind)

    def constants(self, numbers: Sequence[Any], kind: str) -> Value:
        text = ", ".join(f"{kind} {_literal(number, kind)}" for number in numbers)
        return Value(self, f"<{text}>", kind, len(numbers))

    def index(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, "i64")

    def vector(self, scalars: Sequence[Value], lanes: int = 0) -> Value:
        result = self.constant(0, scalars[0].kind, lanes or len(scalars))
        for lane, scalar in enumerate(scalars):
            result = self.emit(f"insertelement {result}, {scalar}, i32 {lane}", result.kind, result.lanes)
        return result

    def first_lanes(self, count: Value | int, lanes: int) -> Value:
        """Return a mask that is true in the first `count` lanes."""
        if isinstance(count, int):
            return self.constants([lane < count for lane in range(lanes)], "i1")
        return self.constants(range(lanes), "i32") < count.cast("trunc", "i32").splat(lanes)

    def call(self, name: str, args: Sequence[Value | Pointer], kind: str = "void", lanes: int = 0) -> Value:
        """Call an intrinsic or a function of the C library."""
        returned = type_of(kind, lanes)
        self.module.declarations[name] = f"declare {returned} @{name}({', '.join(a.type for a in args)})"
        text = f"call {returned} @{name}({', '.join(map(str, args))})"
        if kind != "void":
            return self.emit(text, kind, lanes)
        self.line(text)
        return Value(self, "", kind)

    def invoke(self, name: str, *args: Value | Pointer | int) -> None:
        """Call a function of the same module."""
        self.line(
            f"call void @{name}({', '.join(f'i64 {a}' if isinstance(a, int) else str(a) for a in args)})"
        )

    def invoke_at(self, address: Value, *args: Value | Pointer) -> None:
        """Call the function at an address."""
        function = address.cast("inttoptr", f"void ({', '.join(arg.type for arg in args)})*")
        self.line(f"call void {function.name}({', '.join(map(str, args))})")

    def stack_array(self, kind: str, length: int) -> Pointer:
        slot = self.emit(f"alloca {kind}, i32 {length}, align 8", f"{kind}*")
        return Pointer(self, slot.cast("bitcast", "i8*").name, kind)

    def label(self) -> str:
        return self._fresh("b")

    def enter(self, label: str) -> None:
        self._lines.append(f"{label}:")
        self.block = label

    def jump(self, label: str) -> None:
        self.line(f"br label %{label}")

    def branch(self, condition: Value, yes: str, no: str) -> None:
        self.line(f"br {condition}, label %{yes}, label %{no}")

    def jump_if(self, condition: Value, label: str) -> None:
        otherwise = self.label()
        self.branch(condition, label, otherwise)
        self.enter(otherwise)

    def return_if(self, condition: Value) -> None:
        leave, otherwise = self.label(), self.label()
        self.branch(condition, leave, otherwise)
        self.enter(leave)
        self.line("ret void")
        self.enter(otherwise)

    @contextmanager
    def forever(self) -> Iterator[str]:
        """Emit `while True`. A jump to the label that it gives is a `break`."""
        again, end = self.label(), self.label()
        self.jump(again)
        self.enter(again)
        yield end
        self.jump(again)
        self.enter(end)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        body, after = self.label(), self.label()
        self.branch(condition, body, after)
        self.enter(body)
        yield
        self.jump(after)
        self.enter(after)

    def each_vector(self, elements: Value, lanes: int, emit: Callable[[Value, Value | None], None]) -> None:
        """Call `emit(start, count)` for each vector of `elements`. The count is None for a full vector."""
        full = elements & -lanes
        with self.when(full > 0), self.loop(0, full, lanes) as start:
            emit(start, None)
        with self.when(full < elements):
            emit(full, elements - full)

    def replace_when(
        self, condition: Value, values: Sequence[Value], replacements: Callable[[], Sequence[Value]]
    ) -> list[Value]:
        """Return `values`, or `replacements()` in a branch that runs only if the condition holds."""
        before = self.block
        with self.when(condition):
            new, inside = replacements(), self.block
        return [
            self.emit(
                f"phi {old.type} [{old.name}, %{before}], [{other.name}, %{inside}]", old.kind, old.lanes
            )
            for old, other in zip(values, new, strict=True)
        ]

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, carried: list[Value] | None = None
    ) -> Iterator[Value]:
        """Emit `for index in range(start, stop, step)`, which must not be empty.

        The body reads and replaces the items of `carried`; afterwards they hold the final values.
        """
        carried = [] if carried is None else carried
        if (
            isinstance(start, int)
            and isinstance(stop, int)
            and isinstance(step, int)
            and start + step >= stop
        ):
            yield self.index(start)
            return
        before, body, after = self.block, self.label(), self.label()
        self.jump(body)
        self.enter(body)
        initial = [self.index(start), *carried]
        first_phi = len(self._lines)
        index, *carried[:] = [self.emit(f"phi {value.type}", value.kind, value.lanes) for value in initial]
        yield index
        following = index + step
        for line, (old, new) in enumerate(zip(initial, [following, *carried], strict=True), first_phi):
            self._lines[line] += f" [{old.name}, %{before}], [{new.name}, %{self.block}]"
        self.branch(following < stop, body, after)
        self.enter(after)
