"""NVIDIA's own compiler takes every kernel that the built-in formulas generate. It needs no GPU."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anymlp
from anymlp.compiler.cuda.device import COMPILER_OPTIONS
from anymlp.compiler.cuda.program import make_program
from anymlp.compiler.cuda.schedules import SCHEDULES
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.formulas.losses import LOSSES
from tests.compiler.support import A100, H100, T4, operation_cases, record
from tests.support import OWN_OUTPUT

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
DEVICES = {"sm_80": A100, "sm_90": H100}
# A formula's code is the same on both, so each takes one dtype of it.
BY_DTYPE = {"float32": {"sm_90": H100}, "float64": {"sm_80": A100}}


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


def assert_no_spills(graphs, schedule=None, devices=DEVICES):
    jobs = {
        (make_program(graph, devices[name], schedule).source, name) for graph in graphs for name in devices
    }
    with ThreadPoolExecutor(2) as pool:
        assert max(map(max, pool.map(lambda job: spills(*job), jobs))) == 0


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_every_activation_compiles_without_spills(graphs, schedule, dtype):
    X, labels, width = np.ones((70, 5)), np.arange(70) % 3, 300 if schedule == "wide" else 7
    net = anymlp.MLP([5, *[width] * 9, 3], activation=list(ACTIVATIONS), output="softmax", dtype=dtype)
    net.fit(X, labels, epochs=1, batch_size=24, dropout=0.1, l2=0.1, sample_weight=labels)
    net.predict(X[:20])
    assert len(graphs) == 2
    assert_no_spills(graphs, schedule, BY_DTYPE[dtype])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_loss_compiles_without_spills(graphs, dtype):
    X, y = np.ones((70, 5)), np.full((70, 3), 1 / 3)
    pairs = [(loss, OWN_OUTPUT.get(loss, "identity")) for loss in LOSSES]
    pairs += [("squared_error", output) for output in ("softmax", "sigmoid", "exp")]
    for number, (loss, output) in enumerate(pairs):
        solver = anymlp.SGD(momentum=0.9, nesterov=number % 2 == 0)
        anymlp.MLP([5, 3], output=output, dtype=dtype).fit(X, y, loss=loss, solver=solver, epochs=1)
    assert len(set(graphs)) == len(pairs)
    assert_no_spills(graphs, devices=BY_DTYPE[dtype])


@pytest.mark.parametrize(
    ("sizes", "batch_size", "form"),
    [
        ([8, 32, 32, 3], 32, {"activation": "tanh", "members": 128}),
        ([20, 100, 3], 200, {}),
        ([2, 64, 64, 64, 1], 65536, {"activation": "tanh"}),
        ([2, 64, 64, 64, 1], 65536, {"activation": "tanh", "tf32": True}),
        ([2, 64, 64, 64, 1], 65536, {"activation": "tanh", "bf16": True}),
        ([3, 50, 50, 50, 7], 20000, {"activation": "gelu", "dtype": "float64"}),
        ([2, 128, 128, 128, 1], 20000, {}),
        ([784, 256, 128, 10], 128, {}),
        ([784, 256, 128, 10], 128, {"bf16": True}),
    ],
)
def test_steps_that_fill_the_registers_do_not_spill(step_graph, sizes, batch_size, form):
    assert_no_spills([step_graph(sizes, batch_size, form)])


def test_tiny_cuda_nns_workload_does_not_spill_in_any_precision(step_graph):
    forms = [{}, {"tf32": True}, {"bf16": True}]
    graphs = [step_graph([64] * 13, 131072, form | {"output": "identity"}) for form in forms]
    assert_no_spills(graphs, devices={"sm_90": H100})


def test_every_other_kind_of_call_compiles_without_spills(graphs):
    X, y = np.ones((3000, 5)), np.ones((3000, 2))
    ensemble = anymlp.MLP([5, 24, 2], members=3)
    ensemble.fit(X, y, epochs=1, validation=0.5)
    for answer in (ensemble.logits, ensemble.predict_members, ensemble.jacobian):
        answer(X)
    anymlp.MLP([5, 24, 2]).fit(X, y, epochs=1, solver=anymlp.LBFGS())
    assert len(set(graphs)) == 6
    assert_no_spills(graphs)


def test_a_gpu_without_tensor_cores_or_asynchronous_copies_is_served_too(step_graph):
    assert_no_spills([step_graph([2, 32, 32, 1], 20000, {"bf16": True})], devices={"sm_75": T4})


def test_every_operation_that_a_user_can_write_compiles():
    assert_no_spills([record(function, *arrays) for function, arrays in operation_cases()])
