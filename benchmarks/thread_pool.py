"""The CPU engine's native worker threads against a kept `ThreadPoolExecutor`, and against one thread."""

import contextlib
import ctypes
import functools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from report import hardware, print_table, ratio, sized

import anymlp
from anymlp import cores
from anymlp.compiler.cpu import executable

ROUNDS, SECONDS = sized((9, 0.1), (1, 0.001))
EXECUTOR = ThreadPoolExecutor(cores.core_count())
entry_at = functools.cache(ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64))


def on_executor(function: int, argument: int, count: int, limit: int) -> None:
    """Stand in for the pool. As there, the caller works too, and a thread that is late is not waited for."""
    futures = [EXECUTOR.submit(entry_at(function), argument, thread, count) for thread in range(1, count)]
    entry_at(function)(argument, 0, count)
    for future in futures:
        if not future.cancel():
            future.result()


WAYS = {
    "Native pool": contextlib.nullcontext,
    "Executor": lambda: mock.patch.object(executable, "run_on_threads", on_executor),
    "One thread": lambda: mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
}


def calls() -> dict[str, Callable[[], object]]:
    X = np.random.default_rng(0).standard_normal((sized(20_480, 1024), 100), np.float32)
    net, y = anymlp.MLP([100, 384, 192, 8], seed=0), X[:, :8].copy()
    net.fit(X, y, epochs=1, batch_size=256)
    return {
        "`predict`, 80 rows": lambda: net.predict(X[:80]),
        "`predict`, 128 rows": lambda: net.predict(X[:128]),
        "`predict`, 256 rows": lambda: net.predict(X[:256]),
        "`predict`, all rows": lambda: net.predict(X),
        "`backward`, 64 rows": lambda: net.backward(X[:64], y[:64]),
        "`fit`, one step of 256 rows": lambda: net.fit(X[:256], y[:256], epochs=1, batch_size=256),
        "`fit`, 3 epochs": lambda: net.fit(X, y, epochs=3, batch_size=256),
    }


def microseconds(call: Callable[[], object], way: Callable[[], contextlib.AbstractContextManager]) -> float:
    with way():
        call()
        count, started = 0, time.perf_counter()
        while (elapsed := time.perf_counter() - started) < SECONDS or not count:
            call()
            count += 1
    return 1e6 * elapsed / count


def row(name: str, call: Callable[[], object]) -> list[object]:
    rounds = [[microseconds(call, way) for way in WAYS.values()] for _ in range(ROUNDS)]
    native, executor, alone = map(statistics.median, zip(*rounds, strict=True))
    return [name, native, executor, alone, ratio(executor, native)]


if __name__ == "__main__":
    header = ["Call", *WAYS, "Executor / native"]
    print_table(
        f"Microseconds, 100-384-192-8, {hardware()}", header, (row(*each) for each in calls().items())
    )
