"""A 4 GB file under a 1 GB cap on private memory, against the same rows in memory. Linux only."""

import resource
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from report import child, hardware, print_table, sized

ROWS, INPUTS, EPOCHS = sized(4_000_000, 2000), 256, 2
NETWORKS = sized(["256-256-128-10", "256-32-10"], ["256-32-10"])


def write(folder: Path) -> None:
    """Sorted by class, which is the hard case for shuffling."""
    random = np.random.default_rng(0)
    labels, centres = np.arange(ROWS) * 10 // ROWS, 0.15 * random.normal(size=(10, INPUTS)) + 5
    X = np.lib.format.open_memmap(folder / "X.npy", "w+", np.float32, (ROWS, INPUTS))
    for start in range(0, ROWS, 100_000):
        rows = slice(start, start + 100_000)
        X[rows] = random.standard_normal(X[rows].shape, np.float32) + centres[labels[rows]]
    X.flush()
    np.save(folder / "y.npy", labels.astype(np.uint8))


def fit(folder: str, sizes: str, place: str) -> None:
    """Prints the seconds of a whole fit, with checking and scaling, and the accuracy."""
    import anymlp
    from anymlp.data import checks

    if place == "file":
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
    else:
        checks._SHARE_OF_MEMORY = 1  # or else a small machine would stream this one too
    X, y = (np.load(f"{folder}/{name}.npy", mmap_mode="r" if place == "file" else None) for name in "Xy")
    net = anymlp.MLP(map(int, sizes.split("-")), output="softmax", seed=0)
    seconds = net.fit(X, y, epochs=EPOCHS, batch_size=256, progress=False).seconds
    print(seconds, np.mean(net.predict(X[::100]).argmax(axis=1) == y[::100]))


def row(folder: str, sizes: str) -> list[object]:
    runs = [
        [
            *child("streaming.py", folder, sizes, "memory").split(),
            *child("streaming.py", folder, sizes, "file").split(),
        ]
        for _ in range(sized(2, 1))
    ]
    memory, accuracy, file, file_accuracy = (
        statistics.median(map(float, each)) for each in zip(*runs, strict=True)
    )
    return [sizes, memory, file, 100 * memory / file, accuracy, file_accuracy]


def main() -> None:
    print(hardware())
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        header = [
            "Network",
            "Seconds in memory",
            "From the file",
            "% of the speed",
            "Accuracy",
            "From the file",
        ]
        print_table(f"{EPOCHS} epochs over {ROWS:,} rows", header, (row(folder, sizes) for sizes in NETWORKS))


if __name__ == "__main__":
    fit(*sys.argv[1:]) if sys.argv[1:] else main()
