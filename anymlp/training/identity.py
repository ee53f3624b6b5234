"""What makes a fit the same fit again: its data, its settings and its start."""

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import backends
from ..backends import Array, Backend
from ..data.examples import Examples
from ..files.container import digest
from ..files.networks import describe_architecture, finite_or_none, state_parts
from ..formulas.losses import BuiltInLoss, sampled_gradient
from ..state import State
from .datasets import Given
from .options import Options
from .steps import Model

# A fit can go on under other values of these.
_FREE_OPTIONS = {"epochs", "time_limit", "callback", "progress", "engine", "checkpoint", "started"}


def settings_identity(model: Model, backend: Backend, options: Options, given: Given) -> dict[str, Any]:
    loss = model.loss
    described: dict[str, Any]
    if isinstance(loss, BuiltInLoss):
        described = {"name": loss.name, "settings": loss.settings}
    else:
        described = {
            "name": loss.name,
            "samples": finite_or_none(sampled_gradient(loss, backend, model.architecture)),
        }
    settings = {name: plain(value) for name, value in vars(options).items() if name not in _FREE_OPTIONS}
    return settings | {
        "loss": described,
        "validation": given.validation if isinstance(given.validation, float) else None,
    }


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
    }


def plain(value: Any) -> Any:
    """A setting as JSON. A function of the step is known by its values instead."""
    if dataclasses.is_dataclass(value):
        fields = {field.name: plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"kind": type(value).__name__} | fields
    if isinstance(value, tuple | list | np.ndarray):
        return [plain(each) for each in value]
    return "function" if callable(value) else value.item() if isinstance(value, np.generic) else value


def data_identity(given: Given) -> str:
    def pieces() -> Iterator[tuple[str, Array]]:
        for examples in given:
            if isinstance(examples, np.ndarray):
                yield "held out", examples
            elif isinstance(examples, Examples):
                for source in filter(None, (examples.x, examples.y, examples.weights)):
                    # In blocks of one size and dtype, so that it does not matter where the data is held.
                    for _, block in source.on_host().blocks():
                        yield source.name, backends.to_host(block).astype(np.float64, copy=False)

    return digest("", pieces())


def start_identity(state: State) -> str:
    """Leaves out what was drawn without a seed: the same program would draw something else each time."""
    content, tensors = state_parts(state._replace(run=None, seed=0 if state.by_chance else state.seed))
    if "parameters" in state.by_chance:
        tensors = {}
    return digest(json.dumps(content), tensors.items())
