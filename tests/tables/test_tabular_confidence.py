"""Intervals and probabilities hold for new rows, whatever ties the rows of the fit together."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import config_context
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, TimeSeriesSplit, cross_val_score

from anymlp.sklearn import TabularClassifier, TabularRegressor


def coverage(model, X, y):
    low, high = model.predict_interval(X)
    return np.mean((low <= y) & (y <= high))


def entities(X, y, kind=TabularRegressor):
    """The number that the fit gives to each row's entity."""
    return kind()._read(X, y, None, None)[0].row_ids.entities


def thrice(columns):
    """300 rows three times over, then 1,000 fresh ones."""
    random = np.random.default_rng(0)
    X = random.integers(1, 6, (1300, 8)) if "answers" in columns else random.normal(size=(1300, 5))
    y = X[:, 0] + random.normal(size=1300)
    rows = np.r_[random.permutation(np.arange(900) % 300), 300:1300]
    X, y = pd.DataFrame(X[rows]), (np.clip(y.round(), 1, 5) if "only" in columns else y)[rows]
    if " id" in columns:
        X["id"] = [f"row {n}" if "text" in columns else n for n in range(1900)]
    return X, y


@pytest.mark.parametrize("columns", ["floats and an id", "answers only"])
def test_copies_of_rows_do_not_narrow_the_intervals(columns):
    X, y = thrice(columns)
    model = TabularRegressor(members=4, random_state=0).fit(X[:900], y[:900])
    assert 0.85 < coverage(model, X[900:], y[900:]) < 0.96


@pytest.mark.parametrize("columns", ["floats", "floats and a text id", "answers", "answers only and an id"])
@pytest.mark.parametrize("rows", [900, 500])
def test_copies_are_found_when_all_rows_have_some_or_only_a_part(columns, rows):
    X, y = thrice(columns)
    X, y = X[:rows], y[:rows]
    originals = X.drop(columns="id", errors="ignore").assign(y=y).drop_duplicates()
    assert entities(X, y).max() + 1 == len(originals)


def visits(identifier, customers=60, each=8):
    """Each row's customer, and columns of which the first are fixed for each. 400 new customers follow."""
    random = np.random.default_rng(0)
    who = np.r_[random.permutation(np.arange(customers * each) % customers), customers : customers + 400]
    fixed = identifier(random, customers + 400)[who]
    return who, np.c_[fixed, random.normal(size=(len(who), 2))], random.normal(size=customers + 400)[who]


def test_customers_are_known_by_their_identifier():
    _, X, y = visits(lambda random, count: random.normal(size=(count, 4)))
    model = TabularClassifier(random_state=0).fit(X[:480], y[:480] > 0)
    assert log_loss(y[480:] > 0, model.predict_proba(X[480:])) < 0.76
    assert coverage(TabularRegressor(random_state=0).fit(X[:480], y[:480]), X[480:], y[480:]) > 0.8


@pytest.mark.parametrize(
    "identifier",
    [
        lambda random, count: random.normal(size=(count, 1)),
        lambda random, count: random.normal(size=(count, 2)).round(2),
        lambda random, count: random.integers(20, 70, (count, 4)),
    ],
)
@pytest.mark.parametrize(("customers", "each"), [(60, 8), (200, 2)])
def test_other_identifiers_and_targets_that_are_only_alike(identifier, customers, each):
    who, X, y = (part[: customers * each] for part in visits(identifier, customers, each))
    found = entities(X, y + 0.7 * np.random.default_rng(1).normal(size=len(y)))
    assert len({*zip(who, found, strict=True)}) == customers
    assert found.max() > 0.9 * customers


def test_an_entitys_effect_is_seen_behind_a_stronger_one_but_a_line_is_no_such_effect():
    _, X, effect = (part[:480] for part in visits(lambda random, count: random.normal(size=(count, 4))))
    noise = 0.5 * np.random.default_rng(1).normal(size=480)
    assert entities(X, 10 * X[:, -1] + effect + noise).max() == 59
    assert entities(X, 10 * X[:, 0] + noise).max() == 479


def test_rows_that_agree_by_chance_stay_apart():
    random = np.random.default_rng(0)
    town, grid = random.integers(0, 40, 1200), np.indices((30, 40)).reshape(2, -1).T / 7
    towns = pd.DataFrame({"town": town.astype(str).astype(object) + "x", "state": town // 5})
    for X, y in [
        (random.integers(0, 2, (1200, 3)), random.integers(0, 2, 1200)),
        (towns, town % 2),
        (towns.assign(x=random.normal(size=1200)), town % 3),
        (pd.get_dummies(town), town % 2),
    ]:
        assert entities(X, y, TabularClassifier).max() == 1199
    assert entities(grid, np.sin(grid).sum(axis=1)).max() == 1199


@pytest.mark.parametrize("target", [lambda y: y, lambda y: y > 0], ids=["numbers", "classes"])
def test_copies_are_found_despite_rounding(target):
    X = np.random.default_rng(0).normal(size=(100, 5))
    copies, y = np.r_[X, X.astype(np.float32), X.round(6)][:, :4], np.tile(target(X[:, 4]), 3)
    assert entities(copies, y, TabularClassifier if y.dtype == bool else TabularRegressor).max() == 99


def test_a_category_of_many_rows_stays_though_its_attributes_were_joined_on(quick):
    random = np.random.default_rng(0)
    shop = random.integers(0, 40, 1500)
    X = pd.DataFrame(random.normal(size=(40, 2))[shop], columns=["east", "north"])
    X["shop"], y = [f"shop {n}" for n in shop], random.normal(size=40)[shop] + 0.3 * random.normal(size=1500)
    model = TabularRegressor(members=4, random_state=0).fit(X[:1000], y[:1000])
    assert model.columns_["shop"] == "categories"
    assert model.score(X[1000:], y[1000:]) > 0.8


def storms():
    """Tracks that drift slowly, each with a strength of its own. No column is fixed for a storm."""
    random = np.random.default_rng(0)
    storm = np.repeat(np.arange(300), 6)
    X = random.normal(size=(300, 4))[storm] + 0.03 * random.normal(size=(len(storm), 4))
    return storm, X, random.normal(size=300)[storm] + 0.1 * random.normal(size=len(storm))


@pytest.mark.parametrize("cv", [None, GroupKFold(4)])
def test_groups_are_held_out_whole(cv):
    storm, X, y = storms()
    model = TabularRegressor(members=4, cv=cv, random_state=0)
    model.fit(X[:600], y[:600], groups=pd.Series(storm[:600]).map("storm {}".format))
    assert coverage(model, X[600:], y[600:]) > 0.85


def test_intervals_widen_past_the_range_of_a_trend_but_not_of_an_idle_column():
    random = np.random.default_rng(0)
    X = pd.DataFrame(
        {"week": pd.date_range("2020-01-05", periods=208, freq="W"), "x": random.normal(size=208)}
    )
    y = 100 + np.arange(208) + 3 * random.normal(size=208)
    model = TabularRegressor(random_state=0).fit(X[:156], y[:156])
    assert coverage(model, X[156:], y[156:]) > 0.8
    deviations = model.predict(X, return_std=True)[1]
    assert deviations[20:140].mean() < 6 < 25 < deviations[-1] < 100
    assert model.predict(X[20:140].assign(x=6.0), return_std=True)[1].mean() < 10


def test_intervals_widen_for_a_gap_or_a_level_that_the_fit_never_had(quick):
    random = np.random.default_rng(0)
    shop, x = random.integers(0, 30, 1200), random.normal(size=1200)
    X, y = pd.DataFrame({"shop": [f"shop {n}" for n in shop], "x": x}), np.sin(7.0 * shop) + x
    model = TabularRegressor(members=3, random_state=0).fit(X[:600], y[:600])
    for unknown in ({"shop": X["shop"].where(X.index == 600, "new")}, {"x": X["x"].where(X.index == 600)}):
        assert coverage(model, X.assign(**unknown)[600:], y[600:]) > 0.8
        assert model.predict(X.assign(**unknown)[600:], return_std=True)[1].mean() < 1.5 * y.std()


def test_a_time_series_split_shows_the_drift_and_the_model_still_learns_the_last_rows():
    random = np.random.default_rng(0)
    X = np.c_[np.arange(500), random.normal(size=500)]
    y = 3 * X[:, 1] + 2 * np.sin(X[:, 0] / 15) + 0.3 * random.normal(size=500)
    model = TabularRegressor(members=3, cv=TimeSeriesSplit(2), random_state=0).fit(X[:400], y[:400])
    assert coverage(model, X[400:], y[400:]) > 0.8
    assert np.std(model.predict(X[300:400]) - y[300:400]) < 0.6
    assert np.subtract(*model.predict_interval(X[400:])[::-1]).mean() < 12


def test_a_time_series_split_tempers_a_rule_that_keeps_changing(quick):
    random = np.random.default_rng(0)
    X = np.c_[np.arange(900), random.normal(size=(900, 4))]
    y = X[np.arange(900), 1 + np.arange(900) // 225] > 0
    losses = [
        log_loss(
            y[675:],
            TabularClassifier(members=3, cv=cv, random_state=0).fit(X[:675], y[:675]).predict_proba(X[675:]),
        )
        for cv in (None, TimeSeriesSplit(2))
    ]
    assert losses[1] < 0.75 < 1 < losses[0]


def test_a_splitter_gives_the_folds(quick, linear):
    X, y, _ = linear
    for cv, members in [(KFold(3), 3), (5, 5), (LeaveOneOut(), 8), (list(KFold(4).split(X)), 4)]:
        assert TabularRegressor(cv=cv).fit(X, y).networks_[0].members == members
    with config_context(enable_metadata_routing=True):
        model = TabularRegressor(members=2, random_state=0).set_fit_request(groups=True)
        assert (
            cross_val_score(model, X, y, cv=GroupKFold(2), params={"groups": np.arange(60) // 3}).min() > 0.5
        )


def test_weights_count_in_the_prediction_and_in_the_intervals(quick):
    random = np.random.default_rng(0)
    X, is_heavy = random.normal(size=(800, 1)), random.random(800) < 0.5
    y, weights = np.where(is_heavy, 10, 0) + random.normal(size=800), np.where(is_heavy, 99, 1)
    model = TabularRegressor(members=3, random_state=0).fit(X, y, sample_weight=weights)
    assert model.predict(X).mean() == pytest.approx(9.9, abs=0.2)
    assert coverage(model, X[is_heavy], y[is_heavy]) == pytest.approx(0.91, abs=0.04)
    for class_weight, expected in [(None, 0.99), ("balanced", 0.5), ({False: 11}, 0.9)]:
        model = TabularClassifier(members=3, class_weight=class_weight, random_state=0).fit(
            X, is_heavy, weights
        )
        assert model.predict_proba(X)[:, 1].mean() == pytest.approx(expected, abs=0.04)


def test_rows_of_no_weight_leave_no_trace(quick, linear):
    X, y, _ = linear
    model = TabularRegressor(members=2, random_state=0)
    expected = model.fit(X[:50], y[:50]).predict_interval(X)
    model.fit(np.r_[X[:50], X[50:] * 1e6], np.r_[y[:50], y[50:] * 1e6], sample_weight=np.arange(60) < 50)
    assert_array_equal(model.predict_interval(X), expected)


@pytest.mark.parametrize(
    ("settings", "given", "message"),
    [
        ({}, {"groups": [1, 2] * 29 + [None, 1]}, "groups has None in row 58"),
        ({}, {"groups": ["a"] * 59 + [np.nan]}, "groups has nan in row 59"),
        ({}, {"groups": np.ma.masked_equal(np.arange(60), 7)}, "groups has None in row 7"),
        ({}, {"groups": [1, 2]}, r"groups must have the shape \(60,\)"),
        ({}, {"groups": [1] * 60}, "all one row, group or fold"),
        ({}, {"sample_weight": [-1] * 60}, "cannot be negative"),
        ({"cv": 1}, {}, "cv must be at least 2"),
        ({"cv": []}, {}, "no splits"),
        ({"cv": [([0, 1, 2], [2, 3])]}, {}, "other rows to test"),
        ({"cv": [([0, 1, 2], [60])]}, {}, "does not fit the 60 rows"),
    ],
)
def test_mistakes_in_groups_weights_and_splits_are_named(linear, settings, given, message):
    with pytest.raises(ValueError, match=message):
        TabularRegressor(**settings).fit(*linear[:2], **given)


def test_poisson_intervals_are_never_negative(quick):
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 1))
    model = TabularRegressor(loss="poisson", members=3, random_state=0).fit(
        X, random.poisson(np.exp(2 * X[:, 0] - 3))
    )
    lowest = [np.min(model.predict_interval(3 * X, share)) for share in (0.05, 0.5, 0.9, 0.999)]
    assert_allclose(np.minimum(lowest, 0), 0)
    assert lowest[-1] == 0


def test_a_large_tables_sample_of_errors_has_every_phase_of_periodic_noise(quick, monkeypatch):
    random = np.random.default_rng(0)
    X = random.normal(size=(1200, 1))
    y = X[:, 0] + np.tile([0.1, 1.0], 600) * random.normal(size=1200)
    monkeypatch.setattr("anymlp.tables.intervals._MAX_ELEMENTS", 600 * 49)  # half the rows
    model = TabularRegressor(members=2, random_state=0).fit(X, y)
    assert model.networks_[0].sizes[0] == 49
    low, high = model.predict_interval(X)
    assert 0.85 < np.mean((low < y) & (y < high)) < 0.95
