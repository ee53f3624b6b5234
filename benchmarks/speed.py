"""Microseconds per training step, beside the peers. Each contender has a process of its own."""

import argparse
import statistics
import sys
from collections import defaultdict
from pathlib import Path

from contenders import CONTENDERS, Absent, Setting
from measure import Figures, in_own_process
from report import hardware, print_table, ratio, show, sized
from workloads import GPU_WORKLOADS, PUBLISHED_US, WORKLOADS, parse, shared_data

Rounds = dict[tuple[str, str], list[Figures]]  # by workload and contender


def contenders_for(setting: Setting) -> list[str]:
    """Those that have this setting. The slowest to measure go last, where a time limit costs the least."""
    is_float32, is_bf16 = setting.precision == "float32", setting.precision == "bf16"
    runs = {
        "anymlp": True,
        "anymlp, float32": is_bf16,
        "PyTorch, CUDA graph": setting.gpu,
        "PyTorch, CUDA graph, float32": setting.gpu and is_bf16,  # autocast slows a small network
        "PyTorch": True,
        "JAX": True,
        "JAX, float32 results": is_bf16 and not setting.gpu,
        "bare products": True,
        "PyTorch, compiled": True,
        "scikit-learn": is_float32 and not setting.gpu,
        "anymlp, array engine": is_float32,
    }
    return [name for name in runs if runs[name]]


def rivals(contenders: list[str], setting: Setting) -> dict[str, list[str]]:
    """The groups whose best time is set against anymlp's."""
    peers = [name for name in contenders if not name.startswith(("anymlp", "bare products"))]
    torch = [name for name in peers if name.startswith("PyTorch")]
    groups = {"Best peer": peers, "Best PyTorch": torch}
    if setting.precision == "bf16":
        groups["Best autocast"] = [name for name in torch if not name.endswith("float32")]
        groups["Own float32"] = ["anymlp, float32"]
    return groups


def median(figures: Rounds, workload: str, contender: str, key: str = "step_us") -> float | None:
    values = [each[key] for each in figures[workload, contender] if each[key] is not None]
    return statistics.median(values) if values else None


def print_tables(
    figures: Rounds, contenders: list[str], workloads: list[str], setting: Setting, place: str
) -> None:
    groups = rivals(contenders, setting)

    def row(workload: str, key: str) -> list[object]:
        return [workload, place, *(median(figures, workload, name, key) for name in contenders)]

    def ratios(workload: str) -> list[float | None]:
        def best(*names: str) -> float | None:
            return min(filter(None, (median(figures, workload, name) for name in names)), default=None)

        ours = best("anymlp")
        return [
            *(ratio(best(*names), ours) for names in groups.values()),
            ratio(ours, best("bare products")),
            ratio(parse(workload).step_operations / 1e3, ours),
        ]

    header = ["Workload", "Hardware", *contenders]
    print_table(
        "Microseconds per step",
        [*header, *(f"{name} / anymlp" for name in groups), "anymlp / bare products", "GFLOP/s"],
        [row(workload, "step_us") + ratios(workload) for workload in workloads],
    )
    for workload, published in PUBLISHED_US.items():
        if setting.gpu and (times := ratio(published, median(figures, workload, "anymlp"))):
            print(f"\n{workload}: the published {show(published)} µs / anymlp ({place}) = {show(times)}")
    titles = {
        "loss": "Loss after the same steps",
        "first_step_s": "Seconds to the first step (the first row has imports)",
    }
    for key, title in (titles | ({"peak_mb": "Peak MB on the GPU"} if setting.gpu else {})).items():
        print_table(title, header, [row(workload, key) for workload in workloads])


def draw(figures: Rounds, contenders: list[str], workloads: list[str], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.2), layout="constrained")
    axes, shown = figure.subplots(), [name for name in contenders if name != "bare products"]
    width = 0.8 / len(shown)
    for number, name in enumerate(shown):
        speeds = [median(figures, each, "anymlp") / median(figures, each, name) for each in workloads]
        places = [place + (number - len(shown) / 2 + 0.5) * width for place in range(len(workloads))]
        axes.bar(places, speeds, 0.94 * width, label=name)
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
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    parser.add_argument("--without", action="append", default=[], choices=CONTENDERS, metavar="CONTENDER")
    parser.add_argument("--chart", type=Path)
    arguments, setting = Setting.parse(parser)
    workloads = arguments.workloads or list(GPU_WORKLOADS if setting.gpu else WORKLOADS)
    for text in workloads:
        parse(text)  # a typing error should not have to fail in each contender's process
    contenders = [name for name in contenders_for(setting) if name not in arguments.without]
    place = f"{hardware(setting.gpu)}, {setting.precision}"
    figures: Rounds = defaultdict(list)
    absent: dict[str, Absent] = {}
    try:
        with shared_data():
            for name in contenders * arguments.rounds:  # in turn, so that a noisy minute falls on all alike
                try:
                    for workload, measured in in_own_process(name, workloads, setting):
                        figures[workload, name].append(measured)
                except Absent as reason:
                    absent[name] = reason
    finally:  # an interrupted run still shows what it has
        contenders = [name for name in contenders if name not in absent]
        print_tables(figures, contenders, workloads, setting, place)
        if absent:
            print("\nAbsent:", "; ".join(f"{name} ({reason})" for name, reason in absent.items()))
    if failed := [
        f"{name} on {each}"
        for each in workloads
        for name in contenders
        if len(figures[each, name]) < arguments.rounds
    ]:
        sys.exit(f"failed: {'; '.join(failed)}")
    if arguments.chart:
        draw(figures, contenders, workloads, place, arguments.chart)


if __name__ == "__main__":
    main()
