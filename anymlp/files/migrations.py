"""Converts what earlier releases saved to the present format. No other module knows an older one.

Each step converts one version to the next. The steps check nothing, since the readers check their result.
"""

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..version import __version__
from . import hashing

Json = dict[str, Any]
Tensors = dict[str, NDArray[Any]]


def require_known_version(saved: Mapping[str, Any]) -> int:
    """Return the format version of a file's metadata, a dict or an envelope, and refuse a newer one."""
    version = saved["version"]
    if not str(version).isdecimal() or int(version) < 1:
        raise ValueError(f"its format version {version!r} is no version")
    if int(version) > VERSION:
        writer = f"anymlp {saved['release']}" if "release" in saved else "a later release"
        raise ValueError(
            f"it has the newer format {version}, written by {writer}, "
            f"and anymlp {__version__} reads up to format {VERSION}: upgrade anymlp"
        )
    return int(version)


def migrated(version: int, content: Json, tensors: Mapping[str, NDArray[Any]]) -> tuple[Json, Tensors]:
    """Return a copy of the content in the present format, with its tensors."""
    content, tensors = copy.deepcopy(content), dict(tensors)
    for step in _STEPS[version - 1 :]:
        step(content, tensors)
    return content, tensors


def migrated_envelope(saved: Any) -> Json:
    """Return the present form of the envelope in which a pickle holds its version and contents."""
    if isinstance(saved, tuple):  # a table model's, up to version 5
        version, content, tensors, backend = saved
        saved = {"version": version, "content": content, "tensors": tensors, "backend": (backend, "")}
    return {"activations": [], "layers": []} | saved if require_known_version(saved) < 6 else saved


def _networks(content: Json) -> Iterator[tuple[str, Json]]:
    """Yield the tensors' prefix and the description of each network, in the layout of versions 2 to 5."""
    if "table" not in content:
        yield "", content["network"]
        return
    table = content["table"]
    for index, network in enumerate(table["networks"]):
        yield f"networks.{index}.", network
    if table["kind"] == "TabularRegressor":
        yield "noise.network.", table["answer"]["noise"]


def _from_1(content: Json, tensors: Tensors) -> None:
    if "table" in content:
        content["table"] = _table_from_1(content["table"], tensors)
    for prefix, _ in _networks(content):
        _summaries_from_1(tensors, prefix)
    if "run" in content:
        _run_from_1(content["run"], content["network"]["state"]["epochs"], tensors)


def _summaries_from_1(tensors: Tensors, prefix: str) -> None:
    """Give each column of a summary a weight and counts. Version 1 had one weight for all, and no counts."""
    for start in (f"{prefix}summaries.inputs.", f"{prefix}summaries.targets."):
        if start + "mean" in tensors:
            ones = np.ones_like(tensors[start + "mean"])
            weight = tensors[start + "weight"] * ones
            tensors |= {start + "weight": weight, start + "rows": weight, start + "nonzero": ones}


def _run_from_1(run: Json, network_epochs: int, tensors: Tensors) -> None:
    if run["latest"]:
        run["latest"] |= {"target_columns": None, "loss": None}
        _summaries_from_1(tensors, "latest.")
    done = tensors["run.loss"].size
    run["drawn"] = network_epochs in (0, done)  # the network was untrained when the fit began
    run["settings"]["activation formulas"] = None
    run["rate_steps"] = sorted({0, done // 2, done - 1})
    has_own_loss = "samples" in run["settings"]["loss"]
    if has_own_loss and "scaling.targets.mean" in tensors:
        # Its losses may be in scaled units, so early stopping must not compare new ones with them.
        for name in {"run.best_loss", "run.mark"} & tensors.keys():
            tensors[name] = np.full_like(tensors[name], np.inf)


def _table_from_1(table: Json, tensors: Tensors) -> Json:
    """Rebuild a table section. Version 1 held the estimator's attributes, with references to tensors."""
    fitted, old = table["fitted"], dict(tensors)

    def tensor(reference: Json) -> NDArray[Any]:
        return old[reference["tensor"]]

    def numeric(saved: Json) -> Json:
        fields = _fields(saved, "Numeric")
        edges = tensor(fields["edges"]).tolist()
        return fields | {"edges": edges, "spread": fields["spread"] if len(edges) > 2 else 1.0}

    def column(index: int, saved: Json) -> Json:
        fields = _fields(saved, "Known")
        kind = {"nothing": "unused", "times with a zone": "zoned_times"}.get(fields["kind"], fields["kind"])
        found = {"kind": kind, "numerics": [*map(numeric, fields["numerics"])], "blank": 0.0}
        if kind != "categories":
            return found
        levels, flagged = fields["levels"], fields["flagged"]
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
    return {
        "kind": table["kind"],
        "settings": {name: _setting(value) for name, value in table["settings"].items() if name != "backend"},
        "names": encoding["names"],
        "strict_levels": True,
        "columns": columns,
        "networks": [each["network"] for each in fitted["networks_"]],
        "answer": answer,
    }


def _fields(saved: Json, record: str) -> Json:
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


def _from_2(content: Json, tensors: Tensors) -> None:
    for _, network in _networks(content):
        network.setdefault("layers", None)
        network["state"] = {"target_columns": None, "loss": None} | network["state"]  # optional in version 2


def _from_3(content: Json, tensors: Tensors) -> None:
    if "table" in content:
        content["table"] |= {"oof_score": None, "importances": None}


def _from_4(content: Json, tensors: Tensors) -> None:
    for _, network in _networks(content):
        network.setdefault("bf16", False)


def _from_5(content: Json, tensors: Tensors) -> None:
    if "run" in content:
        content["run"] |= {"sparse": False, "initialization": None, "solver_code": None}
    if "table" in content:
        _table_from_5(content["table"], tensors)


def _table_from_5(table: Json, tensors: Tensors) -> None:
    table |= table.pop("answer")
    score, spellings = table.pop("oof_score"), 1 if table.pop("strict_levels") else len(hashing.SPELLINGS)
    is_regressor = table["kind"] == "TabularRegressor"
    table |= {"scores": {} if score is None else {"R²" if is_regressor else "accuracy": score}, "folds": None}
    if is_regressor:
        table["never_negative"] = table["networks"][0]["output"] == "exp"
        tensors["doubt.walks"] = np.zeros(len(tensors["doubt.slopes"]))
    for index, column in enumerate(table["columns"]):
        column["had_gaps"] = any(numeric["has_gaps"] for numeric in column["numerics"])
        if column["kind"] == "categories":
            _levels_from_5(column, tensors, f"columns.{index}.", spellings)
        else:
            column |= {"zone": "+00:00" if column["kind"] == "zoned_times" else None, "why_unused": None}


def _levels_from_5(column: Json, tensors: Tensors, prefix: str, spellings: int) -> None:
    """Hash a category's levels. Those without an input of their own also lose their alphabetical order."""
    levels, flagged = json.loads(tensors.pop(prefix + "levels").tobytes()), column["flagged"]
    column["salt"], hashes = hashing.hashed_levels(levels)
    column |= {
        "had_gaps": None in levels,
        "takes_numbers": any(x and x.lstrip("-").isdecimal() for x in levels),
    }
    order = np.r_[:flagged, flagged + np.argsort(hashes[0, flagged:])]
    tensors[prefix + "hashes"] = hashes[:spellings, order]
    tensors[prefix + "effects"] = tensors[prefix + "effects"][[*order, len(levels)]]


def _from_6(content: Json, tensors: Tensors) -> None:
    """Change nothing: version 7 only adds layers and settings, which an earlier release must not ignore."""


_STEPS: tuple[Callable[[Json, Tensors], None], ...] = (_from_1, _from_2, _from_3, _from_4, _from_5, _from_6)
VERSION = len(_STEPS) + 1
