"""Forward mode, and the Hessians that it gives."""

import numpy as np
import pytest
from array_api_compat import device
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import Activate
from anymlp.backends import to_host
from anymlp.compiler.graph import ELEMENTWISE
from anymlp.compiler.namespace import _DERIVED
from anymlp.formulas.activations import ACTIVATIONS, built_in
from anymlp.formulas.duals import NotDifferentiable, jvp
from tests.custom.test_layers_and_solvers import Gated
from tests.formulas.test_layers import EVERYTHING, every_stack

random = np.random.default_rng(0)
X, DIRECTIONS = random.uniform(0.1, 0.9, (4, 3)), random.normal(size=(2, 4, 3))
FUNCTIONS = [name for name, kinds in ELEMENTWISE.items() if "f" in kinds and name not in ("astype", "where")]
FUNCTIONS += [name for name in _DERIVED if not name.startswith(("zeros", "ones", "bitwise", "matrix"))]


def elementwise(name):
    def formula(xp, x):
        arguments = x + float(name == "acosh"), x[..., :1] if name == "pow" else 1.2 - x[..., :1] * 2
        arguments = [each > 0.5 for each in arguments] if name.startswith("logical") else arguments
        return xp.astype(getattr(xp, name)(*arguments[: getattr(getattr(np, name), "nin", 1)]), x.dtype) * x

    return formula


SHAPING = {
    "operators": lambda xp, x: (2 - x) / (1 + x**3) + 2**x - abs(-x) ** 1.5 + 1 / x + x**0,
    "where": lambda xp, x: xp.where((x > 0.5) & ~(x > 0.8), x * x, 1.0) + xp.clip(x, 0.3, 0.7) ** 2,
    "products": lambda xp, x: x @ xp.sin(x.mT) @ xp.ones_like(x) + x @ x[0, :][:, None],
    "vectors": lambda xp, x: x[:, 0] @ x + xp.sum(x @ x[1, :]),
    "sums": lambda xp, x: xp.sum(x * x, axis=0) * xp.mean(x) + xp.mean(x, axis=(0, -1), keepdims=True),
    "extremes": lambda xp, x: xp.max(x * x, axis=-1, keepdims=True) * xp.min(x, axis=0) + xp.max(x),
    "views": lambda xp, x: xp.reshape(xp.permute_dims(x[None, ::2, ...], (2, 0, 1)), (-1,)) ** 2,
    "axes": lambda xp, x: xp.broadcast_to(xp.expand_dims(xp.matrix_transpose(x), axis=1), (2, 3, 2, 4)) ** 2,
    "joins": lambda xp, x: xp.stack([xp.concat([x, xp.ones_like(x)], axis=-1)] * 2, axis=1) ** 2,
    "running": lambda xp, x: xp.cumulative_sum(x * x, axis=-1) + (3 * x) % (1 + x[..., :1] / 9),
    "take": lambda xp, x: xp.take(xp.asarray(x), xp.arange(2, device=device(x)), axis=0) ** 2,
}
FORMULAS = {**{name: elementwise(name) for name in FUNCTIONS}, **SHAPING}


def differences(function, x, directions, step=1e-6):
    return np.stack([(function(x + step * t) - function(x - step * t)) / (2 * step) for t in directions])


@pytest.mark.parametrize("formula", FORMULAS.values(), ids=FORMULAS)
def test_first_and_second_derivatives_match_finite_differences(formula):
    def slopes(xp, x):
        return jvp(xp, formula, x, DIRECTIONS[:, :1])[1]  # all rows move alike

    value, first = jvp(np, formula, X, DIRECTIONS)
    assert_array_equal(value, formula(np, X))
    assert_allclose(first, differences(lambda x: formula(np, x), X, DIRECTIONS), 1e-6, 1e-8)
    second = jvp(np, slopes, X, DIRECTIONS)[1]
    assert_allclose(second, differences(lambda x: slopes(np, x), X, DIRECTIONS), 1e-6, 1e-7)


@pytest.mark.parametrize("backend", ["strict", "torch"], indirect=True)
def test_each_backend_agrees_with_numpy(backend):
    for name, formula in FORMULAS.items():
        found = jvp(backend.place.xp, formula, backend.array(X), backend.array(DIRECTIONS))[1]
        assert_allclose(to_host(found), jvp(np, formula, X, DIRECTIONS)[1], 1e-12, 1e-14, err_msg=name)


def test_jax_agrees_with_numpy():
    jax = pytest.importorskip("jax")

    def formula(xp, x):
        return sum(xp.sum(each(xp, x) ** 2) for each in SHAPING.values())

    found = jax.jit(lambda x, t: jvp(jax.numpy, formula, x, t)[1])(X, DIRECTIONS)
    assert_allclose(found, jvp(np, formula, X, DIRECTIONS)[1])


def test_nested_derivatives_are_kept_apart():
    """d/dx [x · d/dy (x + y)] is 1, and 2 if the inner derivative sees the outer tangent."""
    one = np.ones(1)
    assert jvp(np, lambda xp, x: x * jvp(xp, lambda _, y: xp.add(x, y), x, one)[1], one, one)[1] == 1


def test_trees_and_missing_tangents():
    def formula(xp, p):
        assert (p["b"] * xp.exp(p["b"])).tangent is None
        return {"product": p["a"][0] * p["b"], "constant": (p["b"], None)}

    values, found = jvp(np, formula, {"a": (X, X), "b": 2 * X}, {"a": (DIRECTIONS, None)})
    assert_array_equal(values["constant"][0], 2 * X)
    assert_array_equal(found["product"], DIRECTIONS * (2 * X))
    assert_array_equal(found["constant"][0], np.zeros((2, 4, 3)))


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_an_activations_derivative_is_that_of_backpropagation_at_0_too(name):
    activation, z = built_in(name, {}), np.array([-800, -10, -1, -0.0, 0, 1e-9, 10, 800])
    a, found = jvp(np, activation.value, z, np.ones_like(z))
    assert_allclose(found, activation.derivative(np, z, a) * np.ones_like(z), atol=1e-14)
    assert jvp(np, lambda xp, z: xp.maximum(0.0, z), z, np.ones_like(z))[1][4] == 0


@pytest.mark.parametrize(
    ("formula", "cause"),
    [
        (lambda xp, x: xp.sort(x), "xp.sort"),
        (lambda xp, x: xp.linalg.inv(x[:3]), "NumPy array"),
        (lambda xp, x: x * float(xp.sum(x)), "Python number"),
        (lambda xp, x: x.__setitem__(x > 0, 1), "assignment"),
        (lambda xp, x: np.tanh(x), "in place of xp"),
    ],
)
def test_an_unknown_operation_is_named(formula, cause):
    with pytest.raises(NotDifferentiable, match=cause):
        jvp(np, formula, X, DIRECTIONS)


def require_right_hessian(net, x, found):
    steps = np.diag(x.std(axis=0))
    expected = differences(lambda x: to_host(net.jacobian(x, engine="array")), x, steps, 1e-5)
    found, expected = (
        each * x.std(axis=0) for each in (found * x.std(axis=0)[:, None], np.moveaxis(expected, 0, 2))
    )
    assert_allclose(found, expected, atol=1e-6 * abs(expected).max() + 1e-9)


@every_stack
@pytest.mark.parametrize("members", [None, 2])
def test_the_hessian_of_each_layer_in_the_users_units(layers, members):
    net = anymlp.MLP.from_layers(3, layers, members=members, dtype="float64", seed=0)
    x = X * [1e-3, 1, 50] + [0, 5, 0]
    net.fit(x, X[:, :1] * np.arange(1, 1 + net.sizes[-1]) * 100, epochs=1, engine="array")
    require_right_hessian(net, x, net.hessian(x, engine="array"))


@pytest.mark.parametrize("name", [*ACTIVATIONS, "softmax", "exp"])
@pytest.mark.filterwarnings("ignore:.* is piecewise linear")
def test_the_hessian_of_each_activation_and_output(name):
    hidden = name if name in ACTIVATIONS else "tanh"
    net = anymlp.MLP([3, 4, 2], activation=hidden, output=name, dtype="float64", seed=0)
    net.fit(X, X[:, :2] / X[:, :2].sum(axis=1, keepdims=True), epochs=1, engine="array")
    require_right_hessian(net, X, net.hessian(X, engine="array"))


def test_the_hessian_is_the_same_on_each_backend_and_engine(setup):
    if setup.backend == "jax":
        pytest.skip("JAX compiles each operation of each shape, so it gets one test under jit")
    layers, options = EVERYTHING, {"members": 2, "output": "softmax", "standardize": False}
    net = setup.from_layers(3, layers, **options)
    expected = anymlp.MLP.from_layers(3, layers, dtype="float64", seed=0, **options).hessian(
        X, engine="array"
    )
    assert_allclose(to_host(net.hessian(setup.array(X), engine=setup.engine)), expected, atol=1e-13)
    if setup.engine == "compiled":  # in pieces, and then by the quick path
        many = np.tile(X, (200, 1))
        assert_allclose(net.hessian(many, engine="compiled")[-4:], expected, atol=1e-13)
        assert_allclose(net.hessian(X, engine="compiled"), expected, atol=1e-13)


def test_every_derivative_compiles():
    """An activation and a layer of the user's own, which call all that the recorder has."""

    def everything(xp, z):
        x = 0.5 + 0.3 * xp.tanh(z)
        return sum(elementwise(name)(xp, x) for name in FUNCTIONS) + SHAPING["operators"](xp, x)

    own = anymlp.Activation("everything", everything, lambda xp, z, a: everything(xp, z), exact=False)
    net = anymlp.MLP.from_layers(3, [Gated(2), Activate(own)], standardize=False, dtype="float64", seed=0)
    assert_allclose(net.hessian(X, engine="compiled"), net.hessian(X, engine="array"), 1e-10)


def test_the_hessian_matches_jax():
    jax = pytest.importorskip("jax")
    net = anymlp.MLP([3, 5, 2], activation="gelu", dtype="float64", seed=0)
    net.fit(X * 7, X[:, :2] * 30, epochs=1, engine="array")
    (first, last), (c, d) = net.weights, net.biases
    expected = jax.jit(jax.vmap(jax.hessian(lambda x: last @ jax.nn.gelu(first @ x + c) + d)))(X * 7)
    assert_allclose(net.hessian(X * 7, engine="array"), expected, 1e-10)
