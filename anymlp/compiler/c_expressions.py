"""A loop's instructions as expressions of C99 or CUDA C++ that mean what the Array API says."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .kernels import BFLOAT16, Instruction, Loop

TYPES = {"bool": "bool", "int32": "int", "int64": "long long", "float32": "float", "float64": "double"}
TYPES[BFLOAT16] = "bf16"  # which tiles.cuh defines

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
_EXTREMES = {"maximum": ">", "minimum": "<"}
# Templates, in which {0}, {1} and {2} are the arguments.
_ON_ANY = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _OPERATORS.items()},
    "astype": "({type}){0}",
    "where": "{0} ? {1} : {2}",
    "negative": "-{0}",
    # fmax would drop NaN.
    **{op: f"{{0}} {sign} {{1}} || {{0}} != {{0}} ? {{0}} : {{1}}" for op, sign in _EXTREMES.items()},
}
# C leaves signed overflow and long shifts undefined.
_ON_INTEGERS = {
    **{op: f"(unsigned {{type}}){{0}} {_OPERATORS[op]} {{1}}" for op in ("add", "subtract", "multiply")},
    "negative": "0 - (unsigned {type}){0}",
    "abs": "{0} < 0 ? 0 - (unsigned {type}){0} : {0}",
    "bitwise_left_shift": "(unsigned {type}){1} < {bits} ? (unsigned {type}){0} << {1} : 0",
    "bitwise_right_shift": "{0} >> ((unsigned {type}){1} < {bits} ? {1} : {bits} - 1)",
}
_REDUCTIONS = {"sum": ("add", 0.0), "max": ("maximum", -math.inf)}
_C_NAMES = {"abs": "fabs", "round": "rint"}
# Rough counts of machine instructions for each operation.
_ONE_INSTRUCTION = {
    "load",
    "constant",
    *_ON_ANY,
    *_ON_INTEGERS,
    "copysign",
    "floor",
    "ceil",
    "round",
    "trunc",
}
_COSTS = {
    **dict.fromkeys(_ONE_INSTRUCTION, 1),
    "divide": 10,
    "sqrt": 10,
    "sin": 80,
    "cos": 80,
    "tan": 80,
    "pow": 80,
}


def _by_bits(data: bytes, dtype: str) -> str:
    """Write a constant by its bits, since NVRTC has no names for infinity and NaN."""
    bits = hex(int.from_bytes(data, "little"))
    as_float = {"float32": f"__int_as_float((int){bits}u)", "float64": f"__longlong_as_double({bits}ull)"}
    return as_float.get(dtype, f"({TYPES[dtype]}){bits}ull")


def c_number(value: float, dtype: str) -> str:
    """Write a C constant expression. Floats are hexadecimal, which is exact and quick to parse."""
    if isinstance(value, int):  # C has no negative literals, and the lowest integer has no opposite
        return f"({value + 1} - 1)" if value < 0 else str(int(value))
    if not math.isfinite(value):
        return str(value).replace("inf", "INFINITY").replace("nan", "NAN")
    digits, _, exponent = value.hex().partition("p")
    return f"{digits.rstrip('0').rstrip('.')}p{exponent}{'f' * (dtype == 'float32')}"


class Dialect(NamedTuple):
    """What differs between the languages of the C family."""

    literal: Callable[[bytes, str], str]
    on_floats: Mapping[str, str]  # templates that replace the common ones
    on_integers: Mapping[str, str]


CUDA = Dialect(_by_bits, {}, {})
C99 = Dialect(
    lambda data, dtype: c_number(np.frombuffer(data, dtype).item(), dtype),
    # `||` is a branch, which keeps a loop from being vectorised.
    {op: f"(({{0}} {sign} {{1}}) | ({{0}} != {{0}})) ? {{0}} : {{1}}" for op, sign in _EXTREMES.items()},
    # C compilers warn of the common templates, which compare an integer with itself and mix signs.
    {op: f"{{0}} {sign} {{1}} ? {{0}} : {{1}}" for op, sign in _EXTREMES.items()}
    | {"abs": "{0} < 0 ? ({type})(0 - (unsigned {type}){0}) : {0}"},
)


def expression(instruction: Instruction, args: Sequence[str], dialect: Dialect = CUDA) -> str:
    """Write one instruction, given the names of its arguments."""
    op, _, dtype, detail = instruction
    if op == "constant":
        return dialect.literal(detail, dtype)
    special = {**_ON_INTEGERS, **dialect.on_integers} if dtype.startswith("int") else dialect.on_floats
    if template := special.get(op) or _ON_ANY.get(op):
        return template.format(*args, type=TYPES[dtype], bits=8 * np.dtype(dtype).itemsize)
    return f"{_C_NAMES.get(op, op)}{'f' * (dtype == 'float32')}({', '.join(args)})"


def clamped(index: str, count: int) -> str:
    """Write a computed index, brought into `range(count)`."""
    return f"{index} < 0 ? 0 : {index} < {count} ? {index} : {count - 1}"


def reduction_start(reduction: str, dtype: str, dialect: Dialect = CUDA) -> str:
    """Write the value from which a sum or a maximum starts."""
    return dialect.literal(np.array(_REDUCTIONS[reduction][1], dtype).tobytes(), dtype)


def reduction_step(reduction: str, dtype: str, total: str, term: str, dialect: Dialect = CUDA) -> str:
    """Write the statement that takes a term into a running sum or maximum."""
    instruction = Instruction(_REDUCTIONS[reduction][0], (), dtype)
    return f"{total} = {expression(instruction, [total, term], dialect)};"


def instruction_count(loop: Loop) -> int:
    """Estimate the machine instructions that one element of a loop takes."""
    costs = [(_COSTS.get(each.op, 20), each.dtype) for each in loop.body]
    return sum(cost * (3 if cost > 1 and dtype == "float64" else 1) for cost, dtype in costs)
