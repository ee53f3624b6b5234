"""TabularRegressor on the UCI regression sets, with the 20 splits of Hernández-Lobato and Adams (2015)."""

import argparse
from pathlib import Path

import numpy as np
from report import print_table
from table_models import with_anymlp


def measure(path: Path, splits: int) -> list[object]:
    data, found = np.load(path), []
    for test in data["test_indices"][:splits]:
        X, y = data["X"][test], data["y"][test]
        model, rows = with_anymlp(np.delete(data["X"], test, 0), classifies=False)
        model.fit(rows, np.delete(data["y"], test))
        low, high = model.predict_interval(X)
        found.append([np.sqrt(np.mean((model.predict(X) - y) ** 2)), 100 * np.mean((low <= y) & (y <= high))])
    return [path.stem, *np.mean(found, axis=0)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "files", nargs="+", type=Path, help="each an .npz of X, y and test_indices (splits, rows)"
    )
    parser.add_argument("--splits", type=int, default=20)
    arguments = parser.parse_args()
    rows = (measure(path, arguments.splits) for path in arguments.files)
    print_table("UCI", ["Set", "RMSE", "% in the 90% interval"], rows)
