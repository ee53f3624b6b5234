"""The residuals of equations and their Jacobian, against `MLP`'s own derivatives and finite differences."""

import numpy as np
import pytest

from anymlp import Equation, backends
from anymlp.budget import Budget
from anymlp.distributed import ALONE
from anymlp.engines import make_engines
from anymlp.equations.collocation import Candidate, Collocation, SolveContext
from anymlp.equations.encoding import Encoding
from anymlp.equations.equation import Term
from anymlp.formulas.scaling import Scale
from anymlp.solvers.linear_least_squares import NormalEquations
from anymlp.surrogates.network import ScaledNetwork


def mixed(xp, u, x, y):
    a, b = u
    return a.d(x, y) * b.value + u.coefficients["k"] * xp.sin(b.d(y, y)) + x * a.d(x) ** 2 - b.d(x, x)


def only_second(xp, u, x, y):
    return u[0].d(x, x) - u[1].d(y)


def collocation(setup, residual, hidden, count):
    random, backend = np.random.default_rng(0), backends.find(setup.backend, setup.device)
    shapes = list(zip([*hidden, 2], [2, *hidden], strict=True))
    layers = [random.normal(size=s) for s in shapes], [random.normal(size=s[0]) for s in shapes]
    inputs, targets = (Scale(np.array([[1.0, -2.0]]), np.array([d])) for d in ([1.0, 3.0], [2.0, 0.5]))
    term = Term(Equation(residual, [(0, 2), (-5, 1)]), 0, 2, random)
    rows, network = term.sample(count), ScaledNetwork(*layers, "tanh", targets)
    term.probe(backends.host(), {"k": 1.0})
    context = SolveContext(
        [term],
        inputs,
        Encoding(2),
        {"k": 1.0},
        backend,
        make_engines(backend)[setup.engine],
        Budget(),
        random,
    )
    residuals = Collocation(context, Candidate(network, np.array([0.7])))
    return residuals, list(residuals.batches(term, rows, np.ones(count))), network.in_user_units(inputs), rows


@pytest.mark.parametrize(("residual", "hidden"), [(mixed, [3, 2]), (mixed, [4]), (only_second, [2, 2])])
def test_the_jacobian_agrees_with_finite_differences(fast_setup, residual, hidden):
    residuals, batches, _, _ = collocation(fast_setup, residual, hidden, 512 if residual is mixed else 9)
    flat, start, xp = residuals.flattener, residuals.start, residuals.xp
    w = flat.flatten({name: start[name] for name in residuals.trained})
    found = backends.to_host(residuals.rows(xp, start, batches))
    for direction in np.random.default_rng(1).normal(size=(2, len(w))):
        moved = (w + residuals.backend.put(h * direction) for h in (1e-6, -1e-6))
        ahead, behind = (residuals.values(start | flat.unflatten(each), batches) for each in moved)
        expected = backends.to_host(ahead - behind) / 2e-6
        np.testing.assert_allclose(found[:, :-1] @ direction, expected, rtol=1e-5, atol=1e-6)


def test_residuals_are_in_the_users_units(fast_setup):
    residuals, batches, net, X = collocation(fast_setup, mixed, [3, 2], 7)
    u, slopes = net.predict(X, engine="array"), net.jacobian(X, engine="array")
    by_x, by_y = (
        (net.jacobian(X + h, engine="array") - net.jacobian(X - h, engine="array")) / 2e-6
        for h in 1e-6 * np.eye(2)
    )
    expected = (
        by_x[:, 0, 1] * u[:, 1] + 0.7 * np.sin(by_y[:, 1, 1]) + X[:, 0] * slopes[:, 0, 0] ** 2 - by_x[:, 1, 0]
    )
    found = backends.to_host(residuals.rows(residuals.xp, residuals.start, batches))[:, -1]
    np.testing.assert_allclose(found, expected, atol=1e-7)


@pytest.mark.parametrize("backend", ["numpy", "cupy", "strict"], indirect=True)
def test_the_cholesky_solve_agrees_with_numpys_least_squares(backend):
    found, rows = (
        backends.find(backend.backend, backend.device),
        np.random.default_rng(0).normal(size=(200, 132)),
    )
    system = NormalEquations(found, ALONE, [found.put(rows)], 131, 1)
    step, _ = system.solve(found.put(np.full((131, 1), 4.0)), found.put(np.zeros((131, 1))))
    damped = np.concatenate([rows, 2 * np.eye(131, 132)])
    np.testing.assert_allclose(backends.to_host(step), np.linalg.lstsq(damped[:, :-1], -damped[:, -1:])[0])
