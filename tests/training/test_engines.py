import tracemalloc

import array_api_strict
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import anymlp
from anymlp.compiler.cpu import jit
from anymlp.formulas.activations import ACTIVATIONS
from tests.support import parameters


@settings(max_examples=30)
@given(
    sizes=st.lists(st.integers(1, 70), min_size=2, max_size=4),
    activation=st.sampled_from(list(ACTIVATIONS)),
    output=st.sampled_from(["identity", "sigmoid", "softmax", "exp"]),
    rows=st.integers(1, 150),
    batch_size=st.integers(1, 90),
    dropout=st.sampled_from([0, 0.3]),
    weighted=st.booleans(),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_the_engines_agree(sizes, activation, output, rows, batch_size, dropout, weighted, dtype):
    sizes[-1] += output == "softmax"
    random = np.random.default_rng(rows)
    X, y = random.standard_normal((rows, sizes[0])), random.dirichlet(np.ones(sizes[-1]), rows)
    options = {
        "sample_weight": random.uniform(size=rows) if weighted else None,
        "dropout": dropout,
        "l2": 0.01,
    }
    options |= {"solver": anymlp.SGD(1e-3, momentum=0.5), "batch_size": batch_size, "validation": (X, y)}
    results = []
    for engine in ("array", "compiled"):
        net = anymlp.MLP(sizes, activation=activation, output=output, dtype=dtype, seed=1)
        history = net.fit(X, y, epochs=2, engine=engine, **options)
        predicted = net.predict(X, engine=engine).ravel()
        results.append([*parameters(net), *history.loss, *history.validation_loss, *predicted])
    tolerance = 2e-4 if dtype == "float32" else 1e-10
    assert_allclose(*results, rtol=tolerance, atol=tolerance)


def test_auto_compiles_on_numpy_and_explains_itself_elsewhere(linear):
    assert anymlp.MLP([3, 1]).fit(*linear[:2], epochs=1).engine == "compiled"
    net = anymlp.MLP([3, 1], backend=array_api_strict)
    history = net.fit(*linear[:2], epochs=1)
    assert history.engine == "array"
    assert history.engine_reason == "there is no compiled engine for array_api_strict"


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (lambda xp, z: z if xp.max(z) < 1e9 else -z, "rows of a batch"),
        (lambda xp, z: xp.nextafter(z, z), "xp.nextafter"),
        (lambda xp, z: np.asarray(z), "reads an array's values"),
    ],
)
def test_what_cannot_be_recorded_runs_on_arrays(linear, value, reason):
    X, y, _ = linear
    net = anymlp.MLP([3, 4, 1], activation=anymlp.Activation("odd", value, lambda xp, z, a: 1), seed=0)
    plain = anymlp.MLP([3, 4, 1], activation="identity", seed=0)
    plain.fit(X, y, epochs=2)
    assert reason in net.fit(X, y, epochs=2).engine_reason
    assert_allclose(net.predict(X), plain.predict(X), atol=1e-5)
    with pytest.raises(ValueError, match=reason):
        net.fit(X, y, engine="compiled")


def test_a_search_over_numbers_compiles_once(linear):
    X, y, _ = linear

    def fit(rows, rate, strength, name):
        activation = anymlp.Activation(name, lambda xp, z: xp.sin(z), lambda xp, z, a: xp.cos(z))
        net = anymlp.MLP([3, 11, 1], activation=activation)
        solver = anymlp.Adam(rate, beta1=strength, weight_decay=strength)
        net.fit(X[:rows], y[:rows], solver=solver, l2=strength, dropout=strength, batch_size=16, epochs=1)
        net.predict(X[:rows])

    fit(60, 0.1, 0.5, "first")
    compilations = jit._compile.cache_info().misses
    fit(48, anymlp.CosineDecay(0.01), 0.25, "}\n; a name is never code")
    assert jit._compile.cache_info().misses == compilations


def test_reads_to_the_host_do_not_grow_with_the_steps(linear, monkeypatch):
    device = array_api_strict.Device("device1")
    X, y = (array_api_strict.asarray(array, device=device) for array in linear[:2])
    counts = {"reads": 0, "writes": 0}

    def count(owner, name, key, applies=lambda *args: True):
        original = getattr(owner, name)

        def counted(*args, **options):
            counts[key] += applies(*args)
            return original(*args, **options)

        monkeypatch.setattr(owner, name, counted)

    for name in ("__float__", "__int__", "__bool__", "__index__", "__dlpack__"):
        count(type(X), name, "reads")
    count(array_api_strict, "asarray", "writes", lambda value: isinstance(value, np.ndarray))

    def transfers(epochs, batch_size):
        net = anymlp.MLP([3, 4, 1], backend=array_api_strict, device=device)
        counts.update(reads=0, writes=0)
        net.fit(X, y, epochs=epochs, batch_size=batch_size, dropout=0.1)
        return np.array([counts["reads"], counts["writes"]])

    assert transfers(2, 2).tolist() == transfers(2, 30).tolist()
    assert (transfers(3, 30) - transfers(2, 30)).tolist() == [1, 1]  # the loss out, and the order in


def test_a_row_does_not_depend_on_its_company(setup, linear):
    X, _, labels = linear
    net = setup.net([3, 37, 3], output="softmax")
    setup.fit(net, X, labels, epochs=1)
    together = setup.predict(net, X)
    assert_allclose(setup.predict(net, X[41:42]), together[41:42], rtol=1e-12)
    assert_allclose(setup.predict(net, X[::-7]), together[::-7], rtol=1e-12)
    assert_allclose(setup.predict(net, np.tile(X, (50, 1))), np.tile(together, (50, 1)), rtol=1e-12)


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_prediction_works_in_bounded_memory(engine):
    net, X = anymlp.MLP([4, 512, 1], seed=0), np.ones((400_000, 4), np.int8)
    tracemalloc.start()
    predicted = net.predict(X, engine=engine)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6  # the hidden layer alone would take 820 MB
    assert_allclose(predicted[-1], net.predict(X[:1])[0], rtol=1e-5)
