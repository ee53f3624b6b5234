"""How a table model's file holds the levels of a category: as salted hashes, from which none can be listed.

All of this is part of the format. The hashes in saved files depend on it, so it must never change.
"""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_CODE = re.compile(r"0*(\d+)(?:\.0+)?", re.ASCII)


def normalized(text: str) -> str:
    """Collapse white space and apply Unicode's NFKC normalisation."""
    return " ".join(unicodedata.normalize("NFKC", text).split())


def loosely(text: str) -> str:
    """Normalise a text, and ignore its case and the padding of a number: "007" is "7", and so is "7.0"."""
    text = normalized(text).casefold()
    return match[1] if (match := _CODE.fullmatch(text)) else text


SPELLINGS = (str, normalized, loosely)  # in the order in which a level is looked up


def _encoded(level: str | None) -> bytes:
    return b"\xff" if level is None else level.encode("utf-8", "surrogatepass")  # no text gives that byte


def level_hashes(levels: Iterable[str | None], salt: str, spelling: int) -> NDArray[np.int64]:
    """Hash each level under one of the `SPELLINGS`. None stands for a missing value."""
    spell, start = SPELLINGS[spelling], f"{salt}{spelling}".encode()
    digests = (hashlib.blake2b(start + _encoded(each and spell(each)), digest_size=8) for each in levels)
    return np.frombuffer(b"".join(each.digest() for each in digests), "<i8").astype(np.int64)


def hashed_levels(levels: Sequence[str | None]) -> tuple[str, NDArray[np.int64]]:
    """Return a salt, and the levels' hashes under each spelling, (spellings, levels).

    The salt is a digest of all the levels, so it differs between tables, but a fit still repeats exactly.
    """
    salt = hashlib.blake2b(b"\xfe".join(sorted(map(_encoded, levels))), digest_size=16).hexdigest()
    return salt, np.array([level_hashes(levels, salt, spelling) for spelling in range(len(SPELLINGS))])
