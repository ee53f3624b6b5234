"""The generated functions against the C library's, in a wider dtype."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.compiler.support import compiled


def arguments(dtype):
    """Random bit patterns, which cover every exponent, and dense points where the functions bend."""
    random, limits = np.random.default_rng(0), np.finfo(dtype)
    anywhere = np.frombuffer(random.bytes(200_000 * limits.bits // 8), dtype)
    reach = np.log(limits.max)
    dense = [np.linspace(-end, end, 50_001) for end in (1, 3, 25, 1.1 * reach, 4e4)]
    edges = [0, -0.0, np.inf, -np.inf, np.nan, limits.max, limits.min, limits.tiny, limits.tiny / 8, reach]
    near_one = 1 + np.arange(-500, 500) * limits.eps
    return np.concatenate([anywhere, np.concatenate([*dense, edges, near_one]).astype(dtype)])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh", "sin", "cos"])
def test_within_four_units_in_the_last_place(name, dtype):
    x = arguments(dtype)
    found = compiled(lambda xp, x: getattr(xp, name)(x), x)
    with np.errstate(all="ignore"):
        exact = getattr(np, name)(x.astype(np.longdouble))
        rounded = exact.astype(dtype)
        error, unit = abs(found - exact), abs(np.spacing(rounded))
    finite, tiny = np.isfinite(rounded), np.finfo(dtype).tiny
    assert_array_equal(found[~finite], rounded[~finite])
    normal = finite & (abs(rounded) >= tiny) & (abs(rounded) < np.finfo(dtype).max)
    # Subnormal steps are flushed to zero, which costs at most the smallest normal number.
    assert ((error[normal] - tiny) / unit[normal]).max() <= 4
    assert error[finite & (abs(rounded) < tiny)].max(initial=0) <= tiny


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_subnormal_inputs_count_and_subnormal_results_are_not_carried(dtype):
    x = np.finfo(dtype).smallest_normal * np.array([2**-10, -0.5, 1, 4], dtype)
    assert_array_equal(compiled(lambda xp, x: x * 2.0**20, x), x * 2.0**20)
    assert_array_equal(compiled(lambda xp, x: x / 4, x), [0, 0, 0, x[2]])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_hypot_is_found_under_this_systems_name(dtype):
    sides = np.array([[3, 5], [4, 12]], dtype)
    assert_array_equal(compiled(lambda xp, a, b: xp.hypot(a, b), *sides), [5, 13])
