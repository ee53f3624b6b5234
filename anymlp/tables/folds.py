"""Assigns a table's rows to folds, or takes the folds from a scikit-learn splitter."""

import numbers
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn.model_selection import check_cv

from .copies import tie_copies
from .recipe import default_members
from .rows import FREE, MAX_EVENTS, Ids, TableRows, factorize, merge_equal

TRAIN, TEST = 1, 2
_MAX_SPLITS, _MAX_FOLDS, _MAX_HOLDOUTS = 1000, 16, 5
_MAX_COPIES = 8000  # counts are written out as rows up to this total, or twice the distinct rows if more


class Splits(NamedTuple):
    """The parsed `cv`: a number of folds, each row's fold, or `holdouts` if the splits are no partition."""

    members: int | None
    folds: Ids | None = None
    holdouts: Sequence[NDArray[np.int8]] = ()  # each row's role in each split: TRAIN, TEST or 0


class Folds(NamedTuple):
    """The rows to train on, and how they are held out."""

    rows: TableRows
    ids: Ids  # each row's fold
    holdouts: list[NDArray[np.int8]]  # as in `Splits`, but with the last one first
    indices: Ids  # each given row's index among `rows`, or -1 if its weight is 0
    description: str


def check_splits(cv: Any, members: int | None, X: Any, y: NDArray[Any], groups: Ids | None) -> Splits:
    """Parse `cv`. Splits that test each row once and train on the rest become folds; others, holdouts."""
    if isinstance(cv, str):
        raise ValueError("cv was not saved, since it may list rows. Give it again, by set_params(cv=...)")
    if cv is None or isinstance(cv, numbers.Integral):
        return Splits(members if cv is None else int(cv))
    folds, tested, is_partition = np.zeros(len(y), np.intp), np.zeros(len(y), np.intp), True
    holdouts: deque[NDArray[np.int8]] = deque(maxlen=_MAX_HOLDOUTS)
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
    if not holdouts:
        raise ValueError("cv makes no splits. A generator of splits serves only one fit: pass a list")
    if is_partition and (tested == 1).all():
        return Splits(members, folds if count <= _MAX_FOLDS else folds % (members or default_members(len(y))))
    return Splits(members, holdouts=holdouts)


def stratified_folds(groups: Ids, y: NDArray[Any], count: int, random: np.random.Generator) -> Ids:
    """Each row's fold, by stratified group k-fold: a group stays in one, and y is spread evenly."""
    _, firsts, groups = np.unique(groups, return_index=True, return_inverse=True)
    order, folds = random.permutation(len(firsts)), np.empty(len(firsts), np.intp)
    folds[order[np.argsort(y[firsts][order], kind="stable")]] = np.arange(len(firsts)) % count
    return folds[groups]


def make_folds(given: TableRows, splits: Splits, is_grouped: bool, random: np.random.Generator) -> Folds:
    """Deal the rows into folds, alike whatever their order, and whether they have weights or copies."""
    kept, indices = np.flatnonzero(given.weights), np.full(len(given.y), -1)
    roles = [each[kept] for each in (splits.holdouts if splits.folds is None else [splits.folds])]
    rows, firsts, merged = merge_equal(given.take(kept), roles)
    rows = rows if is_grouped else rows._replace(groups=tie_copies(rows))
    fixed = None if splits.folds is None else factorize(roles[0][firsts])
    dealt, folds, sources = _deal(rows, fixed, splits.members, random)
    if not folds.any():
        raise ValueError("the rows that have weight are all one row, group or fold, so none can be held out")
    holdouts = [each[kept[firsts[sources]]] for each in splits.holdouts][::-1]
    holdouts = [each for each in holdouts if TEST in each and len(np.unique(folds[each == TRAIN])) > 1]
    if splits.holdouts and not holdouts:
        raise ValueError("no split of cv has two rows or groups to train on and a row to test")
    indices[kept], description = _pair_copies(merged, sources), f"{folds.max() + 1}, "
    description += "at random" if fixed is None else "from cv"
    if fixed is None and (tied := len(np.unique(rows.groups[rows.groups != FREE]))):
        description += f", keeping together {tied:,} {'groups' if is_grouped else 'rows and their copies'}"
    description += f". The scores are those of the last {len(holdouts)} splits of cv" * bool(holdouts)
    return Folds(dealt, folds, holdouts, indices, description)


def _deal(
    rows: TableRows, fixed: Ids | None, count: int | None, random: np.random.Generator
) -> tuple[TableRows, Ids, Ids]:
    """Deal merged rows into `count` folds, or the `fixed` ones. Each copy of a free row is dealt on its own.

    Returns the rows to train on, in which each free one is a group, their folds, and their indices in `rows`.
    """
    events = np.where(rows.groups == FREE, np.clip(rows.weights, 1, MAX_EVENTS), 1).astype(np.int64)
    size = min(int(events.sum()), max(2 * len(events), _MAX_COPIES))
    count = (count or default_members(size)) if fixed is None else int(fixed.max()) + 1
    own = stratified_folds(_numbered(rows.groups), rows.y, count, random) if fixed is None else fixed
    copies = np.eye(count, dtype=np.int64)[own]  # (rows, folds)
    copies += random.multinomial(events - 1, np.full(count, 1 / count) if fixed is None else copies)
    # Rows of about equal weight train best, so a large count becomes several rows in each fold.
    sources, folds = np.nonzero(copies)
    parts = np.ceil(copies[sources, folds] * (size / events.sum())).astype(np.intp)
    weights = rows.weights[sources] / events[sources] * copies[sources, folds] / parts
    order = random.permutation(np.repeat(np.arange(len(parts)), parts))
    dealt, weights = rows.take(sources[order]), weights[order] / weights.max()
    dealt = dealt._replace(weights=weights / weights.mean(), groups=_numbered(dealt.groups))
    return dealt, factorize(folds[order]), sources[order]


def _numbered(groups: Ids) -> Ids:
    """Number the groups from 0, with each free row as a group of its own."""
    return factorize(np.where(groups == FREE, -1 - np.arange(len(groups)), groups))


def _pair_copies(ids: Ids, others: Ids) -> Ids:
    """For the kth entry of `ids` with some value, the index of the kth such entry of `others`, cyclically."""
    order, counts, ranks = np.argsort(ids, kind="stable"), np.bincount(others), np.empty(len(ids), np.intp)
    ranks[order] = np.arange(len(ids)) - np.searchsorted(ids[order], ids[order])
    return np.argsort(others, kind="stable")[(np.cumsum(counts) - counts)[ids] + ranks % counts[ids]]
