"""The rows that a model is fitted to, in a form in which a weight and as many copies are the same."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..estimators.inputs import on_host
from ..toolkit import is_missing
from .columns import Column

Ids = NDArray[np.intp]  # a number from 0 for each row
FREE = -1  # the group of a row whose copies are independent events
MAX_EVENTS = 2**40  # that one weight counts as, so that their sum stays an integer


class TableRows(NamedTuple):
    """A table's columns, targets and sample weights. The rows of a group are held out together."""

    names: list[str] | None
    columns: list[Column]
    y: NDArray[Any]  # floats, or the indices of classes
    weights: NDArray[np.float64]
    groups: Ids

    def take(self, chosen: NDArray[Any]) -> "TableRows":
        columns = [column._replace(values=column.values[chosen]) for column in self.columns]
        return TableRows(self.names, columns, self.y[chosen], self.weights[chosen], self.groups[chosen])


def factorize(values: NDArray[Any]) -> Ids:
    """Number the distinct values from 0, in their order."""
    return np.unique(values, return_inverse=True)[1]


def combined_ids(columns: Iterable[NDArray[Any]], rows: int) -> Ids:
    """Ids that two rows share only if they agree in all the columns."""
    ids = np.zeros(rows, np.intp)
    for values in columns:
        if (ids := factorize(ids * rows + factorize(values))).max() + 1 == rows:
            break
    return ids


def check_groups(groups: Any, rows: int) -> Ids:
    """Check `fit`'s groups, and number them from 0."""
    groups = on_host(groups)
    groups = groups.to_numpy() if hasattr(groups, "to_numpy") else groups
    values: Any = np.ma.asarray(groups, None if hasattr(groups, "shape") else object)
    if values.shape not in ((rows,), (rows, 1)):
        raise ValueError(f"groups must have the shape ({rows},), a label for each row, not {values.shape}")
    numbers: dict[Any, int] = {}
    found = np.empty(rows, np.intp)
    for row, label in enumerate(values.ravel().tolist()):  # a masked entry becomes None
        if is_missing(label):
            raise ValueError(f"groups has {label!r} in row {row}, and each row needs a group")
        found[row] = numbers.setdefault(label, len(numbers))
    return found


def merge_equal(rows: TableRows, roles: list[NDArray[Any]]) -> tuple[TableRows, Ids, Ids]:
    """Make equal rows one row with their total weight, and sort the rows by value.

    Rows stay apart if they differ in their group, or in their `roles` in the user's `cv`. Also
    returns the index of each merged row's first copy, and each given row's index among the merged ones.
    """
    # A group of a single event ties nothing together.
    labels = factorize(rows.groups)
    is_alone = np.bincount(labels, np.maximum(rows.weights, 1))[labels] < 2
    rows = rows._replace(groups=np.where(is_alone, FREE, rows.groups))
    ids = combined_ids([*(each.values for each in rows.columns), rows.y, rows.groups, *roles], len(rows.y))
    firsts = np.unique(ids, return_index=True)[1]
    return rows.take(firsts)._replace(weights=np.bincount(ids, rows.weights).astype(float)), firsts, ids


def intraclass_correlation(values: NDArray[Any], ids: NDArray[Any]) -> float:
    """The correlation, from 0 to 1, between the values of two rows that share an id."""
    order = np.argsort(ids, kind="stable")
    steps = np.diff(values[order])[np.diff(ids[order]) == 0]
    return max(0.0, 1 - np.mean(steps**2) / (2 * values.var())) if len(steps) and values.var() else 0.0


def effective_rows(groups: Ids, errors: NDArray[Any]) -> float:
    """The effective sample size of rows whose errors correlate within a group (Kish 1965)."""
    size = len(groups) / len(np.unique(groups))
    return len(groups) / (1 + (size - 1) * intraclass_correlation(errors, groups))
