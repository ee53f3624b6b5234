"""Evaluates a network row by row: its predictions, its derivatives, a gradient passed back, and its trace."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from . import backends, trees
from .backends import Array, Backend, Namespace, nan_unless_finite
from .cores import core_count
from .data.checks import elements_in_a_block, require_one_piece, require_scalable, require_valid_inputs
from .data.dataset import scale_on
from .data.in_step import nan_if_bad_id
from .data.inputs import InputArray, SparseReader
from .data.sparse import Entries, SparseScaler
from .distributed import ALONE
from .engines import (
    Arrays,
    Engine,
    Operands,
    Scan,
    Step,
    StepKey,
    Tables,
    capacity_for,
    chunk_steps,
    operand_form,
    piece_rows,
)
from .formulas import propagation
from .formulas.architecture import Architecture
from .formulas.layers import Dense, Parameters
from .formulas.losses import Likelihood, Loss
from .formulas.objective import Examples, Objective, gather, in_units, targets_like
from .formulas.scaling import (
    Scale,
    Scaling,
    exact_dtype,
    hessian_to_user,
    jacobian_to_user,
    on_logits,
    to_scaled,
    to_user,
)
from .formulas.sparse import SparseMatrix
from .state import Model, State

_SMALL_BLOCK = 2**18  # elements: for a smaller block, asking a GPU for its free memory costs too much
_ELEMENTS_FOR_A_CORE, _ELEMENTS_FOR_A_DEVICE = 2**19, 2**28  # of the inputs and results of one block


class ResultNotFinite(ValueError):
    """A row of finite inputs has led to NaN or infinity."""


class Network(NamedTuple):
    """The arrays that a query reads, besides the rows."""

    parameters: Parameters
    scaling: Scaling


# formula(xp, architecture, network, x, *more) -> (results, gradient). x is scaled. Each result has a row for
# each row of x, and a gradient is summed over all rows.
Formula = Callable[..., tuple[Arrays, Parameters | None]]


class Query(NamedTuple):
    """Something to compute for each row."""

    name: str
    formula: Formula
    # to_user(xp, result, scaling, dtype), if the formula leaves its one result in scaled units.
    to_user: Callable[[Namespace, Array, Scaling, Any], Array] | None = None
    on_logits: bool = False  # whether the targets' scale is to apply to the last z
    by_member: bool = False  # whether it keeps the members apart, those that diverged included
    by_output: bool = False  # whether it takes a backward pass for each output
    by_input: bool = False  # whether it repeats those passes for each input, as a Hessian does
    sums_gradient: bool = False  # whether it also sums the gradient by the parameters
    refuses_overflow: bool = True  # whether a result that is not finite is an error
    loss: Loss | None = None  # the loss that the formula calls, if any


def _one_result(function: Callable[[Namespace, Architecture, Parameters, Array], Array]) -> Formula:
    return lambda xp, architecture, network, x: ([function(xp, architecture, network.parameters, x)], None)


def _values_to_user(xp: Namespace, values: Array, scaling: Scaling, dtype: Any) -> Array:
    return to_user(xp, values, scaling.targets, dtype)


def _rows_first(xp: Namespace, array: Array) -> Array:
    """Swap the axes of the members and the rows, if there are members."""
    return xp.permute_dims(array, (1, 0, 2)) if array.ndim == 3 else array


def _member_outputs(xp: Namespace, architecture: Architecture, parameters: Parameters, x: Array) -> Array:
    return _rows_first(xp, propagation.member_outputs(xp, architecture, parameters, x))


OUTPUTS = Query("outputs", _one_result(propagation.outputs), _values_to_user)
LOGITS = Query("logits", _one_result(propagation.logits), _values_to_user, on_logits=True)
MEMBER_OUTPUTS = Query("members", _one_result(_member_outputs), _values_to_user, by_member=True)
JACOBIAN = Query("jacobian", _one_result(propagation.jacobian), jacobian_to_user, by_output=True)
HESSIAN = Query("hessian", _one_result(propagation.hessian), hessian_to_user, by_output=True, by_input=True)


def _pass_back(
    xp: Namespace, architecture: Architecture, network: Network, x: Array, grad: Array, *, sums_gradient: bool
) -> tuple[Arrays, Parameters | None]:
    """Backpropagate from dE/d(outputs) to dE/dx, both in the user's units."""
    parameters, (inputs, targets) = network
    values = propagation.forward(xp, architecture, parameters, x)
    grad = xp.astype(grad, values[-1].dtype, copy=False)
    grad = grad if targets is None else grad * xp.astype(targets.deviation, grad.dtype)
    grad = xp.broadcast_to(grad, values[-1].shape)
    grads = propagation.backward_from_outputs(xp, architecture, parameters, values, grad, to_inputs=True)
    by_inputs = xp.mean(grads[0], axis=0) if architecture.members else grads[0]
    by_inputs = by_inputs if inputs is None else by_inputs / xp.astype(inputs.deviation, grad.dtype)
    gradient = propagation.gradients(xp, architecture, parameters, values, grads) if sums_gradient else None
    return [by_inputs], gradient


BACKWARD = Query("backward", functools.partial(_pass_back, sums_gradient=False))
BACKWARD_WITH_GRADIENT = Query(
    "gradient", functools.partial(_pass_back, sums_gradient=True), sums_gradient=True
)


class LayerTrace(NamedTuple):
    """What one dense layer computed for each row, as `MLP.trace` returns it.

    Each array has the shape (rows, units), or (members, rows, units).

    Attributes
    ----------
    z : array
        The layer's output, W x + c.
    a : array
        What the next layer with weights receives: z after any normalization, activation and residual
        connection. For the last layer it is the network's output.
    delta : array or None
        dE/dz, for the sum E of the rows' losses. It is None unless `trace` was given targets.

    Examples
    --------
    See `MLP.trace`.
    """

    z: Array
    a: Array
    delta: Array | None = None


def _trace(
    xp: Namespace, architecture: Architecture, network: Network, x: Array, *y: Array, loss: Loss | None
) -> tuple[Arrays, None]:
    """Return z, a and, with targets, δ of each dense layer. The last layer's are in the user's units."""
    parameters, units = network.parameters, network.scaling.targets
    values = propagation.forward(xp, architecture, parameters, x)
    z, grads = in_units(xp, values[-1], units), None
    if loss is not None:
        is_labelled = y[0].shape[-1] != architecture.outputs
        targets = targets_like(xp, xp.astype(y[0], xp.int32 if is_labelled else z.dtype), z)
        if isinstance(loss, Likelihood) and loss.output == "softmax":
            targets = targets / xp.sum(targets, axis=-1, keepdims=True)
        delta = Objective(architecture, loss).delta(xp, z, targets, units, 1.0)
        grads = propagation.backward(xp, architecture, parameters, values, delta)
        grads[-1] = delta if units is None else delta / units.deviation
    shown, results = [*values[:-1], z, architecture.output.value(xp, z)], []
    starts = architecture.with_weights
    for start, stop in zip(starts, [*starts[1:], len(values)], strict=True):
        if type(architecture.placed[start].layer) is Dense:
            results += [shown[start + 1], shown[stop], *([grads[start + 1]] if grads else [])]
    return [_rows_first(xp, each) for each in results], None


def trace(
    model: Model, engine: Engine, objective: Objective, x: InputArray, y: InputArray | None
) -> list[LayerTrace]:
    used, architecture = objective.loss if y else None, model.architecture
    if not architecture.dense:
        return []
    if used:
        require_one_piece(objective, ALONE, x.rows, piece_rows(architecture, model.backend), "data sets")
    query = Query(
        "trace",
        functools.partial(_trace, loss=used),
        on_logits=True,
        by_member=True,
        refuses_overflow=False,
        loss=used,
    )
    results, _ = Evaluator(model, model.state, query)(engine, x, *filter(None, [y]))
    arrays, count = [_rows_first(x.caller_backend.xp, each) for each in results], 3 if y else 2
    return [LayerTrace(*arrays[start : start + count]) for start in range(0, len(arrays), count)]


class Totals(NamedTuple):
    """The carry of a query."""

    probe: Any  # 0 while all inputs, before and after scaling, and all results were finite, and NaN otherwise
    gradient: Parameters | None


def query_step(
    query: Query, architecture: Architecture, result_dtype: str, is_scaled: bool = False
) -> Step[Totals | None, Network, None]:
    """Make the step that answers a query: scale, run the network, and return to the user's units.

    With `is_scaled`, the caller converts the units. Without a carry, the step checks nothing. With tables,
    its rows are indices into a sparse table, which is scaled already.
    """

    def step(
        xp: Namespace, totals: Totals | None, network: Network, tables: Tables, rows: Arrays, _: None
    ) -> tuple[Totals | None, Arrays]:
        dtype, scale = getattr(xp, architecture.dtype), None if is_scaled else network.scaling.inputs
        if tables:
            x: Array = SparseMatrix(xp, gather(xp, tables, rows[0]).x, architecture.inputs)
        else:
            x = to_scaled(xp, rows[0], scale, getattr(xp, architecture.input_dtype))
        results, gradient = query.formula(xp, architecture, network, x, *rows[1:])
        if query.to_user and not is_scaled:
            results = [query.to_user(xp, results[0], network.scaling, getattr(xp, result_dtype))]
        if totals is not None:
            checked = x if scale is None else x * 0 * xp.astype(rows[0], dtype, copy=False)
            gradient = (
                totals.gradient
                and gradient
                and propagation.add_gradients(xp, architecture, totals.gradient, gradient)
            )
            probe = totals.probe + nan_unless_finite(xp, xp.astype(checked, dtype, copy=False), (-2, -1))
            if architecture.id_counts:  # a trace, a Hessian or an activation can lose the NaN of a bad id
                probe = probe + nan_if_bad_id(xp, architecture, rows[0])
            if query.refuses_overflow:
                probe = probe + nan_unless_finite(xp, xp.astype(results[0] * 0, dtype, copy=False))
            totals = Totals(probe, gradient)
        return totals, results

    return step


def without_diverged(
    architecture: Architecture, backend: Backend, state: State
) -> tuple[Architecture, Parameters]:
    """Return the network without the members that have diverged."""
    if not state.diverged:
        return architecture, state.parameters
    kept = backend.put(np.delete(np.arange(architecture.members or 1), state.diverged))
    parameters = trees.map_leaves(lambda array: backend.xp.take(array, kept, axis=0), state.parameters)
    return architecture.replace(members=kept.shape[0]), parameters


def _result_dtype(query: Query, dtype: str, scaling: Scaling) -> str:
    """Return `dtype`, or "float64" if the query's results need it in the user's units."""
    inputs, targets = scaling
    if query.to_user is _values_to_user:
        return exact_dtype(dtype, targets)
    # A derivative has no offset, and the unit of a target divided by that of an input, once for each order.
    run = np.max(inputs.deviation, where=np.isfinite(inputs.deviation), initial=0.0) if inputs else 0.0
    with np.errstate(all="ignore"):
        unit = (targets.deviation if targets else np.ones(1)) / (run or 1.0) ** (1 + query.by_input)
        found = exact_dtype(dtype, Scale(np.zeros(1), unit))
    if found != dtype and query in (BACKWARD, BACKWARD_WITH_GRADIENT):  # these compute in the user's units
        raise ValueError("this network's derivatives are too small for float32: use net.to(dtype='float64')")
    return found


class Evaluator:
    """Answers one query about one state of a model. Any number of threads may call it at once."""

    _network: Network
    _scaling: Scaling  # on the host
    _zero: Array
    _dtype: str  # of the results
    # The idle scans of earlier calls, by the engine's name, the dtype of x, the batch size and `checks`.
    _kept: dict[tuple[str, Any, int, bool], list[Scan[Any, Network, None]]]

    def __init__(self, model: Model, state: State, query: Query, earlier: "Evaluator | None" = None) -> None:
        """Reuse the scaling and the scans of the `earlier` evaluator of this query, if they still apply."""
        architecture, backend = model.architecture, model.backend
        self.state, self._query, self._backend, parameters = state, query, backend, state.parameters
        if not query.by_member:
            architecture, parameters = without_diverged(architecture, backend, state)
        self._architecture, self._passes = architecture, architecture.outputs if query.by_output else 1
        self._passes *= architecture.inputs if query.by_input else 1
        if earlier and earlier._architecture is architecture and earlier.state.scaling is state.scaling:
            self._scaling, self._dtype, self._kept = earlier._scaling, earlier._dtype, earlier._kept
            self._network, self._zero = Network(parameters, earlier._network.scaling), earlier._zero
            self._piece_rows: int = earlier._piece_rows
            return
        backend.require_no_capture()
        self._piece_rows = max(1, piece_rows(architecture, backend) // self._passes)
        scaling = state.scaling or Scaling()
        self._scaling = on_logits(scaling, architecture.output.kind) if query.on_logits else scaling
        self._network = Network(parameters, Scaling(*(scale_on(backend, scale) for scale in self._scaling)))
        self._dtype = _result_dtype(query, architecture.dtype, self._scaling)
        self._kept, self._zero = {}, backend.put(np.zeros((), architecture.dtype))
        backend.finish()  # a call that does not wait may follow on any stream

    def again(self, X: Array, engine: str, checks: bool) -> Array | None:
        """Take the fast path for a few rows in the backend's array type: reuse an earlier call's scan.

        That code verifies the shape and finds values that are not finite. In any other case, errors included,
        it returns None and the caller takes `__call__`, whose overhead is ten times a small network's work.
        """
        try:
            X = X[None] if X.ndim == 1 and self._architecture.inputs > 1 else X
            if len(X) > self._piece_rows:
                return None
            batch_size = capacity_for(len(X), self._architecture, self._backend, self._piece_rows)
            idle = self._kept[engine, X.dtype, batch_size, checks]
            scan = idle.pop()
        except (LookupError, TypeError):
            return None
        try:
            scan.bind(self._network)
            (result,) = scan.run((X,), None)
        except ValueError:
            result = None
        if checks and scan.peek().probe:
            scan.clear(scan.peek().probe)
            result = None
        idle.append(scan)
        return result

    def __call__(
        self,
        engine: Engine,
        x: InputArray,
        *more: InputArray,
        checks: bool = True,
        used: list[Any] | None = None,
    ) -> tuple[Arrays, Parameters | None]:
        """Return the results, in the kind of array that x came in, and the gradient if it is summed.

        `checks` says whether to refuse values that are not finite. During a capture, `used` receives the
        objects whose memory the call reads.
        """
        query, backend, architecture = self._query, self._backend, self._architecture
        may_stay_sparse = isinstance(x.array, SparseReader) and query.to_user is _values_to_user
        if may_stay_sparse and self._sparse_scaler.is_faster(entries := x.array.unordered_entries):
            return self._on_sparse_rows(engine, x, entries, checks), None
        # Large offsets need float64. If the backend has none, the host does the scaling.
        on_host = not backend.has_float64 and x.backend.is_numpy
        batch_size = capacity_for(x.rows, self._architecture, backend, self._piece_rows)
        block_rows = self._block_rows(x, batch_size)
        blocks = zip(
            *(self._blocks(each, block_rows, on_host and each is x) for each in (x, *more)), strict=True
        )
        summed = architecture.trained if query.sums_gradient else ()
        trained = {name: self._network.parameters[name] for name in summed}
        rows, totals = next(blocks), Totals(self._zero, trained or None) if checks else None
        step: Step[Any, Network, None] = query_step(query, architecture, self._dtype_on(backend), on_host)
        name = query.name, self._dtype, checks, operand_form(self._network.scaling, rows)
        example = Operands(totals, self._network, None, rows, None)
        key = StepKey(name, architecture, query.loss)
        scan: Scan[Any, Network, None] = engine.scan(step, lambda: example, batch_size, key)
        scan.load_zeros(totals)
        scan.bind(self._network)
        if used is not None:
            if scan.engine != "compiled":
                cause = scan.reason or "engine='array' was chosen"
                raise RuntimeError(f"a capture needs the compiled engine, but {cause}")
            used += [scan, self._network]

        def results(rows: Arrays | None) -> Iterator[Iterable[Array]]:
            while rows:
                found = scan.run(rows, None)
                yield (
                    [self._to_user_on_host(found[0])]
                    if on_host and query.to_user
                    else map(x.backend.put, found)
                )
                rows = next(blocks, None)

        joined = x.backend.join_each(results(rows), x.rows)
        is_suspect = checks and float(scan.peek().probe) != 0
        if is_suspect:
            require_scalable(x, self._scaling.inputs, architecture.dtype)
            require_valid_inputs(x, architecture)
        if is_suspect or (checks and on_host):  # the probe does not see the host's scaling
            self._require_finite(joined[0])
        gradient = scan.carry().gradient if query.sums_gradient else None
        scan.release(stay_bound=True)
        if scan.idle is not None and not architecture.guards:
            self._kept[engine.name, rows[0].dtype, batch_size, checks] = scan.idle
        if x.backend.name != x.caller_backend.name:
            joined = [*map(x.caller_backend.take_back, joined)]
        return joined, gradient

    @functools.cached_property
    def queued(self) -> backends.QueuedWork:
        """The calls on a GPU that have not been waited for."""
        return backends.QueuedWork(self._network, self._kept)

    @functools.cached_property
    def _sparse_scaler(self) -> SparseScaler:
        return SparseScaler(self._architecture, self._backend, self._scaling.inputs)

    def _on_sparse_rows(self, engine: Engine, x: InputArray, entries: Entries, checks: bool) -> Arrays:
        architecture, backend, scaler = self._architecture, self._backend, self._sparse_scaler
        if not (is_in_range := scaler.is_in_range(entries)) and checks:
            require_scalable(x, self._scaling.inputs, architecture.dtype)
        # Sorting can take longer than the product, in which duplicates add up by themselves.
        table = scaler(entries if is_in_range and not len(scaler.centred) else x.array.entries)
        order = backend.xp.arange(x.rows, dtype=np.int32)
        rows = batch_size = capacity_for(x.rows, self._architecture, backend, self._piece_rows)
        if x.rows > batch_size:
            rows *= chunk_steps(architecture, backend, batch_size, "compiled", entries=table.row_entries)
        step: Step[Any, Network, None] = query_step(self._query, architecture, self._dtype)
        name = self._query.name, self._dtype, operand_form(self._network.scaling, table)
        example = Operands(None, self._network, Examples(table, None), [order], None)
        scan = engine.scan(step, lambda: example, batch_size, StepKey(name, architecture))
        scan.load(None)
        scan.bind(self._network, example.tables)
        blocks = (scan.run([order[start : start + rows]], None) for start in range(0, x.rows, rows))
        results = x.backend.join_each((map(x.backend.put, each) for each in blocks), x.rows)
        scan.release()
        if checks:
            self._require_finite(results[0])
        return results

    def _require_finite(self, result: Array) -> None:
        """Raise an error that names the first row whose result is NaN or infinite, if there is one."""
        if not self._query.refuses_overflow or (is_finite := np.isfinite(backends.to_host(result))).all():
            return
        if self._query.by_member:  # a member that has diverged must not hide the others
            is_finite = np.delete(is_finite, self.state.diverged, axis=1)
        dtype = self._architecture.dtype
        cure = ": check that row, or call this on net.to(dtype='float64')" if dtype == "float32" else ""
        for row in np.nonzero(~is_finite)[0][:1]:
            raise ResultNotFinite(f"the result for row {row} of X overflows {dtype}, or is undefined{cure}")

    def _dtype_on(self, backend: Backend) -> str:
        return self._dtype if backend.has_float64 else "float32"

    def _block_rows(self, x: InputArray, batch_size: int) -> int:
        """Return the rows to hand to the engine at a time."""
        if x.rows <= batch_size and not self._backend.is_cupy:
            return x.rows
        row_elements = self._architecture.unit_count * self._passes
        steps = chunk_steps(self._architecture, self._backend, batch_size * self._passes, "compiled")
        widths = x.width * self._passes + self._architecture.outputs * (self._architecture.members or 1)
        elements = _ELEMENTS_FOR_A_CORE * core_count() if self._backend.on_host else _ELEMENTS_FOR_A_DEVICE
        rows = batch_size * min(steps, max(1, elements // (batch_size * widths)))
        if self._backend.is_cupy and min(rows, x.rows) * row_elements > _SMALL_BLOCK:
            rows = int(np.clip(elements_in_a_block(self._backend) // row_elements, 1, rows))
        return rows

    def _blocks(self, array: InputArray, rows: int, scales: bool) -> Iterator[Array]:
        for _, block in array.blocks(rows):
            if scales:
                with np.errstate(all="ignore"):
                    block = to_scaled(np, block, self._scaling.inputs, self._architecture.input_dtype)
            yield self._backend.put(block, None if self._backend.has_float64 else "float32")

    def _to_user_on_host(self, result: Array) -> Array:
        assert self._query.to_user
        with np.errstate(all="ignore"):
            return self._query.to_user(np, backends.host().copy(result), self._scaling, self._dtype)
