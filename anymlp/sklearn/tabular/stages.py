"""Trains the networks of a table's model, in stages. Each has a member for each fold of the rows.

A stage learns from the one before it which inputs matter, and trains those faster. A member learns that only
from its own forerunner, so that its fold stays unseen.
"""

import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ... import backends
from ...engines import EngineName
from ...formulas.losses import Loss
from ...network import MLP
from ...solvers.adam import Adam
from ...solvers.schedules import CosineDecay
from ...training.history import History
from .features import Floats

_RATE, _START = 8e-3, 0.1  # the first layer starts small, so that useless inputs stay out of it
_FULL_EPOCHS_ROWS, _MAX_EPOCHS = 8000, 300
_ENTITIES_TO_STOP_ALONE = 32  # in a fold
_FULL_RATE_INPUTS = 4096  # with more, a step of each weight would together throw a unit far off
_PRECISE_STEPS = 3000
_SAMPLE_ROWS = 256
_BLOCK_ELEMENTS = 2**22
_WEIGHTS_PER_SECOND, _MIN_UNITS = 2e6, 4  # what a core sets up and trains for a few steps
_ROWS_TO_COMPILE = 20_000  # of a prediction
_CLEAR_SIGNAL = 0.1  # the loss left, as a share of the loss with no model, below which precision pays


class Stage(NamedTuple):
    hidden: tuple[int, ...]
    activation: str
    epochs: int
    dropout: float
    weight_decay: float = 0.1
    keeps_best: bool = True  # each member's best epoch on its fold, or else the last


def _stages(rows: int, losses: list[float]) -> Iterator[Stage]:
    """`losses` starts with that of no model, and gets each stage's held-out loss before the next comes."""

    def epochs(full: int) -> int:
        return math.ceil(full * min(1.0, (_FULL_EPOCHS_ROWS / rows) ** 0.6))

    yield Stage((64, 64), "silu", epochs(10), 0.1)
    yield Stage((96, 96), "silu", epochs(24), 0.1)
    is_clear, has_gained = losses[2] < _CLEAR_SIGNAL * losses[0], losses[2] < 0.98 * losses[1]
    yield Stage(
        (96, 96, 96), "relu", epochs(60 if is_clear or has_gained else 24), 0.05, keeps_best=not is_clear
    )
    if min(losses) < _CLEAR_SIGNAL * losses[0]:
        yield with_steps(Stage((64, 64, 64), "silu", epochs(60), 0.0, 0.02, False), _PRECISE_STEPS, rows)


class Task(NamedTuple):
    features: Any  # takes slices of rows
    y: NDArray[Any]
    weights: Floats | None
    folds: NDArray[np.bool_]  # (rows, members): the rows that each member holds out
    loss: Loss
    output: str
    start: Floats  # the output layer's biases: the answer with no model
    stops_jointly: bool = False  # whether all members keep one epoch, the best on all their folds together


def stop_jointly(entities: NDArray[np.intp], members: int) -> bool:
    """On a fold of few entities, some epoch looks good by luck, and would pass for a model that knows."""
    return members > 2 and bool(entities.max() + 1 < _ENTITIES_TO_STOP_ALONE * members)


class Trainer:
    """Trains networks until its `deadline`. After Ctrl-C it trains no more, and keeps what has finished."""

    def __init__(self, backend: str, seed: int, deadline: float) -> None:
        self._backend, self._random, self.deadline = backend, np.random.default_rng(seed), deadline
        self.interruption: KeyboardInterrupt | None = None

    def run(self, task: Task, loss_of: Callable[[Floats], float]) -> tuple[list[MLP], list[Floats]]:
        """The networks, and each one's logits for the rows that its members held out."""
        finished: list[tuple[MLP, Floats]] = []
        try:
            finished.extend(self._train_stages(task, loss_of))
        except KeyboardInterrupt as interruption:
            if not finished:
                raise
            self.interruption = interruption
        return [network for network, _ in finished], [logits for _, logits in finished]

    def _train_stages(self, task: Task, loss_of: Callable[[Floats], float]) -> Iterator[tuple[MLP, Floats]]:
        (rows, inputs), members = task.features.shape, task.folds.shape[1]
        sample, rates = task.features[:: math.ceil(rows / _SAMPLE_ROWS)], np.ones((members, inputs))
        losses = [loss_of(np.tile(task.start, (rows, 1)))]
        network, pace = None, 0.0  # seconds for each unit of work
        for stage in _stages(rows, losses):
            started = time.monotonic()
            seconds = 0.8 * (self.deadline - started)
            if network is None:
                stage = _affordable(stage, rates.size, seconds)
            else:
                epochs = int(max(0, min(stage.epochs, seconds / pace / _work(stage, inputs))))
                if epochs < stage.epochs / 4:
                    break
                stage, rates = stage._replace(epochs=epochs), _importance(network, sample)
            network = self._start(task, stage, rates)
            _train(network, task, stage, rates, seconds)
            logits = held_out_logits(network, task)
            yield network, logits
            losses.append(loss_of(logits))
            pace = (time.monotonic() - started) / stage.epochs / _work(stage, inputs)

    def finish(self, task: Task, stage: Stage, rates: Floats) -> MLP:
        """A last network, in the time that is left. With none left, it answers `task.start` for every row."""
        seconds = self.deadline - time.monotonic()
        stage = _affordable(stage, rates.size, seconds)
        network = self._start(task, stage, rates)
        if seconds > 0 and not self.interruption:
            try:
                _train(network, task, stage, rates, seconds)
            except KeyboardInterrupt as interruption:
                self.interruption = interruption
        return network

    def _start(self, task: Task, stage: Stage, rates: Floats) -> MLP:
        inputs, seed = task.features.shape[1], int(self._random.integers(2**62))
        network = MLP(
            [inputs, *stage.hidden, len(task.start)],
            activation=stage.activation,
            output=task.output,
            standardize=False,
            members=len(rates),
            seed=seed,
        )
        (first, *others, last), (*biases, bias) = network.weights, network.biases
        network.set_weights(
            [first * _START * rates[:, None, :], *others, 0 * last], [*biases, bias + task.start]
        )
        return network.to(self._backend)


def _train(network: MLP, task: Task, stage: Stage, rates: Floats, seconds: float) -> None:
    rows, is_joint = len(task.y), stage.keeps_best and task.stops_jointly
    best: list[Any] = [math.inf]

    def keep_best(history: History) -> None:
        loss = np.average(history.member_validation_loss[-1], weights=(weights * task.folds).sum(axis=0))
        if loss < best[0]:
            best[:] = loss, network.weights, network.biases

    weights = np.ones((rows, 1), np.float32) if task.weights is None else task.weights[:, None]
    network.fit(
        task.features,
        task.y,
        sample_weight=task.weights if stage.keeps_best else weights * ~task.folds,
        loss=task.loss,
        solver=Adam(CosineDecay(_RATE, warmup=0.2), beta2=0.95, weight_decay=stage.weight_decay),
        epochs=stage.epochs,
        batch_size=_batch_size(rows),
        dropout=stage.dropout,
        input_rates=rates * min(1, _FULL_RATE_INPUTS / rates.shape[1]),
        validation=task.folds if stage.keeps_best else None,
        patience=stage.epochs if stage.keeps_best and not is_joint else None,
        callback=keep_best if is_joint else None,
        time_limit=None if seconds == math.inf else max(seconds, 1e-9),
        progress=False,
    )
    if best[1:]:
        network.set_weights(*best[1:])


def _affordable(stage: Stage, inputs: int, seconds: float) -> Stage:
    """Narrower, if the time is too short even to set up its first layer for all its members' `inputs`."""
    units = int(np.clip(seconds * _WEIGHTS_PER_SECOND / inputs, _MIN_UNITS, stage.hidden[0]))
    return (
        stage
        if inputs * stage.hidden[0] < _WEIGHTS_PER_SECOND / 4
        else stage._replace(hidden=(units, *stage.hidden[1:]))
    )


def _batch_size(rows: int) -> int:
    """At least 16 steps to an epoch where the rows allow it, and larger batches for large tables."""
    return int(np.clip(rows // 256 * 16, 16, 128 if rows < 2**15 else 256 if rows < 2**18 else 512))


def with_steps(stage: Stage, steps: int, rows: int) -> Stage:
    """With more epochs, if it needs them to take so many steps."""
    return stage._replace(epochs=max(stage.epochs, min(_MAX_EPOCHS, steps * _batch_size(rows) // rows)))


def _work(stage: Stage, inputs: int) -> int:
    return stage.hidden[0] * (inputs + sum(stage.hidden[1:]))


def _importance(network: MLP, sample: Floats) -> Floats:
    """For each member, how steeply its outputs depend on each input. The inputs keep their total variance."""
    slopes = np.array([_slopes(network.member(k), sample) for k in range(network.members or 1)], float)
    variances = sample.var(axis=0)
    totals = slopes**2 @ variances[:, None]
    return np.where(totals > 0, slopes * np.sqrt(variances.sum() / np.maximum(totals, 1e-300)), 1.0)


def _slopes(member: MLP, sample: Floats) -> Any:
    rows = max(8, _BLOCK_ELEMENTS // (member.sizes[0] * member.sizes[-1]))
    return np.sqrt(np.mean(member.jacobian(sample[:rows], engine="array") ** 2, axis=(0, 1)))


def _logits(network: MLP, features: Any) -> Floats:
    engine: EngineName = "array" if features.shape[0] < _ROWS_TO_COMPILE else "auto"
    return backends.to_host(network.logits(features, engine=engine)).astype(float)


def predicted_logits(network: MLP, features: Any) -> Floats:
    """In float64 where that is cheap, because BLAS rounds a row by its place among the others."""
    return _logits(
        network.to("numpy", dtype="float64") if features.shape[0] < _ROWS_TO_COMPILE else network, features
    )


def held_out_logits(network: MLP, task: Task) -> Floats:
    """For each row, those of the member that has not trained on it."""
    rows, inputs = task.features.shape
    members, owners = [network.member(k) for k in range(task.folds.shape[1])], task.folds.argmax(axis=1)
    found, step = np.empty((rows, len(task.start))), max(1, _BLOCK_ELEMENTS // inputs)
    for place in (slice(start, start + step) for start in range(0, rows, step)):
        block = task.features[place]
        for k in np.unique(owners[place]):
            found[place][owners[place] == k] = _logits(members[k], block[owners[place] == k])
    return found
