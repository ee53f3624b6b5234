"""Sparse input gives what the same matrix gives when it is dense, at a cost that follows its entries."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.compiler.cpu import codegen
from anymlp.compiler.cpu.executable import CpuExecutable
from anymlp.compiler.cpu.target import Target
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.namespace import make_graph
from anymlp.compiler.plan import make_plan
from anymlp.data import inputs, sparse, statistics
from anymlp.formulas.sparse import SparseMatrix, SparseRows
from anymlp.sklearn import MLPClassifier
from tests.compiler.support import assembly
from tests.support import flat, run_python

ROWS, WIDTH = 90, 400
ENGINES = pytest.mark.parametrize("engine", ["compiled", "array"])


@pytest.fixture
def data():
    """Rare columns beside a constant one, one with a large offset and a half full one. Rows are uneven."""
    random = np.random.default_rng(0)
    X = random.uniform(-1, 3, (ROWS, WIDTH))
    X[random.random(X.shape) > 0.01] = 0
    X[7, 100:] = random.uniform(1, 2, WIDTH - 100)
    X[:, 3], X[:, 50] = 5, random.normal(1e6, 1, ROWS)
    X[::2, -1] = random.normal(4, 1, ROWS // 2)
    return X, random.integers(3, size=ROWS)


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(inputs.SparseReader, "__getitem__", lambda *_: pytest.fail("rows were made dense"))


def trained(X, y, net_options=None, **options):
    """All that a short fit leads to, as one vector."""
    net = anymlp.MLP(
        [WIDTH, 5, 3], **{"output": "softmax", "dtype": "float64", "seed": 0} | (net_options or {})
    )
    history = net.fit(X, y, **{"epochs": 3, "batch_size": 16} | options)
    engine = options.get("engine", "compiled")
    assert history.engine == engine
    found = [*net.parameters.values(), net.predict(X, engine=engine), history.loss, history.validation_loss]
    return flat(found)


WEIGHTS = np.random.default_rng(1).integers(4, size=ROWS)
FITS = {
    "unscaled": ({"standardize": False, "activation": "tanh"}, {}),
    "everything": (
        {"members": 3},
        {"dropout": 0.2, "l2": 0.01, "sample_weight": WEIGHTS, "input_rates": np.linspace(0, 1, WIDTH)},
    ),
    "held out": ({}, {"validation": np.arange(ROWS) % 4 == 3, "solver": anymlp.SGD(0.05, momentum=0.9)}),
    "Muon": ({}, {"solver": anymlp.Muon(average=True), "validation": 0.2}),
    "L-BFGS": ({"activation": "tanh"}, {"solver": "lbfgs", "l2": 0.01}),
    "Fourier": ({"encoding": anymlp.Fourier(4, 0.1)}, {}),
}


@ENGINES
@pytest.mark.parametrize("name", FITS)
def test_a_fit_equals_that_of_the_dense_matrix(data, never_dense, engine, name):
    (X, y), (net_options, options) = data, FITS[name]
    expected = trained(X, y, net_options, engine="array", **options)
    found = trained(scipy.sparse.csr_array(X), y, net_options, engine=engine, **options)
    assert_allclose(found, expected, rtol=1e-6, atol=1e-8)


@ENGINES
def test_a_large_offset_costs_float32_no_digits(data, never_dense, engine):
    X, y = data
    options = {"solver": anymlp.SGD(0.05), "engine": engine}
    found = trained(scipy.sparse.csr_array(X), y, {"dtype": "float32"}, **options)
    assert_allclose(found, trained(X, y, **options), atol=1e-5)


def test_a_batch_that_is_added_up_in_pieces(never_dense, monkeypatch, data):
    monkeypatch.setattr("anymlp.engines._MIN_ROWS", 16)
    monkeypatch.setattr("anymlp.engines._budget", lambda backend: (10**10, 16))
    X, y = data
    assert_allclose(*(trained(held, y, batch_size=40) for held in (scipy.sparse.csr_array(X), X)), atol=1e-8)


def scrambled(X):
    """CSR with unsorted columns, each entry in two halves, and a stored zero in each row."""
    rows = [np.random.default_rng(0).permutation([*np.flatnonzero(row).repeat(2), 9, 9]) for row in X]
    values = [
        row[columns] / (columns[:, None] == columns).sum(axis=1) for row, columns in zip(X, rows, strict=True)
    ]
    starts = np.cumsum([0, *map(len, rows)])
    return scipy.sparse.csr_matrix((np.concatenate(values), np.concatenate(rows), starts), X.shape)


FORMS = {
    "csc": scipy.sparse.csc_matrix,
    "coo": lambda X: scrambled(X).tocoo(),
    "scrambled": scrambled,
    "bool": lambda X: scrambled(X).astype(bool),
    "int8": lambda X: scipy.sparse.csr_array(X.astype(np.int8)),
    "uint64": lambda X: scipy.sparse.csc_array(X.astype(np.uint64)),
    "float32": lambda X: scipy.sparse.csr_array(X.astype(np.float32)),
    "no entries": lambda X: scipy.sparse.csr_array(X.shape),
}


@pytest.mark.parametrize("form", FORMS)
def test_any_form_gives_the_same_and_stays_as_it_was(data, never_dense, form):
    counts = np.random.default_rng(0).binomial(3, 0.01, (ROWS, WIDTH)).astype(float)
    counts[[0, 40, -1]] = 0
    X = FORMS[form](counts)
    arrays = [getattr(X, name) for name in ("data", "indices", "indptr", "row", "col") if hasattr(X, name)]
    before = flat(arrays)
    assert_allclose(trained(X, data[1]), trained(X.toarray(), data[1]), atol=1e-8)
    assert_array_equal(flat(arrays), before)


@ENGINES
def test_each_query_equals_that_of_the_dense_matrix(data, engine):
    X, y = data
    net = anymlp.MLP([WIDTH, 5, 3], output="softmax", members=2, dtype="float64", seed=0)
    net.fit(X, y, epochs=2, engine="array")
    X = X[:20].copy()
    X[:5, [3, 50]], X[11] = 0, 0  # where training always had an entry

    def answers(X):
        found = [query(X, engine=engine) for query in (net.predict, net.logits, net.predict_members)]
        value, weights, biases = net.loss_and_gradient(X, y[:20], engine=engine)
        traced = [each for layer in net.trace(X, y[:20], engine="array") for each in layer]
        by_inputs = net.jacobian(X, engine="array"), net.backward(X, np.ones((20, 3)), engine="array")
        return flat([*found, value, *weights, *biases, *traced, *by_inputs])

    assert_allclose(answers(scipy.sparse.csr_array(X)), answers(X), rtol=1e-6, atol=1e-7)


def test_one_row_may_be_a_sparse_vector(data, never_dense):
    X, y = data
    net = anymlp.MLP([WIDTH, 5, 3], dtype="float64", output="softmax", seed=0)
    net.fit(X, y, epochs=1, engine="array")
    for row in (X[2], X[3], X[4:5]):
        assert_allclose(net.predict(scipy.sparse.coo_array(row)), net.predict(row))


def test_a_stream_learns_the_same_scaling(data, never_dense):
    X, y = data
    X[70, -1] = 9999  # an outlier, which is pulled in
    results = []
    for hold in (np.asarray, scipy.sparse.csr_array):
        net = anymlp.MLP([WIDTH, 5, 3], output="softmax", dtype="float64", seed=0)
        for part in np.split(np.arange(ROWS), [5, 30, 60]):
            net.fit(hold(X[part]), y[part], epochs=1, rescale=True, engine="array")
        results.append(flat([*net.weights, net.predict(X, engine="array")]))
    assert_allclose(*results, rtol=1e-6, atol=1e-8)


def test_online_steps_may_alternate_between_sparse_and_dense_rows(data):
    (X, y), results = data, []
    for holds in (
        [np.asarray] * 5,
        [scipy.sparse.csr_array] * 2 + [np.asarray] * 2 + [scipy.sparse.csr_array],
    ):
        net = anymlp.MLP([WIDTH, 5, 3], output="softmax", standardize=False, dtype="float64", seed=0)
        for hold, part in zip(holds, np.split(np.arange(ROWS), 5), strict=True):
            net.fit(hold(X[part].clip(max=9)), y[part], epochs=1)
        results.append(flat(net.weights))
    assert_allclose(*results, atol=1e-10)


@pytest.mark.parametrize("size", [1, 1e-200, 1e200])
def test_statistics_of_several_blocks_equal_numpys(monkeypatch, size):
    monkeypatch.setattr(sparse, "_BLOCK", 1)
    random = np.random.default_rng(0)
    X, weights = (
        random.normal(2, 1, (300, 4)) * (random.random((300, 4)) < [0, 0.1, 0.9, 1]),
        random.random(300),
    )
    weights[:100] = weights[::7] = 0
    entries = sparse.entries_of(scipy.sparse.csr_array(X * size))
    assert len([*entries.blocks()]) > 3
    found, counted = statistics.summarise_entries(entries, weights.__getitem__), X[weights > 0]
    mean = np.average(X, 0, weights)
    expected = [mean, np.average((X - mean) ** 2, 0, weights) ** 0.5, counted.min(0), counted.max(0)]
    assert_allclose(np.vstack(found[2:6]) / size, expected, rtol=1e-12)
    assert_allclose(found.nonzero[0], np.average(X != 0, 0, weights))
    assert_array_equal(found.rows, len(counted))


def test_what_cannot_take_sparse_rows_gets_dense_ones(data):
    X, y = data[0][:, :100], data[1]
    every_column_centred = {"input_scale": (np.full(100, 0.5), np.full(100, 1e6))}
    makers = [
        (lambda: anymlp.MLP.from_layers(100, [anymlp.LayerNorm(), anymlp.Dense(1)], seed=0), "adam"),
        (
            lambda: anymlp.MLP.from_weights(
                [np.ones((1, 100))], [np.ones(1)], seed=0, **every_column_centred
            ),
            "sgd",
        ),
        (lambda: anymlp.MLP([100, 1], dtype="float64", seed=0), "lm"),
    ]
    for make, solver in makers:
        results = []
        for held in (X, scipy.sparse.csr_array(X)):
            (net := make()).fit(held, y, solver=solver, l2=0.1, epochs=2, engine="array")
            results.append(net.predict(held, engine="array"))
        assert_allclose(*results, atol=1e-5)


def test_every_backend_takes_sparse_input(setup, data):
    (X, y), results = data, []
    for held in (X, scipy.sparse.csr_array(X)):
        net = setup.net([WIDTH, 3], output="softmax")
        setup.fit(net, held, y, epochs=1)
        results.append(setup.predict(net, held))
    assert_allclose(*results, atol=1e-8)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        (200, np.nan, "NaN in row 61, column 200: every value must be finite"),
        (3, -np.inf, "-infinity in row 61, column 3: every value must be finite"),
        (3, 1e39, r"1e\+39 in row 61, column 3: that overflows float32"),
        (200, 1e37, r"1e\+37 in row 61, column 200: that is so far from the data that set the scaling"),
    ],
)
def test_a_bad_value_is_named_as_in_a_dense_matrix(data, column, value, message):
    X, y = data[0] / 1000, data[1]
    net = anymlp.MLP([WIDTH, 3], output="softmax", seed=0)
    net.fit(np.tile(X, (2, 1)), np.tile(y, 2), epochs=1, engine="array")
    X[[61, 80], column] = value
    for held in (X, scipy.sparse.csc_array(X)):
        for call in (net.predict, lambda X: net.fit(X, y, validation=(X, y), epochs=1)):
            with pytest.raises(ValueError, match=message):
                call(held)


def test_duplicates_that_overflow_together_are_refused():
    X = scipy.sparse.csr_array((np.float32([3e38, 3e38]), [5, 5], [0, 0, 2]), (2, WIDTH))
    with pytest.raises(ValueError, match="X has infinity in row 1, column 5"):
        anymlp.MLP([WIDTH, 1], standardize=False).predict(X)


@pytest.mark.parametrize("pair", [np.int8([100, 100]), np.uint8([200, 100]), np.array([True, True])])
def test_duplicates_add_up_in_their_own_dtype_as_scipy_has_it(pair):
    X, net = (
        scipy.sparse.csr_array((pair, [5, 5], [0, 2]), (1, WIDTH)),
        anymlp.MLP([WIDTH, 1], standardize=False),
    )
    assert_allclose(net.predict(X, engine="array"), net.predict(X.toarray(), engine="array"), rtol=1e-6)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_array])
@pytest.mark.parametrize(("name", "value"), [("indices", WIDTH), ("indices", -1), ("indptr", 10**6)])
def test_a_broken_matrix_is_refused(data, kind, name, value):
    X = kind(data[0])
    getattr(X, name)[20] = value
    with pytest.raises(ValueError, match="X is a broken sparse matrix"):
        anymlp.MLP([WIDTH, 1], standardize=False).predict(X)


@pytest.mark.parametrize("order", [1, -1])
def test_a_checkpoint_knows_the_same_values_in_any_form(data, tmp_path, order):
    def fit(X, epochs):
        net = anymlp.MLP([WIDTH, 1], seed=0)
        return net.fit(X, data[0][:, 0], epochs=epochs, checkpoint=tmp_path / "run", engine="array").loss

    first, second = [scrambled(np.floor(data[0])), np.floor(data[0])][::order]
    assert fit(first, 1) == fit(second, 2)[:1]
    with pytest.raises(ValueError, match="data"):
        fit(data[0], 3)


@pytest.mark.filterwarnings("ignore:Maximum iterations")
def test_the_estimator_equals_that_of_the_dense_matrix(data, never_dense):
    (X, y), results = data, []
    for held in (X, scrambled(X)):
        model = MLPClassifier(5, max_iter=3, batch_size=16, early_stopping=True, random_state=0)
        results.append(model.fit(held, y, WEIGHTS).predict_proba(held))
    assert_allclose(*results, atol=1e-8)


@ENGINES
def test_cost_follows_the_entries(engine):
    """Dense, this matrix would take 160 GB. One row has more entries than all the others together."""
    rows, width, random = 100_000, 200_000, np.random.default_rng(0)
    starts = np.append(np.arange(rows), rows - 1 + width)
    columns = np.append(random.integers(width, size=rows - 1), np.arange(width))
    X, y = scipy.sparse.csr_array((np.ones(len(columns)), columns, starts)), random.random(rows)
    net = anymlp.MLP([width, 2, 1], seed=0)
    tracemalloc.start()
    net.fit(X, y, epochs=1, batch_size=20_000, validation=0.1, engine=engine)
    predicted, peak = net.predict(X, engine=engine), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 100e6
    assert_allclose(predicted[-2:], net.predict(X[-2:].toarray(), engine="array"), atol=1e-4)
    X.data[-1] = np.nan
    with pytest.raises(ValueError, match="X has NaN in row 99999, column 199999"):
        net.predict(X, engine=engine)


def test_the_bits_do_not_depend_on_the_threads(monkeypatch):
    X = scipy.sparse.random(600, 5000, 0.01, "csr", random_state=0)
    results = []
    for threads in ("1", "2", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        net = anymlp.MLP([5000, 40, 1], seed=0)
        net.fit(X, np.arange(600), epochs=2, batch_size=200, l2=0.01, engine="compiled")
        results.append(flat([*net.parameters.values(), net.predict(X)]))
    assert_array_equal(results[1:], [results[0]] * 2)


def products(width, dense_shape, dtype):
    """A graph that adds up X.T @ (X @ W) over batches of 8 rows, and puts out X @ W."""

    def graph(xp, recorder):
        total = recorder.input(Role.CARRIED, dense_shape, dtype)
        weights = recorder.input(Role.FIXED, dense_shape, dtype)
        forms = [(2, "int64"), (1, "int32"), (1, dtype)]
        spans, *entries = (recorder.input(Role.FIXED, (DynamicDim(), n), kind) for n, kind in forms)
        picked = xp.take(spans, recorder.input(Role.STREAM, (DynamicDim(8),), "int32"), axis=0)
        x = SparseMatrix(xp, SparseRows(picked, *entries), width)
        return recorder.graph([total + x.mT @ (x @ weights)], [x @ weights])

    return make_graph(graph)


def tables(X):
    return [np.c_[X.indptr[:-1], X.indptr[1:]].astype(np.int64), X.indices[:, None].copy(), X.data[:, None]]


@pytest.mark.parametrize(
    ("units", "dtype"), [(1, "float32"), (3, "float64"), (100, "float32"), (269, "float64")]
)
def test_compiled_products_equal_numpys(units, dtype):
    random = np.random.default_rng(0)
    X = random.integers(1, 4, (21, 1500)) * (random.random((21, 1500)) < np.linspace(-0.1, 1.1, 21)[:, None])
    weights, order = random.integers(-2, 3, (1500, units)), random.permutation(21).astype(np.int32)
    executable = CpuExecutable(products(1500, weights.shape, dtype))
    executable.bind([weights.astype(dtype), *tables(scipy.sparse.csr_array(X.astype(dtype)))])
    assert_array_equal(executable.run([order])[0], (X @ weights)[order])
    assert_array_equal(executable.peek(0), X.T @ (X @ weights))


@pytest.mark.parametrize(("table", "value"), [(0, -1), (0, 6), (1, -1), (1, 5)])
def test_compiled_code_gets_no_index_out_of_bounds(table, value):
    executable, good = (
        CpuExecutable(products(5, (5, 2), "float64")),
        tables(scipy.sparse.csr_array(np.eye(5))),
    )
    bad = [each.copy() for each in good]
    bad[table][2] = value
    executable.bind([np.ones((5, 2)), *good])
    for _ in range(2):
        with pytest.raises(IndexError, match="outside"):
            executable.bind([np.ones((5, 2)), *bad])


def test_the_products_compile_for_arm():
    target, plan = Target("aarch64-linux-gnu", "generic"), make_plan(products(50, (50, 70), "float32"))
    assert "fmla" in assembly(codegen.generate(plan, target, cores=2).text, target)


def test_scipy_is_imported_only_by_those_who_use_it():
    assert run_python("import anymlp; print('scipy' in sys.modules)") == "False"
