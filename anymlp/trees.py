"""Nested tuples and dicts of arrays, and the flat lists that the compiler takes. None is an empty tree."""

from collections.abc import Callable, Iterable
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
    return mapped  # type: ignore[no-any-return]


def with_leaves(tree: Tree, new_leaves: Iterable[Any]) -> Tree:
    """A tree of the same form that holds other leaves."""
    remaining = iter(new_leaves)
    return map_leaves(lambda _: next(remaining), tree)
