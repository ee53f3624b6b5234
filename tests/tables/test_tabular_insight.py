"""What a table model shows of itself: out-of-fold predictions, importances, reasons and its progress."""

import copy
import pickle
import re
import runpy

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.exceptions import NotFittedError
from sklearn.feature_selection import SelectFromModel
from sklearn.inspection import permutation_importance
from sklearn.metrics import log_loss, r2_score, roc_auc_score
from sklearn.model_selection import TimeSeriesSplit

from anymlp.sklearn import TabularClassifier, TabularRegressor
from tests.support import ROOT


def table(rows, seed):
    """x, town and day explain variances of 4, 2.25 and 0.82, and the noise has 1."""
    random = np.random.default_rng(seed)
    x, town, day = random.normal(size=rows), random.integers(0, 2, rows), random.integers(0, 700, rows)
    columns = {"idle": random.normal(size=rows), "town": np.array(["Bern", "Oslo"])[town], "same": 1, "x": x}
    X = pd.DataFrame(columns | {"day": day.astype("M8[D]")})
    return X, 2 * x + 3 * town + 2 * (X["day"].dt.day_of_week > 4).to_numpy() + random.normal(size=rows)


@pytest.fixture(scope="module")
def model():
    return TabularRegressor(members=4, random_state=0).fit(*table(2000, 0))


def test_the_out_of_fold_score_foretells_the_test_score(model):
    assert model.oof_score_ == pytest.approx(r2_score(table(2000, 0)[1], model.oof_prediction_))
    assert model.oof_score_ == pytest.approx(model.score(*table(5000, 1)), abs=0.015)


def test_noise_is_not_predicted_out_of_fold_though_it_is_learned(quick):
    random = np.random.default_rng(0)
    X, y = random.normal(size=(300, 30)), random.normal(size=300)
    model = TabularRegressor(members=4, random_state=0).fit(X, y)
    assert model.oof_score_ < 0.03 < 0.2 < model.score(X, y)


def test_importances_are_each_columns_share_of_the_signal(model):
    assert_allclose(model.feature_importances_, np.array([0, 2.25, 0, 4, 0.82]) / 7.07, atol=0.03)
    assert (model.feature_importances_[2], model.feature_importances_.sum()) == (0, pytest.approx(1))


def test_a_classifiers_importances_are_scikit_learns_on_new_rows(quick):
    (X, y), (new, new_y) = table(2000, 0), table(3000, 1)
    model = TabularClassifier(members=3, random_state=0).fit(X, np.digitize(y, [1, 3]))
    options = {"scoring": "neg_log_loss", "n_repeats": 1, "random_state": 0}
    rises = permutation_importance(model, new, np.digitize(new_y, [1, 3]), **options).importances_mean
    assert_allclose(model.feature_importances_, rises / rises.sum(), atol=0.04)
    assert SelectFromModel(model, prefit=True).get_support().tolist() == [False, True, False, True, False]
    assert_allclose(model.oof_prediction_.sum(axis=1), 1)
    assert model.oof_score_ == pytest.approx(
        np.mean(model.oof_prediction_.argmax(axis=1) == np.digitize(y, [1, 3]))
    )


def test_importances_follow_the_weighted_rows(quick):
    random = np.random.default_rng(0)
    X, is_heavy = random.normal(size=(1000, 2)), np.arange(1000) % 2 == 0
    model = TabularRegressor(members=3, random_state=0)
    model.fit(X, np.where(is_heavy, X[:, 0], X[:, 1]), sample_weight=np.where(is_heavy, 50, 1))
    assert model.feature_importances_[0] > 0.95


def test_each_given_row_has_its_prediction_despite_copies_and_weights_of_0(quick):
    X, y = table(400, 0)
    rows = np.random.default_rng(0).permutation(np.r_[:400, :150])
    X, y, weights = X.iloc[rows], y[rows], rows % 4
    model = TabularRegressor(members=3, random_state=0).fit(X, y, sample_weight=weights)
    assert pd.Series(model.oof_prediction_).groupby(rows).std().max() < 1e-5
    assert_allclose(model.oof_prediction_[weights == 0], model.predict(X[weights == 0]))
    assert model.oof_score_ == pytest.approx(r2_score(y, model.oof_prediction_, sample_weight=weights))
    assert model.oof_score_ > 0.6


def test_a_time_series_split_is_scored_on_its_own_test_rows(quick):
    time = np.arange(600.0)
    model = TabularRegressor(members=3, cv=TimeSeriesSplit(2), random_state=0).fit(time[:, None], time)
    assert_array_equal(np.isnan(model.oof_prediction_), time < 200)
    assert 0.5 > model.oof_score_ == pytest.approx(r2_score(time[200:], model.oof_prediction_[200:]))


def test_files_and_pickles_keep_the_score_and_importances_but_no_row(model, tmp_path):
    model.save(tmp_path / "model")
    for loaded in (TabularRegressor.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert loaded.oof_score_ == model.oof_score_
        assert_array_equal(loaded.feature_importances_, model.feature_importances_)
        with pytest.raises(AttributeError, match=r"oof_prediction_.*single rows"):
            _ = loaded.oof_prediction_
    assert model.oof_prediction_[:2].tobytes() not in pickle.dumps(model)
    assert_array_equal(copy.deepcopy(model).oof_prediction_, model.oof_prediction_)
    with pytest.raises(NotFittedError):
        _ = TabularRegressor().feature_importances_


@pytest.mark.parametrize("cv", [None, TimeSeriesSplit(2)])
def test_a_bar_shows_only_if_asked_for_or_watched_and_ends_full(quick, linear, capsys, cv):
    TabularRegressor(members=2, cv=cv).fit(*linear[:2])
    assert capsys.readouterr() == ("", "")
    TabularRegressor(members=2, cv=cv, progress=True).fit(*linear[:2])
    shown = capsys.readouterr().err
    shares = [int(share) for share in re.findall(r"(\d+)%", shown)]
    assert "network 1" in shown
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 100


def test_choices_among_many_epochs_do_not_flatter_noise():
    random = np.random.default_rng(0)
    tables = [(random.normal(size=(60, 30)), random.normal(size=60)) for _ in range(6)]
    models = [TabularRegressor(effort=0.3, random_state=0).fit(X, y) for X, y in tables]
    assert np.mean([model.oof_score_ for model in models]) < 0.01
    assert sum(model.feature_importances_.any() for model in models) <= 1


def test_ids_with_few_rows_each_do_not_flatter_the_score(quick):
    random = np.random.default_rng(0)
    user = random.integers(0, 2000, 20_000)
    X, y = (
        pd.DataFrame({"id": pd.Categorical(user)}),
        random.normal(size=2000)[user] + random.normal(size=20_000),
    )
    model = TabularRegressor(random_state=0).fit(X[:8000], y[:8000], groups=range(8000))
    assert 0.05 < model.oof_score_ < model.score(X[8000:], y[8000:])


def test_each_column_gets_its_own_term_of_an_additive_target(model):
    X = table(300, 1)[0]
    contributions, baseline = model.explain(X)
    assert_allclose(contributions.sum(axis=1) + baseline, model.predict(X), atol=1e-4)
    terms = [
        0 * X["x"],
        3 * ((X["town"] == "Oslo") - 0.5),
        0 * X["x"],
        2 * X["x"],
        2 * ((X["day"].dt.day_of_week > 4) - 2 / 7),
    ]
    assert np.sqrt(np.mean((contributions - np.transpose(terms)) ** 2, axis=0)).max() < 0.3
    assert not contributions[:, 2].any()
    assert baseline == pytest.approx(1.5 + 4 / 7, abs=0.25)
    assert_allclose(model.explain(X.iloc[:1, ::-1].to_dict("records"))[0], contributions[:1], atol=1e-4)


def test_with_one_hidden_layer_they_are_the_integrated_gradients(quick):
    X = np.random.default_rng(0).normal(size=(200, 2))
    model = TabularRegressor(members=2, random_state=0).fit(X, X[:, 0] * X[:, 1])
    (network,), features = model.networks_, model._features(X[:5])
    path = (np.arange(64) + 0.5) / 64
    slopes = np.mean([network.jacobian(step * features[:], engine="array")[:, 0] for step in path], axis=0)
    expected = [part.sum(axis=1) for part in np.split(slopes * features[:], features.layout.ends[:1], axis=1)]
    assert_allclose(model.explain(X[:5])[0], model._model.unit * np.transpose(expected), atol=1e-3)


@pytest.mark.parametrize("loss", ["poisson", "squared_error"])
def test_contributions_add_up_through_an_exponential_and_the_floor_at_0(quick, loss):
    X, y = table(300, 0)
    model = TabularRegressor(loss=loss, members=2, random_state=0).fit(X, np.maximum(y - 2, 0))
    contributions, baseline = model.explain(X)
    assert_allclose(contributions.sum(axis=1) + baseline, model.predict(X), atol=1e-4)


@pytest.mark.parametrize("bins", [[], [2], [1, 3]])
def test_a_classifiers_contributions_add_up_to_its_logits(quick, bins):
    X, y = table(300, 0)
    model = TabularClassifier(members=2, random_state=0).fit(X, np.digitize(y, bins))
    contributions, baseline = model.explain(X)
    assert contributions.shape == (300, 5, len(bins) + 1)
    assert_allclose(softmax(contributions.sum(axis=1) + baseline, axis=1), model.predict_proba(X), atol=1e-5)


def test_the_summary_tells_the_columns_the_folds_and_the_scores(quick, tmp_path):
    X, y = table(300, 0)
    X = X.assign(day=X["day"].dt.tz_localize("Asia/Tokyo"), id=X.index.map("n{}".format), blank=None)
    model = TabularClassifier(members=3, random_state=0).fit(X, y > 2, groups=X.index // 3)
    lines, chances = model.summary().splitlines(), model.oof_prediction_[:, 1]
    readings = ["numbers", "categories, 2 levels", "unused: it is constant", "numbers"]
    readings += [
        "Asia/Tokyo: trend, weekday, day of the month, day of the year",
        "ids and free text",
        "no values",
    ]
    for line, name, reading in zip(lines[1:], X, readings, strict=False):
        assert re.fullmatch(rf"{name} +\d+%  .*{reading}", line)
    assert lines[-2] == "Folds: 3, at random, keeping together 100 groups"
    scores = np.mean((chances > 0.5) == (y > 2)), log_loss(y > 2, chances), roc_auc_score(y > 2, chances)
    assert lines[-1] == "Out of fold: accuracy {:.4g}, log loss {:.4g}, AUC {:.4g}".format(*scores)
    model.save(tmp_path / "model")
    assert TabularClassifier.load(tmp_path / "model").summary() == model.summary()


def test_the_example_draws_a_floor_that_counts_only_with_a_lift(quick, tmp_path, monkeypatch):
    pytest.importorskip("matplotlib")
    monkeypatch.chdir(tmp_path)
    found = runpy.run_path(ROOT / "examples/flats.py")
    is_top, has_lift = found["flats"]["floor"] == 8, found["flats"]["lift"]
    assert (
        found["contributions"][is_top & has_lift, 2].mean()
        > found["contributions"][is_top & ~has_lift, 2].mean() + 50
    )
    assert (tmp_path / "explain.png").exists()
