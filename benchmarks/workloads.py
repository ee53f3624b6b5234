"""The networks that are timed, with their data and their common starting weights."""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from report import SMALL

Layers = list[tuple[NDArray[np.float32], NDArray[np.float32]]]
Data = tuple[NDArray[Any], NDArray[Any]]
_DATA_FOLDER = "ANYMLP_BENCHMARK_DATA"  # the environment variable


class Workload(NamedTuple):
    sizes: tuple[int, ...]
    activation: str
    batch_size: int
    steps: int  # in an epoch
    epochs: int  # before the loss is read
    members: int = 0  # networks trained at once, on the same batches
    regresses: bool = False  # though it has several outputs

    @property
    def step_operations(self) -> int:
        """Floating-point operations of the products. The first layer passes no error back."""
        weights = [inputs * outputs for inputs, outputs in itertools.pairwise(self.sizes)]
        return 2 * (self.members or 1) * self.batch_size * (3 * sum(weights) - weights[0])

    @property
    def classifies(self) -> bool:
        return self.sizes[-1] > 1 and not self.regresses

    def sized(self) -> "Workload":
        """Itself, or in a small run a few steps of one narrow hidden layer."""
        if not SMALL:
            return self
        sizes = (min(self.sizes[0], 16), 16, min(self.sizes[-1], 3))  # fewer than 16 inputs are never rounded
        return self._replace(sizes=sizes, batch_size=32, steps=4, epochs=2)

    @functools.cache  # noqa: B019 (a process measures a few workloads and ends)
    def data(self) -> Data:
        """Inputs and targets. Within `shared_data`, only the first process to ask makes them."""
        if _DATA_FOLDER not in os.environ:
            return self._made_data()
        form = self.steps * self.batch_size, self.sizes[0], self.sizes[-1], self.classifies
        path = Path(os.environ[_DATA_FOLDER], "-".join(map(str, form)))
        if not path.exists():
            with path.with_suffix(".part").open("wb") as file:
                for array in self._made_data():
                    np.save(file, array)
            path.with_suffix(".part").rename(path)
        with path.open("rb") as file:
            return np.load(file), np.load(file)

    def _made_data(self) -> Data:
        """Normal inputs, with noisy labels from a random linear rule or, for a regression, waves."""
        random = np.random.default_rng(0)
        rows, inputs, outputs = self.steps * self.batch_size, self.sizes[0], self.sizes[-1]
        X = random.standard_normal((rows, inputs), dtype=np.float32)
        scores = X @ random.standard_normal((inputs, outputs), dtype=np.float32) * 4 / inputs**0.5
        if not self.classifies:
            return X, np.sin(scores)
        return X, np.argmax(scores + random.gumbel(size=scores.shape), axis=1).astype(np.int32)

    def start(self) -> Layers:
        """Each layer's (outputs, inputs) weights and its biases, with a first axis for any members."""
        lead = (self.members,) if self.members else ()
        random = np.random.default_rng(1)
        layers = []
        for inputs, outputs in itertools.pairwise(self.sizes):
            weights = random.uniform(-1, 1, (*lead, outputs, inputs)) * (6 / (inputs + outputs)) ** 0.5
            layers.append((weights.astype(np.float32), np.zeros((*lead, outputs), np.float32)))
        return layers

    def loss(self, layers: Layers) -> float:
        """The loss of trained layers on the first rows, by code that no contender shares."""
        X, y = (array[:4096] for array in self.data())
        for weights, biases in ((w[0], c[0]) for w, c in layers) if self.members else layers:
            z = X @ weights.T + biases
            X = np.tanh(z) if self.activation == "tanh" else np.maximum(z, 0)
        if not self.classifies:
            return float(np.mean((z - y) ** 2) / 2)
        return float(np.mean(np.logaddexp.reduce(z, axis=1) - z[np.arange(len(y)), y]))


@contextlib.contextmanager
def shared_data() -> Iterator[None]:
    """While it lasts, this process and its children keep the workloads' data in temporary files."""
    with tempfile.TemporaryDirectory() as os.environ[_DATA_FOLDER]:
        try:
            yield
        finally:
            del os.environ[_DATA_FOLDER]


def fashion_mnist(part: str) -> Data:
    """The pixels and labels of "train" or "t10k", from Debian's package. A small run makes some up."""
    if SMALL:
        X, y = Workload((16, 10), "relu", 1024, 1, 1).data()
        return np.clip(128 + 32 * X, 0, 255).astype(np.uint8), y.astype(np.uint8)
    sys.path.append(str(Path(__file__).parent.parent))
    from examples.fashion_mnist import DEBIAN_FOLDER, read

    return read(DEBIAN_FOLDER, part)


WORKLOADS = {
    "tiny": Workload((8, 32, 32, 3), "tanh", 32, 1000, 4),
    "default": Workload((20, 100, 3), "relu", 200, 250, 8),
    "table": Workload((50, 256, 256, 5), "relu", 256, 200, 2),
    "image": Workload((784, 256, 128, 10), "relu", 128, 400, 1),
    "wide": Workload((512, 1024, 1024, 10), "relu", 1024, 24, 1),
}
GPU_WORKLOADS = WORKLOADS | {
    "narrow": Workload((2, 64, 64, 64, 1), "tanh", 65536, 16, 10),
    "tiny-cuda-nn": Workload((64,) * 13, "relu", 131072, 4, 5, regresses=True),  # arXiv 2403.17607, Table I
    "large": Workload((1024, 4096, 4096, 1024), "relu", 8192, 6, 4),
}
PUBLISHED_US = {"tiny-cuda-nn": 790.0}  # in that table: an H100, fp16, and no biases, loss or optimizer


def parse(text: str) -> Workload:
    """A name, or a shape of your own such as 30-200-50-4:tanh:64. A suffix such as *16 adds members."""
    if "*" in text:
        single, members = text.split("*")
        return parse(single)._replace(members=int(members))
    if text in GPU_WORKLOADS:
        return GPU_WORKLOADS[text].sized()
    sizes, activation, batch_size = text.split(":")
    if activation not in ("relu", "tanh"):
        raise ValueError(f"the activation must be relu or tanh, not {activation!r}")
    workload = Workload(tuple(map(int, sizes.split("-"))), activation, int(batch_size), 1, 2)
    return workload._replace(steps=min(500, max(4, 2 * 10**10 // workload.step_operations))).sized()
