import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.formulas.layers import Logarithm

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
        for call in (net.predict, net.jacobian, lambda X, engine: net.fit(X, [1, 2, 3], engine=engine)):
            with pytest.raises(ValueError, match=f"X has {value} in row 2, column 0: a Log input must be"):
                call(wrong, engine=engine)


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
