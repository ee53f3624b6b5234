"""The network: it checks its arguments, holds its state, and delegates the work."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Self

import numpy as np

from . import arguments, backends
from .backends import Array, Backend, Namespace
from .compiler.graph import Graph, NotCompilable
from .data.checks import check_examples, open_beside, open_inputs
from .data.inputs import USE_JACOBIAN
from .data.randomness import Stream, random_stream
from .data.weights import read_weights
from .distributed import join
from .export.c import to_c
from .export.graph import prediction_graph
from .export.onnx import to_onnx
from .files import container
from .files.container import Contents, PathLike
from .files.networks import network_contents, read_network
from .files.pickles import pickled, unpickled
from .formulas.activations import Activation, ActivationName
from .formulas.architecture import Architecture, Parameters, describe, initial_parameters
from .formulas.losses import Loss, find_loss
from .formulas.outputs import find_output
from .formulas.scaling import Scaling, exact_dtype
from .solvers.base import GradientSolver
from .solvers.search import SearchSolver
from .state import State
from .training import chaining, evaluation, fitting
from .training.history import History
from .training.loop import StateHolder
from .training.options import REDUCTIONS, Options
from .training.pacing import require_memory
from .training.prediction import Predictor
from .training.steps import Model

Activations = str | Activation | Sequence[str | Activation]


class MLP:
    """A multi-layer perceptron.

    sizes: the number of inputs, of units in each hidden layer, and of outputs.
    activation: for the hidden layers, a name or an `Activation`, or a list with one for each.
    output: "identity", "sigmoid", "softmax", "exp", or any activation.
    standardize: whether the first fit learns to scale the inputs, and the targets of an identity output.
    members: makes it that many networks, which train at once and whose outputs are averaged.
    backend, device: "numpy", "cupy", "torch", "jax" or an Array API namespace, and one of its devices.
    dtype: "float32" or "float64".
    tf32: lets the compiled CUDA engine round the factors of float32 products to 10 bits, for speed.
    seed: fixes the initial weights, the order of the batches and dropout, on every backend and engine.
    """

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        activation: Activations = "relu",
        output: str | Activation = "identity",
        standardize: bool = True,
        members: int | None = None,
        backend: str | Namespace = "numpy",
        device: Any = None,
        dtype: Any = "float32",
        tf32: bool = False,
        seed: int | None = None,
    ) -> None:
        place = backends.find(backend, device)
        architecture = describe(sizes, activation, output, place.float_name(dtype), members)
        scaling = None if arguments.flag("standardize", standardize) else Scaling()
        require_memory(architecture, place, "hold", copies=3)  # the values are drawn in float64
        is_unseeded, seed = seed is None, _seed(seed)
        parameters = initial_parameters(architecture, functools.partial(random_stream, seed, Stream.START))
        state = State(parameters, seed, scaling, is_unseeded=is_unseeded, is_drawn=True)
        self._set_up(architecture, place, state.moved(place.put))
        self.tf32 = tf32

    def _set_up(self, architecture: Architecture, backend: Backend, state: State) -> None:
        backend.finish()  # the network may be used on another stream next
        self._architecture, self._backend, self._state = architecture, backend, state
        self._predictors: dict[str, Predictor] = {}
        self._fit_locks: dict[int, threading.RLock] = {}  # by process: a fork may copy a lock that is held

    @classmethod
    def _assemble(cls, architecture: Architecture, backend: Backend, state: State) -> Self:
        network = cls.__new__(cls)
        network._set_up(architecture, backend, state)
        return network

    @classmethod
    def from_weights(
        cls,
        weights: Sequence[Array],
        biases: Sequence[Array],
        *,
        activation: Activations = "relu",
        output: str | Activation = "identity",
        standardize: bool = False,
        seed: int | None = None,
    ) -> Self:
        """A network with copies of these weights, each (outputs, inputs), and biases, each (outputs,).

        It takes the arrays' namespace, device and dtype, and does no scaling. Arrays with one more axis
        in front make members. With `standardize`, they are a start in scaled units: the first fit learns a
        scaling around them.
        """
        parameters, sizes, backend, dtype = read_weights(weights, biases)
        scaling = None if arguments.flag("standardize", standardize) else Scaling()
        state = State(parameters, _seed(seed), scaling, is_unseeded=seed is None)
        first = parameters["weights"][0]
        architecture = describe(sizes, activation, output, dtype, first.shape[0] if first.ndim == 3 else None)
        return cls._assemble(architecture, backend, state)

    def to(self, backend: str | Namespace, device: Any = None) -> Self:
        """A copy on another backend or device. It trains on exactly as this network would."""
        place = backends.find(backend, device)
        place.float_name(self.dtype)
        return self._assemble(self._architecture, place, self._state.moved(place.copy))

    def member(self, index: int) -> Self:
        """A copy of one member, as a plain network."""
        count, backend = self._require_members(), self._backend
        if not -count <= arguments.integer("index", index, at_least=-count) < count:
            raise IndexError(f"there is no member {index} among {count}")
        state = self._state.moved(lambda array: backend.copy(array[int(index), ...]))
        return self._assemble(
            self._architecture._replace(members=None), backend, state._replace(diverged=(), run=None)
        )

    def _require_members(self) -> int:
        if self.members is None:
            raise ValueError("this network has no members: make it with MLP(..., members=K)")
        return self.members

    @property
    def members(self) -> int | None:
        return self._architecture.members

    @property
    def diverged(self) -> tuple[int, ...]:
        """The members that failed in the last fit, and that the average leaves out."""
        return self._state.diverged

    @property
    def sizes(self) -> tuple[int, ...]:
        return self._architecture.sizes

    @property
    def activations(self) -> tuple[str, ...]:
        """The name of each hidden layer's. As an argument, it brings the activation's settings along."""
        return tuple(map(ActivationName, self._architecture.activations))

    @property
    def output(self) -> str:
        return self._architecture.output.name

    @property
    def dtype(self) -> str:
        return self._architecture.dtype

    @property
    def tf32(self) -> bool:
        return self._architecture.tf32

    @tf32.setter
    def tf32(self, allowed: bool) -> None:
        self._architecture = self._architecture._replace(tf32=arguments.flag("tf32", allowed))
        self._predictors = {}

    @property
    def backend(self) -> str:
        return self._backend.name

    @property
    def device(self) -> Any:
        return self._backend.device

    @property
    def weights(self) -> list[Array]:
        """Copies of each layer's W, (outputs, inputs), in the user's units, input side first."""
        return self._user_parameters()[0]

    @property
    def biases(self) -> list[Array]:
        """Copies of each layer's c, (outputs,), in the user's units, input side first."""
        return self._user_parameters()[1]

    def _user_parameters(self) -> tuple[list[Array], list[Array]]:
        with self._computing():
            parameters = evaluation.user_parameters(self._architecture, self._backend, self._state)
            return self._public(parameters, self._backend)

    def set_weights(self, weights: Sequence[Array], biases: Sequence[Array]) -> None:
        """Take copies of these, shaped like `weights` and `biases`. The scaling stays; the moments do not."""
        given, sizes, _, _ = read_weights(weights, biases)
        members = given["weights"][0].shape[:-2]
        if (tuple(sizes), tuple(members)) != (self.sizes, self._architecture.leading_shape):
            found = f"{members[0]} members of " if members else ""
            raise ValueError(f"these weights make {found}the sizes {sizes}, but the network is {self!r}")
        with self._changing():
            state = self._require_scaling("set_weights")._replace(solver=None, diverged=())
            state = evaluation.with_user_parameters(self._architecture, self._backend, state, given)
        self._publish(state._replace(run=None, is_drawn=False))

    def _require_scaling(self, purpose: str) -> State:
        """The first fit changes what the weights mean, if it learns a scaling around them."""
        if self._state.scaling is None:
            raise ValueError(
                f"{purpose} needs a network whose scaling is settled: fit it first, or make it with "
                "standardize=False or from_weights"
            )
        return self._state

    def _public(self, parameters: Parameters, place: Backend) -> tuple[list[Array], list[Array]]:
        dtype = exact_dtype(self.dtype, *self._state.scaling or ()) if place.has_float64 else "float32"
        return (
            [place.copy(weights.mT, dtype) for weights in parameters["weights"]],
            [place.copy(bias[..., 0, :], dtype) for bias in parameters["biases"]],
        )

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | Loss | None = None,
        solver: str | GradientSolver | SearchSolver | None = None,
        epochs: int = 100,
        batch_size: int | None = 128,
        shuffle: bool = True,
        reduction: str = "mean",
        sample_weight: Any = None,
        target_weight: Any = None,
        l2: float | Sequence[float] = 0.0,
        dropout: float | Sequence[float] = 0.0,
        input_rates: Any = None,
        validation: Any = None,
        rescale: bool = False,
        patience: int | None = None,
        min_improvement: float = 0.0,
        time_limit: float | None = None,
        callback: Callable[[History], Any] | None = None,
        progress: bool | None = None,
        engine: str = "auto",
        checkpoint: PathLike | None = None,
        comm: Any = None,
    ) -> History:
        """Train on X, (rows, inputs), and y: (rows, outputs), (rows,) for one output, or class labels.

        A second fit goes on from the weights, the scaling, the random stream and the solver's moments.

        loss: a name or a `Loss`; by default the output's own.
        solver: by default `Adam(1e-3)`. "adam", "sgd", "lbfgs" and "lm" stand for one with its defaults. For
            the last two, an epoch is one iteration over all rows, whatever the batch size.
        batch_size: None for all rows in each step.
        reduction: whether a step descends the "mean" of its rows' losses or their "sum".
        sample_weight: a number for each row, or for each row and member.
        target_weight: a factor on each output's terms of the loss, (outputs,), or on each target's, (rows,
            outputs). A target of weight 0 is left out of the loss and the scaling, and may be NaN.
        l2: adds l2 / 2 · ΣW² to the mean loss. Members can have one each.
        dropout: the share of hidden units to drop, or a list with a share for each hidden layer.
        input_rates: a factor on the rate of each input's weights, (inputs,) or (members, inputs).
        validation: (X, y), with sample_weight and target_weight after them if wished, or the rows to hold
            out, as a share or as booleans. Booleans of shape (rows, members) give each member its own fold.
        rescale: whether a later fit adds its rows to the scaling's statistics, as a stream of data needs.
            A trained network's function stays the same when its scaling changes.
        patience: stop after this many epochs in which the validation loss (or else the training loss) has
            not fallen by more than `min_improvement`, and keep the best epoch's weights.
        time_limit: in seconds.
        callback: called with the history after each epoch; it stops the fit by returning True.
        progress: whether to show a bar; by default only for long fits on a terminal or in a notebook.
        engine: "compiled", "array", or "auto" for the compiled one where it can be used.
        checkpoint: a file that the fit saves itself to. The same call goes on from it after any crash.
        comm: an mpi4py communicator. Each rank passes its own rows, and `batch_size` counts those of all.
        """
        # The arguments that are not data pass on under their own names.
        settings = {name: value for name, value in locals().items() if name in Options.__dataclass_fields__}
        with join(comm, self._backend) as team:
            model = Model(self._architecture, find_loss(loss, self._architecture.output))
            options = Options(model, **settings)
            # The state, the engine's copy of it, and the next state.
            require_memory(self._architecture, self._backend, "train", 3 * (1 + options.solver.moment_count))
            with self._fit_locks.setdefault(os.getpid(), threading.RLock()), self._changing():
                data = (X, y, sample_weight, target_weight, validation)
                holder = StateHolder(lambda: self._state, self._publish)
                return fitting.fit(model, self._backend, holder, data, options, team)

    def _publish(self, state: State) -> None:
        self._state, self._predictors = state, {}

    def predict(self, X: Any, *, engine: str = "auto") -> Array:
        """The output layer's activations, (rows, outputs), in the kind of array that came in."""
        return self._answer("outputs", X, engine)

    def logits(self, X: Any, *, engine: str = "auto") -> Array:
        """The last layer's z, before the output function, (rows, outputs). Members' are averaged."""
        return self._answer("logits", X, engine)

    def predict_members(self, X: Any, *, engine: str = "auto") -> Array:
        """Each member's outputs, (members, rows, outputs)."""
        self._require_members()
        by_rows = self._answer("members", X, engine)
        return backends.of(by_rows).xp.permute_dims(by_rows, (1, 0, 2))

    def jacobian(self, X: Any, *, engine: str = "auto") -> Array:
        """The derivative of each of `predict`'s outputs by each input, (rows, outputs, inputs)."""
        return self._answer("jacobian", X, engine)

    def _answer(self, question: str, X: Any, engine: str) -> Array:
        if question != "jacobian" and backends.tracks_gradient(X):
            raise TypeError(
                f"X requires a gradient, but PyTorch's autograd cannot see into anymlp: {USE_JACOBIAN}. "
                "For the values alone, pass X.detach()"
            )
        predictor, state = self._predictors.get(question), self._state
        with self._backend.active():
            if predictor is None or predictor.state is not state:
                self._predictors[question] = predictor = Predictor(
                    question, self._architecture, self._backend, state
                )
            return predictor(open_inputs(X, self._architecture, self._backend, state.columns), engine)

    def loss_and_gradient(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | Loss | None = None,
        reduction: str = "mean",
        sample_weight: Any = None,
        target_weight: Any = None,
        l2: float = 0.0,
    ) -> tuple[Any, list[Array], list[Array]]:
        """The loss, and its derivatives by `weights` and by `biases`, all in the user's units.

        With members, the loss is a vector and the derivatives have a leading axis.
        """
        model = Model(self._architecture, find_loss(loss, self._architecture.output))
        arguments.choice("reduction", reduction, REDUCTIONS)
        l2 = arguments.real("l2", l2, at_least=0)
        state = self._state
        with self._computing():
            data, columns = (X, y, sample_weight, target_weight), (state.columns, state.target_columns)
            examples = check_examples(data, self._architecture, model.loss, self._backend, columns)
            value, gradient = evaluation.loss_and_gradient(
                model, self._backend, state, examples, reduction, l2
            )
            return value, *self._public(gradient, examples.x.origin)

    def backward(self, X: Any, output_gradient: Any, *, solver: str | GradientSolver | None = None) -> Array:
        """dE/dX, (rows, inputs), from dE/d`predict(X)`. It lets one network feed another, or any formula.

        With a solver, the network also takes one step down the gradient of E.
        """
        state, backend = self._state, self._backend
        with self._computing() if solver is None else self._changing():
            x = open_inputs(X, self._architecture, backend, state.columns)
            errors = open_beside(x, "output_gradient", output_gradient, backend)
            by_inputs, gradient = chaining.pass_back(self._architecture, backend, state, x, errors)
            if solver is not None:
                self._publish(chaining.descend(backend, self._require_scaling("a step"), gradient, solver))
        return by_inputs

    def save(self, path: PathLike, *, solver_state: bool = True) -> None:
        """Write one safetensors file, atomically. Without the solver's state it is about a third the size."""
        container.write(path, to_contents(self, arguments.flag("solver_state", solver_state)))

    def to_onnx(self, path: PathLike, *, input_dtype: Any = None) -> None:
        """Write `predict` as an ONNX model from "X" to "y", for any number of rows.

        Its input has the network's dtype, unless a column's offset is too large for float32.
        """
        host, scaling = backends.host(), self._state.scaling or Scaling()
        architecture, parameters = evaluation.averaged(self._architecture, host, self._state.moved(host.put))
        dtype = (
            exact_dtype(self.dtype, scaling.inputs) if input_dtype is None else host.float_name(input_dtype)
        )
        try:
            model = to_onnx(*prediction_graph(architecture, parameters, scaling, dtype))
        except NotCompilable as error:
            raise ValueError(f"this network cannot be exported to ONNX: {error}") from error
        container.replace_file(path, model)

    def to_c(self, path: PathLike, *, name: str = "model", input_dtype: Any = None) -> None:
        """Write `predict` as one C99 file that defines ``void name(const T *x, T *y)``, for one row.

        The file needs only libm, allocates nothing and keeps no state. Scaling is included.

        Parameters
        ----------
        path : str or path-like
            The file to write, atomically.
        name : str, default "model"
            The function's name.
        input_dtype : {"float32", "float64"}, optional
            T, the type of both `x` and `y`. By default it is the network's dtype, or double if an
            input's or a target's offset is too large for float. The file's first lines state it.

        Raises
        ------
        ValueError
            If `name` is no C identifier or is taken by C, C++ or their library, or if a formula of your
            own cannot be recorded.
        """
        try:
            source = to_c(*self._prediction_graph(input_dtype, self.dtype), name)
        except NotCompilable as error:
            raise ValueError(f"this network cannot be exported to C: {error}") from error
        container.replace_file(path, source.encode())

    def _prediction_graph(
        self, input_dtype: Any, dtype: str, output: str | None = None
    ) -> tuple[Graph, list[Any]]:
        """`predict` as a graph that computes in `dtype`, and its arrays. `output` replaces the network's."""
        host, scaling, architecture = backends.host(), self._state.scaling or Scaling(), self._architecture
        input_dtype = exact_dtype(dtype, *scaling) if input_dtype is None else host.float_name(input_dtype)
        architecture = architecture._replace(dtype=dtype, output=find_output(output or self.output))
        state = self._state._replace(solver=None).moved(lambda array: host.put(array, dtype))
        return prediction_graph(*evaluation.averaged(architecture, host, state), scaling, input_dtype)

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """Results that are not finite are found and reported by name, so NumPy need not warn of them."""
        with self._backend.active(), np.errstate(all="ignore"):
            yield

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Like `_computing`, and the new state is complete at the end, since any stream may read it next."""
        with self._computing():
            try:
                yield
            finally:
                self._backend.finish()

    def __repr__(self) -> str:
        names = list(self.activations)
        activation = f"activation={names[0] if len(set(names)) == 1 else names!r}, " if names else ""
        members = f"members={self.members}, " if self.members else ""
        return (
            f"MLP({list(self.sizes)}, {activation}output={self.output!r}, {members}"
            f"backend={self.backend!r}, dtype={self.dtype!r})"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self._assemble(self._architecture, self._backend, self._state.moved(self._backend.copy))

    def __getstate__(self) -> dict[str, Any]:
        return pickled(self._architecture, self._backend, self._state)

    def __setstate__(self, saved: dict[str, Any]) -> None:
        self._set_up(*unpickled(saved))


def load(
    path: PathLike,
    backend: str | Namespace = "numpy",
    device: Any = None,
    *,
    activations: Iterable[Activation] = (),
) -> MLP:
    """The network in a saved file or a checkpoint. `activations` are those of your own that it uses."""
    own = [activations] if isinstance(activations, Activation) else list(activations)
    if not all(isinstance(each, Activation) for each in own):
        raise TypeError(f"activations must be a list of anymlp.Activation, not {activations!r}")
    place = backends.find(backend, device)
    contents = container.read(os.fspath(path))
    with container.wrap_load_errors(path):
        return from_contents(contents, place, own)


def to_contents(network: MLP, solver_state: bool) -> Contents:
    state = network._state if solver_state else network._state._replace(solver=None)
    return network_contents(network._architecture, network._backend, state)


def from_contents(contents: Contents, backend: Backend, activations: Iterable[Activation] = ()) -> MLP:
    architecture, state = read_network(contents, activations, backend)
    backend.float_name(architecture.dtype)
    return MLP._assemble(architecture, backend, state.moved(backend.put))


def with_scaling(network: MLP, scaling: Scaling) -> MLP:
    """A network that was fitted to scaled data, as one that takes and gives the user's units."""
    state = network._state._replace(scaling=scaling, solver=None)
    return MLP._assemble(network._architecture, network._backend, state)


def widened(network: MLP) -> MLP:
    """The same function on the host, in float64."""
    state = network._state._replace(solver=None).moved(lambda array: backends.to_host(array).astype(float))
    return MLP._assemble(network._architecture._replace(dtype="float64"), backends.host(), state)


def _seed(seed: int | None) -> int:
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    return arguments.integer("seed", seed, at_least=0)
