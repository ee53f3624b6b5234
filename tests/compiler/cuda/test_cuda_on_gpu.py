"""What only a real GPU can show."""

import gc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.compiler.cuda.device import Device
from tests.support import parameters

X = np.random.default_rng(0).standard_normal((1000, 150), np.float32)
Y = X[:, :3] * X[:, 3:6]
OPTIONS = {"batch_size": 49, "dropout": 0.1, "engine": "compiled"}


def new(seed=0, **options):
    return anymlp.MLP([150, 200, 3], activation="tanh", backend="cupy", seed=seed, **options)


def trained(seed=0, data=X, **options):
    net = new(seed)
    net.fit(data, Y, **{"epochs": 3} | OPTIONS | options)
    return parameters(net)


def test_cuda_follows_the_users_stream(cupy):
    expected = trained(data=cupy.asarray(X))
    with cupy.cuda.Stream(non_blocking=True):
        late, source, busy = (
            cupy.zeros(X.shape, np.float32),
            cupy.asarray(X),
            cupy.ones((8192, 8192), np.float32),
        )
        busy @ busy @ busy
        late[...] = source  # work on any other stream would see zeros
        assert_array_equal(trained(data=late), expected)


def test_cuda_trains_two_networks_in_turn(cupy):
    nets = [new(0), new(1)]
    nets[0].fit(X, Y, epochs=3, callback=lambda _: nets[1].fit(X, Y, epochs=1, **OPTIONS), **OPTIONS)
    for seed, net in enumerate(nets):
        assert_array_equal(parameters(net), trained(seed))


def test_cuda_graphs_outlive_a_freed_pool(cupy):
    litter = []

    def free_and_overwrite(history):
        gc.collect()
        cupy.get_default_memory_pool().free_all_blocks()
        litter.extend(cupy.full(2**power, np.nan, np.float32) for power in range(7, 24))

    assert_array_equal(trained(callback=free_and_overwrite), trained())


def test_cuda_takes_a_new_rate_between_replays(cupy):
    solver = anymlp.SGD(0.01)
    changed = trained(solver=solver, callback=lambda _: setattr(solver, "rate", 0.0))
    assert_array_equal(changed, trained(solver=anymlp.SGD(0.01), epochs=1))


def test_cuda_queues_an_epoch_without_waiting_for_the_device(cupy, monkeypatch):
    """A kernel that spins for a second must still be running when the next epoch has been queued."""
    from anymlp.compiler.cuda.machine import CudaMachine

    spin = cupy.RawKernel(
        'extern "C" __global__ void spin() { for (long long t = clock64(); clock64() - t < 2000000000LL;); }',
        "spin",
    )
    spin.compile()
    events, still_spinning, read = [], [], CudaMachine.read

    def watched_read(machine, scalars):
        still_spinning.append(bool(events) and not events.pop().done)
        return read(machine, scalars)

    def occupy(history):
        if len(history.loss) == 3:  # the memory pools have grown by then
            spin((1,), (1,), ())
            events.append(cupy.cuda.get_current_stream().record())

    monkeypatch.setattr(CudaMachine, "read", watched_read)
    trained(epochs=4, callback=occupy)
    assert still_spinning == [False, False, False, True]


def test_cuda_captures_each_graph_once(cupy, monkeypatch):
    captures, capture = [], Device.capture
    monkeypatch.setattr(Device, "capture", lambda *args: captures.append(1) or capture(*args))
    trained(epochs=5)
    assert len(captures) == 3  # 16 steps, one step, and the short step


def test_cuda_memory_goes_with_the_network(cupy):
    pool = cupy.get_default_memory_pool()
    trained()
    gc.collect()
    before, net = pool.used_bytes(), new()
    net.fit(X, Y, epochs=1, **OPTIONS)
    net.predict(X, engine="compiled")
    assert pool.used_bytes() > before
    del net
    assert pool.used_bytes() == before


@pytest.mark.parametrize("engine", ["compiled", "array"])
def test_cuda_out_of_memory_leaves_the_network_usable(cupy, engine):
    net, pool = new(), cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(size=pool.total_bytes() + 2**20)
    try:
        with pytest.raises(MemoryError, match="batch_size"):
            net.fit(np.tile(X, (100, 1)), np.tile(Y, (100, 1)), batch_size=None, engine=engine)
    finally:
        pool.set_limit(size=0)
    net.fit(X, Y, epochs=3, **OPTIONS)
    assert_array_equal(parameters(net), trained())


def test_cuda_float32_means_float32_unless_tf32_is_chosen(cupy):
    fast, exact = new(tf32=True), new()
    reference = exact.to("numpy").predict(X)
    rounded = fast.predict(X, engine="compiled")
    assert_allclose(exact.predict(X, engine="compiled"), reference, atol=1e-5)
    assert_allclose(rounded, reference, atol=1e-2)
    if int(cupy.cuda.Device().compute_capability) >= 80:
        assert abs(rounded - reference).max() > 1e-5


def test_cuda_works_on_the_networks_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        net = new()
    net.fit(X, Y, epochs=3, **OPTIONS)
    assert (net.weights[0].device.id, cupy.cuda.Device().id) == (1, 0)
    assert_allclose(parameters(net), trained(), atol=1e-5)
