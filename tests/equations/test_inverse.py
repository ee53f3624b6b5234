"""Unknown coefficients and functions, from measured data."""

import numpy as np
import pytest
from scipy.optimize import curve_fit

from anymlp import Equation, solve
from tests.equations.conftest import errors_and_ranges, readings, value

TIMES = np.linspace(0, 2, 20)
SEEN = np.exp(-2 * TIMES) + np.random.default_rng(0).normal(0, 0.01, 20)


def test_standard_errors_agree_with_a_fit_of_the_exact_solution():
    decay = Equation(lambda xp, u, t: u.d(t) + u.coefficients["k"] * u.value, [(0, 2)])
    result = solve([decay, readings(TIMES, SEEN)], coefficients={"k": 1})
    _, covariance = curve_fit(lambda t, k, start: start * np.exp(-k * t), TIMES, SEEN)
    assert result.converged
    assert result.coefficient_errors == {"k": pytest.approx(np.sqrt(covariance[0, 0]), rel=0.01)}


def test_coefficients_that_the_data_cannot_tell_apart_are_named():
    decay = Equation(lambda xp, u, t: u.d(t) + u.coefficients["h"] * u.coefficients["A"] * u.value, [(0, 2)])
    result = solve([decay, readings(TIMES, SEEN)], coefficients={"h": 1, "A": 5})
    assert not result.converged
    assert "cannot tell 'h' and 'A' apart" in result.message
    assert min(result.coefficient_errors.values()) > 100


def test_an_equation_is_not_met_by_shrinking_all_its_coefficients():
    def residual(xp, u, t):
        return u.coefficients["m"] * u.d(t) + u.coefficients["c"] * u.value

    result = solve([Equation(residual, [(0, 2)]), readings(TIMES, SEEN)], coefficients={"m": 1, "c": 1})
    assert "cannot tell 'm' and 'c' apart" in result.message
    assert result.coefficients["c"] / result.coefficients["m"] == pytest.approx(2, rel=0.03)


@pytest.mark.parametrize(("count", "noise", "share"), [(30, 0.01, 0.1), (100, 0.001, 0.03), (40, 0, 1e-5)])
def test_an_unknown_function_is_not_fitted_to_the_noise(count, noise, share):
    x = np.linspace(-1, 1, count)
    equations = [
        Equation(lambda xp, u, x: u[0].d(x, x) - u[1].value, [(-1, 1)]),
        *(value(0, [end]) for end in (-1, 1)),
        readings(x, np.sin(np.pi * x) + np.random.default_rng(0).normal(0, noise, count)),
    ]
    result = solve(equations, outputs=2)
    errors, ranges = errors_and_ranges(
        result, lambda x: np.outer([1, -(np.pi**2)], np.sin(np.pi * x)), (-1, 1)
    )
    assert result.converged
    assert (errors < np.minimum(share * ranges, 10 * np.array(result.error))).all()


def test_an_unknown_function_needs_data_all_over():
    t = np.linspace(0, 2.5, 25)
    forced = Equation(lambda xp, u, t: u[0].d(t) + u[0].value - u[1].value, [(0, 8)])
    result = solve([forced, readings(t, np.sin(t) + np.random.default_rng(0).normal(0, 0.02, 25))], outputs=2)
    assert not result.converged
    assert "too few" in result.message
