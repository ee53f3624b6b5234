"""Data that is never whole in memory: files, and sparse matrices."""

import threading
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.data import checks, dataset, streaming
from tests.support import parameters


@pytest.fixture
def small_windows(monkeypatch):
    monkeypatch.setattr(dataset, "_MAX_ELEMENTS_TO_LOAD", 0)
    monkeypatch.setattr(streaming, "_WINDOW_ELEMENTS", {"sequential": 2000, "random": 200})


@pytest.fixture(params=["memory map", "HDF5", "Zarr"])
def store(request, tmp_path):
    """Puts an array into a file of one kind."""
    files = []

    def stored(array):
        path, chunks = tmp_path / f"{len(files)}.npy", (7, *array.shape[1:])
        if request.param == "HDF5":
            files.append(pytest.importorskip("h5py").File(path, "w"))
            return files[-1].create_dataset("data", data=array, chunks=chunks)
        files.append(None)
        if request.param == "Zarr":
            return pytest.importorskip("zarr").create_array(path, data=array, chunks=(70, *array.shape[1:]))
        np.save(path, array)
        return np.load(path, mmap_mode="r")

    yield stored
    for file in filter(None, files):
        file.close()


@pytest.mark.parametrize("options", [{"batch_size": 33, "shuffle": False}, {"batch_size": None}], ids=str)
def test_a_file_trains_like_the_array_in_it(fast_setup, small_windows, store, options):
    random = np.random.default_rng(0)
    X, y = random.integers(1000, 2000, (700, 5)).astype(">i2"), random.normal(50, 9, 700).astype(np.float16)
    weights = random.integers(3, size=700)
    results = []
    for held in (np.asarray, store):
        net = fast_setup.net([5, 6, 1])
        more = {"sample_weight": held(weights), "validation": 0.3, "dropout": 0.2, "epochs": 2}
        history = fast_setup.fit(net, held(X), held(y), **options, **more)
        results.append([*parameters(net), *history.validation_loss, *fast_setup.predict(net, held(X))[:, 0]])
    assert_allclose(*results, rtol=1e-9)
    assert not any(thread.name.startswith("anymlp") for thread in threading.enumerate())


@pytest.mark.parametrize("batch_size", [3, 7, 50])
def test_mixing_visits_each_row_once(setup, small_windows, tmp_path, batch_size):
    np.save(tmp_path / "X.npy", np.eye(101, dtype=bool))
    net = setup.from_weights([np.zeros((1, 101))], [[0]])
    options = {"loss": "absolute_error", "solver": anymlp.SGD(1.0), "reduction": "sum", "epochs": 1}
    setup.fit(net, np.load(tmp_path / "X.npy", "r"), np.full(101, 1e6), batch_size=batch_size, **options)
    assert_array_equal(parameters(net), [1] * 101 + [101])


@pytest.mark.parametrize("rows", [4100, 4200, 4300, 4400])  # which leave different parts of a window over
def test_an_epoch_of_a_sorted_file_ends_on_all_its_parts(small_windows, tmp_path, rows):
    np.save(tmp_path / "X.npy", np.zeros((rows, 3)))
    for seed in range(3):
        net = anymlp.MLP.from_weights([np.zeros((1, 3))], [[0]], seed=seed)
        # At this rate the bias follows the last few batches.
        options = {"solver": anymlp.SGD(0.5), "batch_size": 50, "epochs": 1}
        net.fit(np.load(tmp_path / "X.npy", "r"), np.linspace(0, 1, rows), **options)
        assert net.biases[0][0] == pytest.approx(0.5, abs=0.1)


def test_a_file_sorted_by_class_trains_as_well_as_a_shuffled_one(small_windows, store):
    random = np.random.default_rng(0)
    labels = np.repeat(np.arange(8), 600)
    X = random.normal(0, 1.5, (8, 4))[labels] + random.standard_normal((4800, 4))

    def loss(X_held, **options):
        net = anymlp.MLP([4, 16, 8], output="softmax", seed=0)
        net.fit(
            X_held, labels, solver=anymlp.Adam(anymlp.CosineDecay(0.02)), batch_size=32, epochs=2, **options
        )
        return net.loss_and_gradient(X, labels)[0]

    assert loss(store(X)) < 1.02 * loss(X) < loss(X, shuffle=False) / 1.2


def test_a_large_file_is_never_whole_in_memory(tmp_path, monkeypatch):
    monkeypatch.setitem(streaming._WINDOW_ELEMENTS, "sequential", 2**20)
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.uint8, (800_000, 100))
    X[:, 0] = np.arange(len(X)) % 7
    net = anymlp.MLP([100, 1], seed=0)
    tracemalloc.start()
    net.fit(X, X[:, 0], epochs=1, solver=anymlp.SGD(0.1))
    predicted = net.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes * 2 / 3
    assert_allclose(predicted[:, 0], X[:, 0], atol=1e-3)


def test_an_array_too_large_to_copy_is_streamed_in_the_same_batches(fast_setup, linear, monkeypatch):
    results = []
    for share in (1, 0):
        monkeypatch.setattr(checks, "_SHARE_OF_MEMORY", share)
        net = fast_setup.net([3, 4, 1])
        history = fast_setup.fit(net, *linear[:2], epochs=2, batch_size=8, dropout=0.2, validation=0.2)
        assert history.streamed == (share == 0)
        results.append(parameters(net))
    assert_allclose(*results, rtol=1e-12)


@pytest.mark.parametrize("kind", [scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array])
def test_sparse_equals_dense(fast_setup, small_windows, kind):
    X = np.random.default_rng(0).binomial(3, 0.1, (90, 9))
    results = []
    for held in (X, kind(X)):
        net = fast_setup.net([9, 5, 4], output="softmax")
        fast_setup.fit(net, held, X[:, 0], epochs=2, batch_size=8, dropout=0.2, validation=0.1)
        results.append([*parameters(net), *fast_setup.predict(net, held).ravel()])
    assert_allclose(*results, rtol=1e-9)


def test_a_bad_value_in_a_file_is_named(small_windows, store):
    X = np.ones((300, 2))
    X[271, 1] = np.nan
    with pytest.raises(ValueError, match="X has NaN in row 271, column 1"):
        anymlp.MLP([2, 1]).fit(store(X), np.ones(300))
