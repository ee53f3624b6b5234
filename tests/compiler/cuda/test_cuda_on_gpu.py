"""Streams, graphs, memory and transfers: what only a device can show."""

import copy
import gc
import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import engines
from anymlp.compiler.cuda import executable, memory
from anymlp.compiler.cuda.device import Device
from anymlp.compiler.cuda.executable import CudaExecutable
from tests.compiler.support import trained_with_concats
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


def test_cuda_is_the_default_for_every_call(cupy, monkeypatch):
    runs, run = [], CudaExecutable.run
    monkeypatch.setattr(CudaExecutable, "run", lambda *args: runs.append(1) or run(*args))
    net = anymlp.MLP([3, 4, 3], members=2, backend="cupy")
    history = net.fit(Y[:20], Y[:20], epochs=1)
    assert (history.engine, history.engine_reason) == ("compiled", None)
    for answer in (net.predict, net.logits, net.predict_members, net.jacobian):
        answer(Y[:20])
    assert len(runs) == 5


@pytest.mark.parametrize(("members", "rows", "width"), [(None, 45, 3), (2, 90, 12)])
def test_concats_train_as_on_arrays(cupy, schedule, members, rows, width):
    found = trained_with_concats("compiled", rows, width, members=members, backend="cupy")
    assert_allclose(found, trained_with_concats("array", rows, width, members=members), atol=1e-5)


def test_cuda_follows_the_users_stream(cupy, schedule, occupy):
    """Before each epoch and each prediction, the data is zeros until the user's stream gets to it."""
    source, data = cupy.asarray(X[:100, :50]), cupy.asarray(X[:100, :50])

    def restore_late(history=None):
        data.fill(0)
        cupy.cuda.get_current_stream().synchronize()
        occupy()
        data[...] = source

    host = anymlp.MLP([50, 50, 3], seed=0, standardize=False)  # it reads its data in place
    net = host.to("cupy")
    host.fit(X[:100, :50], Y[:100], epochs=3, **OPTIONS)
    with cupy.cuda.Stream(non_blocking=True):
        net.fit(data, Y[:100], epochs=3, callback=restore_late, **OPTIONS)
        restore_late()
        assert_allclose(net.predict(data[:30]).get(), host.predict(X[:30, :50]), atol=1e-5)


def through_a_file(net, folder):
    net.save(folder / "net")
    return anymlp.load(folder / "net", "cupy")


MAKERS = {
    "MLP": lambda host, net, folder: new(standardize=False),
    "to": lambda host, net, folder: host.to("cupy"),
    "load": lambda host, net, folder: through_a_file(host, folder),
    "pickle": lambda host, net, folder: pickle.loads(net),
    "deepcopy": lambda host, net, folder: copy.deepcopy(net),
    "set_weights": lambda host, net, folder: net.set_weights(host.weights, host.biases) or net,
}


@pytest.mark.parametrize("maker", MAKERS)
def test_cuda_network_is_ready_on_any_stream(cupy, occupy, tmp_path, maker):
    net = new(int(maker == "set_weights"), standardize=False)
    host, net = new(standardize=False).to("numpy"), pickle.dumps(net) if maker == "pickle" else net
    with cupy.cuda.Stream(non_blocking=True):
        occupy()
        made = MAKERS[maker](host, net, tmp_path)
    with cupy.cuda.Stream(non_blocking=True):
        assert_allclose(made.predict(X[:2]), host.predict(X[:2]), atol=1e-5)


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


def test_cuda_queues_an_epoch_without_waiting_for_the_device(cupy, occupy, monkeypatch):
    """A kernel that spins for a second must still be running when the next epoch has been queued."""
    events, still_spinning, read = [], [], CudaExecutable.read

    def watched_read(executable, scalars):
        still_spinning.append(bool(events) and not events.pop().done)
        return read(executable, scalars)

    def before_the_last(history):
        if len(history.loss) == 3:  # the memory pools have grown by then
            occupy(1)
            events.append(cupy.cuda.get_current_stream().record())

    monkeypatch.setattr(CudaExecutable, "read", watched_read)
    trained(epochs=4, callback=before_the_last)
    assert still_spinning == [False, False, False, True]


@pytest.mark.parametrize("solver", [anymlp.Adam(), anymlp.LBFGS()], ids=["steps", "sums"])
def test_cuda_host_stays_within_two_runs_of_the_device(cupy, occupy, monkeypatch, solver):
    """Or else the time limit, Ctrl-C and the bar would follow the queue."""
    events, unfinished, run = [], [], CudaExecutable.run

    def slow_run(*args):
        unfinished.append(sum(not event.done for event in events[:-1]))
        occupy(0.01)
        run(*args)
        events.append(cupy.cuda.get_current_stream().record())

    monkeypatch.setattr(CudaExecutable, "run", slow_run)
    monkeypatch.setattr(engines, "_budget", lambda backend: (1, 1))
    anymlp.MLP([3, 3], backend="cupy").fit(np.tile(Y, (2, 1)), np.tile(Y, (2, 1)), epochs=1, solver=solver)
    assert len(unfinished) > 7
    assert not any(unfinished)


def test_cuda_captures_each_graph_once_and_none_to_predict(cupy, monkeypatch):
    captures, capture = [], Device.capture
    monkeypatch.setattr(Device, "capture", lambda *args: captures.append(1) or capture(*args))
    net = new()
    net.fit(X, Y, epochs=3, callback=lambda _: None, **OPTIONS)
    for rows in range(2, 64, 5):
        net.predict(X[:rows])
    assert len(captures) == 2  # 16 steps, and the rest of an epoch


def test_cuda_memory_of_a_prediction_follows_its_rows(cupy):
    pool, net = cupy.get_default_memory_pool(), anymlp.MLP([784, 256, 128, 10], backend="cupy")
    before = pool.used_bytes()
    net.predict(np.ones((2, 784), np.float32))
    assert pool.used_bytes() - before < 2e6


def test_cuda_takes_a_step_in_two_parts_without_copying_each_array(cupy, monkeypatch):
    """A batch that is too large for one step is taken in pieces, as several processes would take it."""
    views, loads = [], []
    monkeypatch.setattr(engines, "_budget", lambda backend: (10**12, 1))
    for name, calls in (("_view", views), ("load", loads)):
        method = getattr(CudaExecutable, name)
        monkeypatch.setattr(CudaExecutable, name, lambda *args, m=method, c=calls: c.append(1) or m(*args))

    def copies(batch_size):
        views.clear(), loads.clear()
        net = anymlp.MLP([3, 9, 9, 3], backend="cupy", seed=0)
        on_host = net.to("numpy")
        for each in (net, on_host):
            each.fit(Y, Y, epochs=1, batch_size=batch_size)
        assert_allclose(parameters(net), parameters(on_host), atol=1e-5)
        return len(views), len(loads)

    assert copies(300) == copies(600)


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


@pytest.mark.parametrize("option", ["tf32", "bf16"])
def test_cuda_float32_means_float32_unless_rounding_is_allowed(cupy, device, option):
    """Under tf32, cuBLAS may keep all digits."""
    fast, exact = new(**{option: True}), new()
    reference = exact.to("numpy").predict(X)
    rounded = fast.predict(X, engine="compiled")
    assert_allclose(exact.predict(X, engine="compiled"), reference, atol=1e-5)
    assert_allclose(rounded, reference, atol=2e-2 if option == "bf16" else 1e-2)
    if option == "bf16" and device.limits.has_tf32:
        assert abs(rounded - reference).max() > 1e-4


@pytest.mark.parametrize(
    ("rows", "batch_size", "members"), [(60, 60, None), (50, 20, 2), (37, 2, None), (5000, 2500, None)]
)
def test_cuda_takes_many_epochs_in_a_run_with_the_bits_of_single_ones(
    cupy, schedule, monkeypatch, rows, batch_size, members
):
    reads, read = [], CudaExecutable.read
    monkeypatch.setattr(CudaExecutable, "read", lambda *args: reads.append(1) or read(*args))
    x, found = np.resize(Y, (rows, 3)), []
    for callback in (lambda _: None, None):
        reads.clear()
        net = anymlp.MLP([3, 2, 1], backend="cupy", members=members, seed=0)
        options = {"batch_size": batch_size, "solver": anymlp.Adam(anymlp.CosineDecay(0.01)), "dropout": 0.1}
        history = net.fit(x, x[:, 0], epochs=20, callback=callback, engine="compiled", **options)
        found.append([parameters(net).tolist(), history.loss, history.member_loss])
    assert found[0] == found[1]
    assert len(reads) == 2  # the last epoch goes alone


def test_cuda_resident_launches_may_end_within_an_epoch(cupy, monkeypatch):
    def outcome():
        net = anymlp.MLP([3, 2, 1], backend="cupy", seed=0)
        return net.fit(Y[:50], X[:50, 0], epochs=9, batch_size=20).loss

    expected, make = outcome(), executable.make_program

    def with_short_launches(*args):
        program = copy.copy(make(*args))
        program.steps_in_a_launch = 4
        return program

    monkeypatch.setattr(executable, "make_program", with_short_launches)
    assert outcome() == expected


def test_cuda_predicts_with_more_arrays_than_a_kernel_can_be_given(cupy, monkeypatch):
    monkeypatch.setattr(memory, "_MAX_ARGUMENT_BYTES", 0)
    net = anymlp.MLP([3, 7, 11], seed=0)
    assert_allclose(net.to("cupy").predict(Y, engine="compiled"), net.predict(Y), atol=1e-5)


def test_cuda_works_on_the_networks_device(cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("needs two GPUs")
    with cupy.cuda.Device(1):
        net = new()
    net.fit(X, Y, epochs=3, **OPTIONS)
    assert (net.weights[0].device.id, cupy.cuda.Device().id) == (1, 0)
    assert_allclose(parameters(net), trained(), atol=1e-5)
