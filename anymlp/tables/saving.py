"""Declares the fields of a table model's file, with their types and ranges.

The keys and the tensors' names are the format, so some differ from the attributes that they are saved from.

Keys of the section `table`
---------------------------
kind
    "TabularClassifier" or "TabularRegressor".
settings
    The estimator's arguments. One that is absent has its default. A splitter or a loss is {name, settings},
    class weights are pairs, and a `cv` that may list rows is "not saved".
names
    The columns' names, or null.
columns
    Each has its `kind` (a key of `_KINDS`); its `numerics`; `blank`, the share of rows with a missing value
    or a level that was not kept, in sixteenths; and `had_gaps`, whether any value was missing.

    A column of categories adds the `salt` of its hashes; `flagged`, the number of one-hot inputs;
    `has_others`, false if any other level sets those inputs to their means; and `takes_numbers`, whether a
    level spells a number. Any other column adds `why_unused`, a text, and the `zone` of zoned times: a name,
    an offset such as "+01:00", or null if each time keeps its own clock.

    An entry of `numerics` encodes one number: the `edges` of its bins, the `centre` and `spread` that scale
    it, and `has_gaps`, whether it has a missing-value indicator. Times have five entries, with no edges for a
    part that is unused, and categories one for each column of their `effects`.
networks
    A `network` section for each network in the blend.
scores, folds, importances
    The out-of-fold scores by name, with `oof_score_` first; how the folds were made, in words; and each
    column's importance. The last two may be null.
labels, dtype, sharpness
    A classifier's labels, their NumPy dtype, and its inverse temperature.
offset, unit, never_negative
    A regressor's target is offset + unit × the networks' output, and at least 0 if `never_negative`.
noise, prediction, trust, deviation
    A regressor's network for the errors' scale; its extra input, a numeric; the factor on its logits; and the
    deviation of the scaled errors.
drift
    A regressor's added error under `cv` or for new entities: `relative` to the noise, `absolute`, `clock`
    (the index among all numerics of the one that acts as time, or null) and `horizon`, the mean distance of
    the test rows past the training rows in it.

Tensors
-------
means
    What is subtracted from each input. A column's inputs are the ramps, scaled number and missing-value
    indicator of each of its numerics, and then its one-hot inputs.
columns.N.hashes : (spellings, levels), int64
    The 8-byte BLAKE2b digest of the salt, the spelling's index and the level (files/hashing.py). The
    spellings are exact; with normalised spaces and Unicode; and without case or a number's padding. A model
    from version 1 has only the first.
columns.N.effects : (levels + 1, numerics)
    The levels' target encodings and, if fitted from version 4 on, their log frequency. The last row is for
    other levels.
networks.N.*, shares, noise.network.*
    The networks' tensors, and each network's share of the blend.
noise.quantiles
    Those of the scaled errors: the kth of n has the share k / (n + 1) of them below it.
doubt.slopes : (numerics, 2), doubt.walks : (numerics,), doubt.unknowns : (columns,)
    The standard deviation added for extrapolation: per length of a number's range, below and above that
    range; per square root of that distance; and for a missing value or an unseen level.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..toolkit import arguments, backends, container, hashing
from . import fields, zones
from .blend import Blend
from .columns import CATEGORIES, DURATIONS, EMPTY, NUMBERS, TIMES, ZONED_TIMES
from .encoding import ColumnEncoder, Encoding
from .features import NumericEncoder
from .fields import Field, Position, count, entry, flag, number, optional, record, sections, tensor, words
from .intervals import Drift, Extrapolation, NoiseModel
from .levels import Levels
from .model import Assessment, Classification, Regression, TableModel
from .times import CALENDAR

CLASSIFIER, REGRESSOR = "TabularClassifier", "TabularRegressor"
_KINDS = {name: name for name in (NUMBERS, DURATIONS, TIMES, CATEGORIES)}
_KINDS |= {"unused": EMPTY, "zoned_times": ZONED_TIMES}
_KIND_NAMES = {kind: name for name, kind in _KINDS.items()}
_NUMERICS = {EMPTY: 0, NUMBERS: 1, DURATIONS: 1, TIMES: len(CALENDAR), ZONED_TIMES: len(CALENDAR)}
_LABEL_TYPES = {"b": bool, "i": int, "u": int, "M": int, "m": int, "f": float, "U": str, "O": str, "S": bytes}
_LARGEST_TARGET, _LARGEST_FACTOR = 1e200, 1e30  # past these, a prediction would overflow
_SHARE, _FACTOR = {"at_least": 0, "at_most": 1}, {"at_least": 0, "at_most": _LARGEST_FACTOR}
_TARGET_SIZE = {"at_least": 0, "at_most": _LARGEST_TARGET}


def _require(is_true: Any, need: str) -> None:
    if not is_true:
        raise ValueError(f"it needs {need}")


def _distinct(saved: Any, kind: Any, what: str) -> list[Any]:
    values = fields.listed(saved, 1)
    _require(all(isinstance(x, kind) for x in values) and len(set(values)) == len(values), f"distinct {what}")
    return values


def _numeric(edges: NDArray[Any], **others: Any) -> NumericEncoder:
    _require((edges[1:] > edges[:-1]).all(), "bin edges that rise")
    return NumericEncoder(edges, **others)


def _column(**values: Any) -> ColumnEncoder:
    column = ColumnEncoder(**values)
    levels, numerics = len(column.levels), len(column.numerics)
    _require(numerics == _NUMERICS.get(column.kind, numerics), f"other numerics in a column of {column.kind}")
    _require(column.zone is None or zones.by_name(column.zone), f"the time zone {column.zone!r}")
    _require(column.one_hot_count <= levels, "a level for each one-hot input")
    _require(not levels or column.target_encodings.shape == (levels + 1, numerics), "effects for each level")
    return column


def _note(key: str) -> Field:
    return optional(key, words(key))


def _levels(salt: str, hashes: NDArray[np.int64]) -> Levels:
    _require(hashes.ndim == 2 and len(hashes) <= len(hashing.SPELLINGS) and hashes.size, "hashes of levels")
    return Levels(salt, hashes)


def _write_classes(classes: NDArray[Any], at: Position) -> None:
    labels = classes.view(np.int64) if classes.dtype.kind in "Mm" else classes
    at.section.update(labels=labels.tolist(), dtype=classes.dtype.str)


def _read_classes(at: Position) -> NDArray[Any]:
    dtype = at.section.pop("dtype")
    kind = np.dtype(dtype).kind if isinstance(dtype, str) else "none"
    labels = _distinct(at.section.pop("labels"), _LABEL_TYPES[kind], f"labels of the type {dtype}")
    classes = np.array(labels, kind if kind in "US" else dtype)
    is_finite = kind != "f" or np.isfinite(classes).all()
    _require(is_finite and (classes[1:] > classes[:-1]).all(), "sorted labels")
    return classes


_NUMERIC = record(
    _numeric,
    edges=fields.numbers("edges"),
    centre=number("centre"),
    spread=number("spread", above=0),
    has_missing=flag("has_gaps"),
)
_ANY_COLUMN = {
    "kind": entry("kind", _KINDS.__getitem__, _KIND_NAMES.__getitem__),
    "numerics": sections("numerics", _NUMERIC),
    "unknown_share": number("blank", **_SHARE),
    "had_gaps": flag("had_gaps"),
}
_OTHER_COLUMN = record(_column, **_ANY_COLUMN, zone=_note("zone"), why_unused=_note("why_unused"))
_CATEGORICAL_COLUMN = record(
    _column,
    **_ANY_COLUMN,
    levels=record(_levels, salt=words("salt"), hashes=tensor("hashes", "int64")),
    takes_numbers=flag("takes_numbers"),
    target_encodings=tensor("effects", "float64"),
    one_hot_count=count("flagged"),
    has_infrequent=flag("has_others"),
)
_COLUMNS = {True: _CATEGORICAL_COLUMN, False: _OTHER_COLUMN}
_COLUMN = Field(
    lambda column, at: _COLUMNS[column.kind == CATEGORIES].write(column, at),
    lambda at: _COLUMNS[at.section["kind"] == CATEGORIES].read(at),
)
_ANY_MODEL = {
    "encoding": record(
        Encoding,
        names=optional("names", entry("names", lambda saved: _distinct(saved, str, "texts as column names"))),
        columns=sections("columns", _COLUMN, shortest=1),
        means=tensor("means", "float32", at_least=-4, at_most=4),
    ),
    "blend": record(
        Blend,
        networks=sections("networks", fields.network(), shortest=1),
        shares=tensor("shares", "float64", **_SHARE),
    ),
    "assessment": record(
        Assessment,
        scores=entry("scores", lambda saved: {key: arguments.real(key, saved[key]) for key in {**saved}}),
        folds=_note("folds"),
        importances=optional("importances", fields.numbers("importances", **_SHARE)),
    ),
}
_CLASSIFICATION = record(
    Classification,
    **_ANY_MODEL,
    classes=Field(_write_classes, _read_classes),
    inverse_temperature=number("sharpness", above=0, at_most=_LARGEST_FACTOR),
)
_DRIFT = record(
    Drift,
    relative=number("relative", **_FACTOR),
    absolute=number("absolute", **_TARGET_SIZE),
    time_feature=optional("clock", count("clock")),
    horizon=number("horizon", above=0),
)
_REGRESSION = record(
    Regression,
    **_ANY_MODEL,
    offset=number("offset", at_least=-_LARGEST_TARGET, at_most=_LARGEST_TARGET),
    unit=number("unit", **_TARGET_SIZE),
    is_never_negative=flag("never_negative"),
    noise=record(
        NoiseModel,
        network=fields.section("noise", fields.network("noise.network.")),
        prediction=fields.section("prediction", _NUMERIC),
        quantiles=tensor("noise.quantiles", "float64", at_least=-_LARGEST_FACTOR, at_most=_LARGEST_FACTOR),
        deviation=number("deviation", **_FACTOR),
        shrinkage=number("trust", **_SHARE),
    ),
    extrapolation=record(
        Extrapolation,
        slopes=tensor("doubt.slopes", "float64", **_FACTOR),
        walks=tensor("doubt.walks", "float64", **_FACTOR),
        unknowns=tensor("doubt.unknowns", "float64", **_FACTOR),
    ),
    drift=fields.section("drift", _DRIFT),
)
_MODELS = {CLASSIFIER: _CLASSIFICATION, REGRESSOR: _REGRESSION}


def to_contents(kind: str, model: TableModel, settings: dict[str, Any]) -> container.Contents:
    """Describe a fitted model for its file. `settings` are the estimator's, as JSON."""
    at = Position({"kind": kind, "settings": settings}, {}, "")
    _MODELS[kind].write(model, at)
    return container.Contents({"table": at.section}, at.tensors)


def from_contents(kind: str, contents: container.Contents, place: backends.Backend) -> tuple[TableModel, Any]:
    """Read a model of this kind, and the estimator's settings as JSON."""
    table = {**contents.content.get("table", {"kind": "network"})}
    if (found := table.pop("kind")) != kind:
        raise ValueError(f"it holds a {found}, and no {kind}")
    settings = table.pop("settings")
    model = fields.read_whole(_MODELS[kind], Position(table, contents.tensors, "", place))
    _check_agreement(model)
    return model, settings


def _check_agreement(model: TableModel) -> None:
    """Check what the parts of a model require of each other, such as the shapes of their arrays."""
    encoding, blend = model.encoding, model.blend
    inputs, columns, numerics = encoding.layout.width, len(encoding.columns), encoding.layout.numerics
    for name, values in (("a name", encoding.names), ("an importance", model.assessment.importances)):
        _require(values is None or len(values) == columns, f"{name} for each of its {columns} columns")
    _require(encoding.means.shape == (inputs,), f"a mean for each of its {inputs} inputs")
    _require(blend.shares.shape == (len(blend.networks),), "a share for each network")
    _require(abs(blend.shares.sum() - 1) <= 1e-9, "shares that add up to 1")
    if isinstance(model, Classification):
        _require_form(blend.networks, inputs, max(2, len(model.classes)), "softmax")
        return
    noise, quantiles, clock = model.noise, model.noise.quantiles, model.drift.time_feature
    _require_form(blend.networks, inputs, 1, "exp" if blend.output == "exp" else "identity")
    _require_form([noise.network], inputs + noise.prediction.width, 1, "exp")
    _require(blend.output != "exp" or not model.offset, "an offset of 0 for an exp output")
    _require(quantiles.ndim == 1 and len(quantiles) > 1 and min(np.diff(quantiles)) >= 0, "sorted quantiles")
    shapes = [(len(numerics), 2), (len(numerics),), (columns,)]
    _require([each.shape for each in model.extrapolation] == shapes, "doubt.* for each of its columns")
    _require(clock is None or len(numerics[clock].edges), "bin edges in the numeric of drift.clock")


def _require_form(networks: list[Any], inputs: int, outputs: int, output: str) -> None:
    for network in networks:
        has_form = (network.sizes[0], network.sizes[-1], network.output) == (inputs, outputs, output)
        _require(has_form, f"{inputs} inputs and {outputs} {output} outputs, but has {network!r}")
