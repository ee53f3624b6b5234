"""What is particular to training several members at once: their own numbers, and their own failures."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import backends, trees
from ..backends import Array, Backend
from ..data.dataset import Dataset
from ..state import State
from .steps import Model

Flags = NDArray[np.bool_]
_SAMPLE_ROWS = 512


def check_count(name: str, value: Any, members: int | None) -> None:
    if isinstance(value, tuple) and len(value) != members:
        has = "no members" if members is None else f"{members} members"
        raise ValueError(f"{name} has {len(value)} entries, but the network has {has}")


def for_members(value: Any, members: int, of_one: Callable[[Any], Any] = float) -> NDArray[np.float64]:
    """A setting, or one for each member, as (steps or 1, members, 1, 1)."""
    columns = [np.atleast_1d(of_one(each)) for each in (value if isinstance(value, tuple) else [value])]
    stacked = np.stack(np.broadcast_arrays(*columns), axis=1)
    return np.broadcast_to(stacked, (len(stacked), members))[..., None, None]


def _learned(state: State) -> Any:
    return state.parameters, state.solver and state.solver.moments


def select(backend: Backend, flags: Flags, chosen: State, other: State) -> State:
    """`other`, with the parameters and moments of `chosen` in the flagged members."""
    if flags.all():
        return other._replace(parameters=chosen.parameters, solver=chosen.solver)
    if not flags.any():
        return other
    xp, mask = backend.xp, backend.put(flags)
    pairs = zip(*map(trees.leaves, map(_learned, (chosen, other))), strict=True)
    parameters, moments = trees.with_leaves(
        _learned(other), (xp.where(xp.reshape(mask, (-1, *[1] * (a.ndim - 1))), a, b) for a, b in pairs)
    )
    return other._replace(
        parameters=parameters, solver=other.solver and other.solver._replace(moments=moments)
    )


def not_finite(backend: Backend, state: State) -> Flags:
    xp, arrays = backend.xp, trees.leaves(_learned(state))
    members = arrays[0].shape[0] if arrays[0].ndim == 3 else 1
    probe = sum(xp.sum(xp.reshape(array * 0, (members, -1)), axis=1) for array in arrays)
    return np.isnan(backends.to_host(probe))


def run_away(model: Model, data: Dataset, state: State) -> Flags:
    """Members that are still finite, but far worse than both no model at all and the best member."""
    xp, blocks = data.backend.xp, data.blocks()
    tables, order = next(blocks)
    sample = order[:: max(1, order.shape[0] // _SAMPLE_ROWS)]

    def losses(parameters: Any) -> Array:
        return backends.to_host(model.add_loss(xp, 0.0, parameters, tables, sample, None))

    found, baseline = losses(state.parameters), losses(trees.map_leaves(xp.zeros_like, state.parameters))
    blocks.close()
    best = np.delete(np.where(np.isnan(found), np.inf, found), state.diverged).min()
    return ~(found <= np.maximum(baseline + abs(baseline), best + 9 * abs(best)))
