"""Times one contender on one workload after another, and prints a line of JSON for each."""

import gc
import itertools
import json
import statistics
import sys
import time

from contenders import CONTENDERS, Setting
from workloads import Workload, parse

RUNS = 3


def measure(name: str, workload: Workload, setting: Setting) -> dict[str, float | None]:
    workload.data()
    gc.collect()
    times = [time.perf_counter()]
    contender = CONTENDERS[name](workload, setting)
    times += contender.run_ends(1 + RUNS, workload.epochs)  # the first run compiles and warms up
    first, *later = (end - start for start, end in itertools.pairwise(times))
    step = statistics.median(later) / (workload.epochs * workload.steps)
    layers = contender.layers()
    return {
        "step_us": step * 1e6,
        "first_step_s": max(0.0, first - statistics.median(later)) + step,
        "loss": layers and workload.loss(layers),
        "peak_mb": contender.peak_gpu_bytes() / 1e6 if setting.gpu else None,
    }


if __name__ == "__main__":
    name, setting, *workloads = sys.argv[1:]
    for text in workloads:
        figures = measure(name, parse(text), Setting(**json.loads(setting)))
        print(json.dumps({"contender": name, "workload": text} | figures), flush=True)
