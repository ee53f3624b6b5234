"""A fitted table model as JSON and named arrays, and back. Nothing that is read is trusted.

The keys and the tensor names that are spelled out here are the format, which docs/tables.md describes.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ... import arguments
from ...backends import Backend
from ...files.container import VERSION, Contents
from ...network import MLP
from .columns import CATEGORIES, DURATIONS, EMPTY, NUMBERS, TIMES, ZONED_TIMES
from .encoding import Encoding, Known
from .features import CALENDAR_PARTS, Floats, Numeric
from .intervals import Doubt, Drift, Noise
from .migration import upgraded
from .model import Blend, Classification, Model, Regression

CLASSIFIER, REGRESSOR = "TabularClassifier", "TabularRegressor"
# Each kind of column by its name in a file, and how many numbers stand for one of its values.
_KINDS = {
    "unused": (EMPTY, 0),
    "numbers": (NUMBERS, 1),
    "durations": (DURATIONS, 1),
    "times": (TIMES, CALENDAR_PARTS),
    "zoned_times": (ZONED_TIMES, CALENDAR_PARTS),
    "categories": (CATEGORIES, None),
}
_KIND_NAMES = {kind: name for name, (kind, _) in _KINDS.items()}
_LARGEST_TARGET, _LARGEST_FACTOR = 1e200, 1e30  # past these, a prediction would overflow


def to_file(model: Model, settings: dict[str, Any]) -> Contents:
    """`settings` are JSON."""
    encoding, tensors = model.encoding, {"means": model.encoding.means}

    def network(name: str, network: MLP) -> Any:
        saved = network.to_dict(solver_state=False)
        tensors.update({f"{name}.{key}": array for key, array in saved["tensors"].items()})
        return saved["content"]["network"]

    def column(index: int, known: Known) -> dict[str, Any]:
        found = {"kind": _KIND_NAMES[known.kind], "numerics": [*map(_describe_numeric, known.numerics)]}
        if known.kind == CATEGORIES:
            # As a tensor, since safetensors limits the size of its header.
            tensors[f"columns.{index}.levels"] = np.frombuffer(json.dumps(known.levels).encode(), np.uint8)
            tensors[f"columns.{index}.effects"] = known.effects
            return found | {
                "flagged": known.flagged,
                "has_others": known.has_others,
                "blank": known.blank_share,
            }
        return found | {"blank": known.blank_share}

    table = {
        "kind": CLASSIFIER if isinstance(model, Classification) else REGRESSOR,
        "settings": settings,
        "names": encoding.names,
        "strict_levels": encoding.is_strict,
        "columns": [column(*each) for each in enumerate(encoding.columns)],
        "networks": [network(f"networks.{i}", each) for i, each in enumerate(model.blend.networks)],
    }
    tensors["shares"] = model.blend.shares
    if isinstance(model, Classification):
        classes = model.classes
        labels = (classes.view(np.int64) if classes.dtype.kind in "Mm" else classes).tolist()
        table["answer"] = {"labels": labels, "dtype": classes.dtype.str, "sharpness": model.sharpness}
    else:
        table["answer"] = {
            "offset": model.offset,
            "unit": model.unit,
            "noise": network("noise.network", model.noise.network),
            "prediction": _describe_numeric(model.noise.prediction),
            "deviation": model.noise.deviation,
            "trust": model.noise.trust,
            "drift": {
                "relative": model.drift.relative,
                "absolute": model.drift.absolute,
                "clock": model.drift.clock,
                "horizon": model.drift.horizon,
            },
        }
        tensors["noise.quantiles"] = model.noise.quantiles
        tensors["doubt.slopes"], tensors["doubt.unknowns"] = model.doubt.slopes, model.doubt.unknowns
    return Contents({"table": table}, tensors)


def _describe_numeric(numeric: Numeric) -> dict[str, Any]:
    return {
        "edges": numeric.edges.tolist(),
        "centre": numeric.centre,
        "spread": numeric.spread,
        "has_gaps": numeric.has_gaps,
    }


def from_file(kind: str, contents: Contents, backend: Backend) -> tuple[Model, dict[str, Any]]:
    """The model, which must be of this kind, and its settings as JSON."""
    if (found := contents.content.get("table", {"kind": "plain network"})["kind"]) != kind:
        raise ValueError(f"it holds a {found}, and no {kind}")
    contents = upgraded(contents)
    _, settings, names, is_strict, columns, networks, answer = _fields(
        contents.content["table"], "kind settings names strict_levels columns networks answer"
    )
    columns = [_read_column(contents, index, saved) for index, saved in enumerate(_list(columns, 1))]
    if names is not None and not (_are_distinct(_list(names), str) and len(names) == len(columns)):
        raise ValueError(f"it needs a name of its own for each of its {len(columns)} columns")
    inputs = max(1, sum(known.width for known in columns))
    means = _bounded(contents, "means", (inputs,), -4, 4, "float32")
    encoding = Encoding(names, columns, means, arguments.flag("strict_levels", is_strict))
    networks = [
        _read_network(contents, f"networks.{i}", each, backend) for i, each in enumerate(_list(networks, 1))
    ]
    blend = Blend(networks, _bounded(contents, "shares", (len(networks),), 0, 1))
    if abs(blend.shares.sum() - 1) > 1e-9:
        raise ValueError("the shares of its networks do not add up to 1")
    if kind == CLASSIFIER:
        return _read_classification(encoding, blend, answer), settings
    return _read_regression(contents, encoding, blend, answer, backend), settings


def _read_column(contents: Contents, index: int, saved: Any) -> Known:
    kind, count = _KINDS[saved["kind"]]
    _, numerics, blank, *rest = _fields(
        saved, "kind numerics blank" + " flagged has_others" * (count is None)
    )
    numerics = [*map(_read_numeric, _list(numerics))]
    known = Known(kind, numerics, blank_share=arguments.real("blank", blank, at_least=0, at_most=1))
    if count is not None:
        if len(numerics) != count:
            raise ValueError(f"its column {index} has {len(numerics)} numerics, and {kind} need {count}")
        return known
    name = f"columns.{index}.levels"
    levels = _list(json.loads(contents.tensor(name, (contents.tensors[name].size,), "uint8").tobytes()), 1)
    flagged = arguments.integer("flagged", rest[0], at_least=0)
    if not _are_distinct(levels, str | None) or flagged > len(levels):
        raise ValueError(f"its column {index} needs levels that are distinct texts, and one for each flag")
    effects = contents.tensor(f"columns.{index}.effects", (len(levels) + 1, len(numerics)), "float64")
    return known._replace(
        levels=levels, flagged=flagged, effects=effects, has_others=arguments.flag("has_others", rest[1])
    )


def _read_numeric(saved: Any) -> Numeric:
    edges, centre, spread, has_gaps = _fields(saved, "edges centre spread has_gaps")
    edges = np.array([arguments.real("an edge", edge) for edge in _list(edges)])
    if (edges[1:] <= edges[:-1]).any():
        raise ValueError("it has edges that do not rise")
    return Numeric(
        edges,
        arguments.real("centre", centre),
        arguments.real("spread", spread, above=0),
        arguments.flag("has_gaps", has_gaps),
    )


def _read_network(contents: Contents, name: str, saved: Any, backend: Backend) -> MLP:
    prefix = f"{name}."
    own = {
        key.removeprefix(prefix): array for key, array in contents.tensors.items() if key.startswith(prefix)
    }
    return MLP.from_dict(
        {"version": VERSION, "content": {"network": saved}, "tensors": own}, backend.xp, backend.device
    )


def _require_ends(networks: list[MLP], inputs: int, outputs: int, output: str) -> None:
    for network in networks:
        if (network.sizes[0], network.sizes[-1], network.output) != (inputs, outputs, output):
            raise ValueError(f"it needs {inputs} inputs and {outputs} {output} outputs, but has {network!r}")


def _read_classification(encoding: Encoding, blend: Blend, saved: Any) -> Classification:
    labels, dtype, sharpness = _fields(saved, "labels dtype sharpness")
    kind = np.dtype(dtype).kind if isinstance(dtype, str) else "none"
    types = {"b": bool, "i": int, "u": int, "M": int, "m": int, "f": float, "U": str, "O": str, "S": bytes}
    if not _are_distinct(_list(labels, 1), types[kind]):
        raise ValueError(f"its classes must be distinct labels of the type {dtype}")
    classes = np.array(labels, kind if kind in "US" else dtype)
    if not (classes[1:] > classes[:-1]).all() or (kind == "f" and not np.isfinite(classes).all()):
        raise ValueError("its classes are not in order")
    _require_ends(blend.networks, len(encoding.means), max(2, len(classes)), "softmax")
    sharpness = arguments.real("sharpness", sharpness, above=0, at_most=_LARGEST_FACTOR)
    return Classification(encoding, blend, classes, sharpness)


def _read_regression(
    contents: Contents, encoding: Encoding, blend: Blend, saved: Any, backend: Backend
) -> Regression:
    offset, unit, network, prediction, deviation, trust, drift = _fields(
        saved, "offset unit noise prediction deviation trust drift"
    )
    count = max(1, contents.tensors["noise.quantiles"].size)
    noise = Noise(
        _read_network(contents, "noise.network", network, backend),
        _read_numeric(prediction),
        _bounded(contents, "noise.quantiles", (count,), -_LARGEST_FACTOR, _LARGEST_FACTOR),
        arguments.real("deviation", deviation, at_least=0, at_most=_LARGEST_FACTOR),
        arguments.real("trust", trust, at_least=0, at_most=1),
    )
    if count < 2 or (np.diff(noise.quantiles) < 0).any():
        raise ValueError("it needs two or more quantiles of its errors, in order")
    inputs, is_count = len(encoding.means), blend.output == "exp"
    _require_ends(blend.networks, inputs, 1, "exp" if is_count else "identity")
    _require_ends([noise.network], inputs + noise.prediction.width, 1, "exp")
    numerics = [numeric for known in encoding.columns for numeric in known.numerics]
    doubt = Doubt(
        _bounded(contents, "doubt.slopes", (len(numerics), 2), 0, _LARGEST_FACTOR),
        _bounded(contents, "doubt.unknowns", (len(encoding.columns),), 0, _LARGEST_FACTOR),
    )
    reach = 0 if is_count else _LARGEST_TARGET
    offset = arguments.real("offset", offset, at_least=-reach, at_most=reach)
    unit = arguments.real("unit", unit, at_least=0, at_most=_LARGEST_TARGET)
    return Regression(encoding, blend, offset, unit, noise, doubt, _read_drift(drift, numerics))


def _read_drift(saved: Any, numerics: list[Numeric]) -> Drift:
    relative, absolute, clock, horizon = _fields(saved, "relative absolute clock horizon")
    if clock is not None and not len(numerics[arguments.integer("clock", clock, at_least=0)].edges):
        raise ValueError("its clock has no range")
    return Drift(
        arguments.real("relative", relative, at_least=0, at_most=_LARGEST_FACTOR),
        arguments.real("absolute", absolute, at_least=0, at_most=_LARGEST_TARGET),
        clock,
        arguments.real("horizon", horizon, above=0),
    )


def _fields(saved: Any, names: str) -> list[Any]:
    """The values of a JSON object that has just these keys."""
    if not isinstance(saved, dict) or saved.keys() != set(names.split()):
        raise TypeError(f"{str(saved)[:80]} is no object with the keys {names}")
    return [saved[name] for name in names.split()]


def _list(saved: Any, shortest: int = 0) -> list[Any]:
    if not isinstance(saved, list) or len(saved) < shortest:
        raise TypeError(f"{str(saved)[:80]} is no list of {shortest} or more")
    return saved


def _are_distinct(values: list[Any], kind: Any) -> bool:
    return all(isinstance(value, kind) for value in values) and len(set(values)) == len(values)


def _bounded(
    contents: Contents, name: str, shape: tuple[int, ...], low: float, high: float, dtype: str = "float64"
) -> Floats:
    found: NDArray[Any] = contents.tensor(name, shape, dtype)
    if ((found < low) | (found > high)).any():
        raise ValueError(f"{name} must lie between {low:g} and {high:g}")
    return found
