"""Looks for entities that no category names, such as people whose answers are the same in each of their rows.

What it finds changes no prediction. One more network then measures whether new entities would fare worse.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from .columns import CATEGORIES, Column
from .ensemble import NetworkTrainer
from .folds import stratified_folds
from .importances import is_clearly_positive
from .rows import Ids, TableRows, combined_ids, factorize
from .task import LearningTask

_FAR_FEWER = 1.8  # chance must give this many times as many distinct values. Pairs of rows make it 2
_NEARLY_ALL = 0.9  # columns would identify a row if chance made this share of the rows distinct
_MIN_ENTITIES = 8
_MIN_AGREEMENT = 0.01  # as Cohen's kappa, for a column to be added
_MAX_COLUMNS, _SAMPLE_ROWS = 48, 2048  # bounds on the search
_WORSE = 1.2  # new entities fare worse if their loss is this many times that of known ones


def logits_if_worse(entities: Ids, task: LearningTask, trainer: NetworkTrainer) -> NDArray[Any] | None:
    """Train the best network again on folds of whole entities. Return its logits if clearly worse."""
    folds = stratified_folds(entities, np.zeros(len(entities)), task.members, np.random.default_rng(0))
    if not (logits := trainer.train_best_again(task._replace(folds=folds))):
        return None
    known, new = (np.bincount(entities, task.weights * task.losses(each)) for each in logits)
    return logits[1] if new.sum() > _WORSE * known.sum() and is_clearly_positive(new - known) else None


def find_entities(table: TableRows) -> tuple[Ids, list[int]] | None:
    """Find columns that, taken together, have far fewer distinct values than chance would give.

    Returns each row's entity and the indices of those columns, or None.
    """
    columns = table.take(np.unique(table.groups, return_index=True)[1]).columns  # tied copies count once
    rows, coded = len(columns[0].values), [factorize(column.values) for column in columns]
    indices = [index for index, codes in enumerate(coded) if 0 < codes.max() < rows / _FAR_FEWER]
    indices = sorted(indices, key=lambda index: -coded[index].max())[:_MAX_COLUMNS]
    chances = [_chances(columns[index], coded[index]) for index in indices]
    names = [coded[index] for index in indices if columns[index].kind == CATEGORIES]
    best, tried, most, random = None, set(), 1 / 4, np.random.default_rng(0)
    for seed, codes in enumerate(coded[index] for index in indices):
        if seed in tried:
            continue
        # The sample has all rows of some of the seed's values, since a random one would part most entities.
        sample = np.argsort(random.permutation(codes.max() + 1)[codes], kind="stable")[:_SAMPLE_ROWS]
        matrix = np.array([coded[index][sample] for index in indices])
        shortfall, chosen = _grow(matrix, chances, seed, random)
        tried.update(chosen)
        if shortfall > most:
            ids = combined_ids((coded[indices[each]] for each in chosen), rows)
            sizes = np.bincount(ids)
            if rows >= _MIN_ENTITIES * sizes @ sizes / rows and not any(_names(each, ids) for each in names):
                best, most = (ids[table.groups], sorted(indices[each] for each in chosen)), shortfall
    return best


def _chances(column: Column, codes: Ids) -> NDArray[Any]:
    """The chance of each value: its frequency, or less for numbers that leave most of their grid empty."""
    shares, values = np.bincount(codes) / len(codes), column.values
    gaps = np.diff(np.unique(values[np.isfinite(values)]) / 2)
    is_on_grid = column.kind == CATEGORIES or not len(gaps) or not gaps.all()
    return shares if is_on_grid else shares * min(1.0, 2 * gaps.min() / np.median(gaps))


def _grow(codes: Ids, chances: list[Any], seed: int, random: np.random.Generator) -> tuple[float, list[int]]:
    """Starting from one column of `codes`, (columns, rows), keep adding that in which equal rows agree most.

    Returns the largest shortfall of distinct values that it met, as a share of the rows, and its columns.
    """
    rows, chosen, ids = codes.shape[1], [seed], factorize(codes[seed])
    by_chance, best = _pairs(codes) / (rows * (rows - 1)), (0.0, [seed])
    # For rows with their columns shuffled: how many rows are expected to have each one's values.
    expected = np.bincount(ids)[ids] * chances[seed].sum()
    while (distinct := ids.max() + 1) < rows / _FAR_FEWER:
        shuffled = np.sum(-np.expm1(-expected - 1e-12) / (expected + 1e-12))
        # Columns that are merely correlated leave a long tail of values that have one row.
        is_clear = np.mean(np.bincount(ids) == 1) < (2 / 3 if shuffled > _NEARLY_ALL * rows else 1 / 3)
        if is_clear and shuffled > _FAR_FEWER * distinct:
            best = max(best, ((shuffled - distinct) / rows, [*chosen]))
        agreements = _pairs(ids * (codes.max() + 1) + codes) / _pairs(ids[None])
        kappas = (agreements - by_chance) / np.maximum(1 - by_chance, 1e-9)
        kappas[chosen] = 0
        if kappas.max() < _MIN_AGREEMENT:
            break
        chosen.append(added := int(kappas.argmax()))
        ids, shares = factorize(ids * len(chances[added]) + codes[added]), chances[added]
        expected = expected * random.choice(shares, rows, p=shares / shares.sum())
    return best


def _pairs(keys: Ids) -> NDArray[Any]:
    """For each row of `keys`, the number of ordered pairs of equal entries."""
    keys, positions = np.sort(keys, axis=1), np.arange(1, keys.shape[1])
    starts = np.maximum.accumulate(np.where(keys[:, 1:] == keys[:, :-1], 0, positions), axis=1)
    return 2 * (positions - starts).sum(axis=1)


def _names(levels: Ids, ids: Ids) -> bool:
    """Whether a category about names the entities. New ones are then unseen levels, with wide intervals."""
    return bool(combined_ids([levels, ids], len(ids)).max() < 1.5 * levels.max() + 1)
