"""All that a network has learned. A state is never changed: training replaces it, whole, with a new one."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from . import trees
from .backends import Array
from .data.statistics import Summary
from .formulas.architecture import Parameters
from .formulas.scaling import Scaling
from .solvers.base import Moments


class SolverState(NamedTuple):
    kind: str
    steps: int
    moments: Moments
    numbers: Mapping[str, float] = {}


class Summaries(NamedTuple):
    """What the scaling was made from."""

    inputs: Summary
    targets: Summary | None


class State(NamedTuple):
    parameters: Parameters  # in scaled units
    seed: int
    scaling: Scaling | None  # on the host; None until the first fit has learned it
    summaries: Summaries | None = None
    columns: tuple[str, ...] | None = None  # the names of the inputs, if a fit was given a frame
    epochs: int = 0  # with `steps`, the place in the random streams
    steps: int = 0
    solver: SolverState | None = None
    diverged: tuple[int, ...] = ()  # members that the average leaves out
    run: str | None = None  # names the last fit, if that had a checkpoint
    by_chance: tuple[str, ...] = ()  # the fields that were drawn without a seed, until the first fit

    def solver_state(self, kind: str, moment_count: int | None = None) -> SolverState | None:
        """What a solver of this kind can go on from."""
        solver = self.solver
        fits = solver and solver.kind == kind and moment_count in (None, len(solver.moments["weights"][0]))
        return solver if fits else None

    def moved(self, move: Callable[[Array], Array]) -> "State":
        """The same state with `move` applied to each array that lives on the backend."""
        solver = self.solver and self.solver._replace(moments=trees.map_leaves(move, self.solver.moments))
        return self._replace(parameters=trees.map_leaves(move, self.parameters), solver=solver)
