"""The rows that a model is fitted to: their columns, targets and weights, and which belong together."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..estimators.inputs import on_host
from ..toolkit import is_missing
from .columns import Column
from .entities import (
    Ids,
    combined_ids,
    factorize,
    factorize_repeating,
    find_duplicates,
    find_entities,
    without_rounding,
)
from .privacy import RowIds


class TableRows(NamedTuple):
    """A table's columns, targets and sample weights, with the ids of its duplicates and entities."""

    names: list[str] | None
    columns: list[Column]
    y: NDArray[Any]  # floats, or the indices of classes
    weights: NDArray[np.float64] | None
    row_ids: RowIds

    def take(self, chosen: NDArray[Any]) -> "TableRows":
        return TableRows(
            self.names,
            [column._replace(values=column.values[chosen]) for column in self.columns],
            self.y[chosen],
            None if self.weights is None else self.weights[chosen],
            RowIds(*(np.unique(ids[chosen], return_inverse=True)[1] for ids in self.row_ids)),
        )


def check_groups(groups: Any, rows: int) -> Ids | None:
    """Check `fit`'s groups, and number them from 0."""
    if groups is None:
        return None
    groups = on_host(groups)
    values: Any = np.ma.asarray(
        groups.to_numpy() if hasattr(groups, "to_numpy") else groups,
        None if hasattr(groups, "shape") else object,
    )
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(
            f"groups must have the shape ({rows},), with a label for each row, not {values.shape}"
        )
    numbers: dict[Any, int] = {}
    found = np.empty(rows, np.intp)
    for row, label in enumerate(values.ravel().tolist()):  # a masked entry becomes None
        if is_missing(label):
            raise ValueError(f"groups has {label!r} in row {row}, and each row needs a group")
        found[row] = numbers.setdefault(label, len(numbers))
    return found


def deduplicate(rows: TableRows, groups: Ids | None, splits: Ids | None) -> tuple[TableRows, Ids, Ids]:
    """Merge duplicates and find entities.

    Returns the rows to fit, their indices among the given rows, and each given row's index among them, or -1.

    Rows of zero weight are dropped, and exact duplicates become one row with their total weight. Rows stay
    apart if they differ in `groups`, or in `splits`, the code of their roles in the user's `cv`.
    """
    indices, row_indices = np.arange(len(rows.y)), np.full(len(rows.y), -1)
    if rows.weights is not None and not rows.weights.all():
        indices = np.flatnonzero(rows.weights)
        rows = rows.take(indices)
    if len(indices) < 2:
        return rows, indices, row_indices
    keys = [ids[indices] for ids in (groups, splits) if ids is not None]
    rows = rows._replace(columns=without_rounding(rows.columns, rows.y))
    repeating, unique = factorize_repeating(rows.columns)
    target = factorize(rows.y)
    duplicates = find_duplicates(repeating, target, any(column.is_measured for column in unique))
    rows = rows._replace(row_ids=RowIds(duplicates, duplicates))

    _, firsts, merged = np.unique(
        combined_ids(duplicates, *keys, *(c.codes for c in unique)), return_index=True, return_inverse=True
    )
    weights = np.bincount(merged, rows.weights).astype(float)
    if is_even := bool((weights == weights[0]).all()):
        order = np.argsort(firsts)
    else:  # sort the rows by value, so that a weight of 3 and three copies give the same model
        order = np.lexsort(
            [*(key[firsts] for key in keys), rows.y[firsts], *(c.values[firsts] for c in rows.columns)]
        )
    row_indices[indices] = np.argsort(order)[merged]
    if len(firsts) < len(indices) or not is_even:
        rows, indices = rows.take(firsts[order]), indices[firsts[order]]
        repeating, target = factorize_repeating(rows.columns)[0], factorize(rows.y)
    duplicates = _by_first_row(rows.row_ids.duplicates)

    if groups is not None:
        entities = groups[indices]
    else:
        entities, are_equal = find_entities(rows.columns, repeating, target, rows.y)
        # A user's splits override detected entities, except those whose rows all have the same target.
        entities = _joined(entities, duplicates) if splits is None or are_equal else duplicates
    relative = None if is_even else weights[order] / weights.mean()
    return (
        rows._replace(weights=relative, row_ids=RowIds(duplicates, _by_first_row(entities))),
        indices,
        row_indices,
    )


def _by_first_row(ids: Ids) -> Ids:
    """Renumber the ids in the order of their first rows."""
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def _joined(entities: Ids, duplicates: Ids) -> Ids:
    """Move each duplicate into the entity of its first occurrence."""
    return entities[np.unique(duplicates, return_index=True)[1]][duplicates]
