"""Compiled code on other processors, with wrong arrays, and after it has left the cache."""

import numpy as np
import pytest

import anymlp
from anymlp import engines
from anymlp.compiler.cpu import codegen, executable, pool
from anymlp.compiler.cpu.target import Target
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.plan import make_plan
from anymlp.compiler.record import Recorder, take
from tests.compiler.support import assembly
from tests.support import run_python

X = np.random.default_rng(0).standard_normal((1500, 67)).astype(np.float32)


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
def test_a_step_and_the_pool_compile_for_other_processors(monkeypatch, target, sign):
    graphs, make = [], engines.make_executable
    monkeypatch.setattr(
        engines, "make_executable", lambda graph, *args: graphs.append(graph) or make(graph, *args)
    )
    net = anymlp.MLP([67, 90, 70, 3], activation=["sine", "gelu"], output="softmax")
    net.fit(X, X[:, :3].argmax(axis=1), epochs=1, dropout=0.1)
    assert sign in assembly(codegen.generate(make_plan(graphs[0]), target, cores=2).text, target)
    assert "PyThread_acquire_lock" in assembly(pool.generate(target), target)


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
    taker = executable.CpuExecutable(recorder.graph([], [take(*inputs)]))

    def run(table, rows):
        taker.bind([table])
        return taker.run([rows])[0].tolist()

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
        jit._find_or_compile.cache_clear()
        jit._compile.cache_clear()
        del cycle
        print(gc.collect() > 0, len(jit._unused), anymlp.MLP([1, 2]).predict([1]).size, len(jit._unused))
    """
    assert run_python(code) == "True 1 2 0"
