"""The recorded forward pass as an ONNX model. It knows operations, and no formula of the network's."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ..compiler.graph import DynamicDim, Graph, Node, NotCompilable, Role, Shape

_OPSET, _IR_VERSION, _MAX_BYTES = 17, 8, 2**31 - 2**20

_SAME = "abs acos acosh add asin asinh atan atanh ceil cos cosh equal exp floor greater less log pow round"
_NAMES = {op: op.capitalize() for op in f"{_SAME} sin sinh sqrt tan tanh where".split()} | {
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "negative": "Neg",
    "maximum": "Max",
    "minimum": "Min",
    "matmul": "MatMul",
    "less_equal": "LessOrEqual",
    "greater_equal": "GreaterOrEqual",
}
_ON_BOOLEANS = {"bitwise_and": "And", "bitwise_or": "Or", "bitwise_xor": "Xor"}


def _log1p(op: Any, number: Any, x: str) -> Any:
    u = op("Add", x, number(1))  # log(u) x / (u - 1) makes up for the rounding of 1 + x
    corrected = op("Mul", op("Log", u), op("Div", x, op("Sub", u, number(1))))
    return op("Where", op("Equal", u, number(1)), x, corrected)


# What ONNX lacks, in terms of what it has.
_COMPOSED: dict[str, Callable[..., Any]] = {
    "log1p": _log1p,
    "expm1": lambda op, number, x: op("Sub", op("Exp", x), number(1)),
    "not_equal": lambda op, number, x, y: op("Not", op("Equal", x, y)),
    "trunc": lambda op, number, x: op("Mul", op("Sign", x), op("Floor", op("Abs", x))),
    "hypot": lambda op, number, x, y: op("Sqrt", op("Add", op("Mul", x, x), op("Mul", y, y))),
    "copysign": lambda op, number, x, y: op(
        "Where", op("Less", y, number(0)), op("Neg", op("Abs", x)), op("Abs", x)
    ),
}


def to_onnx(graph: Graph, arrays: list[Any]) -> bytes:
    """Translate a graph, whose fixed inputs have these values."""
    try:
        import onnx
    except ImportError as error:
        raise ImportError("to_onnx needs the package onnx: install anymlp's 'onnx' extra") from error
    if sum(array.nbytes for array in arrays) > _MAX_BYTES:
        raise ValueError("an ONNX file holds at most 2 GB, and this network is larger")
    return _Writer(onnx, graph, arrays).model()


class _Writer:
    def __init__(self, onnx: Any, graph: Graph, arrays: list[Any]) -> None:
        self._onnx, self._graph, self._arrays = onnx, graph, arrays
        self._nodes: list[Any] = []
        self._initializers: list[Any] = []

    def model(self) -> bytes:
        helper, nodes, (last,) = self._onnx.helper, self._graph.nodes, self._graph.results
        live = {last}
        for position in reversed(range(len(nodes))):
            live.update(nodes[position].args if position in live else ())
        names: dict[int, str] = {}
        for position in sorted(live):
            names[position] = self._translate(nodes[position], [names[arg] for arg in nodes[position].args])
        self._nodes.append(helper.make_node("Identity", [names[last]], ["y"]))
        first = next(node for node in nodes if node.detail == (Role.STREAM, 0))
        x, y = (
            helper.make_tensor_value_info(name, self._type(node.dtype), ["rows", *node.shape[1:]])
            for name, node in (("X", first), ("y", nodes[last]))
        )
        graph = helper.make_graph(self._nodes, "anymlp", [x], [y], self._initializers)
        imports = [helper.make_opsetid("", _OPSET)]
        model = helper.make_model(
            graph, producer_name="anymlp", opset_imports=imports, ir_version=_IR_VERSION
        )
        return bytes(model.SerializeToString())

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
        rows = self._op("Shape", "X", end=1) if any(isinstance(dim, DynamicDim) for dim in shape) else ""
        dims = [rows if isinstance(dim, DynamicDim) else self._constant([dim]) for dim in shape]
        return self._op("Concat", *dims, axis=0) if dims else self._constant([])

    def _translate(self, node: Node, args: list[str]) -> str:
        op, dtype, detail = node.op, node.dtype, node.detail
        if op == "input":
            return "X" if detail[0] is Role.STREAM else self._constant(self._arrays[detail[1]], dtype)
        if op == "constant":
            return self._constant(np.frombuffer(detail, dtype).reshape(node.shape), dtype)
        if op == "astype":
            return self._op("Cast", *args, to=self._type(dtype))
        if op == "sum":
            return self._op("ReduceSum", *args, self._constant([-1]))
        if op == "max":
            return self._op("ReduceMax", *args, axes=[-1])
        if op == "permute":
            return self._op("Transpose", *args, perm=detail)
        if op in ("reshape", "broadcast"):
            return self._op("Reshape" if op == "reshape" else "Expand", *args, self._shape(node.shape))
        if op == "slice":
            for axis, ((start, step), dim) in enumerate(zip(detail, node.shape, strict=True)):
                if isinstance(dim, int):
                    args = [
                        self._op("Gather", *args, self._constant(start + step * np.arange(dim)), axis=axis)
                    ]
            return args[0]
        if op in _COMPOSED:
            return str(_COMPOSED[op](self._op, lambda number: self._constant(number, dtype), *args))
        name = _NAMES.get(op) or (dtype == "bool" and _ON_BOOLEANS.get(op))
        if not name:
            raise NotCompilable(f"ONNX has no {op} for {dtype}")
        return self._op(name, *args)
