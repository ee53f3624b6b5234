"""All that a network has learned, and the model that holds it."""

import os
import threading
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np

from . import trees
from .backends import Array, Backend
from .data.statistics import Flags, Summary, merge_two, summarise_rows
from .engines import Later, make_engines
from .formulas.architecture import Architecture
from .formulas.layers import Parameters
from .formulas.scaling import Scaling
from .solvers.base import ParameterState

Given = TypeVar("Given")
Result = TypeVar("Result")


class SolverState(NamedTuple):
    """The optimizer state. A later fit goes on from it if its solver is of the same kind."""

    kind: str
    steps: int
    by_parameter: dict[str, ParameterState]  # a gradient solver's, for each trained parameter
    iterates: Parameters | None = None  # the unaveraged parameters, if the network's are a running average
    vectors: tuple[Array, ...] = ()  # a search solver's memory
    scalars: Mapping[str, float] = {}
    is_verified: bool = False  # whether its shapes are known to be the solver's, having been stepped with

    @property
    def arrays(self) -> tuple[dict[str, ParameterState], Parameters | None, tuple[Array, ...]]:
        return self.by_parameter, self.iterates, self.vectors

    def with_arrays(self, arrays: tuple[Any, Any, Any]) -> "SolverState":
        return SolverState(self.kind, self.steps, *arrays, self.scalars, self.is_verified)


# Keys of `SolverState.scalars`:
EVALUATIONS = "evaluations"  # how often a search solver has evaluated the loss
AVERAGED_STEPS = "averaged steps"


class Summaries(NamedTuple):
    """The statistics that the scaling was made from."""

    inputs: Summary
    targets: Summary | None
    loss: str | None = None  # the name and digests of the user's loss that was last trained on
    loss_gradients: Summary | None = None  # of that loss's gradients, for outputs at the targets' mean
    # The rest serves the two shortcuts of `training/rescaling.py`, and is not saved.
    open_columns: tuple[Any, ...] | None = None
    # A stream's last batches, each as (inputs,) or (inputs, targets). They are part of the state so that a
    # copy or a file made at any moment counts exactly the rows that its weights were trained on.
    waiting: tuple[tuple[Array, ...], ...] = ()
    waiting_rows: int = 0

    def up_to_date(self) -> "Summaries":
        """Add the waiting batches to the statistics. Saving does this, so a file holds none of their rows."""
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
    epochs: int = 0  # these two counts are the position in the random streams
    steps: int = 0
    solver: SolverState | None = None
    diverged: tuple[int, ...] = ()  # members that the average leaves out
    run: str | None = None  # the digest of the last fit, if that had a checkpoint
    # These two flags let a checkpoint recognise the same initial network. The first fit clears them.
    is_unseeded: bool = False  # the user gave no seed, so each run of the program draws another
    is_drawn: bool = False  # the parameters are those that the seed gave

    @property
    def arrays(self) -> tuple[Parameters, Any]:
        """All arrays that live on the backend, as a tree."""
        return self.parameters, self.solver and self.solver.arrays

    @property
    def column_names(self) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
        """The names of the inputs and of the targets."""
        return self.columns, self.target_columns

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

        has_other_solver = trees.form(other.arrays, type) != trees.form(self.arrays, type)  # after a callback
        if has_other_solver:
            return self._replace(parameters=mixed(other.parameters, self.parameters), solver=None)
        return self.with_arrays(mixed(other.arrays, self.arrays))

    def moved(self, move: Callable[[Array], Array]) -> "State":
        """Return the same state with `move` applied to each array that lives on the backend."""
        return self.with_arrays(trees.map_leaves(move, self.arrays))


class ChangeLock:
    """Lets one call at a time change a network. Calls that only read it take no lock.

    Another thread waits. The thread that is changing it cannot wait for itself, so a second change from
    there, as in a signal handler, is refused: the first would overwrite it.
    """

    def __init__(self) -> None:
        self._mutex, self._is_changing = threading.RLock(), False

    def run(self, change: Callable[..., Result], arguments: Any, keywords: dict[str, Any]) -> Result:
        """Make a change. This is no context manager, since Ctrl-C within one could leave the lock held."""
        with self._mutex:
            if self._is_changing:
                raise RuntimeError(
                    "this network cannot be changed in the middle of another call that changes it, as from a "
                    "signal handler or a formula: during a fit, make the change in its callback"
                )
            try:
                self._is_changing = True
                return change(*arguments, **keywords)
            finally:
                self._is_changing = False

    def lend(self, callback: Callable[..., Result], *arguments: Any) -> Result:
        """Call a fit's callback, and let it make changes. Other threads go on waiting."""
        try:
            self._is_changing = False
            return callback(*arguments)
        finally:
            self._is_changing = True


class Model:
    """What an `MLP` is made of, for the code that trains it, evaluates it and saves it."""

    def __init__(self, architecture: Architecture, backend: Backend, state: State) -> None:
        self.backend = backend
        self.latest: State | Later[State] = state  # a single step leaves it to whoever reads it to make it
        self.repeats: Any = None  # for `training/advice.py`: how many fits in a row had the same schedule
        self._locks: dict[int, ChangeLock] = {}
        self.set_architecture(architecture)

    def set_architecture(self, architecture: Architecture) -> None:
        self.architecture, self.engines = architecture, make_engines(self.backend)
        self.end_single_steps()

    def end_single_steps(self) -> None:
        self.single_step: Any = None  # the set-up that the last call has left, if that took a single step
        # Its state in the engine's own memory, which is quick to read, but None while a step changes it.
        self.live: State | None = None

    @property
    def state(self) -> State:
        latest = self.latest
        return latest if isinstance(latest, State) else latest()

    @state.setter
    def state(self, state: State) -> None:
        self.live, self.latest = None, state

    def read(self, work: Callable[[State, Given], Result], given: Given) -> Result:
        """Return `work(state, given)`, which may only use the parameters, the scaling and the names.

        Between single steps that spares making the state. If a step begins meanwhile, the work is done again.
        """
        latest, live = self.latest, self.live
        if live is not None:
            try:
                found = work(live, given)
                if self.live is live and self.latest is latest:
                    return found
            except ValueError:  # half a step may have caused it
                pass
        return work(latest if type(latest) is State else self.state, given)

    @property
    def lock(self) -> ChangeLock:
        """This process's lock. A forked child needs a new one, since it may inherit one that is held."""
        process = os.getpid()
        return self._locks.get(process) or self._locks.setdefault(process, ChangeLock())
