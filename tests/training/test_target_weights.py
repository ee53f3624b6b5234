"""Weights on outputs and on single targets."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import anymlp
from tests.support import flat, parameters

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((200, 3))
Y = X[:, :2] * [1, 100] + [0, 5] + RANDOM.standard_normal((200, 2))
WEIGHTS = RANDOM.uniform(size=Y.shape) * (RANDOM.random(Y.shape) < 0.7)
SQUARES = anymlp.Loss("squares", lambda xp, a, y: (a - y) ** 2 / 2, lambda xp, a, y: a - y)


@pytest.mark.parametrize("gap", [-999, np.nan])
@pytest.mark.parametrize("solver", ["lbfgs", "lm"])
def test_a_linear_network_finds_the_weighted_least_squares(fast_setup, gap, solver):
    net = fast_setup.net([3, 2])
    fast_setup.fit(net, X, np.where(WEIGHTS > 0, Y, gap), target_weight=WEIGHTS, solver=solver)
    design, roots = np.c_[X, np.ones(200)], np.sqrt(WEIGHTS)
    expected = [design @ np.linalg.lstsq(design * roots[:, [j]], (Y * roots)[:, j])[0] for j in range(2)]
    assert_allclose(net.predict(X), np.transpose(expected), atol=1e-4)
    assert_allclose(net._model.state.scaling.targets.deviation[0], np.std(Y, axis=0, where=WEIGHTS > 0))


@pytest.mark.parametrize("weights", [WEIGHTS, [2, 0.5]], ids=["targets", "outputs"])
def test_the_loss_and_its_gradient_by_hand(backend, weights):
    net = backend.net([3, 2], standardize=False)
    value, by_weights, by_biases = net.loss_and_gradient(X, Y, target_weight=backend.array(weights))
    errors = net.predict(X) - Y
    assert value == pytest.approx(np.sum(weights * errors**2) / 400)
    deltas = weights * errors / 200
    assert_allclose(flat([*by_weights, *by_biases]), [*(deltas.T @ X).flat, *deltas.sum(axis=0)])


@pytest.mark.parametrize("members", [None, 2])
def test_what_a_target_of_weight_0_holds_has_no_effect(fast_setup, members):
    def outcome(X, y):
        net = fast_setup.net([3, 4, 2], members=members)
        history = fast_setup.fit(net, X, y, target_weight=WEIGHTS > 0, loss=SQUARES, validation=0.2, epochs=2)
        return [*history.loss, *history.validation_loss, *parameters(net)]

    expected = outcome(X, Y)
    assert_allclose(outcome(X, pd.DataFrame(Y, dtype="Float64").where(WEIGHTS > 0)), expected)
    assert_allclose(outcome(X, np.ma.array(Y, mask=WEIGHTS == 0)), expected)
    assert_allclose(outcome(scipy.sparse.csr_array(X), np.where(WEIGHTS > 0, Y, -np.inf)), expected)


def test_a_validation_set_takes_the_outputs_weights_or_its_own():
    net, still = (
        anymlp.MLP([3, 2], standardize=False, dtype="float64"),
        {"solver": anymlp.SGD(0), "epochs": 1},
    )
    squares = (net.predict(X) - Y) ** 2 / 400
    history = net.fit(X, Y, target_weight=[2, 0], validation=(X, Y), **still)
    assert history.validation_loss == [pytest.approx(2 * squares[:, 0].sum())]
    history = net.fit(X, Y, validation=(X, np.where(WEIGHTS > 0, Y, np.nan), None, WEIGHTS), **still)
    assert history.validation_loss == [pytest.approx(np.sum(WEIGHTS * squares))]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"y": np.where(WEIGHTS > 0, Y, np.nan), "target_weight": [1, 1]}, "y has NaN in row"),
        ({"target_weight": np.ones(200)}, r"the shape \(2,\) or \(200, 2\)"),
        ({"target_weight": [1, -1]}, "cannot be negative"),
        (
            {"target_weight": pd.Series({"b": 1, "a": 2}), "y": pd.DataFrame(Y, columns=[*"ab"])},
            "column 0 of",
        ),
        (
            {"target_weight": [1, 2], "loss": anymlp.Loss("row", lambda xp, a, y: a[:, 0])},
            "a term for each output",
        ),
    ],
)
def test_bad_target_weights(options, message):
    with pytest.raises(ValueError, match=message):
        anymlp.MLP([3, 2]).fit(**{"X": X, "y": Y} | options)
