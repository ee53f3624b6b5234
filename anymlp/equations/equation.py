"""An equation as users write it: a residual of the unknown function, and where it should vanish."""

import copy
import math
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..surrogates.box import Box, Floats
from ..toolkit import Array, Backend, Namespace, arguments, backends, open_array
from .derivatives import Derivatives, Partial

_MAX_INPUTS = 16


class Unknown:
    """The unknown function ``u``, at the points for which a residual is asked. `solve` makes it.

    With several outputs, ``u[0]``, ``u[1]`` and so on each have their own `value` and `d`.

    Parameters
    ----------
    inputs : sequence of arrays
        The arrays that the residual is given, by which `d` tells the inputs apart.
    lookup : callable
        Gives a derivative, from the numbers of its inputs and of an output.
    outputs : range
        The outputs that it stands for.
    coefficients : mapping of str to array of shape ()
        The present values of the unknown coefficients that `solve` was given, by name. They are kept as
        the attribute ``coefficients``.

    Examples
    --------
    The heat equation, with a diffusivity that is still to be found:

    >>> def heat(xp, u, x, t):
    ...     return u.d(t) - u.coefficients["alpha"] * u.d(x, x)
    """

    def __init__(
        self,
        inputs: Sequence[Array],
        lookup: Callable[[Partial, int], Array],
        outputs: range,
        coefficients: Mapping[str, Array],
    ) -> None:
        self._inputs, self._lookup, self._outputs = inputs, lookup, outputs
        self.coefficients = coefficients

    def __getitem__(self, output: int) -> "Unknown":
        if not -len(self._outputs) <= output < len(self._outputs):
            raise IndexError(f"there is no u[{output}] among {len(self._outputs)}: pass outputs= to solve")
        index = self._outputs[output]
        return Unknown(self._inputs, self._lookup, range(index, index + 1), self.coefficients)

    def __iter__(self) -> Iterator["Unknown"]:
        return map(self.__getitem__, range(len(self._outputs)))

    @property
    def value(self) -> Array:
        """The function's values, of shape (points,)."""
        return self.d()

    def d(self, *inputs: Array) -> Array:
        """Return a partial derivative, of shape (points,): ``u.d(x)``, ``u.d(x, x)`` or ``u.d(x, y)``.

        Parameters
        ----------
        *inputs : array
            One or two of the residual's own arguments, unchanged.
        """
        if len(self._outputs) > 1:
            raise ValueError(f"u has {len(self._outputs)} outputs: pick one, as in u[0].value or u[1].d(x)")
        if len(inputs) > 2:
            raise ValueError("u.d goes up to the second order: make a lower derivative an output of its own")
        places = [index for given in inputs for index, own in enumerate(self._inputs) if given is own]
        if len(places) != len(inputs):
            raise ValueError("u.d takes the residual's own inputs, unchanged, as in u.d(x) or u.d(x, x)")
        return self._lookup(tuple(sorted(places)), self._outputs[0])


class Equation:
    """A residual that should be 0, and the box or the points where it should.

    Differential equations, their initial and boundary conditions, and measured data all take this form.

    Parameters
    ----------
    residual : callable
        ``residual(xp, u, *inputs)`` gets an Array API namespace, the `Unknown`, and an array of shape
        (points,) for each input. It returns one such array, in which each point is computed on its own.
    box : sequence, optional
        For each of up to 16 inputs, a pair ``(low, high)``, or a number that fixes it.
    points : array of shape (points, inputs), optional
        The points themselves, in place of a box. With one input, it may be a vector.
    data : array of shape (points,) or (points, columns), optional
        What was measured at `points`. Each column is one more argument of the residual, after the inputs.
        Measurements may be noisy: where they conflict with the other equations, those win.

    Raises
    ------
    ValueError
        If there is not exactly one of `box` and `points`, or they or `data` are malformed or not finite.
    TypeError
        If an argument has the wrong type.

    Examples
    --------
    >>> from anymlp import Equation
    >>> heat = Equation(lambda xp, u, x, t: u.d(t) - u.d(x, x), [(0, 1), (0, 2)])
    >>> start = Equation(lambda xp, u, x, t: u.value - xp.sin(xp.pi * x), [(0, 1), 0])
    >>> probe = Equation(lambda xp, u, x, t, seen: u.value - seen, points=[[0.5, 0.1]], data=[0.37])
    """

    def __init__(
        self, residual: Callable[..., Any], box: Any = None, *, points: Any = None, data: Any = None
    ) -> None:
        arguments.function("residual", residual)
        if (box is None) == (points is None):
            raise ValueError("an Equation needs either a box, such as [(0, 1), 0], or points=, but not both")
        if data is not None and points is None:
            raise ValueError("data= needs the points= at which it was measured")
        self._residual, self._is_measured = residual, data is not None
        self._table: Floats | None = None  # the given points, and then any data
        if points is None:
            self._low, self._high = _read_box(box)
        else:
            self._table = _read_table("points", points)
            self._low, self._high = self._table.min(axis=0), self._table.max(axis=0)
        if self._table is not None and data is not None:
            if len(measured := _read_table("data", data)) != len(self._table):
                raise ValueError(f"data has {len(measured)} rows, but points has {len(self._table)}")
            self._table = np.concatenate([self._table, measured], axis=1)
        if not 0 < len(self._low) <= _MAX_INPUTS:
            raise ValueError(f"an Equation has 1 to {_MAX_INPUTS} inputs, not {len(self._low)}")

    def __repr__(self) -> str:
        box = [a if a == b else (a, b) for a, b in zip(self._low.tolist(), self._high.tolist(), strict=True)]
        where = box if self._table is None else f"{len(self._table)} points"
        return f"<Equation: {getattr(self._residual, '__name__', 'a residual')} on {where}>"


def _read_box(box: Any) -> tuple[Floats, Floats]:
    if not isinstance(box, list | tuple | np.ndarray):
        raise TypeError(f"box must be a list with an entry for each input, such as [(0, 1), 0], not {box!r}")
    ends = []
    for index, entry in enumerate(box):
        if isinstance(entry, numbers.Real):
            ends.append([arguments.real(f"box[{index}]", entry)] * 2)
        elif np.shape(entry) == (2,):
            low = arguments.real(f"the low end of box[{index}]", entry[0])
            ends.append([low, arguments.real(f"the high end of box[{index}]", entry[1], above=low)])
        else:
            raise ValueError(f"box[{index}] must be a pair (low, high) or a number, not {entry!r}")
    low, high = np.reshape(ends, (-1, 2)).T
    return low, high


def _read_table(name: str, given: Any) -> Floats:
    table = open_array(name, given, backends.host())
    table.require_finite("float64")
    return np.array(backends.to_host(table.array[0 : table.rows, :]), float)


class _TrackedCoefficients(Mapping[str, Array]):
    """The coefficients by name. It adds each name that a residual reads to a set."""

    def __init__(self, values: Mapping[str, Array], read: set[str]) -> None:
        self._values, self._read = values, read

    def __getitem__(self, name: str) -> Array:
        if name not in self._values:
            raise KeyError(f"{name!r} needs a first guess: pass coefficients={{{name!r}: ...}} to solve")
        self._read.add(name)
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class Term:
    """An equation as one call of `solve` uses it. Its rows are points in the user's units, then any data."""

    def __init__(self, equation: Equation, index: int, outputs: int, random: np.random.Generator) -> None:
        self._residual, self._outputs, self._random = equation._residual, outputs, random
        self.name = f"equations[{index}]"
        self.is_measured = equation._is_measured
        self.table = equation._table
        self.partials: list[Partial] = [()]  # the derivatives that the residual reads
        self.coefficients: set[str] = set()  # the coefficients that it reads
        self._held: Mapping[str, Array] = {}
        self.can_vanish = False  # whether coefficients of 0 would meet it for every u
        self.periodic: list[int] = []  # the inputs in which u repeats, and which so have no edges
        self._set_box(equation._low, equation._high)

    def _set_box(self, low: Floats, high: Floats) -> None:
        self.low, self.high, self.inputs, self._free = low, high, len(low), low < high
        self.dimensions = int(self._free.sum())  # the inputs that vary: 0 for a point
        if self.table is None and self.dimensions:
            self._box = Box(low[self._free], high[self._free], self._random)

    @property
    def has_derivatives(self) -> bool:
        """Whether the residual reads any derivative of u, and not only its values."""
        return self.partials != [()]

    def within(self, start: float, stop: float) -> "Term | None":
        """Return the part of an equation of one input that lies in this range, if there is any."""
        part, low, high = copy.copy(self), np.maximum(self.low, start), np.minimum(self.high, stop)
        part._set_box(low, high)
        return part if low <= high and part.dimensions == self.dimensions else None

    def with_coefficients(self, values: Mapping[str, Array]) -> "Term":
        """Return the equation with its unknown coefficients held at these values."""
        held = copy.copy(self)
        held._held, held.can_vanish = values, False
        return held

    def probe(self, backend: Backend, coefficients: Mapping[str, Array]) -> set[int]:
        """Call the residual to learn the derivatives that it reads. Return the outputs that it reads."""
        asked: dict[tuple[Partial, int], Floats] = {}  # with the random values that stand for each
        rows = self.sample(3)[:3]

        def residuals(picks: Sequence[int], coefficients: Mapping[str, Array] = coefficients) -> Floats:
            def lookup(partial: Partial, output: int) -> Array:
                if (partial, output) not in asked:
                    asked[partial, output] = np.random.default_rng(len(asked)).uniform(0.5, 1, len(rows))
                return backend.put(asked[partial, output][picks])

            return backends.to_host(self._call(backend.xp, backend.put(rows[picks]), lookup, coefficients))

        # The Jacobian takes each residual to depend on its own point alone.
        every = [*range(len(rows))]
        together, alone = residuals(every), [residuals([row] * len(rows))[row] for row in every]
        if (abs(together - alone) > 1e-12 * abs(together)).any():
            raise ValueError(
                f"{self.name} must compute each point on its own, without indexing, sums or means over them. "
                "For a solution that repeats, pass periodic= to solve"
            )
        if self.coefficients and together.any():
            self.can_vanish = not residuals(every, {name: 0 * c for name, c in coefficients.items()}).any()
        self.partials = sorted({(), *(partial for partial, _ in asked)})
        return {output for _, output in asked}

    def __call__(
        self, xp: Namespace, rows: Array, derivatives: Derivatives, coefficients: Mapping[str, Array]
    ) -> Array:
        """Return the residual of each row. The derivatives are (rows, outputs), in the user's units."""

        def lookup(partial: Partial, output: int) -> Array:
            if partial not in derivatives:
                raise ValueError(f"{self.name} must ask for the same derivatives in every call")
            return derivatives[partial][:, output] * 1.0  # a copy, which the residual may change in place

        return self._call(xp, rows, lookup, coefficients)

    def _call(
        self,
        xp: Namespace,
        rows: Array,
        lookup: Callable[[Partial, int], Array],
        coefficients: Mapping[str, Array],
    ) -> Array:
        columns = [rows[:, index] * 1.0 for index in range(rows.shape[1])]
        named = _TrackedCoefficients(self._held or coefficients, self.coefficients)
        try:
            found = self._residual(
                xp, Unknown(columns[: self.inputs], lookup, range(self._outputs), named), *columns
            )
        except Exception as error:
            error.add_note(
                f"It came from {self.name}, which is called as residual(xp, u, ...) with {len(columns)} more "
                "arrays, one for each input and column of data. The box [(0, 1)] is a range, and (0, 1) a "
                "point. It must compute on u.value and u.d(...), with operators and the functions of xp."
            )
            raise
        if getattr(found, "shape", None) != (rows.shape[0],):
            what = f"the shape {found.shape}" if hasattr(found, "shape") else f"a {type(found).__name__}"
            raise ValueError(
                f"{self.name} must return one array of shape ({rows.shape[0]},), with a number for each "
                f"point, not {what}. A system has an Equation for each residual"
            )
        if found.dtype != rows.dtype:
            raise TypeError(f"{self.name} must return real numbers, such as left - right, not {found.dtype}")
        return found

    def sample(self, count: int, *, is_uniform: bool = False) -> Floats:
        """Return the given points, or else new ones in the box: denser near its edges unless `is_uniform`."""
        if self.table is not None:
            return self.table
        if not self.dimensions:
            return self.low[None, :]
        rows = np.tile(self.low, (count, 1))
        points = self._box.quasi_random(count)
        is_even = is_uniform | np.isin(np.flatnonzero(self._free), self.periodic)
        rows[:, self._free] = self._box.to_user(np.where(is_even, np.arcsin(points) * 2 / math.pi, points))
        return rows
