"""Checks of inputs, targets and sample weights against a network and its loss."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Backend
from ..custom.checks import check_loss
from ..distributed import Communicator
from ..formulas.architecture import FLOAT32_INTEGERS, Architecture
from ..formulas.losses import Likelihood, Loss
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scale, to_scaled
from .derivatives import with_gradients
from .inputs import LARGEST, InputArray, is_on_disk, open_array, require_no_mask
from .randomness import sample_rows

SUM_TOLERANCE = 0.01  # probabilities that were rounded, or held as float16, miss 1 by about this much
_SHARE_OF_MEMORY = 0.25  # the most that one copy of the data may take
_ROWS_TO_TRY = 256  # of the targets, on which a loss is checked
_MAX_ROWS = 2**31 - 1  # rows are numbered in int32
_FIELDS = {
    "X": "x",
    "y": "y",
    "sample_weight": "sample_weights",
    "target_weight": "target_weights",
    "gradients": "gradients",
    "gradient_weight": "gradient_weights",
}

Columns = tuple[str, ...] | None  # the names in a frame
Validation = Examples[InputArray] | NDArray[np.bool_] | float | None  # other rows, a mask or a share


def open_inputs(
    data: Any, architecture: Architecture, backend: Backend, columns: Columns, name: str = "X"
) -> InputArray:
    """Open X, and check its shape and names, but not its values. `columns` are the fitted names."""
    x = open_array(name, data, backend)
    inputs = architecture.inputs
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
    if not (columns and expected):
        return
    for index, (given, known) in enumerate(zip(columns, expected, strict=False)):
        if given != known:
            raise ValueError(
                f"column {index} of {name} is {given!r}, but the network was fitted with "
                f"{known!r} there: select the same columns in the same order"
            )


def check_examples(
    given: Examples[Any],
    objective: Objective,
    backend: Backend,
    columns: tuple[Columns, Columns],
    prefix: str = "",
) -> Examples[InputArray]:
    """Check X, y and their weights. They stay in the user's units, where they lie or on the network's GPU.

    `columns` are the names that the network knows for X and for y. `prefix` goes before names in errors.
    """
    architecture = objective.architecture
    x = open_inputs(given.x, architecture, backend, columns[0], f"{prefix}X")
    if x.rows > _MAX_ROWS:
        raise ValueError(f"{x.name} has {x.rows:,} rows, but the limit is {_MAX_ROWS:,}")
    may_have_gaps = given.target_weights is not None and isinstance(given.y, np.ma.MaskedArray)
    targets = given.y.astype(float).filled(np.nan) if may_have_gaps else given.y
    y, weights, target_weights = open_beside(x, f"{prefix}y", targets, backend), None, None
    require_same_columns(y.name, y.columns, columns[1])
    if given.target_weights is not None:
        name = f"{prefix}target_weight"
        target_weights = _target_weights(name, given.target_weights, y, architecture, backend)
        y = _with_gaps_filled(y, target_weights, objective.loss)
    has_gradients = given.gradients is not None or given.gradient_weights is not None
    if backend.is_cupy and not has_gradients and _suits_upload(x, y, backend, architecture.dtype):
        x, y = x.uploaded(backend), y.uploaded(backend)
    _check_targets(y, architecture, objective.loss)
    _try_loss(y, objective, backend)
    if given.sample_weights is not None:
        weights = open_beside(x, f"{prefix}sample_weight", given.sample_weights, backend)
        weights = _sample_weights(weights, architecture.members)
    x.require_finite(architecture.dtype)
    require_valid_inputs(x, architecture)
    examples = Examples(x, y, weights, target_weights)
    if has_gradients:
        examples = with_gradients(examples, given, architecture, prefix)
    by_gradients = examples.gradient_weights
    if target_weights and not (target_weights.array.any() or (by_gradients and by_gradients.extremes[1])):
        hint = f": to fit the gradients alone, also pass {prefix}gradient_weight=1" if has_gradients else ""
        raise ValueError(f"{target_weights.name} is zero for every row{hint}")
    return examples


def check_fit_data(
    given: Examples[Any],
    validation: Any,
    objective: Objective,
    backend: Backend,
    columns: tuple[Columns, Columns],
) -> tuple[Examples[InputArray], Validation, tuple[Columns, Columns]]:
    """Check all data of a fit. Returns the examples, the validation, and the column names to remember."""
    architecture = objective.architecture
    examples = check_examples(given, objective, backend, columns)
    _require_reachable_labels(examples.y, objective)
    # A single target cannot be swapped with another, so it may have any name.
    columns = (
        columns[0] or examples.x.columns,
        columns[1] or (examples.y.columns if examples.y.width > 1 else None),
    )
    if validation is None:
        return examples, None, columns
    validation = backends.as_cupy(validation)
    if isinstance(validation, dict) or _holds_examples(validation):
        held_out = (
            _named_examples(validation, given) if isinstance(validation, dict) else Examples(*validation)
        )
        by_output: Any = given.target_weights
        if held_out.target_weights is None and np.shape(by_output) == (architecture.outputs,):
            held_out = held_out._replace(target_weights=by_output)  # one for each output suits any rows
        try:
            validation = check_examples(held_out, objective, backend, columns, "validation ")
        except ValueError as error:
            if given.gradients is None or isinstance(validation, dict) or len(validation) == 2:
                raise
            raise ValueError(
                f"{error}. In a tuple, the third item is sample_weight: to validate on gradients, "
                "pass validation=dict(X=X, y=y, gradients=dy)"
            ) from error
        _require_reachable_labels(validation.y, objective)
    elif isinstance(validation, tuple | list) or getattr(validation, "ndim", 0) > 0:
        validation = _check_mask(validation, examples.x.rows, architecture.members)
    else:
        validation = arguments.real("validation, as a share,", validation, at_least=0, below=1) or None
    return examples, validation, columns


def _named_examples(validation: dict[str, Any], given: Examples[Any]) -> Examples[Any]:
    """Read a validation set that is given under the names of `fit`'s arguments."""
    if not {"X", "y"} <= set(validation) <= set(_FIELDS):
        raise ValueError(
            f"validation, as a dict, needs 'X' and 'y', and may have {list(_FIELDS)[2:]}, "
            f"but it has {list(validation)}"
        )
    held_out: Examples[Any] = Examples(**{_FIELDS[name]: value for name, value in validation.items()})
    if held_out.gradients is None:
        return held_out
    if given.gradients is None:
        raise ValueError("validation has gradients, but the fit has none: pass gradients= too")
    weights: Any = given.gradient_weights
    if held_out.gradient_weights is None and np.ndim(weights) < np.ndim(given.gradients):
        return held_out._replace(gradient_weights=weights)  # without an axis of rows, it suits any rows
    return held_out


def _holds_examples(validation: Any) -> bool:
    """Whether `validation` is (X, y, ...), and not a mask given as a list."""
    if not isinstance(validation, tuple | list) or len(validation) not in (2, 3, 4):
        return False
    rows = [each if isinstance(each, tuple | list) else [each] for each in validation]
    return not all(isinstance(entry, bool | np.bool_) for row in rows for entry in row)


def _check_mask(validation: Any, rows: int, members: int | None) -> NDArray[np.bool_]:
    require_no_mask("validation", validation)
    try:
        mask: NDArray[Any] = backends.to_host(validation)
    except ValueError:  # rows of unequal length
        mask = np.empty(0)
    if mask.dtype != bool or mask.shape not in ((rows,), (rows, members)):
        raise ValueError(
            "validation must be (X, y), (X, y, sample_weight), (X, y, sample_weight, target_weight), a dict "
            f"of those, a share of the rows, or {rows} booleans that are True for the rows to hold out"
            + (f", or a ({rows}, {members}) array with a column for each member" if members else "")
        )
    return mask


def require_valid_inputs(x: InputArray, architecture: Architecture) -> None:
    """Refuse an entry that the first layer cannot take."""
    if architecture.id_counts:
        _require_valid_ids(x, architecture.id_counts)
    if architecture.log_inputs:
        x.refuse_any(lambda values: (values <= 0) & architecture.log_inputs, "a Log input must be positive")


def _require_valid_ids(x: InputArray, counts: dict[int, int]) -> None:
    xp, columns = x.backend.xp, x.backend.put(np.array([*counts]))
    # A larger float32 may be a rounded neighbour of the id that was meant.
    exact = FLOAT32_INTEGERS if x.float_dtype == "float32" else math.inf
    limits = x.backend.put(np.minimum([*counts.values()], exact), x.float_dtype)
    for span, block in x.blocks():
        ids = xp.take(block, columns, axis=1)
        if xp.any(is_wrong := (ids < 0) | (ids >= limits) | (ids != xp.floor(ids))):
            row, place = np.argwhere(backends.to_host(is_wrong))[0].tolist()
            column, value = [*counts][place], float(ids[row, place])
            reason = f"its ids must be whole numbers from 0 to {counts[column] - 1:,}"
            if exact <= value < counts[column]:
                reason = "float32 cannot tell ids so large apart, so give X as integers or as float64"
            raise ValueError(f"{x.name} has {value:.15g} {x.position(span.start + row, column)}: {reason}")


def require_scalable(source: InputArray, scale: Scale | None, dtype: str) -> None:
    """Refuse an entry that is not finite, as it stands or once it is scaled."""
    low, high = source.require_finite(dtype)
    if scale is None:
        return
    (least, most), narrowest = backends.extremes(scale.mean), scale.deviation.item(scale.deviation.argmin())
    if max(high - least, most - low) / narrowest > LARGEST[dtype] / 2:  # only then can any entry overflow
        with np.errstate(all="ignore"):
            source.refuse_any(
                lambda values: ~np.isfinite(to_scaled(np, values, scale, dtype)),
                f"that is so far from the data that set the scaling that it overflows {dtype} when scaled",
            )


def require_one_piece(objective: Objective, comm: Communicator, rows: int, max_rows: int, what: str) -> None:
    """Refuse to split rows that a user's loss ties together: its value would depend on the pieces."""
    loss = objective.loss
    if (rows > max_rows or comm.size > 1) and loss._mixes_rows():
        raise ValueError(
            f"the loss {loss.name!r} combines rows, as a sum over axis 0 does, so it takes {what} of up to "
            f"{max_rows:,} rows in one process. This one has {rows:,}: use fewer rows, or let each row's "
            "terms depend on that row alone"
        )


def require_memory(architecture: Architecture, backend: Backend, purpose: str, copies: int) -> None:
    """Refuse a network if this many copies of its parameters cannot fit in memory."""
    needed = architecture.parameter_count * np.dtype(architecture.dtype).itemsize * copies
    available = min(backend.memory(), backends.host_memory())
    if needed > available:
        raise ValueError(
            f"sizes {list(architecture.sizes)} make {architecture.parameter_count:,} parameters, which take "
            f"{needed // 10**6:,} MB to {purpose}, but there are only {available / 1e6:,.0f} MB of memory"
        )


def fits_in_memory(elements: int, itemsize: int, backend: Backend) -> bool:
    """Whether a copy of the data leaves enough room for all else."""
    return elements * itemsize <= _SHARE_OF_MEMORY * min(backend.available_memory(), backends.host_memory())


def elements_in_a_block(backend: Backend) -> float:
    """Return the most elements to upload to a GPU in one block. It holds a few at once, as float64."""
    if not backend.is_cupy:
        return math.inf
    return 2 ** int(math.log2(max(1, _SHARE_OF_MEMORY * backend.available_memory() / 16)))


def _suits_upload(x: InputArray, y: InputArray, backend: Backend, dtype: str) -> bool:
    """Whether to move the data to the GPU at once, which checks and scales it far faster than the host."""
    on_host = [source for source in (x, y) if source.backend.is_numpy]
    if not on_host:
        return False
    if not all(isinstance(source.array, np.ndarray) and not is_on_disk(source.array) for source in on_host):
        return False
    itemsize = max(np.dtype(dtype).itemsize, x.array.dtype.itemsize)
    return fits_in_memory(x.rows * (x.width + y.width), itemsize, backend)


def open_beside(x: InputArray, name: str, data: Any, backend: Backend) -> InputArray:
    """Open an argument with a row for each row of X. For a single row, it may be a vector or a number."""
    source = open_array(name, [data] if x.rows == 1 and np.isscalar(data) else data, backend)
    if source.was_vector and x.rows == 1 < source.rows:
        source = source.as_one_row(data)
    if source.rows != x.rows:
        raise ValueError(f"{name} has {source.rows} rows, but {x.name} has {x.rows}")
    return source


def are_labels(width: int, architecture: Architecture) -> bool:
    """Whether targets of this width are class labels, which the loss gets as one-hot rows."""
    return width == 1 < architecture.outputs and architecture.output.kind in ("softmax", "sigmoid")


def _try_loss(y: InputArray, objective: Objective, backend: Backend) -> None:
    (architecture, loss, _), labelled = objective, are_labels(y.width, objective.architecture)

    def first_targets() -> Any:
        block = backends.to_host(next(y.blocks())[1])
        block = block[sample_rows(len(block), _ROWS_TO_TRY)]
        return (block == np.arange(architecture.outputs) if labelled else block).astype(float)

    check_loss(loss, architecture, backend, first_targets, architecture.outputs if labelled else y.width)


def _check_targets(y: InputArray, architecture: Architecture, loss: Loss) -> None:
    outputs, kind, xp = architecture.outputs, architecture.output.kind, y.backend.xp
    labelled = are_labels(y.width, architecture)
    if y.width != outputs and not (labelled or loss._takes_raw_targets):
        hint = " (class labels need output='softmax')" if y.width == 1 else ""
        raise ValueError(f"{y.name} has {y.width} columns, but the network has {outputs} outputs{hint}")
    low, high = y.require_finite(architecture.dtype)
    if labelled:
        if low < 0 or high >= outputs or not _is_whole(y):
            y.refuse(
                lambda labels: (labels < 0) | (labels >= outputs) | (labels != np.round(labels)),
                f"each label must be a whole number from 0 to {outputs - 1}",
            )
        return
    if isinstance(loss, Likelihood) and (loss.refuses(low) or loss.refuses(high)):
        y.refuse(loss.refuses, loss.requirement)
    if isinstance(loss, Likelihood) and kind == "softmax":
        for span, block in y.blocks():
            sums = backends.to_host(xp.sum(block, axis=1))
            for row in np.flatnonzero(abs(sums - 1) > SUM_TOLERANCE):
                raise ValueError(
                    f"row {span.start + row} of {y.name} sums to {sums[row]:g}, but the targets of the "
                    f"loss {loss.name!r} must be labels, or rows that sum to 1"
                )


def _is_whole(y: InputArray) -> bool:
    if getattr(y.array.dtype, "kind", "f") in "biu":
        return True
    return not any(y.backend.xp.any(block != y.backend.xp.round(block)) for _, block in y.blocks())


def _require_reachable_labels(y: InputArray, objective: Objective) -> None:
    """Refuse classes called 1 and 2, or -1 and 1: they would train a sigmoid output to always give one."""
    architecture, (low, high) = objective.architecture, y.extremes
    is_probability = architecture.output.kind == "sigmoid" and not objective.loss._takes_raw_targets
    if is_probability and y.width == architecture.outputs and (low < 0 or high > 1) and _is_whole(y):
        y.refuse(
            lambda v: (v < 0) | (v > 1), "a sigmoid output lies between 0 and 1, so call the classes 0 and 1"
        )


def _sample_weights(source: InputArray, members: int | None) -> InputArray:
    if source.width not in (1, members):
        allowed = f"one number, or {members} with one for each member," if members else "one number"
        raise ValueError(f"{source.name} must have {allowed} for each row, not {source.width}")
    require_weights(source, "float64")
    return source.on_host()


def require_weights(source: InputArray, dtype: str) -> None:
    """Refuse weights that are negative, not finite, or all zero."""
    _require_not_negative(source, dtype)
    if source.extremes[1] == 0:
        raise ValueError(f"{source.name} is zero for every row")


def _require_not_negative(source: InputArray, dtype: str) -> None:
    if source.require_finite(dtype)[0] < 0:
        source.refuse(lambda values: values < 0, "a weight cannot be negative")


def _target_weights(
    name: str, data: Any, y: InputArray, architecture: Architecture, backend: Backend
) -> InputArray:
    rows, outputs = y.rows, architecture.outputs
    if architecture.output.kind == "softmax":
        raise ValueError(f"a softmax ties its outputs together, so use sample_weight in place of {name}")
    source = open_array(name, data, backend).on_host()
    if source.was_vector and source.rows == outputs:
        source = source.as_one_row(data)
    elif (source.rows, source.width) != (rows, outputs):
        raise ValueError(
            f"{name} must have the shape ({outputs},) or ({rows}, {outputs}), not {np.shape(data)}: it "
            "weights outputs. For whole rows, use sample_weight"
        )
    require_same_columns(name, source.columns, y.columns if outputs > 1 else None)
    _require_not_negative(source, architecture.dtype)
    return dataclasses.replace(source, array=np.broadcast_to(source.array[0:rows, :], (rows, outputs)))


def _with_gaps_filled(y: InputArray, target_weights: InputArray, loss: Loss) -> InputArray:
    """Replace each target of weight 0, which may be NaN or a sentinel, by one that the loss can take."""
    if y.width != target_weights.width or target_weights.array.all():
        return y
    y, counts = y.on_host(), target_weights.array > 0
    values = y.array[0 : y.rows, :]
    any_target = int(isinstance(loss, Likelihood) and not loss.allows_zero)
    fillers = np.where(counts.any(axis=0), values[counts.argmax(axis=0), np.arange(y.width)], any_target)
    return dataclasses.replace(y, array=np.where(counts, values, fillers))
