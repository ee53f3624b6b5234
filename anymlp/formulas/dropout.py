"""Dropout from a counter hash: a mask depends only on the step's key, the row and the unit."""

from collections.abc import Sequence
from typing import NamedTuple

from array_api_compat import device

from ..backends import Array, Namespace
from .architecture import Architecture


class DropoutScalars(NamedTuple):
    """The numbers of one step. Each tuple has an entry for each `Dropout` layer, None if it drops nothing."""

    key: Array  # int32
    thresholds: tuple[int | None, ...]  # a unit is kept if its hash is at least this
    factors: tuple[float | None, ...]  # on the kept units, so that the mean stays the same


def dropout_scalars(key: Array, rates: Sequence[float]) -> DropoutScalars:
    return DropoutScalars(
        key,
        tuple(int(rate * 2**32) - 2**31 if rate else None for rate in rates),
        tuple(1 / (1 - rate) if rate else None for rate in rates),
    )


def scramble(h: Array) -> Array:
    """MurmurHash3's finaliser, on int32 because PyTorch cannot compute with uint32.

    The bit masks make the shifts logical, and the products wrap around.
    """
    h = (h ^ ((h >> 16) & 0xFFFF)) * (0x85EBCA6B - 2**32)
    h = (h ^ ((h >> 13) & 0x7FFFF)) * (0xC2B2AE35 - 2**32)
    return h ^ ((h >> 16) & 0xFFFF)


def dropout_masks(
    xp: Namespace, dropout: DropoutScalars, ids: Array, architecture: Architecture
) -> dict[str, Array]:
    """Return the factors of each `Dropout` layer that drops any units, for rows with this column of ids."""
    row_keys, masks = scramble(ids + dropout.key), {}
    first_unit, dtype = 0, getattr(xp, architecture.dtype)
    for placed, threshold, factor in zip(
        architecture.dropouts, dropout.thresholds, dropout.factors, strict=True
    ):
        count = placed.outputs * (architecture.members or 1)
        if threshold is not None:
            units = xp.arange(first_unit, first_unit + count, dtype=xp.int32, device=device(ids))
            units = xp.reshape(units, (*architecture.leading_shape, 1, placed.outputs))
            masks[placed.names["mask"]] = xp.astype(scramble(row_keys + units) >= threshold, dtype) * factor
        first_unit += count
    return masks
