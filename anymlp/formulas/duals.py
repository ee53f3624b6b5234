"""Forward-mode differentiation: any formula, run on dual numbers, gives its derivative with its value.

A dual number is a primal x with a tangent t. Each operation f turns it into f(x) and f'(x) t, computed with
the namespace underneath. So it runs on every backend, is recorded like any formula, and can be nested.

At a kink the derivative is the one from the left, as in the activations' own derivatives.
"""

import functools
import itertools
import math
import numbers
import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from array_api_compat import device

from .. import trees
from ..backends import Array, Namespace

Axes = int | tuple[int, ...] | None
_LEVELS = itertools.count()  # an inner `jvp` starts later than the one around it, so its level is higher


class NotDifferentiable(TypeError):
    """A formula uses an operation whose derivative is not known. Users meet it as a TypeError."""


def jvp(
    xp: Namespace, function: Callable[[Namespace, Any], Any], primal: Any, tangent: Any
) -> tuple[Any, Any]:
    """Return `function(xp, primal)`, and its derivative in the direction `tangent`.

    `primal` and the result are arrays, or tuples and dicts of them. `tangent` has the form of `primal`, and
    None or a missing key in it stands for zeros, which cost nothing. Its arrays may have more axes in front,
    for several directions at once, and the derivatives then have those too. An axis of length 1 is broadcast.

    `function` must compute with the namespace that it is given. It may pass that to `jvp` again.

    >>> import numpy as np
    >>> jvp(np, lambda xp, x: x * xp.exp(x), np.zeros(2), np.eye(2))
    (array([0., 0.]), array([[1., 0.],
           [0., 1.]]))
    """
    pairs = _paired(primal, tangent)
    fronts = {tuple(t.shape[: t.ndim - x.ndim]) for x, t in pairs if t is not None}
    if len(fronts) > 1 or any(t is not None and t.ndim < x.ndim for x, t in pairs):
        raise ValueError("each tangent must have its primal's axes, after the same axes of directions")
    duals = DualNamespace(xp, fronts.pop() if fronts else ())
    try:
        result = function(duals, trees.with_leaves(primal, (duals.pair(x, t) for x, t in pairs)))
    except (TypeError, AttributeError) as error:
        if Dual.__name__ in str(error):  # each library refuses an unknown kind of array in its own words
            _refuse(f"another library's function or method in place of xp's ({error})")
        raise

    def derivative(y: Array) -> Array:
        value, found = duals.split(y)
        if found is None:
            found = xp.zeros((), dtype=value.dtype, device=device(value))
        return xp.broadcast_to(found, (*duals.directions, *value.shape))

    return trees.map_leaves(duals.primal, result), trees.map_leaves(derivative, result)


def entrywise_derivative(xp: Namespace, function: Callable[..., Array], x: Array, *fixed: Array) -> Array:
    """Return the derivative by x of `function(xp, x, *fixed)`, which works entry by entry."""
    ones = xp.ones((1,) * x.ndim, dtype=x.dtype, device=device(x))
    return jvp(xp, lambda xp, arrays: function(xp, *arrays), (x, *fixed), (ones, *[None] * len(fixed)))[1]


def unit_tangents(xp: Namespace, x: Array) -> Array:
    """Return the direction of each column of x, (columns, 1, ..., columns). All rows share them."""
    numbers = xp.arange(x.shape[-1], device=device(x))
    return xp.astype(xp.reshape(numbers, (-1, *[1] * x.ndim)) == numbers, x.dtype)


def _paired(primal: Any, tangent: Any) -> list[tuple[Array, Array]]:
    """Return each leaf of `primal` with its tangent."""
    if tangent is None:
        return [(leaf, None) for leaf in trees.leaves(primal)]
    if isinstance(primal, dict):
        return [pair for key, child in primal.items() for pair in _paired(child, tangent.get(key))]
    if isinstance(primal, tuple):
        return [pair for children in zip(primal, tangent, strict=True) for pair in _paired(*children)]
    return [(primal, tangent)]


def _operator(name: str, function: Callable[..., Array], reflected: bool = False) -> Callable[..., Any]:
    def apply(*operands: Any) -> Array:
        return _innermost(operands).apply(name, function, *(operands[::-1] if reflected else operands))

    return apply


def _operators(name: str, function: Callable[..., Array]) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return _operator(name, function), _operator(name, function, reflected=True)


def _innermost(operands: Sequence[Any]) -> "DualNamespace":
    """Return the namespace of the innermost `jvp` among the operands. To it, the others are constants."""
    return max((x.xp for x in operands if isinstance(x, Dual)), key=operator.attrgetter("level"))


class Dual:
    """An array with its tangent. It shows the shape and the dtype of the array alone.

    The tangent is None for zeros. Otherwise it has the axes of the directions and then those of the primal,
    any of which may have the length 1, to be broadcast.
    """

    __slots__ = ("dtype", "ndim", "primal", "shape", "tangent", "xp")
    __array_ufunc__ = None  # ordinary arrays then defer to the reflected operators

    def __init__(self, xp: "DualNamespace", primal: Array, tangent: Array) -> None:
        self.xp, self.primal, self.tangent = xp, primal, tangent
        self.shape, self.ndim, self.dtype = tuple(primal.shape), primal.ndim, primal.dtype

    @property
    def device(self) -> Any:
        return device(self.primal)

    @property
    def mT(self) -> Array:
        return self.xp.pair(self.primal.mT, None if self.tangent is None else self.tangent.mT)

    __add__, __radd__ = _operators("add", operator.add)
    __sub__, __rsub__ = _operators("subtract", operator.sub)
    __mul__, __rmul__ = _operators("multiply", operator.mul)
    __truediv__, __rtruediv__ = _operators("divide", operator.truediv)
    __mod__, __rmod__ = _operators("remainder", operator.mod)
    __pow__, __rpow__ = _operators("pow", operator.pow)
    __matmul__, __rmatmul__ = _operators("matmul", operator.matmul)
    __and__, __rand__ = _operators("bitwise_and", operator.and_)
    __or__, __ror__ = _operators("bitwise_or", operator.or_)
    __xor__, __rxor__ = _operators("bitwise_xor", operator.xor)
    __lshift__, __rlshift__ = _operators("bitwise_left_shift", operator.lshift)
    __rshift__, __rrshift__ = _operators("bitwise_right_shift", operator.rshift)
    __lt__, __le__ = _operator("less", operator.lt), _operator("less_equal", operator.le)
    __gt__, __ge__ = _operator("greater", operator.gt), _operator("greater_equal", operator.ge)
    __eq__, __ne__ = _operator("equal", operator.eq), _operator("not_equal", operator.ne)
    __pos__, __neg__ = _operator("positive", operator.pos), _operator("negative", operator.neg)
    __abs__, __invert__ = _operator("abs", abs), _operator("bitwise_invert", operator.invert)

    def __getitem__(self, key: Any) -> Array:
        xp = self.xp
        key = tuple(map(xp.primal, key if isinstance(key, tuple) else (key,)))
        if self.tangent is None:
            return xp.pair(self.primal[key], None)
        picks = [item for item in key if not (item is None or item is ... or isinstance(item, slice))]
        if len(picks) > 1 and not all(isinstance(item, numbers.Integral) for item in picks):
            _refuse("indexing along several axes with arrays")
        return xp.pair(self.primal[key], xp.whole_tangent(self)[(*xp.over_directions, *key)])

    def __setitem__(self, key: Any, values: Any) -> NoReturn:
        _refuse("assignment to part of an array (xp.where does the same)")

    def __bool__(self) -> bool:
        return bool(self.primal)

    def _loses_tangent(self, *args: Any, **options: Any) -> NoReturn:
        _refuse("a conversion to a Python number or a NumPy array")

    __float__ = __array__ = _loses_tangent


def _refuse(what: str) -> NoReturn:
    raise NotDifferentiable(
        f"a formula cannot be differentiated, because it uses {what}. Write it with operators and with the "
        "elementwise functions, sums and matrix products of xp"
    )


def _times(factor: Callable[..., Array]) -> Callable[..., Array]:
    return lambda xp, t, *values: t * factor(xp, *values)


def _over(divisor: Callable[..., Array]) -> Callable[..., Array]:
    return lambda xp, t, *values: t / divisor(xp, *values)


def _zero_at_poles(xp: Namespace, t: Array, term: Array) -> Array:
    """Make a term 0 for a tangent t of 0, also where the derivative is infinite, as in √max(x, 0)."""
    return xp.where((t == 0) & xp.isnan(term), 0.0, term)


def _unchanged(xp: Namespace, t: Array, *values: Array) -> Array:
    return t


def _negated(xp: Namespace, t: Array, *values: Array) -> Array:
    return -t


def _power_by_base(xp: Namespace, t: Array, x: Array, p: Array, y: Array) -> Array:
    if not isinstance(p, numbers.Real):
        return _zero_at_poles(xp, t, t * (p * x ** xp.where(p == 0, xp.ones_like(p), p - 1)))
    term = t * (p * x ** (p - 1) if p else 0.0)
    return term if float(p) >= 1 else _zero_at_poles(xp, t, term)


def _power_by_exponent(xp: Namespace, x: Array, p: Array, y: Array) -> Array:
    if isinstance(x, numbers.Real):
        return y * math.log(x or 1)
    return y * xp.log(xp.where(x == 0, 1.0, x))


# The derivative of y = f(x), as the function (xp, t, x, y) -> f'(x) t.
_UNARY: dict[str, Any] = {
    "positive": _unchanged,
    "negative": _negated,
    "abs": lambda xp, t, x, y: xp.where(x > 0, t, -t),
    "square": _times(lambda xp, x, y: 2 * x),
    "reciprocal": _times(lambda xp, x, y: -y * y),
    "sqrt": lambda xp, t, x, y: _zero_at_poles(xp, t, t / (2 * y)),
    "exp": _times(lambda xp, x, y: y),
    "expm1": _times(lambda xp, x, y: xp.exp(x)),
    "log": _over(lambda xp, x, y: x),
    "log1p": _over(lambda xp, x, y: 1 + x),
    "log2": _over(lambda xp, x, y: x * math.log(2)),
    "log10": _over(lambda xp, x, y: x * math.log(10)),
    "sin": _times(lambda xp, x, y: xp.cos(x)),
    "cos": _times(lambda xp, x, y: -xp.sin(x)),
    "tan": _times(lambda xp, x, y: 1 + y * y),
    "sinh": _times(lambda xp, x, y: xp.cosh(x)),
    "cosh": _times(lambda xp, x, y: xp.sinh(x)),
    "tanh": _times(lambda xp, x, y: 1 - y * y),
    "asin": _over(lambda xp, x, y: xp.sqrt(1 - x * x)),
    "acos": _over(lambda xp, x, y: -xp.sqrt(1 - x * x)),
    "atan": _over(lambda xp, x, y: 1 + x * x),
    "asinh": _over(lambda xp, x, y: xp.sqrt(x * x + 1)),
    "acosh": _over(lambda xp, x, y: xp.sqrt(x * x - 1)),
    "atanh": _over(lambda xp, x, y: 1 - x * x),
}
# For each argument of y = f(a, b), the function (xp, t, a, b, y) -> its term of the tangent.
_PARTIALS: dict[str, tuple[Any, ...]] = {
    **{name: (rule,) for name, rule in _UNARY.items()},
    "add": (_unchanged, _unchanged),
    "subtract": (_unchanged, _negated),
    "multiply": (_times(lambda xp, a, b, y: b), _times(lambda xp, a, b, y: a)),
    "divide": (_over(lambda xp, a, b, y: b), _times(lambda xp, a, b, y: -y / b)),
    "pow": (_power_by_base, _times(_power_by_exponent)),
    "remainder": (_unchanged, _times(lambda xp, a, b, y: (y - a) / b)),
    "hypot": (_times(lambda xp, a, b, y: a / y), _times(lambda xp, a, b, y: b / y)),
    "atan2": (
        _times(lambda xp, a, b, y: b / (a * a + b * b)),
        _times(lambda xp, a, b, y: -a / (a * a + b * b)),
    ),
    "logaddexp": (_times(lambda xp, a, b, y: xp.exp(a - y)), _times(lambda xp, a, b, y: xp.exp(b - y))),
    "copysign": (lambda xp, t, a, b, y: xp.where((a > 0) == xp.signbit(y), -t, t), None),
}
_CHOICES = ("where", "maximum", "minimum")
_PIECEWISE_CONSTANT = ("sign", "floor", "ceil", "round", "trunc", "zeros_like", "ones_like", "full_like")


class DualNamespace:
    """An Array API namespace for dual numbers, around the namespace `inner` of their two parts."""

    def __init__(self, inner: Namespace, directions: tuple[int, ...]) -> None:
        self.inner, self.directions, self.level = inner, directions, next(_LEVELS)
        self.over_directions = (slice(None),) * len(directions)

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.inner, name)
        is_function = callable(found) and not isinstance(found, type)
        return functools.partial(self.apply, name, found) if is_function else found

    def pair(self, primal: Any, tangent: Array) -> Any:
        """Make a dual number. What is no array, such as a dtype, stays as it is."""
        if isinstance(primal, numbers.Number | type) and tangent is None:
            return primal
        if tangent is not None and tangent.dtype != primal.dtype:
            tangent = self.inner.astype(tangent, primal.dtype)
        return Dual(self, primal, tangent) if hasattr(primal, "ndim") and hasattr(primal, "dtype") else primal

    def split(self, x: Any) -> tuple[Any, Array]:
        return (x.primal, x.tangent) if isinstance(x, Dual) and x.xp is self else (x, None)

    def primal(self, x: Any) -> Any:
        return type(x)(map(self.primal, x)) if type(x) in (list, tuple) else self.split(x)[0]

    def whole_tangent(self, x: Array) -> Array:
        """Return the tangent at its full shape, with zeros written out."""
        value, tangent = self.split(x)
        tangent = self.inner.zeros_like(value) if tangent is None else tangent
        shape = (*self.directions, *value.shape)
        return tangent if tuple(tangent.shape) == shape else self.inner.broadcast_to(tangent, shape)

    def _aligned(self, x: Any, ndim: int) -> Array:
        """Return the tangent with axes added after the directions, so that it broadcasts as `x` does."""
        tangent = self.split(x)[1]
        if tangent is None or x.ndim == ndim:
            return tangent
        return tangent[(*self.over_directions, *[None] * (ndim - x.ndim), ...)]

    def _is_float(self, x: Any) -> bool:
        return getattr(x, "dtype", None) in (self.inner.float32, self.inner.float64)

    def apply(self, name: str, function: Callable[..., Array], /, *args: Any, **options: Any) -> Any:
        """Call the function `name`, which for the primals is `function`."""
        operands = [x for arg in (*args, *options.values()) for x in _items(arg)]
        if any(isinstance(x, Dual) and x.xp.level > self.level for x in operands):
            return getattr(_innermost(operands), name)(*args, **options)
        values = [self.primal(arg) for arg in args]
        y = function(*values, **{key: self.primal(value) for key, value in options.items()})
        if name in _PIECEWISE_CONSTANT or all(self.split(x)[1] is None for x in operands):
            return self.pair(y, None)
        if hasattr(y, "ndim") and not self._is_float(y):
            return self.pair(y, None)
        if name in _PARTIALS:
            terms = [
                rule(self.inner, tangent, *values, y)
                for rule, x in zip(_PARTIALS[name], args, strict=True)
                if rule and (tangent := self._aligned(x, y.ndim)) is not None
            ]
            return self.pair(y, functools.reduce(operator.add, terms) if terms else None)
        if name in _CHOICES:
            return self.pair(y, self._chosen(name, y, *args))
        rule = getattr(DualNamespace, f"_tangent_of_{name}", None)
        if rule is None:
            _refuse(f"xp.{name}")
        return self.pair(y, rule(self, y, *args, **options))

    def _chosen(self, name: str, y: Array, *args: Any) -> Array:
        """Return the tangent of the argument that was chosen."""
        *condition, a, b = args
        if not condition and self.split(a)[1] is None:  # so that a tie does not depend on the order
            a, b = b, a
        first, second = self.primal(a), self.primal(b)
        is_first = self.primal(condition[0]) if condition else first > second
        if name == "minimum":
            a, b = b, a
        tangents = [self._aligned(x, y.ndim) for x in (a, b)]
        if all(tangent is None for tangent in tangents):
            return None
        return self.inner.where(is_first, *(0.0 if tangent is None else tangent for tangent in tangents))

    def _shifted(self, axis: Axes, ndim: int) -> Any:
        """Return the axes of a tangent that are these of its primal."""
        if axis is None or isinstance(axis, tuple | list):
            return tuple(self._shifted(each, ndim) for each in (range(ndim) if axis is None else axis))
        return range(ndim)[axis] + len(self.directions)

    # Each of the following takes the result y and then the function's own arguments.

    def _tangent_of_matmul(self, y: Array, a: Array, b: Array) -> Array:
        if b.ndim == 1:
            return self.sum(self.multiply(a, b), axis=-1).tangent
        if a.ndim == 1:
            return self.matmul(a[None, :], b)[..., 0, :].tangent

        def factor(x: Array, axis: int) -> Array:
            """The tangent, at full length along the axis that is summed."""
            tangent = self._aligned(x, y.ndim)
            shape = list(tangent.shape)
            shape[axis] = x.shape[axis]
            return tangent if shape == list(tangent.shape) else self.inner.broadcast_to(tangent, tuple(shape))

        (left, by_left), (right, by_right) = self.split(a), self.split(b)
        if by_right is None:
            return factor(a, -1) @ right
        return left @ factor(b, -2) if by_left is None else factor(a, -1) @ right + left @ factor(b, -2)

    def _tangent_of_sparse_matmul(self, y: Array, *args: Any) -> Array:
        *rows, dense, width, is_transposed = args
        return self.inner.sparse_matmul(*self.primal(rows), self.whole_tangent(dense), width, is_transposed)

    def _tangent_of_sum(self, y: Array, x: Dual, *, axis: Axes = None, keepdims: bool = False) -> Array:
        return self.inner.sum(self.whole_tangent(x), axis=self._shifted(axis, x.ndim), keepdims=keepdims)

    def _tangent_of_cumulative_sum(self, y: Array, x: Dual, *, axis: int = 0, **options: Any) -> Array:
        return self.inner.cumulative_sum(self.whole_tangent(x), axis=self._shifted(axis, x.ndim), **options)

    def _tangent_of_mean(self, y: Array, x: Dual, *, axis: Axes = None, keepdims: bool = False) -> Array:
        return self.inner.mean(self.whole_tangent(x), axis=self._shifted(axis, x.ndim), keepdims=keepdims)

    def _tangent_of_max(self, y: Array, x: Dual, *, axis: Axes = None, keepdims: bool = False) -> Array:
        """The mean tangent of the entries that are the extreme."""
        xp, reduced = self.inner, _items(self._shifted(axis, x.ndim))
        kept = [1 if index in reduced else n for index, n in enumerate(x.shape, len(self.directions))]
        is_extreme = x.primal == xp.reshape(y, tuple(kept))
        total = self.sum(self.where(is_extreme, x, 0.0), axis=axis, keepdims=keepdims).tangent
        return total / xp.sum(xp.astype(is_extreme, x.dtype), axis=axis, keepdims=keepdims)

    _tangent_of_min = _tangent_of_max

    def _tangent_of_clip(self, y: Array, x: Array, min: Any = None, max: Any = None) -> Array:
        x = x if min is None else self.maximum(x, min)
        return (x if max is None else self.minimum(x, max)).tangent

    def _tangent_of_astype(self, y: Array, x: Dual, *args: Any, **options: Any) -> Array:
        return x.tangent if isinstance(x, Dual) else _refuse("xp.asarray of a list of arrays")

    _tangent_of_asarray = _tangent_of_astype

    def _tangent_of_broadcast_to(self, y: Array, x: Dual, shape: Any) -> Array:
        return self._aligned(x, y.ndim)

    def _tangent_of_reshape(self, y: Array, x: Dual, *args: Any, **options: Any) -> Array:
        return self.inner.reshape(self.whole_tangent(x), (*self.directions, *y.shape))

    _tangent_of_expand_dims = _tangent_of_squeeze = _tangent_of_reshape

    def _tangent_of_permute_dims(self, y: Array, x: Dual, axes: tuple[int, ...]) -> Array:
        order = (*range(len(self.directions)), *self._shifted(axes, x.ndim))
        return self.inner.permute_dims(x.tangent, order)

    def _tangent_of_matrix_transpose(self, y: Array, x: Dual) -> Array:
        return x.tangent.mT

    def _tangent_of_take(self, y: Array, x: Dual, indices: Array, *, axis: int = 0) -> Array:
        return self.inner.take(self.whole_tangent(x), self.primal(indices), axis=self._shifted(axis, x.ndim))

    def _tangent_of_concat(self, y: Array, arrays: Sequence[Array], *, axis: int = 0) -> Array:
        return self.inner.concat([self.whole_tangent(x) for x in arrays], axis=self._shifted(axis, y.ndim))

    def _tangent_of_stack(self, y: Array, arrays: Sequence[Array], *, axis: int = 0) -> Array:
        return self.inner.stack([self.whole_tangent(x) for x in arrays], axis=self._shifted(axis, y.ndim))


def _items(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else (value,)
