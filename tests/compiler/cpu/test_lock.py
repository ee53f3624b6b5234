"""Compiling beside other threads, forks, signal handlers and the interpreter's exit."""

import gc
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.compiler.cpu import executable, jit, lock, pool
from tests.compiler.support import compiled
from tests.support import run_python

X = np.random.default_rng(0).standard_normal((3000, 5)).astype(np.float32)


def plus(number):
    """Compile and run a program that no other test has."""
    return compiled(lambda xp, x: x + number, np.zeros(1)).item()


def test_code_is_made_and_freed_only_under_the_lock_that_a_fork_waits_for(monkeypatch):
    for name in ("_find_or_compile", "_compile"):  # as if each program left the caches at once
        monkeypatch.setattr(jit, name, getattr(jit, name).__wrapped__)
    engines, create = [], jit.llvm.create_mcjit_compiler
    monkeypatch.setattr(
        jit.llvm, "create_mcjit_compiler", lambda *a: engines.append(create(*a)) or engines[-1]
    )
    is_locked = []
    callbacks = lambda: is_locked.append(lock._lock._is_owned()), lambda: None
    gc.collect()
    jit.llvm.ffi.register_lock_callback(*callbacks)
    try:
        assert plus(0.001) == 0.001
        gc.collect()
        assert plus(0.002) == 0.002
    finally:
        jit.llvm.ffi.unregister_lock_callback(*callbacks)
    assert set(is_locked) == {True}
    assert [engine.closed for engine in engines] == [True, False]


def test_threads_that_want_one_program_share_its_compilation():
    together, before = threading.Barrier(4), jit._compile.cache_info().misses
    with ThreadPoolExecutor(4) as threads:
        assert [*threads.map(lambda _: together.wait() * 0 + plus(0.003), range(4))] == [0.003] * 4
    assert jit._compile.cache_info().misses == before + 1


def test_a_cached_program_runs_while_another_thread_compiles(monkeypatch):
    def predict():
        return anymlp.MLP([5, 99, 99, 1], seed=0).predict(X, engine="compiled")

    for name in ("core_count", "thread_limit"):
        monkeypatch.setattr(executable, name, lambda: 2)
    expected = predict()
    monkeypatch.setattr(pool, "_pool", None)  # the pool's own code would have to be compiled
    with ThreadPoolExecutor(1) as thread, lock.using_llvm():
        assert_array_equal(thread.submit(predict).result(timeout=30), expected)


def test_a_signal_handler_compiles_in_the_middle_of_a_compilation(monkeypatch):
    net, found, finalize = anymlp.MLP([5, 7, 11, 1], seed=0), [], jit.llvm.ExecutionEngine.finalize_object

    def interrupted(engine):
        monkeypatch.undo()
        signal.raise_signal(signal.SIGTERM)
        finalize(engine)

    monkeypatch.setattr(jit.llvm.ExecutionEngine, "finalize_object", interrupted)
    before = signal.signal(signal.SIGTERM, lambda *_: found.append(net.predict(X, engine="compiled")))
    try:
        assert plus(0.004) == 0.004
    finally:
        signal.signal(signal.SIGTERM, before)
    assert_allclose(found, [net.predict(X, engine="array")], atol=1e-6)


SLOW_COMPILATION = """
import atexit, os, threading, time

@atexit.register  # before anymlp's own handler, so it runs after that
def last_words():
    print("exit")
    may_go_on.set()
    thread.join()
    print(engine_of(3))

import anymlp
from anymlp.compiler.cpu import jit

def engine_of(units):
    return anymlp.MLP([1, units]).fit([[0], [1]], [[0] * units, [1] * units], epochs=1).engine

def slow_link(*args, link=jit._link):
    jit._link = link
    has_begun.set()
    time.sleep(0.2)
    print("linked", flush=True)
    return link(*args)

def work():
    engine_of(1)
    may_go_on.wait()
    print(engine_of(2))

jit._link, has_begun, may_go_on = slow_link, threading.Event(), threading.Event()
(thread := threading.Thread(target=work, daemon=True)).start()
has_begun.wait()
"""


def test_the_exit_waits_for_a_daemon_threads_compilation_and_allows_it_no_other():
    assert run_python(SLOW_COMPILATION).split() == ["linked", "exit", "array", "compiled"]


@pytest.mark.skipif(not hasattr(signal, "alarm"), reason="needs fork")
def test_a_fork_waits_for_another_threads_compilation():
    code = """
if not os.fork():
    __import__("signal").alarm(30)
    print("child", engine_of(4), flush=True)
    os._exit(0)
os.wait()
"""
    assert run_python(SLOW_COMPILATION + code).split()[:3] == ["linked", "child", "compiled"]
