"""skl2onnx converts anymlp's estimators as it does scikit-learn's."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.ensemble import VotingClassifier
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import anymlp
from anymlp.sklearn import MLPClassifier, MLPRegressor
from tests.support import import_skl2onnx, run_python

skl2onnx = import_skl2onnx()
onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")

QUICK = {"hidden_layer_sizes": (8,), "max_iter": 5, "learning_rate_init": 0.05, "random_state": 0}
OURS = QUICK | {"engine": "array"}
PLAIN = {"zipmap": False}


def run(model, X):
    onnx.checker.check_model(model, full_check=True)
    feed = X if isinstance(X, dict) else {"X": X}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def check_classifier(classifier, X, atol=1e-5, **options):
    labels, probabilities = run(skl2onnx.to_onnx(classifier, X[:1], options=PLAIN, **options), X)
    assert_array_equal(labels, classifier.predict(X))
    assert_allclose(probabilities, classifier.predict_proba(X), atol=atol)


CLASSES = [[3, 7, 9], ["a", "é", "cc"], [False, True, True], [1.0, 2.0, 2.0], ["no", "yes", "no"]]


@pytest.mark.parametrize("classes", CLASSES, ids=str)
@pytest.mark.parametrize(
    "options", [None, PLAIN, {"zipmap": "columns"}, PLAIN | {"output_class_labels": True}], ids=str
)
def test_a_classifier_has_the_outputs_of_scikit_learns(linear, classes, options):
    """With the same weights, the two models cannot be told apart."""
    X, y = linear[0].astype(np.float32), np.array(classes)[linear[2]]
    if y.dtype.kind in "bf" and options and "output_class_labels" in options:
        y = y.astype(int)  # skl2onnx cannot list such classes, for any estimator
    ours = make_pipeline(StandardScaler(), MLPClassifier(**OURS)).fit(X, y)
    theirs = make_pipeline(StandardScaler(), neural_network.MLPClassifier(**QUICK)).fit(X, y)
    theirs[-1].coefs_, theirs[-1].intercepts_ = ours[-1].coefs_, ours[-1].intercepts_
    found, expected = (skl2onnx.to_onnx(each, X[:1], options=options) for each in (ours, theirs))
    assert list(found.graph.output) == list(expected.graph.output)
    for pair in zip(run(found, X), run(expected, X), strict=True):
        pd.testing.assert_frame_equal(*map(pd.DataFrame, pair), atol=1e-5)


@pytest.mark.parametrize("trained", ["float32", "float64"])
@pytest.mark.parametrize("given", ["float32", "float64"])
def test_the_inputs_type_decides_the_arithmetic(linear, trained, given):
    X, y = linear[0] * 3 + 5, linear[1]
    regressor = MLPRegressor(**OURS, activation="gelu").fit(X.astype(trained), y)
    model = skl2onnx.to_onnx(regressor, X.astype(given))
    (found,) = run(model, X.astype(given))
    assert_allclose(
        found, regressor.predict(X)[:, None], atol=1e-12 if trained == given == "float64" else 1e-5
    )
    types = {onnx.helper.tensor_dtype_to_np_dtype(each.data_type).name for each in model.graph.initializer}
    assert types == {found.dtype.name} == {given}
    check_classifier(MLPClassifier(**OURS).fit(X.astype(trained), y > 0), X.astype(given))


def test_whole_numbers_with_a_large_offset(linear):
    X = (10 * linear[0]).astype(np.int64) + 1_700_000_000
    check_classifier(MLPClassifier(**OURS).fit(X, linear[2]), X)


@pytest.mark.parametrize("opset", [11, 12, 13, 18])
def test_target_opsets(linear, opset):
    for y in (linear[2], linear[2] > 0):
        check_classifier(MLPClassifier(**OURS).fit(linear[0], y), linear[0], 1e-12, target_opset=opset)


@pytest.mark.parametrize("columns", [2, 3])
def test_several_labels(linear, columns):
    X = linear[0].astype(np.float32)
    classifier = MLPClassifier(**OURS).fit(X, X[:, :columns] > 0)
    check_classifier(classifier, X)
    labels, rows = run(skl2onnx.to_onnx(classifier, X), X)
    assert_array_equal(labels, classifier.predict(X))
    assert_allclose(pd.DataFrame(rows), classifier.predict_proba(X), atol=1e-5)


def test_one_class(linear):
    check_classifier(MLPClassifier(**OURS).fit(linear[0], ["only"] * 60), linear[0])


def test_nocl_gives_the_numbers_of_the_classes(linear):
    classifier = MLPClassifier(**OURS).fit(linear[0], np.array(["a", "b", "c"])[linear[2]])
    numbers, _ = run(skl2onnx.to_onnx(classifier, linear[0], options=PLAIN | {"nocl": True}), linear[0])
    assert_array_equal(classifier.classes_[numbers], classifier.predict(linear[0]))


@pytest.mark.parametrize("loss", ["squared_error", "poisson"])
def test_a_regressor_of_two_targets_behind_a_column_transformer(linear, loss):
    frame = pd.DataFrame({"size": linear[0][:, 0].astype(np.float32), "kind": np.array([*"abc"])[linear[2]]})
    columns = make_column_transformer((StandardScaler(), ["size"]), (OneHotEncoder(), ["kind"]))
    pipeline = make_pipeline(columns, MLPRegressor(loss, **OURS)).fit(frame, linear[0][:, :2] ** 2)
    types = skl2onnx.common.data_types
    inputs = [("size", types.FloatTensorType([None, 1])), ("kind", types.StringTensorType([None, 1]))]
    model = skl2onnx.convert_sklearn(pipeline, initial_types=inputs)
    (found,) = run(model, {name: frame[[name]].to_numpy() for name in frame})
    assert_allclose(found, pipeline.predict(frame), atol=1e-5)


def test_inside_a_search_and_an_ensemble(linear):
    X, y, classifier = linear[0].astype(np.float32), linear[2], MLPClassifier(**OURS)
    check_classifier(GridSearchCV(classifier, {"alpha": [0.1]}, cv=2).fit(X, y), X)
    voters = [("a", classifier), ("b", clone(classifier).set_params(activation="tanh"))]
    check_classifier(VotingClassifier(voters, voting="soft", flatten_transform=False).fit(X, y), X)


@pytest.mark.parametrize("classes", [2, 3])
def test_raw_scores_are_the_decision_function_that_a_calibration_needs(linear, classes):
    X, y = linear[0].astype(np.float32), linear[2] % classes
    classifier = MLPClassifier(**OURS).fit(X, y)
    labels, scores = run(skl2onnx.to_onnx(classifier, X, options=PLAIN | {"raw_scores": True}), X)
    expected = classifier.decision_function(X)
    assert_array_equal(labels, classifier.predict(X))
    assert_allclose(scores, np.c_[-expected, expected] if classes == 2 else expected, atol=1e-5)
    check_classifier(CalibratedClassifierCV(classifier, cv=2).fit(X, y), X)


def test_what_cannot_be_converted_is_named(linear):
    X, y, _ = linear
    with pytest.raises(NotFittedError):
        skl2onnx.to_onnx(MLPRegressor(), X)
    with pytest.raises(NotFittedError):
        skl2onnx.to_onnx(MLPClassifier(), X, options=PLAIN)
    with pytest.raises(ValueError, match="needs the opset 11"):
        skl2onnx.to_onnx(MLPRegressor(**OURS).fit(X, y), X, target_opset=10)
    angle = anymlp.Activation("angle", lambda xp, z: xp.atan2(z, 1 + z * z))
    with pytest.raises(ValueError, match="MLPRegressor cannot be exported to ONNX: ONNX has no atan2"):
        skl2onnx.to_onnx(MLPRegressor(**OURS, activation=angle).fit(X, y), X)


@pytest.mark.parametrize(
    "imports",
    [
        "import skl2onnx, anymlp.sklearn",
        "import anymlp.sklearn; assert not {'onnx', 'skl2onnx'} & set(sys.modules); import skl2onnx",
    ],
)
def test_either_package_may_be_imported_first(imports):
    aliases = (
        "(skl2onnx.get_model_alias(c) for c in (anymlp.sklearn.MLPClassifier, anymlp.sklearn.MLPRegressor))"
    )
    assert run_python(f"{imports}; print(*{aliases})") == "AnymlpMLPClassifier AnymlpMLPRegressor"
