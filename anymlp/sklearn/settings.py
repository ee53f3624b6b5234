"""The constructor arguments that both MLP estimators share, and their translation for `anymlp.MLP`."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..estimators.inputs import Random
from ..formulas.activations import Activation
from ..solvers.adam import Adam
from ..solvers.lbfgs import LBFGS
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..solvers.sgd import SGD
from ..toolkit import arguments, backends, find_activation

_AUTO_BATCH = 200
_COPIES_AT_START = 4  # of the parameters, while they are drawn and the network is made


@dataclass(kw_only=True, eq=False, repr=False)
class Settings:
    """The keyword arguments of both MLP estimators. `docstrings.py` describes them."""

    solver: str = "adam"
    alpha: Any = 1e-4
    batch_size: Any = "auto"
    learning_rate: str = "constant"
    learning_rate_init: float = 1e-3
    power_t: float = 0.5
    max_iter: int = 200
    shuffle: bool = True
    random_state: Any = None
    tol: float = 1e-4
    verbose: Any = False
    warm_start: bool = False
    momentum: float = 0.9
    nesterovs_momentum: bool = True
    early_stopping: bool = False
    validation_fraction: float = 0.1
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-8
    n_iter_no_change: float = 10
    max_fun: int = 15000
    dropout: Any = 0.0
    standardize: bool = True
    backend: Any = None
    device: Any = None
    engine: Any = "auto"


def check(settings: Settings) -> None:
    """Check the arguments that `MLP.fit` knows by other names, so that errors use the user's names."""
    arguments.choice("solver", settings.solver, ("adam", "sgd", "lbfgs", "lm"))
    arguments.choice("learning_rate", settings.learning_rate, ("constant", "invscaling", "adaptive"))
    if not _uses_evidence(settings):
        arguments.real("alpha", settings.alpha, at_least=0)
    if not (isinstance(settings.batch_size, str) and settings.batch_size == "auto"):
        arguments.integer("batch_size", settings.batch_size)
    if settings.n_iter_no_change != math.inf:
        arguments.integer("n_iter_no_change", settings.n_iter_no_change)
    arguments.real("learning_rate_init", settings.learning_rate_init, above=0)
    arguments.real("momentum", settings.momentum, at_least=0, at_most=1)
    for name in ("power_t", "tol"):
        arguments.real(name, getattr(settings, name), at_least=0)
    for name in ("validation_fraction", "beta_1", "beta_2"):
        arguments.real(name, getattr(settings, name), at_least=0, below=1)
    for name in ("max_iter", "max_fun"):
        arguments.integer(name, getattr(settings, name))
    for name in ("warm_start", "nesterovs_momentum", "early_stopping", "standardize"):
        arguments.flag(name, getattr(settings, name))


def _uses_evidence(settings: Settings) -> bool:
    return settings.solver == "lm" and isinstance(settings.alpha, str) and settings.alpha == "evidence"


def uses_batches(settings: Settings) -> bool:
    return settings.solver in ("adam", "sgd")


def make_solver(settings: Settings) -> Any:
    s, rate = settings, settings.learning_rate_init
    if s.solver == "adam":
        return Adam(rate, beta1=s.beta_1, beta2=s.beta_2, epsilon=s.epsilon)
    if s.solver == "sgd":
        return SGD(rate, momentum=s.momentum, nesterov=s.nesterovs_momentum)
    if s.solver == "lbfgs":
        return LBFGS(tolerance=s.tol, max_evaluations=s.max_fun)
    return LevenbergMarquardt(evidence=_uses_evidence(s))


def batch_and_penalty(settings: Settings, rows: int, mean_weight: float) -> tuple[int, float]:
    """The `batch_size` and `l2` for `MLP.fit`. scikit-learn divides `alpha` by a batch's total weight."""
    wanted = _AUTO_BATCH if settings.batch_size == "auto" else settings.batch_size
    batch_size = wanted if uses_batches(settings) else rows
    alpha = 0.0 if _uses_evidence(settings) else settings.alpha
    return batch_size, alpha / (min(batch_size, rows) * mean_weight) if mean_weight else 0.0


def hidden_sizes(sizes: Any) -> list[int]:
    listed = list(sizes) if hasattr(sizes, "__iter__") else [sizes]
    return [arguments.integer("hidden_layer_sizes", size) for size in listed]


def hidden_activations(activation: Any, layers: int) -> list[Activation]:
    found = arguments.each(
        activation, lambda each: find_activation("sigmoid" if each == "logistic" else each)
    )
    return list(found) if isinstance(found, tuple) else [found] * layers


def draw_start(
    sizes: list[int], activations: list[Activation], dtype: str, random: Random
) -> tuple[list[Any], list[Any]]:
    """Draw initial weights and biases exactly as scikit-learn does, so that a seed gives the same ones."""
    count = sum((inputs + 1) * outputs for inputs, outputs in itertools.pairwise(sizes))
    if count * np.dtype(dtype).itemsize * _COPIES_AT_START > backends.host_memory():
        raise ValueError(f"the layer sizes {sizes} make {count:,} parameters, which do not fit in memory")
    factor = 2 if {each.name for each in activations} == {"sigmoid"} else 6
    weights, biases = [], []
    for inputs, outputs in itertools.pairwise(sizes):
        bound = math.sqrt(factor / (inputs + outputs))
        weights.append(np.asarray(random.uniform(-bound, bound, (inputs, outputs)), dtype).T)
        biases.append(np.asarray(random.uniform(-bound, bound, outputs), dtype))
    return weights, biases
