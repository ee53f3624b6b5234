"""How much to do at a time, so that memory stays bounded and Ctrl-C and the time limit are heard.

These sizes follow from shapes alone, never from timing, so a run repeats bit for bit.
"""

import numpy as np

from .. import backends
from ..backends import Backend
from ..formulas.architecture import Architecture
from .engines import MAX_STEPS

_UNIT_WORK = 200  # an activation and its derivative take about as long as this many operations of a product
_UPDATE_WORK = 100  # likewise for updating one parameter
_MIN_ROWS = 256  # below it, products lose speed
_ARRAY_STEPS = 32
_DEVICE_CAPACITIES = (32, 256, 2048, 16384)  # a program's memory grows with its capacity


def _budget(backend: Backend) -> tuple[int, int]:
    """The operations and the activations of one go: a fraction of a second, and tens of MB on the host."""
    return (10**10, 2**22) if backend.on_host else (10**12, 2**28)


def _row_work(architecture: Architecture) -> int:
    return 6 * architecture.parameter_count + _UNIT_WORK * architecture.unit_count


def rows_at_once(architecture: Architecture, backend: Backend) -> int:
    """The most rows to push through the network together. A larger batch is taken in pieces."""
    work, activations = _budget(backend)
    return max(_MIN_ROWS, min(2 * work // _row_work(architecture), activations // architecture.unit_count))


def rows_in_a_pass(architecture: Architecture, backend: Backend) -> int:
    """The rows in a step of a compiled forward pass. One program then serves data of any length."""
    enough = 2048 if backend.on_host else max(_MIN_ROWS, min(2**16, 2**25 // architecture.unit_count))
    return min(enough, rows_at_once(architecture, backend))


def rows_to_compile_for(rows: int, backend: Backend, most: int) -> int:
    """The capacity of a program that predicts so many rows. Each capacity costs a compilation."""
    if backend.on_host:  # a single row has a program of its own, whose products are shaped for it
        return 1 if rows == 1 else most
    return next((capacity for capacity in _DEVICE_CAPACITIES if rows <= capacity < most), most)


def next_power_of_two(rows: int) -> int:
    """A power of two, so that folds of slightly different sizes share a program."""
    return 1 << (rows - 1).bit_length()


def steps_at_once(architecture: Architecture, backend: Backend, batch_size: int, compiled: bool) -> int:
    """The steps to take before Python looks up again."""
    step_work = batch_size * _row_work(architecture) + _UPDATE_WORK * architecture.parameter_count
    return max(1, min(MAX_STEPS if compiled else _ARRAY_STEPS, _budget(backend)[0] // step_work))


def require_memory(architecture: Architecture, backend: Backend, purpose: str, copies: int) -> None:
    needed = architecture.parameter_count * np.dtype(architecture.dtype).itemsize * copies
    available = min(backend.memory(), backends.host_memory())
    if needed > available:
        raise ValueError(
            f"sizes {list(architecture.sizes)} make {architecture.parameter_count:,} parameters, which take "
            f"{needed // 10**6:,} MB to {purpose}, but there are only {available / 1e6:,.0f} MB of memory"
        )
