"""Detects duplicate rows, and rows that describe one entity, such as the visits of one patient.

Such rows leak: a network that has trained on one knows the others. They must be held out together.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .columns import CATEGORIES, NUMBERS, Column
from .privacy import MIN_ROWS

Ids = NDArray[np.intp]  # a number from 0 for each row
_MANY_VALUES = 16  # a column with more distinct values can tell entities apart
_MIN_ENTITIES = 8
_MIN_COLUMNS = 3  # with fewer columns of few values, equal rows are a lookup table, not duplicates
# Equal rows are duplicates if they are 200 times as frequent as chance predicts, or 4 times if under 10.
_SUSPECT, _FEW_DUPLICATES, _CERTAIN = 4, 10, 200
# Thresholds on Cohen's kappa or a correlation: 0 is chance, and 1 is perfect agreement.
_FIXED, _MOSTLY, _ALIKE, _SOME = 0.9, 0.5, 0.2, 0.1
_VARIED = 0.25  # a column identifies no entity if two random rows agree in it this often
_PANEL = 0.85  # a table is panel data if this share of its rows has a partner in the same entity
_LARGEST_ENTITY = 0.2  # as a share of the rows
_LEVEL_ROWS = 16  # levels with this many rows on average, such as shops, stay a category
_NEARLY_EQUAL = 0.99  # above this correlation, a level's mean reveals each of its targets
_ROUNDING = 1e-4  # duplicates may differ by this share of a column's interquartile range
_SEEDS, _REFINEMENTS, _LINEAR_COLUMNS = 8, 4, 32  # bounds on the search for a quasi-identifier


class Factorized(NamedTuple):
    """A column as integer codes for its distinct values, with the count of each."""

    codes: Ids
    counts: NDArray[np.intp]
    key_strength: int  # 0 for codes, 2 for irregular numbers, else 1. A quasi-identifier needs a total of 2
    is_measured: bool  # it holds fractions, so it is a measurement and not an id
    is_category: bool

    @property
    def chance_agreement(self) -> float:
        """The probability that two random rows have the same value."""
        rows = len(self.codes)
        return float(self.counts @ (self.counts - 1.0)) / (rows * (rows - 1))


def factorize(values: NDArray[Any], kind: str = NUMBERS) -> Factorized:
    distinct, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    is_measured = kind == NUMBERS and bool((np.floor(distinct) < distinct).any())
    is_code = kind == CATEGORIES or (len(distinct) <= _MANY_VALUES and not is_measured)
    key_strength = 0 if is_code else 2 if is_measured and _are_irregular(distinct) else 1
    return Factorized(codes, counts, key_strength, is_measured, kind == CATEGORIES)


def _are_irregular(distinct: NDArray[Any]) -> bool:
    """Whether the numbers lie on no linear or smooth grid, so that rounding cannot explain repeats."""
    steps = np.diff(distinct[np.isfinite(distinct)] / 2)
    if len(steps) < _MANY_VALUES or not steps.all():
        return False
    sizes = np.round(np.log(steps), 3)
    return bool(len(np.unique(sizes)) > min(len(steps), 1000) / 2 and np.median(abs(np.diff(sizes))) > 0.5)


def without_rounding(columns: list[Column], y: NDArray[Any]) -> list[Column]:
    """Make rows equal that differ only by rounding, as after a trip through float32 or a text file."""
    measured = [
        i for i, c in enumerate(columns) if c.kind == NUMBERS and (np.floor(c.values) < c.values).any()
    ]
    if len(measured) < 2:  # in a single column, distinct rows can be as close as rounding
        return columns
    order = np.lexsort((columns[measured[0]].values, y))

    def near(rows: Ids, others: Ids) -> Ids:
        """The indices of the pairs that have one target, and the same measurements up to rounding."""
        indices = np.flatnonzero((y[rows] == y[others]) & (rows != others))
        for values in (columns[index].values for index in measured):
            if not len(indices):
                break
            low, high = np.quantile(values[np.isfinite(values)], [0.25, 0.75])
            a, b = values[rows[indices]], values[others[indices]]
            indices = indices[np.isclose(a, b, 0, _ROUNDING * (high - low), equal_nan=True)]
        return indices

    starts = np.arange(len(y))
    starts[near(order[1:], order[:-1]) + 1] = 0
    firsts = order[np.maximum.accumulate(starts)]  # of each run of near neighbours
    if not len(moved := near(order, firsts)):
        return columns
    source, changed = np.arange(len(y)), set(measured)
    source[order[moved]] = firsts[moved]
    return [c._replace(values=c.values[source]) if i in changed else c for i, c in enumerate(columns)]


def factorize_repeating(columns: list[Column]) -> tuple[list[Factorized], list[Factorized]]:
    """Factorize the columns whose values vary and repeat, and two at most of those without a repeat.

    The second list has one column of measurements and one of ids, where the table has such.
    """
    repeating, unique = [], {}
    for column in columns:
        ordered = np.sort(column.values)  # far quicker than factorizing, which few columns need
        if (ordered[1:] == ordered[:-1]).any() or np.isnan(ordered[-2]):
            repeating.append(factorize(column.values, column.kind))
        elif True not in unique:
            found = factorize(column.values, column.kind)
            unique[found.is_measured] = found
    return [column for column in repeating if len(column.counts) > 1], [*unique.values()]


def combined_ids(*numberings: NDArray[Any]) -> Ids:
    """Ids that two rows share only if they agree in all the given codes, which count from 0."""
    ids = np.zeros(len(numberings[0]), np.intp)
    for codes in numberings:
        ids = np.unique(ids * (int(codes.max()) + 1) + codes, return_inverse=True)[1]
        if ids.max() + 1 == len(ids):
            break
    return ids


def find_duplicates(columns: list[Factorized], target: Factorized, has_measurements: bool) -> Ids:
    """Give one id to rows that agree in these columns and the target more often than chance explains.

    Columns without a repeat are left out, since a duplicate may have an id of its own. `has_measurements`
    says that one of those holds fractions, and then the evidence must be strong.
    """
    rows = len(target.codes)
    if not columns:
        return np.arange(rows)
    cells = combined_ids(*(column.codes for column in columns))
    duplicates = combined_ids(cells, target.codes)
    sizes = np.bincount(duplicates)
    if len(sizes) == rows:
        return np.arange(rows)
    has_many_values, has_enough_columns = len(target.counts) > _MANY_VALUES, len(columns) >= _MIN_COLUMNS
    if has_enough_columns and len(sizes) > _MANY_VALUES and np.gcd.reduce(sizes) > 1 and not has_measurements:
        return duplicates  # the whole table was repeated
    expected = np.full(rows, float(rows))
    for column in [*columns, target] if has_many_values or has_enough_columns else columns:
        expected *= column.counts[column.codes] / rows
    others = sizes[duplicates] - 1
    is_suspect = (others > _SUSPECT * expected) & (others < _FEW_DUPLICATES) & (not has_measurements)
    # If rows with equal inputs have different targets, the inputs repeat without being duplicates.
    agrees = np.bincount(cells)[cells] == sizes[duplicates]
    is_continuous = has_many_values and target.is_measured
    target_identifies = is_continuous or _agreement(target, _pairs(cells)) > _MOSTLY
    # Among targets that seldom repeat, a value held only by many equal rows marks one repeated row.
    has_own_target = (target.counts[target.codes] == sizes[duplicates]) & (2 * len(target.counts) > rows)
    is_repeated = has_own_target & (sizes[duplicates] >= MIN_ROWS)
    return _keep_groups(
        duplicates,
        is_repeated | ((is_suspect | (others > _CERTAIN * expected)) & (agrees | target_identifies)),
    )


def find_entities(
    read: list[Column], columns: list[Factorized], target: Factorized, y: NDArray[Any]
) -> tuple[Ids, bool]:
    """Give one id to the rows of each entity. Also return whether an entity's targets are equal.

    An entity's rows have similar targets and share a quasi-identifier: a set of many-valued columns that
    repeat together, such as age and income. `read` has all columns, and `columns` those with repeats.
    """
    rows, is_numeric = len(y), y.dtype.kind == "f"
    many_valued = [
        column
        for column in columns
        if len(column.counts) >= _MIN_ENTITIES and column.chance_agreement < _VARIED
    ]
    seeds = [column for column in many_valued if 2 * (column.counts == 1).sum() < rows]
    for seed in sorted(seeds, key=lambda column: column.chance_agreement)[:_SEEDS]:
        ids, fixed = _quasi_identifier(seed, many_valued)
        sizes = np.bincount(ids)[ids]
        has_partner = (sizes > 1) & (sizes <= _LARGEST_ENTITY * rows)
        if 2 * has_partner.sum() < rows:
            continue
        ids = _keep_groups(ids, has_partner)
        pairs, are_many = _pairs(ids), ids.max() >= _MANY_VALUES
        key_strength = sum(column.key_strength for column in fixed)
        is_equal = _agreement(target, pairs) > _FIXED
        if is_equal and key_strength + are_many + (is_numeric and len(target.counts) > _MANY_VALUES) >= 2:
            return ids, True
        is_named = any(each.is_category and len(each.counts) > _FIXED * ids.max() for each in fixed)
        if is_named and rows >= _LEVEL_ROWS * (ids.max() + 1):
            continue
        if is_named and are_many and is_numeric and correlation(y, pairs) > _NEARLY_EQUAL:
            return ids, True
        if key_strength < 2 or not are_many:
            continue
        # Remove the linear trend, which a network can learn without having seen the entity.
        residuals = _linear_residuals(y, read, min(_LINEAR_COLUMNS, ids.max() // 4)) if is_numeric else y
        similarity = correlation(residuals, pairs) if is_numeric else _agreement(target, pairs)
        matters = similarity > _MOSTLY or similarity * residuals.var() > _ALIKE * y.var()
        if similarity > _FIXED or (matters and has_partner.mean() > _PANEL):
            return ids, False
    return np.arange(rows), False


def _linear_residuals(y: NDArray[Any], columns: list[Column], max_columns: int) -> NDArray[Any]:
    """The residuals of a least-squares fit to the numeric columns that correlate best with y."""
    residuals = y - y.mean()
    with np.errstate(all="ignore"):
        values = (np.ma.masked_invalid(column.values) for column in columns if column.kind != CATEGORIES)
        scaled = [np.nan_to_num(np.ma.filled((x - x.mean()) / x.std(), 0.0)) for x in values]
    design = np.transpose(sorted(scaled, key=lambda x: -abs(x @ residuals))[:max_columns])
    return residuals - design @ np.linalg.lstsq(design, residuals)[0]


def _quasi_identifier(seed: Factorized, columns: list[Factorized]) -> tuple[Ids, list[Factorized]]:
    """Group the rows by `seed` and refine greedily. Return the ids, and the columns constant in a group."""
    ids, used, pair = seed.codes, [seed], None
    for _ in range(_REFINEMENTS):
        pairs = _pairs(ids)
        others = [column for column in columns if not any(column is each for each in used)]
        agreements = [_agreement(column, pairs) for column in others]
        if fixed := [column for column, each in zip(others, agreements, strict=True) if each > _FIXED]:
            return combined_ids(ids, max(fixed, key=lambda column: len(column.counts)).codes), used + fixed
        if max(agreements, default=0) < _SOME:
            break
        # Entities can share an age. The column that agrees most often tells them apart.
        used.append(others[int(np.argmax(agreements))])
        ids = combined_ids(ids, used[-1].codes)
        if len(used) == 2 and max(agreements) > _MOSTLY:
            pair = ids, [*used]
    return pair or (seed.codes, [seed])


def _pairs(ids: Ids) -> tuple[Ids, Ids]:
    """The indices of each row that has a later row with its id, and of the next such row."""
    order = np.argsort(ids, kind="stable")
    is_pair = ids[order[1:]] == ids[order[:-1]]
    return order[:-1][is_pair], order[1:][is_pair]


def _agreement(column: Factorized, pairs: tuple[Ids, Ids]) -> float:
    """Cohen's kappa for the two rows of each pair."""
    if not len(pairs[0]) or len(column.counts) < 2:
        return 0.0
    observed, chance = np.mean(column.codes[pairs[0]] == column.codes[pairs[1]]), column.chance_agreement
    return float(observed - chance) / (1 - chance)


def correlation(values: NDArray[Any], pairs: tuple[Ids, Ids]) -> float:
    """The intraclass correlation of the values, estimated from these pairs of rows."""
    if not len(pairs[0]) or not values.var():
        return 0.0
    return float(1 - np.mean((values[pairs[0]] - values[pairs[1]]) ** 2) / (2 * values.var()))


def effective_rows(ids: Ids, errors: NDArray[Any]) -> float:
    """The effective sample size of rows whose errors correlate within an entity (Kish 1965)."""
    count, similarity = ids.max() + 1, np.clip(correlation(errors, _pairs(ids)), 0, 1)
    return float(len(ids) / (1 + (len(ids) / count - 1) * similarity))


def _keep_groups(ids: Ids, chosen: NDArray[np.bool_]) -> Ids:
    """Keep the grouping of the chosen rows, and give each other row an id of its own."""
    return np.unique(np.where(chosen, ids, len(ids) + np.arange(len(ids))), return_inverse=True)[1]
