"""Reads text as the numbers, dates or times of day that it spells, and refuses what only looks like them.

Each function takes a column's distinct texts, stripped, with None for a gap.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .privacy import MIN_ROWS

Texts = Sequence[str | None]
NUMBER = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf(inity)?)", re.ASCII | re.IGNORECASE)
_TIME = r"(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
CLOCK = re.compile(_TIME, re.ASCII)
DATE = re.compile(
    r"(?P<local>[12]\d{3}-(?:0[1-9]|1[0-2])|\d{4}-\d\d-\d\d"
    rf"(?P<time>[T ]{_TIME})?)"
    r"(?(time)(?P<zone>Z| UTC| ?(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)",
    re.ASCII,
)

_GAPS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_FEW_LEVELS = 24
_REPEATED = 0.8  # the share of rows in common levels from which a column's levels count as repeated
_STRAYS, _STRAY_SHARE = 3, 0.1  # distinct texts of another kind do not hide what the others are
_LONGEST = 64  # characters of a number or a date

_GROUPED = r"\d{1,3}(?P<mark>[,.'’\s])(\d{2,3}(?P=mark))*\d{3}((?!(?P=mark))[.,]\d+)?"
_AMOUNT = rf"({_GROUPED}|\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?"
_SIGNS = r"[-+−(<>~]?\s?([$€£¥₹]|CHF|EUR|USD|GBP|R\$)?\s?[-−]?"
_LIKE_NUMBER = re.compile(rf"['=]?\"?{_SIGNS}{_AMOUNT}\s?[%$€£¥₹]?[-)\"]?", re.IGNORECASE)
_WITH_UNIT = re.compile(rf"{_SIGNS}{_AMOUNT}\s?[^\d\s]{{1,6}}", re.IGNORECASE)
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DAYS = (
    r"\d{4}[-/.]\s?\d\d?([-/.]\s?\d\d?)?",
    r"\d\d?[-/.]\s?\d\d?[-/.]\s?(\d\d){1,2}",
    r"\d\d?[-/.][12]\d{3}",
    rf"([a-z]+,?\s)?(\d\d?\w{{0,2}}[-/.\s]*)?{_MONTH}[-/\s]*(\d\d?\w{{0,2}},?\s)?(\d\d){{1,2}}",
    r"\d{4}[-\s]?(Q[1-4]|W\d\d(-\d)?)|Q[1-4][-\s]\d{4}",
    r"-?\d+ days?",
)
_LIKE_TIME = re.compile(
    rf"({'|'.join(_DAYS)})([T,\s]+\+?\d\d?:\d\d.*)?|\d+:\d\d(:\d\d([.,]\d+)?)?(\s?[AP]M)?", re.IGNORECASE
)

AS_CATEGORIES = "If they are names or codes, make the column categorical"
TO_NUMBERS = (
    "Convert the column to numbers, for example with the options na_values, thousands and decimal "
    "of pandas.read_csv"
)
TO_TIMES = "Convert the column to dates or times, with pandas.to_datetime(column, format=...) or to_timedelta"


def stripped(levels: Texts) -> list[str | None]:
    """Without the spaces around them, and with None for the usual spellings of a gap."""
    texts = (level and level.strip() for level in levels)
    return [None if text is None or text.lower() in _GAPS else text for text in texts]


def spaced(level: str) -> str:
    """One spelling for those that differ only in their spaces, or in how Unicode composes a letter."""
    return " ".join(unicodedata.normalize("NFKC", level).split())


def spelled(texts: Texts, counts: NDArray[Any], label: str, *, was_table: bool) -> re.Pattern[str] | None:
    """NUMBER, DATE or CLOCK if the texts should be read as such, or None if they are categories.

    `counts` has each text's rows. With `was_table`, NumPy has made text of whatever the column held.
    """
    present = [text for text in texts if text is not None]
    counts = counts[[text is not None for text in texts]]
    is_repeated = counts[counts >= MIN_ROWS].sum() >= _REPEATED * counts.sum()
    if not present or _are_codes(present, is_repeated):
        return None
    if was_table and not _strays(present, NUMBER):
        return NUMBER
    if is_repeated and len(set(present)) <= _FEW_LEVELS:
        return None
    for pattern in (NUMBER, DATE, CLOCK):
        if not _strays(present, pattern):
            return pattern
    for like, exact, kind, cure in (
        (_LIKE_NUMBER, NUMBER, "numbers", TO_NUMBERS),
        (_LIKE_TIME, DATE, "dates or times", TO_TIMES),
        *([] if is_repeated else [(_WITH_UNIT, NUMBER, "numbers with a unit", TO_NUMBERS)]),
    ):
        others = _strays(present, like)
        if len(others) < len(present) / 2 and len(others) <= max(_STRAYS, _STRAY_SHARE * len(present)):
            value = (others or _strays(present, exact))[0][:_LONGEST]
            raise ValueError(
                f"{label} seems to hold {kind}, but {value!r} cannot be read as such. {cure}. {AS_CATEGORIES}"
            )
    return None


def _strays(texts: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [text for text in texts if len(text) > _LONGEST or not pattern.fullmatch(text)]


def _are_codes(texts: list[str], is_repeated: bool) -> bool:
    """Digits with a zero in front, such as 02134, or long runs of digits of one length that repeat."""
    digits = [text for text in texts if text.isdecimal()]
    is_padded = any(text[0] == "0" and len(text) > 1 for text in digits) and len(digits) > len(texts) / 2
    return is_padded or (
        is_repeated and digits == texts and len({*map(len, texts)}) == 1 and len(texts[0]) > 4
    )


def _require(texts: Texts, pattern: re.Pattern[str], label: str, kind: str, cure: str) -> None:
    for stray in _strays([text for text in texts if text is not None], pattern):
        raise ValueError(
            f"{label} should hold {kind}, but {stray[:_LONGEST]!r} cannot be read as such. {cure}"
        )


def numbers(texts: Texts, label: str) -> NDArray[np.float64]:
    _require(texts, NUMBER, label, "numbers", TO_NUMBERS)
    return np.array([text or "nan" for text in texts]).astype(np.float64)


def clocks(texts: Texts, label: str) -> NDArray[np.timedelta64]:
    """The time since midnight."""
    _require(texts, CLOCK, label, "durations or times of day", TO_TIMES)
    return np.array([text and f"1970-01-01T{text}" for text in texts], "M8[us]") - np.datetime64(0, "us")


def dates(texts: Texts, label: str) -> tuple[NDArray[np.datetime64], bool]:
    """The times of ISO 8601 texts, in UTC if they have zones, and whether they have."""
    _require(texts, DATE, label, "dates", TO_TIMES)
    matches = [DATE.fullmatch(text or "") for text in texts]
    examples = {bool(match["zone"]): match[0] for match in matches if match}
    if len(examples) > 1:
        raise ValueError(
            f"{label} has times with a zone, such as {examples[True]!r}, and times without, such as "
            f"{examples[False]!r}. Give a zone to all or to none"
        )
    try:
        local = np.array([match and match["local"] for match in matches], "M8[us]")
    except ValueError as error:
        raise ValueError(f"{label} has a date that does not exist ({error}). Correct or empty it") from None
    offsets = [
        int(m["sign"] + "1") * (60 * int(m["hours"]) + int(m["minutes"] or 0)) if m and m["sign"] else 0
        for m in matches
    ]
    return local - np.array(offsets, "m8[m]"), True in examples
