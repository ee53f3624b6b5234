"""Checks a table estimator's constructor arguments, and converts them to JSON and back."""

import inspect
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn import model_selection

from ..toolkit import LOSSES, Budget, BuiltInLoss, Schema, arguments, loss_with_output

_MAX_EFFORT = 100
CV_NOT_SAVED = "not saved"  # takes the place of a `cv` that a file or a pickle leaves out
# The only splitters that a file can name, so that loading makes no other object.
_NAMES = ["KFold", "StratifiedKFold", "GroupKFold", "StratifiedGroupKFold", "LeaveOneGroupOut"]
_NAMES += ["ShuffleSplit", "StratifiedShuffleSplit", "GroupShuffleSplit", "TimeSeriesSplit"]
_SPLITTERS = {name: getattr(model_selection, name) for name in _NAMES}


def check_settings(settings: Mapping[str, Any]) -> None:
    """Check those of an estimator's settings that are given."""
    Budget(settings.get("time_limit"), settings.get("progress"))
    if settings.get("members") is not None:
        arguments.integer("members", settings["members"], at_least=2)
    arguments.real("effort", settings.get("effort", 1), above=0, at_most=_MAX_EFFORT)
    cv = settings.get("cv")
    if isinstance(cv, numbers.Number):
        arguments.integer("cv", cv, at_least=2)
    is_known = cv is None or isinstance(cv, numbers.Number) or hasattr(cv, "split") or np.iterable(cv)
    if not (cv == CV_NOT_SAVED if isinstance(cv, str) else is_known):
        raise TypeError(f"cv must be a splitter, a list of (train, test) or a number of folds, not {cv!r}")
    if isinstance(name := settings.get("loss", "squared_error"), str):
        arguments.choice("loss", name, [each for each in LOSSES if "entropy" not in each])
    loss, output = loss_with_output(name)
    if not isinstance(loss, BuiltInLoss) or output not in ("identity", "exp"):
        raise ValueError(f"loss must be one of the built-in losses for numbers, not {loss.name!r}")
    weights = settings.get("class_weight")
    if isinstance(weights, dict):
        for weight in weights.values():
            arguments.real("a weight in class_weight", weight, at_least=0)
    elif weights is not None:
        arguments.choice("class_weight, unless a dict,", weights, ["balanced"])


def without_rows(cv: Any) -> Any:
    """Return `cv`, or CV_NOT_SAVED if it may list rows, as `PredefinedSplit` does."""

    def holds_no_rows(value: Any) -> bool:
        if isinstance(value, dict):
            return all(str(key).isidentifier() and holds_no_rows(each) for key, each in value.items())
        return isinstance(value, numbers.Number | np.bool_ | str | type | np.random.RandomState | None)

    fields = getattr(cv, "__dict__", None) if hasattr(cv, "split") else None
    return cv if holds_no_rows(cv if fields is None else fields) else CV_NOT_SAVED


def describe_settings(settings: Mapping[str, Any], schema: Schema) -> dict[str, Any]:
    """The settings as JSON, under their saved names. The backend is left to whoever loads the file."""
    check_settings(settings)
    found = {name: _json_scalar(settings[name]) for name in schema.attributes.values() if name in settings}
    found.pop("backend", None)
    cv, loss, weights = (settings.get(name) for name in ("cv", "loss", "class_weight"))
    if type(cv) in _SPLITTERS.values():
        own = {name: _json_scalar(getattr(cv, name)) for name in inspect.signature(type(cv)).parameters}
        found["cv"] = {"name": type(cv).__name__, "settings": own}
    elif cv is not None and found["cv"] is None:
        found["cv"] = CV_NOT_SAVED
    if isinstance(loss, BuiltInLoss):
        found["loss"] = {"name": loss.name, "settings": loss.settings}
    if isinstance(weights, dict):
        found["class_weight"] = [[*map(_json_scalar, pair)] for pair in weights.items()]
    return schema.saved(found)


def _json_scalar(value: Any) -> Any:
    """Return a number or a text as JSON takes it, and None for anything else, such as a random generator."""
    value = value.item() if isinstance(value, np.generic) else value
    return value if isinstance(value, int | float | str) else None


def read_settings(saved: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Rebuild the constructor's arguments from JSON. One that is absent keeps its default."""
    if unknown := saved.keys() - (schema.attributes.keys() - {"backend"}):
        raise ValueError(f"it has the unknown settings {sorted(unknown)}")
    found = schema.restored(saved)
    for name, makers in (("cv", _SPLITTERS), ("loss", LOSSES)):
        if isinstance(found.get(name), dict):
            own = found[name]["settings"]
            if any(value != _json_scalar(value) for value in own.values()):
                raise ValueError(f"its {name} has the settings {own}")
            found[name] = makers[found[name]["name"]](**own)
    if isinstance(found.get("class_weight"), list):
        found["class_weight"] = dict(found["class_weight"])
    if isinstance(found.get("cv"), list):
        raise ValueError("its cv is a list")
    if found.get("random_state") is not None:
        arguments.integer("random_state", found["random_state"], at_least=0)
    check_settings(found)
    return found
