"""Checks and scales the targets for a network's derivatives, which `fit` takes as `gradients`.

They and their weights are tables of (rows, outputs · inputs). Each row is computed when it is read, so data
on disk stays there.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.objective import Examples
from ..formulas.scaling import Scaling, to_scaled
from .inputs import ChunkReader, DerivedRows, InputArray, Rows, open_array, require_no_tracer, row_weights
from .statistics import Floats


class _JacobianRows(InputArray):
    """Rows of flattened Jacobians, whose errors name the output and the input."""

    inputs: int

    def position(self, row: int, column: int) -> str:
        output, by = divmod(column, self.inputs)
        return f"in row {row}, output {output}, input {by}"


def _table(name: str, array: Any, inputs: int) -> InputArray:
    table = _JacobianRows(name, array, backends.host(), backends.host())
    table.inputs = inputs
    return table


def with_gradients(
    examples: Examples[InputArray], given: Examples[Any], architecture: Architecture, prefix: str
) -> Examples[InputArray]:
    """Check the `gradients` and `gradient_weights` that were given, and add them to the checked examples."""
    name, rows, inputs = f"{prefix}gradients", examples.x.rows, architecture.inputs
    if given.gradients is None:
        raise ValueError(f"{prefix}gradient_weight needs {name}")
    if examples.y.width != architecture.outputs:
        is_regression = architecture.output.kind not in ("softmax", "sigmoid")
        hint = "" if is_regression else ". Class labels have no derivatives, but probabilities do"
        raise ValueError(f"{name} needs a {prefix}y with a column for each output{hint}")
    shape = (rows, architecture.outputs, inputs)
    source, given_shape = _open(name, given.gradients, shape)
    names, known = source.columns, examples.x.columns
    if names and known and names != known and set(names) == set(known):
        raise ValueError(f"{name} has the columns {list(names)}: put them in the order of X, {list(known)}")

    if given.gradient_weights is not None:
        weights = _checked_weights(f"{prefix}gradient_weight", given.gradient_weights, given_shape, shape)
    elif examples.target_weights:
        weights = np.broadcast_to(examples.target_weights.array[..., None], shape)
    else:
        weights = np.broadcast_to(1.0, shape)

    def weights_at(picked: Any) -> Floats:
        return weights[picked].reshape(-1, source.width).astype(np.float64)

    def known_at(picked: Any) -> Floats:
        return np.where(weights_at(picked) > 0, source.array[picked, :].astype(np.float64), 0.0)

    table = _table(name, DerivedRows(source.array, known_at), inputs)
    if not all(map(math.isfinite, table.extremes)):
        reason = "every value must be finite. Give a derivative that is not known the gradient_weight 0"
        table.refuse(lambda values: ~np.isfinite(values), reason)
    weight_table = _table(f"{prefix}gradient_weight", DerivedRows(source.array, weights_at), inputs)
    return examples._replace(gradients=table, gradient_weights=weight_table)


def _open(name: str, data: Any, shape: tuple[int, int, int]) -> tuple[InputArray, tuple[int, ...]]:
    """Open gradients as a host matrix. Also returns their given shape, which may lack axes of length 1."""
    require_no_tracer(name, data)
    if isinstance(data, np.ma.MaskedArray):
        data = np.ma.filled(data.astype(float), np.nan)
    elif backends.is_foreign(data := backends.readable(data)):
        data = backends.to_host(backends.detached(data))
    elif isinstance(data, list | tuple):
        try:
            data = np.ma.filled(np.ma.array(data, dtype=float), np.nan)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be numbers in the shape {shape}: {error}") from error
    if not hasattr(data, "shape"):
        raise TypeError(f"{name} must be an array, a list or a frame, not {type(data).__name__}")
    found = tuple(data.shape)
    if not 0 < len(found) <= 3 or [n for n in found if n != 1] != [n for n in shape if n != 1]:
        short = f", or {shape[::2]}" if shape[1] == 1 else ""
        raise ValueError(f"{name} must have the shape (rows, outputs, inputs), {shape}{short}, not {found}")
    if len(found) == 3 and found[0] == shape[0] and hasattr(data, "chunks") and data.dtype.kind in "biuf":
        return _table(name, ChunkReader(data), shape[2]), found
    if len(found) == 3 or found[0] != shape[0]:
        data = np.asarray(data).reshape(shape[0], -1)
    return open_array(name, data, backends.host()), found


def _checked_weights(name: str, data: Any, like: tuple[int, ...], shape: tuple[int, int, int]) -> Array:
    """Broadcast weights to `like`, the gradients' given shape, and then give them all three axes."""
    try:
        weights = np.asarray(backends.to_host(data), np.float64)
        whole = np.broadcast_to(weights, like).reshape(shape)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be numbers that broadcast to the gradients' shape, {like}") from error
    for place in np.argwhere(~((weights >= 0) & (weights < math.inf)))[:1].tolist():
        at = f" at {place}" if place else ""
        raise ValueError(f"{name} has {weights[*place]:g}{at}: a weight must be finite, and 0 or more")
    return whole


class GradientScaler:
    """Brings gradients into a network's units, and measures them there."""

    def __init__(self, architecture: Architecture, scaling: Scaling) -> None:
        self._architecture, self._scaling = architecture, scaling
        deviations = scaling.inputs.deviation if scaling.inputs else np.ones((1, architecture.inputs))
        self._input_units = np.where(
            np.isinf(deviations), 0.0, deviations
        )  # the network ignores an input that was constant
        self._target_units = scaling.targets.deviation.T if scaling.targets else 1.0

    def __call__(self, examples: Examples[InputArray], factors: Floats) -> Examples[InputArray]:
        """Scale the gradients, and multiply their weights by `factors`, of shape (outputs, inputs)."""
        gradients, weights = _tables(examples)
        stretches_at, inputs = self._stretches(examples.x), self._architecture.inputs

        def gradients_at(picked: Any) -> Floats:
            return self._scaled(gradients.array[picked, :]).reshape(-1, gradients.width)

        def weights_at(picked: Any) -> Floats:
            return weights.array[picked, :] * (factors * stretches_at(picked) ** 2).reshape(-1, weights.width)

        name = f"{gradients.name}, once scaled,"
        return examples._replace(
            gradients=_table(name, DerivedRows(gradients.array, gradients_at), inputs),
            gradient_weights=_table(weights.name, DerivedRows(weights.array, weights_at), inputs),
        )

    def steepness(
        self, steps: Floats | float, examples: Examples[InputArray], rows: Rows | None, comm: Communicator
    ) -> Floats:
        """Return each output's root mean square change, as a row, if the inputs move by `steps` at random."""
        (gradients, weights), stretches_at = _tables(examples), self._stretches(examples.x)
        shape = self._architecture.outputs, self._architecture.inputs
        norms, totals = np.zeros((2, *shape))
        for span, block in gradients.blocks():
            shares = row_weights(examples.sample_weights, rows, span).mean(axis=1, keepdims=True)
            shares = (shares * (weights.array[span, :] > 0)).reshape(-1, *shape)
            changes = self._scaled(block) * stretches_at(span) * steps * np.sqrt(shares)
            unit = np.maximum(abs(changes).max(axis=0), 1e-300)  # so that no square overflows
            norms = np.hypot(norms, unit * np.linalg.norm(changes / unit, axis=0))
            totals += shares.sum(axis=0)
        norms, totals = np.hypot.reduce(comm.all_gather("gradients", norms)), comm.sum(totals)
        return np.hypot.reduce(norms / np.sqrt(np.where(totals > 0, totals, 1.0)), axis=1)[None]

    def _scaled(self, block: Floats) -> Floats:
        return (
            block.reshape(len(block), -1, self._architecture.inputs) * self._input_units / self._target_units
        )

    def _stretches(self, x: InputArray) -> Callable[[Any], Floats | float]:
        """Make the function that gives, for some rows, dx/du, where u is x or its scaled logarithm."""
        if not self._architecture.log_inputs:
            return lambda picked: 1.0
        logarithm: Any = self._architecture.placed[0].layer
        x, k = x.on_host(), np.array(logarithm.factors)

        def stretches_at(picked: Any) -> Floats:
            scaled = to_scaled(np, x.array[picked, :], self._scaling.inputs, np.float64)
            return np.divide(scaled, k, out=np.ones_like(scaled), where=k > 0)[:, None, :]

        return stretches_at


def _tables(examples: Examples[Any]) -> tuple[InputArray, InputArray]:
    found: Any = examples.gradients, examples.gradient_weights
    return found
