"""Compiled operations against NumPy's."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.compiler.cpu import jit, target
from anymlp.compiler.graph import ELEMENTWISE, NotCompilable
from anymlp.compiler.kernels import Loop
from anymlp.compiler.namespace import _DERIVED
from anymlp.compiler.plan import make_plan
from tests.compiler.support import compiled, record

AWKWARD = np.array([0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 40, np.inf, -np.inf, np.nan])
WHOLE = np.array([0, 1, -1, 5, 31, 32, 70, -9, 2**31 - 1, -(2**31)], np.int32)
UFUNCS = sorted(name for name in {*ELEMENTWISE, *_DERIVED} if isinstance(getattr(np, name), np.ufunc))


@pytest.mark.parametrize("name", [*UFUNCS, "round"])
def test_elementwise_operations(name):
    values = WHOLE if name.startswith("bitwise") else AWKWARD
    operands = [values[:, None].copy(), values][: getattr(getattr(np, name), "nin", 1)]
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(*operands)
    found = compiled(lambda xp, *args: getattr(xp, name)(*args), *operands)
    assert found.dtype == expected.dtype
    assert_allclose(found, expected, rtol=1e-14)


EXPRESSIONS = {
    "row sums": lambda xp, x: xp.sum(x, axis=-1),
    "middle sums": lambda xp, x: xp.sum(x * x, axis=1, keepdims=True),
    "whole sum": lambda xp, x: xp.sum(x),
    "first maxima": lambda xp, x: xp.max(x, axis=0),
    "minima and means": lambda xp, x: xp.min(x, axis=-1) - xp.mean(x, axis=-1),
    "centred": lambda xp, x: x - xp.max(x, axis=-1, keepdims=True),
    "slices": lambda xp, x: x[1, ::-2, 3:17] + x[0, None, 2, 1:15],
    "permuted": lambda xp, x: xp.permute_dims(x, (2, 0, 1)) + 1,
    "reshaped": lambda xp, x: xp.reshape(x.mT, (5, -1)) * 2,
    "batched product": lambda xp, x: x @ x.mT,
    "broadcast product": lambda xp, x: x.mT @ x[0],
    "ranges": lambda xp, x: xp.where(xp.arange(19) > 4, x, xp.clip(x, -0.5, 0.5)),
    "casts": lambda xp, x: xp.astype(xp.astype(9 * x, xp.int32), xp.float64) + xp.astype(x > 0, xp.float32),
    "used across rows": lambda xp, x: xp.exp(x[0, :, :5]) + xp.exp(x[0, :, :5]).mT,
}


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_views_and_reductions(name):
    x = np.random.default_rng(0).standard_normal((3, 5, 19))
    assert_allclose(compiled(EXPRESSIONS[name], x), EXPRESSIONS[name](np, x), atol=1e-13)


LENGTHS = st.one_of(
    st.integers(1, 9), st.integers(10, 100), st.integers(101, 1100), st.sampled_from([256, 1024])
)


@settings(max_examples=200)
@example(shape=(67, 301, 200), turned=(True, False), dtype="float32", lacking=())  # packed, with a short tile
@given(
    shape=st.tuples(LENGTHS, LENGTHS, LENGTHS),
    turned=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from(["float32", "float64"]),
    lacking=st.sampled_from([(), ("avx512",), ("avx", "fma", "f16c", "vaes", "vpclmul")]),
)
def test_products_are_exact_on_whole_numbers_at_each_vector_width(shape, turned, dtype, lacking):
    random = np.random.default_rng(0)
    left, right = (random.integers(-4, 5, size).astype(dtype) for size in (shape[:2], shape[1:]))
    stored = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((left, right), turned, strict=True)]
    host = target.host()
    features = ["-" + f[1:] if f[1:].startswith(lacking) else f for f in host.features.split(",")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: host._replace(features=",".join(features)))
        found = compiled(lambda xp, a, b: (a.mT if turned[0] else a) @ (b.mT if turned[1] else b), *stored)
    assert_array_equal(found, left @ right)


def test_a_chain_of_elementwise_operations_is_one_loop():
    graph = record(lambda xp, x, b: xp.tanh(x + b) * 2 - xp.exp(x), np.ones((4, 5)), np.ones(5))
    assert [type(kernel) for kernel in make_plan(graph).kernels] == [Loop]


@pytest.mark.parametrize(
    "function",
    [
        lambda xp, x: x[x > 0],
        lambda xp, x: x if x[0, 0] else -x,
        lambda xp, x: x + x.mT,
        lambda xp, x: x @ x,
        lambda xp, x: x[:0],
        lambda xp, x: xp.astype(x, np.float16),
        lambda xp, x: xp.take(x, xp.arange(9), axis=0),
    ],
)
def test_what_lies_outside_the_list_is_refused(function):
    with pytest.raises(NotCompilable):
        record(function, np.ones((2, 3)))
