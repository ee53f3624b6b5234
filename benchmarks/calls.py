"""Each public call beside the peers, on a small and a large network. Each library has a process of its own.

Calls take NumPy arrays, as anymlp's do, but peers that train by epochs get their data ready beforehand.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable

from call_libraries import LIBRARIES, SHAPES
from report import child_lines, hardware, is_installed, print_table, sized

CALLS = {
    "one_batch": "`fit(epochs=1)` on one batch",
    "own_loss": "The same with an own loss",
    "backward_step": "`backward(solver=)`, one batch",
    "partial_fit": "`MLPClassifier.partial_fit`",
    "partial_fit_regressor": "`MLPRegressor.partial_fit`",
    "one_row": "`predict`, one row",
    "one_batch_predict": "`predict`, one batch",
    "bulk_predict": "`predict`, all rows",
    "one_row_proba": "`predict_proba`, one row",
    "bulk_proba": "`predict_proba`, all rows",
    "one_row_jacobian": "`jacobian`, one row",
    "bulk_jacobian": "`jacobian`, 2,000 rows",
    "backward": "`backward`, one batch",
    "bulk_backward": "`backward`, all rows",
    "gradient": "`loss_and_gradient`, one batch",
    "bulk_gradient": "`loss_and_gradient`, all rows",
    "full_batch": "500 full-batch epochs on 150 rows",
    "epochs": "`fit`, 5 epochs",
    "float64": "The same in float64",
    "validation": "With validation",
    "dropout": "With dropout",
    "layer_norm": "With layer normalization",
    "members": "With 8 members",
    "muon": "With Muon",
    "lbfgs": "30 iterations of L-BFGS, 2,000 rows",
    "estimator": "`MLPClassifier.fit`, 5 epochs",
    "search": "A grid search, 6 settings by 3 folds",
    "first_fit": "The first `fit` of a process, 20 epochs",
    "first_predict": "The first `predict` of a process",
}
_SECONDS, _RUNS = sized((0.25, 3), (0, 1))  # the least for each call


def seconds(call: Callable[[], object]) -> float:
    """The median time of a warm call. Short calls are timed in groups."""

    def timed(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            call()
        return (time.perf_counter() - started) / count

    timed(1)
    times = [timed(1)]
    count = max(1, int(1e-3 / times[0]))
    while len(times) < _RUNS or sum(times) * count < _SECONDS:
        times.append(timed(count))
    return statistics.median(times)


def measure(library: str, shape: str, *calls: str) -> None:
    """Print a line of JSON for each call that the library has."""
    contender = LIBRARIES[library](SHAPES[shape].sized())
    for name in calls:
        call, started = getattr(contender, name)(), time.perf_counter()
        if name.startswith("first"):
            call()
        taken = time.perf_counter() - started if name.startswith("first") else seconds(call)
        print(json.dumps([name, taken]), flush=True)


def show(time: float) -> str:
    unit, factor = ("µs", 1e6) if time < 1e-3 else ("ms", 1e3) if time < 1 else ("s", 1)
    return f"{time * factor:.3g} {unit}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("calls", nargs="*", default=list(CALLS), help=", ".join(CALLS))
    parser.add_argument("--shapes", nargs="+", default=sized(["small", "large"], ["small"]), choices=SHAPES)
    parser.add_argument("--libraries", nargs="+", default=list(LIBRARIES), choices=LIBRARIES)
    parser.add_argument("--rounds", type=int, default=sized(3, 1))
    arguments = parser.parse_args()
    times: dict[tuple[str, str], dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for shape in arguments.shapes * arguments.rounds:  # in turn, so that a noisy minute falls on all alike
        for library in filter(is_installed, arguments.libraries):
            own = [name for name in arguments.calls if hasattr(LIBRARIES[library], name)]
            cold = [[name] for name in own if name.startswith("first")]
            for names in filter(None, [[name for name in own if [name] not in cold], *cold]):
                with contextlib.suppress(subprocess.CalledProcessError):  # its error has shown
                    for line in child_lines("calls.py", "--measure", library, shape, *names):
                        name, taken = json.loads(line)
                        times[name, shape][library].append(taken)

    def cells(name: str, shape: str) -> list[object]:
        medians = {library: statistics.median(each) for library, each in times[name, shape].items()}
        print(name, shape, {library: show(time) for library, time in medians.items()}, file=sys.stderr)
        ours, peer = medians.pop("anymlp"), min(medians, key=medians.get, default=None)
        return [show(ours), peer and f"{show(medians[peer])}, {peer}", peer and medians[peer] / ours]

    header = [
        "Call",
        *(word for shape in arguments.shapes for word in (f"anymlp, {shape}", "Best peer", "Ratio")),
    ]
    rows = [
        [CALLS[name], *(c for shape in arguments.shapes for c in cells(name, shape))]
        for name in arguments.calls
    ]
    print_table(hardware(), header, rows)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    measure(*sys.argv[2:]) if sys.argv[1:2] == ["--measure"] else main()
