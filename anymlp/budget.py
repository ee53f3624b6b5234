"""What all long calls share: the time limit, the progress bar, the rule for Ctrl-C, and the plateau test."""

import contextlib
import math
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from . import arguments

_QUIET_SECONDS = 2.0  # before a progress bar that nobody has asked for


def clock() -> float:
    """Return the time in seconds. Every budget reads it here, so that a test can replace it."""
    return time.perf_counter()  # unlike `monotonic`, it is fine enough on Windows to time a short call


class Budget:
    """The time and the progress bar of one call. Its time starts when it is made.

    It takes the user's `time_limit` and `progress`, and checks them. With ``progress=None`` the bar appears
    only in a terminal or notebook, and only once the call has turned out to be long.
    """

    def __init__(self, time_limit: float | None = None, progress: bool | None = False) -> None:
        self._started = clock()
        self.limit = math.inf if time_limit is None else arguments.real("time_limit", time_limit, above=0)
        if progress is None:
            is_watched = "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())
            self._bar_delay = _QUIET_SECONDS if is_watched else math.inf
        else:
            self._bar_delay = 0.0 if arguments.flag("progress", progress) else math.inf
        self._bar: Any = None

    @property
    def elapsed(self) -> float:
        """The seconds since the call began."""
        return clock() - self._started

    def remaining(self, share: float = 1.0) -> float:
        """Return the seconds until this share of the time limit has passed. They are negative after that."""
        return share * self.limit - self.elapsed

    @property
    def is_spent(self) -> bool:
        """Whether the time limit has passed."""
        return self.limit < math.inf and self.elapsed >= self.limit

    @property
    def shows_bar(self) -> bool:
        """Whether `show` would draw now. A loop of short steps asks this before it formats the bar's text."""
        return self._bar_delay < math.inf and self.elapsed >= self._bar_delay

    def share_done(self, work: float) -> float:
        """Return how far the call is, from 0 to 1: by its share of the `work` or of the time, if larger."""
        return min(1.0, max(work, self.elapsed / self.limit))

    def show(self, work: float, text: str) -> None:
        """Draw the bar at `share_done(work)` beside the text, if it is due."""
        if not self.shows_bar:
            return
        share = self.share_done(work)
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets a text bar
                from tqdm.auto import tqdm
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(desc=text, total=1, initial=share, bar_format=layout, miniters=0)
        self._bar.set_description_str(text, refresh=False)
        self._bar.n = share  # set, not added: rounding must not carry it past the total
        self._bar.update(0)

    @contextlib.contextmanager
    def running(self, best_result: Callable[[], Any]) -> Iterator[None]:
        """Enclose the call's work, and close the bar after it.

        Ctrl-C passes through, with ``best_result()`` as the exception's `result`: what the call would return
        if it ended here, or None. That replaces the result of any call inside this one.
        """
        try:
            yield
        except KeyboardInterrupt as interrupt:
            vars(interrupt)["result"] = best_result()
            raise
        finally:
            if self._bar is not None:
                self._bar.close()


def has_levelled_off(errors: Sequence[float], steps: int, ratio: float, *, best_of: int = 1) -> bool:
    """Return whether the last `steps` steps have failed to bring an error below `ratio` times what it was.

    `errors` has one entry for each step. Where they fluctuate, the least of the last `best_of` counts.
    """
    return len(errors) > steps and not min(errors[-best_of:]) < ratio * errors[-1 - steps]
