"""Multi-layer perceptrons from one set of Array API formulas, compiled for speed."""

import importlib
from typing import TYPE_CHECKING

from .approximation import Approximation, Log, Round, approximate
from .backends import BackendUnavailable, OutOfDeviceMemory
from .equations import Equation, Solution, Unknown, solve
from .formulas.activations import Activation, leaky_relu, sigmoid, sine
from .formulas.encodings import Embedding, HashGrid
from .formulas.layers import Activate, Dense, Dropout, Fourier, Layer, LayerNorm, ParameterSpec, Residual
from .formulas.losses import Loss, huber, quantile, tweedie
from .inference import LayerTrace
from .loading import load
from .network import MLP
from .solvers.adam import Adam
from .solvers.base import GradientSolver, Point, Problem, SearchSolver
from .solvers.lbfgs import LBFGS
from .solvers.levenberg_marquardt import LevenbergMarquardt
from .solvers.muon import Muon
from .solvers.schedules import CosineDecay, ExponentialDecay, InverseDecay, Schedule, StepDecay
from .solvers.sgd import SGD
from .training.history import DivergenceError, DivergenceWarning, History
from .version import __version__ as __version__

__all__ = [
    "LBFGS",
    "MLP",
    "SGD",
    "Activate",
    "Activation",
    "Adam",
    "Approximation",
    "BackendUnavailable",
    "CosineDecay",
    "Dense",
    "DivergenceError",
    "DivergenceWarning",
    "Dropout",
    "Embedding",
    "Equation",
    "ExponentialDecay",
    "Fourier",
    "GradientSolver",
    "HashGrid",
    "History",
    "InverseDecay",
    "Layer",
    "LayerNorm",
    "LayerTrace",
    "LevenbergMarquardt",
    "Log",
    "Loss",
    "Muon",
    "OutOfDeviceMemory",
    "ParameterSpec",
    "Point",
    "Problem",
    "Residual",
    "Round",
    "Schedule",
    "SearchSolver",
    "Solution",
    "StepDecay",
    "Unknown",
    "approximate",
    "huber",
    "leaky_relu",
    "load",
    "quantile",
    "sigmoid",
    "sine",
    "solve",
    "tweedie",
]

if TYPE_CHECKING:
    from . import torch as torch
else:

    def __getattr__(name: str) -> object:
        """Import `anymlp.torch`, and with it PyTorch, only when it is first used."""
        if name != "torch":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(".torch", __name__)
