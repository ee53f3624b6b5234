"""The guards of users' solvers."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments, trees
from ..backends import Array, Namespace, nan_unless_finite
from ..formulas.layers import ParameterSpec
from ..solvers.adam import Adam
from ..solvers.base import GradientSolver, ParameterState, Point, Problem, Scalars, SearchSolver
from ..solvers.lbfgs import LBFGS
from ..solvers.levenberg_marquardt import LevenbergMarquardt
from ..solvers.muon import Muon
from ..solvers.sgd import SGD
from .tracing import Digests, digest_of, trace

SOLVERS: dict[str, type[GradientSolver | SearchSolver]] = {
    "adam": Adam,
    "sgd": SGD,
    "muon": Muon,
    "lbfgs": LBFGS,
    "lm": LevenbergMarquardt,
}


def guard_solver(solver: Any) -> Any:
    """Return the solver, in a guard if it is a user's. A subclass of a built-in one is a user's."""
    if type(solver) in SOLVERS.values():
        return solver
    return (GuardedGradientSolver if isinstance(solver, GradientSolver) else GuardedSearchSolver)(solver)


def _forwarded(name: str) -> Any:
    """Make a property that reads the user's solver, whose settings a callback may change."""
    return property(lambda self: getattr(self.given, name))


class GuardedGradientSolver(GradientSolver):
    """A user's `GradientSolver`."""

    rate, weight_decay, average = map(_forwarded, ("rate", "weight_decay", "average"))
    max_norm, factors = map(_forwarded, ("max_norm", "factors"))
    refresh_every, _kind = map(_forwarded, ("refresh_every", "_kind"))
    _reads_only_scalars = False

    def __init__(self, given: GradientSolver) -> None:
        self.given = given

    def check(self) -> None:
        self.given.check()
        GradientSolver.check(self.given)  # the user's own need not call it

    def init(self, xp: Namespace, spec: ParameterSpec, parameter: Array) -> ParameterState:
        state, front = self.given.init(xp, spec, _copies(xp, parameter)), tuple(parameter.shape[:-2])
        if not isinstance(state, tuple) or not all(
            hasattr(a, "dtype") and a.dtype == parameter.dtype and tuple(a.shape[: len(front)]) == front
            for a in state
        ):
            raise ValueError(
                f"{self._kind}.init must return a tuple of arrays with the parameter's dtype"
                + (f", and with the axis of the {front[0]} members first" if front else "")
            )
        return state

    def scalars(self, rate: Any, step: NDArray[np.int64]) -> Scalars:
        found = self.given.scalars(rate, step)  # integers and NumPy's own floats would change a step's dtype
        return {name: np.asarray(n, float) if np.ndim(n) else float(n) for name, n in found.items()}

    def update(
        self, xp: Namespace, spec: ParameterSpec, gradient: Array, state: ParameterState, scalars: Scalars
    ) -> tuple[Array, ParameterState]:
        found: Any = self.given.update(xp, spec, _copies(xp, gradient), _copies(xp, state), scalars)
        if not (isinstance(found, tuple) and len(found) == 2):
            raise TypeError(f"{self._kind}.update must return the pair (change, state)")
        what = f"that {self._kind}.update gives {spec.name}"
        (change,) = _like(xp, found[:1], (gradient,), f"the change {what}")
        return change, _like(xp, found[1], state, f"the state {what}")

    def refresh(self, xp: Namespace, spec: ParameterSpec, state: ParameterState) -> ParameterState:
        found = self.given.refresh(xp, spec, _copies(xp, state))
        return _like(xp, found, state, f"the state that {self._kind}.refresh gives {spec.name}")

    def digests(
        self,
        specs: Mapping[str, ParameterSpec],
        state: Mapping[str, ParameterState],
        front: tuple[int, ...],
        digits: int,
    ) -> Digests:
        """Digest each parameter's `update`. `front` is the shape of any members."""
        names = list(self.scalars(1.0, np.ones(1, np.int64)))

        def digest(spec: ParameterSpec, shapes: list[tuple[int, ...]]) -> str | None:
            def update(xp: Namespace, gradient: Array, *arrays: Array) -> Any:
                scalars = dict(zip(names, arrays[len(shapes) :], strict=True))
                return self.given.update(xp, spec, gradient, arrays[: len(shapes)], scalars)

            return digest_of(trace(update, (*front, *spec.shape), *shapes, *[()] * len(names), digits=digits))

        return [digest(spec, [tuple(array.shape) for array in state[name]]) for name, spec in specs.items()]


class GuardedSearchSolver(SearchSolver):
    """A user's `SearchSolver`."""

    uses_gradient, check, _kind = map(_forwarded, ("uses_gradient", "check", "_kind"))

    def __init__(self, given: SearchSolver) -> None:
        self.given = given

    def step(self, problem: Problem, point: Point) -> Point:
        xp, kind = problem.xp, self._kind
        w, memory = _copies(xp, (point.w, point.memory))
        found = self.given.step(problem, point._replace(w=w, memory=memory, scalars={**point.scalars}))
        if not (
            isinstance(found, Point)
            and isinstance(found.memory, tuple | list)
            and all(getattr(vector, "shape", None) == w.shape for vector in (found.w, *found.memory))
        ):
            raise TypeError(f"{kind}.step must return an anymlp.Point whose vectors are like point.w")
        if found.loss is Point._field_defaults["loss"]:
            raise TypeError(
                f"{kind}.step must return a point with its loss, as in anymlp.Point(w, loss=loss)"
            )
        vectors = [xp.astype(each, w.dtype, copy=False) for each in (found.w, *found.memory)]
        loss = float(found.loss) + sum(float(nan_unless_finite(xp, each)) for each in vectors)
        for name, number in found.scalars.items() if math.isfinite(loss) else ():  # a file must hold them
            arguments.real(f"the scalar {name!r} of {kind}", float(number))
        return found._replace(w=vectors[0], memory=tuple(vectors[1:]), loss=loss)


def _copies(xp: Namespace, arrays: Any) -> Any:
    return trees.map_leaves(lambda array: xp.astype(array, array.dtype, copy=True), arrays)


def _like(xp: Namespace, found: Any, expected: ParameterState, what: str) -> ParameterState:
    """Give a user's arrays the expected dtypes. Raise if they have other shapes."""
    shapes = [tuple(array.shape) for array in expected]
    is_sequence = isinstance(found, tuple | list)
    has = [tuple(getattr(each, "shape", ["?"])) for each in found] if is_sequence else type(found)
    if has != shapes:
        raise ValueError(f"{what} must be arrays of the shapes {shapes}, not {has}")
    return tuple(xp.astype(new, old.dtype, copy=False) for new, old in zip(found, expected, strict=True))
