import copy

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression

import anymlp
from anymlp.backends import to_host
from anymlp.solvers.line_search import Trial, strong_wolfe
from tests.support import flat, named, parameters

CURVES = {
    "far": (lambda t: (t - 300) ** 2, lambda t: 2 * (t - 300)),
    "near": (lambda t: (t - 1e-5) ** 2, lambda t: 2 * (t - 1e-5)),
    "flat tail": (lambda t: -t / (t * t + 2), lambda t: (t * t - 2) / (t * t + 2) ** 2),
    "wavy": (lambda t: np.sin(40 * t + 3) + t * t, lambda t: 40 * np.cos(40 * t + 3) + 2 * t),
    "wall": (lambda t: (t - 0.02) ** 2 if t < 0.03 else np.nan, lambda t: 2 * (t - 0.02)),
}


@pytest.mark.parametrize("name", CURVES)
def test_the_line_search_meets_the_strong_wolfe_conditions(name):
    value, slope = CURVES[name]
    found = strong_wolfe(lambda t: Trial(t, value(t), slope(t)), Trial(0.0, value(0), slope(0)), 1.0)
    assert value(found.length) <= value(0) + 1e-4 * found.length * slope(0)
    assert abs(slope(found.length)) <= 0.9 * abs(slope(0))


def test_it_finds_the_optimum_of_a_convex_loss(setup, linear):
    X, _, k = linear
    net = setup.net([3, 3], output="softmax", standardize=False)
    history = setup.fit(net, X, k, solver=anymlp.LBFGS(tolerance=1e-7), l2=1 / 60)
    assert history.stop_reason == "converged"
    assert (np.diff(history.loss) <= 0).all()
    assert_allclose(flat(net.weights), LogisticRegression(tol=1e-10).fit(X, k).coef_.ravel(), atol=1e-4)


def test_it_keeps_pace_with_scipy(fast_setup, linear):
    X, y = linear[0], np.sin(linear[1])
    net = fast_setup.net([3, 6, 1], activation="tanh", standardize=False)

    def loss_and_gradient(w):
        first, second, *biases = np.split(w, [18, 24, 30])
        other = anymlp.MLP.from_weights([first.reshape(6, 3), second[None]], biases, activation="tanh")
        value, weights, biases = other.loss_and_gradient(X, y, l2=1e-3)
        return value, flat([*weights, *biases])

    theirs = []
    minimize(
        loss_and_gradient,
        parameters(net),
        jac=True,
        method="L-BFGS-B",
        callback=lambda intermediate_result: theirs.append(intermediate_result.fun),
        options={"maxiter": 100},
    )
    ours = fast_setup.fit(net, X, y, solver=anymlp.LBFGS(), l2=1e-3).loss
    assert_allclose(ours[:5], theirs[:5], rtol=1e-6)
    assert ours[-1] < 1.1 * theirs[-1]


@pytest.mark.parametrize("solver", [anymlp.LBFGS(memory=3), anymlp.LevenbergMarquardt()], ids=["lbfgs", "lm"])
class TestEverySearch:
    def test_float32_is_kept_and_there_is_a_curve(self, fast_setup, linear, solver):
        net = fast_setup.net([3, 5, 1], activation="tanh", dtype="float32")
        history = fast_setup.fit(net, *linear[:2], solver=solver, epochs=30)
        assert parameters(net).dtype == np.float32
        assert history.loss[-1] < history.loss[0] / 100

    def test_short_fits_make_a_long_one_also_through_files(self, fast_setup, linear, solver, tmp_path):
        whole = fast_setup.net([3, 5, 1], activation="tanh")
        parts, resumed = copy.deepcopy(whole), copy.deepcopy(whole)
        expected = fast_setup.fit(whole, *linear[:2], solver=solver, epochs=6).loss
        for epochs in (2, 4, 6):
            fast_setup.fit(parts, *linear[:2], solver=solver, epochs=2)
            parts.save(tmp_path / "model")
            parts = anymlp.load(tmp_path / "model", fast_setup.backend)
            net = copy.deepcopy(resumed)
            history = fast_setup.fit(
                net, *linear[:2], solver=solver, epochs=epochs, checkpoint=tmp_path / "run"
            )
        assert history.loss == expected
        assert_array_equal(parameters(parts), parameters(whole))
        assert_array_equal(parameters(net), parameters(whole))

    def test_early_stopping_keeps_the_best_iteration(self, linear, solver):
        X, y = linear[0], linear[1] + np.random.default_rng(0).normal(size=60)
        net = anymlp.MLP([3, 20, 1], activation="tanh", standardize=False, dtype="float64", seed=0)
        history = net.fit(
            X[:30], y[:30], solver=solver, validation=(X[30:], y[30:]), patience=4, engine="array"
        )
        assert history.stop_reason == "early_stopping"
        assert net.loss_and_gradient(X[30:], y[30:])[0] == pytest.approx(min(history.validation_loss))

    def test_what_it_cannot_do_is_refused(self, linear, solver):
        with pytest.raises(ValueError, match="cannot use dropout"):
            anymlp.MLP([3, 4, 1]).fit(*linear[:2], solver=solver, dropout=0.1)
        with pytest.raises(ValueError, match="cannot train members"):
            anymlp.MLP([3, 4, 1], members=2).fit(*linear[:2], solver=solver)

    def test_a_loss_that_overflows_at_the_start_is_an_error(self, linear, solver):
        net = anymlp.MLP([3, 4, 1], standardize=False, dtype="float64", seed=0)
        with pytest.raises(anymlp.DivergenceError, match="scaling"):
            net.fit(linear[0] * 1e200, linear[1], solver=solver, engine="array")


def test_a_step_follows_the_dense_bfgs_matrix_of_its_memory(setup, linear):
    net, solver = setup.net([3, 4, 1], activation="tanh", standardize=False), anymlp.LBFGS(memory=3)
    setup.fit(net, *linear[:2], solver=solver, epochs=8)
    memory, before = [*map(to_host, net._model.state.solver.vectors)], named(net)
    gradient = flat(net.parameter_gradients(*linear[:2], engine="array")[1].values())
    identity = np.eye(len(before))
    inverse = identity * (memory[-2] @ memory[-1]) / (memory[-1] @ memory[-1])
    for s, y in zip(memory[::2], memory[1::2], strict=True):
        turn = identity - np.outer(s, y) / (s @ y)
        inverse = turn @ inverse @ turn.T + np.outer(s, s) / (s @ y)
    setup.fit(net, *linear[:2], solver=solver, epochs=1)
    step, direction = named(net) - before, -inverse @ gradient
    assert_allclose(step / np.linalg.norm(step), direction / np.linalg.norm(direction), atol=1e-9)


def test_evaluations_can_be_limited(linear):
    history = anymlp.MLP([3, 4, 1], seed=0).fit(*linear[:2], solver=anymlp.LBFGS(max_evaluations=8))
    assert history.stop_reason == "max_evaluations"
    assert len(history.loss) < 8
