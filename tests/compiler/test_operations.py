"""Compiled operations against NumPy's."""

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from anymlp.compiler.cpu import executable, jit, target
from anymlp.compiler.cpu.rewrites import SymmetricMatmul, mark_symmetric
from anymlp.compiler.graph import NotCompilable
from anymlp.compiler.kernels import Loop
from anymlp.compiler.plan import make_plan
from tests.compiler.support import EXPRESSIONS, compiled, every_operation, record, trained_with_concats


def test_elementwise_operations():
    for expected, found in every_operation():
        assert_allclose(found, expected, rtol=1e-14)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_views_and_reductions(name):
    x = np.random.default_rng(0).standard_normal((3, 5, 19))
    assert_allclose(compiled(EXPRESSIONS[name], x), EXPRESSIONS[name](np, x), atol=1e-13)


@pytest.mark.parametrize("columns", [2, 3, 5, 7, 8])
def test_rows_that_share_a_vector_stay_apart(columns):
    def function(xp, x, row):
        y = x * row[::-1]
        return xp.where(y > 0, y - xp.max(y, axis=-1, keepdims=True), xp.sum(y, axis=-1, keepdims=True))

    x = np.random.default_rng(0).integers(-9, 9, (23, columns)).astype(np.float32)
    x[4, -1], x[11, 0] = np.nan, -np.inf
    row = np.arange(1, columns + 1, dtype=np.float32)
    assert_array_equal(compiled(function, x, row), function(np, x, row))


@pytest.mark.parametrize("widths", [(1, 1), (1, 2, 1), (3, 16, 40)])
@pytest.mark.parametrize("rows", [1, 700])
def test_a_concat_keeps_every_bit_beside_nan_and_infinity(rows, widths):
    def function(xp, *parts):
        return xp.concat([-part for part in parts], axis=-1)

    random = np.random.default_rng(0)
    values = np.float32([np.nan, np.inf, -np.inf, 0.0, -0.0, 0.1, 3e38])
    parts = [random.choice(values, (rows, width)) for width in widths]
    assert compiled(function, *parts).tobytes() == function(np, *parts).tobytes()


def test_the_loop_that_computes_a_part_writes_it_into_the_concat():
    def function(xp, x):
        hidden = xp.tanh(x)
        return xp.concat([hidden, hidden * hidden], axis=1) + 1

    assert [len(kernel.writes) for kernel in make_plan(record(function, np.ones((4, 5)))).kernels] == [2, 1]


@pytest.mark.parametrize(("members", "rows", "width"), [(None, 45, 3), (None, 2500, 40), (2, 900, 24)])
def test_concats_train_as_on_arrays(members, rows, width):
    found, expected = (
        trained_with_concats(engine, rows, width, members=members, dtype="float64")
        for engine in ("compiled", "array")
    )
    assert_allclose(found, expected, atol=1e-12)


LENGTHS = st.one_of(
    st.integers(1, 9), st.integers(10, 100), st.integers(101, 1100), st.sampled_from([256, 1024])
)


@settings(max_examples=200)
@example(shape=(67, 301, 200), turned=(True, False), dtype="float32", lacking=())  # packed, with a short tile
@example(shape=(1, 300, 531), turned=(False, False), dtype="float32", lacking=())  # one row
@example(shape=(1, 77, 3), turned=(False, False), dtype="float64", lacking=())
@example(shape=(1, 77, 35), turned=(False, True), dtype="float32", lacking=())
@given(
    shape=st.tuples(LENGTHS, LENGTHS, LENGTHS),
    turned=st.tuples(st.booleans(), st.booleans()),
    dtype=st.sampled_from(["float32", "float64"]),
    lacking=st.sampled_from([(), ("avx512",), ("avx", "fma", "f16c", "vaes", "vpclmul")]),
)
def test_matmuls_are_exact_on_whole_numbers_at_each_vector_width(shape, turned, dtype, lacking):
    random = np.random.default_rng(0)
    left, right = (random.integers(-4, 5, size).astype(dtype) for size in (shape[:2], shape[1:]))
    stored = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((left, right), turned, strict=True)]
    host = target.host()
    features = ["-" + f[1:] if f[1:].startswith(lacking) else f for f in host.features.split(",")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: host._replace(features=",".join(features)))
        found = compiled(lambda xp, a, b: (a.mT if turned[0] else a) @ (b.mT if turned[1] else b), *stored)
    assert_array_equal(found, left @ right)


@pytest.mark.parametrize(
    ("shape", "dtype", "cores"),
    [((256, 600), "float32", 2), ((131, 300), "float64", 7), ((2, 700, 150), "float32", 3)],
)
def test_symmetric_matmuls_are_exact_on_whole_numbers(monkeypatch, shape, dtype, cores):
    def function(xp, x):
        wide = x if shape[-2] < shape[-1] else x.mT
        gram = wide @ wide.mT
        lopsided = gram + xp.astype(xp.arange(gram.shape[-1]) & 1, gram.dtype)
        return gram @ gram + lopsided @ lopsided

    for name in ("core_count", "thread_limit"):
        monkeypatch.setattr(executable, name, lambda: cores)
    x = np.random.default_rng(0).integers(-1, 2, shape).astype(dtype)
    kernels = mark_symmetric(make_plan(record(function, x)).kernels)
    assert sum(isinstance(kernel, SymmetricMatmul) for kernel in kernels) == 2
    assert_array_equal(compiled(function, x), function(np, x))


def test_values_that_share_memory_are_not_overwritten_early():
    def function(xp, x, w):
        first = x @ w
        second = (first + 1) @ w
        third = (second[:, ::-1] + second) @ w
        return (third * 2) @ w - first

    x, w = (np.random.default_rng(rows).integers(-2, 3, (rows, 20)) * 1.0 for rows in (600, 20))
    assert_array_equal(compiled(function, x, w), function(np, x, w))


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
        lambda xp, x: xp.concat([x, x.mT]),
        lambda xp, x: xp.concat([x, x[:, 0]], axis=1),
        lambda xp, x: xp.round(x, 2),
        lambda xp, x: xp.maximum(x, None),
        lambda xp, x: xp.astype(x, np.float16),
        lambda xp, x: xp.take(x, xp.arange(9), axis=0),
    ],
)
def test_what_lies_outside_the_list_is_refused(function):
    with pytest.raises(NotCompilable):
        record(function, np.ones((2, 3)))
