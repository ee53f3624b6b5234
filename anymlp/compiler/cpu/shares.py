"""Divides each stage among threads, and moves work from slow threads to fast ones.

Each part of a stage has a weight, and takes that share of the stage's rows, columns or members. The weights
start equal, and stay so while the parts take equally long. Otherwise a review tries weights that would even
them out, and takes those back if the stage then lasts longer. No result depends on the weights.

Many small parts, taken from a queue, would need no clock. But each part packs the right matrix of its
matmuls, and a part that keeps its rows from step to step finds them in its core's cache.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..executable import aligned
from .ir import FunctionBuilder, Module, Pointer, Value
from .target import Target

_FULL_WEIGHT = 256
_NOISE = 16  # times that differ by less than one part in this many count as equal
_MAX_CHANGE = 2  # the factor by which one review may change a weight
_MIN_WAIT, _MAX_WAIT = 2, 128  # in reviews. A time is the least of two, so that one interruption is ignored
_LINE = 16  # words that keep what one thread writes away from what another reads
# A stage's record starts with these words. The weights follow, and then those from before the trial.
_WAIT, _PATIENCE, _IS_ON_TRIAL, _EXPECTED_TIME = range(4)


class Share(NamedTuple):
    """The part of some work that lies between the fractions `start / total` and `stop / total` of it."""

    start: Value
    stop: Value
    total: Value

    @classmethod
    def parameter(cls, code: FunctionBuilder) -> "Share":
        """Add the parameters of a share to a function."""
        return cls(*(code.index_parameter() for _ in cls._fields))

    def of(self, length: Value | int, unit: int = 1) -> tuple[Value, Value]:
        """Return the start and the stop of this share of `range(length)`, which is cut into whole `unit`s."""
        units = (length + (unit - 1)) // unit
        start, stop = ((edge * units + self.total // 2) // self.total * unit for edge in self[:2])
        return start.at_most(length), stop.at_most(length)

    def has_item(self, number: int) -> Value:
        """Whether it has this one of many items that cannot be cut. The golden ratio spreads them evenly."""
        place = self.total * (number * 40503 % 2**16) >> 16
        return (self.start <= place) & (place < self.stop)


EVERYTHING = (0, 1, 1)  # the arguments for the share of a lone thread


def read_clock(code: FunctionBuilder, target: Target) -> Value:
    """Read the processor's steady counter. Where it has none, the time is 0 and the weights stay equal."""
    if target.is_x86:
        return code.call("llvm.readcyclecounter", [], "i64")
    if target.is_arm:
        register = Value(code, '!{!"cntvct_el0"}', "metadata")
        return code.call("llvm.read_volatile_register.i64", [register], "i64")
    return code.index(0)


class Ledger(NamedTuple):
    """The layout of a program's weights and times: a record for each stage, and then one for each part."""

    stages: int
    parts: int

    @property
    def _stage_words(self) -> int:
        return _LINE + aligned(2 * self.parts, _LINE)

    @property
    def _part_words(self) -> int:
        return aligned(2 * self.stages, _LINE) + _LINE

    def new(self) -> NDArray[np.int64]:
        """Return the memory of a ledger with equal weights."""
        memory = np.zeros(self.stages * self._stage_words + self.parts * self._part_words, np.int64)
        self.weights_in(memory)[:] = _FULL_WEIGHT
        return memory

    def weights_in(self, memory: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return a view of the weights, with a row for each stage."""
        records = memory[: self.stages * self._stage_words].reshape(self.stages, -1)
        return records[:, _LINE : _LINE + self.parts]

    def _record(self, memory: Pointer, stage: Value) -> Pointer:
        return memory + stage * self._stage_words

    def time(self, memory: Pointer, stage: Value, part: Value) -> Pointer:
        """Return where a part's time since the last review is summed. The sum before that follows it."""
        return memory + self.stages * self._stage_words + part * self._part_words + stage * 2

    def share(self, memory: Pointer, stage: Value, part: Value, parts: Value) -> Share:
        """Return one part's share of a stage."""
        code, weights = memory.code, self._record(memory, stage) + _LINE
        sums = [code.index(0), code.index(0)]
        with code.loop(0, parts, carried=sums) as other:
            weight = (weights + other).load()
            sums[:] = sums[0] + (other < part).select(weight, 0), sums[1] + weight
        return Share(sums[0], sums[0] + (weights + part).load(), sums[1])

    def emit_review(self, module: Module, *, exported: bool = False) -> str:
        """Define `review(memory, stage, parts)`. No thread may be in that stage, or enter it meanwhile."""
        code = FunctionBuilder(module, optimised=False)
        memory, stage, parts = code.pointer_parameter("i64"), code.index_parameter(), code.index_parameter()
        record = self._record(memory, stage)
        wait, patience = record + _WAIT, record + _PATIENCE
        is_on_trial, expected = record + _IS_ON_TRIAL, record + _EXPECTED_TIME
        weights, former = record + _LINE, record + (_LINE + self.parts)
        times = code.stack_array("i64", self.parts)

        found = [code.index(0), code.index(0)]
        with code.loop(0, parts, carried=found) as part:
            latest = self.time(memory, stage, part)
            (times + part).store(time := latest.load().at_most((latest + 1).load()))
            (latest + 1).store(latest.load())
            latest.store(code.index(0))
            found[:] = found[0].at_least(time), found[1] + time
        longest, mean = found[0], found[1] // parts
        before, zero = expected.load(), code.index(0)
        wait.store(wait.load() - 1)
        with code.when(is_on_trial.load().equals(0) & (longest > before + before // 2)):  # a core has slowed
            wait.store(zero)
            patience.store(zero)
        code.return_if(wait.load() > 0)

        # A trial that gains nothing doubles the wait for the next, so stages that cannot be even cost little.
        with code.when(is_on_trial.load().differs(0)):
            is_on_trial.store(zero)
            expected.store(longest.at_most(before))
            with code.when(longest > before + before // _NOISE), code.loop(0, self.parts) as part:
                (weights + part).store((former + part).load())
            patience.store(
                (longest < before).select(zero, patience.load() * 2 + _MIN_WAIT).at_most(_MAX_WAIT)
            )
            wait.store(patience.load())
        code.return_if(wait.load() > 0)

        is_on_trial.store(code.index(1))
        expected.store(longest)
        wait.store(code.index(_MIN_WAIT))
        with code.loop(0, self.parts) as part:
            (former + part).store((weights + part).load())
        heaviest = [code.index(1)]
        with code.loop(0, parts, carried=heaviest) as part:
            time = (times + part).load().at_most(mean * _MAX_CHANGE).at_least(mean // _MAX_CHANGE + 1)
            (weights + part).store(weight := (weights + part).load() * _FULL_WEIGHT * mean // time)
            heaviest[0] = heaviest[0].at_least(weight)
        with code.loop(0, parts) as part:
            weight = ((weights + part).load() * _FULL_WEIGHT // heaviest[0]).at_least(1)
            # Weights within the noise of the heaviest equal it, so that equal cores keep equal shares.
            is_near = weight * (_NOISE + 1) >= _FULL_WEIGHT * (_NOISE - 1)
            (weights + part).store(is_near.select(code.index(_FULL_WEIGHT), weight))
        return module.define(code, "review", exported=exported)
