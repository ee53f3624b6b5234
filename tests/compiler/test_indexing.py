"""`lookup`, `scatter_add` and the sparse loops, against NumPy's indexing and `add.at`."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from anymlp import backends, engines
from anymlp.compiler.graph import DynamicDim, NotCompilable, Role
from anymlp.compiler.kernels import Loop, SparseLoop
from anymlp.compiler.namespace import make_graph
from anymlp.compiler.plan import make_plan
from anymlp.formulas.indexing import lookup, scatter_add, squared_norm, where_touched
from tests.compiler.support import compiled, record
from tests.conftest import make_setup

HEIGHT = 40  # of each group's part of a table


@pytest.fixture(params=["numpy", "cupy"])
def place(request):
    return make_setup(request.config, request.param, "compiled").place


def terms(rows, groups, width, seed=0):
    """Indices in which each group has rows of its own, and whole numbers for values, whose sums are exact."""
    random = np.random.default_rng(seed)
    picked = random.integers(0, HEIGHT - 5, (rows, groups)) + HEIGHT * np.arange(groups)
    indices = (picked[:, :, None] * width + np.arange(width)).reshape(rows, -1).astype(np.int32)
    return indices, random.integers(-3, 4, indices.shape).astype(np.float32)


def added(indices, values, shape):
    sums = np.zeros(shape, values.dtype)
    np.add.at(sums.reshape(-1), indices, values)
    return sums


def step_graph(update, shape, groups, batch_size):
    """Record `table = update(xp, table, sums)`, for the sums of each batch."""

    def graph(xp, recorder):
        table = recorder.input(Role.CARRIED, shape, "float32")
        rows = (DynamicDim(batch_size), groups * shape[1])
        indices, values = (recorder.input(Role.STREAM, rows, dtype) for dtype in ("int32", "float32"))
        return recorder.graph([update(xp, table, scatter_add(xp, [indices], [values], shape, groups))])

    return make_graph(graph)


UPDATES = {
    "touched": lambda xp, table, sums: where_touched(xp, sums, table / 2 + sums, table),
    "all": lambda xp, table, sums: table / 2 + sums,
    "by row": lambda xp, table, sums: where_touched(xp, sums, xp.sum(sums, axis=-1, keepdims=True), table),
    "clipped": lambda xp, table, sums: where_touched(xp, sums, table + sums / squared_norm(xp, sums), table),
}


@pytest.mark.parametrize(
    ("name", "groups", "width", "batch_size"),
    [
        *((name, 3, 2, 16) for name in UPDATES),
        ("touched", 1, 1, 7),
        ("touched", 1, 37, 50),
        ("touched", 5, 4, 3000),
    ],
)
def test_each_step_sees_the_sums_of_its_own_batch(place, name, groups, width, batch_size):
    shape, (indices, values) = (groups * HEIGHT, width), terms(2 * batch_size + 3, groups, width)
    values = abs(values) if place.is_cupy else values  # terms that cancel leave rounding in fixed point
    executable = engines.make_executable(step_graph(UPDATES[name], shape, groups, batch_size), place)
    executable.load(0, place.put(expected := np.ones(shape, np.float32)))
    executable.run([place.put(indices), place.put(values)])
    for start in range(0, len(indices), batch_size):
        batch = slice(start, start + batch_size)
        expected = UPDATES[name](np, expected, added(indices[batch], values[batch], shape))
    assert_allclose(backends.to_host(executable.snapshot()[0]), expected, rtol=2e-6, atol=1e-6)


@pytest.mark.parametrize(("name", "passes"), [("touched", 0), ("clipped", 0), ("all", 1)])
def test_only_an_update_that_needs_it_takes_a_pass_over_the_table(name, passes):
    kernels = make_plan(step_graph(UPDATES[name], (1000, 2), 3, 16)).kernels
    assert sum(isinstance(k, Loop) and k.shape == (1000, 2) for k in kernels) == passes
    assert sum(isinstance(k, SparseLoop) for k in kernels) == 1


def test_a_scatter_stays_within_its_table(place):
    indices = np.int32([[-1], [2**31 - 1], [-(2**31)], [2]])
    executable = engines.make_executable(step_graph(UPDATES["touched"], (5, 1), 1, 4), place)
    executable.run([place.put(indices), place.put(np.float32([[1], [2], [4], [9]]))])
    assert backends.to_host(executable.snapshot()[0]).ravel().tolist() == [5, 0, 9, 0, 2]


def test_a_value_that_is_not_finite_reaches_the_table(place):
    executable = engines.make_executable(step_graph(UPDATES["touched"], (5, 1), 1, 4), place)
    executable.run([place.put(np.int32([[1], [1]])), place.put(np.float32([[np.nan], [np.nan]]))])
    assert np.isnan(backends.to_host(executable.snapshot()[0])).ravel().tolist() == [0, 1, 0, 0, 0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("members", "groups", "width"), [((), 19, 1), ((3,), 1, 2), ((), 5, 6), ((3,), 2, 32)]
)
def test_a_lookup_reads_each_tables_own_entries(members, groups, width, dtype):
    table = np.random.default_rng(0).standard_normal((*members, groups * HEIGHT, width)).astype(dtype)
    indices, _ = terms(7, groups, width)
    expected = table.reshape(*members, -1)[..., indices]
    assert_array_equal(lookup(np, table, indices), expected)
    assert_array_equal(compiled(lookup, table, indices), expected)
    assert_array_equal(compiled(lambda xp, t, i: lookup(xp, t.mT.mT * 1, i + 0), table, indices), expected)


@pytest.mark.parametrize("width", [1, 2, 8])
def test_a_lookup_stays_within_its_table(width):
    indices = np.int32([[-1], [2**31 - 1], [-(2**31)], [5 * width - 1]]).repeat(width, axis=1)
    assert (compiled(lookup, np.ones((5, width)), indices) == 1).all()


def test_a_stack_of_sums_is_added_up_as_one():
    def function(xp, indices, values):
        return xp.sum(scatter_add(xp, [indices], [values], (HEIGHT, 3)), axis=0)

    indices, values = (
        np.stack(each) for each in zip(*(terms(9, 1, 3, seed) for seed in range(4)), strict=True)
    )
    assert_array_equal(compiled(function, indices, values), added(indices, values, (HEIGHT, 3)))
    assert_array_equal(function(np, indices, values), added(indices, values, (HEIGHT, 3)))
    assert [b.shape for b in make_plan(record(function, indices, values)).inputs[Role.SUMS]] == [(HEIGHT, 3)]


def test_terms_that_do_not_fit_their_table_are_refused():
    indices, values = terms(4, 2, 3)
    with pytest.raises(NotCompilable, match="no terms"):
        record(lambda xp, i, v: scatter_add(xp, [i], [v], (99, 4), 2), indices, values)
    with pytest.raises(NotCompilable, match="int32"):
        record(lookup, values, indices.astype(np.int64))
