"""A progress bar that appears only when a call turns out to be long and somebody is watching."""

import math
import time
import warnings
from typing import Any


class Bar:
    """A share from 0 to 1 beside a line of text. It `is_due` after `delay` seconds, or never for None."""

    def __init__(self, delay: float | None) -> None:
        self._bar: Any = None
        self._due = math.inf if delay is None else time.monotonic() + delay

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def show(self, share: float, text: str) -> None:
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets a text bar
                from tqdm.auto import tqdm
            layout = "{percentage:3.0f}%|{bar}| {desc}"
            self._bar = tqdm(desc=text, total=1, initial=share, bar_format=layout, miniters=0)
        self._bar.set_description_str(text, refresh=False)
        self._bar.n = share  # set, not added: rounding must not carry it past the total
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
