"""Finds a category's levels among those of the fit, which are kept only as salted hashes."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..toolkit import hashing


class Levels:
    """The levels that a model knows. `hashes` is (spellings, levels), and a level's code is its index."""

    def __init__(self, salt: str, hashes: NDArray[np.int64]) -> None:
        self.salt, self.hashes, rows = salt, hashes, ((row, Counter(row)) for row in hashes.tolist())
        self._codes = [{key: code for code, key in enumerate(row) if uses[key] == 1} for row, uses in rows]
        self.missing_code = int(self.codes([None])[0])

    def __len__(self) -> int:
        return self.hashes.shape[1]

    def codes(self, levels: Sequence[str | None]) -> NDArray[np.int32]:
        """Each level's code, by the strictest spelling that leaves just one match, or else `len(self)`."""
        unknown = len(self)
        found = [unknown] * len(levels)
        for spelling, codes in enumerate(self._codes):
            if rest := [index for index, code in enumerate(found) if code == unknown]:
                keys = hashing.level_hashes((levels[index] for index in rest), self.salt, spelling)
                for index, key in zip(rest, keys.tolist(), strict=True):
                    found[index] = codes.get(key, unknown)
        return np.array(found, np.int32)
