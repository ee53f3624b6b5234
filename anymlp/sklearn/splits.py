"""The validation split of early stopping."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..estimators.inputs import Random


def stratified_holdout(share: float, strata: NDArray[Any], weights: Any, random: Random) -> NDArray[np.bool_]:
    """A mask of validation rows: about `share` of each stratum, among rows of positive weight.

    Unlike scikit-learn's split, it accepts a stratum of one row, and leaves each a row to train on.
    """
    rows = random.permutation(len(strata))
    rows = rows if weights is None else rows[weights[rows] > 0]
    rows = rows[np.argsort(strata[rows], kind="stable")]
    _, starts, sizes = np.unique(strata[rows], return_index=True, return_counts=True)
    rank, size = np.arange(len(rows)) - np.repeat(starts, sizes), np.repeat(sizes, sizes)
    can_go = rank < size - 1
    chosen = rows[can_go][np.argsort(((rank + 0.5) / size)[can_go], kind="stable")]
    mask = np.zeros(len(strata), bool)
    mask[chosen[: math.ceil(share * len(rows))]] = True
    if mask.sum() < 2:
        raise ValueError(
            f"The validation set is too small: it has {mask.sum()} of n_samples={len(strata)} rows "
            "and needs 2. Raise validation_fraction, or turn early_stopping off."
        )
    return mask
