import numpy as np
import pytest

import anymlp
from anymlp import engines
from anymlp.backends import Backend
from anymlp.compiler.cuda.device import open_device
from anymlp.compiler.cuda.schedules import SCHEDULES


@pytest.fixture
def device(cupy):
    return open_device(cupy.cuda.Device().id)


@pytest.fixture(params=SCHEDULES)
def schedule(request, device, monkeypatch):
    """While it lasts, every program takes this schedule or is refused."""
    monkeypatch.setattr(device, "schedule", request.param)
    return request.param


@pytest.fixture
def graphs(monkeypatch):
    """Collects what NumPy networks record, at the sizes that a GPU would get. The CPU does the work."""
    found, make_executable = [], engines.make_executable
    monkeypatch.setattr(Backend, "on_host", False)
    monkeypatch.setattr(
        engines, "make_executable", lambda *args: found.append(args[0]) or make_executable(*args)
    )
    return found


@pytest.fixture
def step_graph(graphs):
    """A function that records the training step of a network with these sizes."""

    def record(sizes, batch_size, form=None, **options):
        net = anymlp.MLP(sizes, output="softmax" if sizes[-1] > 1 else "identity", **form or {})
        X, y = np.zeros((batch_size, sizes[0]), np.float32), np.zeros(batch_size)
        net.fit(X, y, epochs=1, batch_size=batch_size, engine="compiled", **options)
        return graphs[-1]

    return record
