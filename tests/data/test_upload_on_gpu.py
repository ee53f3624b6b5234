"""Host data on its way to a GPU."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import backends
from anymlp.data import dataset, statistics
from tests.support import parameters

VALUES = np.random.default_rng(0).integers(200, size=(5000, 3))
HOLDERS = {
    "bytes": VALUES.astype(np.uint8),
    "booleans": VALUES > 99,
    "halves": VALUES.astype(np.float16),
    "large integers": VALUES + 10**12,
    "by columns": np.asfortranarray(VALUES / 7),
    "backwards": (VALUES / 7)[::-1, ::-1],
    "big-endian": VALUES.astype(">f4"),
    "long doubles": VALUES.astype(np.longdouble),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_host_data_is_summarised_and_shuffled_on_the_device_as_on_numpy(cupy, monkeypatch, holder):
    X, sites, of_block = HOLDERS[holder], [], statistics._of_block
    monkeypatch.setattr(backends, "_UPLOAD_PIECE_BYTES", 10_000)
    monkeypatch.setattr(statistics, "_of_block", lambda *args: sites.append(args[0].name) or of_block(*args))
    nets = [anymlp.MLP([3, 1], backend=name, dtype="float64", seed=0) for name in ("numpy", "cupy")]
    for net in nets:
        net.fit(X, VALUES[:, 0], epochs=2, batch_size=1000, solver=anymlp.SGD(0.1))
    assert sites == ["numpy"] * 2 + ["cupy"] * 2
    assert_allclose(*map(parameters, nets), rtol=1e-9)


def test_a_large_table_pins_little_memory_and_is_kept_once(cupy, request):
    X, pinned, held = np.ones((10_000, 1000), np.float32), [], []
    pool, pinned_pool = cupy.get_default_memory_pool(), cupy.get_default_pinned_memory_pool()
    cupy.cuda.set_pinned_memory_allocator(lambda size: pinned.append(size) or pinned_pool.malloc(size))
    request.addfinalizer(lambda: cupy.cuda.set_pinned_memory_allocator(pinned_pool.malloc))
    gc.collect()
    before, net = pool.used_bytes(), anymlp.MLP([1000, 1], backend="cupy")
    net.fit(
        X,
        X[:, 0],
        epochs=1,
        batch_size=None,
        callback=lambda _: held.append(pool.used_bytes()),
        engine="array",
    )
    net.predict(X, engine="array")
    assert max(pinned) < X.nbytes / 8
    assert X.nbytes < held[0] - before < 1.2 * X.nbytes


@pytest.mark.parametrize("in_a_file", [False, True])
def test_free_memory_changes_no_batch(cupy, monkeypatch, request, tmp_path, in_a_file):
    X, pool = (
        np.random.default_rng(0).standard_normal((5000, 100), np.float32),
        cupy.get_default_memory_pool(),
    )
    if in_a_file:
        monkeypatch.setattr(dataset, "_MAX_ELEMENTS_TO_LOAD", 0)
        np.save(tmp_path / "X.npy", X)
        X = np.load(tmp_path / "X.npy", "r")
    request.addfinalizer(lambda: pool.set_limit(size=0))
    found, streamed = [], []
    for copies in (99, 3.5, 2.5):
        net = anymlp.MLP([100, 1], backend="cupy", seed=0)
        gc.collect()
        pool.free_all_blocks()
        pool.set_limit(size=int(pool.total_bytes() + copies * X.nbytes))
        streamed.append(net.fit(X, X[:, 0], epochs=2, batch_size=500, solver=anymlp.SGD(0.1)).streamed)
        found.append(parameters(net))
    assert streamed == [in_a_file, True, True]
    assert_allclose(found[1], found[0], atol=0 if in_a_file else 1e-6)
    assert_array_equal(found[2], found[1])


@pytest.mark.parametrize("shape", [(1024, 3), (1025, 3), (2, 4096, 5), (270_001, 2)])
def test_a_tall_array_is_reduced_in_groups_of_rows(cupy, shape):
    x, heights = np.random.default_rng(0).integers(-999, 999, shape), []
    for name in ("sum", "min", "max"):

        def reduce(array, name=name, **options):
            heights.append(array.shape[-2])
            return getattr(cupy, name)(array, **options)

        found = backends.over_rows(reduce, cupy.asarray(x))
        assert_array_equal(found.get(), getattr(x, name)(axis=-2, keepdims=True))
    assert max(heights) <= 1024


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_data_larger_than_the_free_memory_trains_and_predicts(cupy, engine):
    X = np.random.default_rng(0).standard_normal((50_000, 50), np.float32)
    net, pool = anymlp.MLP([50, 1], backend="cupy", seed=0), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + X.nbytes * 3 // 4)
    try:
        net.fit(X, X[:, 0], solver=anymlp.SGD(0.5), epochs=1, batch_size=1000, engine=engine)
        predicted = net.predict(X, engine=engine)
    finally:
        pool.set_limit(size=0)
    assert abs(predicted[:, 0] - X[:, 0]).max() < 1e-3


def test_settings_for_members_may_lie_on_the_gpu(cupy):
    assert anymlp.SGD(cupy.asarray([0.5, 0.25])).rate == (0.5, 0.25)
