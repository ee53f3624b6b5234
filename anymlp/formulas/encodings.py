"""First layers that look their outputs up in trained tables: embeddings of ids, and hash grids."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from array_api_compat import device
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Array, Namespace
from ..compiler.graph import MAX_ENTRIES
from ..schemas import Schema
from .indexing import lookup, scatter_add
from .layers import Layer, Parameters, ParameterSpec

# Entries start below this size, which any step exceeds. They are not 0, where a product of two would stay.
_START = 1e-12
# A grid's outputs are its entries times this. An entry gets few steps, so they must be longer than usual.
_GRID_GAIN = 10.0
_MAX_RESOLUTION = 2**20  # float32 still places a point within a finer cell to 4 bits
_MAX_LEVELS, _MAX_WIDTH = 64, 4096


def _table(height: int, width: int) -> ParameterSpec:
    if height * width > MAX_ENTRIES:
        raise ValueError(f"a table holds at most {MAX_ENTRIES:,} numbers, not {height:,} rows of {width}")
    return ParameterSpec(
        (height, width), "table", lambda random, shape: random.uniform(-_START, _START, shape)
    )


def is_untrained(entries: Array) -> Array:
    """Whether each of a table's entries still has its starting value. A 0 is one that the user has set."""
    return (abs(entries) <= _START) & (entries != 0)


def _with_unseen(xp: Namespace, entries: Array, unseen: Array) -> Array:
    """Return an embedding's vectors as the network reads them, given that of the unseen ids."""
    return xp.where(is_untrained(entries), entries + unseen, entries)


def as_read(xp: Namespace, parameters: Parameters, name: str) -> Array:
    """Return a parameter as the network reads it, which differs only for an embedding's unseen ids."""
    kind, _, column = name.partition(".")
    unseen = parameters.get(f"unseen.{column}") if kind == "embedding" else None
    return parameters[name] if unseen is None else _with_unseen(xp, parameters[name], unseen)


def _joined(xp: Namespace, parts: Sequence[Array]) -> Array:
    """Put arrays side by side. Those that lack the members' axis are repeated along it."""
    front = max((tuple(part.shape[:-1]) for part in parts), key=len)
    parts = [xp.broadcast_to(part, (*front, part.shape[-1])) for part in parts]
    return parts[0] if len(parts) == 1 else xp.concat(parts, axis=-1)


@dataclass(frozen=True)
class Embedding(Layer):
    """A first layer that replaces each id by a trained vector, and passes the other columns through.

    Ids are whole numbers from 0, and are never scaled. The vectors of column c are the rows of the parameter
    ``"embedding.c"``. An id that no step has trained reads ``"unseen.c"`` instead, which `MLP.fit` sets to
    give about the average prediction over the trained ids.

    Parameters
    ----------
    columns : dict of int to int
        For each column of X that holds ids, how many ids there are.
    width : int, default 16
        The length of each vector.

    Examples
    --------
    >>> import anymlp
    >>> net = anymlp.MLP([3, 64, 1], encoding=anymlp.Embedding({0: 5000, 1: 1200}, width=8))
    >>> history = net.fit([[17, 3, 0.5], [4999, 3, 2.5]], [1.0, 4.0], epochs=2)
    >>> net.parameters["embedding.1"].shape, net.weights[0].shape
    ((1200, 8), (64, 17))
    """

    columns: Mapping[int, int]
    width: int = 16

    _schema: ClassVar[Schema] = Schema("Embedding", "columns width")

    def __post_init__(self) -> None:
        if not isinstance(self.columns, Mapping) or not self.columns:
            raise TypeError(
                f"columns must give each column's number of ids, as {{0: 5000}} does, not {self.columns!r}"
            )
        counts = {
            arguments.integer("a column's position", column, at_least=0): arguments.integer(
                "a number of ids", count
            )
            for column, count in self.columns.items()
        }
        object.__setattr__(self, "columns", dict(sorted(counts.items())))
        object.__setattr__(self, "width", _at_most("width", self.width, _MAX_WIDTH))

    def __hash__(self) -> int:
        return hash((*self.columns.items(), self.width))

    def output_width(self, inputs: int) -> int:
        return inputs + len(self.columns) * (self.width - 1)

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        if max(self.columns) >= inputs:
            raise ValueError(
                f"{self!r} names column {max(self.columns)}, but the inputs are 0 to {inputs - 1}"
            )
        tables = {f"embedding.{column}": _table(count, self.width) for column, count in self.columns.items()}
        return tables | {f"unseen.{c}": ParameterSpec((1, self.width), "constant") for c in self.columns}

    def outputs_of(self, column: int) -> slice:
        """Return where the vector of a column's id lies in the output.

        Parameters
        ----------
        column : int
            A column of ids.
        """
        return slice(self._place(column), self._place(column + 1))

    def _place(self, column: int) -> int:
        return column + (self.width - 1) * sum(each < column for each in self.columns)

    def _pieces(self, inputs: int) -> list[tuple[slice, slice]]:
        """Cut the inputs into single columns of ids and runs of others. Each comes with its outputs."""
        cuts = sorted({0, inputs, *self.columns, *(column + 1 for column in self.columns)})
        return [(slice(*ends), slice(*map(self._place, ends))) for ends in itertools.pairwise(cuts)]

    def _find(self, xp: Namespace, x: Array, column: int) -> tuple[Array, Array]:
        """Return the indices of each row's vector, and whether its id is valid. If not, they are id 0's."""
        ids = x[..., column : column + 1]
        is_valid = (ids >= 0) & (ids < self.columns[column]) & (ids == xp.floor(ids))
        starts = xp.astype(xp.where(is_valid, ids, 0.0), xp.int32) * self.width
        return starts + xp.arange(self.width, dtype=xp.int32, device=device(x)), is_valid

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        dtype = next(iter(p.values())).dtype  # x is wider if its ids need that

        def output(inputs: slice) -> Array:
            if inputs.start not in self.columns:
                return xp.astype(x[..., inputs], dtype, copy=False)
            indices, is_valid = self._find(xp, x, inputs.start)
            vectors = lookup(xp, p[f"embedding.{inputs.start}"], indices)
            return xp.where(is_valid, _with_unseen(xp, vectors, p[f"unseen.{inputs.start}"]), math.nan)

        return _joined(xp, [output(inputs) for inputs, _ in self._pieces(x.shape[-1])])

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        # An id cannot change a little, so its derivative is 0. An invalid id's is NaN, as its vector is.
        parts = [
            y[..., outputs.start, None] * 0 * grad[..., outputs.start, None]
            if inputs.start in self.columns
            else grad[..., outputs]
            for inputs, outputs in self._pieces(x.shape[-1])
        ]
        return _joined(xp, parts)

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        return {
            f"embedding.{column}": scatter_add(
                xp, [self._find(xp, x, column)[0]], [grad[..., self.outputs_of(column)]], (count, self.width)
            )
            for column, count in self.columns.items()
        }


class _Levels(NamedTuple):
    """Where a grid's levels lie in its table. Each array has an entry for each level."""

    resolutions: NDArray[np.int64]  # in cells along each side of the box
    strides: NDArray[np.int64]  # (inputs, levels): the rows from a vertex to its neighbour along each input
    starts: NDArray[np.int64]  # the first row, and after the last level the number of rows


@dataclass(frozen=True)
class HashGrid(Layer):
    """A multiresolution hash grid (Müller et al., 2022): a first layer for pictures, shapes and fields.

    Each level lays a grid over a box of one to four inputs, keeps trained features at the vertices, and
    interpolates linearly between them. A point outside the box is moved to the nearest one in it.

    Parameters
    ----------
    levels : int, default 16
        The number of grids. There are ``levels * features`` outputs.
    features : int, default 2
        The numbers at each vertex. It must be a power of 2.
    table_size : int, default 2**19
        The most rows of the parameter ``"grid.0"`` that one level takes, a power of 2. A level with more
        vertices lets distant ones share a row.
    coarsest, finest : int, default 16 and 2048
        The cells along each side of the box in the first and the last level. Choose the finest cell about as
        large as the spacing of the data: detail between the training points stays untrained.
    box : list of (low, high), optional
        The range of each input, in your units. By default it is that of the first fit's rows.

    Examples
    --------
    >>> import anymlp
    >>> grid = anymlp.HashGrid(levels=4, coarsest=2, finest=16, box=[(0, 640), (0, 427)])
    >>> net = anymlp.MLP([2, 64, 3], encoding=grid)
    >>> net.parameters["grid.0"].shape, net.weights[0].shape
    ((404, 2), (64, 8))
    """

    levels: int = 16
    features: int = 2
    table_size: int = 2**19
    coarsest: int = 16
    finest: int = 2048
    box: Sequence[tuple[float, float]] | None = None

    _schema: ClassVar[Schema] = Schema("HashGrid", "levels features table_size coarsest finest box")

    def __post_init__(self) -> None:
        limits = {"levels": _MAX_LEVELS, "features": _MAX_WIDTH, "table_size": MAX_ENTRIES}
        for name, limit in (limits | dict.fromkeys(["coarsest", "finest"], _MAX_RESOLUTION)).items():
            object.__setattr__(self, name, _at_most(name, getattr(self, name), limit))
        for name in ("features", "table_size"):
            if getattr(self, name).bit_count() != 1:
                raise ValueError(f"{name} must be a power of 2, not {getattr(self, name)}")
        if self.finest < self.coarsest:
            raise ValueError(
                f"finest is {self.finest}, but must be at least coarsest, which is {self.coarsest}"
            )
        object.__setattr__(self, "box", None if self.box is None else _check_box(self.box))

    def output_width(self, inputs: int) -> int:
        return self.levels * self.features

    def parameters(self, inputs: int) -> dict[str, ParameterSpec]:
        if inputs > 4:
            raise ValueError(f"a HashGrid takes one to four inputs, not {inputs}")
        if self.box and len(self.box) != inputs:
            raise ValueError(f"the box has {len(self.box)} ranges, but the network has {inputs} inputs")
        return {"grid": _table(int(self._levels(inputs).starts[-1]), self.features)}

    def _levels(self, inputs: int) -> _Levels:
        """Lay out the levels. A vertex v has the row (strides · v) mod table_size of its level.

        Where all vertices fit, the strides are those of a dense array. Otherwise they follow the powers of
        the root of φⁿ = φ + 1, as in a low-discrepancy sequence, so that only distant vertices share a row.
        """
        resolutions = np.geomspace(self.finest, self.coarsest, self.levels)[::-1].round().astype(np.int64)
        vertices = [(int(cells) + 1) ** inputs for cells in resolutions]
        root = 2.0
        for _ in range(64):
            root = (1 + root) ** (1 / max(inputs, 2))
        spread = [1, *(int(self.table_size / root**power) | 1 for power in range(1, inputs))]
        strides = [
            (cells + 1) ** np.arange(inputs) if count <= self.table_size else spread
            for cells, count in zip(resolutions, vertices, strict=True)
        ]
        return _Levels(
            resolutions, np.array(strides).T, np.cumsum([0, *(min(n, self.table_size) for n in vertices)])
        )

    def _by_output(self, xp: Namespace, like: Array, by_level: Any, dtype: Any) -> Array:
        """Turn a number for each level into a row with one for each output."""
        return xp.asarray(np.repeat(by_level, self.features).tolist(), dtype=dtype, device=device(like))

    def _cells(self, xp: Namespace, x: Array) -> tuple[list[Array], list[Array]]:
        """Return the indices of each corner of the points' cells, and the points' fractions along each input.

        The box is the unit cube here, since the network's scaling maps it there. Each array has the shape of
        the output, and bit d of a corner's position says whether it lies at the far end of input d.
        """
        features, (resolutions, strides, starts) = self.features, self._levels(x.shape[-1])
        cells, last = (self._by_output(xp, x, each, x.dtype) for each in (resolutions, resolutions - 1))
        corners, fractions = [0], []
        for column, stride in enumerate(strides):
            share = x[..., column : column + 1]
            position = xp.where(share < 0, 0.0, xp.where(share > 1, 1.0, share)) * cells
            cell = xp.where(position < cells, xp.floor(position), last)  # NaN gets a cell too
            fractions.append(position - cell)
            step = self._by_output(xp, x, stride * features, xp.int32)
            near = xp.astype(cell, xp.int32) * step
            corners = [corner + near for corner in corners]
            corners += [corner + step for corner in corners]
        mask = min(self.table_size * features - 1, MAX_ENTRIES)
        offsets = (starts[:-1, None] * features + np.arange(features)).ravel().tolist()
        first = xp.asarray(offsets, dtype=xp.int32, device=device(x))
        return [first + (corner & mask) for corner in corners], fractions

    def forward(self, xp: Namespace, p: Parameters, x: Array) -> Array:
        corners, fractions = self._cells(xp, x)
        return _GRID_GAIN * _interpolate([lookup(xp, p["grid"], at) for at in corners], fractions)

    def backward(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Array:
        corners, fractions = self._cells(xp, x)
        values = [lookup(xp, p["grid"], at) for at in corners]
        grad = grad * self._by_output(xp, x, _GRID_GAIN * self._levels(x.shape[-1]).resolutions, x.dtype)
        slopes = [_interpolate(values, fractions, column) for column in range(x.shape[-1])]
        found = _joined(xp, [xp.sum(grad * slope, axis=-1, keepdims=True) for slope in slopes])
        return xp.where((x < 0) | (x > 1), 0.0, found)

    def gradients(self, xp: Namespace, p: Parameters, x: Array, y: Array, grad: Array) -> Parameters:
        corners, fractions = self._cells(xp, x)
        shares = [_GRID_GAIN * grad]
        for fraction in fractions:  # each corner gets the share that it has in the interpolation
            far = [share * fraction for share in shares]
            shares = [*(share - part for share, part in zip(shares, far, strict=True)), *far]
        return {"grid": scatter_add(xp, corners, shares, tuple(p["grid"].shape[-2:]), self.levels)}


def _interpolate(values: Sequence[Array], fractions: Sequence[Array], by: int | None = None) -> Array:
    """Interpolate between the values at a cell's corners, or differentiate that `by` one fraction."""
    for column, fraction in enumerate(fractions):
        pairs = zip(values[::2], values[1::2], strict=True)
        values = [far - near if column == by else near + fraction * (far - near) for near, far in pairs]
    return values[0]


def _check_box(box: Any) -> tuple[tuple[float, float], ...]:
    ranges = np.asarray(backends.to_host(box), object)
    if ranges.ndim != 2 or ranges.shape[1] != 2 or not len(ranges):
        raise ValueError(f"box must have a (low, high) for each input, as [(0, 1), (-5, 5)] has, not {box!r}")
    lows = [arguments.real("the low end of a range", low) for low in ranges[:, 0]]
    highs = [
        arguments.real("the high end of a range", high, above=low)
        for low, high in zip(lows, ranges[:, 1], strict=True)
    ]
    return tuple(zip(lows, highs, strict=True))


def _at_most(name: str, value: Any, limit: int) -> int:
    if (number := arguments.integer(name, value)) > limit:
        raise ValueError(f"{name} must be at most {limit:,}, not {number:,}")
    return number
