"""Nested tuples and dicts of arrays, and their flat lists of leaves. None is an empty tree."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

Tree = TypeVar("Tree")
_BRANCHES = (tuple, dict)
_COMMON_LEAVES = frozenset({np.ndarray, float, int})


def leaves(tree: Any) -> list[Any]:
    found: list[Any] = []
    _collect((tree,), found)
    return found


def _collect(children: Iterable[Any], found: list[Any]) -> None:
    for child in children:
        if type(child) in _COMMON_LEAVES:  # quicker than isinstance, and short calls spend much time here
            found.append(child)
        elif child is None:
            continue
        elif isinstance(child, _BRANCHES):
            _collect(child.values() if isinstance(child, dict) else child, found)
        else:
            found.append(child)


def map_leaves(function: Callable[[Any], Any], tree: Tree) -> Tree:
    mapped: Any
    if isinstance(tree, dict):
        mapped = {key: map_leaves(function, child) for key, child in tree.items()}
    elif isinstance(tree, tuple):
        mapped = getattr(tree, "_make", tuple)([map_leaves(function, child) for child in tree])
    else:
        mapped = None if tree is None else function(tree)
    return mapped


def builder(tree: Tree) -> Callable[[Iterator[Any]], Tree]:
    """Return a function that makes trees of this form from an iterator of leaves, far quicker than a walk."""
    build: Any
    if not isinstance(tree, _BRANCHES):
        build = (lambda _: None) if tree is None else next
        return build
    children = [builder(child) for child in (tree.values() if isinstance(tree, dict) else tree)]
    kind: Any = type(tree)
    count, keys = len(children), tuple(tree) if isinstance(tree, dict) else None
    is_flat = all(child is next for child in children)

    def build_branch(source: Iterator[Any]) -> Any:
        values = itertools.islice(source, count) if is_flat else [child(source) for child in children]
        return tuple.__new__(kind, values) if keys is None else dict(zip(keys, values))  # noqa: B905

    return build_branch


def with_leaves(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """Return a tree of the same form that holds other leaves."""
    return builder(tree)(iter(new_leaves))


def form(tree: Any, describe: Callable[[Any], Hashable]) -> Hashable:
    """Return the tree's structure, with a description of each leaf, as something hashable."""
    children = tree.values() if isinstance(tree, dict) else tree or ()
    return tuple(
        [c if c is None else form(c, describe) if isinstance(c, _BRANCHES) else describe(c) for c in children]
    )


class Flattener:
    """Converts between trees of one form and vectors of all their numbers."""

    def __init__(self, xp: Any, tree: Any) -> None:
        self._xp, self._shapes = xp, [array.shape for array in leaves(tree)]
        self._build = builder(tree)
        self._places = list(itertools.pairwise([0, *itertools.accumulate(map(math.prod, self._shapes))]))

    def flatten(self, tree: Any) -> Any:
        return self._xp.concat([self._xp.reshape(array, (-1,)) for array in leaves(tree)])

    def unflatten(self, vector: Any) -> Any:
        pairs = zip(self._places, self._shapes, strict=True)
        return self._build(self._xp.reshape(vector[a:b], shape) for (a, b), shape in pairs)
