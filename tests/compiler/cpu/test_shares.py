"""How threads divide a stage: the reviews of their weights, on made-up times."""

import ctypes

import numpy as np
import pytest

from anymlp.compiler.cpu.ir import FunctionBuilder, Module
from anymlp.compiler.cpu.jit import NativeCode
from anymlp.compiler.cpu.shares import Ledger, read_clock
from anymlp.compiler.cpu.target import host

LEDGER, STAGE = Ledger(stages=3, parts=8), 1
WORDS = ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64


@pytest.fixture(scope="module")
def native():
    module = Module()
    LEDGER.emit_review(module, exported=True)
    code = FunctionBuilder(module)
    memory, part, time = code.pointer_parameter("i64"), code.index_parameter(), code.index_parameter()
    LEDGER.time(memory, code.index(STAGE), part).store(time)
    module.define(code, "spend", exported=True)
    code = FunctionBuilder(module)
    code.pointer_parameter("i64").store(read_clock(code, host()))
    module.define(code, "now", exported=True)
    return NativeCode(module.text(), host())


def durations(native, memory, slowness, units, start_up=0, reviews=600):
    """Return how long the stage lasts before each review. A part costs its units and, if any, a start-up."""
    spend, review = (ctypes.CFUNCTYPE(None, *WORDS)(native.addresses[name]) for name in ("spend", "review"))
    found = []
    for _ in range(reviews):
        edges = np.cumsum([0, *LEDGER.weights_in(memory)[STAGE, : len(slowness)]])
        counts = np.diff(np.floor(edges * units / edges[-1] + 0.5))
        times = (counts + start_up * (counts > 0)) * slowness
        for part, time in enumerate(times):
            spend(memory.ctypes.data, part, int(1000 * time))
        review(memory.ctypes.data, STAGE, len(slowness))
        found.append(times.max())
    return np.array(found)


@pytest.mark.parametrize(
    ("slowness", "units", "start_up", "best"),
    [
        ([1, 4], 1000, 0, 800),
        ([4, 1], 1000, 0, 800),
        ([1, 1, 1, 1, 4, 4, 4, 4], 1000, 0, 200),
        ([1, 4], 2, 0, 2),  # the slow thread is best left out
        ([4, 1], 1, 0, 1),
        ([1, 4], 100, 50, 150),
        ([1, 1], 3, 0, 2),  # nothing evens these out
        ([1] * 8, 12, 0, 2),
    ],
)
def test_a_stage_comes_near_its_least_time(native, slowness, units, start_up, best):
    assert durations(native, LEDGER.new(), slowness, units, start_up)[100:].mean() < 1.12 * best


def test_even_parts_and_other_stages_keep_their_weights(native):
    memory = LEDGER.new()
    durations(native, memory, [1, 1.05, 0.95], 1000, reviews=10)
    durations(native, memory, [1, 50, 1], 1000, reviews=1)  # an interruption
    durations(native, memory, [1, 1.05, 0.95], 1000, reviews=10)
    assert np.ptp(LEDGER.weights_in(memory)) == 0
    durations(native, memory, [1, 2, 1], 1000, reviews=10)
    assert (np.ptp(LEDGER.weights_in(memory), axis=1) > 0).tolist() == [False, True, False]


def test_the_shares_follow_cores_that_change(native):
    memory = LEDGER.new()
    assert durations(native, memory, [1, 4], 100, 50)[-1] == 150
    assert durations(native, memory, [4, 1], 100, 50, reviews=40)[-1] < 170
    assert durations(native, memory, [1, 1], 100, 50, reviews=200)[-1] < 110


@pytest.mark.parametrize("slowness", [1.15, 1.2, 1.3, 1.5, 2, 4])
def test_equal_cores_return_to_equal_shares(native, slowness):
    memory = LEDGER.new()
    durations(native, memory, [1, slowness], 64, 16, reviews=10)
    assert durations(native, memory, [1, 1], 64, 16)[-1] == 32 + 16


def test_the_clock_runs(native):
    now, ticks = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(native.addresses["now"]), np.zeros(2, np.int64)
    now(ticks.ctypes.data)
    sum(range(100_000))
    now(ticks[1:].ctypes.data)
    assert ticks[1] > ticks[0]
