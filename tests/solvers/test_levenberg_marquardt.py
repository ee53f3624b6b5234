import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp import LevenbergMarquardt
from anymlp.distributed import ALONE
from anymlp.formulas.least_squares import ValueResiduals, residuals_and_jacobian
from anymlp.formulas.objective import Examples
from anymlp.solvers.linear_least_squares import NormalEquations, QRFactor
from anymlp.trees import Flattener
from tests.support import flat, parameters

GRID = np.linspace(-1, 1, 100)[:, None]


def rmse(net, X, y):
    return np.sqrt(np.mean((net.to("numpy").predict(X, engine="array") - y) ** 2))


@pytest.mark.parametrize("form", [{}, {"output": "softmax"}, {"layer_norm": True, "residual": True}])
def test_the_jacobian_and_the_bend_match_finite_differences(linear, form):
    random = np.random.default_rng(0)
    net = anymlp.MLP([3, 4, 4, 2], activation="tanh", dtype="float64", standardize=False, seed=0, **form)
    batch = Examples(linear[0][:7], random.random((7, 2)), random.random((7, 1)))
    layout = Flattener(np, net._model.state.parameters)
    w = layout.flatten(net._model.state.parameters)

    def r(w):
        net.set_parameters(layout.unflatten(w))
        return ((net.predict(batch.x, engine="array") - batch.y) * np.sqrt(batch.sample_weights)).T

    found, slopes = residuals_and_jacobian(np, net._model.architecture, layout.unflatten(w), batch)
    expected = np.stack([(r(w + step) - r(w - step)) / 2e-6 for step in 1e-6 * np.eye(len(w))], axis=-1)
    assert_allclose(found, r(w))
    assert_allclose(
        np.concatenate([each.reshape(2, 7, -1) for each in slopes.values()], axis=-1), expected, atol=1e-8
    )
    s = 0.1 * random.normal(size=len(w))
    path = [layout.unflatten(v) for v in (w - s, w, w + s)]
    bend = ValueResiduals(net._model.architecture, has_target_weights=False).geodesic_rhs(np, path, batch)
    assert_allclose(
        layout.flatten(bend), np.tensordot(r(w - s) - 2 * r(w) + r(w + s), expected, 2), atol=1e-8
    )


@pytest.mark.parametrize("method", [NormalEquations, QRFactor])
@pytest.mark.parametrize("rows", [3, 40])
def test_blocks_of_rows_give_the_damped_solution(backend, method, rows):
    random, place = np.random.default_rng(0), backend.place
    J, r, damping, pull = (
        random.normal(size=(rows, 5)),
        random.normal(size=(rows, 1)),
        *random.random((2, 5, 1)),
    )
    linear = method(place, ALONE, map(backend.array, np.array_split(np.hstack([J, r]), 3)), 5, rows)
    s, inverse = linear.solve(backend.array(damping), backend.array(pull))
    matrix = J.T @ J / rows + np.diag(damping[:, 0])
    expected = np.linalg.solve(matrix, -J.T @ r / rows - pull)
    assert_allclose(flat([s, inverse(backend.array(pull))]), flat([expected, np.linalg.solve(matrix, pull)]))
    assert float(linear.gain(s)) == pytest.approx(np.mean(r**2 - (J @ expected + r) ** 2) / 2)


def test_a_linear_network_finds_the_weighted_ridge_solution(setup, linear):
    random, X = np.random.default_rng(0), linear[0]
    y, weights = random.normal(size=(60, 2)), random.random(60) * (np.arange(60) > 4)
    net = setup.net([3, 2], standardize=False)
    history = setup.fit(net, X, y, sample_weight=weights, l2=0.1, solver=LevenbergMarquardt())
    ones, shares = np.c_[X, np.ones(60)], weights[:, None] / weights.sum()
    expected = np.linalg.solve(ones.T @ (shares * ones) + np.diag([0.1, 0.1, 0.1, 0]), ones.T @ (shares * y))
    assert_allclose(parameters(net), flat([expected[:3].T, expected[3]]), atol=1e-7)
    assert history.stop_reason == "converged"
    assert history.loss[-1] == pytest.approx(net.loss_and_gradient(X, y, sample_weight=weights, l2=0.1)[0])


@pytest.mark.parametrize("seed", range(3))
def test_ten_units_fit_a_sine(fast_setup, seed):
    net, y = fast_setup.net([1, 10, 1], activation="tanh", seed=seed), np.sin(2 * np.pi * GRID)
    fast_setup.fit(net, GRID, y, solver=LevenbergMarquardt())
    assert rmse(net, GRID, y) < 1e-5


def test_depth_several_outputs_and_labels(backend, linear):
    net = backend.net([3, 4, 4, 3], activation="tanh", output="softmax")
    history = net.fit(linear[0], linear[2], loss="squared_error", solver=LevenbergMarquardt(), epochs=15)
    assert history.loss[-1] < 0.02


def test_a_duplicated_column_and_more_weights_than_rows(fast_setup):
    X, y = np.tile(GRID[::10], 2), np.sin(3 * GRID[::10])
    net = fast_setup.net([2, 30, 1], activation="tanh")
    assert fast_setup.fit(net, X, y, solver=LevenbergMarquardt(), epochs=300).stop_reason == "converged"
    assert rmse(net, X, y) < 1e-12


@pytest.mark.parametrize("failure", ["raises", "NaN", "nonsense"])
def test_a_failed_solve_raises_the_damping(monkeypatch, failure):
    solve, calls = np.linalg.solve, iter(range(10**6))

    def unreliable(matrix, right):
        if next(calls) % 17:  # a trial takes six
            return solve(matrix, right)
        if failure == "raises":
            raise np.linalg.LinAlgError
        return np.full_like(right, np.nan if failure == "NaN" else 1e3)

    net, y = anymlp.MLP([1, 6, 1], activation="tanh", dtype="float64", seed=0), np.sin(2 * GRID)
    monkeypatch.setattr(net._model.backend.xp.linalg, "solve", unreliable)
    history = net.fit(GRID, y, solver=LevenbergMarquardt(), engine="array")
    assert (np.diff(history.loss) <= 0).all()
    assert rmse(net, GRID, y) < 1e-3


def test_memory_does_not_grow_with_the_rows():
    X = np.random.default_rng(0).normal(size=(100_000, 2))
    tracemalloc.start()
    anymlp.MLP([2, 50, 1], seed=0).fit(X, X[:, 0], solver=LevenbergMarquardt(), epochs=1, engine="array")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.6 * len(X) * 201 * 8  # the whole Jacobian


def test_the_evidence_rule_tames_an_oversized_network():
    X, errors = GRID[::2], []
    y = np.sin(2 * np.pi * X) + 0.1 * np.random.default_rng(0).normal(size=X.shape)
    for evidence in (False, True):
        net = anymlp.MLP([1, 30, 1], activation="tanh", dtype="float64", seed=0)
        history = net.fit(X, y, solver=LevenbergMarquardt(evidence=evidence), engine="array")
        errors.append(rmse(net, GRID, np.sin(2 * np.pi * GRID)))
    assert errors[1] < 0.07 < 0.08 < errors[0]  # the noise is 0.1
    assert 1e-6 < history.l2 < 1e-3


def test_refusals_suggest_what_to_do(linear):
    with pytest.raises(ValueError, match=r"41,201 parameters are too many.*LBFGS or Adam"):
        anymlp.MLP([3, 200, 200, 1]).fit(*linear[:2], solver=LevenbergMarquardt())
    with pytest.raises(ValueError, match="needs loss='squared_error'"):
        anymlp.MLP([3, 1]).fit(*linear[:2], loss="huber", solver=LevenbergMarquardt())
    with pytest.raises(ValueError, match="leave out l2"):
        anymlp.MLP([3, 1]).fit(*linear[:2], l2=0.1, solver=LevenbergMarquardt(evidence=True))


@pytest.mark.parametrize("solver", ["lm", "lbfgs"])
def test_a_stop_at_a_kink_is_not_called_convergence(solver):
    def fit(activation, y):
        net = anymlp.MLP([1, 4, 1], activation=activation, seed=0)
        return net.fit(np.linspace(0, 1, 100), y, solver=solver, epochs=3000, engine="array")

    wave = np.sin(np.linspace(0, 2 * np.pi, 100))
    own = anymlp.Activation("own", lambda xp, z: xp.maximum(z, 0.0), lambda xp, z, a: z > 0)
    for history in (fit("relu", wave), fit(own, wave)):
        assert history.stop_reason == "stalled"
        assert "smooth activation, such as 'tanh'" in history.message in repr(history)
    for history in (fit("tanh", wave), fit("relu", np.ones(100))):
        assert (history.stop_reason, history.message) == ("converged", None)
