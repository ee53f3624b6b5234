"""All that a network has learned, and the model that holds it."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from . import trees
from .backends import Array, Backend
from .data.statistics import Flags, Summary, merge_two, summarise_rows
from .engines import make_engines
from .formulas.architecture import Architecture
from .formulas.layers import Parameters
from .formulas.scaling import Scaling
from .solvers.base import ParameterState


class SolverState(NamedTuple):
    """The optimizer state. A later fit goes on from it if its solver is of the same kind."""

    kind: str
    steps: int
    by_parameter: dict[str, ParameterState]  # a gradient solver's, for each trained parameter
    iterates: Parameters | None = None  # where its steps have led, if the network's parameters are an average
    vectors: tuple[Array, ...] = ()  # a search solver's memory
    scalars: Mapping[str, float] = {}
    is_verified: bool = False  # a solver has stepped with it in this process, so it has that solver's shapes

    @property
    def arrays(self) -> tuple[dict[str, ParameterState], Parameters | None, tuple[Array, ...]]:
        return self.by_parameter, self.iterates, self.vectors

    def with_arrays(self, arrays: tuple[Any, Any, Any]) -> "SolverState":
        return SolverState(self.kind, self.steps, *arrays, self.scalars, self.is_verified)


# Among a solver's scalars:
EVALUATIONS = "evaluations"  # of the loss. Only a search solver's state has it, and always does
AVERAGED_STEPS = "averaged steps"


class Summaries(NamedTuple):
    """The statistics that the scaling was made from."""

    inputs: Summary
    targets: Summary | None
    loss: str | None = None  # names the last loss of the user's own, by its digests
    loss_gradients: Summary | None = None  # that loss's, by outputs that lie at the targets' mean
    # The inputs' and the targets' columns that may still change the scaling, once a fit has listed them.
    constant_columns: tuple[Any, ...] | None = None
    # The inputs and any targets of a stream's last batches, which the statistics have yet to take in.
    waiting: tuple[tuple[Array, ...], ...] = ()
    waiting_rows: int = 0

    def up_to_date(self) -> "Summaries":
        """Take in the waiting batches. What is saved has had this done, and so holds no rows."""
        if not self.waiting:
            return self
        x, *y = (summarise_rows(np.concatenate(side)) for side in zip(*self.waiting, strict=True))
        targets = self.targets and merge_two(self.targets, y[0])
        return Summaries(merge_two(self.inputs, x), targets, self.loss, self.loss_gradients)


class State(NamedTuple):
    """A network's parameters, scaling, optimizer state and counters. Training replaces it whole."""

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

    @property
    def arrays(self) -> tuple[Parameters, Any]:
        """All arrays that live on the backend, as a tree."""
        return self.parameters, self.solver and self.solver.arrays

    def with_arrays(self, arrays: tuple[Parameters, Any]) -> "State":
        return self._replace(parameters=arrays[0], solver=self.solver and self.solver.with_arrays(arrays[1]))

    def solver_of_kind(self, kind: str) -> SolverState | None:
        """Return the optimizer state if this kind of solver has left it, and so can go on from it."""
        return self.solver if self.solver and self.solver.kind == kind else None

    def with_members_of(self, other: "State", flags: Flags, backend: Backend) -> "State":
        """Return this state, with the parameters and optimizer state of `other` in the flagged members."""
        if flags.all():
            return self._replace(parameters=other.parameters, solver=other.solver)
        if not flags.any():
            return self
        xp, mask = backend.xp, backend.put(flags)

        def mixed(theirs: Any, ours: Any) -> Any:
            pairs = zip(trees.leaves(theirs), trees.leaves(ours), strict=True)
            chosen = (xp.where(xp.reshape(mask, (-1, *[1] * (a.ndim - 1))), a, b) for a, b in pairs)
            return trees.with_leaves(ours, chosen)

        has_other_solver = trees.form(other.arrays, type) != trees.form(self.arrays, type)  # by a callback
        if has_other_solver:
            return self._replace(parameters=mixed(other.parameters, self.parameters), solver=None)
        return self.with_arrays(mixed(other.arrays, self.arrays))

    def moved(self, move: Callable[[Array], Array]) -> "State":
        """Return the same state with `move` applied to each array that lives on the backend."""
        return self.with_arrays(trees.map_leaves(move, self.arrays))


class Model:
    """What an `MLP` is made of, for the code that trains it, evaluates it and saves it."""

    def __init__(self, architecture: Architecture, backend: Backend, state: State) -> None:
        self.backend, self.state = backend, state
        self.set_architecture(architecture)

    def set_architecture(self, architecture: Architecture) -> None:
        self.architecture, self.engines = architecture, make_engines(self.backend)
