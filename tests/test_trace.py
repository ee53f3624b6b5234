"""`MLP.trace`: each dense layer's z, a and δ."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.backends import to_host
from tests.support import Setup

ARRAY = Setup("numpy", None, "array")


def test_the_numbers_are_those_worked_out_by_hand(setup):
    net = setup.from_weights(
        [[[1, -1], [2, 1]], [[3, -1]]], [[-2, 0.5], [1]], activation=anymlp.leaky_relu(0.5)
    )
    X = setup.array([[2, 1], [0, -3]])
    hidden, last = net.trace(X, setup.array([0, 1]), engine=setup.engine)
    assert type(hidden.z) is type(X)
    expected = [
        [[-1, 5.5], [1, -2.5]],
        [[-0.5, 5.5], [1, -1.25]],
        [[-9, 6], [12.75, -2.125]],
        [[-6], [5.25]],
        [[-6], [5.25]],
        [[-6], [4.25]],
    ]
    assert [to_host(array).tolist() for array in (*hidden, *last)] == expected


@pytest.mark.parametrize("members", [None, 2])
@pytest.mark.parametrize(
    ("output", "outputs", "loss", "make_targets"),
    [
        ("identity", 2, None, lambda y, labels: np.column_stack([100 * y + 7, labels])),
        ("identity", 1, anymlp.huber(2), lambda y, labels: 3 * y),
        ("identity", 1, anymlp.Loss("", lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: 2 * (a - y)), np.add),
        ("softmax", 3, None, lambda y, labels: labels),
        ("softmax", 3, None, lambda y, labels: (np.eye(3)[labels] + 0.5) / 2.5),
        ("sigmoid", 1, "binary_cross_entropy", lambda y, labels: y > 0),
        ("sigmoid", 3, None, lambda y, labels: labels),
        ("exp", 1, None, lambda y, labels: 50 * labels),
    ],
)
def test_it_is_in_the_units_of_the_weights(linear, output, outputs, loss, make_targets, members):
    X, y = linear[0] * [1, 10, 0.1] + 3, make_targets(*linear[1:])
    net = ARRAY.net([3, 4, 5, outputs], activation="tanh", output=output, members=members)
    ARRAY.fit(net, X, y, epochs=1, loss=loss)
    steps, x = net.trace(X, y, loss=loss, engine="array"), X
    _, *gradients = net.loss_and_gradient(X, y, loss=loss, reduction="sum", engine="array")
    for step, w, c, by_w, by_c in zip(steps, net.weights, net.biases, *gradients, strict=True):
        assert_allclose(step.z, x @ w.mT + c[..., None, :], atol=1e-10)
        assert_allclose(step.delta.mT @ x, by_w, atol=1e-7)
        assert_allclose(step.delta.sum(axis=-2), by_c, atol=1e-7)
        x = step.a
    assert_allclose(steps[0].a, np.tanh(steps[0].z))
    assert_allclose(x, (net.predict_members if members else net.predict)(X, engine="array"))


def test_a_is_what_the_next_dense_layer_receives(linear):
    X, y, _ = linear
    net = ARRAY.net([3, 4, 4, 1], layer_norm=True, residual=True, encoding=anymlp.Fourier(2))
    ARRAY.fit(net, X, y, epochs=1)
    steps, by_weights = net.trace(X, y, engine="array"), net.loss_and_gradient(X, y, engine="array")[1]
    for k in (1, 2):
        assert_allclose(steps[k].z, steps[k - 1].a @ net.weights[k].T + net.biases[k], atol=1e-12)
        assert_allclose(steps[k].delta.T @ steps[k - 1].a / 60, by_weights[k], atol=1e-12)


@pytest.mark.parametrize("members", [None, 2])
def test_many_rows_come_back_whole_and_in_order(fast_setup, members):
    X = np.random.default_rng(0).normal(size=(4500, 2))
    labels = (X[:, 0] > 0) * 2
    net = fast_setup.net([2, 3, 3], output="softmax", standardize=False, members=members)
    hidden, last = net.trace(X, labels, engine=fast_setup.engine)
    w, c = (to_host(each[0]) for each in (net.weights, net.biases))
    assert_allclose(hidden.a, np.maximum(X @ w.mT + c[..., None, :], 0), atol=1e-12)
    assert_allclose(last.delta, last.a - np.eye(3)[labels], atol=1e-12)


def test_without_targets_it_has_no_deltas_and_wrong_data_is_refused(linear):
    X, net = linear[0], ARRAY.net([3, 4, 2], output="softmax")
    assert [(step.a.shape, step.delta) for step in net.trace(X[0], engine="array")] == [
        ((1, 4), None),
        ((1, 2), None),
    ]
    for data, message in [([X * np.nan], "X"), ([X, linear[2]], "y"), ([X, [0, 1]], "rows")]:
        with pytest.raises(ValueError, match=message):
            net.trace(*data, engine="array")
