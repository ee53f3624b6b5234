"""Times one contender on one workload after another, and prints a line of JSON for each."""

import argparse
import copy
import gc
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator

from contenders import CONTENDERS, Absent, Setting
from report import child_lines, is_installed, sized
from workloads import Workload, parse

PAIRS, LEAST_SECONDS = sized((3, 0.1), (1, 0.001))
_NO_GPU = 3  # an exit status
Figures = dict[str, float | None]


def epoch_seconds(train: Callable[[int], None]) -> float:
    """The time of a warm epoch: the difference between a long and a short run, in which set-up cancels.

    The two take turns, and each counts with its median. The long one grows until the difference is at least
    as large as the short one, so that the noise of the set-up stays a small part of it.
    """

    def seconds(epochs: int) -> float:
        started = time.perf_counter()
        train(epochs)
        return time.perf_counter() - started

    more = 2
    while True:
        pairs = [(seconds(1), seconds(1 + more)) for _ in range(PAIRS)]
        short, long = map(statistics.median, zip(*pairs, strict=True))
        if long - short >= max(short, LEAST_SECONDS):
            return (long - short) / more
        more *= 2


def measure(name: str, workload: Workload, setting: Setting) -> Figures:
    workload.data()
    gc.collect()
    started = time.perf_counter()
    contender = CONTENDERS[name](workload, setting)
    contender.train(workload.epochs)
    warm_up = time.perf_counter() - started
    layers = copy.deepcopy(contender.layers())  # only so far have all taken the same steps
    step = epoch_seconds(contender.train) / workload.steps
    return {
        "step_us": step * 1e6,
        "first_step_s": max(0.0, warm_up - step * workload.epochs * workload.steps) + step,
        "loss": layers and workload.loss(layers),
        "peak_mb": contender.peak_gpu_bytes() / 1e6 if setting.gpu else None,
    }


def in_own_process(
    name: str, workloads: list[str], setting: Setting, **variables: str
) -> Iterator[tuple[str, Figures]]:
    """Each workload with its figures, but for those that fail. Raises `Absent` for a peer that cannot run.

    A failure can spoil a GPU's context, so a new process takes the workloads after it.
    """
    if not is_installed(name):
        raise Absent("not installed")
    left = list(workloads)
    while left:
        try:
            for line in child_lines("measure.py", *setting.flags(), name, *left, **variables):
                print(line, end="", file=sys.stderr, flush=True)
                if line.startswith('{"contender"'):  # a library may print too
                    yield left.pop(0), json.loads(line)
            return
        except subprocess.CalledProcessError as error:
            if error.returncode == _NO_GPU:
                raise Absent("no CUDA") from None
            del left[:1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contender", choices=CONTENDERS)
    parser.add_argument("workloads", nargs="+", help="names, or shapes such as 30-200-4:tanh:64")
    arguments, setting = Setting.parse(parser)
    try:
        for text in arguments.workloads:
            figures = measure(arguments.contender, parse(text), setting)
            print(json.dumps({"contender": arguments.contender, "workload": text} | figures), flush=True)
    except Absent as reason:
        parser.exit(_NO_GPU, f"{arguments.contender} is absent: {reason}\n")
