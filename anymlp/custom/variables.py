"""Tells whether a user's formulas have changed since the last step, where possible without tracing them."""

import dis
import functools
import math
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

    def __init__(self, architecture: Architecture, loss: Loss) -> None:
        self._architecture, self._traced = architecture, step_constants(architecture, loss)
        self._of_layers: list[Any] = []
        for each in architecture.guards:
            is_activation = type(each) is GuardedActivation
            self._of_layers += [each.given.value, each.given.derivative] if is_activation else [each]
        self._values = self._read(loss)

    def _read(self, loss: Loss) -> list[Any] | None:
        """List each formula's code and the values of its variables, or return None if one is mutable."""
        found: list[Any] = []
        of_loss = [loss.given.value, loss.given.gradient] if type(loss) is GuardedLoss else []
        for formula in self._of_layers + of_loss:
            values = [] if formula is None else _variables(formula)
            if values is None:
                return None
            found += formula and formula.__code__, values
        return found

    def is_unchanged(self, loss: Loss) -> bool:
        """Whether the step would be recorded as it was, with this loss, which may be another object."""
        if self._values is not None and self._read(loss) == self._values:
            return True
        return step_constants(self._architecture, loss) == self._traced


def _variables(formula: Any) -> list[Any] | None:
    """Return the values that a plain function reads besides its arguments, if all are immutable."""
    if type(formula) is not FunctionType or formula.__kwdefaults__:
        return None
    if (names := _global_names(formula.__code__)) is None:
        return None
    values = [*map(formula.__globals__.get, names), *(formula.__defaults__ or ())]
    try:
        for cell in formula.__closure__ or ():
            values.append(cell.cell_contents)
    except ValueError:  # the variable is not yet set
        return None
    for value in values:
        if type(value) not in _IMMUTABLE and value is not math:
            return None
    return values


@functools.lru_cache(256)
def _global_names(code: CodeType) -> list[str] | None:
    """Return the globals that some code reads, or None if an import or an inner function may read more."""
    steps = list(dis.get_instructions(code))
    if any(step.opname == "IMPORT_NAME" or isinstance(step.argval, CodeType) for step in steps):
        return None
    return [step.argval for step in steps if step.opname == "LOAD_GLOBAL"]
