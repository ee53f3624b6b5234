"""From a plan to the launches of one step, with their source text and their memory."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from importlib import resources
from typing import NamedTuple

from ..graph import Graph
from ..kernels import Buffer, Kernel, Plan, work
from ..plan import make_plan
from .cublas import Gemm, as_gemm
from .memory import Memory
from .rounding import exact
from .scatter import in_fixed_point
from .schedules import Limits, choose_schedule, is_replayed
from .source import advance_source, check_source, launch_source
from .tasks import Task

ADVANCE, CHECK = "advance", "check"  # the kernels that every program has beside its step's
_CACHED_PROGRAMS = 64
_LAUNCH_WORK = 2**32  # for one multiprocessor: well within a display's watchdog, even in float64


class Launch(NamedTuple):
    """One CUDA kernel, in which each task has a range of the blocks."""

    name: str
    tasks: Sequence[Task]
    shared_bytes: int

    def blocks(self, rows: int) -> int:
        return sum(task.blocks(rows) for task in self.tasks)


class Call(NamedTuple):
    """A launch or a cuBLAS matmul, and its place in a CUDA graph with two branches."""

    target: Launch | Gemm
    is_aside: bool = False  # it runs on the second branch
    joins: bool = False  # it waits for the second branch


class _Footprint(NamedTuple):
    reads: set[Buffer]
    writes: set[Buffer]

    def conflicts(self, others: Iterable["_Footprint"]) -> bool:
        return any(
            self.writes & (other.reads | other.writes) or self.reads & other.writes for other in others
        )


class CudaProgram:
    """A plan as CUDA source, launches and a layout of memory. Making it needs no device."""

    def __init__(self, plan: Plan, limits: Limits, schedule: str | None = None) -> None:
        self.plan = plan = plan if limits.has_tf32 else exact(plan)
        self.schedule, stages = choose_schedule(plan, limits, schedule)
        self.launches = [
            Launch(f"stage{number}", tasks, max((task.shared_bytes for task in tasks), default=0))
            for number, (tasks, _) in enumerate(stages)
        ]
        self.step = _calls(self.launches, [matmuls for _, matmuls in stages])
        self.launches = [launch for launch in self.launches if launch.tasks]
        self.gemms = [call.target for call in self.step if isinstance(call.target, Gemm)]
        self.is_replayed = is_replayed(plan) and self.schedule != "resident"
        workspace = Buffer((max((gemm.workspace_bytes for gemm in self.gemms), default=0),), "bool")
        has_branch = self.is_replayed and any(call.is_aside for call in self.step)
        self.workspaces = [workspace, *[replace(workspace)] * has_branch]  # for cuBLAS, on each branch
        used = [*self.workspaces, *(access.buffer for gemm in self.gemms for access in gemm.accesses)]
        used += [buffer for launch in self.launches for buffer, _ in _global_uses(launch)]
        self.memory = Memory(plan, used, self.is_replayed)
        self.steps_in_a_launch = 1
        if self.schedule == "resident":
            busy = min(max(task.members for task in self.launches[0].tasks), limits.processors)
            self.steps_in_a_launch = math.ceil(_LAUNCH_WORK * busy / sum(map(work, plan.kernels)))
        functions = [
            launch_source(name, tasks, self.memory, self.schedule, plan.step_rows)
            for name, tasks, _ in self.launches
        ]
        functions += [advance_source(ADVANCE), check_source(CHECK, self.memory)]
        header = resources.files(__package__).joinpath("tiles.cuh").read_text(encoding="utf-8")
        self.source = "\n\n".join([header, *functions]) + "\n"


@functools.lru_cache(_CACHED_PROGRAMS)
def make_program(graph: Graph, limits: Limits, schedule: str | None = None) -> CudaProgram:
    return CudaProgram(make_plan(in_fixed_point(graph)), limits, schedule)


def _global_uses(launch: Launch) -> list[tuple[Buffer, bool]]:
    return [
        (access.buffer, writes)
        for task in launch.tasks
        for nest in task.nests
        for _, access, writes in nest.uses()
        if access.buffer not in task.slots
    ]


def _footprint(target: Launch | Gemm) -> _Footprint:
    if isinstance(target, Gemm):
        left, right, out = (access.buffer for access in target.accesses)
        return _Footprint({left, right}, {out})
    uses = _global_uses(target)
    return _Footprint({buffer for buffer, _ in uses}, {buffer for buffer, writes in uses if writes})


def _calls(launches: Sequence[Launch], matmuls: Sequence[Sequence[Kernel]]) -> list[Call]:
    """Order a step's calls. A matmul that the next launch does not need runs on the second branch."""
    calls: list[Call] = []
    running: list[_Footprint] = []  # on the second branch

    def add(target: Launch | Gemm) -> None:
        calls.append(Call(target, joins=_footprint(target).conflicts(running)))
        if calls[-1].joins:
            running.clear()

    for number, launch in enumerate(launches):
        if launch.tasks:
            add(launch)
        gemms = [gemm for gemm in map(as_gemm, matmuls[number]) if gemm]
        neighbours: list[Launch | Gemm] = [*gemms, *launches[number + 1 : number + 2]]
        aside = [
            g for g in gemms if not _footprint(g).conflicts(_footprint(n) for n in neighbours if n is not g)
        ]
        calls += [Call(gemm, is_aside=True) for gemm in aside]
        running += map(_footprint, aside)
        for gemm in gemms:
            if gemm not in aside:
                add(gemm)
    return calls
