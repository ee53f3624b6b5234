"""Intervals and probabilities hold for new rows, whatever ties the rows of the fit together."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn import config_context
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, LeaveOneOut, TimeSeriesSplit, cross_val_score

from anymlp.sklearn import TabularClassifier, TabularRegressor


def coverage(model, X, y):
    low, high = model.predict_interval(X)
    return np.mean((low <= y) & (y <= high))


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
    model = TabularRegressor(effort=0.6, random_state=0).fit(X[:156], y[:156])
    assert coverage(model, X[156:], y[156:]) > 0.8
    deviations = model.predict(X, return_std=True)[1]
    assert deviations[20:140].mean() < 6 < 25 < deviations[-1] < 100
    assert model.predict(X[20:140].assign(x=6.0), return_std=True)[1].mean() < 10


@pytest.mark.filterwarnings("ignore:column .* rows have a gap")
def test_intervals_widen_for_a_gap_or_a_level_that_the_fit_never_had(quick):
    random = np.random.default_rng(0)
    shop, x = random.integers(0, 30, 1200), random.normal(size=1200)
    X, y = pd.DataFrame({"shop": [f"shop {n}" for n in shop], "x": x}), np.sin(7.0 * shop) + x
    model = TabularRegressor(members=3, random_state=0).fit(X[:600], y[:600])
    for unknown in ({"shop": X["shop"].where(X.index == 600, "new")}, {"x": X["x"].where(X.index == 600)}):
        assert coverage(model, X.assign(**unknown)[600:], y[600:]) > 0.8
        assert model.predict(X.assign(**unknown)[600:], return_std=True)[1].mean() < 1.5 * y.std()


@pytest.mark.parametrize("singles", [0, 150])
def test_an_unseen_id_gets_a_wide_enough_interval(quick, singles):
    """Its other columns are fixed too, so the id alone does not carry its effect."""
    random = np.random.default_rng(0)
    who = np.r_[np.arange(600) % 100, 100 : 100 + singles, 1000:1500]
    X = pd.DataFrame(random.normal(size=(1500, 2))[who]).assign(id=np.char.add("p", who.astype(str)))
    y = random.normal(size=1500)[who] + 0.2 * random.normal(size=len(who))
    model = TabularRegressor(members=4, random_state=0).fit(X[:-500], y[:-500])
    with pytest.warns(UserWarning, match="^column 'id': 500 of 500 rows"):
        assert coverage(model, X[-500:], y[-500:]) > 0.83
    assert np.subtract(*model.predict_interval(X[:600])[::-1]).mean() < 2


def test_a_time_series_split_shows_the_drift_and_the_model_still_learns_the_last_rows():
    random = np.random.default_rng(0)
    X = np.c_[np.arange(500), random.normal(size=500)]
    y = 3 * X[:, 1] + 2 * np.sin(X[:, 0] / 15) + 0.3 * random.normal(size=500)
    model = TabularRegressor(members=3, effort=0.6, cv=TimeSeriesSplit(2), random_state=0).fit(
        X[:400], y[:400]
    )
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


@pytest.mark.parametrize("loss", ["poisson", "squared_error"])
def test_intervals_for_counts_are_never_negative(quick, loss):
    random = np.random.default_rng(0)
    X = random.normal(size=(400, 1))
    model = TabularRegressor(loss=loss, members=3, random_state=0).fit(
        X, random.poisson(np.exp(2 * X[:, 0] - 3))
    )
    lowest = [np.min(model.predict_interval(3 * X, share)) for share in (0.05, 0.5, 0.9, 0.999)]
    assert min(*lowest, *model.predict(3 * X)) == lowest[-1] == 0


def test_a_large_tables_sample_of_errors_has_every_phase_of_periodic_noise(quick, monkeypatch):
    random = np.random.default_rng(0)
    X = random.normal(size=(1200, 1))
    y = X[:, 0] + np.tile([0.1, 1.0], 600) * random.normal(size=1200)
    monkeypatch.setattr("anymlp.tables.intervals._MAX_ELEMENTS", 600 * 49)  # half the rows
    model = TabularRegressor(members=2, random_state=0).fit(X, y)
    assert model.networks_[0].sizes[0] == 49
    low, high = model.predict_interval(X)
    assert 0.85 < np.mean((low < y) & (y < high)) < 0.95
