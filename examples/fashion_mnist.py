"""Trains 784-256-128-100-10 on Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017).

The data comes from Debian's package dataset-fashion-mnist, or from a folder with the four .gz files.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import anymlp

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")


def read(folder: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The pixels and the labels of "train" or "t10k"."""
    images, labels = (
        np.frombuffer(gzip.decompress((folder / f"{part}-{name}-ubyte.gz").read_bytes()), np.uint8)[header:]
        for name, header in [("images-idx3", 16), ("labels-idx1", 8)]
    )
    return images.reshape(-1, 784), labels


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--backend", default="numpy")
    parser.add_argument("--bf16", action="store_true", help="let the matmuls round their operands")
    parser.add_argument("--rows", type=int, help="use only so many images of each set")
    parser.add_argument("--epochs", type=int, default=30)
    arguments = parser.parse_args()
    try:
        (X, y), (X_test, y_test) = read(arguments.folder, "train"), read(arguments.folder, "t10k")
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing: install dataset-fashion-mnist, or name the data's folder")
    X, y, X_test, y_test = (array[: arguments.rows] for array in (X, y, X_test, y_test))

    sizes = [784, 256, 128, 100, 10]
    net = anymlp.MLP(sizes, output="softmax", backend=arguments.backend, bf16=arguments.bf16, seed=0)
    solver = anymlp.Adam(anymlp.CosineDecay(2e-3, warmup=0.05), weight_decay=0.05)
    history = net.fit(X, y, solver=solver, epochs=arguments.epochs, dropout=0.15)
    accuracy = (net.predict(X_test).argmax(axis=1) == y_test).mean()
    print(f"test accuracy {accuracy:.4f} in {history.seconds:.1f} s on the {history.engine} engine")
    print(f"training loss {history.loss[-1]:.5f}")


if __name__ == "__main__":
    main()
