"""A progress bar that appears only when a call turns out to be long and somebody is watching."""

import math
import time
import warnings
from typing import Any

from .history import History
from .options import Options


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


class Progress:
    """The bar of a fit."""

    def __init__(self, options: Options, history: History) -> None:
        self._options, self._history, self._first_epoch = options, history, len(history.loss)
        self._bar = Bar(options.progress_delay)

    def show(self, epochs_done: float) -> None:
        if not self._bar.is_due:
            return
        from tqdm import tqdm

        options, elapsed = self._options, time.monotonic() - self._options.started
        # The fit ends with its epochs or with its time, whichever comes first.
        share = (epochs_done - self._first_epoch) / (options.epochs - self._first_epoch)
        share = min(1.0, max(share, elapsed / (options.time_limit or math.inf)))
        remaining = tqdm.format_interval(elapsed / share - elapsed) if share else "?"
        curves = {"loss": self._history.loss, "validation": self._history.validation_loss}
        losses = "".join(f", {name}={curve[-1]:.4g}" for name, curve in curves.items() if curve)
        text = (
            f"{epochs_done:.1f}/{options.epochs} epochs [{tqdm.format_interval(elapsed)}<{remaining}{losses}]"
        )
        self._bar.show(share, text)

    def close(self) -> None:
        self._bar.close()
