"""Tells whether a user's formulas have changed since the last step, where possible without tracing them."""

import dis
import functools
import math
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from ..formulas.architecture import Architecture
from ..formulas.losses import Loss
from .fingerprints import step_constants
from .guards import GuardedActivation, GuardedLoss

_IMMUTABLE = frozenset({type(None), bool, int, float, np.float32, np.float64, str})


class Watcher:
    """Watches the formulas of a compiled step.

    A plain function whose variables hold only numbers is the same while those are. Any other formula is
    traced for each answer, which takes longer than a small network's step.
    """

    def __init__(self, architecture: Architecture, loss: Loss | None) -> None:
        self._trace = functools.partial(step_constants, architecture, loss)
        self._traced = self._trace()
        formulas: list[Any] = [loss.given.value, loss.given.gradient] if isinstance(loss, GuardedLoss) else []
        for each in architecture.guards:
            formulas += (
                [each.given.value, each.given.derivative] if type(each) is GuardedActivation else [each]
            )
        readers = [*map(_reader, dict.fromkeys(filter(None, formulas)))]
        self._readers, self._are_plain = [*filter(None, readers)], all(readers)
        self._values = [read() for read in self._readers]

    def is_unchanged(self) -> bool:
        if self._are_plain:
            values = [read() for read in self._readers]
            if None not in values and values == self._values:
                return True
        return self._trace() == self._traced


def _reader(formula: Any) -> Callable[[], list[Any] | None] | None:
    """Return a function that lists a formula's code and variables, or gives None if one is mutable."""
    if type(formula) is not FunctionType or formula.__kwdefaults__:
        return None
    steps = list(dis.get_instructions(formula.__code__))
    if any(step.opname == "IMPORT_NAME" or isinstance(step.argval, CodeType) for step in steps):
        return None
    names = [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]

    def read() -> list[Any] | None:
        values = [*map(formula.__globals__.get, names), *(formula.__defaults__ or ())]
        try:
            for cell in formula.__closure__ or ():
                values.append(cell.cell_contents)
        except ValueError:  # the variable is not yet set
            return None
        for value in values:
            if type(value) not in _IMMUTABLE and value is not math:
                return None
        return [formula.__code__, values]

    return read
