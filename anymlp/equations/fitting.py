"""Fits a guess to equations at given points, by Levenberg-Marquardt on the ordinary training loop."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from ..approximation.box import Floats
from ..backends import Array
from ..data.dataset import Dataset
from ..distributed import ALONE
from ..formulas.layers import Parameters
from ..formulas.losses import find_loss
from ..formulas.objective import Examples, Objective
from ..formulas.scaling import Scaling
from ..network import MLP
from ..solvers.base import Problem
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..state import Model, State
from ..training.fit import minimize
from ..training.history import DivergenceError, History
from ..training.options import Options
from .collocation import Batch, Collocation, Guess
from .equation import Term

Samples = Mapping[Term, tuple[Floats, Floats]]  # each equation's rows, and the factor on each one's residual


class _Problem:
    """A `Problem` whose loss is half the sum, over the equations, of their weighted mean squares."""

    comm, l2 = ALONE, 0.0

    def __init__(self, residuals: Collocation, samples: Samples) -> None:
        self.residuals, self.architecture, self.evaluations = residuals, residuals.architecture, 0
        self.backend, self.xp = residuals.backend, residuals.xp
        self.rows = sum(len(rows) for rows, _ in samples.values())
        self._batches = [
            batch
            for term, (rows, weight) in samples.items()
            for batch in residuals.batches(term, rows, weight * math.sqrt(self.rows / len(rows)))
        ]

    def flatten(self, arrays: Parameters) -> Array:
        return self.residuals.flattener.flatten({name: arrays[name] for name in self.residuals.trained})

    def unflatten(self, w: Array) -> Parameters:
        return {**self.residuals.start, **self.residuals.flattener.unflatten(w)}

    def batches(self, rows: int) -> Iterator[list[Batch]]:
        yield self._batches

    def loss(self, w: Array) -> float:
        self.evaluations += 1
        return float(self.xp.mean(self.residuals.values(self.unflatten(w), self._batches) ** 2)) / 2


class Fitted(NamedTuple):
    guess: Guess
    damping: float  # for the next fit to start from
    has_run_out: bool  # of iterations
    is_interrupted: bool


def fit_guess(
    residuals: Collocation, samples: Samples, damping: float, iterations: int, seconds: float, callback: Callable[[History], bool]
) -> Fitted:
    """Take some iterations. Ctrl-C, or a Jacobian that is not finite, leaves the last whole one."""
    problem, architecture, backend = _Problem(residuals, samples), residuals.architecture, residuals.backend
    model = Model(architecture, backend, State(residuals.start, 0, Scaling()))
    objective = Objective(architecture, find_loss("squared_error", architecture.output))
    solver = LevenbergMarquardt(damping=damping, max_parameters=architecture.parameter_count)
    chosen = {"solver": solver, "epochs": iterations, "time_limit": max(seconds, 1e-9), "callback": callback}
    defaults = {name: value for name, value in (MLP.fit.__kwdefaults__ or {}).items() if name in Options.__init__.__annotations__}
    options = Options(objective, **defaults | chosen | {"progress": False, "engine": "array"})
    form = Examples(*(backend.put(np.zeros((1, width))) for width in (architecture.inputs, architecture.outputs)))
    data = Dataset(backend, ALONE, form, Scaling(), None, [problem.rows], 1.0, None)
    has_run_out = is_interrupted = False
    try:
        with contextlib.suppress(DivergenceError):
            has_run_out = minimize(model, objective, options, data, cast(Problem, problem)).stop_reason == "epochs"
    except KeyboardInterrupt:
        is_interrupted = True
    scalars = model.state.solver.scalars if model.state.solver else {}
    return Fitted(residuals.guess(model.state.parameters), scalars.get("damping", damping), has_run_out, is_interrupted)
