"""What happens where the device, its driver or its libraries refuse."""

import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.compiler.cuda import device as cuda_device
from anymlp.compiler.cuda.cublas import Cublas
from anymlp.compiler.cuda.device import Device
from anymlp.compiler.cuda.executable import CudaExecutable
from tests.support import parameters

X = np.random.default_rng(0).standard_normal((50, 150), np.float32)
Y = X[:, :3] * X[:, 3:6]


def new():
    return anymlp.MLP([150, 500, 3], backend="cupy", seed=0)


@pytest.fixture
def fresh_device(cupy, monkeypatch):
    monkeypatch.setattr(cuda_device, "open_device", lambda number: Device(cupy))


def refuse(monkeypatch, function, status):
    """Let one of cuBLAS's functions return a status."""
    call = Cublas._call

    def refusing(self, name, *args):
        with monkeypatch.context() as patch:
            patch.setattr(self._library, function, lambda *_: status)
            call(self, name, *args)

    monkeypatch.setattr(Cublas, "_call", refusing)


FAULTS = {
    "kernels could not be built": lambda patch, cupy: patch.setattr(cuda_device, "COMPILER_OPTIONS", ("-?",)),
    "kernels could not be launched": lambda patch, cupy: patch.setattr(
        "anymlp.compiler.cuda.executable.THREADS", 2048
    ),
    "cuBLAS could not be used": lambda patch, cupy: patch.setitem(sys.modules, "cuda.pathfinder", None),
    "CUBLAS_STATUS_NOT_SUPPORTED": lambda patch, cupy: refuse(patch, "cublasGemmEx", 15),
    "CuPy is built for CUDA 9": lambda patch, cupy: patch.setattr(
        cupy.cuda.runtime, "runtimeGetVersion", lambda: 9020
    ),
    "ROCm": lambda patch, cupy: patch.setattr(cupy.cuda.runtime, "is_hip", True),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_the_array_engine_steps_in_with_one_warning(cupy, fresh_device, monkeypatch, reason):
    net, open_device, make = new(), cuda_device.open_device, CudaExecutable.__init__

    def with_fault(function):  # for the build alone, or CuPy's own work would meet the fault too
        def faulty(*args):
            with monkeypatch.context() as patch:
                FAULTS[reason](patch, cupy)
                return function(*args)

        return faulty

    monkeypatch.setattr(cuda_device, "open_device", with_fault(open_device))
    monkeypatch.setattr(CudaExecutable, "__init__", with_fault(make))
    with pytest.warns(RuntimeWarning, match=f"array engine.*{reason}") as caught:
        history, found = net.fit(X, Y, epochs=1), net.predict(X[:5])
    assert (history.engine, len(caught)) == ("array", 1)
    assert reason in history.engine_reason
    assert_allclose(found, net.to("numpy").predict(X[:5]), atol=1e-5)


def test_a_formula_that_cannot_be_recorded_gives_no_warning(cupy):
    own = anymlp.Activation("own", lambda xp, z: xp.sort(z[..., None])[..., 0], lambda xp, z, a: 1.0)
    assert anymlp.MLP([150, 2, 3], activation=own, backend="cupy").fit(X, Y, epochs=1).engine == "array"


def test_a_lack_of_memory_in_the_build_is_raised_and_not_remembered(cupy, fresh_device, monkeypatch):
    net = new()
    with monkeypatch.context() as patch:
        refuse(patch, "cublasCreate_v2", 3)
        with pytest.raises(MemoryError, match=r"ALLOC_FAILED.*free other arrays"):
            net.fit(X, Y, epochs=1)
    assert net.fit(X, Y, epochs=1).engine == "compiled"


def test_a_later_failure_names_its_status_and_the_way_out(cupy, monkeypatch):
    net = new()
    net.predict(X)
    refuse(monkeypatch, "cublasGemmEx", 13)
    with pytest.raises(RuntimeError, match=r"EXECUTION_FAILED.*engine='array'"):
        net.predict(X)


def test_a_capture_that_another_thread_spoils_is_made_again(cupy, monkeypatch):
    expected, net, errors, issue = new(), new(), [], CudaExecutable._issue_steps
    expected.fit(X, Y, epochs=1)

    def wait_for_device():
        try:
            cupy.cuda.Device().synchronize()
        except RuntimeError as error:
            errors.append(error)

    def disturbed(*args):
        if not errors:
            (thread := threading.Thread(target=wait_for_device)).start()
            thread.join()
        issue(*args)

    monkeypatch.setattr(CudaExecutable, "_issue_steps", disturbed)
    net.fit(X, Y, epochs=1)
    assert_array_equal(parameters(net), parameters(expected))
