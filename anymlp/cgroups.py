"""The limits that Linux control groups put on this process: those of a container, a service or a batch job.

A group's limit also binds every group below it, so the tightest one on the way up counts.
"""

import functools
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS = Path("/proc/self")


@functools.cache
def cpu_limit(process: Path = _PROCESS) -> float:
    """Return the CPU quota in cores, or infinity."""
    limits = [math.inf]
    for group in _groups("cpu", process):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # versions 2 and 1
            words = " ".join(read(group / name) for name in names).split()
            if len(words) == 2 and all(map(str.isdecimal, words)):  # no quota is "max" or -1
                limits.append(int(words[0]) / int(words[1]))
    return min(limits)


@functools.cache
def memory_limit(process: Path = _PROCESS) -> float:
    """Return the bytes that the process may take before it is killed or throttled, or infinity."""
    words = []
    for group in _groups("memory", process):
        words += [
            read(group / name).strip() for name in ("memory.max", "memory.high", "memory.limit_in_bytes")
        ]
        # Version 1 also reports the limit of the parent groups that a container cannot see.
        words += re.findall(r"hierarchical_memory_limit (\d+)", read(group / "memory.stat"))
    return min((int(word) for word in words if word.isdecimal()), default=math.inf)


def _groups(controller: str, process: Path) -> Iterator[Path]:
    """Yield the folders of the process's group for this controller, and of its visible parents."""
    own = {}  # the process's group in each version, under "cgroup" or "cgroup2"
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", read(process / "cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    mounts = re.findall(
        r"^\S+ \S+ \S+ (\S+) (\S+) .* - (cgroup2?) \S* (\S+)$", read(process / "mountinfo"), re.MULTILINE
    )
    for root, folder, kind, options in mounts:
        root, folder = _unescaped(root), _unescaped(folder)  # a container's mount starts at its own group
        has_controller = kind == "cgroup2" or controller in options.split(",")
        if has_controller and kind in own and own[kind].is_relative_to(root):
            below = own[kind].relative_to(root)
            if ".." not in below.parts:
                yield from (Path(folder, group) for group in (below, *below.parents))


def _unescaped(path: str) -> str:
    """Decode the octal escapes with which mountinfo writes spaces and the like."""
    return re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), path)


def read(path: Path) -> str:
    """Return a file's text, which is empty if this system or this group lacks the file."""
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""
