"""The three passes that autograd asks of a network, as steps for an engine, in the user's units.

With y = f(x, p) and g = dE/dy, the backward pass gives the gradient of g · y by x and p. A loss L on that
gradient sends back u = dL/d(dE/dx) and v = dL/d(dE/dp), and asks for the gradient of u · dE/dx + v · dE/dp,
which is g · y differentiated along (u, v). Derivatives commute, so both passes, run on dual numbers with the
tangents (u, v), give all of it: the tangent of y is dL/dg, and those of dE/dx and dE/dp are dL/dx and dL/dp.
"""

from typing import Any, NamedTuple

from ..backends import Array, Namespace
from ..compiler.graph import DynamicDim, Graph, NotCompilable, Role
from ..compiler.namespace import make_graph
from ..compiler.record import Recorder
from ..engines import Arrays, Step, Tables
from ..formulas import propagation
from ..formulas.architecture import Architecture
from ..formulas.duals import jvp
from ..formulas.layers import Parameters
from ..formulas.scaling import Scale, to_scaled, to_user


class Operands(NamedTuple):
    """The arrays that a pass reads, besides the rows."""

    parameters: Parameters
    input_scale: Scale
    target_scale: Scale
    tangents: Parameters | None = None  # v


class Request(NamedTuple):
    """Which pass to run, and which of its results are wanted. Compiled code does no work for the others."""

    order: int  # 0 takes the rows (x,), 1 takes (x, g) and any activations, and 2 takes (x, g) and any u
    outputs: bool = False  # y, or dL/dg
    activations: bool = False  # those that the backward pass reads
    inputs: bool = False  # dE/dx, or dL/dx
    parameters: tuple[str, ...] = ()  # dE/dp, or dL/dp, for these
    tangents: tuple[str, ...] = ()  # the parameters that have a v


class Passes:
    """The steps of one architecture."""

    def __init__(self, architecture: Architecture) -> None:
        self._architecture = architecture
        self.saved = _values_to_save(architecture)

    def _forward(self, xp: Namespace, operands: Operands, x: Array) -> list[Array]:
        scaled = to_scaled(xp, x, operands.input_scale, getattr(xp, self._architecture.input_dtype))
        return propagation.forward(xp, self._architecture, operands.parameters, scaled)

    def _outputs(self, xp: Namespace, operands: Operands, x: Array, z: Array) -> Array:
        y = self._architecture.output.value(xp, z)
        return to_user(xp, xp.mean(y, axis=0) if y.ndim == 3 else y, operands.target_scale, x.dtype)

    def _gradients(
        self, xp: Namespace, operands: Operands, values: list[Array], grad: Array
    ) -> tuple[Array, Parameters]:
        """Return dE/dx and dE/dp from dE/dy, where y is the average of any members."""
        architecture, z = self._architecture, values[-1]
        scaled = xp.astype(grad * (operands.target_scale.deviation / (architecture.members or 1)), z.dtype)
        by_scaled, gradient = _backward(xp, architecture, operands.parameters, values, scaled)
        by_scaled = xp.sum(by_scaled, axis=0) if architecture.members else by_scaled
        return xp.astype(by_scaled / operands.input_scale.deviation, grad.dtype), gradient

    def _second(self, xp: Namespace, operands: Operands, x: Array, grad: Array, u: Array = None) -> Any:
        def both_passes(xp: Namespace, point: tuple[Array, Parameters]) -> tuple[Array, Array, Parameters]:
            at = operands._replace(parameters=point[1])
            values = self._forward(xp, at, point[0])
            return self._outputs(xp, at, x, values[-1]), *self._gradients(xp, at, values, grad)

        return jvp(xp, both_passes, (x, operands.parameters), (u, operands.tangents))[1]

    def step(self, request: Request) -> Step[Parameters, Operands, None]:
        """Make a pass's step. Its results are the wanted rows, and its carry sums the wanted gradients."""

        def step(
            xp: Namespace, total: Parameters, operands: Operands, _: Tables, rows: Arrays, __: None
        ) -> tuple[Parameters, Arrays]:
            x = rows[0]
            if request.order == 2:
                y, by_inputs, gradient = self._second(xp, operands, *rows)
            else:
                values = self._forward(xp, operands, x)
                y = self._outputs(xp, operands, x, values[-1])
                if request.order == 0:
                    saved = self.saved if request.activations else []
                    return total, [y, *(_rows_first(xp, values[indices[0]]) for indices in saved)]
                for indices, given in zip(self.saved, rows[2:], strict=False):
                    for index in indices:  # nothing reads the values that these replace, so none is computed
                        values[index] = _rows_first(xp, given)
                by_inputs, gradient = self._gradients(xp, operands, values, rows[1])
            results = [y] * request.outputs + [by_inputs] * request.inputs
            # A GPU would capture a step without results as a CUDA graph, anew for each number of rows.
            return propagation.add_gradients(xp, self._architecture, total, gradient), results or [x[:, :1]]

        return step


def _rows_first(xp: Namespace, array: Array) -> Array:
    return xp.permute_dims(array, (1, 0, 2)) if array.ndim == 3 else array


def _backward(
    xp: Namespace, architecture: Architecture, parameters: Parameters, values: list[Array], grad: Array
) -> tuple[Array, Parameters]:
    grad = xp.broadcast_to(grad, values[-1].shape)
    grads = propagation.backward_from_outputs(xp, architecture, parameters, values, grad, to_inputs=True)
    return grads[0], propagation.gradients(xp, architecture, parameters, values, grads)


def _values_to_save(architecture: Architecture) -> list[list[int]]:
    """Find the layers' outputs that the backward pass reads, each as its indices among `forward`'s values.

    For relu that is only a, and for silu z too. If the formulas cannot be recorded, nothing is saved.
    """
    places: dict[int, list[int]] = {}  # by node. A layer that passes its input on has no node of its own
    read: set[int] = set()

    def graph(xp: Namespace, recorder: Recorder) -> Graph:
        front, dtype, rows = architecture.leading_shape, architecture.dtype, DynamicDim(2)
        parameters = {
            name: recorder.input(Role.FIXED, (*front, *spec.shape), dtype)
            for name, spec in architecture.specs.items()
        }
        x = recorder.input(Role.STREAM, (rows, architecture.inputs), architecture.input_dtype)
        grad = recorder.input(Role.STREAM, (rows, architecture.outputs), dtype)
        values = propagation.forward(xp, architecture, parameters, x)
        for index, value in enumerate(values):
            places.setdefault(value.position, []).append(index)
        by_inputs, gradient = _backward(xp, architecture, parameters, values, grad)
        read.update(each.position for each in (by_inputs, *gradient.values()))
        return recorder.graph([])

    try:
        nodes = make_graph(graph).nodes
    except NotCompilable:
        return []
    for position in reversed(range(len(nodes))):
        if position in read and position not in places:
            read.update(nodes[position].args)
    return [indices for position, indices in places.items() if position in read and indices[0]]
