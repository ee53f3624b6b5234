"""Rows that recur: counts, copies, the rows of an id, and those of entities that nothing names."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.sklearn import TabularClassifier, TabularRegressor
from anymlp.tables.entities import find_entities
from anymlp.tables.folds import make_folds


def named(prefix, numbers):
    return [f"{prefix} {number}" for number in numbers]


def folds_of(X, y, weights=None):
    """The number of independent rows that a fit finds, and the fold of each given row."""
    folds = make_folds(*TabularRegressor()._read(X, y, weights, None), False, np.random.default_rng(0))
    return folds.rows.groups.max() + 1, folds.ids[folds.indices]


@pytest.mark.parametrize("factor", [1, 1.001, 1e6])
def test_counts_as_weights_teach_their_rates(quick, factor):
    X, weights = pd.DataFrame({"arm": [*"aabb"]}), factor * np.array([900, 100, 100, 900])
    model = TabularClassifier(members=4, random_state=0).fit(X, [1, 0, 1, 0], weights)
    assert_allclose(model.predict_proba(X)[::2, 1], [0.9, 0.1], atol=0.025)
    assert model.oof_score_ == pytest.approx(0.9)


@pytest.mark.parametrize("are_measured", [False, True])
def test_a_weight_gives_the_model_of_as_many_copies_in_any_order(quick, are_measured):
    random = np.random.default_rng(0)
    X = pd.DataFrame(random.normal(size=(50, 3)) if are_measured else random.integers(0, 3, (50, 3)))
    y, counts = X[0] + random.integers(0, 3, 50), random.integers(0, 9, 50)
    rows = random.permutation(np.repeat(np.arange(50), counts))
    weighted = TabularRegressor(members=3, random_state=0).fit(X, y, counts)
    copied = TabularRegressor(members=3, random_state=0).fit(X.iloc[rows], y[rows])
    assert_array_equal(weighted.predict_interval(X), copied.predict_interval(X))
    assert weighted.summary() == copied.summary()


def test_loyal_customers_are_learned_as_with_independent_rows(quick):
    random, customer = np.random.default_rng(0), np.arange(1600) % 100
    X = pd.DataFrame({"customer": named("c", customer), "store": named("s", customer % 9)})
    X["promo"] = random.random(1600) < 0.3
    y = (random.integers(0, 4, 100)[customer] + (random.random(1600) > 0.8) * random.integers(1, 4, 1600)) % 4
    found, expected = (
        TabularClassifier(members=4, random_state=0).fit(X[:800], y[:800], groups=groups)
        for groups in (None, range(800))
    )
    assert found.score(X[800:], y[800:]) > 0.75
    assert_array_equal(found.predict_proba(X), expected.predict_proba(X))


def test_prices_that_many_shoppers_share_change_no_prediction(quick):
    random = np.random.default_rng(0)
    prices = random.uniform(0.5, 1, (40, 4)).round(2)[random.integers(0, 40, 1200)]
    X = pd.DataFrame(prices).assign(household=named("h", random.integers(0, 150, 1200)))
    y = np.argmin(prices + 0.1 * random.gumbel(size=(1200, 4)), axis=1)
    found, expected = (
        TabularClassifier(members=3, random_state=0).fit(X, y, groups=groups)
        for groups in (None, range(1200))
    )
    assert_array_equal(found.predict_proba(X), expected.predict_proba(X))


@pytest.mark.parametrize(
    ("plans", "other"), [(30, "noise"), (30, "nothing"), (300, "nothing"), (300, "year")]
)
def test_a_category_that_fixes_the_target_is_learned(quick, plans, other):
    random, plan = np.random.default_rng(0), np.arange(1800) % plans
    columns = {"noise": random.normal(size=1800), "nothing": 0, "year": np.arange(1800) // plans}
    X, y = (
        pd.DataFrame({"plan": named("plan", plan), other: columns[other]}),
        random.uniform(5, 99, plans)[plan],
    )
    assert TabularRegressor(members=3, random_state=0).fit(X, y).score(X, y) > 0.99


def test_flags_and_levels_of_four_rows_are_learned(quick):
    random, store = np.random.default_rng(0), np.arange(240) % 60
    X = pd.DataFrame(
        {"store": named("store", store), "x": random.normal(size=240), "holiday": np.arange(240) < 4}
    )
    y = 3 * random.normal(size=60)[store] + 20 * X["holiday"]
    model = TabularRegressor(members=4, random_state=0).fit(X, y + 0.5 * random.normal(size=240))
    assert model.score(X[4:], y[4:]) > 0.8
    assert np.mean(model.predict(X[4:]) - model.predict(X[4:].assign(holiday=True))) < -12


def test_a_sample_does_not_fall_in_step_with_alternating_rows(quick):
    arm = np.arange(8192) % 2
    X = pd.DataFrame({"arm": named("arm", arm), "row": np.arange(8192)})
    model = TabularRegressor(members=2, random_state=0).fit(X, 100 * arm)
    assert model.predict([{"arm": "new", "row": 4000}]) == pytest.approx(50, abs=15)


def thrice(columns):
    """300 rows three times over, then 1,000 fresh ones."""
    random = np.random.default_rng(0)
    X = random.integers(1, 6, (1300, 8)) if "answers" in columns else random.normal(size=(1300, 5))
    y = X[:, 0] + random.normal(size=1300)
    rows = np.r_[random.permutation(np.arange(900) % 300), 300:1300]
    X, y = pd.DataFrame(X[rows]), (np.clip(y.round(), 1, 5) if "only" in columns else y)[rows]
    X = X.map("answer {}".format) if "text" in columns else X
    return X.assign(id=named("row", range(1900))) if " id" in columns else X, y


def test_copies_of_rows_do_not_narrow_the_intervals():
    X, y = thrice("floats and an id")
    model = TabularRegressor(members=4, effort=0.5, random_state=0).fit(X[:900], y[:900])
    low, high = model.predict_interval(X[900:])
    assert 0.85 < np.mean((low <= y[900:]) & (y[900:] <= high)) < 0.96


@pytest.mark.parametrize("columns", ["floats", "floats and an id", "answers", "text answers only and an id"])
@pytest.mark.parametrize("rows", [900, 400])
def test_copies_share_a_fold_when_all_rows_have_some_or_only_a_part(columns, rows):
    X, y = (each[:rows] for each in thrice(columns))
    count, folds = folds_of(X, y)
    distinct = X.drop(columns="id", errors="ignore").assign(y=y)
    assert count == len(distinct.drop_duplicates()) == len(distinct.assign(fold=folds).drop_duplicates())


@pytest.mark.parametrize("target", [lambda y: y, lambda y: y > 0], ids=["numbers", "classes"])
def test_copies_are_found_despite_rounding(target):
    X = np.random.default_rng(0).normal(size=(100, 5))
    copies = np.r_[X, X.astype(np.float32), X.round(6)]
    assert folds_of(copies[:, :4], target(copies[:, 4]))[0] == 100


def test_rows_that_can_recur_by_chance_stay_apart():
    random = np.random.default_rng(0)
    town, baskets = random.integers(0, 40, 1200), random.random((1200, 20)) < 0.01
    towns = pd.DataFrame({"town": named("town", town), "state": town // 5})
    for X, y in [
        (random.integers(0, 2, (1200, 3)), random.integers(0, 2, 1200)),
        (towns, town % 2),
        (town[:, None] % 3 + 0.5, town % 3 * 9.99),
        (town[:, None], np.sin(town)),
    ]:
        assert folds_of(X, y)[0] == 1200
    assert len({*folds_of(baskets, town % 2)[1][~baskets.any(axis=1)]}) == 8


@pytest.mark.parametrize("are_measured", [False, True])
def test_a_surveys_weights_do_not_spread_its_rows_over_the_folds(are_measured):
    random = np.random.default_rng(0)
    X = random.normal(size=(200, 2)) if are_measured else np.unique(random.integers(0, 4, (200, 6)), axis=0)
    assert folds_of(X, X[:, 0] > 0, random.uniform(500, 5000, len(X)))[0] == len(X)


def entities_in(X):
    rows, _ = TabularRegressor()._read(X, np.zeros(len(X)), None, range(len(X)))
    return find_entities(rows)


def visits(identifier, people, each):
    """Each row's person, columns that are fixed for each and two that vary, and y. 600 new people follow."""
    random = np.random.default_rng(0)
    who = np.r_[random.permutation(np.arange(people * each) % people), people : people + 600]
    X = np.c_[
        identifier(random, people + 600)[who], random.normal(size=len(who)), random.integers(0, 9, len(who))
    ]
    return who, X, random.normal(size=people + 600)[who] + 0.3 * random.normal(size=len(who))


IDENTIFIERS = {
    "answers": lambda random, count: random.integers(1, 6, (count, 8)),
    "flags": lambda random, count: random.integers(0, 2, (count, 16)),
    "measurements": lambda random, count: random.normal(size=(count, 4)),
    "one measurement": lambda random, count: random.normal(size=(count, 1)),
}


@pytest.mark.parametrize("identifier", IDENTIFIERS)
@pytest.mark.parametrize(("people", "each"), [(15, 12), (120, 10), (200, 3)])
def test_columns_that_repeat_together_are_found(identifier, people, each):
    who, X, _ = (part[: people * each] for part in visits(IDENTIFIERS[identifier], people, each))
    entities, _ = entities_in(X)
    assert len({*zip(who, entities, strict=True)}) == people
    assert entities.max() > 0.9 * people


def test_independent_correlated_and_named_rows_are_no_entities():
    random, grid = np.random.default_rng(0), np.indices((30, 40)).reshape(2, -1).T / 7
    shop, x = random.integers(0, 40, 1200), random.normal(size=(1200, 1))
    shops = pd.DataFrame(random.normal(size=(40, 2))[shop]).assign(shop=named("shop", shop))
    correlated = np.round(3 * x + random.normal(size=(1200, 4)))
    for X in (grid, random.integers(0, 5, (1200, 8)), correlated, shops, pd.get_dummies(shop)):
        assert entities_in(X) is None


@pytest.mark.parametrize(("identifier", "people"), [("answers", 120), ("measurements", 15)])
def test_intervals_and_the_score_hold_for_new_entities(identifier, people):
    _, X, y = visits(IDENTIFIERS[identifier], people, 10)
    with pytest.warns(UserWarning, match=r"^the columns \[0, 1, 2, 3.*groups=\..*groups=range\(len\(X\)\)"):
        model = TabularRegressor(members=4, effort=0.5, random_state=0).fit(X[:-600], y[:-600])
    low, high = model.predict_interval(X[-600:])
    assert np.mean((low <= y[-600:]) & (y[-600:] <= high)) > 0.8
    assert model.oof_score_ < 0.3
    assert "New values of the columns [0, 1, 2, 3" in model.summary()


def test_the_measurement_changes_no_prediction_and_warns_only_if_new_entities_fare_worse(quick):
    _, X, y = (part[:600] for part in visits(IDENTIFIERS["measurements"], 60, 10))
    with pytest.warns(UserWarning, match="repeat together"):
        found = TabularClassifier(members=4, random_state=0).fit(X, y > 0)
    expected = TabularClassifier(members=4, random_state=0).fit(X, y > 0, groups=range(600))
    assert_array_equal(found.predict_proba(X), expected.predict_proba(X))
    assert found.oof_score_ < 0.65 < 0.75 < expected.oof_score_
    y = X[:, 4] + np.random.default_rng(1).normal(size=600)
    found, expected = (
        TabularRegressor(members=4, random_state=0).fit(X, y, groups=g) for g in (None, range(600))
    )
    assert_array_equal(found.predict_interval(X), expected.predict_interval(X))


@pytest.mark.parametrize("is_measured", [False, True])
def test_a_few_copies_do_not_make_the_rows_id_a_category(quick, is_measured):
    random = np.random.default_rng(0)
    X = pd.DataFrame({"mail": named("p", range(300)), "b": random.integers(0, 5, 300)})
    y = np.round(X["b"] / 2 + random.normal(size=300), 6 * is_measured)
    model = TabularRegressor(members=3, random_state=0).fit(X, y, random.integers(1, 6, 300))
    assert model.columns_["mail"] == "unused"
    assert model.oof_score_ < 0.45  # a third of the variance can be predicted


def test_a_price_list_that_looks_like_copies_says_how_to_learn_it(quick):
    random, sku = np.random.default_rng(0), np.arange(600) % 40
    X = pd.DataFrame(random.random((40, 2))[sku], columns=["weight", "width"]).assign(sku=named("s", sku))
    y, model = random.uniform(5, 99, 40)[sku], TabularRegressor(members=3, random_state=0)
    with pytest.warns(UserWarning, match=r"'sku' is unused.*groups=range"):
        model.fit(X, y)
    assert model.fit(X, y, groups=range(600)).score(X, y) > 0.99


def test_long_tailed_claims_give_no_warning_under_their_own_loss(quick, recwarn):
    y = np.where(np.arange(400) % 20, 0, np.geomspace(100, 1e4, 400))
    y[0] = 1e6
    TabularRegressor(loss="tweedie", members=2, random_state=0).fit(np.arange(400)[:, None] % 7, y)
    assert not recwarn
