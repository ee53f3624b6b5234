"""What the training loop asks of a solver that searches with all rows at once, and what it offers one."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

from .. import trees
from ..backends import Array, Backend, Namespace
from ..formulas.architecture import Architecture, Parameters
from ..formulas.losses import Loss
from ..formulas.objective import Batch


class Layout:
    """Between a network's parameters and one vector."""

    def __init__(self, xp: Namespace, parameters: Parameters) -> None:
        self._xp, self._shapes = xp, [array.shape for array in trees.leaves(parameters)]
        self._form = trees.map_leaves(lambda _: 0, parameters)
        self._places = list(itertools.pairwise([0, *itertools.accumulate(map(math.prod, self._shapes))]))

    def join(self, parameters: Parameters, leading: tuple[int, ...] = ()) -> Array:
        xp = self._xp
        return xp.concat([xp.reshape(array, (*leading, -1)) for array in trees.leaves(parameters)], axis=-1)

    def split(self, vector: Array) -> Parameters:
        pairs = zip(self._places, self._shapes, strict=True)
        return trees.with_leaves(self._form, (self._xp.reshape(vector[a:b], s) for (a, b), s in pairs))


class Problem(Protocol):
    """The training set and its loss. Parameters come as one vector `w`."""

    backend: Backend
    architecture: Architecture
    layout: Layout
    rows: int
    l2: float
    evaluations: int  # of the loss, so far in this fit

    def loss(self, w: Array) -> float:
        """The mean loss without the penalty, for a solver that does not use the gradient."""

    def loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        """The mean loss with the penalty, for one that does."""

    def batches(self, rows: int) -> Iterator[Batch]:
        """One pass, with at most so many rows at a time."""


class Point(NamedTuple):
    """Where a search stands."""

    w: Array
    memory: tuple[Array, ...] = ()  # vectors like w. With `numbers`, they are the solver's state
    numbers: Mapping[str, float] = MappingProxyType({})
    loss: float = math.nan  # the mean, with the penalty
    known: Any = None  # what the next step need not work out again
    stop_reason: str | None = None


class SearchSolver(ABC):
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
        """A point with a lower loss, or the same one with a reason to stop."""
