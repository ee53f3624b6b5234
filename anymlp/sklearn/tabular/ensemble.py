"""Trains the networks of a table model, one after another. Each has a member for each fold of the rows.

A network takes the inputs' importances from the one before it, and gives the important inputs a larger
learning rate. Member k takes them only from the earlier member k, so that its fold stays unseen.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import backends
from ...engines import EngineName
from ...formulas.activations import find_activation
from ...formulas.initialization import first_layer_factor
from ...formulas.losses import Loss
from ...network import MLP
from ...solvers.adam import Adam
from ...solvers.schedules import CosineDecay
from ...training.history import History
from .features import Floats

_RATE = 8e-3  # Adam's peak learning rate
_INPUT_WEIGHT_SCALE = 0.1  # the first layer starts small, so that useless inputs stay out of it
_FULL_EPOCHS_ROWS, _MAX_EPOCHS = 8000, 300
_ENTITIES_TO_STOP_ALONE = 32  # in a fold
_FULL_RATE_INPUTS = 4096  # with more inputs the learning rate falls, or one step would move z too far
_PRECISE_STEPS = 3000
_SAMPLE_ROWS = 256
_BLOCK_ELEMENTS = 2**22
_WEIGHTS_PER_SECOND, _MIN_UNITS = 2e6, 4  # what a core sets up and trains for a few steps
_ROWS_TO_COMPILE = 20_000  # of a prediction
_CLEAR_SIGNAL = 0.1  # below this share of the baseline's loss, longer training without dropout pays


class NetworkConfig(NamedTuple):
    """The hyperparameters of one network of the ensemble."""

    hidden: tuple[int, ...]
    activation: str
    epochs: int
    dropout: float
    weight_decay: float = 0.1
    keeps_best: bool = True  # each member's best epoch on its fold, or else the last


def _configs(rows: int, losses: list[float]) -> Iterator[NetworkConfig]:
    """Yield the hyperparameters of each network in turn. Later ones depend on the earlier ones' losses.

    `losses` starts with the baseline's. The caller appends each network's held-out loss before it asks for
    the next.
    """

    def epochs(full: int) -> int:
        return math.ceil(full * min(1.0, (_FULL_EPOCHS_ROWS / rows) ** 0.6))

    yield NetworkConfig((64, 64), "silu", epochs(10), 0.1)
    yield NetworkConfig((96, 96), "silu", epochs(24), 0.1)
    is_clear, has_gained = losses[2] < _CLEAR_SIGNAL * losses[0], losses[2] < 0.98 * losses[1]
    yield NetworkConfig(
        (96, 96, 96), "relu", epochs(60 if is_clear or has_gained else 24), 0.05, keeps_best=not is_clear
    )
    if min(losses) < _CLEAR_SIGNAL * losses[0]:
        yield with_min_steps(
            NetworkConfig((64, 64, 64), "silu", epochs(60), 0.0, 0.02, False), _PRECISE_STEPS, rows
        )


class Task(NamedTuple):
    """A supervised problem with its folds, as `MLP.fit` takes it."""

    features: Any  # takes slices of rows
    y: NDArray[Any]
    weights: Floats | None
    folds: NDArray[np.bool_]  # (rows, members): the rows that each member holds out
    loss: Loss
    output: str
    baseline: Floats  # the logits of the best constant prediction, at which the output biases start
    stops_jointly: bool = False  # whether all members keep one epoch, the best on all their folds together


def stop_jointly(entities: NDArray[np.intp], members: int) -> bool:
    """Whether the folds are too small for each member to choose its own best epoch without overfitting."""
    return members > 2 and bool(entities.max() + 1 < _ENTITIES_TO_STOP_ALONE * members)


class Trainer:
    """Trains networks until its `deadline`. After Ctrl-C it trains no more, and keeps what has finished."""

    def __init__(self, backend: str, seed: int, deadline: float) -> None:
        self._backend, self._random, self.deadline = backend, np.random.default_rng(seed), deadline
        self.interruption: KeyboardInterrupt | None = None

    def train_all(self, task: Task, loss_of: Callable[[Floats], float]) -> tuple[list[MLP], list[Floats]]:
        """Train each configuration that time allows. Return the networks and their out-of-fold logits."""
        finished: list[tuple[MLP, Floats]] = []
        try:
            finished.extend(self._train_in_turn(task, loss_of))
        except KeyboardInterrupt as interruption:
            if not finished:
                raise
            self.interruption = interruption
        return [network for network, _ in finished], [logits for _, logits in finished]

    def _train_in_turn(self, task: Task, loss_of: Callable[[Floats], float]) -> Iterator[tuple[MLP, Floats]]:
        (rows, inputs), members = task.features.shape, task.folds.shape[1]
        sample, rates = task.features[:: math.ceil(rows / _SAMPLE_ROWS)], np.ones((members, inputs))
        losses = [loss_of(np.tile(task.baseline, (rows, 1)))]
        network, seconds_per_work = None, 0.0
        for config in _configs(rows, losses):
            started = time.monotonic()
            seconds = 0.8 * (self.deadline - started)
            if network is None:
                config = _narrowed_to_fit(config, rates.size, seconds)
            else:
                epochs = int(max(0, min(config.epochs, seconds / seconds_per_work / _work(config, inputs))))
                if epochs < config.epochs / 4:
                    break
                config, rates = config._replace(epochs=epochs), _importance(network, sample)
            network = self._new_network(task, config, rates)
            _train(network, task, config, rates, seconds)
            logits = held_out_logits(network, task)
            yield network, logits
            losses.append(loss_of(logits))
            seconds_per_work = (time.monotonic() - started) / config.epochs / _work(config, inputs)

    def train_one(self, task: Task, config: NetworkConfig, rates: Floats) -> MLP:
        """Train one network in the time that is left. With none left, it predicts the baseline."""
        seconds = self.deadline - time.monotonic()
        config = _narrowed_to_fit(config, rates.size, seconds)
        network = self._new_network(task, config, rates)
        if seconds > 0 and not self.interruption:
            try:
                _train(network, task, config, rates, seconds)
            except KeyboardInterrupt as interruption:
                self.interruption = interruption
        return network

    def _new_network(self, task: Task, config: NetworkConfig, rates: Floats) -> MLP:
        """A network that predicts the baseline, with its input weights scaled by the inputs' `rates`."""
        inputs, seed = task.features.shape[1], int(self._random.integers(2**62))
        network = MLP(
            [inputs, *config.hidden, len(task.baseline)],
            activation=config.activation,
            output=task.output,
            standardize=False,
            members=len(rates),
            seed=seed,
        )
        (first, *others, last), (*biases, bias) = network.weights, network.biases
        scale = _INPUT_WEIGHT_SCALE / first_layer_factor(find_activation(config.activation), inputs)
        network.set_weights(
            [first * scale * rates[:, None, :], *others, 0 * last],
            [*biases, bias + task.baseline],
        )
        return network.to(self._backend)


def _train(network: MLP, task: Task, config: NetworkConfig, rates: Floats, seconds: float) -> None:
    """Fit each member outside its fold, by AdamW with a warm-up and cosine decay."""
    rows, is_joint = len(task.y), config.keeps_best and task.stops_jointly
    best: list[Any] = [math.inf]

    def keep_best(history: History) -> None:
        loss = np.average(history.member_validation_loss[-1], weights=(weights * task.folds).sum(axis=0))
        if loss < best[0]:
            best[:] = loss, network.weights, network.biases

    weights = np.ones((rows, 1), np.float32) if task.weights is None else task.weights[:, None]
    network.fit(
        task.features,
        task.y,
        sample_weight=task.weights if config.keeps_best else weights * ~task.folds,
        loss=task.loss,
        solver=Adam(CosineDecay(_RATE, warmup=0.2), beta2=0.95, weight_decay=config.weight_decay),
        epochs=config.epochs,
        batch_size=_batch_size(rows),
        dropout=config.dropout,
        input_rates=rates * min(1, _FULL_RATE_INPUTS / rates.shape[1]),
        validation=task.folds if config.keeps_best else None,
        patience=config.epochs if config.keeps_best and not is_joint else None,
        callback=keep_best if is_joint else None,
        time_limit=None if seconds == math.inf else max(seconds, 1e-9),
        progress=False,
    )
    if best[1:]:
        network.set_weights(*best[1:])


def _narrowed_to_fit(config: NetworkConfig, inputs: int, seconds: float) -> NetworkConfig:
    """Narrow the first layer if the time is too short to set it up. `inputs` counts over all members."""
    units = int(np.clip(seconds * _WEIGHTS_PER_SECOND / inputs, _MIN_UNITS, config.hidden[0]))
    return (
        config
        if inputs * config.hidden[0] < _WEIGHTS_PER_SECOND / 4
        else config._replace(hidden=(units, *config.hidden[1:]))
    )


def _batch_size(rows: int) -> int:
    """Choose a batch size: 16 or more steps to an epoch where the rows allow it, larger for large tables."""
    return int(np.clip(rows // 256 * 16, 16, 128 if rows < 2**15 else 256 if rows < 2**18 else 512))


def with_min_steps(config: NetworkConfig, steps: int, rows: int) -> NetworkConfig:
    """Raise the number of epochs, if needed, to reach about so many optimizer steps."""
    return config._replace(epochs=max(config.epochs, min(_MAX_EPOCHS, steps * _batch_size(rows) // rows)))


def _work(config: NetworkConfig, inputs: int) -> int:
    """A rough count of the weights, to which the time of an epoch is proportional."""
    return config.hidden[0] * (inputs + sum(config.hidden[1:]))


def _importance(network: MLP, sample: Floats) -> Floats:
    """Each input's importance to each member, (members, inputs): the RMS of the Jacobian.

    It is normalised so that inputs multiplied by it keep their total variance.
    """
    slopes = np.array([_rms_jacobian(network.member(k), sample) for k in range(network.members or 1)], float)
    variances = sample.var(axis=0)
    totals = slopes**2 @ variances[:, None]
    return np.where(totals > 0, slopes * np.sqrt(variances.sum() / np.maximum(totals, 1e-300)), 1.0)


def _rms_jacobian(member: MLP, sample: Floats) -> Any:
    rows = max(8, _BLOCK_ELEMENTS // (member.sizes[0] * member.sizes[-1]))
    return np.sqrt(np.mean(member.jacobian(sample[:rows], engine="array") ** 2, axis=(0, 1)))


def _logits(network: MLP, features: Any) -> Floats:
    engine: EngineName = "array" if features.shape[0] < _ROWS_TO_COMPILE else "auto"
    return backends.to_host(network.logits(features, engine=engine)).astype(float)


def predicted_logits(network: MLP, features: Any) -> Floats:
    """The members' mean logits. Few rows use float64, since BLAS's rounding depends on a row's position."""
    return _logits(
        network.to("numpy", dtype="float64") if features.shape[0] < _ROWS_TO_COMPILE else network, features
    )


def held_out_logits(network: MLP, task: Task) -> Floats:
    """The out-of-fold logits: for each row, those of the member that has not trained on it."""
    rows, inputs = task.features.shape
    members, fold_of = [network.member(k) for k in range(task.folds.shape[1])], task.folds.argmax(axis=1)
    found, step = np.empty((rows, len(task.baseline))), max(1, _BLOCK_ELEMENTS // inputs)
    for block_rows in (slice(start, start + step) for start in range(0, rows, step)):
        block = task.features[block_rows]
        for k in np.unique(fold_of[block_rows]):
            found[block_rows][fold_of[block_rows] == k] = _logits(members[k], block[fold_of[block_rows] == k])
    return found
