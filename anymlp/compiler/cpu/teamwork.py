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


# The table starts with these words, and goes on with one for each buffer.
PASS_ROWS, PASSES, SCRATCH = range(HEADER_WORDS := 3)


def emit_entry(module: Module, target: Target, stages: list[str], step_rows: int) -> None:
    """Define `run(table, scratch, counters, thread, threads)`, and `run_alone(table)` for one thread."""

    @contextmanager
    def each_step(table: Pointer) -> Iterator[tuple[Value, Value, Value]]:
        code, pass_rows, passes = table.code, (table + PASS_ROWS).load(), (table + PASSES).load()
        steps = (pass_rows + (step_rows - 1)) // step_rows
        with _subnormals_flushed(code, target), code.loop(0, passes) as done, code.loop(0, steps) as step:
            row = step * step_rows
            yield done * steps + step, done * pass_rows + row, (pass_rows - row).at_most(step_rows)

    code = Function(module)
    table = code.pointer_parameter("i64")
    scratch = (table + SCRATCH).load_pointer("i8")
    with each_step(table) as position:
        for stage in stages:
            code.invoke(stage, table, scratch, *position, 0, 1)
    module.define(code, "run_alone", exported=True)

    code = Function(module)
    table, scratch, counters = (code.pointer_parameter(kind) for kind in ("i64", "i8", "i64"))
    thread, threads = code.index_parameter(), code.index_parameter()
    with each_step(table) as position, code.loop(0, len(stages)) as current:
        ticket = position[0] * len(stages) + current
        with code.loop(0, threads) as turn:
            part = (thread + turn) % threads
            claims = counters + (part + 1) * COUNTER_SPACING
            with code.when(_read(claims).equals(ticket)), code.when(_claim(claims, ticket)):
                for number, stage in enumerate(stages):
                    with code.when(current.equals(number)):
                        code.invoke(stage, table, scratch, *position, part, threads)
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
