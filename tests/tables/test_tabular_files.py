"""Table files and pickles of each format. The frozen ones are kept for good, and never made again."""

import copy
import functools
import operator
import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone

from anymlp.files import container
from anymlp.schemas import Schema
from anymlp.sklearn import TabularClassifier, TabularRegressor
from tests.support import ROOT, run_python

pytestmark = pytest.mark.filterwarnings("ignore:(column 'town' has levels|the columns .* repeat together)")
FOLDERS = [ROOT / f"tests/files/version-{version}" for version in range(1, 8)]


def table(rows):
    """Each kind of column, a target and labels, made without random numbers."""
    n = np.arange(rows)
    x, day = n * 7 % 17 / 4, (19000 + n * 3).astype("M8[D]")
    columns = {
        "x": np.where(n % 9 == 4, np.nan, x),
        "flag": n % 3 == 0,
        "town": [["Bern", "bern ", "Oslo", None][i % 4] for i in n],
        "code": pd.Series([[12, 12, "A1", f"rare {i}"][i % 4] for i in n], dtype=object),
        "id": [f"user{i}@example.org" for i in n],
        "day": day,
        "day as text": (19000 + n % 8).astype("M8[D]").astype(str),
        "number as text": [f" {i % 13} " for i in n],
        "month": pd.period_range("2020-01", periods=6, freq="M")[n % 6],
        "zoned": pd.DatetimeIndex(day).tz_localize("UTC"),
        "wait": (n % 5).astype("m8[m]").astype("m8[s]"),
        "nothing": None,
    }
    y = x + 2 * (n % 4 == 0) + n * 5 % 7 / 7
    return pd.DataFrame(columns), y, np.array(["low", "middle", "high"])[np.digitize(y, [2, 4])]


X, Y, LABELS = table(40)
NEW = table(50)[0][30:]


def answers(model):
    if isinstance(model, TabularClassifier):
        return {"probabilities": model.predict_proba(NEW)}
    if model.n_features_in_ == 2:
        return {"counts": model.predict_interval(NEW[["x", "code"]].to_numpy())}
    return {"intervals": model.predict_interval(NEW), "deviations": model.predict(NEW, return_std=True)}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
@pytest.mark.parametrize(
    "name", ["regressor.pickle", "classifier.pickle", "counts.pickle", "regressor.safetensors"]
)
def test_a_frozen_model_predicts_the_same_saves_again_and_refits(quick, folder, name, tmp_path):
    path, expected = (
        folder / f"table-{name}",
        safetensors.numpy.load_file(folder / "table-outputs.safetensors"),
    )
    model = pickle.loads(path.read_bytes()) if "pickle" in name else TabularRegressor.load(path)
    model.save(tmp_path / "model")
    for each in (model, type(model).load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        for key, found in answers(each).items():
            assert_allclose(found, expected[key], rtol=1e-6)
    assert model.members == 2
    assert b"Oslo" not in (tmp_path / "model").read_bytes() + pickle.dumps(model)
    assert "Out of fold" in model.summary()
    y = LABELS if "classifier" in name else Y
    fresh = type(model)(**model.set_params(random_state=0).get_params()).fit(X, y)
    for each in (clone(model), model):
        assert each.fit(X, y).columns_["id"] == "unused"
        assert_array_equal(each.predict(X), fresh.predict(X))


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_frozen_estimators_that_were_never_fitted_keep_their_settings(quick, folder):
    regressor, classifier = pickle.loads((folder / "table-unfitted.pickle").read_bytes())
    assert (regressor.members, regressor.loss.settings, regressor.cv) == (3, {"level": 0.9}, None)
    assert (
        classifier.get_params()
        == TabularClassifier(class_weight="balanced", time_limit=30, members=8).get_params()
    )
    assert np.mean(clone(regressor).fit(X, Y).predict(X) > Y) > 0.7
    assert classifier.fit(X, LABELS).score(X, LABELS) > 0.5


def timed_table(rows):
    """Times in a named zone, at one offset and in several zones, and more codes than get a one-hot input."""
    n = np.arange(rows)
    times = pd.Timestamp("2024-02-20", tz="UTC") + pd.to_timedelta(n * 3, "h")
    offsets = [["+01:00", "-05:00"][i % 2] for i in n]
    columns = {
        "named": times.tz_convert("Europe/Berlin"),
        "offset": times.strftime("%Y-%m-%dT%H:%M+02:00"),
        "mixed": [
            text + offset for text, offset in zip(times.strftime("%Y-%m-%dT%H:%M"), offsets, strict=True)
        ],
        "zip": [f"{i * 7 % 270:05}" if i % 50 else None for i in n],
    }
    return pd.DataFrame(columns), n % 8 + n / 100 + n * 7 % 270 % 3


def test_a_frozen_model_of_times_and_codes_predicts_and_explains_the_same():
    model = TabularRegressor.load(FOLDERS[5] / "table-times.safetensors")
    expected, new = (
        safetensors.numpy.load_file(FOLDERS[5] / "table-outputs.safetensors"),
        timed_table(620)[0][590:],
    )
    assert_allclose(model.predict_interval(new), expected["times"], rtol=1e-5, atol=1e-5)
    assert_allclose(model.explain(new)[0], expected["contributions"], atol=1e-4)
    assert "Europe/Berlin" in model.summary()


def test_scores_and_importances_are_kept_since_format_4():
    old, new = (TabularRegressor.load(folder / "table-regressor.safetensors") for folder in FOLDERS[2:4])
    expected = safetensors.numpy.load_file(FOLDERS[3] / "table-outputs.safetensors")
    assert new.oof_score_ == expected["score"][0]
    assert_array_equal(new.feature_importances_, expected["importances"])
    with pytest.raises(AttributeError, match="feature_importances_: it was fitted by an earlier release"):
        _ = old.feature_importances_


@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_every_setting_has_its_place_in_the_schema(kind):
    assert set(kind._schema.attributes.values()) == kind().get_params().keys()


def test_a_renamed_setting_keeps_its_name_in_files_and_pickles(tmp_path):
    @dataclass(kw_only=True, eq=False, repr=False)
    class Later(TabularRegressor):
        seed: int | None = None

        _schema = Schema(
            "TabularRegressor", "time_limit effort members cv backend random_state=seed progress loss"
        )

    model = Later.load(FOLDERS[1] / "table-regressor.safetensors")
    assert (model.seed, model.random_state) == (3, None)
    model.save(tmp_path / "model")
    assert TabularRegressor.load(tmp_path / "model").random_state == 3
    restored = Later.__new__(Later)
    restored.__setstate__(TabularRegressor(random_state=5).__getstate__())
    assert restored.seed == 5
    assert restored.__getstate__() == TabularRegressor(random_state=5).__getstate__()


def test_a_new_option_leaves_old_files_alone():
    @dataclass(kw_only=True, eq=False, repr=False)
    class Later(TabularRegressor):
        option: int = 7

    for folder in FOLDERS:
        model = Later.load(folder / "table-regressor.safetensors")
        assert (model.option, model.loss.settings, model.random_state) == (7, {"delta": 2.0}, 3)


@pytest.mark.parametrize(
    "labels",
    [[True, False], np.uint8([3, 200]), [1.0, 2.0], np.array(["é", "b"], object), np.array([0, 9], "M8[D]")],
)
def test_each_type_of_label_comes_back(quick, labels, tmp_path):
    model = TabularClassifier(members=2).fit(X[["x"]], np.tile(labels, 20))
    model.save(tmp_path / "model")
    assert_array_equal(TabularClassifier.load(tmp_path / "model").classes_, model.classes_, strict=True)


def places(value, path=()):
    """The path to each part of a section. Of a list's entries the first three stand for all."""
    yield path
    keys = value if isinstance(value, dict) else range(min(3, len(value))) if isinstance(value, list) else ()
    for key in keys if path[-1:] not in (("state",), ("activations",)) else ():
        yield from places(value[key], (*path, key))


def edits(content, tensors):
    for *path, key in [*places(content)][1:]:
        for value in (None, -1, 0, 1e308, "text", [], {}, "gone"):
            edited = copy.deepcopy(content)
            holder = functools.reduce(operator.getitem, path, edited)
            holder.pop(key) if value == "gone" else operator.setitem(holder, key, value)
            yield (*path, key, value), edited, tensors
    for name, array in tensors.items():
        yield (name, "gone"), content, {key: each for key, each in tensors.items() if key != name}
        for value in (array[:-1], array[::-1], array[None], array * np.float32("nan"), array.astype(int)):
            yield (name, value), content, tensors | {name: value}


@pytest.mark.parametrize(
    ("kind", "path"),
    [
        (TabularRegressor, FOLDERS[3] / "table-regressor.safetensors"),
        (TabularClassifier, FOLDERS[1] / "table-classifier.safetensors"),
        (TabularClassifier, FOLDERS[0] / "classifier.safetensors"),
    ],
)
def test_an_edited_file_is_refused_or_is_a_whole_model(kind, path, monkeypatch):
    original, refused, tried = container.read(path), 0, 0
    rows = NEW[:4] if path.parent != FOLDERS[0] else NEW[:4][["x", "town", "day"]]
    rows = rows.to_numpy()  # a column may have been given another name
    for edit, content, tensors in edits(*original):
        monkeypatch.setattr(container, "read", lambda _, found=(content, tensors): container.Contents(*found))
        tried += 1
        try:
            model = kind.load(path)
        except ValueError as error:
            refused += str(error).startswith(f"cannot load {path}")
            continue
        found = model.predict_proba(rows) if kind is TabularClassifier else model.predict_interval(rows)
        assert np.isfinite(found).all(), edit
    assert refused > 0.8 * tried > 200


def test_an_old_pickle_opens_in_a_process_that_has_imported_nothing():
    paths = [str(FOLDERS[4] / f"table-{name}.pickle") for name in ("classifier", "regressor")]
    code = f"import pickle; print(*(type(pickle.load(open(path, 'rb'))).__name__ for path in {paths}))"
    assert run_python(code) == "TabularClassifier TabularRegressor"
