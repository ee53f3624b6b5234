"""The training loop: epochs, validation, and every reason to stop."""

import math
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import to_host
from ..data.dataset import Dataset
from ..formulas.fingerprints import calls_now, is_alike
from ..formulas.losses import BuiltInLoss
from ..schemas import as_json
from ..solvers.search import SearchSolver
from ..state import State
from . import members
from .checkpoints import Checkpoints, Standing
from .descent import Descent
from .drivers import Driver, Settled
from .engines import choose
from .history import DivergenceError, History
from .options import Options
from .progress import Progress
from .runners import Accumulator, loss_accumulator, require_one_pass
from .search import Search
from .steps import Model
from .stopping import EarlyStopping

Losses = NDArray[np.float64]  # one for each member, or a single one
_SUSPECT_GROWTH = 100  # of the loss: the last step may then have gone over the edge


class StateHolder(NamedTuple):
    """How a fit reads and replaces its network's state."""

    read: Callable[[], State]
    publish: Callable[[State], None]


class Training:
    """One fit. It hands each new finite state to the network, which is therefore whole at every moment."""

    def __init__(
        self,
        model: Model,
        options: Options,
        datasets: tuple[Dataset, Dataset | None],
        standing: Standing,
        network: StateHolder,
        checkpoints: Checkpoints | None,
    ) -> None:
        self._model, self._options, (self._data, self._validation) = model, options, datasets
        self._network, self._checkpoints, self._history = network, checkpoints, standing.history
        self._backend, self._members = self._data.backend, model.architecture.members
        self._team = self._data.whole.team
        self._earlier_seconds, self._stopping = standing.history.seconds, standing.stopping
        if self._validation:
            require_one_pass(model, self._validation, "validation sets")
        self._history.loss_scale = model.loss_scale
        self._put_on_engine(standing.state)
        if options.patience and not self._stopping:
            self._stopping = EarlyStopping.start(self._members or 1, self._state)
        self._progress = Progress(False if self._team.rank else options.progress, options, self._history)
        self._cut_short = False

    def _put_on_engine(self, state: State) -> None:
        """Make the steps that go on from this state, with the user's formulas as they are now."""
        model, options, history = self._model, self._options, self._history

        def build(compiled: bool) -> tuple[Driver, Accumulator | None]:
            held_out = self._validation
            scorer = loss_accumulator(model, held_out, state.parameters, compiled) if held_out else None
            solver, start = options.solver, (self._data, state, len(history.loss), compiled)
            if isinstance(solver, SearchSolver):
                return Search(model, solver, options.l2, *start), scorer
            return Descent(model, solver, options, *start), scorer

        (self._driver, self._scorer), history.engine, history.engine_reason = choose(
            options.engine, self._backend, build
        )
        self._team.require_same({"engine": history.engine}, is_alike)
        self._state = self._driver.start
        self._calls = self._calls_now()

    def _calls_now(self) -> list[str | None]:
        """Only a callback can change the user's formulas during a fit."""
        return calls_now(self._model.architecture, self._model.loss) if self._options.callback else []

    def run(self) -> History:
        history = self._history
        try:
            while history.stop_reason is None:
                before = self._state
                self._review_epoch(self._train_epoch(), before)
                history.stop_reason = self._stop_reason()
                if history.stop_reason and not self._members:
                    self._check_last_step(before)
                if self._checkpoints and not self._cut_short:
                    standing = Standing(self._state, history, self._stopping)
                    self._checkpoints.offer(standing, self._driver.steps_done, self._final)
        except DivergenceError:
            if self._stopping and not self._members:
                self._adopt(self._stopping.restore(self._backend, self._state))
            raise
        finally:
            self._progress.close()
            if self._checkpoints:
                self._checkpoints.flush()
        final = self._final(self._state, self._stopping)
        self._adopt(final._replace(diverged=self._team.broadcast("failed members", lambda: final.diverged)))
        return history

    def _final(self, state: State, stopping: EarlyStopping | None) -> State:
        """What the network is left with if the fit ends here."""
        state = stopping.restore(self._backend, state) if stopping else state
        if self._members:
            state = _with_diverged(state, members.run_away(self._model, self._data, state))
        return state

    def _train_epoch(self) -> Losses:
        total: Any = 0.0
        rows, epoch, wait_for_device = 0, self._driver.epoch(), self._backend.throttle()
        try:
            for new_rows in epoch:
                rows += new_rows
                if rows == self._data.whole.rows:
                    break
                wait_for_device()
                if self._is_out_of_time():
                    break
                self._progress.show(len(self._history.loss) + rows / self._data.whole.rows)
                if self._driver.is_far_ahead:
                    total = total + self._settle()
        except KeyboardInterrupt:  # keep the steps that have finished
            settled = self._driver.settle()
            if settled.is_finite and settled.state.steps > self._state.steps:
                self._adopt(settled.state._replace(diverged=self._state.diverged))
            raise
        finally:
            epoch.close()
        self._cut_short = rows < self._data.whole.rows
        return self._reported(total + self._settle(), rows, self._data)

    def _settle(self) -> Losses:
        settled = self._driver.settle()
        # Unlike processors round differently, and the ranks must not part over that.
        settled = settled._replace(losses=self._team.all_gather("losses", settled.losses)[0])
        state = settled.state._replace(diverged=self._state.diverged)
        if state.diverged or not settled.is_finite:
            state = self._without_failures(settled._replace(state=state))
        self._adopt(state)
        return settled.losses

    def _without_failures(self, settled: Settled) -> State:
        """Members that have failed stay at their last finite weights. If all have, the fit has."""
        failed = members.not_finite(self._backend, settled.state) | ~np.isfinite(settled.losses)
        failed[list(self._state.diverged)] = True
        counts = failed & ~self._has_stopped()  # a member that has stopped will get its best weights back
        if counts.all():
            raise self._divergence(len(self._history.loss) + 1)
        state = members.select(self._backend, failed, self._state, settled.state)
        self._driver.go_on_from(state)
        return _with_diverged(state, counts)

    def _check_last_step(self, before: State) -> None:
        losses = self._history.loss
        if losses[-1] > _SUSPECT_GROWTH * abs(min(losses)):
            scorer = loss_accumulator(self._model, self._data, self._state.parameters, False)
            if not np.isfinite(scorer.on_host(self._state.parameters, self._data.blocks())).all():
                self._history.stop_reason = None
                self._adopt(before)
                raise self._divergence(len(losses))

    def _divergence(self, epoch: int) -> DivergenceError:
        scaling, rate = self._state.scaling, self._driver.last_rate
        advice = (
            "check the data's scaling" if scaling and scaling.inputs else "use standardize=True for scaling"
        )
        cause = (
            f". Please {advice}" if rate is None else f" at the rate {rate:g}. Lower the rate, or {advice}"
        )
        if scaling and scaling.targets and not isinstance(self._model.loss, BuiltInLoss):
            cause += (
                f", or see that your loss does not overflow {self._model.architecture.dtype} in your units"
            )
        error = DivergenceError(
            f"training diverged in epoch {epoch}: the loss or the weights became NaN or infinite{cause}. "
            "The network keeps its last finite weights, but a new network is the better start."
        )
        error.history = self._history
        return error

    def _adopt(self, state: State) -> None:
        self._state, self._history.diverged = state, list(state.diverged)
        self._history.l2 = state.solver.numbers.get("l2") if state.solver else None
        self._network.publish(state)

    def _reported(self, total: Losses, rows: int, data: Dataset) -> Losses:
        mean = total / rows
        return mean if self._options.reduction == "mean" else mean * data.whole.rows * data.whole.mean_weight

    def _review_epoch(self, losses: Losses, before: State) -> None:
        history, options = self._history, self._options
        self._note(losses, history.loss, history.member_loss)
        state = before if self._driver.loss_precedes_step else self._state
        if self._scorer and self._validation:
            total = self._scorer.on_host(self._state.parameters, self._validation.blocks())
            losses = self._reported(
                np.where(np.isnan(total), math.inf, total), self._validation.whole.rows, self._validation
            )
            self._note(losses, history.validation_loss, history.member_validation_loss)
            state = self._state
        if self._stopping and options.patience:
            self._stopping = self._stopping.observe(
                self._backend, losses, len(history.loss) - 1, state, options.patience, options.min_improvement
            )
            best = self._stopping.best_epoch.tolist()
            history.best_epoch = best if self._members else best[0]
        history.seconds = self._earlier_seconds + time.monotonic() - options.started
        self._progress.show(len(history.loss))

    def _note(self, losses: Losses, means: list[float], rows: list[list[float]]) -> None:
        if self._members:
            rows.append(losses.tolist())
            counted = np.delete(losses, self._state.diverged)
            losses = np.median(counted, keepdims=True)  # one runaway member would swamp a mean
        means.append(losses.item())

    def _has_stopped(self) -> members.Flags:
        if self._stopping is None or self._options.patience is None:
            return np.zeros(self._members or 1, bool)
        return self._stopping.stale_epochs >= self._options.patience

    def _stop_reason(self) -> str | None:
        options, own_reason, message = self._options, self._driver.stop_reason, self._driver.message
        asks_to_stop = bool(options.callback and _is_true(options.callback(self._history)))
        if self._team.size > 1:
            self._team.require_same({"solver": as_json(options.solver)}, is_alike)
        has_changed = self._follow_callback()
        if any(self._team.all_gather("the callback", asks_to_stop)):
            return "callback"
        if own_reason and not has_changed:
            self._history.message = message
            return own_reason
        if self._stopping and self._has_stopped().all():
            return "early_stopping"
        if len(self._history.loss) >= options.epochs and not self._cut_short:
            return "epochs"
        return "time_limit" if self._cut_short or self._is_out_of_time() else None

    def _follow_callback(self) -> bool:
        """Take up the weights that a callback has set on any rank, and changes to the user's formulas."""
        state, calls = self._network.read(), self._calls_now()
        changes = self._team.all_gather("changes", (state is not self._state, calls != self._calls))
        if not any(map(any, changes)):
            return False
        if state.summaries is not self._state.summaries:
            raise ValueError(
                "a callback has fitted the network that is being fitted, and changed its scaling"
            )
        if self._team.size > 1:
            offered = None if state is self._state else state.moved(to_host)
            if first := next(filter(None, self._team.all_gather("the callback's weights", offered)), None):
                state = first.moved(self._backend.put)
        self._put_on_engine(state._replace(run=self._state.run))
        self._adopt(self._state)
        if self._stopping and (self._scorer or not self._driver.loss_precedes_step):
            self._stopping = self._stopping.revised(self._backend, len(self._history.loss) - 1, self._state)
        return True

    def _is_out_of_time(self) -> bool:
        limit = self._options.time_limit
        return limit is not None and any(
            self._team.all_gather("the time", time.monotonic() - self._options.started >= limit)
        )


def _with_diverged(state: State, flags: members.Flags) -> State:
    return state._replace(diverged=tuple(sorted({*state.diverged, *np.flatnonzero(flags).tolist()})))


def _is_true(answer: object) -> bool:
    """Only True, or an array's True, stops a fit: `lambda h: file.write(...)` returns a count."""
    return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))
