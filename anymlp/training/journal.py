"""Keeps the carry of each single step without copying large tables, of which a step changes next to nothing.

The step puts out the entries that it has changed. An earlier copy of the tables and these changes then give
its carry, if anyone asks for it, whatever later steps have done to the engine's memory.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from .. import trees
from ..backends import Array, Backend, Namespace, nan_unless_finite
from ..engines import Arrays, Later
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from .optimizer import TrainCarry

# To note and replay an entry takes about as long as to copy this many, and a step as long as so many more.
_ENTRY_COST, _STEP_COST = 8, 4096


class LargeTables(NamedTuple):
    names: tuple[str, ...]
    steps: int  # whose changes cost as much as a copy


def large_tables(architecture: Architecture, rows: int) -> LargeTables | None:
    """Return the trained tables, if noting what a step on these rows does to them costs less than a copy."""
    if not (architecture.id_counts or architecture.grid):
        return None
    first, corners = architecture.placed[0], 2**architecture.inputs if architecture.grid else 1
    names = tuple(name for name in first.names.values() if name in architecture.trained)
    entries = sum(math.prod(architecture.specs[name].shape) for name in names)
    steps = entries // (_STEP_COST + _ENTRY_COST * rows * corners * first.outputs)
    return LargeTables(names, steps) if steps > 1 else None


def _of_table(carry: TrainCarry, name: str) -> list[Array]:
    """Return a table, and those parts of its optimizer state that have a number for each of its entries."""
    table = carry.parameters[name]
    return [table, *(each for each in carry.optimizer_state[name] if each.shape == table.shape)]


def _split(carry: TrainCarry, names: Sequence[str]) -> tuple[list[list[Array]], list[Array]]:
    """Return the arrays of each table, and the carry's other arrays of floats."""
    tables = [_of_table(carry, name) for name in names]
    taken = set(map(id, itertools.chain(*tables)))
    return tables, [each for each in trees.leaves(carry._replace(steps=None)) if id(each) not in taken]


def with_changes(
    xp: Namespace, carry: TrainCarry, gradient: Parameters, names: Sequence[str]
) -> tuple[TrainCarry, Arrays]:
    """End a recorded step: return each table's touched indices, and then its arrays' new entries there.

    The loss becomes NaN unless all that the step has written is finite.
    """
    (tables, written), changes = _split(carry, names), []
    for name, arrays in zip(names, tables, strict=True):
        indices = xp.scattered_at(gradient[name])
        entries = [xp.lookup(array, indices) for array in arrays]
        changes += [indices, *entries]
        written += entries
    return carry._replace(losses=carry.losses + sum(nan_unless_finite(xp, x) for x in written)), changes


class Journal:
    """Follows the steps that `with_changes` ends."""

    def __init__(self, backend: Backend, tables: LargeTables, start: TrainCarry, live: TrainCarry) -> None:
        """`live` is the carry in the engine's memory, which now equals `start`."""
        self._xp, (self._names, self._most_steps) = backend.xp, tables
        self._tables, others = _split(live, self._names)
        self._others = [each.ravel() for each in others]
        self._count = sum(1 + len(arrays) for arrays in self._tables)
        places = {id(each): place for place, each in enumerate(itertools.chain(*self._tables, others))}
        layout = trees.map_leaves(lambda each: places[id(each)], live._replace(steps=None))
        self._replay = functools.partial(_replay, backend, layout, trees.Flattener(backend.xp, (*others,)))
        self._last: Later[TrainCarry] | None = None
        self._begin(_split(start, self._names)[0])

    def _begin(self, tables: list[list[Array]]) -> None:
        self._copy = tables
        self._changes: list[Arrays] = []

    def note(self, results: Arrays) -> tuple[Arrays, Later[TrainCarry]]:
        """Take the changes from a step's results. Return the other results, and the step's carry."""
        if self._last and self._last.is_made:
            self._begin(_split(self._last(), self._names)[0])
        if len(self._changes) < self._most_steps:
            self._changes.append(results[-self._count :])
        else:
            self._begin([[array.copy() for array in arrays] for arrays in self._tables])
        others = self._xp.concat(self._others)
        self._last = Later(
            functools.partial(self._replay, self._copy, self._changes, len(self._changes), others)
        )
        return results[: -self._count], self._last


def _replay(
    backend: Backend,
    layout: TrainCarry,
    flattener: trees.Flattener,
    copy: list[list[Array]],
    changes: list[Arrays],
    steps: int,
    others: Array,
) -> TrainCarry:
    """Make the carry after the first `steps` changes. `layout` has each array's position in `_split`."""
    backend.require_no_capture()
    with backend.computing(waits=True):
        tables = [[array.copy() for array in arrays] for arrays in copy] if steps else copy
        for change in map(iter, changes[:steps]):
            for arrays in tables:
                indices = next(change)
                for array in arrays:
                    array.put(indices, next(change))
    return trees.map_leaves([*itertools.chain(*tables), *flattener.unflatten(others)].__getitem__, layout)
