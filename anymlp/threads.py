"""How many threads the user allows, and a way to hold BLAS to one."""

import contextlib
import functools
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import threadpoolctl

from .cores import core_count

_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "VECLIB_MAXIMUM_THREADS")
# What each thread has set through threadpoolctl. One shared number could be restored out of order.
_limits = weakref.WeakKeyDictionary[threading.Thread, int]()


def thread_limit() -> int:
    """Return the most threads that the cores, the environment and threadpoolctl allow at this moment."""
    limits = [core_count()]
    for name in _VARIABLES:
        setting = os.environ.get(name, "").split(",")[0].strip()
        if setting.isdecimal() and int(setting) > 0:
            limits.append(int(setting))
    if _limits:
        limits += filter(None, map(_limits.get, (threading.current_thread(), threading.main_thread())))
    return min(limits)


class _EngineController(threadpoolctl.LibController):  # type: ignore[misc]
    """Lets threadpoolctl limit the compiled engine, whichever BLAS is loaded.

    threadpoolctl finds a thread pool by its shared library. The engine has none, so NumPy's stands for it.
    """

    user_api, internal_api, filename_prefixes = "blas", "anymlp", ("_multiarray_umath",)

    def get_num_threads(self) -> int:
        return _limits.get(threading.current_thread()) or core_count()

    def set_num_threads(self, num_threads: int) -> None:
        if 0 < num_threads < core_count():
            _limits[threading.current_thread()] = num_threads
        else:
            _limits.pop(threading.current_thread(), None)

    def get_version(self) -> None:
        return None


threadpoolctl.register(_EngineController)

if sys.platform == "win32":

    class _OpenBlasController(threadpoolctl.OpenBLASController):  # type: ignore[misc]
        """NumPy 2.6's OpenBLAS, whose file name threadpoolctl 3.8 does not know."""

        filename_prefixes = ("scipy_openblas",)

    threadpoolctl.register(_OpenBlasController)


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
    return threadpoolctl.ThreadpoolController().select(user_api="blas")
