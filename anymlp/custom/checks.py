"""Tries a user's formula on a few rows before it is used, so that a mistake in it is an error."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable, Iterator

import numpy as np

from ..backends import Array, Backend, Namespace, to_host
from ..formulas.activations import activation_backward
from ..formulas.architecture import Architecture
from ..formulas.duals import NotDifferentiable, jvp
from ..formulas.layers import Parameters
from ..formulas.losses import Loss, loss_gradient
from .guards import GuardedActivation, GuardedLayer, GuardedLoss
from .tracing import ALL_DIGITS

_ROWS = 3  # on which a layer is tried
_POINTS, _MAX_TANGENT_ELEMENTS = 128, 2**22  # at which a derivative is compared, each with its own tangent
_TOLERANCE = 1e-2  # it admits rounded constants, and a small epsilon against a division by 0
_SURROGATE = "If that is intended, as in a straight-through estimator, declare it with exact=False"


def check_formulas(architecture: Architecture, parameters: Parameters, backend: Backend) -> None:
    """Try a new network's activations and layers. `parameters` are its first ones, on the host."""
    with backend.active(), np.errstate(all="ignore"):
        for each in architecture.guards:
            if isinstance(each, GuardedActivation):
                with _naming(f"the activation {each.name!r} its derivative"):
                    _check_activation(each, backend)
        for placed in architecture.placed:
            if isinstance(placed.layer, GuardedLayer):
                member = (0,) * len(architecture.leading_shape)
                start = {own: parameters[name][member] for own, name in placed.names.items()}
                _check_layer(placed.layer, start, backend, architecture.dtype)


@contextlib.contextmanager
def _naming(remedy: str) -> Iterator[None]:
    """Add the other way out to the error about a value that dual numbers cannot run."""
    try:
        yield
    except NotDifferentiable as error:
        raise NotDifferentiable(f"{error}. Or give {remedy}, as a third argument") from None


def _check_activation(activation: GuardedActivation, backend: Backend) -> None:
    given, random = activation.given, np.random.default_rng(0)
    if given.derivative and not given.exact:
        return
    shape = (math.ceil(_POINTS / activation.width), activation.width)
    points = random.choice([-1, 1], shape) * 10 ** random.uniform(-2, 1, shape)
    z, weights = (backend.put(each, backend.widest_float) for each in (points, random.uniform(1, 2, shape)))

    def value(xp: Namespace, z: Array) -> Array:
        return activation.value(xp, z) * weights  # unequal weights expose any mixing of entries

    def derivative() -> Array:
        return activation_backward(backend.xp, activation, z, activation.value(backend.xp, z), weights)

    if mismatch := _find_mismatch(backend, value, derivative, z, is_derived=not given.derivative):
        entry, *found = mismatch
        claimed, true = (each / to_host(weights)[entry] for each in found)
        if not given.derivative:
            raise ValueError(f"the activation {given.name!r} must work entry by entry: write an anymlp.Layer")
        raise ValueError(
            f"the derivative of {given.name!r} is {claimed:.6g} at z = {points[entry]:.6g}, but its value "
            f"has the derivative {true:.6g} there. Leave it out, and it is worked out for you. {_SURROGATE}"
        )


def check_loss(
    loss: Loss, architecture: Architecture, backend: Backend, y: Callable[[], Array], width: int
) -> None:
    """Try a loss on `y()`, some host targets of this width. Its guard keeps the width for later sets."""
    if not isinstance(loss, GuardedLoss):
        return
    if loss.target_width is None:
        loss.target_width = width
        digests = loss.digests(ALL_DIGITS)
        passed = _passed(None in digests or (*digests, loss.outputs, width, loss.given.exact))
        if None in digests or not passed:
            with backend.active(), np.errstate(all="ignore"):
                _check_loss(loss, architecture, backend, y())
            passed.add(True)
    elif loss.target_width != width:
        raise ValueError(f"validation y has {width} columns, but y has {loss.target_width}")


@functools.lru_cache(256)
def _passed(formulas: Hashable) -> set[bool]:
    """Return the set that is marked once these formulas have passed, so that short fits check them once."""
    return set()


def _check_loss(loss: GuardedLoss, architecture: Architecture, backend: Backend, targets: Array) -> None:
    given, xp, random = loss.given, backend.xp, np.random.default_rng(0)
    # A gradient need only be right for targets like the user's, and for outputs that can occur.
    picked = targets[random.integers(len(targets), size=max(_ROWS, _POINTS // loss.outputs))]
    z = random.normal(size=(len(picked), loss.outputs))
    if architecture.output.kind == "identity" and targets.shape[1] == loss.outputs:
        low, high = targets.min(axis=0), targets.max(axis=0)
        z = random.uniform(low, np.where(high > low, high, low + abs(low) + 1), z.shape)
    y = backend.put(picked, backend.widest_float)
    a = architecture.output.value(xp, backend.put(z, backend.widest_float))
    if loss.value(xp, a, y).shape[1] != loss.value(xp, a[1:, :], y[1:, :]).shape[1]:
        raise ValueError(
            f"the value of {given.name!r} has a term for each pair of rows. a and y are matrices, so pick "
            "a column as a[..., :1], and not as a[..., 0]"
        )
    if not given.gradient and loss._mixes_rows():
        raise ValueError(f"the loss {given.name!r} combines rows, so it needs its gradient")
    if not given.gradient:
        with _naming(f"the loss {given.name!r} its gradient"):
            loss_gradient(xp, loss, a, y)
    elif given.exact and (
        mismatch := _find_mismatch(
            backend, lambda xp, a: loss.value(xp, a, y), lambda: loss_gradient(xp, loss, a, y), a
        )
    ):
        (row, column), claimed, true = mismatch
        point = (np.array2string(each[row], precision=6, threshold=10) for each in (to_host(a), picked))
        raise ValueError(
            f"the gradient of {given.name!r} by output {column} is {claimed:.6g} at a = {next(point)} and "
            f"y = {next(point)}, but its value has the gradient {true:.6g} there. Leave it out, and it is "
            f"worked out for you. {_SURROGATE}"
        )


def _check_layer(layer: GuardedLayer, start: Parameters, backend: Backend, dtype: str) -> None:
    """Try a layer on random rows, with parameters near `start`."""
    random, xp = np.random.default_rng(0), backend.xp
    p = {name: array * random.uniform(0.9, 1, array.shape) + 0.01 for name, array in start.items()}
    x, grad = (random.uniform(0.1, 1, (_ROWS, width)) for width in (layer.inputs, layer.outputs))
    _require_independent_rows(layer, p, x, grad, backend, dtype)
    if not layer.given.exact:
        return
    x = backend.put(random.normal(size=x.shape), dtype)
    grad, p = backend.put(grad, dtype), {name: backend.put(array, dtype) for name, array in p.items()}
    _, by_inputs, *by_parameters = _results(layer, xp, p, x, grad)
    trained = [name for name, spec in layer.specs.items() if spec.role != "constant"]
    for name, derivative in zip([None, *trained], [by_inputs, *by_parameters], strict=True):

        def value(xp: Namespace, varied: Array, name: str | None = name) -> Array:
            return layer.forward(xp, {**p, name: varied} if name else p, x if name else varied) * grad

        if mismatch := _find_mismatch(
            backend, value, functools.partial(xp.asarray, derivative), p[name] if name else x
        ):
            entry, claimed, true = mismatch
            what = (
                f"gradients gives {claimed:.6g} for {name}" if name else f"backward gives {claimed:.6g} for x"
            )
            raise ValueError(
                f"{layer.name}.{what}{list(entry)} on some random rows, but forward has the derivative "
                f"{true:.6g} there. {_SURROGATE} in the class"
            )


def _find_mismatch(
    backend: Backend,
    terms: Callable[[Namespace, Array], Array],
    gradient: Callable[[], Array],
    x: Array,
    is_derived: bool = False,
) -> tuple[tuple[int, int], float, float] | None:
    """Compare `gradient()` with the derivative of the sum of `terms` by the matrix x, at some of its entries.

    Returns the first entry at which they differ, with both numbers. Where dual numbers cannot run the terms,
    there is nothing to compare with, which is an error only if the gradient `is_derived` from them.
    """
    (rows, columns), random = x.shape, np.random.default_rng(0)
    count = max(1, min(_POINTS, _MAX_TANGENT_ELEMENTS // (rows * columns)))
    order = np.arange(count)  # column after column, so that each is tried as soon as any is twice
    entries = (order // columns + random.integers(rows, size=columns)[order % columns]) % rows
    entries = entries, random.permutation(columns)[order % columns]
    tangents = np.zeros((count, rows, columns))
    tangents[order, *entries] = 1
    try:
        _, found = jvp(
            backend.xp, terms, x, backend.xp.astype(backend.put(tangents, backend.widest_float), x.dtype)
        )
    except Exception as error:  # a formula can fail in any way; a real mistake fails again on real arrays
        if is_derived and isinstance(error, NotDifferentiable):
            raise
        return None
    true, claimed = to_host(found).reshape(count, -1).sum(axis=1), to_host(gradient())
    # Near a zero of the derivative, rounding is measured against the rest of its column.
    sizes = np.nan_to_num(abs(claimed), posinf=0).max(axis=0)[entries[1]]
    claimed = claimed[entries]
    slack = _TOLERANCE * abs(true) + _TOLERANCE**2 * sizes + 100 * np.finfo(true.dtype).eps * sizes.max()
    for k in np.flatnonzero(abs(claimed - true) > slack):
        return (int(entries[0][k]), int(entries[1][k])), float(claimed[k]), float(true[k])
    return None


def _results(layer: GuardedLayer, xp: Namespace, p: Parameters, x: Array, grad: Array) -> list[Array]:
    """Run all three formulas of a layer. Returns y, dE/dx and each trained parameter's gradient."""
    y = layer.forward(xp, p, x)
    return [y, layer.backward(xp, p, x, y, grad), *layer.gradients(xp, p, x, y, grad).values()]


def _require_independent_rows(
    layer: GuardedLayer, p: Parameters, x: Array, grad: Array, backend: Backend, dtype: str
) -> None:
    """Refuse a layer that mixes rows, or that confuses them with the axes that may come before them.

    It is run on a matrix, and then in each stacked form that training uses.
    """

    def results(p: Parameters, x: Array, grad: Array) -> list[Array]:
        placed = {name: backend.put(array, dtype) for name, array in p.items()}
        found = _results(layer, backend.xp, placed, backend.put(x, dtype), backend.put(grad, dtype))
        return list(map(to_host, found))

    def row_by_row() -> list[Array]:
        y, by_inputs, *gradients = results(p, x[:, None], grad[:, None])
        return [y[:, 0], by_inputs[:, 0], *(gradient.sum(axis=0) for gradient in gradients)]

    def as_members(inputs: Array) -> list[Array]:
        """Return the results of the first of two members. The second has other numbers."""
        stacked = {name: np.stack([array, array / 2]) for name, array in p.items()}
        y, *others = results(stacked, inputs, np.stack([grad, grad / 2]))
        return [y[0] if y.ndim == 3 else y, *(each[0] for each in others)]

    held = dict(vars(layer.given))
    expected = results(p, x, grad)
    for name, value in vars(layer.given).items():
        if value is not held.get(name) and getattr(value, "shape", ())[:1] == (_ROWS,):
            raise ValueError(
                f"the layer {layer.name} keeps an array of rows as self.{name}, but a layer holds "
                "settings only: backward and gradients get x and y, and can work out the rest again"
            )
    forms: list[Callable[[], list[Array]]] = [
        row_by_row,
        lambda: as_members(x),
        lambda: as_members(np.stack([x, x / 2])),
    ]
    rule = (
        f"the layer {layer.name} must compute each row on its own, and count axes from the end (axis=-1, "
        "x.mT, x[..., :4]), since arrays may have more axes in front"
    )
    for form in forms:
        try:
            found = form()
        except Exception as error:  # each library has its own errors for shapes that do not match
            raise ValueError(f"{rule}. With such an axis it fails: {error}") from error
        for what, ours, theirs in zip(["forward", "backward", *["gradients"] * len(p)], found, expected):  # noqa: B905
            tolerance = _TOLERANCE * np.nan_to_num(abs(theirs)).max() + 1e-5
            if ours.shape != theirs.shape or not np.allclose(ours, theirs, 0, tolerance, equal_nan=True):
                hint = ": they must be summed over axis -2" if what == "gradients" else ""
                raise ValueError(f"{rule}. With such an axis, {what} gives other results{hint}")
