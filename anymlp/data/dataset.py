"""Examples as training reads them: scaled, on the network's backend, a block at a time."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .. import trees
from ..backends import Array, Backend
from ..formulas.architecture import Architecture
from ..formulas.losses import Likelihood, Loss
from ..formulas.objective import Batch
from ..formulas.scaling import Scale, Scaling, to_scaled
from .examples import Examples
from .randomness import Shuffler
from .source import Source
from .statistics import learn_scale

Rows = NDArray[np.int32]


class Block(NamedTuple):
    """Tables on the backend, and the numbers of their rows in the order to visit them."""

    tables: Batch
    order: Array


@dataclass(eq=False)
class Dataset:
    """Some or all rows of the tables."""

    backend: Backend
    tables: Batch  # over `rows`, the weights have the mean 1
    rows: Rows
    mean_weight: float  # as the user gave them

    @functools.cached_property
    def placed_rows(self) -> Array:
        return self.backend.put(self.rows)

    def blocks(self, shuffler: Shuffler | None = None, epoch: int = 0) -> Iterator[Block]:
        """One pass over the rows: in order, or in the order of this epoch."""
        if shuffler is None:
            yield Block(self.tables, self.placed_rows)
        elif len(self.rows) == self.tables.x.shape[0]:
            yield Block(self.tables, shuffler.order(len(self.rows), epoch))
        else:
            yield Block(
                self.tables, self.backend.xp.take(self.placed_rows, shuffler.order(len(self.rows), epoch))
            )


def learn_scaling(examples: Examples, architecture: Architecture, rows: Rows | None) -> Scaling:
    weights = examples.weights
    if rows is not None:
        weights = np.zeros(examples.x.rows)
        weights[rows] = 1 if examples.weights is None else examples.weights[rows]
    scales_targets = architecture.output.kind == "identity"
    return Scaling(
        learn_scale(examples.x, weights, limit_outliers=True),
        learn_scale(examples.y, weights, limit_outliers=False) if scales_targets else None,
    )


def scale_at(site: Backend, scale: Scale | None) -> Scale | None:
    return trees.map_leaves(lambda row: site.put(row, site.widest_float), scale)


def refuse_inputs(source: Source, scale: Scale | None, dtype: str) -> None:
    """Name the entry that is not finite, as it stands or once it is scaled."""
    source.require_finite(dtype)
    source.refuse(
        lambda values: ~np.isfinite(to_scaled(np, values, scale, dtype)),
        f"that is so far from the data of the first fit that it overflows {dtype} when scaled",
    )


def prepare(
    examples: Examples, scaling: Scaling, architecture: Architecture, loss: Loss, backend: Backend
) -> tuple[Array, Array]:
    """The inputs and the targets on the backend. Data that needs no change is used where it lies."""
    dtype = architecture.dtype
    x = _convert(examples.x, scaling.inputs, dtype, backend)
    y = _convert(examples.y, scaling.targets, "int32" if examples.labelled else dtype, backend)
    if isinstance(loss, Likelihood) and loss.output == "softmax" and not examples.labelled:
        y = y / backend.xp.sum(y, axis=1, keepdims=True)  # δ = softmax(z) - y needs sums of exactly 1
    return x, y


def _convert(source: Source, scale: Scale | None, dtype: str, backend: Backend) -> Array:
    site = source.site
    if scale is None and source.array.dtype == site.dtype(dtype):
        return backend.put(source.array)
    local_scale = scale_at(site, scale)
    blocks = (to_scaled(site.xp, block, local_scale, site.dtype(dtype)) for _, block in source.blocks())
    converted = site.join(blocks, source.rows)
    if scale is not None and not np.isfinite(source._replace(array=converted).extremes()).all():
        refuse_inputs(source, scale, dtype)
    return backend.put(converted)


def select(
    prepared: tuple[Array, Array], weights: Any, rows: Rows | None, dtype: str, backend: Backend
) -> Dataset:
    """The dataset of these rows, or of all."""
    x, y = prepared
    rows = np.arange(x.shape[0], dtype=np.int32) if rows is None else rows
    if weights is None:
        return Dataset(backend, Batch(x, y, None), rows, 1.0)
    largest = weights[rows].max()
    mean_weight = float(np.mean(weights[rows] / largest) * largest)
    return Dataset(
        backend, Batch(x, y, backend.put(weights[:, None] / mean_weight, dtype)), rows, mean_weight
    )


def split_rows(examples: Examples, share: float, random: np.random.Generator) -> tuple[Rows, Rows]:
    """Rows to train on, and a share of the rows that count, to validate on."""
    count = examples.x.rows
    candidates = random.permutation(count)
    if examples.weights is not None:
        candidates = candidates[examples.weights[candidates] > 0]
    held_out = max(1, round(share * len(candidates)))
    if held_out >= len(candidates):
        raise ValueError(f"validation={share} leaves none of the {len(candidates)} rows to train on")
    validating = np.zeros(count, bool)
    validating[candidates[:held_out]] = True
    return np.flatnonzero(~validating).astype(np.int32), np.flatnonzero(validating).astype(np.int32)
