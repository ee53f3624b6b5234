"""The rows that a model is fitted to: their columns, targets and weights, and which belong together."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...data.inputs import is_missing
from ..inputs import on_host
from .columns import Column
from .entities import Ids, coded, find_copies, find_entities, joined, with_repeats, without_rounding
from .privacy import Owners


class Rows(NamedTuple):
    names: list[str] | None
    columns: list[Column]
    y: NDArray[Any]  # floats, or the numbers of classes
    weights: NDArray[np.float64] | None
    owners: Owners

    def take(self, chosen: NDArray[Any]) -> "Rows":
        return Rows(
            self.names,
            [column._replace(values=column.values[chosen]) for column in self.columns],
            self.y[chosen],
            None if self.weights is None else self.weights[chosen],
            Owners(*(np.unique(ids[chosen], return_inverse=True)[1] for ids in self.owners)),
        )


def check_groups(groups: Any, rows: int) -> Ids | None:
    """A number from 0 for each row's group."""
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


def gather(rows: Rows, groups: Ids | None, splits: Ids | None) -> tuple[Rows, NDArray[np.intp]]:
    """The rows to fit, with their owners found, and their places among the given ones.

    Rows of no weight go, and exact copies become one row with their weight. Rows that differ in `groups`, or
    in `splits`, a number for their part in the user's cross-validation, stay apart.
    """
    places = np.arange(len(rows.y))
    if rows.weights is not None and not rows.weights.all():
        places = np.flatnonzero(rows.weights)
        rows = rows.take(places)
    if len(places) < 2:
        return rows, places
    keys = [ids[places] for ids in (groups, splits) if ids is not None]
    rows = rows._replace(columns=without_rounding(rows.columns, rows.y))
    repeating, unique = with_repeats(rows.columns)
    target = coded(rows.y)
    copies = find_copies(repeating, target, any(column.is_measured for column in unique))
    rows = rows._replace(owners=Owners(copies, copies))

    _, firsts, merged = np.unique(
        joined(copies, *keys, *(c.codes for c in unique)), return_index=True, return_inverse=True
    )
    weights = np.bincount(merged, rows.weights).astype(float)
    if is_even := bool((weights == weights[0]).all()):
        order = np.argsort(firsts)
    else:  # in an order of their own, so that a weight of 3 and three copies give the same model
        order = np.lexsort(
            [*(key[firsts] for key in keys), rows.y[firsts], *(c.values[firsts] for c in rows.columns)]
        )
    if len(firsts) < len(places) or not is_even:
        rows, places = rows.take(firsts[order]), places[firsts[order]]
        repeating, target = with_repeats(rows.columns)[0], coded(rows.y)
    copies = _by_first_row(rows.owners.copies)

    if groups is not None:
        entities = groups[places]
    else:
        entities, are_equal = find_entities(rows.columns, repeating, target, rows.y)
        # A user's splits say which rows are apart, but one target many times is still one entity's.
        entities = _linked(entities, copies) if splits is None or are_equal else copies
    relative = None if is_even else weights[order] / weights.mean()
    return rows._replace(weights=relative, owners=Owners(copies, _by_first_row(entities))), places


def _by_first_row(ids: Ids) -> Ids:
    _, firsts, numbers = np.unique(ids, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(firsts))[numbers]


def _linked(entities: Ids, copies: Ids) -> Ids:
    """Each copy joins the entity of its first."""
    return entities[np.unique(copies, return_index=True)[1]][copies]
