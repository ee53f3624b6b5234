"""The network as users see it: `MLP` checks its arguments, holds the model, and delegates the work."""

import copy
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Self, TypeVar, cast

import numpy as np

from . import arguments, backends, inference, parameters
from .backends import Array, Backend, Namespace
from .compiler.graph import NotCompilable
from .custom.checks import check_formulas
from .custom.guards import make_architecture, make_loss
from .data.checks import check_examples, open_beside, open_inputs, require_memory
from .data.inputs import USE_JACOBIAN, InputArray
from .data.randomness import Stream, random_stream
from .distributed import connect
from .engines import Engine, EngineName
from .export.c import to_c
from .export.graph import prediction_graph
from .export.onnx import to_onnx
from .files import container
from .files.container import Contents, PathLike
from .files.networks import OwnLayer, check_own_formulas, network_contents, read_network
from .formulas.activations import Activation
from .formulas.architecture import Activations, Architecture, check_sizes, stack_of_layers
from .formulas.initialization import initial_parameters
from .formulas.layers import Layer
from .formulas.losses import Loss
from .formulas.objective import Examples, Objective
from .formulas.scaling import Scaling, box_scale, exact_dtype
from .inference import Evaluator, LayerTrace, Query
from .state import Model, State
from .training import advice, copying, gradients, online
from .training.fit import fit
from .training.history import DivergenceError, History
from .training.options import DEFAULT_EPOCHS, REDUCTIONS, Options, Reduction, Solver

FloatName = Literal["float32", "float64"]
Method = TypeVar("Method", bound=Callable[..., Any])
_STATE_COPIES = 9  # the parameters and Adam's two moments, in the state, the engine and the next state


def _changes_network(method: Method) -> Method:
    """Decorate a method of `MLP`, so that it holds the network's `ChangeLock`."""

    @functools.wraps(method)
    def locked(self: "MLP", *given: Any, **keywords: Any) -> Any:
        return self._model.lock.run(method, (self, *given), keywords)

    return cast(Method, locked)


class MLP:
    """A multi-layer perceptron.

    Each hidden layer computes z = W x + c and a = f(z). For other stacks of layers, see `from_layers`.

    Parameters
    ----------
    sizes : list of int
        The number of inputs, of units in each hidden layer, and of outputs.
    activation : str, Activation or list of them, default "relu"
        For all hidden layers, or one for each. The names are "relu", "leaky_relu", "tanh", "sigmoid",
        "silu", "gelu", "softplus", "sine" and "identity".
    output : str or Activation, default "identity"
        The function after the last layer: "softmax" for classes, "sigmoid" for yes or no, "exp" for counts,
        or any activation.
    layer_norm : bool, default False
        Whether each hidden layer normalizes z before its activation, as `LayerNorm` does.
    residual : bool, default False
        Whether each hidden layer that is as wide as the hidden layer before it adds its input to its output.
    encoding : Layer, optional
        A layer between the scaled inputs and the first hidden layer, such as `Fourier`.
    standardize : bool, default True
        Whether the first fit learns to scale the inputs, and the targets of an identity or exp output.
    members : int, optional
        Makes it an ensemble of this many networks, which train at once and whose outputs are averaged.
    backend : str or namespace, default "numpy"
        "numpy", "cupy", "torch", "jax", or any Array API namespace.
    device : optional
        One of the backend's devices. By default it is the current one.
    dtype : {"float32", "float64"}, default "float32"
    tf32 : bool, default False
        Lets a GPU round the operands of dense layers' matmuls to TF32, which has 11 significant bits.
    bf16 : bool, default False
        Lets a GPU or a CPU round them to bfloat16, which has 8 and is quicker still on wide layers. With
        either option, parameters, sums and optimizer state stay float32. Only the compiled engine rounds,
        only in a float32 network, and never in a layer of fewer than 16 inputs.
    seed : int, optional
        Fixes the initial weights, the order of the batches and dropout, on every backend and engine. By
        default each network draws its own.

    Raises
    ------
    TypeError, ValueError
        If an argument is wrong, or the network would not fit in memory.
    BackendUnavailable
        If the backend's library or hardware is missing.

    Notes
    -----
    A network has up to 10,000 layers, 50 `Residual`s inside each other and 100,000 members.

    A float32 network returns weights, predictions or derivatives as float64 where a column's mean is more
    than 1,000 deviations, or its deviation is under 1e-30. `backward` refuses units that small.

    Examples
    --------
    >>> import anymlp
    >>> X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    >>> net = anymlp.MLP([2, 16, 2], output="softmax", seed=0)
    >>> history = net.fit(X, y, epochs=500)
    >>> net.predict(X).argmax(axis=1).tolist()
    [0, 1, 1, 0]
    """

    def __init__(
        self,
        sizes: Iterable[int],
        *,
        activation: Activations = "relu",
        output: str | Activation = "identity",
        layer_norm: bool = False,
        residual: bool = False,
        encoding: Layer | None = None,
        standardize: bool = True,
        members: int | None = None,
        backend: str | Namespace = "numpy",
        device: Any = None,
        dtype: FloatName | Any = "float32",
        tf32: bool = False,
        bf16: bool = False,
        seed: int | None = None,
    ) -> None:
        found, checked = backends.find(backend, device), check_sizes(sizes)
        extras = arguments.flag("layer_norm", layer_norm), arguments.flag("residual", residual), encoding
        layers = stack_of_layers(checked, activation, *extras)
        architecture = make_architecture(
            checked[0], layers, output, found.float_name(dtype), members, tf32, bf16
        )
        self._set_up(architecture, found, _new_state(architecture, found, standardize, seed))

    def _set_up(self, architecture: Architecture, backend: Backend, state: State) -> None:
        if architecture.input_dtype != architecture.dtype and not backend.has_float64:
            raise ValueError(f"so many ids need float64, which {backend} does not have")
        backend.finish()  # the network may be used on another CUDA stream next
        self._model = Model(architecture, backend, state)
        self._evaluators: dict[str, Evaluator] = {}
        self._captured: list[Any] = []  # keeps alive the memory that the user's CUDA graphs read and write

    @classmethod
    def _assemble(cls, architecture: Architecture, backend: Backend, state: State) -> Self:
        network = cls.__new__(cls)
        network._set_up(architecture, backend, state)
        return network

    @classmethod
    def from_layers(
        cls,
        inputs: int,
        layers: Sequence[Layer],
        *,
        output: str | Activation = "identity",
        standardize: bool = True,
        members: int | None = None,
        backend: str | Namespace = "numpy",
        device: Any = None,
        dtype: FloatName | Any = "float32",
        tf32: bool = False,
        bf16: bool = False,
        seed: int | None = None,
    ) -> Self:
        """Make a network from a list of layers, which may include your own.

        Parameters
        ----------
        inputs : int
            The number of input columns.
        layers : list of Layer
            In the order in which they run. A layer that is listed twice gets parameters of its own each time.
        output, standardize, members, backend, device, dtype, tf32, bf16, seed
            As for `MLP`.

        Returns
        -------
        MLP

        Raises
        ------
        TypeError, ValueError
            If an argument is wrong, or a layer of your own breaks the rules of `Layer`.

        Examples
        --------
        >>> from anymlp import MLP, Activate, Dense, LayerNorm
        >>> MLP.from_layers(4, [Dense(32), LayerNorm(), Activate("gelu"), Dense(3)], output="softmax").sizes
        (4, 32, 3)
        """
        found, inputs = backends.find(backend, device), arguments.integer("inputs", inputs)
        architecture = make_architecture(inputs, layers, output, found.float_name(dtype), members, tf32, bf16)
        return cls._assemble(architecture, found, _new_state(architecture, found, standardize, seed))

    @classmethod
    def from_weights(
        cls,
        weights: Sequence[Array],
        biases: Sequence[Array],
        *,
        activation: Activations = "relu",
        output: str | Activation = "identity",
        standardize: bool = False,
        input_scale: tuple[Any, Any] | None = None,
        target_scale: tuple[Any, Any] | None = None,
        backend: str | Namespace | None = None,
        device: Any = None,
        dtype: FloatName | Any = None,
        tf32: bool = False,
        bf16: bool = False,
        seed: int | None = None,
    ) -> Self:
        """Make a network of dense layers with copies of these weights and biases.

        Parameters
        ----------
        weights : list of arrays of shape (outputs, inputs)
            One for each layer, input side first. Arrays with one more axis in front make members.
        biases : list of arrays of shape (outputs,)
        activation, output, tf32, bf16, seed
            As for `MLP`.
        standardize : bool, default False
            If True, the weights are a start in scaled units, and the first fit learns a scaling around them.
        input_scale, target_scale : pair of arrays of shape (columns,), optional
            ``(mean, deviation)``, if the weights were trained on ``(values - mean) / deviation``. The network
            then takes and gives the unscaled values. `target_scale` needs an identity output.
        backend, device, dtype : optional
            By default they are those of the arrays.

        Returns
        -------
        MLP

        Raises
        ------
        TypeError, ValueError
            If the shapes do not fit together, or a value is not finite.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.5]]).predict([[3, 1]]).tolist()
        [[5.5]]
        """
        given, sizes, found, own_dtype = parameters.read_weights(weights, biases)
        first = given["weights.0"]
        layers = stack_of_layers(check_sizes(sizes), activation)
        members = first.shape[0] if first.ndim == 3 else None
        architecture = make_architecture(sizes[0], layers, output, own_dtype, members, tf32, bf16)
        check_formulas(architecture, {}, found)
        scaling = parameters.read_scaling(architecture, standardize, input_scale, target_scale)
        network = cls._assemble(
            architecture, found, State(given, _seed(seed), scaling, is_unseeded=seed is None)
        )
        return network if backend is device is dtype is None else network.to(backend, device, dtype=dtype)

    def to(
        self, backend: str | Namespace | None = None, device: Any = None, *, dtype: FloatName | Any = None
    ) -> Self:
        """Make a copy on another backend or device, or in another dtype. It trains on as this one would.

        Parameters
        ----------
        backend, device, dtype : optional
            As for `MLP`. By default they stay the same, but a named backend takes its current device.

        Returns
        -------
        MLP

        Raises
        ------
        ValueError
            If the device lacks the dtype, a value overflows it, or cancellation would spoil the outputs.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([3, 8, 1]).to(dtype="float64").dtype
        'float64'
        """
        architecture, found = self._model.architecture, self._model.backend
        if backend is not None or device is not None:
            found = backends.find(found.xp if backend is None else backend, device)
        name = found.float_name(self.dtype if dtype is None else dtype)
        with np.errstate(over="ignore"):
            state = self._model.state.moved(lambda array: found.copy(array, name))
        if name != self.dtype:
            architecture, state = architecture.replace(dtype=name), state._replace(run=None, is_drawn=False)
            if name == "float32":
                parameters.require_finite(state.arrays, found, "this network's parameters or optimizer state")
                parameters.require_no_cancellation(self._model)
        return self._assemble(architecture, found, state)

    def member(self, index: int) -> Self:
        """Make a copy of one member, as a network without members.

        Parameters
        ----------
        index : int

        Returns
        -------
        MLP

        Raises
        ------
        IndexError, ValueError
            If there is no such member, or there are none.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([3, 8, 1], members=4).member(0).weights[0].shape
        (8, 3)
        """
        count, backend = self._require_members(), self._model.backend
        if not -count <= arguments.integer("index", index, at_least=-count) < count:
            raise IndexError(f"there is no member {index} among {count}")
        state = self._model.state.moved(lambda array: backend.copy(array[int(index), ...]))
        architecture = self._model.architecture.replace(members=None)
        return self._assemble(architecture, backend, state._replace(diverged=(), run=None))

    def _require_members(self) -> int:
        if self.members is None:
            raise ValueError("this network has no members: make it with MLP(..., members=K)")
        return self.members

    @property
    def members(self) -> int | None:
        """The number of networks in the ensemble, or None for a single one."""
        return self._model.architecture.members

    @property
    def diverged(self) -> tuple[int, ...]:
        """The members that failed in the last fit, and that the average leaves out."""
        return self._model.state.diverged

    @property
    def sizes(self) -> tuple[int, ...]:
        """The number of inputs, and then of the outputs of each layer that has weights."""
        return self._model.architecture.sizes

    @property
    def layers(self) -> tuple[Layer, ...]:
        """The layers, as `from_layers` takes them."""
        return self._model.architecture.layers

    @property
    def activations(self) -> tuple[str, ...]:
        """The name of each hidden activation. As an argument, a name brings its settings along."""
        return tuple(activation.as_name() for activation in self._model.architecture.activations)

    @property
    def output(self) -> str:
        """The name of the output function."""
        return self._model.architecture.output.name

    @property
    def dtype(self) -> str:
        """The parameters' dtype, "float32" or "float64"."""
        return self._model.architecture.dtype

    @property
    def tf32(self) -> bool:
        """Whether the matmuls of dense layers may round their operands to TF32. It can be set."""
        return self._model.architecture.tf32

    @tf32.setter
    def tf32(self, allowed: bool) -> None:
        self._allow_rounding("tf32", allowed)

    @property
    def bf16(self) -> bool:
        """Whether the matmuls of dense layers may round their operands to bfloat16. It can be set."""
        return self._model.architecture.bf16

    @bf16.setter
    def bf16(self, allowed: bool) -> None:
        self._allow_rounding("bf16", allowed)

    @_changes_network
    def _allow_rounding(self, name: str, allowed: bool) -> None:
        self._model.set_architecture(
            self._model.architecture.replace(**{name: arguments.flag(name, allowed)})
        )
        self._evaluators = {}

    @property
    def backend(self) -> str:
        """The name of the array library that holds the parameters."""
        return self._model.backend.name

    @property
    def device(self) -> Any:
        """The backend's device that holds the parameters."""
        return self._model.backend.device

    @property
    def weights(self) -> list[Array]:
        """Copies of each dense layer's W, of shape (outputs, inputs), input side first.

        The scaling is folded into the first and the last layer, where those are dense, so that they take and
        give your own units. With members, each array has their axis in front.
        """
        return self._weights_and_biases()[0]

    @property
    def biases(self) -> list[Array]:
        """Copies of each dense layer's c, of shape (outputs,), in the units of `weights`."""
        return self._weights_and_biases()[1]

    def _weights_and_biases(self) -> tuple[list[Array], list[Array]]:
        model = self._model
        with model.backend.computing():
            return parameters.as_lists(model, parameters.in_user_units(model), model.backend, copies=True)

    @property
    def parameters(self) -> dict[str, Array]:
        """Copies of the parameters of all layers, by name, as training sees them: in scaled units.

        A name is the layer's own, numbered through the network, as in ``"weights.0"`` and ``"gains.1"``.
        """
        return {name: self._model.backend.copy(array) for name, array in self._model.state.parameters.items()}

    @_changes_network
    def set_weights(self, weights: Sequence[Array], biases: Sequence[Array]) -> None:
        """Replace the dense layers' weights and biases. The scaling stays; the optimizer state is dropped.

        Parameters
        ----------
        weights, biases : list of arrays
            In the shapes and units of the attributes `weights` and `biases`. They are copied.

        Raises
        ------
        ValueError
            If a shape is wrong, a value is not finite, or the first fit has yet to learn the scaling.

        Examples
        --------
        >>> import anymlp
        >>> net = anymlp.MLP([2, 1], standardize=False)
        >>> net.set_weights([[[2.0, -1.0]]], [[0.5]])
        >>> net.predict([[3, 1]]).tolist()
        [[5.5]]
        """
        with self._model.backend.computing(waits=True):
            state = parameters.with_weights(self._model, weights, biases, repr(self))
        self._require_scaling("set_weights")
        self._replace_parameters(state)

    @_changes_network
    def set_parameters(self, values: Mapping[str, Array]) -> None:
        """Replace some parameters, or all. The optimizer state is dropped.

        Parameters
        ----------
        values : dict of arrays
            With names, shapes and units as in `parameters`. They are copied.

        Raises
        ------
        ValueError
            If a name or shape is wrong, a value is not finite, or the first fit has yet to learn the scaling.

        Examples
        --------
        >>> import anymlp
        >>> net = anymlp.MLP([3, 2, 1], layer_norm=True, standardize=False)
        >>> net.set_parameters({"gains.0": [[0.5, 0.5]]})
        """
        with self._model.backend.computing(waits=True):
            state = parameters.with_parameters(self._model, values)
        self._require_scaling("set_parameters")
        self._replace_parameters(state)

    @_changes_network
    def copy_from(self, other: "MLP", share: float = 1.0) -> None:
        """Take over another network's function, or move a share of the way to it, as a target network does.

        This network gets the other's scaling and column names, and drops its own optimizer state. If the
        scalings differ, its weights are first restated in the other's units, at each end that is dense.

        Parameters
        ----------
        other : MLP
            A network with the same layers, output and members, on any backend and in either dtype.
        share : float, default 1
            Each parameter p becomes ``p + share * (other's - p)``.

        Raises
        ------
        TypeError, ValueError
            If `other` is no such network, `share` is not between 0 and 1, or a share below 1 would mix hash
            grids over different boxes. The network is unchanged.

        Examples
        --------
        >>> import anymlp
        >>> target, net = (anymlp.MLP.from_weights([[[w]]], [[0.0]]) for w in (1.0, 5.0))
        >>> target.copy_from(net, share=0.25)
        >>> target.predict([[1]]).tolist()
        [[2.0]]
        """
        if not isinstance(other, MLP):
            raise TypeError(f"other must be an anymlp.MLP, not {type(other).__name__}")
        share = arguments.real("share", share, at_least=0, at_most=1)
        with self._model.backend.computing(waits=True):
            self._model.state = copying.moved_towards(self._model, other._model, share)

    def _replace_parameters(self, state: State) -> None:
        self._model.state = state._replace(solver=None, diverged=(), run=None, is_drawn=False)

    def _require_scaling(self, purpose: str) -> None:
        """Raise unless the scaling is fixed. Until then, the first fit will change what the weights mean."""
        architecture, scaling = self._model.architecture, self._model.state.scaling
        if scaling is not None and architecture.grid and not scaling.inputs:
            raise ValueError(
                f"{purpose} needs the grid's box: fit the network first, or give HashGrid(box=...)"
            )
        if scaling is None:
            raise ValueError(
                f"{purpose} needs a network whose scaling is settled: fit it first, or make it with "
                "standardize=False or from_weights"
            )

    @_changes_network
    @online.with_shortcut
    def fit(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | Loss | None = None,
        solver: str | Solver | None = None,
        epochs: int = DEFAULT_EPOCHS,
        batch_size: int | None = 128,
        shuffle: bool = True,
        reduction: Reduction = "mean",
        sample_weight: Any = None,
        target_weight: Any = None,
        gradients: Any = None,
        gradient_weight: Any = None,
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
        engine: EngineName = "auto",
        checkpoint: PathLike | None = None,
        comm: Any = None,
    ) -> History:
        """Train the network.

        A second fit goes on from the weights, the scaling and the random stream, and from the optimizer
        state if its solver is of the same kind.

        Parameters
        ----------
        X : array-like of shape (rows, inputs)
            An array, list, frame, sparse matrix or file-backed array.
        y : array-like of shape (rows, outputs) or (rows,)
            The targets or, for a softmax or several sigmoid outputs, class labels from 0.
        loss : str or Loss, optional
            By default it is "cross_entropy" for softmax, "poisson" for exp, and else "squared_error". The
            other names are "absolute_error", "huber", "quantile", "binary_cross_entropy" and, for exp,
            "gamma" and "tweedie".
        solver : str, GradientSolver or SearchSolver, optional
            The optimizer, by default ``Adam(1e-3)``. "adam", "sgd", "muon", "lbfgs" and "lm" stand for one
            with its defaults. For the last two, an epoch is one iteration over all rows.
        epochs : int, default 100
            If this default ends a fit of few steps while the loss is still falling, a warning says so.
        batch_size : int or None, default 128
            None takes all rows in each step.
        shuffle : bool, default True
            Whether each epoch takes the rows in a new order.
        reduction : {"mean", "sum"}, default "mean"
            What a step makes of its rows' losses.
        sample_weight : array-like of shape (rows,) or (rows, members), optional
        target_weight : array-like of shape (outputs,) or (rows, outputs), optional
            A factor on each term of the loss. A target of weight 0 is left out of the loss and the scaling,
            and may be NaN; y is then read whole into the host's memory. Each output needs a term of its own,
            which a softmax lacks.
        gradients : array-like of shape (rows, outputs, inputs), or (rows, inputs) for one output, optional
            The derivatives of y by X, in your own units, for `jacobian` to match. Their squared error is
            added to the loss, with a weight that balances it against the values in any units. Use a smooth
            activation, such as "tanh": the derivatives of a relu network are steps.
        gradient_weight : float or array-like, optional
            A further factor on each derivative's squared error, broadcast to the shape of `gradients`. A
            derivative of weight 0 is left out, and may be NaN. By default each has its output's
            `target_weight`.
        l2 : float or list of float, default 0
            Adds ``l2 / 2 * ΣW²`` to the mean loss, both in scaled units. Members can have one each.
        dropout : float or list of float, default 0
            The share of hidden units to drop, or one for each hidden layer or `Dropout` layer.
        input_rates : array-like of shape (inputs,) or (members, inputs), optional
            A factor on the learning rate of each input's weights. 0 leaves them only their weight decay.
        validation : tuple, dict, float or array-like of bool, optional
            ``(X, y)``, with sample_weight and target_weight after them if wished; or the rows to hold out, as
            a share or as booleans. Booleans of shape (rows, members) give each member its own fold. A dict
            takes the names of this call's data: ``dict(X=X, y=y, gradients=dy)``.
        rescale : bool, default False
            Whether a later fit adds its rows to the scaling's statistics, as a stream of data needs. A
            trained network's function stays the same when its scaling changes.
        patience : int, optional
            Stop after this many epochs in which the validation loss, or else the training loss, has not
            improved, and keep the best epoch's weights.
        min_improvement : float, default 0
            The fall of the loss that counts as an improvement.
        time_limit : float, optional
            In seconds. "lbfgs" and "lm" check it between iterations.
        callback : callable, optional
            It gets the `History` after each epoch, and stops the fit by returning True.
        progress : bool, optional
            Whether to show a bar. By default only long fits do, on a terminal or in a notebook.
        engine : {"auto", "compiled", "array"}, default "auto"
            "auto" takes the compiled engine wherever it can be used.
        checkpoint : str or PathLike, optional
            A file that the fit saves itself to. The same call goes on from it after any crash.
        comm : mpi4py communicator, optional
            Each rank passes its own rows, and `batch_size` counts those of all ranks.

        Returns
        -------
        History

        Raises
        ------
        TypeError, ValueError
            If an argument is wrong, as when the data has NaN or a wrong shape. The network is unchanged.
        DivergenceError
            If the loss stops being finite. The network keeps its last finite weights.
        KeyboardInterrupt
            On Ctrl-C. The network keeps its last finished step, and the exception's `result` is the `History`
            so far.

        Notes
        -----
        A fit takes up to 2³¹ - 1 rows.

        The first fit scales each column by its mean and deviation, but a nearly constant one so that no value
        lies more than 16 from 0. If 64 or more columns are 0 in over nine rows of ten, as word counts are,
        those are not centred, and share one factor that brings the largest to about 1. One that is 16 times
        larger or smaller gets a factor of its own. It does not matter whether the matrix is sparse or dense.

        A later fit updates the scaling by three rules:

        1. It adds its rows to a column's statistics while the column has been constant or has had fewer than
           100 rows, and always with `rescale`. Values more than 16 deviations out are clipped, if there is
           only one or they are under 1% of the rows. Beside a frozen first or last layer, the scale stays.
        2. Such a column gets a new scale when it first varies, or when its mean or deviation has moved by a
           tenth of a deviation.
        3. The weights change with the scale, so the network computes the same function. But an output whose
           target was constant moves to the new mean. And a network that has had at most 100 steps, or fewer
           than 10 rows, keeps its scaled weights instead, if they give the lower loss on the new rows.

        Examples
        --------
        >>> import anymlp
        >>> import numpy as np
        >>> X = np.random.default_rng(0).normal(size=(500, 2))
        >>> net = anymlp.MLP([2, 32, 1], seed=0)
        >>> history = net.fit(X, X[:, 0] * X[:, 1], solver=anymlp.Adam(0.01), validation=0.2, patience=10)
        >>> min(history.validation_loss) < 0.02
        True
        """
        settings, model = locals(), self._model
        given = Examples(X, y, sample_weight, target_weight, None, gradients, gradient_weight)
        # Under MPI, the arguments are checked once the ranks are connected, so that an error on one ends all.
        with connect(comm, model.backend) as communicator, model.backend.computing(waits=True):
            objective = self._objective(loss)
            options = Options.from_arguments(objective, settings)
            require_memory(model.architecture, model.backend, "train", _STATE_COPIES)
            try:
                return fit(model, objective, given, validation, options, communicator)
            except KeyboardInterrupt as interrupt:
                vars(interrupt).setdefault("result", History())  # training had not begun
                raise

    def _objective(self, loss: str | Loss | None) -> Objective:
        return Objective(self._model.architecture, make_loss(loss, self._model.architecture))

    def _engine(self, name: str) -> Engine:
        return self._model.engines[arguments.choice("engine", name, self._model.engines)]

    def predict(self, X: Any, *, engine: EngineName = "auto", check_finite: bool = True) -> Array:
        """Compute the network's outputs. With members, they are averaged.

        Parameters
        ----------
        X : array-like of shape (rows, inputs), or (inputs,) for one row
            An array of another library on the network's GPU is read where it lies.
        engine : {"auto", "compiled", "array"}, default "auto"
        check_finite : bool, default True
            Whether to refuse NaN and infinity, in X and in the outputs. Without the check, the outputs of
            such a row mean nothing, and a call on a GPU does not wait, so a CUDA graph can capture it.

        Returns
        -------
        array of shape (rows, outputs)
            In the kind of array that came in.

        Raises
        ------
        TypeError, ValueError
            If X has a wrong shape, other columns than in the fit, or a value that is not a finite number,
            or if a row's outputs overflow.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([2, 8, 3]).predict([[0.5, 1.0]]).shape
        (1, 3)
        """
        return self._model.read(self._evaluate, (inference.OUTPUTS, X, engine, check_finite))

    def logits(self, X: Any, *, engine: EngineName = "auto", check_finite: bool = True) -> Array:
        """Compute the last layer's z, before the output function. With members, it is averaged.

        Parameters
        ----------
        X, engine, check_finite
            As for `predict`.

        Returns
        -------
        array of shape (rows, outputs)

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_weights([[[1.0], [-1.0]]], [[0, 0]], output="softmax").logits([[3]]).tolist()
        [[3.0, -3.0]]
        """
        return self._model.read(self._evaluate, (inference.LOGITS, X, engine, check_finite))

    def predict_members(self, X: Any, *, engine: EngineName = "auto", check_finite: bool = True) -> Array:
        """Compute each member's outputs.

        Parameters
        ----------
        X, engine, check_finite
            As for `predict`.

        Returns
        -------
        array of shape (members, rows, outputs)

        Raises
        ------
        ValueError
            If the network has no members.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([2, 8, 3], members=4).predict_members([[0.5, 1.0]]).shape
        (4, 1, 3)
        """
        self._require_members()
        by_rows = self._model.read(self._evaluate, (inference.MEMBER_OUTPUTS, X, engine, check_finite))
        return backends.of(by_rows).xp.permute_dims(by_rows, (1, 0, 2))

    def jacobian(self, X: Any, *, engine: EngineName = "auto", check_finite: bool = True) -> Array:
        """Compute the derivative of each of `predict`'s outputs by each input.

        Parameters
        ----------
        X, engine, check_finite
            As for `predict`.

        Returns
        -------
        array of shape (rows, outputs, inputs)

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.5]]).jacobian([[3, 1]]).tolist()
        [[[2.0, -1.0]]]
        """
        return self._model.read(self._evaluate, (inference.JACOBIAN, X, engine, check_finite))

    def hessian(self, X: Any, *, engine: EngineName = "auto", check_finite: bool = True) -> Array:
        """Compute the second derivatives of each of `predict`'s outputs by the inputs.

        They are exact up to rounding. A piecewise linear activation, such as "relu", adds nothing to them,
        and gives a warning.

        Parameters
        ----------
        X, engine, check_finite
            As for `predict`.

        Returns
        -------
        array of shape (rows, outputs, inputs, inputs)

        Raises
        ------
        TypeError, ValueError
            If X is wrong, as for `predict`, or a layer or activation of your own uses an operation that
            cannot be differentiated.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.0]], output="exp").hessian([[1, 2]]).tolist()
        [[[[4.0, -2.0], [-2.0, 1.0]]]]
        """
        if inference.HESSIAN.name not in self._evaluators:  # in the first call only
            advice.warn_of_piecewise_linear(self._model, "it adds nothing to the Hessian")
        return self._model.read(self._evaluate, (inference.HESSIAN, X, engine, check_finite))

    def _evaluate(self, state: State, call: tuple[Query, Any, str, bool]) -> Array:
        backend, (query, X, engine, check_finite) = self._model.backend, call
        checks = check_finite is True or arguments.flag("check_finite", check_finite)
        if type(X) is np.ndarray and backend.is_numpy:
            evaluator = self._evaluators.get(query.name)
            if evaluator is None or evaluator.state is not state:  # spares one row the time of a call
                evaluator = self._evaluator(state, query)
            if (found := evaluator.again(X, engine, checks)) is not None:
                return found
        if not query.by_output and backends.tracks_gradient(X):
            raise TypeError(
                f"X requires a gradient, but PyTorch's autograd cannot see into anymlp: {USE_JACOBIAN}. "
                "For the values alone, pass X.detach()"
            )
        with backend.active():
            if backend.is_cupy and backend.holds(view := backends.as_cupy(X)):
                found = self._evaluate_on_gpu(state, query, view, engine, checks)
                return backends.of(X).take_back(found) if view is not X and backends.is_foreign(X) else found
            if backend.is_capturing():
                raise RuntimeError("a capture needs X on the network's GPU")
            evaluator = self._evaluator(state, query)
            return evaluator(self._engine(engine), self._open(state, X), checks=checks)[0][0]

    def _evaluate_on_gpu(self, state: State, query: Query, X: Array, engine: str, checks: bool) -> Array:
        """Evaluate rows that are on the GPU. Without `checks`, the work is only queued, or captured."""
        backend = self._model.backend
        if backend.is_capturing():
            if checks:
                raise RuntimeError("a capture cannot wait for the check of X: pass check_finite=False")
            evaluator, kept = self._evaluator(state, query), self._captured
            with backend.keeping_memory(kept):
                return evaluator(self._engine(engine), self._open(state, X), checks=False, used=kept)[0][0]
        evaluator = self._evaluator(state, query)
        if (found := evaluator.again(X, engine, checks)) is None:
            (found,), _ = evaluator(self._engine(engine), self._open(state, X), checks=checks)
        if not checks:
            evaluator.queued.note()
        return found

    def _evaluator(self, state: State, query: Query) -> Evaluator:
        evaluator = self._evaluators.get(query.name)
        if evaluator is None or evaluator.state is not state:
            with self._model.backend.active():
                self._evaluators[query.name] = evaluator = Evaluator(self._model, state, query, evaluator)
        return evaluator

    def _open(self, state: State, X: Any) -> InputArray:
        return open_inputs(X, self._model.architecture, self._model.backend, state.columns)

    def trace(
        self, X: Any, y: Any = None, *, loss: str | Loss | None = None, engine: EngineName = "auto"
    ) -> list[LayerTrace]:
        """Show what each dense layer computes for each row: z, a and, given targets, δ = dE/dz.

        All are in the units of `weights`. So with only dense layers and activations, the gradient of E by a
        layer's W is ``delta.T @ x``, where x is the `a` of the layer before. The `a` of the last hidden layer
        is an embedding of the rows.

        Parameters
        ----------
        X : array-like of shape (rows, inputs)
        y : array-like, optional
            Targets or labels, as for `fit`.
        loss : str or Loss, optional
            As for `fit`. E is its sum over the rows, in your own units.
        engine : {"auto", "compiled", "array"}, default "auto"

        Returns
        -------
        list of LayerTrace
            One for each dense layer, input side first.

        Raises
        ------
        TypeError, ValueError
            If X or y is wrong, as for `fit`.

        Examples
        --------
        >>> import anymlp
        >>> net = anymlp.MLP.from_weights([[[2.0], [-1.0]], [[1.0, 1.0]]], [[0, 0], [0]])
        >>> hidden, last = net.trace([[3]], [5])
        >>> hidden.z.tolist(), hidden.a.tolist(), last.delta.tolist(), hidden.delta.tolist()
        ([[6.0, -3.0]], [[6.0, 0.0]], [[1.0]], [[1.0, 0.0]])
        """
        objective = self._objective(loss)
        with self._model.backend.computing():
            if y is None:
                x = self._open(self._model.state, X)
                return inference.trace(self._model, self._engine(engine), objective, x, None)
            examples = self._check(Examples(X, y), objective)
            return inference.trace(self._model, self._engine(engine), objective, examples.x, examples.y)

    def _check(self, given: Examples[Any], objective: Objective) -> Examples[InputArray]:
        return check_examples(given, objective, self._model.backend, self._model.state.column_names)

    def loss_and_gradient(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | Loss | None = None,
        reduction: Reduction = "mean",
        sample_weight: Any = None,
        target_weight: Any = None,
        l2: float = 0.0,
        engine: EngineName = "auto",
    ) -> tuple[Any, list[Array], list[Array]]:
        """Compute the loss, and its derivatives by `weights` and by `biases`, all in your own units.

        Parameters
        ----------
        X, y, loss, reduction, sample_weight, target_weight, engine
            As for `fit`.
        l2 : float, default 0
            Adds ``l2 / 2 * ΣW²`` to the mean loss. Unlike in `fit`, both are in your own units.

        Returns
        -------
        loss : float, or ndarray of shape (members,)
        by_weights, by_biases : list of arrays
            Shaped like `weights` and `biases`.

        Raises
        ------
        TypeError, ValueError
            If an argument is wrong, as for `fit`, or a built-in loss or its gradient overflows float32.

        Examples
        --------
        >>> import anymlp
        >>> net = anymlp.MLP.from_weights([[[2.0]]], [[0.0]])
        >>> loss, by_weights, by_biases = net.loss_and_gradient([3], [5])
        >>> loss, by_weights[0].tolist(), by_biases[0].tolist()
        (0.5, [[3.0]], [1.0])
        """
        l2 = arguments.real("l2", l2, at_least=0)
        with self._model.backend.computing():
            given = Examples(X, y, sample_weight, target_weight)
            value, (by_weights, by_biases) = self._loss_and_gradient(given, loss, reduction, l2, engine)
            return value, by_weights, by_biases

    def parameter_gradients(
        self,
        X: Any,
        y: Any,
        *,
        loss: str | Loss | None = None,
        reduction: Reduction = "mean",
        sample_weight: Any = None,
        target_weight: Any = None,
        engine: EngineName = "auto",
    ) -> tuple[Any, dict[str, Array]]:
        """Compute the loss in your own units, and its derivatives by `parameters`, for layers of any kind.

        Parameters
        ----------
        X, y, loss, reduction, sample_weight, target_weight, engine
            As for `fit`.

        Returns
        -------
        loss : float, or ndarray of shape (members,)
        gradients : dict of arrays
            With the names and shapes of `parameters`, except for constants.

        Raises
        ------
        TypeError, ValueError
            If an argument is wrong, as for `fit`, or a built-in loss or its gradient overflows float32.

        Examples
        --------
        >>> import anymlp
        >>> loss, gradients = anymlp.MLP([1, 2, 1], layer_norm=True).parameter_gradients([3], [5])
        >>> gradients["gains.0"].shape
        (1, 2)
        """
        with self._model.backend.computing():
            given = Examples(X, y, sample_weight, target_weight)
            return self._loss_and_gradient(given, loss, reduction, None, engine)

    def _loss_and_gradient(
        self, given: Examples[Any], loss: str | Loss | None, reduction: str, l2: float | None, engine: str
    ) -> tuple[Any, Any]:
        """Return the loss and its gradient: by the weights and biases, or without `l2` by the parameters."""
        objective, reduction = self._objective(loss), arguments.choice("reduction", reduction, REDUCTIONS)
        model, examples = self._model, self._check(given, objective)
        value, gradient = gradients.loss_and_gradient(
            model, self._engine(engine), objective, examples, reduction, l2
        )
        caller = examples.x.caller_backend
        if l2 is None:
            found: Any = {name: caller.take_back(array) for name, array in gradient.items()}
        else:
            found = parameters.as_lists(model, gradient, caller, copies=False)
        gradients.require_no_overflow(model, objective, examples.x, value, found)
        return value, found

    def backward(
        self, X: Any, output_gradient: Any, *, solver: str | Solver | None = None, engine: EngineName = "auto"
    ) -> Array:
        """Pass a gradient back from the outputs to the inputs, so that this network can feed any formula.

        Parameters
        ----------
        X : array-like of shape (rows, inputs)
        output_gradient : array-like of shape (rows, outputs)
            The derivative of your own E by ``predict(X)``.
        solver : str or GradientSolver, optional
            If it is given, the network also takes one step down the gradient of E. A schedule then counts
            the steps that this kind of solver has taken, so it cannot be one that needs their total, as
            `CosineDecay` does. Nor can the solver average.
        engine : {"auto", "compiled", "array"}, default "auto"

        Returns
        -------
        array of shape (rows, inputs)
            dE/dX, before any step.

        Raises
        ------
        TypeError, ValueError
            If an argument is wrong, or a step is asked of members, or before the first fit has learned the
            scaling.
        DivergenceError
            If the step would make the weights NaN or infinite. The network is unchanged.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_weights([[[2.0, -1.0]]], [[0.5]]).backward([[3, 1]], [[10]]).tolist()
        [[20.0, -10.0]]
        """
        if solver is not None:
            return self._backward_with_step(X, output_gradient, solver, engine)
        return self._model.read(self._pass_back, (X, output_gradient, engine))

    def _pass_back(self, state: State, call: tuple[Any, Any, str]) -> Array:
        X, output_gradient, engine = call
        with self._model.backend.computing():
            x, grad = self._open_with_gradient(state, X, output_gradient)
            return self._evaluator(state, inference.BACKWARD)(self._engine(engine), x, grad)[0][0]

    @_changes_network
    def _backward_with_step(self, X: Any, output_gradient: Any, solver: str | Solver, engine: str) -> Array:
        model, call = self._model, (engine, solver if type(solver) is str else type(solver))
        if type(kept := model.single_step) is gradients.BackwardStep and kept.call == call:
            with model.backend.active():
                if (by_inputs := kept.again(model, X, output_gradient, solver)) is not None:
                    return by_inputs
        chosen = self._engine(engine)
        model.end_single_steps()
        with model.backend.computing(waits=True):
            x, grad = self._open_with_gradient(model.state, X, output_gradient)
            if self.members:
                raise ValueError("a step of backward needs a network without members")
            self._require_scaling("a step")
            rule = gradients.find_gradient_solver(solver, model.architecture)
            # This refuses derivatives that are too small.
            evaluator = self._evaluator(model.state, inference.BACKWARD_WITH_GRADIENT)
            if (by_inputs := gradients.step_on_one_batch(model, chosen, rule, x, grad, call)) is not None:
                return by_inputs
            try:
                (by_inputs,), gradient = evaluator(chosen, x, grad)
            except inference.ResultNotFinite as error:
                raise DivergenceError(str(error)) from None
            assert gradient
            model.state = gradients.descend(model, chosen, gradient, rule)
        return by_inputs

    def _open_with_gradient(
        self, state: State, X: Any, output_gradient: Any
    ) -> tuple[InputArray, InputArray]:
        x, outputs = self._open(state, X), self._model.architecture.outputs
        grad = open_beside(x, "output_gradient", output_gradient, self._model.backend)
        if grad.width != outputs:
            raise ValueError(
                f"{grad.name} must have the shape {(x.rows, outputs)}, not {(grad.rows, grad.width)}"
            )
        grad.require_finite(self.dtype)
        return x, grad

    def save(self, path: PathLike, *, solver_state: bool = True) -> None:
        """Write the network to one safetensors file, atomically. `anymlp.load` opens it.

        Parameters
        ----------
        path : str or PathLike
        solver_state : bool, default True
            Whether to keep the optimizer state. Without Adam's, the file is about a third the size.

        Raises
        ------
        OSError
            If the path cannot be written. An earlier file there is unchanged.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([3, 8, 1]).save("model.safetensors")
        """
        container.write(path, self._contents(solver_state))

    def _contents(self, solver_state: bool) -> Contents:
        model = self._model
        state = (
            model.state if arguments.flag("solver_state", solver_state) else model.state._replace(solver=None)
        )
        return network_contents(model.architecture, model.backend, state)

    def to_dict(self, *, solver_state: bool = True) -> dict[str, Any]:
        """Return all that `save` writes, for a file or a store of your own. `from_dict` takes it back.

        Parameters
        ----------
        solver_state : bool, default True
            Whether to keep the optimizer state.

        Returns
        -------
        dict
            The format's ``"version"``, anymlp's ``"release"``, the ``"content"`` as JSON data, and the
            ``"tensors"``, a dict of NumPy arrays.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP.from_dict(anymlp.MLP([3, 8, 1]).to_dict()).sizes
        (3, 8, 1)
        """
        return container.to_dict(self._contents(solver_state))

    @classmethod
    def from_dict(
        cls,
        saved: Mapping[str, Any],
        backend: str | Namespace = "numpy",
        device: Any = None,
        *,
        activations: Iterable[Activation] = (),
        layers: Iterable[OwnLayer] = (),
    ) -> Self:
        """Make a network from what `to_dict` has returned, in this release or an earlier one.

        Parameters
        ----------
        saved : dict
        backend, device, activations, layers
            As for `anymlp.load`.

        Returns
        -------
        MLP

        Raises
        ------
        ValueError
            If it is of a newer format, or needs a formula of yours that is not given.

        Examples
        --------
        See `to_dict`.
        """
        found, own = backends.find(backend, device), check_own_formulas(activations, layers)
        return cls._assemble(*_read(container.from_dict(saved), found, *own))

    def to_onnx(self, path: PathLike, *, input_dtype: FloatName | Any = None) -> None:
        """Write `predict` as an ONNX model from "X" to "y", for any number of rows, scaling included.

        Parameters
        ----------
        path : str or PathLike
        input_dtype : {"float32", "float64"}, optional
            By default it is the network's, or float64 if a column's offset is too large for float32.

        Raises
        ------
        ImportError
            If the package onnx is missing.
        ValueError
            If a formula of your own cannot be recorded, or uses an operation that ONNX lacks.

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([3, 8, 1]).to_onnx("model.onnx")
        """
        try:
            exported = to_onnx(*prediction_graph(self._model, input_dtype))
        except NotCompilable as error:
            raise ValueError(f"this network cannot be exported to ONNX: {error}") from error
        container.replace_file(path, exported)

    def to_c(self, path: PathLike, *, name: str = "model", input_dtype: FloatName | Any = None) -> None:
        """Write `predict` as one C99 file that defines ``void name(const T *x, T *y)``, for one row.

        The file needs only libm, allocates nothing and keeps no state. Scaling is included.

        Parameters
        ----------
        path : str or path-like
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

        Examples
        --------
        >>> import anymlp
        >>> anymlp.MLP([3, 8, 1]).to_c("surrogate.c", name="surrogate")
        """
        if input_dtype is None:
            input_dtype = exact_dtype(
                self._model.architecture.input_dtype, *(self._model.state.scaling or ())
            )
        try:
            source = to_c(*prediction_graph(self._model, input_dtype), name)
        except NotCompilable as error:
            raise ValueError(f"this network cannot be exported to C: {error}") from error
        container.replace_file(path, source.encode())

    def __repr__(self) -> str:
        architecture, names = self._model.architecture, list(self.activations)
        if architecture.is_sizes_only:
            activation = f"activation={names[0] if len(set(names)) == 1 else names!r}, " if names else ""
            start = f"MLP({list(self.sizes)}, {activation}"
        else:
            start = f"MLP.from_layers({architecture.inputs}, {list(self.layers)}, "
        members = f"members={self.members}, " if self.members else ""
        return f"{start}output={self.output!r}, {members}backend={self.backend!r}, dtype={self.dtype!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        duplicate, architecture = self.to(), self._model.architecture
        if architecture.guards:  # a user's layers are mutable, so the copy needs its own
            duplicate._model.set_architecture(architecture.replace(layers=copy.deepcopy(self.layers, memo)))
        return duplicate

    def __getstate__(self) -> dict[str, Any]:
        """Pickle what a saved file holds, so that a pickle too opens in later releases."""
        architecture, address = self._model.architecture, self._model.backend.address()
        given = [each.given for each in architecture.guards]
        activations, layers = ([f for f in given if isinstance(f, kind)] for kind in (Activation, Layer))
        contents = self._contents(solver_state=True)
        return container.to_pickle(container.Pickled(contents, address, activations, layers))

    def __setstate__(self, envelope: dict[str, Any]) -> None:
        contents, address, activations, layers = container.from_pickle(envelope)
        backend = backends.find_again(address, contents.content["network"]["dtype"])
        self._set_up(*_read(contents, backend, activations, layers))


def _new_state(architecture: Architecture, backend: Backend, standardize: bool, seed: int | None) -> State:
    scaling = None if arguments.flag("standardize", standardize) else Scaling()
    if scaling is None and architecture.log_inputs:
        raise ValueError("layers with Log inputs need standardize=False: centred inputs have no logarithm")
    if scaling is not None and architecture.grid and architecture.grid.box:
        scaling = Scaling(box_scale(architecture.grid.box))
    require_memory(architecture, backend, "hold", copies=3)  # the values are drawn in float64
    number = _seed(seed)
    drawn = initial_parameters(architecture, functools.partial(random_stream, number, Stream.START))
    check_formulas(architecture, drawn, backend)
    return State(drawn, number, scaling, is_unseeded=seed is None, is_drawn=True).moved(backend.put)


def _read(
    contents: Contents, backend: Backend, activations: Sequence[Activation], layers: Sequence[OwnLayer]
) -> tuple[Architecture, Backend, State]:
    architecture, state = read_network(contents, activations, layers, backend)
    backend.float_name(architecture.dtype)
    return architecture, backend, state.moved(backend.put)


def _seed(seed: int | None) -> int:
    if seed is None:
        return int(np.random.default_rng().integers(2**63))
    return arguments.integer("seed", seed, at_least=0)
