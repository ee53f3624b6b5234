"""Identifies a user's code, for saved files, checkpoints and the cache of compiled steps.

A built-in formula is known by its settings, and a user's by the digest of its calls and constants. Samples of
its values stand in where it cannot be traced, or where a file holds nothing else. A solver's methods that run
as ordinary Python are known by the numbers that they read.
"""

import dis
import functools
import inspect
import math
import numbers
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import Any

import numpy as np

from .. import backends, trees
from ..backends import Array, Backend
from ..formulas.activations import Activation, BuiltInActivation
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.losses import BuiltInLoss, Loss, loss_gradient
from ..schemas import as_json
from ..solvers.base import ParameterState
from .guards import GuardedActivation, GuardedLayer, GuardedLoss
from .solvers import GuardedGradientSolver, guard_solver
from .tracing import ALL_DIGITS, SAVED_DIGITS, Digests, trace_on_rows

Fingerprint = dict[str, Any]  # JSON
_ACTIVATION_POINTS = np.array([[-3.0, -0.75, -0.125, 0.25, 1.0, 2.5, 9.0]])
_MAX_SETTING_LENGTH = 100
_FACTORS = (1, -1, 1e-3, 7, -7, 50, 1e3, -1e3, 1e6)  # on the points. Format 1 has only the first


def of_activation(activation: Activation, width: int, backend: Backend, like: Any = ()) -> Fingerprint:
    """Describe an activation of this width, in the form of the fingerprint `like` if one is given."""
    if isinstance(activation, BuiltInActivation):
        return {"name": activation.name, "settings": activation.settings}
    guarded = (
        activation if isinstance(activation, GuardedActivation) else GuardedActivation(activation, width)
    )
    if "samples" not in like and (found := trace_on_rows(guarded.given.value, [width])):
        return {"name": activation.name, "calls": found.digest}
    value = functools.partial(guarded.value, backend.xp)
    return {"name": activation.name, "samples": _samples(value, _ACTIVATION_POINTS[None], backend, "float32")}


def of_loss(loss: Loss, architecture: Architecture, backend: Backend, like: Any = ()) -> Fingerprint:
    if isinstance(loss, BuiltInLoss):
        return {"name": loss.name, "settings": loss.settings}
    assert isinstance(loss, GuardedLoss)
    if all(digests := loss.digests()) and "samples" not in like:
        return {"name": loss.name, "calls": digests}
    random = np.random.RandomState(0)
    points = [random.randint(1, 32, (4, width)) / 16 for width in loss.widths]
    gradient = functools.partial(loss_gradient, backend.xp, loss)
    return {"name": loss.name, "samples": _samples(gradient, points, backend, architecture.dtype)}


def of_layer(layer: GuardedLayer, backend: Backend) -> Fingerprint:
    """Describe a user's layer. Its simple settings let `load` make one from its class."""
    named = as_json(layer.given).items()
    settings = {name: value for name, value in named if name != "kind" and _is_simple_setting(value)}
    found = {"own": layer.name, "settings": settings}
    if traced := layer.trace(forward_only=True):
        return found | {"calls": traced.digest}
    random = np.random.RandomState(0)
    p = {
        name: backend.put(random.uniform(0.1, 1, s.shape) / s.shape[0], "float32")
        for name, s in layer.specs.items()
    }
    x = random.uniform(-0.5, 1, (1, 1, layer.inputs))
    return found | {
        "samples": _samples(lambda x: layer.forward(backend.xp, p, x), x, backend, "float32", (1,))
    }


def _is_simple_setting(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= _MAX_SETTING_LENGTH and all(map(_is_simple_setting, value))
    if isinstance(value, float):
        return math.isfinite(value)
    return value is None or (isinstance(value, int | str) and value != "function")


def of_solver(solver: Any, architecture: Architecture, backend: Backend, parameters: Parameters) -> list[Any]:
    """Describe the code of a solver and of its schedules. It is empty for built-in ones."""
    guarded, found = guard_solver(solver), []
    if isinstance(guarded, GuardedGradientSolver):
        specs = architecture.trained
        state = {name: guarded.init(backend.xp, spec, parameters[name]) for name, spec in specs.items()}
        found += guarded.digests(specs, state, architecture.leading_shape, SAVED_DIGITS)
    for each in (solver, *trees.leaves(getattr(solver, "rate", 0.0))):
        found += sorted(set(_numbers_read_by(each)))
    return found


def _numbers_read_by(instance: object) -> Iterator[str]:
    """Yield, as text, the numbers that the methods of a user's class name and never assign to.

    They may be literals, or lie in closures, globals, attributes or dicts. The instance's public attributes
    are left out, since they are settings, which a callback may change.
    """
    classes = [kind for kind in type(instance).__mro__ if not kind.__module__.startswith("anymlp.")]
    functions = [f for kind in classes for name, f in vars(kind).items() if not name.startswith("__")]
    functions = [f for f in functions if isinstance(f, FunctionType)]
    found: list[tuple[str, Any]] = []
    assigned = {name for name in getattr(instance, "__dict__", ()) if not name.startswith("_")}
    for function in functions:  # the list grows by the functions of the same module that it calls
        steps = [step for code in _nested(function.__code__) for step in dis.get_instructions(code)]
        names = {step.argval for step in steps if step.opcode in dis.hasname}
        assigned |= {
            step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_DEREF", "STORE_GLOBAL")
        }
        variables = {name: function.__globals__.get(name) for name in names}
        variables |= inspect.getclosurevars(function).nonlocals
        holders = [instance, *(each for each in variables.values() if each is not None)]
        read = [(name, inspect.getattr_static(each, name, None)) for each in holders for name in names]
        found += read
        if all(step.opname != "STORE_SUBSCR" for step in steps):  # or a dict may be a log, and no setting
            keys = [step.argval for step in steps if isinstance(step.argval, str)]
            tables = [each for _, each in (*variables.items(), *read) if isinstance(each, dict)]
            found += [(key, table.get(key)) for table in tables for key in keys]
        # Only floats among the literals: which integers the bytecode holds differs between Python's versions.
        found += [*variables.items(), *(("", s.argval) for s in steps if isinstance(s.argval, float))]
        functions += [
            f
            for f in variables.values()
            if isinstance(f, FunctionType) and f.__module__ == function.__module__ and f not in functions
        ]
    for name, value in found:
        values = value if isinstance(value, tuple) else (value,)
        if name not in assigned and all(isinstance(each, numbers.Real) for each in values):
            yield " ".join([name, *(f"{float(each):.{SAVED_DIGITS}g}" for each in values)])


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        yield from _nested(constant) if isinstance(constant, CodeType) else ()


def of_initialization(architecture: Architecture) -> list[Any]:
    """Describe what a user's activations and layers say about the starting weights."""

    def described(initial: Any, shape: tuple[int, int]) -> Any:
        if not callable(initial):
            return initial and float(initial)
        drawn = np.asarray(initial(np.random.default_rng(0), shape), float)
        return [f"{number:.6g}" for number in (drawn.flat[0], drawn.flat[-1], drawn.std())]

    return [
        [[spec.role, described(spec.initial, spec.shape)] for spec in each.specs.values()]
        if isinstance(each, GuardedLayer)
        else float(each.gain)
        for each in architecture.guards
    ]


def saved_digests(
    architecture: Architecture, loss: Loss | None = None, digits: int = SAVED_DIGITS
) -> Digests:
    """Digest all the user's formulas. A digest changes when a constant that its formula reads does."""
    guards = [*architecture.guards, *([loss] if isinstance(loss, GuardedLoss) else [])]
    guards.sort(key=lambda each: isinstance(each, GuardedLayer))  # the order in files
    return [digest for each in guards for digest in each.digests(digits)]


def step_constants(architecture: Architecture, loss: Loss | None) -> tuple[Hashable, ...]:
    """Describe the formulas in a recorded step. It holds None if one of them cannot be traced."""
    if isinstance(loss, GuardedLoss):
        return tuple(saved_digests(architecture, loss, ALL_DIGITS))
    return loss or "", *(saved_digests(architecture, None, ALL_DIGITS) if architecture.guards else ())


def solver_constants(solver: Any, architecture: Architecture, state: Mapping[str, ParameterState]) -> Any:
    """Describe a solver's part in a recorded step. A built-in one's numbers are inputs, and no part of it."""
    if isinstance(guarded := guard_solver(solver), GuardedGradientSolver):
        return as_json(solver), guarded.digests(
            architecture.trained, state, architecture.leading_shape, ALL_DIGITS
        )
    return getattr(solver, "average", None)


def _samples(
    formula: Callable[..., Array],
    points: Any,
    backend: Backend,
    dtype: str,
    factors: Sequence[float] = _FACTORS,
) -> list[float | None]:
    with backend.active(), np.errstate(all="ignore"):
        found = [formula(*(backend.put(each * factor, dtype) for each in points)) for factor in factors]
    values = np.concatenate([backends.to_host(each).ravel() for each in found])
    return [value if np.isfinite(value) else None for value in values.tolist()]


def is_alike(ours: Any, theirs: Any) -> bool:
    """Whether two descriptions in JSON are equal. Samples of a function need only agree to rounding."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_alike, ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict) and "samples" in ours and "samples" in theirs:
        first, second = (np.array(each["samples"], float) for each in (ours, theirs))
        agree = len(first) >= len(second) and np.allclose(
            first[: len(second)], second, 1e-4, 1e-6, equal_nan=True
        )
        return {**ours, "samples": None} == {**theirs, "samples": None} and agree
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return ours.keys() == theirs.keys() and all(is_alike(ours[key], theirs[key]) for key in ours)
    return bool(ours == theirs)
