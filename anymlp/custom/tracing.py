"""Learns what a user's formula does from the Array API calls that it makes, and never from its values.

It shares nothing with the compiler's recorder, because saved files hold its digests: they must not change.
"""

import dis
import functools
import hashlib
import numbers
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import backends

Shape = tuple[int, ...]
Formula = Callable[..., Any]
Digests = list[str | None]  # None for a formula that cannot be traced
# Of each constant in a digest. A file keeps fewer, since a computed one's last bits differ between platforms.
SAVED_DIGITS, ALL_DIGITS = 12, 17
_ELEMENTWISE = {"where", "clip", "round", "astype", "asarray", "full_like", "ones_like", "zeros_like"}
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow"}
_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_OPERATORS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_UNREFLECTED = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_UNREFLECTED |= {"eq": "equal", "ne": "not_equal", "abs": "abs", "invert": "bitwise_invert"}
_UNREFLECTED |= {"neg": "negative", "pos": "positive"}


class TracedCall(NamedTuple):
    """One call whose arguments come from the formula's inputs."""

    name: str
    shapes: list[Shape]  # of those arguments
    result: Shape
    axis: Any  # its argument of that name, or for indexing, the index

    @property
    def is_elementwise(self) -> bool:
        function = getattr(np, self.name, None)
        return self.name in _ELEMENTWISE or (isinstance(function, np.ufunc) and not function.signature)


class Trace(NamedTuple):
    digest: str  # of the calls and constants that lead to the result
    calls: list[TracedCall]


class _Recording(NamedTuple):
    calls: list[TracedCall]
    digits: int


def trace(formula: Formula, *shapes: Shape, digits: int = SAVED_DIGITS) -> Trace | None:
    """Run `formula(xp, *arrays)` on stand-ins of these shapes. Returns None if it needs their values."""
    recording = _Recording([], digits)
    inputs = [_Traced(np.ones(shape), f"input {number}", recording) for number, shape in enumerate(shapes)]
    try:
        with np.errstate(all="ignore"):
            return Trace(_digest(_text(formula(_TracingNamespace(), *inputs), digits)), recording.calls)
    except Exception:  # a formula can fail in any way; a real mistake fails again on real arrays
        return None


def trace_on_rows(formula: Formula, widths: Sequence[int], digits: int = SAVED_DIGITS) -> Trace | None:
    """Trace a formula of matrices with these widths. One that reads only its arguments is traced once."""
    shapes = [(2, width) for width in widths]
    is_function = isinstance(formula, FunctionType) and not (formula.__defaults__ or formula.__kwdefaults__)
    if is_function and _reads_only_arguments(formula.__code__):
        return _trace_code(formula.__code__, *shapes, digits=digits)
    return trace(formula, *shapes, digits=digits)


@functools.lru_cache(256)
def _reads_only_arguments(code: CodeType) -> bool:
    operations = {instruction.opname for instruction in dis.get_instructions(code)}
    return not code.co_freevars and operations.isdisjoint({"LOAD_GLOBAL", "IMPORT_NAME", "MAKE_FUNCTION"})


@functools.lru_cache(256)
def _trace_code(code: CodeType, *shapes: Shape, digits: int) -> Trace | None:
    return trace(FunctionType(code, {}), *shapes, digits=digits)


def digest_of(found: Trace | None) -> str | None:
    return found.digest if found else None


def has_branches(found: Trace | None) -> bool:
    """Whether a formula may choose between pieces, so that its derivative can jump."""
    return not found or any(c.name in ("maximum", "minimum", "clip", "where", "abs") for c in found.calls)


def is_entrywise(found: Trace | None, width: int) -> bool:
    """Whether each entry of a result follows from the same entry of a first argument of this width alone."""
    return bool(found and all(c.is_elementwise and c.result in ((2, 1), (2, width)) for c in found.calls))


def mixes_rows(formula: Formula, widths: Sequence[int]) -> bool:
    """Whether a row's result depends on other rows, as through a sum over the batch."""
    rows = next(n for n in (61, 67, 71) if n not in widths)  # so that its axis can be told from any other
    found = trace(formula, *[(rows, width) for width in widths])

    def mixes(call: TracedCall) -> bool:
        shapes = [shape for shape in call.shapes if rows in shape]
        if not shapes or isinstance(call.axis, _Traced):  # a mask picks entries, and leaves them apart
            return False
        runs_along = call.name in ("cumulative_sum", "cumulative_prod", "sort", "argsort", "flip", "roll")
        if runs_along and isinstance(call.axis, int):
            return shapes[0][call.axis] == rows
        return call.result.count(rows) != 1 or (call.name in ("flip", "roll") and call.axis is None)

    return found is not None and any(map(mixes, found.calls))


@functools.lru_cache(256)
def takes_stacks(formula: Formula, widths: tuple[int, ...]) -> bool:
    """Whether a formula treats a stack of matrices as it would treat each of them."""
    rows, members, *_ = (n for n in (2, 3, 5, 7) if n not in widths)  # it may read its arguments' shapes
    single, stacked = (trace(formula, *[(*lead, rows, n) for n in widths]) for lead in ((), (members,)))

    def counts_from_the_end(call: TracedCall) -> bool:
        first = call.axis[0] if isinstance(call.axis, tuple) and call.axis else call.axis
        if call.name in ("getitem", "setitem"):
            return first is ...
        is_on_last_axes = call.is_elementwise or call.name == "matmul"
        return is_on_last_axes or (isinstance(call.axis, int) and call.axis < 0)

    is_same = single and stacked and single.digest == stacked.digest
    return bool(single and is_same and all(map(counts_from_the_end, single.calls)))


class _Traced:
    """An array that knows the calls that made it. Its values serve only to find shapes and dtypes."""

    def __init__(self, value: Any, digest: str, recording: _Recording) -> None:
        self._value, self._digest, self._recording = value, digest, recording
        self.shape, self.dtype, self.ndim, self.size = value.shape, value.dtype, value.ndim, value.size
        self.device = "cpu"

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return _call("matrix_transpose", np.matrix_transpose, self)
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(getattr(_TracingNamespace(), name), self)  # NumPy's methods, such as e.sum()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        return _call(ufunc.__name__, ufunc, *args, **options) if method == "__call__" else NotImplemented

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        return _call(function.__name__, function, *args, **options)

    def __getitem__(self, index: Any) -> Any:
        return _call("getitem", lambda x, axis: x[axis], self, axis=index)

    def __setitem__(self, index: Any, values: Any) -> None:
        self._digest = _call("setitem", lambda x, _, axis: x, self, values, axis=index)._digest

    def _needs_values(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("a traced array has no values")

    __bool__ = __float__ = __int__ = __index__ = __iter__ = __array__ = _needs_values


def _operator(name: str, order: int) -> Callable[..., Any]:
    return lambda *args: getattr(_TracingNamespace(), name)(*args[::order])


for _symbol, _name in (_OPERATORS | _UNREFLECTED).items():
    setattr(_Traced, f"__{_symbol}__", _operator(_name, 1))
for _symbol, _name in _OPERATORS.items():
    setattr(_Traced, f"__r{_symbol}__", _operator(_name, -1))


class _TracingNamespace:
    def __getattr__(self, name: str) -> Any:
        found = getattr(backends.host().xp, name)
        is_function = callable(found) and not isinstance(found, type)
        return functools.partial(_call, name, found) if is_function else found


def _call(name: str, function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    options = {key: value for key, value in options.items() if key not in ("device", "copy")}
    traced = list(_traced_among([args, list(options.values())]))
    result = function(*_values(args), **{key: _values(value) for key, value in options.items()})
    if not traced or isinstance(result, np.dtype | bool):  # a constant, or a fact about dtypes
        return result
    calls, digits = recording = traced[0]._recording
    calls.append(TracedCall(name, [each.shape for each in traced], result.shape, options.get("axis")))
    words = [_text(arg, digits) for arg in args]
    words += [f"{key}={_text(options[key], digits)}" for key in sorted(options)]
    return _Traced(result, _digest(f"{name}({', '.join(words)})"), recording)


def _traced_among(value: Any) -> Iterator[_Traced]:
    if isinstance(value, _Traced):
        yield value
    elif isinstance(value, list | tuple):
        for each in value:
            yield from _traced_among(each)


def _values(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(_values, value))
    if isinstance(value, _Traced):
        return value._value
    return backends.to_host(value) if backends.is_foreign(value) else value


def _text(value: Any, digits: int) -> str:
    if isinstance(value, _Traced):
        return value._digest
    if isinstance(value, numbers.Real | np.bool_):
        return f"{float(value):.{digits}g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(_text(each, digits) for each in value)}]"
    if isinstance(value, slice):
        return ":".join(_text(each, digits) for each in (value.start, value.stop, value.step))
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    if isinstance(value, np.ndarray) or backends.is_foreign(value):
        return _text(backends.to_host(value).tolist(), digits)
    if value is None or value is ... or isinstance(value, str):
        return str(value)
    raise TypeError(f"{value!r} is no constant")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
