import pytest

from anymlp.training import engines
from tests.compiler.cuda.host import HostDevice


@pytest.fixture
def host_device(monkeypatch):
    """While it lasts, the compiled engine of a NumPy network is the CUDA target, run on the host."""
    device = HostDevice()
    monkeypatch.setattr(engines, "make_machine", device.make_machine)
    return device
