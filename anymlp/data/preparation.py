"""From checked examples to datasets: scaled once and kept on the backend, or else streamed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.losses import BuiltInLoss, Likelihood, Loss
from ..formulas.objective import Batch
from ..formulas.outputs import exp_limit
from ..formulas.scaling import Scale, Scaling, exact_dtype, on_logits, to_scaled
from .checks import Examples, fits_in_memory
from .dataset import Dataset, Resident, Rows, Tables, Whole
from .holders import Sparse, is_on_disk
from .inputs import InputArray
from .streaming import Streamed

_MAX_ELEMENTS_TO_LOAD = 2**24  # of a file


def scale_at(site: Backend, scale: Scale | None) -> Scale | None:
    return trees.map_leaves(lambda row: site.put(row, site.widest_float), scale)


def require_scalable(source: InputArray, scale: Scale | None, dtype: str) -> None:
    """Name an entry that is not finite, as it stands or once it is scaled."""
    extremes = np.array(source.require_finite(dtype))[:, None]
    with np.errstate(all="ignore"):
        if scale is not None and not np.isfinite(to_scaled(np, extremes, scale, dtype)).all():
            source.find(
                lambda values: ~np.isfinite(to_scaled(np, values, scale, dtype)),
                f"that is so far from the data that set the scaling that it overflows {dtype} when scaled",
            )


def _require_reachable(y: InputArray, scale: Scale | None, dtype: str) -> None:
    reach = math.exp(exp_limit(np, dtype)) * (scale.deviation if scale else np.ones(1))
    if y.extremes[1] > reach.min():
        y.find(lambda values: values > reach, f"in {dtype}, this exp output trains up to {reach.min():.1g}")


class Preparation:
    """Makes datasets of some examples. They share what they can."""

    def __init__(
        self, examples: Examples, scaling: Scaling, architecture: Architecture, loss: Loss, backend: Backend
    ) -> None:
        self._examples, self._backend, self._dtype = examples, backend, architecture.dtype
        self._loss_units, self._target_dtype = None, "int32" if examples.labelled else self._dtype
        if scaling.targets and not isinstance(loss, BuiltInLoss):  # a user's loss gets the user's units
            if backend.has_float64:
                self._target_dtype = exact_dtype(self._dtype, scaling.targets)
            units = on_logits(scaling, architecture.output.kind).targets
            self._loss_units = trees.map_leaves(lambda row: backend.put(row, self._target_dtype), units)
            scaling = scaling._replace(targets=None)
        self._scaling = scaling
        # δ = softmax(z) - y needs rows that sum to exactly 1.
        self._normalises = isinstance(loss, Likelihood) and loss.output == "softmax" and not examples.labelled
        for source, scale in zip((examples.x, examples.y), scaling, strict=True):
            require_scalable(source, scale, self._dtype)
        if architecture.output.kind == "exp":
            _require_reachable(examples.y, scaling.targets, self._dtype)

    def dataset(
        self, team: Communicator, rows: Rows | None = None, weights: InputArray | None = None
    ) -> Dataset:
        """These rows, or all, with the examples' own weights unless others are given."""
        weights = weights or self._examples.weights
        count = self._examples.x.rows if rows is None else len(rows)
        counts = tuple(team.all_gather("rows", count))
        mean_weight = 1.0 if weights is None else _total_weight(weights, rows, team) / sum(counts)
        whole = Whole(team, counts, mean_weight)

        def relative(values: Array) -> Array:
            return (values.astype(np.float64) / mean_weight).astype(self._dtype)

        if self._must_stream:
            return self._streamed(rows, whole, weights, relative)
        table = weights and self._backend.put(relative(weights.array[0 : weights.rows, :]))
        given = self._examples.target_weights
        target_weights = given and self._backend.put(given.array, self._dtype)
        tables = Tables(Batch(*self._resident, table, target_weights), loss_units=self._loss_units)
        return Resident(self._backend, rows, whole, tables)

    @functools.cached_property
    def _must_stream(self) -> bool:
        x, y, backend = self._examples.x, self._examples.y, self._backend
        if not x.site.is_numpy:
            return False
        if isinstance(x.array, Sparse):
            return True
        elements = x.rows * (x.width + y.width)
        if is_on_disk(x.array) or is_on_disk(y.array):
            return elements > _MAX_ELEMENTS_TO_LOAD
        if backend.is_numpy and self._is_ready(x, self._scaling.inputs) and x.array.flags.c_contiguous:
            return False
        return not fits_in_memory(elements, np.dtype(self._dtype).itemsize, backend)

    def _is_ready(self, source: InputArray, scale: Scale | None) -> bool:
        return (
            not scale
            and source.site.holds(source.array)
            and source.array.dtype == source.site.dtype(self._dtype)
        )

    def _inputs(self, site: Backend) -> Callable[[Array], Array]:
        scale = scale_at(site, self._scaling.inputs)
        return lambda x: to_scaled(site.xp, x, scale, site.dtype(self._dtype))

    def _targets(self, site: Backend) -> Callable[[Array], Array]:
        scale = scale_at(site, self._scaling.targets)

        def convert(y: Array) -> Array:
            y = to_scaled(site.xp, y, scale, site.dtype(self._target_dtype))
            return y / site.xp.sum(y, axis=1, keepdims=True) if self._normalises else y

        return convert

    @functools.cached_property
    def _resident(self) -> tuple[Array, Array]:
        """The inputs and the targets on the backend. Inputs that need no change are used where they lie."""

        def whole(source: InputArray, convert: Callable[[Array], Array]) -> Array:
            return source.site.join((convert(block) for _, block in source.blocks()), source.rows)

        x, y = self._examples.x, self._examples.y
        inputs = x.array if self._is_ready(x, self._scaling.inputs) else whole(x, self._inputs(x.site))
        return self._backend.put(inputs), self._backend.put(whole(y, self._targets(y.site)))

    def _streamed(
        self,
        rows: Rows | None,
        whole: Whole,
        weights: InputArray | None,
        relative: Callable[[Array], Array],
    ) -> Streamed:
        backend, host, x = self._backend, backends.host(), self._examples.x
        sources = Batch(x, self._examples.y.on_host(), weights, self._examples.target_weights)
        # Scaling costs next to nothing within the step, but it needs float64 there.
        in_step = bool(self._scaling.inputs) and backend.has_float64
        on_host = bool(self._scaling.inputs) and not in_step
        conversions = Batch(
            self._inputs(host) if on_host else None, self._targets(host), weights and relative
        )
        first_rows = Batch(
            np.zeros((1, x.width), x.float_dtype if in_step else self._dtype),
            conversions.y(sources.y.array[0:1, :]),
            weights and relative(weights.array[0:1, :]),
            sources.target_weights and np.zeros((1, sources.target_weights.width), self._dtype),
        )
        example = Tables(
            trees.map_leaves(backend.put, first_rows),
            backend.put(np.zeros((1, 1), np.int32)),
            scale_at(backend, self._scaling.inputs) if in_step else None,
            self._loss_units,
        )
        return Streamed(backend, rows, whole, example, sources, conversions)


def row_weights(weights: InputArray | None, rows: Rows | None, place: slice) -> Array:
    """The weights at this place, as float64, with 0 for what is not among `rows`."""
    length = place.stop - place.start
    found = np.ones((length, 1)) if weights is None else weights.array[place, :].astype(np.float64)
    if rows is None:
        return found
    chosen = np.zeros((length, 1))
    first, last = np.searchsorted(rows, np.array([place.start, place.stop], rows.dtype))
    chosen[rows[first:last] - place.start] = 1
    return found * chosen


def _total_weight(weights: InputArray, rows: Rows | None, team: Communicator) -> Any:
    """A float, or a vector with one for each member."""
    totals = np.sum([row_weights(weights, rows, place).sum(axis=0) for place, _ in weights.blocks()], axis=0)
    totals = team.total(totals)
    for member in np.flatnonzero(~((totals > 0) & (totals < np.inf))):
        whose = f" of member {member}" if weights.width > 1 else ""
        raise ValueError(
            f"{weights.name}{whose} sums to {totals[member]:g} over the rows to train or to validate on"
        )
    return totals if weights.width > 1 else totals.item()
