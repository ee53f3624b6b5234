"""NVIDIA's own compiler takes every kernel that the built-in formulas generate. It needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anymlp
from anymlp.compiler.cuda.device import COMPILER_OPTIONS
from anymlp.compiler.cuda.program import make_program
from anymlp.compiler.graph import NotCompilable
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.losses import LOSSES
from anymlp.training import engines
from tests.compiler.support import operation_cases, record
from tests.support import OWN_OUTPUT

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")


def spills(source, architecture):
    """The bytes that each function spills."""
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"step.cu", 0, [], [])
    options = [*COMPILER_OPTIONS, "-ftz=true", f"-arch={architecture}", "--ptxas-options=-v"]
    options += ["--no-cache"] * (nvrtc.nvrtcVersion()[1:] >= (12, 9))  # a cached result has no log
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert int(status) == 0, log.decode()
    found = re.findall(r"(\d+) bytes spill stores", log.decode())
    assert len(found) >= source.count("__global__")
    return [int(count) for count in found]


def assert_no_spills(sources):
    jobs = [(source, architecture) for source in set(sources) for architecture in ("sm_80", "sm_90")]
    with ThreadPoolExecutor(2) as pool:
        assert max(map(max, pool.map(lambda job: spills(*job), jobs))) == 0


@pytest.fixture
def sources(monkeypatch):
    """Collects the kernel text of each program, and leaves the work to the array engine."""
    found = []

    def make_machine(graph, *args):
        found.append(make_program(graph).source)
        raise NotCompilable("only the text is wanted")

    monkeypatch.setattr(engines, "make_machine", make_machine)
    return found


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_cuda_kernels_of_every_built_in_compile_without_spills(sources, dtype):
    X, labels, y = np.ones((70, 5)), np.arange(70) % 3, np.full((70, 3), 1 / 3)
    for width in (7, 300):  # with products inside the kernels, and with cuBLAS between them
        net = anymlp.MLP([5, *[width] * 9, 3], activation=list(ACTIVATIONS), output="softmax", dtype=dtype)
        net.fit(X, labels, epochs=1, batch_size=64, dropout=0.1, sample_weight=labels)
    net.predict(X)
    net.fit(X, labels, epochs=1, validation=0.5)
    pairs = [(loss, OWN_OUTPUT.get(loss, "identity")) for loss in LOSSES]
    pairs += [("squared_error", output) for output in OWN_OUTPUT.values()]
    for number, (loss, output) in enumerate(pairs):
        solver = anymlp.SGD(momentum=0.9, nesterov=number % 2 == 0)
        anymlp.MLP([5, 3], output=output, dtype=dtype).fit(X, y, loss=loss, solver=solver, epochs=1)
    assert len(set(sources)) == 4 + len(pairs)
    assert_no_spills(sources)


def test_cuda_has_every_operation_that_a_user_can_write():
    assert_no_spills(make_program(record(function, *arrays)).source for function, arrays in operation_cases())
