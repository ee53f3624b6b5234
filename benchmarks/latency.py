"""What is not a warm training step: compiling, a whole process, one row, many rows, checkpoints."""

import cProfile
import sys
import tempfile
import time
import timeit
import tracemalloc
import warnings

import numpy as np
from contenders import CONTENDERS, Setting
from report import child, hardware, is_installed, print_table, sized
from workloads import WORKLOADS, Workload, parse

NAMES = sized(list(WORKLOADS), ["tiny"])
CHECKPOINT_SECONDS = sized(20, 0.1)


class Digits(Workload):
    """scikit-learn's digits, cut to whole batches for JAX's scan."""

    def data(self) -> tuple[np.ndarray, np.ndarray]:
        from sklearn.datasets import load_digits

        X, y = (array[: self.steps * self.batch_size] for array in load_digits(return_X_y=True))
        return X.astype(np.float32) / 16, y.astype(np.int32)


def fit_digits(name: str) -> None:
    workload = Digits((64, 100, 10), "relu", 128, 14, sized(100, 1))
    CONTENDERS[name](workload, Setting()).train(workload.epochs)


def first_fit(name: str) -> None:
    """Prints the seconds of a first fit of one step: loading LLVM and compiling."""
    contender = CONTENDERS["anymlp"](parse(name)._replace(steps=1), Setting())
    print(timeit.timeit(lambda: contender.train(1), number=1))


def whole_process(name: str) -> float:
    return timeit.timeit(lambda: child("latency.py", "fit_digits", name), number=1)


def one_row(workload: Workload) -> list[float]:
    ours, theirs = (
        CONTENDERS[name](workload._replace(steps=2), Setting()) for name in ("anymlp", "scikit-learn")
    )
    row, number = workload.data()[0][:1], sized(1000, 1)
    functions = [ours.net.predict, theirs.model.predict, theirs.model.predict_proba]
    times = [
        min(timeit.repeat(lambda f=f: f(row), number=number, repeat=7)) / number * 1e6 for f in functions
    ]
    return [*times, times[1] / times[0]]


def many_rows(rows: int) -> list[object]:
    import anymlp

    X = np.random.default_rng(0).standard_normal((rows, 20), np.float32)
    net = anymlp.MLP([20, 100, 1], seed=0)
    calls = [lambda: net.fit(X, X[:, 0], epochs=3), lambda: net.predict(X)]
    times = [min(timeit.repeat(call, number=1, repeat=3, timer=time.perf_counter)) for call in calls]
    tracemalloc.start()
    result = net.predict(X)
    beside = (tracemalloc.get_traced_memory()[1] - result.nbytes) / 1e6
    tracemalloc.stop()
    return [f"{rows:,}", *times, beside]


def with_checkpoint(name: str) -> list[object]:
    """The time in the same fit that goes to hashing the data and to saving."""
    from anymlp.training.checkpoints import Checkpoints

    contender = CONTENDERS["anymlp"](parse(name), Setting())
    profile = cProfile.Profile()
    with tempfile.TemporaryDirectory() as folder:
        history = profile.runcall(
            contender.fit, epochs=10**6, time_limit=CHECKPOINT_SECONDS, checkpoint=f"{folder}/run"
        )
    parts = [method.__code__ for method in (Checkpoints.__init__, Checkpoints.flush)]
    seconds = sum(entry.totaltime for entry in profile.getstats() if entry.code in parts)
    return [name, 100 * seconds / history.seconds]


def main() -> None:
    print(hardware())
    rows = [[name, float(child("latency.py", "first_fit", name))] for name in NAMES]
    print_table("A first fit of one step", ["Workload", "Seconds"], rows)
    names = [*filter(is_installed, ["anymlp", "scikit-learn", "PyTorch", "JAX"])]
    rounds = [[*map(whole_process, names)] for _ in range(sized(7, 1))]
    print_table("Seconds for a process that fits the digits", names, [np.median(rounds, axis=0).tolist()])
    header = ["Workload", "anymlp", "scikit-learn predict", "predict_proba", "Ratio to predict"]
    print_table("Microseconds to predict one row", header, [[name, *one_row(parse(name))] for name in NAMES])
    header = ["Rows", "Seconds for 3 epochs", "Seconds to predict", "MB beside the result"]
    print_table("20-100-1 on more rows", header, map(many_rows, sized([10**5, 10**6, 10**7], [1000])))
    title = f"A {CHECKPOINT_SECONDS} s fit with a checkpoint"
    print_table(title, ["Workload", "% for it"], map(with_checkpoint, NAMES))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    {"fit_digits": fit_digits, "first_fit": first_fit}[sys.argv[1]](sys.argv[2]) if sys.argv[1:] else main()
