"""Nested tuples and dicts of arrays, and the flat lists that the compiler takes. None is an empty tree."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any, TypeVar

Tree = TypeVar("Tree")


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _collect(tree, found)
    return found


def _collect(tree: Any, found: list[Any]) -> None:
    if isinstance(tree, tuple | dict):
        for child in tree.values() if isinstance(tree, dict) else tree:
            _collect(child, found)
    elif tree is not None:
        found.append(tree)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    mapped: Any
    if isinstance(tree, dict):
        mapped = {key: map_leaves(function, child) for key, child in tree.items()}
    elif isinstance(tree, tuple):
        mapped = getattr(tree, "_make", tuple)([map_leaves(function, child) for child in tree])
    else:
        mapped = None if tree is None else function(tree)
    return mapped


def with_leaves(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """Return a tree of the same form that holds other leaves."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)


def form(tree: Any, describe: Callable[[Any], Hashable]) -> Hashable:
    """Return the tree's structure, with a description of each leaf, as something hashable."""
    if isinstance(tree, tuple | dict):
        return tuple([form(child, describe) for child in (tree.values() if isinstance(tree, dict) else tree)])
    return None if tree is None else describe(tree)


class Flattener:
    """Converts between trees of one form and vectors of all their numbers."""

    def __init__(self, xp: Any, tree: Any) -> None:
        self._xp, self._shapes = xp, [array.shape for array in leaves(tree)]
        self._form = map_leaves(lambda _: 0, tree)
        self._places = list(itertools.pairwise([0, *itertools.accumulate(map(math.prod, self._shapes))]))

    def flatten(self, tree: Any) -> Any:
        return self._xp.concat([self._xp.reshape(array, (-1,)) for array in leaves(tree)])

    def unflatten(self, vector: Any) -> Any:
        pairs = zip(self._places, self._shapes, strict=True)
        return with_leaves(self._form, (self._xp.reshape(vector[a:b], shape) for (a, b), shape in pairs))
