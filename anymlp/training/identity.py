"""Describes a fit's settings and its start, by which a checkpoint or another rank recognises the same fit."""

import json
from typing import Any

import numpy as np

from ..backends import Backend
from ..custom import fingerprints
from ..data.checks import Validation
from ..data.inputs import InputArray
from ..files.container import digest
from ..files.networks import describe_architecture, state_parts
from ..formulas.objective import Examples, Objective
from ..schemas import Schema
from ..state import State
from .options import Options

# The options that a resumed fit must keep. A new one needs the value that older checkpoints imply.
SETTINGS = Schema(
    "settings",
    "solver batch_size shuffle reduction l2 dropout input_rates rescale patience min_improvement",
)
# All that the digest of a start covers. Nothing can be added, or older checkpoints would not be recognised.
_START_FIELDS = ("seed", "will_scale", "columns", "epochs", "steps", "solver", "diverged")
_START_STATISTICS = ("mean", "deviation", "low", "high")


def settings_identity(
    objective: Objective, backend: Backend, options: Options, validation: Validation, like: Any = None
) -> dict[str, Any]:
    """Describe a fit's settings. A user's functions take the form that they have in `like`, if given."""
    settings = SETTINGS.described({name: getattr(options, name) for name in SETTINGS.attributes.values()})
    settings["loss"] = fingerprints.of_loss(
        objective.loss, objective.architecture, backend, like["loss"] if like else ()
    )
    settings["validation"] = validation if isinstance(validation, float) else None
    settings["activation formulas"] = fingerprints.saved_digests(objective.architecture)
    return settings


def rank_identity(
    objective: Objective,
    backend: Backend,
    options: Options,
    examples: Examples[InputArray],
    validation: Validation,
) -> dict[str, Any]:
    """Describe what the ranks of one fit must agree on."""
    sets = [each for each in (examples, validation) if isinstance(each, Examples)]
    return {
        **describe_architecture(objective.architecture, backend),
        **settings_identity(objective, backend, options, validation),
        "width of y": [each.y.width for each in sets if objective.loss._takes_raw_targets],
        "epochs": options.epochs,
        "time_limit": options.time_limit,
        "use of a checkpoint": options.checkpoint is not None,
        "kind of validation": [type(validation).__name__, getattr(validation, "ndim", None)],
        "columns": [(each.x.columns, each.y.columns if each.y.width > 1 else None) for each in sets],
        "columns of sample weights": [each.sample_weights and each.sample_weights.width for each in sets],
        "use of target weights": [each.target_weights is not None for each in sets],
        "use of gradients": [each.gradients is not None for each in sets],
    }


def start_identity(state: State) -> str:
    """Digest a fit's starting state, except what was drawn without a seed, which differs from run to run."""
    content, tensors = state_parts(state._replace(seed=0) if state.is_unseeded else state)
    arrays = [
        (name, array)
        for name, array in tensors.items()
        if not name.startswith(("summaries.inputs.", "summaries.targets.", "summaries.loss_gradients."))
    ]
    known = state.summaries and state.summaries.up_to_date()
    for side, summary in {"inputs": known.inputs, "targets": known.targets}.items() if known else ():
        if summary:
            arrays.append((f"summaries.{side}.weight", np.asarray(summary.weight.max())))
            arrays += [(f"summaries.{side}.{name}", getattr(summary, name)) for name in _START_STATISTICS]
    text = json.dumps({name: content[name] for name in _START_FIELDS} | {"run": None})
    return digest(text, [] if state.is_unseeded and state.is_drawn else arrays)
