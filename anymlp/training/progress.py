"""A progress bar that appears only when a fit turns out to be long and somebody is watching."""

import sys
import time
import warnings
from typing import Any

from .history import History

_QUIET_SECONDS = 2.0


def _is_watched() -> bool:
    return "ipykernel" in sys.modules or bool(sys.stderr and sys.stderr.isatty())


class Progress:
    def __init__(self, wanted: bool | None, epochs: int, history: History) -> None:
        self._epochs, self._history = epochs, history
        self._bar: Any = None
        self._due: float | None = None
        if wanted or (wanted is None and _is_watched()):
            self._due = time.monotonic() + (0 if wanted else _QUIET_SECONDS)

    def show(self, epochs_done: float) -> None:
        if self._due is None or time.monotonic() < self._due:
            return
        if self._bar is None:
            with warnings.catch_warnings(action="ignore"):  # a notebook without widgets gets a text bar
                from tqdm.auto import tqdm
            layout = "{l_bar}{bar}| {n:.1f}/{total} epochs [{elapsed}<{remaining}{postfix}]"
            self._bar = tqdm(total=self._epochs, initial=epochs_done, bar_format=layout, miniters=0)
        curves = {"loss": self._history.loss, "validation": self._history.validation_loss}
        self._bar.set_postfix({name: f"{curve[-1]:.4g}" for name, curve in curves.items() if curve}, False)
        self._bar.n = epochs_done  # set, not added: rounding must not carry it past the total
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
