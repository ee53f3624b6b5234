"""The networks that are timed, with their data and their common starting weights."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Layers = list[tuple[NDArray[np.float32], NDArray[np.float32]]]


class Workload(NamedTuple):
    sizes: tuple[int, ...]
    activation: str
    batch_size: int
    steps: int  # in an epoch
    epochs: int  # in one timed run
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

    @functools.cache  # noqa: B019 (a process measures a few workloads and ends)
    def data(self) -> tuple[NDArray[np.float32], NDArray[Any]]:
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


def parse(text: str) -> Workload:
    """A name, or a shape of your own such as 30-200-50-4:tanh:64. A suffix such as *16 adds members."""
    if "*" in text:
        single, members = text.split("*")
        return parse(single)._replace(members=int(members))
    if text in GPU_WORKLOADS:
        return GPU_WORKLOADS[text]
    sizes, activation, batch_size = text.split(":")
    if activation not in ("relu", "tanh"):
        raise ValueError(f"the activation must be relu or tanh, not {activation!r}")
    workload = Workload(tuple(map(int, sizes.split("-"))), activation, int(batch_size), 1, 2)
    return workload._replace(steps=min(500, max(4, 2 * 10**10 // workload.step_operations)))
