"""Microseconds per training step, beside the peers. Each contender has a process of its own."""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from contenders import CONTENDERS, PEERS, Setting
from report import child_lines, hardware, print_table
from workloads import GPU_WORKLOADS, WORKLOADS, parse

Figures = dict[tuple[str, str], list[dict[str, float]]]  # by workload and contender, one for each round


def median(figures: Figures, workload: str, contender: str, key: str = "step_us") -> float | None:
    values = [each[key] for each in figures[workload, contender] if each[key] is not None]
    return statistics.median(values) if values else None


def collect(
    figures: Figures, contenders: list[str], workloads: list[str], setting: Setting, rounds: int
) -> None:
    for contender in contenders * rounds:  # in turn, so that a noisy minute does not fall on one of them
        for line in child_lines("measure.py", contender, json.dumps(setting._asdict()), *workloads):
            print(line, end="", file=sys.stderr, flush=True)
            measured = json.loads(line)
            figures[measured["workload"], contender].append(measured)


def print_tables(figures: Figures, contenders: list[str], workloads: list[str], setting: Setting) -> None:
    place = hardware(setting.gpu) + (", TF32" if setting.tf32 else "")

    def row(workload: str, key: str) -> list[object]:
        return [workload, place, *(median(figures, workload, name, key) for name in contenders)]

    def ratios(workload: str) -> list[float]:
        ours = median(figures, workload, "anymlp")
        peers = [time for name in PEERS if (time := median(figures, workload, name))]
        if not (ours and peers):
            return []
        floor = median(figures, workload, "bare products")
        return [min(peers) / ours, floor and ours / floor, parse(workload).step_operations / ours / 1e3]

    header = ["Workload", "Hardware", *contenders]
    rows = [row(workload, "step_us") + ratios(workload) for workload in workloads]
    print_table(
        "Microseconds per step", [*header, "Best peer / anymlp", "anymlp / bare products", "GFLOP/s"], rows
    )
    titles = {
        "loss": "Loss after the same steps",
        "first_step_s": "Seconds to the first step (the first row has imports)",
    }
    for key, title in (titles | ({"peak_mb": "Peak MB on the GPU"} if setting.gpu else {})).items():
        print_table(title, header, [row(workload, key) for workload in workloads])


def draw(figures: Figures, contenders: list[str], workloads: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, shown = figure.subplots(), [name for name in contenders if name != "bare products"]
    for number, name in enumerate(shown):
        speeds = [median(figures, each, "anymlp") / median(figures, each, name) for each in workloads]
        places = [place + (number - len(shown) / 2 + 0.5) * 0.16 for place in range(len(workloads))]
        axes.bar(places, speeds, 0.15, label=name)
    axes.set(
        xticks=range(len(workloads)),
        xticklabels=workloads,
        ylabel="steps per second, anymlp = 1",
        title=title,
    )
    figure.legend(loc="outside lower center", ncols=len(shown), frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help="names, or shapes such as 30-200-50-4:tanh:64")
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--tf32", action="store_true", help="for every contender")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    arguments = parser.parse_args()
    setting = Setting(arguments.gpu, arguments.tf32)
    workloads = arguments.workloads or list(GPU_WORKLOADS if setting.gpu else WORKLOADS)
    absent = "scikit-learn" if setting.gpu else "PyTorch, CUDA graph"
    contenders = [name for name in CONTENDERS if name != absent]
    if setting.gpu:  # the slowest goes last, where a time limit costs the least, and it has no TF32
        contenders.remove("anymlp, array engine")
        contenders += ["anymlp, array engine"] * (not setting.tf32)
    figures: Figures = defaultdict(list)
    try:
        collect(figures, contenders, workloads, setting, arguments.rounds)
    finally:  # an interrupted run still shows what it has
        print_tables(figures, contenders, workloads, setting)
    if missing := [
        f"{name} on {each}" for each in workloads for name in contenders if not figures[each, name]
    ]:
        sys.exit(f"no figures for {', '.join(missing)}")
    if arguments.chart:
        draw(figures, contenders, workloads, hardware(setting.gpu), arguments.chart)


if __name__ == "__main__":
    main()
