"""Matches the columns of a frame, or the keys of a list of dicts, to the names of the fit."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..toolkit import hashing


class FittedNames(NamedTuple):
    """The names of a fit's columns, with those that a prediction needs."""

    names: list[str]
    used: frozenset[str]
    had_gaps: frozenset[str]  # a dict may leave these out

    def indices(self, given: list[str]) -> Sequence[int | None]:
        """Each fitted column's index among the given ones, or None if it is absent and unused."""
        found = self._matched(given)
        if absent := [name for name in self._absent(found) if name in self.used]:
            raise ValueError(f"X lacks the columns {absent}, which it had in fit")
        return found

    def cells(self, rows: Sequence[Mapping[Any, Any]]) -> list[Any]:
        """The values of the fitted columns, row after row. Each dict is matched on its own."""

        @functools.cache
        def keys_for(*keys: Any) -> list[Any]:
            found = self._matched([*map(str, keys)])
            # Beside a key that the fit never had, an absent one may be misspelt, so it is no missing value.
            required = self.used if len({*found} - {None}) < len(keys) else self.used - self.had_gaps
            if absent := [name for name in self._absent(found) if name in required]:
                raise ValueError(
                    f"X lacks the columns {absent}, which it had in fit, in a row with the keys {[*keys]}. "
                    "Give None for a missing value"
                )
            return [None if index is None else keys[index] for index in found]

        return [row.get(key) for row in rows for key in keys_for(*row)]

    def _absent(self, indices: Sequence[int | None]) -> list[str]:
        return [name for name, index in zip(self.names, indices, strict=True) if index is None]

    def _matched(self, given: list[str]) -> Sequence[int | None]:
        """Match the names exactly, and the rest whatever their case and spaces, where only one can."""
        if given == self.names:
            return range(len(given))
        indices = {name: index for index, name in enumerate(given)}
        exact = {name: indices.pop(name) for name in self.names if name in indices}
        keys = {name: _caseless(name) for name in (*self.names, *indices) if name not in exact}
        counts, spare = Counter(keys.values()), {keys[name]: index for name, index in indices.items()}
        loose = {name: spare.get(key) for name, key in keys.items() if counts[key] == 2}
        return [exact.get(name, loose.get(name)) for name in self.names]


def _caseless(name: str) -> str:
    return hashing.normalized(name.removeprefix("\ufeff")).casefold()  # a file's byte order mark
