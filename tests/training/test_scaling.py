"""The scaling suits the data, and never changes what a trained network computes."""

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn import neural_network
from sklearn.feature_extraction.text import TfidfTransformer

import anymlp
from anymlp.formulas.scaling import Scaling
from anymlp.sklearn import MLPClassifier, MLPRegressor
from tests.support import r_squared

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
STILL = {"solver": anymlp.SGD(0), "epochs": 1}


def beside(X, column):
    return np.c_[X, np.broadcast_to(column, len(X))]


@pytest.mark.parametrize("value", [101325.0, 0.0, 1e-9])
def test_a_constant_column_has_no_effect(setup, linear, value):
    X, y, _ = linear
    net = setup.net([4, 8, 1], dtype="float32")
    setup.fit(net, beside(X, value), y, epochs=3)
    assert_array_equal(setup.predict(net, beside(X, 1.01 * value + 1)), setup.predict(net, beside(X, value)))
    assert not net.jacobian(beside(X, value), engine=setup.engine)[..., 3].any()
    assert not net.backward(beside(X, value), np.ones(60))[:, 3].any()
    assert not net.to("numpy").weights[0][:, 3].any()


def test_a_constant_column_counts_once_a_fit_sees_it_vary(tmp_path):
    X = np.random.default_rng(0).standard_normal((500, 2))
    net = anymlp.MLP([2, 32, 1], seed=0)
    net.fit(beside(X[:, 0], 0.1), X[:, 0], epochs=20)
    net.fit(beside(X[:, 0], 0.1).astype(np.float32), X[:, 0], epochs=1)
    assert not net.weights[0][:, 1].any()
    net.save(tmp_path / "net")
    net, varied = anymlp.load(tmp_path / "net"), X * [1, 1e-4] + [0, 0.1]
    net.fit(varied, X.sum(axis=1), epochs=200)
    assert r_squared(net.predict(varied), X.sum(axis=1)) > 0.99


@pytest.mark.parametrize(
    "loss", [None, anymlp.Loss("own", lambda xp, a, y: (a - y) ** 2 / 2, lambda xp, a, y: a - y)]
)
def test_a_constant_target_is_scaled_once_it_varies(loss):
    X = np.random.default_rng(0).standard_normal((500, 1))
    net = anymlp.MLP([1, 32, 1], seed=0)
    net.fit(X, np.zeros(500), loss=loss, epochs=1)
    net.fit(X, 1e-9 * X, loss=loss)
    assert r_squared(net.predict(X), 1e-9 * X) > 0.99


def test_weights_that_are_given_to_a_constant_column_count(linear):
    net = anymlp.MLP([4, 1], dtype="float64")
    net.fit(beside(linear[0], 7.0), linear[1], epochs=1)
    for weight in (0.0, 2.0):
        net.set_weights([np.array([[1, 0, 0, weight]])], [np.ones(1)])
        assert net.predict([5, 0, 0, 10]).item() == pytest.approx(6 + 10 * weight)


@pytest.mark.parametrize(
    ("output", "members", "rows", "rescale"),
    [
        ("identity", None, 3, False),
        ("identity", None, 200, True),
        ("exp", 2, 30, False),
        ("softmax", 2, 200, True),
    ],
)
def test_a_change_of_scaling_keeps_the_function(backend, output, members, rows, rescale):
    if backend.backend == "jax" and output != "softmax":
        pytest.skip("JAX takes seconds over each new shape")
    random = np.random.default_rng(0)
    X, y = beside(random.standard_normal((rows, 2)), 5.0), random.dirichlet([1, 1], rows)
    net = backend.net([3, 5, 4, 2], output=output, members=members, activation="relu" if rescale else "tanh")
    net.fit(X, y, epochs=2, engine="array")
    later, scaling = 3 + 4 * random.standard_normal((100, 3)), net._model.state.scaling
    before = net.predict(later, engine="array")
    targets = random.dirichlet([1, 1], 100) * (1 if output == "softmax" else 9)
    net.fit(later, targets, rescale=rescale, engine="array", **STILL)
    assert (net._model.state.scaling.inputs.mean != scaling.inputs.mean).all()
    assert_allclose(net.predict(later, engine="array"), before, rtol=1e-10)


def test_a_stream_ends_near_the_scaling_of_the_whole_and_a_settled_scaling_stays():
    X = np.random.default_rng(0).standard_normal((600, 3)) * np.linspace(1, 5, 600)[:, None]
    stream, settled, plain = anymlp.MLP([3, 1]), anymlp.MLP([3, 1]), anymlp.MLP([3, 1], standardize=False)
    for rows in (slice(0, 1), slice(1, 200), slice(200, 600)):
        for net, rescale in ((stream, True), (settled, False), (plain, True)):
            net.fit(X[rows], X[rows, 0], rescale=rescale, **STILL)
    assert_allclose(stream._model.state.scaling.inputs.deviation[0], X.std(axis=0))
    assert_allclose(settled._model.state.scaling.inputs.deviation[0], X[:200].std(axis=0))
    assert plain._model.state.scaling == Scaling()


@pytest.mark.parametrize("when", [0, 2, 150])
@pytest.mark.parametrize("side", ["X", "y"])
def test_a_stream_recovers_from_one_wild_value(side, when):
    random, model = np.random.default_rng(0), MLPRegressor(random_state=0, learning_rate_init=0.01)
    for step in range(300):
        data = {"X": (X := random.standard_normal((32, 3))), "y": X @ [1, -2, 0.5]}
        if step == when:
            data[side].flat[0] = 9999
        model.partial_fit(**data)
    assert model.score(X, X @ [1, -2, 0.5]) > 0.98
    assert all(scale.deviation.max() < 4 for scale in model.network_._model.state.scaling)


@pytest.mark.parametrize(
    ("rows", "input_factors", "target_factor"),
    [(100, 1e-3, 1), (1500, 1e-3, 1), (100, [1, 1e-3], 1), (10, 1, 0)],
    ids=["briefly", "for long", "in one column", "with no signal"],
)
def test_a_stream_may_start_narrow(rows, input_factors, target_factor):
    X, model = np.random.default_rng(0).standard_normal((4000, 2)), MLPRegressor(random_state=0)
    X[:rows] *= input_factors
    y = 1e-4 * (X[:, 0] + np.sin(X[:, 1]))
    y[:rows] *= target_factor
    for start in range(0, 4000, 10):
        model.partial_fit(X[start : start + 10], y[start : start + 10])
    assert model.score(X[rows:], y[rows:]) > 0.9


def test_an_output_that_was_left_out_finds_its_mean():
    X = np.random.default_rng(0).standard_normal((1000, 2))
    net, y = anymlp.MLP([2, 32, 2], seed=0), X * [1, 1e3] + [0, 1e5]
    net.fit(X, y, target_weight=[1, 0])
    net.fit(X, y)
    assert r_squared(net.predict(X)[:, 1], y[:, 1]) > 0.98


@pytest.mark.parametrize("levels", [20, 100])
def test_a_rare_column_in_small_units_is_not_lost_among_flags(levels):
    random = np.random.default_rng(0)
    dose = random.uniform(size=3000) * (random.random(3000) < 0.08)
    X, net = (
        np.c_[np.eye(levels)[random.integers(levels, size=3000)], dose / 100],
        anymlp.MLP([levels + 1, 32, 1], seed=0),
    )
    net.fit(X[:2500], dose[:2500])
    assert r_squared(net.predict(X[2500:]), dose[2500:]) > 0.95


def test_a_stream_may_start_with_one_row():
    random, net = np.random.default_rng(3), anymlp.MLP([2, 32, 1], seed=0)
    for rows in [1] + [8] * 150:
        z = random.standard_normal((rows, 2))
        X, y = z * [50, 1e-3] + [1000, 0.01], 50 + z @ [3, -2]
        net.fit(X, y, epochs=10, engine="array")
    assert np.sqrt(np.mean((net.predict(X)[:, 0] - y) ** 2)) < 0.04 * 13**0.5


@pytest.mark.parametrize("solver", ["adam", "lbfgs"])
def test_an_exp_output_trains_alike_in_any_unit(solver):
    x = np.linspace(0, 1, 200)
    results = []
    for unit in (1e-9, 1, 1e15):
        net = anymlp.MLP([1, 8, 2], activation="tanh", output="exp", dtype="float64", seed=0)
        net.fit(x, np.c_[unit * np.exp(-20 * x), 1 + x], solver=solver, epochs=30)
        results.append(net.predict(x) / [unit, 1])
        twin = anymlp.MLP.from_weights(net.weights, net.biases, activation="tanh", output="exp")
        assert_allclose([twin.predict(x), np.exp(net.logits(x))], [net.predict(x)] * 2)
    assert_allclose(results[::2], [results[1]] * 2, rtol=1e-4)
    assert solver == "adam" or r_squared(results[0][:, 0], np.exp(-20 * x)) > 0.999


def test_word_counts_do_as_well_as_in_scikit_learn_whether_sparse_or_dense():
    random = np.random.default_rng(0)
    topics = np.exp(random.standard_normal((5, 1500))) / np.arange(20, 1520)
    labels = random.integers(5, size=1500)
    counts = random.multinomial(12, (topics / topics.sum(axis=1, keepdims=True))[labels])
    X = TfidfTransformer().fit_transform(scipy.sparse.csr_matrix(counts))
    ours, theirs = (
        kind(max_iter=40, random_state=0).fit(X[:500], labels[:500])
        for kind in (MLPClassifier, neural_network.MLPClassifier)
    )
    assert ours.score(X[500:], labels[500:]) > theirs.score(X[500:], labels[500:]) - 0.01 > 0.6
    nets = [anymlp.MLP([1500, 5], output="softmax", seed=0) for _ in range(2)]
    for net, rows in zip(nets, (X, 1e4 * X.toarray()), strict=True):
        net.fit(rows, labels, epochs=1)
    assert_allclose(nets[0].predict(X), nets[1].predict(1e4 * X), atol=1e-5)
