import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.backends import to_host
from anymlp.formulas.dropout import dropout_masks, dropout_scalars, scramble
from tests.support import parameters


def test_the_hash_is_murmurs_finaliser(backend):
    def finalise(h):
        for shift, factor in [(16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)]:
            h = (h ^ h >> shift) * factor % 2**32
        return h

    counters = [0, 1, 12345, 2**31 - 1, -1, -(2**31)]
    hashed = to_host(scramble(backend.array(counters, "int32"))).view(np.uint32)
    assert hashed.tolist() == [finalise(counter % 2**32) for counter in counters]


def test_masks_drop_their_share_independently():
    rows = np.arange(4000, dtype=np.int32)[:, None]
    form = anymlp.MLP([1, 50, 50, 50, 1], dtype="float64")._model.architecture
    first, third = dropout_masks(np, dropout_scalars(7, [0.25, 0, 0.25]), rows, form).values()
    assert_array_equal(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.01)
    correlations = np.corrcoef(np.hstack([first, third]).T) - np.eye(100)
    assert abs(correlations).max() < 0.08


def test_a_dropped_unit_gets_no_gradient_and_a_kept_one_is_scaled_up(setup):
    net = setup.from_weights([np.ones((40, 1)), np.ones((1, 40))], [np.zeros(40), [0]], activation="identity")
    history = setup.fit(net, [[1]], [0], solver=anymlp.SGD(1e-3), dropout=0.5, epochs=1)
    first, second = (1 - to_host(weights).ravel() for weights in net.weights)
    output = 2 * np.count_nonzero(first)
    assert 20 < output < 60
    assert history.loss == [pytest.approx(output**2 / 2)]
    assert_allclose(first[first != 0], 2e-3 * output)
    assert_allclose(second, first)


def test_one_seed_gives_one_run_everywhere(setup, linear):
    X, _, labels = linear
    options = {"dropout": [0.3, 0.1], "epochs": 3, "batch_size": 25}
    reference = anymlp.MLP([3, 9, 7, 3], output="softmax", dtype="float64", seed=0)
    reference.fit(X, labels, engine="array", **options)
    net = setup.net([3, 9, 7, 3], output="softmax")
    setup.fit(net, X, labels, **options)
    assert_allclose(parameters(net), parameters(reference), atol=1e-10)
