"""Learns what a user's formula does from the Array API calls that it makes, and never from its values.

It shares nothing with the compiler's recorder, because saved files hold its digests: they must not change.
"""

import functools
import hashlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn

import numpy as np

from .. import backends
from ..backends import Array, Namespace

Shape = tuple[int, ...]
_ELEMENTWISE = {"where", "clip", "round", "astype", "asarray", "full_like", "ones_like", "zeros_like"}
_OPERATORS = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "pow": "pow"}
_OPERATORS |= {"floordiv": "floor_divide", "mod": "remainder", "matmul": "matmul"}
_OPERATORS |= {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor"}
_OPERATORS |= {"lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"}
_UNREFLECTED = {"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal"}
_UNREFLECTED |= {"eq": "equal", "ne": "not_equal", "abs": "abs", "invert": "bitwise_invert"}
_UNREFLECTED |= {"neg": "negative", "pos": "positive"}


class Call(NamedTuple):
    """One call whose arguments come from the formula's inputs."""

    name: str
    shapes: list[Shape]  # of those arguments
    result: Shape
    axis: Any  # its argument of that name, or for indexing, the index

    @property
    def is_elementwise(self) -> bool:
        return self.name in _ELEMENTWISE or isinstance(getattr(np, self.name, None), np.ufunc)


class Trace(NamedTuple):
    digest: str  # of the calls and constants that lead to the result
    calls: list[Call]


def trace(formula: Callable[..., Array], *shapes: Shape) -> Trace | None:
    """Run `formula(xp, *arrays)` on stand-ins of these shapes. None if it needs their values."""
    calls: list[Call] = []
    inputs = [_Traced(np.ones(shape), f"input {number}", calls) for number, shape in enumerate(shapes)]
    try:
        with np.errstate(all="ignore"):
            return Trace(_digest(_text(formula(_Namespace(), *inputs))), calls)
    except Exception:  # a formula can fail in any way; a real mistake fails again on real arrays
        return None


def mixes_rows(formula: Callable[..., Array], arguments: int, width: int) -> bool:
    """Whether a row's result depends on other rows, as through a sum over the batch."""
    rows = 67 if width == 61 else 61  # a length by which the axis of rows can be told from any other
    found = trace(formula, *[(rows, width)] * arguments)

    def mixes(call: Call) -> bool:
        shapes = [shape for shape in call.shapes if rows in shape]
        if not shapes or isinstance(call.axis, _Traced):  # a mask picks entries, and leaves them apart
            return False
        runs_along = call.name in ("cumulative_sum", "cumulative_prod", "sort", "argsort", "flip", "roll")
        if runs_along and isinstance(call.axis, int):
            return shapes[0][call.axis] == rows
        return call.result.count(rows) != 1 or (call.name in ("flip", "roll") and call.axis is None)

    return found is not None and any(map(mixes, found.calls))


@functools.lru_cache(256)
def _takes_stacks(formula: Callable[..., Array], arguments: int, width: int) -> bool:
    """Whether it treats a stack of matrices as it would treat each of them."""
    rows, members, *_ = (length for length in (2, 3, 5) if length != width)  # it may read its shape
    plain, stacked = (trace(formula, *[(*lead, rows, width)] * arguments) for lead in ((), (members,)))

    def counts_from_the_end(call: Call) -> bool:
        first = call.axis[0] if isinstance(call.axis, tuple) and call.axis else call.axis
        if call.name in ("getitem", "setitem"):
            return first is ...
        return call.is_elementwise or (isinstance(call.axis, int) and call.axis < 0)

    return bool(
        plain and stacked and plain.digest == stacked.digest and all(map(counts_from_the_end, plain.calls))
    )


def call_on_matrices(xp: Namespace, formula: Callable[..., Array], *arrays: Array) -> Any:
    """Call a user's formula, which expects (rows, columns), on arrays that may have members in front.

    It gets copies, since it may change them in place with `a -= y`.
    """
    first = arrays[0]
    # The bound method is hashable even where the formula is not.
    if first.ndim <= 2 or _takes_stacks(formula.__call__, len(arrays), first.shape[-1]):  # type: ignore[operator]
        return formula(xp, *(xp.astype(array, array.dtype, copy=True) for array in arrays))
    members = ([a[k, ...] if a.ndim > 2 else a for a in arrays] for k in range(first.shape[0]))
    results = [call_on_matrices(xp, formula, *member) for member in members]
    return xp.stack(results) if hasattr(results[0], "shape") else results[0]


class _Traced:
    """An array that knows the calls that made it. Its values serve only to find shapes and dtypes."""

    def __init__(self, value: Any, digest: str, calls: list[Call]) -> None:
        self._value, self._digest, self._calls = value, digest, calls
        self.shape, self.dtype, self.ndim, self.size = value.shape, value.dtype, value.ndim, value.size
        self.device = "cpu"

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT"):
            return _call("matrix_transpose", np.matrix_transpose, self)
        if name.startswith("_"):
            raise AttributeError(name)
        return functools.partial(getattr(_Namespace(), name), self)  # NumPy's methods, such as e.sum()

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
    return lambda *args: getattr(_Namespace(), name)(*args[::order])


for _symbol, _name in (_OPERATORS | _UNREFLECTED).items():
    setattr(_Traced, f"__{_symbol}__", _operator(_name, 1))
for _symbol, _name in _OPERATORS.items():
    setattr(_Traced, f"__r{_symbol}__", _operator(_name, -1))


class _Namespace:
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
    calls = traced[0]._calls
    calls.append(Call(name, [each.shape for each in traced], result.shape, options.get("axis")))
    words = [*map(_text, args), *(f"{key}={_text(options[key])}" for key in sorted(options))]
    return _Traced(result, _digest(f"{name}({', '.join(words)})"), calls)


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


def _text(value: Any) -> str:
    """Numbers keep 12 digits, since the last bits of a computed constant differ between platforms."""
    if isinstance(value, _Traced):
        return value._digest
    if isinstance(value, numbers.Real | np.bool_):
        return f"{float(value):.12g}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, slice):
        return ":".join(map(_text, (value.start, value.stop, value.step)))
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    if isinstance(value, np.ndarray) or backends.is_foreign(value):
        return _text(backends.to_host(value).tolist())
    if value is None or value is ... or isinstance(value, str):
        return str(value)
    raise TypeError(f"{value!r} is no constant")


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:32]
