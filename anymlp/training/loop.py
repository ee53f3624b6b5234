"""The training loop: epochs, validation, and every reason to stop."""

import math
import time
from collections.abc import Callable

from ..data.dataset import Dataset
from ..state import State
from .descent import Descent
from .engines import choose
from .history import DivergenceError, History
from .options import Options
from .progress import Progress
from .runners import Accumulator, loss_accumulator
from .steps import Model
from .stopping import EarlyStopping


class Training:
    """One fit. It hands each new finite state to `publish`, so the network is whole at every moment."""

    def __init__(
        self,
        model: Model,
        options: Options,
        data: Dataset,
        validation: Dataset | None,
        state: State,
        publish: Callable[[State], None],
        started: float,
    ) -> None:
        self._options, self._data, self._validation = options, data, validation
        self._state, self._publish, self._started = state, publish, started

        def build(compiled: bool) -> tuple[Descent, Accumulator | None]:
            scorer = (
                None
                if validation is None
                else loss_accumulator(model, validation, state.parameters, compiled)
            )
            return Descent(model, options, data, state, compiled), scorer

        (self._descent, self._scorer), engine, reason = choose(options.engine, data.backend, build)
        self._history = History(engine=engine, engine_reason=reason)
        self._progress = Progress(options.progress, options.epochs, self._history)
        self._stopping = (
            EarlyStopping(options.patience, options.min_improvement) if options.patience else None
        )
        self._cut_short = False

    def run(self) -> History:
        history = self._history
        try:
            while history.stop_reason is None:
                before = self._state
                history.loss.append(self._train_epoch())
                self._review_epoch(before)
                history.stop_reason = self._stop_reason()
        finally:
            self._progress.close()
        if self._stopping:
            self._adopt(self._stopping.restore(self._state))
        return history

    def _train_epoch(self) -> float:
        total, rows, all_rows = 0.0, 0, self._data.count
        epoch = self._descent.epoch()
        try:
            for new_rows in epoch:
                rows += new_rows
                if rows == all_rows or self._is_out_of_time():
                    break
                self._progress.show(len(self._history.loss) + rows / all_rows)
                if self._descent.is_far_ahead:
                    total += self._settle()
        except KeyboardInterrupt:  # keep the steps that have finished
            state, loss = self._descent.settle()
            if math.isfinite(loss) and state.steps > self._state.steps:
                self._adopt(state)
            raise
        finally:
            epoch.close()
        self._cut_short = rows < all_rows
        return self._reported(total + self._settle(), rows, self._data)

    def _settle(self) -> float:
        state, loss = self._descent.settle()
        if not math.isfinite(loss):
            scaling = self._state.scaling
            advice = (
                "check the data's scaling"
                if scaling and scaling.inputs
                else "use standardize=True for scaling"
            )
            error = DivergenceError(
                f"training diverged in epoch {len(self._history.loss) + 1}: the loss or the weights became "
                f"NaN or infinite at the rate {self._descent.last_rate:g}. Lower the rate, or {advice}. "
                "The network keeps its last finite weights."
            )
            error.history = self._history
            raise error
        self._adopt(state)
        return loss

    def _adopt(self, state: State) -> None:
        self._state = state
        self._publish(state)

    def _reported(self, total: float, rows: int, data: Dataset) -> float:
        mean = total / rows
        return mean if self._options.reduction == "mean" else mean * data.count * data.mean_weight

    def _review_epoch(self, before: State) -> None:
        history = self._history
        # A full batch's loss is measured before its step, so it belongs to the state before.
        watched, state = history.loss[-1], before if self._descent.steps_per_epoch == 1 else self._state
        if self._scorer and self._validation:
            total = float(self._scorer(self._state.parameters, self._validation.blocks()))
            total = math.inf if math.isnan(total) else total
            watched, state = self._reported(total, self._validation.count, self._validation), self._state
            history.validation_loss.append(watched)
        if self._stopping:
            self._stopping.observe(watched, len(history.loss) - 1, state)
            history.best_epoch = self._stopping.best_epoch
        history.seconds = time.monotonic() - self._started
        self._progress.show(len(history.loss))

    def _stop_reason(self) -> str | None:
        options = self._options
        if options.callback and _is_true(options.callback(self._history)):
            return "callback"
        if self._stopping and self._stopping.exhausted:
            return "early_stopping"
        if len(self._history.loss) >= options.epochs and not self._cut_short:
            return "epochs"
        return "time_limit" if self._is_out_of_time() else None

    def _is_out_of_time(self) -> bool:
        limit = self._options.time_limit
        return limit is not None and time.monotonic() - self._started >= limit


def _is_true(answer: object) -> bool:
    """Only True, or an array's True, stops a fit: `lambda h: file.write(...)` returns a count."""
    return answer is True or ("bool" in str(getattr(answer, "dtype", "")) and bool(answer))
