"""Files that released versions wrote. They are kept for good, and never made again."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import safetensors.numpy
from numpy.testing import assert_allclose

import anymlp
from anymlp.sklearn import TabularClassifier, TabularRegressor

FOLDER = Path(__file__).with_name("version-1")
X = np.arange(60).reshape(20, 3) * [7, 11, 13] % 17 / 4
Y = X[:, 0] * X[:, 1] + 100
TABLE = pd.DataFrame({"x": X[:, 0], "text": [*"aaaabbbbaaaabbbbcdef"], "day": np.arange(20).astype("M8[D]")})


def expected(name):
    return safetensors.numpy.load_file(FOLDER / "outputs.safetensors")[name]


def run(epochs, checkpoint=None):
    net = anymlp.MLP([3, 4, 1], activation="tanh", dtype="float64", seed=0)
    options = {"batch_size": 8, "dropout": 0.1, "validation": 0.25, "patience": 5, "engine": "array"}
    return net, net.fit(X, Y, solver=anymlp.Adam(0.05), epochs=epochs, checkpoint=checkpoint, **options)


def test_a_model_predicts_and_trains_on():
    net = anymlp.load(FOLDER / "model.safetensors")
    assert (net.sizes, net.members, net.activations) == ((3, 4, 2, 1), 2, ("sigmoid", "gelu"))
    assert_allclose(net.predict(X), expected("model"), rtol=1e-6)
    net.fit(X, Y, epochs=2, batch_size=8, engine="array")
    assert_allclose(net.predict(X), expected("model, trained on"), rtol=1e-6)


def test_a_checkpoint_resumes(tmp_path):
    shutil.copy(FOLDER / "checkpoint.safetensors", tmp_path / "run")
    net, history = run(6, tmp_path / "run")
    assert_allclose(history.loss, expected("losses"), rtol=1e-9)
    assert_allclose(net.predict(X), expected("resumed"), rtol=1e-9)


def test_table_models_predict():
    regressor = TabularRegressor.load(FOLDER / "regressor.safetensors")
    assert_allclose(regressor.predict_interval(TABLE), expected("intervals"), rtol=1e-5)
    classifier = TabularClassifier.load(FOLDER / "classifier.safetensors")
    assert_allclose(classifier.predict_proba(TABLE), expected("probabilities"), rtol=1e-4)


def test_a_pickled_network_predicts():
    assert_allclose(
        pickle.loads((FOLDER / "model.pickle").read_bytes()).predict(X), expected("model"), rtol=1e-6
    )
