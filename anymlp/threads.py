"""How many threads the user allows, and a way to hold BLAS to one."""

import contextlib
import functools
import math
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from . import cgroups

_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")


def thread_limit() -> int:
    """Return the most threads that the cores, the environment and threadpoolctl allow at this moment."""
    limits = [core_count()]
    for name in _VARIABLES:
        setting = os.environ.get(name, "").split(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            limits.append(int(setting))
    if "threadpoolctl" in sys.modules:  # only then can its limits be in force
        limits += [library.num_threads for library in _blas().lib_controllers if library.num_threads]
    return min(limits)


def core_count() -> int:
    """Return the number of cores that this process may run on, within its container's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return math.ceil(min(cores, cgroups.cpu_limit()))


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS to one thread. After a small matmul its idle threads spin, and slow the compiled steps."""
    with _blas_lock(os.getpid()), _blas().limit(limits=1):
        yield


@functools.cache
def _blas_lock(process: int) -> "threading.RLock":
    """Return the lock that keeps threads from restoring each other's BLAS limits out of order.

    Each process has its own, since a fork may copy a lock that is held.
    """
    return threading.RLock()


@functools.cache
def _blas() -> Any:
    import threadpoolctl

    return threadpoolctl.ThreadpoolController().select(user_api="blas")
