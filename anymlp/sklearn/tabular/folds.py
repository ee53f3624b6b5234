"""Deals a table's rows into folds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..inputs import Random
from .columns import CATEGORIES, Column

_FINE_LEVELS = 16  # a column of numbers with more distinct values is unlikely to repeat whole rows by chance
_LARGEST_GROUP = 0.05  # of the rows


def deal(columns: list[Column], y: NDArray[Any], count: int, random: Random) -> tuple[NDArray[np.intp], int]:
    """Each row's fold, and the number of rows without their copies.

    Each fold gets its share of each class, or of each range of `y`. Copies of a row, which joins and
    oversampling make, stay together: a member must not be judged on what it has trained on.
    """
    _, firsts, groups = np.unique(_originals(columns, y), return_index=True, return_inverse=True)
    order, folds = random.permutation(len(firsts)), np.empty(len(firsts), np.intp)
    folds[order[np.argsort(y[firsts][order], kind="stable")]] = np.arange(len(firsts)) % count
    return folds[groups], len(firsts)


def _originals(columns: list[Column], y: NDArray[Any]) -> NDArray[Any]:
    """A number for each row, which only its copies share."""
    rows = np.arange(len(y))
    groups, is_fine = np.zeros(len(y), np.intp), False
    for column in columns:
        distinct, codes = np.unique(column.values, return_inverse=True)
        is_fine |= column.kind != CATEGORIES and len(distinct) > _FINE_LEVELS
        _, firsts, groups = np.unique(groups * len(distinct) + codes, return_index=True, return_inverse=True)
        if len(firsts) == len(y):
            return rows
    agrees = np.bincount(groups, y != y[firsts][groups]) == 0
    are_copies = is_fine & agrees & (np.bincount(groups) <= _LARGEST_GROUP * len(y) + 2)
    return np.where(are_copies[groups], firsts[groups], rows)
