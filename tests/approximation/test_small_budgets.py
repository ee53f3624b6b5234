"""With few samples the fit is near a Gaussian process's, and no worse than a plane."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp.approximation import evidence
from tests.support import ROOT


@pytest.fixture
def simulators(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("functions").SIMULATORS


def errors(result, f, box):
    """Each output's RMS error as a share of its deviation: the network's, and a plane's on its samples."""
    X = np.random.default_rng(1).uniform(*np.transpose(box), (1000, len(box)))
    (x, y), exact = result.samples, np.atleast_2d(f(*X.T)).T
    is_valid = np.isfinite(y).all(axis=1)
    terms, fresh = (np.c_[(each - X.mean(axis=0)) / X.std(axis=0), np.ones(len(each))] for each in (x, X))
    found = (
        result.network.predict(X, engine="array"),
        fresh @ np.linalg.lstsq(terms[is_valid], y[is_valid])[0],
    )
    return [np.sqrt(np.mean((each - exact) ** 2, axis=0)) / exact.std(axis=0) for each in found]


# The errors of scikit-learn's Gaussian process, from benchmarks/functions.py.
@pytest.mark.parametrize(
    ("name", "peer"), [("OTL circuit", 0.01), ("Borehole", 0.007), ("Wing weight", 0.011)]
)
def test_ten_samples_an_input_come_near_a_gaussian_process(simulators, name, peer):
    f, box = simulators[name]
    result = anymlp.approximate(f, box, max_evaluations=10 * len(box))
    assert (result.stop_reason, result.evaluations) == ("max_evaluations", 10 * len(box))
    assert errors(result, f, box)[0] < 2 * peer


def rough(*x):
    return sum(x) + np.sin(1e3 * sum((i + 1) ** 0.5 * each**2 for i, each in enumerate(x))) / 2


@pytest.mark.parametrize(
    ("f", "inputs", "budget"),
    [
        (rough, 5, 50),
        (rough, 2, 130),
        (lambda *x: (1 + sum(x) / 2) ** -7, 6, 60),
        (lambda a, b, c, d: (a + b / 2 + c > 1.2) + d, 4, 40),
        (lambda *x: np.cos(sum(x) / 8), 40, 32),
    ],
    ids=["rough", "rough, with rounds", "corner peak", "jump", "more inputs than samples"],
)
def test_it_is_no_worse_than_a_plane(f, inputs, budget):
    result = anymlp.approximate(f, [(0, 1)] * inputs, max_evaluations=budget)
    own, plane = errors(result, f, [(0, 1)] * inputs)
    assert own < 1.02 * plane
    assert result.max_error > 1e-3  # the network passes through many of its samples


@pytest.mark.parametrize("activation", ["tanh", "sigmoid"])
def test_each_output_gets_the_smoothing_that_it_needs(activation):
    def f(a, b, c):
        return 3 * a - b, 1e6 * np.sin(a + b * c), rough(a, b, c)

    result = anymlp.approximate(f, [(0, 1)] * 3, max_evaluations=60, activation=activation)
    own, plane = errors(result, f, [(0, 1)] * 3)
    assert result.network.activations == (activation,)
    assert (own < [1e-9, 0.05 * plane[1], 1.02 * plane[2]]).all()


@pytest.mark.parametrize("shape", [{"max_units": 8}, {"hidden_layers": 2, "max_units": 12}])
def test_the_shape_that_is_demanded_costs_little(simulators, shape):
    f, box = simulators["OTL circuit"]
    result = anymlp.approximate(f, box, max_evaluations=60, **shape)
    hidden = result.network.sizes[1:-1]
    assert (len(hidden), sum(hidden) <= shape["max_units"]) == (shape.get("hidden_layers", 1), True)
    assert errors(result, f, box)[0] < 0.03


def test_repeated_samples_do_not_vouch_for_each_other():
    x = np.tile(np.random.default_rng(0).random((60, 3)), (2, 1))
    result = anymlp.approximate(rough, [(0, 1)] * 3, max_evaluations=32, samples=(x, rough(*x.T)))
    own, plane = errors(result, rough, [(0, 1)] * 3)
    assert own < 1.02 * plane


def test_time_is_a_budget_too(simulators, clock):
    f, box = simulators["OTL circuit"]

    def slow(*x):
        clock.now += 2 * len(x[0])
        return f(*x)

    result = anymlp.approximate(slow, box, max_evaluations=150)
    assert (result.stop_reason, result.evaluations) == ("time_limit", 64)
    assert errors(result, f, box)[0] < 0.03


def test_known_samples_failures_and_logarithms():
    def f(k, t):
        return np.where(t < 0.1, np.nan, k**1.5 / (1 + k) * (2 + t))

    box, options = [anymlp.Log(1e-3, 1e3), (0, 1)], {"relative_tolerance": 1e-6, "skip_failures": True}
    first = anymlp.approximate(f, box, max_evaluations=40, **options)
    second = anymlp.approximate(f, box, max_evaluations=60, samples=first.samples, **options)
    X = np.c_[np.geomspace(1e-3, 1e3, 200), 0.6 + 0.4 * np.cos(np.arange(200))]
    for result, tolerance in ((first, 5e-2), (second, 2e-3)):
        assert_allclose(result.network.predict(X, engine="array")[:, 0], f(*X.T), rtol=tolerance)


def test_the_gradient_of_the_evidence_matches_finite_differences():
    random = np.random.default_rng(0)
    layer, points = evidence._RandomLayer(200, 3, random), random.uniform(-1, 1, (20, 3))
    basis = evidence._beyond_plane(points)
    curved = basis.T @ np.sin(points @ random.normal(size=(3, 2)))

    def at(logs):  # a noise near 0, since it is a share of an eigenvalue that the gradient holds fixed
        return layer._evidence(np.exp(logs), points, basis, curved, np.array([1e-14]))

    differences = [(at(step)[0] - at(-step)[0]) / 2e-4 for step in 1e-4 * np.eye(3)]
    assert_allclose(at(np.zeros(3))[1], differences, rtol=1e-4)


def test_the_errors_are_those_of_leaving_each_sample_out(monkeypatch):
    monkeypatch.setattr(evidence, "_NOISES", np.array([1e-28]))
    random = np.random.default_rng(0)
    points = random.uniform(-1, 1, (15, 1))
    a, y = evidence._RandomLayer(100, 1, random).outputs(np.array([4.0]), points), np.sin(3 * points)
    terms, expected = np.c_[points, np.ones(15)], []
    for kept in ~np.eye(15, dtype=bool):
        system = np.block([[a[kept] @ a[kept].T, terms[kept]], [terms[kept].T, np.zeros((2, 2))]])
        solution = np.linalg.solve(system, np.r_[y[kept], [[0], [0]]])
        expected += [*(y[~kept] - np.c_[a[~kept] @ a[kept].T, terms[~kept]] @ solution)]
    found = evidence._output_weights(a, evidence._beyond_plane(points), y)[1]
    assert_allclose(found, expected, atol=0.05 * np.abs(expected).max())
