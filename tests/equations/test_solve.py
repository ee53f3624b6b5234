"""`solve`, against known solutions."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.special import ellipj

import anymlp
from anymlp import Equation, solve
from anymlp.equations import networks
from tests.equations.conftest import DECAY, largest_error


@pytest.mark.parametrize("backend", ["numpy", "cupy", "torch"], indirect=True)
def test_it_runs_on_other_backends(backend):
    result = solve(DECAY, backend=backend.backend, device=backend.device, tolerance=1e-3)
    assert (result.stop_reason, result.network.backend) == ("tolerance", backend.backend)
    assert largest_error(result, lambda t: np.exp(-t), (0, 2)) < 1e-3


@pytest.mark.parametrize("size", [1, 1e-12, 1e9])
def test_poisson_in_any_units(size):
    def exact(x, y):
        return size * np.sin(np.pi * x) * np.sin(np.pi * y / 1000)

    def poisson(xp, u, x, y):
        return u.d(x, x) + 1e6 * u.d(y, y) + 2 * np.pi**2 * exact(x, y)

    side = np.linspace(0, 1, 40)
    edge = pd.DataFrame({"x": np.tile(side, 2), "y": np.repeat([0, 1000], 40)})
    walls = [Equation(lambda xp, u, x, y: u.value, [end, (0, 1000)]) for end in (0, 1)]
    equations = [
        Equation(poisson, [(0, 1), (0, 1000)]),
        Equation(lambda xp, u, x, y: u.value, points=edge),
        *walls,
    ]
    result = solve(equations, tolerance=1e-5)
    assert result.stop_reason == "tolerance"
    assert largest_error(result, exact, (0, 1), (0, 1000)) < 1e-5


def test_a_small_change_on_a_large_offset_in_si_units():
    """A wall of 2 mm that is heated inside, held at 300 K, and cooled by air."""
    equations = [
        Equation(lambda xp, u, x: 45 * u.d(x, x) + 1e6, [(0, 0.002)]),
        Equation(lambda xp, u, x: u.value - 300, [0]),
        Equation(lambda xp, u, x: 45 * u.d(x) + 20 * (u.value - 290), [0.002]),
    ]
    slope = (1e6 * 0.002 + 20 * (1e6 * 0.002**2 / 90 - 10)) / (45 + 20 * 0.002)
    assert largest_error(solve(equations), lambda x: 300 + slope * x - 1e6 * x**2 / 90, (0, 0.002)) < 1e-7


def test_a_pendulum_is_followed_over_several_swings():
    equations = [
        Equation(lambda xp, u, t: u.d(t, t) + xp.sin(u.value), [(0, 25)]),
        Equation(lambda xp, u, t: u.value, [0]),
        Equation(lambda xp, u, t: u.d(t) - 1.8, [0]),
    ]
    assert largest_error(solve(equations), lambda t: 2 * np.arcsin(0.9 * ellipj(t, 0.81)[0]), (0, 25)) < 1e-6


def test_a_system_whose_outputs_have_different_units():
    equations = [
        Equation(lambda xp, u, t: u[0].d(t) - 1e8 * u[1].value, [(0, 5)]),
        Equation(lambda xp, u, t: u[1].d(t) + 1e-8 * u[0].value, [(0, 5)]),
        Equation(lambda xp, u, t: u[0].value - 1e3, [0]),
        Equation(lambda xp, u, t: u[1].value, [0]),
    ]
    result = solve(equations, outputs=2)
    assert largest_error(result, lambda t: [1e3 * np.cos(t), -1e-5 * np.sin(t)], (0, 5)) < 1e-7


@pytest.mark.parametrize("noise", [0, 0.3])
def test_coefficients_agree_with_a_fit_of_the_exact_solution(noise):
    from scipy.optimize import curve_fit

    def exact(t, k, air):
        return air + (360 - air) * np.exp(-k * t)

    times = np.linspace(60, 3000, 25)
    seen = exact(times, 1.2e-3, 293) + np.random.default_rng(0).normal(0, noise, 25)
    equations = [
        Equation(
            lambda xp, u, t: u.d(t) + u.coefficients["k"] * (u.value - u.coefficients["air"]), [(0, 3000)]
        ),
        Equation(lambda xp, u, t: u.value - 360, [0]),
        Equation(lambda xp, u, t, measured: u.value - measured, points=times, data=seen),
    ]
    result = solve(equations, coefficients={"k": 1e-2, "air": 270})
    assert result.stop_reason == "tolerance"
    expected = curve_fit(exact, times, seen, (1e-3, 290), method="trf")[0]
    np.testing.assert_allclose(list(result.coefficients.values()), expected, rtol=1e-5)
    assert result.residuals[2] == pytest.approx(noise, rel=0.3, abs=1e-5)


def test_a_deep_network_serves_four_inputs():
    box = [(0, 1)] * 4
    equations = [
        Equation(lambda xp, u, a, b, c, t: u.d(t) + u.value, box),
        Equation(lambda xp, u, a, b, c, t: u.value - a - b * c, [*box[:3], 0]),
    ]
    result = solve(equations, tolerance=1e-3)
    assert len(result.network.sizes) > 3
    assert largest_error(result, lambda a, b, c, t: (a + b * c) * np.exp(-t), *box) < 3e-3


def test_a_logarithm_of_the_unknown_gets_a_start_in_its_domain():
    growth = Equation(lambda xp, u, t: u.d(t) + u.value * xp.log(u.value), [(0, 2)])
    result = solve([growth, Equation(lambda xp, u, t: u.value - 0.2, [0])])
    assert largest_error(result, lambda t: 0.2 ** np.exp(-t), (0, 2)) < 1e-7


def test_residuals_are_those_of_the_returned_network():
    result = solve(
        [Equation(lambda xp, u, t: 1e4 * (u.d(t) - abs(t - 1)), [(0, 2)]), DECAY[1]], tolerance=0.05
    )
    t = 1 - np.cos(np.linspace(0, np.pi, 1000))
    expected = np.sqrt(
        np.mean((1e4 * (result.network.jacobian(t, engine="array")[:, 0, 0] - abs(t - 1))) ** 2)
    )
    assert result.residuals[0] == pytest.approx(expected, rel=0.3)


def test_a_result_repeats_and_pickles():
    first, again = solve(DECAY), pickle.loads(pickle.dumps(solve(DECAY)))
    assert (again.residuals, again.stop_reason) == (first.residuals, "tolerance")
    np.testing.assert_array_equal(again.network.weights[1], first.network.weights[1])


@pytest.mark.usefixtures("short_search")
def test_equations_that_contradict_each_other_are_unmet():
    result = solve([*DECAY, Equation(lambda xp, u, t: u.value - 2, [0])])
    assert (result.stop_reason, result.error) == ("unmet", (np.inf,))
    assert "contradict" in result.message


def test_the_time_limit_leaves_a_network():
    result = solve(DECAY, time_limit=1e-9)
    assert (result.stop_reason, result.converged, result.error) == ("time_limit", False, (np.inf,))
    assert result.network.predict([0.0]).item() == pytest.approx(1, abs=1e-3)


def interrupted_decay(call):
    """Press Ctrl-C in this call of the residual, and return the exception's result."""
    calls = itertools.count()

    def decay(xp, u, t):
        if next(calls) == call:
            raise KeyboardInterrupt
        return u.d(t) + u.value

    with pytest.raises(KeyboardInterrupt) as caught:
        solve([Equation(decay, [(0, 2)]), DECAY[1]], tolerance=1e-30)
    return caught.value.result


@pytest.mark.parametrize("call", [12, 20, 60])
def test_ctrl_c_raises_with_the_best_network(call):
    result = interrupted_decay(call)
    assert result.stop_reason == "interrupted"
    assert largest_error(result, lambda t: np.exp(-t), (0, 2)) < 1e-2


@pytest.mark.parametrize("call", [0, 2])
def test_ctrl_c_before_the_first_network_has_no_result(call):
    assert interrupted_decay(call) is None


@pytest.mark.parametrize(
    ("units", "limit"),
    [((40, 80), 10), ((40, 80), 300), ((40,), 300)],
    ids=["a fixed layer", "marching", "a deep network"],
)
def test_each_stage_keeps_to_the_time_limit(clock, monkeypatch, units, limit):
    monkeypatch.setitem(networks.FIXED_UNITS, 1, units)

    def pendulum(xp, u, t):
        clock.now += 1
        return u.d(t, t) + xp.sin(u.value)

    starts = [Equation(lambda xp, u, t: u.value, [0]), Equation(lambda xp, u, t: u.d(t) - 1.8, [0])]
    result = solve([Equation(pendulum, [(0, 25)]), *starts], time_limit=limit)
    assert result.stop_reason == "time_limit"
    assert 0.9 * limit <= result.seconds < limit + 15  # the calls of one iteration, and of the check after it


def test_progress(capsys):
    solve(DECAY, progress=True)
    assert "%|" in capsys.readouterr().err
    solve(DECAY)
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("residual", "error", "words"),
    [
        (
            lambda xp, u, t: u.d(t) - xp.sqrt(t - 1),
            ValueError,
            r"equations\[0\] or its slope is NaN .* at \(0",
        ),
        (lambda xp, u, t: u.d(2 * t), ValueError, "own inputs"),
        (lambda xp, u, t: u.d(t, t, t), ValueError, "second order"),
        (lambda xp, u, t: (u.d(t), u.value), ValueError, "one array of shape"),
        (lambda xp, u, t: xp.sum(u.value), ValueError, "one array of shape"),
        (lambda xp, u, t: u.d(t) == 1, TypeError, "real numbers"),
        (lambda xp, u, t: u[1].value, IndexError, "outputs="),
        (lambda xp, u, t: u.d(t) - u.coefficients["k"], KeyError, "first guess"),
        (lambda xp, u, t: u.d(t) - np.sin(u.value), TypeError, "in place of xp"),
        (lambda xp, u: u.value, TypeError, r"equations\[0\]"),
        (lambda xp, u, t: u.d(t) - xp.mean(u.value), ValueError, "on its own"),
        (lambda xp, u, t: u.d(t) - u.value[0], ValueError, "on its own"),
    ],
)
def test_a_faulty_residual_is_named(residual, error, words):
    with pytest.raises(error, match=words):
        solve([Equation(residual, [(0, 2)]), DECAY[1]])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: Equation(abs), "either a box"),
        (lambda: Equation(abs, [(1, 0)]), "high end"),
        (lambda: Equation(abs, [(0, 1, 2)]), "a pair"),
        (lambda: Equation(abs, points=[0, np.nan]), "points"),
        (lambda: Equation(abs, points=[0, 1], data=[1]), "data has 1 rows"),
        (lambda: solve([]), "at least one"),
        (lambda: solve(DECAY[1:]), "input 0 is fixed"),
        (lambda: solve([DECAY[0], Equation(abs, [0, 1])]), "has 2 inputs"),
        (lambda: solve(DECAY, outputs=2), "pick one"),
        (lambda: solve(DECAY, coefficients={"k": 1}), "no equation reads"),
        (lambda: solve([Equation(lambda xp, u, t: u[0].value, [(0, 1)])], outputs=2), r"reads u\[1\]"),
        (lambda: anymlp.solve(DECAY, time_limit=0), "time_limit"),
        (
            lambda: solve([DECAY[0], Equation(lambda xp, u, t: u.value - u.value[0], points=[0, 1])]),
            "periodic=",
        ),
        (lambda: solve(DECAY, periodic=[1]), "the last is 0"),
        (lambda: solve([Equation(lambda xp, u, t: u.d(t), points=[0, 1])], periodic=[0]), "needs a range"),
        (lambda: solve(DECAY, device="cuda"), "device"),
    ],
)
def test_bad_arguments_are_refused(call, words):
    with pytest.raises(ValueError, match=words):
        call()


@pytest.mark.parametrize("tolerance", [1e-8, 1e-4])
@pytest.mark.parametrize("size", [1, 1e-12])
@pytest.mark.parametrize("kind", ["flux", "resonance"])
@pytest.mark.usefixtures("short_search")
def test_a_huge_free_mode_does_not_hide_that_there_is_no_solution(kind, size, tolerance):
    inside, left, right = {
        "flux": (lambda xp, u, x: u.d(x, x) - size, lambda xp, u, x: u.d(x), lambda xp, u, x: u.d(x)),
        "resonance": (
            lambda xp, u, x: u.d(x, x) + u.value - 300 * size,
            lambda xp, u, x: u.value - 300 * size,
            lambda xp, u, x: u.value - 301 * size,
        ),
    }[kind]
    equations = [Equation(inside, [(0, np.pi)]), Equation(left, [0]), Equation(right, [np.pi])]
    result = solve(equations, tolerance=tolerance)
    assert result.stop_reason == "unmet"
    assert "contradict" in result.message


def test_a_constant_can_be_the_solution():
    result = solve([Equation(lambda xp, u, t: u.d(t) + u.value - 1, [(0, 2)]), DECAY[1]])
    assert (result.stop_reason, result.message) == ("tolerance", None)


@pytest.mark.parametrize("units", [1, 1e6])
def test_a_precise_sensor_outweighs_a_noisy_one(units):
    precise = 10 + 0.01 * np.random.default_rng(0).normal(size=30)
    result = solve(
        [
            Equation(lambda xp, u, t: u.d(t), [(0, 1)]),
            Equation(lambda xp, u, t, seen: u.value - seen, points=np.linspace(0, 1, 30), data=precise),
            Equation(
                lambda xp, u, t, seen: units * (u.value - seen), points=[0.1, 0.5, 0.9], data=[11, 12, 10]
            ),
        ]
    )
    assert result.converged
    assert result.network.predict([[0.5]]).item() == pytest.approx(precise.mean(), abs=2e-3)


def test_a_condition_must_touch_an_equation():
    def decay(xp, u, t):
        return u.d(t) + u.value

    with pytest.raises(ValueError, match=r"equations\[1\] lies outside"):
        solve([Equation(decay, [(1, 2)]), DECAY[1]])
    assert largest_error(solve([Equation(decay, [(1e-6, 2)]), DECAY[1]]), lambda t: np.exp(-t), (0, 2)) < 1e-6


def test_a_loose_tolerance_that_is_met_brings_no_complaint():
    swing = Equation(lambda xp, u, t: u.d(t, t) + 900 * u.value, [(0, 2)])
    starts = [Equation(lambda xp, u, t: u.value, [0]), Equation(lambda xp, u, t: u.d(t) - 1, [0])]
    result = solve([swing, *starts], tolerance=1e-2)
    assert (result.stop_reason, result.message) == ("tolerance", None)
    assert max(result.relative_residuals) <= 1e-2
