"""Members against one network (on a CPU, on one core), and against JAX's vmap."""

import argparse
import json
import statistics

from report import child, hardware, print_table


def row(name: str, members: int, gpu: bool) -> list[object]:
    def step(contender: str, workload: str, **variables: str) -> float:
        return json.loads(child("measure.py", contender, json.dumps({"gpu": gpu}), workload, **variables))[
            "step_us"
        ]

    many = f"{name}*{members}"
    rounds = [
        [step("anymlp", name, OMP_NUM_THREADS="1"), step("anymlp", many), step("JAX", many)]
        for _ in range(1 if gpu else 5)
    ]
    one, ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    return [name, hardware(gpu), members, one, ours, theirs, ours / one, theirs / ours]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true")
    gpu = parser.parse_args().gpu
    cases = [("tiny", 128)] if gpu else [("tiny", 16), ("default", 16)]
    header = ["Workload", "Hardware", "Members", "One", "All", "JAX vmap", "All / one", "JAX / all"]
    print_table("Microseconds per step", header, (row(*case, gpu) for case in cases))
