"""The processes (MPI ranks) of one fit. A failure in one of them ends all, and leaves none waiting.

There are two kinds of exchange. In `all_gather`, any rank can report a failure. `all_reduce` has no room for
that, so it is declared beforehand: a rank that fails still takes part in those declared, and then reports.
"""

import contextlib
import itertools
import math
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from . import backends
from .backends import Array, Backend


class Communicator:
    """The collective operations of one fit. This base class is a process that works alone."""

    rank, size = 0, 1

    def all_gather(self, topic: Any, value: Any = None) -> list[Any]:
        """Return every rank's value. `topic` labels the exchange, so that ranks out of step are noticed."""
        return [value]

    def expect_all_reduces(self, count: int, like: Array) -> None:
        """Declare how many all-reduces of such an array follow, so that a failing rank can join them."""

    def all_reduce(self, array: Array) -> Array:
        """Return the sum over the ranks, in an all-reduce that was declared. It may overwrite the array."""
        return array

    def sum(self, array: Array) -> Array:
        self.expect_all_reduces(1, array)
        return self.all_reduce(array)

    def broadcast(self, topic: str, make: Callable[[], Any]) -> Any:
        return self.all_gather(topic, None if self.rank else make())[0]

    def require_same(self, settings: dict[str, Any], is_alike: Callable[[Any, Any], bool]) -> None:
        first, *others = self.all_gather("settings", settings)
        for (rank, other), name in itertools.product(enumerate(others, 1), first):
            if not is_alike(first[name], other.get(name)):
                values = f"rank 0 has {first[name]} and rank {rank} has {other.get(name)}"
                raise ValueError(f"all ranks need the same {name}, but {values}")


ALONE = Communicator()


class _Failure(NamedTuple):
    kind: type[BaseException]
    message: str


class _Ranks(Communicator):
    def __init__(self, comm: Any, backend: Backend) -> None:
        from mpi4py import MPI

        self._comm, self._in_place, self._backend = comm, MPI.IN_PLACE, backend
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._pending, self._has_ended, self.is_interrupted = 0, False, False
        self._like: Array = None
        self.on_device: Callable[[Array], None] | None = None

    def all_gather(self, topic: Any, value: Any = None) -> list[Any]:
        if self.is_interrupted:
            raise KeyboardInterrupt
        messages = self._comm.allgather((topic, value))
        for rank, (_, sent) in enumerate(messages):
            if isinstance(sent, _Failure):
                self._has_ended = True
                raise sent.kind(f"on rank {rank}: {sent.message}")
        if any(theirs != topic for theirs, _ in messages):
            self._has_ended = True
            raise RuntimeError(
                f"the ranks are out of step: they have come to {[each for each, _ in messages]}"
            )
        return [value for _, value in messages]

    def expect_all_reduces(self, count: int, like: Array) -> None:
        self.all_gather(f"{count} sums of {tuple(like.shape)} {like.dtype}")
        self._pending, self._like = count, like

    def all_reduce(self, array: Array) -> Array:
        if self.on_device and self._backend.holds(array):
            self._pending -= 1
            self.on_device(array)
            return array
        on_host = np.require(backends.to_host(array), requirements=["C", "W"])
        self._pending -= 1
        self._comm.Allreduce(self._in_place, on_host)
        return self._backend.put(on_host) if backends.is_foreign(array) else on_host

    def report(self, error: BaseException) -> None:
        """Join the all-reduces that are still declared, and then raise this error on the other ranks."""
        if self._has_ended:
            return
        with self._backend.active():  # or the array would land on another GPU, and go through MPI
            while self._pending:
                self.all_reduce(self._like * math.nan)
        kinds = (KeyboardInterrupt, ValueError, TypeError, MemoryError, OSError)
        kind = next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
        self._comm.allgather((None, _Failure(kind, f"{type(error).__name__}: {error}")))


def connect(mpi_comm: Any, backend: Backend) -> contextlib.AbstractContextManager[Communicator]:
    """Wrap an mpi4py communicator for the length of one fit. None stands for this process alone."""
    if mpi_comm is not None and not hasattr(mpi_comm, "Allreduce"):
        raise TypeError(f"comm must be an mpi4py communicator such as MPI.COMM_WORLD, not {mpi_comm!r}")
    is_alone = mpi_comm is None or mpi_comm.Get_size() == 1
    return contextlib.nullcontext(ALONE) if is_alone else _connected(mpi_comm, backend)


@contextlib.contextmanager
def _connected(mpi_comm: Any, backend: Backend) -> Iterator[Communicator]:
    comm = _Ranks(mpi_comm, backend)
    with _interrupts_deferred(comm):
        try:
            comm.on_device = backends.nccl_all_reduce(backend, comm.rank, comm.all_gather)
            yield comm
            comm.all_gather("the end")
        except BaseException as error:
            comm.report(error)
            raise


@contextlib.contextmanager
def _interrupts_deferred(comm: _Ranks) -> Iterator[None]:
    """Delay Ctrl-C until the next `all_gather`: within an exchange it would put the ranks out of step."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, lambda *_: setattr(comm, "is_interrupted", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


def rows_taken(counts: Sequence[int], rank: int, done: int) -> int:
    """Return how many of its rows a rank has given to the batches, when all together have given `done`.

    Each rank takes its share, rounded down, of what the ranks before it have left. So the shares add up to
    `done`, never shrink, and end at each rank's count.
    """
    total = sum(counts)
    for count in counts[:rank]:
        done, total = done - done * count // total, total - count
    return done * counts[rank] // total
