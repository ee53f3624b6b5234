"""Trains the networks of a table model, one after another. Each has a member for each fold of the rows.

A network takes the inputs' importances from the one before it, and gives the important inputs a larger
learning rate. Member k takes them only from the earlier member k, so that its fold stays unseen.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..estimators.inputs import take_rows
from ..network import MLP
from ..toolkit import Budget, backends, find_activation, first_layer_factor, one_blas_thread, sample_rows
from ..training.history import History
from . import recipe
from .features import FloatArray
from .recipe import NetworkConfig
from .task import LearningTask

_INPUT_WEIGHT_SCALE = 0.1  # the first layer starts small, so that irrelevant inputs add little noise
_FULL_RATE_INPUTS = 4096  # with more inputs their rate falls, or one step would change z too much
_SAMPLE_ROWS, _JACOBIAN_ELEMENTS = 256, 2**20
_WEIGHTS_PER_SECOND = 2e6  # that one core can initialise and train for a few steps
_MIN_UNITS = 4
_CHECK_GROWTH = 1.4  # the ratio between successive epochs at which the held-out loss is checked
_PATIENCE, _MIN_STEPS = 2, 40  # training stops after 2 checks without a gain, but not before step 40
_TRAINING_SHARE = 0.93  # of a time limit: the rest is for calibration and importances
# The share of the remaining time that a main network may take, and that a probe may take.
_TIME_SHARE, _PROBE_TIME_SHARE = 0.8, 0.2
_COMPILE_SECONDS = 0.3  # added to a probe's time
_PROBES_IN_A_FIT = 20  # a fit's time at the effort 1, in units of one probe's time
Show = Callable[[float], None]  # moves the progress bar to a share of one network's epochs


class TrainedNetwork(NamedTuple):
    """A network at its best epoch, with its out-of-fold logits and their mean loss."""

    network: MLP
    logits: FloatArray
    loss: float
    # Each fold's logits at the epoch that is best on the other folds. So that choice does not bias them.
    nested_logits: FloatArray
    epochs: int


class BestEpoch:
    """Checks a network as it trains, and keeps the epoch with the lowest held-out loss."""

    def __init__(self, network: MLP, task: LearningTask, activation: str) -> None:
        self._network, self._task, self._activation = network, task, activation
        self._lowest_of_others = np.full(task.members, math.inf)
        self._nested = task.baseline_logits().copy()
        self.best: TrainedNetwork | None = None
        self.stale_checks = 0

    def check(self, epochs: int) -> TrainedNetwork:
        """Compute the held-out loss of the current weights, and return the best network so far."""
        task, outputs = self._task, len(self._task.baseline)
        (*weights, last), (*biases, bias) = self._network.weights, self._network.biases
        # The copy drops the auxiliary outputs.
        weights, biases = [*weights, last[:, :outputs, :]], [*biases, bias[:, :outputs]]
        copy = MLP.from_weights(weights, biases, activation=self._activation, output=task.output, seed=0)
        logits = task.held_out_logits(copy)
        losses = task.fold_losses(logits)
        loss = float(losses.sum())
        is_lower = loss - losses < self._lowest_of_others
        np.copyto(self._nested, logits, where=is_lower[task.folds, None])
        self._lowest_of_others[is_lower] = (loss - losses)[is_lower]
        self.stale_checks += 1
        if not self.best or loss < self.best.loss:
            self.best, self.stale_checks = TrainedNetwork(copy, logits, loss, self._nested, epochs), 0
        return self.best


class NetworkTrainer:
    """Trains a fit's networks within its budget.

    After Ctrl-C it trains no more, and keeps the exception as `interruption`, so that the fit can make a
    model of the finished networks before it raises.
    """

    def __init__(self, backend: backends.Backend, seed: int, effort: float, budget: Budget) -> None:
        self.backend, self.random, self._effort = backend, np.random.default_rng(seed), effort
        self._budget = budget
        self.interruption: KeyboardInterrupt | None = None
        self.start_stage(0, 1)

    @property
    def seconds_left(self) -> float:
        """The time that the fit has left for training."""
        return self._budget.remaining(_TRAINING_SHARE)

    def start_stage(self, index: int, count: int, reserves: bool = False) -> None:
        """Begin one of several models in a fit. It gets half the time that is left, or the last one all.

        It `reserves` a share of that time for `train_best_again`.
        """
        now, seconds = self._budget.elapsed, self.seconds_left / min(2, count - index)
        self._deadline, self._stage_end = now + (_TIME_SHARE if reserves else 1) * seconds, now + seconds
        self._bar_span = index / count, (index + 1) / count

    def train_all(self, task: LearningTask) -> list[TrainedNetwork]:
        """Train each network of the recipe that time allows."""
        finished: list[TrainedNetwork] = []
        try:
            finished.extend(self._train_in_turn(task))
        except KeyboardInterrupt as interruption:
            if not finished:
                raise
            self.interruption = interruption
        return finished

    def _train_in_turn(self, task: LearningTask) -> Iterator[TrainedNetwork]:
        rows, inputs = task.features.shape
        sample = take_rows(task.features, sample_rows(rows, _SAMPLE_ROWS))
        configs, rates = recipe.network_configs(rows, self._effort), np.ones((task.members, inputs))
        baseline, lowest, first_seconds = task.fold_losses(task.baseline_logits()).sum(), math.inf, 0.0

        def show(share: float) -> None:
            ends = np.cumsum([0, *(config.work(inputs) for config in configs)])
            text = f"network {index + 1}" + (f", held-out loss {lowest:.4g}" if index else "")
            self._show(np.interp(index + share, range(len(ends)), ends / ends[-1]), text)

        for index, config in enumerate(configs):
            started = self._budget.elapsed
            seconds = self._deadline - started
            if index and (seconds <= first_seconds or lowest > config.max_loss * float(baseline)):
                break
            if config.is_probe and index and _PROBE_TIME_SHARE * seconds < first_seconds:
                continue
            allowed = _PROBE_TIME_SHARE * seconds + _COMPILE_SECONDS if config.is_probe else math.inf
            seconds = min(allowed, _TIME_SHARE * seconds)
            trained = self._train(task, _narrowed_to_fit(config, rates.size, seconds), rates, seconds, show)
            if trained.loss < lowest:
                self._best = trained, config._replace(epochs=trained.epochs, keeps_best=False), rates.mean(0)
            yield trained
            if config.focus == 1 and index < len(configs) - 1:
                rates = _importance(trained.network, sample)
            taken = self._budget.elapsed - started
            lowest, first_seconds = min(lowest, trained.loss), first_seconds or taken
            if config.is_probe and self._effort > 1:  # large networks, cut short, do worse than small ones
                affordable = (self._deadline - self._budget.elapsed) / (_PROBES_IN_A_FIT * taken + 1e-9)
                effort = min(self._effort, max(1, affordable))
                configs[index + 1 :] = recipe.network_configs(rows, effort)[index + 1 :]

    def train_one(self, task: LearningTask, config: NetworkConfig, rates: FloatArray) -> TrainedNetwork:
        """Train one network in the time that is left. With none left, it predicts the baseline."""
        seconds = self._deadline - self._budget.elapsed
        config = _narrowed_to_fit(config, rates.size, seconds)
        if seconds > 0 and not self.interruption:
            try:
                return self._train(task, config, rates, seconds, lambda _: self._show(1, "calibrating"))
            except KeyboardInterrupt as interruption:
                self.interruption = interruption
        return BestEpoch(self._new_network(task, config, rates), task, config.activation).check(0)

    def train_best_again(self, task: LearningTask) -> tuple[FloatArray, FloatArray] | None:
        """Train the latest best network again, in the same way but on this task's folds.

        Returns the out-of-fold logits of both, or None if the time did not suffice.
        """
        (best, config, rates), self._deadline = self._best, self._stage_end
        # Single inputs' rates would tell which values of a column had unusual targets, so they are pooled.
        columns = np.searchsorted(task.layout.ends, np.arange(len(rates)), "right")
        pooled = np.sqrt(np.bincount(columns, rates**2)[columns] / np.bincount(columns)[columns])
        again = self.train_one(task, config, np.tile(pooled, (task.members, 1)))
        return (best.logits, again.logits) if again.epochs == config.epochs else None

    def _show(self, share: float, text: str) -> None:
        """Move the progress bar to this share of the current stage."""
        if self._budget.shows_bar:
            work = float(np.interp(share, (0, 1), self._bar_span))
            self._budget.show(work, f"{text} [{self._budget.elapsed:.0f} s]")

    def _new_network(self, task: LearningTask, config: NetworkConfig, rates: FloatArray) -> MLP:
        """Make a network that predicts the baseline, with each input's weights scaled by its rate."""
        inputs, seed = task.features.shape[1], int(self.random.integers(2**62))
        outputs = len(task.baseline) if task.y_with_auxiliary is None else task.y_with_auxiliary.shape[1]
        options: dict[str, Any] = {"standardize": False, "members": task.members, "seed": seed}
        sizes = [inputs, *config.hidden, outputs]
        network = MLP(sizes, activation=config.activation, output=task.output, **options)
        (first, *others, last), (*biases, bias) = network.weights, network.biases
        scale = _INPUT_WEIGHT_SCALE / first_layer_factor(find_activation(config.activation), inputs)
        weights = [first * scale * rates[:, None, :], *others, 0 * last]
        network.set_weights(weights, [*biases, bias + task.baseline])
        return network.to(self.backend.xp, self.backend.device)

    def _train(
        self, task: LearningTask, config: NetworkConfig, rates: FloatArray, seconds: float, show: Show
    ) -> TrainedNetwork:
        """Fit each member outside its fold. All keep one epoch: the best on all their folds together."""
        (rows, inputs), members = task.features.shape, np.arange(task.members)
        task = task if config.has_auxiliary else task._replace(y_with_auxiliary=None)
        rates = rates**config.focus
        rates[:, task.layout.piecewise_linear.ramp_inputs] *= config.ramp_rate
        rates[:, : task.layout.width] *= task.layout.rates
        network = self._new_network(task, config, rates)
        checks, best_epoch = _epochs_to_check(config), BestEpoch(network, task, config.activation)

        def after_epoch(history: History) -> bool:
            epochs = len(history.loss)
            show(epochs / config.epochs)
            if epochs in checks:
                best_epoch.check(epochs)
            is_past_start = epochs * rows > _MIN_STEPS * config.batch_size
            return config.stops_early and is_past_start and best_epoch.stale_checks >= _PATIENCE

        is_trained_on = task.folds[:, None] != members
        history = network.fit(
            task.features,
            task.y if task.y_with_auxiliary is None else task.y_with_auxiliary,
            sample_weight=is_trained_on * task.weights[:, None] if np.ptp(task.weights) else is_trained_on,
            loss=task.loss,
            solver=config.solver,
            epochs=config.epochs,
            batch_size=config.batch_size,
            dropout=config.dropout,
            input_rates=rates * min(1, _FULL_RATE_INPUTS / inputs),
            callback=after_epoch,
            time_limit=None if seconds == math.inf else max(seconds, 1e-9),
            progress=False,
        )
        epochs = len(history.loss)
        return best_epoch.best if best_epoch.best and epochs in checks else best_epoch.check(epochs)


def _epochs_to_check(config: NetworkConfig) -> set[int]:
    """Return the epochs after which to compute the held-out loss: a geometric series up to the last."""
    if not config.keeps_best:
        return set()
    count = math.ceil(math.log(config.epochs, _CHECK_GROWTH)) + 1
    epochs = {math.ceil(config.epochs / _CHECK_GROWTH**power) for power in range(count)}
    return {epoch for epoch in epochs if epoch >= config.epochs / (30 if config.stops_early else 4)}


def _narrowed_to_fit(config: NetworkConfig, inputs: int, seconds: float) -> NetworkConfig:
    """Narrow the first layer if the time is too short to set it up. `inputs` counts over all members."""
    if inputs * config.hidden[0] < _WEIGHTS_PER_SECOND / 4:
        return config
    units = int(np.clip(seconds * _WEIGHTS_PER_SECOND / inputs, _MIN_UNITS, config.hidden[0]))
    return config._replace(hidden=(units, *config.hidden[1:]))


def _importance(network: MLP, sample: Any) -> FloatArray:
    """Each input's importance to each member, (members, inputs): the RMS of the Jacobian.

    It is normalised so that inputs multiplied by it keep their total variance.
    """
    place, rows = backends.of(sample), max(8, _JACOBIAN_ELEMENTS // (network.sizes[0] * network.sizes[-1]))
    xp, x = place.xp, sample[: min(rows, sample.shape[0]), :]
    with place.active(), one_blas_thread():
        jacobians = (network.member(k).jacobian(x, engine="array") for k in range(network.members or 1))
        squares = backends.to_host(xp.stack([xp.mean(each * each, axis=(0, 1)) for each in jacobians]))
        variances = backends.to_host(xp.var(sample, axis=0)).astype(float)
    totals = squares @ variances[:, None]
    return np.where(totals > 0, np.sqrt(squares * (variances.sum() / np.maximum(totals, 1e-200))), 1.0)
