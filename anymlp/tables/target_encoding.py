"""Target encoding (Micci-Barreca 2001): a category's levels as their effects on the target."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from . import privacy
from .features import FloatArray
from .rows import Ids, intraclass_correlation

_BACKFITTING_ROUNDS = 3
_MIN_PRIOR, _MAX_PRIOR = 0.1, 20.0  # an effect is shrunk as if its level had this many more rows with none
Coded = tuple[Ids, int, int]  # a column's codes, the number of its one-hot levels, and that of all its levels


def cross_fit(
    columns: Sequence[Coded], others: Sequence[Ids], targets: FloatArray, weights: FloatArray, folds: Ids
) -> list[tuple[FloatArray, FloatArray]]:
    """Encode categories by their levels' effects on the `targets`, (rows, count), and by their log frequency.

    The effects are corrected for the `others`, which are codes too. Returns for each column the encoding of
    each level, with a last row of zeros for unknown ones, and that of each row, from the other folds.
    """
    # No row counts for more than an average one, or a level's encoding could be that row's target.
    codes, weights = [each for each, _, _ in columns], np.minimum(privacy.capped_weights(weights), 1.0)
    targets, every = targets - np.average(targets, axis=0, weights=weights), [*others, *codes]
    effects = backfit(every, [_MAX_PRIOR] * len(every), targets, weights)
    targets = targets - sum(effect[own] for effect, own in zip(effects, others, strict=False))
    parts = [effect[own] for effect, own in zip(effects[len(others) :], codes, strict=True)]
    priors, residuals = [], targets - sum(parts)
    for part, (own, _, levels) in zip(parts, columns, strict=True):
        # Empirical Bayes: the prior is the variance within a level over that between levels.
        known = own < levels
        alike = np.mean([intraclass_correlation(x, own[known]) for x in (residuals + part)[known].T])
        priors.append(float(np.clip(1 / (alike + 1e-9) - 1, _MIN_PRIOR, _MAX_PRIOR)))

    def encodings(rows: Any) -> list[FloatArray]:
        found = backfit([own[rows] for own in codes], priors, targets[rows], weights[rows])
        for index, (own, one_hot, levels) in enumerate(columns):
            table = np.zeros((levels + 1, targets.shape[1] + 1))
            table[: len(found[index]), :-1] = privacy.rounded(found[index], 2.0)
            table[:-1, -1] = np.rint(2 * np.log2(np.bincount(own)[:levels])) / 2
            # One-hot levels get no effect, since the two together would reveal the mean of a row's fold.
            table[:one_hot, :-1] = table[-1] = 0
            found[index] = table
        return found

    by_row = np.empty((len(columns), len(targets), targets.shape[1] + 1))
    for is_held_out in (folds == fold for fold in range(folds.max() + 1)):
        for found, own, by_level in zip(by_row, codes, encodings(~is_held_out), strict=True):
            found[is_held_out] = by_level[own[is_held_out]]
    return [*zip(encodings(folds >= 0), by_row, strict=True)]


def backfit(columns: list[Ids], priors: list[float], targets: FloatArray, weights: FloatArray) -> list[Any]:
    """Fit the effects, (levels, targets), of several columns of codes jointly.

    So a film's effect is corrected for the people who rated it.
    """
    residuals, counts = targets.T.copy(), [np.bincount(codes, weights) for codes in columns]
    effects = [np.zeros((len(residuals), len(count))) for count in counts]
    for _ in range(_BACKFITTING_ROUNDS if len(columns) > 1 else 1):
        for codes, count, prior, effect in zip(columns, counts, priors, effects, strict=True):
            for own, residual in zip(effect, residuals, strict=True):
                change = (np.bincount(codes, weights * residual) - prior * own) / (count + prior)
                own += change
                residual -= change[codes]
    return [effect.T for effect in effects]
