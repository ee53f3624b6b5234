"""The CUDA target's kernel text, grids, arguments and cuBLAS parameters, run on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp.compiler.cuda import products
from anymlp.compiler.cuda.program import make_program
from anymlp.compiler.graph import Free, Role
from anymlp.compiler.record import Recorder, take
from anymlp.formulas.activations import ACTIVATIONS
from anymlp.training import engines
from tests.compiler.support import EXPRESSIONS, compiled, every_operation
from tests.support import parameters


@pytest.fixture(params=["as planned", "all by cuBLAS"])
def device(request, host_device, monkeypatch):
    if request.param == "all by cuBLAS":
        monkeypatch.setattr(products, "_MOST_SERIAL_STEPS", 0)
    make_program.cache_clear()
    yield host_device
    make_program.cache_clear()


CASES = {  # sizes, the network's options, rows, the fit's options
    "labels": ([7, 33, 5], {"output": "softmax"}, 45, {"batch_size": 19, "dropout": 0.3}),
    "wide": ([70, 130, 67, 2], {"activation": "gelu"}, 23, {"batch_size": 9, "l2": 0.1}),
    "many steps": ([1, 3, 1], {"standardize": False}, 71, {"batch_size": 2, "loss": "huber"}),
    "members": ([3, 5, 2], {"members": 3}, 21, {"batch_size": 8, "dropout": 0.2, "l2": [0, 0.1, 0.2]}),
    "input rates": ([3, 5, 2], {"members": 2}, 9, {"batch_size": 4, "input_rates": [[1, 0, 2], [3, 1, 1]]}),
    "L-BFGS": ([3, 5, 2], {"activation": "tanh"}, 21, {"solver": anymlp.LBFGS(), "l2": 0.1}),
    "one row": ([2, 1], {"output": "exp"}, 1, {"solver": anymlp.SGD(0.1, momentum=0.9, nesterov=True)}),
    "float32": (
        [3, *range(1, 10), 4],
        {"activation": list(ACTIVATIONS), "output": "sigmoid", "dtype": "float32"},
        11,
        {"batch_size": 4, "loss": "binary_cross_entropy", "solver": anymlp.SGD(0.01)},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_cuda_trains_to_the_array_engines_weights(device, case):
    sizes, form, rows, options = CASES[case]
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, sizes[0]))
    y = random.integers(5, size=rows) if case == "labels" else random.uniform(size=(rows, sizes[-1]))
    options = {"solver": anymlp.Adam(anymlp.CosineDecay(0.01), weight_decay=0.1)} | options
    options |= {"sample_weight": random.uniform(size=rows), "validation": (X[:7], y[:7]), "epochs": 2}
    results = []
    for engine in ("array", "compiled"):
        net = anymlp.MLP(sizes, **{"dtype": "float64", "seed": 0} | form)
        history = net.fit(X, y, engine=engine, **options)
        predicted = [net.predict(piece, engine=engine).ravel() for piece in (X, X[:1], X[-3:])]
        predicted.append(net.jacobian(X[:5], engine=engine).ravel())
        results.append(np.concatenate([parameters(net), history.loss, history.validation_loss, *predicted]))
    assert_allclose(*results, atol=1e-5 if case == "float32" else 1e-10)


def test_cuda_prediction_follows_its_stream_through_several_steps(device):
    net = anymlp.MLP([2, 2], seed=0, standardize=False)
    X = np.random.default_rng(0).standard_normal((4200, 2), np.float32)
    assert_allclose(net.predict(X), X @ net.weights[0].T + net.biases[0], atol=1e-6)


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_cuda_views_and_reductions(device, name):
    x = np.random.default_rng(0).standard_normal((3, 5, 19))
    found = compiled(EXPRESSIONS[name], x, make_machine=device.make_machine)
    assert_allclose(found, EXPRESSIONS[name](np, x), atol=1e-13)


def test_cuda_elementwise_operations(host_device):
    for expected, found in every_operation(host_device.make_machine):
        assert_allclose(found, expected, rtol=1e-14)


def test_cuda_tf32_is_each_networks_own_choice(host_device):
    def compute_types(net):
        host_device.library.compute_types.clear()
        net.predict(np.ones((2, 200)))
        return set(host_device.library.compute_types)

    fast, exact = anymlp.MLP([200, 200], tf32=True), anymlp.MLP([200, 200])
    assert (compute_types(fast), compute_types(exact)) == ({77}, {68})
    assert compute_types(anymlp.MLP([200, 200], tf32=True, dtype="float64")) == {70}
    fast.tf32 = False
    assert compute_types(fast) == {68}


def test_cuda_divergence_is_seen(host_device, linear):
    net = anymlp.MLP([3, 1], seed=0)
    with pytest.raises(anymlp.DivergenceError):
        net.fit(*linear[:2], solver=anymlp.SGD(1e6))
    assert np.isfinite(parameters(net)).all()


@pytest.mark.parametrize("index", [-1, 2])
def test_cuda_reports_an_index_outside_its_table(host_device, index):
    recorder = Recorder()
    inputs = (
        recorder.input(Role.FIXED, (Free(), 2), "float64"),
        recorder.input(Role.STREAM, (Free(2),), "int32"),
    )
    machine = host_device.make_machine(recorder.graph([], [take(*inputs)]))
    machine.bind([np.eye(2)])
    assert_array_equal(machine.run([np.int32([1, 0, 1])])[0], np.eye(2)[[1, 0, 1]])
    assert machine.read([]) == ([], True)
    machine.run([np.int32([index])])
    with pytest.raises(IndexError):
        machine.read([])


def test_cuda_takes_a_small_step_in_a_few_launches(host_device, linear, monkeypatch):
    programs = []

    def make_machine(graph, *args):
        programs.append(make_program(graph))
        return host_device.make_machine(graph, *args)

    monkeypatch.setattr(engines, "make_machine", make_machine)
    anymlp.MLP([3, 24, 24, 3], output="softmax").fit(linear[0], linear[2], epochs=1, batch_size=30)
    assert len(programs[0].step) <= 4 < len(programs[0].plan.kernels) / 5
