"""The same calls on NumPy and on CuPy, to show from which size a GPU pays. The data is on each backend."""

import warnings
from collections.abc import Callable

import cupy
from calls import seconds, show
from report import hardware, print_table, sized
from threadpoolctl import threadpool_limits
from workloads import Workload, parse

import anymlp

SHAPES = ["8-32-32-3:tanh:32", "20-128-64-5:tanh:128", "100-384-192-8:tanh:256"]
CORES, STEPS = 2, 128  # as in the CPU's tables; in an epoch


def calls(workload: Workload, backend: str) -> dict[str, Callable[[], object]]:
    X, y = workload.data() if backend == "numpy" else map(cupy.asarray, workload.data())
    net = anymlp.MLP(workload.sizes, activation="tanh", output="softmax", backend=backend, seed=0)
    rows = workload.batch_size
    row, batch = X[:1], (X[:rows], y[:rows])
    return {
        "`fit`, 20 epochs": lambda: net.fit(X, y, epochs=sized(20, 2), batch_size=rows),
        "With validation": lambda: net.fit(X, y, epochs=sized(20, 2), batch_size=rows, validation=batch),
        "20 iterations of `LBFGS`": lambda: net.to().fit(X, y, solver=anymlp.LBFGS(), epochs=sized(20, 2)),
        "`fit` on one batch": lambda: net.fit(*batch, epochs=1, batch_size=rows),
        "`predict`, all rows": lambda: net.predict(X),
        "`predict`, one row": lambda: net.predict(row),
        "With `check_finite=False`": lambda: net.predict(row, check_finite=False),
    }


def column(shape: str) -> dict[str, str]:
    workload = parse(shape)._replace(steps=sized(STEPS, 2))
    on_cpu, on_gpu = (calls(workload, backend) for backend in ("numpy", "cupy"))
    return {name: f"{show(seconds(on_cpu[name]))}; {show(seconds(on_gpu[name]))}" for name in on_cpu}


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    shapes = sized(SHAPES, SHAPES[:1])
    with threadpool_limits(CORES):
        columns = [*map(column, shapes)]
    title = f"{CORES} of {hardware()}; {hardware(gpu=True)}"
    print_table(title, ["Call", *shapes], ([name, *(each[name] for each in columns)] for name in columns[0]))
