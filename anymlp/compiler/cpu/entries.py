"""Generates a program's entry points, and chooses the entry point and the threads for each run.

Threads can share a run in two ways. In both, a thread that starts late or never delays nobody, and no result
depends on which thread computed it.

- `share_stages`: each stage of each step is cut into one part for each thread, with a barrier after it.
  A slow thread gets a smaller part: see `shares.py`.
- `share_steps`: each thread takes whole steps, in working memory of its own. Only the last stages of a step
  touch carried arrays, and those run in the order of the steps.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from .ir import FunctionBuilder, Module, Pointer, Value
from .shares import EVERYTHING, Ledger, read_clock
from .target import Target

# Every entry point takes a table of 64-bit words. It starts with these, and goes on with the addresses of
# the inputs, the results and the constants.
PASS_ROWS, PASSES, OWN_MEMORY, THREAD_MEMORY, COUNTERS, LEDGER, EARLIER_STEPS = range(HEADER_WORDS := 7)
COUNTER_SPACING = 16  # in words, so that no two counters share a cache line
_SPINS_BEFORE_STEALING = 64  # a late thread's part
_SPINS_BEFORE_YIELD = 128  # a few µs: a waiting thread may be on the very core of the one it waits for
_X86_MODE = 0x9F80  # MXCSR: round to nearest, raise no exception, and flush subnormal results to 0
# Work is counted as in `kernels.work`.
STEP_WORK_PER_THREAD = 1_000_000  # below it, a step's barriers cost more than another thread saves
_RUN_WORK_PER_THREAD = 8_000_000  # below it, the run is over before another thread has woken
_WORK_BETWEEN_REVIEWS = 32_000_000  # of each thread: enough to time, and to hide the cost of the review
_MAX_WORKING_BYTES = 2**28  # of all threads that take whole steps
_MAX_LEAD = 5  # the whole steps that a thread may take while a slower one takes one


class Frame(NamedTuple):
    """The arguments that tell a stage where its memory is and which step it is in."""

    table: Pointer
    working: Pointer  # the buffers that pass from stage to stage
    scratch: Pointer  # memory of the thread's own
    step: Value
    first_row: Value  # in the streams and the results
    rows: Value


class StepCode(NamedTuple):
    """One step, as the names of functions `stage(*frame, *share)` and the memory that they need."""

    stages: Sequence[str]
    independent_stages: int  # this many of the first stages do not depend on earlier steps
    capacity: int
    work: int
    working_bytes: int
    scratch_bytes: int
    optimised: bool  # whether LLVM optimises the code between the kernels


class _Entry:
    """An entry point `f(table, ...)` that is being written."""

    def __init__(self, module: Module, step: StepCode, memory_word: int) -> None:
        self.code = code = FunctionBuilder(module, optimised=step.optimised)
        self.table, self._capacity = code.pointer_parameter("i64"), step.capacity
        self.pass_rows, self.passes = (self.table + PASS_ROWS).load(), (self.table + PASSES).load()
        self.pass_steps = (self.pass_rows + (step.capacity - 1)) // step.capacity
        self.memory = (self.table + memory_word).load_pointer("i8")

    def counter(self, number: Value | int) -> Pointer:
        """Return one of the counters that the threads share. Each is 0 at the start of a run."""
        return (self.table + COUNTERS).load_pointer("i64") + number * COUNTER_SPACING

    def frame(self, working: Pointer, scratch: Pointer, in_pass: Value, step_of_pass: Value) -> Frame:
        row, step = step_of_pass * self._capacity, in_pass * self.pass_steps + step_of_pass
        rows = (self.pass_rows - row).at_most(self._capacity)
        return Frame(self.table, working, scratch, step, in_pass * self.pass_rows + row, rows)

    @contextmanager
    def each_step(self, scratch: Pointer) -> Iterator[Frame]:
        with self.code.loop(0, self.passes) as in_pass, self.code.loop(0, self.pass_steps) as step:
            yield self.frame(self.memory, scratch, in_pass, step)


def emit_run_alone(module: Module, target: Target, step: StepCode) -> None:
    """Define `run_alone(table)`. Its memory is the working buffers and then the scratch."""
    entry = _Entry(module, step, OWN_MEMORY)
    with _subnormals_flushed(entry.code, target), entry.each_step(entry.memory + step.working_bytes) as frame:
        for stage in step.stages:
            entry.code.invoke(stage, *frame, *EVERYTHING)
    module.define(entry.code, "run_alone", exported=True)


def emit_share_stages(module: Module, target: Target, step: StepCode, ledger: Ledger) -> None:
    """Define `share_stages(table, thread, threads)`. Its memory has a scratch for each thread.

    Counter 0 counts the finished parts, counter 1 those that have reached a review, and counter 2 + p the
    stages in which part p has been claimed.
    """
    entry = _Entry(module, step, THREAD_MEMORY)
    code, finished, reviewed = entry.code, entry.counter(0), entry.counter(1)
    thread, threads = code.index_parameter(), code.index_parameter()
    scratch = entry.memory + step.working_bytes + thread * step.scratch_bytes
    records, earlier_steps = (entry.table + LEDGER).load_pointer("i64"), (entry.table + EARLIER_STEPS).load()
    review_period = threads * _WORK_BETWEEN_REVIEWS // step.work + 1

    def run_part(frame: Frame, current: Value, part: Value) -> None:
        share, started = ledger.share(records, current, part, threads), read_clock(code, target)
        for number, stage in enumerate(step.stages):
            with code.when(current.equals(number)):
                code.invoke(stage, *frame, *share)
        time = ledger.time(records, current, part)
        time.store(time.load() + (read_clock(code, target) - started).at_least(0))
        with (
            code.when(((earlier_steps + frame.step + 1) % review_period).equals(0)),
            code.when(((reviewed.update_atomic("add", 1) + 1) % threads).equals(0)),  # the last part
        ):
            code.invoke(ledger.emit_review(module), records, current, threads)
        finished.update_atomic("add", 1)

    with (
        _subnormals_flushed(code, target),
        entry.each_step(scratch) as frame,
        code.loop(0, len(step.stages)) as current,
    ):
        ticket, barrier = frame.step * len(step.stages) + current, code.label()
        goal = (ticket + 1) * threads
        with code.loop(0, threads) as turn:  # the thread's own part, and then those of threads that are late
            part = (thread + turn < threads).select(thread + turn, thread + turn - threads)
            claims = entry.counter(part + 2)
            with (
                code.when(claims.load_atomic().equals(ticket)),
                code.when(claims.compare_and_swap(ticket, ticket + 1)),
            ):
                run_part(frame, current, part)
            with code.when(turn.equals(0)), code.loop(0, _SPINS_BEFORE_STEALING):
                code.jump_if(finished.load_atomic() >= goal, barrier)
                _pause(code, target)
        spin_until(code, target, lambda: finished.load_atomic() >= goal)
        code.jump(barrier)
        code.enter(barrier)
    module.define(code, "share_stages", exported=True)


def emit_share_steps(module: Module, target: Target, step: StepCode, lead: int) -> None:
    """Define `share_steps(table, thread, threads)`. Each thread has a scratch and `lead` working memories.

    Counter 0 counts the steps that have been claimed, and counter 1 those that are finished. A thread that
    has run a step's independent stages posts that in the next counters, which form a ring, and goes on in
    another working memory. Any thread finishes the step when its turn comes, so a slow one delays nobody.
    """
    entry = _Entry(module, step, THREAD_MEMORY)
    code, claimed, finished = entry.code, entry.counter(0), entry.counter(1)
    thread, threads = code.index_parameter(), code.index_parameter()
    early, late = step.stages[: step.independent_stages], step.stages[step.independent_stages :]
    steps, places = entry.passes * entry.pass_steps, threads * lead
    scratch = entry.memory + places * step.working_bytes + thread * step.scratch_bytes
    free_after = code.stack_array("i64", lead)  # the finished steps that free each of its working memories
    free_after.store(code.constant(0, "i64", lead))

    def run(stages: Sequence[str], number: Value, place: Value) -> None:
        working = entry.memory + place * step.working_bytes
        frame = entry.frame(working, scratch, number // entry.pass_steps, number % entry.pass_steps)
        for stage in stages:
            code.invoke(stage, *frame, *EVERYTHING)

    def finish_posted() -> Value:
        """Finish the steps whose turn has come, and return the number of finished steps."""
        with code.forever() as end:
            turn = finished.load_atomic()
            posts = entry.counter(turn % places + 2)
            post = posts.load_atomic()
            code.jump_if((post // places).differs(turn + 1), end)
            with code.when(posts.compare_and_swap(post, 0)):
                run(late, turn, post % places)
                finished.update_atomic("add", 1)
        return turn

    def first_free(done: Value) -> Value:
        """Return the first working memory that is free, which is the likeliest to be in cache, or `lead`."""
        found = code.index(lead)
        for own in reversed(range(lead)):
            found = ((free_after + own).load() <= done).select(code.index(own), found)
        return found

    with _subnormals_flushed(code, target):
        with code.forever() as end:
            if late:
                spin_until(code, target, lambda: first_free(finish_posted()) < lead)
            own = first_free(finished.load_atomic()) if late else code.index(0)
            number, place = claimed.update_atomic("add", 1), thread * lead + own
            code.jump_if(number >= steps, end)
            run(early, number, place)
            if late:
                (free_after + own).store(number + 1)
                entry.counter(number % places + 2).update_atomic("xchg", (number + 1) * places + place)
        if late:
            spin_until(code, target, lambda: finish_posted() >= steps)
    module.define(code, "share_steps", exported=True)


def max_lead(step: StepCode, threads: int) -> int:
    """Return the working memories of each thread that takes whole steps. Steps in no order need only one."""
    if step.independent_stages == len(step.stages):
        return 1
    return max(1, min(_MAX_LEAD, _MAX_WORKING_BYTES // (threads * step.working_bytes + 1)))


def _pause(code: FunctionBuilder, target: Target) -> None:
    """Emit the hint that tells the processor that it is in a spin loop."""
    if target.is_x86:
        code.call("llvm.x86.sse2.pause", [])
    elif target.is_arm:  # `yield` takes no time on most cores, and `isb` about as long as x86's `pause`
        code.call("llvm.aarch64.isb", [code.constant(15, "i32")])


def spin_until(
    code: FunctionBuilder, target: Target, condition: Callable[[], Value], max_spins: int = sys.maxsize
) -> None:
    """Wait for a condition, at most `max_spins` times. Yield the core now and then."""
    end = code.label()
    with code.loop(0, max_spins // _SPINS_BEFORE_YIELD):
        with code.loop(0, _SPINS_BEFORE_YIELD):
            code.jump_if(condition(), end)
            _pause(code, target)
        code.call("SwitchToThread" if "windows" in target.triple else "sched_yield", [], "i32")
    code.jump(end)
    code.enter(end)


@contextmanager
def _subnormals_flushed(code: FunctionBuilder, target: Target) -> Iterator[None]:
    """Flush subnormal results, which slow x86 many times over, and restore the thread's mode afterwards.

    Arm's mode would also read subnormal inputs as 0, so elsewhere the loops flush what is carried instead.
    """
    if not target.is_x86:
        yield
        return
    word = code.stack_array("i32", 1)
    code.call("llvm.x86.sse.stmxcsr", [word])
    mode = word.load()
    word.store(mode.like(_X86_MODE))
    code.call("llvm.x86.sse.ldmxcsr", [word])
    yield
    word.store(mode)
    code.call("llvm.x86.sse.ldmxcsr", [word])


class Sharing(NamedTuple):
    """What a program's steps cost, and the ways in which threads can share them."""

    capacity: int  # the rows of a full step
    row_work: int  # of a full step, in the kernels that shrink with its rows
    fixed_work: int  # in the other kernels
    ledger: Ledger  # its parts are the most threads that can share a stage
    max_step_threads: int  # the most that can take whole steps without queueing for the carried arrays
    lead: int  # the working memories of each of those
    working_bytes: int
    scratch_bytes: int

    def min_rows(self) -> float:
        """Return the rows below which a run certainly stays on one thread."""
        if max(self.ledger.parts, self.max_step_threads) == 1:
            return math.inf
        return 2 * _RUN_WORK_PER_THREAD / (self.row_work / self.capacity + self.fixed_work)

    def choose(self, pass_rows: int, passes: int, limit: int) -> tuple[str, int]:
        """Return the entry point and the number of threads, at most `limit`, for a run."""
        steps = math.ceil(pass_rows / self.capacity) * passes
        run_work = self.row_work * pass_rows * passes // self.capacity + self.fixed_work * steps
        limit = max(1, min(limit, run_work // _RUN_WORK_PER_THREAD))
        parts = max(1, min(limit, self.ledger.parts, run_work // steps // STEP_WORK_PER_THREAD))
        by_memory = _MAX_WORKING_BYTES // (self.working_bytes * self.lead + 1)
        threads = max(1, min(limit, self.max_step_threads, steps, by_memory))
        speedup = min(steps / math.ceil(steps / threads), pass_rows * passes / self.capacity)
        # Whole steps need no barriers and pack each matrix once, so they are preferred when about as quick.
        # But with under two for each thread, a slow thread's step would outlast all the others.
        is_quicker = speedup >= 0.9 * parts if steps >= 2 * threads else speedup > parts
        return ("share_steps", threads) if threads > 1 and is_quicker else ("share_stages", parts)

    def places(self, entry: str, threads: int) -> int:
        """Return the number of working memories that an entry point needs on this number of threads."""
        return threads * self.lead if entry == "share_steps" else 1

    def memory_bytes(self, entry: str, threads: int) -> int:
        """Return the bytes that an entry point needs on this number of threads."""
        return self.working_bytes * self.places(entry, threads) + self.scratch_bytes * threads
