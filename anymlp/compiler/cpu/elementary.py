"""exp, log, tanh, sin and their relatives as vector code, right to a few units in the last place.

Each reduces its argument to a short interval, where a Taylor series converges to the last bit.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from .ir import Value

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_PI = Fraction("3.141592653589793238462643383279502884197169399375105820974944")


class _Format(NamedTuple):
    """A floating-point format, and the number of terms that each series needs in it."""

    scalar: type
    integer: str
    fraction_bits: int
    bias: int
    exp_terms: int
    log_terms: int
    sine_terms: int
    max_angle: float  # beyond it, three parts of π no longer reduce an angle exactly enough

    def parts(self, constant: Fraction, count: int) -> list[float]:
        """Split a constant into `count` numbers of this format, each holding what the earlier ones lost."""
        parts: list[float] = []
        for _ in range(count):
            parts.append(float(self.scalar(float(constant - sum(map(Fraction, parts))))))
        return parts


_FORMATS = {
    "float": _Format(np.float32, "i32", 23, 127, 7, 4, 6, 2.0**15),
    "double": _Format(np.float64, "i64", 52, 1023, 13, 10, 11, 2.0**30),
}
# ln 2 in two parts. The first is short, so its product with an exponent is exact.
_LN2_HIGH = {kind: round(_LN2 * 2**bits) / 2**bits for kind, bits in [("float", 14), ("double", 40)]}
_LN2_LOW = {kind: float(_LN2 - Fraction(high)) for kind, high in _LN2_HIGH.items()}


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result.mul_add(x, coefficient)
    return result


def _round(x: Value, factor: float) -> tuple[Value, Value]:
    """Return the whole number nearest `x * factor`, and an integer whose low bits hold it."""
    form = _FORMATS[x.kind]
    shift = 1.5 * 2.0**form.fraction_bits  # adding it pushes the fraction out of the mantissa
    shifted = x.mul_add(factor, shift)
    return shifted - shift, shifted.cast("bitcast", form.integer)


def _power_of_two(exponent: Value, kind: str) -> Value:
    form = _FORMATS[kind]
    return ((exponent + form.bias) << form.fraction_bits).cast("bitcast", kind)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """Return `n` (in an integer's low bits) and `p` with exp(x) = 2ⁿ (1 + p)."""
    rounded, n = _round(x, 1 / math.log(2))
    r = rounded.mul_add(-_LN2_LOW[x.kind], rounded.mul_add(-_LN2_HIGH[x.kind], x))
    series = [1 / math.factorial(k) for k in range(2, _FORMATS[x.kind].exp_terms + 1)]
    return n, (r * r).mul_add(_polynomial(r, series), r)


def exp(x: Value) -> Value:
    form = _FORMATS[x.kind]
    limit = (form.bias + form.fraction_bits + 2) * math.log(2)
    n, p = _split_exp(x.at_most(limit).at_least(-limit))
    half = n >> 1  # two factors, since 2ⁿ alone can be out of range when the result is not
    return (p + 1) * _power_of_two(half, x.kind) * _power_of_two(n - half, x.kind)


def _small_expm1(x: Value) -> Value:
    """Return exp(x) - 1 for |x| up to 80."""
    n, p = _split_exp(x)
    scale = _power_of_two(n, x.kind)
    return scale.mul_add(p, scale - 1)


def expm1(x: Value) -> Value:
    return (abs(x) < 80).select(_small_expm1(x), exp(x) - 1)


def tanh(x: Value) -> Value:
    t = _small_expm1(abs(x + x).at_most(40))
    return (t / (t + 2)).intrinsic("copysign", x)


def log(x: Value) -> Value:
    form = _FORMATS[x.kind]
    subnormal = x < 2.0 ** (1 - form.bias)
    bits = subnormal.select(x * 2.0**form.fraction_bits, x).cast("bitcast", form.integer)
    # x = 2ⁿ (1 + f), with 1 + f between √½ and √2.
    root_half: Any = np.array(math.sqrt(0.5), form.scalar)
    n = (bits - int(root_half.view(f"i{root_half.itemsize}"))) >> form.fraction_bits
    f = (bits - (n << form.fraction_bits)).cast("bitcast", x.kind) - 1
    exponent = (n if n.kind == "i32" else n.cast("trunc", "i32")).cast("sitofp", x.kind)
    exponent = subnormal.select(exponent - form.fraction_bits, exponent)
    # log(1 + f) = 2 atanh(s) = 2s + 2s³/3 + ..., and 2s = f - s f keeps the leading term exact.
    s = f / (f + 2)
    square = s * s
    tail = square.mul_add(_polynomial(square, [2 / (2 * k + 3) for k in range(form.log_terms)]), -f)
    result = exponent.mul_add(_LN2_HIGH[x.kind], s.mul_add(tail, exponent * _LN2_LOW[x.kind]) + f)
    special = x.equals(0).select(-math.inf, (x < 0).select(math.nan, x))
    return ((x > 0) & (x < math.inf)).select(result, special)


def log1p(x: Value) -> Value:
    u = x + 1
    lost = (x - (u - 1)) / u  # what rounding 1 + x took away, times the slope of log
    return log(u) + ((u > 0) & (u < math.inf)).select(lost, 0)


def sin(x: Value) -> Value:
    rounded, n = _round(x, 1 / math.pi)
    return _sine("sin", x, rounded, n)


def cos(x: Value) -> Value:
    rounded, n = _round(x + math.pi / 2, 1 / math.pi)
    return _sine("cos", x, rounded - 0.5, n)


def _sine(name: str, x: Value, half_turns: Value, n: Value) -> Value:
    """Return (-1)ⁿ sin(x - half_turns π), or the C library's result where an angle is huge."""
    form = _FORMATS[x.kind]
    r = x
    for part in form.parts(_PI, 3):
        r = half_turns.intrinsic("fma", -part, r)
    square = r * r
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(1, form.sine_terms + 1)]
    result = (r * square).mul_add(_polynomial(square, series), r)
    result = (n & 1).equals(0).select(result, -result)
    huge = abs(x) > form.max_angle
    return x.code.replace_when(huge.any(), [result], lambda: [huge.select(c_library(name, x), result)])[0]


def c_library(name: str, *args: Value) -> Value:
    """Call a function of the C library, lane by lane."""
    code, kind = args[0].code, args[0].kind
    symbol = name + "f" * (kind == "float")
    return code.vector([code.call(symbol, [a.lane(i) for a in args], kind) for i in range(args[0].lanes)])
