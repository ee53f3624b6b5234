"""Problems on which small residuals can go with a wrong answer: `solve` is right, or claims no success."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

from anymlp import Equation, solve
from tests.equations.conftest import assert_solved, errors_and_ranges, readings, slope, value

SQUARE = [(0, 1), (0, 1)]


def test_a_thin_domain():
    box = along, across = [(0, 1), (0, 1e-5)]
    equations = [
        Equation(lambda xp, u, x, y: u.d(x, x) + u.d(y, y) + 8, box),
        *(value(end, [end, across]) for end in along),
        *(slope(0, [along, face], 1) for face in across),
    ]
    assert_solved(solve(equations, tolerance=1e-5), 1e-4, lambda x, y: 5 * x - 4 * x**2, *box)


def test_a_foil_cools():
    box = across, seconds = [(0, 1e-5), (0, 10)]
    equations = [
        Equation(lambda xp, u, x, t: u.d(t) - 1.1e-4 * u.d(x, x), box),
        value(353, [across, 0]),
        slope(0, [0, seconds]),
        Equation(lambda xp, u, x, t: 400 * u.d(x) + 10 * (u.value - 293), [1e-5, seconds]),
    ]
    assert_solved(solve(equations, tolerance=1e-4), 1e-2, lambda x, t: 293 + 60 * np.exp(-0.275 * t), *box)


def test_a_fast_rate_does_not_hide_a_slow_one():
    equations = [
        Equation(lambda xp, u, t: u[0].d(t) + 1e10 * (u[0].value - u[1].value) + u[0].value, [(0, 1)]),
        Equation(lambda xp, u, t: u[1].d(t) - 1e10 * (u[0].value - u[1].value), [(0, 1)]),
        *(value(1, [0], output) for output in (0, 1)),
    ]
    assert_solved(solve(equations, outputs=2), 1e-6, lambda t: [np.exp(-t / 2)] * 2, (0, 1))


def test_a_small_signal_on_an_offset():
    swing = Equation(lambda xp, u, t: u.d(t, t) + 400 * (u.value - 101325), [(0, 1)])
    result = solve([swing, value(101325.001, [0]), slope(0, [0])])
    assert_solved(result, 1e-7, lambda t: 101325 + 0.001 * np.cos(20 * t), (0, 1))


def test_an_epidemic_grows_from_one_case():
    def rates(t, counts):
        s, i = counts
        return -3e-7 * s * i, 3e-7 * s * i - 0.1 * i

    def equation(k):
        return Equation(lambda xp, u, t: u[k].d(t) - rates(t, [each.value for each in u])[k], [(0, 200)])

    result = solve([equation(0), equation(1), value(1e6, [0]), value(1, [0], 1)], outputs=2)
    path = solve_ivp(rates, (0, 200), [1e6, 1], "DOP853", dense_output=True, rtol=1e-13, atol=0)
    assert_solved(result, 1e-4, path.sol, (0, 200))


def test_logistic_growth_from_a_small_start():
    result = solve([Equation(lambda xp, u, t: u.d(t) - u.value * (1 - u.value), [(0, 30)]), value(1e-6, [0])])
    assert_solved(result, 1e-4, lambda t: 1 / (1 + (1e6 - 1) * np.exp(-t)), (0, 30))


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("end", [10, 25, 40])
def test_steep_growth_is_right_or_no_success(end):
    result = solve([Equation(lambda xp, u, t: u.d(t) - u.value, [(0, end)]), value(1, [0])])
    errors, ranges = errors_and_ranges(result, np.exp, (0, end))
    assert errors < 1e-4 * ranges if result.converged else end > 10


@pytest.mark.usefixtures("short_search")
@pytest.mark.parametrize("place", [50, 81.2])
def test_a_narrow_pulse_is_not_missed(place):
    result = solve(
        [Equation(lambda xp, u, t: u.d(t) - 5 * (abs(t - place) < 0.1), [(0, 100)]), value(1, [0])]
    )
    assert (result.stop_reason, result.error) == ("unmet", (np.inf,))


@pytest.mark.usefixtures("short_search")
def test_a_small_source_in_a_square_is_not_missed():
    def poisson(xp, u, x, y):
        return u.d(x, x) + u.d(y, y) + 2500 * ((abs(x - 0.5) < 0.01) & (abs(y - 0.5) < 0.01))

    walls = [value(0, box) for end in (0, 1) for box in ([end, (0, 1)], [(0, 1), end])]
    result = solve([Equation(poisson, SQUARE), *walls])
    assert not result.converged
    assert "equations[0]" in result.message


@pytest.mark.usefixtures("short_search")
def test_a_start_near_an_unstable_state_is_no_success():
    pendulum = Equation(lambda xp, u, t: u.d(t, t) + xp.sin(u.value), [(0, 30)])
    result = solve([pendulum, value(np.pi - 1e-9, [0]), slope(0, [0])])
    assert not result.converged
    assert abs(result.network.predict([[22.8]]).item() - 0.005) < 10 * result.error[0]


def test_data_do_not_hide_that_there_is_no_solution():
    resonance = Equation(lambda xp, u, x: u.d(x, x) + np.pi**2 * u.value - 1, [(0, 1)])
    result = solve([resonance, readings([0, 1], [0, 0])])
    assert result.stop_reason == "unmet"
    assert "resonance" in result.message


@pytest.mark.parametrize("count", [12, 1000])
def test_given_points_must_be_enough(count):
    swing = Equation(lambda xp, u, t: u.d(t, t) + 9 * u.value, points=np.linspace(0, 10, count))
    result = solve([swing, value(1, [0]), slope(0, [0])])
    if count > 12:
        assert_solved(result, 1e-8, lambda t: np.cos(3 * t), (0, 10))
    else:
        assert not result.converged
        assert "too few points" in result.message


@pytest.mark.parametrize(
    "equations",
    [
        [Equation(lambda xp, u, t: u.d(t, t) + u.value, [(0, 3)]), value(1, [0])],
        [Equation(lambda xp, u, t: u.d(t) + u.value, [(0, 3)])],
        [
            Equation(lambda xp, u, x, t: u.d(t) + u.d(x), SQUARE),
            Equation(lambda xp, u, x, t: u.value - xp.sin(2 * xp.pi * x), [(0, 1), 0]),
        ],
        [Equation(lambda xp, u, x: 1e-3 * u.d(x, x) + u.d(x), [(0, 1)]), value(1, [1])],
        [Equation(lambda xp, u, x: 1e-5 * u.d(x, x) + u.d(x), [(0, 1)]), value(1, [1])],
    ],
    ids=["a slope", "a value", "an inflow", "a boundary layer", "a thinner one"],
)
def test_a_missing_condition_is_named(equations):
    result = solve(equations)
    assert (result.stop_reason, result.converged, result.error) == ("unmet", False, (np.inf,))
    assert "not unique" in result.message
