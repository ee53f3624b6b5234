"""Threads: how many a run gets, that they change no bit, and the pool among forks and other callers."""

import os
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import threads
from anymlp.compiler.cpu import executable
from anymlp.compiler.cpu.shares import Ledger
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.namespace import make_graph
from tests.compiler.support import compiled
from tests.support import parameters, run_python

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
X = np.random.default_rng(0).standard_normal((1500, 67)).astype(np.float32)


def trained(seed=0):
    net = anymlp.MLP([67, 200, 130, 3], activation="gelu", seed=seed)
    net.fit(X, X[:, :3], epochs=2, batch_size=301, engine="compiled")
    return np.append(parameters(net), net.predict(X))


@pytest.fixture
def cores(monkeypatch):
    """A function that sets the number of cores, and returns a list of the threads of each later run."""
    for name in threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    counts, run, new = [], executable.run_on_threads, Ledger.new

    def uneven(ledger):
        """Give the threads very different shares, which must change no result."""
        weights = ledger.weights_in(memory := new(ledger))
        weights[:] = np.random.default_rng(0).choice([1, 30, 100, 256], weights.shape)
        return memory

    monkeypatch.setattr(Ledger, "new", uneven)
    monkeypatch.setattr(executable, "run_on_threads", lambda *args: counts.append(args[2]) or run(*args))

    def pretend(count):
        for module in (threads, executable):
            monkeypatch.setattr(module, "core_count", lambda: count)
        counts.clear()
        return counts

    return pretend


def layer(capacity, width, *, learns):
    """An executable of one layer. It either moves its weights in each step, or sums in the steps' order."""

    def graph(xp, recorder):
        x = recorder.input(Role.STREAM, (DynamicDim(capacity), width), "float32")
        weights = recorder.input(Role.CARRIED if learns else Role.FIXED, (width, width), "float32")
        y = xp.tanh(x @ weights)
        if learns:
            return recorder.graph([weights + x.mT @ y / (10 * max(capacity, width))])
        total = recorder.input(Role.CARRIED, (width,), "float32")
        return recorder.graph([total / 2 + xp.sum(y, axis=0)], [y])

    made = executable.CpuExecutable(make_graph(graph))
    if learns:
        made.load(0, random_rows(width, width) / width)
    else:
        made.bind([random_rows(width, width) / width])
    return made


def random_rows(rows, width):
    return np.random.default_rng(rows).standard_normal((rows, width), np.float32)


def test_any_number_of_threads_gives_a_network_the_same_bits(cores):
    cores(1)
    alone = trained()
    for count in (2, 8, 64):
        used = cores(count)
        assert_array_equal(trained(), alone)
        assert max(used) >= min(count, 9)


@pytest.mark.parametrize(("capacity", "width"), [(1500, 40), (130, 90), (300, 400), (1, 800)])
@pytest.mark.parametrize("learns", [False, True])
def test_shared_runs_match_numpy_and_a_lone_run(cores, capacity, width, learns):
    x = random_rows(12 * capacity + capacity // 3, width)
    weights, total, outputs = random_rows(width, width).astype(float) / width, 0, []
    for batch in np.split(x, range(capacity, len(x), capacity)):
        outputs.append(y := np.tanh(batch @ weights))
        weights, total = (
            weights + learns * batch.T @ y / (10 * max(capacity, width)),
            total / 2 + y.sum(axis=0),
        )
    found = []
    for count in (1, 64):
        used, made = cores(count), layer(capacity, width, learns=learns)
        found.append(np.vstack([*made.run([x]), *made.snapshot()]))
    assert used
    assert_array_equal(*found)
    assert_allclose(found[0], weights if learns else np.vstack([*outputs, total]), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 9])
def test_a_few_rows_share_large_matrices_by_columns(cores, rows):
    def function(xp, x, w):
        return (x @ w) @ w.mT

    random = np.random.default_rng(0)
    x, w = (random.integers(-2, 3, shape).astype(np.float32) for shape in [(rows, 1300), (1300, 1100)])
    for count in (2, 64):
        used = cores(count)
        assert_array_equal(compiled(function, x, w), function(np, x, w))
        assert used


def test_the_threads_follow_the_rows_and_the_limit_of_each_run(cores, monkeypatch):
    used, small = cores(64), layer(512, 16, learns=False)  # one step is too little to share
    for rows in (512, 40_000, 2_000_000):
        small.run([np.zeros((rows, 16), np.float32)])
    assert 1 < used[0] < 16
    assert used[1:] == [64]
    used.clear()
    for limit in ("1", "3"):
        monkeypatch.setenv("OMP_NUM_THREADS", limit)
        small.run([np.zeros((400_000, 16), np.float32)])
    assert used == [3]


def test_threadpoolctl_limits_the_threads(cores):
    used = cores(64)
    with threadpoolctl.threadpool_limits(3):
        trained()
    assert max(used) == 3


def test_several_threads_train_and_predict_at_once():
    net = anymlp.MLP([67, 50, 2])
    pieces = [X[start : start + 1 + start % 3 * 400] for start in range(60)]
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(trained, range(4))), [*map(trained, range(4))])
        assert_array_equal(
            np.vstack([*pool.map(net.predict, pieces)]), np.vstack([*map(net.predict, pieces)])
        )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_forked_child_runs_old_programs_and_compiles_new_ones():
    code = """
        import multiprocessing, numpy as np, anymlp
        X = np.random.default_rng(0).standard_normal((2000, 100))
        def loss(units):
            return anymlp.MLP([100, units, 1], seed=0).fit(X, X[:, 0], epochs=1, batch_size=500).loss
        before = loss(300)
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(loss, [300, 200]) == [before, loss(200)])
    """
    assert run_python(code) == "True"


def test_idle_networks_keep_no_memory_for_their_threads(cores, monkeypatch):
    for module in (anymlp.engines, anymlp.inference):
        monkeypatch.setattr(module, "core_count", lambda: 64)
    used, rows = cores(64), np.zeros((60_000, 20), np.float32)
    nets = [anymlp.MLP([20, 256, 256, 1], seed=seed) for seed in range(3)]
    nets[0].predict(rows)
    tracemalloc.start()
    try:
        for net in nets[1:]:
            net.predict(rows)
        kept, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert max(used) >= 16
    assert kept < 5e6  # the threads of one run take 0.8 MB each


POOL = """
import os, time, numpy as np, anymlp
from anymlp import threads
from anymlp.compiler.cpu import executable
executable.core_count = executable.thread_limit = lambda: 4
net, X = anymlp.MLP([50, 256, 256, 5], seed=0), np.ones((3000, 50), np.float32)

def tasks():
    return {int(name) for name in os.listdir("/proc/self/task")}

others, first = tasks(), net.predict(X)
workers = tasks() - others
"""


@on_linux
def test_workers_are_kept_and_sleep_when_idle():
    code = """
net.predict(X)
for _ in range(6000):
    time.sleep(0.01)
    states = [open(f"/proc/self/task/{task}/stat").read().rsplit(")")[-1].split()[0] for task in workers]
    if set(states) == {"S"}:
        break
print(tasks() - others == workers, *states)
"""
    assert run_python(POOL + code) == "True S S S"


@on_linux
def test_workers_stop_for_a_fork_and_start_again_on_both_sides():
    code = """
def is_restarted():
    before = tasks()
    return (net.predict(X) == first).all() and len(tasks() - before) == 3

if not (child := os.fork()):
    os._exit(int(not is_restarted()))
status = os.waitpid(child, 0)[1]
print(status, workers & tasks(), is_restarted())
"""
    assert run_python(POOL + code) == "0 set() True"


@on_linux
def test_workers_follow_their_callers_affinity():
    code = """
os.sched_setaffinity(0, core := {min(os.sched_getaffinity(0))})
for _ in range(1000):  # a worker that wakes late misses a call
    if any(os.sched_getaffinity(task) != core for task in workers):
        net.predict(np.tile(X, (8, 1)))
print(all(os.sched_getaffinity(task) == core for task in workers))
"""
    assert run_python(POOL + code) == "True"


def test_the_floating_point_mode_is_left_as_it_was():
    trained()
    assert np.float32(1e-38) / np.float32(10) > 0
