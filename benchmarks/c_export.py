"""Microseconds a row for exported C, beside ONNX Runtime and `predict`, each called with one row at a time.

The arguments are workloads, or shapes such as 30-200-4:tanh:1. C is timed from C, the others from Python.
"""

import ctypes
import itertools
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from pathlib import Path

import numpy as np
from report import hardware, is_installed, print_table, sized
from workloads import WORKLOADS, parse

import anymlp

FLAGS = ["-O2", "-O2 -march=native"]
ROWS = 256  # all different, so that no branch can be learned
# In a file of its own, so that the compiler cannot see through the calls.
CALLER = """
void model(const float *x, float *y);
void each_row(const float *x, float *y, int rows, int inputs, int outputs) {
    for (int row = 0; row < rows; row++) model(x + row * inputs, y + row * outputs);
}
"""


def microseconds_a_row(all_rows: Callable[[], object]) -> float:
    number = max(1, int(sized(0.02, 0) / timeit.timeit(all_rows, number=1)))
    return min(timeit.repeat(all_rows, number=number, repeat=7)) / (number * ROWS) * 1e6


def in_c(folder: Path, flags: str, X: np.ndarray, expected: np.ndarray) -> tuple[float, float]:
    """The time for a row, and the seconds to compile."""
    library = folder / f"{FLAGS.index(flags)}.so"
    command = ["cc", *flags.split(), "-shared", "-fPIC", "model.c", "caller.c", "-o", library, "-lm"]
    seconds = timeit.timeit(lambda: subprocess.run(command, cwd=folder, check=True), number=1)
    each_row, found = ctypes.CDLL(str(library)).each_row, np.empty_like(expected)
    arguments = (X.ctypes, found.ctypes, *X.shape, found.shape[1])
    time = microseconds_a_row(lambda: each_row(*arguments))
    np.testing.assert_allclose(found, expected, atol=1e-4)
    return time, seconds


def in_onnx_runtime(net: anymlp.MLP, path: Path, rows: list[np.ndarray]) -> float:
    import onnxruntime

    net.to_onnx(path)
    session = onnxruntime.InferenceSession(path)
    return microseconds_a_row(lambda: [session.run(None, {"X": row}) for row in rows])


def measure(name: str, folder: Path) -> list[object]:
    workload = parse(name)
    X, y = workload._replace(steps=1, batch_size=ROWS).data()
    output = "softmax" if workload.classifies else "identity"
    net = anymlp.MLP(
        workload.sizes,
        activation=workload.activation,
        output=output,
        members=workload.members or None,
        seed=0,
    )
    net.fit(X, y, epochs=1, progress=False)
    folder.mkdir()
    net.to_c(folder / "model.c")
    (folder / "caller.c").write_text(CALLER)
    times, seconds = zip(*(in_c(folder, flags, X, net.predict(X)) for flags in FLAGS), strict=True)
    rows = list(X[:, None])
    theirs = in_onnx_runtime(net, folder / "model.onnx", rows) if is_installed("ONNX Runtime") else None
    ours = microseconds_a_row(lambda: [net.predict(row) for row in rows])
    shape = "-".join(map(str, workload.sizes)) + f", {workload.activation}"
    return [
        shape + f", {workload.members} members" * bool(workload.members),
        *times,
        theirs,
        ours,
        seconds[0],
    ]


def main() -> None:
    print(hardware(), subprocess.check_output(["cc", "--version"], text=True).splitlines()[0], sep="; ")
    header = ["Network", *(f"cc {flags}" for flags in FLAGS), "ONNX Runtime", "predict", "Seconds to compile"]
    with tempfile.TemporaryDirectory() as folder:
        folders = (Path(folder, str(number)) for number in itertools.count())
        print_table("Microseconds a row", header, map(measure, sys.argv[1:] or WORKLOADS, folders))


if __name__ == "__main__":
    main()
