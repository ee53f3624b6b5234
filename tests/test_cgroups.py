"""The limits of a container, on copies of the files that Linux shows."""

import functools
import math
import os
import sys

import pytest

import anymlp
from anymlp import cgroups, threads

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="control groups belong to Linux")

MB = 10**6
V2 = "30 25 0:26 {root} {top} rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate"
V1 = """\
31 25 0:27 {root} {top}/cpuset rw - cgroup cgroup rw,cpuset
32 25 0:28 {root} {top}/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct
33 25 0:29 {root} {top}/memory rw - cgroup cgroup rw,memory
34 25 0:30 / {top}/unified rw - cgroup2 cgroup2 rw"""
IN_V1 = "5:memory:/docker/a\n4:cpu,cpuacct:/docker/a\n3:cpuset:/other\n0::/"


def quota(folder, microseconds):
    return {f"{folder}/cpu.cfs_quota_us": microseconds, f"{folder}/cpu.cfs_period_us": 100_000}


# /proc/self/cgroup, the mounts, the group at which they start, the groups' files, and the two limits.
SYSTEMS = {
    "a container": ("0::/", V2, "/", {"cpu.max": "150000 100000", "memory.max": 500 * MB}, (1.5, 500 * MB)),
    "no limits": ("0::/a", V2, "/", {"a/cpu.max": "max 100000", "a/memory.max": "max"}, (math.inf, math.inf)),
    "nested groups": (
        "0::/jobs/7/step",
        V2,
        "/",
        {
            "jobs/cpu.max": "800000 100000",
            "jobs/7/cpu.max": "100000 50000",
            "jobs/7/step/cpu.max": "max 100000",
            "jobs/8/cpu.max": "1000 100000",
            "jobs/memory.max": 900 * MB,
            "jobs/7/step/memory.high": 700 * MB,
        },
        (2, 700 * MB),
    ),
    "version 1": (
        IN_V1,
        V1,
        "/",
        quota("cpu,cpuacct/docker", 300_000)
        | quota("cpu,cpuacct/docker/a", -1)
        | quota("cpu,cpuacct/other", 1000)
        | {"memory/memory.limit_in_bytes": 2**63 - 4096, "memory/docker/a/memory.limit_in_bytes": 400 * MB},
        (3, 400 * MB),
    ),
    "a container in version 1": (
        IN_V1,
        V1,
        "/docker/a",
        quota("cpu,cpuacct", 50_000) | {"memory/memory.stat": f"rss 9\nhierarchical_memory_limit {300 * MB}"},
        (0.5, 300 * MB),
    ),
    "another group's mount": ("0::/a", V2, "/b", {"cpu.max": "1000 100000"}, (math.inf, math.inf)),
    "outside the namespace": ("0::/../a", V2, "/", {"cpu.max": "1000 100000"}, (math.inf, math.inf)),
}


def build(folder, groups, mounts, root, files):
    top = folder / "the groups"
    for name, value in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{value}\n")
    (folder / "cgroup").write_text(groups + "\n")
    mounts = mounts.format(root=root, top=top.as_posix().replace(" ", r"\040"))
    (folder / "mountinfo").write_text(f"25 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}\n")


@pytest.mark.parametrize("name", SYSTEMS)
def test_the_tightest_limit_above_the_process_counts(tmp_path, name):
    *system, expected = SYSTEMS[name]
    build(tmp_path, *system)
    assert (cgroups.cpu_limit(tmp_path), cgroups.memory_limit(tmp_path)) == expected


def test_a_system_without_control_groups(tmp_path):
    assert (cgroups.cpu_limit(tmp_path), cgroups.memory_limit(tmp_path)) == (math.inf, math.inf)


def test_threads_and_networks_keep_to_the_limits(tmp_path, monkeypatch):
    build(tmp_path, *SYSTEMS["a container in version 1"][:-1])
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    for name in ("cpu_limit", "memory_limit"):
        monkeypatch.setattr(cgroups, name, functools.partial(getattr(cgroups, name), tmp_path))
    assert threads.thread_limit() == 1
    with pytest.raises(ValueError, match="of memory"):
        anymlp.MLP([6000, 6000])
