"""The work behind `MLP.copy_from`: moves one network towards another of the same form."""

import functools
from typing import Any

import numpy as np

from .. import parameters, trees
from ..backends import Array, Backend, Namespace
from ..custom.fingerprints import is_alike
from ..files.networks import describe_architecture
from ..formulas.architecture import Architecture
from ..formulas.encodings import as_read, is_untrained
from ..formulas.layers import Parameters
from ..formulas.scaling import Scale, Scaling, between, on_logits
from ..state import Model, State
from .rescaling import fold_change


def moved_towards(model: Model, other: Model, share: float) -> State:
    """Return the model's state with the other's scaling, and its parameters a share of the way there."""
    architecture, backend, own, theirs = model.architecture, model.backend, model.state, other.state
    if architecture is not other.architecture:
        _require_same_form(architecture, other.architecture, backend)
    if not share:
        return own
    new = theirs.parameters  # a state never changes, so two networks can share its arrays
    if architecture.dtype != other.architecture.dtype or not backend.holds(next(iter(new.values()))):
        new = {name: backend.copy(array, architecture.dtype) for name, array in new.items()}
        parameters.require_finite(new, backend, "the other network's parameters")
    if share < 1:
        old = _in_units(model, theirs.scaling).parameters
        mixed = {name: array + share * (new[name] - array) for name, array in old.items()}
        for column in architecture.id_counts:
            mixed[f"embedding.{column}"] = _mixed_vectors(backend.xp, old, new, f"embedding.{column}", share)
        new = mixed
    return State(
        new,
        own.seed,
        theirs.scaling,
        theirs.summaries,
        *theirs.column_names,
        own.epochs,
        own.steps,
        diverged=theirs.diverged,
        is_unseeded=own.is_unseeded,
    )


def _mixed_vectors(xp: Namespace, old: Parameters, new: Parameters, table: str, share: float) -> Array:
    """Mix the vectors that two embeddings give each id. One that neither has trained stays unseen."""
    ours, theirs = (as_read(xp, each, table) for each in (old, new))
    return xp.where(
        is_untrained(old[table]) & is_untrained(new[table]), old[table], ours + share * (theirs - ours)
    )


@functools.lru_cache(maxsize=8)  # a target network is updated after every step
def _require_same_form(ours: Architecture, theirs: Architecture, backend: Backend) -> None:
    first, second = (describe_architecture(each, backend) for each in (ours, theirs))
    for name in ("sizes", "members", "activations", "output", "layers"):
        if not is_alike(first[name], second[name]):
            own, given = (
                each.output.name if name == "output" else getattr(each, name) for each in (ours, theirs)
            )
            raise ValueError(
                f"copy_from needs a network with the same {name}, but this has {own} and the other {given}"
            )


def _in_units(model: Model, scaling: Scaling | None) -> State:
    """Return a state that computes the model's function inside another scaling.

    Before a first fit, the parameters stand for any scaling, and stay as they are.
    """
    state, kind = model.state, model.architecture.output.kind
    old, new = state.scaling, scaling or Scaling()
    if old is None or _are_equal(old, new):
        return state
    if model.architecture.grid and old.inputs and not _are_equal(old.inputs, new.inputs):
        raise ValueError(
            "the two grids lie over different boxes, so their tables cannot be mixed: "
            "copy the network whole first, or give both the same HashGrid(box=...)"
        )
    inputs, targets = map(between, on_logits(old, kind), on_logits(new, kind))
    if inputs:  # a column that only the new scaling ignores stays at its old mean
        inputs = Scale(inputs.mean, np.where(inputs.deviation == 0, 1.0, inputs.deviation))
    return fold_change(state._replace(solver=None), model, Scaling(inputs, targets), balances=True)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two scalings, or two scales."""
    return first is second or trees.form(first, np.ndarray.tobytes) == trees.form(second, np.ndarray.tobytes)
