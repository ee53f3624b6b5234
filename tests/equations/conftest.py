import numpy as np
import pytest

from anymlp import Equation, backends
from anymlp.equations import networks, search
from tests.approximation.conftest import clock, single_threaded  # noqa: F401

DECAY = [Equation(lambda xp, u, t: u.d(t) + u.value, [(0, 2)]), Equation(lambda xp, u, t: u.value - 1, [0])]


def value(number, box, output=0):
    return Equation(lambda xp, u, *x: u[output].value - number, box)


def slope(number, box, along=0):
    return Equation(lambda xp, u, *x: u.d(x[along]) - number, box)


def readings(points, data):
    return Equation(lambda xp, u, x, seen: u[0].value - seen, points=points, data=data)


def errors_and_ranges(result, exact, *box):
    X = np.random.default_rng(0).uniform(*np.transpose(box), (200, len(box)))
    expected = np.reshape(exact(*X.T), (-1, len(X))).T
    found = backends.to_host(result.network.predict(X, engine="array"))
    return abs(found - expected).max(axis=0), np.ptp(expected, axis=0)


def largest_error(result, exact, *box):
    return np.max(np.divide(*errors_and_ranges(result, exact, *box)))


def assert_solved(result, share, exact, *box):
    """It claims success, is right to this share of the range, and has estimated its error well."""
    errors, ranges = errors_and_ranges(result, exact, *box)
    assert (result.converged, result.message) == (True, None)
    assert (errors < share * ranges).all()
    assert 1e-3 < np.max(errors / result.error) < 10


@pytest.fixture
def short_search(monkeypatch):
    """End the search after the smallest fixed layers, for problems on which it would only give up later."""
    monkeypatch.setattr(networks, "FIXED_UNITS", {1: (40, 80), 2: (200,)})
    monkeypatch.setattr(networks, "CHEAP_WEIGHTS", 160)
    monkeypatch.setattr(search, "_WIDTHS", ())
