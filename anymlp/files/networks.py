"""A network as JSON and named host arrays, and back. Nothing that is read is trusted."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Backend
from ..data.statistics import Summary
from ..formulas.activations import Activation, BuiltInActivation, activate, built_in
from ..formulas.architecture import Architecture, describe
from ..formulas.scaling import Scale, Scaling
from ..state import SolverState, State, Summaries
from .container import Contents

_SAMPLE_POINTS = [[-3.0, -0.75, -0.125, 0.25, 1.0, 2.5, 9.0]]
_SIDES = ("inputs", "targets")


def network_contents(architecture: Architecture, backend: Backend, state: State) -> Contents:
    content, tensors = state_parts(state)
    return Contents({"network": describe_architecture(architecture, backend) | {"state": content}}, tensors)


def describe_architecture(architecture: Architecture, backend: Backend) -> dict[str, Any]:
    def described(activation: str | Activation) -> Any:
        if isinstance(activation, BuiltInActivation):
            return {"name": activation.name, "settings": activation.settings}
        if isinstance(activation, Activation):
            return {"name": activation.name, "samples": _samples(activation, backend)}
        return activation

    return {
        "sizes": list(architecture.sizes),
        "activations": [described(activation) for activation in architecture.activations],
        "output": described(architecture.output.source),
        "dtype": architecture.dtype,
        "tf32": architecture.tf32,
        "members": architecture.members,
    }


def _samples(activation: Activation, backend: Backend) -> list[float | None]:
    """A user's function cannot be saved, but a few of its values tell it from another of the same name."""
    with backend.active(), np.errstate(all="ignore"):
        values = activate(backend.xp, activation, backend.put(np.array(_SAMPLE_POINTS), "float32"))
    return finite_or_none(backends.to_host(values))


def finite_or_none(values: NDArray[Any]) -> list[float | None]:
    return [value if np.isfinite(value) else None for value in values.ravel().tolist()]


def is_alike(ours: Any, theirs: Any) -> bool:
    """Whether two descriptions are equal. Samples of a function need only agree to rounding."""
    if isinstance(ours, list) and isinstance(theirs, list):
        return len(ours) == len(theirs) and all(map(is_alike, ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict) and "samples" in ours and "samples" in theirs:
        samples = [np.array(each["samples"], float) for each in (ours, theirs)]
        return ours["name"] == theirs["name"] and np.allclose(
            samples[0], samples[1], 1e-4, 1e-6, equal_nan=True
        )
    return bool(ours == theirs)


def state_parts(state: State, prefix: str = "") -> Contents:
    tensors = {}
    for group, arrays in state.parameters.items():
        for layer, array in enumerate(arrays):
            tensors[f"{group}.{layer}"] = array
            for number, moment in enumerate(state.solver.moments[group][layer] if state.solver else ()):
                tensors[f"moments.{group}.{layer}.{number}"] = moment
    for kind, pair in (("scaling", state.scaling), ("summaries", state.summaries)):
        for side, part in zip(_SIDES, pair or (), strict=False):
            tensors |= (
                {f"{kind}.{side}.{name}": array for name, array in part._asdict().items()} if part else {}
            )
    solver = state.solver and {
        "kind": state.solver.kind,
        "steps": state.solver.steps,
        "moments": len(state.solver.moments["weights"][0]),
        "numbers": dict(state.solver.numbers),
    }
    content = {
        "seed": state.seed,
        "will_scale": state.scaling is None,
        "columns": state.columns and list(state.columns),
        "epochs": state.epochs,
        "steps": state.steps,
        "solver": solver,
        "diverged": list(state.diverged),
        "run": state.run,
    }
    return Contents(content, {prefix + name: backends.to_host(array) for name, array in tensors.items()})


def read_network(
    contents: Contents, given: Iterable[Activation], backend: Backend
) -> tuple[Architecture, State]:
    """The architecture and the state, on the host. `given` are the user's own activations."""
    if "table" in contents.content:
        raise ValueError(f"it holds a table's model: use {contents.content['table']['kind']}.load")
    saved, own = contents.content["network"], list(given)

    def activation(described: Any) -> Any:
        if isinstance(described, str):
            return described
        name = described["name"]
        if "settings" in described:
            return built_in(name, described["settings"])
        namesakes = [each for each in own if each.name == name]
        for each in namesakes:
            if is_alike({"name": name, "samples": _samples(each, backend)}, described):
                return each
        problem = "the one that was passed gives other values" if namesakes else "pass it again"
        raise ValueError(f"it needs your own activation {name!r}: {problem}, as activations=[...]")

    activations = [activation(each) for each in saved["activations"]]
    dtype = arguments.choice("dtype", saved["dtype"], ("float32", "float64"))
    architecture = describe(saved["sizes"], activations, activation(saved["output"]), dtype, saved["members"])
    architecture = architecture._replace(tf32=arguments.flag("tf32", saved["tf32"]))
    return architecture, read_state(contents, saved["state"], "", architecture)


def read_state(contents: Contents, saved: dict[str, Any], prefix: str, architecture: Architecture) -> State:
    lead, sizes = architecture.leading_shape, architecture.sizes
    shapes = {
        "weights": [(*lead, *pair) for pair in itertools.pairwise(sizes)],
        "biases": [(*lead, 1, outputs) for outputs in sizes[1:]],
    }

    def by_group(read: Any) -> Any:
        return {
            group: tuple(itertools.starmap(read, ((f"{group}.{i}", s) for i, s in enumerate(shapes[group]))))
            for group in shapes
        }

    def array(name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        return contents.tensor(prefix + name, shape, architecture.dtype)

    parameters, solver = by_group(array), saved["solver"]
    if solver is not None:
        count = arguments.whole("the number of moments", solver["moments"], at_least=0)
        solver = SolverState(
            _text(solver["kind"]),
            _counter(solver["steps"]),
            by_group(lambda name, shape: tuple(array(f"moments.{name}.{i}", shape) for i in range(count))),
            {name: arguments.real(name, value) for name, value in solver["numbers"].items()},
        )
    columns = None if saved["columns"] is None else tuple(map(_text, saved["columns"]))
    diverged = tuple(sorted(set(map(_counter, saved["diverged"]))))
    if columns is not None and len(columns) != sizes[0]:
        raise ValueError(f"it names {len(columns)} columns for {sizes[0]} inputs")
    if not set(diverged) < set(range(architecture.members or 1)):
        raise ValueError(f"it claims that the members {diverged} diverged")
    scaling, summaries = _read_scaling(contents, prefix, architecture)
    return State(
        parameters,
        seed=arguments.whole("seed", saved["seed"], at_least=0),
        scaling=None if arguments.flag("will_scale", saved["will_scale"]) else scaling,
        summaries=summaries,
        columns=columns,
        epochs=_counter(saved["epochs"]),
        steps=_counter(saved["steps"]),
        solver=solver,
        diverged=diverged,
        run=None if saved["run"] is None else _text(saved["run"]),
    )


def _read_scaling(
    contents: Contents, prefix: str, architecture: Architecture
) -> tuple[Scaling, Summaries | None]:
    def side(kind: str, form: Any, name: str, width: int) -> Any:
        start = f"{prefix}{kind}.{name}."
        if start + "mean" not in contents.tensors:
            return None
        return form(
            *(
                contents.tensor(start + f, () if f == "weight" else (1, width), "float64")
                for f in form._fields
            )
        )

    widths = (architecture.sizes[0], architecture.sizes[-1])
    scaling = Scaling(*(side("scaling", Scale, *pair) for pair in zip(_SIDES, widths, strict=True)))
    summaries = Summaries(*(side("summaries", Summary, *pair) for pair in zip(_SIDES, widths, strict=True)))
    if any(scale and not (scale.deviation > 0).all() for scale in scaling):
        raise ValueError("its scaling has a deviation that is not positive")
    return scaling, summaries if summaries.inputs else None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is no text")
    return value


def _counter(value: Any) -> int:
    count = arguments.whole("a count", value, at_least=0)
    if count >= 2**62:
        raise ValueError("it claims an absurd count")
    return count
