"""Writes a fitted table model as JSON and named arrays, and reads it back with every value checked.

The keys and the tensor names that are spelled out here are the format, which docs/tables.md describes. They
never change, so some differ from the names in the code.
"""

import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..backends import Backend
from ..files.container import VERSION, Contents
from ..network import MLP
from .columns import CATEGORIES, DURATIONS, EMPTY, NUMBERS, TIMES, ZONED_TIMES
from .encoding import ColumnEncoder, Encoding
from .features import CALENDAR_PARTS, Floats, NumericEncoder
from .intervals import Drift, Extrapolation, NoiseModel
from .model import Assessment, Blend, Classification, Model, Regression
from .prediction import Predictor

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
    """The contents of a model's file. `settings` are the estimator's, as JSON."""
    encoding, tensors = model.encoding, {"means": model.encoding.means}
    importances = model.assessment.importances

    def network(name: str, network: MLP) -> Any:
        saved = network.to_dict(solver_state=False)
        tensors.update({f"{name}.{key}": array for key, array in saved["tensors"].items()})
        return saved["content"]["network"]

    def column(index: int, encoder: ColumnEncoder) -> dict[str, Any]:
        found = {"kind": _KIND_NAMES[encoder.kind], "numerics": [*map(_describe_numeric, encoder.numerics)]}
        if encoder.kind == CATEGORIES:
            # As a tensor, since safetensors limits the size of its header.
            tensors[f"columns.{index}.levels"] = np.frombuffer(json.dumps(encoder.levels).encode(), np.uint8)
            tensors[f"columns.{index}.effects"] = encoder.target_encodings
            return found | {
                "flagged": encoder.one_hot_count,
                "has_others": encoder.has_infrequent,
                "blank": encoder.unknown_share,
            }
        return found | {"blank": encoder.unknown_share}

    table = {
        "kind": CLASSIFIER if isinstance(model, Classification) else REGRESSOR,
        "settings": settings,
        "names": encoding.names,
        "strict_levels": encoding.is_strict,
        "columns": [column(*each) for each in enumerate(encoding.columns)],
        "networks": [network(f"networks.{i}", each) for i, each in enumerate(model.blend.networks)],
        "oof_score": model.assessment.score,
        "importances": None if importances is None else importances.tolist(),
    }
    tensors["shares"] = model.blend.shares
    if isinstance(model, Classification):
        classes = model.classes
        labels = (classes.view(np.int64) if classes.dtype.kind in "Mm" else classes).tolist()
        table["answer"] = {
            "labels": labels,
            "dtype": classes.dtype.str,
            "sharpness": model.inverse_temperature,
        }
    else:
        table["answer"] = {
            "offset": model.offset,
            "unit": model.unit,
            "noise": network("noise.network", model.noise.predictor.network),
            "prediction": _describe_numeric(model.noise.prediction),
            "deviation": model.noise.deviation,
            "trust": model.noise.shrinkage,
            "drift": {
                "relative": model.drift.relative,
                "absolute": model.drift.absolute,
                "clock": model.drift.time_feature,
                "horizon": model.drift.horizon,
            },
        }
        tensors["noise.quantiles"] = model.noise.quantiles
        tensors["doubt.slopes"], tensors["doubt.unknowns"] = (
            model.extrapolation.slopes,
            model.extrapolation.unknowns,
        )
    return Contents({"table": table}, tensors)


def _describe_numeric(numeric: NumericEncoder) -> dict[str, Any]:
    return {
        "edges": numeric.edges.tolist(),
        "centre": numeric.centre,
        "spread": numeric.spread,
        "has_gaps": numeric.has_missing,
    }


def from_file(kind: str, contents: Contents, backend: Backend) -> tuple[Model, dict[str, Any]]:
    """Read a model of this kind and its settings, which stay JSON."""
    if (found := contents.content.get("table", {"kind": "plain network"})["kind"]) != kind:
        raise ValueError(f"it holds a {found}, and no {kind}")
    _, settings, names, is_strict, columns, networks, answer, score, importances = _fields(
        contents.content["table"],
        "kind settings names strict_levels columns networks answer oof_score importances",
    )
    columns = [_read_column(contents, index, saved) for index, saved in enumerate(_list(columns, 1))]
    if names is not None and not (_are_distinct(_list(names), str) and len(names) == len(columns)):
        raise ValueError(f"it needs a name of its own for each of its {len(columns)} columns")
    inputs = max(1, sum(encoder.width for encoder in columns))
    means = _bounded(contents, "means", (inputs,), -4, 4, "float32")
    encoding = Encoding(names, columns, means, arguments.flag("strict_levels", is_strict))
    networks = [
        _read_network(contents, f"networks.{i}", each, backend) for i, each in enumerate(_list(networks, 1))
    ]
    blend = Blend(networks, _bounded(contents, "shares", (len(networks),), 0, 1))
    if abs(blend.shares.sum() - 1) > 1e-9:
        raise ValueError("the shares of its networks do not add up to 1")
    model = (
        _read_classification(encoding, blend, answer)
        if kind == CLASSIFIER
        else _read_regression(contents, encoding, blend, answer, backend)
    )
    return model._replace(assessment=_read_assessment(importances, score, len(columns))), settings


def _read_assessment(importances: Any, score: Any, columns: int) -> Assessment:
    if importances is not None:
        shares = [arguments.real("an importance", each, at_least=0, at_most=1) for each in _list(importances)]
        if len(shares) != columns:
            raise ValueError(f"it has {len(shares)} importances for {columns} columns")
        importances = np.array(shares)
    return Assessment(importances, None if score is None else arguments.real("oof_score", score, at_most=1))


def _read_column(contents: Contents, index: int, saved: Any) -> ColumnEncoder:
    kind, count = _KINDS[saved["kind"]]
    _, numerics, blank, *rest = _fields(
        saved, "kind numerics blank" + " flagged has_others" * (count is None)
    )
    numerics = [*map(_read_numeric, _list(numerics))]
    encoder = ColumnEncoder(
        kind, numerics, unknown_share=arguments.real("blank", blank, at_least=0, at_most=1)
    )
    if count is not None:
        if len(numerics) != count:
            raise ValueError(f"its column {index} has {len(numerics)} numerics, and {kind} need {count}")
        return encoder
    name = f"columns.{index}.levels"
    levels = _list(json.loads(contents.tensor(name, (contents.tensors[name].size,), "uint8").tobytes()), 1)
    one_hot_count = arguments.integer("flagged", rest[0], at_least=0)
    if not _are_distinct(levels, str | None) or one_hot_count > len(levels):
        raise ValueError(f"its column {index} needs levels that are distinct texts, and one for each flag")
    target_encodings = contents.tensor(
        f"columns.{index}.effects", (len(levels) + 1, len(numerics)), "float64"
    )
    return encoder._replace(
        levels=levels,
        one_hot_count=one_hot_count,
        target_encodings=target_encodings,
        has_infrequent=arguments.flag("has_others", rest[1]),
    )


def _read_numeric(saved: Any) -> NumericEncoder:
    edges, centre, spread, has_missing = _fields(saved, "edges centre spread has_gaps")
    edges = np.array([arguments.real("an edge", edge) for edge in _list(edges)])
    if (edges[1:] <= edges[:-1]).any():
        raise ValueError("it has edges that do not rise")
    return NumericEncoder(
        edges,
        arguments.real("centre", centre),
        arguments.real("spread", spread, above=0),
        arguments.flag("has_gaps", has_missing),
    )


def _read_network(contents: Contents, name: str, saved: Any, backend: Backend) -> MLP:
    prefix = f"{name}."
    own = {
        key.removeprefix(prefix): array for key, array in contents.tensors.items() if key.startswith(prefix)
    }
    return MLP.from_dict(
        {"version": VERSION, "content": {"network": saved}, "tensors": own}, backend.xp, backend.device
    )


def _require_shape(networks: list[MLP], inputs: int, outputs: int, output: str) -> None:
    for network in networks:
        if (network.sizes[0], network.sizes[-1], network.output) != (inputs, outputs, output):
            raise ValueError(f"it needs {inputs} inputs and {outputs} {output} outputs, but has {network!r}")


def _read_classification(encoding: Encoding, blend: Blend, saved: Any) -> Classification:
    labels, dtype, inverse_temperature = _fields(saved, "labels dtype sharpness")
    kind = np.dtype(dtype).kind if isinstance(dtype, str) else "none"
    types = {"b": bool, "i": int, "u": int, "M": int, "m": int, "f": float, "U": str, "O": str, "S": bytes}
    if not _are_distinct(_list(labels, 1), types[kind]):
        raise ValueError(f"its classes must be distinct labels of the type {dtype}")
    classes = np.array(labels, kind if kind in "US" else dtype)
    if not (classes[1:] > classes[:-1]).all() or (kind == "f" and not np.isfinite(classes).all()):
        raise ValueError("its classes are not in order")
    _require_shape(blend.networks, len(encoding.means), max(2, len(classes)), "softmax")
    inverse_temperature = arguments.real("sharpness", inverse_temperature, above=0, at_most=_LARGEST_FACTOR)
    return Classification(encoding, blend, classes, inverse_temperature)


def _read_regression(
    contents: Contents, encoding: Encoding, blend: Blend, saved: Any, backend: Backend
) -> Regression:
    offset, unit, network, prediction, deviation, shrinkage, drift = _fields(
        saved, "offset unit noise prediction deviation trust drift"
    )
    count = max(1, contents.tensors["noise.quantiles"].size)
    noise = NoiseModel(
        Predictor(_read_network(contents, "noise.network", network, backend)),
        _read_numeric(prediction),
        _bounded(contents, "noise.quantiles", (count,), -_LARGEST_FACTOR, _LARGEST_FACTOR),
        arguments.real("deviation", deviation, at_least=0, at_most=_LARGEST_FACTOR),
        arguments.real("trust", shrinkage, at_least=0, at_most=1),
    )
    if count < 2 or (np.diff(noise.quantiles) < 0).any():
        raise ValueError("it needs two or more quantiles of its errors, in order")
    inputs, is_count = len(encoding.means), blend.output == "exp"
    _require_shape(blend.networks, inputs, 1, "exp" if is_count else "identity")
    _require_shape([noise.predictor.network], inputs + noise.prediction.width, 1, "exp")
    numerics = [numeric for encoder in encoding.columns for numeric in encoder.numerics]
    extrapolation = Extrapolation(
        _bounded(contents, "doubt.slopes", (len(numerics), 2), 0, _LARGEST_FACTOR),
        _bounded(contents, "doubt.unknowns", (len(encoding.columns),), 0, _LARGEST_FACTOR),
    )
    limit = 0 if is_count else _LARGEST_TARGET
    offset = arguments.real("offset", offset, at_least=-limit, at_most=limit)
    unit = arguments.real("unit", unit, at_least=0, at_most=_LARGEST_TARGET)
    return Regression(encoding, blend, offset, unit, noise, extrapolation, _read_drift(drift, numerics))


def _read_drift(saved: Any, numerics: list[NumericEncoder]) -> Drift:
    relative, absolute, time_feature, horizon = _fields(saved, "relative absolute clock horizon")
    if time_feature is not None and not len(
        numerics[arguments.integer("clock", time_feature, at_least=0)].edges
    ):
        raise ValueError("its clock has no range")
    return Drift(
        arguments.real("relative", relative, at_least=0, at_most=_LARGEST_FACTOR),
        arguments.real("absolute", absolute, at_least=0, at_most=_LARGEST_TARGET),
        time_feature,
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
    """Read a tensor of this shape, whose values must lie between `low` and `high`."""
    found: NDArray[Any] = contents.tensor(name, shape, dtype)
    if ((found < low) | (found > high)).any():
        raise ValueError(f"{name} must lie between {low:g} and {high:g}")
    return found
