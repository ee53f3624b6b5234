"""No single row's value or target can be read from a saved or pickled table model."""

import copy
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.model_selection import KFold, PredefinedSplit, RepeatedKFold, TimeSeriesSplit

from anymlp.files import container
from anymlp.sklearn import TabularClassifier, TabularRegressor


def staff(rows):
    random = np.random.default_rng(rows)
    X = pd.DataFrame(
        {
            "email": [f"person{n}@example.org" for n in range(rows)],
            "savings": random.lognormal(10, 2, rows),
            "number": random.integers(10**5, 10**6, rows),
            "born": pd.to_datetime(random.integers(1e8, 1e9, rows), unit="s"),
            "bonus": np.r_[123456.0, np.zeros(rows - 1)],
        }
    )
    return X, random.normal(60_000, 15_000, rows)


def saved(model, folder):
    """The bytes of its file and of its pickle, and every number in the file but the networks' weights."""
    model.save(folder / "model")
    content, tensors = container.read(folder / "model")
    numbers = []
    json.loads(json.dumps(content), parse_float=numbers.append, parse_int=numbers.append)
    arrays = [array.ravel() for name, array in tensors.items() if "network" not in name]
    return (folder / "model").read_bytes() + pickle.dumps(model), np.concatenate(
        [np.array(numbers, float), *arrays]
    )


def assert_holds_no_row(model, X, y, folder):
    data, numbers = saved(model, folder)
    assert b"@example.org" not in data
    private = np.r_[X["savings"], X["number"], X["born"].to_numpy("M8[s]").astype(float), 123456, y]
    assert not np.isclose(numbers[:, None], private, rtol=1e-7, atol=0).any()
    return numbers


@pytest.mark.parametrize("rows", [4, 7, 12, 200])
def test_no_level_value_or_target_of_a_row_is_saved(quick, rows, tmp_path):
    X, y = staff(rows)
    model = TabularRegressor(members=2, random_state=0).fit(X, y)
    assert_holds_no_row(model, X, y, tmp_path)
    assert model.columns_["email"] == model.columns_["bonus"] == "unused"
    assert_holds_no_row(TabularClassifier(members=2, random_state=0).fit(X, y > np.median(y)), X, y, tmp_path)


@pytest.mark.parametrize("how", ["copies", "copies with ids", "visits", "groups", "weights", "splits"])
def test_one_persons_many_rows_do_not_make_a_value_common(quick, how, tmp_path):
    X, y = staff(60)
    person, random, given = np.arange(360) % 60, np.random.default_rng(0), {}
    X, y = X.iloc[person], y[person]
    if how != "copies":
        X = X.assign(visit=np.arange(360) if how == "copies with ids" else random.integers(0, 50, 360))
    if how == "groups":
        y, given = random.normal(60_000, 15_000, 360), {"groups": person}
    if how == "weights":
        X, y, given = X[:60], y[:60], {"sample_weight": np.r_[1e12, np.full(59, 6)]}
    model = TabularRegressor(members=2, cv=KFold(2) if how == "splits" else None, random_state=0)
    assert_holds_no_row(model.fit(X, y, **given), X, y, tmp_path)


@pytest.mark.parametrize("how", ["payslips", "one row many times", "one row at many times"])
def test_an_id_whose_rows_have_about_one_target_is_not_kept(quick, how, tmp_path):
    random, (X, y) = np.random.default_rng(0), staff(100)
    person = np.arange(600) // 6 if how == "payslips" else np.r_[:100, [7] * 20]
    X, y = X[["email"]].iloc[person], y[person] + random.normal(0, 100 * (how == "payslips"), len(person))
    if how != "one row many times":
        X = X.assign(time=random.random(len(person)))
    assert b"@example.org" not in saved(TabularRegressor(members=2).fit(X, y), tmp_path)[0]


def test_levels_of_five_rows_are_kept_and_those_of_four_are_not(quick, tmp_path):
    levels = [f"<five {n}>" for n in range(80)] * 5 + [f"<four {n}>" for n in range(20)] * 4
    model = TabularRegressor(members=2).fit(
        [[level] for level in levels], np.random.default_rng(0).normal(size=480)
    )
    data = saved(model, tmp_path)[0]
    assert all(level.encode() in data for level in levels[:80])
    assert b"<four" not in data


def test_the_targets_cannot_be_had_from_the_errors_or_from_the_mean(quick, tmp_path):
    """With no column to use, each error is a target less the mean."""
    y = staff(100)[1]
    model = TabularRegressor(members=2, random_state=0).fit(np.zeros((100, 1)), y)
    numbers = saved(model, tmp_path)[1]
    assert len(numbers) < len(y)
    assert not np.isclose(numbers[:, None], [y.mean(), y.std()], rtol=1e-6).any()


@pytest.mark.parametrize(("people", "visits"), [(4, 1), (12, 1), (40, 10)])
def test_the_kept_errors_are_too_few_or_too_smooth_to_be_anyones(quick, people, visits, tmp_path):
    person = np.arange(people * visits) % people
    model = TabularRegressor(members=2, random_state=0)
    model.fit(np.zeros((len(person), 1)), staff(people)[1][person], groups=person).save(tmp_path / "model")
    errors = container.read(tmp_path / "model").tensors["noise.quantiles"]
    assert len(errors) <= people / 5 or np.ptp(errors + errors[::-1]) < 0.02 * np.ptp(errors)


def test_an_outlier_does_not_show_in_the_edges(quick, tmp_path):
    x = np.r_[np.random.default_rng(0).random(98), 3e9, -3e9]
    model = TabularRegressor(members=2, random_state=0).fit(x[:, None], np.sin(x))
    model.save(tmp_path / "model")
    (numeric,) = container.read(tmp_path / "model").content["table"]["columns"][0]["numerics"]
    assert np.abs([*numeric["edges"], numeric["centre"], numeric["spread"]]).max() < 2


def test_free_text_is_unused_and_takes_no_room(quick, tmp_path):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"notes": [f"{n:04} {'é' * 2395}" for n in range(8000)], "x": random.normal(size=8000)})
    model = TabularRegressor(members=2).fit(X, X["x"])
    assert len(saved(model, tmp_path)[0]) < 100_000
    assert TabularRegressor.load(tmp_path / "model").columns_ == {"notes": "unused", "x": "numbers"}


def test_splits_that_name_rows_are_not_saved_and_others_are(quick, linear, tmp_path):
    X, y, _ = linear
    for cv, in_file, in_pickle in [
        (PredefinedSplit(np.arange(60) % 3 + 987654321), False, False),
        (list(KFold(3).split(X)), False, False),
        (RepeatedKFold(n_splits=2, n_repeats=1), False, True),
        (TimeSeriesSplit(2, gap=1), True, True),
        (3, True, True),
    ]:
        model = TabularRegressor(members=2, cv=cv, random_state=0)
        assert repr(pickle.loads(pickle.dumps(model)).cv) == repr(cv)  # as a parallel search sends it
        model.fit(X, y).save(tmp_path / "model")
        assert repr(copy.deepcopy(model).cv) == repr(model.cv) == repr(cv)
        assert repr(TabularRegressor.load(tmp_path / "model").cv) == repr(cv if in_file else None)
        unpickled = pickle.loads(pickle.dumps(model))
        assert repr(unpickled.cv) == repr(cv if in_pickle else None)
        assert clone(unpickled).fit(X, y).score(X, y) > 0.8
