import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.approximation.search import prefers_fixed_layer
from anymlp.backends import to_host
from anymlp.surrogates import layout


def points(domain, count=20_000):
    """Random points, some of them on the boundary."""
    low, high = np.transpose(domain)
    return low + (high - low) * np.random.default_rng(1).uniform(-0.02, 1.02, (count, len(low))).clip(0, 1)


@pytest.mark.parametrize(
    ("f", "domain", "tolerance", "activation"),
    [
        (lambda x: np.cos(20 * x) / (2 + x), [(-1, 3)], 1e-12, "tanh"),
        (lambda x: x + 1 / np.cosh(300 * (x - 0.4)), [(0, 1)], 1e-12, "sigmoid"),
        (lambda x, z: np.cos(x * z) + z, [(0, 2), (-1, 1)], 1e-10, "tanh"),
        (lambda a, b, c: np.sin(a + b * c), [(0, 1)] * 3, 1e-7, "tanh"),
    ],
    ids=["waves", "narrow peak", "two inputs", "three inputs"],
)
def test_the_error_near_rounding_holds_on_both_engines(f, domain, tolerance, activation):
    result, X = anymlp.approximate(f, domain, tolerance=tolerance, activation=activation), points(domain)
    assert result.converged
    assert result.network.activations == (activation,)
    assert result.network.sizes[1] < 800  # an even row would need thousands for the peak
    for engine in ("array", "compiled"):
        error = abs(result.network.predict(X, engine=engine)[:, 0] - f(*X.T)).max()
        assert error <= min(tolerance, 1.5 * result.max_error)


def test_a_cast_that_would_spoil_the_outputs_is_refused():
    def wave(x, z):
        return np.sin(x) / np.exp(z)

    with pytest.raises(ValueError, match=r"weights that cancel.* max_units="):
        anymlp.approximate(wave, [(-2, 2), (-3, 3)], tolerance=1e-9, check_points=32).network.to(
            dtype="float32"
        )
    wide = anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-12).network  # its weights are small
    small = anymlp.approximate(np.log, [anymlp.Log(0.5, 3)], tolerance=1e-3, max_units=6).network
    for net in (wide, small):
        x = np.linspace(0.5, 3, 99)
        assert_allclose(
            *(each.predict(x, engine="array") for each in (net.to(dtype="float32"), net)), atol=1e-4
        )


def test_a_kink_gets_units_of_its_own():
    result = anymlp.approximate(lambda x: abs(x - 0.3), [(-1, 1)], tolerance=2e-5)
    x = 0.3 + np.outer([-1, 0, 1], np.geomspace(1e-9, 0.7, 2000)).ravel()
    assert result.converged
    assert abs(result.network.predict(x, engine="array")[:, 0] - abs(x - 0.3)).max() < 1.1 * result.max_error


def test_a_small_network_is_preferred_and_can_be_demanded():
    def hidden(tolerance, **options):
        return anymlp.approximate(np.arctan, [(-4, 4)], tolerance=tolerance, **options).network.sizes[1:-1]

    assert hidden(1e-4)[0] <= 11
    assert hidden(1e-12)[0] > 30
    assert len(hidden(1e-12, hidden_layers=2, max_evaluations=32)) == 2


@pytest.mark.parametrize(
    ("trained", "fixed", "inputs", "size_ratio", "expected"),
    [
        pytest.param([], [], 1, 1, False, id="training begins"),
        pytest.param([1e3, 100], [], 1, 1, False, id="within reach of the quick rounds"),
        pytest.param([1e9], [], 1, 1, True, id="beyond them"),
        pytest.param([100] * 5, [], 2, 9, True, id="they are over"),
        pytest.param([100] * 5, [900, 90, 9], 2, 9, True, id="smooth"),
        pytest.param([100] * 5, [90, 60, 40], 2, 9, False, id="a kink"),
        pytest.param([100] * 5, [90, 60, 40], 1, 9, True, id="a kink that patches can resolve"),
        pytest.param([100] * 5, [90, 60, 40], 2, 1, True, id="the fixed layer is still small"),
    ],
)
def test_the_choice_of_the_next_round(trained, fixed, inputs, size_ratio, expected):
    assert prefers_fixed_layer(trained, fixed, inputs, True, size_ratio) == expected


def test_a_kink_is_not_assumed_while_nothing_is_resolved():
    assert prefers_fixed_layer([900] * 5, [900, 800, 700], 2, False, 9)


def test_a_fixed_layer_spans_a_smooth_function():
    (weights, biases), x = layout.even_layer(1, 60), np.cos(np.linspace(0, np.pi, 180))[:, None]
    w = layout.ridge_solution(np, np.tanh(x @ weights.T + biases), np.exp(x))
    x = np.linspace(-1, 1, 1001)[:, None]
    assert_allclose(np.tanh(x @ weights.T + biases) @ w, np.exp(x), rtol=0, atol=1e-12)


def test_it_fits_on_any_backend(backend):
    if backend.backend == "jax":
        pytest.skip("JAX compiles each operation anew for each round's shapes, which takes ten seconds")
    if not anymlp.backends.find(backend.backend).has_float64:
        with pytest.raises(ValueError, match="float64"):
            anymlp.approximate(np.sin, [(0, 1)], backend=backend.backend)
        return

    def f(x):
        return np.sin(12 * x), 2 + x

    tolerances = {"tolerance": 1e-11, "relative_tolerance": [0, 1e-11]}
    result, x = anymlp.approximate(f, [(0, 2)], backend=backend.backend, **tolerances), np.linspace(0, 2, 99)
    assert result.converged
    assert result.network.backend == anymlp.MLP([1, 1], backend=backend.backend).backend
    assert_allclose(to_host(result.network.predict(x)), np.transpose(f(x)), rtol=1e-11, atol=1e-11)


@pytest.mark.parametrize("options", [{"tolerance": 0.1}, {"max_evaluations": 32}], ids=["rounds", "scarce"])
def test_the_network_lies_on_the_device(options):
    xp = pytest.importorskip("array_api_strict")
    device = xp.Device("device1")
    result = anymlp.approximate(np.sin, [(0, 1)], check_points=32, backend=xp, device=device, **options)
    assert result.network.weights[0].device == device
    assert result.max_error < 0.05


def test_a_wrong_device_is_refused_before_f_is_called():
    with pytest.raises(ValueError, match="cannot use the device 'gpu'"):
        anymlp.approximate(lambda x: 1 / 0, [(0, 1)], device="gpu")
