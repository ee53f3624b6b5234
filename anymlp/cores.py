"""Counts the cores that are worth a thread each.

A hyper-thread shares its core's arithmetic units, and an efficiency core has a fraction of the speed. Neither
psutil nor joblib tells the two kinds of core apart, or counts physical cores within an affinity.
"""

import ctypes
import functools
import math
import os
import struct
import sys
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any

from . import cgroups

_DEVICES = Path("/sys/devices")
# Windows' SYSTEM_CPU_SET_INFORMATION: its size, and a processor's group, number, core and efficiency class.
_CPU_SET = struct.Struct("<I8xHBB2xB")


def core_count() -> int:
    """Return the number of physical performance cores within this process's affinity and CPU quota."""
    if sys.platform == "win32":
        cores = _on_windows(frozenset(_process().cpu_affinity()))
    elif sys.platform == "darwin":
        cores = _on_macos()
    elif sys.platform == "linux":
        cores = _on_linux(frozenset(os.sched_getaffinity(0)))
    else:
        cores = 0
    return math.ceil(min(cores or os.cpu_count() or 1, cgroups.cpu_limit()))


def _fast_cores(processors: Iterable[tuple[Hashable, int]]) -> int:
    """Given each processor's core and rating, count the cores with at least half of the best rating."""
    ratings = dict(processors).values()
    best = max(ratings, default=0)
    return sum(2 * rating >= best for rating in ratings)


@functools.cache
def _on_linux(allowed: frozenset[int], devices: Path = _DEVICES) -> int:
    # Intel's hybrid processors list their performance cores, as in "0-7,12". Arm's have a capacity for each.
    spans = [span.split("-") for span in cgroups.read(devices / "cpu_core/cpus").strip().split(",") if span]
    listed = {number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)}

    def describe(number: int) -> tuple[Hashable, int]:
        folder = devices / f"system/cpu/cpu{number}"
        rating = number in listed if listed else cgroups.read(folder / "cpu_capacity")
        return cgroups.read(folder / "topology/thread_siblings_list") or number, int(rating or 0)

    return _fast_cores(map(describe, allowed))


@functools.cache
def _on_windows(allowed: frozenset[int]) -> int:
    records, processors = _cpu_sets(), []
    while records:
        size, group, number, core, rating = _CPU_SET.unpack_from(records)
        if number in allowed:
            processors.append(((group, core), rating))
        records = records[size:]
    return _fast_cores(processors)


@functools.cache
def _process() -> Any:
    import psutil

    return psutil.Process()


def _cpu_sets() -> bytes:
    query, size = ctypes.CDLL("kernel32").GetSystemCpuSetInformation, ctypes.c_uint32()
    query(None, 0, ctypes.byref(size), None, 0)
    records = ctypes.create_string_buffer(size.value)
    return records.raw if query(records, size, ctypes.byref(size), None, 0) else b""


@functools.cache
def _on_macos() -> int:
    # Level 0 is the fastest kind of core. Some chips have "Super" cores there, above their performance cores.
    fast = [0, 1] if _sysctl("hw.perflevel1.name").startswith(b"Performance") else [0]
    counts = [_sysctl(f"hw.perflevel{level}.physicalcpu") or _sysctl("hw.physicalcpu") for level in fast]
    return sum(int.from_bytes(count, "little") for count in counts)


def _sysctl(name: str) -> bytes:
    """Return a value of the macOS kernel, which is empty if this version lacks it."""
    value, size = ctypes.create_string_buffer(64), ctypes.c_size_t(64)
    failed = ctypes.CDLL(None).sysctlbyname(name.encode(), value, ctypes.byref(size), None, ctypes.c_size_t())
    return b"" if failed else value.raw[: size.value]
