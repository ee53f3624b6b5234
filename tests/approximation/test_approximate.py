import math
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from examples import kolmogorov, surrogate


def fresh_error(result, f, domain):
    X = np.random.default_rng(1).uniform(*np.transpose(domain), (100_000, len(domain)))
    X = np.concatenate([X, np.transpose(domain)])
    return abs(result.network.predict(X, engine="array") - np.atleast_2d(f(*X.T)).T).max()


@pytest.mark.parametrize(
    ("f", "domain", "tolerance", "activation"),
    [
        (lambda x: 1 / (1 + 25 * x**2), [(-1, 1)], 1e-7, "tanh"),
        (lambda x, z: np.sin(x) / np.exp(z), [(-2, 2), (-3, 3)], 1e-3, "sigmoid"),
        (lambda t: 1e6 + np.sin((t - 1.7e9) / 10), [(1.7e9, 1.7e9 + 60)], 1e-6, "tanh"),
        (lambda x: (np.sin(x), 50 * x**2), [(0, 2)], 1e-5, "tanh"),
        (lambda x: np.exp(-(((x - 0.3) / 0.003) ** 2)), [(-1, 1)], 1e-2, "tanh"),
    ],
    ids=["Runge", "two inputs", "offsets", "two outputs", "narrow peak"],
)
def test_fresh_points_bear_out_the_result(f, domain, tolerance, activation):
    result = anymlp.approximate(f, domain, tolerance=tolerance, activation=activation)
    assert (result.converged, result.stop_reason) == (True, "tolerance")
    assert 0.3 * result.max_error < fresh_error(result, f, domain) <= min(tolerance, 1.05 * result.max_error)
    assert (result.network.dtype, set(result.network.activations)) == ("float64", {activation})


def test_the_network_is_an_ordinary_one(tmp_path):
    result = anymlp.approximate(np.sin, (0, 3), tolerance=1e-6)
    result.network.save(tmp_path / "sine")
    net, x = anymlp.load(tmp_path / "sine"), np.linspace(0.1, 2.9, 9)[:, None]
    by_hand = np.tanh(x @ net.weights[0].T + net.biases[0]) @ net.weights[1].T + net.biases[1]
    assert_allclose(by_hand, np.sin(x), atol=1e-6)
    assert_allclose(net.jacobian(x)[:, 0], np.cos(x), atol=1e-4)
    worst = np.array([result.worst_point])
    assert abs(net.predict(worst) - np.sin(worst)).item() == pytest.approx(result.max_error, rel=1e-3)


@pytest.mark.parametrize(
    ("f", "expected"),
    [
        (lambda x: 3, [3]),
        (lambda x: [x, 2], [0.5, 2]),
        (lambda x: np.array([x, -x]), [0.5, -0.5]),
        (lambda x: np.stack([x, -x], axis=1), [0.5, -0.5]),
        (lambda x: np.array([x] * 5), [0.5] * 5),
        (lambda x: x.__imul__(2), [1]),
    ],
)
def test_the_ways_in_which_f_can_answer(f, expected):
    result = anymlp.approximate(f, [(0, 1)], tolerance=1e-3)
    assert_allclose(result.network.predict([0.5], engine="array")[0], expected, atol=1e-3)


def test_a_jump_is_not_hidden_inside_a_steep_unit():
    result = anymlp.approximate(lambda x: np.sign(x - 0.3), [(-1, 1)], tolerance=1e-2, max_units=20)
    assert not result.converged
    assert result.max_error > 0.5
    assert_allclose(result.network.predict([-0.5, 0.8], engine="array")[:, 0], [-1, 1], atol=0.1)


def test_each_budget_ends_it_with_the_best_network():
    points = []

    def f(x):
        points.append(len(x))
        return np.sin(9 * x)

    for budget in ({"max_evaluations": 100}, {"max_units": 6}):
        points.clear()
        result = anymlp.approximate(f, [(-1, 1)], tolerance=1e-12, **budget)
        assert (result.converged, result.stop_reason) == (False, *budget)
        assert result.evaluations == sum(points) <= budget.get("max_evaluations", math.inf)
        assert sum(result.network.sizes[1:-1]) <= budget.get("max_units", math.inf)
        assert result.max_error < 0.5


def test_a_slow_function_keeps_to_the_time_limit(clock):
    def slow(x, z):
        clock.now += 1e-3 * len(x)
        return np.sin(5 * x * z)

    result = anymlp.approximate(slow, [(-1, 1)] * 2, time_limit=1)
    assert (result.converged, result.stop_reason) == (False, "time_limit")
    assert result.evaluations < 1200


def test_a_tolerance_below_rounding_ends_early():
    result = anymlp.approximate(lambda x: x * x, [(0, 1)], tolerance=1e-20)
    assert (result.converged, result.stop_reason) == (False, "stalled")
    assert result.max_error < 1e-9


@pytest.mark.parametrize(
    ("f", "domain", "error", "message"),
    [
        (lambda x: np.where(x < 1, x, np.nan), [(0, 1)], ValueError, r"NaN at the point \(1.0,\)"),
        (lambda x: x[:3], [(0, 1)], ValueError, r"shape \(3,\)"),
        (lambda x: x * 1j, [(0, 1)], TypeError, "real numbers"),
        (lambda x, z: np.max([x, z]), [(0, 1)] * 2, ValueError, "numpy.vectorize"),
        (math.sin, [(0, 1)], TypeError, "numpy.vectorize"),
        (np.sin, [(1, 0)], ValueError, r"high end of domain\[0\]"),
        (np.sin, [(0, np.inf)], ValueError, "finite"),
        (np.sin, [], ValueError, "a pair"),
    ],
)
def test_mistakes_are_named(f, domain, error, message):
    with pytest.raises(error, match=message):
        anymlp.approximate(f, domain)


def test_the_surrogate_example_finds_the_known_minimum():
    best = surrogate.find_minimum(tolerance=1e-2)
    assert_allclose([best.fun, *abs(best.x)], [-1.0316, 0.0898, 0.7126], atol=1e-2)


def test_kolmogorovs_form_learns_end_to_end():
    (size, error), (plain_size, _) = kolmogorov.compare(steps=150).values()
    assert size == 15 * 13
    assert abs(size - plain_size) <= 2
    assert error < 0.3  # the best sum of a function of each input has 0.75


@pytest.mark.parametrize(
    ("budget", "is_enough"),
    [
        ({"max_evaluations": 200}, False),
        ({"max_evaluations": 600}, False),
        ({"max_evaluations": 3000}, True),
    ],
)
def test_a_starved_check_does_not_claim_convergence(budget, is_enough):
    """The network is good each time. Only the largest budget has the points to show it."""

    def saddle(x, z):
        return np.sin(x) * z

    result = anymlp.approximate(saddle, [(-1, 1)] * 2, tolerance=3e-2, **budget)
    assert max(result.max_error, fresh_error(result, saddle, [(-1, 1)] * 2)) < 3e-2
    assert (result.converged, result.stop_reason) == (
        is_enough,
        "tolerance" if is_enough else "max_evaluations",
    )


def test_no_time_is_no_convergence():
    result = anymlp.approximate(lambda x: 3, [(-1, 1)], tolerance=1e-2, time_limit=1e-9)
    assert result.max_error < 1e-14
    assert (result.converged, result.stop_reason) == (False, "time_limit")


def error_on_a_grid(result, f, *axes):
    X = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    return abs(result.network.predict(X, engine="array")[:, 0] - f(*X.T)).max()


@pytest.mark.parametrize(
    ("tip", "edge", "tolerances"),
    [(0, 1e-4, [1e-2, 2e-2]), (1, 1, [2e-2])],
    ids=["beside", "on a face"],
)
def test_a_small_check_finds_the_tip_of_a_cone(tip, edge, tolerances):
    def cone(a, b):
        return np.sqrt((a - 1) ** 2 + (b - tip) ** 2)

    domain, near = [(0.5, 2), (edge, tip + 0.5)], np.geomspace(1e-4, 0.5, 100)
    results = [anymlp.approximate(cone, domain, tolerance=each, max_evaluations=5000) for each in tolerances]
    converged = [result for result in results if result.converged]
    assert converged
    for result in converged:
        error = error_on_a_grid(result, cone, 1 + np.r_[-near, 0, near], np.r_[edge, tip + near])
        assert error < 1.5 * result.max_error  # converged means that twice max_error is allowed


@pytest.mark.parametrize(
    "domain", [(1e-6, 1e6), (0, 1e9), (-1e8, -1e-3), (-1e8, 1e7), (1e-30, 1e30)], ids=str
)
def test_a_range_of_many_decades_is_checked_on_a_log_scale(domain):
    def hump(k):
        return abs(k) * np.exp(-abs(k))

    result = anymlp.approximate(hump, [domain], tolerance=1e-2, max_evaluations=1000, max_units=4)
    k = np.geomspace(1e-6, 1e6, 5000)
    assert result.max_error >= 0.8 * error_on_a_grid(result, hump, np.r_[-k, k].clip(*domain))


@pytest.mark.parametrize("size", [1e-14, 1e14])
def test_the_default_tolerance_follows_the_size_of_f(size):
    def rate(T):
        return size * np.exp(-3000 / T)

    result = anymlp.approximate(rate, [(300, 2000)])
    assert result.converged
    assert_allclose(result.tolerance, [1e-6 * (rate(2000) - rate(300)) / 2])
    T = np.linspace(300, 2000, 1001)
    assert_allclose(
        result.network.predict(T, engine="array")[:, 0], rate(T), rtol=0, atol=result.tolerance[0]
    )


def test_each_output_has_a_default_tolerance_of_its_own():
    def f(x):
        return 1e3 * np.sin(x), 1e-14 * np.cos(x), 7, 0

    result, x = anymlp.approximate(f, [(1, 4)]), np.linspace(1, 4, 1001)
    errors = abs(result.network.predict(x, engine="array") - np.stack(np.broadcast_arrays(*f(x)), axis=1))
    assert result.converged
    assert (errors.max(axis=0) <= [1e-3, 1e-20, 1e-11, 1e-11]).all()
    assert result.max_error == pytest.approx(errors.max(), rel=0.01)  # it stays in the units of f


def test_a_result_pickles_with_or_without_its_tolerance():
    result = anymlp.approximate(lambda x: x, [(1, 2)], tolerance=1e-2, max_evaluations=100)
    assert pickle.loads(pickle.dumps(result)).tolerance == (1e-2,)
    del vars(result)["tolerance"], vars(result)["samples"]  # as the first release wrote it
    old = vars(pickle.loads(pickle.dumps(result)))
    assert (old["tolerance"], old["samples"]) == ((), None)


@pytest.mark.parametrize(("budget", "advice"), [(1000, None), (32, "samples=result.samples")])
def test_the_message_survives_a_pickle_and_an_old_one_gets_the_advice(budget, advice):
    result = anymlp.approximate(
        abs, [(-1, 1)], tolerance=5e-2 if budget > 32 else 1e-9, max_evaluations=budget
    )
    assert pickle.loads(pickle.dumps(result)).message == result.message
    assert not advice or f"error is {result.max_error / 1e-9:.3g} times" in result.message
    del vars(result)["message"]
    old = pickle.loads(pickle.dumps(result))
    assert advice in old.message if advice else (old.converged, old.message) == (True, None)


def test_a_modest_budget_is_enough_for_an_easy_function():
    assert anymlp.approximate(np.sin, [(0, 3)], tolerance=1e-4, max_evaluations=1000).converged


def test_a_ufunc_never_takes_an_input_as_its_out_argument():
    box = [(0, 1), (0, 1)]
    with pytest.raises(TypeError, match=r"ufunc sin, which takes 1 of the domain's 2 inputs.* `out`"):
        anymlp.approximate(np.sin, box)
    result = anymlp.approximate(np.subtract, box, tolerance=1e-2)
    assert result.network.predict([[0.9, 0.2]]).item() == pytest.approx(0.7, abs=1e-2)


def test_a_network_that_overflows_only_counts_as_a_poor_one():
    def wave(x):
        return np.exp(700 * np.sin(5 * x))

    result, x = anymlp.approximate(wave, [(0, 6)], relative_tolerance=1e-2), np.linspace(0, 6, 1001)
    assert result.converged
    assert any(each.max_error > np.exp(709) for each in result.rounds)
    assert_allclose(result.network.predict(x, engine="array")[:, 0], wave(x), rtol=1e-2)
