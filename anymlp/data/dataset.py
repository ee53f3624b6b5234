"""Examples as training reads them: scaled, on the network's backend, a block at a time."""

import contextlib
import functools
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Array, Backend
from ..distributed import Communicator
from ..formulas.activations import exp_limit
from ..formulas.losses import Likelihood
from ..formulas.objective import Examples, Objective, gather
from ..formulas.scaling import Scale, Scaling, exact_dtype, on_logits, to_scaled
from ..formulas.sparse import SparseRows
from .checks import Validation, are_labels, fits_in_memory, require_scalable
from .inputs import InputArray, Rows, SparseReader, is_on_disk, open_array, row_weights
from .randomness import Shuffler, Stream, random_stream, row_numbers, sample_rows
from .sparse import SparseScaler
from .streaming import Streamer, row_width

_MAX_ELEMENTS_TO_LOAD = 2**24  # a larger file is streamed
_SPLIT_ROWS = 2**20  # a validation share is drawn from this many rows at a time

# Each block is tables of examples, and the indices of their rows in the order to visit them.
Blocks = Generator[tuple[Examples[Array], Array], None, None]
Convert = Callable[[Array], Array]
Subset = tuple[Rows | None, InputArray | None]  # some rows, or all, and their sample weights


@dataclass(eq=False)
class Dataset:
    """This process's rows of a training or validation set. Their sample weights have the mean 1."""

    backend: Backend
    comm: Communicator
    tables: Examples[Array]  # all examples or, if they are streamed, one row that shows their form
    units: Scaling  # the scaling that is left to each step, on the backend
    rows: Rows | None  # those of the tables that belong to this set; None for all
    counts: Sequence[int]  # of each rank's rows
    mean_weight: float | NDArray[np.float64]  # as the user gave them; a vector has one for each member
    streamer: Streamer | None
    passes: int = 1  # roughly the factor by which a fit to gradients raises a row's work and memory

    def __post_init__(self) -> None:
        self.count, self.total = self.counts[self.comm.rank], sum(self.counts)
        self.row_entries = self.tables.x.row_entries if isinstance(self.tables.x, SparseRows) else None
        self._placed_rows: Array = None

    def blocks(self, shuffler: Shuffler | None = None, epoch: int = 0, multiple: int = 1) -> Blocks:
        """Make one pass over the rows: in order, or in the order of this epoch.

        Each block but the last has a multiple of `multiple` rows. It is valid until the next is asked for.
        """
        if self.streamer:
            yield from self.streamer.blocks(shuffler, epoch, multiple)
        else:
            yield self.tables, self.order(shuffler, epoch)

    def batches(self, rows: int) -> Iterator[Examples[Array]]:
        """Make one pass over the rows in order, in batches of at most this many."""
        with contextlib.closing(self.blocks()) as blocks:
            for tables, order in blocks:
                for start in range(0, order.shape[0], rows):
                    yield gather(self.backend.xp, tables, order[start : min(start + rows, order.shape[0])])

    def sample(self, rows: int) -> Examples[Array]:
        """Return a random batch of at most this many rows. If they are streamed, of the first window."""
        backend, xp = self.backend, self.backend.xp
        with contextlib.closing(self.blocks()) as blocks:
            tables, order = next(blocks)
            return gather(xp, tables, xp.take(order, backend.put(sample_rows(order.shape[0], rows), "int32")))

    def order(self, shuffler: Shuffler | None, first: int, epochs: int = 1) -> Array:
        """Return the indices of the rows for `epochs` epochs from `first` on. Not for streamed rows."""
        backend = self.backend
        if shuffler is not None and self.rows is None:
            return shuffler.order(self.count, first, backend, epochs)
        if self._placed_rows is None:
            self._placed_rows = (
                row_numbers(self.count, backend) if self.rows is None else backend.put(self.rows)
            )
        if shuffler is None:
            return self._placed_rows if epochs == 1 else backend.xp.tile(self._placed_rows, (epochs,))
        return backend.xp.take(self._placed_rows, shuffler.order(self.count, first, backend, epochs))


def split(
    examples: Examples[InputArray], validation: Validation, seed: int, backend: Backend
) -> list[Subset]:
    """Return the subset of the examples to train on and, if some of them are held out, that subset too."""
    if isinstance(validation, float):
        validation = _draw_mask(examples, validation, random_stream(seed, Stream.VALIDATION))
    if not isinstance(validation, np.ndarray):
        return [(None, examples.sample_weights)]
    if validation.ndim == 1:
        return [(_rows_where(mask), examples.sample_weights) for mask in (~validation, validation)]
    # Members share their batches, so each has the weight 0 on the rows that are not its own.
    weights = row_weights(examples.sample_weights, None, slice(0, examples.x.rows))
    masks = {"training": ~validation, "validation": validation}
    return [(None, open_array(f"the {use} weight", weights * mask, backend)) for use, mask in masks.items()]


def _draw_mask(
    examples: Examples[InputArray], share: float, random: np.random.Generator
) -> NDArray[np.bool_]:
    """Pick a share of the rows whose weight is not 0."""
    mask = np.zeros(examples.x.rows, bool)
    for start in range(0, len(mask), _SPLIT_ROWS):
        span = slice(start, min(start + _SPLIT_ROWS, len(mask)))
        weights = row_weights(examples.sample_weights, None, span)
        counting = random.permutation(np.flatnonzero(weights.any(axis=1)))
        mask[start + counting[: max(1, round(share * len(counting)))]] = True
    return mask


def _rows_where(mask: NDArray[np.bool_]) -> Rows:
    if not mask.any():
        raise ValueError(f"validation must leave some of the {len(mask)} rows to train on, and hold out some")
    starts = range(0, len(mask), _SPLIT_ROWS)
    return np.concatenate([np.flatnonzero(mask[i : i + _SPLIT_ROWS]).astype(np.int32) + i for i in starts])


def make_datasets(
    examples: Examples[InputArray],
    subsets: Sequence[Subset],
    scaling: Scaling,
    objective: Objective,
    backend: Backend,
    comm: Communicator,
    *,
    in_user_units: bool = False,
) -> list[Dataset]:
    """Make a dataset of each subset. They share one scaled copy of the examples, if that fits in memory.

    Inputs are scaled in one of three places: here, once, if they fit; within each step, if they are streamed;
    or as each window is read, if they are streamed to a backend without float64. With `in_user_units`, and
    under a user's own loss, the targets stay as they are, and the outputs are unscaled to meet them.
    """
    architecture, (x, y) = objective.architecture, examples[:2]
    conversion = _conversion(y, scaling, objective, backend, in_user_units)
    _require_convertible(examples, conversion, architecture.output.kind)
    sparse = None
    if x.entries and not examples.gradients:  # gradients are as large as dense inputs
        sparse = _sparse_table(x, y, SparseScaler(architecture, backend, scaling.inputs))
    is_streamed = sparse is None and _must_stream(examples, scaling.inputs, conversion.input_dtype, backend)
    in_step = is_streamed and backend.has_float64  # scaling costs next to nothing there
    units = Scaling(scale_on(backend, scaling.inputs) if in_step else None, conversion.output_units)
    shared = None if is_streamed else _load_tables(examples, sparse, conversion, backend)
    passes = 2 * min(x.width, y.width) if examples.gradients else 1

    datasets = []
    for rows, weights in subsets:
        counts = comm.all_gather("rows", x.rows if rows is None else len(rows))
        mean_weight = 1.0 if weights is None else _total_weight(weights, rows, comm) / sum(counts)
        relative = functools.partial(relative_weights, mean_weight, conversion.dtype)
        if shared is None:
            sources = examples._replace(y=y.on_host(), sample_weights=weights)
            streamer = _streamer(sources, rows, conversion, relative, in_step, backend)
            tables = streamer.first_row
        else:
            streamer, tables = None, shared
            if weights:
                tables = shared._replace(
                    sample_weights=backend.put(relative(weights.array[0 : weights.rows, :]))
                )
        datasets.append(Dataset(backend, comm, tables, units, rows, counts, mean_weight, streamer, passes))
    return datasets


class _Conversion(NamedTuple):
    """How the user's inputs and targets become tables."""

    scaling: Scaling  # on the host
    dtype: str
    input_dtype: str
    target_dtype: str
    normalises: bool  # whether each row of targets is divided by its sum
    output_units: Scale | None  # if the targets stay unscaled: the scale to undo on the outputs

    def of_inputs(self, backend: Backend) -> Convert:
        return _scaler(backend, self.scaling.inputs, self.input_dtype)

    def of_targets(self, backend: Backend) -> Convert:
        return _scaler(backend, self.scaling.targets, self.target_dtype, self.normalises)


def _conversion(
    y: InputArray, scaling: Scaling, objective: Objective, backend: Backend, in_user_units: bool
) -> _Conversion:
    architecture, loss = objective.architecture, objective.loss
    dtype, is_labelled = architecture.dtype, are_labels(y.width, architecture)
    target_dtype, output_units = "int32" if is_labelled else dtype, None
    if scaling.targets and (in_user_units or loss._takes_raw_targets):
        target_dtype = exact_dtype(dtype, scaling.targets) if backend.has_float64 else dtype
        output_units = scale_on(backend, on_logits(scaling, architecture.output.kind).targets, target_dtype)
        scaling = scaling._replace(targets=None)
    # δ = softmax(z) - y needs rows that sum to exactly 1.
    normalises = not is_labelled and isinstance(loss, Likelihood) and loss.output == "softmax"
    return _Conversion(scaling, dtype, architecture.input_dtype, target_dtype, normalises, output_units)


def _require_convertible(examples: Examples[InputArray], conversion: _Conversion, kind: str | None) -> None:
    """Refuse values that would overflow the network's dtype, or that an exp output could never reach."""
    scaling, dtype = conversion.scaling, conversion.dtype
    require_scalable(examples.x, scaling.inputs, dtype)
    require_scalable(examples.y, scaling.targets, dtype)
    if kind == "exp":
        _require_reachable(examples.y, scaling.targets, dtype)
    for source in filter(None, (examples.gradients, examples.gradient_weights)):
        source.require_finite(dtype)


def _load_tables(
    examples: Examples[InputArray], sparse: SparseRows | None, conversion: _Conversion, backend: Backend
) -> Examples[Array]:
    """Put the scaled examples on the backend, without sample weights. `sparse` has any sparse inputs."""
    (x, y), dtype, inputs = examples[:2], conversion.dtype, sparse
    if inputs is None:
        is_ready = _is_ready(x, conversion.scaling.inputs, conversion.input_dtype)
        inputs = backend.put(x.array if is_ready else x.converted(conversion.of_inputs(x.backend)))
    targets = backend.put(y.converted(conversion.of_targets(y.backend)))
    target_weights = examples.target_weights and backend.put(examples.target_weights.array, dtype)
    by_gradients = [
        each and backend.put(each.converted(_scaler(each.backend, None, dtype)))
        for each in (examples.gradients, examples.gradient_weights)
    ]
    return Examples(inputs, targets, None, target_weights, None, *by_gradients)


def _streamer(
    sources: Examples[InputArray],
    rows: Rows | None,
    conversion: _Conversion,
    convert_weights: Convert,
    scales_in_step: bool,
    backend: Backend,
) -> Streamer:
    """Set host examples up to be read a window at a time."""
    host, dtype = sources.x.backend, conversion.dtype
    convert_x, x_dtype = None, conversion.input_dtype
    if conversion.scaling.inputs and scales_in_step:
        x_dtype = sources.x.float_dtype
    elif conversion.scaling.inputs:
        convert_x = conversion.of_inputs(host)
    conversions = Examples(convert_x, conversion.of_targets(host), convert_weights)
    dtypes = (x_dtype, conversion.target_dtype, *[dtype] * len(sources[2:]))
    return Streamer(sources, conversions, dtypes, rows, backend)


def relative_weights(mean_weight: Any, dtype: str, weights: Array) -> Array:
    return (weights.astype(np.float64) / mean_weight).astype(dtype)


def scale_on(backend: Backend, scale: Scale | None, dtype: str | None = None) -> Scale | None:
    """Put a host scale on a backend, by default in its widest float dtype."""
    if backend.is_numpy and dtype is None:
        return scale
    dtype = dtype or backend.widest_float
    return scale and Scale(backend.put(scale.mean, dtype), backend.put(scale.deviation, dtype))


def _scaler(backend: Backend, scale: Scale | None, dtype: str, normalises: bool = False) -> Convert:
    xp, placed, wanted = backend.xp, scale_on(backend, scale), backend.dtype(dtype)

    def convert(block: Array) -> Array:
        block = to_scaled(xp, block, placed, wanted)
        return block / xp.sum(block, axis=1, keepdims=True) if normalises else block

    return convert


def _is_ready(x: InputArray, scale: Scale | None, dtype: str) -> bool:
    """Whether inputs need no change, and so can be used where they lie."""
    return not scale and x.backend.holds(x.array) and x.array.dtype == x.backend.dtype(dtype)


def _sparse_table(x: InputArray, y: InputArray, scaler: SparseScaler) -> SparseRows | None:
    """Return sparse inputs scaled, if that is faster and there is room for them and the targets."""
    entries, targets = x.entries, y.rows * y.width
    if not (entries and scaler.is_faster(entries)) or (
        is_on_disk(y.array) and targets > _MAX_ELEMENTS_TO_LOAD
    ):
        return None
    return scaler(entries) if fits_in_memory(2 * scaler.count(entries) + targets, 8, scaler.backend) else None


def _must_stream(examples: Examples[InputArray], scale: Scale | None, dtype: str, backend: Backend) -> bool:
    x, y, gradients = examples.x, examples.y, examples.gradients
    if not x.backend.is_numpy:
        return False
    if isinstance(x.array, SparseReader):
        return True
    elements = x.rows * row_width(examples)
    if is_on_disk(x.array) or is_on_disk(y.array) or (gradients and is_on_disk(gradients.array)):
        return elements > _MAX_ELEMENTS_TO_LOAD
    if backend.is_numpy and not gradients and _is_ready(x, scale, dtype) and x.array.flags.c_contiguous:
        return False
    return not fits_in_memory(elements, np.dtype(dtype).itemsize, backend)


def _require_reachable(y: InputArray, scale: Scale | None, dtype: str) -> None:
    reach = math.exp(exp_limit(np, dtype)) * (scale.deviation if scale else np.ones(1))
    if y.extremes[1] > reach.min():
        reason = f"in {dtype}, this exp output trains up to {reach.min():.1g}"
        y.refuse_any(lambda values: values > reach, reason)


def _total_weight(weights: InputArray, rows: Rows | None, comm: Communicator) -> Any:
    """Return the sum over all ranks: a float, or a vector with one for each member."""
    totals = np.sum([row_weights(weights, rows, span).sum(axis=0) for span, _ in weights.blocks()], axis=0)
    totals = comm.sum(totals)
    for member in np.flatnonzero(~((totals > 0) & (totals < np.inf))):
        whose = f" of member {member}" if weights.width > 1 else ""
        raise ValueError(
            f"{weights.name}{whose} sums to {totals[member]:g}: the training rows and the validation rows "
            "each need a positive, finite total"
        )
    return totals if weights.width > 1 else totals.item()
