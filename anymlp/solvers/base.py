"""What a solver is. One kind follows the gradient of each batch, and the other searches with all rows."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .. import arguments
from ..backends import Array, Backend, Namespace
from ..distributed import Communicator
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters, ParameterSpec
from ..formulas.least_squares import Residuals
from ..formulas.losses import Loss
from ..formulas.objective import Examples, Scalar
from ..schemas import Saved, Schema
from .schedules import Rate

ParameterState = tuple[Array, ...]  # what a solver remembers about one parameter, such as Adam's moments
Scalars = Mapping[str, Scalar]
# The settings of all gradient solvers that older files lack, with the values that those imply.
ADDED_SETTINGS = {"average": False, "max_norm": None, "factors": None}


@dataclass
class GradientSolver(Saved, ABC):
    """An optimizer that takes a step for each batch. Subclass it, as a dataclass, for one of your own.

    A solver holds settings only. The network owns the optimizer state, saves it, and hands it to `update`.
    That is compiled with the rest of the step, so write it against the Array API namespace ``xp``, and count
    axes from the end: with members, every array has their axis in front.

    Parameters
    ----------
    rate : float, Schedule or callable, default 1e-3
        The learning rate, or a function from the number of the step to it. With members, it may be a list
        with an entry for each.
    weight_decay : float or list of float, default 0
        Each step also takes ``rate * weight_decay * w`` from each weight, as in AdamW.
    average : bool, default False
        Whether the network's parameters are a running average of those that the steps lead to. Step k moves
        it 8 / (k + 7) of the way, so it needs no horizon. Validation, early stopping and predictions use it.
    max_norm : float, optional
        A gradient that is longer than this is scaled down to it. Its length is the Euclidean norm over all
        trained parameters, in scaled units and with any L2 penalty. Each member is clipped on its own.
    factors : dict of float, optional
        Factors on the learning rate, by the names in `MLP.parameters`. A factor of 0 freezes a parameter: it
        keeps its bits, has no optimizer state, and is left out of the gradient and the L2 penalty. When one
        is trained again, the optimizer state starts afresh.

    Attributes
    ----------
    refresh_every : int or None
        If it is set, `refresh` is called at this interval, counted in the solver's steps.

    Examples
    --------
    >>> import anymlp
    >>> class SignDescent(anymlp.GradientSolver):
    ...     def update(self, xp, spec, gradient, state, scalars):
    ...         return -scalars["rate"] * xp.sign(gradient), state
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=SignDescent(0.01), epochs=2)
    """

    rate: Rate | Sequence[Rate] = 1e-3
    _: KW_ONLY
    weight_decay: float | Sequence[float] = 0.0
    average: bool = False
    max_norm: float | None = None
    factors: Mapping[str, float] | None = None

    refresh_every = None  # type: int | None
    _reads_only_scalars: ClassVar[bool] = True  # then one compiled step serves any settings
    _schema: ClassVar[Schema] = Schema("", "", weight_decay=0.0, **ADDED_SETTINGS)

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise if a setting is out of range. It is called again before each epoch, after any callback."""
        self.rate = arguments.each(self.rate, _check_rate)
        self.weight_decay = arguments.each(self.weight_decay, _check_decay)
        self.average = arguments.flag("average", self.average)
        if self.refresh_every is not None:
            arguments.integer("refresh_every", self.refresh_every)
        if self.max_norm is not None:
            arguments.real("max_norm", self.max_norm, at_least=1e-37)  # float32 must not round it to 0
        if self.factors is not None:
            if not isinstance(self.factors, Mapping):
                raise TypeError(f"factors must be a dict such as {{'weights.0': 0}}, not {self.factors!r}")
            for name, factor in self.factors.items():
                arguments.real(f"the factor of {name}", factor, at_least=0)

    @property
    def _form(self) -> Hashable:
        """The part of these shared settings that a compiled step depends on. Their numbers are its inputs."""
        factors = frozenset([(name, bool(f)) for name, f in self.factors.items()]) if self.factors else None
        return self.average, self.max_norm is None, factors

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        """Make one parameter's optimizer state, before the first step. By default it is empty.

        Parameters
        ----------
        xp : namespace
            The Array API namespace of the network's backend.
        spec : ParameterSpec
            The parameter's name, shape and role.
        parameter : array
            Its values, of shape ``spec.shape``, or ``(members, *spec.shape)``.

        Returns
        -------
        tuple of arrays
            Any number of any shapes, with the parameter's dtype and device, and any members' axis first.
        """
        return ()

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        """Work out the numbers that `update` needs for some steps, on the host and in float64.

        They are inputs of the compiled code, so they can change without a new compilation.

        Parameters
        ----------
        rate : float or ndarray
            The learning rate of all these steps, or of each.
        step : ndarray of int
            The number of each step, counted from 1 since the state was made.

        Returns
        -------
        dict
            Each value is one float, or an array that follows from `rate` and `step` entry by entry. By
            default the keys are ``"rate"`` and ``"step"``.
        """
        return {"rate": rate, "step": step}

    @abstractmethod
    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        """Compute one step for one parameter.

        Parameters
        ----------
        xp : namespace
            The Array API namespace to compute with.
        spec : ParameterSpec
            The parameter's name, shape and role.
        gradient : array
            The gradient of the batch's loss, with any L2 penalty, shaped like the parameter.
        state : tuple of arrays
            What `init`, or the last `update` or `refresh`, returned.
        scalars : dict
            This step's entry of each value from `scalars`.

        Returns
        -------
        change : array
            What to add to the parameter.
        state : tuple of arrays
            The new state, in the same shapes.
        """

    def refresh(self, xp: Namespace, spec: ParameterSpec, state: ParameterState) -> ParameterState:
        """Return one parameter's state after the costly work that `refresh_every` schedules.

        It runs on real arrays between compiled steps, so it may use ``xp.linalg`` and read values.

        Parameters
        ----------
        xp : namespace
            The Array API namespace of the network's backend.
        spec : ParameterSpec
            The parameter's name, shape and role.
        state : tuple of arrays
            The state after the last step.
        """
        return state


def _check_rate(rate: Any) -> Rate:
    return rate if callable(rate) else arguments.real("rate", rate, at_least=0)


def _check_decay(decay: Any) -> float:
    return arguments.real("weight_decay", decay, at_least=0)


class Problem(Protocol):
    """The training set and its loss, as a `SearchSolver` sees them: all trained parameters are one vector.

    Attributes
    ----------
    xp : namespace
        The Array API namespace of the vectors.
    rows : int
        The number of training rows, in all processes.
    evaluations : int
        How often this fit has evaluated the loss.

    Examples
    --------
    See `SearchSolver`.
    """

    xp: Namespace
    rows: int
    evaluations: int
    # What a solver needs that works on the rows themselves, as Levenberg-Marquardt does:
    backend: Backend
    architecture: Architecture
    comm: Communicator
    l2: float
    residuals: Residuals

    def loss(self, w: Array) -> float:
        """Return the mean loss without the L2 penalty.

        Parameters
        ----------
        w : array of shape (parameters,)
        """

    def loss_and_gradient(self, w: Array) -> tuple[float, Array]:
        """Return the mean loss with the L2 penalty, and its gradient, a vector like `w`.

        Parameters
        ----------
        w : array of shape (parameters,)
        """

    def unflatten(self, w: Array) -> Parameters:
        """Return the network's parameters by name, constants included.

        Parameters
        ----------
        w : array of shape (parameters,)
        """

    def flatten(self, arrays: Parameters) -> Array:
        """Return the vector that holds an array for each trained parameter.

        Parameters
        ----------
        arrays : dict of arrays
            By the parameters' names.
        """

    def batches(self, rows: int) -> Iterator[Examples[Array]]:
        """Make one pass over this process's rows, in scaled units.

        Parameters
        ----------
        rows : int
            The largest number of rows in a batch.
        """

    @property
    def target_count(self) -> int:
        """The number of targets whose weight is not 0, in all processes."""


class Point(NamedTuple):
    """Where a `SearchSolver` stands. `memory` and `scalars` are its state, and are saved with the network.

    Attributes
    ----------
    w : array of shape (parameters,)
        All trained parameters.
    memory : tuple of arrays like w
        Vectors to remember, such as past steps.
    scalars : dict of float
        Numbers to remember, such as a step length.
    loss : float
        The mean loss at `w`, with the L2 penalty. A step must give it. It is NaN before the first step.
    cache : object
        Anything that saves the next step some work. It is None at the start of a fit.
    stop_reason : str or None
        A reason to end the fit, such as ``"converged"``.

    Examples
    --------
    See `SearchSolver`.
    """

    w: Array
    memory: tuple[Array, ...] = ()
    scalars: Mapping[str, float] = MappingProxyType({})
    loss: float = math.nan
    cache: Any = None
    stop_reason: str | None = None


class SearchSolver(Saved, ABC):
    """An optimizer whose epoch is one iteration over all rows. Subclass it for one of your own.

    It holds settings only: the network owns the state. It takes no members, dropout or input rates.

    Attributes
    ----------
    uses_gradient : bool, default True
        Whether it calls `Problem.loss_and_gradient`, which is then compiled before the first step.

    Examples
    --------
    >>> import anymlp
    >>> class Backtracking(anymlp.SearchSolver):
    ...     def step(self, problem, point):
    ...         loss, gradient = problem.loss_and_gradient(point.w)
    ...         for length in (1, 0.1, 0.01):
    ...             w = point.w - length * gradient
    ...             if (lower := problem.loss_and_gradient(w)[0]) < loss:
    ...                 return anymlp.Point(w, loss=lower)
    ...         return anymlp.Point(point.w, loss=loss, stop_reason="stalled")
    >>> history = anymlp.MLP([1, 8, 1]).fit([[0], [1]], [0, 1], solver=Backtracking(), epochs=2)
    """

    uses_gradient: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.check()

    def check(self) -> None:
        """Raise if a setting is out of range. It is called again before each epoch, after any callback."""

    def check_task(self, architecture: Architecture, loss: Loss, l2: float) -> None:
        """Raise if it cannot train this network.

        Parameters
        ----------
        architecture : Architecture
            The network's form, with its ``parameter_count``.
        loss : Loss
            The fit's loss.
        l2 : float
            The fit's penalty.
        """

    @abstractmethod
    def step(self, problem: Problem, point: Point) -> Point:
        """Return a point with a lower loss, or the same one with a reason to stop.

        Give the reason ``"stalled"`` if no step helps. A smooth network is then reported to have converged.

        Parameters
        ----------
        problem : Problem
            The loss to minimise.
        point : Point
            What the last step returned, or the start.
        """
