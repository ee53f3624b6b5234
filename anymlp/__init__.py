"""Multi-layer perceptrons from one set of Array API formulas, compiled for speed."""

from .approximation import Approximation, approximate
from .backends import BackendUnavailable
from .formulas.activations import Activation, leaky_relu, sigmoid
from .formulas.losses import Loss, huber, quantile
from .network import MLP, load
from .solvers.adam import Adam
from .solvers.lbfgs import LBFGS
from .solvers.levenberg_marquardt import LevenbergMarquardt
from .solvers.schedules import CosineDecay, ExponentialDecay, InverseDecay, StepDecay
from .solvers.sgd import SGD
from .training.history import DivergenceError, DivergenceWarning, History

__version__ = "0.1.0"

__all__ = [
    "LBFGS",
    "MLP",
    "SGD",
    "Activation",
    "Adam",
    "Approximation",
    "BackendUnavailable",
    "CosineDecay",
    "DivergenceError",
    "DivergenceWarning",
    "ExponentialDecay",
    "History",
    "InverseDecay",
    "LevenbergMarquardt",
    "Loss",
    "StepDecay",
    "approximate",
    "huber",
    "leaky_relu",
    "load",
    "quantile",
    "sigmoid",
]
