"""Finds the rows that are copies of one another, and those that plainly describe one entity.

A network that has trained on one such row knows the others, so it must not be judged on them.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import CATEGORIES, NUMBERS, Column
from .privacy import MIN_ROWS

Ids = NDArray[np.intp]  # a number from 0 for each row
_FINE = 16  # a column with more distinct values can tell entities apart
_MIN_ENTITIES = 8
_MIN_ANSWERS = 3  # with fewer columns of few values, equal rows are a lookup table and no copies
# How many times more often than by chance a row must occur to be a copy: if it occurs a few times, or else.
_SUSPECT, _FEW_COPIES, _CERTAIN = 4, 10, 200
# Agreement is 0 by chance and 1 if it never fails.
_FIXED, _MOSTLY, _ALIKE, _SOME = 0.9, 0.5, 0.2, 0.1
_VARIED = 0.25  # two rows agree more often in a column that is mostly one value
_PANEL = 0.85  # the share of rows with a fellow from which a table is one of entities
_LARGEST_ENTITY = 0.2  # of the rows
_LEVEL_ROWS = 16  # with so many rows each, named things such as shops are a category, and no entities
_NEARLY_EQUAL = 0.99  # the correlation from which a level's mean gives away each of its targets
_ROUNDING = 1e-4  # of a column's interquartile range: copies may differ by so much
_SEEDS, _REFINEMENTS, _LINEAR_COLUMNS = 8, 4, 32  # bounds on the search for a fingerprint


class Coded(NamedTuple):
    """A column with its distinct values numbered."""

    codes: Ids
    counts: NDArray[np.intp]
    marks: int  # its part of a fingerprint, which needs 2: 0 for codes, and 2 for irregular numbers
    is_measured: bool  # it has fractions, as no id has
    is_category: bool

    @property
    def chance(self) -> float:
        """That two rows agree."""
        rows = len(self.codes)
        return float(self.counts @ (self.counts - 1.0)) / (rows * (rows - 1))


def coded(values: NDArray[Any], kind: str = NUMBERS) -> Coded:
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_measured = kind == NUMBERS and bool((np.floor(distinct) < distinct).any())
    is_code = kind == CATEGORIES or (len(distinct) <= _FINE and not is_measured)
    marks = 0 if is_code else 2 if is_measured and _are_irregular(distinct) else 1
    return Coded(codes, counts, marks, is_measured, kind == CATEGORIES)


def _are_irregular(distinct: NDArray[Any]) -> bool:
    """Whether these numbers lie on no grid, even or bent, so that no rounding made them repeat."""
    gaps = np.diff(distinct[np.isfinite(distinct)] / 2)
    if len(gaps) < _FINE or not gaps.all():
        return False
    sizes = np.round(np.log(gaps), 3)
    return bool(len(np.unique(sizes)) > min(len(gaps), 1000) / 2 and np.median(abs(np.diff(sizes))) > 0.5)


def without_rounding(columns: list[Column], y: NDArray[Any]) -> list[Column]:
    """Rows that differ only by rounding, as after a trip through float32 or a text file, become equal."""
    measured = [
        i for i, c in enumerate(columns) if c.kind == NUMBERS and (np.floor(c.values) < c.values).any()
    ]
    if len(measured) < 2:  # in one column, different rows come that close too
        return columns
    order = np.lexsort((columns[measured[0]].values, y))

    def near(rows: Ids, others: Ids) -> Ids:
        """The places at which both rows have one target, and the same measurements to rounding."""
        places = np.flatnonzero((y[rows] == y[others]) & (rows != others))
        for values in (columns[index].values for index in measured):
            if not len(places):
                break
            low, high = np.quantile(values[np.isfinite(values)], [0.25, 0.75])
            a, b = values[rows[places]], values[others[places]]
            places = places[np.isclose(a, b, 0, _ROUNDING * (high - low), equal_nan=True)]
        return places

    starts = np.arange(len(y))
    starts[near(order[1:], order[:-1]) + 1] = 0
    firsts = order[np.maximum.accumulate(starts)]  # of each run of near neighbours
    if not len(moved := near(order, firsts)):
        return columns
    source, changed = np.arange(len(y)), set(measured)
    source[order[moved]] = firsts[moved]
    return [c._replace(values=c.values[source]) if i in changed else c for i, c in enumerate(columns)]


def with_repeats(columns: list[Column]) -> tuple[list[Coded], list[Coded]]:
    """The columns in which values vary and repeat, and one of each sort among those without a repeat."""
    repeating, unique = [], {}
    for column in columns:
        ordered = np.sort(
            column.values
        )  # far quicker than the coding, which few columns of a wide table need
        if (ordered[1:] == ordered[:-1]).any() or np.isnan(ordered[-2]):
            repeating.append(coded(column.values, column.kind))
        elif True not in unique:
            found = coded(column.values, column.kind)
            unique[found.is_measured] = found
    return [column for column in repeating if len(column.counts) > 1], [*unique.values()]


def joined(*numberings: NDArray[Any]) -> Ids:
    """A number that rows share if they share each of the given ones, which count from 0."""
    ids = np.zeros(len(numberings[0]), np.intp)
    for codes in numberings:
        ids = np.unique(ids * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
        if ids.max() + 1 == len(ids):
            break
    return ids


def find_copies(columns: list[Coded], target: Coded, has_measurements: bool) -> Ids:
    """Rows that agree in these columns and in the target, more often than chance explains.

    Columns without a repeat are left out, since a copy may have an id of its own. If one of those
    `has_measurements`, the evidence must be strong.
    """
    rows = len(target.codes)
    if not columns:
        return np.arange(rows)
    cells = joined(*(column.codes for column in columns))
    copies = joined(cells, target.codes)
    sizes = np.bincount(copies)
    if len(sizes) == rows:
        return np.arange(rows)
    is_fine, has_answers = len(target.counts) > _FINE, len(columns) >= _MIN_ANSWERS
    if has_answers and len(sizes) > _FINE and np.gcd.reduce(sizes) > 1 and not has_measurements:
        return copies  # the whole table was repeated
    expected = np.full(rows, float(rows))
    for column in [*columns, target] if is_fine or has_answers else columns:
        expected *= column.counts[column.codes] / rows
    others = sizes[copies] - 1
    is_suspect = (others > _SUSPECT * expected) & (others < _FEW_COPIES) & (not has_measurements)
    # Rows with equal inputs and other targets show that the inputs repeat by themselves.
    agrees = np.bincount(cells)[cells] == sizes[copies]
    is_telling = (is_fine and target.is_measured) or _agreement(target, _pairs(cells)) > _MOSTLY
    # Among targets that seldom repeat, one that many equal rows have to themselves is a single row's.
    has_own_target = (target.counts[target.codes] == sizes[copies]) & (2 * len(target.counts) > rows)
    is_repeated = has_own_target & (sizes[copies] >= MIN_ROWS)
    return _only(
        copies, is_repeated | ((is_suspect | (others > _CERTAIN * expected)) & (agrees | is_telling))
    )


def find_entities(
    read: list[Column], columns: list[Coded], target: Coded, y: NDArray[Any]
) -> tuple[Ids, bool]:
    """Rows that share a fingerprint and have targets alike, and whether their targets are even equal.

    A fingerprint is a set of columns of many values that repeat together, such as one's age and income.
    `columns` are those of the table's, `read`, in which values repeat.
    """
    rows, is_numeric = len(y), y.dtype.kind == "f"
    fine = [column for column in columns if len(column.counts) >= _MIN_ENTITIES and column.chance < _VARIED]
    seeds = [column for column in fine if 2 * (column.counts == 1).sum() < rows]
    for seed in sorted(seeds, key=lambda column: column.chance)[:_SEEDS]:
        ids, fixed = _fingerprint(seed, fine)
        sizes = np.bincount(ids)[ids]
        has_fellow = (sizes > 1) & (sizes <= _LARGEST_ENTITY * rows)
        if 2 * has_fellow.sum() < rows:
            continue
        ids = _only(ids, has_fellow)
        pairs, marks, are_many = _pairs(ids), sum(column.marks for column in fixed), ids.max() >= _FINE
        is_equal = _agreement(target, pairs) > _FIXED
        if is_equal and marks + are_many + (is_numeric and len(target.counts) > _FINE) >= 2:
            return ids, True
        is_named = any(each.is_category and len(each.counts) > _FIXED * ids.max() for each in fixed)
        if is_named and rows >= _LEVEL_ROWS * (ids.max() + 1):
            continue
        if is_named and are_many and is_numeric and correlation(y, pairs) > _NEARLY_EQUAL:
            return ids, True
        if marks < 2 or not are_many:
            continue
        # What a straight line explains, any network would know without having met the entity.
        rest = _unexplained(y, read, min(_LINEAR_COLUMNS, ids.max() // 4)) if is_numeric else y
        likeness = correlation(rest, pairs) if is_numeric else _agreement(target, pairs)
        matters = likeness > _MOSTLY or likeness * rest.var() > _ALIKE * y.var()
        if likeness > _FIXED or (matters and has_fellow.mean() > _PANEL):
            return ids, False
    return np.arange(rows), False


def _unexplained(y: NDArray[Any], columns: list[Column], most: int) -> NDArray[Any]:
    """The residuals of a linear fit to the `most` columns of numbers that go best with y."""
    rest = y - y.mean()
    with np.errstate(all="ignore"):
        values = (np.ma.masked_invalid(column.values) for column in columns if column.kind != CATEGORIES)
        scaled = [np.nan_to_num(np.ma.filled((x - x.mean()) / x.std(), 0.0)) for x in values]
    lines = np.transpose(sorted(scaled, key=lambda x: -abs(x @ rest))[:most])
    return rest - lines @ np.linalg.lstsq(lines, rest)[0]


def _fingerprint(seed: Coded, columns: list[Coded]) -> tuple[Ids, list[Coded]]:
    """The sets of rows that begin with those of equal `seed`, and the columns that are fixed within them."""
    ids, used, pair = seed.codes, [seed], None
    for _ in range(_REFINEMENTS):
        pairs = _pairs(ids)
        others = [column for column in columns if not any(column is each for each in used)]
        agreements = [_agreement(column, pairs) for column in others]
        if fixed := [column for column, each in zip(others, agreements, strict=True) if each > _FIXED]:
            return joined(ids, max(fixed, key=lambda column: len(column.counts)).codes), used + fixed
        if max(agreements, default=0) < _SOME:
            break
        # Entities can share an age. The column that agrees most often tells them apart.
        used.append(others[int(np.argmax(agreements))])
        ids = joined(ids, used[-1].codes)
        if len(used) == 2 and max(agreements) > _MOSTLY:
            pair = ids, [*used]
    return pair or (seed.codes, [seed])


def _pairs(ids: Ids) -> tuple[Ids, Ids]:
    """Each row that has a later one with its id, and the next such row."""
    order = np.argsort(ids, kind="stable")
    is_pair = ids[order[1:]] == ids[order[:-1]]
    return order[:-1][is_pair], order[1:][is_pair]


def _agreement(column: Coded, pairs: tuple[Ids, Ids]) -> float:
    """Cohen's kappa for the two rows of each pair."""
    if not len(pairs[0]) or len(column.counts) < 2:
        return 0.0
    return float(np.mean(column.codes[pairs[0]] == column.codes[pairs[1]]) - column.chance) / (
        1 - column.chance
    )


def correlation(values: NDArray[Any], pairs: tuple[Ids, Ids]) -> float:
    """Between the two rows of each pair."""
    if not len(pairs[0]) or not values.var():
        return 0.0
    return float(1 - np.mean((values[pairs[0]] - values[pairs[1]]) ** 2) / (2 * values.var()))


def effective_rows(ids: Ids, errors: NDArray[Any]) -> float:
    """The number of independent rows that would say as much as these, whose entities err alike."""
    count, likeness = ids.max() + 1, np.clip(correlation(errors, _pairs(ids)), 0, 1)
    return float(len(ids) / (1 + (len(ids) / count - 1) * likeness))


def _only(ids: Ids, chosen: NDArray[np.bool_]) -> Ids:
    """The chosen rows keep their fellows, and the others stand alone."""
    return np.unique(np.where(chosen, ids, len(ids) + np.arange(len(ids))), return_inverse=True)[1]
