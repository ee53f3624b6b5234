"""The calls of an executable, on each target: passes, reuse with other arrays, and reading."""

import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from anymlp.compiler.cpu.executable import CpuExecutable
from anymlp.compiler.cuda.device import open_device
from anymlp.compiler.cuda.executable import CudaExecutable
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.namespace import make_graph

CAPACITY, MAX_STEPS = 4, 12


def decayed_sums(xp, recorder):
    """Halves a total and adds a multiple of the picked rows, so that every step's bounds show in it."""
    table = recorder.input(Role.FIXED, (DynamicDim(), 2), "float64")
    rows = recorder.input(Role.STREAM, (DynamicDim(CAPACITY),), "int32")
    factor, shift = recorder.input(Role.SCALAR, (), "float64"), recorder.input(Role.SCALAR, (2,), "float64")
    total, steps = recorder.input(Role.CARRIED, (2,), "float64"), recorder.input(Role.CARRIED, (), "int64")
    sums = xp.sum(xp.take(table, rows, axis=0), axis=0)
    return recorder.graph([total / 2 + factor * sums + shift, steps + 1])


@pytest.fixture(params=["numpy", "cupy"])
def target(request):
    """A namespace, and an executable of `decayed_sums` for its arrays."""
    if request.param == "numpy":
        return np, CpuExecutable(make_graph(decayed_sums), MAX_STEPS)
    cupy = request.getfixturevalue("cupy")
    return cupy, CudaExecutable(make_graph(decayed_sums), open_device(cupy.cuda.Device().id), MAX_STEPS)


@pytest.mark.parametrize(("length", "passes"), [(1, 12), (3, 2), (4, 3), (9, 4), (10, 1)])
def test_each_pass_is_cut_into_steps_by_itself(target, length, passes):
    (xp, executable), random = target, np.random.default_rng(0)
    table, rows = random.integers(9, size=(7, 2)) * 1.0, random.integers(7, size=(passes, length), dtype="i4")
    batches = [order[start : start + CAPACITY] for order in rows for start in range(0, length, CAPACITY)]
    factors, shift, expected = np.arange(1.0, 1 + len(batches)), np.array([1.0, 3.0]), np.zeros(2)
    for factor, batch in zip(factors, batches, strict=True):
        expected = expected / 2 + factor * table[batch].sum(axis=0) + shift
    executable.bind([xp.asarray(table)])
    executable.run([xp.asarray(rows.ravel())], [factors, shift], passes)
    assert executable.snapshot()[0].tolist() == expected.tolist()
    assert float(executable.peek(1)) == len(batches)


@pytest.mark.parametrize(
    ("rows", "scalars", "passes"),
    [(7, [1, 0], 2), (6, [1, 0], 0), (0, [1, 0], 1), (13, [1, 0], 13), (6, [[1, 2, 3], 0], 2), (6, [1], 2)],
    ids=["unequal passes", "no pass", "no rows", "too many steps", "a value too many", "a scalar too few"],
)
def test_a_refused_run_takes_no_step(target, rows, scalars, passes):
    xp, executable = target
    executable.bind([xp.ones((1, 2))])
    with pytest.raises(ValueError, match=r"passes|steps|broadcast|zip"):
        executable.run([xp.zeros(rows, "int32")], scalars, passes)
    assert float(executable.peek(1)) == 0


def test_results_are_refused_with_several_passes():
    graph = make_graph(lambda _, r: r.graph([], [-r.input(Role.STREAM, (DynamicDim(2),), "int32")]))
    with pytest.raises(ValueError, match="takes one pass"):
        CpuExecutable(graph).run([np.zeros(4, "int32")], passes=2)


def test_an_executable_is_reused_with_other_tables(target):
    xp, executable = target
    for length in (5, 2, 9):
        table = xp.arange(2.0 * length).reshape(-1, 2).copy()
        executable.clear()
        executable.bind([table])
        executable.run([xp.asarray(np.int32([length - 1]))], [1, 0])
        assert executable.read([executable.peek(0)]) == (table[-1].tolist(), True)
        watched = weakref.ref(table)
        del table
        assert watched() is not None
        executable.unbind()
        assert watched() is None
        with pytest.raises(ValueError, match="not bound"):
            executable.run([xp.zeros(1, "int32")], [1, 0])


@pytest.mark.parametrize("is_read", [False, True])
def test_a_bad_index_does_not_fail_the_next_use(target, is_read):
    xp, executable = target

    def use(index):
        executable.unbind()
        executable.clear()
        executable.bind([xp.ones((2, 2))])
        executable.run([xp.asarray(np.int32([index]))], [1, 0])
        return executable.read([]) if is_read or not index else None

    if is_read or xp is np:  # a GPU reports it only when it is read
        with pytest.raises(IndexError):
            use(2)
    else:
        use(2)
    assert use(0) == ([], True)


@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_read_notices_a_carried_number_that_is_not_finite(target, number):
    xp, executable = target
    executable.load(0, xp.asarray(np.array([1.0, number])))
    before = executable.snapshot()
    assert executable.read([executable.peek(1)]) == ([0], False)
    executable.clear()
    assert executable.read([]) == ([], True)
    assert_array_equal(before[0].tolist(), [1, number])


def test_nbytes_counts_the_scalars_of_all_steps():
    few, many = (CpuExecutable(make_graph(decayed_sums), steps).nbytes for steps in (8, 808))
    assert many - few == 800 * 3 * 8
