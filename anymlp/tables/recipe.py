"""The settings of a table model's networks. One rule gives them for every table.

Two small networks, the probes, come first, and measure each input's importance. The main networks follow,
each with other settings, so that one of them suits the table and their errors differ.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np

from ..solvers.adam import Adam
from ..solvers.base import GradientSolver
from ..solvers.muon import Muon
from ..solvers.schedules import CosineDecay

_SMALL_ROWS, _LARGE_ROWS = 8000, 20_000
_PROBES, _MAIN_NETWORKS = 2, 3
_WARMUP_STEPS, _PRECISE_STEPS = 16, 1000
_CLEAR_SIGNAL = 0.1  # a table has little noise if its loss is below this share of a constant prediction's
# The main networks cycle through these: a factor on the weight decay, `focus` and `ramp_rate`.
_VARIANTS = ((1, 1, 1), (0.3, 1, 1), (0.8, 1, 0.15), (0.3, 0.3, 1), (0.1, 1, 0.4), (0.5, 0.6, 0.4))


class NetworkConfig(NamedTuple):
    """The hyperparameters of one network of the ensemble."""

    hidden: tuple[int, ...]
    solver: GradientSolver
    epochs: int  # at most
    batch_size: int
    activation: str = "relu"
    dropout: float = 0.0
    focus: float = 1.0  # the power of the inputs' importances in their rates: 0 treats all inputs alike
    ramp_rate: float = 1.0  # a factor on the rates of the ramps: a small one makes a smooth network
    is_probe: bool = False  # whether it is there mainly to measure importances
    has_auxiliary: bool = True  # whether it also learns the task's auxiliary targets
    keeps_best: bool = True  # whether it keeps the epoch with the lowest held-out loss, or else the last
    max_loss: float = math.inf  # it trains only if the best loss so far is below this share of a constant's

    @property
    def stops_early(self) -> bool:
        """Whether early stopping applies. It does for solvers that average their weights."""
        return self.solver.average

    def work(self, inputs: int) -> int:
        """Estimate the training time, in arbitrary units, as the weights times the epochs."""
        return self.epochs * self.hidden[0] * (inputs + 4 * sum(self.hidden[1:]))


def default_members(rows: int) -> int:
    """The number of folds. With many rows, more folds cost time and gain little."""
    return 8 if rows < _LARGE_ROWS else 4


def network_configs(rows: int, effort: float) -> list[NetworkConfig]:
    """The networks to train, in order. More `effort` makes them more, wider and longer trained."""
    batch_size = int(np.clip(2 ** round(math.log2(5 * math.sqrt(rows))), 16, 4096))
    epoch_factor = min(1.0, _SMALL_ROWS / rows) ** 0.6
    adam = Adam(CosineDecay(0.015, warmup=0.2), beta2=0.95, weight_decay=0.1)
    probe_epochs = math.ceil(12 * epoch_factor * min(1.0, effort) ** 0.5)
    probe = NetworkConfig((32,), adam, probe_epochs, batch_size // 2, dropout=0.1, is_probe=True)
    width = 16 * max(2, round((3 if rows < _LARGE_ROWS else 4) * effort**0.3))
    # Larger tables have more steps in an epoch, so less decay per step keeps that per epoch similar.
    decay = 0.18 * min(1.0, 3000 / rows) ** 0.5
    epochs, muon = math.ceil(64 * epoch_factor * effort**0.3), functools.partial(Muon, beta2=0.95)

    def main(factor: float, focus: float, ramp_rate: float) -> NetworkConfig:
        solver = muon(_warmup_rate, momentum=0.75, adam_factor=0.4, weight_decay=decay * factor, average=True)
        return NetworkConfig((width, width), solver, epochs, batch_size, focus=focus, ramp_rate=ramp_rate)

    # With little noise, two more networks help: one that treats all inputs alike, and a deep, smooth one.
    unfocused = main(0.3, 0, 1)._replace(max_loss=_CLEAR_SIGNAL)
    annealed = muon(CosineDecay(0.03, warmup=0.1), momentum=0.85, adam_factor=0.3, weight_decay=decay / 3)
    long = max(epochs * 3 // 4, min(300, int(_PRECISE_STEPS * effort**0.3) * batch_size // rows))
    deep = NetworkConfig((width - 16,) * 3, annealed, long, batch_size, "gelu", focus=0.5, ramp_rate=0.1)
    precise = deep._replace(has_auxiliary=False, max_loss=_CLEAR_SIGNAL)
    variants = itertools.islice(itertools.cycle(_VARIANTS), max(1, round(_MAIN_NETWORKS * effort**0.6)))
    return [*[probe] * _PROBES, *itertools.starmap(main, variants), *[unfocused, precise] * (effort >= 1)]


def _warmup_rate(step: int) -> float:
    return 0.03 * min(1, (step + 1) / _WARMUP_STEPS)


def noise_config(rows: int) -> NetworkConfig:
    """The network that learns the size of a regressor's errors, in about 400 steps."""
    batch_size = int(np.clip(rows // 256 * 16, 16, 128))
    solver = Adam(CosineDecay(8e-3, warmup=0.2), beta2=0.95, weight_decay=0.1)
    epochs = int(np.clip(400 * batch_size // rows, 1, 300))
    return NetworkConfig((32,), solver, epochs, batch_size, "silu", dropout=0.1)
