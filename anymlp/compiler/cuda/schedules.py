"""Chooses among three ways to put a step on the device, by the step's shapes and the device's limits.

resident: a block for each member runs step after step, with the batch and the carried arrays on the chip.
tiled: each block takes tiles of rows through the step, and keeps a partial sum of every sum over the rows.
wide: cuBLAS does the large matmuls, and blocks take tiles of rows through what lies between them.

A tiled block keeps its partial gradient in registers. Under bf16, a large tiled step first copies its weights
to 16 bits. Those and the activations lie in shared memory, from where `ldmatrix` feeds `mma.m16n8k16`. ReLU
and leaky ReLU keep only those bits, and the other activations keep float32 too, for their derivative. In a
wide step, the weights' gradients run concurrently with the rest of backprop.

`benchmarks/schedules.py` times each schedule that a shape allows. The thresholds suit an H100.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ..graph import NotCompilable, Role, capacity
from ..kernels import Kernel, Matmul, Plan, indexed_buffers, work
from .cublas import as_gemm, with_own_operands
from .grouping import Stage, make_stages
from .nests import Nest, Partials, as_nest, is_number, is_rows, split_sum, with_member_axes, with_tile_axis
from .rounding import with_bfloat16_operands
from .tasks import Keep, Task, make_task

_MAX_RESIDENT_WORK = 1_500_000  # in a step, beyond which two launches on many multiprocessors are quicker
_MIN_WORK_TO_CAST = 2**28  # in a tiled step, to repay the launch that copies its weights to bfloat16
_TILES = (512, 256, 128, 96, 64, 48, 32, 16)
_TILE_OVERHEAD = {Keep.ALL: 24, Keep.ROWS: 64}  # in rows that would take as long
_MIN_RELOAD_TILE = 32  # for fewer rows, loading a matrix for tile after tile costs more than cuBLAS would
_MAX_BLOCKS_ON_A_PROCESSOR = 4
_WIDE_TILE_ELEMENTS, _MIN_WIDE_TILE, _MAX_WIDE_TILE = 2**14, 4, 128
_SMALL_SHARED_BYTES = 48 * 1024  # leaves room for several blocks on a multiprocessor
_BLOCK_WORK = 2**14  # for a block of a task that has no rows of the batch
_SECTOR_ELEMENTS = 16  # such a task's tiles of columns are multiples of it


class Limits(NamedTuple):
    """The resources of a device."""

    processors: int
    shared_bytes: int  # that one block can ask for
    has_tf32: bool


class StepSchedule(NamedTuple):
    name: str
    stages: list[tuple[list[Task], list[Kernel]]]  # one launch, and then the matmuls for cuBLAS


def choose_schedule(plan: Plan, limits: Limits, name: str | None = None) -> StepSchedule:
    """Return the first schedule that fits and should pay, or the one with this `name` if it fits."""
    for candidate in [name] if name else SCHEDULES:
        if stages := SCHEDULES[candidate](plan, limits, bool(name)):
            return StepSchedule(candidate, stages)
    raise NotCompilable(f"the step does not fit the {name} schedule")


def is_replayed(plan: Plan) -> bool:
    """Whether launches are captured in CUDA graphs. Not if there are results: their rows vary by call."""
    return not plan.results


_Stages = list[tuple[list[Task], list[Kernel]]]


def _resident(plan: Plan, limits: Limits, is_forced: bool) -> _Stages | None:
    nests, members = with_member_axes([*map(as_nest, plan.kernels)], plan), plan.members
    has_rows = any(nest.row_axis is not None for nest in nests)
    can_spread = limits.processors >= 2 * members  # another schedule has several multiprocessors for each
    pays = has_rows and (not can_spread or sum(map(work, plan.kernels)) / members <= _MAX_RESIDENT_WORK)
    if not (pays or is_forced) or len(stages := make_stages(nests)) > 1:
        return None
    return _tasks(plan, stages, lambda group: (1, 1, Keep.ALL, limits.shared_bytes))


def _tiled(plan: Plan, limits: Limits, is_forced: bool) -> _Stages | None:
    """Most activations' derivatives need float32 beside bfloat16, so a step may fit only without that."""
    pays = is_forced or sum(map(work, plan.kernels)) >= _MIN_WORK_TO_CAST
    rounded = with_bfloat16_operands(plan) if pays else plan
    stages = _in_best_tiles(rounded, limits, is_forced)
    return stages if stages or rounded is plan else _in_best_tiles(plan, limits, is_forced)


def _in_best_tiles(plan: Plan, limits: Limits, is_forced: bool) -> _Stages | None:
    def duration(attempt: tuple[int, Keep]) -> int:
        tile, keep = attempt
        return _tiles_for_each_block(plan, tile, limits.processors) * (tile + _TILE_OVERHEAD[keep])

    def reloading_pays(tile: int) -> bool:
        return tile >= _MIN_RELOAD_TILE or _tiles_for_each_block(plan, tile, limits.processors) == 1

    attempts = [(tile, Keep.ALL) for tile in _TILES]
    attempts += [(tile, Keep.ROWS) for tile in _TILES if is_forced or reloading_pays(tile)]
    factors = (access.buffer for k in plan.kernels if isinstance(k, Matmul) for access in k.reads)
    matrices = [buffer for buffer in factors if not any(map(is_rows, buffer.shape))]
    if any(buffer.nbytes > limits.shared_bytes * plan.members for buffer in matrices):
        return None
    for tile, keep in sorted(attempts, key=duration):
        if stages := _over_tiles(plan, (), tile, limits.processors, keep, limits.shared_bytes):
            used = max(task.shared_bytes for tasks, _ in stages for task in tasks)
            together = min(_MAX_BLOCKS_ON_A_PROCESSOR, limits.shared_bytes // (used + 1024))
            if together < 2:
                return stages
            return _over_tiles(plan, (), tile, together * limits.processors, keep, limits.shared_bytes)
    return None


def _wide(plan: Plan, limits: Limits, is_forced: bool) -> _Stages | None:
    plan = with_bfloat16_operands(plan, _suits_library)
    if is_replayed(plan):
        plan = with_own_operands(plan, _suits_library)
    nests = [nest for nest in map(as_nest, plan.kernels) if nest.row_axis is not None]
    widest = max((capacity(nest.kernel.shape[-1]) for nest in nests), default=1)
    even_share = max(_MIN_WIDE_TILE, plan.step_rows * plan.members // (2 * limits.processors))
    tile = 1 << max(1, min(_WIDE_TILE_ELEMENTS // widest, even_share, _MAX_WIDE_TILE)).bit_length() - 1
    by_library = {*filter(_suits_library, plan.kernels)}
    blocks = _MAX_BLOCKS_ON_A_PROCESSOR * limits.processors
    return _over_tiles(plan, by_library, tile, blocks, Keep.WHAT_FITS, _SMALL_SHARED_BYTES)


SCHEDULES = {"resident": _resident, "tiled": _tiled, "wide": _wide}


def _tiles_for_each_block(plan: Plan, tile: int, blocks: int) -> int:
    return math.ceil(plan.step_rows / (tile * max(1, blocks // plan.members)))


def _suits_library(kernel: Kernel) -> bool:
    """Whether cuBLAS should do a kernel.

    A call of cuBLAS cuts a launch in two, so small matmuls stay in generated code. So do plain sums.
    """
    if not isinstance(kernel, Matmul) or any(is_number(access.buffer) for access in kernel.reads):
        return False
    rows, columns, depth = map(capacity, (*kernel.shape[-2:], kernel.depth))
    if is_rows(kernel.depth):  # cuBLAS can do it beside the rest of the step
        is_small = rows * columns <= 2**10
    else:
        is_small = depth * columns <= (2**14 if min(depth, columns) <= 16 else 2**11)
    return not is_small and as_gemm(kernel) is not None


def _over_tiles(
    plan: Plan, by_library: Collection[Kernel], tile: int, blocks: int, keep: Keep, shared_bytes: int
) -> _Stages | None:
    """Schedule a step in which up to `blocks` blocks take the rows, in tiles of this length."""
    tile = min(tile, plan.step_rows)
    partials = Partials(math.ceil(plan.step_rows / (tile * _tiles_for_each_block(plan, tile, blocks))), tile)
    kernels: list[Kernel] = []
    for kernel in plan.kernels:
        if isinstance(kernel, Matmul) and kernel not in by_library and as_nest(kernel).sums_rows:
            kernels += split_sum(kernel, partials)
        else:
            kernels.append(kernel)
    nests = [*map(with_tile_axis, with_member_axes([*map(as_nest, kernels)], plan))]

    def settings(group: Sequence[Nest]) -> tuple[int, int, Keep, int]:
        # Atomic operations wait long for memory, so they get many small blocks, as work without rows does.
        scatters = any(write.buffer.role is Role.SUMS for nest in group for write in nest.writes)
        if group[0].row_axis is not None and (any(nest.sums_rows for nest in group) or not scatters):
            return tile, capacity(partials), keep, shared_bytes
        return (*_tiles_without_rows(group), Keep.WHAT_FITS, _SMALL_SHARED_BYTES)

    return _tasks(plan, make_stages(nests, by_library), settings)


def _tiles_without_rows(group: Sequence[Nest]) -> tuple[int, int]:
    """Choose the length and the number of tiles, one to a block, for a group without the batch's rows."""
    first = group[0]
    if first.tile_axis is None:
        return 1, 1
    extent = capacity(first.dims[first.tile_axis])
    members = [1 if nest.member_axis is None else capacity(nest.dims[nest.member_axis]) for nest in group]
    # An element of a loop weighs as much as eight terms of a sum, so each thread gets about one vector.
    costs = [math.prod(map(capacity, n.dims)) * (2 if isinstance(n.kernel, Matmul) else 16) for n in group]
    tile = math.ceil(
        _BLOCK_WORK * extent / max(cost / count for cost, count in zip(costs, members, strict=True))
    )
    if first.tile_axis == len(first.kernel.shape) - 1:
        tile = math.ceil(tile / _SECTOR_ELEMENTS) * _SECTOR_ELEMENTS
    return tile, math.ceil(extent / tile)


def _tasks(
    plan: Plan, stages: Sequence[Stage], settings: Callable[[Sequence[Nest]], tuple[int, int, Keep, int]]
) -> _Stages | None:
    """Make a task for each group, or return None if one of them does not fit."""
    parts = [group for stage in stages for group in stage.groups]
    parts += [[as_nest(kernel)] for stage in stages for kernel in stage.library_calls]
    users = Counter(buffer for part in parts for buffer in {a.buffer for nest in part for a in nest.accesses})
    private = {b for b, count in users.items() if count == 1 and not b.role and not b.data} - {*plan.results}
    private -= {
        buffer for kernel in plan.kernels for buffer in indexed_buffers(kernel)
    }  # they keep their layout
    found: _Stages = []
    for groups, library_calls in stages:
        tasks = []
        for group in sorted(groups, key=len, reverse=True):  # the longest starts first
            if not (task := make_task(group, private, *settings(group))):
                return None
            tasks.append(task)
        found.append((tasks, library_calls))
    return found
