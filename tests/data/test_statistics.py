import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp import backends
from anymlp.data.inputs import open_array
from anymlp.data.statistics import summarise
from tests.support import r_squared


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200])
def test_blocks_add_up_to_the_weighted_statistics(unit):
    random = np.random.default_rng(0)
    X = random.exponential(size=(70_000, 3)) + np.array([0, 1e7, -5])
    weights = random.integers(3, size=70_000).astype(float)
    X[weights == 0] = 1e30
    summary = summarise(open_array("X", X * unit, backends.host()), lambda place: weights[place])
    repeated = X.repeat(weights.astype(int), axis=0)
    expected = [repeated.mean(axis=0), repeated.std(axis=0), repeated.min(axis=0), repeated.max(axis=0)]
    assert_allclose(np.concatenate(summary[2:6]) / unit, expected, rtol=1e-8)
    assert_allclose(summary.rows, np.count_nonzero(weights))


def test_float32_rounding_is_noise_even_among_float64_columns(linear):
    X, y, _ = linear
    nearly = np.nextafter(np.float32(0.1), np.float32(np.arange(60) % 2))
    net = anymlp.MLP([4, 16, 1], seed=0)
    net.fit(np.c_[X, nearly], y, batch_size=5)
    assert r_squared(net.predict(np.c_[X, np.full(60, 0.1001)]), y) > 0.95


def test_a_constant_target_is_predicted_exactly(setup, linear):
    X, y, _ = linear
    net = setup.net([3, 8, 2])
    setup.fit(net, X, np.c_[y, np.full(60, 1e-6)], epochs=3)
    assert_allclose(setup.predict(net, X)[:, 1], 1e-6)


def test_the_weights_of_a_float32_network_reproduce_it_despite_large_offsets(linear):
    X, y = linear[0] * 10 + 1.7e9, linear[1]
    net = anymlp.MLP([3, 8, 1], seed=0)
    net.fit(X, y, epochs=3)
    assert_allclose(anymlp.MLP.from_weights(net.weights, net.biases).predict(X), net.predict(X), atol=1e-5)
