"""What the loop asks of whatever takes the steps."""

from collections.abc import Generator
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..state import State


class Settled(NamedTuple):
    state: State
    losses: NDArray[np.float64]  # each member's sum of E since the last time
    is_finite: bool  # they, and all of the state


class Driver(Protocol):
    start: State  # with the solver's own state in it
    loss_precedes_step: bool  # an epoch's loss then belongs to the state before it
    last_rate: float | None

    @property
    def stop_reason(self) -> str | None:
        """The solver's own reason to end the fit."""

    @property
    def message(self) -> str | None:
        """What the user can do about that reason."""

    @property
    def steps_done(self) -> int:
        """In this fit, with those before it was resumed."""

    def epoch(self) -> Generator[int, None, None]:
        """Train on each row once. It pauses often, and gives the number of rows since the last pause."""

    @property
    def is_far_ahead(self) -> bool:
        """Whether to settle in the middle of an epoch."""

    def settle(self) -> Settled:
        """Read back the steps that have finished."""

    def go_on_from(self, state: State) -> None:
        """Replace what was last settled."""
