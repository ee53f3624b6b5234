"""Online learning: `fit(epochs=1)` on one batch, as a `SingleStep` that the same call can take again."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from .. import backends, budget
from ..backends import Array, Backend, Namespace
from ..custom.guards import GuardedLoss
from ..data import in_step
from ..data.checks import check_fit_data, require_scalable
from ..data.dataset import Dataset, relative_weights, scale_on
from ..data.inputs import InputArray
from ..data.randomness import row_numbers
from ..data.sparse import SparseScaler
from ..distributed import ALONE
from ..engines import Arrays, Tables, next_power_of_two
from ..formulas.losses import BuiltInLoss, Likelihood, Loss
from ..formulas.objective import Examples, GradientScalars, LossAndGradient, Objective, gather
from ..formulas.scaling import Scaling
from ..inference import Network
from ..solvers.base import GradientSolver
from ..state import Model, State
from .accumulation import whole_batch_rows
from .freezing import frozen_names
from .history import History
from .loss_scale import is_measured, with_loss_scale
from .minibatch import batch_scalars, compiled_rows, dropout_keys
from .optimizer import Batches, BatchScalars
from .options import Options
from .rescaling import is_settled, with_updated_scaling
from .scaling import TrainingRows
from .single_step import SingleStep, can_compile, plain_matrix

Fit = TypeVar("Fit", bound=Callable[..., History])

# The arguments of `MLP.fit` that `OnlineFit.again` reads anew in each call.
_READ_AGAIN = frozenset({"sample_weight", "target_weight", "solver", "l2"})
# Those that it takes from the set-up. With any other argument that is not None, the call is set up anew.
_SET_UP = frozenset(
    {"loss", "epochs", "batch_size", "shuffle", "reduction", "dropout", "rescale", "progress", "engine"}
)
_NUMBERS = frozenset({int, float, np.float64})
_IMMUTABLE = _NUMBERS | {bool, str, BuiltInLoss, Likelihood}


def with_shortcut(whole_fit: Fit) -> Fit:
    """Decorate `MLP.fit`, so that a call like the last one takes its step with that call's set-up."""

    @functools.wraps(whole_fit)
    def fit(network: Any, X: Any, y: Any, **keywords: Any) -> History:
        model, call = network._model, _describe_call(keywords)
        if call and type(kept := model.single_step) is OnlineFit and kept.call == call:
            try:
                if model.backend.is_numpy:
                    history = kept.again(model, X, y, keywords)
                else:
                    with model.backend.active():
                        history = kept.again(model, X, y, keywords)
            except KeyboardInterrupt as interrupt:
                vars(interrupt)["result"] = History()
                raise
            if history is not None:
                return history
        model.end_single_steps()
        history = whole_fit(network, X, y, **keywords)
        if type(kept := model.single_step) is OnlineFit and call:
            kept.call = call
        return history

    return cast(Fit, fit)


def _describe_call(keywords: dict[str, Any]) -> list[Any] | None:
    """Describe a call's settings, so that equal ones need the same set-up. None if none can be kept."""
    solver = keywords.get("solver")
    call: list[Any] = [solver if type(solver) is str else type(solver)]
    for name, value in keywords.items():
        if value is None or (name in _SET_UP and type(value) in _IMMUTABLE):
            call += name, type(value), value  # True equals 1, but is no number of epochs
        elif name == "loss" and type(value) is Loss:  # `again` compares its formulas
            call += name, value.name, value.exact
        elif name in _READ_AGAIN:
            call.append(name)
        else:
            return None
    return call


def is_one_step(
    model: Model,
    options: Options,
    examples: Examples[InputArray],
    objective: Objective,
    datasets: list[Dataset],
) -> bool:
    """Whether a fit is one step on all its rows, with nothing to do before or after it."""
    data, solver = datasets[0], options.solver
    if options.epochs > 1 or datasets[1:] or data.comm.size > 1 or data.streamer or examples.gradients:
        return False
    extras = options.callback, options.checkpoint, options.patience, options.time_limit, options.input_rates
    if options.progress or objective.architecture.members or any(each is not None for each in extras):
        return False
    is_whole = data.count <= min(
        options.batch_size or data.count, whole_batch_rows(objective, data, data.row_entries)
    )
    return (
        is_whole
        and can_compile(model.engines[options.engine], solver)
        and isinstance(getattr(solver, "rate", None), float)
    )


def _gradient(
    fields: tuple[str, ...],
    xp: Namespace,
    objective: Objective,
    network: Network,
    tables: Tables,
    rows: Arrays,
    scalars: GradientScalars,
) -> tuple[LossAndGradient, Arrays]:
    """Check and scale a batch, whose `fields` the rows are, and return its loss and gradient."""
    batch, (inputs, targets) = (
        Examples(None, None)._replace(**dict(zip(fields, rows, strict=True))),
        network.scaling,
    )
    if batch.target_weights is not None:
        batch = batch._replace(
            target_weights=xp.astype(batch.target_weights, getattr(xp, objective.architecture.dtype))
        )
    y, probe = in_step.scaled_targets(xp, objective, batch, targets)
    if tables:  # of sparse inputs, which the host has checked and scaled
        x = gather(xp, tables, batch.ids).x
    else:
        x, x_probe = in_step.scaled_inputs(xp, objective.architecture, batch.x, inputs)
        probe = probe + x_probe
    batch = batch._replace(x=x, y=y, ids=None if batch.ids is None else batch.ids[:, None])
    units = Scaling(None, targets if objective.loss._takes_raw_targets else None)
    loss, gradient = objective.value_and_gradient(xp, network.parameters, batch, units, scalars)
    return LossAndGradient(loss + probe, gradient), ()


class OnlineFit:
    """The set-up of a fit of one step. Its batches are `Examples` of float matrices in the user's units."""

    call: list[Any] | None = None  # as `_describe_call` gives it
    _step: SingleStep

    def __init__(
        self, backend: Backend, objective: Objective, options: Options, data: Dataset, state: State
    ) -> None:
        """`data` is what a longer fit would make of the first batch."""
        architecture, scaling = objective.architecture, state.scaling or Scaling()
        self._objective, self._options, self._backend, self._start = objective, options, backend, state
        self._capacity, self._dropout_keys = (
            compiled_rows(objective, options, data),
            dropout_keys(state, options),
        )
        # Other counts of rows get other code, so that no result depends on the calls before.
        self._counts = range(next_power_of_two(data.count) // 2 + 1, self._capacity + 1)
        self._scaler = (
            None if data.row_entries is None else SparseScaler(architecture, backend, scaling.inputs)
        )
        self._ids = row_numbers(self._capacity, backend) if self._scaler or any(options.dropout) else None
        self._units = Scaling(
            scale_on(backend, scaling.inputs), data.units.targets or scale_on(backend, scaling.targets)
        )
        self._is_settled = not options.rescale and is_settled(state)
        self._measures_loss = objective.loss._takes_raw_targets and not is_measured(state, options.rescale)
        self._count, self._mean_weight = data.count, 1.0

    def first(self, model: Model, examples: Examples[InputArray]) -> History | None:
        """Compile the step, and take it on examples that have been checked, and have set the scaling."""
        options, state, (tables, batch) = self._options, self._start, self._from_checked(examples)
        assert isinstance(options.solver, GradientSolver)
        self._widths = (
            self._objective.architecture.inputs,
            examples.y.width,
            1,
            self._objective.architecture.outputs,
        )
        rows = self._rows(batch)
        fields = tuple(
            name for name, each in batch._replace(ids=self._ids)._asdict().items() if each is not None
        )
        batches = Batches(self._capacity, tables, self._units, rows, name=fields)
        engine, gradient_of = model.engines[options.engine], functools.partial(_gradient, fields)
        self._step = SingleStep(
            engine,
            self._objective,
            options.solver,
            state,
            gradient_of,
            batches,
            self._scalars(0, 1),
            (0, 1),
            1,
        )
        # While a stream's scaling keeps changing, the next call would only find that it needs a new set-up.
        is_steady = model.state.scaling is None or model.state.scaling is state.scaling
        history = self._take(model, tables, rows) if self._step.is_compiled else None
        if self._step.release(model) and history is not None and is_steady:
            model.single_step = self
        return history

    def again(self, model: Model, X: Any, y: Any, keywords: dict[str, Any]) -> History | None:
        """Repeat the fit on these rows. If they need a new set-up, change nothing and return None."""
        started, options, l2 = budget.clock(), self._options, keywords.get("l2", 0.0)
        if type(l2) not in _NUMBERS or not (0 < l2 < math.inf if options.has_penalty else l2 == 0):
            return None
        if type(old := self._objective.loss) is GuardedLoss and keywords["loss"] is not old.given:
            loss = GuardedLoss(keywords["loss"], old.outputs)
            loss.target_width, self._objective = old.target_width, self._objective._replace(loss=loss)
        if (
            not self._step.can_go_on(model, keywords.get("solver"), self._objective.loss)
            or type(self._step.solver.rate) is not float
        ):
            return None
        options.l2 = float(l2)
        given = X, y, keywords.get("sample_weight"), keywords.get("target_weight")
        tables = examples = None
        if (batch := self._from_plain(given)) is None:
            with self._backend.computing():
                if (examples := self._checked(given)) is None:
                    return None
                tables, batch = self._from_checked(examples)
        if not (rows := self._rows(batch)):
            return None
        if self._measures_loss or not self._is_settled:
            with np.errstate(all="ignore"):
                if not self._keeps_scaling(model, examples or _on_host(batch)):
                    return None
        history = self._take(model, tables, rows)
        if history is not None:
            history.seconds = budget.clock() - started
        return history

    def _from_plain(self, given: Sequence[Any]) -> Sequence[Array] | None:
        """Return the batch if all arguments are plain arrays of the right shapes. It reads no value."""
        batch: list[Array] = []
        count = -1
        for data, width in zip(given, self._widths):  # noqa: B905 (a keyword slows it)
            if data is not None or len(batch) < 2:
                if (data := plain_matrix(self._backend, data)) is None:
                    return None
                count = count if batch else len(data)
                if data.shape != (count, width):
                    return None
            batch.append(data)
        return batch if count in self._counts and not self._scaler else None

    def _checked(self, given: Sequence[Any]) -> Examples[InputArray] | None:
        """Return the examples if they are sound, and a new set-up would give them the same code."""
        start, scaler, dtype = self._start, self._scaler, self._objective.architecture.dtype
        try:
            examples, _, names = check_fit_data(
                Examples(*given), None, self._objective, self._backend, start.column_names
            )
        except ValueError:  # a new fit may take them, as with targets of another width for a user's loss
            return None
        x, entries = examples.x, examples.x.entries
        if names != start.column_names or x.rows not in self._counts or bool(scaler) != bool(entries):
            return None
        if scaler and entries:
            require_scalable(x, start.scaling and start.scaling.inputs, dtype)
            return examples if scaler.is_faster(entries) else None
        return examples

    def _from_checked(self, examples: Examples[InputArray]) -> tuple[Tables, Examples[Array]]:
        """Return the table of any sparse inputs, and the rest of the batch."""
        tables, sources = None, list[Any](examples[:4])
        if self._scaler and (entries := examples.x.entries):
            tables, sources[0] = Examples(self._scaler(entries), None), None
        return tables, Examples(*(each and each.whole() for each in sources))

    def _rows(self, batch: Sequence[Array]) -> Arrays:
        """Return the arrays that the compiled step takes, or none if the sample weights are unsound."""
        x, y, weights, target_weights = batch[:4]
        self._count, rows = len(y), [y] if x is None else [x, y]
        if weights is not None:
            with np.errstate(all="ignore"):
                weights = backends.to_host(weights).astype(np.float64, copy=False)
                self._mean_weight = weights.sum(axis=0).item() / len(y)
                if not (0 < self._mean_weight < math.inf and weights.item(weights.argmin()) >= 0):
                    return []
                rows.append(relative_weights(self._mean_weight, self._objective.architecture.dtype, weights))
        if target_weights is not None:
            rows.append(target_weights)
        if self._ids is not None:
            rows.append(self._ids[: len(y)])
        return rows

    def _keeps_scaling(self, model: Model, examples: Examples[InputArray]) -> bool:
        """Add the batch to the statistics that are still open, and return whether the scaling stays."""
        step, rescale, training = self._step, self._options.rescale, TrainingRows(examples, None, ALONE)
        state = with_updated_scaling(step.start, model, training, rescale, frozen_names(step.solver))
        if state.scaling is not step.start.scaling:
            return False
        if self._measures_loss:
            self._objective, state = with_loss_scale(
                self._objective, state, self._backend, *training, rescale
            )
            self._measures_loss = not is_measured(state, rescale)
        step.start, self._is_settled = state, not rescale and is_settled(state)
        return True

    def _scalars(self, first: int, steps: int) -> BatchScalars:
        keys = self._dropout_keys and self._dropout_keys(first, steps)
        return batch_scalars(self._objective, self._options, float(self._count), self._mean_weight, keys)

    def _take(self, model: Model, tables: Tables, rows: Arrays) -> History | None:
        options, count, loss_scale = self._options, self._count, self._objective.loss_scale
        is_sum = options.reduction == "sum"
        key = count, options.l2, loss_scale, is_sum and self._mean_weight
        if (taken := self._step.take(model, tables, rows, self._scalars, key)) is None:
            return None
        loss = taken[0] / count * count * self._mean_weight if is_sum else taken[0] / count
        return History([loss], [], [], [], [], "epochs", engine="compiled", loss_scale=loss_scale)


def _on_host(batch: Sequence[Array]) -> Examples[InputArray]:
    host = backends.host()
    opened: list[Any] = [None if a is None else InputArray("", host.put(a), host, host) for a in batch]
    return Examples(*opened)
