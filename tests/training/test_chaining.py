import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from tests.support import parameters


@pytest.mark.parametrize("output", ["identity", "softmax"])
def test_the_gradient_by_the_inputs_matches_finite_differences(backend, linear, output):
    X, error = linear[0] * 5 + 3, np.random.default_rng(0).normal(size=(60, 3))
    net = backend.net([3, 4, 3], activation="tanh", output=output)
    net.fit(X, linear[2] if output == "softmax" else X * 7, epochs=1)
    host = net.to("numpy")
    changes = [
        host.predict(X + d, engine="array") - host.predict(X - d, engine="array") for d in 1e-6 * np.eye(3)
    ]
    expected = np.stack([(change * error).sum(axis=1) / 2e-6 for change in changes], axis=1)
    assert_allclose(to_host(net.backward(backend.array(X), backend.array(error))), expected, atol=1e-6)


def test_steps_down_the_squared_errors_gradient_equal_a_fit(backend, linear):
    X, y = linear[0], linear[1][:, None]
    net, solver = backend.net([3, 4, 1], standardize=False), anymlp.Adam(0.01, weight_decay=0.1)
    fitted = copy.deepcopy(net)
    fitted.fit(X, y, solver=solver, epochs=3, engine="array")
    for _ in range(3):
        net.backward(X, (net.predict(X, engine="array") - y) / 60, solver=solver)
    assert_allclose(parameters(net), parameters(fitted), atol=1e-12)


def test_a_bad_gradient_changes_nothing(linear):
    net = anymlp.MLP([3, 4, 1], standardize=False, seed=0)
    before = parameters(net)
    for gradient, message in [
        (np.ones(59), "59 rows"),
        (np.ones((60, 2)), "shape"),
        (np.full(60, np.nan), "NaN"),
        (np.full(60, 1e38), "rate"),
    ]:
        with pytest.raises(ValueError, match=message):
            net.backward(linear[0], gradient, solver=anymlp.Adam())
    assert_array_equal(parameters(net), before)


def test_set_weights_takes_the_users_units_and_keeps_the_scaling(backend, linear):
    X, y = linear[0] * 100 + 1e4, linear[1] * 50 - 7
    source, net = backend.net([3, 4, 1]), backend.net([3, 4, 1], seed=1)
    with pytest.raises(ValueError, match="scaling is settled"):
        net.set_weights(net.weights, net.biases)
    source.fit(X[:30], y[:30], epochs=1)
    net.fit(X, y, epochs=1)
    net.set_weights(source.weights, source.biases)
    assert_allclose(net.predict(X, engine="array"), source.predict(X, engine="array"), rtol=1e-9)
    assert net.fit(X, y, epochs=1).loss[0] < 10
    with pytest.raises(ValueError, match=r"sizes \[3, 4\]"):
        net.set_weights(source.weights[:1], source.biases[:1])


def test_an_exp_output_starts_at_the_size_of_its_counts(linear):
    counts = np.exp(linear[1] / 4 + 9)
    net = anymlp.MLP([3, 8, 1], output="exp", seed=0)
    net.fit(linear[0], counts, epochs=1)
    assert 0.2 < np.median(net.predict(linear[0])[:, 0] / counts) < 5
    assert_allclose(net.logits(linear[0]), np.log(net.predict(linear[0])), rtol=1e-6)
