"""Times one contender on one workload in this process, and prints the figures as JSON."""

import json
import statistics
import sys
import time

from contenders import CONTENDERS
from workloads import parse

RUNS = 3


def measure(name: str, workload_text: str) -> dict[str, float]:
    workload = parse(workload_text)
    contender = CONTENDERS[name](workload, *workload.data())
    seconds = []
    for _ in range(1 + RUNS):  # the first run compiles and warms up
        started = time.perf_counter()
        contender.train(workload.epochs)
        seconds.append(time.perf_counter() - started)
    warm = statistics.median(seconds[1:])
    return {
        "step_us": warm / (workload.epochs * workload.steps) * 1e6,
        "loss": workload.loss(contender.layers()),
    }


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:])))
