"""Compiled code among other things: threads, forks, other processors, and wrong arrays."""

import _thread
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import threadpoolctl
from numpy.testing import assert_array_equal

import anymlp
from anymlp import engines
from anymlp.compiler.cpu import executable, jit, threads
from anymlp.compiler.cpu.target import Target
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.record import Recorder, take
from tests.support import parameters, run_python

X = np.random.default_rng(0).standard_normal((1500, 67)).astype(np.float32)


def trained(seed=0):
    net = anymlp.MLP([67, 200, 130, 3], activation="gelu", seed=seed)
    net.fit(X, X[:, :3], epochs=2, batch_size=301, engine="compiled")
    return np.append(parameters(net), net.predict(X))


@pytest.fixture
def cores(monkeypatch):
    for name in threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "_blas_libraries", list)

    def pretend(count):
        for module in (threads, executable):
            monkeypatch.setattr(module, "core_count", lambda: count)

    return pretend


def test_any_number_of_threads_gives_the_same_bits(cores):
    cores(1)
    alone = trained()
    for count in (2, 5):
        cores(count)
        assert_array_equal(trained(), alone)


@pytest.mark.parametrize(("limit", "helpers"), [("1", 0), ("2", 1), ("", 2)])
def test_the_environment_limits_the_threads(cores, monkeypatch, limit, helpers):
    cores(3)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    numbers, thread = set(), _thread.start_new_thread
    monkeypatch.setattr(_thread, "start_new_thread", lambda f, a: numbers.add(a[0]) or thread(f, a))
    trained()
    assert len(numbers) == helpers


def test_threadpoolctl_limits_the_threads():
    with threadpoolctl.threadpool_limits(1):
        assert threads.thread_limit() == 1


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


def test_the_floating_point_mode_is_left_as_it_was():
    trained()
    assert np.float32(1e-38) / np.float32(10) > 0


@pytest.mark.parametrize(
    ("target", "sign"),
    [
        (Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "zmm31"),
        (Target("x86_64-pc-windows-msvc", "haswell", "+avx"), "ymm15"),
        (Target("aarch64-unknown-linux-gnu", "neoverse-n1"), "fmla\tv"),
        (Target("arm64-apple-darwin", "apple-m1"), "fmla"),
    ],
    ids=["AVX-512", "Windows", "Arm", "Apple"],
)
def test_a_step_compiles_for_other_processors(monkeypatch, target, sign):
    graphs, make = [], engines.make_executable
    monkeypatch.setattr(
        engines, "make_executable", lambda graph, *args: graphs.append(graph) or make(graph, *args)
    )
    net = anymlp.MLP([67, 90, 70, 3], activation=["sine", "gelu"], output="softmax")
    net.fit(X, X[:, :3].argmax(axis=1), epochs=1, dropout=0.1)
    assert sign in jit.assembly(graphs[0], target, threads=2)


@pytest.mark.parametrize(
    ("table", "rows", "error"),
    [
        (np.ones((3, 2)), np.int32([3]), IndexError),
        (np.ones((3, 2)), np.int32([-1]), IndexError),
        (np.ones((3, 2)), np.int64([0]), ValueError),
        (np.ones((3, 1)), np.int32([0]), ValueError),
        (np.ones((3, 2), np.float32), np.int32([0]), ValueError),
        (np.ones((2, 3)).T, np.int32([0]), ValueError),
        ([[1.0, 1.0]], np.int32([0]), TypeError),
    ],
)
def test_arrays_are_verified_before_they_are_read(table, rows, error):
    recorder = Recorder()
    inputs = (
        recorder.input(Role.FIXED, (DynamicDim(), 2), "float64"),
        recorder.input(Role.STREAM, (DynamicDim(4),), "int32"),
    )
    runner = executable.CpuExecutable(recorder.graph([], [take(*inputs)]))

    def run(table, rows):
        runner.bind([table])
        return runner.run([rows])[0].tolist()

    with pytest.raises(error):
        run(table, rows)
    assert run(np.eye(2), np.int32([1, 1, 0, 1, 0])) == [[0, 1], [0, 1], [1, 0], [0, 1], [1, 0]]


def test_a_program_that_left_the_cache_can_be_collected_in_a_cycle():
    code = """
        import gc, anymlp
        from anymlp.compiler.cpu import jit
        gc.disable()
        cycle = [anymlp.MLP([1, 1])]
        cycle += [cycle, cycle[0].predict([1])]
        jit._compile.cache_clear()
        del cycle
        print(gc.collect() > 0)
    """
    assert run_python(code) == "True"
