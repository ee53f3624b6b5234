"""Muon, against a loop in NumPy and against the singular value decomposition."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.solvers.muon import orthogonalize
from tests.support import Setup, named

ARRAY = Setup("numpy", None, "array")


@pytest.mark.parametrize("shape", [(12, 5), (5, 12), (1, 7), (7, 1), (1, 1)])
def test_it_keeps_the_singular_vectors_and_brings_the_values_near_1(shape):
    random, count = np.random.default_rng(0), min(shape)
    u, _, vt = np.linalg.svd(random.normal(size=shape), full_matrices=False)
    matrix = u * np.geomspace(1, 0.1, count) @ vt
    small, large, zero = orthogonalize(np, np.stack([1e-5 * matrix, 1e5 * matrix, 0 * matrix]))
    values = u.T @ large @ vt.T
    assert_allclose(values, np.diag(np.diag(values)), atol=1e-10)
    assert_allclose(np.diag(values), 1, atol=0.4)
    assert_allclose(small, large, atol=1e-4)
    assert not zero.any()


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_rounding_in_float32_adds_no_direction_to_a_matrix_of_low_rank(size):
    random = np.random.default_rng(0)
    matrix = (size * random.normal(size=(200, 2)) @ random.normal(size=(2, 128))).astype(np.float32)
    values = np.linalg.svd(orthogonalize(np, matrix), compute_uv=False)
    assert_allclose(values[:2], 1, atol=0.4)
    assert values[2] < 0.01


def reference(net, X, y, solver, steps):
    """Muon on the hidden matrices, and AdamW on all else. Its matrices have the usual (outputs, inputs)."""
    p, last = net.parameters, f"weights.{len(net.sizes) - 2}"
    m, v = (dict.fromkeys(p, 0) for _ in "mv")
    for t in range(1, steps + 1):
        for name, g in net.parameter_gradients(X, y, engine="array")[1].items():
            if name.startswith("weights") and name != last:
                m[name] = solver.momentum * m[name] + g  # its size does not matter
                step = orthogonalize(np, (g + solver.momentum * m[name]).T)
                step = step.T * np.sqrt(max(1, step.shape[0] / step.shape[1]))
            else:
                m[name], v[name] = 0.9 * m[name] + 0.1 * g, 0.999 * v[name] + 0.001 * g**2
                step = (
                    solver.adam_factor
                    * np.sqrt(1 - 0.999**t)
                    / (1 - 0.9**t)
                    * m[name]
                    / (np.sqrt(v[name]) + 1e-8)
                )
            p[name] = p[name] - solver.rate * (
                step + name.startswith("weights") * solver.weight_decay * p[name]
            )
        net.set_parameters(p)
    return named(net)


def test_it_steps_as_a_plain_loop_does_on_tall_wide_and_one_row_matrices(setup, linear):
    X, y = linear[0][:, :1], linear[1]
    sizes = [1, 3, 1] if setup.backend == "jax" else [1, 3, 6, 2, 1]  # each shape takes JAX many compilations
    net, plain = (each.net(sizes, activation="tanh", standardize=False) for each in (setup, ARRAY))
    solver = anymlp.Muon(0.03, momentum=0.8, adam_factor=0.2, weight_decay=0.1)
    setup.fit(net, X, y, solver=solver, epochs=4)
    assert_allclose(named(net), reference(plain, X, y, solver, 4), atol=1e-7)


def test_members_step_each_with_their_own_rate(fast_setup, linear):
    net = fast_setup.net([3, 5, 4, 1], layer_norm=True, members=2, standardize=False)
    singles = [net.member(k).to("numpy") for k in range(2)]
    fast_setup.fit(net, *linear[:2], solver=anymlp.Muon([0.01, 0.05]), epochs=3)
    for k, rate in enumerate([0.01, 0.05]):
        assert_allclose(
            named(net.member(k)), reference(singles[k], *linear[:2], anymlp.Muon(rate), 3), atol=1e-7
        )


def test_a_gradient_of_0_changes_nothing_and_the_state_is_saved(fast_setup, linear):
    X, y, _ = linear
    net = fast_setup.net([3, 4, 1], standardize=False, dtype="float32")
    before = named(net)
    net.backward(X, np.zeros((60, 1)), solver="muon", engine=fast_setup.engine)
    assert_array_equal(named(net), before)
    net.backward(X, y[:, None], solver="muon", engine=fast_setup.engine)
    loaded = anymlp.MLP.from_dict(net.to_dict(), fast_setup.backend)
    for each in (net, loaded):
        each.backward(X, X[:, :1], solver="muon", engine=fast_setup.engine)
    assert_array_equal(named(loaded), named(net))


@pytest.mark.parametrize("size", np.logspace(-22, -14, 9))
def test_a_vanishing_gradient_gives_no_large_step(size):
    x = size * np.random.default_rng(0).normal(size=(48, 1)) * np.random.default_rng(1).lognormal(size=48)
    with np.errstate(under="ignore"):
        assert np.linalg.norm(orthogonalize(np, x.astype(np.float32)), 2) < 1.25
