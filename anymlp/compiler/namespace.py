"""The recorder as an Array API namespace: what a formula gets as `xp` while it is compiled."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from . import record
from .graph import DTYPES, ELEMENTWISE, Graph, NotCompilable, Precision, Shape
from .record import Recorder, Tensor, elementwise

Axes = int | tuple[int, ...] | None


class RecordingNamespace:
    """The Array API's functions, each recorded as a node of the graph or in terms of other functions."""

    e, pi, inf, nan, newaxis = math.e, math.pi, math.inf, math.nan, None
    finfo, iinfo, isdtype = np.finfo, np.iinfo, staticmethod(np.isdtype)
    matmul = staticmethod(record.matmul)
    sparse_matmul = staticmethod(record.sparse_matmul)  # not in the Array API
    # Neither are these, which `formulas/indexing.py` explains.
    lookup, scatter_add = staticmethod(record.lookup), staticmethod(record.scatter_add)
    squared_norm, scattered_at = staticmethod(record.squared_norm), staticmethod(record.scattered_at)
    broadcast_to = staticmethod(record.broadcast_to)
    permute_dims = staticmethod(record.permute)
    reshape = staticmethod(record.reshape)

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    def __getattr__(self, name: str) -> Any:
        if name in DTYPES:
            return np.dtype(name)
        if name in _DERIVED:
            return functools.partial(_DERIVED[name], self)
        if name in ELEMENTWISE:
            return functools.partial(elementwise, name)
        raise NotCompilable(f"the compiler has no xp.{name}")

    @contextlib.contextmanager
    def matmul_precision(self, precision: Precision) -> Iterator[None]:
        """Let the matmuls in this block round their operands, but not `sum`. It is not in the Array API."""
        before, self._recorder.precision = self._recorder.precision, precision
        try:
            yield
        finally:
            self._recorder.precision = before

    def asarray(self, value: Any, *, dtype: Any = None, device: None = None, copy: Any = None) -> Tensor:
        if isinstance(value, Tensor):
            return value if dtype is None else record.astype(value, dtype)
        return self._recorder.constant(value, dtype)

    def astype(self, x: Tensor, dtype: Any, *, copy: Any = True) -> Tensor:
        return record.astype(x, dtype)

    def arange(self, *bounds: Any, dtype: Any = None, device: None = None) -> Tensor:
        return self.asarray(np.arange(*bounds), dtype=dtype)

    def full(self, shape: Shape | int, fill_value: Any, *, dtype: Any = None, device: None = None) -> Tensor:
        shape = shape if isinstance(shape, tuple) else (shape,)
        return record.broadcast_to(self.asarray(fill_value, dtype=dtype), shape)

    def full_like(self, x: Tensor, fill_value: Any, *, dtype: Any = None, device: None = None) -> Tensor:
        return self.full(x.shape, fill_value, dtype=x.dtype if dtype is None else dtype)

    def expand_dims(self, x: Tensor, axis: int = 0) -> Tensor:
        return x[(*[slice(None)] * range(x.ndim + 1)[axis], None)]

    def concat(self, arrays: Sequence[Any], *, axis: int = 0) -> Tensor:
        return record.concat([self.asarray(x) for x in arrays], axis)

    def stack(self, arrays: Sequence[Any], *, axis: int = 0) -> Tensor:
        return self.concat([self.expand_dims(self.asarray(x), axis) for x in arrays], axis=axis)

    def take(self, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
        if axis not in (0, -2):
            raise NotCompilable("take can only pick rows")
        return record.take(x, indices)

    def sum(self, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return _reduce("sum", x, axis, keepdims)

    def max(self, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return _reduce("max", x, axis, keepdims)

    def min(self, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return -_reduce("max", -x, axis, keepdims)

    def mean(self, x: Tensor, *, axis: Axes = None, keepdims: bool = False) -> Tensor:
        lengths: list[Any] = [x.shape[index] for index in _axes(x, axis)]
        if not all(isinstance(length, int) for length in lengths):
            raise NotCompilable("it takes a mean across the rows of a batch")
        return _reduce("sum", x, axis, keepdims) / math.prod(lengths)

    def clip(self, x: Tensor, min: Any = None, max: Any = None) -> Tensor:
        x = x if min is None else elementwise("maximum", x, min)
        return x if max is None else elementwise("minimum", x, max)


def _axes(x: Tensor, axis: Axes) -> list[int]:
    """Return the axes as positions from the front, the last one first."""
    axes = range(x.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    return sorted((range(x.ndim)[index] for index in axes), reverse=True)


def _reduce(op: str, x: Tensor, axis: Axes, keepdims: bool) -> Tensor:
    axes = _axes(x, axis)
    for index in axes:
        x = record.reduce(op, x, index)
    return x if keepdims else record.reshape(x, tuple(d for i, d in enumerate(x.shape) if i not in axes))


def _logaddexp(xp: Any, x: Any, y: Any) -> Any:
    gap = xp.where(x == y, 0.0, abs(x - y))  # equal infinities have no difference
    return xp.maximum(x, y) + xp.log1p(xp.exp(-gap))


# Functions that are recorded in terms of others.
_DERIVED: dict[str, Callable[..., Any]] = {
    "zeros": lambda xp, shape, **options: xp.full(shape, 0.0, **options),
    "ones": lambda xp, shape, **options: xp.full(shape, 1.0, **options),
    "zeros_like": lambda xp, x, **options: xp.full_like(x, 0, **options),
    "ones_like": lambda xp, x, **options: xp.full_like(x, 1, **options),
    "matrix_transpose": lambda xp, x: x.mT,
    "positive": lambda xp, x: x,
    "square": lambda xp, x: x * x,
    "reciprocal": lambda xp, x: 1 / x,
    "pow": lambda xp, x, y: x**y,
    "sign": lambda xp, x: xp.where(x > 0, 1, xp.where(x < 0, -1, x)),
    "signbit": lambda xp, x: xp.copysign(1.0, x) < 0,
    "log2": lambda xp, x: xp.log(x) / math.log(2),
    "log10": lambda xp, x: xp.log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "isnan": lambda xp, x: x != x,
    "isinf": lambda xp, x: abs(x) == math.inf,
    "isfinite": lambda xp, x: abs(x) < math.inf,
    "bitwise_invert": lambda xp, x: ~x,
    "logical_not": lambda xp, x: ~record.astype(x, bool),
    "logical_and": lambda xp, x, y: record.astype(x, bool) & record.astype(y, bool),
    "logical_or": lambda xp, x, y: record.astype(x, bool) | record.astype(y, bool),
    "logical_xor": lambda xp, x, y: record.astype(x, bool) ^ record.astype(y, bool),
}


def make_graph(function: Callable[[RecordingNamespace, Recorder], Graph]) -> Graph:
    """Record `function(xp, recorder)`. Any error in it becomes NotCompilable."""
    recorder = Recorder()
    try:
        return function(RecordingNamespace(recorder), recorder)
    except Exception as error:  # a user's formula can fail in any way; real mistakes fail again on arrays
        cause = error if isinstance(error, NotCompilable) else f"{type(error).__name__}: {error}"
        raise NotCompilable(f"a formula could not be recorded: {cause}") from error
