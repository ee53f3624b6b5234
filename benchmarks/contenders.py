"""Each library's fastest plain way to train: float32, Adam at 1e-3, shuffled batches, data on the device.

A contender imports its library only when it is made, so that each can have a process to itself.
"""

import functools
import itertools
import os
import time
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from workloads import Layers, Workload


class Setting(NamedTuple):
    gpu: bool = False
    tf32: bool = False


class Contender(ABC):
    @abstractmethod
    def train(self, epochs: int) -> None:
        """Return only when the work is done."""

    def run_ends(self, runs: int, epochs: int) -> list[float]:
        """The clock at the end of each run. Only the first run may set anything up."""
        ends = []
        for _ in range(runs):
            self.train(epochs)
            ends.append(time.perf_counter())
        return ends

    def layers(self) -> Layers | None:
        return None

    def peak_gpu_bytes(self) -> int:
        raise NotImplementedError


class AnyMLP(Contender):
    def __init__(self, engine: str, workload: Workload, setting: Setting) -> None:
        import anymlp

        data = workload.data()
        if setting.gpu:
            import cupy

            self.pool = cupy.get_default_memory_pool()
            self.pool.free_all_blocks()
            data = [*map(cupy.asarray, data)]
        weights, biases = zip(*workload.start(), strict=True)
        output = "softmax" if workload.classifies else "identity"
        # Like standardize=False, from_weights does no scaling.
        net = anymlp.MLP.from_weights(weights, biases, activation=workload.activation, output=output, seed=0)
        self.net = net.to("cupy" if setting.gpu else "numpy")
        self.net.tf32 = setting.tf32
        self.fit = functools.partial(
            self.net.fit, *data, batch_size=workload.batch_size, engine=engine, progress=False
        )

    def train(self, epochs: int) -> None:
        self.fit(epochs=epochs)

    def run_ends(self, runs: int, epochs: int) -> list[float]:
        """One fit, since each would check the data again. An epoch ends by reading its loss."""
        ends = []
        self.fit(epochs=runs * epochs, callback=lambda _: ends.append(time.perf_counter()))
        return ends[epochs - 1 :: epochs]

    def layers(self) -> Layers:
        net = self.net.to("numpy")
        return list(zip(net.weights, net.biases, strict=True))

    def peak_gpu_bytes(self) -> int:
        return self.pool.total_bytes()


class ScikitLearn(Contender):
    def __init__(self, workload: Workload, setting: Setting) -> None:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPClassifier

        warnings.simplefilter("ignore", ConvergenceWarning)
        if not workload.classifies:
            raise ValueError("scikit-learn is timed on classes only")
        self.X, self.y = X, y = workload.data()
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


class OnTorch(Contender):
    def __init__(self, setting: Setting) -> None:
        import torch

        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # as JAX and anymlp do
        torch.set_float32_matmul_precision("high" if setting.tf32 else "highest")
        self.torch, self.device = torch, "cuda" if setting.gpu else "cpu"
        if setting.gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def captured(self, step: Callable[[], None]) -> Callable[[], None]:
        """`step` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
        cuda = self.torch.cuda
        cuda.synchronize()
        with cuda.stream(cuda.Stream()):
            for _ in range(3):
                step()
        cuda.synchronize()
        graph = cuda.CUDAGraph()
        with cuda.graph(graph):
            step()
        return graph.replay

    def finish(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def peak_gpu_bytes(self) -> int:
        return self.torch.cuda.max_memory_reserved()


class PyTorch(OnTorch):
    def __init__(self, graphed: bool, workload: Workload, setting: Setting) -> None:
        super().__init__(setting)
        torch, self.workload, self.replay = self.torch, workload, None
        self.X, self.y = (torch.from_numpy(array).to(self.device) for array in workload.data())
        self.y = self.y.long() if workload.classifies else self.y
        modules = []
        for weights, biases in workload.start():
            linear = torch.nn.Linear(*weights.shape[::-1])
            linear.load_state_dict({"weight": torch.from_numpy(weights), "bias": torch.from_numpy(biases)})
            modules += [linear, torch.nn.Tanh() if workload.activation == "tanh" else torch.nn.ReLU(True)]
        self.model = torch.nn.Sequential(*modules[:-1]).to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, fused=True, capturable=graphed)
        if graphed:
            self.rows = torch.arange(workload.batch_size, device=self.device)
            start = [parameter.detach().clone() for parameter in self.model.parameters()]
            self.replay = self.captured(lambda: self.step(self.rows))
            for parameter, value in zip(self.model.parameters(), start, strict=True):  # undo the warm-up
                parameter.data.copy_(value)
                for moment in self.optimizer.state[parameter].values():
                    moment.zero_()

    def step(self, rows: Any) -> None:
        functional = self.torch.nn.functional
        loss = functional.cross_entropy if self.workload.classifies else functional.mse_loss
        self.optimizer.zero_grad()
        loss(self.model(self.X.index_select(0, rows)), self.y.index_select(0, rows)).backward()
        self.optimizer.step()

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            for rows in self.torch.randperm(len(self.X), device=self.device).split(self.workload.batch_size):
                if self.replay:
                    self.rows.copy_(rows)
                    self.replay()
                else:
                    self.step(rows)
        self.finish()

    def layers(self) -> Layers:
        return [(layer.weight.numpy(force=True), layer.bias.numpy(force=True)) for layer in self.model[::2]]


class BareProducts(OnTorch):
    """The floor: a step's matrix products and nothing else. On a GPU they are a graph of cuBLAS calls."""

    def __init__(self, workload: Workload, setting: Setting) -> None:
        super().__init__(setting)
        self.steps, products = workload.steps, []
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(workload.sizes)):
            shapes = [(workload.batch_size, inputs), (inputs, outputs), (workload.batch_size, outputs)]
            x, weights, error = (self.torch.randn(shape, device=self.device) for shape in shapes)
            products += [(x, weights), (x.T, error), (error, weights.T)][: 3 if layer else 2]
        results = [left @ right for left, right in products]

        def step() -> None:
            for (left, right), result in zip(products, results, strict=True):
                self.torch.mm(left, right, out=result)

        self.arrays = products, results  # a graph keeps none alive
        self.step = self.captured(step) if setting.gpu else step

    def train(self, epochs: int) -> None:
        for _ in range(epochs * self.steps):
            self.step()
        self.finish()


class Jax(Contender):
    def __init__(self, workload: Workload, setting: Setting) -> None:
        os.environ["JAX_PLATFORMS"] = "cuda" if setting.gpu else "cpu"
        import jax
        import optax

        jax.config.update("jax_default_matmul_precision", "tensorfloat32" if setting.tf32 else "highest")
        activation = jax.numpy.tanh if workload.activation == "tanh" else jax.nn.relu
        criterion = optax.softmax_cross_entropy_with_integer_labels if workload.classifies else optax.l2_loss
        optimizer = optax.adam(1e-3)

        def loss(parameters: Any, x: Any, y: Any) -> Any:
            for weights, biases in parameters:
                z = x @ weights + biases
                x = activation(z)
            return criterion(z, y).mean()

        gradient_of = jax.value_and_grad(loss)
        if workload.members:
            gradient_of = jax.vmap(gradient_of, in_axes=(0, None, None))

        @functools.partial(jax.jit, donate_argnums=0)
        def epoch(state: Any, X: Any, y: Any, order: Any) -> Any:
            def step(state: Any, rows: Any) -> Any:
                parameters, moments = state
                value, gradient = gradient_of(parameters, X[rows], y[rows])
                updates, moments = optimizer.update(gradient, moments)
                return (optax.apply_updates(parameters, updates), moments), value

            return jax.lax.scan(step, state, order.reshape(-1, workload.batch_size))

        parameters = [(jax.numpy.array(w.mT), jax.numpy.array(c)) for w, c in workload.start()]
        self.jax, self.epoch, self.state = jax, epoch, (parameters, optimizer.init(parameters))
        self.X, self.y = map(jax.numpy.asarray, workload.data())
        rows, random = len(self.X), np.random.default_rng(0)
        if setting.gpu:
            shuffled = jax.jit(lambda seed: jax.random.permutation(jax.random.key(seed), rows))
            self.order = lambda: shuffled(int(random.integers(2**31)))
        else:  # JAX's own permutation is a sort, and far slower on a CPU
            self.order = lambda: random.permutation(rows).astype(np.int32)

    def train(self, epochs: int) -> None:
        for _ in range(epochs):
            self.state, _ = self.epoch(self.state, self.X, self.y, self.order())
        self.jax.block_until_ready(self.state)

    def layers(self) -> Layers:
        return [(np.asarray(weights).mT, np.asarray(biases)) for weights, biases in self.state[0]]

    def peak_gpu_bytes(self) -> int:
        """It cannot be reset, so it covers the earlier workloads too."""
        return self.jax.devices()[0].memory_stats()["peak_bytes_in_use"]


CONTENDERS: dict[str, Callable[[Workload, Setting], Contender]] = {
    "anymlp": functools.partial(AnyMLP, "compiled"),
    "anymlp, array engine": functools.partial(AnyMLP, "array"),
    "scikit-learn": ScikitLearn,
    "PyTorch": functools.partial(PyTorch, False),
    "PyTorch, CUDA graph": functools.partial(PyTorch, True),
    "JAX": Jax,
    "bare products": BareProducts,
}
PEERS = ("scikit-learn", "PyTorch", "PyTorch, CUDA graph", "JAX")
