"""Two threads against one, where a core is as fast as the other, four times slower, or busy. Linux only."""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import numpy as np
from report import hardware, print_table, ratio, sized
from thread_pool import microseconds

import anymlp
from anymlp.compiler.cpu import entries, shares
from anymlp.compiler.cpu.ir import FunctionBuilder, Pointer, Value
from anymlp.compiler.cpu.target import host

ROUNDS, WARM_CALLS = sized((3, 12), (1, 1))
SLOW_THREAD = ctypes.c_int64(-1)
invoke = FunctionBuilder.invoke


def invoke_and_idle(code: FunctionBuilder, name: str, *args: Value | Pointer | int) -> None:
    """Generate a call. After a stage, the slow thread then idles for three times what the stage took."""
    if not (name.startswith("stage") and len(code._parameters) == 3):  # (table, thread, threads)
        return invoke(code, name, *args)
    started = shares.read_clock(code, host())
    invoke(code, name, *args)
    slow = code.index(ctypes.addressof(SLOW_THREAD)).as_pointer("i64").load()
    with code.when(slow.equals(Value(code, code._parameters[1].split()[1], "i64"))):
        until = started + 4 * (shares.read_clock(code, host()) - started)
        entries.spin_until(code, host(), lambda: shares.read_clock(code, host()) >= until)


@contextlib.contextmanager
def slowed(thread: int) -> Iterator[None]:
    SLOW_THREAD.value = thread
    yield
    SLOW_THREAD.value = -1


@contextlib.contextmanager
def busy_core() -> Iterator[None]:
    """Run three processes without pause on the last core."""
    loop = f"import os; os.sched_setaffinity(0, [{max(os.sched_getaffinity(0))}]); print()\nwhile True: pass"
    with contextlib.ExitStack() as stack:
        for _ in range(3):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-uc", loop], stdout=-1))
            stack.callback(process.kill)
            process.stdout.readline()
        yield


WAYS = {
    "One thread, µs": lambda: mock.patch.dict(os.environ, OMP_NUM_THREADS="1"),
    "Equal cores": contextlib.nullcontext,
    "The second at a quarter speed": partial(slowed, 1),
    "The first at a quarter speed": partial(slowed, 0),
    "The second shared with three processes": busy_core,
}


def calls(sizes: list[int], batch: int, rows: int) -> Iterator[tuple[str, Callable[[], object]]]:
    X = np.random.default_rng(0).standard_normal((rows, sizes[0]), np.float32)
    net, y, name = anymlp.MLP(sizes, seed=0), X[:, : sizes[-1]].copy(), "-".join(map(str, sizes))
    yield f"`fit`, {name}, batch {batch:,}", partial(net.fit, X, y, epochs=2, batch_size=batch)
    yield f"`predict`, {batch:,} rows", partial(net.predict, X[:batch])
    yield f"`predict`, {rows:,} rows", partial(net.predict, X)
    yield f"`loss_and_gradient`, {rows:,} rows", partial(net.loss_and_gradient, X, y)


def settled(call: Callable[[], object], way: Callable[[], contextlib.AbstractContextManager]) -> float:
    """Time a call, once the threads' shares have had up to a second to follow the change."""
    with way():
        deadline = time.perf_counter() + 1
        for _ in range(WARM_CALLS):
            if time.perf_counter() < deadline:
                call()
        return microseconds(call, contextlib.nullcontext)


def row(name: str, call: Callable[[], object]) -> list[object]:
    rounds = [[settled(call, way) for way in WAYS.values()] for _ in range(ROUNDS)]
    alone, *others = map(statistics.median, zip(*rounds, strict=True))
    return [name, alone, *(ratio(other, alone) for other in others)]


if __name__ == "__main__":
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    FunctionBuilder.invoke = invoke_and_idle
    workloads = sized(
        [([50, 256, 256, 5], 256, 20_480), ([512, 1024, 1024, 10], 1024, 4096)],
        [([50, 256, 256, 5], 256, 512)],
    )
    rows = (row(*call) for workload in workloads for call in calls(*workload))
    print_table(f"Time on two threads over that on one, {hardware()}", ["Call", *WAYS], rows)
