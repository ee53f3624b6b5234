"""Decides how many threads a run gets and how they share it, from its rows and from the cores.

Work is counted as in `kernels.work`. These choices change the speed, never the result.
"""

import math
from typing import NamedTuple

STEP_WORK_PER_THREAD = 1_000_000  # below it, a step's barriers cost more than another thread saves
_RUN_WORK_PER_THREAD = 8_000_000  # below it, the run is over before another thread has woken
_MAX_WORKING_BYTES = 2**28  # of all threads that take whole steps


class Sharing(NamedTuple):
    """What a program's steps cost, and the ways in which threads can share them."""

    capacity: int  # the rows of a full step
    row_work: int  # of a full step, in the kernels that shrink with its rows
    fixed_work: int  # in the other kernels
    max_parts: int  # the most threads that can share a stage
    max_step_threads: int  # the most that can take whole steps without queueing for the carried arrays
    working_bytes: int
    scratch_bytes: int

    def min_rows(self) -> float:
        """The rows below which a run certainly stays on one thread."""
        if max(self.max_parts, self.max_step_threads) == 1:
            return math.inf
        return 2 * _RUN_WORK_PER_THREAD / (self.row_work / self.capacity + self.fixed_work)

    def choose(self, pass_rows: int, passes: int, limit: int) -> tuple[str, int]:
        """Return the entry point and the number of threads, at most `limit`, for a run."""
        steps = math.ceil(pass_rows / self.capacity) * passes
        run_work = self.row_work * pass_rows * passes // self.capacity + self.fixed_work * steps
        limit = max(1, min(limit, run_work // _RUN_WORK_PER_THREAD))
        parts = max(1, min(limit, self.max_parts, run_work // steps // STEP_WORK_PER_THREAD))
        by_memory = _MAX_WORKING_BYTES // (self.working_bytes + 1)
        threads = max(1, min(limit, self.max_step_threads, steps, by_memory))
        speedup = min(steps / math.ceil(steps / threads), pass_rows * passes / self.capacity)
        # Whole steps need no barriers and pack each matrix once, so they win a close call.
        return ("share_steps", threads) if threads > 1 and speedup >= 0.9 * parts else ("share_stages", parts)

    def memory_bytes(self, entry: str, threads: int) -> int:
        """The memory that an entry point needs for so many threads."""
        return self.working_bytes * (threads if entry == "share_steps" else 1) + self.scratch_bytes * threads
