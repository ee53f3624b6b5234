"""Converts a network to JSON and named host arrays, and back. Every value that is read is checked."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .. import arguments, backends
from ..backends import Backend
from ..custom import fingerprints
from ..custom.guards import GuardedLayer, guard
from ..data.statistics import Summary
from ..formulas.activations import Activation, built_in
from ..formulas.architecture import BUILT_IN_LAYERS, MAX_LISTED_LAYERS, Architecture, stack_of_layers
from ..formulas.encodings import Embedding
from ..formulas.layers import Activate, Dropout, Layer, Parameters, Residual
from ..formulas.scaling import Scale, Scaling
from ..schemas import as_json
from ..solvers.base import ParameterState
from ..state import AVERAGED_STEPS, EVALUATIONS, SolverState, State, Summaries
from ..trees import Flattener
from .container import Contents, refusing_malformed

OwnLayer = Layer | type[Layer]
# The tensors of a scale and of a summary, by their saved names, in the order of the classes' fields.
_SCALE = ("mean", "deviation")
_SUMMARY = ("weight", "rows", "mean", "deviation", "low", "high", "nonzero")
# A file may claim this width with no tensor to match, since a layer without weights can be the widest.
_MAX_UNBACKED_WIDTH = 2**20


def network_contents(architecture: Architecture, backend: Backend, state: State) -> Contents:
    content, tensors = state_parts(state)
    return Contents({"network": describe_architecture(architecture, backend) | {"state": content}}, tensors)


def describe_architecture(architecture: Architecture, backend: Backend, like: Any = None) -> dict[str, Any]:
    """Describe an architecture as JSON. Users' activations get the kind of fingerprint that `like` has."""
    forms = itertools.chain([*like["activations"], like["output"]] if like else [], itertools.repeat(()))
    *activations, output = (
        f if isinstance(f, str) else fingerprints.of_activation(f, width, backend, form)
        for (f, width), form in zip(architecture.functions, forms, strict=False)
    )
    own_layers = (each for each in architecture.guards if isinstance(each, GuardedLayer))

    def described(layer: Layer) -> dict[str, Any]:
        if isinstance(layer, Residual):
            return {"kind": "Residual", "layers": list(map(described, layer.layers))}
        if isinstance(layer, Dropout):
            return {"kind": "Dropout"}
        if type(layer) not in BUILT_IN_LAYERS.values():
            return fingerprints.of_layer(next(own_layers), backend)
        return {"kind": "Activate"} if isinstance(layer, Activate) else as_json(layer)

    return {
        "sizes": list(architecture.sizes),
        "activations": activations,
        "layers": None if architecture.is_sizes_only else list(map(described, architecture.layers)),
        "output": output,
        "dtype": architecture.dtype,
        "tf32": architecture.tf32,
        "bf16": architecture.bf16,
        "members": architecture.members,
    }


def _moments(state: State) -> dict[str, ParameterState]:
    """Return the solver's arrays by parameter. A search solver's vectors are split by parameter too."""
    if not (state.solver and state.solver.vectors):
        return state.solver.by_parameter if state.solver else {}
    flattener = Flattener(np, {name: state.parameters[name] for name in state.solver.by_parameter})
    pieces = [flattener.unflatten(backends.to_host(vector)) for vector in state.solver.vectors]
    return {name: tuple(each[name] for each in pieces) for name in state.solver.by_parameter}


def state_parts(state: State, prefix: str = "") -> Contents:
    """Describe a state as JSON and host arrays, whose names start with `prefix`."""
    tensors, moments = {}, _moments(state)
    for name, array in state.parameters.items():
        tensors[name] = array
        tensors |= {f"moments.{name}.{number}": each for number, each in enumerate(moments.get(name, ()))}
    if state.solver and state.solver.iterates:
        tensors |= {f"iterates.{name}": array for name, array in state.solver.iterates.items()}
    counts = {name: len(arrays) for name, arrays in moments.items()}
    are_uniform = all(
        tuple(a.shape) == tuple(tensors[name].shape) for name, arrays in moments.items() for a in arrays
    )
    scaling, summaries = state.scaling or Scaling(), state.summaries and state.summaries.up_to_date()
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
        "moments": max(counts.values()) if are_uniform and len({*counts.values()}) == 1 else counts,
        "numbers": dict(state.solver.scalars),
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


def check_own_formulas(activations: Any, layers: Any) -> tuple[list[Activation], list[OwnLayer]]:
    """Check the activations and the layers that a user passes for a saved network."""
    own = [activations] if isinstance(activations, Activation) else list(activations)
    if not all(isinstance(each, Activation) for each in own):
        raise TypeError(f"activations must be a list of anymlp.Activation, not {activations!r}")
    own_layers = list(layers) if isinstance(layers, Iterable) else [layers]
    if not all(issubclass(each if isinstance(each, type) else type(each), Layer) for each in own_layers):
        raise TypeError(f"layers must be a list of anymlp.Layer, not {layers!r}")
    return own, own_layers


def read_network(
    contents: Contents, activations: Sequence[Activation], layers: Sequence[OwnLayer], backend: Backend
) -> tuple[Architecture, State]:
    """Return the architecture and the state, on the host. `activations` and `layers` are the user's own."""
    with refusing_malformed():
        architecture = _read_architecture(contents, activations, layers, backend)
        return architecture, read_state(contents, contents.content["network"]["state"], "", architecture)


def _read_architecture(
    contents: Contents, activations: Sequence[Activation], layers: Sequence[OwnLayer], backend: Backend
) -> Architecture:
    saved, counted = contents.content["network"], itertools.count(1)
    sizes = [arguments.integer("a size", size) for size in saved["sizes"]]
    largest = max(tensor.size for tensor in contents.tensors.values())

    def activation(described: Any, width: int) -> Any:
        return _read_activation(described, width, activations, backend)

    def read_layers(described: Any, width: int, remaining: Iterator[Any]) -> tuple[list[Layer], int]:
        found: list[Layer] = []
        for each in described:
            if next(counted) > MAX_LISTED_LAYERS:
                raise ValueError(f"it claims more than {MAX_LISTED_LAYERS:,} layers")
            if "own" in each:
                found.append(_read_own_layer(each, width, layers, backend, largest))
            elif each["kind"] == "Activate":
                found.append(Activate(activation(next(remaining, None), width)))
            elif each["kind"] == "Embedding":  # the keys of JSON are text
                found.append(
                    Embedding({int(column): n for column, n in each["columns"].items()}, each["width"])
                )
            elif each["kind"] == "Residual":
                found.append(Residual(read_layers(each["layers"], width, remaining)[0]))
            else:
                kind = BUILT_IN_LAYERS[each["kind"]]
                found.append(kind(**kind._schema.restored({k: v for k, v in each.items() if k != "kind"})))
            width = found[-1].output_width(width)
            if width > max(largest, _MAX_UNBACKED_WIDTH):
                raise ValueError(f"it claims a layer of {width} units, but holds no such weights")
        return found, width

    if max(sizes) > (largest if saved["layers"] is None else max(largest, _MAX_UNBACKED_WIDTH)):
        raise ValueError(f"it claims the sizes {sizes}, but holds no such weights")
    if saved["layers"] is None:
        hidden = [activation(*each) for each in zip(saved["activations"], sizes[1:-1], strict=True)]
        stack = stack_of_layers(sizes, hidden)
    else:
        stack, _ = read_layers(saved["layers"], sizes[0], iter(saved["activations"]))
    architecture = Architecture(
        sizes[0],
        stack,
        activation(saved["output"], sizes[-1]),
        guard,
        arguments.choice("dtype", saved["dtype"], ("float32", "float64")),
        None if saved["members"] is None else arguments.integer("members", saved["members"]),
        arguments.flag("tf32", saved["tf32"]),
        arguments.flag("bf16", saved["bf16"]),
    )
    if list(architecture.sizes) != sizes or len(architecture.activations) != len(saved["activations"]):
        raise ValueError("its layers do not match its sizes and activations")
    return architecture


def _read_activation(described: Any, width: int, own: Sequence[Activation], backend: Backend) -> Any:
    if isinstance(described, str):
        return described
    name = described["name"]
    if "settings" in described:
        return built_in(name, described["settings"])
    namesakes = [each for each in own if each.name == name]
    for each in namesakes:
        if fingerprints.is_alike(fingerprints.of_activation(each, width, backend, described), described):
            return each
    raise ValueError(
        f"it needs your own activation {name!r}: {_loading_advice(namesakes)}, as activations=[...]"
    )


def _read_own_layer(
    described: Any, width: int, own: Sequence[OwnLayer], backend: Backend, largest: int
) -> Layer:
    """Find the user's layer that is described. `largest` is the size of the file's largest tensor."""
    kind, settings = described["own"], described["settings"]
    shown = f"{kind}({', '.join(f'{name}={value!r}' for name, value in settings.items())})"
    namesakes = [each for each in own if each._kind == kind]
    for each in namesakes:
        try:
            layer = each(**settings) if isinstance(each, type) else each
        except TypeError as error:
            raise ValueError(
                f"it needs your own layer {shown}, which cannot be made so: pass an instance"
            ) from error
        try:
            guarded = GuardedLayer(layer, width)
        except ValueError:  # this layer does not accept inputs of this width
            continue
        sizes = [math.prod(spec.shape) for spec in guarded.specs.values()]
        if max(sizes, default=0) > largest or guarded.outputs > max(largest, _MAX_UNBACKED_WIDTH):
            if layer is not each:  # the file set its size, and a fingerprint would allocate that much
                raise ValueError(f"it claims the layer {shown}, but holds no such weights")
        elif fingerprints.is_alike(fingerprints.of_layer(guarded, backend), described):
            return layer
    raise ValueError(f"it needs your own layer {shown}: {_loading_advice(namesakes)}, as layers=[...]")


def _loading_advice(namesakes: Sequence[Any]) -> str:
    return "the one that was passed is another function: pass the same" if namesakes else "pass it again"


def _read_solver(contents: Contents, saved: Any, prefix: str, architecture: Architecture) -> SolverState:
    lead, counts = architecture.leading_shape, saved["moments"]

    def moments(name: str, shape: tuple[int, ...]) -> ParameterState:
        """Read a parameter's arrays. They have its shape, unless the file has a count for each name."""
        are_uniform = not isinstance(counts, dict)
        keys = (
            f"{prefix}moments.{name}.{i}" for i in range(_counter(counts if are_uniform else counts[name]))
        )
        if are_uniform:
            return tuple(contents.tensor(key, lead + shape, architecture.dtype) for key in keys)
        found = {key: contents.tensors[key] for key in keys}
        return tuple(
            contents.tensor(key, lead + a.shape[len(lead) :], architecture.dtype) for key, a in found.items()
        )

    by_parameter = {name: moments(name, spec.shape) for name, spec in architecture.trained.items()}
    scalars = {name: arguments.real(name, value) for name, value in saved["numbers"].items()}
    solver = SolverState(_text(saved["kind"]), _counter(saved["steps"]), by_parameter, scalars=scalars)
    if EVALUATIONS in scalars:
        vectors = tuple(
            np.concatenate(pieces, axis=None) for pieces in zip(*by_parameter.values(), strict=True)
        )
        return solver._replace(by_parameter=dict.fromkeys(by_parameter, ()), vectors=vectors)
    if AVERAGED_STEPS in scalars:
        arguments.real(AVERAGED_STEPS, scalars[AVERAGED_STEPS], at_least=0)
        return solver._replace(
            iterates=_read_parameters(contents, f"{prefix}iterates.", architecture.trained, architecture)
        )
    return solver


def _read_parameters(
    contents: Contents, prefix: str, names: Iterable[str], architecture: Architecture
) -> Parameters:
    lead, specs = architecture.leading_shape, architecture.specs
    return {
        name: contents.tensor(prefix + name, lead + specs[name].shape, architecture.dtype) for name in names
    }


def read_state(contents: Contents, saved: dict[str, Any], prefix: str, architecture: Architecture) -> State:
    parameters = _read_parameters(contents, prefix, architecture.specs, architecture)
    sizes = architecture.sizes
    solver = (
        None if saved["solver"] is None else _read_solver(contents, saved["solver"], prefix, architecture)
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
        target_columns=_columns(saved["target_columns"], len(saved["target_columns"] or ())),
        epochs=_counter(saved["epochs"]),
        steps=_counter(saved["steps"]),
        solver=solver,
        diverged=diverged,
        run=None if saved["run"] is None else _text(saved["run"]),
    )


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

    widths = {"inputs": architecture.inputs, "targets": architecture.outputs}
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
