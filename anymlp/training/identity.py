"""What makes a fit the same fit again: its data, its settings and its start. Checkpoints hold all three."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Backend
from ..data.checks import Examples
from ..files.container import digest
from ..files.networks import describe_architecture, state_parts
from ..formulas import fingerprints
from ..schemas import Schema
from ..state import State
from .datasets import Given
from .options import Options
from .steps import Model

# The options that a fit must keep to go on. One that is added later goes in with the value that it replaces.
SETTINGS = Schema(
    "settings",
    "solver batch_size shuffle reduction l2 dropout input_rates rescale patience min_improvement",
)
# All that the digest of a start covers. Nothing can be added, or older checkpoints would not be recognised.
_START_FIELDS = ("seed", "will_scale", "columns", "epochs", "steps", "solver", "diverged")
_START_GROUPS = ("weights", "biases", "moments", "scaling")
_START_STATISTICS = ("mean", "deviation", "low", "high")


def settings_identity(
    model: Model, backend: Backend, options: Options, given: Given, like: Any = None
) -> dict[str, Any]:
    """With a checkpoint's settings as `like`, the user's functions are described as they are there."""
    settings = SETTINGS.described({name: getattr(options, name) for name in SETTINGS.attributes.values()})
    settings["loss"] = fingerprints.of_loss(
        model.loss, model.architecture, backend, like["loss"] if like else ()
    )
    settings["validation"] = given.validation if isinstance(given.validation, float) else None
    if like is None or "activation formulas" in like:
        settings["activation formulas"] = fingerprints.calls_now(model.architecture)
    return settings


def team_identity(model: Model, backend: Backend, options: Options, given: Given) -> dict[str, Any]:
    """What the ranks of one fit must agree on."""
    sets = [each for each in given if isinstance(each, Examples)]
    return {
        **describe_architecture(model.architecture, backend),
        **settings_identity(model, backend, options, given),
        "epochs": options.epochs,
        "time_limit": options.time_limit,
        "use of a checkpoint": options.checkpoint is not None,
        "kind of validation": [type(given.validation).__name__, getattr(given.validation, "ndim", None)],
        "columns": [(each.x.columns, each.y.columns if each.y.width > 1 else None) for each in sets],
        "columns of sample weights": [each.weights and each.weights.width for each in sets],
        "use of target weights": [each.target_weights is not None for each in sets],
    }


def data_identity(given: Given) -> str:
    def pieces() -> Iterator[tuple[str, Array]]:
        for examples in given:
            if isinstance(examples, np.ndarray):
                yield "held out", examples
            elif isinstance(examples, Examples):
                for source in filter(
                    None, (examples.x, examples.y, examples.weights, examples.target_weights)
                ):
                    # In blocks of one size and dtype, so that it does not matter where the data is held.
                    for _, block in source.on_host().blocks():
                        yield source.name, backends.to_host(block).astype(np.float64, copy=False)

    return digest("", pieces())


def start_identity(state: State) -> str:
    """Leaves out what was drawn without a seed: the same program would draw something else each time."""
    content, tensors = state_parts(state._replace(seed=0) if state.is_unseeded else state)
    arrays = [(name, array) for name, array in tensors.items() if name.partition(".")[0] in _START_GROUPS]
    known = state.summaries
    for side, summary in {"inputs": known.inputs, "targets": known.targets}.items() if known else ():
        if summary:
            arrays.append((f"summaries.{side}.weight", np.asarray(summary.weight.max())))
            arrays += [(f"summaries.{side}.{name}", getattr(summary, name)) for name in _START_STATISTICS]
    text = json.dumps({name: content[name] for name in _START_FIELDS} | {"run": None})
    return digest(text, [] if state.is_unseeded and state.is_drawn else arrays)
