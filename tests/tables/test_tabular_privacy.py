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


@pytest.mark.parametrize("how", ["copies", "groups", "weights", "splits"])
@pytest.mark.filterwarnings("ignore:column 'email' is unused")
def test_one_persons_many_rows_do_not_make_a_value_common(quick, how, tmp_path):
    X, y = staff(60)
    person, random, given = np.arange(360) % 60, np.random.default_rng(0), {}
    X, y = X.iloc[person], y[person]
    if how == "groups":
        X = X.assign(visit=random.integers(0, 50, 360))
        y, given = random.normal(60_000, 15_000, 360), {"groups": person}
    if how == "weights":
        X, y, given = X[:60], y[:60], {"sample_weight": np.r_[1e12, np.full(59, 6)]}
    model = TabularRegressor(members=2, cv=KFold(2) if how == "splits" else None, random_state=0)
    assert_holds_no_row(model.fit(X, y, **given), X, y, tmp_path)


def test_a_payrolls_addresses_cannot_be_listed_though_it_predicts_for_them(quick, tmp_path):
    random, (X, y) = np.random.default_rng(0), staff(300)
    person = np.arange(1800) // 6
    slips = X[["email"]].iloc[person].assign(month=np.arange(1800) % 6)
    model = TabularRegressor(members=3, random_state=0).fit(slips, random.normal(y[person], 3000))
    assert b"example" not in saved(model, tmp_path)[0]
    assert TabularRegressor.load(tmp_path / "model").score(slips, y[person]) > 0.9


def hashes(levels, folder, **given):
    TabularRegressor(members=2).fit([[each] for each in levels], np.arange(len(levels)), **given).save(
        folder / "model"
    )
    return container.read(folder / "model").tensors["columns.0.hashes"]


def test_a_level_is_kept_only_if_it_recurs(quick, tmp_path):
    levels = [*"aabbccdef"]
    assert hashes(levels, tmp_path).shape[1] == 3
    assert hashes(levels, tmp_path, sample_weight=[1] * 8 + [9]).shape[1] == 4
    assert hashes(levels, tmp_path, groups=[0, 0, *range(1, 8)]).shape[1] == 2


def test_the_hashes_of_another_table_do_not_tell_a_level(quick, tmp_path):
    assert not np.isin(hashes([*"aabbcc"], tmp_path), hashes([*"aabbdd"], tmp_path)).any()


def test_the_targets_cannot_be_had_from_the_errors_or_from_the_mean(quick, tmp_path):
    """With no column that helps, each error is a target less the mean."""
    y = staff(100)[1]
    model = TabularRegressor(members=2, random_state=0).fit(np.arange(100)[:, None] % 2, y)
    numbers = saved(model, tmp_path)[1]
    assert len(numbers) < len(y)
    assert not np.isclose(numbers[:, None], [y.mean(), y.std()], rtol=1e-6).any()


@pytest.mark.parametrize(("people", "visits"), [(4, 1), (12, 1), (40, 10)])
def test_the_kept_errors_are_too_few_or_too_smooth_to_be_anyones(quick, people, visits, tmp_path):
    person = np.arange(people * visits) % people
    model = TabularRegressor(members=2, random_state=0)
    model.fit(person[:, None] % 2, staff(people)[1][person], groups=person).save(tmp_path / "model")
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
        assert repr(TabularRegressor.load(tmp_path / "model").cv) == repr(cv if in_file else "not saved")
        unpickled = pickle.loads(pickle.dumps(model))
        assert repr(unpickled.cv) == repr(cv if in_pickle else "not saved")
        if not in_pickle:
            unpickled.save(tmp_path / "model")
            for again in (clone(unpickled), TabularRegressor.load(tmp_path / "model")):
                with pytest.raises(ValueError, match=r"cv was not saved.*set_params"):
                    again.fit(X, y)
        assert clone(unpickled).set_params(cv=cv).fit(X, y).score(X, y) > 0.8
