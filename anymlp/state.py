"""All that a network has learned. A state is never changed: training replaces it, whole, with a new one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import trees
from .backends import Array, Namespace
from .data.statistics import Summary
from .formulas.architecture import Parameters
from .formulas.scaling import Scaling
from .schemas import kind_of
from .solvers.base import GradientSolver, Moments


class SolverState(NamedTuple):
    kind: str
    steps: int
    moments: Moments
    numbers: Mapping[str, float] = {}


class Summaries(NamedTuple):
    """What the scaling was made from."""

    inputs: Summary
    targets: Summary | None
    loss: str | None = None  # names the last loss of the user's own, by its calls
    loss_gradients: Summary | None = None  # that loss's, by outputs that lie at the targets' mean


class State(NamedTuple):
    parameters: Parameters  # in scaled units
    seed: int
    scaling: Scaling | None  # on the host; None until the first fit has learned it
    summaries: Summaries | None = None
    columns: tuple[str, ...] | None = None  # the names of the inputs, if a fit was given a frame
    target_columns: tuple[str, ...] | None = None  # likewise, if there are several outputs
    epochs: int = 0  # with `steps`, the place in the random streams
    steps: int = 0
    solver: SolverState | None = None
    diverged: tuple[int, ...] = ()  # members that the average leaves out
    run: str | None = None  # names the last fit, if that had a checkpoint
    # Until the first fit, for a checkpoint's sake:
    is_unseeded: bool = False  # the same program would draw another seed each time
    is_drawn: bool = False  # the parameters are those that the seed gave

    def solver_state(self, kind: str) -> SolverState | None:
        """What a solver of this kind can go on from."""
        return self.solver if self.solver and self.solver.kind == kind else None

    def gradient_solver_state(self, xp: Namespace, solver: GradientSolver) -> SolverState:
        """The last solver's state if it has this one's kind and shapes, or else a new state."""
        new = SolverState(kind_of(solver), 0, solver.initial_moments(xp, self.parameters))
        known = self.solver_state(new.kind) or new
        shapes = [[array.shape for array in trees.leaves(each.moments)] for each in (known, new)]
        return known if shapes[0] == shapes[1] else new

    def moved(self, move: Callable[[Array], Array]) -> "State":
        """The same state with `move` applied to each array that lives on the backend."""
        solver = self.solver and self.solver._replace(moments=trees.map_leaves(move, self.solver.moments))
        return self._replace(parameters=trees.map_leaves(move, self.parameters), solver=solver)
