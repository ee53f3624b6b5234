"""Finds the rows that could not recur by chance. Their copies are one observation, so they share a fold.

Any other row that recurs, as a purchase or a cell of a table of counts does, is as many independent events.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import pdtrc

from .columns import CATEGORIES, NUMBERS, Column
from .privacy import POOLED_ROWS
from .rows import FREE, MAX_EVENTS, Ids, TableRows, combined_ids, factorize

_EXCESS = 4  # rows are copies if they clearly recur more than this many times as often as chance explains
_RARE = 0.03  # a share of rows, or a probability, that counts as none
_ROUNDING = 1e-4  # copies may differ by this share of a column's interquartile range


def tie_copies(rows: TableRows) -> Ids:
    """Return groups for merged rows: one for the copies of each row that could not recur, and else FREE."""
    target, is_repeated = Column(NUMBERS, rows.y), rows.weights >= 2
    # An id that no two rows share is unused, so rows that differ only in it are equal.
    uses = 1 + is_repeated
    inputs = [c for c in rows.columns if c.kind != CATEGORIES or np.bincount(c.values, uses).max() > 1]
    ids = _equal_but_for_rounding([*inputs, target])
    is_repeated |= np.bincount(ids)[ids] > 1
    if not is_repeated.any():
        return rows.groups
    firsts = np.unique(ids, return_index=True)[1]
    columns = [column._replace(values=column.values[firsts]) for column in inputs]
    counts = np.bincount(ids, np.clip(rows.weights, 1, MAX_EVENTS))
    naming = [column.kind for column in columns if len(np.unique(column.values)) == len(firsts)]
    if CATEGORIES in naming and np.median(counts) < POOLED_ROWS:  # it is the rows' id, and no price list's
        return np.where(is_repeated, ids, FREE)
    # Where the inputs fix the target, as in a price list, an equal target is no further coincidence.
    cells = combined_ids((column.values for column in columns), len(firsts))
    if _is_measured(target) and cells.max() + 1 < (1 - _RARE) * len(firsts):
        columns.append(Column(NUMBERS, rows.y[firsts]))
    expected = _expected_rows(columns, counts)
    # If one column tells all rows apart, nothing shows whether the others follow from it, so it takes more.
    is_rare = expected < (_RARE if naming else 1 / _EXCESS)
    # Among thousands of rare rows, a few do recur by chance.
    copies, by_chance = np.sum(np.floor(counts[is_rare]) - 1), expected[is_rare].sum() * counts.mean()
    are_copies = copies > 0 and pdtrc(copies - 1, _EXCESS * by_chance) < _RARE
    return np.where(is_rare[ids] & is_repeated & are_copies, ids, FREE)


def _is_measured(column: Column) -> bool:
    """Whether a column holds fractions, and so neither codes nor counts."""
    return column.kind == NUMBERS and bool((np.floor(column.values) < column.values).any())


def _expected_rows(columns: list[Column], weights: NDArray[Any]) -> NDArray[Any]:
    """For each distinct row, how many of so many rows would have its values by chance.

    It is the chain rule. A value's chance is its frequency or, if higher, how often rows that agree in the
    finer columns agree in this one too. So a customer's fixed store is no coincidence.
    """
    rows, coded = len(weights), [(factorize(column.values), _is_measured(column)) for column in columns]
    expected, cells, pairs = np.full(rows, float(rows)), np.zeros(rows, np.intp), 0.0
    for codes, is_measured in sorted(coded, key=lambda each: -each[0].max()):
        counts, cells = np.bincount(codes), factorize(cells * rows + codes)
        chances = np.maximum(counts / rows, np.bincount(codes, weights) / weights.sum())
        chances[(counts == 1) & is_measured] = 1 / rows**2  # a measurement that no other row has
        earlier, pairs = pairs, float(np.sum(np.bincount(cells) ** 2) - rows)
        expected *= np.maximum(chances[codes], pairs / earlier if earlier else 0)
    return expected


def _spread(values: NDArray[Any]) -> float:
    """The interquartile range of the distinct values."""
    return 2 * float(np.ptp(np.quantile(np.unique(values[np.isfinite(values)]) / 2, [0.25, 0.75])))


def _equal_but_for_rounding(columns: list[Column]) -> Ids:
    """Give one id to rows that are equal, or differ only as after a trip through float32 or a text file."""
    rows, measured = len(columns[0].values), [column.values for column in columns if _is_measured(column)]
    if len(measured) < 2:  # in a single column, distinct rows can be as close as rounding
        return combined_ids((column.values for column in columns), rows)
    exact = combined_ids((column.values for column in columns if not _is_measured(column)), rows)
    with np.errstate(all="ignore"):  # in the order of a sum of some of their columns, copies are neighbours
        sums = np.nansum([x / (_spread(x) or 1) for x in measured[:8]], axis=0)
    order = np.lexsort((sums, exact))

    def is_near(others: Ids) -> NDArray[np.bool_]:
        """For each row in that order, whether it is a copy of the row at this other position."""
        found = (exact[order] == exact[order[others]]) & (order != order[others])
        for x in (x for x in measured if found.any()):
            own, other = x[order[found]], x[order[others[found]]]
            found[found] = np.isclose(own, other, rtol=0, atol=_ROUNDING * _spread(x), equal_nan=True)
        return found

    positions, ids = np.arange(rows), np.empty(rows, np.intp)
    firsts = np.maximum.accumulate(positions * ~is_near(positions - 1))  # of each run of neighbours
    ids[order] = np.where(is_near(firsts), firsts, positions)
    return factorize(ids)
