"""scikit-learn's own classes, checks and tests are the judges here."""

import inspect
import os
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn import neural_network
from sklearn.calibration import CalibratedClassifierCV
from sklearn.datasets import load_iris
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import anymlp.sklearn as ours
from tests.support import flat, run_python

NAMES = ["MLPClassifier", "MLPRegressor"]


@pytest.mark.parametrize("name", NAMES)
def test_the_constructor_has_the_same_arguments_and_defaults(name):
    mine, theirs = (inspect.signature(getattr(module, name)).parameters for module in (ours, neural_network))
    for each in theirs.values():
        assert (mine[each.name].default, mine[each.name].kind) == (each.default, each.kind)
    positional = [[p.name for p in both.values() if p.kind != p.KEYWORD_ONLY] for both in (mine, theirs)]
    assert positional[0] == positional[1]


@pytest.mark.parametrize("task", ["binary", "classes", "labels", "numbers", "outputs", "counts"])
@pytest.mark.parametrize(
    "solver",
    [
        {"solver": "adam", "beta_1": 0.8, "epsilon": 1e-5},
        {"solver": "sgd", "activation": "logistic"},
        {"solver": "sgd", "activation": "tanh", "nesterovs_momentum": False, "learning_rate": "invscaling"},
    ],
    ids=["adam", "nesterov", "invscaling"],
)
def test_ten_epochs_from_one_seed_give_the_same_model(fast_setup, linear, task, solver):
    X, y, k = linear
    targets = {"binary": k > 0, "classes": k, "labels": X > 0, "numbers": y, "outputs": X**2, "counts": k}[
        task
    ]
    name = NAMES[task in ("numbers", "outputs", "counts")]
    options = {"hidden_layer_sizes": (5, 4), "alpha": 0.3, "batch_size": 20, "learning_rate_init": 0.02}
    options |= solver | {"max_iter": 10, "shuffle": False, "random_state": 0}
    options |= {"loss": "poisson"} if task == "counts" else {}
    theirs = getattr(neural_network, name)(**options).fit(X, targets)
    place = {"backend": fast_setup.backend, "engine": fast_setup.engine}
    mine = getattr(ours, name)(standardize=False, **place, **options).fit(X, targets)
    assert_allclose(
        flat(mine.coefs_ + mine.intercepts_), flat(theirs.coefs_ + theirs.intercepts_), atol=1e-10
    )
    assert_allclose(mine.predict(X), theirs.predict(X), atol=1e-10)
    if name == "MLPClassifier":
        assert_allclose(mine.predict_log_proba(X), theirs.predict_log_proba(X), atol=1e-10)
    if task != "outputs":  # scikit-learn reports a third of the loss that it descends
        assert_allclose([*mine.loss_curve_, mine.best_loss_], [*theirs.loss_curve_, theirs.best_loss_])
    for attribute in ("n_iter_", "t_", "n_layers_", "n_outputs_", "out_activation_", "n_features_in_"):
        assert getattr(mine, attribute) == getattr(theirs, attribute)


@pytest.mark.parametrize("rate", ["constant", "adaptive"])
def test_it_stops_in_the_same_epoch(linear, rate):
    options = {"solver": "sgd", "learning_rate": rate, "tol": 1e-2, "n_iter_no_change": 3, "random_state": 0}
    theirs = neural_network.MLPRegressor(**options).fit(*linear[:2])
    mine = ours.MLPRegressor(standardize=False, **options).fit(*linear[:2])
    assert mine.n_iter_ == theirs.n_iter_ < 200
    assert_allclose(mine.loss_curve_, theirs.loss_curve_)


@pytest.mark.filterwarnings("default")
@pytest.mark.parametrize("name", NAMES)
def test_check_estimator(name):
    estimator = getattr(ours, name)(
        hidden_layer_sizes=20, learning_rate_init=0.03, max_iter=30, engine="array"
    )
    assert len(check_estimator(estimator, on_skip=None)) > 50


def test_scikit_learns_own_tests():
    report = run_python("""
        import pytest, sklearn.neural_network as theirs, anymlp.sklearn as ours
        theirs.MLPClassifier, theirs.MLPRegressor = ours.MLPClassifier, ours.MLPRegressor
        pytest.main(["-q", "--tb=no", "-c", __import__("os").devnull, "-p", "no:cacheprovider",
                     "--pyargs", "sklearn.neural_network.tests.test_mlp"])
    """)
    private = {"gradient", "learning_rate_warmstart", "adaptive_learning_rate", "n_iter_no_change"}
    on_purpose = {"warm_start", "early_stopping_stratified", "mlp_diverging_loss"}
    by_scaling = {"nonfinite_params", "lbfgs_classification_maxfun"}
    failed = set(re.findall(r"^FAILED .*::test_(\w+)", report, re.MULTILINE))
    assert failed <= private | on_purpose | by_scaling | {"n_iter_no_change_inf"}, report
    assert int(re.search(r"(\d+) passed", report)[1]) >= 48, report


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_in_a_search_and_a_calibration(library):
    frame = pytest.importorskip(library).DataFrame
    X, y = load_iris(return_X_y=True)
    X, y = frame(dict(zip("abcd", X.T, strict=True))), np.array(["x", "y", "z"])[y]
    model = ours.MLPClassifier(10, solver="lbfgs", random_state=0, engine="array")
    grid = {"mlpclassifier__alpha": [0.1, 1e4]}
    search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=2, n_jobs=2).fit(X, y)
    assert search.best_params_ == {"mlpclassifier__alpha": 0.1}
    assert CalibratedClassifierCV(model, cv=2).fit(X, y).score(X, y) > 0.9
    with pytest.raises(ValueError, match="feature names"):
        model.fit(X, y).predict(X[[*"dcba"]])


def test_device_arrays_stay_on_their_device_under_dispatch():
    code = """
        import array_api_strict as xp, numpy as np, sklearn
        from sklearn.model_selection import GridSearchCV
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import StandardScaler
        from anymlp.sklearn import MLPClassifier
        sklearn.set_config(array_api_dispatch=True)
        X = xp.asarray(np.random.default_rng(0).normal(size=(40, 2)), device=xp.Device("device1"))
        y = xp.astype(X[:, 0] > 0, xp.int64)
        model = make_pipeline(StandardScaler(), MLPClassifier(4, solver="lbfgs", max_iter=5, random_state=0))
        search = GridSearchCV(model, {"mlpclassifier__alpha": [0.1]}, cv=2, error_score="raise").fit(X, y)
        arrays = search.predict(X), search.predict_proba(X), search.best_estimator_[-1].coefs_[0]
        print(all(array.device == X.device for array in arrays), search.score(X, y) > 0.9)
    """
    assert run_python(code, env=os.environ | {"SCIPY_ARRAY_API": "1"}) == "True True"
