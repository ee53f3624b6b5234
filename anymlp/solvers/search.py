"""What the training loop asks of a solver that searches with all rows at once, and what it offers one."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

from ..backends import Array, Backend
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.losses import Loss
from ..formulas.objective import Batch
from ..schemas import Saved
from ..trees import Layout


class Problem(Protocol):
    """The training set and its loss. Parameters come as one vector `w`."""

    backend: Backend
    architecture: Architecture
    layout: Layout
    team: Communicator
    rows: int  # of the whole team
    l2: float
    has_target_weights: bool  # the outputs then weight their rows differently
    evaluations: int  # of the loss, so far in this fit

    @property
    def target_count(self) -> int:
        """The entries of y that count, in the whole team."""

    def loss(self, w: Array) -> float:
        """The mean loss without the penalty, for a solver that does not use the gradient."""

    def loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        """The mean loss with the penalty, for one that does."""

    def batches(self, rows: int) -> Iterator[Batch]:
        """One pass over this process's rows, with at most so many rows at a time."""


class Point(NamedTuple):
    """Where a search stands."""

    w: Array
    memory: tuple[Array, ...] = ()  # vectors like w. With `numbers`, they are the solver's state
    numbers: Mapping[str, float] = MappingProxyType({})
    loss: float = math.nan  # the mean, with the penalty
    known: Any = None  # what the next step need not work out again
    stop_reason: str | None = None


class SearchSolver(Saved, ABC):
    """An epoch is one iteration over all rows. It holds settings only: the network owns the state."""

    uses_gradient: ClassVar[bool]

    @property
    def moment_count(self) -> int:
        """The most vectors that it remembers."""
        return 0

    @abstractmethod
    def check(self) -> None:
        """Raise if a setting is out of range."""

    def __post_init__(self) -> None:
        self.check()

    def check_task(self, architecture: Architecture, loss: Loss, l2: float) -> None:
        """Raise if it cannot train this network."""
        if architecture.members:
            raise ValueError(f"{type(self).__name__} cannot train members: use Adam or SGD")

    @abstractmethod
    def step(self, problem: Problem, point: Point) -> Point:
        """A point with a lower loss, or the same one with a reason to stop.

        The reason is "stalled" if no step helps. A smooth network is then reported to have converged.
        """
