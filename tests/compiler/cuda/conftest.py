import numpy as np
import pytest

import anymlp
from anymlp import engines
from anymlp.backends import Backend
from anymlp.compiler.cuda import program
from anymlp.compiler.cuda.device import open_device
from anymlp.compiler.cuda.schedules import SCHEDULES
from anymlp.compiler.graph import NotCompilable
from tests.compiler.support import H100


@pytest.fixture
def device(cupy):
    return open_device(cupy.cuda.Device().id)


@pytest.fixture(params=SCHEDULES)
def schedule(request, device, monkeypatch):
    """While it lasts, every program takes this schedule or is refused."""
    monkeypatch.setattr(device, "schedule", request.param)
    choose = program.choose_schedule

    def choose_or_skip(*args):
        try:
            return choose(*args)
        except NotCompilable:
            if device.limits.shared_bytes < H100.shared_bytes:
                pytest.skip("the step does not fit this schedule on this GPU")
            raise

    monkeypatch.setattr(program, "choose_schedule", choose_or_skip)
    return request.param


@pytest.fixture
def occupy(cupy):
    """A function that keeps the current stream busy for about so many seconds."""
    code = (
        'extern "C" __global__ void spin(long long n) { for (long long t = clock64(); clock64() - t < n;); }'
    )
    spin = cupy.RawKernel(code, "spin")
    spin.compile()
    return lambda seconds=0.2: spin((1,), (1,), (int(seconds * 2e9),))


@pytest.fixture
def graphs(monkeypatch):
    """Collects what NumPy networks record, at the sizes that a GPU would get. The CPU does the work."""
    found, make_executable = [], engines.make_executable
    monkeypatch.setattr(Backend, "on_host", False)
    monkeypatch.setattr(
        engines, "make_executable", lambda *args: found.append(args[0]) or make_executable(*args)
    )
    return found


class StepRecorded(Exception):
    """Ends a fit as soon as its graph is known."""


@pytest.fixture
def step_graph(monkeypatch):
    """A function that records the training step of a network with these sizes."""

    def keep(graph, backend):
        raise StepRecorded(graph)

    def record(sizes, batch_size, form=None, **options):
        form = {"output": "softmax" if sizes[-1] > 1 else "identity", "standardize": False} | (form or {})
        X = np.zeros((batch_size, sizes[0]), np.float32)
        y = np.zeros((batch_size, 1 if form["output"] == "softmax" else sizes[-1]), np.float32)
        options = {"epochs": 2, "batch_size": batch_size} | options  # a lone step also checks its rows
        with pytest.raises(StepRecorded) as recorded:
            anymlp.MLP(sizes, **form).fit(X, y, engine="compiled", **options)
        return recorded.value.args[0]

    monkeypatch.setattr(Backend, "on_host", False)
    monkeypatch.setattr(engines, "make_executable", keep)
    return record
