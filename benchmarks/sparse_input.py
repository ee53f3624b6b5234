"""Sparse input beside scikit-learn's MLPClassifier: the times of fit and predict_proba, and peak memory.

Give the names of some cases to run only those. Each contender runs in a process of its own.
"""

import json
import resource
import sys
import timeit
import warnings
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
from report import child, hardware, print_table, sized


class Case(NamedTuple):
    rows: int
    columns: int
    density: float
    hidden: tuple[int, ...] = (100,)
    dtype: str = "float64"
    kind: str = "uniform"


CASES = {
    "wide": Case(10_000, 30_000, 0.001),
    "float32": Case(10_000, 30_000, 0.001, dtype="float32"),
    "words": Case(8_000, 50_000, 0.002, (64,), kind="words"),
    "hashed": Case(6_000, 2**18, 0.0001, (16,), "float32"),
    "table": Case(50_000, 2_000, 0.005, (128, 64), kind="table"),
    "denser": Case(20_000, 1_000, 0.08, (256,), "float32"),
}
CASES = sized(CASES, {kind: Case(200, 100, 0.05, (8,), kind=kind) for kind in ("words", "table")})
CONTENDERS = ("scikit-learn", "MLPClassifier", "MLP")
EPOCHS, BATCH_SIZE, CLASSES = 3, 200, 10


def make_data(case: Case) -> tuple[Any, Any]:
    """Words follow Zipf's law, in unsorted rows of very uneven length. A table has five dense columns."""
    random, mean_length = np.random.default_rng(0), case.columns * case.density
    if case.kind == "words":
        shares = 1 / np.arange(10, case.columns + 10)
        lengths = np.ceil(mean_length * random.lognormal(-0.5, 1, case.rows)).astype(int)
        picked = random.choice(case.columns, lengths.sum(), p=shares / shares.sum())
        places = (np.repeat(np.arange(case.rows), lengths), picked)
        X = scipy.sparse.csr_array((np.ones(len(picked)), places), case[:2])
        X = X[:, random.permutation(case.columns)]
    else:
        X = scipy.sparse.random_array(case[:2], density=case.density, format="csr", rng=random)
    y = (X @ random.standard_normal((case.columns, CLASSES))).argmax(axis=1)
    if case.kind == "table":
        X = scipy.sparse.hstack([X[:, 5:], random.normal(3, 1, (case.rows, 5))], "csr")
    return scipy.sparse.csr_array((X.data.astype(case.dtype), X.indices, X.indptr), X.shape), y


def measure(contender: str, case: Case) -> list[float]:
    """Return the seconds of the process's first fit, and of predictions for all rows and for one, and MB."""
    from sklearn import neural_network

    import anymlp.sklearn

    X, y = make_data(case)
    options = {"max_iter": EPOCHS, "batch_size": BATCH_SIZE, "random_state": 0}
    start = timeit.default_timer()
    if contender == "MLP":
        sizes = [case.columns, *case.hidden, CLASSES]
        net = anymlp.MLP(sizes, output="softmax", dtype=case.dtype, seed=0)
        net.fit(X, y, epochs=EPOCHS, batch_size=BATCH_SIZE, l2=1e-4 / BATCH_SIZE, progress=False)
        predict = net.predict
    else:
        module = neural_network if contender == "scikit-learn" else anymlp.sklearn
        predict = module.MLPClassifier(case.hidden, **options).fit(X, y).predict_proba
    fit, row, number = timeit.default_timer() - start, X[:1], sized(50, 1)
    all_rows = min(timeit.repeat(lambda: predict(X), number=1, repeat=7))
    one_row = min(timeit.repeat(lambda: predict(row), number=number, repeat=7)) / number
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return [fit, all_rows, one_row, peak]


def table_rows(name: str) -> list[list[object]]:
    case, found = (
        CASES[name],
        [json.loads(child("sparse_input.py", "--child", each, name)) for each in CONTENDERS],
    )
    label = (
        f"{name}: {case.rows:,} x {case.columns:,} at {100 * case.density:g}%, {case.hidden}, {case.dtype}"
    )
    rows = []
    for contender, (*times, peak) in zip(CONTENDERS, found, strict=True):
        speeds = [theirs / ours for theirs, ours in zip(found[0], times, strict=False)]
        shown = [seconds * unit for seconds, unit in zip(times, (1, 1e3, 1e6), strict=True)]
        rows.append([None if rows else label, contender, *np.transpose([shown, speeds]).flat, peak])
    return rows


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        warnings.simplefilter("ignore")  # so few epochs do not converge
        print(json.dumps(measure(sys.argv[2], CASES[sys.argv[3]])))
    else:
        header = ["Case", "", "Fit, s", "Speed", "Predict, ms", "Speed", "One row, µs", "Speed", "Peak, MB"]
        title = f"{EPOCHS} epochs, compiling included, on {hardware()}. Speeds are over scikit-learn's."
        print_table(title, header, (row for name in sys.argv[1:] or CASES for row in table_rows(name)))
