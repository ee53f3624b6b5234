"""Examples as training reads them: a block at a time, on the network's backend."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends import Array, Backend
from ..distributed import Communicator
from ..formulas.objective import Batch
from ..formulas.scaling import Scale
from .randomness import Shuffler, row_numbers

Rows = NDArray[np.int32]


class Tables(NamedTuple):
    """Arrays on the backend from which a step gathers its batch."""

    columns: Batch  # over a dataset's rows, the weights have the mean 1
    ids: Array | None = None  # a column of the rows' numbers, if they are not their places here
    input_scale: Scale | None = None  # if the step is to scale the inputs
    loss_units: Scale | None = None  # if the loss takes the user's units, in which the targets then are


class Block(NamedTuple):
    """Tables, and the places of their rows in the order to visit them."""

    tables: Tables
    order: Array


Blocks = Generator[Block, None, None]


class Whole(NamedTuple):
    """The set that the ranks of a team hold between them."""

    team: Communicator
    counts: tuple[int, ...]  # of each rank's rows
    mean_weight: Any  # as the user gave them

    @property
    def rows(self) -> int:
        return sum(self.counts)


@dataclass(eq=False)
class Dataset(ABC):
    """This process's rows."""

    backend: Backend
    rows: Rows | None  # None for all
    whole: Whole
    example: Tables  # has the form of every block's tables

    @property
    def count(self) -> int:
        return self.whole.counts[self.whole.team.rank]

    @abstractmethod
    def blocks(self, shuffler: Shuffler | None = None, epoch: int = 0, multiple: int = 1) -> Blocks:
        """One pass over the rows: in order, or in the order of this epoch.

        Each block but the last has a multiple of `multiple` rows. It is valid until the next is asked for.
        """


class Resident(Dataset):
    """All of it lies ready on the backend."""

    @functools.cached_property
    def _placed_rows(self) -> Array:
        return row_numbers(self.count, self.backend) if self.rows is None else self.backend.put(self.rows)

    def blocks(self, shuffler: Shuffler | None = None, epoch: int = 0, multiple: int = 1) -> Blocks:
        if shuffler is None:
            order = self._placed_rows
        else:
            order = shuffler.order(self.count, epoch, self.backend)
            order = order if self.rows is None else self.backend.xp.take(self._placed_rows, order)
        yield Block(self.example, order)


class Cursor:
    """Cuts one pass into portions of any length."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks, self._used = blocks, 0
        self._block: Block | None = None

    def take(self, count: int) -> Blocks:
        while count:
            if self._block is None or self._used == self._block.order.shape[0]:
                self._block, self._used = next(self._blocks), 0
            start, self._used = self._used, min(self._used + count, self._block.order.shape[0])
            count -= self._used - start
            yield self._block._replace(order=self._block.order[start : self._used])
