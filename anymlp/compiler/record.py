"""Symbolic arrays: each operation on a `Tensor` adds a node to a graph instead of computing."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NoReturn

import numpy as np

from .graph import (
    COMPARISONS,
    DTYPES,
    ELEMENTWISE,
    MAX_ENTRIES,
    VIEWS,
    Dim,
    DynamicDim,
    Graph,
    Node,
    NotCompilable,
    Precision,
    Role,
    Shape,
    capacity,
)

_NAMES = {np.dtype(name): name for name in DTYPES}  # dtype.name is slow


class Recorder:
    """Collects nodes. An operation that is repeated on the same operands is recorded once."""

    def __init__(self) -> None:
        self._positions: dict[Node, int] = {}
        self.nodes: list[Node] = []
        self._inputs = dict.fromkeys(Role, 0)
        self.precision: Precision = None  # of the matmuls that are recorded next

    def add(
        self, op: str, args: Sequence[Tensor], shape: Shape, dtype: Any, detail: Hashable = None
    ) -> Tensor:
        dtype = np.dtype(dtype)
        if dtype not in _NAMES:
            raise NotCompilable(f"the compiler has no dtype {dtype}")
        if 0 in shape:
            raise NotCompilable("the compiler has no empty arrays")
        if any(arg.recorder is not self for arg in args):
            raise NotCompilable("an array was kept from an earlier call")
        node = Node(op, tuple(arg.position for arg in args), shape, _NAMES[dtype], detail)
        if (position := self._positions.setdefault(node, len(self.nodes))) == len(self.nodes):
            self.nodes.append(node)
        return Tensor(self, position, op, shape, dtype)

    def input(self, role: Role, shape: Shape, dtype: Any) -> Tensor:
        self._inputs[role] += 1
        return self.add("input", (), shape, dtype, (role, self._inputs[role] - 1))

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        array = np.asarray(value, dtype=dtype)
        return self.add("constant", (), array.shape, array.dtype, array.tobytes())

    def parts(self, x: Tensor) -> tuple[list[Tensor], Any]:
        """Return the arguments and the detail of the operation that gave `x`."""
        nodes, node = self.nodes, self.nodes[x.position]
        args = [
            Tensor(self, at, nodes[at].op, nodes[at].shape, np.dtype(nodes[at].dtype)) for at in node.args
        ]
        return args, node.detail

    def graph(self, updates: Sequence[Tensor], results: Sequence[Tensor] = ()) -> Graph:
        """Finish recording, given the next value of each carried input and the rows to put out."""
        carried = [n for n in self.nodes if n.op == "input" and n.detail[0] is Role.CARRIED]
        for before, after in zip(carried, updates, strict=True):
            if (before.shape, before.dtype) != (after.shape, _NAMES[after.dtype]):
                raise NotCompilable("a carried array changed its shape or dtype")
        if not all(result.ndim and isinstance(result.shape[0], DynamicDim) for result in results):
            raise NotCompilable("a result must have one row for each row of the step")
        # Each output has memory of its own, so each needs a node of its own that computes it.
        outputs: list[int] = []
        for x in (*updates, *results):
            while x.op not in ELEMENTWISE or x.position in outputs:
                x = copy(x)
            outputs.append(x.position)
        return Graph(tuple(self.nodes), tuple(outputs[: len(updates)]), tuple(outputs[len(updates) :]))


def _overrides_operators(other: Any) -> bool:
    """Whether an operand sets `__array_ufunc__ = None` to handle operators itself, as dual numbers do."""
    return not isinstance(other, Tensor) and getattr(other, "__array_ufunc__", True) is None


def _operator(op: str, *, reflected: bool = False) -> Callable[[Tensor, Any], Tensor]:
    def apply(x: Tensor, other: Any) -> Any:
        if _overrides_operators(other):
            return NotImplemented
        return elementwise(op, other, x) if reflected else elementwise(op, x, other)

    return apply


class Tensor:
    """An array with a shape and a dtype, but no values."""

    __slots__ = ("dtype", "op", "position", "recorder", "shape")
    __array_ufunc__ = None  # NumPy's scalars then defer to the reflected operators
    device = None

    def __init__(self, recorder: Recorder, position: int, op: str, shape: Shape, dtype: np.dtype[Any]):
        self.recorder, self.position, self.op, self.shape, self.dtype = recorder, position, op, shape, dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> Tensor:
        return swap_axes(self, -1, -2)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __and__ = __rand__ = _operator("bitwise_and")
    __or__ = __ror__ = _operator("bitwise_or")
    __xor__ = __rxor__ = _operator("bitwise_xor")
    __lshift__, __rshift__ = _operator("bitwise_left_shift"), _operator("bitwise_right_shift")
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __rpow__ = _operator("pow", reflected=True)

    def __pos__(self) -> Tensor:
        return self

    def __neg__(self) -> Tensor:
        return elementwise("negative", self)

    def __abs__(self) -> Tensor:
        return elementwise("abs", self)

    def __invert__(self) -> Tensor:
        return self ^ (True if self.dtype.kind == "b" else -1)

    def __pow__(self, exponent: Any) -> Tensor:
        if isinstance(exponent, int | float) and exponent in (1, 2, 3, 4):  # `pow` is not vectorised
            return math.prod([self] * (int(exponent) - 1), start=self)
        return NotImplemented if _overrides_operators(exponent) else elementwise("pow", self, exponent)

    def __matmul__(self, other: Any) -> Tensor:
        return NotImplemented if _overrides_operators(other) else matmul(self, other)

    def __getitem__(self, key: Any) -> Tensor:
        return _index(self, key if isinstance(key, tuple) else (key,))

    def _needs_values(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotCompilable("it reads an array's values in Python (an `if`, a loop, float() or NumPy)")

    __bool__ = __float__ = __int__ = __index__ = __iter__ = __array__ = _needs_values


def _promote(operands: Sequence[Any]) -> np.dtype[Any]:
    """Return the common dtype. As in the standard, a Python number does not widen an array of its kind."""
    unwrapped = [x.item() if isinstance(x, np.generic) else x for x in operands]
    return np.result_type(*(x.dtype if isinstance(x, Tensor) else x for x in unwrapped))


def broadcast_shapes(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        lengths = set(dims) - {1}
        if len(lengths) > 1:
            raise NotCompilable(f"shapes {shapes} do not broadcast")
        result.append(lengths.pop() if lengths else 1)
    return tuple(result)


def _checked_shape(shape: Shape) -> Shape:
    """Return the shape if a kernel can cover it: it is bounded, and the batch's rows are not its columns."""
    if len(shape) > 1 and isinstance(shape[-1], DynamicDim):
        raise NotCompilable("it computes along the rows of a batch")
    for dim in shape:
        capacity(dim)
    return shape


def elementwise(op: str, *operands: Any) -> Tensor:
    """Record an elementwise operation, with its operands promoted to one dtype."""
    if len(operands) != (3 if op == "where" else getattr(getattr(np, op), "nin", 1)):
        raise NotCompilable(f"{op} does not take {len(operands)} arguments")
    if not all(isinstance(x, Tensor | np.ndarray | np.generic | int | float) for x in operands):
        raise NotCompilable(f"{op} takes only arrays and numbers")
    recorder = next((x.recorder for x in operands if isinstance(x, Tensor)), None)
    if recorder is None:  # all operands are numbers, as in xp.sqrt(2 / xp.pi)
        return getattr(np, op)(*operands)
    operands = tuple(recorder.constant(x) if isinstance(x, np.ndarray) else x for x in operands)
    condition = [astype(operands[0], bool)] if op == "where" else []
    values = operands[len(condition) :]
    dtype = _promote(values)
    if dtype.kind not in ELEMENTWISE[op]:
        raise NotCompilable(f"{op} does not take {dtype}")
    args = condition + [
        astype(x, dtype) if isinstance(x, Tensor) else recorder.constant(x, dtype) for x in values
    ]
    shape = _checked_shape(broadcast_shapes(*(x.shape for x in args)))
    return recorder.add(op, args, shape, bool if op in COMPARISONS else dtype)


def astype(x: Tensor, dtype: Any) -> Tensor:
    return x if x.dtype == dtype else x.recorder.add("astype", [x], _checked_shape(x.shape), dtype)


def copy(x: Tensor) -> Tensor:
    """Record a dense copy, as a cast to the same dtype."""
    return x.recorder.add("astype", [x], _checked_shape(x.shape), x.dtype)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    return _matmul(left, right, left.recorder.precision)


def _matmul(left: Tensor, right: Tensor, precision: Precision) -> Tensor:
    if min(left.ndim, right.ndim) < 2 or left.shape[-1] != right.shape[-2]:
        raise NotCompilable(f"matmul needs matrices that match, not {left.shape} and {right.shape}")
    dtype = _promote([left, right])
    if dtype.kind != "f":
        raise NotCompilable(f"matmul does not take {dtype}")
    capacity(left.shape[-1])
    shape = (*broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2], right.shape[-1])
    args, precision = [astype(left, dtype), astype(right, dtype)], precision if dtype == np.float32 else None
    return left.recorder.add("matmul", args, _checked_shape(shape), dtype, precision)


def reduce(op: str, x: Tensor, axis: int) -> Tensor:
    """Record `sum` or `max` along one axis, which is kept with length 1."""
    if x.dtype.kind != "f":
        raise NotCompilable(f"{op} does not take {x.dtype}")
    axis = range(x.ndim)[axis]
    if x.shape[axis] == 1:
        return x
    if (op, x.op, axis) == ("sum", "scatter_add", 0) and x.ndim > 2:
        return _scattered_together(x)[None]
    if axis == x.ndim - 1 and isinstance(x.shape[axis], int):
        return x.recorder.add(op, [x], _checked_shape((*x.shape[:-1], 1)), x.dtype)
    if op == "max" and isinstance(x.shape[axis], DynamicDim):
        raise NotCompilable("it takes a maximum across the rows of a batch")
    if op == "max":
        return swap_axes(reduce(op, swap_axes(x, axis, -1), -1), axis, -1)
    if x.ndim == 1:
        return reduce(op, x[:, None], 0)[:, 0]
    # A sum down the columns is an exact matmul with a row of ones: each target has a fast kernel for that.
    ones = broadcast_to(x.recorder.constant(1, x.dtype), (1, x.shape[axis]))
    return swap_axes(_matmul(ones, swap_axes(x, axis, -2), None), axis, -2)


def take(table: Tensor, indices: Tensor) -> Tensor:
    """Record picking rows of `table`. Both must be inputs, so that a run can verify the indices first."""
    if (table.op, indices.op) != ("input", "input") or indices.ndim != 1 or table.ndim != 2:
        raise NotCompilable("take needs a matrix and a vector of indices that are both inputs")
    if indices.dtype.kind != "i":
        raise NotCompilable(f"take needs integer indices, not {indices.dtype}")
    shape = _checked_shape((indices.shape[0], table.shape[1]))
    return table.recorder.add("take", [table, indices], shape, table.dtype)


def lookup(table: Tensor, indices: Tensor) -> Tensor:
    """Record `formulas.indexing.lookup`. An index outside the table is clamped."""
    _require_indices([indices], table.shape)
    if capacity(indices.shape[-1]) % capacity(table.shape[-1]):
        raise NotCompilable(f"indices of shape {indices.shape} name no whole rows of {table.shape}")
    table = copy(table) if table.op in VIEWS else table
    shape = (*broadcast_shapes(table.shape[:-2], indices.shape[:-2]), *indices.shape[-2:])
    return table.recorder.add("lookup", [table, indices], _checked_shape(shape), table.dtype)


def scatter_add(
    indices: Sequence[Tensor], values: Sequence[Tensor], shape: tuple[int, int], groups: int
) -> Tensor:
    """Record `formulas.indexing.scatter_add`. An index outside the table is clamped."""
    _require_indices(indices, shape)
    terms = _checked_shape(broadcast_shapes(*(each.shape for each in (*indices, *values))))
    dtype = _promote(values)
    if len(indices) != len(values) or dtype.kind != "f" or terms[-1] != groups * shape[1]:
        raise NotCompilable(f"{dtype} {terms} are no terms for {groups} rows of a table of shape {shape}")
    args = [broadcast_to(each, terms) for each in (*indices, *(astype(v, dtype) for v in values))]
    return args[0].recorder.add("scatter_add", args, (*terms[:-2], *shape), dtype, groups)


def _require_indices(indices: Sequence[Tensor], table: Shape) -> None:
    if len(table) < 2 or any(each.ndim < 2 or each.dtype != np.int32 for each in indices):
        raise NotCompilable("computed indices must be matrices of int32, and their table a matrix")
    if math.prod(map(capacity, table[-2:])) > MAX_ENTRIES:
        raise NotCompilable(f"a table has at most {MAX_ENTRIES:,} entries")


def _scattered_together(stack: Tensor) -> Tensor:
    """Record the sum of a stack of `scatter_add`s as a single one, which stays sparse."""
    args, groups = stack.recorder.parts(stack)
    slices = [each[at] for each in args for at in range(capacity(stack.shape[0]))]
    half, rows, width = len(slices) // 2, *map(capacity, stack.shape[-2:])
    return scatter_add(slices[:half], slices[half:], (rows, width), groups)


def scattered_at(sums: Tensor) -> Tensor:
    """Record the indices to which a `scatter_add` has added, with those of its terms side by side."""
    args, _ = sums.recorder.parts(sums)
    return args[0] if len(args) == 2 else concat(args[: len(args) // 2], -1)


def squared_norm(x: Tensor) -> Tensor:
    """Record the sum of each matrix's squares. That of a `scatter_add` is Σ value · x[index]."""
    squares = x * x
    if x.op == "scatter_add":
        args, _ = x.recorder.parts(x)
        indices, values = args[: len(args) // 2], args[len(args) // 2 :]
        first, *others = (value * lookup(x, at) for at, value in zip(indices, values, strict=True))
        squares = sum(others, first)
    return abs(reduce("sum", reduce("sum", squares, -1), -2))  # terms that cancel can round to below 0


def sparse_matmul(
    spans: Tensor, columns: Tensor, values: Tensor, dense: Tensor, width: int, is_transposed: bool
) -> Tensor:
    """Record the product of sparse rows with `width` columns, or of their transpose, with `dense`.

    Each row of `spans` says where a row's entries start and stop in `columns` and `values`. All three must
    come from tables, so that the indices can be verified before a run.
    """
    found = [(x.op, x.shape[1:], x.dtype) for x in (spans, columns, values)]
    if found != [("take", (2,), np.int64), ("input", (1,), np.int32), ("input", (1,), dense.dtype)]:
        raise NotCompilable(f"these are no spans, columns and values of sparse rows: {found}")
    rows, depth = (width, spans.shape[0]) if is_transposed else (spans.shape[0], width)
    if dense.shape[-2:-1] != (depth,) or dense.dtype.kind != "f":
        raise NotCompilable(f"matmul needs matrices that match, not {(rows, depth)} and {dense.shape}")
    args = [spans, columns, values, copy(dense) if dense.op in VIEWS else dense]
    shape = _checked_shape((*dense.shape[:-2], rows, dense.shape[-1]))
    return dense.recorder.add("sparse_matmul", args, shape, dense.dtype, is_transposed)


def concat(arrays: Sequence[Tensor], axis: int) -> Tensor:
    """Record a concat. Its node computes nothing: the planner has each part written into its place."""
    axis = range(arrays[0].ndim)[axis]
    others = {(x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}
    if len(others) > 1 or any(x.ndim <= axis for x in arrays):
        raise NotCompilable(f"shapes {[x.shape for x in arrays]} cannot be joined along axis {axis}")
    if any(isinstance(x.shape[axis], DynamicDim) for x in arrays):
        raise NotCompilable("it joins along the rows of a batch")
    recorder, dtype, ((before, after),) = arrays[0].recorder, _promote(arrays), others
    # Each part is a copy that only this concat uses. Its detail keeps it from merging with an equal copy.
    call = axis, tuple(x.position for x in arrays)
    parts = [
        recorder.add("astype", [x], _checked_shape(x.shape), dtype, (call, i)) for i, x in enumerate(arrays)
    ]
    shape = (*before, sum(capacity(x.shape[axis]) for x in arrays), *after)
    return recorder.add("concat", parts, shape, dtype, axis)


def permute(x: Tensor, axes: Sequence[int]) -> Tensor:
    axes = tuple(range(x.ndim)[axis] for axis in axes)
    if sorted(axes) != list(range(x.ndim)):
        raise NotCompilable(f"{axes} is no permutation of {x.ndim} axes")
    if axes == tuple(range(x.ndim)):
        return x
    return x.recorder.add("permute", [x], tuple(x.shape[axis] for axis in axes), x.dtype, axes)


def swap_axes(x: Tensor, first: int, second: int) -> Tensor:
    axes = list(range(x.ndim))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(x, axes)


def broadcast_to(x: Tensor, shape: Shape) -> Tensor:
    shape = tuple(shape)
    if broadcast_shapes(x.shape, shape) != shape or any(capacity(dim) < 1 for dim in shape):
        raise NotCompilable(f"shape {x.shape} does not broadcast to {shape}")
    return x if shape == x.shape else x.recorder.add("broadcast", [x], shape, x.dtype)


def reshape(x: Tensor, shape: Shape) -> Tensor:
    shape = tuple(shape)
    if shape == x.shape:
        return x
    if x.op == "reshape" and (source := x.recorder.parts(x)[0][0]).shape == shape:
        return source
    if [dim for dim in shape if dim != 1] != [dim for dim in x.shape if dim != 1]:
        if any(isinstance(dim, DynamicDim) for dim in (*shape, *x.shape)):
            raise NotCompilable("it reshapes the rows of a batch")
        shape = np.broadcast_to(0, [*map(capacity, x.shape)]).reshape([*map(capacity, shape)]).shape
        x = copy(x) if x.op in VIEWS | {"input"} else x
    return x.recorder.add("reshape", [x], shape, x.dtype)


def _index(x: Tensor, key: tuple[Any, ...]) -> Tensor:
    """Record indexing by integers, slices, None and an ellipsis, as a slice followed by a reshape."""
    if not all(item is None or item is ... or type(item) in (int, slice) for item in key):
        raise NotCompilable("it indexes with an array")
    split = key.index(...) if ... in key else len(key)
    skipped = x.ndim - sum(item is not None and item is not ... for item in key)
    dims = iter(x.shape)
    layout, sliced, final = [], [], []
    for item in (*key[:split], *[slice(None)] * skipped, *key[split + 1 :]):
        if item is None:
            final.append(1)
            continue
        dim: Any = next(dims)
        if item == slice(None):
            layout.append((0, 1))
        elif isinstance(dim, DynamicDim):
            raise NotCompilable("it picks among the rows of a batch")
        else:
            picked = range(dim)[item] if isinstance(item, slice) else range(range(dim)[item], dim)[:1]
            layout.append((picked.start, picked.step))
            dim = len(picked)
        sliced.append(dim)
        if isinstance(item, slice):
            final.append(dim)
    if tuple(sliced) != x.shape or any(step != 1 for _, step in layout):
        x = x.recorder.add("slice", [x], tuple(sliced), x.dtype, tuple(layout))
    return reshape(x, tuple(final))
