"""The one lock under which LLVM is loaded, compiles and frees code. Running compiled code never takes it.

A fork and the interpreter's exit both wait for it: the first would copy LLVM's own lock while it is held, and
the second would destroy LLVM's globals while they are in use. It is re-entrant, so a signal handler may
compile while its thread is compiling. That is safe because each module has an LLVM context of its own.
"""

import atexit
import contextlib
import os
import threading
from collections.abc import Iterator

from ..graph import NotCompilable

_lock = threading.RLock()
_exiting_thread: int | None = None


@contextlib.contextmanager
def using_llvm() -> Iterator[None]:
    """Hold the lock. Once the interpreter is exiting, only its thread may: others get NotCompilable."""
    with _lock:
        if _exiting_thread not in (None, threading.get_ident()):
            raise NotCompilable("the interpreter is exiting")
        yield


def is_busy() -> bool:
    """Whether another thread holds the lock at this moment."""
    if is_free := _lock.acquire(blocking=False):
        _lock.release()
    return not is_free


@atexit.register
def _wait_at_exit() -> None:
    # The lock is not kept: a later exit handler may join a thread that is about to compile.
    global _exiting_thread
    _exiting_thread = threading.get_ident()
    with _lock:
        pass


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)
