"""Records `predict` as a graph that holds its own numbers, for the exporters to translate."""

from typing import Any

import numpy as np

from .. import backends, trees
from ..compiler.graph import Graph, Node, Role
from ..engines import Operands, record
from ..formulas.architecture import Architecture
from ..formulas.layers import Parameters
from ..formulas.scaling import Scale, Scaling, exact_dtype, fold
from ..inference import OUTPUTS, Network, query_step, without_diverged
from ..state import Model


def prediction_graph(model: Model, input_dtype: Any = None) -> tuple[Graph, list[Any]]:
    """Record `predict`, and return the graph and the host arrays of its fixed inputs in order.

    By default its input has the network's dtype, unless a column's offset is too large for float32.
    """
    host, scaling = backends.host(), model.state.scaling or Scaling()
    state = model.state._replace(solver=None).moved(host.put)
    architecture, parameters = without_diverged(model.architecture, host, state)
    dtype = architecture.dtype
    input_dtype = (
        exact_dtype(architecture.input_dtype, scaling.inputs)
        if input_dtype is None
        else host.float_name(input_dtype)
    )
    step = query_step(OUTPUTS, architecture, exact_dtype(dtype, scaling.targets))
    if dtype == "float32":
        parameters, scaling = _with_float32_scaling(architecture, parameters, scaling, input_dtype)
    network, rows = Network(parameters, scaling), [np.zeros((1, architecture.inputs), input_dtype)]
    return record(step, Operands(None, network, None, rows, None), 2, architecture), trees.leaves(network)


def _with_float32_scaling(
    architecture: Architecture, parameters: Parameters, scaling: Scaling, input_dtype: str
) -> tuple[Parameters, Scaling]:
    """Return the same network with each scale in float32, if that is enough: many runtimes lack float64."""
    inputs, targets = scaling.inputs, scaling.targets
    if inputs and input_dtype == "float32" and (narrow := _in_float32(inputs)):
        # The rounding error of the means goes into the first layer's biases, if it has any.
        rest = Scale((inputs.mean - narrow.mean) / inputs.deviation, np.ones_like(inputs.deviation))
        if architecture.input_map or abs(rest.mean).max() < np.finfo(np.float32).eps:
            folded = fold(architecture, parameters, Scaling(rest))
            parameters, inputs = trees.map_leaves(lambda a: np.asarray(a, np.float32), folded), narrow
    return parameters, Scaling(inputs, targets and (_in_float32(targets) or targets))


def _in_float32(scale: Scale) -> Scale | None:
    """Return the scale in float32, or None if a column needs more digits or range than that has."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = Scale(*(array.astype(np.float32) for array in scale))
    fits = np.isfinite(narrow.mean).all() and np.allclose(narrow.deviation, scale.deviation, 1e-7, 0)
    return narrow if fits and exact_dtype("float32", scale) == "float32" else None


def freeze(graph: Graph, arrays: list[Any]) -> Graph:
    """Turn the fixed inputs into constants with these values, and drop dead nodes.

    The stream of rows is the only input that remains. It stays even if nothing reads it.
    """
    live = {*graph.results, *(p for p, node in enumerate(graph.nodes) if node.detail == (Role.STREAM, 0))}
    for position in reversed(range(len(graph.nodes))):
        if position in live:
            live.update(graph.nodes[position].args)
    moved = {old: new for new, old in enumerate(sorted(live))}

    def frozen(node: Node) -> Node:
        if node.op == "input" and node.detail[0] is Role.FIXED:
            data = np.asarray(arrays[node.detail[1]], node.dtype).tobytes()
            return node._replace(op="constant", detail=data)
        return node._replace(args=tuple(moved[arg] for arg in node.args))

    nodes = tuple(frozen(graph.nodes[old]) for old in moved)
    return Graph(nodes, (), tuple(moved[position] for position in graph.results), graph.members)
