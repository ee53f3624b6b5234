"""Members against one network (on a CPU, on one core), and against JAX's vmap."""

import argparse
import statistics
import sys

from contenders import Absent, Setting
from measure import in_own_process
from report import hardware, print_table, ratio, sized
from workloads import shared_data


def row(name: str, members: int, setting: Setting, failed: list[str]) -> list[object]:
    def step(contender: str, workload: str, **variables: str) -> float | None:
        try:
            found = dict(in_own_process(contender, [workload], setting, **variables))
        except Absent:
            return None
        if found:
            return found[workload]["step_us"]
        failed.append(f"{contender} on {workload}")
        return None

    many = f"{name}*{members}"
    rounds = [
        [step("anymlp", name, OMP_NUM_THREADS="1"), step("anymlp", many), step("JAX", many)]
        for _ in range(1 if setting.gpu else sized(5, 1))
    ]
    one, ours, theirs = (statistics.median(each) if all(each) else None for each in zip(*rounds, strict=True))
    return [name, hardware(setting.gpu), members, one, ours, theirs, ratio(ours, one), ratio(theirs, ours)]


if __name__ == "__main__":
    _, setting = Setting.parse(argparse.ArgumentParser(description=__doc__))
    cases = sized([("tiny", 128)] if setting.gpu else [("tiny", 16), ("default", 16)], [("tiny", 2)])
    header = ["Workload", "Hardware", "Members", "One", "All", "JAX vmap", "All / one", "JAX / all"]
    failed: list[str] = []
    with shared_data():
        rows = [row(*case, setting, failed) for case in cases]
    print_table(f"Microseconds per step, {setting.precision}", header, rows)
    if failed:
        sys.exit(f"failed: {'; '.join(failed)}")
