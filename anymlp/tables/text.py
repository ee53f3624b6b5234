"""Parses text as numbers, dates or times of day, and refuses ambiguous formats such as "1,234".

Most functions take a column's distinct texts, stripped, with None for a missing value.
"""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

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

_MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_FEW_LEVELS = 24  # up to this many repeated levels that cannot be parsed are categories, whatever they spell
_REPEATED = 4  # a column's levels count as repeated if they have this many rows on average
# A column still looks like numbers or dates with this many texts that do not, or this share if that is more.
_MAX_MISMATCHES, _MISMATCH_SHARE = 3, 0.1
_MAX_LENGTH = 64  # characters of a number or a date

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
    """Strip the texts, and replace the usual spellings of a missing value by None."""
    texts = (level and level.strip() for level in levels)
    return [None if text is None or text.lower() in _MISSING else text for text in texts]


def detect_format(texts: Texts, counts: NDArray[np.intp], label: str) -> re.Pattern[str] | None:
    """The pattern NUMBER, DATE or CLOCK that all texts match, or None if they are categories.

    `counts` has the number of rows of each text. Raises ValueError if most texts look like numbers or dates
    but cannot be parsed.
    """
    present = [text for text in texts if text is not None]
    is_repeated = int(counts[[text is not None for text in texts]].sum()) >= _REPEATED * len(present)
    if not present or _are_codes(present, is_repeated):
        return None
    for pattern in (NUMBER, DATE, CLOCK):
        if not _mismatches(present, pattern):
            return pattern
    if is_repeated and len(set(present)) <= _FEW_LEVELS:
        return None
    for like, exact, kind, advice in (
        (_LIKE_NUMBER, NUMBER, "numbers", TO_NUMBERS),
        (_LIKE_TIME, DATE, "dates or times", TO_TIMES),
        *([] if is_repeated else [(_WITH_UNIT, NUMBER, "numbers with a unit", TO_NUMBERS)]),
    ):
        others, allowed = _mismatches(present, like), max(_MAX_MISMATCHES, _MISMATCH_SHARE * len(present))
        if len(others) < len(present) / 2 and len(others) <= allowed:
            value = (others or _mismatches(present, exact))[0]
            raise _unreadable(f"{label} seems to hold {kind}", value, f"{advice}. {AS_CATEGORIES}")
    return None


def _mismatches(texts: list[str], pattern: re.Pattern[str]) -> list[str]:
    return [text for text in texts if len(text) > _MAX_LENGTH or not pattern.fullmatch(text)]


def _are_codes(texts: list[str], is_repeated: bool) -> bool:
    """Whether the texts are codes: zero-padded, as 02134, or repeated long digit strings of one length."""
    digits = [text for text in texts if text.isdecimal()]
    is_padded = any(text[0] == "0" and len(text) > 1 for text in digits) and len(digits) > len(texts) / 2
    are_long = digits == texts and len({*map(len, texts)}) == 1 and len(texts[0]) > 4
    return is_padded or (is_repeated and are_long)


def _unreadable(start: str, value: str, advice: str) -> ValueError:
    return ValueError(f"{start}, but {value[:_MAX_LENGTH]!r} cannot be read as such. {advice}")


def _require(texts: Texts, pattern: re.Pattern[str], label: str, kind: str, advice: str) -> None:
    for stray in _mismatches([text for text in texts if text is not None], pattern):
        raise _unreadable(f"{label} should hold {kind}", stray, advice)


def numbers(texts: Texts, label: str) -> NDArray[np.float64]:
    _require(texts, NUMBER, label, "numbers", TO_NUMBERS)
    return np.array([text or "nan" for text in texts]).astype(np.float64)


def clocks(texts: Texts, label: str) -> NDArray[np.timedelta64]:
    """Parse times of day as durations since midnight."""
    _require(texts, CLOCK, label, "durations or times of day", TO_TIMES)
    return np.array([text and f"1970-01-01T{text}" for text in texts], "M8[us]") - np.datetime64(0, "us")


def dates(texts: Texts, label: str) -> tuple[NDArray[np.datetime64], NDArray[np.int64] | None]:
    """Parse ISO 8601 texts. Return the times and, if they have zones and so are in UTC, the offsets."""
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
    minutes = [
        int(m["sign"] + "1") * (60 * int(m["hours"]) + int(m["minutes"] or 0)) if m and m["sign"] else 0
        for m in matches
    ]
    return local - np.array(minutes, "m8[m]"), 60 * np.array(minutes) if True in examples else None
