import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.formulas.layers import Logarithm
from tests.export.support import call, load

X = np.array([[1e-6, -0.5], [0.02, 0.0], [1e3, 0.7]])
LAYERS = [Logarithm([0.1, 0]), anymlp.Dense(4), anymlp.Activate("tanh"), anymlp.Dense(1)]


@pytest.fixture
def net():
    return anymlp.MLP.from_layers(2, LAYERS, standardize=False, dtype="float64", seed=0)


@pytest.mark.parametrize("engine", ["array", "compiled"])
def test_values_and_derivatives_follow_the_logarithm(net, engine):
    plain, logs = anymlp.MLP.from_weights(net.weights, net.biases, activation="tanh"), X.copy()
    logs[:, 0] = 0.1 * np.log(X[:, 0])
    slopes = plain.jacobian(logs, engine="array")[:, 0] * np.c_[0.1 / X[:, 0], np.ones(3)]
    assert_allclose(net.predict(X, engine=engine), plain.predict(logs, engine="array"), rtol=1e-13)
    assert_allclose(net.jacobian(X, engine=engine)[:, 0], slopes, rtol=1e-13)
    assert_allclose(net.backward(X, np.ones(3), engine=engine), slopes, rtol=1e-13)
    for value in (0, -2):
        wrong = np.array([[1, -1], [1, 0], [value, 1.0]])
        for method in (net.predict, net.jacobian, lambda X, engine: net.fit(X, [1, 2, 3], engine=engine)):
            with pytest.raises(ValueError, match=f"X has {value} in row 2, column 0: a Log input must be"):
                method(wrong, engine=engine)


def test_it_is_saved_and_trains_on(net, tmp_path):
    net.save(tmp_path / "net")
    for copy in (anymlp.load(tmp_path / "net"), pickle.loads(pickle.dumps(net))):
        assert copy.layers == net.layers
        assert_array_equal(copy.predict(X, engine="array"), net.predict(X, engine="array"))
    net.fit(X, [1, 2, 4], solver="lm", rescale=True, engine="array")
    assert_allclose(net.predict(X, engine="array")[:, 0], [1, 2, 4])


def test_its_inputs_are_never_centred():
    with pytest.raises(ValueError, match="standardize=False"):
        anymlp.MLP.from_layers(2, LAYERS)


def rate(k, t):
    return k**1.5 / (1 + k) * (2 + t)


@pytest.fixture(scope="module")
def surrogate():
    result = anymlp.approximate(rate, [anymlp.Log(1e-6, 1e3), (-1, 1)], relative_tolerance=1e-2)
    assert result.converged
    return result.network


def test_an_approximation_holds_over_all_decades(surrogate):
    k, t = np.geomspace(1e-6, 1e3, 1000), np.cos(np.arange(1000))
    assert_allclose(surrogate.predict(np.c_[k, t], engine="array")[:, 0], rate(k, t), rtol=1e-2)
    with pytest.raises(ValueError, match="low end of Log must be finite and above 0"):
        anymlp.Log(0, 1)


def test_onnx_takes_the_input_itself(surrogate, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    surrogate.to_onnx(tmp_path / "model.onnx")
    (found,) = runtime.InferenceSession(tmp_path / "model.onnx").run(None, {"X": X})
    assert_allclose(found, surrogate.predict(X, engine="array"), rtol=1e-9)


def test_c_takes_the_input_itself(surrogate, tmp_path):
    surrogate.to_c(tmp_path / "model.c")
    found = call(load(tmp_path / "model.c").model, X, 1, "float64")
    assert_allclose(found, surrogate.predict(X, engine="array"), rtol=1e-9)


def test_an_approximation_trains_on(surrogate):
    net, k = surrogate.to(), np.geomspace(1e-6, 1e3, 100)
    inputs, doubled = np.c_[k, np.cos(k)], 2 * rate(k, np.cos(k))
    options = {"loss": "squared_error", "sample_weight": doubled**-2, "engine": "array"}
    net.fit(inputs, doubled, solver="lm", epochs=20, **options)
    assert_allclose(net.predict(inputs, engine="array")[:, 0], doubled, rtol=1e-2)
