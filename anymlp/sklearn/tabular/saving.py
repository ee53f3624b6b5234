"""A fitted table model as JSON and named arrays, and back. Only the kinds listed here can be made."""

from typing import Any

import numpy as np

from ...backends import Backend
from ...files.container import Contents
from ...formulas.losses import LOSSES, BuiltInLoss
from ...network import MLP, from_contents, to_contents
from .encoding import Encoding, Known
from .features import Numeric
from .noise import Noise

_RECORDS: dict[str, Any] = {kind.__name__: kind for kind in (Encoding, Known, Numeric, Noise)}
FITTED = {"networks_", "classes_", "_encoding", "_shares", "_sharpness", "_offset", "_unit", "_noise"}


def contents_of(estimator: Any) -> Contents:
    tensors = {}

    def described(value: Any, name: str) -> Any:
        if isinstance(value, MLP):
            content, own = to_contents(value, solver_state=False)
            tensors.update({f"{name}.{key}": array for key, array in own.items()})
            return content
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            tensors[name] = value
            return {"tensor": name}
        if isinstance(value, np.ndarray):
            is_time = value.dtype.kind in "Mm"
            return {
                "labels": described([*(value.view(np.int64) if is_time else value)], name),
                "dtype": value.dtype.str,
            }
        if isinstance(value, BuiltInLoss):
            return {"loss": value.name, "settings": value.settings}
        if isinstance(value, dict):
            return {"pairs": described([list(pair) for pair in value.items()], name)}
        if type(value) in _RECORDS.values():
            fields = {key: described(each, f"{name}.{key}") for key, each in value._asdict().items()}
            return {"record": type(value).__name__, "fields": fields}
        if isinstance(value, list):
            return [described(each, f"{name}.{index}") for index, each in enumerate(value)]
        return value.item() if isinstance(value, np.generic) else value

    settings = estimator.get_params() | {"backend": "numpy"}
    if not isinstance(settings["random_state"], int | np.integer):
        settings["random_state"] = None  # a generator has moved on since the fit
    fitted = {name: value for name, value in vars(estimator).items() if name in FITTED}
    parts = {"settings": settings, "fitted": fitted}
    table = {
        part: {key: described(v, key.strip("_")) for key, v in values.items()}
        for part, values in parts.items()
    }
    return Contents({"table": table | {"kind": type(estimator).__name__}}, tensors)


def restored(kind: Any, contents: Contents, backend: Backend) -> Any:
    def value(saved: Any, name: str) -> Any:
        match saved:
            case {"network": _}:
                own = {
                    k.removeprefix(f"{name}."): v
                    for k, v in contents.tensors.items()
                    if k.startswith(f"{name}.")
                }
                return from_contents(Contents(saved, own), backend)
            case {"tensor": key}:
                return contents.tensors[key]
            case {"labels": labels, "dtype": dtype}:
                return np.array(labels, str if np.dtype(dtype).kind == "U" else dtype)
            case {"loss": loss, "settings": settings}:
                return LOSSES[loss](**settings)
            case {"pairs": pairs}:
                return dict(pairs)
            case {"record": record, "fields": fields}:
                return _RECORDS[record](**{key: value(each, f"{name}.{key}") for key, each in fields.items()})
            case list():
                return [value(each, f"{name}.{index}") for index, each in enumerate(saved)]
        return saved

    table = contents.content.get("table", {"kind": "plain network"})
    if table["kind"] != kind.__name__:
        raise ValueError(f"it holds a {table['kind']}, and no {kind.__name__}")
    estimator = kind(**{key: value(saved, key) for key, saved in table["settings"].items()})
    vars(estimator).update(
        {key: value(table["fitted"][key], key.strip("_")) for key in FITTED & table["fitted"].keys()}
    )
    return estimator
