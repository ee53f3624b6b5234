"""Groups the nests that one block can run together, and puts those that must wait in a later launch.

A group is a list of nests in which a block needs only what the same block wrote. A stage is one launch of
independent groups, followed by calls of cuBLAS.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from ..graph import Role
from ..kernels import Access, Hazards, Kernel
from ..plan import connected_components
from .nests import Nest

Use = tuple[Nest, Access]


class Stage(NamedTuple):
    groups: list[list[Nest]]
    library_calls: list[Kernel]


def dependencies(nests: Sequence[Nest]) -> Iterator[tuple[int, int, Use, Use]]:
    """Yield each pair of uses of a buffer of which one writes: the nests' positions, and the uses."""
    hazards: Hazards[tuple[int, Use]] = Hazards()
    for position, whole in enumerate(nests):
        for nest, access, writes in whole.uses():
            for other, use in hazards.before(access.buffer, writes):
                if other != position:
                    yield other, position, use, (nest, access)
            hazards.add(access.buffer, writes, (position, (nest, access)))


def make_stages(nests: Sequence[Nest], by_library: Collection[Kernel] = ()) -> list[Stage]:
    has_members = any(nest.member_axis is not None for nest in nests)
    gaps: dict[tuple[int, int], bool] = {}  # whether the second nest needs a later stage than the first
    for first, second, one, other in dependencies(nests):
        stays = nests[second].kernel in by_library or (
            nests[first].kernel not in by_library and _is_within_block(one, other, has_members)
        )
        gaps[first, second] = gaps.get((first, second), False) or not stays
    levels = _levels(nests, gaps, by_library)
    links = [(i, j) for i, j in gaps if levels[i] == levels[j] and nests[j].kernel not in by_library]
    stages = [Stage([], []) for _ in range(max(levels) + 1)]
    for group in connected_components(range(len(nests)), links):
        stage, kernel = stages[levels[group[0]]], nests[group[0]].kernel
        if kernel in by_library:
            stage.library_calls.append(kernel)
        else:
            stage.groups.append([nests[position] for position in group])
    return stages


def _levels(
    nests: Sequence[Nest], gaps: dict[tuple[int, int], bool], by_library: Collection[Kernel]
) -> list[int]:
    """Choose each nest's stage: as late as it can be, unless it is cuBLAS's or sums or puts out rows."""
    levels = [0] * len(nests)
    readers: defaultdict[int, list[int]] = defaultdict(list)
    for (first, second), gap in gaps.items():
        levels[second] = max(levels[second], levels[first] + gap)
        readers[first].append(second)
    last = max(levels)
    for position, nest in reversed(list(enumerate(nests))):
        if nest.kernel not in by_library and not nest.sums_rows:
            latest = (levels[reader] - gaps[position, reader] for reader in readers[position])
            levels[position] = min(latest, default=last if nest.row_axis is None else levels[position])
    return levels


def _is_within_block(one: Use, other: Use, has_members: bool) -> bool:
    """Whether the two uses of a buffer meet only in the same member and the same tile."""
    (first, its), (second, theirs) = one, other

    def agree(axis: int | None, other_axis: int | None) -> bool:
        target = first.buffer_axis(its, axis)
        return target is not None and target == second.buffer_axis(theirs, other_axis)

    # Each member's block repeats the work that all members have in common. An update cannot be repeated.
    is_repeated = first.member_axis is None and not (has_members and its.buffer.role is Role.CARRIED)
    is_uncut = first.tile_axis is None and second.tile_axis is None
    return (is_repeated or agree(first.member_axis, second.member_axis)) and (
        is_uncut or agree(first.tile_axis, second.tile_axis)
    )
