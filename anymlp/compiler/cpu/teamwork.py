"""Generates the entry point, in which threads go through the stages of many steps together.

Each stage is cut into as many parts as there are threads. A thread claims its own part, then any part
that is still unclaimed, and then waits until all are done. So a thread that starts late, or never, delays
nobody, and the first thread alone can finish the work.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from .ir import Function, Module, Pointer, Value
from .target import Target

# The shared counters lie this many 64-bit words apart, each in a cache line of its own: first the number
# of finished parts, then for each part the number of stages in which it has been claimed.
COUNTER_SPACING = 16
_SPINS_BEFORE_YIELD = 2000


def emit_entry(module: Module, target: Target, stages: list[str], step_rows: int) -> None:
    """Define `run(table, scratch, rows, counters, thread, threads)`. One thread needs no counters."""
    code = Function(module)
    table, scratch, rows = code.pointer_parameter("i64"), code.pointer_parameter("i8"), code.index_parameter()
    counters, thread, threads = code.pointer_parameter("i64"), code.index_parameter(), code.index_parameter()
    tickets = (rows + (step_rows - 1)) // step_rows * len(stages)

    def run(ticket: Value, part: Value) -> None:
        step = ticket // len(stages)
        rows_now = (rows - step * step_rows).at_most(step_rows)
        for number, stage in enumerate(stages):
            with code.when((ticket % len(stages)).equals(number)):
                code.invoke(stage, table, scratch, step, rows_now, part, threads)

    with _subnormals_flushed(code, target):
        with code.when(threads.equals(1)), code.loop(0, tickets) as ticket:
            run(ticket, code.index(0))
        with code.when(threads > 1), code.loop(0, tickets) as ticket:
            with code.loop(0, threads) as turn:
                part = (thread + turn) % threads
                claims = counters + (part + 1) * COUNTER_SPACING
                with code.when(_read(claims).equals(ticket)), code.when(_claim(claims, ticket)):
                    run(ticket, part)
                    code.emit(f"atomicrmw add {counters.typed('i64')}, i64 1 release", "i64")
            _wait(code, target, counters, (ticket + 1) * threads)
    module.define(code, "run", exported=True)


def _read(counter: Pointer) -> Value:
    return counter.code.emit(f"load atomic i64, {counter.typed('i64')} acquire, align 8", "i64")


def _claim(counter: Pointer, ticket: Value) -> Value:
    code = counter.code
    swap = code.emit(f"cmpxchg {counter.typed('i64')}, {ticket}, {ticket + 1} acq_rel acquire", "{ i64, i1 }")
    return code.emit(f"extractvalue {swap}, 1", "i1")


def _wait(code: Function, target: Target, counter: Pointer, goal: Value) -> None:
    """Spin, but give the core away now and then, in case the thread that we wait for needs it."""
    again, spin, finished = code.label(), code.label(), code.label()
    code.jump(again)
    code.enter(again)
    with code.loop(0, _SPINS_BEFORE_YIELD):
        code.branch(_read(counter) >= goal, finished, spin)
        code.enter(spin)
        if target.is_x86:
            code.call("llvm.x86.sse2.pause", [])
    code.call("SwitchToThread" if "windows" in target.triple else "sched_yield", [], "i32")
    code.jump(again)
    code.enter(finished)


@contextmanager
def _subnormals_flushed(code: Function, target: Target) -> Iterator[None]:
    """Subnormal numbers slow x86 many times over. The thread gets its own mode back afterwards.

    Arm's mode would also read subnormal inputs as 0, so elsewhere the loops flush what is carried instead.
    """
    if not target.is_x86:
        yield
        return
    slot = code.emit("alloca i32", "i32*")
    word = Pointer(code, slot.cast("bitcast", "i8*").name, "i32")
    code.call("llvm.x86.sse.stmxcsr", [word])
    mode = word.load()
    word.store(mode | 0x8000)
    code.call("llvm.x86.sse.ldmxcsr", [word])
    yield
    word.store(mode)
    code.call("llvm.x86.sse.ldmxcsr", [word])
