import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import check_estimator

import anymlp
from anymlp import backends
from anymlp.data import dataset, streaming
from anymlp.sklearn import TabularClassifier, TabularRegressor
from anymlp.tables import recipe, task
from anymlp.tables.target_encoding import backfit


def table(rows, seed):
    """Raw columns, the mean of a target, and the deviation of its noise."""
    random = np.random.default_rng(seed)
    size, shop = random.lognormal(size=rows), random.integers(0, 40, rows)
    when = pd.to_datetime(1.7e9 + random.uniform(0, 3e7, rows).round(), unit="s")
    gap, is_new = random.random(rows) < 0.2, random.random(rows) < 0.5
    columns = {"size": np.where(gap, np.nan, size), "shop": [f"shop {n}" for n in shop], "when": when}
    X = pd.DataFrame(columns | {"is new": is_new, "id": [f"{seed}-{n}" for n in range(rows)], "same": 1})
    mean = np.where(gap, 2, np.log(size)) + 2 * (when.day_of_week > 4) + np.sin(shop * 7.0)
    return X, mean, np.where(is_new, 1.5, 0.5)


@pytest.fixture(scope="module")
def regressor():
    X, mean, noise = table(1500, 0)
    y = 1e6 + mean + noise * np.random.default_rng(2).normal(size=1500)
    return TabularRegressor(members=4, random_state=0).fit(X, y)


@pytest.fixture(scope="module")
def classifier():
    X, mean, _ = table(1500, 0)
    y = np.where(np.random.default_rng(2).logistic(size=1500) < mean - 1, "yes", "no")
    return TabularClassifier(members=4, class_weight={"no": 1}, random_state=0).fit(X, y)


def test_score_takes_the_targets_that_fit_takes(backend, regressor, classifier, monkeypatch):
    X, mean, _ = table(50, 1)
    monkeypatch.setattr(classifier, "classes_", np.array([0, 1]))
    for model, y in ((regressor, 1e6 + mean), (classifier, (mean > 1) * 1.0)):
        expected = model.score(X, y, sample_weight=abs(mean))
        assert model.score(X, backend.array(y), sample_weight=backend.array(abs(mean))) == expected > 0.5


def test_the_mean_and_the_noise_are_found(regressor):
    X, mean, noise = table(3000, 1)
    predicted, deviation = regressor.predict(X, return_std=True)
    assert np.sqrt(np.mean((predicted - 1e6 - mean) ** 2)) < 0.45 < mean.std() / 3
    assert_allclose([deviation[noise == level].mean() for level in (0.5, 1.5)], [0.65, 1.5], atol=0.15)
    y = 1e6 + mean + noise * np.random.default_rng(3).normal(size=3000)
    for coverage in (0.5, 0.9):
        low, high = regressor.predict_interval(X, coverage)
        assert np.mean((low <= y) & (y <= high)) == pytest.approx(coverage, abs=0.04)


def test_probabilities_are_calibrated(classifier):
    X, mean, _ = table(3000, 1)
    found, true = classifier.predict_proba(X)[:, 1], 1 / (1 + np.exp(1 - mean))
    for rows in np.array_split(np.argsort(found), 5):
        assert found[rows].mean() == pytest.approx(true[rows].mean(), abs=0.06)
    assert abs(found - true).mean() < 0.1


def polars_frame(columns):
    return pytest.importorskip("polars").DataFrame(columns)


def test_columns_are_matched_by_name_in_any_frame(regressor):
    X = table(20, 1)[0]
    expected = regressor.predict(X)
    assert_array_equal(regressor.predict(X.iloc[:, ::-1].assign(extra=[[]] * 20)), expected)
    assert_array_equal(regressor.predict(polars_frame(X.astype({"shop": object}).to_dict("list"))), expected)
    assert_array_equal(regressor.predict(X.astype({"shop": "category"}).to_numpy()), expected)
    assert_allclose(regressor.predict(X[3:4]), expected[3:4], rtol=1e-10)


def test_what_was_never_seen_gives_a_sane_answer(regressor):
    X = table(20, 1)[0]
    for odd in (X.assign(shop="new"), X.assign(size=1e300), X.assign(shop=np.nan, size=None, when=None)):
        assert abs(regressor.predict(odd) - 1e6).max() < 10


def test_columns_says_how_each_was_read(regressor):
    kinds = {"size": "numbers", "shop": "categories", "when": "times", "is new": "numbers"}
    assert regressor.columns_ == kinds | {"id": "unused", "same": "unused"}


def test_text_records_and_loose_spellings_predict_as_the_clean_table(regressor):
    X = table(30, 1)[0]
    expected, sizes = regressor.predict(X), X["size"].map(" {!r} ".format)
    assert_array_equal(regressor.predict(X.assign(size=sizes, when=X["when"].astype(str))), expected)
    assert_array_equal(regressor.predict(X.assign(shop=X["shop"].str.upper() + " ")), expected)
    records = [{key: value for key, value in row.items() if pd.notna(value)} for row in X.to_dict("records")]
    assert_array_equal(regressor.predict(records), expected)


def test_a_column_that_is_blank_in_many_rows_is_named_in_a_warning(regressor):
    X = table(50, 1)[0]
    for name, value in [("size", np.nan), ("when", None), ("shop", None), ("shop", "Laden 7")]:
        with pytest.warns(UserWarning, match=f"^column '{name}': 50 of 50 rows") as caught:
            regressor.predict_interval(X.assign(**{name: value}))
        assert [warning.filename for warning in caught] == [__file__]
    regressor.predict(X.assign(id=None, size=X["size"].where(X.index < 35)))  # a warning would be an error


def test_what_shap_does_to_a_model(quick):
    """KernelExplainer copies the model, clears `feature_names_in_` and passes the frame's values."""
    random = np.random.default_rng(0)
    X = pd.DataFrame({"x": random.normal(size=90), "code": pd.Categorical(random.integers(1, 4, 90))})
    model = TabularClassifier(members=2, random_state=0).fit(X, X["code"] == 2)
    twin = copy.deepcopy(model)
    twin.feature_names_in_ = None
    assert_array_equal(twin.predict_proba(X.to_numpy(float)), model.predict_proba(X))
    assert model.feature_names_in_.tolist() == ["x", "code"]
    assert not hasattr(model.fit(X.to_numpy(float), X["code"] == 2), "feature_names_in_")


def test_levels_that_differ_in_the_fit_stay_apart(quick):
    records = [{"town": town} for town in ["Bern", "bern", "Oslo", "Zürich"] * 50]
    with pytest.warns(UserWarning, match="^column 'town' has levels that differ only in case"):
        model = TabularRegressor(members=2, random_state=0).fit(records, [0, 10, 20, 50] * 50)
    towns = ["Bern", "bern", " bern", "oslo ", "ZU\u0308RICH", "BERN", "never seen"]
    found = model.predict([{"town": town} for town in towns])
    assert_allclose(found[:5], [0, 10, 10, 20, 50], atol=2)
    assert found[5] == pytest.approx(found[6])


def test_mistakes_name_the_column_and_change_nothing(regressor):
    X = table(20, 1)[0]
    expected = regressor.predict(X)
    with pytest.raises(ValueError, match=r"lacks the columns \['when'\]"):
        regressor.predict(X.drop(columns="when"))
    with pytest.raises(ValueError, match="'size' held numbers in fit, but now holds times"):
        regressor.predict(X.assign(size=X["when"]))
    with pytest.raises(ValueError, match=r"'size' should hold numbers, but '1,5' cannot.*decimal"):
        regressor.predict(X.assign(size="1,5"))
    with pytest.raises(TypeError, match="'shop' holds"):
        regressor.fit(X.assign(shop=[[1]] * 20), expected)
    with pytest.raises(ValueError, match="NaN"):
        regressor.fit(X, expected * np.nan)
    assert_array_equal(regressor.predict(X), expected)


def test_files_and_pickles_hold_everything(regressor, classifier, tmp_path):
    X, path = table(50, 1)[0], tmp_path / "model"
    for model, methods in ((regressor, ["predict_interval"]), (classifier, ["predict", "predict_proba"])):
        model.save(path)
        for loaded in (type(model).load(path), pickle.loads(pickle.dumps(model))):
            assert loaded.get_params() == model.get_params()
            for method in methods:
                assert_array_equal(getattr(loaded, method)(X), getattr(model, method)(X))
    with pytest.raises(ValueError, match="holds a TabularClassifier"):
        TabularRegressor.load(path)
    assert_array_equal(anymlp.load(path).predict(X), classifier.predict(X))


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("kind", [TabularClassifier, TabularRegressor])
def test_check_estimator(quick, kind):
    assert len(check_estimator(kind(members=2), on_skip=None)) > 45


def test_losses_class_weights_and_degenerate_targets(quick):
    random = np.random.default_rng(0)
    X = random.uniform(0, 2, (600, 1))
    counts, rare = random.poisson(100 * np.exp(X[:, 0])), random.random(600) < 0.1
    model = TabularRegressor(loss="poisson", members=3, random_state=0).fit(X, counts)
    assert_allclose(model.predict([[0.5], [1.5]]), 100 * np.exp([0.5, 1.5]), rtol=0.08)
    model = TabularRegressor(loss=anymlp.quantile(0.9), members=3, random_state=0).fit(X, counts)
    assert np.mean(counts < model.predict(X)) == pytest.approx(0.9, abs=0.05)
    model = TabularClassifier(class_weight="balanced", members=3, random_state=0).fit(X, rare)
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.08)
    assert_array_equal(TabularRegressor().fit(X[:30], [4] * 30).predict_interval(X[:2]), np.full((2, 2), 4))
    assert_array_equal(TabularClassifier().fit(X[:30], ["a"] * 30).predict_proba(X[:2]), [[1], [1]])


def test_other_backends(quick, backend, linear):
    X, _, k = linear
    if not isinstance(backend.backend, str) or backend.backend == "jax":
        pytest.skip("a backend is named by text here, and JAX is slow at this")
    model = TabularClassifier(members=2, backend=backend.backend, random_state=0).fit(X, k)
    assert model.networks_[0].backend == backend.backend
    expected = TabularClassifier(members=2, random_state=0).fit(X, k)
    assert_allclose(model.predict_proba(X), expected.predict_proba(X), atol=1e-3)
    assert_allclose(model.feature_importances_, expected.feature_importances_, atol=1e-3)


def test_thirty_rows(linear):
    X, y, _ = linear
    model = TabularRegressor(random_state=0).fit(X[:30], y[:30])
    low, high = model.predict_interval(X[30:])
    assert model.score(X[30:], y[30:]) > 0.75
    assert np.mean((low < y[30:]) & (y[30:] < high)) > 0.7


def test_a_spent_time_limit_ends_the_training(linear, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("anymlp.budget.clock", lambda: next(ticks))
    assert len(TabularClassifier(time_limit=20, random_state=0).fit(linear[0], linear[2]).networks_) == 1
    assert next(ticks) < 40


def test_levels_codes_and_numbered_columns(quick):
    X = pd.DataFrame({0: pd.Series([12] * 8 + ["A1", "B2"], dtype=object).tolist() * 30, 1: 0.0})
    model = TabularRegressor(members=3, random_state=0).fit(X, ([0] * 8 + [100, 50]) * 30)
    assert_allclose(model.predict(X[[1, 0]][:1]), 0, atol=2)
    assert_allclose(model.predict(X[:1].replace(12, "new")), 15, atol=10)


def test_a_wild_target_does_not_spoil_a_robust_loss(quick):
    X = np.random.default_rng(0).normal(size=(300, 1))
    model = TabularRegressor(loss="huber", members=3, random_state=0).fit(X, np.r_[1e5, X[1:, 0]])
    predicted, deviation = model.predict(X[1:], return_std=True)
    assert np.median(abs(predicted - X[1:, 0])) < 0.1
    assert np.median(deviation) < 1


def test_a_short_limit_on_a_wide_table_keeps_the_work_small(monkeypatch):
    X, trained, fit = np.random.default_rng(0).normal(size=(100, 10_000)), [], anymlp.MLP.fit
    now = [0.0]

    def counted(network, *given, **options):
        """Each fit takes a second."""
        trained.append(sum(weights.size for weights in network.weights))
        history = fit(network, *given, **options | {"epochs": 1, "engine": "array"})
        now[0] += 1
        return history

    monkeypatch.setattr("anymlp.budget.clock", lambda: now[0])
    monkeypatch.setattr(anymlp.MLP, "fit", counted)
    model = TabularRegressor(time_limit=1, random_state=0).fit(X, X[:, 0])
    assert len(trained) == 1
    assert trained[0] < 2e6  # of 8 million without a limit
    assert np.all(np.less(*model.predict_interval(X[:3])))


@pytest.mark.parametrize(("kind", "finished"), [(TabularRegressor, 1), (TabularClassifier, 2)])
def test_ctrl_c_carries_a_model_of_the_networks_that_had_finished(kind, finished, linear, monkeypatch):
    X, y, calls, fit = linear[0], linear[2], [], anymlp.MLP.fit

    def interrupted(*given, **options):
        calls.append(given[0])
        if len(calls) > finished:
            raise KeyboardInterrupt
        return fit(*given, engine="array", **options)

    monkeypatch.setattr(anymlp.MLP, "fit", interrupted)
    model = kind(members=3, random_state=0)
    with pytest.raises(KeyboardInterrupt) as raised:
        model.fit(X, y)
    assert vars(model) == model.get_params()
    model = raised.value.result
    assert len(calls) == finished + 1
    assert pickle.loads(pickle.dumps(model)).score(X, y) > 0.6
    if kind is TabularRegressor:
        low, high = model.predict_interval(X)
        assert np.mean((low <= y) & (y <= high)) > 0.85
        assert np.mean(high - low) < 3


def test_ctrl_c_leaves_the_earlier_model(regressor, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    X = table(20, 1)[0]
    expected = regressor.predict(X)
    monkeypatch.setattr(anymlp.MLP, "fit", interrupt)
    with pytest.raises(KeyboardInterrupt) as raised:
        regressor.fit(X, np.arange(20))
    assert raised.value.result is None
    assert_array_equal(regressor.predict(X), expected)


@pytest.mark.parametrize("loss", ["gamma", anymlp.tweedie(1.4)])
def test_amounts_and_claims_get_their_mean(quick, loss, tmp_path):
    random = np.random.default_rng(0)
    X = random.integers(0, 3, (3000, 1))
    events = 2 if loss == "gamma" else random.poisson(0.5, 3000)
    y = random.gamma(events, 1000 * 3.0 ** X[:, 0])
    TabularRegressor(loss=loss, members=3, random_state=0).fit(X, y).save(tmp_path / "model")
    model = TabularRegressor.load(tmp_path / "model")
    assert_allclose(model.predict([[0], [1], [2]]), [y[X[:, 0] == k].mean() for k in range(3)], rtol=0.08)
    assert model.loss == loss
    with pytest.raises(ValueError, match="y has -1 in row 2: the targets of the loss"):
        model.fit(X[:9], [1, 1, -1] * 3)


def test_more_effort_gives_a_smaller_error():
    X = np.random.default_rng(0).uniform(-2, 2, (1500, 3))
    y = np.sin(2 * X[:, 0] * X[:, 1]) + X[:, 2]
    models = [TabularRegressor(effort=effort, members=2, random_state=0) for effort in (0.1, 2)]
    rough, fine = (1 - model.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) for model in models)
    assert fine < rough / 2
    with pytest.raises(ValueError, match="effort must be"):
        TabularRegressor(effort=0).fit(X, y)


@pytest.mark.parametrize("holder", ["pandas", "polars", "records", "array"])
def test_few_rows_predict_as_they_do_among_many(regressor, holder):
    X = table(100, 1)[0]
    X.loc[1, "shop"], X.loc[2, "shop"], X.loc[3, "when"], X.loc[4, "size"] = None, " SHOP 3", pd.NaT, np.inf
    expected = np.array(regressor.predict_interval(X)) - 1e6
    held = {
        "pandas": X,
        "polars": polars_frame(X.astype(object).where(X.notna(), None).to_dict("list")),
        "records": X.to_dict("records"),
        "array": X.to_numpy(),
    }[holder]
    for rows in [*(slice(row, row + 1) for row in range(6)), slice(9)]:
        assert_allclose(np.array(regressor.predict_interval(held[rows])) - 1e6, expected[:, rows], atol=1e-8)


def test_a_change_to_a_network_shows_in_the_next_prediction(regressor):
    X, model = table(5, 1)[0], copy.deepcopy(regressor)
    before = model.predict(X)
    for network in model.networks_:
        network.set_weights(network.weights, [*network.biases[:-1], network.biases[-1] + 1])
    assert (model.predict(X) > before + 1).all()


def test_ids_with_many_levels_are_corrected_for_each_other():
    """Harsh critics see the good films, so a film's mean rating says little about it."""
    random = np.random.default_rng(0)
    film = random.integers(0, 300, 9000)
    critic = np.where(random.random(9000) < 0.6, (film + random.integers(0, 20, 9000)) % 300, film[::-1])
    y = (film - critic) / 100 + 0.1 * random.normal(size=9000)
    effects = backfit([film, critic], [5, 5], y[:, None] - y.mean(), np.ones(9000))[0]
    alone = backfit([film], [5], y[:, None] - y.mean(), np.ones(9000))[0]
    true = (np.arange(300) - 149.5) / 100
    assert np.std(effects[:300, 0] - true) < 0.6 * np.std(alone[:300, 0] - true)


@pytest.mark.parametrize("has_room", [True, False])
def test_packed_and_lazy_inputs_train_as_whole_ones_do(quick, monkeypatch, has_room):
    X, mean, _ = table(600, 0)
    expected, kinds = TabularRegressor(members=2, random_state=0).fit(X, mean), set()
    monkeypatch.setattr(task, "_MAX_HOST_ELEMENTS", 0)
    monkeypatch.setattr(task, "_MIN_SAVING", 1 if has_room else 100)
    monkeypatch.setattr(task, "fits_in_memory", lambda *_: has_room)
    monkeypatch.setattr(dataset, "_MAX_ELEMENTS_TO_LOAD", 0)
    monkeypatch.setitem(streaming._WINDOW_ELEMENTS, "random", 30_000)
    fit = anymlp.MLP.fit
    monkeypatch.setattr(anymlp.MLP, "fit", lambda net, X, *y, **o: kinds.add(type(X)) or fit(net, X, *y, **o))
    model = TabularRegressor(members=2, random_state=0).fit(X, mean)
    assert (task.PackedFeatures if has_room else task.Features) in kinds
    assert_allclose(model.oof_prediction_, expected.oof_prediction_, atol=1e-3)


def test_the_features_go_to_the_gpu_once_and_never_come_back(cupy, monkeypatch):
    random = np.random.default_rng(0)
    X, moved, put, to_host = random.normal(size=(400, 2)), [], backends.Backend.put, backends.to_host

    def note(direction, array):
        if getattr(array, "ndim", 0) == 2 and array.shape[0] > 150 and array.shape[1] > 40:
            moved.append((direction, array.shape[0]))

    def noted_put(self, array, dtype=None):
        if self.is_cupy and isinstance(array, np.ndarray):
            note("up", array)
        return put(self, array, dtype)

    def noted_to_host(array):
        if isinstance(array, cupy.ndarray):
            note("down", array)
        return to_host(array)

    configs = [each._replace(epochs=3) for each in recipe.network_configs(400, 1)[1:3]]
    monkeypatch.setattr(recipe, "network_configs", lambda rows, effort: configs)
    monkeypatch.setattr(recipe, "noise_config", lambda rows: configs[0])
    monkeypatch.setattr(backends.Backend, "put", noted_put)
    monkeypatch.setattr(backends, "to_host", noted_to_host)
    model = TabularRegressor(members=2, backend="cupy", random_state=0).fit(X, X[:, 0])
    assert moved == [("up", 400)]
    expected = TabularRegressor(members=2, random_state=0).fit(X, X[:, 0])
    assert_allclose(model.oof_prediction_, expected.oof_prediction_, atol=0.02)
    assert_allclose(model.predict_interval(X), expected.predict_interval(X), atol=0.05)


def test_tables_that_leave_no_gradient_do_not_diverge(linear):
    X = linear[0]
    assert TabularClassifier(random_state=0).fit(X > 0, X[:, 0] > 0).oof_score_ == 1
    assert TabularClassifier(random_state=0).fit(X > 0, np.zeros(60, int)).oof_score_ == 1
    assert_array_equal(TabularRegressor(loss="tweedie", members=2).fit(X, np.zeros(60)).predict(X), 0)


def test_a_time_limit_lowers_a_high_effort(linear, monkeypatch):
    now, widths, fit = [0.0], [], anymlp.MLP.fit

    def timed(network, *given, **options):
        widths.append(network.sizes[1])
        now[0] += 1
        return fit(network, *given, **options | {"epochs": 1, "engine": "array"})

    monkeypatch.setattr("anymlp.budget.clock", lambda: now[0])
    monkeypatch.setattr(anymlp.MLP, "fit", timed)
    TabularClassifier(effort=100, time_limit=20, members=2).fit(linear[0], linear[2])
    assert widths[:3] == [32, 32, 48]


def test_codes_may_come_as_integers_even_if_that_loses_a_zero(quick):
    codes = np.arange(200) % 4
    model = TabularRegressor(members=2, random_state=0).fit(
        pd.DataFrame({"zip": pd.Categorical(codes)}), codes
    )
    expected = model.predict(pd.DataFrame({"zip": pd.Categorical([3, 1, None])}))
    assert_array_equal(model.predict(pd.DataFrame({"zip": [3, 1, None]})), expected)
    assert_array_equal(model.predict(polars_frame({"zip": [3, 1, None]})), expected)
    with pytest.raises(ValueError, match="held categories in fit, but now holds numbers"):
        model.predict(pd.DataFrame({"zip": [1.5]}))
    model.fit(pd.DataFrame({"zip": [f"0{code}" for code in codes]}), codes)
    expected = model.predict([{"zip": "03"}])
    assert expected == pytest.approx(3, abs=0.3)
    for held in ([{"zip": 3}], [{"zip": 3.0}], pd.DataFrame({"zip": [3]}), np.array([[3]])):
        assert model.predict(held) == expected
    model.fit(pd.DataFrame({"zip": [f"z{code}" for code in codes]}), codes)
    with pytest.raises(ValueError, match="held categories in fit, but now holds numbers"):
        model.predict(pd.DataFrame({"zip": [3]}))


def test_a_blank_among_booleans_is_a_missing_value(regressor):
    first, second = table(2, 1)[0].to_dict("records")
    expected = regressor.predict([first | {"is new": None}, second])
    assert_array_equal(regressor.predict([first | {"is new": " NA"}, second]), expected)
    with pytest.raises(TypeError, match="in a list"):
        regressor.predict(first)
