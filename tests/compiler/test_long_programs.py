"""Deep networks and long formulas compile, to the right code, with work in proportion to their length."""

import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anymlp
from anymlp import engines
from anymlp.compiler.cpu import executable
from anymlp.compiler.cpu.codegen import generate
from anymlp.compiler.cpu.stages import make_sections
from anymlp.compiler.cpu.target import host
from anymlp.compiler.cuda.program import CudaProgram
from anymlp.compiler.cuda.schedules import choose_schedule
from anymlp.compiler.graph import NotCompilable
from anymlp.compiler.plan import make_plan
from tests.compiler.support import H100, compiled, record
from tests.support import parameters

X = np.random.default_rng(0).standard_normal((128, 4))


def elementwise_chain(xp, x):
    for step in range(700):
        x = x * 0.999 + step
    return x


def chain_of_views(xp, x):
    for _ in range(701):
        x = x.mT[::-1, :]
    return x + 1


def chain_of_scalars(xp, x):
    return x * elementwise_chain(xp, xp.asarray(0.5))


@pytest.mark.parametrize("function", [elementwise_chain, chain_of_views, chain_of_scalars])
def test_a_chain_of_1400_operations(function):
    assert_allclose(compiled(function, X), function(np, X), rtol=1e-13)
    assert "__global__" in CudaProgram(make_plan(record(function, X)), H100).source


@pytest.mark.parametrize(("members", "cores"), [(None, 1), (None, 2), (2, 2)])
def test_a_deep_network_trains_as_on_arrays(monkeypatch, members, cores):
    monkeypatch.setattr(executable, "core_count", lambda: cores)

    def trained(engine):
        net = anymlp.MLP([4, *[24] * 26, 1], members=members, dtype="float64", seed=0)
        net.fit(np.tile(X, (9, 1)), np.tile(X[:, 0], 9), epochs=1, batch_size=1100, engine=engine)
        return parameters(net)

    assert_allclose(trained("compiled"), trained("array"), atol=1e-9)


@pytest.fixture
def step_graph(monkeypatch):
    """A function that records the training step of a network with so many hidden layers."""
    found = []

    def keep(graph, *_):
        found.append(graph)
        raise NotCompilable("only the graph is needed")

    def recorded(depth, members=None):
        with pytest.raises(ValueError, match="only the graph"):
            anymlp.MLP([4, *[16] * depth, 1], members=members).fit(X, X[:, 0], engine="compiled")
        return found[-1]

    monkeypatch.setattr(engines, "make_executable", keep)
    return recorded


def lines_run(function, *args):
    """A measure of work that no other load on the machine changes."""
    count, before = 0, sys.gettrace()

    def trace(*_):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("members", [None, 2])
def test_planning_for_the_cpu_is_linear_in_depth(step_graph, members):
    def plan(graph):
        make_sections(make_plan(graph).kernels, graph.members, threads=2, work_to_share=0)

    shallow, deep = (lines_run(plan, step_graph(depth, members)) for depth in (10, 60))
    assert deep < 6 * shallow


def test_planning_for_cuda_is_nearly_linear_in_depth(step_graph, monkeypatch):
    monkeypatch.setattr("anymlp.compiler.cuda.schedules._SMALL_SHARED_BYTES", 2048)  # few layers fill it
    plans = [make_plan(step_graph(depth)) for depth in (10, 60)]
    shallow, deep = (lines_run(choose_schedule, plan, H100, "wide") for plan in plans)
    assert deep < 7 * shallow


def test_no_function_for_llvm_grows_with_depth(step_graph):
    texts = (generate(make_plan(step_graph(depth)), host(), 1).text for depth in (25, 75))
    shallow, deep = (max(map(len, text.split("define "))) for text in texts)
    assert deep < 1.5 * shallow
