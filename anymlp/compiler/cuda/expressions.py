"""A loop's instructions as CUDA C++ that means what the Array API says."""

from collections.abc import Sequence

import numpy as np

from ..kernels import Instruction, Loop

TYPES = {"bool": "bool", "int32": "int", "int64": "long long", "float32": "float", "float64": "double"}

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
    "bitwise_and": "&",
    "bitwise_or": "|",
    "bitwise_xor": "^",
}
_ON_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    "astype": "({type}){0}",
    "where": "{0} ? {1} : {2}",
    "negative": "-{0}",
    "maximum": "{0} > {1} || {0} != {0} ? {0} : {1}",  # fmax would drop NaN
    "minimum": "{0} < {1} || {0} != {0} ? {0} : {1}",
}
# C++ leaves signed overflow and long shifts undefined.
_ON_INTEGERS = {
    **{op: f"(unsigned {{type}}){{0}} {_OPERATORS[op]} {{1}}" for op in ("add", "subtract", "multiply")},
    "negative": "0 - (unsigned {type}){0}",
    "abs": "{0} < 0 ? 0 - (unsigned {type}){0} : {0}",
    "bitwise_left_shift": "(unsigned {type}){1} < {bits} ? (unsigned {type}){0} << {1} : 0",
    "bitwise_right_shift": "{0} >> ((unsigned {type}){1} < {bits} ? {1} : {bits} - 1)",
}
_C_NAMES = {"abs": "fabs", "round": "rint"}
_SINGLE = {"load", "constant", *_ON_ANY, *_ON_INTEGERS, "copysign", "floor", "ceil", "round", "trunc"}
_LENGTHS = {**dict.fromkeys(_SINGLE, 1), "divide": 10, "sqrt": 10, "sin": 80, "cos": 80, "tan": 80, "pow": 80}


def literal(data: bytes, dtype: str) -> str:
    """Write a constant by its bits, since NVRTC has no names for infinity and NaN."""
    bits = hex(int.from_bytes(data, "little"))
    as_float = {"float32": f"__int_as_float((int){bits}u)", "float64": f"__longlong_as_double({bits}ull)"}
    return as_float.get(dtype, f"({TYPES[dtype]}){bits}ull")


def expression(instruction: Instruction, args: Sequence[str]) -> str:
    op, _, dtype, detail = instruction
    if op == "constant":
        return literal(detail, dtype)
    if template := (dtype.startswith("int") and _ON_INTEGERS.get(op)) or _ON_ANY.get(op):
        return template.format(*args, type=TYPES[dtype], bits=8 * np.dtype(dtype).itemsize)
    return f"{_C_NAMES.get(op, op)}{'f' * (dtype == 'float32')}({', '.join(args)})"


def instruction_count(loop: Loop) -> int:
    """Estimate the GPU instructions that a loop takes for one element."""
    lengths = [(_LENGTHS.get(each.op, 20), each.dtype) for each in loop.body]
    return sum(length * (3 if length > 1 and dtype == "float64" else 1) for length, dtype in lengths)
