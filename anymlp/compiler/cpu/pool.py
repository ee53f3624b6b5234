"""The worker threads that all CPU executables share.

Workers are native threads that never take the GIL. They start when a call first needs them, sleep between
calls, and stop before a fork. A caller takes only workers that are free, so callers never wait for each
other. Their code is generated too, and sleeps on the locks of Python's C API, which every platform has.

A `ThreadPoolExecutor` takes longer to wake, which shows in short calls: see benchmarks/thread_pool.py.
"""

import contextlib
import ctypes
import functools
import os
import threading
import time
from typing import Any

from ..graph import NotCompilable
from .entries import spin_until
from .ir import FunctionBuilder, Module, Pointer
from .jit import NativeCode
from .lock import is_busy
from .target import Target, host

# A worker's mailbox, in 64-bit words. Mailboxes form a list that only grows.
_STATE, _IS_TAKEN, _NEXT, _LOCK, _THREAD, _LAST_AFFINITY = range(6)
_Mailbox = ctypes.c_uint64 * 32  # longer than a cache line, so that no two states share one
# The states. Any larger value is the address of a job that is on offer.
_IDLE, _ASLEEP, _BUSY, _STOPPING, _STOPPED = range(5)
# A job, in 64-bit words. The mailbox of its thread t is at _MAILBOXES + t.
_FUNCTION, _ARGUMENT, _WANTED, _THREADS, _AFFINITY = range(5)
_AFFINITY_WORDS = 16
_MAILBOXES = _AFFINITY + _AFFINITY_WORDS
_SPINS_BEFORE_SLEEP = 4096  # about 0.1 ms: no longer than it takes to sleep and be woken
_SECONDS_TO_STOP = 0.1
_ENTRY = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64)


def _emit_offer(module: Module) -> str:
    """Define `f(mailbox, state)`, which sets a taken worker's state and wakes the worker."""
    code = FunctionBuilder(module, optimised=False)
    mailbox, state = code.pointer_parameter("i64"), code.index_parameter()
    with code.when((mailbox + _STATE).update_atomic("xchg", state).equals(_ASLEEP)):
        code.call("PyThread_release_lock", [(mailbox + _LOCK).load_pointer("i8")])
    return module.define(code, "offer")


def _emit_work(module: Module) -> str:
    """Define `f(job, thread)`. Each thread first wakes two more, so that waking takes logarithmic time."""
    code = FunctionBuilder(module, optimised=False)
    job, thread = code.pointer_parameter("i64"), code.index_parameter()
    threads = (job + _THREADS).load()
    with code.loop(thread * 2 + 1, thread * 2 + 3) as child, code.when(child < threads):
        mailbox = (job + _MAILBOXES + child).load_pointer("i64")
        (mailbox + _THREAD).store(child)
        code.invoke(_emit_offer(module), mailbox, job.address())
    code.invoke_at((job + _FUNCTION).load(), (job + _ARGUMENT).load_pointer("i8"), thread, threads)
    return module.define(code, "work")


def _emit_run(module: Module, target: Target) -> None:
    """Define `run(head, job)`, which takes free workers and returns when all of them have left the job."""
    code = FunctionBuilder(module, optimised=False)
    head, job = code.pointer_parameter("i64"), code.pointer_parameter("i64")
    if target.is_linux:
        _call_affinity("sched_getaffinity", job + _AFFINITY)
    last, wanted = job + _MAILBOXES, (job + _WANTED).load()
    last.store(head.address())  # thread 0 has no mailbox, so its word serves as the cursor into the list
    with code.forever() as enough:
        threads, following = (job + _THREADS).load(), (last.load_pointer("i64") + _NEXT).load_atomic()
        code.jump_if(threads.equals(wanted) | following.equals(0), enough)
        last.store(following)
        with code.when((last.load_pointer("i64") + _IS_TAKEN).compare_and_swap(0, 1)):
            (job + _MAILBOXES + threads).store(following)
            (job + _THREADS).store(threads + 1)
    code.invoke(_emit_work(module), job, 0)
    # Withdraw unanswered offers. Parents come before their children, so no offer can arrive afterwards.
    with code.when(threads > 1), code.loop(1, threads) as thread:
        mailbox = (job + _MAILBOXES + thread).load_pointer("i64")
        (mailbox + _STATE).compare_and_swap(job.address(), _IDLE)
        spin_until(code, target, lambda: (mailbox + _STATE).load_atomic().differs(_BUSY))
        (mailbox + _IS_TAKEN).update_atomic("xchg", 0)
    module.define(code, "run", exported=True)


def _emit_serve(module: Module, target: Target) -> None:
    """Define `serve(mailbox)`, a worker's main loop: spin, sleep, and run each job that it is offered."""
    code = FunctionBuilder(module, optimised=False)
    mailbox = code.pointer_parameter("i64")
    state = mailbox + _STATE
    with code.forever() as end:
        spin_until(code, target, lambda: state.load_atomic().differs(_IDLE), _SPINS_BEFORE_SLEEP)
        with code.when(state.compare_and_swap(_IDLE, _ASLEEP)):
            lock, wait = (mailbox + _LOCK).load_pointer("i8"), code.constant(1, "i32")
            code.call("PyThread_acquire_lock", [lock, wait], "i32")
        offer = state.load_atomic()
        code.jump_if(offer.equals(_STOPPING), end)
        with code.when(offer > _STOPPED), code.when(state.compare_and_swap(offer, _BUSY)):
            job = offer.as_pointer("i64")
            if target.is_linux:
                _follow_affinity(job + _AFFINITY, mailbox + _LAST_AFFINITY)
            code.invoke(_emit_work(module), job, (mailbox + _THREAD).load())
            state.update_atomic("xchg", _IDLE)
    state.update_atomic("xchg", _STOPPED)
    module.define(code, "serve", exported=True)


def _follow_affinity(wanted: Pointer, own: Pointer) -> None:
    """Keep a worker to the cores of its caller, which may have changed since the worker started."""
    cores = wanted.load(_AFFINITY_WORDS)
    with wanted.code.when(own.load(_AFFINITY_WORDS).differs(cores).any()):
        own.store(cores)
        _call_affinity("sched_setaffinity", own)


def _call_affinity(name: str, bits: Pointer) -> None:
    code = bits.code
    code.call(name, [code.constant(0, "i32"), code.index(8 * _AFFINITY_WORDS), bits], "i32")


def _emit_stop(module: Module) -> None:
    """Define `stop(mailbox)`, which takes a free worker and tells it to end."""
    code = FunctionBuilder(module, optimised=False)
    mailbox = code.pointer_parameter("i64")
    with code.when((mailbox + _IS_TAKEN).compare_and_swap(0, 1)):
        code.invoke(_emit_offer(module), mailbox, _STOPPING)
    module.define(code, "stop", exported=True)


def _emit_publish(module: Module) -> None:
    """Define `publish(word, value)`. Unlike a plain store on Arm, it cannot overtake the stores before it."""
    code = FunctionBuilder(module, optimised=False)
    code.pointer_parameter("i64").update_atomic("xchg", code.index_parameter())
    module.define(code, "publish", exported=True)


def generate(target: Target) -> str:
    """Return the pool's LLVM IR."""
    module = Module()
    _emit_run(module, target)
    _emit_serve(module, target)
    _emit_stop(module)
    _emit_publish(module)
    return module.text()


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


class _Pool:
    """The workers of this process, with their code."""

    def __init__(self) -> None:
        native = NativeCode(generate(host()), host())
        self._head, self._mailboxes = _Mailbox(), list[Any]()
        # Workers still use the code and the mailboxes while Python shuts down, so these are never freed.
        _python_api("Py_IncRef", None, ctypes.py_object)((native, self))
        run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(native.addresses["run"])
        self.run = functools.partial(run, self._head)
        self._stop = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(native.addresses["stop"])
        self._store = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_uint64)(native.addresses["publish"])
        self._serve, self.workers = native.addresses["serve"], 0

    def _publish(self, mailbox: Any, word: int, value: int) -> None:
        """Set a word that other callers may be reading."""
        self._store(ctypes.addressof(mailbox) + 8 * word, value)

    def grow(self, workers: int) -> None:
        """Start workers until there are `workers` of them, or until the system refuses one."""
        start = _python_api("PyThread_start_new_thread", ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p)
        stopped = [mailbox for mailbox in self._mailboxes if mailbox[_STATE] == _STOPPED]
        while self.workers < workers:
            mailbox = stopped.pop(0) if stopped else self._add_mailbox()
            mailbox[_STATE] = _IDLE
            mailbox[_LAST_AFFINITY : _LAST_AFFINITY + _AFFINITY_WORDS] = [0] * _AFFINITY_WORDS
            if start(self._serve, mailbox) == -1:
                mailbox[_STATE] = _STOPPED
                return
            self._publish(mailbox, _IS_TAKEN, 0)
            self.workers += 1

    def _add_mailbox(self) -> Any:
        lock = _python_api("PyThread_allocate_lock", ctypes.c_void_p)()
        _python_api("PyThread_acquire_lock", ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(lock, 1)
        last, mailbox = (self._mailboxes or [self._head])[-1], _Mailbox(_STOPPED, 1, 0, lock)
        self._mailboxes.append(mailbox)
        self._publish(last, _NEXT, ctypes.addressof(mailbox))
        return mailbox

    def stop_free_workers(self) -> None:
        """End the workers that no call is using, so that a fork finds the process with one thread."""
        for mailbox in self._mailboxes:
            self._stop(mailbox)
        deadline = time.monotonic() + _SECONDS_TO_STOP
        while any(each[_STATE] == _STOPPING for each in self._mailboxes) and time.monotonic() < deadline:
            time.sleep(1e-4)
        self.workers = sum(each[_STATE] not in (_STOPPING, _STOPPED) for each in self._mailboxes)

    def forget_workers(self) -> None:
        """Start afresh in a forked child, which has none of the workers that other threads were using."""
        self._head[_NEXT], self._mailboxes, self.workers = 0, [], 0


_pool: _Pool | None = None
_growing = threading.Lock()


def run_on_threads(function: int, argument: int, threads: int, limit: int) -> None:
    """Call the native `function(argument, thread, threads)` on up to `threads` threads, and wait for them.

    The caller is thread 0. Any other thread may start late or never. `limit` bounds all callers together.
    """
    pool = _pool if _pool and _pool.workers >= threads - 1 else _ensure_workers(threads - 1)
    if not pool:
        _ENTRY(function)(argument, 0, 1)
        return
    job = (ctypes.c_uint64 * (_MAILBOXES + threads))(function, argument, threads, 1)
    pool.run(job)
    if (missing := threads - job[_THREADS]) and pool.workers < limit - 1:  # other callers had the rest
        _ensure_workers(min(pool.workers + missing, limit - 1))


def _ensure_workers(workers: int) -> _Pool | None:
    """Start the pool or add workers, unless that means waiting: a run is right on any number of threads."""
    global _pool
    if _growing.locked() or (not _pool and is_busy()):  # a signal handler would wait for its own thread
        return _pool
    with contextlib.suppress(NotCompilable):
        pool = _pool or _Pool()  # outside the lock: compiling has its own, and a fork takes both
        with _growing:
            _pool = _pool or pool
            _pool.grow(workers)
    return _pool


def _before_fork() -> None:
    _growing.acquire()
    if _pool:
        _pool.stop_free_workers()


def _after_fork_in_child() -> None:
    if _pool:
        _pool.forget_workers()
    _growing.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_growing.release, after_in_child=_after_fork_in_child
    )
