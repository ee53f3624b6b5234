"""Upgrades a table model's file from the formats of earlier releases."""

import json
from typing import Any

import numpy as np

from ...files.container import Contents

_KINDS = {"nothing": "unused", "times with a zone": "zoned_times"}


def upgraded(contents: Contents) -> Contents:
    """Convert the contents to the present format, without checking them. Predictions do not change."""
    if "fitted" in contents.content["table"]:
        contents = _from_format_1(contents)
    table = {"oof_score": None, "importances": None} | contents.content["table"]  # since format 4
    return Contents({"table": table}, contents.tensors)


def _from_format_1(contents: Contents) -> Contents:
    """That format used the Python names of its day."""
    table = contents.content["table"]
    old, fitted = contents.tensors, table["fitted"]
    tensors = {name: array for name, array in old.items() if name.startswith(("networks.", "noise.network."))}

    def tensor(saved: Any) -> Any:
        return old[saved["tensor"]]

    def numeric(saved: Any) -> dict[str, Any]:
        fields = _fields(saved, "Numeric")
        edges = tensor(fields["edges"]).tolist()
        return fields | {"edges": edges, "spread": fields["spread"] if len(edges) > 2 else 1.0}

    def column(index: int, saved: Any) -> dict[str, Any]:
        fields = _fields(saved, "Known")
        kind, levels, flagged = (
            _KINDS.get(fields["kind"], fields["kind"]),
            fields["levels"],
            fields["flagged"],
        )
        found = {"kind": kind, "numerics": [*map(numeric, fields["numerics"])], "blank": 0.0}
        if kind != "categories":
            return found
        tensors[f"columns.{index}.levels"] = np.frombuffer(json.dumps(levels).encode(), np.uint8)
        tensors[f"columns.{index}.effects"] = tensor(fields["effects"])
        # With no one-hot level, as in a column of ids, new levels are the rule and deserve no warning.
        return found | {"flagged": flagged, "has_others": flagged != len(levels), "blank": float(not flagged)}

    encoding = _fields(fitted["_encoding"], "Encoding")
    columns = [column(*each) for each in enumerate(encoding["columns"])]
    tensors |= {"means": tensor(encoding["means"]), "shares": tensor(fitted["_shares"])}
    if table["kind"] == "TabularClassifier":
        answer = fitted["classes_"]
        if "tensor" in answer:
            answer = {"labels": tensor(answer).tolist(), "dtype": tensor(answer).dtype.str}
        answer = answer | {"sharpness": fitted["_sharpness"]}
    else:
        noise = _fields(fitted["_noise"], "Noise")
        answer = {
            "offset": fitted["_offset"],
            "unit": fitted["_unit"],
            "noise": noise["network"]["network"],
            "prediction": numeric(noise["prediction"]),
            "deviation": noise["deviation"],
            "trust": noise["trust"],
            "drift": {"relative": 0.0, "absolute": 0.0, "clock": None, "horizon": 1.0},
        }
        tensors["noise.quantiles"] = tensor(noise["errors"])
        tensors["doubt.slopes"] = np.zeros((sum(len(each["numerics"]) for each in columns), 2))
        tensors["doubt.unknowns"] = np.zeros(len(columns))
    section = {
        "kind": table["kind"],
        "settings": {name: _setting(value) for name, value in table["settings"].items() if name != "backend"},
        "names": encoding["names"],
        "strict_levels": True,
        "columns": columns,
        "networks": [each["network"] for each in fitted["networks_"]],
        "answer": answer,
    }
    return Contents({"table": section}, tensors)


def _fields(saved: Any, record: str) -> dict[str, Any]:
    if saved["record"] != record:
        raise TypeError(f"{saved['record']!r} is in the place of {record!r}")
    return saved["fields"]


def _setting(saved: Any) -> Any:
    match saved:
        case {"loss": name, "settings": settings}:
            return {"name": name, "settings": settings}
        case {"pairs": pairs}:
            return pairs
    return saved
