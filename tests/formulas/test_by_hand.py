"""Each formula against numbers worked out by hand."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.metrics import mean_tweedie_deviance

import anymlp
from anymlp.backends import to_host
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.losses import LOSSES
from tests.support import flat, parameters

LN3 = math.log(3)  # the sigmoid is 3/4 there, and tanh is 4/5

VALUES = {  # at -ln 3, 0 and ln 3
    "sigmoid": [0.25, 0.5, 0.75],
    "tanh": [-0.8, 0, 0.8],
    "relu": [0, 0, LN3],
    "leaky_relu": [-0.01 * LN3, 0, LN3],
    "silu": [-LN3 / 4, 0, 3 * LN3 / 4],
    "gelu": [-0.149563, 0, 0.949050],
    "softplus": [math.log(4 / 3), math.log(2), math.log(4)],
    "sine": [-0.890577, 0, 0.890577],
    "identity": [-LN3, 0, LN3],
}


def step_of_descent(setup, net, X, y, **options):
    """E and its gradient, as one step of rate 1 on the setup's engine shows them."""
    before = parameters(net)
    history = setup.fit(net, X, y, solver=anymlp.SGD(1.0), epochs=1, reduction="sum", **options)
    return history.loss[0], before - parameters(net)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(setup, name):
    net = setup.from_weights([[[1]], [[1]]], [[0], [0]], activation=name)
    assert_allclose(setup.predict(net, [-LN3, 0, LN3])[:, 0], VALUES[name], atol=1e-6)


def test_the_threshold_shifts_the_sigmoid(setup):
    shifted = anymlp.sigmoid(threshold=2)
    net = setup.from_weights([[[1]], [[4 * LN3]]], [[0], [2 - 2 * LN3]], activation=shifted, output=shifted)
    assert_allclose(setup.predict(net, [2, 2 + LN3])[:, 0], [0.5, 0.75])


def test_the_classic_network_and_its_errors(setup):
    # x = (1, 2) gives hidden z = (ln 3, 0), a = (3/4, 1/2); output z = ln 3, a = 3/4.
    weights, biases = [[[LN3, 0], [2, -1]], [[4, -2]]], [[0, 0], [LN3 - 2]]
    net = setup.from_weights(weights, biases, activation="sigmoid", output="sigmoid")
    assert_allclose(setup.predict(net, [[1, 2]]), [[0.75]])
    output = (0.75 - 1) * 0.75 * 0.25
    hidden = [0.75 * 0.25 * 4 * output, 0.5 * 0.5 * -2 * output]
    expected = [hidden[0], 2 * hidden[0], hidden[1], 2 * hidden[1], 0.75 * output, 0.5 * output]
    expected += [*hidden, output]

    value, by_weights, by_biases = net.loss_and_gradient([[1, 2]], [1], loss="squared_error", reduction="sum")
    assert value == pytest.approx(1 / 32)
    assert_allclose(flat([*by_weights, *by_biases]), expected)
    value, gradient = step_of_descent(setup, net, [[1, 2]], [1])
    assert value == pytest.approx(1 / 32)
    assert_allclose(gradient, expected)


LOSS_CASES = {  # output, z, y, E, δ
    "squared_error": ("identity", [3, -1], [1, 0], 2.5, [2, -1]),
    "absolute_error": ("identity", [3, -1], [1, 0], 3, [1, -1]),
    "huber": ("identity", [3, -0.5], [1, 0], 1.5 + 0.125, [1, -0.5]),
    "quantile": ("identity", [3, -1], [1, 0], 1.5, [0.5, -0.5]),
    "cross_entropy": ("softmax", [0, LN3], [1, 0], math.log(4), [-0.75, 0.75]),
    "binary_cross_entropy": ("sigmoid", [0, LN3], [1, 0], math.log(8), [-0.5, 0.75]),
    "poisson": ("exp", [0, LN3], [2, 0], 2 * math.log(2) - 2 + 1 + 3, [-1, 3]),
    "gamma": ("exp", [0, LN3], [2, 3], 1 - math.log(2), [-1, 0]),
    "tweedie": ("exp", [0, math.log(4)], [4, 0], (2 + 8 - 8) + 4, [-3, 2]),
}
OTHER_LOSS_CASES = [
    (anymlp.huber(2), ("identity", [4, -0.5], [1, 0], 4 + 0.125, [2, -0.5])),
    (anymlp.quantile(0.9), ("identity", [3, -1], [1, 0], 0.2 + 0.9, [0.1, -0.9])),
    ("cross_entropy", ("softmax", [0, LN3], 1, math.log(4 / 3), [0.25, -0.25])),
]


@pytest.mark.parametrize(("loss", "case"), [(name, LOSS_CASES[name]) for name in LOSSES] + OTHER_LOSS_CASES)
def test_losses(setup, loss, case):
    output, z, y, value, error = case
    net = setup.from_weights([[[0], [0]]], [z], output=output)
    found, gradient = step_of_descent(setup, net, [[0]], [y], loss=loss)
    assert found == pytest.approx(value)
    assert_allclose(gradient[2:], error)


@pytest.mark.parametrize("power", [1, 1.01, 1.3, 1.9, 2])
def test_the_tweedie_loss_is_half_of_scikit_learns_deviance(power):
    z, y = np.linspace(-3, 5, 9), np.arange(9.0) * 7 % 5 + (power == 2)
    net = anymlp.MLP.from_weights([[[1.0]]], [[0.0]], output="exp", dtype="float64")
    expected = mean_tweedie_deviance(y, np.exp(z), power=power) / 2
    assert net.loss_and_gradient(z, y, loss=anymlp.tweedie(power))[0] == pytest.approx(expected, rel=1e-10)


def test_reductions_weights_and_the_penalty(backend):
    net = backend.from_weights([[[2]]], [[1]])
    X, y = [[1], [2]], [0, 1]  # errors of 3 and 4

    def result(**options):
        value, by_weights, by_biases = net.loss_and_gradient(X, y, **options)
        return [value, *flat([*by_weights, *by_biases])]

    assert_allclose(result(reduction="sum"), [12.5, 11, 7])
    assert_allclose(result(), [6.25, 5.5, 3.5])
    assert_allclose(result(l2=0.5), [6.25 + 1, 5.5 + 1, 3.5])
    assert_allclose(result(sample_weight=[3, 1], reduction="sum"), [21.5, 17, 13])
    assert_allclose(result(sample_weight=[3, 1]), [21.5 / 4, 17 / 4, 13 / 4])


def test_softmax_and_exp_outputs(setup):
    for output, expected in [("softmax", [0.25, 0.75]), ("exp", [1, 3])]:
        net = setup.from_weights([[[0], [1]]], [[0, 0]], output=output)
        assert_allclose(setup.predict(net, [[LN3]]), [expected])


def test_weights_are_in_the_users_units(setup, linear):
    X, y, _ = linear
    X, y = X * [1, 100, 0.01] + 50, 1000 * y - 7
    net = setup.net([3, 5, 1], activation="tanh")
    setup.fit(net, X, y, epochs=2)
    (first, second), (c2, c1) = ([*map(to_host, arrays)] for arrays in (net.weights, net.biases))
    by_formula = np.tanh(X @ first.T + c2) @ second.T + c1
    assert_allclose(setup.predict(net, X), by_formula, rtol=1e-8)
    assert net.loss_and_gradient(X, y)[0] == pytest.approx(np.mean((by_formula[:, 0] - y) ** 2) / 2)


def test_xor_by_plain_gradient_descent_on_sigmoid_units(fast_setup):
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    net = fast_setup.net([2, 4, 1], activation="sigmoid", output="sigmoid", standardize=False)
    fast_setup.fit(net, X, y, solver=anymlp.SGD(3.0), epochs=1500, batch_size=None, reduction="sum")
    assert_allclose(fast_setup.predict(net, X)[:, 0], y, atol=0.1)
