"""Assigns a table's rows to folds, or takes the folds from a scikit-learn splitter."""

import numbers
from collections import deque
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import check_cv

from ..estimators.inputs import Random
from ..toolkit import arguments
from .entities import Ids
from .recipe import default_members
from .rows import TableRows

_MAX_SPLITS, _MAX_FOLDS, _MAX_HOLDOUTS = 1000, 16, 5


class Splits(NamedTuple):
    """The parsed `cv`: a number of folds, each row's fold, or `holdouts` if the splits are no partition."""

    members: int | None
    folds: Ids | None = None
    holdouts: NDArray[np.int8] | None = None  # (splits, rows): TRAIN, TEST or 0

    @property
    def roles(self) -> Ids | None:
        """A code for each row, equal for rows that every split treats alike."""
        return self.folds if self.holdouts is None else 3 ** np.arange(len(self.holdouts)) @ self.holdouts

    def take(self, chosen: NDArray[np.intp]) -> "Splits":
        return Splits(
            self.members,
            None if self.folds is None else np.unique(self.folds[chosen], return_inverse=True)[1],
            None if self.holdouts is None else self.holdouts[:, chosen],
        )


TRAIN, TEST = 1, 2


def check_splits(cv: Any, members: int | None, X: Any, y: NDArray[Any], groups: Ids | None) -> Splits:
    """Parse `cv`. Splits that test each row once and train on the rest become folds; others, holdouts."""
    if cv is None or isinstance(cv, numbers.Number):
        return Splits(members if cv is None else arguments.integer("cv", cv, at_least=2))
    folds, tested, is_partition = np.zeros(len(y), np.intp), np.zeros(len(y), np.intp), True
    holdouts: deque[NDArray[np.int8]] = deque(maxlen=_MAX_HOLDOUTS)
    count = 0
    for count, (train, test) in enumerate(check_cv(cv).split(X, y, groups), 1):
        if count > _MAX_SPLITS:
            raise ValueError(f"cv makes more than {_MAX_SPLITS:,} splits: use one that makes fewer")
        roles = np.zeros(len(y), np.int8)
        try:
            roles[train] += TRAIN
            roles[test] += TEST
        except IndexError as error:
            raise ValueError(f"split {count} of cv does not fit the {len(y)} rows of X: {error}") from None
        if (roles > TEST).any() or TRAIN not in roles or TEST not in roles:
            raise ValueError(f"split {count} of cv needs rows to train on, and other rows to test")
        folds[test], is_partition = count - 1, is_partition and bool(roles.all())
        tested += roles == TEST
        holdouts.append(roles)
    if not count:
        raise ValueError("cv makes no splits. A generator of splits serves only one fit: pass a list")
    if is_partition and (tested == 1).all():
        return Splits(members, folds if count <= _MAX_FOLDS else folds % (members or default_members(len(y))))
    return Splits(members, holdouts=np.array(holdouts))


def assign_folds(rows: TableRows, count: int | None, random: Random) -> Ids:
    """Each row's fold, by stratified group k-fold: an entity stays in one, and y is spread evenly."""
    _, firsts, entities = np.unique(rows.row_ids.entities, return_index=True, return_inverse=True)
    order, folds = random.permutation(len(firsts)), np.empty(len(firsts), np.intp)
    folds[order[np.argsort(rows.y[firsts][order], kind="stable")]] = np.arange(len(firsts)) % (
        count or default_members(len(rows.y))
    )
    return folds[entities]
