"""The recorded forward pass as an ONNX model. It knows operations, and no formula of the network's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler.graph import DynamicDim, Graph, Node, NotCompilable, Shape
from .graph import freeze

_OPSET, _IR_VERSION, _MAX_BYTES = 17, 8, 2**31 - 2**20
_OLDEST_OPSET = 11  # the first that compares floats for equality

_SAME_NAMES = (
    "abs acos acosh add asin asinh atan atanh ceil cos cosh equal exp floor greater less log pow round"
)
_NAMES = {op: op.capitalize() for op in f"{_SAME_NAMES} sin sinh sqrt tan tanh where".split()} | {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
}
_OR_EQUAL = {"less_equal": "Less", "greater_equal": "Greater"}
_ON_BOOLEANS = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor"}


def _log1p(op: Any, number: Any, x: str) -> Any:
    u = op("Add", x, number(1))  # log(u) x / (u - 1) makes up for the rounding of 1 + x
    corrected = op("Mul", op("Log", u), op("Div", x, op("Sub", u, number(1))))
    return op("Where", op("Or", op("Equal", u, number(1)), op("Equal", u, number(np.inf))), x, corrected)


def _expm1(op: Any, number: Any, x: str) -> Any:
    """Write expm1 as tanh(x / 2) (exp(x) + 1), in which nothing cancels near 0."""
    return op("Mul", op("Tanh", op("Mul", x, number(0.5))), op("Add", op("Exp", x), number(1)))


def _hypot(op: Any, number: Any, x: str, y: str) -> Any:
    """Write hypot with the ratio of the sides, whose square cannot overflow."""
    sides = op("Abs", x), op("Abs", y)
    long, short = op("Max", *sides), op("Min", *sides)
    ratio = op("Where", op("Equal", short, long), number(1), op("Div", short, long))
    return op("Mul", long, op("Sqrt", op("Add", op("Mul", ratio, ratio), number(1))))


def _copysign(op: Any, number: Any, x: str, y: str) -> Any:
    is_negative = op("Less", op("Add", y, op("Div", number(1), y)), number(0))  # 1 / y shows a zero's sign
    return op("Mul", op("Abs", x), op("Where", is_negative, number(-1), number(1)))


# What ONNX lacks, in terms of what it has.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": _expm1,
    "hypot": _hypot,
    "copysign": _copysign,
    "not_equal": lambda op, number, x, y: op("Not", op("Equal", x, y)),
    "trunc": lambda op, number, x: op("Mul", op("Sign", x), op("Floor", op("Abs", x))),
}


def to_onnx(graph: Graph, arrays: list[Any]) -> bytes:
    """Translate a graph, whose fixed inputs have these values, to the contents of an ONNX file."""
    return bytes(onnx_model(graph, arrays, _OPSET).SerializeToString())


def onnx_model(graph: Graph, arrays: list[Any], opset: int) -> Any:
    """Translate a graph to a `ModelProto` from "X" to "y", with the operators of this opset."""
    try:
        import onnx
    except ImportError as error:
        raise ImportError("to_onnx needs the package onnx: install anymlp's 'onnx' extra") from error
    if opset < _OLDEST_OPSET:
        raise NotCompilable(f"it needs the opset {_OLDEST_OPSET} or a later one, not {opset}")
    if sum(array.nbytes for array in arrays) > _MAX_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this network is larger")
    return _OnnxWriter(onnx, freeze(graph, arrays), opset).model()


class _OnnxWriter:
    """Collects the nodes and the constants of one ONNX model."""

    def __init__(self, onnx: Any, graph: Graph, opset: int) -> None:
        self._onnx, self._graph, self._opset = onnx, graph, opset
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []

    def model(self) -> Any:
        helper, nodes, (last,) = self._onnx.helper, self._graph.nodes, self._graph.results
        names: list[str] = []
        for node in nodes:
            names.append(self._translate(node, [names[arg] for arg in node.args]))
        self._nodes.append(helper.make_node("Identity", [names[last]], ["y"]))
        first = next(node for node in nodes if node.op == "input")
        x, y = (
            helper.make_tensor_value_info(name, self._type(node.dtype), ["rows", *node.shape[1:]])
            for name, node in (("X", first), ("y", nodes[last]))
        )
        used = {name for node in self._nodes for name in node.input}  # ONNX Runtime warns of any other
        constants = [constant for constant in self._initializers if constant.name in used]
        graph = helper.make_graph(self._nodes, "anymlp", [x], [y], constants)
        imports = [helper.make_opsetid("", self._opset)]
        return helper.make_model(graph, producer_name="anymlp", opset_imports=imports, ir_version=_IR_VERSION)

    def _type(self, dtype: str) -> Any:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"{kind.lower()}{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(kind, inputs, [name], **attributes))
        return name

    def _constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = f"constant{len(self._initializers)}"
        self._initializers.append(self._onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def _shape(self, shape: Shape) -> str:
        if not any(isinstance(dim, DynamicDim) for dim in shape):
            return self._constant(shape)
        rows = self._op("Gather", self._op("Shape", "X"), self._constant([0]))
        dims = [rows if isinstance(dim, DynamicDim) else self._constant([dim]) for dim in shape]
        return self._op("Concat", *dims, axis=0)

    def _reduce(self, kind: str, x: str, axes_are_input_since: int) -> str:
        if self._opset < axes_are_input_since:
            return self._op(kind, x, axes=[-1])
        return self._op(kind, x, self._constant([-1]))

    def _slice(self, node: Node, x: str) -> str:
        lengths = self._graph.nodes[node.args[0]].shape
        for axis, ((start, step), dim) in enumerate(zip(node.detail, node.shape, strict=True)):
            if isinstance(dim, int) and (dim, step) != (lengths[axis], 1):
                x = self._op("Gather", x, self._constant(start + step * np.arange(dim)), axis=axis)
        return x

    def _power_of_two_above(self, position: int) -> int | None:
        """Return 2ⁿ if a node is the integer 2ⁿ - 1, a mask of the lowest bits."""
        op, _, shape, dtype, data = self._graph.nodes[position]
        if op != "constant" or shape or not dtype.startswith("int"):
            return None
        modulus = int(np.frombuffer(data, dtype)[0]) + 1
        return modulus if 0 < modulus <= np.iinfo(dtype).max and modulus.bit_count() == 1 else None

    def _translate(self, node: Node, args: list[str]) -> str:
        op, dtype, detail = node.op, node.dtype, node.detail
        if op == "input":
            return "X"
        if op == "constant":
            return self._constant(np.frombuffer(detail, dtype).reshape(node.shape), dtype)
        if op == "astype":
            return self._op("Cast", *args, to=self._type(dtype))
        if op == "sum":
            return self._reduce("ReduceSum", args[0], axes_are_input_since=13)
        if op == "max":
            return self._reduce("ReduceMax", args[0], axes_are_input_since=18)
        if op == "permute":
            return self._op("Transpose", *args, perm=detail)
        if op in ("reshape", "broadcast"):
            return self._op("Reshape" if op == "reshape" else "Expand", *args, self._shape(node.shape))
        if op == "slice":
            return self._slice(node, *args)
        if op == "concat":
            return self._op("Concat", *args, axis=detail)
        if op == "take":
            return self._op("Gather", *args)
        if op == "lookup":
            table, indices = (self._graph.nodes[arg].shape for arg in node.args)
            if len(indices) == 2:  # then all members read the same places
                return self._op(
                    "Gather",
                    self._op("Reshape", args[0], self._constant([*table[:-2], -1])),
                    args[1],
                    axis=-1,
                )
        if op == "bitwise_and" and (modulus := self._power_of_two_above(node.args[1])):
            return self._op("Mod", args[0], self._constant(modulus, dtype))  # BitwiseAnd needs opset 18
        if op in _OR_EQUAL and self._opset >= 12:
            return self._op(f"{_OR_EQUAL[op]}OrEqual", *args)
        if op in _OR_EQUAL:
            return self._op("Or", self._op(_OR_EQUAL[op], *args), self._op("Equal", *args))
        if op in ("maximum", "minimum") and dtype.startswith("int") and self._opset < 12:
            return self._op("Where", self._op("Greater" if op == "maximum" else "Less", *args), *args)
        if op == "where" and dtype == "bool":  # ONNX Runtime has no Where for booleans
            condition, chosen, other = args
            otherwise = self._op("And", self._op("Not", condition), other)
            return self._op("Or", self._op("And", condition, chosen), otherwise)
        if op in _COMPOSED:
            return str(_COMPOSED[op](self._op, lambda number: self._constant(number, dtype), *args))
        name = _NAMES.get(op) or (dtype == "bool" and _ON_BOOLEANS.get(op))
        if not name:
            raise NotCompilable(f"ONNX has no {op} for {dtype}")
        return self._op(name, *args)
