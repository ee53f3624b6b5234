"""A float tanh for exported C. libm's is not vectorised, and would take most of a small network's time."""

from typing import Any

import numpy as np

from ..compiler.c_expressions import c_number

_FUNCTION = """\
/* Right to a few units in the last place and, unlike tanhf, vectorisable. */
static inline float {name}(float x) {{
    const float s = x * x;
    const float above = {above};
    const float below = {below};
    const float r = x * above / below;
    return ((fabsf(r) < 1) | (x != x)) ? r : copysignf(1, x);
}}
"""
_LAST_ODD = 25  # cut there, the fraction is right to float's precision until it passes 1, and stays above


def tanh_function(name: str) -> str:
    """Lambert's continued fraction, x / (1 + x² / (3 + x² / (5 + ...))), as a ratio of two polynomials."""
    square, above, below = (np.polynomial.Polynomial(c) for c in ([0, 1], [0], [1]))
    for odd in range(_LAST_ODD, 0, -2):
        above, below = below, odd * below + square * above

    def horner(coefficients: list[Any]) -> str:
        terms = [c_number(float(np.float32(c / coefficients[0])), "float32") for c in coefficients]
        return " + s * (".join(terms) + ")" * (len(terms) - 1)

    return _FUNCTION.format(name=name, above=horner(above.coef.tolist()), below=horner(below.coef.tolist()))
