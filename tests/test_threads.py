"""The count of cores, on copies of what each system reports, and the user's limits on threads."""

import os
import struct
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from threadpoolctl import threadpool_limits

from anymlp import cores, threads
from tests.support import run_python

# For each logical processor: its core, and that core's efficiency class, as Windows numbers them.
INTEL = [(n // 2, 1) for n in range(12)] + [(6 + n, 0) for n in range(8)]
SERVER = [(n % 8, 0) for n in range(16)]
AFFINITIES = [
    (INTEL, range(20), 6),
    (INTEL, [0, 1, 2, 12, 13], 2),
    (INTEL, range(12, 16), 4),  # with no performance core, the others count
    (SERVER, range(16), 8),
    (SERVER, [0, 8], 1),
    (SERVER, [0, 1], 2),
]


def count_on_linux(folder, files, allowed):
    for name, value in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{value}\n")
    return cores._on_linux(frozenset(allowed), folder)


@pytest.mark.parametrize(("processors", "allowed", "expected"), AFFINITIES)
def test_linux_counts_the_allowed_performance_cores(tmp_path, processors, allowed, expected):
    files = {"cpu_core/cpus": "0-9,10,11"} if processors is INTEL else {}
    for number, processor in enumerate(processors):
        siblings = ",".join(str(n) for n, other in enumerate(processors) if other == processor)
        files[f"system/cpu/cpu{number}/topology/thread_siblings_list"] = siblings
        files[f"system/cpu/cpu{number}/cpu_capacity"] = 1024
    assert count_on_linux(tmp_path, files, allowed) == expected


@pytest.mark.parametrize(("capacities", "expected"), [([380] * 4 + [870] * 3 + [1024], 4), ([], 8)])
def test_linux_without_a_topology_goes_by_capacities(tmp_path, capacities, expected):
    files = {f"system/cpu/cpu{number}/cpu_capacity": each for number, each in enumerate(capacities)}
    assert count_on_linux(tmp_path, files, range(8)) == expected


@pytest.mark.parametrize(("processors", "allowed", "expected"), AFFINITIES)
def test_windows_counts_the_allowed_performance_cores(monkeypatch, processors, allowed, expected):
    records = [
        struct.pack("<IIIHBBBBBBIQ", 32, 0, 256 + n, 0, n, core, 0, 0, rating, 0, 0, 0)
        for n, (core, rating) in enumerate(processors)
    ]
    monkeypatch.setattr(cores, "_cpu_sets", lambda: b"".join(records))
    assert cores._on_windows.__wrapped__(frozenset(allowed)) == expected


@pytest.mark.parametrize(
    ("levels", "expected"),
    [({"Performance": 8, "Efficiency": 4}, 8), ({"Super": 6, "Performance": 12}, 18), ({}, 20)],
)
def test_macos_counts_the_performance_cores(monkeypatch, levels, expected):
    values = {"hw.physicalcpu": struct.pack("<i", 20)}
    for level, (name, count) in enumerate(levels.items()):
        values[f"hw.perflevel{level}.name"] = name.encode() + b"\0"
        values[f"hw.perflevel{level}.physicalcpu"] = struct.pack("<i", count)
    monkeypatch.setattr(cores, "_sysctl", lambda name: values.get(name, b""))
    assert cores._on_macos.__wrapped__() == expected


@pytest.mark.skipif(sys.platform not in ("linux", "win32"), reason="needs an affinity")
def test_the_count_follows_this_systems_affinity(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 1000)  # which stands in if the system does not answer
    if sys.platform == "win32":
        affinity = cores._process().cpu_affinity
    else:

        def affinity(allowed=None):
            return os.sched_setaffinity(0, allowed) if allowed else sorted(os.sched_getaffinity(0))

    allowed, before = affinity(), cores.core_count()
    affinity(allowed[-1:])
    try:
        assert cores.core_count() == 1
    finally:
        affinity(allowed)
    assert cores.core_count() == before <= len(allowed)


@pytest.fixture
def many_cores(monkeypatch):
    for name in threads._VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(threads, "core_count", lambda: 200)


@pytest.mark.parametrize("api", [None, "blas"])
def test_only_the_users_limit_counts_and_not_that_of_a_blas(many_cores, api):
    with ThreadPoolExecutor(1) as pool:
        with threadpool_limits(3, api):
            assert threads.thread_limit() == pool.submit(threads.thread_limit).result() == 3
        assert threads.thread_limit() == pool.submit(threads.thread_limit).result() == 200


def test_limits_that_overlap_in_two_threads_both_end(many_cores):
    entered, left = threading.Event(), threading.Event()

    def outlast():
        with threadpool_limits({"_multiarray_umath": 2}):
            entered.set()
            left.wait()
            within = threads.thread_limit()
        return within, threads.thread_limit()

    with ThreadPoolExecutor(1) as pool:
        with threadpool_limits({"_multiarray_umath": 1}):
            seen = pool.submit(outlast)
            entered.wait(60)
        left.set()
    assert (*seen.result(), threads.thread_limit()) == (2, 200, 200)


@pytest.mark.skipif(sys.platform == "darwin", reason="threadpoolctl cannot limit Accelerate")
def test_one_blas_thread_reaches_numpys_blas_without_scipy():
    code = """
        import threadpoolctl
        from anymlp import threads
        with threads.one_blas_thread():
            pools = threadpoolctl.threadpool_info()
        print(*{each["num_threads"] for each in pools if each["internal_api"] != "anymlp"})
    """
    assert run_python(code) == "1"
