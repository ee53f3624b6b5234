"""Derivatives of users' formulas: worked out where they are left out, and checked where they are given."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp import Activation, Dense, Loss
from tests.custom.test_layers_and_solvers import Gated
from tests.support import finite_differences, parameters


def softsign(xp, z):
    return z / (1 + xp.abs(z))


def gaussian(xp, a, y):
    return ((y - a[..., :1]) * xp.exp(-a[..., 1:])) ** 2 / 2 + a[..., 1:]


def gaussian_gradient(xp, a, y):
    error = (a[..., :1] - y) * xp.exp(-a[..., 1:])
    return xp.concat([error * xp.exp(-a[..., 1:]), 1 - error**2], axis=-1)


def careless_fourth(xp, a, y):
    y -= a
    return y**4 / 4


@pytest.mark.parametrize("members", [None, 2])
def test_values_alone_train_as_written_derivatives_do(fast_setup, linear, members):
    def trained(derivative, gradient):
        net = fast_setup.net(
            [3, 4, 2], activation=Activation("softsign", softsign, derivative), members=members
        )
        fast_setup.fit(net, *linear[:2], loss=Loss("nll", gaussian, gradient), epochs=2, batch_size=25)
        return parameters(net)

    written = trained(lambda xp, z, a: (1 - xp.abs(a)) ** 2, gaussian_gradient)
    assert_allclose(trained(None, None), written, atol=1e-9)


@pytest.mark.parametrize(
    ("value", "columns"),
    [
        (careless_fourth, 3),
        (lambda xp, a, y: (a - y) ** 2 * xp.asarray([1.0, 2, 3], dtype=a.dtype), 1),
        (lambda xp, a, y: xp.sum(xp.sin(a * y), axis=1), 3),
        (lambda xp, a, y: ((a - y) @ xp.asarray(np.tri(3))) ** 2, 3),
        (lambda xp, a, y: (a[..., ::-1] * a - y) ** 2, 3),
        (lambda xp, a, y: y[..., :2] * xp.cos(a[..., :2] * a[..., 2:]), 5),
    ],
)
def test_a_derived_gradient_is_that_of_finite_differences(linear, value, columns):
    X, y = linear[0], np.random.default_rng(0).normal(size=(60, columns))
    net, loss = anymlp.MLP([3, 3], dtype="float64", standardize=False, seed=0), Loss("mine", value)
    start, direction = net.parameters["weights.0"], np.cos(np.arange(9.0)).reshape(3, 3)
    found = np.sum(net.parameter_gradients(X, y, loss=loss)[1]["weights.0"] * direction)
    above, below = (value(np, X @ (start + h * direction), y.copy()).sum() / 60 for h in (1e-6, -1e-6))
    assert found == pytest.approx((above - below) / 2e-6, rel=1e-6)


def test_a_derived_activation_has_a_hessian_and_is_saved_and_pickled(tmp_path):
    activation = Activation("softsign", softsign)
    net = anymlp.MLP.from_weights([[[1.0]]], [[0.0]], output=activation)
    net.save(tmp_path / "net")
    for each in (anymlp.load(tmp_path / "net", activations=[activation]), pickle.loads(pickle.dumps(net))):
        assert (each.jacobian([1.0]).item(), each.hessian([1.0]).item()) == pytest.approx((1 / 4, -2 / 8))


def test_an_activation_may_treat_its_columns_differently(linear):
    mixed = Activation("mixed", lambda xp, z: xp.concat([z[..., :1], xp.exp(z[..., 1:])], axis=-1))
    net = anymlp.MLP([3, 2, 1], activation=mixed, dtype="float64", standardize=False, seed=0)
    gradients = net.parameter_gradients(*linear[:2], engine="compiled")[1]
    for name, expected in finite_differences(net, *linear[:2]).items():
        assert_allclose(gradients[name], expected, atol=1e-7)


@pytest.mark.parametrize(
    ("activation", "message"),
    [
        (
            Activation("w", softsign, lambda xp, z, a: 1 - xp.abs(a)),
            r"'w' is \S+ at z = \S+ but .* derivative",
        ),
        (
            Activation("w", lambda xp, z: xp.clip(z, 0, 6), lambda xp, z, a: z > 0),
            "'w' is 1 at z = .* 0 there",
        ),
        (Activation("w", lambda xp, z: z - xp.mean(z, axis=-1, keepdims=True)), "entry by entry"),
        (Activation("w", lambda xp, z: np.tanh(np.asarray(z))), "cannot be differentiated"),
    ],
)
def test_a_wrong_activation_is_refused_when_a_network_is_made(activation, message):
    for make in (
        lambda: anymlp.MLP([3, 4, 1], activation=activation),
        lambda: anymlp.MLP.from_weights([np.eye(2)], [np.zeros(2)], output=activation),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            make()


def wrong_deviation(xp, a, y):
    return gaussian_gradient(xp, a, y) * xp.asarray([1.0, 2.0])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (Loss("w", gaussian, wrong_deviation), r"'w' by output 1 is \S+ at a = .* has the gradient"),
        (Loss("w", lambda xp, a, y: (a - y) ** 2, lambda xp, a, y: a - y), "has the gradient"),
        (Loss("w", lambda xp, a, y: (a[..., 0] - y) ** 2), "each pair of rows"),
        (Loss("w", lambda xp, a, y: xp.sum((a - y) ** 2)), "for each row"),
        (Loss("w", lambda xp, a, y: (a - xp.mean(a, axis=0) - y) ** 2), "needs its gradient"),
        (Loss("w", lambda xp, a, y: np.asarray(a - y) ** 2), "cannot be differentiated"),
    ],
)
def test_a_wrong_loss_is_refused_and_changes_nothing(linear, loss, message):
    net = anymlp.MLP([3, 2], seed=0)
    before = parameters(net)
    for call in (net.fit, net.fit, net.loss_and_gradient):
        with pytest.raises((ValueError, TypeError), match=message):
            call(*linear[:2], loss=loss)
    assert_allclose(parameters(net), before, rtol=0)


@pytest.mark.parametrize(
    ("method", "mistake", "message"),
    [
        (
            "backward",
            lambda self, xp, p, x, y, grad: grad @ p["weights"].mT,
            r"Wrong\.backward gives \S+ for x",
        ),
        (
            "gradients",
            lambda self, *given: {**(right := Gated.gradients(self, *given)), "gates": -right["gates"]},
            r"Wrong\.gradients gives \S+ for gates\[\d, \d\]",
        ),
    ],
)
def test_a_wrong_layer_is_refused_unless_it_is_declared_inexact(method, mistake, message):
    wrong = type("Wrong", (Gated,), {method: mistake})
    with pytest.raises(ValueError, match=message):
        anymlp.MLP.from_layers(3, [wrong(4), Dense(1)])
    wrong.exact = False
    saved = anymlp.MLP.from_layers(3, [wrong(4), Dense(1)]).to_dict()
    wrong.exact = True
    assert anymlp.MLP.from_dict(saved, layers=[wrong]).sizes == (3, 4, 1)  # loading checks nothing


def test_a_surrogate_is_used_as_it_is_given():
    rounding = Activation("round", lambda xp, z: xp.floor(z + 0.5), lambda xp, z, a: 1.0, exact=False)
    net = anymlp.MLP.from_weights([[[2.0]]], [[0.0]], output=rounding)
    assert (net.predict([0.7]).item(), net.jacobian([0.7]).item()) == (1, 2)
    errors = Loss("errors", lambda xp, a, y: a != y, lambda xp, a, y: a - y, exact=False)
    value, weights, _ = net.loss_and_gradient([[0.7]], [4], loss=errors)
    assert (value, weights[0].item()) == pytest.approx((1, -3 * 0.7))


def test_a_gradient_need_only_be_right_for_the_targets_it_meets():
    """softmax(a) - y is the gradient only where each row of y sums to 1."""

    def log_softmax(xp, a):
        return a - xp.log(xp.sum(xp.exp(a), axis=-1, keepdims=True))

    loss = Loss(
        "entropy", lambda xp, a, y: -y * log_softmax(xp, a), lambda xp, a, y: xp.exp(log_softmax(xp, a)) - y
    )
    net = anymlp.MLP([3, 3], seed=0)
    net.fit(np.eye(3), np.eye(3), loss=loss, solver="lbfgs", epochs=5)
    assert net.predict(np.eye(3)).argmax(axis=1).tolist() == [0, 1, 2]


def test_too_many_coupled_outputs_need_their_gradient():
    net, X = anymlp.MLP([1, 101], standardize=False), np.ones((2, 1))
    assert net.loss_and_gradient(X, X, loss=Loss("each", lambda xp, a, y: (a - y) ** 2))[0] > 0
    with pytest.raises(ValueError, match="more than 100 outputs"):
        net.loss_and_gradient(X, X, loss=Loss("all", lambda xp, a, y: xp.sum(a - y, axis=-1) ** 2))


@pytest.mark.parametrize("engine", ["array", "compiled"])
@pytest.mark.parametrize("power", [None, 0.5, 1.5])
def test_a_root_of_a_clamped_value_is_flat_where_it_is_clamped(engine, power):
    def root(xp, z):
        return xp.maximum(z, 0.0) ** power if power else xp.sqrt(xp.maximum(z, 0.0))

    net, p = anymlp.MLP.from_weights([[[1.0]]], [[0.0]], output=Activation("root", root)), power or 0.5
    assert net.jacobian([[-1], [1]], engine=engine).ravel() == pytest.approx([0, p])
    assert net.hessian([[-1], [1]], engine=engine).ravel() == pytest.approx([0, p * (p - 1)])


def test_a_value_that_dual_numbers_cannot_run_is_named():
    with pytest.raises(TypeError, match="give the activation 'own' its derivative"):
        anymlp.MLP([1, 2, 1], activation=Activation("own", lambda xp, z: np.tanh(z)))
    with pytest.raises(TypeError, match="give the loss 'own' its gradient"):
        anymlp.MLP([1, 1]).fit([[0], [1]], [0, 1], loss=Loss("own", lambda xp, a, y: np.square(a - y)))


def test_ctrl_c_while_a_loss_is_tried_has_an_empty_history():
    def interrupted(xp, a, y):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as caught:
        anymlp.MLP([1, 1]).fit([[0], [1]], [0, 1], loss=Loss("own", interrupted))
    assert caught.value.result.loss == []
