"""Reading a table at computed indices, and the transpose of that: adding terms up in a table.

The Array API has neither for stacks of tables. The recorder has both, and this file has them for all other
namespaces. Indices are int32 arrays of (..., rows, groups · width), for tables of (..., height, width). Each
counts the entries of one table in C order, and each group of columns names one whole row of it, in order.
"""

import math
from collections.abc import Sequence

import numpy as np
from array_api_compat import device

from .. import backends
from ..backends import Array, Namespace
from ..compiler.namespace import RecordingNamespace
from .duals import DualNamespace


def lookup(xp: Namespace, table: Array, indices: Array) -> Array:
    """Return the entries of a table at these indices. The leading axes of the two are broadcast."""
    if isinstance(xp, DualNamespace):
        at, (values, tangent) = xp.primal(indices), xp.split(table)
        found = lookup(xp.inner, values, at)
        if tangent is not None:
            tangent = lookup(
                xp.inner, xp.whole_tangent(table[(*[None] * (found.ndim - table.ndim), ...)]), at
            )
        return xp.pair(found, tangent)
    if isinstance(xp, RecordingNamespace):
        return xp.lookup(table, indices)
    if table.ndim > 2:
        starts = xp.arange(math.prod(table.shape[:-2]), device=device(table)) * math.prod(table.shape[-2:])
        indices = xp.reshape(starts, (*table.shape[:-2], 1, 1)) + indices
    return xp.reshape(xp.take(xp.reshape(table, (-1,)), xp.reshape(indices, (-1,))), indices.shape)


def scatter_add(
    xp: Namespace, indices: Sequence[Array], values: Sequence[Array], shape: tuple[int, int], groups: int = 1
) -> Array:
    """Return a table of this shape in which each entry is the sum of the values whose index names it.

    Leading axes give a stack of tables. No two groups may ever name the same row, so threads can divide them.
    """
    if isinstance(xp, DualNamespace):
        at, tangent = xp.primal(indices), None
        if any(xp.split(each)[1] is not None for each in values):
            tangent = scatter_add(xp.inner, at, [*map(xp.whole_tangent, values)], shape, groups)
        return xp.pair(scatter_add(xp.inner, at, xp.primal(values), shape, groups), tangent)
    if isinstance(xp, RecordingNamespace):
        return xp.scatter_add(indices, values, shape, groups)
    # The host adds them in order. A GPU's own `add.at` would round differently from run to run.
    arrays = np.broadcast_arrays(*map(backends.to_host, (*indices, *values)))
    at, terms = np.stack(arrays[: len(indices)], axis=-1), np.stack(arrays[len(indices) :], axis=-1)
    sums = np.zeros((*at.shape[:-3], *shape), terms.dtype)
    starts = np.arange(0, sums.size, math.prod(shape)).reshape(*sums.shape[:-2], 1, 1, 1)
    np.add.at(sums.reshape(-1), (starts + at).ravel(), terms.ravel())
    return xp.asarray(sums, device=device(values[0]))


def where_touched(xp: Namespace, sums: Array, new: Array, old: Array) -> Array:
    """Return `new` where a sum is not 0, and `old` elsewhere.

    If `sums` is a result of `scatter_add` and `old` is carried, compiled code skips the other entries.
    """
    return xp.where(xp.astype(sums, xp.bool), new, old)


def squared_norm(xp: Namespace, x: Array) -> Array:
    """Return the sum of each matrix's squares, (..., 1, 1). Compiled code skips untouched entries."""
    return (
        xp.squared_norm(x)
        if isinstance(xp, RecordingNamespace)
        else xp.sum(x * x, axis=(-2, -1), keepdims=True)
    )
