import copy
import pickle
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import log_loss

import anymlp
from anymlp import backends
from anymlp.sklearn import MLPClassifier, MLPRegressor
from anymlp.sklearn.stopping import stratified_holdout
from tests.support import flat

UNITS = {
    "y + 1000": lambda X, y: (X, y + 1000),
    "y * 1e-4": lambda X, y: (X, y * 1e-4),
    "X + 1000": lambda X, y: (X + 1000, y),
    "Unix times": lambda X, y: (X * [86400, 1, 1] + [1.7e9, 0, 0], y),
}


@pytest.mark.parametrize("units", UNITS)
def test_units_do_not_matter_and_the_coefficients_are_in_them(linear, units):
    X, y = UNITS[units](*linear[:2])
    model = MLPRegressor(random_state=0).fit(X, y)
    assert model.score(X, y) == pytest.approx(
        MLPRegressor(random_state=0).fit(*linear[:2]).score(*linear[:2])
    )
    assert model.score(X, y) > 0.98
    hidden = np.maximum(X @ model.coefs_[0] + model.intercepts_[0], 0)
    assert_allclose(hidden @ model.coefs_[1] + model.intercepts_[1], model.network_.predict(X), atol=1e-8)


def test_a_stream_of_unscaled_data_that_starts_with_one_row():
    X = np.random.default_rng(0).normal(size=(6000, 2))
    X, y = X * [1e4, 1e-3] + [1e6, 0], (X[:, 0] - X[:, 1]) * 500 + 1e5
    model = MLPRegressor(random_state=0).partial_fit(X[:1], y[:1])
    for rows in np.array_split(np.arange(1, 6000), 150):
        model.partial_fit(X[rows], y[rows])
    assert model.score(X, y) > 0.98
    assert (model.t_, len(model.loss_curve_)) == (6000, 151)


@pytest.mark.parametrize("seed", range(3))
def test_early_stopping_costs_iris_no_accuracy(seed):
    X, y = load_iris(return_X_y=True)
    model = MLPClassifier(early_stopping=True, random_state=seed).fit(X, y)
    assert model.score(X, y) > 0.93
    assert len(model.validation_loss_curve_) == len(model.validation_scores_) == model.n_iter_


def test_the_split_is_stratified_and_a_lone_member_trains():
    y = np.repeat(["a", "b", "c"], [50, 49, 1])
    assert y[stratified_holdout(0.1, y, None, np.random.default_rng(0))].tolist() == ["a"] * 5 + ["b"] * 5
    X = (y[:, None] == ["a", "b", "c"]).astype(float)
    assert_array_equal(MLPClassifier(early_stopping=True, random_state=0).fit(X, y).predict(X), y)


def test_a_given_validation_set_is_watched_and_the_best_weights_return(linear):
    X, k = linear[0], np.random.default_rng(0).permutation(linear[2])
    model = MLPClassifier(early_stopping=True, learning_rate_init=0.01, random_state=0)
    model.fit(X[:40], k[:40], X_val=X[40:], y_val=k[40:])
    assert model.t_ == 40 * model.n_iter_ < 40 * 200
    assert log_loss(k[40:], model.predict_proba(X[40:])) == pytest.approx(min(model.validation_loss_curve_))


def test_warm_starts(linear):
    X, y, k = linear
    model = MLPClassifier(warm_start=True, max_iter=30, random_state=0).fit(X, k)
    model.fit(X[k > 0], k[k > 0])
    for change in ({"solver": "sgd"}, {"solver": "lbfgs"}, {"solver": "adam", "early_stopping": True}):
        model.set_params(**change).fit(X, k)
    assert model.score(X, k) > 0.9
    with pytest.raises(ValueError, match=r"labels \[3\]"):
        model.fit(X, k + 1)
    with pytest.raises(ValueError, match="warm_start=False"):
        model.set_params(activation="tanh").fit(X, k)
    regressor = MLPRegressor(warm_start=True, learning_rate_init=0.01, random_state=0)
    assert regressor.fit(X, y).fit(X, -y).score(X, -y) > 0.98


@pytest.mark.parametrize("class_weight", ["balanced", {0: 1.5, 1: 0.75}])
def test_class_weights_are_sample_weights(linear, class_weight):
    X, y, more = linear[0], np.minimum(linear[2], 1), np.linspace(1, 2, 60)
    first = MLPClassifier(class_weight=class_weight, max_iter=5, random_state=0).fit(X, y, more)
    second = MLPClassifier(max_iter=5, random_state=0).fit(X, y, more * np.where(y, 0.75, 1.5))
    assert_allclose(flat(first.coefs_), flat(second.coefs_))


def test_one_class_and_a_generator(linear):
    model = MLPClassifier(random_state=np.random.default_rng(0)).fit(linear[0], ["only"] * 60)
    assert_array_equal(model.predict_proba(linear[0]), np.ones((60, 1)))
    assert set(model.predict(linear[0] * 1e6)) == {"only"}


def test_log_probabilities_stay_finite(linear):
    X, _, k = linear
    for y in (k, k > 0, X > 0):
        model = MLPClassifier(max_iter=5, random_state=0).fit(X, y)
        assert model.predict_proba(X * 1e6).min() == 0
        assert np.isfinite(model.predict_log_proba(X * 1e6)).all()


def test_bad_input_is_named_and_changes_nothing(linear):
    X, y, k = linear
    model = MLPRegressor(loss="poisson", max_iter=3, random_state=0).fit(X, k)
    before, wide = model.predict(X), np.c_[X, X]
    mistakes = [
        (wide, y, "0 or more"),
        (np.where(wide > 2, np.nan, wide), k, "NaN in row"),
        (np.ma.masked_greater(wide, 2), k, "masked"),
        (pd.DataFrame({"when": pd.to_datetime(k)}), k, "'when'"),
    ]
    for inputs, targets, message in mistakes:
        with pytest.raises((ValueError, TypeError), match=message):
            model.fit(inputs, targets)
        assert_array_equal(model.predict(X), before)
        assert len(model.loss_curve_) == model.n_iter_ == 3


def test_changed_coefficients_take_effect(linear):
    X, y, _ = linear
    model = MLPRegressor(hidden_layer_sizes=4, max_iter=5, random_state=0).fit(X + 50, y)
    model.coefs_[0][2] = 0
    assert_allclose(model.predict(X), model.predict(X * [1, 1, 9]))
    model.intercepts_ = [np.zeros(4), np.array([7.0])]
    model.coefs_[1] *= 0
    assert_allclose(pickle.loads(pickle.dumps(model)).predict(X), 7)
    assert abs(model.partial_fit(X + 50, y).predict(X + 50) - 7).max() < 0.5


def test_devices_and_pickles(backend, linear, monkeypatch):
    X, y = backend.array(linear[0], "float32"), backend.array(linear[2], "int32")
    model = MLPClassifier(4, max_iter=2, early_stopping=True, random_state=0).fit(X, y)
    results = [model.predict(X), model.predict_proba(X), model.decision_function(X), model.coefs_[0]]
    assert all(map(backend.place.holds, results))
    assert model.network_.dtype == "float32"
    pickled, expected = pickle.dumps(model), model.predict_proba(linear[0])
    monkeypatch.setattr(backends, "find_again", lambda address, dtype: backends.host())
    loaded = pickle.loads(pickled)
    assert isinstance(loaded.coefs_[0], np.ndarray)
    assert_allclose(loaded.predict_proba(linear[0]), expected, rtol=1e-5)


def test_a_copy_trains_on_exactly(linear):
    model = MLPRegressor(
        hidden_layer_sizes=4,
        solver="sgd",
        learning_rate="invscaling",
        batch_size=7,
        dropout=0.1,
        random_state=0,
    )
    twin = copy.deepcopy(model.partial_fit(*linear[:2]))
    assert_array_equal(*(flat(each.partial_fit(*linear[:2]).coefs_) for each in (model, twin)))


def test_sparse_input_is_never_dense_whole():
    X = scipy.sparse.random(20000, 5000, 1e-3, "csc", rng=0)
    tracemalloc.start()
    MLPRegressor(hidden_layer_sizes=2, max_iter=1, engine="array").fit(X, np.arange(20000)).predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * 20000 * 5000 * 8


def test_the_cores_losses_activations_and_solvers(linear):
    X, y, k = linear
    noisy = y + np.random.default_rng(0).normal(size=60)
    upper = MLPRegressor(anymlp.quantile(0.9), 8, "gelu", learning_rate_init=0.005, random_state=0).fit(
        X, noisy
    )
    assert 0.8 < np.mean(noisy < upper.predict(X)) < 0.98
    x = np.linspace(-1, 1, 100)[:, None]
    precise = MLPRegressor(hidden_layer_sizes=10, activation="tanh", solver="lm", alpha=0, random_state=0)
    assert precise.fit(x, np.sin(2 * np.pi * x[:, 0])).score(x, np.sin(2 * np.pi * x[:, 0])) > 1 - 1e-8
    assert (
        MLPClassifier(5, solver="lm", alpha="evidence", max_iter=20, random_state=0).fit(X, k).score(X, k)
        > 0.9
    )


def test_running_out_of_iterations_warns(linear):
    with pytest.warns(ConvergenceWarning, match=r"Maximum iterations \(2\)"):
        MLPRegressor(max_iter=2).fit(*linear[:2])


def test_labels_keep_their_type_and_a_gap_is_named(linear):
    X, is_high = linear[0], linear[2] > 0
    for y in (
        pd.Series(is_high + 2**60, dtype="Int64"),
        pd.Series(is_high, dtype="boolean"),
        is_high.astype(object),
    ):
        model = MLPClassifier(max_iter=1, engine="array").fit(X, y)
        assert [*map(repr, model.classes_.tolist())] == sorted(set(map(repr, y.tolist())))
    with pytest.raises(ValueError, match="y has None in row 59"):
        MLPClassifier().fit(X, ["a"] * 59 + [None])


def small_regressor(linear):
    return MLPRegressor(hidden_layer_sizes=4, max_iter=2, engine="array", random_state=0).fit(*linear[:2])


CHANGES = {
    "network_.fit": lambda model, X, y: model.network_.fit(X, y, epochs=1, engine="array"),
    "set_weights": lambda model, X, y: model.network_.set_weights(
        [2 * w for w in model.network_.weights], [1 + c for c in model.network_.biases]
    ),
    "fit": lambda model, X, y: model.fit(X, -y),
    "warm start": lambda model, X, y: model.set_params(warm_start=True).fit(X, y),
    "partial_fit": lambda model, X, y: model.partial_fit(X, y),
}


@pytest.mark.parametrize("change", CHANGES)
def test_coefficients_follow_the_network_and_old_ones_are_read_only(linear, change):
    X, y, _ = linear
    model = small_regressor(linear)
    old, before = (model.coefs_, model.intercepts_), model.predict(X)
    CHANGES[change](model, X, y)
    (first, last), (bias, offset) = model.coefs_, model.intercepts_
    assert_allclose(np.maximum(X @ first + bias, 0) @ last + offset, model.network_.predict(X), atol=1e-12)
    assert abs(model.predict(X) - before).max() > 1e-4
    for arrays in old:
        with pytest.raises(ValueError, match="read-only"):
            arrays[0][:] = 0
        with pytest.raises(ValueError, match="read-only"):
            arrays[0] = np.zeros_like(arrays[0])
    model.coefs_, model.intercepts_ = old  # as a program does that keeps its best epoch
    assert_allclose(model.predict(X), before)
    assert type(pickle.loads(pickle.dumps(old[0]))) is list


def test_a_refused_fit_leaves_the_coefficients_editable_and_a_users_arrays_stay_so(linear):
    X, y, _ = linear
    model, own = small_regressor(linear), np.zeros(4)
    coefs = model.coefs_
    coefs[0][0] = 0
    with pytest.raises(ValueError, match="NaN"):
        model.partial_fit(X * np.nan, y)
    coefs[1][:] = 0
    model.intercepts_[0] = own
    assert_allclose(model.predict(X), model.intercepts_[1][0])
    model.partial_fit(X, y)
    assert own.flags.writeable


def test_an_edit_that_would_undo_a_fit_of_the_network_is_refused(linear):
    X, y, _ = linear
    model = small_regressor(linear)
    network, coefs = model.network_, model.coefs_
    network.fit(X, y, epochs=1, engine="array")
    expected = network.predict(X)[:, 0]
    coefs[0][0] = 0
    with pytest.raises(ValueError, match="both coefs_ and network_ were changed"):
        model.predict(X)
    assert_allclose(model.predict(X), expected)


def test_ctrl_c_keeps_the_weights_and_carries_the_estimator(linear, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("builtins.print", interrupt)
    model = MLPRegressor(hidden_layer_sizes=4, verbose=True, engine="array", random_state=0)
    with pytest.raises(KeyboardInterrupt) as raised:
        model.fit(*linear[:2])
    assert raised.value.result is model
    expected = clone(model).set_params(verbose=False, max_iter=1).fit(*linear[:2])
    assert_array_equal(model.predict(linear[0]), expected.predict(linear[0]))


def test_layers_that_cannot_fit_in_memory_are_refused(linear):
    with pytest.raises(ValueError, match="do not fit in memory"):
        MLPRegressor(hidden_layer_sizes=(10**7, 10**7)).fit(*linear[:2])
