"""Runs a fitted network on encoded rows, in the way that suits their number."""

from collections.abc import Iterator

from .. import backends
from ..engines import EngineName
from ..network import MLP
from .features import Floats

_BLOCK_ELEMENTS = 2**19
_MANY_ROWS = 20_000


def row_blocks(rows: int, inputs: int) -> Iterator[slice]:
    """Cut rows into blocks that take a few MB once they are encoded."""
    step = max(1, _BLOCK_ELEMENTS // inputs)
    return (slice(start, start + step) for start in range(0, rows, step))


def engine_for(rows: int) -> EngineName:
    """Compiling pays for many rows, and for a single one, after which more calls are sure to come."""
    return "array" if 1 < rows < _MANY_ROWS else "auto"


class Predictor:
    """A network's logits. Few rows take a float64 copy on the host, so that a row's place changes nothing."""

    def __init__(self, network: MLP) -> None:
        self.network = network
        self._copy: tuple[object, MLP] | None = None  # after the state that it was made from

    def logits(self, x: Floats, rows: int) -> Floats:
        """The members' mean logits for `x`, a block of a table of so many rows."""
        if rows >= _MANY_ROWS:
            return backends.to_host(self.network.logits(x)).astype(float)
        state = self.network._model.state  # users may train `networks_` on
        if not self._copy or self._copy[0] is not state:
            self._copy = state, self.network.to("numpy", dtype="float64")
        return self._copy[1].logits(x, engine=engine_for(rows))
