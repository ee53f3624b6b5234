"""The kernels of each schedule against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anymlp
from anymlp import inference
from anymlp.compiler.cuda.executable import CudaExecutable
from anymlp.compiler.graph import DynamicDim, Role
from anymlp.compiler.namespace import RecordingNamespace
from anymlp.compiler.record import Recorder, take
from anymlp.formulas.activations import ACTIVATIONS
from tests.compiler.support import EXPRESSIONS, operation_cases, record
from tests.support import assert_step_rounds_to_bf16, parameters

BENT = anymlp.Activation(
    "bent", lambda xp, z: xp.hypot(z, 1.0) / 2 + z, lambda xp, z, a: z / (2 * xp.hypot(z, 1.0)) + 1
)
# It reduces along each row, and slices it.
CENTRED = anymlp.Loss(
    "centred",
    lambda xp, a, y: (a - y - xp.mean(a - y, axis=-1, keepdims=True)) ** 2 / 2 + a[..., :1] ** 2 / 2,
    lambda xp, a, y: a - y - xp.mean(a - y, axis=-1, keepdims=True) + a[..., ::-1] / 9,
    exact=False,
)
CASES = {  # sizes, the network's options, rows, the fit's options
    "labels": ([7, 33, 5], {"output": "softmax"}, 45, {"batch_size": 19, "dropout": 0.3}),
    "wider": ([41, 70, 50, 2], {"activation": "gelu"}, 23, {"batch_size": 9, "l2": 0.1}),
    "many steps": ([1, 3, 1], {"standardize": False}, 71, {"batch_size": 2, "loss": "huber"}),
    "members": ([3, 5, 2], {"members": 3}, 41, {"batch_size": 18, "dropout": 0.2, "l2": [0, 0.1, 0.2]}),
    "wider members": (
        [40, 60, 2],
        {"members": 2},
        11,
        {"batch_size": 6, "input_rates": np.ones((2, 40)) / 2},
    ),
    "own formulas": ([4, 12, 6], {"activation": BENT}, 50, {"batch_size": 35, "loss": CENTRED}),
    "L-BFGS": ([3, 5, 2], {"activation": "tanh"}, 21, {"solver": anymlp.LBFGS(), "l2": 0.1}),
    "one row": ([2, 1], {"output": "exp"}, 1, {"solver": anymlp.SGD(0.1, momentum=0.9, nesterov=True)}),
    "float32": (
        [3, *range(1, 10), 4],
        {"activation": list(ACTIVATIONS), "output": "sigmoid", "dtype": "float32"},
        11,
        {"batch_size": 4, "loss": "binary_cross_entropy", "solver": anymlp.SGD(0.01)},
    ),
}


def outcome(backend, sizes, form, X, y, options, questions=("predict",)):
    """All that a fit and its predictions give, from NumPy's array engine or from CuPy's compiled one."""
    engine = "array" if backend == "numpy" else "compiled"
    net = anymlp.MLP(sizes, backend=backend, **{"dtype": "float64", "seed": 0} | form)
    history = net.fit(X, y, engine=engine, **options)
    answers = [getattr(net, question)(X[:30], engine=engine).ravel() for question in questions]
    return np.concatenate([parameters(net), history.loss, history.validation_loss, *answers])


@pytest.mark.parametrize("case", CASES)
def test_each_schedule_trains_and_predicts_as_numpy_does(schedule, case):
    sizes, form, rows, options = CASES[case]
    random = np.random.default_rng(0)
    X = random.standard_normal((rows, sizes[0]))
    y = random.integers(5, size=rows) if case == "labels" else random.uniform(size=(rows, sizes[-1]))
    options = {"solver": anymlp.Adam(anymlp.CosineDecay(0.01), weight_decay=0.1), "epochs": 2} | options
    options["sample_weight"] = random.uniform(size=(rows, form.get("members", 1)))
    questions = ("predict", "jacobian")
    if schedule != "resident":
        options["validation"] = (X[:7], y[:7])
    elif "members" in form:  # their average needs more than one block
        questions = ()
    expected, found = (outcome(name, sizes, form, X, y, options, questions) for name in ("numpy", "cupy"))
    assert_allclose(found, expected, atol=1e-5 if case == "float32" else 1e-10)


@pytest.mark.parametrize(
    ("sizes", "form", "shared_kb", "tolerance"),
    [
        ([2, 64, 64, 1], {"dtype": "float32"}, 99, 2e-6),
        ([5, 30, 44, 3], {"members": 2}, 99, 1e-12),
        ([9, 52, 60, 52, 60, 10], {"dtype": "float32"}, 76, 2e-6),  # it reloads its matrices
        ([9, 96, 96, 96, 2], {}, 227, 1e-12),  # some of its sums find no registers
        ([11, 40, 27, 9], {"dtype": "float32", "tf32": True}, 99, 1e-3),
    ],
)
@pytest.mark.parametrize("name", ["tiled", "wide"])
def test_blocks_that_take_several_tiles(device, monkeypatch, name, sizes, form, shared_kb, tolerance):
    """A device with few multiprocessors makes a small batch behave as a large one."""
    if (shared_bytes := shared_kb * 1024) > device.limits.shared_bytes:
        pytest.skip(f"needs {shared_kb} KB of shared memory")
    monkeypatch.setattr(device, "limits", device.limits._replace(processors=2, shared_bytes=shared_bytes))
    monkeypatch.setattr(device, "schedule", name)
    random = np.random.default_rng(0)
    X, y = random.standard_normal((1250, sizes[0])), random.standard_normal((1250, sizes[-1]))
    options = {"solver": anymlp.SGD(0.1), "epochs": 1, "batch_size": 1101, "l2": 0.01}
    form = form | {"activation": "tanh"}
    expected, found = (outcome(name, sizes, form, X, y, options) for name in ("numpy", "cupy"))
    assert_allclose(found, expected, atol=3 * tolerance, rtol=tolerance)


@pytest.mark.parametrize("members", [None, 3])
def test_a_short_batch_reads_nothing_past_its_arrays(cupy, schedule, members):
    """The pool would hide it, since it cuts arrays from larger blocks."""
    random = np.random.default_rng(0)
    X, y = random.standard_normal((70, 50)), random.standard_normal((70, 3))
    arguments = ([50, 30, 3], {"members": members}, X, y, {"epochs": 1, "batch_size": 50}, ())
    with cupy.cuda.using_allocator(lambda size: cupy.cuda.MemoryPointer(cupy.cuda.Memory(size), 0)):
        assert_allclose(outcome("cupy", *arguments), outcome("numpy", *arguments), atol=1e-10)


@pytest.mark.parametrize("precision", ["float32", "float64", "tf32", "bf16"])
@pytest.mark.parametrize("seed", range(4))
def test_matmuls_are_exact_on_whole_numbers(cupy, device, schedule, seed, precision):
    random, turned = np.random.default_rng([seed, *precision.encode()]), divmod(seed, 2)
    shape = random.integers(16 if precision == "bf16" else 1, 71, 3)
    dtype, precision = (precision, None) if precision.startswith("float") else ("float32", precision)
    left, right = (random.integers(-4, 5, size).astype(dtype) for size in (shape[:2], shape[1:]))
    stored = [np.ascontiguousarray(x.T) if turn else x for x, turn in zip((left, right), turned, strict=True)]

    def matmul(xp, a, b):
        return (a.mT if turned[0] else a) @ (b.mT if turned[1] else b)

    assert_array_equal(compiled(cupy, device, matmul, *stored, precision=precision), left @ right)


@pytest.mark.parametrize(
    ("name", "sizes", "rows", "form", "shared_kb"),
    [
        ("tiled", [64, 64, 32], 1024, {}, 99),
        ("tiled", [19, 41, 24, 17], 701, {"activation": "tanh"}, 99),
        ("tiled", [23, 40, 18], 333, {"members": 2}, 99),
        ("tiled", [64, 72, 72, 72, 72, 72, 16], 300, {}, 64),  # it reloads its matrices
        ("wide", [67, 90, 50], 131, {}, 99),
        ("wide", [64, 64, 48], 70, {"activation": "tanh", "members": 2}, 99),
    ],
)
def test_bf16_rounds_the_operands_of_matmuls_alone(device, monkeypatch, name, sizes, rows, form, shared_kb):
    if not device.limits.has_tf32:
        pytest.skip("needs compute capability 8.0")
    monkeypatch.setattr(device, "limits", device.limits._replace(processors=2, shared_bytes=shared_kb * 1024))
    monkeypatch.setattr(device, "schedule", name)
    assert_step_rounds_to_bf16(sizes, rows, 1024, backend="cupy", **form)


@pytest.mark.parametrize("name", ["tiled", "wide"])
def test_bf16_serves_every_kind_of_layer_and_call(device, monkeypatch, name):
    monkeypatch.setattr(device, "schedule", name)
    random = np.random.default_rng(0)
    X, y = random.standard_normal((70, 20)), random.standard_normal((70, 2))
    form = {"activation": ["gelu", "identity", "tanh"], "layer_norm": True, "residual": True}
    form |= {"dtype": "float32", "bf16": True}
    options = {
        "solver": anymlp.SGD(0.01),
        "epochs": 1,
        "batch_size": 50,
        "dropout": 0.1,
        "validation": (X, y),
    }
    arguments = ([20, 50, 50, 18, 2], form, X, y, options, ("predict", "jacobian"))
    expected, found = (outcome(backend, *arguments) for backend in ("numpy", "cupy"))
    assert np.linalg.norm(found - expected) < 0.01 * np.linalg.norm(expected)


def compiled(cupy, device, function, *arrays, precision=None):
    executable = CudaExecutable(record(function, *arrays, precision=precision), device)
    executable.bind([*map(cupy.asarray, arrays)])
    executable.run([cupy.zeros(1, np.int32)])
    return executable.snapshot()[0].get()


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_views_and_reductions(cupy, device, name):
    x = np.random.default_rng(0).standard_normal((3, 5, 19))
    assert_allclose(compiled(cupy, device, EXPRESSIONS[name], x), EXPRESSIONS[name](np, x), atol=1e-13)


def test_elementwise_operations(cupy, device):
    for function, arrays in operation_cases():
        with np.errstate(all="ignore"):
            assert_allclose(compiled(cupy, device, function, *arrays), function(np, *arrays), rtol=1e-14)


ACROSS_ROWS = {
    "a sum that the rows use again": lambda xp, x: x - xp.sum(x, axis=0, keepdims=True),
    "every pair of rows": lambda xp, x: xp.sum(xp.abs(x[:, None, :] - x[None, :, :]), axis=0),
    "a Gram matrix": lambda xp, x: x @ (x.mT @ x),
}


@pytest.mark.parametrize("name", ACROSS_ROWS)
def test_formulas_that_mix_the_rows_of_a_step(cupy, device, schedule, name):
    recorder, x = Recorder(), np.random.default_rng(0).standard_normal((67, 3))
    result = ACROSS_ROWS[name](
        RecordingNamespace(recorder), recorder.input(Role.STREAM, (DynamicDim(40), 3), "float64")
    )
    (found,) = CudaExecutable(recorder.graph([], [result]), device).run([cupy.asarray(x)])
    expected = [ACROSS_ROWS[name](np, step) for step in (x[:40], x[40:])]
    assert_allclose(found.get(), np.concatenate(expected), atol=1e-12)


def test_prediction_follows_rows_that_start_anywhere_through_several_steps(cupy, schedule, monkeypatch):
    monkeypatch.setattr(inference, "piece_rows", lambda *_: 50)
    net = anymlp.MLP([48, 60, 2], seed=0, standardize=False)
    values = np.random.default_rng(0).standard_normal(1 + 130 * 48, np.float32)
    found = net.to("cupy").predict(cupy.asarray(values)[1:].reshape(130, 48), engine="compiled")
    assert_allclose(found.get(), net.predict(values[1:].reshape(130, 48)), atol=1e-5)


def test_tf32_rounds_the_factors_but_no_plain_sum(cupy, device, schedule):
    """The weights' gradient is a matmul, which cuBLAS need not round. The biases' sums the same errors."""
    error = 1 + 2**-13
    X, y = np.ones((64, 48), np.float32), np.full((64, 48), -error, np.float32)
    for tf32 in (False, True):
        net = anymlp.MLP.from_weights([cupy.zeros((48, 48), "f")], [cupy.zeros(48, "f")])
        net.tf32 = tf32
        net.fit(X, y, solver=anymlp.SGD(1.0), epochs=1, batch_size=64, engine="compiled")
        assert_array_equal(net.biases[0].get(), -error)
        expected = {-1} if tf32 and device.limits.has_tf32 else {-error}
        assert {*net.weights[0].get().flat} <= expected | ({-error} if schedule == "wide" else set())


def test_divergence_is_seen(schedule, linear):
    net = anymlp.MLP([3, 16, 16, 1], seed=0, backend="cupy", tf32=True)
    with pytest.raises(anymlp.DivergenceError):
        net.fit(*linear[:2], solver=anymlp.SGD(1e6), engine="compiled")
    assert np.isfinite(parameters(net)).all()


@pytest.mark.parametrize("index", [-1, 2])
def test_an_index_outside_its_table_is_reported(cupy, device, schedule, index):
    recorder = Recorder()
    inputs = (
        recorder.input(Role.FIXED, (DynamicDim(), 2), "float64"),
        recorder.input(Role.STREAM, (DynamicDim(2),), "int32"),
    )
    executable = CudaExecutable(recorder.graph([], [take(*inputs)]), device)
    executable.bind([cupy.eye(2)])
    assert_array_equal(executable.run([cupy.array([1, 0, 1], np.int32)])[0].get(), np.eye(2)[[1, 0, 1]])
    assert executable.read([]) == ([], True)
    executable.run([cupy.array([index], np.int32)])
    with pytest.raises(IndexError):
        executable.read([])
