"""A network as JSON and named host arrays, and back. Nothing that is read is trusted."""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import arguments, backends
from ..backends import Backend
from ..data.statistics import Summary
from ..formulas import fingerprints
from ..formulas.activations import Activation, built_in
from ..formulas.architecture import Architecture, describe
from ..formulas.scaling import Scale, Scaling
from ..state import SolverState, State, Summaries
from .container import Contents

# The tensors of a scale and of a summary, by their saved names, in the order of the classes' fields.
_SCALE = ("mean", "deviation")
_SUMMARY = ("weight", "rows", "mean", "deviation", "low", "high", "nonzero")


def network_contents(architecture: Architecture, backend: Backend, state: State) -> Contents:
    content, tensors = state_parts(state)
    return Contents({"network": describe_architecture(architecture, backend) | {"state": content}}, tensors)


def describe_architecture(architecture: Architecture, backend: Backend, like: Any = None) -> dict[str, Any]:
    """With a saved architecture as `like`, the user's activations are described as they are there."""
    forms = itertools.chain([*like["activations"], like["output"]] if like else [], itertools.repeat(()))
    *activations, output = (
        f if isinstance(f, str) else fingerprints.of_activation(f, width, backend, form)
        for (f, width), form in zip(architecture.layer_functions, forms, strict=False)
    )
    return {
        "sizes": list(architecture.sizes),
        "activations": activations,
        "output": output,
        "dtype": architecture.dtype,
        "tf32": architecture.tf32,
        "members": architecture.members,
    }


def state_parts(state: State, prefix: str = "") -> Contents:
    tensors, counts, is_regular = {}, {}, True
    for group, arrays in state.parameters.items():
        for layer, array in enumerate(arrays):
            name, moments = f"{group}.{layer}", state.solver.moments[group][layer] if state.solver else ()
            tensors[name] = array
            tensors |= {f"moments.{name}.{number}": moment for number, moment in enumerate(moments)}
            is_regular &= all(
                (moment.shape, moment.dtype) == (array.shape, array.dtype) for moment in moments
            )
            counts[name] = len(moments)
    scaling, summaries = state.scaling or Scaling(), state.summaries
    records: dict[str, Any] = {"scaling.inputs": scaling.inputs, "scaling.targets": scaling.targets}
    if summaries:
        records["summaries.inputs"], records["summaries.targets"] = summaries.inputs, summaries.targets
        records["summaries.loss_gradients"] = summaries.loss_gradients
    for start, record in records.items():
        fields = _SCALE if isinstance(record, Scale) else _SUMMARY
        tensors |= {f"{start}.{name}": array for name, array in zip(fields, record or (), strict=False)}
    solver = state.solver and {
        "kind": state.solver.kind,
        "steps": state.solver.steps,
        "moments": counts["weights.0"] if is_regular and len({*counts.values()}) == 1 else counts,
        "numbers": dict(state.solver.numbers),
    }
    content = {
        "seed": state.seed,
        "will_scale": state.scaling is None,
        "columns": state.columns and list(state.columns),
        "target_columns": state.target_columns and list(state.target_columns),
        "loss": summaries and summaries.loss,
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

    def activation(described: Any, width: Any) -> Any:
        if isinstance(described, str):
            return described
        name = described["name"]
        if "settings" in described:
            return built_in(name, described["settings"])
        namesakes = [each for each in own if each.name == name]
        for each in namesakes:
            if fingerprints.is_alike(fingerprints.of_activation(each, width, backend, described), described):
                return each
        problem = (
            "the one that was passed is another function: pass the same" if namesakes else "pass it again"
        )
        raise ValueError(f"it needs your own activation {name!r}: {problem}, as activations=[...]")

    sizes = [arguments.integer("a size", size) for size in saved["sizes"]]
    if max(sizes) > max(tensor.size for tensor in contents.tensors.values()):
        raise ValueError(f"it claims the sizes {sizes}, but holds no such weights")
    activations = [activation(*layer) for layer in zip(saved["activations"], sizes[1:-1], strict=True)]
    dtype = arguments.choice("dtype", saved["dtype"], ("float32", "float64"))
    architecture = describe(
        sizes, activations, activation(saved["output"], sizes[-1]), dtype, saved["members"], is_saved=True
    )
    architecture = architecture._replace(tf32=arguments.flag("tf32", saved["tf32"]))
    return architecture, read_state(contents, saved["state"], "", architecture)


def read_state(contents: Contents, saved: dict[str, Any], prefix: str, architecture: Architecture) -> State:
    contents, saved = _upgraded(contents, saved, prefix)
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

    def moments(name: str, shape: tuple[int, ...]) -> tuple[NDArray[Any], ...]:
        """One count for all says that they are shaped like the parameters. Otherwise each has its own."""
        counts = saved["solver"]["moments"]
        if not isinstance(counts, dict):
            return tuple(array(f"moments.{name}.{i}", shape) for i in range(_counter(counts)))
        found = {
            key: contents.tensors[key]
            for key in (f"{prefix}moments.{name}.{i}" for i in range(_counter(counts[name])))
        }
        return tuple(
            contents.tensor(key, lead + a.shape[len(lead) :], a.dtype.name) for key, a in found.items()
        )

    parameters, solver = by_group(array), saved["solver"]
    if solver is not None:
        solver = SolverState(
            _text(solver["kind"]),
            _counter(solver["steps"]),
            by_group(moments),
            {name: arguments.real(name, value) for name, value in solver["numbers"].items()},
        )
    diverged = tuple(sorted(set(map(_counter, saved["diverged"]))))
    if not set(diverged) < set(range(architecture.members or 1)):
        raise ValueError(f"it claims that the members {diverged} diverged")
    scaling, summaries = _read_scaling(contents, prefix, architecture, saved["loss"])
    return State(
        parameters,
        seed=arguments.integer("seed", saved["seed"], at_least=0),
        scaling=None if arguments.flag("will_scale", saved["will_scale"]) else scaling,
        summaries=summaries,
        columns=_columns(saved["columns"], sizes[0]),
        target_columns=_columns(saved["target_columns"], sizes[-1]),
        epochs=_counter(saved["epochs"]),
        steps=_counter(saved["steps"]),
        solver=solver,
        diverged=diverged,
        run=None if saved["run"] is None else _text(saved["run"]),
    )


def _upgraded(contents: Contents, saved: dict[str, Any], prefix: str) -> tuple[Contents, dict[str, Any]]:
    """A state of format 1, in today's form. Its summaries had one weight for all columns, and no counts."""
    if "target_columns" in saved:
        return contents, saved
    tensors = dict(contents.tensors)
    for start in (f"{prefix}summaries.inputs.", f"{prefix}summaries.targets."):
        if start + "mean" in tensors:
            ones = np.ones_like(tensors[start + "mean"])
            weight = tensors[start + "weight"] * ones
            tensors |= {start + "weight": weight, start + "rows": weight, start + "nonzero": ones}
    return contents._replace(tensors=tensors), saved | {"target_columns": None, "loss": None}


def _read_scaling(
    contents: Contents, prefix: str, architecture: Architecture, loss: Any
) -> tuple[Scaling, Summaries | None]:
    def record(start: str, form: Any, fields: tuple[str, ...], width: int) -> Any:
        if f"{prefix}{start}.mean" not in contents.tensors:
            return None
        names = {
            f"{prefix}{start}.{field}": f"{start}.{field}" != "scaling.inputs.deviation" for field in fields
        }
        return form(
            *(contents.tensor(name, (1, width), "float64", finite=finite) for name, finite in names.items())
        )

    widths = {"inputs": architecture.sizes[0], "targets": architecture.sizes[-1]}
    scaling = Scaling(*(record(f"scaling.{side}", Scale, _SCALE, width) for side, width in widths.items()))
    inputs, targets = (
        record(f"summaries.{side}", Summary, _SUMMARY, width) for side, width in widths.items()
    )
    gradients = record("summaries.loss_gradients", Summary, _SUMMARY, widths["targets"])
    if any(scale and not (scale.deviation > 0).all() for scale in scaling):
        raise ValueError("its scaling has a deviation that is not positive")
    return scaling, inputs and Summaries(inputs, targets, None if loss is None else _text(loss), gradients)


def _columns(names: Any, count: int) -> tuple[str, ...] | None:
    if names is not None and len(names) != count:
        raise ValueError(f"it names {len(names)} columns where the network has {count}")
    return None if names is None else tuple(map(_text, names))


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{value!r} is no text")
    return value


def _counter(value: Any) -> int:
    count = arguments.integer("a count", value, at_least=0)
    if count >= 2**62:
        raise ValueError("it claims an absurd count")
    return count
