"""`predict` as a recorded graph with its numbers, which each exporter translates."""

from typing import Any

import numpy as np

from .. import trees
from ..backends import Namespace
from ..compiler.graph import DynamicDim, Graph, Role
from ..compiler.namespace import make_graph
from ..compiler.record import Recorder
from ..formulas.architecture import Architecture, Parameters
from ..formulas.propagation import outputs
from ..formulas.scaling import Scale, Scaling, exact_dtype, fold, to_scaled, to_user


def prediction_graph(
    architecture: Architecture, parameters: Parameters, scaling: Scaling, input_dtype: str
) -> tuple[Graph, list[Any]]:
    """Record `predict`. Returns the graph and the host arrays of its fixed inputs, in order."""
    output_dtype = exact_dtype(architecture.dtype, scaling.targets)
    if architecture.dtype == "float32":
        parameters, scaling = _with_float32_scaling(parameters, scaling, input_dtype)

    def forward(xp: Namespace, recorder: Recorder) -> Graph:
        fixed, scales = trees.map_leaves(
            lambda a: recorder.input(Role.FIXED, a.shape, a.dtype), (parameters, scaling)
        )
        x = recorder.input(Role.STREAM, (DynamicDim(2), architecture.sizes[0]), input_dtype)
        result = outputs(xp, architecture, fixed, to_scaled(xp, x, scales.inputs, architecture.dtype))
        return recorder.graph([], [to_user(xp, result, scales.targets, output_dtype)])

    return make_graph(forward), trees.leaves((parameters, scaling))


def _with_float32_scaling(
    parameters: Parameters, scaling: Scaling, input_dtype: str
) -> tuple[Parameters, Scaling]:
    """The same network with each scale in float32, if that is enough: many runtimes lack float64."""
    inputs, targets = scaling.inputs, scaling.targets
    if inputs and input_dtype == "float32" and (narrow := _in_float32(inputs)):
        # What rounding takes from the means goes into the first layer's biases.
        rest = Scale((inputs.mean - narrow.mean) / inputs.deviation, np.ones_like(inputs.deviation))
        parameters = trees.map_leaves(lambda a: np.asarray(a, np.float32), fold(parameters, Scaling(rest)))
        inputs = narrow
    return parameters, Scaling(inputs, targets and (_in_float32(targets) or targets))


def _in_float32(scale: Scale) -> Scale | None:
    """None if a column's offset needs more digits than float32 has, or its size lies outside that range."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = Scale(*(array.astype(np.float32) for array in scale))
    fits = np.isfinite(narrow.mean).all() and np.allclose(narrow.deviation, scale.deviation, 1e-7, 0)
    return narrow if fits and exact_dtype("float32", scale) == "float32" else None
