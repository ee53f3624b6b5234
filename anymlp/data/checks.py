"""Checks of inputs, targets and sample weights against a network and its loss."""

import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np

from .. import backends
from ..backends import Backend
from ..formulas.architecture import Architecture
from ..formulas.losses import BuiltInLoss, Likelihood, Loss
from .holders import is_on_disk
from .inputs import InputArray, open_array

_SUM_TOLERANCE = 0.01  # probabilities that were rounded, or held as float16, miss 1 by about this much
_SHARE_OF_MEMORY = 0.25  # the most that one copy of the data may take
_MAX_ROWS = 2**31 - 1  # rows are numbered in int32

Columns = tuple[str, ...] | None  # the names in a frame


class Examples(NamedTuple):
    """Checked data, still in the user's units. It lies where the user keeps it, or on the network's GPU."""

    x: InputArray
    y: InputArray
    labelled: bool  # y is a column of class numbers
    weights: InputArray | None  # on the host
    target_weights: InputArray | None = None  # on the host, with an entry for each row and output


def open_inputs(
    data: Any, architecture: Architecture, backend: Backend, columns: Columns, name: str = "X"
) -> InputArray:
    """Check all but the values. `columns` are the names that the network was fitted with."""
    x = open_array(name, data, backend)
    inputs = architecture.sizes[0]
    if x.was_vector and inputs > 1:
        if x.rows != inputs:
            raise ValueError(
                f"{name} must have shape (rows, {inputs}), or ({inputs},) for one row, not ({x.rows},)"
            )
        x = x.as_one_row(data)
    if x.width != inputs:
        raise ValueError(f"{name} has {x.width} columns, but the network has {inputs} inputs")
    require_same_columns(name, x.columns, columns)
    return x


def require_same_columns(name: str, columns: Columns, expected: Columns) -> None:
    for index, (given, known) in enumerate(zip(columns or (), expected or (), strict=False)):
        if given != known:
            raise ValueError(
                f"column {index} of {name} is {given!r}, but the network was fitted with "
                f"{known!r} there: select the same columns in the same order"
            )


def check_examples(
    data: tuple[Any, Any, Any, Any],
    architecture: Architecture,
    loss: Loss,
    backend: Backend,
    columns: tuple[Columns, Columns],
    prefix: str = "",
) -> Examples:
    """Check X, y, the sample weights and the target weights. `prefix` goes before their names in errors.

    `columns` are the names that the network knows for X and for y.
    """
    x = open_inputs(data[0], architecture, backend, columns[0], f"{prefix}X")
    if x.rows > _MAX_ROWS:
        raise ValueError(f"{x.name} has {x.rows:,} rows, but the limit is {_MAX_ROWS:,}")
    may_have_gaps = data[3] is not None and isinstance(data[1], np.ma.MaskedArray)
    targets = data[1].astype(float).filled(np.nan) if may_have_gaps else data[1]
    y, target_weights = open_beside(x, f"{prefix}y", targets, backend), None
    require_same_columns(y.name, y.columns, columns[1])
    if data[3] is not None:
        target_weights = _target_weights(f"{prefix}target_weight", data[3], y, architecture, backend)
        y = _with_gaps_filled(y, target_weights)
    if _suits_upload(x, y, backend, architecture.dtype):
        x, y = x.uploaded(backend), y.uploaded(backend)
    labelled = _check_targets(y, architecture, loss)
    weights = (
        None
        if data[2] is None
        else _weights(open_beside(x, f"{prefix}sample_weight", data[2], backend), architecture.members)
    )
    x.require_finite(architecture.dtype)
    return Examples(x, y, labelled, weights, target_weights)


def fits_in_memory(elements: int, itemsize: int, backend: Backend) -> bool:
    """Whether a copy of the data leaves enough room for all else."""
    return elements * itemsize <= _SHARE_OF_MEMORY * min(backend.available_memory(), backends.host_memory())


def elements_in_a_block(backend: Backend) -> float:
    """The most that a block of host data may bring to a GPU. A few blocks are there at once, as float64."""
    if not backend.is_cupy:
        return math.inf
    return 2 ** int(math.log2(max(1, _SHARE_OF_MEMORY * backend.available_memory() / 16)))


def _suits_upload(x: InputArray, y: InputArray, backend: Backend, dtype: str) -> bool:
    """A GPU checks, summarises and scales the data far sooner than the host would."""
    on_host = [source for source in (x, y) if source.site.is_numpy]
    if not (backend.is_cupy and on_host):
        return False
    if not all(isinstance(source.array, np.ndarray) and not is_on_disk(source.array) for source in on_host):
        return False
    itemsize = max(np.dtype(dtype).itemsize, x.array.dtype.itemsize)
    return fits_in_memory(x.rows * (x.width + y.width), itemsize, backend)


def open_beside(x: InputArray, name: str, data: Any, backend: Backend) -> InputArray:
    """An argument with a row for each of X. Beside a single row, that may be a vector or a number."""
    source = open_array(name, [data] if x.rows == 1 and np.isscalar(data) else data, backend)
    if source.was_vector and x.rows == 1 < source.rows:
        source = source.as_one_row(data)
    if source.rows != x.rows:
        raise ValueError(f"{name} has {source.rows} rows, but {x.name} has {x.rows}")
    return source


def _check_targets(y: InputArray, architecture: Architecture, loss: Loss) -> bool:
    """Returns whether `y` holds labels."""
    outputs, kind, xp = architecture.sizes[-1], architecture.output.kind, y.site.xp
    labelled = y.width == 1 and outputs > 1 and kind in ("softmax", "sigmoid")
    if y.width != outputs and not labelled:
        hint = " (class labels need output='softmax')" if y.width == 1 else ""
        raise ValueError(f"{y.name} has {y.width} columns, but the network has {outputs} outputs{hint}")
    low, high = y.require_finite(architecture.dtype)
    if labelled:
        if low < 0 or high >= outputs or not _is_whole(y):
            y.refuse(
                lambda labels: (labels < 0) | (labels >= outputs) | (labels != np.round(labels)),
                f"each label must be a whole number from 0 to {outputs - 1}",
            )
        return True
    largest = loss.largest_target if isinstance(loss, Likelihood) else math.inf
    if isinstance(loss, Likelihood) and (low < 0 or high > largest):
        allowed = "between 0 and 1" if largest == 1 else "0 or more"
        y.refuse(
            lambda v: (v < 0) | (v > largest), f"the targets of the loss {loss.name!r} must be {allowed}"
        )
    if isinstance(loss, Likelihood) and kind == "softmax":
        for place, block in y.blocks():
            sums = backends.to_host(xp.sum(block, axis=1))
            for row in np.flatnonzero(abs(sums - 1) > _SUM_TOLERANCE):
                raise ValueError(
                    f"row {place.start + row} of {y.name} sums to {sums[row]:g}, but the targets of the "
                    f"loss {loss.name!r} must be labels, or rows that sum to 1"
                )
    return False


def _is_whole(y: InputArray) -> bool:
    return not any(y.site.xp.any(block != y.site.xp.round(block)) for _, block in y.blocks())


def require_reachable_labels(examples: Examples, architecture: Architecture, loss: Loss) -> None:
    """Classes called 1 and 2, or -1 and 1, would train a sigmoid output to always give one of them."""
    y, (low, high) = examples.y, examples.y.extremes
    is_plain_sigmoid = architecture.output.kind == "sigmoid" and isinstance(loss, BuiltInLoss)
    if is_plain_sigmoid and not examples.labelled and (low < 0 or high > 1) and _is_whole(y):
        y.refuse(
            lambda v: (v < 0) | (v > 1), "a sigmoid output lies between 0 and 1, so call the classes 0 and 1"
        )


def _weights(source: InputArray, members: int | None) -> InputArray:
    if source.width not in (1, members):
        allowed = f"one number, or {members} with one for each member," if members else "one number"
        raise ValueError(f"{source.name} must have {allowed} for each row, not {source.width}")
    require_weights(source, "float64")
    return source.on_host()


def require_weights(source: InputArray, dtype: str) -> None:
    low, high = source.require_finite(dtype)
    if low < 0:
        source.refuse(lambda values: values < 0, "a weight cannot be negative")
    if high == 0:
        raise ValueError(f"{source.name} is zero for every row")


def _target_weights(
    name: str, data: Any, y: InputArray, architecture: Architecture, backend: Backend
) -> InputArray:
    rows, outputs = y.rows, architecture.sizes[-1]
    if architecture.output.kind == "softmax":
        raise ValueError(f"a softmax ties its outputs together, so use sample_weight in place of {name}")
    source = open_array(name, data, backend).on_host()
    if source.was_vector and source.rows == outputs:
        source = source.as_one_row(data)
    elif (source.rows, source.width) != (rows, outputs):
        raise ValueError(
            f"{name} must have the shape ({outputs},) or ({rows}, {outputs}), not {np.shape(data)}"
        )
    require_same_columns(name, source.columns, y.columns if outputs > 1 else None)
    require_weights(source, architecture.dtype)
    return dataclasses.replace(source, array=np.broadcast_to(source.array[0:rows, :], (rows, outputs)))


def _with_gaps_filled(y: InputArray, target_weights: InputArray) -> InputArray:
    """A target of weight 0 may be NaN or a sentinel. It becomes a real one, which every loss can take."""
    if y.width != target_weights.width or target_weights.array.all():
        return y
    y, counts = y.on_host(), target_weights.array > 0
    values = y.array[0 : y.rows, :]
    stand_ins = np.where(counts.any(axis=0), values[counts.argmax(axis=0), np.arange(y.width)], 0)
    return dataclasses.replace(y, array=np.where(counts, values, stand_ins))
