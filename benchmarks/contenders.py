"""Each library's fastest plain way to train: Adam at 1e-3, shuffled batches, float32 data on the device.

A contender imports its library only when it is made, so that each can have a process to itself.
"""

import argparse
import contextlib
import functools
import gc
import itertools
import os
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from workloads import Layers, Workload


class Setting(NamedTuple):
    gpu: bool = False
    precision: str = "float32"  # of the matmuls' operands: or "tf32" or "bf16". Parameters are float32

    @classmethod
    def parse(cls, parser: argparse.ArgumentParser, gpu: bool = False) -> tuple[Any, "Setting"]:
        """Read the command line, with a setting's flags. With `gpu`, the script runs on nothing else."""
        if not gpu:
            parser.add_argument("--gpu", action="store_true")
        group = parser.add_mutually_exclusive_group()
        for name in ("tf32", "bf16"):
            group.add_argument(
                f"--{name}",
                action="store_const",
                const=name,
                dest="precision",
                help="round matmuls' operands",
            )
        arguments = parser.parse_args()
        return arguments, cls(gpu or arguments.gpu, arguments.precision or "float32")

    def flags(self) -> list[str]:
        return ["--gpu"] * self.gpu + [f"--{self.precision}"] * (self.precision != "float32")


class Absent(Exception):
    """A peer cannot run on this machine."""


class Contender(ABC):
    @abstractmethod
    def train(self, epochs: int) -> None:
        """Train on, in one call if the library has one. Return only when the work is done."""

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
        self.net.tf32, self.net.bf16 = setting.precision == "tf32", setting.precision == "bf16"
        self.fit = functools.partial(
            self.net.fit, *data, batch_size=workload.batch_size, engine=engine, progress=False
        )

    def train(self, epochs: int) -> None:
        self.fit(epochs=epochs)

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

        if setting.gpu and not torch.cuda.is_available():
            raise Absent(f"PyTorch {torch.__version__} finds no GPU")
        torch.manual_seed(0)
        torch.set_flush_denormal(True)  # as JAX and anymlp do
        torch.set_float32_matmul_precision("high" if setting.precision == "tf32" else "highest")
        self.torch, self.device = torch, "cuda" if setting.gpu else "cpu"
        if setting.gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def captured(self, step: Callable[[], None]) -> Callable[[], None]:
        """`step` as a CUDA graph, after the warm-up on a side stream that PyTorch asks for."""
        cuda = self.torch.cuda
        stream = cuda.Stream()  # one for both: autograd remembers streams, and the capture must not compile
        cuda.synchronize()
        with cuda.stream(stream):
            for _ in range(3):
                step()
        cuda.synchronize()
        gc.collect()  # freeing an earlier workload's graph would spoil the capture
        graph = cuda.CUDAGraph()
        with cuda.graph(graph, stream=stream):
            step()
        return graph.replay

    def finish(self) -> None:
        if self.device == "cuda":
            self.torch.cuda.synchronize()

    def peak_gpu_bytes(self) -> int:
        return self.torch.cuda.max_memory_reserved()


class PyTorch(OnTorch):
    """With `compiled`, torch.compile takes the loss, its gradient and Adam. A GPU replays all as one graph.

    That leaves the host less to do than mode="reduce-overhead", which runs Python between three graphs.
    """

    def __init__(
        self, workload: Workload, setting: Setting, graphed: bool = False, compiled: bool = False
    ) -> None:
        super().__init__(setting)
        graphed = graphed or (compiled and setting.gpu)
        torch, self.workload, self.replay = self.torch, workload, None
        self.X, self.y = (torch.from_numpy(array).to(self.device) for array in workload.data())
        self.y = self.y.long() if workload.classifies else self.y
        modules = []
        for weights, biases in workload.start():
            linear = torch.nn.Linear(*weights.shape[::-1])
            linear.load_state_dict({"weight": torch.from_numpy(weights), "bias": torch.from_numpy(biases)})
            modules += [linear, torch.nn.Tanh() if workload.activation == "tanh" else torch.nn.ReLU(True)]
        self.model = torch.nn.Sequential(*modules[:-1]).to(self.device)
        form = (
            {"foreach": True} if compiled and setting.gpu else {"fused": True}
        )  # the compiler fuses foreach
        self.optimizer = torch.optim.Adam(self.model.parameters(), 1e-3, capturable=graphed, **form)
        self.update = self.optimizer.step
        # Each weight is used once, and a graph must not hold a cached cast.
        autocast = functools.partial(torch.autocast, self.device, torch.bfloat16, cache_enabled=False)
        self.rounding = autocast if setting.precision == "bf16" else contextlib.nullcontext
        if compiled:
            torch.compiler.reset()  # or it stops compiling after eight workloads
            self.loss = torch.compile(self.loss, fullgraph=True, dynamic=False)
            if setting.gpu:
                self.update = torch.compile(self.update, dynamic=False)
        if graphed:
            self.rows = torch.arange(workload.batch_size, device=self.device)
            start = [parameter.detach().clone() for parameter in self.model.parameters()]
            self.replay = self.captured(lambda: self.step(self.rows))
            for parameter, value in zip(self.model.parameters(), start, strict=True):  # undo the warm-up
                parameter.data.copy_(value)
                for moment in self.optimizer.state[parameter].values():
                    moment.zero_()

    def loss(self, rows: Any) -> Any:
        functional = self.torch.nn.functional
        loss = functional.cross_entropy if self.workload.classifies else functional.mse_loss
        with self.rounding():
            return loss(self.model(self.X.index_select(0, rows)), self.y.index_select(0, rows))

    def step(self, rows: Any) -> None:
        self.optimizer.zero_grad()
        self.loss(rows).backward()
        self.update()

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
        dtype = self.torch.bfloat16 if setting.precision == "bf16" else self.torch.float32
        for layer, (inputs, outputs) in enumerate(itertools.pairwise(workload.sizes)):
            shapes = [(workload.batch_size, inputs), (inputs, outputs), (workload.batch_size, outputs)]
            x, weights, error = (self.torch.randn(shape, dtype=dtype, device=self.device) for shape in shapes)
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


def product_of_rounded(jax: Any) -> Callable[[Any, Any], Any]:
    """A matmul of float32 arrays whose operands are bf16, on the way back too."""

    def rounded(array: Any) -> Any:  # laid out anew, since XLA multiplies a transposed operand in float32
        return jax.lax.optimization_barrier(array.astype("bfloat16").ravel()).reshape(array.shape)

    def product(left: Any, right: Any) -> Any:
        return jax.numpy.matmul(rounded(left), rounded(right), preferred_element_type="float32")

    def backward(operands: Any, error: Any) -> Any:
        return product(error, operands[1].T), product(operands[0].T, error)

    function = jax.custom_vjp(product)
    function.defvjp(lambda *operands: (product(*operands), operands), backward)
    return function


class Jax(Contender):
    """Activations follow the precision, but JAX 0.10 has bf16 on a CPU only with `float32_results`."""

    def __init__(self, workload: Workload, setting: Setting, float32_results: bool = False) -> None:
        os.environ["JAX_PLATFORMS"] = "cuda" if setting.gpu else "cpu"
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # others may be using the GPU
        import jax
        import optax

        try:
            jax.devices()
        except (RuntimeError, AssertionError) as error:  # the second if the machine shows no NVIDIA device
            raise Absent(f"JAX {jax.__version__} finds no GPU: {error!r}") from error
        precision = {"float32": "highest", "tf32": "tensorfloat32", "bf16": "default"}[setting.precision]
        jax.config.update("jax_default_matmul_precision", precision)
        dtype = "bfloat16" if setting.precision == "bf16" and not float32_results else "float32"
        product = product_of_rounded(jax) if float32_results else jax.numpy.matmul
        activation = jax.numpy.tanh if workload.activation == "tanh" else jax.nn.relu
        criterion = optax.softmax_cross_entropy_with_integer_labels if workload.classifies else optax.l2_loss
        optimizer = optax.adam(1e-3)

        def loss(parameters: Any, x: Any, y: Any) -> Any:
            for weights, biases in parameters:
                z = product(x.astype(dtype), weights.astype(dtype)) + biases.astype(dtype)
                x = activation(z)
            return criterion(z.astype("float32"), y).mean()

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


Maker = Callable[[Workload, Setting], Contender]


def in_float32(make: Maker) -> Maker:
    return lambda workload, setting: make(workload, setting._replace(precision="float32"))


CONTENDERS: dict[str, Maker] = {
    "anymlp": functools.partial(AnyMLP, "compiled"),
    "anymlp, float32": in_float32(functools.partial(AnyMLP, "compiled")),
    "anymlp, array engine": functools.partial(AnyMLP, "array"),
    "scikit-learn": ScikitLearn,
    "PyTorch": PyTorch,
    "PyTorch, CUDA graph": functools.partial(PyTorch, graphed=True),
    "PyTorch, CUDA graph, float32": in_float32(functools.partial(PyTorch, graphed=True)),
    "PyTorch, compiled": functools.partial(PyTorch, compiled=True),
    "JAX": Jax,
    "JAX, float32 results": functools.partial(Jax, float32_results=True),
    "bare products": BareProducts,
}
