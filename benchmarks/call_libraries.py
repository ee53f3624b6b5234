"""Each library's fastest plain way to make each call of calls.py. A method returns the call to time."""

import functools
import itertools
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from workloads import Workload

Call = Callable[[], object]
SHAPES = {
    "small": Workload((12, 48, 24, 4), "tanh", 64, 160, 5),
    "large": Workload((100, 384, 192, 8), "relu", 256, 80, 5),
    "tiny": Workload((8, 32, 32, 3), "tanh", 32, 320, 5),
    "control": Workload((4, 64, 64, 2), "relu", 64, 160, 5),
    "default": Workload((20, 100, 3), "relu", 256, 40, 5),
    "deep": Workload((30, *[72] * 6, 5), "relu", 100, 100, 5),
}
_MEMBERS, _DROPOUT, _FULL_BATCH, _SOME = 8, 0.1, 150, 2000


def log_cosh(xp: Any, a: Any, y: Any) -> Any:
    """A loss that no library has built in, for each to differentiate."""
    return xp.log(xp.exp(a - y) + xp.exp(y - a))


class Library:
    def __init__(self, workload: Workload) -> None:
        self.workload, (self.X, self.y) = workload, workload.data()
        self.folder = tempfile.TemporaryDirectory()
        self.x, self.labels = self.X[: workload.batch_size], self.y[: workload.batch_size]
        self.grad = np.random.default_rng(0).standard_normal((len(self.X), workload.sizes[-1]), np.float32)
        self.targets = self.grad[: workload.batch_size]


class Predicts(Library):
    predictor: Callable[[], Callable[[Any], object]]

    def one_row(self) -> Call:
        return functools.partial(self.predictor(), self.X[:1])

    def one_batch_predict(self) -> Call:
        return functools.partial(self.predictor(), self.x)

    def bulk_predict(self) -> Call:
        return functools.partial(self.predictor(), self.X)


class Trains(Predicts):
    """A library with derivatives. `trainer` returns a call that trains for some epochs."""

    jacobian_of: Callable[[], Callable[[Any], object]]
    backward_of: Callable[[], Callable[[Any, Any], object]]
    gradient_of: Callable[[], Callable[[Any, Any], object]]
    trainer: Callable[..., Call]

    def one_row_jacobian(self) -> Call:
        return functools.partial(self.jacobian_of(), self.X[:1])

    def bulk_jacobian(self) -> Call:
        return functools.partial(self.jacobian_of(), self.X[:_SOME])

    def backward(self) -> Call:
        return functools.partial(self.backward_of(), self.x, self.grad[: len(self.x)])

    def bulk_backward(self) -> Call:
        return functools.partial(self.backward_of(), self.X, self.grad)

    def gradient(self) -> Call:
        return functools.partial(self.gradient_of(), self.x, self.labels)

    def bulk_gradient(self) -> Call:
        return functools.partial(self.gradient_of(), self.X, self.y)

    def epochs(self) -> Call:
        return self.trainer()

    def float64(self) -> Call:
        return self.trainer(dtype="float64")

    def validation(self) -> Call:
        return self.trainer(validates=True)

    def dropout(self) -> Call:
        return self.trainer(dropout=_DROPOUT)

    def layer_norm(self) -> Call:
        return self.trainer(layer_norm=True)

    def muon(self) -> Call:
        return self.trainer(solver="muon")

    def first_fit(self) -> Call:
        return lambda: self.trainer(epochs=20)()


class Estimators(Library):
    module: Any

    def estimator_of(self, kind: str = "MLPClassifier", **options: Any) -> Any:
        w = self.workload
        form = {"hidden_layer_sizes": w.sizes[1:-1], "activation": w.activation, "batch_size": w.batch_size}
        return getattr(self.module, kind)(**form, max_iter=w.epochs, random_state=0, **options)

    def partial_fit(self) -> Call:
        return self._stream(
            self.estimator_of().partial_fit(self.x, self.labels, classes=np.unique(self.y)), self.y
        )

    def partial_fit_regressor(self) -> Call:
        return self._stream(self.estimator_of("MLPRegressor"), self.grad[:, 0])

    def _stream(self, model: Any, y: Any) -> Call:
        count = self.workload.steps
        batches = itertools.cycle(zip(np.split(self.X, count), np.split(y, count), strict=True))
        return lambda: model.partial_fit(*next(batches))

    def one_row_proba(self) -> Call:
        return functools.partial(self.estimator_of().fit(self.x, self.labels).predict_proba, self.X[:1])

    def bulk_proba(self) -> Call:
        return functools.partial(self.estimator_of().fit(self.x, self.labels).predict_proba, self.X)

    def estimator(self) -> Call:
        return functools.partial(self.estimator_of().fit, self.X, self.y)

    def search(self) -> Call:
        from sklearn.model_selection import GridSearchCV

        grid = {"alpha": [1e-4, 1e-2], "learning_rate_init": [1e-3, 3e-3, 1e-2]}
        return functools.partial(
            GridSearchCV(self.estimator_of(), grid, cv=3).fit, self.X[:3000], self.y[:3000]
        )


class AnyMLP(Trains, Estimators):
    """Its networks scale their inputs, as they do by default. The peers' do not."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        import anymlp

        self.anymlp = anymlp

    @functools.cached_property
    def module(self) -> Any:
        import anymlp.sklearn

        return anymlp.sklearn

    def network(self, **options: Any) -> Any:
        w = self.workload
        return self.anymlp.MLP(w.sizes, activation=w.activation, seed=0, **{"output": "softmax"} | options)

    def fitted(self) -> Any:
        net = self.network()
        net.fit(self.X[:_SOME], self.y[:_SOME], epochs=1, engine="array")
        return net

    def predictor(self) -> Any:
        return self.fitted().predict

    def jacobian_of(self) -> Any:
        return self.fitted().jacobian

    def backward_of(self) -> Any:
        return self.fitted().backward

    def gradient_of(self) -> Any:
        return self.fitted().loss_and_gradient

    def trainer(
        self, epochs: int = 5, validates: bool = False, dropout: float = 0, solver: str = "adam", **form: Any
    ) -> Call:
        held_out = (self.X[:_SOME], self.y[:_SOME]) if validates else None
        options = {"epochs": epochs, "batch_size": len(self.x), "dropout": dropout, "solver": solver}
        return functools.partial(
            self.network(**form).fit, self.X, self.y, validation=held_out, progress=False, **options
        )

    def members(self) -> Call:
        return self.trainer(members=_MEMBERS)

    def one_batch(self) -> Call:
        return functools.partial(self.fitted().fit, self.x, self.labels, epochs=1, batch_size=None)

    def own_loss(self) -> Call:
        net, loss = self.network(output="identity"), self.anymlp.Loss("log cosh", log_cosh)
        net.fit(self.X[:_SOME], self.grad[:_SOME], loss=loss, epochs=1, engine="array")
        return functools.partial(net.fit, self.x, self.targets, loss=loss, epochs=1, batch_size=None)

    def backward_step(self) -> Call:
        return functools.partial(self.fitted().backward, self.x, self.targets, solver=self.anymlp.Adam())

    def full_batch(self) -> Call:
        data = self.X[:_FULL_BATCH], self.y[:_FULL_BATCH]
        return functools.partial(self.network().fit, *data, epochs=500, batch_size=None, progress=False)

    def lbfgs(self) -> Call:
        data = self.X[:_SOME], self.y[:_SOME]
        return lambda: self.network(dtype="float64").fit(*data, solver="lbfgs", epochs=30, progress=False)

    def first_predict(self) -> Call:
        self.fitted().save(path := Path(self.folder.name) / "model")
        return lambda: self.anymlp.load(path).predict(self.X[:1])


class ScikitLearn(Estimators):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        import sklearn.neural_network

        self.module = sklearn.neural_network

    def lbfgs(self) -> Call:
        model = self.estimator_of(solver="lbfgs", alpha=0, tol=0).set_params(max_iter=30)
        return functools.partial(model.fit, self.X[:_SOME].astype(float), self.y[:_SOME])

    def first_fit(self) -> Call:
        return functools.partial(
            self.estimator_of().set_params(max_iter=20, n_iter_no_change=20).fit, self.X, self.y
        )


class OnnxRuntime(Predicts):
    """It runs anymlp's own export."""

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        import onnxruntime

        self.session, self.path = onnxruntime.InferenceSession, Path(self.folder.name) / "model.onnx"
        AnyMLP(workload).fitted().to_onnx(self.path)

    def predictor(self) -> Any:
        run = self.session(self.path).run
        return lambda x: run(["y"], {"X": x})

    def first_predict(self) -> Call:
        return lambda: self.predictor()(self.X[:1])


class PyTorch(Trains):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        import torch

        torch.set_flush_denormal(True)  # as JAX and anymlp do
        self.torch, self.loss = torch, torch.nn.functional.cross_entropy

    def model(self, dropout: float = 0, layer_norm: bool = False, dtype: str = "float32") -> Any:
        nn, w, modules = self.torch.nn, self.workload, []
        for inputs, outputs in itertools.pairwise(w.sizes[:-1]):
            modules += [nn.Linear(inputs, outputs), *[nn.LayerNorm(outputs)] * layer_norm]
            modules += [
                nn.Tanh() if w.activation == "tanh" else nn.ReLU(True),
                *[nn.Dropout(dropout)] * bool(dropout),
            ]
        return nn.Sequential(*modules, nn.Linear(*w.sizes[-2:])).to(getattr(self.torch, dtype))

    def outputs(self) -> Any:
        model = self.model().requires_grad_(False)
        return lambda x: model(x).softmax(-1)

    def predictor(self) -> Any:
        outputs = self.outputs()
        return lambda x: outputs(self.torch.from_numpy(x)).numpy()

    def jacobian_of(self) -> Any:
        jacobian = self.torch.func.vmap(self.torch.func.jacrev(self.outputs()))
        return lambda x: jacobian(self.torch.from_numpy(x)).numpy()

    def backward_of(self) -> Any:
        torch, outputs = self.torch, self.outputs()

        def backward(x: Any, grad: Any) -> Any:
            x = torch.from_numpy(x).requires_grad_()
            return torch.autograd.grad(outputs(x), x, torch.from_numpy(grad))[0].numpy()

        return backward

    def gradient_of(self) -> Any:
        torch, model = self.torch, self.model()
        parameters = list(model.parameters())

        def gradient(x: Any, y: Any) -> Any:
            loss = self.loss(model(torch.from_numpy(x)), torch.from_numpy(y).long())
            return loss.item(), torch.autograd.grad(loss, parameters)

        return gradient

    def stepper(self, model: Any, solver: str = "adam", criterion: Any = None) -> Any:
        hidden = [layer.weight for layer in model[:-1] if isinstance(layer, self.torch.nn.Linear)] * (
            solver == "muon"
        )
        others = [each for each in model.parameters() if not any(each is matrix for matrix in hidden)]
        optimizers = [
            self.torch.optim.Adam(others, fused=True),
            *([self.torch.optim.Muon(hidden)] if hidden else []),
        ]

        def step(x: Any, y: Any) -> Any:
            for optimizer in optimizers:
                optimizer.zero_grad()
            (loss := (criterion or self.loss)(model(x), y)).backward()
            for optimizer in optimizers:
                optimizer.step()
            return loss

        return step

    def one_batch(self) -> Call:
        step, tensor, labels = self.stepper(self.model()), self.torch.from_numpy, self.labels.astype(np.int64)
        return lambda: step(tensor(self.x), tensor(labels)).item()

    def own_loss(self) -> Call:
        step = self.stepper(self.model(), criterion=lambda a, y: log_cosh(self.torch, a, y).sum(-1).mean())
        tensor = self.torch.from_numpy
        return lambda: step(tensor(self.x), tensor(self.targets)).item()

    def backward_step(self) -> Call:
        torch, model = self.torch, self.model()
        optimizer = torch.optim.Adam(model.parameters(), fused=True)

        def step() -> Any:
            optimizer.zero_grad()
            model(x := torch.from_numpy(self.x).requires_grad_()).softmax(-1).backward(
                torch.from_numpy(self.targets)
            )
            optimizer.step()
            return x.grad.numpy()

        return step

    def trainer(self, epochs: int = 5, validates: bool = False, solver: str = "adam", **form: Any) -> Call:
        torch, model = self.torch, self.model(**form)
        X, y = torch.from_numpy(self.X).to(model[0].weight.dtype), torch.from_numpy(self.y).long()
        step = self.stepper(model, solver)

        def train() -> None:
            for _ in range(epochs):
                for rows in torch.randperm(len(X)).split(len(self.x)):
                    step(X.index_select(0, rows), y.index_select(0, rows))
                if validates:
                    with torch.no_grad():
                        self.loss(model(X[:_SOME]), y[:_SOME]).item()

        return train

    def lbfgs(self) -> Call:
        X, y = self.torch.from_numpy(self.X[:_SOME]).double(), self.torch.from_numpy(self.y[:_SOME]).long()

        def train() -> None:
            model = self.model(dtype="float64")
            options = {"history_size": 10, "line_search_fn": "strong_wolfe", "tolerance_change": 0}
            optimizer = self.torch.optim.LBFGS(model.parameters(), max_iter=30, max_eval=300, **options)

            def closure() -> Any:
                optimizer.zero_grad()
                (loss := self.loss(model(X), y)).backward()
                return loss

            optimizer.step(closure)

        return train


class Jax(Trains):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        os.environ["JAX_PLATFORMS"] = "cpu"
        import jax
        import optax

        self.jax, self.optax = jax, optax

    def start(self, dtype: str = "float32", layer_norm: bool = False, members: int = 0) -> Any:
        layers = [
            (w.mT, c[..., None, :] if members else c)
            for w, c in self.workload._replace(members=members).start()
        ]
        layers = [(w, c, *[c + 1, c] * (layer_norm and w is not layers[-1][0])) for w, c in layers]
        return self.jax.tree.map(lambda array: self.jax.numpy.array(array, dtype), layers)

    def logits(self, parameters: Any, x: Any, masks: Any = None) -> Any:
        for layer, (weights, biases, *norm) in enumerate(parameters[:-1]):
            z = x @ weights + biases
            z = self.jax.nn.standardize(z) * norm[0] + norm[1] if norm else z
            x = self.jax.numpy.tanh(z) if self.workload.activation == "tanh" else self.jax.nn.relu(z)
            x = x if masks is None else x * masks(layer, x.shape)
        return x @ parameters[-1][0] + parameters[-1][1]

    def loss(self, parameters: Any, x: Any, y: Any, masks: Any = None) -> Any:
        return self.optax.softmax_cross_entropy_with_integer_labels(
            self.logits(parameters, x, masks), y
        ).mean()

    def compiled(self, function: Any) -> Any:
        """`function(outputs, *arrays)` for the network's function `outputs`, from NumPy to NumPy."""
        parameters, softmax = self.start(), self.jax.nn.softmax
        jitted = self.jax.jit(lambda p, *arrays: function(lambda x: softmax(self.logits(p, x)), *arrays))
        return lambda *arrays: np.asarray(jitted(parameters, *arrays))

    def predictor(self) -> Any:
        return self.compiled(lambda outputs, x: outputs(x))

    def jacobian_of(self) -> Any:
        return self.compiled(lambda outputs, x: self.jax.vmap(self.jax.jacrev(outputs))(x))

    def backward_of(self) -> Any:
        return self.compiled(lambda outputs, x, grad: self.jax.vjp(outputs, x)[1](grad)[0])

    def gradient_of(self) -> Any:
        parameters, gradient = self.start(), self.jax.jit(self.jax.value_and_grad(self.loss))
        return lambda x, y: self.jax.block_until_ready(gradient(parameters, x, y))

    def stepper(
        self, parameters: Any, solver: str = "adam", members: int = 0, loss: Any = None
    ) -> tuple[Any, Any]:
        """Return the first state, and a function from a state and a batch to the next state and the loss."""
        gradient_of, optimizer = self.jax.value_and_grad(loss or self.loss), self.optax.adam(1e-3)
        if solver == "muon":
            labels = [("muon" if k < len(parameters) - 1 else "adam", "adam") for k in range(len(parameters))]
            optimizer = self.optax.partition(
                {"muon": self.optax.contrib.muon(0.02), "adam": optimizer}, labels
            )
        if members:
            gradient_of = self.jax.vmap(gradient_of, in_axes=(0, None, None, None))

        def step(state: Any, x: Any, y: Any, masks: Any = None) -> Any:
            loss, gradient = gradient_of(state[0], x, y, masks)
            updates, moments = optimizer.update(gradient, state[1], state[0])
            return (self.optax.apply_updates(state[0], updates), moments), loss

        return (parameters, optimizer.init(parameters)), step

    def repeated(self, state: Any, function: Any, *arrays: Any) -> Callable[..., Any]:
        """Return a call that hands the state on from one run of `function` to the next, and waits for it."""
        states, jitted = [state], self.jax.jit(function, donate_argnums=0)

        def call(*more: Any) -> Any:
            states[0], losses = jitted(states[0], *arrays, *more)
            return np.asarray(losses)

        return call

    def one_batch(self) -> Call:
        return self.repeated(*self.stepper(self.start()), self.x, self.labels)

    def own_loss(self) -> Call:
        def loss(parameters: Any, x: Any, y: Any, _: None) -> Any:
            return log_cosh(self.jax.numpy, self.logits(parameters, x), y).sum(-1).mean()

        return self.repeated(*self.stepper(self.start(), loss=loss), self.x, self.targets)

    def backward_step(self) -> Call:
        jax, optax, optimizer, start = self.jax, self.optax, self.optax.adam(1e-3), self.start()

        def step(state: Any, x: Any, grad: Any) -> Any:
            gradient, by_inputs = jax.vjp(lambda *a: jax.nn.softmax(self.logits(*a)), state[0], x)[1](grad)
            updates, moments = optimizer.update(gradient, state[1], state[0])
            return (optax.apply_updates(state[0], updates), moments), by_inputs

        return self.repeated((start, optimizer.init(start)), step, self.x, self.targets)

    def full_batch(self) -> Call:
        state, step = self.stepper(self.start())

        def epochs(state: Any, x: Any, y: Any) -> Any:
            return self.jax.lax.scan(lambda state, _: step(state, x, y), state, length=500)

        return self.repeated(state, epochs, self.X[:_FULL_BATCH], self.y[:_FULL_BATCH])

    def members(self) -> Call:
        return self.trainer(members=_MEMBERS)

    def trainer(
        self, epochs: int = 5, validates: bool = False, dropout: float = 0, solver: str = "adam", **form: Any
    ) -> Call:
        jax, random, dtype = self.jax, np.random.default_rng(0), form.get("dtype", "float32")
        jax.config.update("jax_enable_x64", dtype == "float64")
        state, step = self.stepper(self.start(**form), solver, form.get("members", 0))

        def epoch(state: Any, X: Any, y: Any, order: Any) -> Any:
            def batch(state: Any, rows: Any) -> Any:
                def masks(layer: int, shape: Any) -> Any:
                    key = jax.random.fold_in(jax.random.key(rows[0] + order[0, 0], impl="rbg"), layer)
                    return jax.random.bernoulli(key, 1 - dropout, shape) / np.float32(1 - dropout)

                return step(state, X[rows], y[rows], masks if dropout else None)

            state, losses = jax.lax.scan(batch, state, order)
            return state, self.loss(state[0], X[:_SOME], y[:_SOME]) if validates else losses.mean()

        run = self.repeated(state, epoch, jax.numpy.asarray(self.X, dtype), jax.numpy.asarray(self.y))
        return lambda: [
            run(random.permutation(len(self.X)).astype(np.int32).reshape(-1, len(self.x)))
            for _ in range(epochs)
        ]


LIBRARIES: dict[str, type[Library]] = {
    "anymlp": AnyMLP,
    "scikit-learn": ScikitLearn,
    "ONNX Runtime": OnnxRuntime,
    "PyTorch": PyTorch,
    "JAX": Jax,
}
