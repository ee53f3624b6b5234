"""Dropout from a counter hash: a mask depends only on the step's key, the row and the unit."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from array_api_compat import device

from ..backends import Array, Namespace
from .architecture import Architecture


class Dropout(NamedTuple):
    """One step's numbers. Each tuple has an entry for every hidden layer, None where nothing is dropped."""

    key: Any
    thresholds: tuple[Any, ...]  # a unit is kept if its hash is at least this
    factors: tuple[Any, ...]  # on the kept units, so that the mean stays the same


def dropout_numbers(key: Any, rates: Sequence[float]) -> Dropout:
    return Dropout(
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


def dropout_masks(xp: Namespace, dropout: Dropout, rows: Array, architecture: Architecture) -> list[Array]:
    """For each hidden layer, the factor on each activation of the rows with this column of numbers."""
    row_keys = scramble(rows + dropout.key)
    masks: list[Array] = []
    first_unit, dtype = 0, getattr(xp, architecture.dtype)
    for width, threshold, factor in zip(
        architecture.sizes[1:-1], dropout.thresholds, dropout.factors, strict=True
    ):
        count = width * (architecture.members or 1)
        if threshold is None:
            masks.append(None)
        else:
            units = xp.arange(first_unit, first_unit + count, dtype=xp.int32, device=device(rows))
            units = xp.reshape(units, (*architecture.leading_shape, 1, width))
            masks.append(xp.astype(scramble(row_keys + units) >= threshold, dtype) * factor)
        first_unit += count
    return masks
