"""Backprop against finite differences of the reported value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.backends import to_host
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.losses import LOSSES
from tests.support import OWN_OUTPUT, flat, parameters

BENT = anymlp.Activation(
    "bent",
    lambda xp, z: (xp.sqrt(z * z + 1) - 1) / 2 + xp.atan(z),
    lambda xp, z, a: z / (2 * xp.sqrt(z * z + 1)) + 1 / (1 + z**2),
)
LOG_COSH = anymlp.Loss("log_cosh", lambda xp, a, y: xp.log(xp.cosh(a - y)), lambda xp, a, y: xp.tanh(a - y))

CASES = [(name, "identity", "squared_error") for name in ACTIVATIONS]
CASES += [("tanh", OWN_OUTPUT.get(name, "identity"), name) for name in LOSSES if name != "squared_error"]
CASES += [("tanh", output, "squared_error") for output in ("sigmoid", "softmax", "exp", "softplus")]
CASES += [(["relu", anymlp.sigmoid(0.7)], anymlp.sigmoid(-1), "binary_cross_entropy"), (BENT, BENT, LOG_COSH)]


@pytest.mark.parametrize(("activation", "output", "loss"), CASES, ids=lambda x: getattr(x, "name", None))
def test_the_gradient_is_the_derivative_of_the_value(setup, activation, output, loss):
    random = np.random.default_rng(0)
    shapes = [(5, 3), (4, 5), (3, 4), (5,), (4,), (3,)]
    start = [random.normal(0, 0.7, shape) for shape in shapes]
    X, y = random.standard_normal((7, 3)), random.dirichlet([1, 1, 1], 7)
    options = {"loss": loss, "sample_weight": random.uniform(0, 2, 7), "l2": 0.3}

    def value_at(arrays):
        net = anymlp.MLP.from_weights(arrays[:3], arrays[3:], activation=activation, output=output)
        return net.loss_and_gradient(X, y, **options)[0]

    net = setup.from_weights(start[:3], start[3:], activation=activation, output=output)
    value, by_weights, by_biases = net.loss_and_gradient(X, y, **options)
    gradient = flat([*by_weights, *by_biases])
    for _ in range(3):
        steps = [1e-6 * random.standard_normal(shape) for shape in shapes]
        above, below = (value_at([a + s * d for a, d in zip(start, steps, strict=True)]) for s in (1, -1))
        assert gradient @ flat(steps) == pytest.approx((above - below) / 2, rel=1e-6)

    history = setup.fit(net, X, y, solver=anymlp.SGD(1.0), epochs=1, **options)
    assert history.loss[0] == pytest.approx(value)
    assert_allclose(flat(start) - parameters(net), gradient, atol=1e-12)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_huge_hidden_pre_activations_stay_finite(fast_setup, activation):
    net = anymlp.MLP.from_weights(
        [np.float32([[1e4], [-1e4]]), np.float32([[1, 1]])], [[0, 0], [0]], activation=activation
    ).to(fast_setup.backend)
    history = fast_setup.fit(net, [[1], [-1]], [0, 1], solver=anymlp.SGD(1e-12), epochs=1)
    assert np.isfinite([*history.loss, *parameters(net)]).all()


@pytest.mark.parametrize(("loss", "output"), [*OWN_OUTPUT.items(), ("squared_error", "sigmoid")])
def test_huge_output_pre_activations_stay_finite(setup, loss, output):
    weights = [setup.array([[1e4], [-1e4]], "float32")]
    net = anymlp.MLP.from_weights(weights, [[0, 0]], output=output)
    y = [[0.5 * (loss == "gamma"), 1]]
    value, by_weights, _ = net.loss_and_gradient([[1]], y, loss=loss)
    assert np.isfinite([value, *to_host(by_weights[0]).ravel()]).all()
    if "entropy" in loss:
        assert value == pytest.approx(2e4)
    assert setup.fit(net, [[1]], y, loss=loss, epochs=1).loss == [pytest.approx(value, rel=1e-5)]


def test_a_formula_of_the_wrong_shape_is_named(setup):
    summed = anymlp.Activation("summed", lambda xp, z: xp.sum(z, axis=-1), lambda xp, z, a: a)
    with pytest.raises(ValueError, match="the value of 'summed' must be an array of shape"):
        setup.predict(setup.net([2, 3, 1], activation=summed), [[1, 2], [3, 4]])


def test_a_loss_that_depends_on_the_units_gets_the_users_own(setup, linear):
    X, y = linear[0], np.exp(linear[1] / 2) + 1
    relative = anymlp.Loss(
        "relative", lambda xp, a, y: (a / y - 1) ** 2, lambda xp, a, y: 2 * (a / y - 1) / y
    )
    net = setup.net([3, 1])
    setup.fit(net, X, y, loss=relative, solver=anymlp.SGD(0), epochs=1)
    start, (value, _, by_biases) = parameters(net), net.loss_and_gradient(X, y, loss=relative)
    history = setup.fit(net, X, y, loss=relative, solver=anymlp.SGD(1), epochs=1, validation=(X, y))
    assert history.loss == [pytest.approx(value)]
    assert history.validation_loss == [pytest.approx(np.mean((setup.predict(net, X)[:, 0] / y - 1) ** 2))]
    at_mean = (start - parameters(net)) @ [*X.mean(axis=0), 1]
    # The step is that of the loss over its steepness at the targets' mean, in the scaled output's units.
    steepness = np.sqrt(np.mean((2 * (y.mean() / y - 1) / y) ** 2)) * y.std()
    assert at_mean == pytest.approx(flat(by_biases)[0] * y.var() / steepness)


def test_a_loss_of_the_difference_trains_like_a_built_in_one_even_if_it_works_in_place(setup, linear):
    def gradient(xp, a, y):
        a -= y
        return a

    results = []
    mine, y = anymlp.Loss("mine", lambda xp, a, y: (a - y) ** 2 / 2, gradient), 100 * linear[1]
    for loss, unit in (("squared_error", 1), (mine, y.var())):
        net = setup.net([3, 4, 1])
        history = setup.fit(net, linear[0], y, loss=loss, solver=anymlp.SGD(), l2=0.1, epochs=2)
        results.append([*np.divide(history.loss, unit), *parameters(net)])
    assert_allclose(*results)


@pytest.mark.parametrize(
    ("sizes", "output", "members"),
    [
        ([3, 1], "identity", None),
        ([3, 5, 4, 2], "identity", None),
        ([3, 5, 3], "softmax", 2),
        ([3, 5, 1], "exp", None),
    ],
)
def test_the_jacobian_is_the_derivative_of_predict_in_the_users_units(setup, linear, sizes, output, members):
    units = np.array([1, 1e3, 1e-3])
    X, y = linear[0] * units + 5, np.eye(3)[linear[2]][:, : sizes[-1]] * (1 if output == "softmax" else 40)
    net = setup.net(sizes, activation="silu", output=output, members=members)
    setup.fit(net, X, y, epochs=1)
    steps = np.diag(1e-5 * units)
    expected = np.stack([net.predict(X + step) - net.predict(X - step) for step in steps], axis=-1) / 2e-5
    for rows in (slice(None), slice(1)):
        assert_allclose(net.jacobian(X[rows], engine=setup.engine) * units, expected[rows], atol=1e-7)


def test_derivatives_of_an_exp_output_are_exact_past_the_limit_of_training(setup):
    net = anymlp.MLP.from_weights(
        [setup.array([[1]], "float32")], [setup.array([0], "float32")], output="exp"
    )
    assert_allclose(net.jacobian([35], engine=setup.engine).item(), np.exp(35), rtol=1e-6)
    assert_allclose(net.backward([35], [2]).item(), 2 * np.exp(35), rtol=1e-6)


@pytest.mark.parametrize(("x", "y"), [(1.0, 1e25), (1e30, 1e15)], ids=["loss", "gradient"])
@pytest.mark.parametrize("members", [(), (2,)], ids=["one", "members"])
def test_an_overflow_of_float32_is_refused_and_float64_has_the_value(x, y, members):
    net = anymlp.MLP.from_weights([np.zeros((*members, 1, 1), "f")], [np.zeros((*members, 1), "f")])
    for call in (net.loss_and_gradient, net.parameter_gradients):
        with pytest.raises(ValueError, match=r"overflows float32: .*dtype='float64'"):
            call([x], [y], engine="array")
    value, (by_weights,), _ = net.to(dtype="float64").loss_and_gradient([x], [y], engine="array")
    assert_allclose(value, y**2 / 2)
    assert_allclose(by_weights, -x * y)


def test_a_gradient_is_refused_only_in_units_in_which_it_overflows(backend, linear):
    X, y = linear[0], 1e25 * linear[1]
    net = anymlp.MLP([3, 4, 1], seed=0)
    net.fit(X, y, epochs=1, engine="array")
    with pytest.raises(ValueError, match="overflows float32"):
        net.to(backend.backend, backend.device).loss_and_gradient(backend.array(X), y, engine="array")
    value, gradients = net.parameter_gradients(X, y, engine="array")
    assert value == pytest.approx(np.mean((net.predict(X, engine="array")[:, 0] - y) ** 2) / 2, rel=1e-5)
    assert all(np.isfinite(each).all() for each in gradients.values())
