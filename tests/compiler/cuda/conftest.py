import pytest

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
