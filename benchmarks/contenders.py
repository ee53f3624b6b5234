"""Each library's fastest plain way to train: float32, Adam at 1e-3, cross-entropy, shuffled batches.

A contender imports its library only when it is made, so that each can have a process to itself.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from workloads import Layers, Workload


class Contender(Protocol):
    def train(self, epochs: int) -> None:
        """Return only when the work is done."""

    def layers(self) -> Layers: ...


class AnyMLP:
    def __init__(self, engine: str, workload: Workload, X: Any, y: Any) -> None:
        import anymlp

        weights, biases = zip(*workload.start(), strict=True)
        # Like standardize=False, from_weights does no scaling.
        self.net = anymlp.MLP.from_weights(
            weights, biases, activation=workload.activation, output="softmax", seed=0
        )
        self.fit = functools.partial(
            self.net.fit, X, y, batch_size=workload.batch_size, engine=engine, progress=False
        )

    def train(self, epochs: int) -> None:
        self.fit(epochs=epochs)

    def layers(self) -> Layers:
        return list(zip(self.net.weights, self.net.biases, strict=True))


class ScikitLearn:
    def __init__(self, workload: Workload, X: Any, y: Any) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPClassifier

        warnings.simplefilter("ignore", ConvergenceWarning)
        self.X, self.y = X, y
        self.model = MLPClassifier(
            workload.sizes[1:-1], workload.activation, alpha=0, batch_size=workload.batch_size, random_state=0
        )
        rows = workload.batch_size
        self.model.partial_fit(X[:rows], y[:rows], classes=np.arange(workload.sizes[-1]))
        self.model.set_params(warm_start=True, n_iter_no_change=np.inf)
        layers = workload.start()
        if workload.sizes[-1] == 2:  # it gives two classes one logistic unit
            layers[-1] = (np.diff(layers[-1][0], axis=0), np.diff(layers[-1][1]))
        self.model.coefs_ = [weights.T.copy() for weights, _ in layers]
        self.model.intercepts_ = [biases for _, biases in layers]

    def train(self, epochs: int) -> None:
        self.model.set_params(max_iter=epochs).fit(self.X, self.y)

    def layers(self) -> Layers:
        layers = [(w.T, c) for w, c in zip(self.model.coefs_, self.model.intercepts_, strict=True)]
        if len(self.model.classes_) == 2:
            layers[-1] = (np.pad(layers[-1][0], ((1, 0), (0, 0))), np.pad(layers[-1][1], (1, 0)))
        return layers


class PyTorch:
    def __init__(self, workload: Workload, X: Any, y: Any) -> None:
        import torch

        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # as JAX and anymlp do
        self.torch, self.batch_size = torch, workload.batch_size
        self.X, self.y = torch.from_numpy(X), torch.from_numpy(y).long()
        modules = []
        for weights, biases in workload.start():
            linear = torch.nn.Linear(*weights.shape[::-1])
            linear.load_state_dict({"weight": torch.from_numpy(weights), "bias": torch.from_numpy(biases)})
            modules += [linear, torch.nn.Tanh() if workload.activation == "tanh" else torch.nn.ReLU(True)]
        self.model = torch.nn.Sequential(*modules[:-1])
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, fused=True)

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in self.torch.randperm(len(self.X)).split(self.batch_size):
                self.optimizer.zero_grad()
                scores = self.model(self.X.index_select(0, rows))
                self.torch.nn.functional.cross_entropy(scores, self.y.index_select(0, rows)).backward()
                self.optimizer.step()

    def layers(self) -> Layers:
        return [(layer.weight.numpy(force=True), layer.bias.numpy(force=True)) for layer in self.model[::2]]


class Jax:
    def __init__(self, workload: Workload, X: Any, y: Any) -> None:
        import jax
        import optax

        activation = jax.numpy.tanh if workload.activation == "tanh" else jax.nn.relu
        optimizer = optax.adam(1e-3)

        def loss(parameters: Any, x: Any, labels: Any) -> Any:
            for weights, biases in parameters:
                z = x @ weights + biases
                x = activation(z)
            return optax.softmax_cross_entropy_with_integer_labels(z, labels).mean()

        @functools.partial(jax.jit, donate_argnums=0)
        def epoch(state: Any, X: Any, y: Any, batches: Any) -> Any:
            def step(state: Any, rows: Any) -> Any:
                parameters, moments = state
                value, gradient = jax.value_and_grad(loss)(parameters, X[rows], y[rows])
                updates, moments = optimizer.update(gradient, moments)
                return (optax.apply_updates(parameters, updates), moments), value

            return jax.lax.scan(step, state, batches)

        parameters = [(jax.numpy.array(w.T), jax.numpy.array(c)) for w, c in workload.start()]
        self.jax, self.epoch, self.state = jax, epoch, (parameters, optimizer.init(parameters))
        self.X, self.y, self.batch_size = jax.numpy.asarray(X), jax.numpy.asarray(y), workload.batch_size
        self.random = np.random.default_rng(0)  # JAX's own permutation is a sort, and far slower on a CPU

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            order = self.random.permutation(len(self.X)).astype(np.int32)
            batches = order[: len(order) - len(order) % self.batch_size].reshape(-1, self.batch_size)
            self.state, _ = self.epoch(self.state, self.X, self.y, batches)
        self.jax.block_until_ready(self.state)

    def layers(self) -> Layers:
        return [(np.asarray(weights).T, np.asarray(biases)) for weights, biases in self.state[0]]


CONTENDERS: dict[str, Callable[[Workload, Any, Any], Contender]] = {
    "anymlp": functools.partial(AnyMLP, "compiled"),
    "anymlp, array engine": functools.partial(AnyMLP, "array"),
    "scikit-learn": ScikitLearn,
    "PyTorch": PyTorch,
    "JAX": Jax,
}
PEERS = ("scikit-learn", "PyTorch", "JAX")
